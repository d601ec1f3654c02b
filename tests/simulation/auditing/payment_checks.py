"""Whether Chargebee shows each Primer payment once, and what does not fit has the finding that says why."""

from tests.simulation.auditing import checkout_checks
from tests.simulation.auditing.books import is_checkout
from tests.simulation.auditing.journal import FAILED
from tests.simulation.auditing.promises import PARKED_SECONDS
from tests.simulation.auditing.report import Complaint

# These excuse a payment that fits its invoice. Any other finding has to be borne out by the books.
_INTERFERENCE = ("recording_refused", "invoice_reopened")


def check_payments(books, stored, journal):
    for payment in books.payments.values():
        if not books.is_deleted(payment.get("customerId")):
            back = journal.returned(payment)
            for kind, detail in (
                *_check_record(books, stored, journal, payment, back),
                *_check_place(books, stored, payment),
                *_check_refund_records(books, stored, payment, back),
            ):
                yield Complaint(kind, payment.get("customerId"), f"payment {payment['id']}", detail)


def _check_record(books, stored, journal, payment, back):
    records, payment_id = books.records_of[payment["id"]], payment["id"]
    recorded = sum(record["amount"] for record in records)
    if len(records) > 1 + _times_reopened(books, payment, records) or recorded > payment["amount"]:
        yield "doubled", f"of {payment['amount']} has {len(records)} records, of {recorded} in all"
    elif payment["status"] != "SETTLED":
        is_early = payment["status"] in ("SETTLING", "PARTIALLY_SETTLED")
        if (
            any(not it["deleted"] for it in records)
            and not is_early
            and not _was_not_let_undo(books, stored, payment)
        ):
            yield "doubled", f"is recorded, but is {payment['status']}"
    elif recorded < payment["amount"] - back.gone:
        excuses = ["overpayment"] if records else _why_it_does_not_fit(books, journal, payment)
        if excuses and not stored.has_finding(payment_id, *excuses, *(() if records else _INTERFERENCE)):
            yield "lost", f"of {payment['amount']} has {recorded} recorded, and no finding {excuses[0]}"
        elif recorded < payment["amount"] - back.total and _is_wanted(books, payment, records):
            yield "lost", f"of {payment['amount']} has only {recorded} recorded, though its invoice owes more"


def _times_reopened(books, payment, records):
    """At most. Only money coming off its invoice makes room for a further record of a payment."""
    invoice = books.invoice_for(payment)
    if len(records) < 2 or invoice is None:
        return 0
    undone = [
        record
        for record in books.transactions.values()
        if (record["deleted"] or all(it["txn_id"] != record["id"] for it in invoice["linked_payments"]))
        and (books.payment_behind(record) or {}).get("status") in FAILED
        and books.journal.account_of(record["customer_id"]) in books.owners_of(invoice)
    ]
    return len(undone) + (invoice["id"] in books.journal.disturbed)


def _is_wanted(books, payment, records):
    """Its invoice is unpaid, and staff have left its records alone."""
    invoice = books.invoice_for(payment)
    if not (invoice and invoice["status"] in ("payment_due", "not_paid", "posted")) or invoice["deleted"]:
        return False
    on_it = {link["txn_id"] for link in invoice["linked_payments"]}
    ever = {
        it["id"]
        for it in books.transactions.values()
        if payment["id"] in (it.get("reference_number"), it.get("id_at_gateway"))
    }
    return bool(records) and ever <= on_it


def _was_not_let_undo(books, stored, payment):
    invoice = books.invoice_for(payment)
    return payment["status"] in FAILED and invoice and stored.has_finding(invoice["id"], "undo_refused")


