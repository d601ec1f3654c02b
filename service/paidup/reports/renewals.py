"""Reports who would be charged, how much and when, by the dunning policy. It changes nothing."""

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

# The most of each list that is shown. Each costs about two Primer requests.
MAX_LISTED = 1000
# How many unseen invoices may turn out not to match before the search ends.
MAX_MISSES = 200
# The most upcoming renewals whose amounts are added up.
MAX_ESTIMATED = 10_000
_PRIMER_READS_AT_ONCE = 4
APPROVABLE = (Status.NEEDS_APPROVAL, Status.EXHAUSTED)
# The status of an invoice that depends on saved methods which could not be read.
UNVERIFIED = "unverified"
# The status of an invoice that is new or has changed since the last sweep.
UNSEEN = "unseen"
UPCOMING = "upcoming"
DUE_AT = "to_timestamp(coalesce(snapshot ->> 'due_date', snapshot ->> 'date', '0')::bigint)"
# The first SELECT includes paid invoices, because a charge's outcome still has to be found out.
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


@dataclass(frozen=True)
class RenewalFilter:
    limit: int
    user_id: str | None = None
    # Any, if empty.
    statuses: Collection[Status] = ()


@dataclass(frozen=True)
class RenewalStatus:
    """A dunning decision without its saved method, whose token must not be shown."""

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
    # Its status now. This name, like `prospects`, is a field of the `--json` output.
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


@dataclass(frozen=True)
class Total:
    currency: str
    status: str
    count: int
    amount: int


@dataclass(frozen=True)
class Unpaid:
    # None while renewals are off.
    on_since: datetime | None
    is_paused: bool
    prospects: list[UnpaidRenewal]
    # These cover every match. Those beyond the limit count by their status at the last sweep.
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
class UpcomingRenewals:
    until: datetime
    count: int
    renewals: list[Upcoming]
    # They leave out those that have no estimate, and any beyond `MAX_ESTIMATED`.
    estimated_totals: list[Total]
    problems: list[str]


@dataclass(frozen=True)
class FoundMethods:
    methods: Sequence[Method] = ()
    # None if Primer did not have to be asked.
    has_method: HasMethod | None = None


class SavedMethods:
    """Reads saved payment methods from Primer for one report, within a deadline.

    After one failure Primer is not asked again, and the report goes on without them.
    """

    def __init__(self, ctx: Context, within_seconds: float) -> None:
        self._ctx = ctx
        self.problems: list[str] = []
        self._seconds = within_seconds
        self._deadline = time.monotonic() + within_seconds
        self._of_invoice: dict[str, FoundMethods | None] = {}

    async def if_needed(self, facts: RenewalFacts) -> FoundMethods | None:
        """Read the methods if the decision depends on them. Return None if Primer could not be read."""
        if without_methods(facts):
            return FoundMethods()
        if facts.invoice.id not in self._of_invoice:
            read = partial(payment_methods.for_renewal, self._ctx, facts)
            found = await self._ask(facts.invoice.customer_id, facts.subscription_id, read)
            self._of_invoice[facts.invoice.id] = found
        return self._of_invoice[facts.invoice.id]

    async def of_subscription(self, user_id: str, subscription_id: str) -> FoundMethods | None:
        read = partial(payment_methods.of_subscription, self._ctx, user_id, subscription_id)
        return await self._ask(user_id, subscription_id, read)

    def known(self, invoice_id: str) -> Sequence[Method]:
        """Return the methods that have already been read for the invoice."""
        return (self._of_invoice.get(invoice_id) or FoundMethods()).methods

    async def _ask(
        self, user_id: str, subscription_id: str, read: Callable[[], Awaitable[list[Method]]]
    ) -> FoundMethods | None:
        if self.problems:
            return None
        try:
            async with asyncio.timeout(self._deadline - time.monotonic()):
                if methods := await read():
                    return FoundMethods(methods, HasMethod.YES)
                return await self._possible_methods(user_id, subscription_id)
        except DatabaseUnavailable:
            raise
        except (PaidupError, TimeoutError) as error:
            why = describe(error) if error.args else f"no full answer within {self._seconds:g} s"
            self.problems[:] = [f"Primer's saved methods could not be read: {why}"]
            return None

    async def _possible_methods(self, user_id: str, subscription_id: str) -> FoundMethods:
        """Return the methods that could be charged once the service has mirrored earlier invoices."""
        invoices = await mirror.of_user(self._ctx.database, Invoice, user_id)
        if any(it.is_paid and subscription_id in it.recurring_subscription_ids for it in invoices):
            return FoundMethods((), HasMethod.NO)
        methods = [
            Method(it.token, it.analytics_id or it.token, as_utc(it.created_at or from_unix(0)))
            for it in await self._ctx.primer.saved_methods(user_id)
        ]
        return FoundMethods(methods, HasMethod.MAYBE if methods else HasMethod.NO)


