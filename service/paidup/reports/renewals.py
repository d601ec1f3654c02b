"""Asks Primer for saved methods on behalf of one report, which goes on without them if it must.

What will become of one unpaid invoice, by the rules that the service itself goes by.

Finds the unpaid invoices in the mirror, with their status at the last sweep's look.

Who would be charged, how much and when, whether renewals are on or off. It changes nothing.
"""

import asyncio
import time
from collections import Counter
from collections.abc import Awaitable, Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial
from itertools import islice

from paidup.context import Context
from paidup.dunning import facts as renewal_facts
from paidup.dunning import payment_methods
from paidup.dunning import repository as renewal_repository
from paidup.dunning.policy import COLLECTED_BY_CHARGEBEE, RenewalFacts, Status, decide, without_methods
from paidup.dunning.retry_schedule import Method
from paidup.infra.clock import as_utc, from_unix
from paidup.infra.database import DatabaseUnavailable, Sql
from paidup.infra.errors import PaidupError, describe
from paidup.infra.tasks import at_most
from paidup.invoices import mirror
from paidup.invoices.billing_reason import BillingReason
from paidup.jobs import queues
from paidup.jobs.kinds import Queue
from paidup.providers.chargebee.records import Invoice
from paidup.reports import upcoming_renewals
from paidup.reports.upcoming_renewals import HasMethod, Upcoming

ASKED_AT_ONCE = 4
# In place of a status that rests on saved methods which could not be read.
UNVERIFIED = "unverified"
APPROVABLE = (Status.NEEDS_APPROVAL, Status.EXHAUSTED)
# The status of one that is new or has changed since the last look.
UNSEEN = "unseen"
DUE_AT = "to_timestamp(coalesce(snapshot ->> 'due_date', snapshot ->> 'date', '0')::bigint)"
# A charge's outcome has to be learnt even once its invoice is paid, so the first half takes any standing.
_UNPAID = f"""
    SELECT * FROM (
        SELECT invoice_id, renewals.user_id, amount, currency, due_at,
               CASE WHEN invoice_revision = revision AND coalesce(looked_at >= approved_at, true)
                     AND looked_at >= coalesce((SELECT changed_at FROM renewal_switch), looked_at)
                    THEN status ELSE '{UNSEEN}' END AS status
        FROM renewals JOIN invoice_view ON invoice_view.id = invoice_id WHERE status <> 'closed'
        UNION ALL
        SELECT id, user_id, coalesce(snapshot ->> 'amount_due', '0')::bigint, snapshot ->> 'currency_code',
               {DUE_AT}, '{UNSEEN}'
        FROM invoice_view WHERE NOT EXISTS (
            SELECT FROM renewals WHERE invoice_id = id
              AND (status <> 'closed' OR (invoice_revision = revision AND reason <> 'not_a_renewal'))
        ) AND credit_status = 'unpaid'
    ) AS unpaid
    WHERE ($1::text IS NULL OR user_id = $1)
      AND (cardinality($2::text[]) = 0 OR status = ANY($2) OR status = '{UNSEEN}')"""
# The most of each list that is shown. Each costs about two Primer requests.
MAX_LISTED = 1000
# How many unseen invoices may turn out not to match before the search ends.
MAX_MISSES = 200
# The most upcoming renewals whose amounts are added up.
MAX_ESTIMATED = 10_000
UPCOMING = "upcoming"


@dataclass(frozen=True)
class Found:
    methods: Sequence[Method] = ()
    # None if nobody had to ask.
    has_method: HasMethod | None = None


class SavedMethods:
    def __init__(self, ctx: Context, within_seconds: float) -> None:
        self._ctx = ctx
        self.problems: list[str] = []
        self._seconds = within_seconds
        self._deadline = time.monotonic() + within_seconds
        self._of_invoice: dict[str, Found | None] = {}

    async def if_they_matter(self, case: RenewalFacts) -> Found | None:
        """None if Primer could not be read. After one failure it is not asked again."""
        if without_methods(case):
            return Found()
        if case.invoice.id not in self._of_invoice:
            read = partial(payment_methods.for_renewal, self._ctx, case)
            found = await self._ask(case.invoice.customer_id, case.subscription_id, read)
            self._of_invoice[case.invoice.id] = found
        return self._of_invoice[case.invoice.id]

    async def of_subscription(self, user_id: str, subscription_id: str) -> Found | None:
        read = partial(payment_methods.of_subscription, self._ctx, user_id, subscription_id)
        return await self._ask(user_id, subscription_id, read)

    def known(self, invoice_id: str) -> Sequence[Method]:
        """What has been read already."""
        return (self._of_invoice.get(invoice_id) or Found()).methods

    async def _ask(
        self, user_id: str, subscription_id: str, read: Callable[[], Awaitable[list[Method]]]
    ) -> Found | None:
        if self.problems:
            return None
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                if methods := await read():
                    return Found(methods, HasMethod.YES)
                return await self._at_most(user_id, subscription_id)
        except DatabaseUnavailable:
            raise
        except (PaidupError, TimeoutError) as error:
            why = describe(error) if error.args else f"no full answer within {self._seconds:g} s"
            self.problems[:] = [f"Primer's saved methods could not be read: {why}"]
            return None

    async def _at_most(self, user_id: str, subscription_id: str) -> Found:
        """The service copies earlier invoices before it decides, so a preview must not promise no charge."""
        invoices = await mirror.of_user(self._ctx.database, Invoice, user_id)
        if any(it.is_paid and subscription_id in it.recurring_subscription_ids for it in invoices):
            return Found((), HasMethod.NO)
        methods = [
            Method(it.token, it.analytics_id or it.token, as_utc(it.created_at or from_unix(0)))
            for it in await self._ctx.primer.saved_methods(user_id)
        ]
        return Found(methods, HasMethod.MAYBE if methods else HasMethod.NO)


