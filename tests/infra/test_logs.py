import asyncio
import io
import json
import logging
import warnings
from contextlib import suppress

import pytest
import structlog

from paidup.infra import logs
from paidup.infra.errors import Fatal, describe

HOSTILE = '"}\n{"event": "forged"}\x1b[2J\x00\u2028\ud800 %s {0}'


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
