"""`paidup sandbox` as a process."""

import asyncio
import re
import signal
import sys
from asyncio.subprocess import PIPE

import pytest

from paidup.devtools.sandbox import SandboxControl

PROGRAM = "import typer; from paidup.cli.sandbox import sandbox; typer.run(sandbox)"


@pytest.fixture
async def launch():
    processes = []

    async def start(*options):
        command = (sys.executable, "-c", PROGRAM, *options)
        processes.append(await asyncio.create_subprocess_exec(*command, stdout=PIPE, stderr=PIPE))
        return processes[-1]

    yield start
    for process in processes:
        if process.returncode is None:
            process.kill()
            await process.communicate()


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
async def test_it_prints_its_settings_serves_a_catalog_and_stops(launch, stop):
    process = await launch("--port", "0", "--primer-api-key", "my key")
    printed = (await process.stdout.readuntil(b"Ctrl-C")).decode()
    assert "export PAIDUP_PRIMER_API_KEY='my key'" in printed
    async with SandboxControl(re.search(r"PAIDUP_PRIMER_URL=(\S+)/primer", printed)[1]) as control:
        assert (await control.create_invoice("user-1", "topup-USD"))["amount_due"] == 1000
    process.send_signal(stop)
    assert ((await process.communicate())[1], process.returncode) == (b"", 0)


async def test_a_taken_port_or_a_bad_option_is_exit_2(launch, sandbox):
    taken = await launch("--port", str(sandbox.port))
    misspelt = await launch("--port", "0", "--webhook-url", "localhost/hook")
    for process, complaint in ((taken, "already in use"), (misspelt, "webhook_url")):
        [message] = (await process.communicate())[1].decode().splitlines()
        assert complaint in message
        assert process.returncode == 2
