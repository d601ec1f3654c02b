"""The stages of a cut-over from an old system, and the checks and decisions that come before it."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from enum import StrEnum
from functools import partial

from paidup.context import Context
from paidup.entitlements.grants import entitlements
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import PaidupError, printable
from paidup.infra.setting_values import TimeWithoutOffset
from paidup.infra.tasks import at_most
from paidup.invoices import backfill, cursor, mirror, sync
from paidup.invoices import credits as invoice_credits
from paidup.invoices import cutover as invoice_cutover
from paidup.invoices import repository as invoice_repository
from paidup.invoices.model import MirroredInvoice, became_paid_at
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT
from paidup.payments import cutover
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments.model import Payment
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import END_OF_TIME
from paidup.providers.chargebee.records import Invoice
from paidup.providers.primer.records import WITHOUT_MONEY, read_summary
from paidup.wallet import repository as wallets

# An older payment becomes the finding `undecided_payment` if a reconciliation ever comes to record it.
LOOK_BACK = timedelta(days=90)
# The allowed difference between this machine's clock and the operator's.
_CLOCK_SLACK = timedelta(seconds=30)
_BUDGET_WAIT_SECONDS = 65
_PRIMER_READS_AT_ONCE = 8


class Stage(StrEnum):
    NEW = "new"
    WATCHING = "watching"
    COPIED = "copied"
    MOVING_IN = "moving_in"
    LIVE = "live"


NEXT_STEP = {
    Stage.NEW: "Run `paidup serve`. On a site with history, set PAIDUP_READ_ONLY=true first.",
    Stage.WATCHING: "Copy Chargebee's history, with `paidup backfill --apply`.",
    Stage.COPIED: "Stop the old system, note the time, and preview with `paidup cutover --at TIME`.",
    Stage.MOVING_IN: "Load the old balances with `paidup import-balances`, then run `paidup cutover finish`.",
    Stage.LIVE: "Nothing: the cut-over has ended.",
}


class WrongStage(PaidupError):
    pass


@dataclass(frozen=True)
class OldPayment:
    """A payment whose invoice was unpaid at the cut-over. paidup credits it, unless the old system has."""

    payment_id: str
    invoice_id: str
    user_id: str
    amount: int
    currency: str
    made_at: datetime
    credits: int
    # None until an operator has decided.
    was_credited: bool | None


@dataclass
class UserCredits:
    user_id: str
    # Granted, less what is taken back.
    credits: int = 0
    # By currency: the totals of the invoices that became paid.
    paid: dict[str, int] = field(default_factory=dict)


async def stage_of(sql: Sql) -> Stage:
    if await invoice_cutover.start_from(sql):
        return Stage.MOVING_IN if await invoice_cutover.is_moving_in(sql) else Stage.LIVE
    if await cursor.read_from(sql) is None:
        return Stage.NEW
    return Stage.COPIED if await backfill.has_finished(sql) else Stage.WATCHING


async def require(sql: Sql, action: str, *allowed: Stage) -> Stage:
    if (stage := await stage_of(sql)) not in allowed:
        raise WrongStage(f"{action} is not possible at the stage `{stage}`. Next: {NEXT_STEP[stage]}")
    return stage


async def check_start(ctx: Context, configured: datetime | None, *, may_write: bool) -> bool:
    """Raise unless paidup may start. Return whether this start fixes a cut-over from an old system.

    A site without history needs no preparation: its first start fixes the cut-over.
    """
    if await invoice_cutover.start_from(ctx.database):
        return False
    try:
        return await _check_first_start(ctx, configured, may_write=may_write)
    except PaidupError:
        if await invoice_cutover.start_from(ctx.database):  # Another replica has fixed it meanwhile.
            return False
        raise


def check_time(ctx: Context, at: datetime) -> None:
    if isinstance(at, TimeWithoutOffset):
        raise PaidupError(
            f"The cut-over's time needs an offset: {at:%Y-%m-%dT%H:%M:%S}Z for UTC, or such as +02:00."
        )
    if (ahead := at - ctx.clock.now()) > _CLOCK_SLACK:
        raise PaidupError(
            f"The cut-over's time is {round(ahead.total_seconds() / 60)} minutes in the future, and "
            "what is paid until then would earn nothing. Give the time at which the old system stopped."
        )


async def old_payments(ctx: Context, at: datetime) -> list[OldPayment]:
    """List the payments that the old system may have credited, before a cut-over at `at` is fixed.

    Each was made before `at` and not recorded in time, or made after it and recorded by something else.
    """
    await _catch_up(ctx)
    ids = await invoice_repository.unpaid_or_changed_since(ctx.database, at)
    invoices = {
        it.id: it
        for it in await mirror.get_each(ctx.database, Invoice, ids)
        if it.is_payable or (it.is_paid and became_paid_at(it) >= to_unix(at))
    }
    if not invoices:
        return []
    # Primer's list lags, so add the payments that webhooks have announced.
    payment_ids = {it.id for it in await payments.of_orders(ctx.database, list(invoices))}
    async for page in ctx.primer.search(from_date=at - LOOK_BACK):
        payment_ids |= {row.id for row in map(read_summary, page.rows) if row.order_id in invoices}
    found = []
    for seen in filter(
        None, await at_most(_PRIMER_READS_AT_ONCE, partial(payment_facts.look, ctx), payment_ids)
    ):
        payment = seen.on_top_of(await payments.get(ctx.database, seen.id))
        invoice = invoices.get(payment.order_id)
        # An old system may credit what is only authorized, or still settling.
        has_money = not (payment.is_pending or payment.has_failed or payment.full_reversal_reason)
        if invoice and has_money and (invoice.is_paid or payment.primer_created_at < at):
            found.append(await _old_payment_of(ctx, payment, invoice))
    return sorted(found, key=lambda it: (it.made_at, it.payment_id))


async def undecided_since(ctx: Context) -> list[OldPayment]:
    """List the undecided payments that have turned up since the cut-over."""
    found = []
    for payment_id in sorted(await findings.open_subjects(ctx.database, FindingKind.UNDECIDED_PAYMENT)):
        payment = await payments.get(ctx.database, payment_id)
        if payment and (invoice := await mirror.get(ctx.database, Invoice, payment.order_id)):
            found.append(await _old_payment_of(ctx, payment, invoice))
    return found


async def decide(ctx: Context, wanted: Collection[OldPayment], was_credited: bool, by: Operator) -> None:
    """Store whether the old system credited these payments, for all of them or none.

    Each is then recorded in Chargebee as soon as paidup may write.
    """
    now = ctx.clock.now()
    async with ctx.database.transaction() as transaction:
        is_fixed = await invoice_cutover.start_from(transaction, hold=True) is not None
        for user_id in sorted({it.user_id for it in wanted}):
            await wallets.lock(transaction, user_id)
        for it in wanted:
            status = await invoice_repository.status_of(transaction, it.invoice_id)
            if is_fixed and status and status.paid_before_start is not None:
                raise WrongStage(f"Invoice {it.invoice_id} has been paid and posted. Nothing was changed.")
            await cutover.decide(transaction, it.payment_id, it.invoice_id, was_credited, now)
            before, after = {"was_credited": it.was_credited}, {"was_credited": was_credited}
            await audit.record(
                transaction, by, "decide_payment", it.payment_id, it.user_id, before, after, now
            )
        await jobs.enqueue(transaction, ADVANCE_PAYMENT, [it.payment_id for it in wanted], now)


async def credits_since(sql: Sql, since: datetime, now: datetime) -> list[UserCredits]:
    """Preview from the mirror what paidup would grant each user for a cut-over at `since`."""
    found = []
    for user_id, invoice_ids in (await invoice_repository.changed_since_by_user(sql, since)).items():
        invoices = [
            _as_judged_at(to_unix(since), it)
            for it in await invoice_repository.load(sql, user_id, invoice_ids)
        ]
        facts = await invoice_credits.account_facts(sql, invoices)
        earned = entitlements(facts, to_unix(now), to_unix(since))
        paid: Counter[str] = Counter()
        for it in invoices:
            if it.is_paid and not it.paid_before_start:
                paid[it.invoice.currency_code] += it.invoice.total or 0
        credits = sum(sum(earned[it.invoice.id].credits.values()) for it in invoices)
        if credits or paid:
            found.append(UserCredits(user_id, credits, dict(paid)))
    return found


async def _check_first_start(ctx: Context, configured: datetime | None, *, may_write: bool) -> bool:
    if configured:
        check_time(ctx, configured)
    if not may_write or not await _has_history(ctx):
        return False
    stage = await stage_of(ctx.database)
    refusal = "Customers have paid on this site before, so paidup has to move in first (docs/adopting.md)."
    if stage is Stage.NEW:
        raise WrongStage(f"{refusal} Start it with PAIDUP_READ_ONLY=true, then run `paidup cutover`.")
    if stage is Stage.WATCHING:
        raise WrongStage(f"{refusal} Keep PAIDUP_READ_ONLY=true. Next: {NEXT_STEP[stage]}")
    if configured is None:
        raise WrongStage(f"{refusal} Set PAIDUP_START_FROM to the time at which the old system stopped.")
    if undecided := [it for it in await old_payments(ctx, configured) if it.was_credited is None]:
        ids = ", ".join(printable(it.payment_id) for it in undecided[:10]) + ", ..." * (len(undecided) > 10)
        raise WrongStage(
            f"The old system may have credited {len(undecided):,} payment(s) that paidup would credit "
            f"again: {ids}. `paidup cutover` lists them; decide each with `paidup cutover decide`."
        )
    return True


async def _has_history(ctx: Context) -> bool:
    """Whether an invoice is paid, or a payment that may be for one was made."""
    with spending(Priority.EVENTS, _BUDGET_WAIT_SECONDS):
        if not await anext(ctx.chargebee.listed(Invoice, {})):
            return False
        if await anext(ctx.chargebee.listed(Invoice, {"status": ["paid"]})):
            return True
    async for page in ctx.primer.search():
        if any(read_summary(row).status not in WITHOUT_MONEY for row in page.rows):
            return True
    return False


async def _catch_up(ctx: Context) -> None:
    """Mirror the latest invoices, as the poller may be behind or stopped."""
    since = to_unix((await cursor.position(ctx.database)).trailing)
    with spending(Priority.EVENTS, _BUDGET_WAIT_SECONDS):
        invoices = await ctx.chargebee.every(Invoice, {}, between={"updated_at": (since, END_OF_TIME)})
        for invoice in await mirror.news_among(ctx.database, invoices):
            # Only mirror it, as a posting could race with another replica that is fixing the cut-over.
            await sync.apply(ctx.mirror_only(), hints=[invoice])


async def _old_payment_of(ctx: Context, payment: Payment, invoice: Invoice) -> OldPayment:
    return OldPayment(
        payment.id,
        invoice.id,
        invoice.customer_id,
        payment.amount,
        payment.currency,
        payment.primer_created_at,
        sum(filter(None, await invoice_credits.credits_by_catalog(ctx.database, invoice))),
        (await cutover.decisions(ctx.database, [payment.id])).get(payment.id),
    )


def _as_judged_at(moment: int, mirrored: MirroredInvoice) -> MirroredInvoice:
    """Judge the invoice for a cut-over at `moment`. Until one is fixed, all are stored as paid before it."""
    mirrored = invoice_cutover.with_intervals_judged(replace(mirrored, paid_before_start=None), moment)
    if mirrored.paid_before_start is None and mirrored.is_paid:
        return replace(mirrored, paid_before_start=invoice_cutover.was_paid_before(moment, mirrored))
    return mirrored
