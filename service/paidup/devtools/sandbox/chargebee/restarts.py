"""Reactivating a cancelled subscription, and raising a term's invoice again."""

from paidup.devtools.sandbox.chargebee import backdating, discounts, durations, invoices, lifecycle, terms
from paidup.devtools.sandbox.chargebee.errors import invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Extras, Site
from paidup.devtools.sandbox.wire import Json


def reactivate_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    if subscription["status"] != "cancelled":
        raise invalid_state(f"A subscription that is {subscription['status']} cannot be reactivated.")
    items = subscription["subscription_items"]
    if not params.time("trial_end") and any(item["amount"] for item in items):
        invoices.refuse_automatic_collection(site, params, subscription["customer_id"], subscription_id)
    return reactivate(site, params, subscription, items, Extras())


def reactivate(site: Site, params: Params, subscription: Json, items: list[Json], extras: Extras) -> Json:
    """Starts a new term, or a requested trial. The plan's own trial is not given again."""
    subscription_id = subscription["id"]
    at, trial_end = params.time("reactivate_from") or site.now, params.time("trial_end")
    if at > site.now:
        raise wrong_value("reactivate_from", "cannot be in the future")
    if trial_end and trial_end <= at:
        raise wrong_value("trial_end", "must be after the reactivation")
    cycles = durations.read_billing_cycles(site, params, items)
    cancelled_at = subscription.get("cancelled_at", 0)
    backdating.backdate(site, "subscription_reactivated", at, "reactivate_from", subscription, cancelled_at)
    backdating.read_invoice_date(site, params, at)

    discounts.redeem(site, extras.discounts)
    discounts.add_extras(site, subscription_id, extras)
    lifecycle.set_items(site, subscription_id, items)
    site.schedules[subscription_id].billed = []
    site.update(
        "subscription", subscription_id, remaining_billing_cycles=cycles, cancel_schedule_created_at=None
    )
    subjects = lifecycle.begin(site, subscription_id, at, trial_end)
    return lifecycle.announce(site, "subscription_reactivated", subscription_id, subjects)


def regenerate_invoice(site: Site, params: Params, subscription_id: str) -> Json:
    """Bills the current term with today's items, once its invoice has been voided or deleted."""
    subscription = site.get("subscription", subscription_id)
    if subscription["status"] not in ("active", "non_renewing"):
        raise invalid_state(f"A subscription that is {subscription['status']} has no invoice to regenerate.")
    start, end = subscription["current_term_start"], subscription["current_term_end"]
    date_from, date_to = params.time("date_from") or start, params.time("date_to") or end
    if not start <= date_from < date_to <= end:
        raise wrong_value("date_from", "must be before date_to, and both within the current term")
    billed = site.schedules[subscription_id].billed
    if any(line.date_to > start and terms.live_invoice(site, line.invoice_id) for line in billed):
        raise invalid_state("The current term, or a later one, has an invoice that is not voided.")
    prorated, items = params.flag("prorate"), subscription["subscription_items"]
    invoices.refuse_automatic_collection(site, params, subscription["customer_id"], subscription_id)
    for discount in site.schedules[subscription_id].discounts:
        discount.given_in_term = 0
    invoice_id = terms.bill_part_of_term(site, subscription, items, date_from, date_to, prorated)
    return site.snapshots({"invoice": invoice_id})
