"""A PENDING payment holds up a renewal only until its deadline, and nobody pays twice."""

import asyncio

import pytest

from paidup.admin import renewals as renewal_admin
from paidup.admin.renewals import CannotRelease
from paidup.dunning import service as dunning
from paidup.infra.audit import Operator
from tests.support.client import refusal
from tests.support.faults import FAILED_WRITES, fault_id
from tests.support.renewing import Subscriber
from tests.support.waiting import eventually
from tests.support.world import DAY

HOUR = 3600
CANCEL = {"provider": "primer", "method": "POST", "path": "/cancel"}
ASKS_FOR_3DS = {"required_action": "3DS_AUTHENTICATION"}
TIMES_OUT = {"status": "PENDING", "decline": {"type": "GATEWAY_TIMEOUT"}}


@pytest.fixture
async def subscriber(make_world):
    return await Subscriber.owing(await make_world(renewals=True))


async def cancel_requests(world):
    return sum(path.endswith("/cancel") for path in await world.requests("primer", "POST"))


async def pays_in_a_checkout(subscriber, **more):
    world = subscriber.world
    payment_id = await world.pay_checkout(await world.open_checkout(invoice_id=subscriber.invoice_id), **more)
    await world.work()
    return payment_id


async def is_kept_from_paying(subscriber):
    code, _ = await refusal(subscriber.world.open_checkout(invoice_id=subscriber.invoice_id))
    return code == "FAILED_PRECONDITION"


async def has_paid_once(subscriber):
    world = subscriber.world
    await world.collect(after=3 * DAY)
    statuses = [it["status"] for it in await world.control.payments(customer_id="user-1")]
    # The first term's payment, and the renewal's.
    assert [status for status in statuses if status != "CANCELLED"] == ["SETTLED"] * 2
    assert (await world.balance(), await world.findings(), await world.dead_letters()) == (200, [], [])


@pytest.mark.parametrize("action", ["3DS_AUTHENTICATION", "PROCESSOR_3DS", "USE_PRIMER_SDK"])
async def test_a_charge_that_asks_for_the_customer_is_cancelled_at_once(subscriber, action):
    await subscriber.plan({"required_action": action})
    await subscriber.world.collect()
    overdue = await subscriber.overdue()
    assert await subscriber.charges() == ["CANCELLED"]
    assert (overdue.decline_reason, overdue.is_being_charged) == ("authentication_required", False)
    assert overdue.needs_new_method
    await pays_in_a_checkout(subscriber, card="first")
    await has_paid_once(subscriber)


@pytest.mark.parametrize("outcome", [ASKS_FOR_3DS, {"decline": "AUTHENTICATION_REQUIRED"}])
async def test_that_card_is_left_alone_for_this_invoice_only(subscriber, outcome):
    world = subscriber.world
    await subscriber.plan(outcome)
    for days in (0, 3, 6, 8):
        await world.collect(after=days * DAY)
    assert len(await subscriber.charges()) == 1
    following = Subscriber(world, "", await world.raise_renewal(subscriber.subscription_id))
    await world.collect()
    assert (len(await subscriber.charges()), await following.charges()) == (1, ["SETTLED"])


async def test_a_charge_that_times_out_is_cancelled_and_retried(subscriber):
    world = subscriber.world
    await subscriber.plan(TIMES_OUT)
    await world.collect()
    await world.collect(after=25 * 60)
    assert (await subscriber.charges(), await is_kept_from_paying(subscriber)) == (["PENDING"], True)
    await world.collect(after=6 * 60)
    assert (await subscriber.charges(), await subscriber.days_to_next_attempt()) == (["CANCELLED"], 2)
    assert (await subscriber.overdue()).decline_reason == "timed_out"
    await has_paid_once(subscriber)


async def test_a_charge_that_settles_as_it_is_cancelled_is_credited(subscriber):
    world = subscriber.world
    await world.control.configure(cancel_result="settles_first", webhook_mode="drop")
    await subscriber.plan(ASKS_FOR_3DS)
    await world.collect()
    assert (await subscriber.charges(), await world.balance()) == (["SETTLED"], 200)
    await has_paid_once(subscriber)


