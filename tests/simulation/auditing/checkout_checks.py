"""Whether each checkout made what was ordered, once, and only when it was paid."""

from collections import Counter, defaultdict
from datetime import datetime

from tests.simulation.auditing import change_checks
from tests.simulation.auditing.books import is_checkout
from tests.simulation.auditing.report import Complaint


def check_checkouts(books, journal):
    paid = books.paid_order_ids()
    for checkout_id, invoices in books.raised_for.items():
        user_id, subject = invoices[0]["customer_id"], f"checkout {checkout_id}"
        if len(invoices) > 1:
            yield Complaint("doubled", user_id, subject, f"raised invoices {[it['id'] for it in invoices]}")
        checkout = books.checkouts.get(checkout_id)
        if checkout_id not in paid and not (checkout and checkout.amount == 0):
            yield Complaint("wrong_order", user_id, subject, "raised an invoice, though nobody paid")
        if checkout and not (checkout.is_change or checkout.is_automatic):
            buyer = journal.account_of(checkout.user_id)
            ordered = sorted((buyer, *line) for line in checkout.lines.items())
            user_id = buyer if buyer in books.owners_of(invoices[0]) else user_id
            made = [(user_id, line.get("entity_id"), line["quantity"]) for line in invoices[0]["line_items"]]
            if sorted(made) != ordered:
                yield Complaint("wrong_order", user_id, subject, f"was for {ordered}, but made {made}")
    for (user_id, key), count in Counter((it.user_id, it.key) for it in journal.checkouts.values()).items():
        if count > 1:
            yield Complaint("wrong_order", user_id, f"key {key}", f"opened {count} checkouts")


def check_plans(books):
    """Only those from checkouts are compared, as staff can add a subscription at any moment."""
    latest, journal = defaultdict(list), books.journal
    for subscription in books.subscriptions.values():
        name = subscription["id"]
        is_rearranged = subscription["deleted"] or name in journal.moves or name in journal.revived
        if is_checkout(name) and not is_rearranged:
            user_id = (
                books.checkouts[name].user_id if name in books.checkouts else subscription["customer_id"]
            )
            for other in latest[user_id]:
                if _lasted_past(other, subscription["created_at"]):
                    detail = f"was made while {other['id']} was running"
                    yield Complaint("doubled", user_id, f"subscription {subscription['id']}", detail)
            latest[user_id].append(subscription)


def why_nothing_was_made(books, journal, payment):
    """The findings that the books bear out."""
    checkout = books.checkouts.get(payment["orderId"])
    price = books.prices.get(checkout.fields.get("item_price_id")) if checkout else None
    paid_at = datetime.fromisoformat(payment["date"] + "Z").timestamp()
    excuses = []
    is_for_a_plan = checkout is None or (price and price["item_type"] == "plan" and not checkout.is_change)
    if is_for_a_plan and any(
        books.is_payer_of(payment, it) and _lasted_past(it, paid_at - 1)
        for it in books.subscriptions.values()
    ):
        excuses.append("second_subscription")
    on_its_way_back = sum(
        it["amount"]
        for it in payment["transactions"]
        if (it["transactionType"], it["processorStatus"]) == ("REFUND", "PENDING")
    )
    kept = payment["amount"] - journal.returned(payment).total - on_its_way_back
    is_overtaken = checkout and checkout.is_change and change_checks.was_overtaken(books, checkout)
    if checkout is None or kept < checkout.amount or is_overtaken or (price and price["status"] != "active"):
        excuses.append("checkout_not_fulfilled")
    return excuses


def _lasted_past(subscription, moment):
    return subscription["status"] != "cancelled" or subscription["cancelled_at"] > moment
