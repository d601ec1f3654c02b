"""Raising and voiding credit notes."""

from paidup.devtools.sandbox.chargebee import backdating, taxes
from paidup.devtools.sandbox.chargebee.customers import refresh_balances
from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.lines import apportion, new_line, resized
from paidup.devtools.sandbox.chargebee.params import MAX_QUANTITY, Params
from paidup.devtools.sandbox.chargebee.settlement import UNPAID, allocation, note_summary, save_note, settle
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json, without_none

REASON_CODES = (
    "write_off",
    "subscription_change",
    "subscription_cancellation",
    "subscription_pause",
    "chargeback",
    "product_unsatisfactory",
    "service_unsatisfactory",
    "order_change",
    "order_cancellation",
    "waiver",
    "other",
    "fraudulent",
)


def refundable_amount(invoice: Json) -> int:
    issued = sum(note["cn_total"] for note in invoice["issued_credit_notes"] if note["cn_status"] != "voided")
    return int(invoice["amount_paid"] + invoice["credits_applied"] - issued)


def over_refund(site: Site, param: str, ceiling: int) -> ChargebeeError:
    if site.switches.over_refund_status == 409:
        return invalid_state(f"Only {ceiling} can still be refunded.")
    return wrong_value(param, f"cannot be more than the {ceiling} that can still be refunded")


def credited_line(site: Site, line: Json, total: int, **changes: object) -> Json:
    """A credit note's line that gives back `total`, tax included, of an invoice's line."""
    credited: Json = line | changes | {"id": site.random_id("li")} | taxes.split(line, total)
    credited["unit_amount"] = credited["amount"] // (credited.get("quantity") or 1)
    referring = site.switches.credit_note_line_references
    credited["reference_line_item_id"] = line.get("id") if referring else None
    return without_none(credited)


def pro_rata_lines(site: Site, invoice: Json, total: int) -> list[Json]:
    lines = invoice.get("line_items") or [new_line(site, None, 1, total, site.now, site.now)]
    amounts = apportion(total, [taxes.gross(line) for line in lines])
    return [credited_line(site, line, amount) for line, amount in zip(lines, amounts, strict=True) if amount]


def issue_note(site: Site, invoice: Json, note_type: str, lines: list[Json], **fields: object) -> Json:
    """Raises a note. For one that stands alone, `invoice` holds only a customer and a currency."""
    totals = taxes.totals(lines)
    total = totals["total"]
    adjusts = note_type == "adjustment"
    note: Json = {
        "id": f"{site.switches.credit_note_number_prefix}{site.next_number('credit_note')}",
        "customer_id": invoice["customer_id"],
        "subscription_id": invoice.get("subscription_id"),
        "reference_invoice_id": invoice.get("id"),
        "type": note_type,
        "reason_code": "other",
        "status": "adjusted" if adjusts else "refund_due",
        "date": site.document_date,
        "currency_code": invoice["currency_code"],
        **totals,
        "amount_allocated": total if adjusts else 0,
        "amount_refunded": 0,
        "amount_available": 0 if adjusts else total,
        "line_items": lines,
        "linked_refunds": [],
        "allocations": [],
    } | without_none(fields)
    site.announce("credit_note_created", credit_note=note["id"])
    if adjusts:
        written_off = invoice["write_off_amount"] + (total if note["reason_code"] == "write_off" else 0)
        notes = [*invoice["adjustment_credit_notes"], note_summary(note)]
        changes: Json = {"adjustment_credit_notes": notes, "write_off_amount": written_off}
        invoice = settle(site, invoice["id"], "amount_adjusted", total, **changes)
        return site.create("credit_note", note | {"allocations": [allocation(site, invoice, total)]})
    if "id" in invoice:
        notes = [*invoice["issued_credit_notes"], note_summary(note)]
        site.update("invoice", invoice["id"], issued_credit_notes=notes)
        site.announce("invoice_updated", invoice=invoice["id"])
    note = site.create("credit_note", note)
    site.accounts[note["customer_id"]].open_note_ids.append(note["id"])
    refresh_balances(site, note["customer_id"])
    return note


def adjust_what_is_due(site: Site, invoice: Json, reason_code: str) -> Json:
    lines = pro_rata_lines(site, invoice, invoice["amount_due"])
    return issue_note(site, invoice, "adjustment", lines, reason_code=reason_code)


def credit_back(site: Site, invoice_id: str, lines: list[Json], reason_code: str) -> list[str]:
    """Credits lines back: as an adjustment while the invoice is unpaid, and beyond that as refundable."""
    invoice = site.get("invoice", invoice_id)
    weights = [taxes.gross(line) for line in lines]
    adjusted = min(sum(weights), invoice["amount_due"])
    refundable = min(sum(weights) - adjusted, refundable_amount(invoice))
    note_ids = []
    for note_type, total in (("adjustment", adjusted), ("refundable", refundable)):
        if total > 0:
            shares = zip(lines, apportion(total, weights), strict=True)
            credited = [credited_line(site, line, amount) for line, amount in shares if amount]
            note = issue_note(
                site, site.get("invoice", invoice_id), note_type, credited, reason_code=reason_code
            )
            note_ids.append(note["id"])
    return note_ids


