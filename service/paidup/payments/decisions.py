"""What to do next with a payment, and what to tell its payer. No I/O.

`decide` is the only home of these rules. The saga carries its decisions out. Previews, reconciliation,
`explain` and the RPC's status only ask it.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import timedelta
from enum import StrEnum

from paidup.entitlements.model import CreditStatus, ReversalKind
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.orders.model import Checkout
from paidup.payments.model import Payment, State
from paidup.providers import currencies
from paidup.providers.chargebee.records import Invoice, Transaction
from paidup.providers.primer.records import PARTIALLY_SETTLED

# How long a payment may take to settle before it is left to a person.
FOLLOW_FOR = timedelta(days=14)
# The findings that an ending can raise. Each ending closes those of them that it does not raise.
PAYMENT_FINDINGS = frozenset(
    {
        FindingKind.UNDERPAYMENT,
        FindingKind.OVERPAYMENT,
        FindingKind.DUPLICATE_PAYMENT,
        FindingKind.PAYMENT_ON_VOID_INVOICE,
        FindingKind.PAYMENT_ON_PENDING_INVOICE,
        FindingKind.CURRENCY_MISMATCH,
        FindingKind.UNSUPPORTED_CURRENCY,
        FindingKind.CUSTOMER_MISMATCH,
        FindingKind.UNKNOWN_ORDER,
        FindingKind.UNSETTLED_PAYMENT,
        FindingKind.RECORDING_REFUSED,
        FindingKind.RECORDED_ELSEWHERE,
        FindingKind.INVOICE_REOPENED,
        FindingKind.UNKNOWN_PAYMENT_REVERSED,
        FindingKind.SECOND_SUBSCRIPTION,
        FindingKind.CHECKOUT_NOT_FULFILLED,
        FindingKind.UNDECIDED_PAYMENT,
    }
)


@dataclass(frozen=True)
class ToFulfil:
    """Create what its checkout bought, and make that invoice its order."""

    checkout: Checkout


@dataclass(frozen=True)
class ToRecord:
    """Record this much of it on its invoice."""

    amount: int


@dataclass(frozen=True)
class OnInvoice:
    """It is on its invoice already, so only paidup's row has to change."""

    transaction_id: str | None
    amount: int
    # The part of the transaction that Chargebee holds for the customer's later invoices.
    excess: int = 0


@dataclass(frozen=True)
class Ending:
    """Store this final state, with its findings."""

    state: State
    reason: str = ""
    finding: Finding | None = field(default=None, compare=False)
    # A surplus is still the payer's, whatever else is wrong with the invoice.
    overpaid: Finding | None = field(default=None, compare=False)

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in (self.finding, self.overpaid) if finding]


Decision = ToFulfil | ToRecord | OnInvoice | Ending


@dataclass(frozen=True)
class Facts:
    """What `decide` goes by. Each default means "nothing unusual", so `facts.py` reads only what matters."""

    payment: Payment
    # By Primer's clock.
    age: timedelta
    invoice: Invoice | None = None
    # Chargebee's final answer to the write that was decided on.
    refusal: str | None = None
    # Used if there is no invoice. An unknown customer may be another business's, on the same Primer account.
    is_known_customer: bool = True

    # Set if it pays a checkout, whose `user_id` already reflects any merge.
    checkout: Checkout | None = None
    is_payers_checkout: bool = True
    may_be_fulfilled_already: bool = False
    other_plan_id: str | None = None

    # If its order is an invoice.
    record: OnInvoice | None = None
    is_payers_invoice: bool = True
    has_other_live_payment: bool = False
    records_elsewhere: Sequence[Transaction] = ()
    awaits_cutover_decision: bool = False

    # Once it is recorded.
    credit_status: CreditStatus | None = None
    is_record_deleted: bool = False
    is_wallet_closed: bool = False
    # By how much its order's price can have fallen while it was being paid.
    expected_surplus: int = 0
    # If its invoice owes again: the part of its surplus that is nowhere in Chargebee.
    unrecorded_surplus: int = 0

    @property
    def is_overdue(self) -> bool:
        """Whether it will not settle in full without a person."""
        payment = self.payment
        is_unfinished = not payment.is_settled and not payment.has_failed
        return is_unfinished and (self.age > FOLLOW_FOR or payment.primer_status == PARTIALLY_SETTLED)


def decide(facts: Facts) -> Decision | None:
    """Return the payment's next step, or None if there is none for now."""
    if facts.payment.is_recorded:
        return _once_recorded(facts)
    if facts.payment.paid_at is None:
        return _while_unpaid(facts)
    if facts.invoice:
        return _for_invoice(facts, facts.invoice)
    if facts.checkout:
        return _for_checkout(facts, facts.checkout)
    return _review_if_ours(facts, FindingKind.UNKNOWN_ORDER)