@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
async def test_whatever_becomes_of_the_request_only_a_reading_frees_the_invoice(subscriber, fault):
    world = subscriber.world
    await subscriber.plan(ASKS_FOR_3DS)
    await world.control.add_fault(**CANCEL, **fault)
    await world.collect()
    if await subscriber.charges() == ["PENDING"]:
        assert (await subscriber.overdue()).is_being_charged
        await refusal(world.open_checkout(invoice_id=subscriber.invoice_id))
    await world.app.redis.flushall()
    await world.recover(180)

    async def is_free():  # The pause after a 429 runs by the real clock.
        await world.collect(after=2)
        return not (await subscriber.overdue()).is_being_charged

    await eventually(is_free)
    assert await subscriber.charges() == ["CANCELLED"]
    assert (await subscriber.overdue()).decline_reason == "authentication_required"
    await pays_in_a_checkout(subscriber)
    await has_paid_once(subscriber)


async def test_a_replica_that_dies_while_cancelling_leaves_it_to_another(make_world, subscriber):
    world = subscriber.world
    await subscriber.plan(ASKS_FOR_3DS)
    await world.control.add_fault(**CANCEL, kind="hold_reply")
    renewing = asyncio.create_task(dunning.renew_invoice(world.app, subscriber.invoice_id))
    await eventually(lambda: cancel_requests(world))
    renewing.cancel()
    await asyncio.gather(renewing, return_exceptions=True)
    await world.control.release_holds()
    await (await make_world(renewals=True)).collect()
    assert (await subscriber.charges(), await cancel_requests(world)) == (["CANCELLED"], 1)
    assert await subscriber.standing() == ("no_method", "declined_for_good")


@pytest.mark.parametrize(("result", "at_first"), [("refused", ["cancel_refused"]), ("unchanged", [])])
async def test_a_cancellation_that_does_not_happen_is_a_finding(subscriber, result, at_first):
    world = subscriber.world
    await world.control.configure(cancel_result=result)
    await subscriber.plan(ASKS_FOR_3DS)
    await world.collect()
    assert await world.findings() == at_first
    for _ in range(16):
        await world.collect(after=61)
    assert (await world.findings(), await cancel_requests(world)) == (["cancel_refused"], 4)
    await world.collect(after=3 * DAY)
    assert (await subscriber.charges(), await is_kept_from_paying(subscriber)) == (["PENDING"], True)

    await world.control.configure(cancel_result="cancelled")
    await world.collect(after=HOUR)
    await pays_in_a_checkout(subscriber)
    await has_paid_once(subscriber)


async def test_a_key_that_may_not_cancel_is_a_finding_that_says_so(subscriber):
    world = subscriber.world
    await world.control.add_fault(**CANCEL, kind="error", status=403, times=None)
    await subscriber.plan(ASKS_FOR_3DS)
    await world.collect()
    assert (await world.findings(), await world.dead_letters()) == (["cancel_refused"], [])
    assert "403" in await world.database.fetchval("SELECT evidence ->> 'last_error' FROM findings")


async def test_an_operator_can_let_the_customer_pay_beside_a_charge_that_cannot_be_cancelled(subscriber):
    world, by = subscriber.world, Operator("on-call", "The processor has no such payment")
    await world.control.configure(cancel_result="refused")
    await subscriber.plan(TIMES_OUT)
    await world.collect()
    with pytest.raises(CannotRelease, match="its charge is pending"):
        await renewal_admin.release(world.app, subscriber.invoice_id, by, apply=True, even_if_received=True)
    await world.collect(after=HOUR)
    with pytest.raises(CannotRelease, match="may yet take money"):
        await renewal_admin.release(world.app, subscriber.invoice_id, by, apply=True)
    await renewal_admin.release(world.app, subscriber.invoice_id, by, apply=True, even_if_received=True)
    await world.collect(after=3 * DAY)
    await pays_in_a_checkout(subscriber)
    assert (await subscriber.charges(), await world.balance()) == (["PENDING"], 200)


