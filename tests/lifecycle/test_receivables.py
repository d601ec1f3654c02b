"""Every unpaid invoice is listed and payable, and those of a running subscription are collected."""

import pytest

from paidup.dunning import repository as renewal_repository
from tests.support.client import refusal
from tests.support.renewing import Subscriber
from tests.support.world import DAY

DECLINE = {"decline": "INSUFFICIENT_FUNDS"}
EXPIRING = {"credits": 100, "credits_expire": "period_end"}


@pytest.fixture
async def world(make_world):
    world = await make_world(renewals=True)
    await world.collect(after=2)
    return world


async def overdue(world, user_id="user-1"):
    return [(it.billing_reason, it.needs_new_method) for it in (await world.usage(user_id)).overdue]


async def statuses(world):
    return [payment["status"] for payment in await world.control.payments()]


async def end_a_trial(world):
    made = await world.control.create_subscription("user-1", "pro-USD", parked=False, trial_days=14)
    await world.settle()
    await world.advance(14 * DAY + 5)
    await world.poll()
    [invoice] = await world.listed("invoice")
    return Subscriber(world, made["subscription"]["id"], invoice["id"])


async def test_a_trial_ends_with_a_saved_card_which_is_charged_and_renews(world):
    await world.control.save_method("user-1")
    subscriber = await end_a_trial(world)
    await world.collect()
    assert (await subscriber.charges(), await world.balance(), await overdue(world)) == (["SETTLED"], 100, [])
    await world.raise_renewal(subscriber.subscription_id)
    await world.collect()
    assert (await world.balance(), await world.findings()) == (200, [])


async def test_a_trial_ends_without_a_card_and_is_overdue_and_payable(world):
    subscriber = await end_a_trial(world)
    await world.collect()
    assert (await overdue(world), await statuses(world)) == ([("trial_end", True)], [])
    await world.pay_checkout(await world.open_checkout(invoice_id=subscriber.invoice_id))
    await world.work()
    assert (await overdue(world), await world.balance()) == ([], 100)


async def test_a_card_that_is_saved_after_the_trial_is_charged(world):
    subscriber = await end_a_trial(world)
    await world.collect()
    await world.control.save_method("user-1")
    await world.collect(after=DAY)
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 100)


@pytest.mark.parametrize("days", [0, 10])
async def test_an_upgrade_is_charged_and_follows_the_ladder_when_declined(world, days):
    subscription_id = await world.subscribe()
    await world.advance(days * DAY + 5)
    invoice = (await world.change_plan(subscription_id, "max-USD"))["invoice"]
    subscriber = Subscriber(world, subscription_id, invoice["id"])
    await subscriber.plan(DECLINE)
    await world.settle()
    assert (await overdue(world), await subscriber.days_to_next_attempt()) == (
        [("subscription_update", False)],
        2,
    )
    await world.collect(after=2 * DAY + 5)
    assert (await subscriber.charges(), await overdue(world)) == (["DECLINED", "SETTLED"], [])
    assert await world.balance() > 200


async def test_a_regenerated_first_invoice_is_charged_to_the_card_that_paid_the_voided_one(world):
    subscription_id = await world.subscribe()
    [first], [payment] = await world.listed("invoice"), await world.control.payments()
    await world.advance(DAY)
    await world.remove_payment(first["id"])
    await world.staff(f"/invoices/{first['id']}/void")
    await world.control.refund_payment(payment["id"])
    await world.settle()
    invoice = (await world.staff(f"/subscriptions/{subscription_id}/regenerate_invoice"))["invoice"]
    await world.advance(5)
    await world.settle()
    assert await Subscriber(world, subscription_id, invoice["id"]).charges() == ["SETTLED"]
    assert (await world.balance(), await overdue(world)) == (100, [])


async def test_a_regenerated_invoice_of_a_subscription_that_nobody_paid_for_is_only_listed(world):
    await world.control.save_method("user-1")
    subscription_id, first = await world.checkout(parked=False)
    await world.staff(f"/invoices/{first}/void")
    await world.staff(f"/subscriptions/{subscription_id}/regenerate_invoice")
    await world.settle()
    assert (await overdue(world), await statuses(world)) == ([("subscription_update", True)], [])


