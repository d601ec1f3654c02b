"""Paying a checkout with a saved card."""

import asyncio

import pytest

from paidup.admin import renewals as renewal_admin
from paidup.explain import service as explain_service
from tests.support.cards import add_card, buy_with_card, charged, refused, statuses
from tests.support.client import status_of
from tests.support.faults import FAILED_WRITES, fault_id
from tests.support.reconciling import ON_CALL, gaps, reconcile
from tests.support.renewing import CHARGE, Subscriber
from tests.support.waiting import eventually

UNDER_WAY = ("FAILED_PRECONDITION", "payment_under_way")


@pytest.fixture
async def world(make_world):
    world = await make_world(renewals=True)
    await add_card(world, card="first")
    return world


def outcome(answer):
    return status_of(answer), answer.reason


async def verdicts(world, any_id):
    answer = await explain_service.explain(world.app, any_id)
    return [verdict.outcome for it in answer.explanations for verdict in it.verdicts]


@pytest.mark.parametrize("price", ["topup-USD", "pro-USD"])
async def test_the_credits_are_there_when_the_call_answers(world, price):
    card = await add_card(world)
    answer = await buy_with_card(world, card=card.id, item_price_id=price)
    assert (outcome(answer), answer.client_token, await world.balance()) == (("COMPLETED", ""), "", 100)
    assert await buy_with_card(world, card=card.id, item_price_id=price) == answer
    await world.recover()
    await world.settle()
    [payment] = await world.control.payments()
    assert (payment["orderId"], payment["paymentMethod"]["paymentType"]) == (answer.checkout_id, "ECOMMERCE")
    assert await charged(world) == [("SETTLED", card.last4)]
    assert (await world.balance(), await world.findings(), await world.dead_letters()) == (100, [], [])


async def test_a_plan_renews_on_the_saved_card_that_bought_it(world):
    await add_card(world)
    answer = await buy_with_card(world, item_price_id="pro-USD")
    await world.raise_renewal(answer.checkout_id)
    await world.collect()
    first, second = await charged(world)
    assert (first, await world.balance()) == (second, 200)


async def test_one_key_on_several_replicas_charges_once(world, make_world):
    other = await make_world()
    answers = await asyncio.gather(*(buy_with_card(replica) for replica in (world, other) * 3))
    await world.work()
    assert len({answer.checkout_id for answer in answers}) == 1
    assert (await statuses(world), await world.balance()) == (["SETTLED"], 100)
    assert await refused(world.open_checkout(price="topup-USD", key="key")) == (
        "ALREADY_EXISTS",
        "key_reused",
    )


@pytest.mark.parametrize(
    ("planned", "reason", "status"),
    [
        ({"decline": "INSUFFICIENT_FUNDS"}, "insufficient_funds", "DECLINED"),
        ({"decline": "LOST_OR_STOLEN_CARD"}, "declined", "DECLINED"),
        ({"required_action": "3DS_AUTHENTICATION"}, "authentication_required", "CANCELLED"),
    ],
)
async def test_a_decline_makes_nothing_and_is_not_retried(world, planned, reason, status):
    await world.control.plan_charges("user-1", [planned])
    answer = await buy_with_card(world, item_price_id="pro-USD")
    await world.recover(7200)
    repeats = [
        await buy_with_card(world, item_price_id="pro-USD"),
        await world.submit(invoice_id=answer.checkout_id),
    ]
    assert {outcome(it) for it in (answer, *repeats)} == {("DECLINED", reason)}
    assert (await statuses(world), await world.listed("subscription")) == ([status], [])
    assert await verdicts(world, answer.checkout_id) == ["declined"]
    await world.subscribe()
    assert await world.balance() == 100


async def test_a_card_that_is_not_the_users_or_is_blocked_is_refused(world):
    theirs = await add_card(world, "user-2")
    assert await refused(buy_with_card(world, card=theirs.id)) == ("NOT_FOUND", "not_found")
    assert await refused(buy_with_card(world, user_id="user-3")) == (
        "FAILED_PRECONDITION",
        "no_payment_method",
    )
    assert await refused(buy_with_card(world, card="\n")) == ("INVALID_ARGUMENT", "invalid_argument")
    await world.control.plan_charges("user-1", [{"decline": "LOST_OR_STOLEN_CARD"}])
    await buy_with_card(world)
    await add_card(world, card="first")
    assert await refused(buy_with_card(world, "again")) == ("FAILED_PRECONDITION", "payment_method_blocked")
    assert await statuses(world) == ["DECLINED"]


async def test_declines_count_towards_the_limit(world):
    await world.control.plan_charges("user-1", [{"decline": "DO_NOT_HONOR", "times": None}])
    for key in "abc":
        await buy_with_card(world, key)
    assert await refused(buy_with_card(world, "d")) == ("RESOURCE_EXHAUSTED", "too_many_checkouts")