def create_credit_note(site: Site, params: Params) -> Json:
    note_type = params.required_choice("type", ("adjustment", "refundable", "store"))
    if note_type == "adjustment" or params.text("reference_invoice_id") or not params.text("customer_id"):
        invoice = site.get("invoice", params.required_text("reference_invoice_id"), "reference_invoice_id")
    else:
        customer = site.get("customer", params.required_text("customer_id"), "customer_id")
        invoice = {"customer_id": customer["id"], "currency_code": params.text("currency_code", 3) or "USD"}
    lines = [_requested_line(site, params, invoice, row) for row in params.rows("line_items")]
    total = taxes.totals(lines)["total"] or params.integer("total", 1)
    if not total:
        raise wrong_value("total", "cannot be blank without line_items")
    if "id" in invoice:
        _check_room_for_note(site, invoice, note_type, total)
    date = params.time("date")
    if date is not None and backdating.is_backdated(site, date):
        site.backdated_events.add("credit_note_created")
    note = issue_note(
        site,
        invoice,
        note_type,
        lines or pro_rata_lines(site, invoice, total),
        reason_code=params.choice("reason_code", REASON_CODES),
        create_reason_code=params.text("create_reason_code"),
        customer_notes=params.text("customer_notes", 2000),
        date=date,
    )
    return site.snapshots({"credit_note": note["id"], "invoice": invoice.get("id")})


def void_credit_note(site: Site, params: Params, note_id: str) -> Json:
    note = site.get("credit_note", note_id)
    if note["type"] == "adjustment" and note["status"] == "adjusted":
        _undo_adjustment(site, note)
    elif note["status"] != "refund_due" or note["amount_available"] != note["total"]:
        raise invalid_state("A credit note that is voided, or has been spent or refunded, cannot be voided.")
    emptied: Json = {"amount_available": 0, "amount_allocated": 0, "allocations": []}
    return {"credit_note": save_note(site, note_id, status="voided", voided_at=site.now, **emptied)}


def delete_credit_note(site: Site, params: Params, note_id: str) -> Json:
    """Deletes a note, but only one that is voided or could be."""
    note = site.get("credit_note", note_id)
    if note["status"] == "adjusted":
        _undo_adjustment(site, note)
    elif note["status"] != "voided" and note["amount_available"] != note["total"]:
        raise invalid_state("A credit note that has been spent or refunded cannot be deleted.")
    _unlist(site, note)
    note = site.update("credit_note", note_id, deleted=True)
    refresh_balances(site, note["customer_id"])
    site.announce("credit_note_deleted", credit_note=note_id)
    return {"credit_note": note}


def detach_adjustment(site: Site, note: Json) -> None:
    """The note is left with its amount available, which no invoice can use."""
    _undo_adjustment(site, note)
    _unlist(site, note)
    site.update("credit_note", note["id"], amount_allocated=0, amount_available=note["total"], allocations=[])
    site.announce("credit_note_updated", credit_note=note["id"])


def _undo_adjustment(site: Site, note: Json) -> None:
    if amount := note["amount_allocated"]:
        invoice = site.get("invoice", note["reference_invoice_id"])
        written_off = invoice["write_off_amount"] - (amount if note["reason_code"] == "write_off" else 0)
        settle(site, invoice["id"], "amount_adjusted", -amount, write_off_amount=written_off)


def _unlist(site: Site, note: Json) -> None:
    if invoice := site.find("invoice", note.get("reference_invoice_id")):
        name = "adjustment_credit_notes" if note["type"] == "adjustment" else "issued_credit_notes"
        others = [entry for entry in invoice[name] if entry["cn_id"] != note["id"]]
        site.update("invoice", invoice["id"], **{name: others})
        site.announce("invoice_updated", invoice=invoice["id"])


def _check_room_for_note(site: Site, invoice: Json, note_type: str, total: int) -> None:
    if invoice["status"] not in (UNPAID if note_type == "adjustment" else (*UNPAID, "paid")):
        raise invalid_state(f"An invoice that is {invoice['status']} cannot take this credit note.")
    if note_type == "adjustment" and total > invoice["amount_due"]:
        raise wrong_value("total", f"cannot be more than the {invoice['amount_due']} that is due")
    if note_type != "adjustment" and total > refundable_amount(invoice):
        raise over_refund(site, "total", refundable_amount(invoice))


def _requested_line(site: Site, params: Params, invoice: Json, row: int) -> Json:
    reference_param = f"line_items[reference_line_item_id][{row}]"
    reference = params.required_text(reference_param)
    line = next((line for line in invoice.get("line_items", ()) if line.get("id") == reference), None)
    if line is None:
        raise wrong_value(reference_param, "is not a line of the invoice")
    quantity = params.integer(f"line_items[quantity][{row}]", 1, MAX_QUANTITY) or line.get("quantity", 1)
    unit_amount = params.integer(f"line_items[unit_amount][{row}]", 1) or line["unit_amount"]
    amount = params.integer(f"line_items[amount][{row}]", 1) or unit_amount * quantity
    if amount > line.get("amount", amount):
        raise wrong_value(f"line_items[amount][{row}]", "cannot be more than the line's amount")
    dates = {name: params.time(f"line_items[{name}][{row}]") for name in ("date_from", "date_to")}
    total = taxes.gross(resized(line, amount))
    return credited_line(site, line, total, quantity=quantity, **without_none(dates))
