"""How a subscription starts, renews and ends, on request or on schedule."""

import heapq
import logging

from paidup.devtools.sandbox.chargebee import discounts, durations, invoices, terms
from paidup.devtools.sandbox.chargebee.site import Extras, Site, Subjects, next_due_at
from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.wire import Json

TRIAL_REMINDER_SECONDS = 6 * DAY_SECONDS

logger = logging.getLogger(__name__)


def catch_up(site: Site) -> None:
    """Does everything that has come due, in order, each at its own time."""
    now = site.clock.now()
    while site.due and site.due[0][0] <= now:
        due_at, kind, resource_id = heapq.heappop(site.due)
        try:
            with site.operation("scheduled_job", at=due_at):
                _run_due(site, kind, resource_id, due_at)
        except Exception:
            # One subscription that was patched into nonsense must not stop the rest.
            logger.exception("sandbox could not advance %s %s", kind, resource_id)


def run_ahead(draft: Site, subscription_id: str, until: int) -> None:
    """Takes one subscription of a draft into the future."""
    while (at := next_due_at(draft.get("subscription", subscription_id))) is not None and at <= until:
        with draft.operation("scheduled_job", at=at):
            _apply_due_change(draft, draft.get("subscription", subscription_id), at)


def _run_due(site: Site, kind: str, resource_id: str, due_at: int) -> None:
    if kind == "job":
        site.background.pop(resource_id)()
    elif (resource := site.find(kind, resource_id)) is None:
        return
    elif kind == "invoice":
        invoices.end_payment_term(site, resource)
    elif next_due_at(resource) == due_at:
        _apply_due_change(site, resource, due_at)


def announce(site: Site, event_type: str, subscription_id: str, subjects: Subjects) -> Json:
    """Queues a subscription event, and returns the same content for the response."""
    customer_id = site.get("subscription", subscription_id)["customer_id"]
    subjects = {"subscription": subscription_id, "customer": customer_id, **subjects}
    site.announce(event_type, **subjects)
    return site.snapshots(subjects)


def begin(
    site: Site, subscription_id: str, at: int, trial_end: int | None, terms_to_charge: int = 1
) -> Subjects:
    """Starts a trial, or opens and bills a first term. Either may lie in the past."""
    if not trial_end:
        open_first_term(site, subscription_id, at)
        return {"invoice": terms.bill_terms(site, subscription_id, at, terms_to_charge)}
    _start_trial(site, subscription_id, at, trial_end)
    if trial_end > site.now:
        return {}
    site.backdated_events.add("subscription_activated")
    return {"invoice": end_trial(site, subscription_id, trial_end).get("invoice", {}).get("id")}


def open_first_term(site: Site, subscription_id: str, at: int) -> None:
    """Makes the subscription active, with its terms counted from `at`. Uses a cycle, and bills nothing."""
    subscription = site.get("subscription", subscription_id)
    schedule = site.schedules[subscription_id]
    schedule.anchor, schedule.unmoved_term_end = at, None
    site.update(
        "subscription",
        subscription_id,
        status="active",
        start_date=None,
        cancelled_at=None,
        cancel_schedule_created_at=None,
        started_at=subscription.get("started_at", at),
        activated_at=at if subscription["status"] == "cancelled" else subscription.get("activated_at", at),
        current_term_start=at,
        current_term_end=terms.term_boundaries(site, subscription, at, 1)[1],
    )
    use_cycle(site, subscription_id)


def use_cycle(site: Site, subscription_id: str) -> None:
    """Counts the current term against a fixed number of cycles. The last one is `non_renewing` throughout."""
    subscription = site.get("subscription", subscription_id)
    remaining = subscription.get("remaining_billing_cycles")
    if remaining is None:
        return
    if remaining > 1:
        site.update("subscription", subscription_id, remaining_billing_cycles=remaining - 1)
        return
    stop_renewing(site, subscription_id, subscription.get("cancelled_at") or subscription["current_term_end"])
    if site.switches.last_cycle_schedules_cancellation:
        site.update("subscription", subscription_id, cancel_schedule_created_at=site.now)
        announce(site, "subscription_cancellation_scheduled", subscription_id, {})


