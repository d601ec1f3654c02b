"""Credit and payments that staff move about, and changes dated for another time. 1,000 buys 100 credits."""

import itertools

import pytest

from paidup.infra.errors import RetryLater
from paidup.invoices import sync
from paidup.providers.chargebee.records import Invoice, Subscription
from tests.support.customers import assert_sound
from tests.support.world import DAY

EXPIRING = {"credits": 100, "credits_expire": "period_end"}
TO_MAX = {"subscription_items[item_price_id][0]": "max-USD", "replace_items_list": "true"}


async def subscribed(world, price="pro-USD", **more):
    subscription_id, invoice_id = await world.checkout(price=price, parked=False, **more)
    await world.pay(invoice_id)
    await world.settle()
    return await world.at_chargebee("subscription", subscription_id), invoice_id


async def after(world, path, params=None):
    await world.staff(path, params)
    await world.settle()
    return await world.balance()


async def test_credit_that_staff_apply_and_take_off_again(world):
    source, _ = await world.buy()
    target = await world.invoice()
    fields = {"reference_invoice_id": source, "type": "refundable", "total": 400}
    note = {"credit_note[id]": (await world.staff("/credit_notes", fields))["credit_note"]["id"]}
    await world.settle()
    assert await world.balance() == 60
    assert await after(world, f"/invoices/{target}/apply_credits") == 100
    await world.pay_what_is_due()
    assert await world.balance() == 160
    assert await after(world, f"/invoices/{target}/remove_credit_note", note) == 60