def _while_unpaid(facts: Facts) -> Ending | None:
    payment = facts.payment
    if payment.has_failed:
        return Ending(State.DECLINED, payment.primer_status.lower())
    if facts.is_overdue and payment.state is State.RECEIVED:
        return _review_if_ours(facts, FindingKind.UNSETTLED_PAYMENT)
    return None


def _for_checkout(facts: Facts, checkout: Checkout) -> ToFulfil | Ending:
    payment = facts.payment
    to_fulfil = ToFulfil(checkout)

    def refuse(kind: FindingKind, **evidence: object) -> Ending:
        return review(payment, kind, None, checkout_id=checkout.id, **evidence)

    if facts.may_be_fulfilled_already:
        return to_fulfil
    # This is final: a buyer who has since cancelled the other subscription does not want this one.
    if payment.reason == FindingKind.SECOND_SUBSCRIPTION:
        return refuse(FindingKind.SECOND_SUBSCRIPTION, subscription_id=facts.other_plan_id)
    if payment.currency != checkout.currency:
        return refuse(FindingKind.CURRENCY_MISMATCH)
    if not facts.is_payers_checkout:
        return refuse(FindingKind.CUSTOMER_MISMATCH)
    if payment.full_reversal_reason or payment.primer_status == PARTIALLY_SETTLED:
        return refuse(FindingKind.UNSETTLED_PAYMENT)
    if any(reversal.amount for reversal in payment.reversals):
        return not_fulfilled(payment, checkout, "some of it has been refunded, or is disputed")
    if payment.refunding:
        return not_fulfilled(payment, checkout, "it is being refunded")
    if payment.amount < checkout.amount:
        return not_fulfilled(payment, checkout, f"it is less than the {checkout.amount} that was quoted")
    if facts.other_plan_id:
        return refuse(FindingKind.SECOND_SUBSCRIPTION, subscription_id=facts.other_plan_id)
    return not_fulfilled(payment, checkout, facts.refusal) if facts.refusal else to_fulfil


def _for_invoice(facts: Facts, invoice: Invoice) -> Decision:
    payment = facts.payment
    if kind := currency_problem(payment, invoice):
        return review(payment, kind, invoice)
    # A payment that is already on the invoice is accepted, even if the customers differ.
    if facts.record:
        return facts.record
    if not facts.is_payers_invoice:
        return review(payment, FindingKind.CUSTOMER_MISMATCH, invoice)
    if payment.has_failed or payment.primer_status == PARTIALLY_SETTLED:  # It was settling when first seen.
        return review(payment, FindingKind.UNSETTLED_PAYMENT, invoice)
    if invoice.deleted or invoice.status == "voided":
        return review(payment, FindingKind.PAYMENT_ON_VOID_INVOICE, invoice)
    unit = currencies.chargebee_unit(payment.currency)
    recordable = payment.amount // unit * unit
    if recordable == 0:
        return OnInvoice(None, 0)  # Such as the card check of a free plan.
    if invoice.is_paid or (invoice.is_payable and not invoice.amount_due):
        return review(payment, FindingKind.DUPLICATE_PAYMENT, invoice)
    if not invoice.is_payable:
        return review(payment, FindingKind.PAYMENT_ON_PENDING_INVOICE, invoice)
    # Never more than is due: Chargebee would spend the surplus on later invoices.
    return _reason_not_to_record(facts) or ToRecord(min(recordable, invoice.amount_due or 0))


def _reason_not_to_record(facts: Facts) -> Ending | None:
    payment, invoice = facts.payment, facts.invoice
    if payment.full_reversal_reason and facts.has_other_live_payment:
        # Recording it would turn the other payment into a duplicate.
        return Ending(State.DECLINED, payment.full_reversal_reason)
    if facts.records_elsewhere:
        places = [
            {
                "transaction_id": record.id,
                "on_invoices": [link.invoice_id for link in record.linked_invoices],
                "excess": record.amount_unused,
            }
            for record in facts.records_elsewhere
        ]
        return review(payment, FindingKind.RECORDED_ELSEWHERE, invoice, records=places)
    if facts.awaits_cutover_decision:
        return review(payment, FindingKind.UNDECIDED_PAYMENT, invoice)
    if facts.refusal:
        return review(payment, FindingKind.RECORDING_REFUSED, invoice, answer=facts.refusal)
    return None


