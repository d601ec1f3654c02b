"""Whether a subscription's items changed only as someone asked, once, and when they should.

Each change in Chargebee's versions needs a cause: staff, or an order that was paid or cost nothing.
"""

from collections import defaultdict
from itertools import pairwise

from tests.simulation.auditing.books import items_of
from tests.simulation.auditing.report import Complaint

# While calls are under way, the simulation moves the service's clock by 20 seconds, and then Chargebee's.
CLOCK_SLACK = 25


def check_changes(books):
    """Only the subscriptions that their owners have asked to change."""
    orders = defaultdict(dict)
    for name, checkout in sorted(books.checkouts.items(), key=lambda it: it[1].at):
        if checkout.is_change:
            orders[checkout.fields["subscription_id"]][name] = checkout
    paid = books.paid_order_ids()
    for subscription_id, theirs in orders.items():
        for detail in (
            *_check_causes(books, subscription_id, theirs, paid),
            *_check_effects(books, subscription_id, theirs),
            *_check_invoices(books, subscription_id, theirs),
        ):
            user_id = books.subscriptions[subscription_id]["customer_id"]
            yield Complaint("wrong_change", user_id, f"subscription {subscription_id}", detail)


def was_overtaken(books, checkout):
    """Whether its subscription has since stopped, left its trial or got other items."""
    versions = books.versions_of[checkout.fields["subscription_id"]]
    since = [it for it in versions if it["updated_at"] < checkout.at - 60][-1:]
    since += [it for it in versions if it["updated_at"] >= checkout.at - 60]
    return any(
        items_of(it) != items_of(since[0]) or it["deleted"] or it["status"] in ("cancelled", "paused")
        for it in since
    )


def _check_causes(books, subscription_id, orders, paid):
    unused = {name: it for name, it in orders.items() if name in paid or it.amount == 0}
    for before, after in pairwise(books.versions_of[subscription_id]):
        old, new, at = items_of(before), items_of(after), after["updated_at"]
        if old == new or _was_asked_by_staff(books, subscription_id, new, at):
            continue
        fitting = [
            name
            for name, it in unused.items()
            if it.at <= at + CLOCK_SLACK
            and _wanted(books, it, old) == new
            and not _was_replaced(it, orders, at)
        ]
        if not fitting:
            yield f"changed from {old} to {new} at {at}, which nobody had paid or asked for"
            continue
        del unused[fitting[0]]
        is_in_term = before["status"] != "in_trial" and at < before["current_term_end"]
        if is_in_term and _cost(after) < _cost(before) and before["current_term_start"] < at:
            yield f"was downgraded to {new} at {at}, before its term had ended"


def _was_replaced(order, orders, at):
    """A change that waits for the term's end gives way to a later one, or to its undoing."""
    return order.amount == 0 and any(
        it.is_completed and order.at < it.at < at - CLOCK_SLACK for it in orders.values()
    )


def _check_effects(books, subscription_id, orders):
    versions, last = books.versions_of[subscription_id], list(orders.values())[-1]
    for name, order in orders.items():
        since = [it for it in versions if it["updated_at"] >= order.at - CLOCK_SLACK]
        if order.invoice_id and not any(order.lines.items() <= items_of(it).items() for it in since):
            yield f"never got {order.lines}, though {name} has invoice {order.invoice_id}"

    # Only the last word, if nobody else had one: the next term is as it said.
    if not last.is_completed or books.journal.staff_changes[subscription_id]:
        return
    if any(
        it.invoice_id and books.invoices[it.invoice_id]["date"] >= last.at - CLOCK_SLACK
        for it in orders.values()
    ):
        return
    later = [it for it in versions if it["updated_at"] > last.at + CLOCK_SLACK]
    now = books.subscriptions[subscription_id]
    has_renewed = now.get("current_term_start", 0) > last.at + CLOCK_SLACK
    has_run_on = all(it["status"] == "active" for it in later)
    if has_renewed and has_run_on and _wanted(books, last, items_of(now)) != items_of(now):
        yield f"holds {items_of(now)} in a new term, though its change to {last.fields} was confirmed"


def _check_invoices(books, subscription_id, orders):
    invoice_ids = [it.invoice_id for it in orders.values() if it.invoice_id]
    if len(set(invoice_ids)) < len(invoice_ids):
        yield f"has changes that share an invoice: {invoice_ids}"
    for name, order in orders.items():
        if invoice := books.invoices.get(order.invoice_id):
            is_its = invoice.get("subscription_id") == subscription_id
            if not is_its or invoice["date"] < order.at - 60:
                yield f"has {name} on invoice {invoice['id']}, which is not that change's"


def _wanted(books, order, held):
    """What the subscription holds once the order is applied."""
    plan_id = next(it for it in held if books.prices[it]["item_type"] == "plan")
    new_id = order.fields.get("item_price_id", plan_id)
    gone = {plan_id, *order.fields.get("remove_addons", ())}
    kept = {price_id: quantity for price_id, quantity in held.items() if price_id not in gone}
    return kept | order.lines | {new_id: order.fields.get("quantity", held[plan_id])}


def _was_asked_by_staff(books, subscription_id, items, at):
    return any(
        asked_at <= at + CLOCK_SLACK
        and asked.keys() == items.keys()
        and all(asked[it] in (None, items[it]) for it in items)
        for asked_at, asked in books.journal.staff_changes[subscription_id]
    )


def _cost(subscription):
    return sum(it["amount"] for it in subscription["subscription_items"])
