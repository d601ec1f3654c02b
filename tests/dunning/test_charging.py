"""A renewal is charged when it falls due, and never a second time."""

import asyncio

import pytest

from paidup.dunning import repository as renewal_repository
from paidup.dunning import service as dunning
from tests.support.client import refusal
from tests.support.faults import fault_id
from tests.support.reconciling import gaps, reconcile
from tests.support.renewing import CHARGE, Subscriber
from tests.support.waiting import eventually, request_arrived
from tests.support.world import DAY


async def requests_to_charge(world):
    return (await world.requests("primer", "POST")).count("/payments")


@pytest.mark.parametrize("token", ["vaulted", "single_use"])
async def test_each_term_is_charged_once_and_credited(make_world, control, token):
    await control.configure(first_payment_token=token, webhook_mode="drop")
    world = await make_world(renewals=True)
    checkout = await world.open_checkout()
    await world.submit(payment_id=await world.pay_checkout(checkout))
    for term in (2, 3, 4):
        await world.raise_renewal(checkout.checkout_id)
        await world.collect()
        usage = await world.usage()
        assert (usage.balance, list(usage.overdue)) == (100 * term, [])
        await world.collect(after=DAY)
    assert len(await control.payments()) == len(await world.recorded()) == 4
    assert gaps(await reconcile(world)) == []


async def test_nothing_is_charged_while_off_and_what_is_older_waits_for_an_operator(make_world):
    subscriber = await Subscriber.owing(await make_world())
    await subscriber.world.collect()
    assert (await subscriber.standing(), (await subscriber.overdue()).amount) == (("off", ""), 1000)

    world = await make_world(renewals=True)
    await world.collect(after=60)
    assert (await subscriber.standing(), await subscriber.charges()) == (
        ("needs_approval", "before_renewals"),
        [],
    )
    await renewal_repository.approve(world.database, subscriber.invoice_id, world.clock.now())
    await world.work()
    assert await world.balance() == 200


async def test_it_waits_for_the_due_date(make_world, control):
    world = await make_world(renewals=True)
    subscriber = await Subscriber.owing(world)
    await control.patch("invoice", subscriber.invoice_id, {"due_date": int(await control.now()) + 5 * DAY})
    await world.poll()
    await world.collect(after=5 * DAY - 60)
    assert (await subscriber.charges(), list((await world.usage()).overdue)) == ([], [])
    await world.collect(after=120)
    assert await subscriber.charges() == ["SETTLED"]


async def test_it_charges_what_is_due_at_that_moment(subscriber):
    await subscriber.world.pay_by_transfer(subscriber.invoice_id, amount=300)
    await subscriber.world.collect()
    [payment] = await subscriber.world.control.payments(order_id=subscriber.invoice_id)
    assert (payment["amount"], await subscriber.world.balance()) == (700, 200)


async def test_a_subscription_that_was_paid_another_way_is_not_charged_to_an_older_or_newer_card(make_world):
    world = await make_world(renewals=True)
    await world.control.save_method("user-1")
    subscription_id, first_invoice = await world.checkout(parked=False)
    await world.pay_by_transfer(first_invoice)
    await world.control.save_method("user-1")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await world.collect()
    assert (await subscriber.standing(), await world.control.payments()) == (("no_method", "none_saved"), [])


async def test_first_invoices_and_top_ups_are_never_charged(subscriber):
    world = subscriber.world
    await world.invoice()
    await world.checkout(price="max-USD")
    await world.checkout(price="max-USD", parked=False)
    await world.settle()
    overdue = sorted(it.billing_reason for it in (await world.usage()).overdue)
    assert await requests_to_charge(world) == 1
    assert overdue == ["purchase", "subscription_create", "subscription_create"]


async def test_a_deleted_method_is_not_charged(subscriber):
    [method] = await subscriber.world.app.primer.saved_methods("user-1")
    await subscriber.world.control.delete_method(method.token)
    await subscriber.world.collect()
    assert (await requests_to_charge(subscriber.world), (await subscriber.overdue()).needs_new_method) == (
        0,
        True,
    )


@pytest.mark.parametrize("names_payment", [True, False])
@pytest.mark.parametrize(
    "fault",
    [
        {"kind": "lost_reply"},
        {"kind": "lost_request"},
        {"kind": "error_after_commit", "status": 500},
        {"kind": "error", "status": 504},
        {"kind": "error", "status": 429},
        {"kind": "garbage", "body": "<html>"},
    ],
    ids=fault_id,
)
async def test_a_lost_answer_is_looked_up_and_never_charged_again(subscriber, fault, names_payment):
    world = subscriber.world
    await world.control.configure(
        webhook_mode="drop", primer_list_lag_seconds=600, primer_repeated_key_names_payment=names_payment
    )
    await world.control.add_fault(**CHARGE, **fault)
    for wait in (0, 60, 200, 200, 200, 2 * DAY):
        await world.app.redis.flushall()
        await world.recover(wait)
        await world.collect()
        assert len(await subscriber.charges()) <= 1
    assert (await subscriber.charges(), await world.balance(), await world.findings()) == (
        ["SETTLED"],
        200,
        [],
    )


