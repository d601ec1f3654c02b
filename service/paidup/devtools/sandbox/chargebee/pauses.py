"""Pausing a subscription, which stops its renewals, and resuming it."""

from paidup.devtools.sandbox.chargebee import lifecycle, terms
from paidup.devtools.sandbox.chargebee.errors import invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

PAUSE_OPTIONS = ("immediately", "end_of_term", "specific_date", "billing_cycles")
MAX_SKIPPED_CYCLES = 100


def pause_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    option = params.choice("pause_option", PAUSE_OPTIONS) or "immediately"
    if subscription["status"] not in ("active", "non_renewing"):
        problem = f"A subscription that is {subscription['status']} cannot be paused."
        raise invalid_state(problem, legacy_code="invalid_state_for_pause")
    if subscription.get("has_scheduled_changes"):
        raise invalid_state("A subscription with scheduled changes cannot be paused.")
    pause_at = site.now if option == "immediately" else subscription["current_term_end"]
    if option == "specific_date":
        pause_at = _time_after(params, "pause_date", site.now)
    if pause_at >= subscription.get("cancelled_at", pause_at + 1):
        raise wrong_value("pause_date", "must be before the cancellation")
    resume_at = _time_after(params, "resume_date", pause_at) if params.time("resume_date") else None
    if option == "billing_cycles":
        params.required_text("skip_billing_cycles")
        skipped = params.integer("skip_billing_cycles", 1, MAX_SKIPPED_CYCLES) or 1
        resume_at = terms.term_boundaries(site, subscription, pause_at, skipped)[-1]

    site.update("subscription", subscription_id, pause_date=pause_at, resume_date=resume_at)
    if option == "immediately":
        return lifecycle.pause(site, subscription_id, pause_at)
    return lifecycle.announce(site, "subscription_pause_scheduled", subscription_id, {})


def resume_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    option = params.choice("resume_option", ("immediately", "specific_date"))
    if subscription["status"] != "paused":
        raise invalid_state(f"A subscription that is {subscription['status']} cannot be resumed.")
    if option != "specific_date":
        return lifecycle.resume(site, subscription_id, site.now)
    site.update("subscription", subscription_id, resume_date=_time_after(params, "resume_date", site.now))
    return lifecycle.announce(site, "subscription_resumption_scheduled", subscription_id, {})


def remove_scheduled_pause(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    if subscription["status"] == "paused" or "pause_date" not in subscription:
        raise invalid_state("The subscription has no scheduled pause.")
    site.update("subscription", subscription_id, pause_date=None, resume_date=None)
    return lifecycle.announce(site, "subscription_scheduled_pause_removed", subscription_id, {})


def remove_scheduled_resumption(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    if subscription["status"] != "paused" or "resume_date" not in subscription:
        raise invalid_state("The subscription has no scheduled resumption.")
    site.update("subscription", subscription_id, resume_date=None)
    return lifecycle.announce(site, "subscription_scheduled_resumption_removed", subscription_id, {})


def _time_after(params: Params, param: str, after: int) -> int:
    time = params.time(param)
    if time is None or time <= after:
        raise wrong_value(param, f"must be a time after {after}")
    return time
