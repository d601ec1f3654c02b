"""Primer keeps a card under the id that saved it. A merge leads to that card, and a move does not."""

import pytest

from paidup.admin import findings as finding_admin
from paidup.top_ups.service import sweep_top_ups
from tests.support.cards import set_top_up, top_up_state
from tests.support.customers import SETTLED, merge_by_hand
from tests.support.reconciling import ON_CALL
from tests.support.renewing import Subscriber
from tests.support.world import DAY


@pytest.fixture
async def world(make_world):
    world = await make_world(renewals=True)
    await world.buy("user-2")
    return world


async def merge(world, events="none"):
    await world.control.configure(merge_events=events)
    await world.staff("/customers/merge", {"from_customer_id": "user-1", "to_customer_id": "user-2"})
    await world.advance(5)
    await world.settle()


@pytest.mark.parametrize("is_deleted", [False, True])
async def test_the_survivors_renewals_are_charged_to_the_former_ids_card(world, is_deleted):
    subscription_id = await world.subscribe()
    await merge(world)
    if is_deleted:
        await world.staff("/customers/user-1/delete")
    for balance in (300, 400):
        invoice_id = await world.raise_renewal(subscription_id)
        await world.collect()
        [payment] = await world.control.payments(order_id=invoice_id)
        assert (payment["status"], payment["customerId"]) == ("SETTLED", "user-1")
        assert (await world.balance("user-2"), await world.balance("user-1")) == (balance, 0)
    assert await world.findings() == []


async def test_an_overdue_invoice_and_its_retries_follow_a_merge(world):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.collect()
    await merge(world, events="subscriptions")
    subscriber.user_id = "user-2"
    assert (list((await world.usage("user-1")).overdue), await subscriber.days_to_next_attempt()) == ([], 2)
    await world.collect(after=2 * DAY)
    assert (await subscriber.charges(), await world.balance("user-2")) == (["DECLINED", "SETTLED"], 300)


async def test_a_retry_finds_out_about_a_merge_that_had_no_event(world):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.collect()
    await merge(world)
    await world.collect(after=2 * DAY)
    assert (await subscriber.charges(), await world.balance("user-2")) == (["DECLINED", "SETTLED"], 300)


async def test_a_barred_card_stays_barred_and_the_survivor_pays_in_a_checkout(world):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "LOST_OR_STOLEN_CARD"})
    await world.collect()
    await merge(world)
    later = Subscriber(
        world, subscriber.subscription_id, await world.raise_renewal(subscriber.subscription_id)
    )
    await world.collect()
    assert (await later.charges(), await later.standing()) == ([], ("no_method", "declined_for_good"))
    await world.pay_checkout(await world.open_checkout("user-2", invoice_id=later.invoice_id))
    await world.work()
    assert await world.balance("user-2") == 300


async def test_a_checkout_from_before_the_merge_holds_the_invoice_and_pays_it(world):
    subscriber = await Subscriber.owing(world)
    checkout = await world.open_checkout(invoice_id=subscriber.invoice_id)
    await merge(world)
    assert await subscriber.standing() == ("held", "open_checkout")
    await world.pay_checkout(checkout)
    await world.settle()
    await world.advance(SETTLED)
    await world.settle()
    assert (await subscriber.charges(), await world.balance("user-2"), await world.findings()) == (
        [],
        300,
        [],
    )


async def test_a_moved_subscription_is_charged_only_to_its_new_owner(world):
    subscription_id = await world.subscribe()
    await world.advance(3 * DAY)
    await world.staff(f"/subscriptions/{subscription_id}/move", {"to_customer_id": "user-2"})
    await world.settle()
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id), "user-2")
    await world.collect()
    assert (await subscriber.charges(), (await subscriber.overdue()).needs_new_method) == ([], True)
    await world.control.save_method("user-2")
    await world.collect(after=60)
    [payment] = await world.control.payments(order_id=subscriber.invoice_id)
    assert (payment["status"], payment["customerId"]) == ("SETTLED", "user-2")


async def test_a_retry_does_not_charge_the_former_owner_of_an_invoice_that_was_just_moved(world):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.collect()
    # Chargebee moves an invoice that it has given up on.
    await world.control.patch("invoice", subscriber.invoice_id, {"status": "not_paid"})
    await world.advance(DAY + 60)
    await world.poll()
    await world.staff(f"/subscriptions/{subscriber.subscription_id}/move", {"to_customer_id": "user-2"})
    await world.collect(after=DAY)
    assert (await subscriber.charges(), await subscriber.standing()) == (
        ["DECLINED"],
        ("no_method", "none_saved"),
    )


async def test_a_card_that_is_saved_under_the_old_id_after_the_merge_is_not_the_survivors(world):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.collect()
    await merge(world, events="subscriptions")
    await world.advance(DAY)
    await world.subscribe(card="another")
    await world.collect()
    assert await subscriber.charges() == ["DECLINED"]


async def test_an_operator_is_asked_about_a_trial_although_its_wallet_is_empty(world):
    await world.control.save_method("user-1")
    await world.control.create_subscription("user-1", "pro-USD", trial_days=14)
    await world.settle()
    await world.advance(DAY)
    await merge(world, events="all")
    assert await world.findings() == ["customer_emptied"]
    await merge_by_hand(world, "user-1", "user-2")
    await world.advance(14 * DAY)
    await world.settle()
    assert (await world.balance("user-2"), await world.findings()) == (200, [])


@pytest.mark.parametrize("was_a_merge", [True, False])
async def test_nothing_is_topped_up_while_an_operator_is_asked_whether_it_was_a_merge(world, was_a_merge):
    await world.subscribe()
    await set_top_up(world, threshold=50)
    await world.advance(DAY)
    await merge(world, events="all")
    assert await world.findings() == ["customer_emptied"]
    await world.spend(60, "key")
    await world.settle()
    assert (await world.balance(), await top_up_state(world)) == (40, ("paused", "needs_review"))

    if was_a_merge:
        await merge_by_hand(world, "user-1", "user-2")
    else:
        finding_id = await world.database.fetchval("SELECT id FROM findings")
        await finding_admin.close(world.database, [finding_id], "dismissed", ON_CALL, world.clock.now())
    await world.advance(DAY)
    await sweep_top_ups(world.app)
    await world.settle()
    assert [await world.balance(it) for it in ("user-1", "user-2")] == (
        [0, 140] if was_a_merge else [140, 100]
    )


async def test_an_operator_can_still_merge_an_old_id_that_bought_again_and_was_deleted(world):
    await world.subscribe()
    await world.advance(DAY)
    await merge(world, events="all")
    await world.buy()
    await world.settle()
    await world.staff("/customers/user-1/delete")
    await world.advance(SETTLED)
    await world.settle()
    assert await world.findings() == ["customer_deleted"]
    await merge_by_hand(world, "user-1", "user-2")
    assert (await world.balance("user-2"), await world.findings()) == (300, [])


async def test_nothing_is_topped_up_in_the_minutes_that_it_takes_to_be_sure_of_a_merge(world):
    subscription_id = await world.subscribe()
    await set_top_up(world, threshold=50)
    await world.advance(DAY)
    await merge(world)
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "end_of_term"})
    await world.settle()
    await world.spend(60, "key")
    await world.settle()
    assert (await world.balance(), await top_up_state(world)) == (40, ("waiting", "not_charged"))
    await world.advance(SETTLED)
    await world.settle()
    assert (await world.balance(), await world.balance("user-2")) == (0, 140)
