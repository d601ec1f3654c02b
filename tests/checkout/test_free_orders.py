"""Trials and free plans."""

import asyncio

import grpc
import pytest

from paidup.explain import service as explain_service
from tests.support import customers
from tests.support.cards import add_card, refused
from tests.support.faults import FAILED_WRITES, fault_id, lose_locks_and_keys
from tests.support.shopping import assert_all_is_well, change, charged, outcome, pay, quote
from tests.support.world import DAY

DONE = ("COMPLETED", "")
TRIAL_USED = ("FAILED_PRECONDITION", "trial_used")


def start_trial(world, price="try-USD", **more):
    return world.open_checkout(price=price, trial=True, **more)


async def end_trial(world):
    await world.advance(14 * DAY + 60)
    await world.settle()


async def test_a_trial_with_a_card_is_charged_at_its_end(shop):
    await add_card(shop)
    quoted = await quote(shop, "try-USD", trial=True, quantity=2)
    assert (quoted.now.amount_due, quoted.now.credits, quoted.next_renewal.amount_due) == (0, 25, 4000)
    answer = await start_trial(shop, quantity=2)
    usage = await shop.usage()
    assert (outcome(answer), usage.balance, usage.had_trial) == (DONE, 25, True)
    assert abs(usage.subscription.trial_end.seconds - quoted.trial_end.seconds) < 60
    [explanation] = (await explain_service.explain(shop.app, "user-1")).explanations
    assert [it.outcome for it in explanation.verdicts] == ["fulfilled_free", "subscription"]
    await assert_all_is_well(shop)
    await end_trial(shop)
    assert (await charged(shop), await shop.balance()) == ([4000], 425)
    await assert_all_is_well(shop)


async def test_a_trial_without_a_card_ends_as_an_invoice_to_pay(shop):
    await start_trial(shop)
    await end_trial(shop)
    [overdue] = (await shop.usage()).overdue
    assert (overdue.billing_reason, overdue.needs_new_method, await shop.balance()) == ("trial_end", True, 25)
    await pay(shop, await shop.open_checkout(invoice_id=overdue.invoice_id))
    assert await shop.balance() == 225


async def test_a_trial_can_demand_a_card_and_its_credits_can_end_with_it(shop):
    metadata = {"credits": 200, "trial_credits": 25, "trial_needs_card": True, "credits_expire": "period_end"}
    await shop.control.create_price("strict-USD", trial_days=14, metadata=metadata)
    assert await refused(start_trial(shop, "strict-USD")) == ("FAILED_PRECONDITION", "no_payment_method")
    await add_card(shop)
    subscription_id = (await start_trial(shop, "strict-USD")).checkout_id
    later = int(await shop.control.now()) + 20 * DAY
    await shop.staff(f"/subscriptions/{subscription_id}/update_for_items", {"trial_end": later})
    await shop.poll()
    await end_trial(shop)
    assert await shop.balance() == 25
    await end_trial(shop)
    assert await shop.balance() == 200


async def test_a_trial_that_is_cancelled_is_never_charged_and_never_repeated(shop):
    await add_card(shop)
    subscription_id = (await start_trial(shop)).checkout_id
    await shop.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    await end_trial(shop)
    assert (await charged(shop), await refused(start_trial(shop))) == ([], TRIAL_USED)
    await customers.merge(shop, "user-1")
    await shop.settle()
    await customers.collect(shop, "user-1")
    assert await refused(start_trial(shop, user_id=customers.NEW)) == TRIAL_USED


@pytest.mark.parametrize("is_trial", [True, False])
async def test_usage_shows_a_cancellation_until_it_is_undone_or_has_happened(shop, is_trial):
    subscription_id = (await start_trial(shop)).checkout_id if is_trial else await shop.subscribe()

    async def after(method):
        answer = await shop.call(method, user_id="user-1", subscription_id=subscription_id)
        return answer.usage.subscription

    ending = await after("CancelSubscription")
    assert ending.cancels_at == (ending.trial_end if is_trial else ending.current_term_end)
    assert ending.cancels_at.seconds > await shop.control.now()
    assert not (await after("ResumeSubscription")).HasField("cancels_at")
    await after("CancelSubscription")
    await shop.advance(32 * DAY)
    await shop.settle()
    ended = (await shop.usage()).subscription
    assert (ended.status, ended.HasField("cancels_at")) == ("cancelled", False)


