import pytest

from paidup.jobs.retry import MAX_BACKOFF_SECONDS
from paidup.payments import sweep


@pytest.mark.parametrize(
    ("path", "dies"), [("/invoices/1", True), (None, False)], ids=["singled out", "whole site"]
)
async def test_only_a_job_that_is_refused_while_others_are_served_dies_throttled(world, path, dies):
    invoice_id = await world.invoice()
    await world.control.add_fault("chargebee", "error", path=path, status=429, retry_after=1, times=None)
    payment_id, began = await world.pay(invoice_id), world.clock.now()
    for _ in range(90):
        await world.app.redis.flushall()  # The pause runs on real time.
        if dies:
            await world.read_events()
        await world.work()
        if await world.dead_letters():
            break
        await world.advance(MAX_BACKOFF_SECONDS)

    assert (world.clock.now() - began).total_seconds() > 3 * 3600
    assert await world.dead_letters() == [("advance_payment", payment_id, "throttled")] * dies
    await world.app.redis.flushall()
    await world.recover(3600)
    await sweep.run_watchdog(world.app)
    await sweep.sweep(world.app)
    await world.work()
    assert (await world.balance(), await world.dead_letters()) == (100, [])
