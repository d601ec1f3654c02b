"""Step 4 of the saga: starts a parked subscription whose invoice has been paid.

A parked subscription has a start date far in the future, by which a shop marks it as not yet paid for.
"""

from functools import partial

import structlog

from paidup.context import Context
from paidup.entitlements.periods import DAY
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror, sync
from paidup.invoices import repository as invoice_repository
from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.jobs.kinds import ACTIVATE_SUBSCRIPTION, handles
from paidup.providers import writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Invoice, Resource, Subscription
from paidup.providers.chargebee.responses import read_snapshots
from paidup.providers.errors import CallFailed
from paidup.providers.writes import Action, Attempt, History, InDoubt, Intent, IntentState

log = structlog.get_logger()

# Less a day, because a start date is worked out before its subscription is created.
_A_YEAR_AHEAD = 364 * DAY


def is_parked(subscription: Subscription, parked_after_days: int) -> bool:
    """Whether its start is so far ahead that it marks an unpaid checkout, not a planned start."""
    if subscription.status != "future" or subscription.deleted:
        return False
    if subscription.start_date is None or subscription.created_at is None:
        return False
    return subscription.start_date - subscription.created_at >= parked_after_days * DAY


async def paid_invoice_if_parked(ctx: Context, sql: Sql, subscription_id: str) -> str | None:
    """Return the paid invoice of a subscription that, as far as the mirror knows, may still be parked."""
    known = await mirror.get(sql, Subscription, subscription_id)
    if known is not None and not is_parked(known, ctx.settings.parked_after_days):
        return None
    invoice_id = await invoice_repository.invoice_funding_subscription(sql, subscription_id)
    return (
        None if known and invoice_id and await _may_be_a_planned_start(sql, known, invoice_id) else invoice_id
    )


async def has_parked_subscription(ctx: Context, invoice_id: str) -> bool:
    invoice = await mirror.get(ctx.database, Invoice, invoice_id)
    for subscription_id in invoice.plan_subscription_ids if invoice else ():
        if await paid_invoice_if_parked(ctx, ctx.database, subscription_id):
            return True
    return False


@handles(ACTIVATE_SUBSCRIPTION)
async def activate_subscription(ctx: Context, subscription_id: str) -> None:
    with spending(Priority.PAYMENT):
        await start_if_stuck(ctx, subscription_id)


async def start_if_stuck(ctx: Context, subscription_id: str) -> None:
    """Take the user's lock, and start the subscription if its invoice is still paid."""
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    user_id = subscription.customer_id if subscription else ""
    with structlog.contextvars.bound_contextvars(subscription_id=subscription_id, user_id=user_id):
        async with ctx.locks.user(user_id):
            # The mirror may not have heard of a refund yet, and a start cannot be undone.
            if invoice_id := await paid_invoice_if_parked(ctx, ctx.database, subscription_id):
                await sync.refresh_invoice(ctx, invoice_id)
            await activate(ctx, subscription_id)


async def start_subscriptions_of(ctx: Context, invoice: Invoice) -> None:
    if invoice.is_paid and invoice.plan_subscription_ids:
        async with ctx.locks.user(invoice.customer_id):
            for subscription_id in invoice.plan_subscription_ids:
                await activate(ctx, subscription_id)


async def activate(ctx: Context, subscription_id: str) -> None:
    """Start the subscription if it is paid for and parked. The caller holds the user's lock."""
    invoice_id = await paid_invoice_if_parked(ctx, ctx.database, subscription_id)
    if invoice_id is None:
        if in_doubt := await _start_in_doubt(ctx, subscription_id):
            await _catch_up(
                ctx, subscription_id, await ctx.chargebee.retrieve(Subscription, subscription_id), in_doubt
            )
        return

    async def step(attempt: Attempt) -> None:
        paid_by = await paid_invoice_if_parked(ctx, ctx.database, subscription_id)
        if paid_by != invoice_id:  # The mirror has changed, so the wrong invoice's intents were read.
            if paid_by:
                attempt.raise_if_in_doubt()
            return await activate(ctx, subscription_id)
        in_doubt = await _start_in_doubt(ctx, subscription_id)
        subscription = await ctx.chargebee.retrieve(Subscription, subscription_id)
        if (
            subscription is None
            or not is_parked(subscription, ctx.settings.parked_after_days)
            or await _may_be_a_planned_start(ctx.database, subscription, invoice_id)
        ):
            await _catch_up(ctx, subscription_id, subscription, in_doubt)
        elif refusal := attempt.final_refusal():
            await _report_refusal(ctx, subscription, invoice_id, refusal)
        else:
            await _start(ctx, subscription, attempt.history, as_zero=bool(attempt.refusals))

    await ctx.writes.execute(invoice_id, step)


