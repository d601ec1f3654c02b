"""Finds paid subscriptions that are still parked, and keeps the findings about starts up to date."""

from collections.abc import AsyncIterator, Mapping, Sequence
from datetime import timedelta

from paidup.context import Context
from paidup.entitlements.model import CreditStatus
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import from_unix
from paidup.infra.errors import describe
from paidup.invoices import mirror, sync
from paidup.invoices import repository as invoice_repository
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ACTIVATE_SUBSCRIPTION, SURVEY_PARKED, handles
from paidup.providers import writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import IDS_IN_A_FILTER
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.errors import Unreadable
from paidup.providers.writes import IntentState
from paidup.subscriptions import activation
from paidup.subscriptions.activation import is_parked

RETRY_REFUSED_START_AFTER = timedelta(hours=1)
# If a start's reply was lost, its second invoice comes through the poller, well within this.
_WATCH_STARTS_FOR = timedelta(hours=1)


async def run(ctx: Context) -> None:
    """Enqueue the starts that are due. It reads only our tables, so it costs no provider request."""
    database, now = ctx.database, ctx.clock.now()
    refused = await findings.open_subjects(
        database, FindingKind.ACTIVATION_REFUSED, now - RETRY_REFUSED_START_AFTER
    )
    stuck = set(await stuck_in_mirror(ctx))
    await _report_doubtful_starts(ctx, set(await _paid_and_parked(ctx)) - stuck)
    starts = await writes.starts_open_or_since(database, now - _WATCH_STARTS_FOR)
    in_doubt = {
        start.subject for start in starts if start.state is IntentState.OPEN and start.held_until < now
    }
    await jobs.enqueue_if_absent(database, ACTIVATE_SUBSCRIPTION, (stuck - refused) | in_doubt, now)

    for start in starts:
        if start.state is IntentState.DONE:
            await activation.report_second_invoices(ctx, database, start)
    await _close_settled_findings(ctx, stuck)
    await writes.lapse_abandoned_changes(database, now)


async def stuck_in_mirror(ctx: Context) -> list[str]:
    return [
        it
        for it in await _paid_and_parked(ctx)
        if await activation.paid_invoice_if_parked(ctx, ctx.database, it)
    ]


async def _report_doubtful_starts(ctx: Context, ids: set[str]) -> None:
    database, now, kind = ctx.database, ctx.clock.now(), FindingKind.START_IN_DOUBT
    known = {it.subject for it, _ in await findings.unresolved_of_kind(database, kind, None)}
    await findings.clear(database, known - ids, [kind], now)
    for subscription in await mirror.get_each(database, Subscription, ids - known):
        invoice_id = await invoice_repository.invoice_funding_subscription(database, subscription.id)
        evidence = {"start_date": from_unix(subscription.start_date or 0)}
        finding = Finding(kind, subscription.id, subscription.customer_id, invoice_id, evidence=evidence)
        await findings.report(database, finding, now)


async def _paid_and_parked(ctx: Context) -> list[str]:
    rows = await ctx.database.fetch(
        """SELECT id FROM subscriptions
           WHERE status = 'future' AND start_date - created_at >= make_interval(hours => 24 * $1)
             AND EXISTS (SELECT FROM invoice_view WHERE funded_subscription_ids @> ARRAY[subscriptions.id])
           ORDER BY id""",
        ctx.settings.parked_after_days,
    )
    return [row["id"] for row in rows]


async def _close_settled_findings(ctx: Context, stuck: set[str]) -> None:
    database, now = ctx.database, ctx.clock.now()
    refused = await findings.open_subjects(database, FindingKind.ACTIVATION_REFUSED)
    await findings.clear(database, refused - stuck, [FindingKind.ACTIVATION_REFUSED], now)
    for invoice_id in await findings.open_subjects(database, FindingKind.SECOND_FIRST_INVOICE):
        status = await invoice_repository.status_of(database, invoice_id)
        if status is not None and status.credit_status is not CreditStatus.UNPAID:
            await findings.clear(database, [invoice_id], [FindingKind.SECOND_FIRST_INVOICE], now)


@handles(SURVEY_PARKED)
async def survey(ctx: Context) -> None:
    """Mirror the paid, parked subscriptions from before the cut-over, or whose events never came."""
    with spending(Priority.BACKGROUND, patience_seconds=300):
        async for found in paid_and_parked_at_chargebee(ctx):
            try:
                if isinstance(found, Unreadable):
                    raise found
                await sync.apply(ctx, hints=found)
            except Unreadable as error:
                cause = describe(error)
                await jobs.dead_letter(ctx.database, SURVEY_PARKED, cause, cause, ctx.clock.now())
    await run(ctx)


async def paid_and_parked_at_chargebee(
    ctx: Context, where: Mapping[str, Sequence[str]] | None = None
) -> AsyncIterator[tuple[Subscription, Invoice] | Unreadable]:
    """Yield each with its paid invoice. It takes three requests for a hundred parked subscriptions."""
    async for page in ctx.chargebee.listed(Subscription, {"status": ["future"], **(where or {})}):
        parked = {}
        for row in page:
            if isinstance(row, Unreadable):
                yield row
            elif is_parked(row, ctx.settings.parked_after_days):
                parked[row.id] = row
        ids = list(parked)
        for at in range(0, len(ids), IDS_IN_A_FILTER):
            paid = {"subscription_id": ids[at : at + IDS_IN_A_FILTER], "status": ["paid"]}
            async for invoices in ctx.chargebee.listed(Invoice, paid):
                for invoice in invoices:
                    if isinstance(invoice, Unreadable):
                        yield invoice
                        continue
                    for subscription_id in parked.keys() & invoice.plan_subscription_ids:
                        yield parked[subscription_id], invoice