async def test_putting_an_old_payment_back_does_not_renew_its_credits(world):
    await world.control.create_price("plan", metadata=EXPIRING)
    _, invoice_id = await subscribed(world, "plan")
    await world.advance(45 * DAY)
    [link] = (await world.at_chargebee("invoice", invoice_id))["linked_payments"]
    assert (
        await after(world, f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": link["txn_id"]}) == 0
    )
    assert await after(world, f"/invoices/{invoice_id}/apply_payments") == 0


async def test_a_change_at_the_term_s_end_gives_nothing_until_the_renewal(world):
    subscription, _ = await subscribed(world)
    path = f"/subscriptions/{subscription['id']}/update_for_items"
    assert await after(world, path, TO_MAX | {"change_option": "end_of_term"}) == 100
    await world.raise_renewal(subscription["id"])
    await world.pay_what_is_due()
    assert await world.entries() == [("grant", 100), ("grant", 300)]


@pytest.mark.parametrize(("what", "left"), [("change", 25 + 223), ("cancellation", 25)])
async def test_what_is_backdated_counts_from_its_date(world, what, left):
    subscription, _ = await subscribed(world)
    start, end = subscription["current_term_start"], subscription["current_term_end"]
    at, path = start + int((end - start) * 0.255), f"/subscriptions/{subscription['id']}"
    await world.advance_through_term(subscription["id"], 0.5)
    if what == "change":
        params = {"change_option": "specific_date", "changes_scheduled_at": at, "prorate": "true"}
        assert await after(world, f"{path}/update_for_items", TO_MAX | params) == 100
    else:
        params = {"cancel_option": "specific_date", "credit_option_for_current_term_charges": "prorate"}
        await world.staff(f"{path}/cancel_for_items", params | {"cancel_at": at})
    await world.pay_what_is_due()
    assert await world.balance() == left
    await assert_sound(world)


async def test_expiry_runs_on_through_a_pause(world):
    await world.control.create_price("plan", metadata=EXPIRING)
    subscription, _ = await subscribed(world, "plan")
    path = f"/subscriptions/{subscription['id']}"
    assert await after(world, f"{path}/pause", {"pause_option": "immediately"}) == 100
    await world.advance(40 * DAY)
    assert await after(world, f"{path}/resume", {"resume_option": "immediately"}) == 0
    await world.pay_what_is_due()
    assert await world.balance() == 100


async def test_a_write_off_that_staff_take_off_again_takes_nothing(world):
    invoice_id = await world.invoice()
    note_id = (await world.staff(f"/invoices/{invoice_id}/write_off"))["credit_note"]["id"]
    await world.settle()
    await world.staff(f"/invoices/{invoice_id}/remove_credit_note", {"credit_note[id]": note_id})
    await world.pay(invoice_id)
    await world.settle()
    assert await world.balance() == 100


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
async def test_a_write_off_that_is_heard_of_after_its_subscription_is_deleted_gives_nothing(world, order):
    subscription_id, invoice_id = await world.checkout(parked=False)
    await world.settle()
    heard = await world.listed("event")
    for path in (f"/invoices/{invoice_id}/write_off", f"/subscriptions/{subscription_id}/delete"):
        await world.advance(5)
        await world.staff(path)
    events = [event for event in await world.listed("event") if event not in heard]
    for position in order:
        await world.hear(events[position])
    assert await world.balance() == 0


@pytest.mark.parametrize("moves", [(5,), (-5,), (9, 3), (5, 0)], ids=str)
@pytest.mark.parametrize("route", ["poller", "newest first"])
async def test_a_moved_term_counts_when_it_is_heard_of_after_the_renewal(world, control, moves, route):
    await control.create_price("expiring-USD", price=1000, metadata=EXPIRING)
    subscription, _ = await subscribed(world, "expiring-USD")
    end, heard = subscription["current_term_end"], await world.listed("event")
    for days in moves:
        await world.advance(5)
        params = {"term_ends_at": end + days * DAY, "prorate": "false"}
        await world.staff(f"/subscriptions/{subscription['id']}/change_term_end", params)
    await world.advance(42 * DAY)
    events = [event for event in await world.listed("event") if event not in heard]
    events.sort(key=lambda event: -event["occurred_at"])
    for event in (it for it in events if route == "newest first" or "renewed" in it["event_type"]):
        await world.hear(event)
    await world.poll()
    expires_at = await world.database.fetchval("SELECT expires_at FROM lots")
    assert expires_at.timestamp() == end + moves[-1] * DAY


@pytest.mark.parametrize("before_credits", [True, False])
@pytest.mark.parametrize("deletion_first", [False, True])
@pytest.mark.parametrize("first", ["credit_note_created", "invoice_updated", "invoice_generated"])
async def test_an_unpaid_upgrade_that_is_heard_of_after_its_deletion_never_takes(
    world, control, first, deletion_first, before_credits
):
    await control.configure(announce_invoice_before_credits=before_credits)
    subscription_id = await world.subscribe()
    await world.advance(2 * DAY)
    await world.settle()
    heard = await world.listed("event")
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", TO_MAX)
    await world.advance(5)
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    early = ["subscription_deleted"] * deletion_first + [first]
    events = [event for event in await world.listed("event") if event not in heard]
    for event in [it for name in early for it in events if it["event_type"] == name] + events:
        await world.hear(event)
    assert await world.entries() == [("grant", 100)]


async def test_a_subscription_that_is_deleted_between_two_reads_keeps_its_credits(world):
    subscription, invoice_id = await subscribed(world)
    invoice = await world.app.chargebee.retrieve(Invoice, invoice_id)
    live = await world.app.chargebee.retrieve(Subscription, subscription["id"])
    batch = await sync.gather(world.app, fresh=[live])
    await world.staff(f"/subscriptions/{subscription['id']}/delete")
    await batch.add_anew(invoice)
    await sync.commit(world.app, batch)
    await world.settle()
    assert (await world.entries(), await world.findings()) == ([("grant", 100)], ["subscription_deleted"])


async def test_so_does_one_whose_last_change_is_stored_while_its_deletion_is_read(world):
    subscription, invoice_id = await subscribed(world)
    invoice = await world.app.chargebee.retrieve(Invoice, invoice_id)
    await world.advance(5)
    await world.staff(
        f"/subscriptions/{subscription['id']}/cancel_for_items", {"cancel_option": "end_of_term"}
    )
    changed = await world.app.chargebee.retrieve(Subscription, subscription["id"])
    await world.staff(f"/subscriptions/{subscription['id']}/delete")
    batch = await sync.gather(world.app, fresh=[invoice.as_deleted()])
    await sync.apply(world.app, hints=[changed])
    with pytest.raises(RetryLater):
        await sync.commit(world.app, batch)
    await world.settle()
    assert (await world.entries(), await world.findings()) == ([("grant", 100)], ["subscription_deleted"])
