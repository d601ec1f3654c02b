"""Opens a checkout: a Primer session for a quoted amount, and the row that says what it buys.

The session comes first. Nobody can pay in it until its token is handed out, which follows the commit.
"""

import uuid
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import structlog

from paidup.checkout import limits, store
from paidup.checkout.errors import BadOrder, KeyReused, NotPossible, Reason, TooManyCheckouts
from paidup.checkout.quoting import Quote, Quoter
from paidup.checkout.sessions import Sessions
from paidup.checkout.store import Checkout, Kind
from paidup.checkout.subscriptions import IsBeingCharged
from paidup.infra.clock import Clock, as_utc
from paidup.infra.database import Database, Sql
from paidup.infra.errors import Later
from paidup.infra.limits import CHECKOUT_PREFIX
from paidup.infra.telemetry import CheckoutOutcome, Telemetry
from paidup.jobs import store as jobs
from paidup.payments import attempts
from paidup.payments import store as payments
from paidup.payments.kinds import CLOSE_CHECKOUT
from paidup.payments.submitting import Admit
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import MAX_ID_LENGTH
from paidup.providers.chargebee.records import Invoice
from paidup.providers.errors import BudgetSpent, ProviderError
from paidup.providers.primer.client import Primer

log = structlog.get_logger()

MAX_QUANTITY = 10_000
_TOKEN_LIFETIME = timedelta(hours=24)


@dataclass(frozen=True)
class Order:
    """For an item price, or else for an invoice."""

    item_price_id: str | None
    quantity: int
    invoice_id: str | None

    @classmethod
    def checked(cls, item_price_id: str | None, quantity: int, invoice_id: str | None) -> "Order":
        if bool(item_price_id) == bool(invoice_id):
            raise BadOrder("exactly one of item_price_id and invoice_id is needed")
        if not 0 <= quantity <= (1 if invoice_id else MAX_QUANTITY):
            raise BadOrder(f"quantity must be from 1 to {MAX_QUANTITY}, and is not for an invoice")
        return cls(item_price_id, quantity or 1, invoice_id)

    @classmethod
    def of(cls, checkout: Checkout) -> "Order":
        invoice_id = checkout.invoice_id if checkout.kind is Kind.INVOICE else None
        return cls(checkout.item_price_id, checkout.quantity, invoice_id)


class Opener:
    def __init__(
        self,
        database: Database,
        primer: Primer,
        quoter: Quoter,
        sessions: Sessions,
        is_being_charged: IsBeingCharged,
        clock: Clock,
        telemetry: Telemetry,
        per_hour: int,
    ) -> None:
        self._database = database
        self._primer = primer
        self._quoter = quoter
        self._sessions = sessions
        self._is_being_charged = is_being_charged
        self._clock = clock
        self._telemetry = telemetry
        self._per_hour = per_hour

    async def open(self, user_id: str, key: str, order: Order, admit: Admit) -> Checkout:
        if len(user_id) > MAX_ID_LENGTH:
            raise BadOrder(f"user_id is longer than the {MAX_ID_LENGTH} characters that Chargebee allows")
        if earlier := await self._earlier_if_any(self._database, user_id, key, order):
            return earlier
        await admit()
        quote = await self._quote(user_id, order)
        checkout = await self._with_a_session(user_id, key, order, quote)

        async with self._database.transaction() as transaction:
            await attempts.lock_payer(transaction, user_id)
            if earlier := await self._earlier_if_any(transaction, user_id, key, order):
                return earlier
            if quote.invoice:
                await self._check_no_payment_is_under_way(transaction, quote.invoice)
            if quote.kind is Kind.PLAN and await store.is_a_plan_being_paid(transaction, user_id):
                raise NotPossible(
                    Reason.PAYMENT_UNDER_WAY,
                    "this user has paid for a plan already; wait for that payment to settle",
                )
            await store.add(transaction, checkout)
            replaced = await store.replaced_by(transaction, checkout)
            await jobs.enqueue(transaction, CLOSE_CHECKOUT, replaced, checkout.created_at, user_id=user_id)
        with suppress(ProviderError):  # Their jobs try again.
            for checkout_id in replaced:
                await self._sessions.close_one(checkout_id)
        self._telemetry.checkout(CheckoutOutcome.CREATED)
        log.info("checkout_created", checkout_id=checkout.id, kind=checkout.kind, amount=checkout.amount)
        return checkout

    async def _quote(self, user_id: str, order: Order) -> Quote:
        try:
            with spending(Priority.CHECKOUT):
                if order.invoice_id:
                    return await self._quoter.for_invoice(user_id, order.invoice_id)
                return await self._quoter.for_price(user_id, order.item_price_id or "", order.quantity)
        except BudgetSpent:
            self._telemetry.checkout(CheckoutOutcome.OVER_BUDGET)
            raise

    async def _earlier_if_any(self, sql: Sql, user_id: str, key: str, order: Order) -> Checkout | None:
        """Raises unless the call is a repeat, or the user may have another checkout."""
        if earlier := await store.with_key(sql, user_id, key):
            if Order.of(earlier) != order:
                raise KeyReused
            return earlier
        try:
            await limits.check(sql, user_id, self._per_hour, self._clock.now())
        except TooManyCheckouts:
            self._telemetry.checkout(CheckoutOutcome.LIMITED)
            raise
        return None

    async def _with_a_session(self, user_id: str, key: str, order: Order, quote: Quote) -> Checkout:
        checkout_id = CHECKOUT_PREFIX + uuid.uuid4().hex
        session = await self._primer.create_client_session(
            checkout_id, user_id, quote.amount, quote.currency, vault=quote.saves_the_card
        )
        now, expires_at = self._clock.now(), session.client_token_expiration_date
        return Checkout(
            *(checkout_id, user_id, key, quote.kind, order.item_price_id, order.quantity),
            *(quote.amount, quote.currency, session.client_token, order.invoice_id),
            *(now, as_utc(expires_at) if expires_at else now + _TOKEN_LIFETIME),
            aligns_later=quote.aligns_later,
        )

    async def _check_no_payment_is_under_way(self, transaction: Sql, invoice: Invoice) -> None:
        # In the order in which money moves through them, so that none slips between two looks.
        if await self._is_being_charged(transaction, invoice.id):
            raise NotPossible(
                Reason.PAYMENT_UNDER_WAY,
                "the invoice is being charged to a saved method; wait for the outcome",
            )
        orders = await store.orders_for(transaction, invoice.id)
        if attempts.is_being_paid(invoice, await payments.of_orders(transaction, orders)):
            raise NotPossible(
                Reason.PAYMENT_UNDER_WAY,
                "another payment for the invoice is on its way, or waits to be recorded",
            )
        if await attempts.has_changed(transaction, invoice):
            raise Later("the invoice has just changed", retry_in=0)