async def unpaid(ctx: Context, wanted: RenewalFilter, saved: SavedMethods | None = None) -> Unpaid:
    """Report on the unpaid invoices that match."""
    database, saved = ctx.database, saved or saved_methods(ctx, wanted.limit)
    # An invoice that is `off` now would need approval once renewals are on.
    stored = [*wanted.statuses, *([Status.OFF] if Status.NEEDS_APPROVAL in wanted.statuses else [])]
    ids = iter(await _unpaid_ids(database, wanted.user_id, stored, wanted.limit + MAX_MISSES))
    found: list[UnpaidRenewal] = []
    examined: list[str] = []
    while batch := list(islice(ids, wanted.limit - len(found))):
        examined += batch
        found += [it for it in await unpaid_renewals(ctx, batch, saved) if _matches(it, wanted.statuses)]
    own = [Total(it.currency, it.standing.status, 1, it.amount) for it in found]
    rest = await _unpaid_totals(database, wanted.user_id, stored, examined)
    return Unpaid(*await read_switch(ctx), found, _sum_totals([*own, *rest]), saved.problems)


async def upcoming(
    ctx: Context, wanted: RenewalFilter, days: int, max_estimated: int = MAX_ESTIMATED
) -> UpcomingRenewals:
    """Report on the renewals that Chargebee will raise within `days`."""
    until, saved = ctx.clock.now() + timedelta(days=days), saved_methods(ctx, wanted.limit)
    found = await upcoming_renewals.soonest(ctx.database, until, wanted.user_id, max_estimated)

    async def with_method(it: Upcoming) -> Upcoming:
        found = await saved.of_subscription(it.user_id, it.subscription_id)
        return replace(it, has_saved_method=found.has_method if found else None)

    return UpcomingRenewals(
        until,
        await upcoming_renewals.count(ctx.database, until, wanted.user_id),
        await at_most(_PRIMER_READS_AT_ONCE, with_method, found[: wanted.limit]),
        _sum_totals(Total(it.currency, UPCOMING, 1, it.estimated_amount or 0) for it in found if it.currency),
        saved.problems,
    )


async def unpaid_renewals(
    ctx: Context, invoice_ids: Iterable[str], saved: SavedMethods
) -> list[UnpaidRenewal]:
    """Report on these invoices, leaving out any that is not mirrored."""

    async def report_on(invoice_id: str) -> UnpaidRenewal | None:
        facts = await read_facts(ctx, ctx.database, invoice_id)
        if facts is None:
            return None
        renewal = await _unpaid_renewal_of(facts, saved)
        if await _was_left_to_chargebee(ctx, facts):
            stopped = RenewalStatus(COLLECTED_BY_CHARGEBEE.status, COLLECTED_BY_CHARGEBEE.reason)
            return replace(renewal, standing=stopped, once_approved=None)
        return renewal

    return [found for found in await at_most(_PRIMER_READS_AT_ONCE, report_on, invoice_ids) if found]


async def status_of(facts: RenewalFacts, saved: SavedMethods) -> RenewalStatus:
    found = await saved.if_needed(facts)
    if found is None:
        return RenewalStatus(UNVERIFIED)
    decision = decide(facts, found.methods)
    if decision.status is Status.SCHEDULED:
        return RenewalStatus(decision.status, next_attempt_at=max(decision.at or facts.now, facts.now))
    until = decision.at if decision.at and decision.at > facts.now else None
    return RenewalStatus(decision.status, decision.reason, until=until)


