"""Raising, voiding, writing off and deleting invoices."""

import heapq
from dataclasses import dataclass

from paidup.devtools.sandbox.chargebee import backdating, discounts, settlement, taxes
from paidup.devtools.sandbox.chargebee.catalog import price_for_sale, read_quantity
from paidup.devtools.sandbox.chargebee.credit_notes import (
    adjust_what_is_due,
    detach_adjustment,
    refundable_amount,
)
from paidup.devtools.sandbox.chargebee.errors import invalid_state, no_payment_method, wrong_value
from paidup.devtools.sandbox.chargebee.lines import net_amount, new_line
from paidup.devtools.sandbox.chargebee.params import MAX_NET_TERM_DAYS, Params
from paidup.devtools.sandbox.chargebee.settlement import NOTE_LISTS, UNPAID
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.wire import Json


@dataclass(frozen=True)
class Order:
    customer_id: str
    subscription_id: str | None
    currency: str
    lines: list[Json]


def raise_invoice(
    site: Site,
    customer_id: str,
    currency: str,
    lines: list[Json],
    net_term_days: int | None,
    **fields: object,
) -> str:
    """Raises an invoice, and spends the customer's credits and excess payments on it."""
    invoice_id = f"{site.switches.invoice_number_prefix}{site.next_number('invoice')}"
    lines = taxes.with_tax(site, customer_id, lines)
    totals = taxes.totals(lines)
    total = totals["total"]
    customer = site.get("customer", customer_id)
    if net_term_days is None:
        net_term_days = customer["net_term_days"]
    due_date = site.document_date + net_term_days * DAY_SECONDS
    unpaid_status = "posted" if due_date > site.now else "payment_due"
    account = site.accounts[customer_id]
    invoice = {
        "id": invoice_id,
        "customer_id": customer_id,
        "recurring": False,
        "status": unpaid_status if total else "paid",
        "date": site.document_date,
        "due_date": due_date,
        "paid_at": None if total else site.now,
        "net_term_days": net_term_days,
        "currency_code": currency,
        **totals,
        "tax": sum(line["tax_amount"] for line in lines),
        "billing_address": customer.get("billing_address"),
        "vat_number": customer.get("vat_number"),
        "amount_due": total,
        "amount_to_collect": total,
        "amount_paid": 0,
        "amount_adjusted": 0,
        "write_off_amount": 0,
        "credits_applied": 0,
        "first_invoice": not account.has_invoices,
        "has_advance_charges": False,
        "term_finalized": True,
        "is_gifted": False,
        "line_items": [line | {"customer_id": customer_id} for line in lines],
        "linked_payments": [],
        **{name: [] for name in NOTE_LISTS},
    }
    account.has_invoices = True
    site.create("invoice", invoice | fields)
    if due_date > site.now:
        heapq.heappush(site.due, (due_date, "invoice", invoice_id))
    site.announce("invoice_generated", invoice=invoice_id)
    if site.switches.announce_invoice_before_credits:
        site.publish_events()
    settlement.apply_credits(site, invoice_id)
    settlement.apply_excess_payments(site, invoice_id)
    return invoice_id


def end_payment_term(site: Site, invoice: Json) -> None:
    if invoice["status"] == "posted":
        site.update("invoice", invoice["id"], status="payment_due")
        site.announce("invoice_updated", invoice=invoice["id"])


def create_for_charges(site: Site, params: Params) -> Json:
    backdating.read_invoice_date(site, params)
    order = read_order(site, params)
    days = params.integer("net_term_days", 0, MAX_NET_TERM_DAYS)
    fields = {"subscription_id": order.subscription_id, "po_number": params.text("po_number")}
    price_ids = [line["entity_id"] for line in order.lines if "entity_id" in line]
    given = discounts.read_for_invoice(site, params, order.currency, price_ids)
    lines, listed = discounts.take_off(site, order.lines, given)
    if any(map(net_amount, lines)):
        refuse_automatic_collection(site, params, order.customer_id, order.subscription_id)
    discounts.redeem(site, given)
    invoice_id = raise_invoice(site, order.customer_id, order.currency, lines, days, **fields, **listed)
    return site.snapshots({"invoice": invoice_id})


def refuse_automatic_collection(
    site: Site, params: Params, customer_id: str, subscription_id: str | None = None
) -> None:
    """With `auto_collection` on, Chargebee charges a card of its own at once, and here it has none."""
    setting = (
        params.choice("auto_collection", ("on", "off"))
        or (site.find("subscription", subscription_id) or {}).get("auto_collection")
        or site.get("customer", customer_id)["auto_collection"]
    )
    if setting == "on":
        raise no_payment_method()


def read_owner(site: Site, params: Params, naming: str = "{}") -> tuple[str, Json | None]:
    """A one-off invoice's customer id and subscription. `naming` is how the request spells them."""
    by_customer, by_subscription = naming.format("customer_id"), naming.format("subscription_id")
    if subscription_id := params.text(by_subscription, 50):
        subscription = site.get("subscription", subscription_id, by_subscription)
        return subscription["customer_id"], subscription
    return site.get("customer", params.required_text(by_customer, 50), by_customer)["id"], None


