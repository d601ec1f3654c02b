import asyncio
import fcntl
import json
import os
import select
import signal
import sys
import termios
from pathlib import Path

import pytest

from paidup.devtools.demo.replica import only
from tests.support.processes import paidup
from tests.support.waiting import eventually

PIPE_BYTES = 4096


def unread_bytes(pipe):
    return int.from_bytes(fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)), sys.byteorder)


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux can size a pipe")
@pytest.mark.parametrize("form", ["--json", "--csv"])
@pytest.mark.parametrize("unbuffered", ["1", ""])
async def test_a_large_report_survives_a_slow_pipe(control, variables, form, unbuffered):
    await control.create_purchases("topup-USD", 200, 20, recorded=False)
    variables["PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE"] = "100000"
    read, write = os.pipe()
    fcntl.fcntl(write, fcntl.F_SETPIPE_SZ, PIPE_BYTES)
    process = await asyncio.create_subprocess_exec(
        sys.executable,
        "-m",
        "paidup",
        "reconcile",
        "--grace",
        "0",
        form,
        env=only(variables) | {"PYTHONUNBUFFERED": unbuffered},
        stdout=write,
    )
    with os.fdopen(read) as pipe:
        await eventually(lambda: unread_bytes(pipe) and not select.select([], [write], [], 0)[1], 90)
        os.close(write)
        # A stop interrupts the waiting write just as the closing of the event loop does, but on cue.
        process.send_signal(signal.SIGSTOP)
        await eventually(lambda: is_stopped(process.pid))
        process.send_signal(signal.SIGCONT)
        output = await asyncio.to_thread(pipe.read)
    assert (await process.wait(), output.count("not_recorded")) == (1, 200)


def is_stopped(pid):
    return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2].startswith("T")


async def test_output_is_utf_8_whatever_the_locale(world, variables):
    await world.buy("Zoë")
    ascii_only = variables | {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}
    _, output, _ = await paidup("jobs", "--state", "done", "--json", variables=ascii_only)
    assert json.loads(output)["jobs"][0]["user_id"] == "Zoë"