def _once_recorded(facts: Facts) -> Decision | None:
    payment, invoice, record, status = facts.payment, facts.invoice, facts.record, facts.credit_status
    if record and (record.transaction_id, record.amount) != (payment.transaction_id, payment.recorded_amount):
        return record  # Staff have recorded it again, and its refunds have to count against that entry.
    if invoice and (amount := _surplus_to_record(facts, invoice)):
        return ToRecord(amount)
    if invoice is None or status is None:
        return None
    if facts.is_record_deleted:
        return Ending(State.DECLINED, payment.full_reversal_reason or "")
    overpaid = _overpaid(payment, invoice, facts.expected_surplus)
    completed = Ending(State.COMPLETED, FindingKind.OVERPAYMENT if overpaid else "", overpaid=overpaid)
    if status is CreditStatus.VOID and facts.is_wallet_closed:
        return completed
    if payment.has_failed:
        return Ending(State.DECLINED, payment.primer_status.lower())
    if payment.transaction_id and (status is CreditStatus.VOID or not invoice.holds(payment.transaction_id)):
        # Even if it has been refunded since: Chargebee holds it as an excess, for later invoices.
        reopened = _finding(payment, FindingKind.INVOICE_REOPENED, invoice, payment.recorded_amount)
        return _in_review(reopened, overpaid)
    if status is CreditStatus.VOID:
        return review(payment, FindingKind.INVOICE_REOPENED, invoice)
    if facts.is_overdue:  # No overpayment finding yet: the surplus may never settle.
        return review(payment, FindingKind.UNSETTLED_PAYMENT, invoice)
    if status is CreditStatus.UNPAID:
        return _in_review(_finding(payment, FindingKind.UNDERPAYMENT, invoice, invoice.amount_due), overpaid)
    if status is CreditStatus.UNPRICED:
        return Ending(State.NEEDS_REVIEW, FindingKind.UNPRICED_ITEM, overpaid=overpaid)
    return completed


def has_surplus_for(payment: Payment, invoice: Invoice) -> bool:
    """Whether the invoice owes again, while the payment that is on it has money to spare."""
    is_owing = invoice.is_payable and bool(invoice.amount_due)
    return is_owing and bool(payment.surplus) and invoice.holds(payment.transaction_id or "")


def _surplus_to_record(facts: Facts, invoice: Invoice) -> int:
    """It has to settle first, as undoing a failed payment removes only one transaction."""
    payment = facts.payment
    if not (facts.unrecorded_surplus and payment.is_settled):
        return 0
    unit = currencies.chargebee_unit(payment.currency)
    return max(0, min(facts.unrecorded_surplus - payment.refunding, invoice.amount_due or 0)) // unit * unit


def currency_problem(payment: Payment, invoice: Invoice) -> FindingKind | None:
    if payment.currency != invoice.currency_code:
        return FindingKind.CURRENCY_MISMATCH
    return None if currencies.is_supported(payment.currency) else FindingKind.UNSUPPORTED_CURRENCY


def may_be_rerecorded(payment: Payment, invoice: Invoice) -> bool:
    """Whether staff may have replaced the payment's record, or added one for the part that was not due."""
    if payment.transaction_id is None:
        return False
    others = {link.txn_id: link.applied_amount for link in invoice.successful_payments}
    own = others.pop(payment.transaction_id, 0)
    return bool(own and own != payment.recorded_amount) or bool(others and own < payment.amount)


# Findings


def review(payment: Payment, kind: FindingKind, invoice: Invoice | None = None, **evidence: object) -> Ending:
    """End the payment with a finding, or as declined if all of its money has gone back."""
    if reason := payment.full_reversal_reason:
        return Ending(State.DECLINED, reason)
    return _in_review(_finding(payment, kind, invoice, payment.amount - payment.finally_reversed, **evidence))


def not_fulfilled(payment: Payment, checkout: Checkout, why: str) -> Ending:
    kind = FindingKind.CHECKOUT_NOT_FULFILLED
    return review(payment, kind, checkout_id=checkout.id, price=checkout.buys, why=why)


def _review_if_ours(facts: Facts, kind: FindingKind) -> Ending:
    is_ours = facts.invoice is not None or facts.is_known_customer
    return review(facts.payment, kind, facts.invoice) if is_ours else Ending(State.FOREIGN)


def excess(payment: Payment, invoice: Invoice, found: OnInvoice) -> Finding:
    kind = FindingKind.EXCESS_IN_CHARGEBEE
    return _finding(payment, kind, invoice, found.excess, transaction_id=found.transaction_id)


def _overpaid(payment: Payment, invoice: Invoice, expected: int) -> Finding | None:
    """A surplus that is expected is on record, but asks nobody to act."""
    finding = _finding(payment, FindingKind.OVERPAYMENT, invoice, payment.surplus)
    return replace(finding, is_dismissed=payment.surplus <= expected) if payment.surplus else None