async def test_a_trial_that_staff_give_earns_once_and_counts_as_the_users(shop):
    await shop.control.create_customer("user-1")
    for _ in range(2):
        form = {"subscription_items[item_price_id][0]": "try-USD"}
        made = await shop.staff("/customers/user-1/subscription_for_items", form)
        await shop.poll()
        await shop.cancel(made["subscription"]["id"])
        await shop.poll()
    assert (await shop.balance(), await refused(start_trial(shop))) == (25, TRIAL_USED)


@pytest.mark.parametrize("order", [{"price": "try-USD", "trial": True}, {"price": "free-USD"}])
async def test_many_tabs_at_once_make_one_subscription(shop, make_world, order):
    replicas = [shop, await make_world()] * 3
    answers = await asyncio.gather(*(it.open_checkout(**order) for it in replicas), return_exceptions=True)
    await shop.recover()
    assert len([it for it in answers if not isinstance(it, grpc.aio.AioRpcError)]) >= 1
    assert (len(await shop.listed("subscription")), len(await shop.entries())) == (1, 1)


async def test_a_change_in_a_trial_applies_at_once_and_gives_no_more(shop):
    await add_card(shop)
    await start_trial(shop)
    trial_end = (await shop.usage()).subscription.trial_end
    for price in ("pro-USD", "try-USD", "max-USD"):
        answer = await change(shop, price)
        assert (outcome(answer), answer.usage.subscription.item_price_id) == (DONE, price)
        assert answer.usage.subscription.trial_end == trial_end
    await end_trial(shop)
    assert (await charged(shop), await shop.balance()) == ([3000], 325)


async def test_where_the_site_taxes_a_trial_needs_a_country_too(shop):
    await shop.control.configure(tax_percent=20)
    assert (await refused(start_trial(shop)))[1] == "billing_country_needed"


@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
async def test_a_failed_write_ends_as_one_trial(shop, fault):
    await shop.control.add_fault("chargebee", method="POST", path="/subscription_for_items", **fault)
    await start_trial(shop, key="key")
    await lose_locks_and_keys(shop)
    for _ in range(2):
        await shop.recover(100)
    assert (outcome(await start_trial(shop, key="key")), await shop.balance()) == (DONE, 25)
    assert len(await shop.listed("subscription")) == 1


@pytest.mark.parametrize("zero_value_invoices", [True, False])
async def test_a_free_plan_earns_once_in_each_term(shop, zero_value_invoices):
    await shop.control.configure(zero_value_invoices=zero_value_invoices)
    await shop.control.create_price("other-USD", price=0, credits=20, period_unit="week")
    quoted = await quote(shop, "free-USD")
    assert (quoted.now.amount_due, quoted.now.credits, quoted.next_renewal.credits) == (0, 10, 10)
    answer = await shop.open_checkout(price="free-USD")
    assert (outcome(answer), await shop.balance()) == (DONE, 10)
    await change(shop, "other-USD")
    await change(shop)
    await shop.call("CancelSubscription", user_id="user-1", subscription_id=answer.checkout_id)
    assert (await refused(shop.open_checkout(price="free-USD")))[1] == "already_subscribed"
    await shop.call("ResumeSubscription", user_id="user-1", subscription_id=answer.checkout_id)
    await shop.settle()
    assert await shop.balance() == 10
    await shop.advance_through_term(answer.checkout_id, 1.01)
    await assert_all_is_well(shop)
    assert await shop.entries() == [("grant", 10), ("grant", 10)]