async def test_an_outcome_that_stays_unknown_is_a_finding_and_blocks_all_else(subscriber):
    world = subscriber.world
    await world.control.configure(webhook_mode="drop", primer_list_lag_seconds=10 * DAY)
    await world.control.add_fault(**CHARGE, kind="lost_reply")
    await world.collect()
    await world.control.forget_idempotency_keys()
    await world.control.save_method("user-1")
    for wait in (7200, 3 * DAY):
        await world.collect(after=wait)
        assert (await requests_to_charge(world), await world.findings()) == (1, ["charge_unknown"])
        assert (await subscriber.overdue()).is_being_charged
        assert (await refusal(world.open_checkout(invoice_id=subscriber.invoice_id)))[
            0
        ] == "FAILED_PRECONDITION"
    await world.collect(after=8 * DAY)
    assert (await subscriber.charges(), await world.balance(), await world.findings()) == (
        ["SETTLED"],
        200,
        [],
    )


async def test_a_pending_charge_blocks_all_else_until_it_settles(subscriber):
    world = subscriber.world
    await subscriber.plan({"status": "PENDING"})
    await world.collect()
    await world.collect(after=25 * 60)
    assert (await refusal(world.open_checkout(invoice_id=subscriber.invoice_id)))[0] == "FAILED_PRECONDITION"
    [payment] = await world.control.payments(order_id=subscriber.invoice_id)
    await world.control.set_payment_status(payment["id"], "SETTLED", webhook=False)
    await world.collect()
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 200)


async def test_a_charge_that_cannot_be_recorded_is_not_made_again(subscriber):
    world = subscriber.world
    await world.control.add_fault("chargebee", "error", path="record_payment", status=400, times=None)
    for wait in (0, 60, 3 * DAY):
        await world.collect(after=wait)
    assert (await subscriber.charges(), await world.findings()) == (["SETTLED"], ["recording_refused"])


async def test_workers_that_race_make_one_charge(make_world, subscriber):
    worlds = [subscriber.world, await make_world(renewals=True)]
    await asyncio.gather(*(dunning.renew_invoice(world.app, subscriber.invoice_id) for world in worlds * 4))
    await subscriber.world.work()
    assert (await requests_to_charge(subscriber.world), await subscriber.world.balance()) == (1, 200)


async def test_a_checkout_opened_while_we_look_wins(subscriber):
    world = subscriber.world
    await world.control.clear_requests()
    await world.control.add_fault("chargebee", "hold_reply", path="/subscriptions/")
    sweep = asyncio.create_task(world.collect())
    await request_arrived(world, "/subscriptions/")
    await world.open_checkout(invoice_id=subscriber.invoice_id)
    await world.control.release_holds()
    await sweep
    assert (await subscriber.standing(), await subscriber.charges()) == (("held", "open_checkout"), [])
    await world.collect(after=DAY + 600)
    assert await subscriber.charges() == ["SETTLED"]


async def test_a_payment_in_a_checkout_counts_though_no_webhook_came(subscriber):
    world = subscriber.world
    await world.pay_checkout(await world.open_checkout(invoice_id=subscriber.invoice_id), webhook=False)
    await world.collect(after=DAY + 600)
    assert (await subscriber.charges(), await world.balance()) == ([], 200)


@pytest.mark.parametrize("status", ["PENDING", "AUTHORIZED", "SETTLING", "SETTLED"])
async def test_someone_elses_payment_counts_as_an_attempt(subscriber, status):
    world = subscriber.world
    await world.pay(subscriber.invoice_id, status=status, webhook=False)
    await world.collect()
    await world.collect(after=55 * 60 if status == "PENDING" else 3 * DAY)
    assert await requests_to_charge(world) == 0


async def test_once_that_payment_has_failed_ours_is_made(subscriber):
    payment_id = await subscriber.world.pay(subscriber.invoice_id, status="PENDING")
    await subscriber.world.collect()
    await subscriber.world.control.set_payment_status(payment_id, "FAILED")
    await subscriber.world.work()
    assert await subscriber.charges() == ["FAILED", "SETTLED"]


async def test_a_read_only_replica_charges_nothing(make_world, subscriber):
    await (await make_world(renewals=True, read_only=True)).collect()
    assert await subscriber.charges() == []
    await subscriber.world.collect()
    assert await subscriber.charges() == ["SETTLED"]


@pytest.mark.parametrize(
    ("answer", "then", "standing"),
    [
        ("SETTLED", ["SETTLED"], ("closed", "paid")),
        ("DECLINED", [], ("no_method", "declined_for_good")),
    ],
)
async def test_a_second_invoice_is_held_until_the_first_one_s_charge_is_answered(
    subscriber, answer, then, standing
):
    world, subscription_id = subscriber.world, subscriber.subscription_id
    second = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    if answer == "DECLINED":
        await subscriber.plan({"decline": "LOST_OR_STOLEN_CARD"})
    await world.control.add_fault(**CHARGE, kind="hold")
    charging = asyncio.create_task(dunning.renew_invoice(world.app, subscriber.invoice_id))
    await eventually(lambda: requests_to_charge(world))
    await dunning.renew_invoice(world.app, second.invoice_id)
    assert (await second.standing(), await requests_to_charge(world)) == (("held", "other_charge"), 1)

    await world.control.release_holds()
    await charging
    await world.collect()
    await world.collect()
    assert await subscriber.charges() == [answer]
    assert (await second.charges(), await second.standing()) == (then, standing)