def _in_review(finding: Finding, overpaid: Finding | None = None) -> Ending:
    return Ending(State.NEEDS_REVIEW, finding.kind, finding, overpaid)


def unfinished_finding(payment: Payment, kind: FindingKind, **evidence: object) -> Finding:
    """Return a finding about a payment that has neither settled nor failed."""
    return _finding(payment, kind, None, payment.amount, **evidence)


def _finding(
    payment: Payment, kind: FindingKind, invoice: Invoice | None, amount: int | None, **evidence: object
) -> Finding:
    user_id = payment.user_id or (invoice.customer_id if invoice else None)
    invoice_id = invoice.id if invoice else None
    evidence |= evidence_of(payment, invoice)
    return Finding(kind, payment.id, user_id, invoice_id, payment.id, amount, payment.currency, evidence)


def evidence_of(payment: Payment, invoice: Invoice | None) -> dict[str, object]:
    evidence: dict[str, object] = {}
    evidence["payment"] = {
        "status": payment.primer_status,
        "customer_id": payment.user_id,
        "order_id": payment.order_id,
        "amount": payment.amount,
        "currency": payment.currency,
        "returned": payment.finally_reversed,
        "recorded": payment.recorded_amount or 0,
    }
    if invoice is not None:
        evidence["invoice"] = {
            "status": invoice.status,
            "customer_id": invoice.customer_id,
            "total": invoice.total,
            "amount_due": invoice.amount_due,
            "currency": invoice.currency_code,
            "transactions": [link.txn_id for link in invoice.successful_payments],
        }
    return evidence


# The status that SubmitPaidInvoice returns


class Status(StrEnum):
    # When an invoice has several payments, the status that comes first here is returned.
    COMPLETED = "COMPLETED"
    PROCESSING = "PROCESSING"
    NEEDS_REVIEW = "NEEDS_REVIEW"
    PENDING = "PENDING"
    DECLINED = "DECLINED"


@dataclass(frozen=True)
class Answer:
    status: Status
    reason: str = ""
    already_processed: bool = False


_ONCE_PAID = {
    CreditStatus.CREDITED: Answer(Status.COMPLETED),
    CreditStatus.UNPRICED: Answer(Status.NEEDS_REVIEW, FindingKind.UNPRICED_ITEM),
    CreditStatus.EMPTIED: Answer(Status.DECLINED, "invoice_credited"),
}


def answer_for_payment(facts: Facts) -> Answer:
    """Answer from stored facts. COMPLETED needs the invoice's status, which commits with the credits."""
    payment, status = facts.payment, facts.credit_status
    if reason := payment.full_reversal_reason:
        return Answer(Status.DECLINED, reason)
    if any(it.kind is ReversalKind.OPEN_DISPUTE and it.amount for it in payment.reversals):
        return Answer(Status.NEEDS_REVIEW, FindingKind.OPEN_DISPUTE)
    if payment.is_recorded and status is CreditStatus.CREDITED:
        is_reduced = payment.tender().reversed_from_invoice > 0
        return Answer(
            Status.COMPLETED, "overpayment" if payment.surplus else "partly_refunded" if is_reduced else ""
        )
    if payment.is_recorded and status in _ONCE_PAID:
        return _ONCE_PAID[status]
    # The saga's stored ending is used where stored facts cannot decide, as before the payment is recorded.
    decision = decide(facts) if payment.is_recorded else None
    match decision or Ending(payment.state, payment.reason):
        case Ending(State.NEEDS_REVIEW, reason):
            return Answer(Status.NEEDS_REVIEW, reason)
        case Ending(State.DECLINED, reason):
            return Answer(Status.DECLINED, reason)
        case Ending(State.COMPLETED):  # Stored as completed, but its invoice gives this user no credits.
            return Answer(Status.NEEDS_REVIEW, FindingKind.INVOICE_REOPENED)
    return Answer(Status.PROCESSING) if payment.paid_at else Answer(Status.PENDING, "not_settled")


def answer_for_invoice(status: CreditStatus | None, of_payments: Sequence[Answer]) -> Answer | None:
    """Return None if the invoice is not paid, and has no payments."""
    if status is CreditStatus.CREDITED:
        return Answer(Status.COMPLETED)
    answers = list(of_payments)
    if status in _ONCE_PAID:
        answers.append(_ONCE_PAID[status])
    if status is CreditStatus.VOID:
        answers.append(Answer(Status.DECLINED, "invoice_voided"))
    return best_answer(answers)


def best_answer(answers: Sequence[Answer]) -> Answer | None:
    return min(answers, key=lambda answer: list(Status).index(answer.status), default=None)
