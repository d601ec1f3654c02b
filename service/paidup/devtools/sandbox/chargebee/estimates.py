"""What a new subscription or a one-off invoice would cost. An estimate changes nothing."""

from paidup.devtools.sandbox.chargebee import durations, invoices, lifecycle, taxes, terms
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Account, Site
from paidup.devtools.sandbox.chargebee.subscription_items import read_items
from paidup.devtools.sandbox.chargebee.subscriptions import MAX_TERMS_TO_CHARGE
from paidup.devtools.sandbox.wire import Json, without_none


def estimate_subscription(site: Site, params: Params, customer_id: str | None = None) -> Json:
    if customer_id is not None:
        site.get("customer", customer_id)
    start = params.time("subscription[start_date]") or site.now
    items = read_items(site, params, [])
    trial_end = durations.read_trial_end(site, params, items, start, "subscription[trial_end]")
    status = "future" if start > site.now else "in_trial" if trial_end else "active"
    start = trial_end or start
    subscription = lifecycle.fields_from_items(site, items)
    count = params.integer("terms_to_charge", 1, MAX_TERMS_TO_CHARGE) or 1
    boundaries = terms.boundaries_from(start, subscription, start, count)
    lines = terms.term_lines(site, subscription, boundaries)
    if status == "active" and (end := terms.aligned_end(site, params, subscription, start)):
        boundaries, lines = [start, end], terms.lines_until_aligned(site, subscription, start, end)
    currency, starts_now = subscription["currency_code"], start <= site.now
    preview = {
        "object": "subscription_estimate",
        "id": params.text("subscription[id]", 50),
        "currency_code": currency,
        "status": status,
        "next_billing_at": boundaries[-1] if starts_now else start,
    }
    invoice = _invoice_estimate(site, customer_id, currency, lines, recurring=True)
    name = "invoice_estimate" if starts_now else "next_invoice_estimate"
    return _estimate(site, {"subscription_estimate": without_none(preview), name: invoice})


def estimate_invoice(site: Site, params: Params) -> Json:
    order = invoices.read_order(site, params, "invoice[{}]")
    invoice = _invoice_estimate(site, order.customer_id, order.currency, order.lines, recurring=False)
    return _estimate(site, {"invoice_estimate": invoice})


def _estimate(site: Site, parts: Json) -> Json:
    return {"estimate": {"object": "estimate", "created_at": site.now} | parts}


def _invoice_estimate(
    site: Site, customer_id: str | None, currency: str, lines: list[Json], recurring: bool
) -> Json:
    lines = taxes.with_tax(site, customer_id, lines)
    totals = taxes.totals(lines)
    credit = paid = 0
    if site.switches.estimates_apply_credits:
        account = site.accounts.get(customer_id or "") or Account()
        notes = _available(site, "credit_note", account.open_note_ids, "amount_available", currency)
        payments = _available(site, "transaction", account.excess_payment_ids, "amount_unused", currency)
        credit = min(totals["total"], notes)
        paid = min(totals["total"] - credit, payments)
    fields = {
        "object": "invoice_estimate",
        "customer_id": customer_id,
        "recurring": recurring,
        "date": site.now,
        "currency_code": currency,
        "credits_applied": credit,
        "amount_paid": paid,
        "amount_due": totals["total"] - credit - paid,
        "line_items": lines,
    }
    return without_none(fields) | totals


def _available(site: Site, kind: str, ids: list[str], field: str, currency: str) -> int:
    rows = (site.get(kind, each) for each in ids)
    return sum(row.get(field, 0) for row in rows if row["currency_code"] == currency)
