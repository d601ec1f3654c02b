"""Whether Chargebee shows each Primer payment once, and what does not fit has the finding that says why."""

from tests.simulation.auditing import checkout_checks, model
from tests.simulation.auditing.books import is_checkout
from tests.simulation.auditing.report import Complaint

PARKED_SECONDS = 300 * model.DAY
# These excuse a payment that fits its invoice. Any other finding has to be borne out by the books.
_INTERFERENCE = ("recording_refused", "invoice_reopened")


def check_payments(books, stored, journal):
    for payment in books.payments.values():
        if not books.is_deleted(payment.get("customerId")):
            back = model.returned(payment, journal.disputes.get(payment["id"], ()))
            for kind, detail in (
                *_check_record(books, stored, journal, payment, back),
                *_check_place(books, stored, payment),
                *_check_refund_records(books, stored, payment, back),
            ):
                yield Complaint(kind, payment.get("customerId"), f"payment {payment['id']}", detail)


def _check_record(books, stored, journal, payment, back):
    records, payment_id = books.records_of[payment["id"]], payment["id"]
    recorded = sum(record["amount"] for record in records)
    if len(records) > 1 or recorded > payment["amount"]:
        yield "doubled", f"of {payment['amount']} has {len(records)} records, of {recorded} in all"
    elif payment["status"] != "SETTLED":
        is_early = payment["status"] in ("SETTLING", "PARTIALLY_SETTLED")
        if records and not is_early and not _was_not_let_undo(books, stored, payment):
            yield "doubled", f"is recorded, but is {payment['status']}"
    elif recorded < payment["amount"] - back.gone:
        excuses = ["overpayment"] if records else _why_it_does_not_fit(books, journal, payment)
        if excuses and not stored.has_finding(payment_id, *excuses, *(() if records else _INTERFERENCE)):
            yield "lost", f"of {payment['amount']} has {recorded} recorded, and no finding {excuses[0]}"


def _was_not_let_undo(books, stored, payment):
    invoice = books.invoice_for(payment)
    return payment["status"] in model.FAILED and invoice and stored.has_finding(invoice["id"], "undo_refused")


def _check_place(books, stored, payment):
    """All of a record is on the invoice that the payment was made for. A second record is doubled."""
    own_id = (books.invoice_for(payment) or {}).get("id")
    for record in books.records_of[payment["id"]][:1]:
        on_own = sum(
            link["applied_amount"] for link in record["linked_invoices"] if link["invoice_id"] == own_id
        )
        if on_own < record["amount"] and not (
            stored.has_finding(payment["id"], "invoice_reopened", "recorded_elsewhere", "excess_in_chargebee")
            or stored.has_finding(record["id"], "excess_not_settled")
            or _was_not_let_undo(books, stored, payment)
        ):
            yield "lost", f"has {record['amount']} recorded, but {on_own} on invoice {own_id}, and no finding"


def _why_it_does_not_fit(books, journal, payment):
    """The findings that could stand for an unrecorded payment; none if it is no business of ours."""
    invoice = books.invoice_for(payment)
    if invoice is None and is_checkout(payment["orderId"]):
        return checkout_checks.why_nothing_was_made(books, journal, payment) or _INTERFERENCE
    if invoice is None or invoice["deleted"]:
        is_ours = payment.get("customerId") in books.customers
        return ["unknown_order", "payment_on_void_invoice", "duplicate_payment"] if is_ours else []
    if invoice["currency_code"] != payment["currencyCode"]:
        return ["currency_mismatch"]
    if invoice["customer_id"] != payment.get("customerId"):
        return ["customer_mismatch"]
    by_status = {
        "paid": ["duplicate_payment"],
        "voided": ["payment_on_void_invoice"],
        "pending": ["payment_on_pending_invoice"],
    }
    return by_status.get(invoice["status"], _INTERFERENCE)


def _check_refund_records(books, stored, payment, back):
    refunds = books.refund_records_of[payment["id"]]
    links = [link for record in books.records_of[payment["id"]] for link in record["linked_invoices"]]
    links = [link for link in links if link["invoice_id"] == (books.invoice_for(payment) or {}).get("id")]
    if len({refund["reference_number"] for refund in refunds}) < len(refunds):
        yield "doubled", "has two refunds with one reference"
    if not links or payment["status"] != "SETTLED":
        return
    invoice_id, on_invoice = links[0]["invoice_id"], links[0]["applied_amount"]
    due = max(0, back.gone - (payment["amount"] - on_invoice))
    ours = sum(refund["amount"] for refund in refunds)
    # Whoever entered a refund on the invoice, it is taken to be the same money.
    by_anyone = sum(note["amount_refunded"] for note in books.notes_of[invoice_id])
    if ours > due and not stored.has_finding(invoice_id, "return_over_recorded"):
        yield "wrong_return", f"gave back {due} of what was recorded, but Chargebee shows {ours}"
    if by_anyone < due and not stored.has_finding(
        invoice_id, "return_not_recorded", "return_exceeds_invoice"
    ):
        yield "wrong_return", f"gave back {due} of what was recorded, but Chargebee shows {by_anyone}"


def check_subscriptions(books, stored, earned):
    for invoice_id, earning in earned.items():
        subscription = books.subscriptions.get(books.invoices[invoice_id].get("subscription_id"))
        if (
            earning.keeps_value
            and subscription
            and subscription["status"] == "future"
            and subscription["start_date"] - subscription["created_at"] >= PARKED_SECONDS
            and not stored.has_finding(subscription["id"], "activation_refused")
        ):
            subject, detail = f"subscription {subscription['id']}", f"is parked, though {invoice_id} is paid"
            yield Complaint("left_parked", subscription["customer_id"], subject, detail)
