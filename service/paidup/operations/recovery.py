"""Repairs for one user, or for one payment, invoice or subscription. None of them charges anyone."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass, field, replace
from datetime import timedelta
from functools import partial

from paidup.billing.service import Billing
from paidup.checkout import store as checkouts
from paidup.findings import store as findings
from paidup.findings.store import Finding
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.database import Database, DatabaseUnavailable
from paidup.infra.errors import PaidupError, describe
from paidup.jobs import store as jobs
from paidup.payments import store as payments
from paidup.payments.collecting import Collector
from paidup.payments.kinds import ADVANCE_PAYMENT
from paidup.payments.payment import Payment
from paidup.payments.saga import Saga
from paidup.payments.watchdog import Watchdog
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Invoice
from paidup.providers.patience import patiently
from paidup.reconcile.placing import checkout_that_raised
from paidup.reconcile.planning import Planner
from paidup.reconcile.scope import Scope, Scopes
from paidup.reconcile.steps import Action, Plan, Step
from paidup.renewals import store as renewals
from paidup.reversals.settling import Returns
from paidup.wallet import spending as wallet

_BUDGET_PATIENCE_SECONDS = 120
# A repair's jobs are there in case this process dies. They wait, so that the repair itself goes first.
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


class Recovery:
    def __init__(
        self,
        database: Database,
        billing: Billing,
        saga: Saga,
        collector: Collector,
        returns: Returns,
        watchdog: Watchdog,
        scopes: Scopes,
        planner: Planner,
        clock: Clock,
    ) -> None:
        self._database = database
        self._billing = billing
        self._saga = saga
        self._collector = collector
        self._returns = returns
        self._watchdog = watchdog
        self._scopes = scopes
        self._planner = planner
        self._clock = clock

    async def collect(self, user_id: str, *, apply: bool, by: Operator = SERVICE) -> Report:
        async def read(user_id: str) -> Scope | None:
            scope = await self._scopes.of_user(user_id)
            return scope and replace(scope, reprices=True)

        return await self.repair("user", user_id, read, apply, by)

    async def replay(self, any_id: str, *, apply: bool, by: Operator = SERVICE) -> list[Report]:
        """An id can name more than one thing, such as an invoice and a subscription."""
        readers = {
            "payment": self._scopes.of_payment,
            "invoice": self._scopes.of_invoice,
            "subscription": self._scopes.of_subscription,
        }
        reports = [await self.repair(kind, any_id, read, apply, by) for kind, read in readers.items()]
        # A plan's subscription has its checkout's id, and covers it.
        if not any(report.found for report in reports):
            reports = [await self.repair("checkout", any_id, self._scopes.of_checkout, apply, by)]
        return [report for report in reports if report.found] or [Report("unknown", any_id, found=False)]

    async def replay_stuck(self, *, apply: bool, by: Operator = SERVICE) -> list[Report]:
        """Every subscription that the watchdog would start."""
        with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
            candidates = {found.id async for found, _ in self._watchdog.paid_and_parked_at_chargebee()}
        candidates.update(await self._watchdog.stuck_in_mirror())
        reports = []
        for subscription_id in sorted(candidates):
            report = await self.repair(
                "subscription", subscription_id, self._scopes.of_subscription, False, by
            )
            is_stuck = any(step.action is Action.START_SUBSCRIPTION for step in report.steps)
            if is_stuck and apply:
                report = await self.repair(
                    "subscription", subscription_id, self._scopes.of_subscription, True, by
                )
            if is_stuck or report.errors:
                reports.append(report)
        return reports

    async def repair(
        self,
        kind: str,
        any_id: str,
        read: Callable[[str], Awaitable[Scope | None]],
        apply: bool,
        by: Operator,
    ) -> Report:
        report = Report(kind, any_id)
        try:
            with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
                scope = await read(any_id)
                if scope is None:
                    return Report(kind, any_id, found=False)
                report.user_id, report.errors = scope.user_id, scope.problems
                plan = await self._planner.plan(scope)
                report.steps, report.findings = plan.steps, plan.findings
                report.balance_before, report.balance_after = plan.balance_before, plan.balance_after
                if apply and plan.steps:
                    await self.carry_out(scope, plan, report, by)
                for invoice_id in scope.invoices if apply else ():
                    await renewals.look_again(self._database, invoice_id, self._clock.now())
        except DatabaseUnavailable:
            raise
        except PaidupError as error:
            report.errors.append(describe(error))
        return report

    async def carry_out(self, scope: Scope, plan: Plan, report: Report, by: Operator) -> None:
        # The catalog first: a payment freezes its rate, and the mirror's may be stale.
        await self._billing.apply(fresh=plan.catalog)
        # Then payments, so that a refund is known before its invoice is credited. Their jobs are for
        # the service to finish, should this process die.
        payment_ids = [step.id for step in plan.steps if step.action.noun == "payment"]
        now = self._clock.now()
        await jobs.enqueue(
            self._database, ADVANCE_PAYMENT, payment_ids, now, run_at=now + HEAD_START, user_id=scope.user_id
        )
        work = [partial(self._advance, payment_id, scope) for payment_id in payment_ids]
        work.append(partial(self._apply_snapshots, scope))
        # Again, for those whose ending depends on a later payment or on the snapshots.
        work += work[:-1]
        returned = {
            step.id for step in plan.steps if step.action in (Action.RECORD_RETURN, Action.UNDO_PAYMENT)
        }
        work += [partial(self._returns.settle, invoice_id) for invoice_id in sorted(returned)]
        work += [
            partial(self._collector.start_if_stuck, step.id)
            for step in plan.steps
            if step.action is Action.START_SUBSCRIPTION
        ]
        is_done = False
        try:
            for piece in work:
                await patiently(piece)
            is_done = True
        finally:
            report.balance_after = await wallet.balance(self._database, scope.user_id, self._clock.now())
            report.findings = await findings.open_for_user(self._database, scope.user_id)
            before = {"balance": plan.balance_before, "steps": plan.steps}
            after = {"balance": report.balance_after, "finished": is_done}
            await audit.record(
                self._database,
                by,
                "repair",
                report.id,
                scope.user_id or None,
                before,
                after,
                self._clock.now(),
            )

    async def _advance(self, payment_id: str, scope: Scope) -> None:
        if payment := await self._saga.fetch(payment_id):
            planned = scope.payments[payment_id]
            if payment.order_id == planned.checkout_id and (invoice := scope.invoices.get(planned.order_id)):
                payment = await self._link(payment, invoice)
            await self._saga.advance(payment, is_repair=True)

    async def _link(self, payment: Payment, invoice: Invoice) -> Payment:
        """Store the invoice that was found for a payment whose row still names its checkout."""
        async with self._database.transaction() as transaction:
            await payments.place(transaction, payment.id, payment.order_id, invoice.id, self._clock.now())
            if checkout_that_raised(invoice) == payment.order_id:
                await checkouts.set_invoice_if_none(transaction, payment.order_id, invoice.id)
            return await payments.lock(transaction, payment.id)

    async def _apply_snapshots(self, scope: Scope) -> None:
        gathering = await self._planner.gather(scope)
        await self._billing.commit(gathering, also=scope.invoices.keys(), reprice=scope.repriced_ids)
        await self._billing.release_repriced()
