"""Estimates. Each runs the real operation on a draft of the site, so it changes and reserves nothing."""

from collections.abc import Callable

from paidup.devtools.sandbox.chargebee import (
    billing_info,
    customers,
    invoices,
    lifecycle,
    subscription_changes,
    subscriptions,
)
from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, invalid_state
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

SUBSCRIPTION_PARAMS = {name: f"subscription[{name}]" for name in ("id", "start_date", "trial_end")}
INVOICE_PARAMS = {name: f"invoice[{name}]" for name in ("customer_id", "subscription_id", "po_number")}

DOCUMENT_FIELDS = (
    *("customer_id", "price_type", "currency_code", "sub_total", "total", "line_items"),
    *("discounts", "line_item_discounts", "taxes", "line_item_taxes"),
)
INVOICE_FIELDS = (*DOCUMENT_FIELDS, "recurring", "date", "credits_applied", "amount_paid", "amount_due")
NOTE_FIELDS = (*DOCUMENT_FIELDS, "reference_invoice_id", "type", "amount_allocated", "amount_available")
SUBSCRIPTION_FIELDS = ("id", "currency_code", "status", "next_billing_at", "pause_date", "resume_date")


def estimate_subscription(site: Site, params: Params, customer_id: str | None = None) -> Json:
    is_new = customer_id is None
    if customer_id is None:
        draft = site.draft()
        customer_id = customers.create_customer(draft, Params({}))["customer"]["id"]
    else:
        draft = _draft(site, customer_id, params.flag("use_existing_balances", True))
    _use_billing_info(draft, params, customer_id, takes_vat_number=is_new)
    requested_id = params.text("subscription[id]", 50)
    unnamed = Params({name: value for name, value in params.values.items() if name != "subscription[id]"})
    result = _run(subscriptions.create_subscription, draft, unnamed, SUBSCRIPTION_PARAMS, customer_id)
    parts = _subscription_parts(draft, result)

    # The draft's own ids name nothing.
    del parts["subscription_estimate"]["id"]
    parts["subscription_estimate"] |= {"id": requested_id} if requested_id else {}
    made_up = ("subscription_id", "customer_id") if is_new else ("subscription_id",)
    for name in parts.keys() & {"invoice_estimate", "next_invoice_estimate"}:
        lines = [_without(line, made_up) for line in parts[name]["line_items"]]
        parts[name] = _without(parts[name], made_up) | {"line_items": lines}
    return _estimate(site, parts)


def estimate_change(site: Site, params: Params) -> Json:
    subscription = site.get("subscription", params.required_text("subscription[id]", 50), "subscription[id]")
    customer_id = subscription["customer_id"]
    draft = _draft(site, customer_id, params.flag("use_existing_balances", True), subscription["id"])
    _use_billing_info(draft, params, customer_id, takes_vat_number=True)
    change = subscription_changes.update_subscription
    result = _run(change, draft, params, SUBSCRIPTION_PARAMS, subscription["id"])
    notes = [_view("credit_note_estimate", note, NOTE_FIELDS) for note in result.get("credit_notes", ())]
    return _estimate(site, _subscription_parts(draft, result) | {"credit_note_estimates": notes})


def estimate_renewal(site: Site, params: Params, subscription_id: str) -> Json:
    """The next invoice, which this call names `invoice_estimate`."""
    subscription = site.get("subscription", subscription_id)
    use_balances = params.flag("use_existing_balances", True)
    draft = _draft(site, subscription["customer_id"], use_balances, subscription_id)
    if params.flag("ignore_scheduled_changes"):
        lifecycle.set_items(draft, subscription_id, subscription["subscription_items"])
    if params.flag("ignore_scheduled_cancellation") and "cancelled_at" in subscription:
        subscriptions.remove_scheduled_cancellation(draft, Params({}), subscription_id)
    if "next_billing_at" not in draft.get("subscription", subscription_id):
        raise invalid_state(f"A subscription that is {subscription['status']} will not renew.")
    invoice = _next_invoice(draft, subscription_id)
    renewed = draft.get("subscription", subscription_id)
    parts = {"subscription_estimate": _view("subscription_estimate", renewed, SUBSCRIPTION_FIELDS)}
    return _estimate(site, parts | ({"invoice_estimate": invoice} if invoice else {}))


def estimate_invoice(site: Site, params: Params) -> Json:
    customer_id, _ = invoices.read_owner(site, params, "invoice[{}]")
    draft = _draft(site, customer_id, use_balances=True)
    _use_billing_info(draft, params, customer_id, takes_vat_number=False)
    invoice = _run(invoices.create_for_charges, draft, params, INVOICE_PARAMS)["invoice"]
    return _estimate(site, {"invoice_estimate": _view("invoice_estimate", invoice, INVOICE_FIELDS)})


def _draft(site: Site, customer_id: str, use_balances: bool, subscription_id: str | None = None) -> Site:
    site.get("customer", customer_id)
    draft = site.draft(customer_id, subscription_id)
    if not (use_balances and site.switches.estimates_apply_credits):
        account = draft.accounts[customer_id]
        account.open_note_ids, account.excess_payment_ids = [], []
    return draft


def _use_billing_info(draft: Site, params: Params, customer_id: str, takes_vat_number: bool) -> None:
    address = billing_info.read_address(params) or draft.get("customer", customer_id).get("billing_address")
    changes: Json = {"billing_address": address}
    if takes_vat_number and params.text("customer[vat_number]"):
        changes |= billing_info.read_vat_number(params, "customer[vat_number]", address)
    draft.update("customer", customer_id, **changes)


def _run(
    operation: Callable[..., Json], draft: Site, params: Params, names: dict[str, str], *ids: str
) -> Json:
    """`names` gives the estimate's spelling of the operation's parameters. The other spelling is ignored."""
    values = {name: value for name, value in params.values.items() if name not in names}
    values |= {name: values[nested] for name, nested in names.items() if nested in values}
    try:
        return operation(draft, Params(values | {"auto_collection": "off"}), *ids)
    except ChargebeeError as error:
        if nested := names.get(error.body.get("param", "")):
            error.body |= {"param": nested, "error_param": nested}
        raise


def _subscription_parts(draft: Site, result: Json) -> Json:
    subscription = result["subscription"]
    parts = {"subscription_estimate": _view("subscription_estimate", subscription, SUBSCRIPTION_FIELDS)}
    if "invoice" in result:
        parts["invoice_estimate"] = _view("invoice_estimate", result["invoice"], INVOICE_FIELDS)
    wants_next = "invoice" not in result or draft.switches.next_invoice_estimate == "always"
    if wants_next and (invoice := _next_invoice(draft, subscription["id"])):
        parts["next_invoice_estimate"] = invoice
    return parts


def _next_invoice(draft: Site, subscription_id: str) -> Json | None:
    subscription = draft.get("subscription", subscription_id)
    owned = draft.accounts[subscription["customer_id"]].owned
    known = len(owned)
    lifecycle.run_ahead(draft, subscription_id, subscription.get("next_billing_at", 0))
    raised = [draft.get(kind, each) for kind, each in owned[known:] if kind == "invoice"]
    return _view("invoice_estimate", raised[0], INVOICE_FIELDS) if raised else None


def _view(kind: str, resource: Json, names: tuple[str, ...]) -> Json:
    return {"object": kind} | {name: resource[name] for name in names if name in resource}


def _without(document: Json, names: tuple[str, ...]) -> Json:
    return {name: value for name, value in document.items() if name not in names}


def _estimate(site: Site, parts: Json) -> Json:
    return {"estimate": {"object": "estimate", "created_at": site.now} | parts}