@dataclass(frozen=True)
class RenewalStatus:
    """An outlook without its saved method, whose token is nobody's to see."""

    status: str
    reason: str = ""
    next_attempt_at: datetime | None = None
    # When a hold, or the wait for a new method, ends.
    until: datetime | None = None


@dataclass(frozen=True)
class UnpaidRenewal:
    invoice_id: str
    user_id: str
    subscription_id: str
    billing_reason: BillingReason
    amount: int
    currency: str
    due_at: datetime
    standing: RenewalStatus
    attempts: int
    last_decline: str | None
    # None if it does not matter, or could not be read.
    has_saved_method: HasMethod | None
    # Only while renewals are off.
    once_on: RenewalStatus | None
    # Only if it waits for approval, or would once renewals are on.
    once_approved: RenewalStatus | None
    # Its charge is unknown, and paidup has stopped sending it.
    stays_unknown: bool

    @property
    def may_be_approved(self) -> bool:
        return self.standing.status in APPROVABLE

    @property
    def needs_a_person(self) -> bool:
        return self.may_be_approved or self.stays_unknown


async def status_of(case: RenewalFacts, saved: SavedMethods) -> RenewalStatus:
    found = await saved.if_they_matter(case)
    if found is None:
        return RenewalStatus(UNVERIFIED)
    outlook = decide(case, found.methods)
    if outlook.status is Status.SCHEDULED:
        return RenewalStatus(outlook.status, next_attempt_at=max(outlook.at or case.now, case.now))
    until = outlook.at if outlook.at and outlook.at > case.now else None
    return RenewalStatus(outlook.status, outlook.reason, until=until)


async def unpaid_renewal_of(case: RenewalFacts, saved: SavedMethods) -> UnpaidRenewal:
    standing, once_on, once_approved = await status_of(case, saved), None, None
    as_if = replace(case, on_since=case.on_since or case.now)
    if standing.status == Status.OFF:
        once_on = await status_of(as_if, saved)
    if (once_on or standing).status in APPROVABLE:
        as_if = replace(as_if, approved_at=case.now)
        once_approved = await status_of(as_if, saved)
    found = await saved.if_they_matter(as_if)
    invoice, charge = case.invoice, case.live_charge
    return UnpaidRenewal(
        invoice.id,
        invoice.customer_id,
        case.subscription_id,
        case.billing_reason,
        charge.amount if charge else invoice.amount_due or 0,
        invoice.currency_code,
        case.due_at,
        standing,
        len(case.own_charges),
        case.decline_reason or None,
        found.has_method if found else None,
        once_on,
        once_approved,
        charge is not None and charge.stays_unknown(case.now),
    )


@dataclass(frozen=True)
class Total:
    currency: str
    status: str
    count: int
    amount: int


async def _unpaid_ids(sql: Sql, user_id: str | None, statuses: Collection[str], limit: int) -> list[str]:
    """The longest due first. One that is unseen may have any status."""
    rows = await sql.fetch(f"{_UNPAID} ORDER BY due_at, invoice_id LIMIT $3", user_id, list(statuses), limit)
    return [row["invoice_id"] for row in rows]


async def _unpaid_totals(
    sql: Sql, user_id: str | None, statuses: Collection[str], but: Collection[str]
) -> list[Total]:
    rows = await sql.fetch(
        f"""SELECT currency, status, count(*), sum(amount) FROM ({_UNPAID}) AS wanted
            WHERE invoice_id NOT IN (SELECT unnest($3::text[])) GROUP BY 1, 2""",
        user_id,
        list(statuses),
        list(but),
    )
    return [Total(currency, status, count, int(amount)) for currency, status, count, amount in rows]


@dataclass(frozen=True)
class Wanted:
    limit: int
    user_id: str | None = None
    # Any, if empty.
    statuses: Collection[Status] = ()


@dataclass(frozen=True)
class Unpaid:
    # None while renewals are off.
    on_since: datetime | None
    is_paused: bool
    prospects: list[UnpaidRenewal]
    # Of all that match. Those beyond the limit count by their status at the last sweep.
    totals: list[Total]
    problems: list[str]

    @property
    def not_listed(self) -> int:
        return sum(total.count for total in self.totals) - len(self.prospects)

    @property
    def needs_a_person(self) -> bool:
        return any(it.needs_a_person for it in self.prospects) or any(
            it.status in APPROVABLE for it in self.totals
        )


