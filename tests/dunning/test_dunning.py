"""After a decline: when to try again, and when to stop."""

import pytest

from paidup.dunning import repository as renewal_repository
from tests.support.reconciling import gaps, reconcile
from tests.support.renewing import Subscriber
from tests.support.world import DAY

SOFT = {"decline": "INSUFFICIENT_FUNDS"}
ALWAYS = {"times": None}


@pytest.mark.parametrize("webhooks", ["duplicate", "drop"])
@pytest.mark.parametrize("cancels", [False, True])
async def test_four_retries_at_their_times_and_then_a_finding(make_world, webhooks, cancels):
    world = await make_world(renewals=True, dunning_cancels=cancels)
    subscriber = await Subscriber.owing(world)
    await world.control.configure(webhook_mode=webhooks)
    await subscriber.plan(SOFT | ALWAYS)
    await world.collect()
    for tries, days in enumerate((2, 5, 7, 7), 1):
        assert await subscriber.days_to_next_attempt() == days
        assert (await subscriber.overdue()).decline_reason == "insufficient_funds"
        await world.collect(after=days * DAY - 120)
        assert (await subscriber.charges(), await world.findings()) == (["DECLINED"] * tries, [])
        await world.collect(after=180)
    await world.collect(after=5 * DAY)
    assert (await subscriber.charges(), await world.findings()) == (["DECLINED"] * 5, ["dunning_exhausted"])
    usage = await world.usage()
    assert (usage.balance, usage.subscription.status) == (100, "cancelled" if cancels else "active")
    assert await subscriber.days_to_next_attempt() is None
    assert gaps(await reconcile(world)) == []

    await world.pay_by_transfer(subscriber.invoice_id)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (200, [])


async def test_a_retry_that_works_gives_the_credits(make_world):
    subscriber = await Subscriber.owing(await make_world(renewals=True, dunning_waits_days="0.5"))
    await subscriber.plan(SOFT)
    await subscriber.world.collect()
    await subscriber.world.collect(after=DAY / 2 + 5)
    usage = await subscriber.world.usage()
    assert (usage.balance, list(usage.overdue)) == (200, [])


@pytest.mark.parametrize("webhook", [True, False])
async def test_a_pending_charge_that_fails_has_one_schedule_however_we_hear(subscriber, webhook):
    world = subscriber.world
    await subscriber.plan({"status": "PENDING"})
    await world.collect()
    await world.advance(DAY)
    [payment] = await world.control.payments(order_id=subscriber.invoice_id)
    await world.control.set_payment_status(payment["id"], "DECLINED", webhook=webhook)
    await world.work()
    await world.collect(after=DAY / 2)
    assert await subscriber.days_to_next_attempt() == 1.5


@pytest.mark.parametrize(
    "decline",
    [
        "LOST_OR_STOLEN_CARD",
        "EXPIRED_CARD",
        {"code": "DO_NOT_HONOR", "advice_code": "03"},
        {"code": "DO_NOT_HONOR", "advice_code": "21"},
        {"code": "DO_NOT_HONOR", "advised_action": "DO_NOT_RETRY"},
    ],
    ids=str,
)
async def test_after_a_hard_decline_only_a_new_method_is_tried(subscriber, decline):
    world = subscriber.world
    await subscriber.plan({"decline": decline})
    await world.collect()
    await world.collect(after=10 * DAY)
    assert (await subscriber.charges(), (await subscriber.overdue()).needs_new_method) == (["DECLINED"], True)
    await world.control.save_method("user-1")
    await world.collect()
    assert (await subscriber.charges(), await world.balance()) == (["DECLINED", "SETTLED"], 200)


async def test_a_stolen_card_is_not_tried_for_the_next_term_or_under_a_new_token(subscriber):
    world = subscriber.world
    await subscriber.plan({"decline": "LOST_OR_STOLEN_CARD"})
    await world.collect()
    await world.advance(60)
    await world.control.save_method("user-1", card="first")
    await world.raise_renewal(subscriber.subscription_id)
    await world.collect()
    assert len(await world.control.payments()) == 2
    assert await world.findings() == ["dunning_exhausted"]


async def test_a_new_method_does_not_wait_for_the_retry(subscriber):
    await subscriber.plan(SOFT)
    await subscriber.world.collect()
    await subscriber.world.advance(60)
    method = await subscriber.world.control.save_method("user-1")
    await subscriber.world.collect()
    paid = (await subscriber.world.control.payments())[-1]
    assert (paid["status"], paid["paymentMethod"]["paymentMethodToken"]) == ("SETTLED", method["token"])


async def test_the_networks_advice_lengthens_a_wait(subscriber):
    await subscriber.plan({"decline": {"code": "INSUFFICIENT_FUNDS", "advice_code": "29"}})
    await subscriber.world.collect()
    assert await subscriber.days_to_next_attempt() == 8


async def test_short_waits_stay_within_the_networks_limits(make_world):
    subscriber = await Subscriber.owing(await make_world(renewals=True, dunning_waits_days=[0.01] * 14))
    await subscriber.plan(SOFT | ALWAYS)
    for _ in range(14):
        await subscriber.world.collect(after=900)
    assert len(await subscriber.charges()) == 10


STOPS = {
    "cancelled": lambda it: it.world.staff(f"/subscriptions/{it.subscription_id}/cancel_for_items"),
    "ending": lambda it: it.world.staff(
        f"/subscriptions/{it.subscription_id}/cancel_for_items", {"cancel_option": "end_of_term"}
    ),
    "paused": lambda it: it.world.staff(
        f"/subscriptions/{it.subscription_id}/pause", {"pause_option": "immediately"}
    ),
    "voided": lambda it: it.world.staff(f"/invoices/{it.invoice_id}/void"),
    "paid": lambda it: it.world.pay_by_transfer(it.invoice_id),
}


