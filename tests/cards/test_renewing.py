"""How a user's own changes to their cards affect renewals."""

import pytest

from tests.support.cards import add_card, cards, charged, choose, remove
from tests.support.renewing import Subscriber
from tests.support.world import DAY

SOFT = {"decline": "INSUFFICIENT_FUNDS"}


@pytest.fixture
async def world(make_world):
    return await make_world(renewals=True, dunning_waits_days="1")


async def test_the_chosen_default_is_charged_though_a_newer_card_paid(world):
    old = await add_card(world, make_default=True)
    subscriber = await Subscriber.owing(world)
    await world.collect()
    assert await charged(world, order_id=subscriber.invoice_id) == [("SETTLED", old.last4)]


async def test_the_card_that_is_shown_as_the_default_after_a_removal_is_charged(world):
    old = await add_card(world)
    subscriber = await Subscriber.owing(world)
    await remove(world, (await cards(world))[0].id)
    await world.collect()
    assert await charged(world, order_id=subscriber.invoice_id) == [("SETTLED", old.last4)]


@pytest.mark.parametrize("change", ["new card", "new default"])
async def test_a_change_retries_at_once_after_the_last_retry(world, change):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan(SOFT, SOFT)
    for days in (0, 1):
        await world.collect(after=days * DAY + 5)
    assert await subscriber.standing() == ("exhausted", "retries_used")
    await (add_card(world) if change == "new card" else choose(world, (await cards(world))[0].id))
    await world.work()
    assert await subscriber.charges() == ["DECLINED", "DECLINED", "SETTLED"]
    assert (await world.balance(), await world.findings()) == (200, [])


async def test_choosing_the_same_default_again_is_no_further_try(world):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan(SOFT | {"times": None})
    await world.collect()
    for _ in range(3):
        await choose(world, (await cards(world))[0].id)
        await world.work()
    assert await subscriber.charges() == ["DECLINED"] * 2


@pytest.mark.parametrize("decline", ["LOST_OR_STOLEN_CARD", "EXPIRED_CARD", "AUTHENTICATION_REQUIRED"])
async def test_choosing_a_barred_card_does_not_charge_it(world, decline):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": decline})
    await world.collect()
    await choose(world, (await cards(world))[0].id)
    await world.work()
    assert await subscriber.charges() == ["DECLINED"]


async def test_a_new_card_does_not_stand_in_for_an_approval(world):
    subscriber = await Subscriber.owing(world)
    await world.control.send_dispute((await world.control.payments())[0]["id"])
    await world.work()
    await world.collect()
    await add_card(world, make_default=True)
    await world.work()
    assert (await subscriber.charges(), await subscriber.standing()) == ([], ("needs_approval", "disputed"))


@pytest.mark.parametrize("start", ["free", "trial"])
async def test_a_card_added_later_pays_the_first_real_invoice(world, start):
    await world.control.create_price("intro-USD", price=0 if start == "free" else 1000)
    trial = {"trial_days": 7} if start == "trial" else {}
    subscription_id = (await world.control.create_subscription("user-1", "intro-USD", **trial))[
        "subscription"
    ]["id"]
    await world.poll()
    if start == "free":
        await world.advance(DAY)
        await world.change_plan(subscription_id, "pro-USD")
    await world.advance(7 * DAY + 5)
    await world.poll()
    await world.collect()
    [overdue] = (await world.usage()).overdue
    assert overdue.needs_new_method
    card = await add_card(world)
    await world.work()
    assert await charged(world, order_id=overdue.invoice_id) == [("SETTLED", card.last4)]


async def test_a_subscription_paid_by_transfer_is_charged_only_to_a_card_added_on_purpose(world):
    subscription_id, invoice_id = await world.checkout(parked=False)
    await world.pay_by_transfer(invoice_id)
    await world.control.save_method("user-1")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await world.collect()
    assert await subscriber.charges() == []
    card = await add_card(world)
    await world.work()
    assert await charged(world) == [("SETTLED", card.last4)]


@pytest.mark.parametrize(
    "outcome",
    [
        {"required_action": "3DS_AUTHENTICATION"},
        {"decline": "AUTHENTICATION_REQUIRED"},
        {"decline": {"code": "DO_NOT_HONOR", "result_code": "1A"}},
    ],
)
async def test_a_renewal_that_needs_3ds_is_finished_in_a_checkout(world, outcome):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan(outcome)
    await world.collect()
    overdue = await subscriber.overdue()
    assert (overdue.needs_authentication, overdue.decline_reason) == (True, "authentication_required")
    checkout = await world.open_checkout(invoice_id=overdue.invoice_id)
    payment_id = await world.pay_checkout(checkout, card="first", required_action="3DS_AUTHENTICATION")
    await world.work()
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.work()
    assert (await world.balance(), list((await world.usage()).overdue)) == (200, [])

    following = Subscriber(world, "", await world.raise_renewal(subscriber.subscription_id))
    await world.collect()
    assert (await following.charges(), await world.findings()) == (["SETTLED"], [])
