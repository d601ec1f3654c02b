"""Staff merge or delete customers, and move or delete their subscriptions."""

from tests.simulation.auditing.journal import Move
from tests.simulation.simulating.subscriptions import subscription_of

# Chargebee does these afterwards, within five minutes.
TAKES_SECONDS = 300


async def be_merged(customer):
    """Only one who has bought something: a merge shows in nothing but the invoices that change hands."""
    site, journal = customer.site, customer.site.journal
    survivor = _another(customer)
    credited = await _credited_invoice_ids(customer)
    has_subscription = bool(await customer.listed("subscription"))
    if not credited or journal.is_in_doubt(customer.user_id) or not _reserve(customer, survivor):
        return
    await customer.ask_staff(
        "/customers/merge", {"from_customer_id": customer.user_id, "to_customer_id": survivor.user_id}
    )
    journal.merges[customer.user_id] = survivor.user_id
    customer.is_gone = True
    survivor.note(f"takes over {customer.user_id}")
    survivor.payments += customer.payments
    survivor.invoice_ids[:0] = customer.invoice_ids
    if customer.chance.random() < 0.6:
        customer.sequels.append(lambda: _delete_the_emptied(customer))
    told = site.switches["merge_events"]
    if not (told == "all" or (told == "subscriptions" and has_subscription)):
        customer.merged_invoice_id = credited[0]


async def _delete_the_emptied(customer):
    if customer.site.drops_events or customer.site.now() < customer.busy_until:
        return False
    await customer.ask_staff(f"/customers/{customer.user_id}/delete")
    customer.merged_invoice_id = None


async def move_a_subscription(customer):
    journal, receiver = customer.site.journal, _another(customer)
    subscription = await subscription_of(customer)
    credited = await _credited_invoice_ids(customer)
    # Without its event, the move of all that a customer has looks like a merge.
    if not subscription or subscription["id"] in journal.moves or customer.site.loses_events:
        return
    if await _awaits_a_wallet(customer) or not _reserve(customer, receiver):
        return
    await customer.ask_staff(
        f"/subscriptions/{subscription['id']}/move", {"to_customer_id": receiver.user_id}
    )
    journal.moves[subscription["id"]] = Move(
        customer.user_id, receiver.user_id, customer.busy_until, credited
    )
    receiver.note(f"takes over {subscription['id']} of {customer.user_id}")
    customer.subscription_id = None


async def delete_a_subscription(customer):
    subscription = await subscription_of(
        customer, "active", "non_renewing", "paused", "cancelled", "in_trial"
    )
    # No list shows that a subscription has gone.
    if not subscription or customer.site.loses_events or await _awaits_a_wallet(customer):
        return
    if not await _has_unread_lines(customer, subscription):
        await customer.ask_staff(f"/subscriptions/{subscription['id']}/delete")
        customer.subscription_id = None


async def _has_unread_lines(customer, subscription):
    """An event holds only an invoice's first page of lines, and a deleted invoice gives no other."""
    invoices = await customer.listed("invoice", subscription_id=subscription["id"])
    paged = [it["id"] for it in invoices if "line_items_next_offset" in it]
    return len(await customer.site.look_up("SELECT FROM invoices WHERE id = ANY($1)", paged)) < len(paged)


async def be_deleted(customer):
    site, theirs = customer.site, customer.site.journal.ids_of(customer.user_id)
    # No list shows that a customer has gone, and a spend that is repeated later would open a new wallet.
    if await _awaits_a_wallet(customer) or site.drops_events or site.journal.is_in_doubt(customer.user_id):
        return
    if not any(theirs & {it.giver, it.receiver} for it in site.journal.moves.values()) and _reserve(customer):
        customer.is_gone = True
        await customer.ask_staff(f"/customers/{customer.user_id}/delete")


async def _awaits_a_wallet(customer):
    """Of a merge that the service has not followed yet. Until then, these records are its only sign."""
    former = customer.site.journal.ids_of(customer.user_id) - {customer.user_id}
    query = "SELECT FROM lots WHERE user_id = ANY($1) AND source_kind = 'invoice' LIMIT 1"
    return bool(former and await customer.site.look_up(query, list(former)))


def _another(customer):
    return customer.chance.choice([each for each in customer.site.customers if each is not customer])


def _reserve(*customers):
    """Staff begin nothing else with either until Chargebee has finished."""
    now = customers[0].site.now()
    if any(each.is_gone or now < each.busy_until for each in customers):
        return False
    for each in customers:
        each.busy_until = now + TAKES_SECONDS
    return True


async def _credited_invoice_ids(customer):
    query = "SELECT source_id FROM lots WHERE user_id = $1 AND source_kind = 'invoice'"
    credited = {row[0] for row in await customer.site.look_up(query, customer.user_id)}
    return [each["id"] for each in await customer.listed("invoice") if each["id"] in credited]


DEEDS = {
    be_merged: 0.5,
    be_deleted: 0.1,
    move_a_subscription: 0.9,
    delete_a_subscription: 0.4,
}