def read_order(site: Site, params: Params) -> Order:
    customer_id, subscription = read_owner(site, params)
    subscription_id = subscription["id"] if subscription else None
    currencies = {params.text("currency_code", 3), subscription["currency_code"] if subscription else None}
    lines = []
    for row in params.rows("item_prices"):
        price = price_for_sale(site, params, f"item_prices[item_price_id][{row}]")
        if price["item_type"] != "charge":
            raise wrong_value(f"item_prices[item_price_id][{row}]", "must be the price of a charge item")
        quantity = read_quantity(params, f"item_prices[quantity][{row}]", price) or 1
        unit_price = params.integer(f"item_prices[unit_price][{row}]")
        amount = quantity * (price["price"] if unit_price is None else unit_price)
        lines.append(new_line(site, price, quantity, amount, site.document_date, site.document_date))
        currencies.add(price["currency_code"])
    lines += [_adhoc_line(site, params, row) for row in params.rows("charges")]
    if not lines:
        raise wrong_value("item_prices[item_price_id][0]", "cannot be blank without charges")
    currency, *others = [code for code in currencies if code] or ["USD"]
    if site.switches.multicurrency and not subscription_id:
        params.required_text("currency_code", 3)
    if others:
        raise wrong_value("currency_code", "must be the same for everything on an invoice")
    if subscription_id:
        lines = [line | {"subscription_id": subscription_id} for line in lines]
    return Order(customer_id, subscription_id, currency, lines)


def void_invoice(site: Site, params: Params, invoice_id: str) -> Json:
    invoice = unpaid_invoice(site, invoice_id)
    reason = params.text("void_reason_code")
    if successful_payment_ids(invoice) or any(live_note_ids(invoice, name) for name in NOTE_LISTS):
        raise invalid_state("An invoice with payments or credit notes cannot be voided.")
    site.update("invoice", invoice_id, status="voided", voided_at=site.now, void_reason_code=reason)
    note_id = None
    if site.switches.void_with_credit_note:
        note_id = adjust_what_is_due(site, invoice, "order_cancellation")["id"]
    site.announce("invoice_updated", invoice=invoice_id)
    return site.snapshots({"invoice": invoice_id, "credit_note": note_id})


def write_off(site: Site, params: Params, invoice_id: str) -> Json:
    note = adjust_what_is_due(site, unpaid_invoice(site, invoice_id), "write_off")
    return site.snapshots({"invoice": invoice_id, "credit_note": note["id"]})


def delete_invoice(site: Site, params: Params, invoice_id: str) -> Json:
    """The payments and credit that settled the invoice go back to the customer."""
    invoice = site.get("invoice", invoice_id)
    if live_note_ids(invoice, "issued_credit_notes"):
        raise invalid_state("An invoice with refundable credit notes cannot be deleted.")
    for payment_id in successful_payment_ids(invoice):
        if payment := site.find("transaction", payment_id):  # It may have gone with its subscription.
            settlement.detach_payment(site, invoice_id, payment)
    for note_id in live_note_ids(invoice, "applied_credits"):
        if note := site.find("credit_note", note_id):
            settlement.detach_credit(site, invoice_id, note)
    for note_id in live_note_ids(invoice, "adjustment_credit_notes"):
        site.update("credit_note", note_id, deleted=True)
        site.announce("credit_note_deleted", credit_note=note_id)
    site.announce("invoice_deleted", invoice=invoice_id)
    return {"invoice": site.update("invoice", invoice_id, deleted=True)}


def apply_credits(site: Site, params: Params, invoice_id: str) -> Json:
    settlement.apply_credits(site, unpaid_invoice(site, invoice_id)["id"])
    return site.snapshots({"invoice": invoice_id})


def remove_credit_note(site: Site, params: Params, invoice_id: str) -> Json:
    """Takes applied credit or an adjustment off the invoice. One that was paid becomes `not_paid`."""
    invoice = site.get("invoice", invoice_id)
    note = site.get("credit_note", params.required_text("credit_note[id]", 50), "credit_note[id]")
    amount = sum(each["allocated_amount"] for each in note["allocations"] if each["invoice_id"] == invoice_id)
    if invoice["status"] in ("voided", "pending"):
        raise invalid_state(f"The invoice is {invoice['status']}.", legacy_code="invalid_invoice_state")
    if not amount:
        raise wrong_value("credit_note[id]", "is not applied to this invoice")
    if note["type"] == "adjustment":
        detach_adjustment(site, note)
    elif amount > refundable_amount(invoice):
        raise invalid_state("The credit has been refunded or credited back from this invoice.")
    else:
        settlement.detach_credit(site, invoice_id, note)
    if invoice["status"] == "paid" and site.get("invoice", invoice_id)["status"] == "payment_due":
        site.update("invoice", invoice_id, status="not_paid")
    return site.snapshots({"invoice": invoice_id, "credit_note": note["id"]})


def apply_payments(site: Site, params: Params, invoice_id: str) -> Json:
    settlement.apply_excess_payments(site, unpaid_invoice(site, invoice_id)["id"])
    return site.snapshots({"invoice": invoice_id})


def unpaid_invoice(site: Site, invoice_id: str) -> Json:
    invoice = site.get("invoice", invoice_id)
    if invoice["status"] not in UNPAID:
        raise invalid_state(f"The invoice is {invoice['status']}.", legacy_code="invalid_invoice_state")
    return invoice


def live_note_ids(invoice: Json, list_name: str) -> list[str]:
    return list(dict.fromkeys(note["cn_id"] for note in invoice[list_name] if note["cn_status"] != "voided"))


def successful_payment_ids(invoice: Json) -> list[str]:
    links = invoice["linked_payments"]
    return list(dict.fromkeys(link["txn_id"] for link in links if link["txn_status"] == "success"))


def _adhoc_line(site: Site, params: Params, row: int) -> Json:
    amount = params.integer(f"charges[amount][{row}]", 1)
    if amount is None:
        raise wrong_value(f"charges[amount][{row}]", "cannot be blank")
    description = params.required_text(f"charges[description][{row}]", 250)
    return new_line(site, None, 1, amount, site.document_date, site.document_date, description=description)