@pytest.mark.parametrize("stop", STOPS)
async def test_no_retry_follows_what_the_poller_has_not_seen(subscriber, stop):
    await subscriber.plan(SOFT)
    await subscriber.world.collect()
    await STOPS[stop](subscriber)
    await subscriber.world.collect(after=3 * DAY)
    assert await subscriber.charges() == ["DECLINED"]
    assert (await subscriber.standing())[0] == ("closed" if stop in ("voided", "paid") else "stopped")


async def test_reactivating_does_not_revive_an_old_debt(subscriber):
    world = subscriber.world
    await subscriber.plan(SOFT)
    await world.collect()
    await world.staff(f"/subscriptions/{subscriber.subscription_id}/cancel_for_items")
    await world.advance(DAY)
    await world.change_plan(subscriber.subscription_id, "max-USD")
    await world.collect(after=2 * DAY)
    assert (await subscriber.standing(), await subscriber.charges()) == (
        ("needs_approval", "was_cancelled"),
        ["DECLINED"],
    )


async def test_another_card_pays_through_checkout_and_takes_over(subscriber):
    world = subscriber.world
    [old] = await world.app.primer.saved_methods("user-1")
    await subscriber.plan(SOFT | ALWAYS, token=old.token)
    await world.collect()
    overdue = await subscriber.overdue()
    assert (overdue.subscription_id, overdue.currency_code) == (subscriber.subscription_id, "USD")
    await world.pay_checkout(await world.open_checkout(invoice_id=overdue.invoice_id), card="second")
    await world.work()
    usage = await world.usage()
    assert (usage.balance, list(usage.overdue)) == (200, [])

    await world.raise_renewal(subscriber.subscription_id)
    await world.collect()
    statuses = [payment["status"] for payment in await world.control.payments()]
    assert (await world.balance(), statuses) == (300, ["SETTLED", "DECLINED", "SETTLED", "SETTLED"])


async def test_an_operators_approval_starts_the_retries_anew(make_world):
    world = await make_world(renewals=True, dunning_waits_days="1")
    subscriber = await Subscriber.owing(world)
    await subscriber.plan(SOFT | {"times": 3})
    for wait in (0, DAY + 5, DAY):
        await world.collect(after=wait)
    assert await subscriber.standing() == ("exhausted", "retries_used")
    await renewal_repository.approve(world.database, subscriber.invoice_id, world.clock.now())
    await world.collect(after=2)
    assert (await subscriber.days_to_next_attempt(), await world.findings()) == (1, [])


@pytest.mark.parametrize("body", ["<html>", '{"subscription": 7}'])
async def test_a_cancellation_whose_answer_cannot_be_read_is_tried_again(make_world, body):
    world = await make_world(renewals=True, dunning_cancels=True, dunning_waits_days=(1,))
    subscriber = await Subscriber.owing(world)
    await subscriber.plan(SOFT | ALWAYS)
    await world.collect()
    await world.control.add_fault("chargebee", "garbage", path="cancel_for_items", body=body, times=None)
    await world.collect(after=DAY + 60)
    await world.recover()
    assert ((await world.usage()).subscription.status, await world.dead_letters()) == ("cancelled", [])


async def test_a_declined_upgrade_does_not_cancel_a_year_that_was_paid_for(make_world):
    world = await make_world(renewals=True, dunning_cancels=True)
    await world.control.create_price("year-USD", price=12000, credits=1200, period_unit="year")
    await world.control.configure(quantity_change="difference")
    subscription_id = await world.subscribe(price="year-USD")
    await world.advance(10 * DAY)
    await world.control.plan_charges("user-1", [SOFT | ALWAYS])
    await world.change_plan(subscription_id, "year-USD", quantity=2)
    await world.poll()
    for days in (0, 2, 5, 7, 7):
        await world.collect(after=days * DAY + 5)
    assert await world.findings() == ["dunning_exhausted"]
    assert (await world.usage()).subscription.status == "active"


async def test_the_invoice_of_a_reactivation_is_charged(make_world):
    """Its event is applied before the subscription's, and a sweep comes between."""
    world = await make_world(renewals=True)
    subscription_id = await world.subscribe()
    await world.advance(5 * DAY)
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "immediately"})
    await world.poll()
    await world.advance(40 * DAY)
    await world.poll()
    invoice = (await world.change_plan(subscription_id, "max-USD"))["invoice"]
    await world.hear({"content": {"invoice": invoice}})
    await world.collect()
    await world.advance(5)
    await world.settle()
    await world.collect(after=120)
    subscriber = Subscriber(world, subscription_id, invoice["id"])
    assert await subscriber.charges() == ["SETTLED"], await subscriber.standing()


@pytest.mark.parametrize("status", ["OPEN", "LOST"])
async def test_after_a_dispute_the_next_charge_needs_approval(make_world, status):
    world = await make_world(renewals=True)
    subscription_id = await world.subscribe()
    await world.control.send_dispute((await world.control.payments())[0]["id"], status=status)
    await world.settle()
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await world.collect()
    assert (await subscriber.charges(), await subscriber.standing()) == ([], ("needs_approval", "disputed"))
    await renewal_repository.approve(world.database, subscriber.invoice_id, world.clock.now())
    await world.work()
    await world.raise_renewal(subscription_id)
    await world.collect()
    assert await world.balance() == 200


async def test_the_payer_is_not_told_that_a_card_is_known_to_be_stolen(subscriber):
    await subscriber.plan({"decline": "LOST_OR_STOLEN_CARD"})
    await subscriber.world.collect()
    assert (await subscriber.overdue()).decline_reason == "declined"
