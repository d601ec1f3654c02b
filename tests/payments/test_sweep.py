import json
from datetime import timedelta

import pytest

from paidup.payments import sweep
from tests.support.world import DAY


@pytest.mark.parametrize("order", ["newest_first", "oldest_first"])
async def test_every_payment_whose_webhook_was_lost_is_found(world, order):
    await world.control.configure(primer_list_order=order, primer_last_cursor="null")
    await world.control.create_purchases("topup-USD", 120, customers=10)
    await sweep.sweep(world.app)
    await world.work()
    await world.recover()
    assert await world.database.fetchval("SELECT sum(balance) FROM wallets") == 12_000

    await world.control.clear_requests()
    await sweep.sweep(world.app)
    await world.work()
    assert set(await world.requests("primer")) == {"/payments"}, "a second sweep fetches nothing again"


async def test_a_payment_that_is_listed_late_is_found(world):
    await world.control.configure(primer_list_lag_seconds=60)
    await world.pay(await world.invoice(), webhook=False)
    for expected in (0, 0, 100):
        await sweep.sweep(world.app)
        await world.work()
        assert await world.balance() == expected
        await world.advance(35)


async def test_the_sweep_catches_up_after_days_and_begins_at_the_cut_over(control, make_world):
    await control.create_payment(
        (await control.create_invoice("user-1", "topup-USD"))["id"], "user-1", 1000, webhook=False
    )
    await control.advance_clock(3600)
    world = await make_world()
    for _ in range(3):
        await world.advance(DAY + 3600)
        await world.pay(await world.invoice(), webhook=False)
    await sweep.sweep(world.app)
    await world.work()
    assert await world.balance() == 300


async def test_our_clock_being_ahead_loses_no_payment(world):
    world.clock.offset += timedelta(days=3)
    await sweep.sweep(world.app)
    await world.pay(await world.invoice(), webhook=False)
    await sweep.sweep(world.app)
    await world.work()
    assert await world.balance() == 100


async def test_an_unreadable_row_is_a_dead_letter_and_the_rest_go_on(world):
    payment_id = await world.pay(await world.invoice(), webhook=False)
    page = json.dumps({"data": [{"id": "odd", "status": 7}, {"id": payment_id, "status": "SETTLED"}]})
    await world.control.add_fault("primer", "garbage", body=page, times=2)
    for _ in range(2):
        await sweep.sweep(world.app)
    await world.work()
    assert (await world.balance(), await world.dead_letters()) == (100, [("advance_payment", "odd", "fatal")])
