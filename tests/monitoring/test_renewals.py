import pytest

from paidup.admin import jobs as job_admin
from paidup.dunning import service as dunning
from paidup.jobs.kinds import Queue
from tests.support.reconciling import ON_CALL
from tests.support.renewing import CHARGE, Subscriber
from tests.support.signals import METRICS_TOKEN, samples
from tests.support.world import DAY


async def gauge(world, name, **labels):
    [found] = [it for it in await samples(world) if it.name == name and labels.items() <= it.labels.items()]
    return found.value


@pytest.mark.parametrize("is_on", [True, False])
async def test_a_renewal_that_no_job_reaches_is_late_only_while_renewals_are_on(make_world, is_on):
    world = await make_world(renewals=is_on, metrics_token=METRICS_TOKEN)
    await job_admin.change_queue(world.database, Queue.RENEWALS, ON_CALL, world.clock.now(), paused=True)
    await dunning.store_setting(world.app)
    await Subscriber.owing(world)
    await world.collect(after=7200)
    assert await gauge(world, "paidup_oldest_uncharged_seconds") == pytest.approx(7200 * is_on, abs=120)
    assert await gauge(world, "paidup_renewals_on") == is_on


async def test_a_retry_is_late_only_once_it_is_due_and_an_unanswered_one_is_counted(make_world):
    world = await make_world(renewals=True, metrics_token=METRICS_TOKEN)
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS"})
    await world.invoice()
    await world.collect()
    await world.poll()
    assert await gauge(world, "paidup_unpaid_renewals", status="scheduled") == 1
    assert await gauge(world, "paidup_overdue_amount", currency="USD") == 10
    for wait, late in ((DAY, 0), (DAY + 600, 600)):
        await world.advance(wait)
        assert await gauge(world, "paidup_oldest_uncharged_seconds") == pytest.approx(late, abs=120)

    await world.control.add_fault(**CHARGE, kind="lost_request")
    await world.collect()
    for wait, unknown in ((0, 0), (200, 1)):
        await world.advance(wait)
        assert await gauge(world, "paidup_unknown_charges") == unknown
    assert await gauge(world, "paidup_recent_checkout_declines") == 0


async def test_unpaid_renewals_cannot_be_overlooked_while_renewals_are_off(world):
    await world.raise_renewal(await world.subscribe())
    await world.collect()
    assert (await world.app.monitor.overview()).backlog.collecting.uncollected_renewals == 0
    await world.advance(2 * 86_400)
    overview = await world.app.monitor.overview()
    assert "1 renewal is overdue" in overview.headline
    assert overview.backlog.collecting.uncollected_renewals == 1
