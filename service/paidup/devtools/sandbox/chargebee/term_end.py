"""`change_term_end`: extending or shortening the current term, or the trial."""

from paidup.devtools.sandbox.chargebee import lifecycle, terms
from paidup.devtools.sandbox.chargebee.errors import invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site, Subjects
from paidup.devtools.sandbox.wire import Json


def change_term_end(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    ends_at, prorated = params.time("term_ends_at"), params.flag("prorate")
    if ends_at is None or ends_at <= site.now:
        raise wrong_value("term_ends_at", "must be in the future")
    subjects: Subjects = {}
    if subscription["status"] == "in_trial":
        lifecycle.move_trial_end(site, subscription, ends_at)
    elif subscription["status"] in ("active", "non_renewing"):
        subjects = _move_term_end(site, subscription, ends_at, prorated)
    else:
        raise invalid_state(f"A subscription that is {subscription['status']} has no term to change.")
    return lifecycle.announce(site, "subscription_changed", subscription_id, subjects)


def _move_term_end(site: Site, subscription: Json, ends_at: int, prorated: bool) -> Subjects:
    """Later terms are counted from the new end. Terms that were invoiced in advance are credited back."""
    subscription_id, old_end = subscription["id"], subscription["current_term_end"]
    schedule = site.schedules[subscription_id]
    since = min(old_end, ends_at) if prorated else old_end
    note_ids = terms.credit_after(site, subscription_id, "subscription_change", since)
    for line in schedule.billed:
        line.date_to = min(line.date_to, ends_at)
    schedule.billed = [line for line in schedule.billed if line.date_from < line.date_to]
    schedule.anchor, schedule.advance_invoice_id = ends_at, None
    schedule.unmoved_term_end = schedule.unmoved_term_end or old_end

    follows = "cancelled_at" if subscription["status"] == "non_renewing" else "next_billing_at"
    changes = {"current_term_end": ends_at, follows: ends_at}
    if subscription.get("pause_date") == old_end:
        changes["pause_date"] = ends_at
    subscription = site.update("subscription", subscription_id, **changes)
    extends = prorated and ends_at > old_end
    invoice_id = terms.bill_extension(site, subscription, old_end) if extends else None
    return {"credit_notes": note_ids, "invoice": invoice_id}
