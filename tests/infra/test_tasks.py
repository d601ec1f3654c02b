import asyncio

import pytest
from structlog.testing import capture_logs

from paidup.infra.errors import RetryLater
from paidup.infra.tasks import drain, reading_ahead, running, supervise
from tests.support.waiting import eventually


async def test_a_loop_is_restarted_however_it_ends_until_it_is_stopped():
    endings = [KeyError(), RetryLater("busy"), asyncio.CancelledError(), None]
    steady = asyncio.Event()

    async def loop():
        if not endings:
            steady.set()
            await asyncio.Future()
        if error := endings.pop(0):
            raise error

    with capture_logs() as lines:
        async with running(supervise("poller", loop, pause_seconds=0)) as supervisor:
            await eventually(steady.is_set)
    assert supervisor.cancelled()
    assert [line["event"] for line in lines] == ["loop_crashed", "loop_waiting", "loop_crashed"]


async def test_draining_lets_quick_tasks_finish_and_stops_the_rest():
    quick, slow = asyncio.create_task(asyncio.sleep(0, "done")), asyncio.create_task(asyncio.sleep(600))
    await drain({quick, slow}, 0.05)
    assert (quick.result(), slow.cancelled()) == ("done", True)


async def test_reading_ahead_stays_within_its_limit_and_an_error_waits_for_its_turn():
    fetched, taken = [], []

    async def items():
        for item in (None, 0, 1, 2, "last"):
            fetched.append(item)
            yield item
        fetched.append("error")
        raise KeyError

    async with reading_ahead(items(), 2) as ahead:
        for run, count in (([None, 0], 4), ([1, 2], 6), (["last"], 6)):
            taken += await anext(ahead)
            assert taken[-len(run) :] == run
            await eventually(lambda count=count: len(fetched) >= count)
            assert len(fetched) == count
        assert taken == fetched[:-1]
        with pytest.raises(KeyError):
            await anext(ahead)


async def test_a_reader_that_leaves_stops_the_fetch_that_is_ahead():
    began, stopped = asyncio.Event(), asyncio.Event()

    async def items():
        yield 1
        began.set()
        try:
            await asyncio.Future()
        finally:
            stopped.set()

    async with reading_ahead(items(), 2) as ahead:
        assert await anext(ahead) == [1]
        await began.wait()
    assert stopped.is_set()