async def test_a_bank_debit_is_waited_for_and_becomes_a_finding(make_world):
    world = await make_world(renewals=True)
    subscription_id = await world.subscribe(method_type="BANK_ACCOUNT", status="SETTLED")
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    await subscriber.plan({"status": "PENDING"})
    await world.collect()
    await world.collect(after=9 * DAY)
    assert await world.findings() == []
    await world.collect(after=6 * DAY)
    assert (await world.findings(), await cancel_requests(world)) == (["unsettled_payment"], 0)
    [payment] = await world.control.payments(order_id=subscriber.invoice_id)
    await world.control.set_payment_status(payment["id"], "SETTLED", webhook=False)
    await has_paid_once(subscriber)


async def test_a_payment_that_the_customer_abandoned_is_cancelled_before_ours(subscriber):
    world = subscriber.world
    await world.pay(subscriber.invoice_id, **ASKS_FOR_3DS)
    await world.collect()
    await world.collect(after=55 * 60)
    assert await subscriber.standing() == ("held", "pending_payment")
    await world.collect(after=6 * 60)
    assert await subscriber.charges() == ["CANCELLED", "SETTLED"]
    await has_paid_once(subscriber)


async def test_so_is_one_in_a_checkout(subscriber):
    await pays_in_a_checkout(subscriber, **ASKS_FOR_3DS)
    await subscriber.world.collect(after=2 * HOUR)
    await has_paid_once(subscriber)


async def test_an_abandoned_payment_keeps_nobody_from_trying_again(subscriber):
    await pays_in_a_checkout(subscriber, **ASKS_FOR_3DS)
    await pays_in_a_checkout(subscriber)
    assert await subscriber.world.balance() == 200


async def test_a_customer_who_finishes_as_we_cancel_is_not_charged(subscriber):
    world = subscriber.world
    await world.pay(subscriber.invoice_id, **ASKS_FOR_3DS)
    await world.collect()
    await world.control.configure(cancel_result="settles_first", webhook_mode="drop")
    await world.collect(after=2 * HOUR)
    assert await subscriber.charges() == ["SETTLED"]
    await has_paid_once(subscriber)


@pytest.mark.parametrize(
    ("settings", "method"),
    [({}, "PAYMENT_CARD"), ({"renewals": True}, "BANK_ACCOUNT")],
    ids=["renewals are off", "it is a debit"],
)
async def test_a_customer_s_payment_is_otherwise_left_alone(make_world, settings, method):
    subscriber = await Subscriber.owing(world := await make_world(**settings))
    await world.pay(subscriber.invoice_id, status="PENDING", method_type=method)
    await world.collect()
    await world.collect(after=5 * DAY)
    assert await subscriber.charges() == ["PENDING"]


async def test_a_read_only_replica_cancels_nothing(make_world, subscriber):
    await subscriber.plan(TIMES_OUT)
    await subscriber.world.collect()
    await subscriber.world.advance(HOUR)
    await (await make_world(renewals=True, read_only=True)).collect()
    assert (await subscriber.charges(), await subscriber.world.findings()) == (["PENDING"], [])


async def test_a_payment_of_chargebee_s_own_that_never_ends_is_a_finding(subscriber):
    world = subscriber.world
    link = {"txn_id": "txn_debit", "applied_amount": 1000, "txn_status": "in_progress", "txn_amount": 1000}
    await world.control.patch("invoice", subscriber.invoice_id, {"linked_payments": [link]})
    await world.poll()
    await world.collect(after=13 * DAY)
    assert await world.findings() == []
    await world.collect(after=2 * DAY)
    assert await world.findings() == ["stuck_collection"]
    await world.control.patch("invoice", subscriber.invoice_id, {"linked_payments": []})
    await world.poll()
    await has_paid_once(subscriber)
