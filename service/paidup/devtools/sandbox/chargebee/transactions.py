"""Offline payments and refunds."""

from paidup.devtools.sandbox.chargebee import credit_notes, settlement
from paidup.devtools.sandbox.chargebee.customers import refresh_balances
from paidup.devtools.sandbox.chargebee.errors import (
    ChargebeeError,
    duplicate_entry,
    invalid_state,
    wrong_value,
)
from paidup.devtools.sandbox.chargebee.invoices import live_note_ids, successful_payment_ids, unpaid_invoice
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

PAYMENT_METHODS = ("cash", "check", "bank_transfer", "other", "custom", "app_store", "play_store")
REFUND_METHODS = (*PAYMENT_METHODS, "chargeback")
NESTED = "transaction[{}]"


def record_payment(site: Site, params: Params, invoice_id: str) -> Json:
    fields = _transaction_fields(site, params, PAYMENT_METHODS)
    status = params.choice("transaction[status]", ("success", "failure", "late_failure")) or "success"
    invoice = _payable_invoice(site, invoice_id)
    due = invoice["amount_due"]
    amount = params.integer("transaction[amount]", 1) or due
    if amount == 0 or (amount > due and site.switches.overpayment == "refuse"):
        raise wrong_value("transaction[amount]", f"does not fit the {due} that is due")
    if site.switches.limit_payment_dates:
        _check_date(site, fields["date"], invoice)
    fields |= {
        "type": "payment",
        "status": status,
        "amount": amount,
        "amount_unused": amount if status == "success" else 0,
        "id_at_gateway": params.text("transaction[id_at_gateway]"),
        "error_code": params.text("transaction[error_code]"),
        "error_text": params.text("transaction[error_text]", 65_000),
        "linked_invoices": [],
        "linked_refunds": [],
    }
    payment = _create_transaction(site, invoice, fields)
    settlement.apply_payment(site, invoice_id, payment, min(amount, due))
    subjects = {"transaction": payment["id"], "invoice": invoice_id}
    if status != "success":
        site.announce("payment_failed", **subjects, **_owners(invoice))
    elif amount >= due or site.switches.partial_payment_event:
        site.announce("payment_succeeded", **subjects, **_owners(invoice))
    return site.snapshots(subjects)


def record_invoice_refund(site: Site, params: Params, invoice_id: str) -> Json:
    """Raises a refundable note and pays it out at once. The invoice stays `paid`."""
    invoice = site.get("invoice", invoice_id)
    if invoice["status"] in ("voided", "pending"):
        raise invalid_state(f"The invoice is {invoice['status']}.", legacy_code="invalid_invoice_state")
    fields = _refund_fields(site, params, invoice, credit_notes.refundable_amount(invoice))
    reason = params.text("credit_note[create_reason_code]")
    if reason is None and site.switches.require_refund_reason:
        raise wrong_value("credit_note[create_reason_code]", "cannot be blank")
    note = credit_notes.issue_note(
        site,
        invoice,
        "refundable",
        credit_notes.pro_rata_lines(site, invoice, fields["amount"]),
        reason_code=params.choice("credit_note[reason_code]", credit_notes.REASON_CODES),
        create_reason_code=reason,
        date=fields["date"],
    )
    return _pay_out(site, note, fields) | site.snapshots({"invoice": invoice_id})


def record_note_refund(site: Site, params: Params, note_id: str) -> Json:
    note = site.get("credit_note", note_id)
    if note["status"] != "refund_due":
        raise invalid_state(f"The credit note is {note['status']}.")
    invoice = site.find("invoice", note.get("reference_invoice_id"))
    fields = _refund_fields(site, params, invoice or note, note["amount_available"])
    if params.text("refund_reason_code", 100) is None and site.switches.require_refund_reason:
        raise wrong_value("refund_reason_code", "cannot be blank")
    if chosen_id := params.text("transaction[id]", 40):
        site.require_unused("transaction", chosen_id, "transaction[id]")
        fields["id"] = chosen_id
    return _pay_out(site, note, fields)


def record_excess_refund(site: Site, params: Params, payment_id: str) -> Json:
    """Pays out the part of a payment that is on no invoice. It raises no credit note."""
    payment = site.get("transaction", payment_id)
    if payment["type"] != "payment" or payment["status"] != "success":
        raise invalid_state("Only a successful payment can be refunded.")
    fields = _refund_fields(site, params, payment, payment["amount_unused"], "{}")
    refund = _create_transaction(site, payment, fields | {"refunded_txn_id": payment_id})
    _link_refund(site, payment, refund, amount_unused=payment["amount_unused"] - refund["amount"])
    refresh_balances(site, payment["customer_id"])
    site.announce("payment_refunded", transaction=refund["id"], **_owners(payment))
    return {"transaction": refund}


def remove_payment(site: Site, params: Params, invoice_id: str) -> Json:
    invoice = site.get("invoice", invoice_id)
    payment = site.get("transaction", params.required_text("transaction[id]", 40), "transaction[id]")
    linked = any(link["txn_id"] == payment["id"] for link in invoice["linked_payments"])
    if not linked or payment["status"] != "success":
        raise wrong_value("transaction[id]", "is not a successful payment of this invoice")
    if live_note_ids(invoice, "issued_credit_notes"):
        raise invalid_state("A payment cannot be removed from an invoice with refundable credit notes.")
    if site.switches.undo_payment == "refuse_removal":
        raise invalid_state("The payment cannot be removed.")
    settlement.detach_payment(site, invoice_id, payment)
    return site.snapshots({"invoice": invoice_id, "transaction": payment["id"]})


