"""Finds what has come to rest in the wrong place, above all a paid subscription that is still parked."""

from collections.abc import AsyncIterator, Awaitable, Callable, Mapping, Sequence
from datetime import timedelta

from paidup.billing.service import Billing
from paidup.entitlements.model import CreditStatus
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.store import Finding
from paidup.infra.clock import Clock, from_unix
from paidup.infra.database import Database
from paidup.infra.errors import describe
from paidup.invoices import mirror
from paidup.invoices import repository as invoice_repository
from paidup.jobs import store as jobs
from paidup.payments import intents, store
from paidup.payments.activation import Activator, is_parked
from paidup.payments.intents import IntentState
from paidup.payments.kinds import ACTIVATE_SUBSCRIPTION, ADVANCE_PAYMENT, SURVEY_PARKED
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import IDS_IN_A_FILTER, Chargebee
from paidup.providers.chargebee.records import Invoice, R, Subscription
from paidup.providers.errors import Unreadable

SURVEY_EVERY_SECONDS = 86_400
RETRY_REFUSED_START_AFTER = timedelta(hours=1)
REVIVE_AFTER = timedelta(minutes=15)
# If a start's reply was lost, its second invoice comes through the poller, well within this.
_WATCH_STARTS_FOR = timedelta(hours=1)
_WATCH_MERGES_FOR = timedelta(hours=1)
_MAX_REOPENED_AT_ONCE = 1000

OnUnreadable = Callable[[Unreadable], Awaitable[None]]


class Watchdog:
    def __init__(
        self, database: Database, chargebee: Chargebee, billing: Billing, activator: Activator, clock: Clock
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._activator = activator
        self._clock = clock

    async def run(self) -> None:
        """Looks at the mirror, so an idle site pays nothing for it."""
        database, now = self._database, self._clock.now()
        refused = await findings.open_subjects(
            database, FindingKind.ACTIVATION_REFUSED, now - RETRY_REFUSED_START_AFTER
        )
        stuck = set(await self.stuck_in_mirror())
        await self._report_doubtful_starts(set(await self._paid_and_parked()) - stuck)
        starts = await intents.starts_open_or_since(database, now - _WATCH_STARTS_FOR)
        in_doubt = {
            start.subject for start in starts if start.state is IntentState.OPEN and start.held_until < now
        }
        await jobs.enqueue_if_absent(database, ACTIVATE_SUBSCRIPTION, (stuck - refused) | in_doubt, now)

        reopened = await store.in_review_on_a_changed_invoice(database, _MAX_REOPENED_AT_ONCE)
        reopened += await store.refused_before_a_merge(database, now - _WATCH_MERGES_FOR)
        # Whoever paid is never given up on, even when an outage has outlasted the job's attempts.
        under_way = await store.under_way(database, now - REVIVE_AFTER)
        abandoned = await jobs.unattended(database, ADVANCE_PAYMENT, under_way, now - REVIVE_AFTER)
        await jobs.enqueue_if_absent(database, ADVANCE_PAYMENT, {*reopened, *abandoned}, now)

        for start in starts:
            if start.state is IntentState.DONE:
                await self._activator.report_second_invoices(database, start)
        await self._close_settled_findings(stuck)
        await self._billing.release_repriced()

    async def stuck_in_mirror(self) -> list[str]:
        return [
            it for it in await self._paid_and_parked() if await self._activator.stuck_on(self._database, it)
        ]

    async def _report_doubtful_starts(self, ids: set[str]) -> None:
        database, now, kind = self._database, self._clock.now(), FindingKind.START_IN_DOUBT
        known = {it.subject for it, _ in await findings.standing_of_kind(database, kind, None)}
        await findings.clear(database, known - ids, [kind], now)
        for subscription in await mirror.get_each(database, Subscription, ids - known):
            invoice_id = await invoice_repository.invoice_funding_subscription(database, subscription.id)
            evidence = {"start_date": from_unix(subscription.start_date or 0)}
            finding = Finding(kind, subscription.id, subscription.customer_id, invoice_id, evidence=evidence)
            await findings.report(database, finding, now)

    async def _paid_and_parked(self) -> list[str]:
        rows = await self._database.fetch(
            """SELECT id FROM subscriptions
               WHERE status = 'future' AND start_date - created_at >= make_interval(hours => 24 * $1)
                 AND EXISTS (SELECT FROM invoices WHERE funded_subscription_ids @> ARRAY[subscriptions.id])
               ORDER BY id""",
            self._activator.parked_after_days,
        )
        return [row["id"] for row in rows]

    async def _close_settled_findings(self, stuck: set[str]) -> None:
        database, now = self._database, self._clock.now()
        refused = await findings.open_subjects(database, FindingKind.ACTIVATION_REFUSED)
        await findings.clear(database, refused - stuck, [FindingKind.ACTIVATION_REFUSED], now)
        for invoice_id in await findings.open_subjects(database, FindingKind.SECOND_FIRST_INVOICE):
            status = await invoice_repository.status_of(database, invoice_id)
            if status is not None and status.standing is not CreditStatus.UNPAID:
                await findings.clear(database, [invoice_id], [FindingKind.SECOND_FIRST_INVOICE], now)

    async def survey(self) -> None:
        """Brings into the mirror what got stuck before the cut-over, or whose events never came."""
        with spending(Priority.BACKGROUND, patience_seconds=300):
            async for subscription, invoice in self.paid_and_parked_at_chargebee(self._dead_letter):
                try:
                    await self._billing.apply(hints=[subscription, invoice])
                except Unreadable as error:
                    await self._dead_letter(error)
        await self.run()

    async def paid_and_parked_at_chargebee(
        self, on_unreadable: OnUnreadable | None = None, where: Mapping[str, Sequence[str]] | None = None
    ) -> AsyncIterator[tuple[Subscription, Invoice]]:
        """Three requests for each hundred parked subscriptions."""
        days = self._activator.parked_after_days
        async for page in self._chargebee.listed(Subscription, {"status": ["future"], **(where or {})}):
            parked = {row.id: row for row in await _readable(page, on_unreadable) if is_parked(row, days)}
            ids = list(parked)
            for at in range(0, len(ids), IDS_IN_A_FILTER):
                paid = {"subscription_id": ids[at : at + IDS_IN_A_FILTER], "status": ["paid"]}
                async for invoices in self._chargebee.listed(Invoice, paid):
                    for invoice in await _readable(invoices, on_unreadable):
                        for subscription_id in parked.keys() & invoice.plan_subscription_ids:
                            yield parked[subscription_id], invoice

    async def _dead_letter(self, error: Unreadable) -> None:
        await jobs.dead_letter(
            self._database, SURVEY_PARKED, describe(error), describe(error), self._clock.now()
        )


async def _readable(rows: list[R | Unreadable], on_unreadable: OnUnreadable | None) -> list[R]:
    for row in rows:
        if isinstance(row, Unreadable):
            if on_unreadable is None:
                raise row
            await on_unreadable(row)
    return [row for row in rows if not isinstance(row, Unreadable)]
