"""Creates a checkout: a Primer session for a quoted amount, and the row that says what it buys.

The price comes from Chargebee, never from the caller. The session is created before the row, which is safe
because its token is handed out only after the commit.
"""

import uuid
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from datetime import timedelta

import structlog

from paidup.checkout import catalog, limits
from paidup.checkout.errors import BadOrder, KeyReused, TooManyCheckouts
from paidup.checkout.estimates import Estimates
from paidup.context import Context
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.call_limit import CallLimit
from paidup.infra.clock import as_utc
from paidup.infra.database import Sql
from paidup.infra.errors import NotFound, NotPossible, RefusalReason, RetryLater
from paidup.infra.limits import CHECKOUT_PREFIX, MAX_CREDITS
from paidup.infra.telemetry import CheckoutOutcome
from paidup.invoices import backfill, mirror
from paidup.invoices.billing_reason import BillingReason, billing_reason, repeats_a_paid_term
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import CLOSE_CHECKOUT
from paidup.orders import repository as order_repository
from paidup.orders import sessions
from paidup.orders.repository import Checkout, CheckoutKind
from paidup.payments import collection_lock, existing_plans
from paidup.payments import repository as payments
from paidup.providers import currencies
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import MAX_ID_LENGTH
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.errors import BudgetSpent, ProviderError, Rejected
from paidup.subscriptions import service as subscriptions

log = structlog.get_logger()

MAX_QUANTITY = 10_000
_TOKEN_LIFETIME = timedelta(hours=24)


@dataclass(frozen=True)
class Order:
    """What to buy: an item price, or else an invoice."""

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
        invoice_id = checkout.invoice_id if checkout.kind is CheckoutKind.INVOICE else None
        return cls(checkout.item_price_id, checkout.quantity, invoice_id)


@dataclass(frozen=True)
class Quote:
    kind: CheckoutKind
    amount: int
    currency: str
    saves_the_card: bool
    invoice: Invoice | None = None
    aligns_later: bool = False


async def create_checkout(
    ctx: Context, user_id: str, key: str, order: Order, estimates: Estimates, call_limits: Sequence[CallLimit]
) -> Checkout:
    if len(user_id) > MAX_ID_LENGTH:
        raise BadOrder(f"user_id is longer than the {MAX_ID_LENGTH} characters that Chargebee allows")
    if earlier := await _repeat_or_admit(ctx, ctx.database, user_id, key, order):
        return earlier
    for limit in call_limits:
        await limit.admit(user_id)
    quote = await _quote(ctx, estimates, user_id, order)
    checkout = await _open_session(ctx, user_id, key, order, quote)

    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        if earlier := await _repeat_or_admit(ctx, transaction, user_id, key, order):
            return earlier
        if quote.invoice:
            await _check_no_payment_is_under_way(ctx, transaction, quote.invoice)
        if quote.kind is CheckoutKind.PLAN and await payments.is_a_plan_being_paid(transaction, user_id):
            raise NotPossible(
                RefusalReason.PAYMENT_UNDER_WAY,
                "this user has paid for a plan already; wait for that payment to settle",
            )
        await order_repository.add(transaction, checkout)
        replaced = await order_repository.replaced_by(transaction, checkout)
        await jobs.enqueue(transaction, CLOSE_CHECKOUT, replaced, checkout.created_at, user_id=user_id)
    with suppress(ProviderError):  # Their jobs try again.
        for checkout_id in replaced:
            await sessions.close_checkout(ctx, checkout_id)
    ctx.telemetry.checkout(CheckoutOutcome.CREATED)
    log.info("checkout_created", checkout_id=checkout.id, kind=checkout.kind, amount=checkout.amount)
    return checkout


async def _repeat_or_admit(ctx: Context, sql: Sql, user_id: str, key: str, order: Order) -> Checkout | None:
    """Return the checkout that this key already made. Otherwise raise if the user may not have another."""
    if earlier := await order_repository.with_key(sql, user_id, key):
        if Order.of(earlier) != order:
            raise KeyReused
        return earlier
    try:
        await limits.check(sql, user_id, ctx.settings.checkouts_per_hour, ctx.clock.now())
    except TooManyCheckouts:
        ctx.telemetry.checkout(CheckoutOutcome.LIMITED)
        raise
    return None


async def _open_session(ctx: Context, user_id: str, key: str, order: Order, quote: Quote) -> Checkout:
    checkout_id = CHECKOUT_PREFIX + uuid.uuid4().hex
    session = await ctx.primer.create_client_session(
        checkout_id, user_id, quote.amount, quote.currency, vault=quote.saves_the_card
    )
    now, expires_at = ctx.clock.now(), session.client_token_expiration_date
    return Checkout(
        checkout_id,
        user_id,
        key,
        quote.kind,
        order.item_price_id,
        order.quantity,
        quote.amount,
        quote.currency,
        session.client_token,
        order.invoice_id,
        now,
        as_utc(expires_at) if expires_at else now + _TOKEN_LIFETIME,
        aligns_later=quote.aligns_later,
    )


