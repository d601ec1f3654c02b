"""Previews or applies the repair of one user, payment, invoice or subscription. No repair charges anyone."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import timedelta
from functools import partial

from paidup.context import Context
from paidup.findings import repository as findings
from paidup.findings.repository import Finding
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.database import DatabaseUnavailable
from paidup.infra.errors import PaidupError, describe
from paidup.invoices import jobs as invoice_jobs
from paidup.invoices import sync
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT
from paidup.orders import repository as orders
from paidup.payments import refunds, saga
from paidup.payments import repository as payments
from paidup.payments.model import Payment
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Invoice
from paidup.providers.errors import Unreadable
from paidup.providers.retry import with_retries
from paidup.reconciliation import plan as plans
from paidup.reconciliation import scope as scopes
from paidup.reconciliation.model import Action, Plan, Step
from paidup.reconciliation.scope import Scope
from paidup.reconciliation.sources import checkout_id_of
from paidup.subscriptions import activation, watchdog
from paidup.wallet import service as wallet

_BUDGET_WAIT_SECONDS = 120
# A repair queues jobs in case this process dies. They wait this long, so that the repair runs first.
HEAD_START = timedelta(seconds=10)
SERVICE = Operator("paidup", "the daily reconciliation")


@dataclass
class Report:
    # What was asked for: "user", "payment", "invoice", "subscription", "checkout" or "unknown".
    kind: str
    id: str
    found: bool = True
    user_id: str | None = None
    balance_before: int | None = None
    balance_after: int | None = None
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    errors: list[str] = field(default_factory=list)


async def repair_user(ctx: Context, user_id: str, *, apply: bool, by: Operator = SERVICE) -> Report:
    return await _read_and_run(ctx, "user", user_id, apply, by)


async def replay(ctx: Context, any_id: str, *, apply: bool, by: Operator = SERVICE) -> list[Report]:
    """Repair everything that has this id. An invoice and a subscription can share one."""
    kinds = ("payment", "invoice", "subscription")
    reports = [await _read_and_run(ctx, kind, any_id, apply, by) for kind in kinds]
    # A plan's subscription has the same id as its checkout, and its repair covers both.
    if not any(report.found for report in reports):
        reports = [await _read_and_run(ctx, "checkout", any_id, apply, by)]
    return [report for report in reports if report.found] or [Report("unknown", any_id, found=False)]


async def replay_stuck(ctx: Context, *, apply: bool, by: Operator = SERVICE) -> list[Report]:
    """Repair every subscription that is paid for but still parked."""
    candidates = set(await watchdog.stuck_in_mirror(ctx))
    with spending(Priority.EVENTS, _BUDGET_WAIT_SECONDS):
        async for found in watchdog.paid_and_parked_at_chargebee(ctx):
            if isinstance(found, Unreadable):
                raise found
            candidates.add(found[0].id)
    reports = []
    for subscription_id in sorted(candidates):
        report = await _read_and_run(ctx, "subscription", subscription_id, False, by)
        is_stuck = any(step.action is Action.START_SUBSCRIPTION for step in report.steps)
        if is_stuck and apply:
            report = await _read_and_run(ctx, "subscription", subscription_id, True, by)
        if is_stuck or report.errors:
            reports.append(report)
    return reports


@contextmanager
def reporting(kind: str, any_id: str) -> Iterator[Report]:
    """Start a repair's report. An error in the block is added to it, unless the database is down."""
    report = Report(kind, any_id)
    try:
        with spending(Priority.EVENTS, _BUDGET_WAIT_SECONDS):
            yield report
    except DatabaseUnavailable:
        raise
    except PaidupError as error:
        report.errors.append(describe(error))


