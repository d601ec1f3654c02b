import asyncio
import io
import json
import logging
import warnings
from contextlib import suppress

import pytest
import structlog
from structlog.testing import capture_logs

from paidup.infra import logs
from paidup.infra.errors import Fatal, Later, describe
from paidup.infra.tasks import drain, reading_ahead, running, supervise
from tests.support.waiting import eventually

HOSTILE = '"}\n{"event": "forged"}\x1b[2J\x00\u2028\ud800 %s {0}'


async def test_a_loop_is_restarted_however_it_ends_until_it_is_stopped():
    endings = [KeyError(), Later("busy"), asyncio.CancelledError(), None]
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


@pytest.fixture
def stream(monkeypatch):
    monkeypatch.setattr(logging.root, "handlers", [])
    level, stream = logging.root.level, io.StringIO()
    yield stream
    logging.captureWarnings(False)
    logging.root.setLevel(level)


def test_every_record_is_one_json_line_and_hostile_text_stays_text(stream):
    logs.configure("info", stream)
    log = structlog.get_logger()
    with structlog.contextvars.bound_contextvars(user_id=HOSTILE):
        log.debug("too_quiet")
        log.info("ours", odd=object())
        logging.getLogger("library").warning("%s", HOSTILE)
        with suppress(UserWarning), warnings.catch_warnings():
            warnings.simplefilter("always")
            warnings.warn("careful", stacklevel=1)
    ours, theirs, warning = (json.loads(line) for line in stream.getvalue().splitlines())
    assert (ours["event"], ours["level"], ours["user_id"]) == ("ours", "info", HOSTILE)
    assert (theirs["event"], theirs["level"], theirs["user_id"]) == (HOSTILE, "warning", HOSTILE)
    assert "careful" in warning["event"]
    assert stream.getvalue().replace("\n", "").isprintable()


async def test_info_lines_go_out_with_the_next_turn_or_before_a_graver_one(stream):
    def events():
        return [json.loads(line)["event"] for line in stream.getvalue().splitlines()]

    logs.configure("info", stream)
    log = structlog.get_logger()
    log.info("first")
    log.error("second")
    log.info("third")
    logging.getLogger("library").warning("fourth")
    log.info("fifth")
    assert events() == ["first", "second", "third", "fourth"]
    await asyncio.sleep(0)
    assert events()[4:] == ["fifth"]


def test_a_traceback_shows_no_local_variables(stream):
    def divide(key):
        return len(key) / 0

    logs.configure("info", stream)
    key = "hush"
    try:
        divide(key)
    except ZeroDivisionError:
        structlog.get_logger().exception("crashed")
    assert "ZeroDivisionError" in json.loads(stream.getvalue())["exception"]
    assert key not in stream.getvalue()


def test_an_error_is_described_in_one_bounded_line():
    assert describe(TimeoutError()) == "TimeoutError"
    assert describe(Fatal("é\n\x00")) == r"é\n\x00"
    text = describe(ValueError(HOSTILE * 1000))
    assert text.isprintable()
    assert len(text) < 1000