async def test_an_ad_hoc_charge_is_listed_and_left_to_a_person(world):
    await world.subscribe()
    invoice_id = await world.invoice()
    [line] = (await world.at_chargebee("invoice", invoice_id))["line_items"]
    await world.control.patch("invoice", invoice_id, {"line_items": [line | {"entity_type": "adhoc"}]})
    await world.settle()
    assert (await overdue(world), await statuses(world)) == ([("manual", True)], ["SETTLED"])
    await world.pay_checkout(await world.open_checkout(invoice_id=invoice_id))
    await world.work()
    assert await overdue(world) == []


async def test_a_reactivated_subscription_renews(world):
    subscription_id = await world.subscribe()
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "end_of_term"})
    await world.advance(45 * DAY)
    await world.settle()
    await world.staff(f"/subscriptions/{subscription_id}/reactivate")
    await world.settle()
    assert await world.balance() == 200
    await world.raise_renewal(subscription_id)
    await world.collect()
    assert (await world.balance(), await world.findings()) == (300, [])


async def test_a_term_that_staff_have_extended_is_still_charged(world):
    await world.control.create_price("term-USD", price=1000, credits=100, metadata=EXPIRING)
    subscription_id = await world.subscribe(price="term-USD")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    ends_at = int(await world.control.now()) + 45 * DAY
    await world.staff(f"/subscriptions/{subscription_id}/change_term_end", {"term_ends_at": ends_at})
    await world.advance(35 * DAY)
    await world.settle()
    assert await subscriber.charges() == ["SETTLED"]


async def test_a_subscription_that_is_resumed_after_a_pause_renews(world):
    subscription_id = await world.subscribe()
    await world.staff(f"/subscriptions/{subscription_id}/pause", {"pause_option": "immediately"})
    await world.advance(45 * DAY)
    await world.settle()
    await world.staff(f"/subscriptions/{subscription_id}/resume", {"resume_option": "immediately"})
    await world.settle()
    assert await world.balance() == 200
    await world.raise_renewal(subscription_id)
    await world.collect()
    assert (await world.balance(), await world.findings()) == (300, [])


async def test_a_top_up_and_an_abandoned_parked_invoice_are_listed_and_payable_but_never_charged(world):
    await world.control.save_method("user-1")
    _, parked = await world.checkout()
    await world.advance(5)
    top_up = await world.invoice()
    await world.settle()
    await world.collect(after=30 * DAY)
    assert await overdue(world) == [("subscription_create", True), ("purchase", True)]
    assert (await statuses(world), await world.findings()) == ([], [])
    for invoice_id in (parked, top_up):
        await world.pay_checkout(await world.open_checkout(invoice_id=invoice_id))
    await world.settle()
    assert (await overdue(world), await world.balance()) == ([], 200)


async def test_abandoned_purchases_do_not_hide_a_renewal(world):
    subscription_id = await world.subscribe()
    for _ in range(10):
        await world.invoice()
    await world.control.plan_charges("user-1", [DECLINE])
    await world.raise_renewal(subscription_id)
    await world.collect()
    assert (await overdue(world))[:2] == [("subscription_cycle", False), ("purchase", True)]


async def test_the_second_invoice_of_an_early_start_is_never_asked_for(world):
    await world.control.configure(early_start="second_invoice")
    _, parked = await world.checkout()
    await world.pay_checkout(await world.open_checkout(invoice_id=parked))
    await world.settle()
    await world.collect(after=3 * DAY)
    [second] = await world.listed("invoice", status="payment_due")
    assert (await statuses(world), await overdue(world)) == (["SETTLED"], [])
    assert (await refusal(world.open_checkout(invoice_id=second["id"])))[0] == "FAILED_PRECONDITION"


async def owing_two_terms(world, **price):
    await world.control.create_price("term-USD", price=1000, credits=100, **price)
    subscription_id = await world.subscribe(price="term-USD")
    [method] = await world.app.primer.saved_methods("user-1")
    await world.control.delete_method(method.token)
    owed = []
    for _ in range(2):
        owed.append(Subscriber(world, subscription_id, await world.raise_renewal(subscription_id)))
        await world.collect()
    await world.control.save_method("user-1")
    for _ in range(2):
        await world.collect(after=5)
    return owed


async def test_a_term_whose_credits_would_have_expired_is_not_charged_and_blocks_nothing(world):
    ended, present = await owing_two_terms(world, metadata=EXPIRING)
    assert (await ended.charges(), await present.charges()) == ([], ["SETTLED"])
    assert (await ended.standing(), await world.balance()) == (("needs_approval", "term_ended"), 100)
    assert await overdue(world) == [("subscription_cycle", True)]
    following = Subscriber(world, ended.subscription_id, await world.raise_renewal(ended.subscription_id))
    await world.collect()
    assert (await following.charges(), await ended.charges()) == (["SETTLED"], [])
    await world.pay_checkout(await world.open_checkout(invoice_id=ended.invoice_id))
    await world.work()
    assert (await overdue(world), await world.balance()) == ([], 200)


