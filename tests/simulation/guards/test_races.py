"""Each stages the mishap that one guard is there for, and leaves the verdict to the auditor."""

import asyncio
from contextlib import suppress
from dataclasses import replace
from datetime import timedelta

import asyncpg
import pytest

from paidup.dunning import service as dunning
from paidup.infra.errors import RetryLater
from paidup.invoices import cursor
from paidup.jobs.kinds import Queue
from paidup.payments import charges
from paidup.wallet import repository as wallets
from tests.simulation.auditing import audit
from tests.support.renewing import Subscriber
from tests.support.waiting import eventually
from tests.support.world import BANK_TRANSFER


@pytest.fixture
def check_the_books(database_url, sandbox):
    async def check():
        (await audit(database_url, sandbox.url)).check()

    return check


async def held_at_its_answer(world, provider, path, work):
    """Starts `work`, and returns its task once the provider has read what it will answer."""
    await world.control.clear_requests()
    await world.control.add_fault(provider, "hold_reply", method="GET", path=path)
    task = asyncio.create_task(work)

    async def has_asked():
        return any(path in asked for asked in await world.requests(provider, "GET"))

    await eventually(has_asked)
    return task


async def test_a_source_cannot_have_a_second_lot(world):
    invoice_id, _ = await world.buy()
    name = await world.database.fetchrow("SELECT source_kind, source_id, source_part FROM lots")
    assert name["source_id"] == invoice_id
    with pytest.raises(asyncpg.UniqueViolationError):
        await wallets.open_lot(world.database, "user-1", tuple(name), world.clock.now())


async def test_a_paid_invoice_that_is_heard_of_again(world, check_the_books):
    invoice_id, _ = await world.buy()
    await world.control.patch("invoice", invoice_id, {"po_number": "added by staff"})
    await world.settle()
    await check_the_books()


async def test_two_workers_that_both_read_before_either_writes(make_world, check_the_books):
    slow, quick = await make_world(), await make_world()
    await slow.control.configure(paying_paid_invoice="excess")
    invoice_id = await slow.invoice()
    first, second = [await slow.pay(invoice_id, webhook=False) for _ in range(2)]
    stale = await held_at_its_answer(slow, "chargebee", f"/invoices/{invoice_id}", slow.run_saga(first))
    await slow.app.redis.flushall()
    await quick.run_saga(second)
    await slow.control.release_holds()
    with suppress(RetryLater):
        await stale
    await slow.run_saga(first)
    await quick.settle()
    await check_the_books()
    assert await quick.recorded() == [(second, 1000)], "the invoice was paid twice in Chargebee"


async def test_an_event_that_appears_minutes_late(world, check_the_books):
    invoice_id = await world.invoice()
    await world.control.configure(event_delay_seconds=240)
    await world.pay_by_transfer(invoice_id)
    for _ in range(5):
        await world.advance(100)
        await world.settle()
    await check_the_books()


async def test_a_deposed_leader_that_wakes_after_the_cursors_were_set_back(
    make_world, control, check_the_books
):
    """A cut-over in the past sets them back, while the read-only leader is in the middle of its passes."""
    invoice = await control.create_invoice("user-1", "topup-USD")
    await control.advance_clock(60)
    await control.chargebee("POST", f"/invoices/{invoice['id']}/record_payment", BANK_TRANSFER)
    await control.advance_clock(3600)
    watcher = await make_world(read_only=True)
    poller, term = watcher.app.poller, await cursor.begin_term(watcher.database)
    await watcher.advance(600)
    await poller.head_pass(term)
    passes = [
        await held_at_its_answer(watcher, "chargebee", "/events", one_pass(term))
        for one_pass in (poller.head_pass, poller.trailing_pass)
    ]
    writer = await make_world(start_from=watcher.clock.now() - timedelta(hours=2))
    await control.release_holds()
    for one_pass in passes:
        with suppress(cursor.Deposed):
            await one_pass
    await writer.settle()
    await check_the_books()


async def test_a_worker_that_wakes_after_its_job_was_taken_and_asked_for_again(make_world, check_the_books):
    """It has not seen the refund, so it must not be the one to say that the job is done."""
    world = await make_world(lease_seconds=600)
    payment_id = await world.pay(await world.invoice())
    await world.control.flush_webhooks()
    workers = world.app.workers
    claiming = await held_at_its_answer(world, "primer", payment_id, workers.start_due(Queue.PAYMENTS))
    await world.advance(601)
    await workers.rescue()
    await world.control.refund_payment(payment_id, 400)
    await world.control.flush_webhooks()
    await world.control.release_holds()
    await asyncio.gather(*await claiming)
    await world.recover()
    await world.settle()
    await check_the_books()


@pytest.mark.parametrize("status", ["PENDING", "SETTLED"])
async def test_an_invoice_cannot_have_a_second_live_charge(make_world, status):
    world = await make_world(renewals=True)
    await (await Subscriber.owing(world)).plan({"status": status})
    await world.collect()
    [charge] = await charges.of_user(world.database, "user-1")
    with pytest.raises(asyncpg.UniqueViolationError):
        await charges.add(world.database, replace(charge, number=2, idempotency_key="another"))


async def test_a_charge_whose_answer_is_lost_and_that_no_search_shows_yet(make_world, check_the_books):
    world = await make_world(renewals=True)
    await (await Subscriber.owing(world)).plan({"webhook": False})
    await world.control.configure(primer_list_lag_seconds=60)
    await world.control.add_fault("primer", "lost_reply", method="POST", path="/payments")
    await world.collect()
    await dunning.renew_invoice(world.app, (await charges.of_user(world.database, "user-1"))[0].invoice_id)
    for _ in range(2):
        await world.advance(100)
        await world.settle()
    await check_the_books()