def stop_renewing(site: Site, subscription_id: str, cancel_at: int) -> None:
    site.update(
        "subscription",
        subscription_id,
        status="non_renewing",
        cancelled_at=min(cancel_at, site.get("subscription", subscription_id)["current_term_end"]),
        next_billing_at=None,
        remaining_billing_cycles=0,
    )


def _start_trial(site: Site, subscription_id: str, at: int, trial_end: int) -> None:
    """A trial has no term and no invoice."""
    site.update(
        "subscription",
        subscription_id,
        status="in_trial",
        start_date=None,
        cancelled_at=None,
        started_at=site.get("subscription", subscription_id).get("started_at", at),
        activated_at=None,
        trial_start=at,
        trial_end=trial_end,
        current_term_start=None,
        current_term_end=None,
        next_billing_at=trial_end,
    )
    _remind_of_trial_end(site, subscription_id, trial_end)


def _remind_of_trial_end(site: Site, subscription_id: str, trial_end: int) -> None:
    """A trial that is shorter than the notice gets no reminder."""

    def remind() -> None:
        subscription = site.find("subscription", subscription_id) or {}
        if (subscription.get("status"), subscription.get("trial_end")) == ("in_trial", trial_end):
            announce(site, "subscription_trial_end_reminder", subscription_id, {})

    if trial_end - TRIAL_REMINDER_SECONDS > site.now:
        site.run_at(trial_end - TRIAL_REMINDER_SECONDS, remind)


def move_trial_end(site: Site, subscription: Json, trial_end: int) -> None:
    follows = [
        name
        for name in ("next_billing_at", "cancelled_at")
        if subscription.get(name) == subscription["trial_end"]
    ]
    site.update("subscription", subscription["id"], trial_end=trial_end, **dict.fromkeys(follows, trial_end))
    if trial_end != subscription["trial_end"]:
        _remind_of_trial_end(site, subscription["id"], trial_end)


def end_trial(site: Site, subscription_id: str, at: int) -> Json:
    """With `auto_collection` off it turns active, card or no card, and its first invoice is due."""
    if next_items := _items_due(site, site.get("subscription", subscription_id), at):
        _make_scheduled_change(site, subscription_id, next_items)
        announce(site, "subscription_changed", subscription_id, {})
    cancel_at = site.get("subscription", subscription_id).get("cancelled_at", 0)
    trial_end = site.get("subscription", subscription_id)["trial_end"]
    site.update("subscription", subscription_id, trial_end=at)
    open_first_term(site, subscription_id, at)
    if cancel_at > trial_end:
        schedule_cancellation(site, subscription_id, cancel_at)
    invoice_id = terms.bill_terms(site, subscription_id, at)
    return announce(site, "subscription_activated", subscription_id, {"invoice": invoice_id})


def schedule_cancellation(site: Site, subscription_id: str, cancel_at: int) -> None:
    """A trial stays `in_trial`, and a subscription stays `active` until its last term."""
    changes = {"cancelled_at": cancel_at, "cancel_schedule_created_at": site.now}
    subscription = site.update("subscription", subscription_id, **changes)
    if subscription["status"] == "paused":
        return
    site.update("subscription", subscription_id, pause_date=None, resume_date=None)
    if subscription["status"] == "in_trial":
        billing_at = subscription["trial_end"] if cancel_at > subscription["trial_end"] else None
        site.update("subscription", subscription_id, next_billing_at=billing_at)
    elif cancel_at <= subscription["current_term_end"]:
        stop_renewing(site, subscription_id, cancel_at)
    elif subscription["status"] != "active":
        site.update("subscription", subscription_id, remaining_billing_cycles=None)
        continue_term(site, subscription_id)