async def test_an_operator_may_have_an_ended_term_charged(world):
    ended, _ = await owing_two_terms(world, metadata=EXPIRING)
    await renewal_repository.approve(world.database, ended.invoice_id, world.clock.now())
    await world.work()
    assert await ended.charges() == ["SETTLED"]


async def test_an_ended_term_whose_credits_last_is_charged(world):
    ended, present = await owing_two_terms(world)
    assert (await ended.charges(), await present.charges()) == (["SETTLED"], ["SETTLED"])


async def test_a_declined_term_that_ends_is_a_finding_and_cancels_nothing(make_world):
    world = await make_world(renewals=True, dunning_cancels=True, dunning_waits_days="40")
    await world.control.create_price("term-USD", price=1000, credits=100, metadata=EXPIRING)
    subscription_id = await world.subscribe(price="term-USD")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await subscriber.plan(DECLINE)
    await world.collect()
    await world.collect(after=41 * DAY)
    assert (await subscriber.standing(), await subscriber.charges()) == (
        ("exhausted", "term_ended"),
        ["DECLINED"],
    )
    assert await world.findings() == ["dunning_exhausted"]
    assert (await world.at_chargebee("subscription", subscription_id))["status"] == "active"


@pytest.mark.parametrize("trial_days", [0, 3])
async def test_a_reactivation_does_not_revive_the_invoice_from_before_the_cancellation(world, trial_days):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan(DECLINE)
    await world.collect()
    path = f"/subscriptions/{subscriber.subscription_id}"
    await world.staff(f"{path}/cancel_for_items", {"credit_option_for_current_term_charges": "none"})
    trial = {"trial_end": int(await world.control.now()) + trial_days * DAY} if trial_days else {}
    await world.staff(f"{path}/reactivate", trial)
    await world.advance(4 * DAY)
    await world.settle()
    assert (await subscriber.charges(), await world.balance()) == (["DECLINED"], 200)
    assert await subscriber.standing() == ("needs_approval", "was_cancelled")


async def test_a_cancelled_trial_that_is_reactivated_is_charged(world):
    await world.control.save_method("user-1")
    made = await world.control.create_subscription("user-1", "pro-USD", trial_days=14)
    await world.cancel(made["subscription"]["id"])
    await world.advance(5 * DAY)
    await world.staff(f"/subscriptions/{made['subscription']['id']}/reactivate")
    await world.settle()
    assert (await statuses(world), await world.balance(), await overdue(world)) == (["SETTLED"], 100, [])


async def paid_in_advance(world, **start):
    subscription_id, invoice_id = await world.checkout(**start)
    payment_id = await world.pay_checkout(await world.open_checkout(invoice_id=invoice_id))
    await world.settle()
    await world.advance(DAY)
    return subscription_id, invoice_id, payment_id


async def test_seats_that_are_added_before_an_early_start_are_charged(world):
    subscription_id, _, _ = await paid_in_advance(world, parked=False, start_in_days=10)
    await world.change_plan(subscription_id, "pro-USD", 3)
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", {"start_date": 0})
    await world.settle()
    assert [it["amount"] for it in await world.control.payments()] == [1000, 2000]
    assert (await world.balance(), await overdue(world)) == (300, [])


async def test_the_regenerated_invoice_of_a_subscription_that_was_parked_is_charged(world):
    subscription_id, first, payment_id = await paid_in_advance(world)
    await world.remove_payment(first)
    await world.staff(f"/invoices/{first}/void")
    await world.control.refund_payment(payment_id)
    await world.settle()
    await world.staff(f"/subscriptions/{subscription_id}/regenerate_invoice")
    await world.settle()
    assert (await world.balance(), await overdue(world)) == (100, [])


async def test_the_second_invoice_of_a_postponed_start_is_not_charged(world):
    await world.control.configure(early_start="second_invoice")
    subscription_id, _, _ = await paid_in_advance(world, parked=False, start_in_days=5)
    start = int(await world.control.now()) + 12 * DAY
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", {"start_date": start})
    await world.advance(13 * DAY)
    await world.settle()
    assert (await statuses(world), await overdue(world)) == (["SETTLED"], [])
    assert (await world.balance(), await world.findings()) == (100, ["second_first_invoice"])