def delete_offline_transaction(site: Site, params: Params, transaction_id: str) -> Json:
    transaction = site.get("transaction", transaction_id)
    if transaction.get("linked_invoices") or transaction.get("linked_credit_notes"):
        raise invalid_state("The transaction is still applied to an invoice or a credit note.")
    if transaction.get("linked_refunds") or "refunded_txn_id" in transaction:
        raise invalid_state("The transaction is a refund, or has one.")
    if site.switches.undo_payment == "refuse_deletion":
        raise invalid_state("The transaction cannot be deleted.")
    transaction = site.update("transaction", transaction_id, deleted=True)
    refresh_balances(site, transaction["customer_id"])
    site.announce("transaction_deleted", transaction=transaction_id)
    return {"transaction": transaction}


def _payable_invoice(site: Site, invoice_id: str) -> Json:
    invoice = site.get("invoice", invoice_id)
    if invoice["status"] != "paid" or site.switches.paying_paid_invoice == "conflict":
        return unpaid_invoice(site, invoice_id)
    if site.switches.paying_paid_invoice == "bad_request":
        raise ChargebeeError(400, "The invoice is paid.", legacy_code="invalid_invoice_state")
    return invoice


def _transaction_fields(site: Site, params: Params, methods: tuple[str, ...], naming: str = NESTED) -> Json:
    """`naming` is how the request spells the transaction's parameters."""
    params.text("comment", 300)  # Checked, but shown nowhere.
    reference = params.text(naming.format("reference_number"))
    if reference and site.switches.unique_reference_numbers and reference in site.reference_numbers:
        raise duplicate_entry(naming.format("reference_number"), reference)
    return {
        "id": site.random_id("txn"),
        "payment_method": params.required_choice(naming.format("payment_method"), methods),
        "custom_payment_method_id": params.text(naming.format("custom_payment_method_id"), 50),
        "reference_number": reference,
        "date": params.time(naming.format("date")) or site.now,
    }


def _refund_fields(site: Site, params: Params, document: Json, ceiling: int, naming: str = NESTED) -> Json:
    fields = _transaction_fields(site, params, REFUND_METHODS, naming)
    params.required_text(naming.format("date"))
    _check_date(site, fields["date"], document, naming)
    amount = params.integer(naming.format("amount"), 1) or ceiling
    if not 0 < amount <= ceiling:
        raise credit_notes.over_refund(site, naming.format("amount"), ceiling)
    return fields | {"type": "refund", "status": "success", "amount": amount}


def _check_date(site: Site, date: int, document: Json, naming: str = NESTED) -> None:
    if not document.get("date", 0) <= date <= site.now:
        raise wrong_value(naming.format("date"), f"must be between the {document['object']}'s date and now")


def _create_transaction(site: Site, document: Json, fields: Json) -> Json:
    if fields["reference_number"]:
        site.reference_numbers.add(fields["reference_number"])
    site.announce("transaction_created", transaction=fields["id"])
    inherited = {name: document.get(name) for name in ("customer_id", "subscription_id", "currency_code")}
    return site.create("transaction", fields | inherited | {"gateway": "not_applicable"})


def _pay_out(site: Site, note: Json, fields: Json) -> Json:
    link = {"applied_amount": fields["amount"], "applied_at": site.now}
    refunds = [*note["linked_refunds"], link | settlement.transaction_summary(fields)]
    note = settlement.use_note(site, note, "amount_refunded", fields["amount"], linked_refunds=refunds)
    invoice_id = note.get("reference_invoice_id")
    link |= settlement.note_summary(note) | ({"cn_reference_invoice_id": invoice_id} if invoice_id else {})
    payment = _only_payment(site, invoice_id) if site.switches.offline_refund_names_payment else None
    links = {"linked_credit_notes": [link], "refunded_txn_id": payment["id"] if payment else None}
    refund = _create_transaction(site, note, fields | links)
    if payment:
        _link_refund(site, payment, refund)
    subjects = {"transaction": refund["id"], "credit_note": note["id"]}
    site.announce("payment_refunded", **subjects, invoice=invoice_id, **_owners(note))
    return site.snapshots(subjects)


def _only_payment(site: Site, invoice_id: str | None) -> Json | None:
    invoice = site.find("invoice", invoice_id)
    payment_ids = successful_payment_ids(invoice) if invoice else []
    return site.find("transaction", payment_ids[0]) if len(payment_ids) == 1 else None


def _link_refund(site: Site, payment: Json, refund: Json, **changes: object) -> None:
    refunds = [*payment["linked_refunds"], settlement.transaction_summary(refund)]
    site.update("transaction", payment["id"], linked_refunds=refunds, **changes)
    site.announce("transaction_updated", transaction=payment["id"])


def _owners(document: Json) -> Json:
    return {"customer": document["customer_id"], "subscription": document.get("subscription_id")}
