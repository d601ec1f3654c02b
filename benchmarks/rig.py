"""The processes that a measurement needs, all on loopback."""

import asyncio
import base64
import itertools
import os
import socket
import subprocess
import sys
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AsyncExitStack, asynccontextmanager, suppress
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from pathlib import Path

import asyncpg
from redis.asyncio import Redis

from benchmarks.figures import WrongResult
from benchmarks.traffic import TOKEN
from paidup.api.webhooks import PATH
from paidup.devtools.demo.replica import Replica, environment_for, only
from paidup.devtools.sandbox import Sandbox, SandboxControl
from paidup.devtools.servers.local import LocalServers
from paidup.devtools.servers.processes import HOST, children_of, free_port, spawn, stop
from paidup.infra import migrations
from paidup.infra.settings import DatabaseSettings

METRICS_TOKEN = f"metrics-{TOKEN}"
UNLIMITED_BUDGET = {"PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE": "1000000"}
_WAIT_SECONDS = 120
_numbers = itertools.count()


@dataclass(frozen=True)
class Server:
    pid: int
    grpc_port: int
    http_port: int
    log: Path

    @property
    def webhook_url(self) -> str:
        return f"http://{HOST}:{self.http_port}{PATH}"


def cpu_seconds(pid: int) -> float:
    """With its children, living or dead."""
    ticks = 0
    for each in (pid, *children_of(pid)):
        with suppress(OSError):
            ticks += sum(map(int, Path(f"/proc/{each}/stat").read_text().rpartition(")")[2].split()[11:15]))
    return ticks / os.sysconf("SC_CLK_TCK")


def megabytes(pid: int, *, peak: bool = False) -> float:
    """Resident. Not from getrusage, whose peak starts at the size of the parent."""
    lines, name = Path(f"/proc/{pid}/status").read_text().splitlines(), "VmHWM" if peak else "VmRSS"
    return next((int(line.split()[1]) * 1024 / 1e6 for line in lines if line.startswith(name)), 0)


async def wait_until(what: str, check: Callable[[], Awaitable[object]]) -> None:
    deadline = time.monotonic() + _WAIT_SECONDS
    while not await check():
        if time.monotonic() > deadline:
            raise WrongResult(f"waited {_WAIT_SECONDS} s in vain for {what}")
        await asyncio.sleep(0.05)


class Rig:
    """A new sandbox in a process of its own, a new database, and an empty Redis."""

    def __init__(self, servers: LocalServers, folder: Path) -> None:
        self._servers = servers
        self._folder = folder
        self._stack = AsyncExitStack()
        # Only for its addresses and keys.
        self.sandbox = Sandbox(port=free_port())

    @classmethod
    @asynccontextmanager
    async def started(cls, servers: LocalServers, folder: Path) -> AsyncIterator["Rig"]:
        rig = cls(servers, folder)
        async with rig._stack:
            await rig._start()
            yield rig

    def another(self) -> AbstractAsyncContextManager["Rig"]:
        """Start it before any replica, as it empties Redis."""
        return self.started(self._servers, self._folder)

    async def _start(self) -> None:
        port = self.sandbox.port
        await self._spawn(self._stack, port, "-m", "paidup", "sandbox", "--port", str(port))
        self.control = await self._stack.enter_async_context(SandboxControl(self.sandbox.url))

        async def is_stocked() -> bool:
            prices = await self.control.chargebee("GET", "/item_prices")
            return any(row["item_price"]["id"] == "topup-USD" for row in prices["list"])

        await wait_until("the sandbox's catalog", is_stocked)
        async with Redis.from_url(self._servers.redis_url) as redis:
            await redis.flushall()
        self.database_url, self.sql = await self.new_database()
        self.postgres_pid = int((await self.sql.fetchval("SELECT pg_read_file('postmaster.pid')")).split()[0])

    async def new_database(self) -> tuple[str, asyncpg.Connection]:
        name = f"bench_{next(_numbers)}"
        administrator = await asyncpg.connect(self._servers.database_url)
        self._stack.push_async_callback(administrator.close)
        await administrator.execute(f"CREATE DATABASE {name}")
        # Or autovacuum would still be working on it during the next measurement.
        self._stack.push_async_callback(administrator.execute, f"DROP DATABASE {name} WITH (FORCE)")
        url = self._servers.postgres.url_for(name)
        await migrations.migrate(DatabaseSettings(PAIDUP_DATABASE_URL=url))
        connection = await asyncpg.connect(url)
        self._stack.push_async_callback(connection.close)
        return url, connection

    def variables(self) -> dict[str, str]:
        return environment_for(self.sandbox, self.database_url, self._servers.redis_url, TOKEN) | {
            "PAIDUP_METRICS_TOKEN": METRICS_TOKEN,
            "PAIDUP_START_FROM": (datetime.now(UTC) - timedelta(hours=1)).isoformat(),
        }

    def chargebee_headers(self) -> dict[str, str]:
        credentials = base64.b64encode(f"{self.sandbox.chargebee_api_key}:".encode()).decode()
        return {"Authorization": f"Basic {credentials}"}

    async def replica(self, **variables: str) -> Server:
        """A real `paidup serve`, with the default settings but for these."""
        replica = Replica(self.variables() | variables, self._new_log())
        self._stack.push_async_callback(asyncio.to_thread, stop, replica.process)
        await replica.wait_until_ready()
        ports = (int(address.rpartition(":")[2]) for address in (replica.grpc_address, replica.http_url))
        return Server(replica.process.pid, *ports, replica.log)

    @asynccontextmanager
    async def baseline(self, pool_size: int) -> AsyncIterator[Server]:
        grpc_port, http_port = free_port(), free_port()
        arguments = (self.database_url, pool_size, self.sandbox.webhook_secret, grpc_port, http_port)
        async with AsyncExitStack() as stack:
            script = str(Path(__file__).with_name("bare.py"))
            process, log = await self._spawn(stack, http_port, script, *map(str, arguments))
            yield Server(process.pid, grpc_port, http_port, log)

    async def pause(self, queue: str) -> None:
        await self.sql.execute("UPDATE queues SET paused = true WHERE name = $1", queue)

    async def _spawn(
        self, stack: AsyncExitStack, port: int, *arguments: str
    ) -> tuple[subprocess.Popen[bytes], Path]:
        log = self._new_log()
        process = spawn([sys.executable, *arguments], env=only({}), log=log)
        stack.push_async_callback(asyncio.to_thread, stop, process)

        async def is_listening() -> bool:
            if process.poll() is not None:
                raise WrongResult(f"a server ended as it started:\n{log.read_text()[-2000:]}")
            with socket.socket() as probe:
                return probe.connect_ex((HOST, port)) == 0

        await wait_until(f"port {port}", is_listening)
        return process, log

    def _new_log(self) -> Path:
        return self._folder / f"{next(_numbers)}.log"
