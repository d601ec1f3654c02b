"""Asks Primer about a payment, never trusting a caller or a webhook's body."""

from dataclasses import replace
from datetime import datetime, timedelta

from msgspec.structs import asdict

from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.infra.limits import is_checkout_id
from paidup.jobs import store as jobs
from paidup.payments import store
from paidup.payments.hooks import Reversals
from paidup.payments.kinds import CLOSE_CHECKOUT
from paidup.payments.payment import Payment
from paidup.providers.primer.client import Primer
from paidup.providers.primer.records import AUTHORIZED, SETTLED, SETTLING, ListedPayment, PrimerPayment

PAID_STATUSES = {"settled": (SETTLED,), "settling": (SETTLING, SETTLED)}
_ABOUT_ONE_STATUS = (FindingKind.STUCK_PAYMENT, FindingKind.CANCEL_REFUSED)


def _has_just_paid_a_checkout(seen: Payment, held: Payment | None) -> bool:
    statuses = (AUTHORIZED, SETTLING, SETTLED)
    is_news = held is None or held.primer_status not in statuses
    return is_checkout_id(seen.order_id) and seen.primer_status in statuses and is_news


class Fetcher:
    def __init__(
        self, database: Database, primer: Primer, reversals: Reversals, clock: Clock, paid_status: str
    ) -> None:
        self._database = database
        self._primer = primer
        self._reversals = reversals
        self._clock = clock
        self._paid_statuses = PAID_STATUSES[paid_status]

    async def look(self, payment_id: str) -> Payment | None:
        """Stores nothing."""
        seen = await self._ask(payment_id)
        return seen and await self._with_disputes(self._database, seen)

    async def look_at_order(self, order_id: str, *, but: str) -> list[Payment]:
        known = [payment.id for payment in await store.of_order(self._database, order_id)]
        ids = {*known, *await self._primer.payment_ids(order_id=order_id)} - {but}
        return [payment for payment_id in sorted(ids) if (payment := await self.look(payment_id))]

    async def fetch(self, payment_id: str) -> Payment | None:
        """Stores what Primer says, and returns the payment as it then stands."""
        seen = await self._ask(payment_id)
        return seen and await self.note(seen)

    async def note(self, seen: Payment) -> Payment:
        now = self._clock.now()
        async with self._database.transaction() as transaction:
            held = await store.lock_or_add(transaction, seen.id, now)
            # Under the row's lock, so that an older reading of the disputes never replaces a newer one.
            seen = await self._with_disputes(transaction, seen)
            payment = seen.on_top_of(held)
            if payment != held:
                await store.save_facts(transaction, payment, now)
            if held and held.primer_status != payment.primer_status:
                await findings.clear(transaction, [payment.id], _ABOUT_ONE_STATUS, now)
            if _has_just_paid_a_checkout(seen, held):  # Its session would take further cards.
                await jobs.enqueue(transaction, CLOSE_CHECKOUT, [seen.order_id], now, user_id=seen.user_id)
            return payment

    def from_list(self, row: ListedPayment) -> Payment:
        """With no customer and no refunds, as the list shows neither."""
        return Payment.from_primer(PrimerPayment(**asdict(row)), self._clock.now(), self._paid_statuses)

    def age_of(self, payment: Payment) -> timedelta:
        return self.time_since(payment.primer_created_at)

    def time_since(self, moment: datetime) -> timedelta:
        """By Primer's clock."""
        return self._primer.transport.last_answered_at - moment

    async def _ask(self, payment_id: str) -> Payment | None:
        seen = await self._primer.payment(payment_id)
        return Payment.from_primer(seen, self._clock.now(), self._paid_statuses) if seen else None

    async def _with_disputes(self, sql: Sql, payment: Payment) -> Payment:
        return replace(payment, disputes=await self._reversals.disputes_of(sql, payment))