async def run(ctx: Context, scope: Scope | None, report: Report, apply: bool, by: Operator) -> None:
    """Plan the scope's repair, carry it out if `apply` is set, and fill in the report."""
    if scope is None:
        report.found = False
        return
    report.user_id, report.errors = scope.user_id, scope.problems
    plan = await plans.plan_repair(ctx, scope)
    report.steps, report.findings = plan.steps, plan.findings
    report.balance_before, report.balance_after = plan.balance_before, plan.balance_after
    if apply and plan.steps:
        await carry_out(ctx, scope, plan, report, by)
    for invoice_id in scope.invoices if apply else ():
        await payments.wake_dunning(ctx.database, invoice_id, ctx.clock.now())


async def carry_out(ctx: Context, scope: Scope, plan: Plan, report: Report, by: Operator) -> None:
    """Run the plan's steps, and write an audit entry whether or not they all finish."""
    # The catalog first: a payment freezes its rate, and the mirror's may be stale.
    await sync.apply(ctx, fresh=plan.catalog)
    # Then the payments, so that a refund is known before its invoice is credited.
    payment_ids = [step.id for step in plan.steps if step.action.noun == "payment"]
    now = ctx.clock.now()
    await jobs.enqueue(
        ctx.database, ADVANCE_PAYMENT, payment_ids, now, run_at=now + HEAD_START, user_id=scope.user_id
    )
    tasks = [partial(_advance, ctx, payment_id, scope) for payment_id in payment_ids]
    tasks.append(partial(_apply_snapshots, ctx, scope))
    # Advance the payments again, as an ending can depend on a later payment or on the snapshots.
    tasks += tasks[:-1]
    reversed_ids = {
        step.id for step in plan.steps if step.action in (Action.RECORD_RETURN, Action.UNDO_PAYMENT)
    }
    tasks += [partial(refunds.settle, ctx, invoice_id) for invoice_id in sorted(reversed_ids)]
    tasks += [
        partial(activation.start_if_stuck, ctx, step.id)
        for step in plan.steps
        if step.action is Action.START_SUBSCRIPTION
    ]
    is_done = False
    try:
        for task in tasks:
            await with_retries(task)
        is_done = True
    finally:
        report.balance_after = await wallet.balance(ctx.database, scope.user_id, ctx.clock.now())
        report.findings = await findings.open_for_user(ctx.database, scope.user_id)
        before = {"balance": plan.balance_before, "steps": plan.steps}
        after = {"balance": report.balance_after, "finished": is_done}
        await audit.record(
            ctx.database, by, "repair", report.id, scope.user_id or None, before, after, ctx.clock.now()
        )


async def _read_and_run(ctx: Context, kind: str, any_id: str, apply: bool, by: Operator) -> Report:
    with reporting(kind, any_id) as report:
        scope = await scopes.read(ctx, kind, any_id)
        if scope and kind == "user":
            scope.reprices = True
        await run(ctx, scope, report, apply, by)
    return report


async def _advance(ctx: Context, payment_id: str, scope: Scope) -> None:
    if payment := await saga.fetch(ctx, payment_id):
        planned = scope.payments[payment_id]
        if payment.order_id == planned.checkout_id and (invoice := scope.invoices.get(planned.order_id)):
            payment = await _link(ctx, payment, invoice)
        await saga.advance(ctx, payment, is_repair=True)


async def _link(ctx: Context, payment: Payment, invoice: Invoice) -> Payment:
    """Store the invoice that was found for a payment whose row still names its checkout."""
    async with ctx.database.transaction() as transaction:
        await payments.place(transaction, payment.id, payment.order_id, invoice.id, ctx.clock.now())
        if checkout_id_of(invoice) == payment.order_id:
            await orders.fulfil_if_open(transaction, payment.order_id, invoice.id, ctx.clock.now())
        return await payments.lock(transaction, payment.id)


async def _apply_snapshots(ctx: Context, scope: Scope) -> None:
    batch = await plans.gather(ctx, scope)
    await sync.commit(ctx, batch, also=scope.invoices.keys(), reprice=scope.repriced_ids)
    await invoice_jobs.release_repriced(ctx)
