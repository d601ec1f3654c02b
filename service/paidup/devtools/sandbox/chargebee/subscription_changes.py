"""`update_for_items`: moving the start date, and changing plans, addons, quantities and discounts."""

from dataclasses import replace

from paidup.devtools.sandbox.chargebee import backdating, discounts, durations, lifecycle, restarts, terms
from paidup.devtools.sandbox.chargebee.catalog import MAX_BILLING_CYCLES
from paidup.devtools.sandbox.chargebee.errors import invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.lines import prorate
from paidup.devtools.sandbox.chargebee.params import MAX_NET_TERM_DAYS, Params
from paidup.devtools.sandbox.chargebee.site import BilledLine, Extras, Site, Subjects
from paidup.devtools.sandbox.chargebee.subscription_items import read_items, with_quantity
from paidup.devtools.sandbox.wire import Json, without_none

REASON = "subscription_change"


def update_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    start_date = _requested_start(site, params, subscription)
    sends_items = bool(params.rows("subscription_items"))
    items = subscription["subscription_items"]
    items, charges = read_items(site, params, items) if sends_items else (items, [])
    held = site.schedules[subscription_id].discounts
    extras = discounts.read_for_subscription(site, params, items, charges, held)
    if not params.flag("invoice_immediately", True):
        raise wrong_value("invoice_immediately", "the sandbox has no unbilled charges")
    option = params.choice("change_option", ("immediately", "end_of_term", "specific_date"))
    at = _requested_change_time(site, params, subscription) if option == "specific_date" else site.now
    at_term_end = option == "end_of_term" or params.flag("end_of_term")
    prorated, reset_term = params.flag("prorate", True), params.flag("force_term_reset")
    reactivate = params.flag("reactivate", sends_items)
    cycles = params.integer("billing_cycles", 1, MAX_BILLING_CYCLES)
    trial_end = _requested_trial_end(site, params, subscription, start_date)
    if subscription["status"] != "cancelled":
        backdating.read_invoice_date(site, params, min(at, start_date or at))
    details = {
        "po_number": params.text("po_number"),
        "meta_data": params.json_object("meta_data"),
        "auto_collection": params.choice("auto_collection", ("on", "off")),
        "net_term_days": params.integer("net_term_days", 0, MAX_NET_TERM_DAYS),
    }
    subscription = site.update("subscription", subscription_id, **without_none(details))

    status = subscription["status"]
    if status == "cancelled" and reactivate:
        return restarts.reactivate(site, params, subscription, items, extras)
    discounts.redeem(site, extras.discounts)
    if status not in ("future", "cancelled") and (at_term_end or at > site.now):
        return _schedule_change(site, subscription_id, items, extras, None if at_term_end else at, prorated)
    discounts.add_extras(site, subscription_id, extras)
    if status == "future":
        subscription = _set_trial_before_start(site, subscription, trial_end, start_date)
        return _change_before_start(site, subscription, items, start_date, cycles)
    if status == "cancelled":
        lifecycle.set_items(site, subscription_id, items)
        return lifecycle.announce(site, "subscription_changed", subscription_id, {})
    if status == "in_trial":
        return _change_in_trial(site, subscription_id, items, trial_end, cycles)
    subjects = _change_in_term(site, subscription, items, prorated, reset_term, at)
    _recount_cycles(site, subscription, items, cycles)
    return lifecycle.announce(site, "subscription_changed", subscription_id, subjects)


