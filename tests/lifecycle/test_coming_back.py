"""A subscription that has lapsed does not keep its customer from buying again. One that is paid does."""

import pytest

from tests.support.client import refusal
from tests.support.renewing import CHARGE, Subscriber
from tests.support.world import DAY


async def cancel(it):
    await it.world.call("CancelSubscription", user_id="user-1", subscription_id=it.subscription_id)


async def exhaust(it):
    await it.world.collect(after=2 * DAY)
    assert await it.standing() == ("exhausted", "retries_used")


ENDS = {
    "cancelled_by_the_user": cancel,
    "cancelled_by_staff": lambda it: it.world.staff(f"/subscriptions/{it.subscription_id}/cancel_for_items"),
    "deleted": lambda it: it.world.staff(f"/subscriptions/{it.subscription_id}/delete"),
    "paused": lambda it: it.world.staff(
        f"/subscriptions/{it.subscription_id}/pause", {"pause_option": "immediately"}
    ),
    "exhausted": exhaust,
}


@pytest.fixture
async def past_due(make_world):
    """The second year of an annual plan has been declined."""
    world = await make_world(renewals=True, dunning_waits_days="1")
    await world.control.create_price("year-USD", price=12000, credits=1200, period_unit="year")
    subscription_id = await world.subscribe(price="year-USD", card="first")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS", "times": 2})
    await world.collect()
    return subscriber


@pytest.mark.parametrize("end", ENDS)
async def test_a_customer_comes_back_and_has_one_subscription(past_due, end):
    world = past_due.world
    await ENDS[end](past_due)
    declined = await past_due.charges()
    await world.advance(10 * DAY)
    await world.settle()
    before = await world.balance()
    subscription_id = await world.subscribe(card="second")
    await world.settle()
    usage = await world.usage()
    assert (usage.subscription.id, usage.balance - before) == (subscription_id, 100)
    running = [it["id"] for it in await world.listed("subscription") if it["status"] != "cancelled"]
    assert (running, await past_due.charges()) == ([subscription_id], declined)


@pytest.mark.parametrize("fault", [{"kind": "lost_reply"}, {"kind": "garbage", "body": "{}"}])
async def test_the_old_subscription_is_ended_though_the_answer_is_lost(past_due, fault):
    world = past_due.world
    await exhaust(past_due)
    await world.control.add_fault("chargebee", path="cancel_for_items", **fault)
    subscription_id = await world.subscribe(card="second")
    await world.recover()
    running = [it["id"] for it in await world.listed("subscription") if it["status"] != "cancelled"]
    assert (running, await world.balance()) == ([subscription_id], 1300)


async def test_one_that_is_still_being_retried_blocks(past_due):
    assert (await refusal(past_due.world.open_checkout()))[0] == "FAILED_PRECONDITION"


async def test_a_year_that_is_paid_meanwhile_is_never_ended(past_due):
    world = past_due.world
    await cancel(past_due)
    checkout = await world.open_checkout()
    await world.pay_by_transfer(past_due.invoice_id)
    await world.pay_checkout(checkout)
    await world.work()
    assert await world.findings() == ["second_subscription"]
    assert (await world.at_chargebee("subscription", past_due.subscription_id))["status"] == "non_renewing"


async def test_a_pause_blocks_only_while_paid_time_is_left(world):
    subscription_id = await world.subscribe()
    await world.staff(f"/subscriptions/{subscription_id}/pause", {"pause_option": "immediately"})
    assert (await refusal(world.open_checkout()))[0] == "FAILED_PRECONDITION"
    await world.advance(40 * DAY)
    await world.subscribe()
    assert await world.balance() == 200


@pytest.mark.parametrize("hours", [0, 3])
async def test_the_card_that_buys_a_new_plan_is_not_charged_for_the_lapsed_year(past_due, hours):
    world = past_due.world
    await exhaust(past_due)
    checkout = await world.open_checkout()
    await world.collect(after=hours * 3600)
    await world.pay_checkout(checkout, card="second", webhook=False)
    await world.collect(after=5)
    assert await past_due.charges() == ["DECLINED"] * 2
    await world.call("SubmitPaidInvoice", user_id="user-1", invoice_id=checkout.checkout_id)
    await world.collect(after=2 * DAY)
    assert (await past_due.charges(), await world.balance()) == (["DECLINED"] * 2, 1300)
    assert (await world.usage()).subscription.id == checkout.checkout_id


async def test_a_plan_that_is_never_paid_for_does_not_hold_up_a_new_card(past_due):
    world = past_due.world
    await exhaust(past_due)
    await world.open_checkout()
    await world.control.save_method("user-1")
    for minutes in (31, 6):
        await world.collect(after=minutes * 60)
    assert (await past_due.charges())[2:] == ["SETTLED"]


async def test_an_unpaid_change_to_a_year_blocks_only_while_the_paid_month_lasts(world):
    await world.control.create_price("year-USD", price=12000, credits=1200, period_unit="year")
    subscription_id = await world.subscribe()
    await world.advance(10 * DAY)
    await world.change_plan(subscription_id, "year-USD")
    await world.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    await world.poll()
    assert (await refusal(world.open_checkout()))[0] == "FAILED_PRECONDITION"
    await world.advance(30 * DAY)
    bought = await world.subscribe()
    assert ((await world.usage()).subscription.id, await world.balance()) == (bought, 200)


async def test_a_year_whose_charge_may_yet_succeed_has_not_lapsed(past_due):
    world = past_due.world
    await world.control.save_method("user-1")
    await world.control.add_fault(**CHARGE, kind="lost_request")
    await world.collect(after=5)
    await cancel(past_due)
    assert await past_due.standing() == ("unknown", "")
    assert (await refusal(world.open_checkout()))[0] == "FAILED_PRECONDITION"
