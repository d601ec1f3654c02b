"""Runs the real command."""

import asyncio
import json
import sys

from paidup.devtools.demo.replica import is_setting, only
from tests.support.forks import run_forked


async def paidup(*arguments, variables=None, program=None):
    """Exit status, standard output and standard error."""
    variables = variables or {}
    # Any other variable may be one that Python or a library reads as it starts.
    if program is None and all(map(is_setting, variables)):
        status, output, errors = await run_forked(arguments, only(variables))
    else:
        process = await asyncio.create_subprocess_exec(
            *program or (sys.executable, "-m", "paidup"),
            *arguments,
            env=only(variables),
            stdout=asyncio.subprocess.PIPE,
            stderr=asyncio.subprocess.PIPE,
        )
        output, errors = await process.communicate()
        status = process.returncode
    assert b"Traceback" not in errors, errors.decode()
    return status, output.decode(), errors.decode()


def logged(replica, event=None):
    """Every whole line of a replica's output must be JSON."""
    lines = [json.loads(line) for line in replica.log.read_text().split("\n")[:-1]]
    return [line for line in lines if event in (None, line["event"])]
