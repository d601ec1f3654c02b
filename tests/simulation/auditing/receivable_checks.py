"""Whether each unpaid invoice is shown to its customer, and was charged if it could be."""

from collections import defaultdict

from tests.simulation.auditing.promises import HOUR
from tests.simulation.auditing.report import Complaint

# `overdue` shows only so many.
MAX_OVERDUE = 10


async def check_receivables(books, stored, client):
    owing = defaultdict(list)
    for invoice in books.invoices.values():
        is_due = invoice["status"] in ("payment_due", "not_paid") and not invoice["deleted"]
        is_known = max(invoice["due_date"], invoice["updated_at"]) + HOUR < books.now
        if is_due and is_known and not _was_billed_twice(books, stored, invoice):
            owing[invoice["customer_id"]].append(invoice)
    complaints = []
    for user_id, invoices in owing.items():
        usage = (await client.call("GetCurrentUsage", user_id=user_id)).usage
        listed = {entry.invoice_id: entry for entry in usage.overdue}
        for invoice in invoices:
            subject, entry = f"invoice {invoice['id']}", listed.get(invoice["id"])
            if entry is None and len(listed) < MAX_OVERDUE:
                complaints.append(Complaint("uncollected", user_id, subject, "is unpaid, and not in overdue"))
            elif (
                entry
                and _should_have_been_charged(books, invoice)
                and not _is_explained(stored, user_id, entry)
                and not await _first_card_came_late(client, invoice)
            ):
                complaints.append(Complaint("uncollected", user_id, subject, "was never charged"))
    return complaints


def _was_billed_twice(books, stored, invoice):
    """An early start can bill a term that was paid in advance. That is for staff to void."""
    return stored.has_finding(invoice["id"], "second_first_invoice") and any(
        other.get("subscription_id") == invoice["subscription_id"] and other["has_advance_charges"]
        for other in books.invoices.values()
    )


def _should_have_been_charged(books, invoice):
    """A trial's end or a fixed cycle, whose term is running and whose owner has done nothing to stop it."""
    journal, subscription_id = books.journal, invoice.get("subscription_id")
    theirs = journal.ids_of(journal.account_of(invoice["customer_id"]))
    return (
        subscription_id in journal.collectable
        and books.subscriptions[subscription_id]["status"] in ("active", "non_renewing")
        and all(line["date_to"] > books.now for line in invoice["line_items"])
        and not books.payments_for[invoice["id"]]
        and not any(  # Buying another plan gives up this one, even if staff revive it.
            it["customer_id"] in theirs and it["id"] in books.checkouts and it["created_at"] > invoice["date"]
            for it in books.subscriptions.values()
        )
        and not any(it.fields.get("invoice_id") == invoice["id"] for it in books.checkouts.values())
        and not any(books.payments[payment_id].get("customerId") in theirs for payment_id in journal.disputes)
    )


async def _first_card_came_late(client, invoice):
    """After a month, nobody is charged unasked."""
    cards = (await client.call("ListPaymentMethods", user_id=invoice["customer_id"])).payment_methods
    return cards and min(it.created_at.seconds for it in cards) > invoice["due_date"] + 30 * 24 * HOUR


def _is_explained(stored, user_id, entry):
    # They have paid, or may have, to replace or change this plan. A person has yet to decide on that money.
    if entry.is_being_charged and stored.has_finding(user_id, "checkout_not_fulfilled", "charge_unknown"):
        return True
    was_given_up = stored.has_finding(entry.invoice_id, "dunning_exhausted", "charge_unknown")
    return was_given_up or entry.needs_new_method or entry.HasField("next_attempt_at")