def saved_methods(ctx: Context, how_many: int = 1) -> SavedMethods:
    return SavedMethods(ctx, 10 + how_many / 5)


async def read_facts(ctx: Context, sql: Sql, invoice_id: str) -> RenewalFacts | None:
    """Read an invoice's dunning facts. Renewals count as off while paidup is read-only."""
    facts = await renewal_facts.read(ctx, sql, invoice_id)
    return replace(facts, on_since=None) if facts and ctx.settings.read_only else facts


async def read_switch(ctx: Context) -> tuple[datetime | None, bool]:
    """Return when renewals were turned on, and whether their queue is paused."""
    states = await queues.states(ctx.database, ctx.clock.now())
    is_paused = any(state.paused for state in states if state.name == Queue.RENEWALS)
    return None if ctx.settings.read_only else await renewal_repository.on_since(ctx.database), is_paused


async def _unpaid_ids(sql: Sql, user_id: str | None, statuses: Collection[str], limit: int) -> list[str]:
    """List the matching invoices, longest due first. Unseen ones match any status."""
    rows = await sql.fetch(f"{_UNPAID} ORDER BY due_at, invoice_id LIMIT $3", user_id, list(statuses), limit)
    return [row["invoice_id"] for row in rows]


def _matches(renewal: UnpaidRenewal, statuses: Collection[Status]) -> bool:
    own_statuses = {it.status for it in (renewal.standing, renewal.once_on) if it}
    return bool(own_statuses & {*statuses, UNVERIFIED}) if statuses else Status.CLOSED not in own_statuses


async def _unpaid_totals(
    sql: Sql, user_id: str | None, statuses: Collection[str], excluded: Collection[str]
) -> list[Total]:
    rows = await sql.fetch(
        f"""SELECT currency, status, count(*), sum(amount) FROM ({_UNPAID}) AS wanted
            WHERE invoice_id NOT IN (SELECT unnest($3::text[])) GROUP BY 1, 2""",
        user_id,
        list(statuses),
        list(excluded),
    )
    return [Total(currency, status, count, int(amount)) for currency, status, count, amount in rows]


def _sum_totals(parts: Iterable[Total]) -> list[Total]:
    counts: Counter[tuple[str, str]] = Counter()
    amounts: Counter[tuple[str, str]] = Counter()
    for part in parts:
        counts[part.currency, part.status] += part.count
        amounts[part.currency, part.status] += part.amount
    return [Total(*key, counts[key], amounts[key]) for key in sorted(counts)]


async def _unpaid_renewal_of(facts: RenewalFacts, saved: SavedMethods) -> UnpaidRenewal:
    current, once_on, once_approved = await status_of(facts, saved), None, None
    as_if = replace(facts, on_since=facts.on_since or facts.now)
    if current.status == Status.OFF:
        once_on = await status_of(as_if, saved)
    if (once_on or current).status in APPROVABLE:
        as_if = replace(as_if, approved_at=facts.now)
        once_approved = await status_of(as_if, saved)
    found = await saved.if_needed(as_if)
    invoice, charge = facts.invoice, facts.live_charge
    return UnpaidRenewal(
        invoice.id,
        invoice.customer_id,
        facts.subscription_id,
        facts.billing_reason,
        charge.amount if charge else invoice.amount_due or 0,
        invoice.currency_code,
        facts.due_at,
        current,
        len(facts.own_charges),
        facts.decline_reason or None,
        found.has_method if found else None,
        once_on,
        once_approved,
        charge is not None and charge.stays_unknown(facts.now),
    )


async def _was_left_to_chargebee(ctx: Context, facts: RenewalFacts) -> bool:
    """Whether the last sweep found the customer's `auto_collection` on. The mirror does not hold it."""
    if facts.status is not Status.STOPPED or without_methods(facts):
        return False
    renewal = await renewal_repository.get(ctx.database, facts.invoice.id)
    follows_its_customer = facts.subscription is not None and not facts.subscription.auto_collection
    return follows_its_customer and renewal is not None and renewal.reason == COLLECTED_BY_CHARGEBEE.reason