def remove_scheduled_changes(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    if not subscription.get("has_scheduled_changes"):
        raise invalid_state("The subscription has no scheduled changes.")
    lifecycle.set_items(site, subscription_id, subscription["subscription_items"])
    return lifecycle.announce(site, "subscription_scheduled_changes_removed", subscription_id, {})


def with_scheduled_changes(site: Site, subscription_id: str) -> Json:
    """The subscription with its next items, and its present status and dates."""
    subscription, items = (
        site.get("subscription", subscription_id),
        site.schedules[subscription_id].next_items,
    )
    return subscription | (lifecycle.fields_from_items(site, items) if items else {})


def _requested_change_time(site: Site, params: Params, subscription: Json) -> int:
    at = params.time("changes_scheduled_at")
    if at is None:
        raise wrong_value("changes_scheduled_at", "cannot be blank")
    if subscription["status"] not in ("active", "non_renewing"):
        raise invalid_state(
            f"A subscription that is {subscription['status']} cannot change on a chosen date."
        )
    if at < site.now:
        backdating.require_enabled(site, "changes_scheduled_at")
    earliest = max(subscription["current_term_start"], site.schedules[subscription["id"]].changed_at)
    backdating.backdate(site, "subscription_changed", at, "changes_scheduled_at", subscription, earliest)
    return at


def _schedule_change(
    site: Site, subscription_id: str, items: list[Json], extras: Extras, at: int | None, prorated: bool
) -> Json:
    """With no time, the change comes with the next term. It replaces any that was scheduled."""
    schedule = site.schedules[subscription_id]
    schedule.next_items = items = list(items)
    schedule.next_extras = extras
    site.update("subscription", subscription_id, has_scheduled_changes=True, changes_scheduled_at=at)

    def change_if_still_scheduled() -> None:
        subscription = site.find("subscription", subscription_id)
        if (
            subscription
            and schedule.next_items is items
            and site.now < subscription.get("current_term_end", 0)
        ):
            discounts.add_extras(site, subscription_id, extras)
            subjects = _change_in_term(site, subscription, items, prorated, False, site.now)
            _recount_cycles(site, subscription, items, None)
            lifecycle.announce(site, "subscription_changed", subscription_id, subjects)

    if at is not None:
        site.run_at(at, change_if_still_scheduled)
    return lifecycle.announce(site, "subscription_changes_scheduled", subscription_id, {})


def _requested_trial_end(
    site: Site, params: Params, subscription: Json, start_date: int | None
) -> int | None:
    """0 ends the trial now, or takes it off a `future` subscription."""
    trial_end = None if subscription["status"] == "cancelled" else params.time("trial_end")
    if trial_end and subscription["status"] not in ("future", "in_trial"):
        raise invalid_state(f"A subscription that is {subscription['status']} has no trial to change.")
    if trial_end and trial_end <= max(site.now, start_date or subscription.get("start_date", 0)):
        raise wrong_value("trial_end", "must be 0, or in the future and after the subscription's start")
    if trial_end and terms.live_invoice(site, site.schedules[subscription["id"]].advance_invoice_id):
        raise invalid_state("A subscription with an advance invoice cannot be given a trial.")
    return trial_end


def _set_trial_before_start(
    site: Site, subscription: Json, trial_end: int | None, start_date: int | None
) -> Json:
    """A trial keeps its length when only the start moves."""
    if trial_end is None and start_date and "trial_end" in subscription:
        trial_end = subscription["trial_end"] + start_date - subscription["start_date"]
    if trial_end is None:
        return subscription
    return site.update("subscription", subscription["id"], trial_end=trial_end or None)


def _change_in_trial(
    site: Site, subscription_id: str, items: list[Json], trial_end: int | None, cycles: int | None
) -> Json:
    subscription = _change_items_and_cycles(site, subscription_id, items, cycles)
    if trial_end == 0:
        return lifecycle.end_trial(site, subscription_id, site.now)
    if trial_end:
        lifecycle.move_trial_end(site, subscription, trial_end)
    return lifecycle.announce(site, "subscription_changed", subscription_id, {})


def _change_items_and_cycles(site: Site, subscription_id: str, items: list[Json], cycles: int | None) -> Json:
    subscription = lifecycle.change_plan(site, subscription_id, items)
    if cycles is None:
        return subscription
    return site.update("subscription", subscription_id, remaining_billing_cycles=cycles)


def _recount_cycles(site: Site, before: Json, items: list[Json], cycles: int | None) -> None:
    """A requested count, or a new plan's own, starts with the current term."""
    new_plan = items[0]["item_price_id"] != before["subscription_items"][0]["item_price_id"]
    if before["status"] == "paused" or (cycles is None and (not new_plan or "cancelled_at" in before)):
        return
    site.update(
        "subscription",
        before["id"],
        remaining_billing_cycles=cycles or durations.plan_billing_cycles(site, items),
        cancelled_at=None,
        cancel_schedule_created_at=None,
    )
    lifecycle.continue_term(site, before["id"])
    lifecycle.use_cycle(site, before["id"])


def _requested_start(site: Site, params: Params, subscription: Json) -> int | None:
    start_date = params.time("start_date")
    if start_date is None:
        return None
    if subscription["status"] != "future":
        raise invalid_state("Only a future subscription's start date can be changed.")
    accepted, when_past = site.switches.start_date_accepts, site.switches.past_start_date
    if start_date == 0:
        if accepted == "now":
            raise wrong_value("start_date", "must be a time")
        return site.now
    if start_date > site.now:
        return start_date
    if accepted == "zero" or (when_past == "refuse" and backdating.is_backdated(site, start_date)):
        raise wrong_value("start_date", "must be in the future")
    return start_date if when_past == "backdate" else site.now


def _change_before_start(
    site: Site, subscription: Json, items: list[Json], start_date: int | None, cycles: int | None
) -> Json:
    subscription_id = subscription["id"]
    subjects: Subjects = {}
    if items != subscription["subscription_items"]:
        subjects["credit_notes"] = terms.credit_everything(site, subscription_id, REASON, since=0)
    _change_items_and_cycles(site, subscription_id, items, cycles)
    if start_date is None or start_date > site.now:
        schedule = site.schedules[subscription_id]
        start_date = start_date or subscription["start_date"]
        shift = start_date - subscription["start_date"]
        billing_at = subscription["next_billing_at"] + shift if schedule.advance_invoice_id else start_date
        billing_at = subscription.get("trial_end", billing_at)
        site.update("subscription", subscription_id, start_date=start_date, next_billing_at=billing_at)
        return lifecycle.announce(site, "subscription_changed", subscription_id, subjects)

    subjects |= lifecycle.start(site, subscription_id, start_date)
    changed = "subscription_changed_with_backdating" if start_date < site.now else "subscription_changed"
    if site.switches.early_start_event == "both":
        lifecycle.announce(site, changed, subscription_id, subjects)
    event_type = changed if site.switches.early_start_event == "changed" else "subscription_started"
    return lifecycle.announce(site, event_type, subscription_id, subjects)


def _change_in_term(
    site: Site, before: Json, items: list[Json], prorated: bool, reset_term: bool, at: int
) -> Subjects:
    """The change takes effect `at`, before any invoice for it is paid. A pause bills nothing."""
    subscription_id, term_end = before["id"], before["current_term_end"]
    after = lifecycle.set_items(site, subscription_id, items)
    if items != before["subscription_items"]:
        site.schedules[subscription_id].changed_at = at
    if before["status"] == "paused":
        return {}
    if reset_term or not lifecycle.same_period(before, after):
        note_ids = terms.credit_everything(site, subscription_id, REASON, at) if prorated else []
        site.schedules[subscription_id].billed = []
        lifecycle.open_first_term(site, subscription_id, at)
        return {"credit_notes": note_ids, "invoice": terms.bill_terms(site, subscription_id, at)}
    if not prorated or items == before["subscription_items"]:
        return {"invoice": terms.bill_charges(site, after)}
    if before.get("next_billing_at", 0) > term_end:
        # Terms that were invoiced in advance are credited back, and billed again as they come.
        note_ids = terms.credit_everything(site, subscription_id, REASON, at)
        site.update("subscription", subscription_id, next_billing_at=term_end)
        return {
            "credit_notes": note_ids,
            "invoice": terms.bill_part_of_term(site, after, items, at, term_end),
        }

    given_up, taken_on = _differences(site, before["subscription_items"], items)
    billed = site.schedules[subscription_id].billed
    unused = [line for item in given_up for line in _take_billed_units(billed, item)]
    note_ids = terms.credit_unused(site, unused, REASON, at)
    invoice_id = terms.bill_part_of_term(site, after, taken_on, at, term_end)
    return {"credit_notes": note_ids, "invoice": invoice_id}


def _differences(site: Site, old: list[Json], new: list[Json]) -> tuple[list[Json], list[Json]]:
    """The items to credit, and the items to charge for."""

    def beyond(items: list[Json], others: list[Json]) -> list[Json]:
        if site.switches.quantity_change == "replace":
            return [item for item in items if item not in others]
        held = {(other["item_price_id"], other["unit_price"]): other["quantity"] for other in others}
        return [
            with_quantity(item, extra)
            for item in items
            if (extra := item["quantity"] - held.get((item["item_price_id"], item["unit_price"]), 0)) > 0
        ]

    return beyond(old, new), beyond(new, old)


def _take_billed_units(billed: list[BilledLine], item: Json) -> list[BilledLine]:
    """Takes the item's quantity out of what has been billed, newest line first.

    A term and its extension are lines for different times, so the quantity is taken from each.
    """
    taken: list[BilledLine] = []
    for line in reversed(billed):
        overlapping = (
            each for each in taken if each.date_from < line.date_to and line.date_from < each.date_to
        )
        wanted = item["quantity"] - sum(each.quantity for each in overlapping)
        if line.item_price_id == item["item_price_id"] and (quantity := min(wanted, line.quantity)) > 0:
            amount = prorate(line.amount, quantity, line.quantity)
            taken.append(replace(line, quantity=quantity, amount=amount))
            line.quantity -= quantity
            line.amount -= amount
    billed[:] = [line for line in billed if line.quantity]
    return taken