def _check_place(books, stored, payment):
    """All of a record is on the invoice that the payment was made for."""
    own = books.invoice_for(payment) or {}
    own_id = own.get("id")
    if own.get("deleted") and books.customers[own["customer_id"]]["deleted"]:
        return  # The record is on a survivor's balance, and the invoice went with the emptied customer.
    records = books.records_of[payment["id"]]
    for record in records[: 1 + _times_reopened(books, payment, records)]:  # Any more are doubled.
        on_own = sum(
            link["applied_amount"] for link in record["linked_invoices"] if link["invoice_id"] == own_id
        )
        if on_own < record["amount"] and not (
            record["deleted"]
            or stored.has_finding(
                payment["id"], "invoice_reopened", "recorded_elsewhere", "excess_in_chargebee"
            )
            or stored.has_finding(record["id"], "excess_not_settled")
            # An excess that has paid later invoices.
            or (not record["amount_unused"] and stored.has_finding(payment["id"], "overpayment"))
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
    if not books.is_payer_of(payment, invoice):
        return ["customer_mismatch"]
    by_status = {
        "paid": ["duplicate_payment"],
        "voided": ["payment_on_void_invoice"],
        "pending": ["payment_on_pending_invoice"],
    }
    return by_status.get(invoice["status"], _INTERFERENCE)


def _check_refund_records(books, stored, payment, back):
    """Chargebee shows each refund once, whoever entered it and on whichever invoice."""
    refunds = books.refund_records_of[payment["id"]]
    ours = [refund for refund in refunds if refund["id"] not in books.journal.copies]
    links = [link for record in books.records_of[payment["id"]] for link in record["linked_invoices"]]
    if len({refund["reference_number"] for refund in ours}) < len(ours):
        yield "doubled", "has two refunds with one reference"
    invoice = books.invoice_for(payment)
    links = [link for link in links if invoice and link["invoice_id"] == invoice["id"]]
    if not links or payment["status"] != "SETTLED" or invoice["deleted"]:
        return
    recorded = sum(record["amount"] for record in books.records_of[payment["id"]])
    due = max(0, back.gone - (payment["amount"] - sum(link["applied_amount"] for link in links)))
    most = max(0, back.gone - (payment["amount"] - recorded))
    if stored.has_finding(payment["id"], "returned_more_than_paid"):
        most += back.beyond_the_payment
    shown = sum(refund["amount"] for refund in refunds)
    strays = sum(refund["amount"] for refund in refunds if _looks_like_anothers(books, refund))
    detail = f"gave back {due} of what was recorded, but Chargebee shows {shown}"
    theirs = set().union(*map(books.journal.ids_of, books.owners_of(invoice)))
    if (
        ours
        and shown - strays > most
        and not stored.has_finding_for(theirs, "return_over_recorded", "ambiguous_refund")
    ):
        yield "wrong_return", detail
    if shown + _could_be_taken_for_it(books, invoice) < due and not (
        stored.has_finding(invoice["id"], "return_not_recorded", "return_exceeds_invoice")
        or stored.has_finding_for(theirs, "ambiguous_refund")
    ):
        yield "wrong_return", detail


def _could_be_taken_for_it(books, invoice):
    """Refunds by hand that nothing tells from its own payment's: on it, or on what its credit has paid."""
    reached = [invoice]
    for payer in reached:
        paid = {it["invoice_id"] for note in books.notes_of[payer["id"]] for it in note["allocations"]}
        reached += [books.invoices[it] for it in paid.difference(it["id"] for it in reached)]
    offline = [
        it for on in reached for it in books.offline_refunds_on(on) if not books.is_plainly_offline(it, on)
    ]
    refunds = [refund for note in books.notes_of[invoice["id"]] for refund in books.refunds_on(note)]
    return sum(it["amount"] for it in (*offline, *(it for it in refunds if _looks_like_anothers(books, it))))


def _looks_like_anothers(books, refund):
    """Staff named no payment, and chose an invoice on which another card payment has gone back too."""
    payment_id = books.journal.copies.get(refund["id"])
    if payment_id is None or "reference_number" in refund:
        return False
    invoice = books.invoices[refund["linked_credit_notes"][0]["cn_reference_invoice_id"]]
    others = [it for it, _ in books.tenders_on(invoice) if it["id"] != payment_id]
    return any(books.journal.returned(it).total for it in others if it["id"] in books.payments)


def check_subscriptions(books, stored, pools):
    for invoice in (invoice for pool in pools if pool.least for invoice in pool.invoices):
        subscription = books.subscriptions.get(invoice.get("subscription_id"))
        if (
            invoice["status"] == "paid"
            and any(lot["given"] for lot in stored.lots_of.get(invoice["id"], ()))
            and subscription
            and subscription["status"] == "future"
            and not subscription["deleted"]
            and subscription["start_date"] - subscription["created_at"] >= PARKED_SECONDS
            and not stored.has_finding(subscription["id"], "activation_refused")
        ):
            subject, detail = (
                f"subscription {subscription['id']}",
                f"is parked, though {invoice['id']} is paid",
            )
            yield Complaint("left_parked", subscription["customer_id"], subject, detail)