@dataclass(frozen=True)
class Coming:
    until: datetime
    count: int
    renewals: list[Upcoming]
    # They leave out those that have no estimate, and any beyond `MAX_ESTIMATED`.
    estimated_totals: list[Total]
    problems: list[str]


def saved_methods(ctx: Context, how_many: int = 1) -> SavedMethods:
    return SavedMethods(ctx, 10 + how_many / 5)


async def read_facts(ctx: Context, sql: Sql, invoice_id: str) -> RenewalFacts | None:
    case = await renewal_facts.read(ctx, sql, invoice_id)
    return replace(case, on_since=None) if case and ctx.settings.read_only else case


async def switch(ctx: Context) -> tuple[datetime | None, bool]:
    """Since when the service has had renewals on, and whether their queue is paused."""
    states = await queues.states(ctx.database, ctx.clock.now())
    is_paused = any(state.paused for state in states if state.name == Queue.RENEWALS)
    return None if ctx.settings.read_only else await renewal_repository.on_since(ctx.database), is_paused


async def unpaid_renewals(
    ctx: Context, invoice_ids: Iterable[str], saved: SavedMethods
) -> list[UnpaidRenewal]:
    """Those that are not mirrored are left out."""

    async def look(invoice_id: str) -> UnpaidRenewal | None:
        case = await read_facts(ctx, ctx.database, invoice_id)
        if case is None:
            return None
        prospect = await unpaid_renewal_of(case, saved)
        if await _was_left_to_chargebee(ctx, case):
            stopped = RenewalStatus(COLLECTED_BY_CHARGEBEE.status, COLLECTED_BY_CHARGEBEE.reason)
            return replace(prospect, standing=stopped, once_approved=None)
        return prospect

    return [found for found in await at_most(ASKED_AT_ONCE, look, invoice_ids) if found]


async def _was_left_to_chargebee(ctx: Context, case: RenewalFacts) -> bool:
    """For its customer's `auto_collection`, which is not mirrored, and which only the last look knows."""
    if case.status is not Status.STOPPED or without_methods(case):
        return False
    renewal = await renewal_repository.get(ctx.database, case.invoice.id)
    follows_its_customer = case.subscription is not None and not case.subscription.auto_collection
    return follows_its_customer and renewal is not None and renewal.reason == COLLECTED_BY_CHARGEBEE.reason


async def unpaid(ctx: Context, wanted: Wanted, saved: SavedMethods | None = None) -> Unpaid:
    database, saved = ctx.database, saved or saved_methods(ctx, wanted.limit)
    # What is off now would need approval once on.
    stored = [*wanted.statuses, *([Status.OFF] if Status.NEEDS_APPROVAL in wanted.statuses else [])]
    ids = iter(await _unpaid_ids(database, wanted.user_id, stored, wanted.limit + MAX_MISSES))
    found: list[UnpaidRenewal] = []
    examined: list[str] = []
    while batch := list(islice(ids, wanted.limit - len(found))):
        examined += batch
        found += [it for it in await unpaid_renewals(ctx, batch, saved) if _matches(it, wanted.statuses)]
    own = [Total(it.currency, it.standing.status, 1, it.amount) for it in found]
    rest = await _unpaid_totals(database, wanted.user_id, stored, examined)
    return Unpaid(*await switch(ctx), found, _added_up([*own, *rest]), saved.problems)


async def coming(ctx: Context, wanted: Wanted, days: int, most_estimated: int = MAX_ESTIMATED) -> Coming:
    until, saved = ctx.clock.now() + timedelta(days=days), saved_methods(ctx, wanted.limit)
    found = await upcoming_renewals.soonest(ctx.database, until, wanted.user_id, most_estimated)

    async def with_method(it: Upcoming) -> Upcoming:
        found = await saved.of_subscription(it.user_id, it.subscription_id)
        return replace(it, has_saved_method=found.has_method if found else None)

    return Coming(
        until,
        await upcoming_renewals.count(ctx.database, until, wanted.user_id),
        await at_most(ASKED_AT_ONCE, with_method, found[: wanted.limit]),
        _added_up(Total(it.currency, UPCOMING, 1, it.estimated_amount or 0) for it in found if it.currency),
        saved.problems,
    )


def _matches(prospect: UnpaidRenewal, statuses: Collection[Status]) -> bool:
    its_own = {it.status for it in (prospect.standing, prospect.once_on) if it}
    return bool(its_own & {*statuses, UNVERIFIED}) if statuses else Status.CLOSED not in its_own


def _added_up(parts: Iterable[Total]) -> list[Total]:
    counts: Counter[tuple[str, str]] = Counter()
    amounts: Counter[tuple[str, str]] = Counter()
    for part in parts:
        counts[part.currency, part.status] += part.count
        amounts[part.currency, part.status] += part.amount
    return [Total(*key, counts[key], amounts[key]) for key in sorted(counts)]
