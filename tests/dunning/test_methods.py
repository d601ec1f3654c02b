"""Which saved method is charged."""

import pytest

from paidup.invoices import backfill
from tests.support.renewing import Subscriber
from tests.support.world import DAY

SOFT = {"decline": "INSUFFICIENT_FUNDS", "times": None}


async def test_deleting_the_card_in_use_does_not_fall_back_to_the_one_it_replaced(subscriber):
    world = subscriber.world
    [old] = await world.app.primer.saved_methods("user-1")
    await world.pay_checkout(await world.open_checkout(invoice_id=subscriber.invoice_id), card="second")
    await world.work()
    [new] = [it for it in await world.app.primer.saved_methods("user-1") if it.token != old.token]
    await world.control.delete_method(new.token)
    subscriber.invoice_id = await world.raise_renewal(subscriber.subscription_id)
    await world.collect()
    assert (await subscriber.charges(), await subscriber.standing()) == ([], ("no_method", "none_saved"))


async def test_a_card_reported_stolen_in_a_checkout_is_not_charged(subscriber):
    world = subscriber.world
    checkout = await world.open_checkout(invoice_id=subscriber.invoice_id)
    stop = {"code": "LOST_OR_STOLEN_CARD", "advised_action": "STOP_ALL_PAYMENTS"}
    await world.pay_checkout(checkout, card="first", decline=stop)
    await world.work()
    await world.collect(after=DAY + 600)
    assert (await subscriber.charges(), (await subscriber.standing())[0]) == ([], "no_method")


async def test_the_subscriptions_own_card_is_retried_when_a_second_one_is_saved(make_world):
    world = await make_world(renewals=True, dunning_cancels=True)
    subscriber = await Subscriber.owing(world)
    [own] = await world.app.primer.saved_methods("user-1")
    spare = await world.control.save_method("user-1")
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"}, token=own.token)  # Once; then it would pay.
    await subscriber.plan(SOFT, token=spare["token"])
    for days in (0, 0, 2, 5, 7, 7, 1):
        await world.collect(after=days * DAY + 5)
    tries = [
        it["paymentMethod"]["paymentMethodToken"] == own.token
        for it in await world.control.payments(order_id=subscriber.invoice_id)
    ]
    assert (tries.count(True), (await world.usage()).subscription.status) == (2, "active"), tries


async def test_a_renewal_with_a_deleted_card_ends_in_a_finding(make_world):
    world = await make_world(renewals=True, dunning_cancels=True)
    await Subscriber.owing(world)
    [method] = await world.app.primer.saved_methods("user-1")
    await world.control.delete_method(method.token)
    for days, exhausted in ((0, 0), (22, 1), (31, 2), (31, 3)):
        await world.advance(days * DAY + 5)
        await world.settle()
        assert await world.findings() == ["dunning_exhausted"] * exhausted
    assert (await world.usage()).subscription.status == "active", "no decline is to blame"


@pytest.mark.parametrize("backfilled", [False, True])
async def test_a_subscriber_from_before_the_cut_over_is_charged(make_world, control, backfilled):
    made = await control.create_subscription("user-1", "pro-USD", parked=False)
    invoice_id, subscription_id = made["invoice"]["id"], made["subscription"]["id"]
    payment = await control.create_payment(invoice_id, "user-1", 1000, vault=True, webhook=False)
    record = {"transaction[payment_method]": "other", "transaction[reference_number]": payment["id"]}
    await control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", record)
    await control.advance_clock(10 * DAY)
    world = await make_world(renewals=True)
    await world.settle()
    if backfilled:
        await backfill.backfill(world.app, "chargebee")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await world.collect()
    await world.collect(after=120)
    assert await subscriber.charges() == ["SETTLED"], (await subscriber.standing(), await world.findings())


async def test_a_card_that_was_renewed_under_its_token_goes_on_paying(subscriber):
    world = subscriber.world
    await world.control.configure(card_saved_again="same_token")
    await subscriber.plan({"decline": "EXPIRED_CARD"})
    await world.collect()
    await world.advance(60)
    await world.pay_checkout(await world.open_checkout(invoice_id=subscriber.invoice_id), card="first")
    await world.work()
    terms = []
    for _ in range(2):
        subscriber.invoice_id = await world.raise_renewal(subscriber.subscription_id)
        await world.collect()
        terms.append(await subscriber.charges())
    assert terms == [["SETTLED"], ["SETTLED"]], (await subscriber.standing(), await world.findings())


async def test_a_card_replaced_in_the_first_term_is_charged(make_world, control):
    await control.configure(first_payment_token="single_use")
    subscriber = await Subscriber.owing(await make_world(renewals=True))
    [old] = await subscriber.world.app.primer.saved_methods("user-1")
    await control.save_method("user-1")
    await control.delete_method(old.token)
    await subscriber.world.collect()
    assert await subscriber.charges() == ["SETTLED"], await subscriber.standing()


async def test_two_invoices_do_not_both_go_to_a_stolen_card(subscriber):
    world = subscriber.world
    await world.raise_renewal(subscriber.subscription_id)
    await subscriber.plan({"decline": "LOST_OR_STOLEN_CARD", "times": None})
    await world.control.add_fault(
        "primer", "latency", method="POST", path="/payments", seconds=0.5, times=None
    )
    await world.collect()
    assert [it["status"] for it in await world.control.payments()] == ["SETTLED", "DECLINED"]
