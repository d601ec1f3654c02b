"""A write whose outcome is unknown never becomes a second one, with or without Redis and Chargebee's keys.

These pay part of an invoice where they can, because Chargebee would take a second part without complaint.
"""

import asyncio

import pytest

from paidup.infra.errors import RetryLater
from paidup.providers import writes
from tests.support.client import status_of
from tests.support.faults import FAILED_WRITES, fault_id, lose_locks_and_keys
from tests.support.waiting import eventually, request_arrived


@pytest.mark.parametrize("amount", [1000, 400])
@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
async def test_a_failed_write_ends_in_one_record(world, fault, amount):
    await world.control.configure(chargebee_list_lag_seconds=300)
    await world.control.add_fault("chargebee", path="record_payment", **fault)
    payment_id = await world.pay(await world.invoice(), amount)
    await world.work()
    await lose_locks_and_keys(world)
    await world.recover()

    assert await world.recorded() == [(payment_id, amount)]
    assert await world.entries() == ([("grant", 100)] if amount == 1000 else [])
    assert await world.dead_letters() == []
    assert await world.database.fetchval("SELECT count(*) FROM intents WHERE state = 'open'") == 0


async def test_an_error_that_chargebee_replays_is_followed_by_a_new_key(world):
    await world.control.configure(replay_errors=True)
    await world.control.add_fault("chargebee", "error", path="record_payment", status=500)
    await world.buy()
    await world.recover(5)
    assert await world.balance() == 100


@pytest.mark.parametrize("moment", ["hold", "hold_reply"])
async def test_a_worker_that_dies_around_its_write_leaves_one_record(world, moment):
    await world.control.add_fault("chargebee", moment, path="record_payment")
    payment_id = await world.pay(await world.invoice(), 400, webhook=False)
    worker = asyncio.create_task(world.run_saga(payment_id))
    await request_arrived(world, "record_payment")
    worker.cancel()
    await asyncio.wait([worker])
    await world.app.redis.flushall()

    await world.control.send_webhook(payment_id)
    await world.work()
    assert len(await world.requests(method="POST")) == 1, "nobody writes while the first may be on its way"
    await world.control.release_holds()
    await eventually(world.recorded)
    await lose_locks_and_keys(world)
    await world.recover()
    assert await world.recorded() == [(payment_id, 400)]
    assert await world.findings() == ["underpayment"]


@pytest.mark.parametrize("duplicate_in_flight", ["conflict", "wait"])
async def test_a_write_still_running_after_its_hold_is_repeated_only_under_its_own_key(
    make_world, duplicate_in_flight
):
    world = await make_world(provider_timeout_seconds=0.5)
    await world.control.configure(duplicate_in_flight=duplicate_in_flight)
    await world.control.add_fault("chargebee", "hold", path="record_payment")
    payment_id = await world.pay(await world.invoice(), 400)
    await world.work()
    for _ in range(2):
        await world.advance(30)
        await world.work()
    assert len(await world.requests(method="POST")) == 3
    await world.control.release_holds()
    await eventually(world.recorded)
    await world.recover()
    assert await world.recorded() == [(payment_id, 400)]
    assert await world.findings() == ["underpayment"]


async def test_a_worker_that_read_before_another_wrote_is_refused(make_world):
    slow, quick = await make_world(), await make_world()
    invoice_id = await slow.invoice()
    first, second = [await slow.pay(invoice_id, webhook=False) for _ in range(2)]
    await slow.control.configure(paying_paid_invoice="excess")
    await slow.control.add_fault("chargebee", "hold_reply", path=f"/invoices/{invoice_id}", method="GET")
    stale = asyncio.create_task(slow.run_saga(first))
    await request_arrived(slow, "/invoices/")
    await slow.app.redis.flushall()
    assert await quick.run_saga(second)
    await slow.control.release_holds()

    with pytest.raises(RetryLater, match="came first"):
        await stale
    assert await slow.recorded() == [(second, 1000)]


async def test_a_worker_frozen_between_claim_and_write_does_not_write(world, monkeypatch):
    send = writes.Writes.send

    async def send_an_hour_late(*arguments):
        await world.advance(3600)
        return await send(*arguments)

    monkeypatch.setattr(writes.Writes, "send", send_an_hour_late)
    with pytest.raises(RetryLater, match="stale"):
        await world.run_saga(await world.pay(await world.invoice(), webhook=False))
    assert await world.requests(method="POST") == []


async def test_the_poller_seeing_our_write_first_already_knows_of_the_refund(world):
    await world.control.add_fault("chargebee", "hold_reply", path="record_payment")
    payment_id = await world.pay(await world.invoice(), webhook=False)
    await world.control.refund_payment(payment_id, 300, webhook=False)
    worker = asyncio.create_task(world.run_saga(payment_id))
    await eventually(world.recorded)
    await world.poll()
    assert await world.entries() == [("grant", 70)]
    await world.control.release_holds()
    await worker
    assert await world.entries() == [("grant", 70)]


async def test_a_transfer_that_arrives_during_our_write_makes_the_payment_a_duplicate(world):
    await world.control.add_fault("chargebee", "hold", path="record_payment")
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, webhook=False)
    await world.control.refund_payment(payment_id, 300, webhook=False)
    worker = asyncio.create_task(world.run_saga(payment_id))
    await request_arrived(world, "record_payment")
    await world.pay_by_transfer(invoice_id)
    await world.control.release_holds()
    await worker
    assert (await world.balance(), await world.findings()) == (100, ["duplicate_payment"])


async def test_a_refused_date_is_left_out(world):
    await world.control.configure(limit_payment_dates=True)
    payment_id = await world.pay("1", webhook=False)
    await world.advance(3600)
    assert await world.invoice() == "1", "the invoice is younger than its payment"
    assert status_of(await world.submit(payment_id=payment_id)) == "COMPLETED"
    assert len(await world.requests(method="POST")) == 2


async def test_a_write_that_chargebee_keeps_refusing_is_a_finding(world):
    await world.control.add_fault("chargebee", "error", path="record_payment", status=400, times=None)
    _, payment_id = await world.buy()
    assert (await world.state_of(payment_id), await world.findings()) == (
        "needs_review",
        ["recording_refused"],
    )

    await world.control.clear_faults()
    await world.control.send_webhook(payment_id)
    await world.work()
    assert (await world.balance(), await world.findings()) == (100, [])


async def test_twenty_calls_on_two_replicas_with_redis_flushed_record_and_grant_once(make_world):
    worlds = [await make_world(), await make_world()]
    world = worlds[0]
    await world.control.configure(paying_paid_invoice="excess", duplicate_in_flight="execute")
    await world.control.add_fault("chargebee", "latency", seconds=0.05, times=None)
    _, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id, webhook=False)

    calls = asyncio.gather(*(worlds[number % 2].submit(payment_id=payment_id) for number in range(20)))
    while not calls.done():
        await world.app.redis.flushall()
        await asyncio.wait([calls], timeout=0.01)
    for answer in await calls:
        assert status_of(answer) == "PROCESSING" or (status_of(answer), answer.usage.balance) == (
            "COMPLETED",
            100,
        )
    await world.recover()
    await world.settle()
    assert await world.recorded() == [(payment_id, 1000)]
    assert await world.entries() == [("grant", 100)]
    assert (await world.usage()).subscription.status == "active"
    assert await world.findings() == []
