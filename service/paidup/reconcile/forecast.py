"""Foresees what the saga will do with each payment in a scope, by the saga's own verdicts."""

from dataclasses import dataclass, field, replace

import msgspec

from paidup.findings.store import Finding
from paidup.infra.database import Database
from paidup.payments import situations, store
from paidup.payments.payment import UNDER_WAY, Payment, State
from paidup.payments.saga import Saga
from paidup.payments.situations import Ending, OnInvoice, ToPlace, ToRecord, Verdict
from paidup.payments.verifying import Verifier
from paidup.providers.chargebee.records import Invoice, LinkedPayment
from paidup.providers.currencies import show
from paidup.reconcile.fulfilment import Fulfilments
from paidup.reconcile.scope import Scope
from paidup.reconcile.steps import Action, Step


@dataclass
class Forecast:
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Each payment as it will be. The invoices that will change, likewise.
    payments: list[Payment] = field(default_factory=list)
    invoices: dict[str, Invoice] = field(default_factory=dict)
    # The payments whose record will make their invoice paid.
    completing: set[str] = field(default_factory=set)
    undone: set[str] = field(default_factory=set)

    @property
    def recorded(self) -> list[Payment]:
        return [payment for payment in self.payments if payment.is_recorded]

    def with_true_evidence(self, finding: Finding, scope: Scope) -> Finding:
        """A payment's finding that follows from a planned record shows what is, and names that record."""
        if finding.invoice_id not in self.invoices:
            return finding
        facts = situations.facts_of(scope.payments[finding.subject], scope.invoices[finding.invoice_id])
        planned = [
            step.id
            for step in self.steps
            if step.action is Action.RECORD_PAYMENT and scope.payments[step.id].order_id == finding.invoice_id
        ]
        return replace(finding, evidence={**finding.evidence, **facts, "after_recording": planned})


class Forecaster:
    def __init__(self, database: Database, saga: Saga, verifier: Verifier) -> None:
        self._database = database
        self._saga = saga
        self._verifier = verifier

    async def forecast(self, scope: Scope) -> Forecast:
        forecast, fulfilments = Forecast(), Fulfilments(self._database)
        for payment in sorted(scope.payments.values(), key=lambda payment: payment.primer_created_at):
            held = await store.get(self._database, payment.id)
            verdict = await self._verdict(payment, scope, forecast)
            if not verdict and await self._verifier.is_undone(payment, scope.invoices.get(payment.order_id)):
                forecast.undone.add(payment.id)
            if isinstance(verdict, ToPlace):
                verdict = await fulfilments.add(payment, verdict)
            if step := _step_for(payment, held, verdict):
                if isinstance(verdict, ToPlace):
                    step = replace(step, credits=await fulfilments.credits_of(verdict))
                forecast.steps.append(step)
            match verdict:
                case ToRecord(amount):
                    payment = _put_on_invoice(payment, amount, scope, forecast)
                case OnInvoice(transaction_id, amount):
                    payment = replace(payment, transaction_id=transaction_id, recorded_amount=amount)
                case Ending(state, _, finding):
                    payment = replace(payment, state=state)
                    forecast.findings += [finding] if finding else []
            forecast.payments.append(payment)
        return forecast

    async def _verdict(self, payment: Payment, scope: Scope, forecast: Forecast) -> Verdict | None:
        if payment.is_recorded:
            return await self._verifier.entered_anew(payment, scope.invoices.get(payment.order_id))
        if payment.paid_at is None:
            return await self._saga.ending_while_unpaid(payment)
        verdict = await self._verifier.verdict(payment, scope.invoices.get(payment.order_id))
        if isinstance(verdict, ToRecord) and payment.order_id in forecast.invoices:
            # An earlier payment in this plan leaves less to pay, or nothing.
            return situations.judge(payment, forecast.invoices[payment.order_id])
        return verdict


def _step_for(payment: Payment, held: Payment | None, verdict: Verdict | None) -> Step | None:
    def step(action: Action, missing: str, remedy: str) -> Step:
        money = show(payment.amount, payment.currency)
        return Step(action, payment.id, f"{money} for order {payment.order_id} {missing}", remedy)

    match verdict:
        case ToRecord(amount):
            remedy = f"record {show(amount, payment.currency)} on the invoice"
            return step(Action.RECORD_PAYMENT, "is paid but not in Chargebee", remedy)
        case ToPlace(_, price_id, quantity):
            remedy = f"create what it bought ({quantity:,} of {price_id}), and record it"
            return step(Action.FULFIL_CHECKOUT, "is paid, but the checkout is not fulfilled", remedy)
        case OnInvoice() if payment.checkout_id and not (held and held.checkout_id):
            missing = f"is on that invoice, but paidup knows only its checkout, {payment.checkout_id}"
            return step(Action.LINK_PAYMENT, missing, "link it to the invoice")
        case OnInvoice() if payment.is_recorded:
            return step(Action.ADVANCE_PAYMENT, "has been entered anew in Chargebee", "note it")
        case OnInvoice():
            return step(Action.ADVANCE_PAYMENT, "is in Chargebee but not in paidup", "note it")
        case Ending(finding=None) if held is None:
            return None  # Declined, or someone else's: nothing is missing.
        case Ending(state, reason, finding) if held is None or (state, reason) != (held.state, held.reason):
            if finding:
                return step(Action.FLAG_PAYMENT, f"does not fit: {reason}", "store a finding")
            return step(Action.ADVANCE_PAYMENT, f"has ended: {reason or state}", "note it")
    news = _news_of(payment, held)
    return step(Action.ADVANCE_PAYMENT, *news) if news else None


def _news_of(payment: Payment, held: Payment | None) -> tuple[str, str] | None:
    """What its row lacks, and the remedy."""
    if held is None or payment.primer_status != held.primer_status:
        return f"is {payment.primer_status}", "follow it"
    if payment.order_id != held.order_id:
        return f"is still held under order {held.order_id}", "note it"
    if payment != held and payment.state is not State.FOREIGN:
        return "has news of a refund or a dispute", "count it"
    if payment.is_recorded and payment.state in UNDER_WAY:
        return "is half done", "finish it"
    return None


def _put_on_invoice(payment: Payment, amount: int, scope: Scope, forecast: Forecast) -> Payment:
    invoice = forecast.invoices.get(payment.order_id) or scope.invoices[payment.order_id]
    due = (invoice.amount_due or 0) - amount
    link = LinkedPayment(txn_id=f"planned-{len(invoice.linked_payments)}", applied_amount=amount)
    forecast.invoices[invoice.id] = msgspec.structs.replace(
        invoice,
        amount_due=due,
        status=invoice.status if due else "paid",
        resource_version=invoice.version + 1,
        linked_payments=(*invoice.linked_payments, link),
    )
    if not due:
        forecast.completing.add(payment.id)
    return replace(payment, transaction_id=link.txn_id, recorded_amount=amount)
