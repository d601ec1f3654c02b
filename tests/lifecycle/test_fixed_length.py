"""A plan with `billing_cycles` is charged that many times, whatever is cancelled and resumed on the way."""

import pytest

from tests.support.client import refusal
from tests.support.renewing import Subscriber
from tests.support.world import DAY


@pytest.fixture(params=[False, True], ids=["undated", "dated"])
async def world(make_world, control, request):
    await control.configure(last_cycle_schedules_cancellation=request.param)
    await control.create_price("four-USD", price=1000, credits=100, billing_cycles=4)
    return await make_world(renewals=True)


async def ask(world, verb, subscription_id):
    return await world.call(f"{verb}Subscription", user_id="user-1", subscription_id=subscription_id)


async def renew(world, subscription_id, times):
    for _ in range(times):
        await world.raise_renewal(subscription_id)
        await world.collect()


async def test_the_last_cycle_is_charged_and_credited(world):
    subscription_id = await world.subscribe(price="four-USD")
    await renew(world, subscription_id, 3)
    usage = await world.usage()
    assert (usage.subscription.status, usage.balance, list(usage.overdue)) == ("non_renewing", 400, [])
    code, message = await refusal(ask(world, "Resume", subscription_id))
    assert (code, "last of its billing cycles" in message) == ("FAILED_PRECONDITION", True)
    await renew(world, subscription_id, 1)
    assert ((await world.usage()).subscription.status, await world.balance()) == ("cancelled", 400)


async def test_a_replaced_last_cycle_is_not_charged_even_if_chargebee_will_not_end_it(world):
    subscription_id = await world.subscribe(price="four-USD")
    await renew(world, subscription_id, 2)
    await world.raise_renewal(subscription_id)
    await world.control.add_fault("chargebee", "error", path="cancel_for_items", status=400, times=None)
    await world.subscribe(card="second")
    await world.collect(after=3600)
    assert (await world.balance(), len((await world.usage()).overdue)) == (400, 1)


@pytest.mark.parametrize(("who", "paid_renewals"), [("user", 2), ("user", 1), ("staff", 1)])
async def test_whoever_asked_to_cancel_is_not_charged_again(world, who, paid_renewals):
    subscription_id = await world.subscribe(price="four-USD")
    await renew(world, subscription_id, paid_renewals)
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.collect()
    if who == "user":
        await ask(world, "Cancel", subscription_id)
    else:
        path = f"/subscriptions/{subscription_id}/cancel_for_items"
        await world.staff(path, {"cancel_option": "end_of_term"})
    await world.collect(after=3 * DAY)
    assert (await subscriber.charges(), await subscriber.standing()) == (
        ["DECLINED"],
        ("stopped", "non_renewing"),
    )


@pytest.mark.parametrize("who", ["user", "staff"])
async def test_resuming_keeps_the_count_from_before_cancelling(world, who):
    subscription_id = await world.subscribe(price="four-USD")
    await renew(world, subscription_id, 1)
    if who == "user":
        await ask(world, "Cancel", subscription_id)
    else:
        path = f"/subscriptions/{subscription_id}/cancel_for_items"
        await world.staff(path, {"cancel_option": "end_of_term"})
    await ask(world, "Resume", subscription_id)
    await renew(world, subscription_id, 3)
    assert ((await world.usage()).subscription.status, await world.balance()) == ("cancelled", 400)


async def test_a_count_that_was_never_seen_is_not_guessed(world):
    subscription_id = await world.subscribe(price="four-USD")
    await world.advance(DAY)
    await ask(world, "Cancel", subscription_id)
    await world.database.execute("UPDATE subscriptions SET cycles = NULL")
    code, message = await refusal(ask(world, "Resume", subscription_id))
    assert (code, "not known" in message) == ("FAILED_PRECONDITION", True)


async def test_the_last_cycle_is_charged_when_it_begins_early(world):
    await world.control.create_price("two-USD", price=1000, credits=100, billing_cycles=2)
    subscription_id = await world.subscribe(price="two-USD")
    await world.advance(5)
    await world.control.renew_now(subscription_id)
    await world.settle()
    assert await world.balance() == 200


async def test_a_single_cycle_is_charged_when_its_trial_is_ended_early(world):
    await world.control.create_price("one-USD", price=1000, credits=100, billing_cycles=1)
    await world.control.save_method("user-1")
    made = await world.control.create_subscription("user-1", "one-USD", parked=False, trial_days=14)
    await world.settle()
    await world.advance(DAY)
    await world.staff(f"/subscriptions/{made['subscription']['id']}/update_for_items", {"trial_end": 0})
    await world.settle()
    assert await world.balance() == 100


async def test_a_change_to_a_plan_of_one_cycle_is_charged(world):
    await world.control.create_price("one-USD", price=3000, credits=300, billing_cycles=1)
    subscription_id = await world.subscribe()
    await world.collect(after=DAY)
    invoice = (await world.change_plan(subscription_id, "one-USD"))["invoice"]
    await world.settle()
    assert await Subscriber(world, subscription_id, invoice["id"]).charges() == ["SETTLED"]


@pytest.mark.parametrize("price", ["pro-USD", "four-USD"])
async def test_a_reactivation_for_one_cycle_is_charged(world, price):
    subscription_id = await world.subscribe(price=price)
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items")
    await world.advance(40 * DAY)
    await world.settle()
    await world.staff(f"/subscriptions/{subscription_id}/reactivate", {"billing_cycles": 1})
    await world.settle()
    assert (await world.balance(), list((await world.usage()).overdue)) == (200, [])


async def test_a_last_cycle_is_still_charged_after_staff_have_changed_its_plan(world):
    await world.control.create_price("weeks-USD", price=700, credits=70, period_unit="week", billing_cycles=3)
    subscription_id = await world.subscribe(price="weeks-USD")
    await world.settle()
    await world.control.configure(drop_events=True)
    await world.advance(16 * DAY)
    await world.control.configure(drop_events=False)
    await world.change_plan(subscription_id, "max-USD")
    await world.settle()
    await world.collect(after=3600)
    assert ((await world.usage()).subscription.status, list((await world.usage()).overdue)) == (
        "non_renewing",
        [],
    )
