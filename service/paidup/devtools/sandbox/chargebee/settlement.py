"""Moves payments and credit onto and off invoices, keeping both ends of every link in step."""

from paidup.devtools.sandbox.chargebee.customers import refresh_balances
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json, without_none

UNPAID = ("payment_due", "posted", "not_paid")
NOTE_LISTS = ("issued_credit_notes", "adjustment_credit_notes", "applied_credits")


def settle(
    site: Site, invoice_id: str, total_field: str, amount: int, paid_at: int | None = None, **changes: object
) -> Json:
    """Moves `amount` from what is due into one of the invoice's totals; a negative one moves it back."""
    invoice = site.get("invoice", invoice_id)
    due = invoice["amount_due"] - amount
    changes |= {total_field: invoice[total_field] + amount, "amount_due": due, "amount_to_collect": due}
    if due == 0 and invoice["status"] in UNPAID:
        changes |= {"status": "paid", "paid_at": paid_at or site.now}
    elif due > 0 and invoice["status"] == "paid":
        within_term = invoice.get("due_date", 0) > site.now
        changes |= {"status": "posted" if within_term else "payment_due", "paid_at": None}
    site.announce("invoice_updated", invoice=invoice_id)
    return site.update("invoice", invoice_id, **changes)


def apply_payment(site: Site, invoice_id: str, payment: Json, amount: int) -> None:
    """Links a payment to an invoice. One that failed is linked too, but settles nothing."""
    link = {"applied_amount": amount, "applied_at": site.now}
    links = [*site.get("invoice", invoice_id)["linked_payments"], link | transaction_summary(payment)]
    settled = amount if payment["status"] == "success" else 0
    invoice = settle(site, invoice_id, "amount_paid", settled, payment["date"], linked_payments=links)
    linked_invoices = [
        *payment["linked_invoices"],
        link | invoice_summary(invoice) | {"invoice_total": invoice["total"]},
    ]
    unused = payment["amount_unused"] - settled
    _save_payment(site, payment, amount_unused=unused, linked_invoices=linked_invoices)


def detach_payment(site: Site, invoice_id: str, payment: Json) -> None:
    """Reopens the invoice. The money stays with the customer, as an excess payment."""
    links = site.get("invoice", invoice_id)["linked_payments"]
    amount = sum(link["applied_amount"] for link in links if link["txn_id"] == payment["id"])
    others = [link for link in links if link["txn_id"] != payment["id"]]
    settle(site, invoice_id, "amount_paid", -amount, linked_payments=others)
    linked_invoices = [link for link in payment["linked_invoices"] if link["invoice_id"] != invoice_id]
    unused = payment["amount_unused"] + amount
    _save_payment(site, payment, amount_unused=unused, linked_invoices=linked_invoices)


def apply_excess_payments(site: Site, invoice_id: str) -> None:
    customer_id = site.get("invoice", invoice_id)["customer_id"]
    for payment_id in list(site.accounts[customer_id].excess_payment_ids):
        invoice, payment = site.get("invoice", invoice_id), site.get("transaction", payment_id)
        amount = min(invoice["amount_due"], payment["amount_unused"])
        if amount and payment["currency_code"] == invoice["currency_code"]:
            apply_payment(site, invoice_id, payment, amount)


def apply_credits(site: Site, invoice_id: str) -> None:
    customer_id = site.get("invoice", invoice_id)["customer_id"]
    for note_id in list(site.accounts[customer_id].open_note_ids):
        invoice, note = site.get("invoice", invoice_id), site.get("credit_note", note_id)
        amount = min(invoice["amount_due"], note.get("amount_available", 0))
        if not amount or note["currency_code"] != invoice["currency_code"]:
            continue
        link = {"applied_amount": amount, "applied_at": site.now} | note_summary(note)
        links = [*invoice["applied_credits"], link]
        invoice = settle(site, invoice_id, "credits_applied", amount, applied_credits=links)
        allocations = [*note["allocations"], allocation(site, invoice, amount)]
        use_note(site, note, "amount_allocated", amount, allocations=allocations)


def detach_credit(site: Site, invoice_id: str, note: Json) -> None:
    links = site.get("invoice", invoice_id)["applied_credits"]
    amount = sum(link["applied_amount"] for link in links if link["cn_id"] == note["id"])
    others = [link for link in links if link["cn_id"] != note["id"]]
    settle(site, invoice_id, "credits_applied", -amount, applied_credits=others)
    allocations = [each for each in note["allocations"] if each["invoice_id"] != invoice_id]
    use_note(site, note, "amount_allocated", -amount, allocations=allocations)


def use_note(site: Site, note: Json, total_field: str, amount: int, **changes: object) -> Json:
    """Spends or pays out part of a refundable note. Either way it ends as `refunded`."""
    available = note["amount_available"] - amount
    changes |= {
        total_field: note[total_field] + amount,
        "amount_available": available,
        "status": "refund_due" if available else "refunded",
        "refunded_at": None if available else site.now,
    }
    return save_note(site, note["id"], **changes)


def save_note(site: Site, note_id: str, **changes: object) -> Json:
    """Updates a note, and its status wherever an invoice quotes it."""
    note = site.update("credit_note", note_id, **changes)
    site.announce("credit_note_updated", credit_note=note_id)
    for invoice_id in [note.get("reference_invoice_id"), *(a["invoice_id"] for a in note["allocations"])]:
        invoice = site.find("invoice", invoice_id)
        if invoice is None:
            continue
        status = {"cn_status": note["status"]}
        lists = {
            name: [entry | status if entry["cn_id"] == note_id else entry for entry in invoice[name]]
            for name in NOTE_LISTS
        }
        if any(lists[name] != invoice[name] for name in NOTE_LISTS):
            site.update("invoice", invoice["id"], **lists)
            site.announce("invoice_updated", invoice=invoice["id"])
    site.accounts[note["customer_id"]].open_note_ids.append(note_id)
    refresh_balances(site, note["customer_id"])
    return note


def _save_payment(site: Site, payment: Json, **changes: object) -> None:
    site.update("transaction", payment["id"], **changes)
    site.announce("transaction_updated", transaction=payment["id"])
    site.accounts[payment["customer_id"]].excess_payment_ids.append(payment["id"])
    refresh_balances(site, payment["customer_id"])


def allocation(site: Site, invoice: Json, amount: int) -> Json:
    return {"allocated_amount": amount, "allocated_at": site.now} | invoice_summary(invoice)


def invoice_summary(invoice: Json) -> Json:
    return without_none(
        {
            "invoice_id": invoice["id"],
            "invoice_date": invoice.get("date"),
            "invoice_status": invoice["status"],
        }
    )


def transaction_summary(transaction: Json) -> Json:
    return {f"txn_{name}": transaction[name] for name in ("id", "status", "date", "amount")}


def note_summary(note: Json) -> Json:
    names = ("id", "reason_code", "create_reason_code", "date", "total", "status")
    return {f"cn_{name}": note[name] for name in names if name in note}
