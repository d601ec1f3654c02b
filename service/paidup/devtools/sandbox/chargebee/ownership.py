"""Merging customers, and moving or deleting a subscription with its invoices, notes and transactions.

Chargebee answers each of these at once and does the work afterwards.
"""

from paidup.devtools.sandbox.chargebee import lifecycle
from paidup.devtools.sandbox.chargebee.customers import refresh_balances
from paidup.devtools.sandbox.chargebee.errors import invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.wire import Json

BLOCKS_A_MOVE = {"invoice": ("payment_due", "pending", "posted"), "credit_note": ("adjusted", "refund_due")}


def merge_customers(site: Site, params: Params) -> Json:
    """The emptied customer stays."""
    source, target = _customer(site, params, "from_customer_id"), _customer(site, params, "to_customer_id")
    if source["id"] == target["id"]:
        raise wrong_value("to_customer_id", "must be another customer")
    site.run_in_background(lambda: _merge(site, source["id"], target["id"]))
    return {"customer": target}


def move_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    target_id = _customer(site, params, "to_customer_id")["id"]
    if subscription["customer_id"] == target_id:
        raise wrong_value("to_customer_id", "must be another customer")
    if obstacle := _obstacle_to_move(site, subscription):
        raise invalid_state(obstacle)
    site.run_in_background(lambda: _move(site, subscription_id, target_id))
    return {"subscription": subscription}


def delete_subscription(site: Site, params: Params, subscription_id: str) -> Json:
    subscription = site.get("subscription", subscription_id)
    site.run_in_background(lambda: _delete(site, subscription_id))
    return {"subscription": subscription} | site.snapshots({"customer": subscription["customer_id"]})


def _customer(site: Site, params: Params, param: str) -> Json:
    return site.get("customer", params.required_text(param, 50), param)


def _merge(site: Site, source_id: str, target_id: str) -> None:
    if not (site.find("customer", source_id) and site.find("customer", target_id)):
        return
    resources = site.owned_by(source_id)
    _change_owner(site, resources, source_id, target_id)
    events = site.switches.merge_events
    for resource in resources:
        kind = resource["object"]
        if kind == "subscription" and events in ("subscriptions", "all"):
            lifecycle.announce(site, "subscription_changed", resource["id"], {})
        elif kind != "subscription" and events == "all":
            site.announce(f"{kind}_updated", **{kind: resource["id"]})
    if events in ("customers", "all"):
        site.announce("customer_changed", customer=source_id)
        site.announce("customer_changed", customer=target_id)


def _obstacle_to_move(site: Site, subscription: Json) -> str | None:
    for document in site.documents_of(subscription):
        if document["status"] in BLOCKS_A_MOVE.get(document["object"], ()):
            return f"The subscription's {document['object']} {document['id']} is {document['status']}."
    renews_at = subscription.get("current_term_end", 0) if subscription["status"] == "active" else 0
    if renews_at // DAY_SECONDS == site.now // DAY_SECONDS:
        return "A subscription cannot be moved on the day of its renewal."
    return None


def _move(site: Site, subscription_id: str, target_id: str) -> None:
    subscription = site.find("subscription", subscription_id)
    if subscription is None:
        return
    if site.find("customer", target_id) is None or _obstacle_to_move(site, subscription):
        lifecycle.announce(site, "subscription_movement_failed", subscription_id, {})
        return
    documents = site.documents_of(subscription)
    _change_owner(site, [subscription, *documents], subscription["customer_id"], target_id)
    lifecycle.announce(site, "subscription_changed", subscription_id, {})
    if site.switches.announce_move_in_full:
        for document in documents:
            site.announce(f"{document['object']}_updated", **{document["object"]: document["id"]})


def _change_owner(site: Site, resources: list[Json], source_id: str, target_id: str) -> None:
    source, target = site.accounts[source_id], site.accounts[target_id]
    for resource in resources:
        kind, changes = resource["object"], {"customer_id": target_id}
        lines = [line | changes if "customer_id" in line else line for line in resource.get("line_items", ())]
        site.update(kind, resource["id"], **changes, line_items=lines or resource.get("line_items"))
        target.owned.append((kind, resource["id"]))
        target.has_invoices |= kind == "invoice"
    moved = {resource["id"] for resource in resources if resource["object"] in ("credit_note", "transaction")}
    for held, gained in (
        (source.open_note_ids, target.open_note_ids),
        (source.excess_payment_ids, target.excess_payment_ids),
    ):
        gained += [each for each in held if each in moved]
        held[:] = [each for each in held if each not in moved]
    refresh_balances(site, source_id)
    refresh_balances(site, target_id)


def _delete(site: Site, subscription_id: str) -> None:
    subscription = site.find("subscription", subscription_id)
    if subscription is None:
        return
    for document in site.documents_of(subscription):
        kind = document["object"]
        site.update(kind, document["id"], deleted=True)
        if site.switches.announce_subscription_deletion_in_full:
            site.announce(f"{kind}_deleted", **{kind: document["id"]})
    refresh_balances(site, subscription["customer_id"])
    lifecycle.announce(site, "subscription_deleted", subscription_id, {})
    site.update("subscription", subscription_id, deleted=True)
