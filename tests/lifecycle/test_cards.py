"""What can happen to a saved card, and amounts too small to charge to one."""

import json

import pytest

from paidup.admin import renewals as renewal_admin
from paidup.infra.audit import Operator
from paidup.payments.declines import Bar, decline_of
from paidup.providers.primer import records
from tests.support.renewing import CHARGE, Subscriber
from tests.support.world import DAY


@pytest.fixture
async def world(make_world):
    return await make_world(renewals=True, dunning_cancels=True)


async def token_of(world):
    [method] = await world.app.primer.saved_methods("user-1")
    return method.token


async def requests_to_charge(world):
    return (await world.requests("primer", "POST")).count(CHARGE["path"])


async def test_a_deleted_card_is_not_charged_and_a_new_one_is(world):
    subscriber = await Subscriber.owing(world)
    await world.control.delete_method(await token_of(world))
    await world.collect()
    assert (await subscriber.charges(), (await subscriber.overdue()).needs_new_method) == ([], True)
    await world.control.save_method("user-1")
    await world.collect(after=DAY)
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 200)


async def test_an_expired_card_is_tried_once_and_its_successor_pays(world):
    subscription_id = await world.subscribe(expires_in_days=0)
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    for days in (0, 3, 6):
        await world.collect(after=days * DAY)
    overdue = await subscriber.overdue()
    assert await subscriber.charges() == ["DECLINED"]
    assert (overdue.decline_reason, overdue.needs_new_method) == ("expired_card", True)
    await world.control.replace_method(await token_of(world))
    await world.collect(after=60)
    assert (await subscriber.charges(), await world.balance()) == (["DECLINED", "SETTLED"], 200)


@pytest.mark.parametrize("keep_token", [True, False])
async def test_a_card_that_was_replaced_during_the_term_pays(world, keep_token):
    subscriber = await Subscriber.owing(world)
    await world.control.replace_method(await token_of(world), keep_token=keep_token)
    await world.collect()
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 200)


@pytest.mark.parametrize("answer", ["failed", "refused"])
async def test_a_few_cents_are_left_to_a_person(world, answer):
    await world.control.configure(minimum_charge=50, too_small_charge=answer)
    subscriber = await Subscriber.owing(world)
    await world.pay_by_transfer(subscriber.invoice_id, amount=970)
    await world.poll()
    for days in (0, 1, 3, 22):
        await world.collect(after=days * DAY)
    assert (await subscriber.standing(), await requests_to_charge(world)) == (
        ("exhausted", "amount_too_small"),
        1,
    )
    assert (await world.findings(), await world.dead_letters()) == (["dunning_exhausted"], [])
    assert (await subscriber.overdue()).amount == 30
    assert (await world.at_chargebee("subscription", subscriber.subscription_id))["status"] == "active"

    await world.pay_by_transfer(subscriber.invoice_id, amount=30)
    following = Subscriber(world, "", await world.raise_renewal(subscriber.subscription_id))
    await world.collect()
    assert (await following.charges(), await world.findings()) == (["SETTLED"], [])


async def test_an_operator_can_have_a_few_cents_tried_again(world):
    subscriber = await Subscriber.owing(world)
    await world.pay_by_transfer(subscriber.invoice_id, amount=970)
    await subscriber.plan({"status": "FAILED"})
    await world.poll()
    await world.collect()
    assert await subscriber.standing() == ("exhausted", "amount_too_small")
    await world.advance(60)
    await renewal_admin.approve(
        world.app, [subscriber.invoice_id], Operator("on-call", "An outage"), apply=True
    )
    await world.collect()
    assert (await subscriber.charges(), await world.balance()) == (["FAILED", "SETTLED"], 200)


async def test_a_few_cents_that_the_bank_declines_end_no_subscription(make_world):
    world = await make_world(renewals=True, dunning_cancels=True, dunning_waits_days="1")
    subscriber = await Subscriber.owing(world)
    await world.pay_by_transfer(subscriber.invoice_id, amount=970)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS", "times": None})
    await world.poll()
    for days in (0, 2):
        await world.collect(after=days * DAY)
    assert await subscriber.standing() == ("exhausted", "retries_used")
    assert (await world.at_chargebee("subscription", subscriber.subscription_id))["status"] == "active"


@pytest.mark.parametrize(
    ("network", "amount", "reason", "bars"),
    [
        ("Visa", 1000, {"paymentMethodResultCode": "57"}, Bar.CARD),
        ("Mastercard", 1000, {"paymentMethodResultCode": "57"}, Bar.NOTHING),
        ("Visa", 1000, {"paymentMethodResultCode": "57", "advisedAction": "RETRY_LATER"}, Bar.NOTHING),
        ("Visa", 1000, {"paymentMethodResultCode": "14", "advisedAction": "UPDATE_DATA"}, Bar.METHOD),
        ("Mastercard", 1000, {"paymentMethodResultCode": "43", "advisedAction": "RETRY_LATER"}, Bar.CARD),
        ("Visa", 1000, {"paymentMethodResultCode": "1A"}, Bar.INVOICE),
        ("Visa", 1000, {"code": "AUTHENTICATION_REQUIRED", "declineType": "SOFT_DECLINE"}, Bar.INVOICE),
        ("Visa", 1000, {"code": "ERROR", "declineType": "HARD_DECLINE"}, Bar.METHOD),
        ("Visa", 30, {"code": "ERROR", "declineType": "HARD_DECLINE"}, Bar.NOTHING),
        ("Visa", 30, {"code": "ERROR", "advisedAction": "STOP_ALL_PAYMENTS"}, Bar.CARD),
        ("Visa", 30, {"code": "EXPIRED_CARD", "declineType": "HARD_DECLINE"}, Bar.METHOD),
    ],
)
def test_what_a_decline_bars(network, amount, reason, bars):
    payment = {"id": "p", "status": "DECLINED", "amount": amount, "currencyCode": "USD"}
    payment |= {"statusReason": reason, "paymentMethod": {"paymentMethodData": {"network": network}}}
    assert decline_of(records.read_details(json.dumps(payment).encode())).bars is bars


def test_a_vault_with_fields_left_out_is_read():
    assert records.read_instruments(b"{}") == []
    [method] = records.read_instruments(b'{"data": [{"token": "t", "deleted": null, "default": null}]}')
    assert (method.token, bool(method.deleted)) == ("t", False)
