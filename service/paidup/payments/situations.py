"""What to do with a settled payment, given its invoice. No I/O."""

from dataclasses import dataclass, field

from paidup.entitlements.model import CreditStatus
from paidup.findings.kinds import FindingKind
from paidup.findings.store import Finding
from paidup.payments.payment import Payment, State
from paidup.providers import currencies
from paidup.providers.chargebee.records import Invoice, Transaction
from paidup.providers.primer.records import PARTIALLY_SETTLED

# The findings whose subject is a payment. Whenever it ends, those that no longer hold are closed.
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
class ToRecord:
    amount: int


@dataclass(frozen=True)
class ToPlace:
    """Its order is a checkout, whose invoice it has yet to be given."""

    checkout_id: str
    item_price_id: str | None
    quantity: int
    # None if that has yet to be raised.
    invoice_id: str | None


@dataclass(frozen=True)
class OnInvoice:
    transaction_id: str | None
    amount: int
    # The part of the transaction that Chargebee holds for the customer's later invoices.
    excess: int = 0


@dataclass(frozen=True)
class Ending:
    state: State
    reason: str = ""
    finding: Finding | None = field(default=None, compare=False)
    # What was never recorded is still the payer's, whatever else is wrong with the invoice.
    overpaid: Finding | None = field(default=None, compare=False)

    @property
    def findings(self) -> list[Finding]:
        return [finding for finding in (self.finding, self.overpaid) if finding]


Verdict = ToPlace | ToRecord | OnInvoice | Ending


def currency_mismatch(payment: Payment, invoice: Invoice) -> Ending | None:
    if payment.currency != invoice.currency_code:
        return review(payment, FindingKind.CURRENCY_MISMATCH, invoice)
    if not currencies.is_supported(payment.currency):
        return review(payment, FindingKind.UNSUPPORTED_CURRENCY, invoice)
    return None


def judge(payment: Payment, invoice: Invoice) -> Verdict:
    """For a payment of its invoice's customer and currency, which is not on it yet."""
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
    return ToRecord(min(recordable, invoice.amount_due or 0))


def may_be_entered_anew(payment: Payment, invoice: Invoice) -> bool:
    """Staff can replace a payment's record by hand, or add one for the part that was not due."""
    if payment.transaction_id is None:
        return False
    others = {link.txn_id: link.applied_amount for link in invoice.successful_payments}
    own = others.pop(payment.transaction_id, 0)
    return bool(own and own != payment.recorded_amount) or bool(others and own < payment.amount)


def conclude(payment: Payment, invoice: Invoice, standing: CreditStatus, *, is_overdue: bool) -> Ending:
    """For a payment that has been recorded."""
    if payment.has_failed:
        return Ending(State.DECLINED, payment.primer_status.lower())
    overpaid = _overpaid(payment, invoice)
    if payment.transaction_id and (
        standing is CreditStatus.VOID or not invoice.holds(payment.transaction_id)
    ):
        # Even if it has been refunded since: Chargebee holds it as an excess, for later invoices.
        reopened = _finding(payment, FindingKind.INVOICE_REOPENED, invoice, payment.recorded_amount)
        return _in_review(reopened, overpaid)
    if standing is CreditStatus.VOID:
        return review(payment, FindingKind.INVOICE_REOPENED, invoice)
    if is_overdue:  # This covers the surplus too, which may never arrive.
        return review(payment, FindingKind.UNSETTLED_PAYMENT, invoice)
    if standing is CreditStatus.UNPAID:
        return _in_review(_finding(payment, FindingKind.UNDERPAYMENT, invoice, invoice.amount_due), overpaid)
    if standing is CreditStatus.UNPRICED:
        return Ending(State.NEEDS_REVIEW, FindingKind.UNPRICED_ITEM, overpaid=overpaid)
    return completed(payment, invoice)


def completed(payment: Payment, invoice: Invoice) -> Ending:
    overpaid = _overpaid(payment, invoice)
    return Ending(State.COMPLETED, FindingKind.OVERPAYMENT if overpaid else "", overpaid=overpaid)


def review(payment: Payment, kind: FindingKind, invoice: Invoice | None = None, **evidence: object) -> Ending:
    """Once the money has all gone back, nothing is left to review."""
    if reason := payment.why_nothing_is_left:
        return Ending(State.DECLINED, reason)
    return _in_review(_finding(payment, kind, invoice, payment.amount - payment.gone_for_good, **evidence))


def recorded_elsewhere(payment: Payment, invoice: Invoice, records: list[Transaction]) -> Ending:
    places = [
        {
            "transaction_id": record.id,
            "on_invoices": [link.invoice_id for link in record.linked_invoices],
            "excess": record.amount_unused,
        }
        for record in records
    ]
    return review(payment, FindingKind.RECORDED_ELSEWHERE, invoice, records=places)


def excess(payment: Payment, invoice: Invoice, found: OnInvoice) -> Finding:
    kind = FindingKind.EXCESS_IN_CHARGEBEE
    return _finding(payment, kind, invoice, found.excess, transaction_id=found.transaction_id)


def _overpaid(payment: Payment, invoice: Invoice) -> Finding | None:
    return _finding(payment, FindingKind.OVERPAYMENT, invoice, payment.surplus) if payment.surplus else None


def _in_review(finding: Finding, overpaid: Finding | None = None) -> Ending:
    return Ending(State.NEEDS_REVIEW, finding.kind, finding, overpaid)


def _finding(
    payment: Payment, kind: FindingKind, invoice: Invoice | None, amount: int | None, **evidence: object
) -> Finding:
    user_id = payment.user_id or (invoice.customer_id if invoice else None)
    invoice_id = invoice.id if invoice else None
    evidence |= facts_of(payment, invoice)
    return Finding(kind, payment.id, user_id, invoice_id, payment.id, amount, payment.currency, evidence)


def facts_of(payment: Payment, invoice: Invoice | None) -> dict[str, object]:
    evidence: dict[str, object] = {}
    evidence["payment"] = {
        "status": payment.primer_status,
        "customer_id": payment.user_id,
        "order_id": payment.order_id,
        "amount": payment.amount,
        "currency": payment.currency,
        "returned": payment.gone_for_good,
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
