"""Writes written.json.gz anew: `python -m tests.infra.old_release`. It needs the git history."""

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from datetime import UTC, datetime
from pathlib import Path

from paidup.devtools.sandbox import Sandbox
from paidup.devtools.servers.local import LocalServers
from tests.infra.old_release import saved
from tests.support.standalone import forget_own_variables

COMMIT = "8971810"
# The tests' clocks cannot go back, nor more than ten years ahead. Move it on before it comes.
BEGINS_AT = datetime(2036, 7, 1, 12, tzinfo=UTC).timestamp()
HERE = Path(__file__).parent
SANDBOX_FIELDS = (
    "url",
    "chargebee_url",
    "chargebee_api_key",
    "primer_url",
    "primer_api_key",
    "webhook_secret",
)


async def write(servers, release):
    async with Sandbox() as sandbox:
        sandbox._world.clock.advance(BEGINS_AT - time.time())
        given = {
            "sandbox": {name: getattr(sandbox, name) for name in SANDBOX_FIELDS},
            "database_url": servers.database_url,
            "redis_url": servers.redis_url,
        }
        process = await asyncio.create_subprocess_exec(
            sys.executable,
            HERE / "play.py",
            json.dumps(given),
            env=os.environ | {"PYTHONPATH": f"{release}/service{os.pathsep}{release}"},
            cwd=release,
            stdout=subprocess.PIPE,
        )
        output, _ = await process.communicate()
        if process.returncode == 0:
            await saved.save(servers.database_url, sandbox, commit=COMMIT, examples=json.loads(output))
        return process.returncode


def main():
    forget_own_variables()
    with tempfile.TemporaryDirectory() as release, LocalServers() as servers:
        archive = subprocess.check_output(["git", "archive", COMMIT], cwd=HERE.parents[2])
        subprocess.run(["tar", "-x", "-C", release], input=archive, check=True)
        return asyncio.run(write(servers, release))


if __name__ == "__main__":
    sys.exit(main())