def start(site: Site, subscription_id: str, at: int) -> Subjects:
    """Starts a `future` subscription. If its date moved, `early_start` decides the advance invoice."""
    schedule = site.schedules[subscription_id]
    if trial_end := site.get("subscription", subscription_id).get("trial_end"):
        _start_trial(site, subscription_id, at, trial_end)
        return {}
    advance = terms.live_invoice(site, schedule.advance_invoice_id)
    fate = "keep" if at == schedule.anchor else site.switches.early_start
    old_boundaries = _advance_boundaries(site, subscription_id)
    open_first_term(site, subscription_id, at)
    if advance is None:
        return {"invoice": terms.bill_terms(site, subscription_id, at)}

    new_boundaries = _advance_boundaries(site, subscription_id)
    moved = dict(zip(old_boundaries, new_boundaries, strict=True))
    if fate == "replace":
        note_ids = terms.credit_everything(site, subscription_id, "subscription_change", since=0)
        invoice_id = terms.bill_terms(site, subscription_id, at, schedule.advance_terms)
        return {"invoice": invoice_id, "credit_notes": note_ids}
    for billed in schedule.billed:
        billed.date_from = moved.get(billed.date_from, billed.date_from)
        billed.date_to = moved.get(billed.date_to, billed.date_to)
    if fate == "second_invoice":
        return {"invoice": terms.bill_terms(site, subscription_id, at)}
    terms.set_next_billing(site, site.get("subscription", subscription_id), new_boundaries[-1])
    if fate == "redate":
        lines = [
            line | {name: moved.get(line[name], line[name]) for name in ("date_from", "date_to")}
            for line in advance["line_items"]
        ]
        site.update(
            "invoice", advance["id"], line_items=lines, has_advance_charges=schedule.advance_terms > 1
        )
        site.announce("invoice_updated", invoice=advance["id"])
    return {}


def pause(site: Site, subscription_id: str, at: int) -> Json:
    """Terms that were invoiced in advance are credited back. The rest of the current one is not."""
    paused = site.update(
        "subscription", subscription_id, status="paused", pause_date=at, next_billing_at=None
    )
    note_ids = terms.credit_after(site, subscription_id, "subscription_pause", paused["current_term_end"])
    site.schedules[subscription_id].advance_invoice_id = None
    return announce(site, "subscription_paused", subscription_id, {"credit_notes": note_ids})


def resume(site: Site, subscription_id: str, at: int) -> Json:
    """Within the term of the pause nothing is billed. After it, a new term starts."""
    paused = site.update("subscription", subscription_id, pause_date=None, resume_date=None)
    in_term = at < paused["current_term_end"]
    if in_term:
        continue_term(site, subscription_id)
    else:
        open_first_term(site, subscription_id, at)
    kept: Json = {
        name: paused[name] for name in ("cancelled_at", "cancel_schedule_created_at") if name in paused
    }
    if site.switches.resuming_moves_activated_at:
        kept["activated_at"] = at
    _stop_in_last_term(site, site.update("subscription", subscription_id, **kept))
    invoice_id = None if in_term else terms.bill_terms(site, subscription_id, at)
    return announce(site, "subscription_resumed", subscription_id, {"invoice": invoice_id})


def continue_term(site: Site, subscription_id: str) -> None:
    """Makes the subscription active again in its current term, to be billed where its invoices end."""
    term_end = site.get("subscription", subscription_id)["current_term_end"]
    billed = site.schedules[subscription_id].billed
    ends = [line.date_to for line in billed if terms.live_invoice(site, line.invoice_id)]
    site.update("subscription", subscription_id, status="active", next_billing_at=max([term_end, *ends]))


def renew_now(site: Site, subscription: Json) -> Json:
    """Ages the subscription until its term ends now, and renews it. Its invoices keep their dates."""
    subscription_id, rest = subscription["id"], subscription["current_term_end"] - site.now
    dates = ("created_at", "started_at", "activated_at")
    aged = site.update("subscription", subscription_id, **{name: subscription[name] - rest for name in dates})
    schedule = site.schedules[subscription_id]
    schedule.anchor, schedule.billed = site.now, []
    for discount in schedule.discounts:
        discount.apply_till = discount.apply_till and discount.apply_till - rest
    return announce(site, "subscription_renewed", subscription_id, {"invoice": _renew(site, aged, site.now)})


def end(site: Site, subscription_id: str, at: int) -> None:
    subscription = site.get("subscription", subscription_id)
    schedule = site.schedules[subscription_id]
    schedule.next_items, schedule.charges = None, []
    site.update(
        "subscription",
        subscription_id,
        status="cancelled",
        cancelled_at=at,
        pause_date=None,
        resume_date=None,
        changes_scheduled_at=None,
        remaining_billing_cycles=None,
        trial_end=at if subscription["status"] == "in_trial" else subscription.get("trial_end"),
        current_term_end=at if "current_term_end" in subscription else None,
        next_billing_at=None,
        has_scheduled_changes=False,
    )


