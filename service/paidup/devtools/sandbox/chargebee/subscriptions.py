"""Creating subscriptions, invoicing them in advance, cancelling them, and undoing a cancellation."""

from paidup.devtools.sandbox.chargebee import backdating, discounts, durations, invoices, lifecycle, terms
from paidup.devtools.sandbox.chargebee.credit_notes import adjust_what_is_due
from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.params import MAX_NET_TERM_DAYS, Params
from paidup.devtools.sandbox.chargebee.settlement import UNPAID
from paidup.devtools.sandbox.chargebee.site import Schedule, Site, Subjects
from paidup.devtools.sandbox.chargebee.subscription_items import read_items
from paidup.devtools.sandbox.wire import Json

MAX_TERMS_TO_CHARGE = 60
CANCEL_OPTIONS = ("immediately", "end_of_term", "specific_date", "end_of_billing_term")
RECEIVABLES_OPTIONS = ("no_action", "schedule_payment_collection", "write_off")


def create_subscription(site: Site, params: Params, customer_id: str) -> Json:
    site.get("customer", customer_id)
    subscription_id = params.text("id", 50) or site.random_id("sub")
    site.require_unused("subscription", subscription_id)
    start = params.time("start_date") or site.now
    items, charges = read_items(site, params, [])
    extras = discounts.read_for_subscription(site, params, items, charges)
    trial_end = durations.read_trial_end(site, params, items, start)
    terms_to_charge = params.integer("terms_to_charge", 1, MAX_TERMS_TO_CHARGE)
    asks_for_invoice = params.flag("invoice_immediately") or terms_to_charge is not None
    fields: Json = {
        "id": subscription_id,
        "customer_id": customer_id,
        "status": "future",
        "start_date": start,
        "trial_end": trial_end,
        "next_billing_at": trial_end or start,
        "remaining_billing_cycles": durations.read_billing_cycles(site, params, items),
        "created_at": site.now,
        "auto_collection": params.choice("auto_collection", ("on", "off")),
        "net_term_days": params.integer("net_term_days", 0, MAX_NET_TERM_DAYS),
        "po_number": params.text("po_number"),
        "meta_data": params.json_object("meta_data"),
        "has_scheduled_changes": False,
        "has_scheduled_advance_invoices": False,
    } | lifecycle.fields_from_items(site, items)
    backdating.backdate(site, "subscription_created", start, "start_date", fields)
    backdating.read_invoice_date(site, params, min(start, site.now))
    if (trial_end or start) <= site.now and any(item["amount"] for item in [*items, *charges]):
        invoices.refuse_automatic_collection(site, params, customer_id)
    site.schedules[subscription_id] = Schedule(anchor=start)
    site.create("subscription", fields)
    discounts.redeem(site, extras.discounts)
    discounts.add_extras(site, subscription_id, extras)

    subjects: Subjects = {}
    if start <= site.now and not trial_end and (end := terms.aligned_end(site, params, fields, start)):
        lifecycle.open_first_term(site, subscription_id, start)
        subjects = {"invoice": terms.bill_until_aligned(site, subscription_id, end)}
    elif start <= site.now:
        subjects = lifecycle.begin(site, subscription_id, start, trial_end, terms_to_charge or 1)
    elif asks_for_invoice and not trial_end and site.switches.invoice_future_on_create:
        subjects = {"invoice": bill_in_advance(site, subscription_id, terms_to_charge or 1)}
    return lifecycle.announce(site, "subscription_created", subscription_id, subjects)