async def _check_no_payment_is_under_way(ctx: Context, transaction: Sql, invoice: Invoice) -> None:
    # Charges, payments, then the invoice: money moves in that order, so none is missed between reads.
    if await collection_lock.is_being_charged(transaction, invoice.id):
        raise NotPossible(
            RefusalReason.PAYMENT_UNDER_WAY,
            "the invoice is being charged to a saved method; wait for the outcome",
        )
    orders = await order_repository.orders_for(transaction, invoice.id)
    if collection_lock.is_being_paid(invoice, await payments.of_orders(transaction, orders)):
        raise NotPossible(
            RefusalReason.PAYMENT_UNDER_WAY,
            "another payment for the invoice is on its way, or waits to be recorded",
        )
    if await collection_lock.has_changed(transaction, invoice):
        raise RetryLater("the invoice has just changed", retry_in=0)


# Quotes


async def _quote(ctx: Context, estimates: Estimates, user_id: str, order: Order) -> Quote:
    try:
        with spending(Priority.CHECKOUT):
            if order.invoice_id:
                return await _quote_invoice(ctx, user_id, order.invoice_id)
            return await _quote_price(ctx, estimates, user_id, order.item_price_id or "", order.quantity)
    except BudgetSpent:
        ctx.telemetry.checkout(CheckoutOutcome.OVER_BUDGET)
        raise


async def _quote_price(
    ctx: Context, estimates: Estimates, user_id: str, price_id: str, quantity: int
) -> Quote:
    product = await catalog.product(ctx, price_id)
    if product.credits * quantity > MAX_CREDITS:
        raise BadOrder(f"quantity would give more than {MAX_CREDITS} credits")
    try:
        price = await estimates.price(user_id, product, quantity)
    except Rejected as rejection:
        raise NotPossible(
            RefusalReason.REFUSED_BY_CHARGEBEE, f"this user cannot buy item price {price_id}: {rejection}"
        ) from None
    if product.is_plan:
        await _check_not_subscribed(ctx, user_id)
    estimate = price.estimate
    if estimate is None or estimate.amount_due <= 0:
        raise NotPossible(
            RefusalReason.NOTHING_TO_PAY,
            "there is nothing to pay: credit or a discount in Chargebee covers the price",
        )
    kind = CheckoutKind.PLAN if product.is_plan else CheckoutKind.TOP_UP
    return Quote(kind, estimate.amount_due, estimate.currency_code, product.is_plan, None, price.aligns_later)


async def _quote_invoice(ctx: Context, user_id: str, invoice_id: str) -> Quote:
    invoice = await ctx.chargebee.retrieve(Invoice, invoice_id)
    if invoice is None or invoice.deleted or (invoice.id, invoice.customer_id) != (invoice_id, user_id):
        raise NotFound("this user has no such invoice")
    if not invoice.is_payable or not invoice.amount_due:
        raise NotPossible(
            RefusalReason.NOTHING_TO_PAY, f"there is nothing to pay: the invoice is {invoice.status}"
        )
    if not currencies.is_supported(invoice.currency_code):
        raise NotPossible(RefusalReason.UNSUPPORTED_CURRENCY, f"paidup cannot record {invoice.currency_code}")
    unresolved = await findings.unresolved(ctx.database, [invoice.id])
    subscription_id = min(invoice.recurring_subscription_ids, default="")
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    invoices = await mirror.of_user(ctx.database, Invoice, user_id)
    is_second = any(finding.kind is FindingKind.SECOND_FIRST_INVOICE for finding, _ in unresolved)
    if is_second or repeats_a_paid_term(invoice, subscription, invoices):
        raise NotPossible(
            RefusalReason.NOTHING_TO_PAY, "there is nothing to pay: the invoice's term was paid in advance"
        )
    is_first = billing_reason(invoice, subscription, invoices) is BillingReason.SUBSCRIPTION_CREATE
    if is_first and (subscription is None or subscription.status == "future"):
        # Paying it may start a parked subscription, which would not end a lapsed one.
        await _check_not_subscribed(ctx, user_id, but=invoice.plan_subscription_ids, lapsed_too=True)
    renews = bool(invoice.recurring_subscription_ids)
    return Quote(CheckoutKind.INVOICE, invoice.amount_due, invoice.currency_code, renews, invoice)


async def _check_not_subscribed(
    ctx: Context, user_id: str, but: Collection[str] = (), *, lapsed_too: bool = False
) -> None:
    known = await subscriptions.held_in_mirror(ctx, ctx.database, user_id)
    held = await existing_plans.still_held(ctx, known.difference(but), lapsed_too=lapsed_too)
    if held is None and not await backfill.is_mirror_whole(ctx.database):
        listed = await subscriptions.held_in_list(ctx, user_id)
        held = await existing_plans.still_held(ctx, listed.difference(but), lapsed_too=lapsed_too)
    if held:
        raise NotPossible(
            RefusalReason.ALREADY_SUBSCRIBED,
            f"this user has a subscription already: {held.id}, which is {held.status}",
        )