def set_items(site: Site, subscription_id: str, items: list[Json]) -> Json:
    """Swaps the items and drops any scheduled change. Bills nothing."""
    schedule = site.schedules[subscription_id]
    schedule.next_items, schedule.next_extras = None, Extras()
    fields = fields_from_items(site, items)
    return site.update(
        "subscription", subscription_id, has_scheduled_changes=False, changes_scheduled_at=None, **fields
    )


def change_plan(site: Site, subscription_id: str, items: list[Json]) -> Json:
    """Swaps the items before a term opens. A new plan brings its own number of cycles."""
    old_plan = site.get("subscription", subscription_id)["subscription_items"][0]
    if old_plan["item_price_id"] != items[0]["item_price_id"]:
        cycles = durations.plan_billing_cycles(site, items)
        site.update("subscription", subscription_id, remaining_billing_cycles=cycles)
    return set_items(site, subscription_id, items)


def fields_from_items(site: Site, items: list[Json]) -> Json:
    plan = site.get("item_price", items[0]["item_price_id"])
    return {
        "subscription_items": items,
        "currency_code": plan["currency_code"],
        "billing_period": plan["period"],
        "billing_period_unit": plan["period_unit"],
    }


def same_period(one: Json, other: Json) -> bool:
    return all(one[name] == other[name] for name in ("billing_period", "billing_period_unit"))


def _advance_boundaries(site: Site, subscription_id: str) -> list[int]:
    schedule = site.schedules[subscription_id]
    subscription = site.get("subscription", subscription_id)
    return terms.term_boundaries(site, subscription, schedule.anchor, schedule.advance_terms)


def _apply_due_change(site: Site, subscription: Json, at: int) -> None:
    subscription_id = subscription["id"]
    last_term_is_over = subscription["status"] == "non_renewing" and subscription["current_term_end"] == at
    if subscription.get("cancelled_at") == at or last_term_is_over:
        end(site, subscription_id, at)
        announce(site, "subscription_cancelled", subscription_id, {})
    elif subscription["status"] == "paused":
        resume(site, subscription_id, at)
    elif subscription.get("pause_date") == at:
        pause(site, subscription_id, at)
    elif subscription["status"] == "future":
        announce(site, "subscription_started", subscription_id, start(site, subscription_id, at))
    elif subscription["status"] == "in_trial":
        end_trial(site, subscription_id, at)
    else:
        announce(site, "subscription_renewed", subscription_id, {"invoice": _renew(site, subscription, at)})


def _items_due(site: Site, subscription: Json, at: int) -> list[Json] | None:
    """The scheduled items, unless they are for a later date than the term that opens `at`."""
    is_due = subscription.get("changes_scheduled_at", at) <= at
    return site.schedules[subscription["id"]].next_items if is_due else None


def _make_scheduled_change(site: Site, subscription_id: str, items: list[Json]) -> Json:
    discounts.add_extras(site, subscription_id, site.schedules[subscription_id].next_extras)
    return change_plan(site, subscription_id, items)


def _stop_in_last_term(site: Site, subscription: Json) -> None:
    if "cancelled_at" in subscription and subscription["cancelled_at"] <= subscription["current_term_end"]:
        stop_renewing(site, subscription["id"], subscription["cancelled_at"])


def _renew(site: Site, subscription: Json, at: int) -> str | None:
    """Opens the next term, whether or not the last one was paid for."""
    subscription_id = subscription["id"]
    schedule = site.schedules[subscription_id]
    schedule.unmoved_term_end = None
    if next_items := _items_due(site, subscription, at):
        terms.credit_everything(site, subscription_id, "subscription_change", since=at)
        before, subscription = subscription, _make_scheduled_change(site, subscription_id, next_items)
        if not same_period(before, subscription):
            schedule.anchor = at
        announce(site, "subscription_changed", subscription_id, {})
    term_end = terms.term_boundaries(site, subscription, at, 1)[1]
    site.update("subscription", subscription_id, current_term_start=at, current_term_end=term_end)
    use_cycle(site, subscription_id)
    _stop_in_last_term(site, site.get("subscription", subscription_id))
    if any(
        line.date_to >= term_end and terms.live_invoice(site, line.invoice_id) for line in schedule.billed
    ):
        return None
    return terms.bill_terms(site, subscription_id, at)