def charge_future_renewals(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    terms_to_charge = params.integer("terms_to_charge", 1, MAX_TERMS_TO_CHARGE) or 1
    availability = site.switches.advance_invoice_on_future
    if availability == "feature_off":
        raise ChargebeeError(400, "Advance invoicing is not enabled.", code="configuration_incompatible")
    if subscription["status"] not in (("active", "future") if availability == "allow" else ("active",)):
        raise invalid_state(f"A subscription that is {subscription['status']} cannot be invoiced in advance.")
    if subscription["status"] == "future" and "trial_end" in subscription:
        raise invalid_state("A subscription that starts with a trial cannot be invoiced in advance.")
    renews_at = subscription.get("current_term_end", 0)
    billed = site.schedules[subscription_id].billed
    if any(line.date_to > renews_at and terms.live_invoice(site, line.invoice_id) for line in billed):
        raise invalid_state("The subscription already has an advance invoice.")
    invoice_id = bill_in_advance(site, subscription_id, terms_to_charge)
    return lifecycle.announce(site, "subscription_changed", subscription_id, {"invoice": invoice_id})


def bill_in_advance(site: Site, subscription_id: str, terms_to_charge: int) -> str | None:
    subscription, schedule = site.get("subscription", subscription_id), site.schedules[subscription_id]
    if subscription["status"] == "future":
        start = schedule.anchor = subscription["start_date"]
    else:
        start = subscription["current_term_end"]
    schedule.advance_terms = terms_to_charge
    schedule.advance_invoice_id = terms.bill_terms(site, subscription_id, start, terms_to_charge)
    return schedule.advance_invoice_id


def cancel_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    credit = params.choice("credit_option_for_current_term_charges", ("none", "prorate", "full"))
    receivables = params.choice("account_receivables_handling", RECEIVABLES_OPTIONS)
    if subscription["status"] in ("cancelled", "transferred"):
        raise invalid_state(f"The subscription is already {subscription['status']}.")
    if params.text("cancel_reason_code", 100) is None and site.switches.require_cancel_reason:
        raise wrong_value("cancel_reason_code", "cannot be blank")
    cancel_at = _cancellation_time(site, params, subscription)
    if cancel_at > site.now:
        lifecycle.schedule_cancellation(site, subscription_id, cancel_at)
        return lifecycle.announce(site, "subscription_cancellation_scheduled", subscription_id, {})

    began_at = subscription.get("current_term_start") or subscription.get("trial_start", 0)
    backdating.backdate(site, "subscription_cancelled", cancel_at, "cancel_at", subscription, began_at)
    backdating.read_invoice_date(site, params, cancel_at)
    credit = credit or site.switches.default_cancel_credit
    note_ids = _credit_on_cancellation(site, subscription_id, credit, cancel_at)
    if (receivables or site.switches.default_cancel_receivables) == "write_off":
        note_ids += _write_off_unpaid_invoices(site, subscription)
    lifecycle.end(site, subscription_id, cancel_at)
    return lifecycle.announce(site, "subscription_cancelled", subscription_id, {"credit_notes": note_ids})


def remove_scheduled_cancellation(site: Site, params: Params, subscription_id: str) -> Json:
    """Without `billing_cycles`, the plan's full count is billed anew after the current cycle."""
    subscription = site.get("subscription", subscription_id)
    cycles = durations.read_billing_cycles(site, params, subscription["subscription_items"])
    status = subscription["status"]
    if status not in ("in_trial", "active", "non_renewing") or "cancelled_at" not in subscription:
        raise invalid_state("The subscription has no scheduled cancellation.")
    site.update(
        "subscription",
        subscription_id,
        cancelled_at=None,
        cancel_schedule_created_at=None,
        remaining_billing_cycles=cycles,
    )
    if status == "in_trial":
        site.update("subscription", subscription_id, next_billing_at=subscription["trial_end"])
    else:
        lifecycle.continue_term(site, subscription_id)
    return lifecycle.announce(site, "subscription_scheduled_cancellation_removed", subscription_id, {})


def _cancellation_time(site: Site, params: Params, subscription: Json) -> int:
    if contract := subscription.get("contract_term"):
        name = "contract_term_cancel_option"
        if (ending := params.choice(name, ("terminate_immediately", "end_of_contract_term"))) is None:
            raise wrong_value(name, "cannot be blank")
        return site.now if ending == "terminate_immediately" else int(contract["contract_end"])
    option = params.choice("cancel_option", CANCEL_OPTIONS)
    option = option or ("end_of_term" if params.flag("end_of_term") else "immediately")
    if option == "immediately" or subscription["status"] == "future":
        return site.now
    if option == "specific_date":
        cancel_at = params.time("cancel_at")
        if cancel_at is None:
            raise wrong_value("cancel_at", "cannot be blank")
        return cancel_at
    if subscription["status"] == "in_trial":
        return int(subscription["trial_end"])
    billed_until = subscription.get("next_billing_at") if option == "end_of_billing_term" else None
    return max(site.now, int(billed_until or subscription["current_term_end"]))  # A paused term may be over.


def _credit_on_cancellation(site: Site, subscription_id: str, credit: str, at: int) -> list[str]:
    schedule, reason = site.schedules[subscription_id], "subscription_cancellation"
    if credit != "none":
        schedule.billed = [line for line in schedule.billed if line.date_to > at]
        return terms.credit_everything(site, subscription_id, reason, at if credit == "prorate" else 0)
    advance = terms.live_invoice(site, schedule.advance_invoice_id)
    schedule.billed, schedule.advance_invoice_id = [], None
    if advance and advance["status"] in UNPAID and site.switches.cancel_unpaid_advance_invoice == "adjusted":
        return [adjust_what_is_due(site, advance, reason)["id"]]
    return []


def _write_off_unpaid_invoices(site: Site, subscription: Json) -> list[str]:
    return [
        adjust_what_is_due(site, invoice, "write_off")["id"]
        for invoice in site.documents_of(subscription)
        if invoice["object"] == "invoice" and invoice["status"] in UNPAID
    ]
