import asyncio

import pytest

from paidup.infra.errors import PaidupError, RetryLater
from paidup.infra.tasks import running
from paidup.jobs import queues, workers
from paidup.jobs.kinds import JobKind, Queue
from paidup.jobs.retry import MAX_THROTTLED_SECONDS
from tests.support.waiting import eventually


async def state_of(bench):
    return (await queues.states(bench.database, bench.clock.now()))[0]


async def test_a_paused_queue_starts_nothing_and_holds_up_no_other(bench):
    other = JobKind("other", Queue.EVENTS)
    bench.workers.register(other, bench.handle)
    await bench.tune(paused=True)
    await bench.enqueue("held")
    await bench.enqueue("free", kind=other)
    for queue in Queue:
        await bench.work(queue)
    assert bench.ran == ["free"]
    await bench.tune(paused=False)
    await bench.work()
    assert bench.ran == ["free", "held"]


async def test_a_flood_of_wakeups_does_not_keep_asking_a_paused_queue(bench, monkeypatch):
    monkeypatch.setattr(workers, "REST_SECONDS", 3600)
    asked, start_due = [], bench.workers.start_due

    async def asked_while_more_arrives(queue):
        asked.append(queue)
        bench.workers.wake(queue)
        return await start_due(queue)

    monkeypatch.setattr(bench.workers, "start_due", asked_while_more_arrives)
    await bench.tune(paused=True)
    async with running(bench.workers.work(Queue.PAYMENTS)):
        await eventually(lambda: len(asked) >= 9)
        for subject in range(20):
            await bench.enqueue(str(subject))
    assert len(asked) == 9


async def test_the_cap_holds_for_claimers_that_race_and_changes_at_run_time(bench):
    await bench.enqueue(*map(str, range(100)))
    for cap, at_work in ((1, 1), (5, 5), (2, 5), (23, 23)):
        await bench.tune(max_workers=cap)
        await asyncio.gather(*(bench.claim(4) for _ in range(10)))
        assert await bench.has("state = 'running'") == at_work


async def test_lag_is_how_long_due_work_has_waited(bench):
    await bench.enqueue("later", run_at=bench.after(1000))
    bench.advance(500)
    assert ((state := await state_of(bench)).lag_seconds, state.due, state.scheduled) == (0, 0, 1)
    bench.advance(600)
    await bench.enqueue("fresh")
    assert ((state := await state_of(bench)).due, state.lag_seconds) == (2, pytest.approx(100, abs=30))
    await bench.claim(2)
    assert ((state := await state_of(bench)).lag_seconds, state.running) == (0, 2)


@pytest.mark.parametrize("change", [{"max_workers": 0}, {"max_workers": 257}, {"timeout_seconds": 10**30}])
async def test_a_limit_out_of_range_is_refused(bench, change):
    before = await state_of(bench)
    with pytest.raises(PaidupError, match="1 to"):
        await bench.tune(**change)
    assert await state_of(bench) == before


async def test_getting_through_wipes_the_time_spent_throttled(bench, database):
    bench.script["a"] = RetryLater("it has not settled")
    await bench.enqueue("a")
    await database.execute("UPDATE jobs SET throttled_seconds = $1", MAX_THROTTLED_SECONDS)
    await bench.work()
    assert await bench.rows("state, throttled_seconds") == [("waiting", 0)]
