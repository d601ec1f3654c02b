"""Rechecks a flagged order by planning its repair from fresh records. What still disagrees is a gap."""

from collections import Counter
from dataclasses import dataclass, field, replace

from paidup.context import Context
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import to_unix
from paidup.infra.limits import is_id
from paidup.invoices import cutover
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments.model import Payment
from paidup.providers.chargebee.records import CreditNote, Invoice, Transaction
from paidup.reconciliation import plan as plans
from paidup.reconciliation import sources
from paidup.reconciliation.classify import (
    Classified,
    OrderFacts,
    Origin,
    Tally,
    classify,
    payment_for,
    tally,
)
from paidup.reconciliation.model import Action, Plan, Step
from paidup.reconciliation.scope import Scope


@dataclass
class Confirmed:
    scope: Scope
    # Without the steps that Chargebee has refused. `replay` retries those once a person has fixed the cause.
    plan: Plan
    money: Tally
    classified: Classified
    # Stored findings whose gap has gone.
    stale_findings: list[Finding] = field(default_factory=list)


class LinkedOrders:
    """Counts each credit once in a run that repairs nothing.

    A spent credit note links two invoices, and the plan for either one posts both.
    """

    def __init__(self) -> None:
        # For each user: the linked orders that have been listed, and their gaps' credits by invoice.
        self._listed: dict[str, tuple[Scope, Counter[str]]] = {}

    async def net_of_listed(self, ctx: Context, scope: Scope, plan: Plan) -> Plan:
        """Return the plan with only the credits that it adds to the gaps listed earlier."""
        if not _is_linked(scope, plan) or scope.user_id not in self._listed:
            return plan
        earlier, counted = self._listed[scope.user_id]
        added = _credits_of(await plans.plan_repair(ctx, _joined(earlier, scope)))
        added.subtract(counted)
        postings = [Step.of_credits(each, credits) for each, credits in sorted(added.items()) if credits]
        return replace(plan, steps=[*(step for step in plan.steps if not _is_posting(step)), *postings])

    def add_listed(self, scope: Scope, plan: Plan) -> None:
        if _is_linked(scope, plan):
            earlier, counted = self._listed.get(scope.user_id, (Scope(scope.user_id), Counter()))
            counted.update(_credits_of(plan))
            self._listed[scope.user_id] = (_joined(earlier, scope), counted)


async def confirm(
    ctx: Context, scope: Scope, grace_seconds: float, linked: LinkedOrders | None = None
) -> Confirmed:
    """Classify a scope of at most one order. Pass `linked` if the run leaves its gaps unrepaired."""
    invoice = next(iter(scope.invoices.values()), None)
    stored = await scope.unresolved_findings(ctx.database)
    plan = await plans.plan_repair(ctx, scope)
    if linked:
        plan = await linked.net_of_listed(ctx, scope, plan)
    payments = plan.payments
    origins = await _origins_of(ctx, invoice, payments) if invoice else {}
    notes = [note for note in scope.others if isinstance(note, CreditNote)]
    money = tally(
        invoice,
        payments,
        origins,
        notes,
        plan.recorded_refunds.get(invoice.id if invoice else ""),
        await cutover.start_from(ctx.database),
    )
    # Use Chargebee's clock, because this is compared with the providers' timestamps.
    now = to_unix(ctx.chargebee.transport.last_answered_at)
    facts = OrderFacts(
        scope,
        plan,
        money,
        origins,
        stale=await sources.stale_among(ctx, scope.resources()),
        stored=stored,
        planned=[
            entry for entry in plan.unresolved_findings if not await _is_excess_gone(ctx, entry[0], scope)
        ],
        recent_after=now - grace_seconds if grace_seconds else float("inf"),
    )
    classified = classify(facts)
    if linked and any(gap.credits for gap in classified.gaps):
        linked.add_listed(scope, plan)
    current = {(found.kind, found.subject) for found in classified.findings}
    stale_findings = [found for found, _ in stored if (found.kind, found.subject) not in current]
    return Confirmed(
        scope, plan.without_refused(found for found, _ in stored), money, classified, stale_findings
    )


async def _origins_of(ctx: Context, invoice: Invoice, payments: list[Payment]) -> dict[str, Origin]:
    origins = {}
    for link in invoice.successful_payments:
        if not payment_for(link.txn_id, None, payments):
            transaction = await ctx.chargebee.retrieve(Transaction, link.txn_id)
            if transaction and not await _is_surplus_from_elsewhere(ctx, transaction, invoice):
                origins[link.txn_id] = Origin.of(transaction)
    return origins


async def _is_surplus_from_elsewhere(ctx: Context, transaction: Transaction, invoice: Invoice) -> bool:
    """Whether it is the rest of another invoice's payment, which Chargebee spent on this one."""
    others = {link.invoice_id for link in transaction.linked_invoices} - {invoice.id}
    for reference in filter(is_id, transaction.references) if others else ():
        payment = await payments.get(ctx.database, reference) or await payment_facts.look(ctx, reference)
        if payment and payment.order_id in others:
            return True
    return False


async def _is_excess_gone(ctx: Context, finding: Finding, scope: Scope) -> bool:
    """Whether an excess payment has gone. No invoice event reports that, so Chargebee is asked."""
    if finding.kind is not FindingKind.EXCESS_IN_CHARGEBEE:
        return False
    transaction = await ctx.chargebee.retrieve(Transaction, str(finding.evidence["transaction_id"]))
    if transaction is None:
        return True
    was_spent = sum(link.applied_amount for link in transaction.linked_invoices)
    payment = scope.payments[finding.subject]
    return not transaction.amount_unused and was_spent <= payment.amount - payment.finally_reversed


def _is_linked(scope: Scope, plan: Plan) -> bool:
    return (
        any(invoice.applied_credits for invoice in scope.invoices.values())
        or any(note.allocations for note in scope.others if isinstance(note, CreditNote))
        or bool(_credits_of(plan).keys() - scope.invoices.keys())
    )


def _credits_of(plan: Plan) -> Counter[str]:
    return Counter({step.id: step.credits for step in plan.steps if _is_posting(step)})


def _is_posting(step: Step) -> bool:
    return step.action in (Action.GRANT_CREDITS, Action.TAKE_BACK_CREDITS)


def _joined(first: Scope, second: Scope) -> Scope:
    return Scope(
        second.user_id,
        first.payments | second.payments,
        first.invoices | second.invoices,
        first.subscriptions | second.subscriptions,
        first.others + second.others,
        reprices=second.reprices,
        refreshes_unpriced=False,
    )