@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
async def test_a_failed_request_ends_as_one_payment_or_none(world, fault):
    await world.control.configure(primer_list_lag_seconds=60, webhook_mode="drop")
    await world.control.add_fault(**CHARGE, **fault)
    first = await buy_with_card(world)
    for seconds in (100, 100):
        await world.recover(seconds)
    found = (
        outcome(first),
        outcome(await buy_with_card(world)),
        await statuses(world),
        await world.balance(),
    )
    if fault.get("status") == 429:
        assert found == (("DECLINED", "not_charged"), ("DECLINED", "not_charged"), [], 0)
    else:
        assert found == (("PENDING", "no_payment_found"), ("COMPLETED", ""), ["SETTLED"], 100)


async def test_a_slow_charge_is_answered_in_time_and_goes_on(world):
    await world.control.add_fault(**CHARGE, kind="hold")
    assert status_of(await buy_with_card(world, item_price_id="topup-USD", timeout=3)) == "PENDING"
    await world.control.release_holds()
    await eventually(lambda: world.has_balance(100))


async def test_an_unknown_outcome_becomes_a_finding_that_an_operator_releases(world):
    await world.control.add_fault(**CHARGE, kind="lost_request")
    checkout_id = (await buy_with_card(world, item_price_id="pro-USD")).checkout_id
    assert await verdicts(world, checkout_id) == ["pending"]
    await world.recover(7200)
    assert gaps(await reconcile(world)) == []
    assert await world.findings() == ["charge_unknown"]
    assert await verdicts(world, checkout_id) == await verdicts(world, "user-1") == ["charge_unknown"]
    assert await refused(world.open_checkout()) == UNDER_WAY
    await renewal_admin.release(world.app, checkout_id, ON_CALL, apply=True)
    await world.work()
    assert outcome(await world.submit(invoice_id=checkout_id)) == ("DECLINED", "not_charged")
    await world.subscribe()
    assert (await world.findings(), await statuses(world)) == ([], ["SETTLED"])


async def test_dunning_and_other_checkouts_wait_for_an_invoices_charge(world):
    subscriber = await Subscriber.owing(world)
    earlier = await world.open_checkout(invoice_id=subscriber.invoice_id)
    await world.control.add_fault(**CHARGE, kind="lost_request")
    answer = await buy_with_card(world, invoice_id=subscriber.invoice_id)
    assert "amount" not in await world.control.client_session(earlier.client_token)
    await world.collect(after=7200)
    assert (await subscriber.standing(), await subscriber.charges()) == (("held", "other_payment"), [])
    assert (await subscriber.overdue()).is_being_charged
    assert await refused(world.open_checkout(invoice_id=subscriber.invoice_id)) == UNDER_WAY
    assert await refused(buy_with_card(world, "other", invoice_id=subscriber.invoice_id)) == UNDER_WAY
    await renewal_admin.release(world.app, answer.checkout_id, ON_CALL, apply=True)
    await world.collect()
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 200)


async def test_an_invoice_is_paid_in_one_call(world):
    subscriber = await Subscriber.owing(world)
    assert outcome(await buy_with_card(world, invoice_id=subscriber.invoice_id)) == ("COMPLETED", "")
    await world.collect(after=3600)
    assert (await statuses(world), await world.balance()) == (["SETTLED"] * 2, 200)


async def test_a_lost_request_is_not_sent_again_once_the_invoice_is_paid(world):
    invoice_id = await world.invoice()
    await world.control.add_fault(**CHARGE, kind="lost_request")
    await buy_with_card(world, invoice_id=invoice_id)
    await world.pay_by_transfer(invoice_id)
    await world.poll()
    await world.recover(200)
    assert (await statuses(world), await world.balance()) == ([], 100)


def upgrade(world, key, **fields):
    return world.call(
        "ChangeSubscription", user_id="user-1", item_price_id="max-USD", idempotency_key=key, **fields
    )


async def test_an_upgrade_is_applied_only_once_the_card_has_paid(world):
    await world.subscribe(card="first")
    await world.control.plan_charges("user-1", [{"decline": "DO_NOT_HONOR"}])
    declined = await upgrade(world, "a", payment_method_id="default")
    assert (status_of(declined), declined.usage.subscription.item_price_id) == ("DECLINED", "pro-USD")
    paid = await upgrade(world, "b", payment_method_id="default")
    assert (status_of(paid), paid.usage.subscription.item_price_id) == ("COMPLETED", "max-USD")
    assert paid.usage.balance in (299, 300)


async def test_dunning_and_other_changes_wait_for_a_changes_charge(world):
    subscription_id = await world.subscribe(card="first")
    await world.control.add_fault(**CHARGE, kind="lost_request")
    await upgrade(world, "a", payment_method_id="default")
    assert await refused(upgrade(world, "b")) == ("FAILED_PRECONDITION", "change_under_way")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await world.collect()
    assert (await subscriber.standing(), await subscriber.charges()) == (("held", "other_payment"), [])