async def _may_be_a_planned_start(sql: Sql, parked: Subscription, invoice_id: str) -> bool:
    """Whether its start date may be intended: under a year ahead, and paid outside Primer."""
    is_due_within_a_year = (parked.start_date or 0) - (parked.created_at or 0) < _A_YEAR_AHEAD
    return is_due_within_a_year and not await invoice_repository.tenders_of(sql, [invoice_id])


async def _start_in_doubt(ctx: Context, subscription_id: str) -> Intent | None:
    start = await writes.last_start(ctx.database, subscription_id)
    return start if start and start.is_in_doubt else None


async def _start(ctx: Context, subscription: Subscription, history: History, *, as_zero: bool) -> None:
    # Send the current time as the start date. If Chargebee refuses that, send 0.
    # A new key each time is safe: only a future subscription takes a start date.
    parameters = {"start_date": 0 if as_zero else to_unix(ctx.chargebee.transport.last_answered_at)}
    async with ctx.database.transaction() as transaction:
        intent = await ctx.writes.claim(
            transaction, history, Action.START_SUBSCRIPTION, subscription.id, parameters
        )
    write = partial(ctx.chargebee.update_subscription, subscription.id)
    snapshots = await ctx.writes.send(intent, write, read_snapshots)
    if not snapshots.subscriptions:
        raise InDoubt(CallFailed("Chargebee's answer holds no subscription"))
    await _commit(ctx, list(snapshots.all()), intent, IntentState.DONE)
    log.info("subscription_started", subscription_id=subscription.id)


async def _catch_up(
    ctx: Context, subscription_id: str, subscription: Subscription | None, start: Intent | None
) -> None:
    """Mirror a subscription that needs no start, and finish our start if its reply was lost."""
    if subscription is None and (known := await mirror.get(ctx.database, Subscription, subscription_id)):
        subscription = known.as_deleted()
    fresh: list[Resource] = [subscription] if subscription else []
    if start is None:
        return await sync.apply(ctx, fresh=fresh)
    if invoice := await ctx.chargebee.retrieve(Invoice, start.resource_id):
        fresh.append(invoice)
    has_started = subscription is not None and subscription.status != "future"
    await _commit(ctx, fresh, start, IntentState.DONE if has_started else IntentState.REFUSED)


async def _commit(ctx: Context, fresh: list[Resource], start: Intent, outcome: IntentState) -> None:
    batch = await sync.gather(ctx, fresh=fresh)
    async with ctx.database.transaction() as transaction:
        await writes.finish(transaction, start.resource_id, start.action, start.subject, outcome)
        await sync.post(ctx, transaction, batch)
        if outcome is IntentState.DONE:
            await findings.clear(
                transaction, [start.subject], [FindingKind.ACTIVATION_REFUSED], ctx.clock.now()
            )
            await report_second_invoices(ctx, transaction, start)


async def _report_refusal(ctx: Context, subscription: Subscription, invoice_id: str, refusal: str) -> None:
    await sync.apply(ctx, fresh=[subscription])
    finding = Finding(
        FindingKind.ACTIVATION_REFUSED,
        subscription.id,
        subscription.customer_id,
        invoice_id,
        evidence={"answer": refusal},
    )
    await findings.report(ctx.database, finding, ctx.clock.now())


async def report_second_invoices(ctx: Context, sql: Sql, start: Intent) -> None:
    """Report any invoice that an early start raised for the term that was paid in advance."""
    subscription = await mirror.get(sql, Subscription, start.subject)
    advance = await mirror.get(sql, Invoice, start.resource_id)
    if subscription is None or advance is None:
        return
    started_at = subscription.started_at or subscription.current_term_start or to_unix(start.created_at)
    plans = {line.entity_id for line in advance.line_items if line.is_plan}
    for invoice in await mirror.unpaid_invoices_of(sql, subscription.customer_id):
        if invoice.id != advance.id and any(
            line.entity_id in plans
            and invoice.subscription_of(line) == subscription.id
            and abs(line.date_from - started_at) <= SAME_TERM_SECONDS
            for line in invoice.line_items
        ):
            finding = Finding(
                FindingKind.SECOND_FIRST_INVOICE,
                invoice.id,
                invoice.customer_id,
                invoice.id,
                amount=invoice.amount_due,
                currency=invoice.currency_code,
                evidence={"subscription_id": subscription.id, "advance_invoice_id": advance.id},
            )
            await findings.report(sql, finding, ctx.clock.now())