@pytest.mark.parametrize("is_heard_first", [True, False])
async def test_a_free_term_that_staff_extend_earns_no_more(shop, is_heard_first):
    await shop.control.configure(zero_value_invoices=False)
    subscription_id = (await shop.open_checkout(price="free-USD")).checkout_id
    await shop.advance_through_term(subscription_id, 1.01)
    if is_heard_first:
        await shop.settle()
    end = (await shop.at_chargebee("subscription", subscription_id))["current_term_end"] + 20 * DAY
    await shop.staff(f"/subscriptions/{subscription_id}/change_term_end", {"term_ends_at": end})
    await shop.poll()
    await shop.settle()
    assert await shop.entries() == [("grant", 10), ("grant", 10)]


async def test_a_free_term_that_is_seen_before_its_invoice_still_earns_once(shop):
    await shop.control.configure(zero_value_invoices=True)
    subscription_id = (await shop.open_checkout(price="free-USD")).checkout_id
    await shop.advance_through_term(subscription_id, 1.01)
    await shop.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    await shop.work()
    await shop.settle()
    assert await shop.balance() == 20


async def test_unreadable_trial_credits_are_a_finding_until_they_are_corrected(shop):
    await shop.control.create_price("odd-USD", trial_days=7, metadata={"credits": 1, "trial_credits": "many"})
    await shop.control.create_customer("user-1")
    await shop.staff(
        "/customers/user-1/subscription_for_items", {"subscription_items[item_price_id][0]": "odd-USD"}
    )
    await shop.settle()
    assert await shop.findings() == ["free_credits_unreadable"]
    await shop.staff("/item_prices/odd-USD", {"metadata": '{"credits": 1, "trial_credits": 7}'})
    await shop.settle()
    assert (await shop.findings(), await shop.balance()) == ([], 7)


async def test_trial_credits_keep_their_expiry_through_a_change(shop):
    metadata = {"credits": 200, "trial_credits": 25, "credits_expire": "period_end"}
    await shop.control.create_price("strict-USD", trial_days=14, metadata=metadata)
    await shop.open_checkout(price="strict-USD", trial=True)
    await change(shop, "pro-USD")
    await shop.settle()
    await shop.advance(15 * DAY)
    await shop.settle()
    assert await shop.balance() == 0


async def test_a_trial_replaces_a_free_plan_but_no_paid_one(shop):
    await shop.open_checkout(price="free-USD")
    assert (outcome(await start_trial(shop)), await shop.balance()) == (DONE, 35)
    assert sorted(it["status"] for it in await shop.listed("subscription")) == ["cancelled", "in_trial"]
    await shop.subscribe("user-2")
    assert (await refused(start_trial(shop, user_id="user-2")))[1] == "already_subscribed"


async def test_an_invoiced_free_term_does_not_earn_again_after_a_move(shop):
    await shop.control.configure(zero_value_invoices=True)
    subscription_id = (await shop.open_checkout(price="free-USD")).checkout_id
    await shop.buy()
    await customers.move(shop, subscription_id)
    await shop.settle()
    assert (await shop.balance(), await shop.balance(customers.NEW)) == (110, 0)


@pytest.mark.parametrize("is_its_id_used_again", [False, True])
async def test_nor_after_its_former_owner_has_been_merged_into_a_third(shop, is_its_id_used_again):
    await shop.control.configure(zero_value_invoices=True)
    subscription_id = (await shop.open_checkout(price="free-USD")).checkout_id
    await shop.buy()
    await customers.move(shop, subscription_id)
    await shop.settle()
    await customers.merge(shop, "user-1", customers.THIRD, events="subscriptions")
    await customers.collect(shop, "user-1")
    if is_its_id_used_again:
        await shop.buy("fourth")
        await customers.merge(shop, "fourth", "user-1")
        await customers.collect(shop, "fourth")
    await shop.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "end_of_term"})
    await shop.settle()
    assert await customers.balances(shop, customers.THIRD, customers.NEW) == (110, 0)
