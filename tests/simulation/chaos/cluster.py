"""Three real replicas behind a load balancer, with their own servers and sandbox, all on loopback."""

import asyncio
import itertools
import json
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from urllib.parse import urlsplit

import aiohttp

from paidup.devtools.demo.replica import Replica, environment_for
from paidup.devtools.sandbox import Sandbox, SandboxControl
from paidup.devtools.servers.local import LocalServers
from paidup.devtools.servers.processes import HOST, stop
from paidup.infra.database import Database
from paidup.infra.tasks import running
from tests.support.client import TOKEN, Client
from tests.support.relay import Relay
from tests.support.waiting import eventually
from tests.support.world import database_settings, stock_catalog

REPLICAS = 3
CALL_SECONDS = 5
HEALTH_CHECK_SECONDS = 1
PROVIDER_SECONDS = 0.05
# The defaults, but for renewals and a budget that can carry the load.
_VARIABLES = {"PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE": "100000", "PAIDUP_RENEWALS": "true"}


class Cluster:
    @classmethod
    @asynccontextmanager
    async def started(cls, log_folder, variables):
        async with AsyncExitStack() as stack:
            cluster = cls(stack, log_folder)
            await cluster._start(variables)
            yield cluster

    def __init__(self, stack, log_folder):
        self._stack = stack
        self._log_folder = log_folder
        self._turns = itertools.count()
        self._ever_started = []
        self._unready = set()
        self.replicas = []

    async def _start(self, variables):
        enter = self._stack.enter_async_context
        self.servers = servers = self._stack.enter_context(LocalServers())
        self.database = await enter(Database(database_settings(servers.database_url)))
        self.sandbox = await enter(Sandbox(paying_paid_invoice="excess", duplicate_in_flight="execute"))
        self.control = await enter(SandboxControl(self.sandbox.url))
        await stock_catalog(self.control)
        for provider in ("chargebee", "primer"):
            await self.control.add_fault(provider, "latency", times=None, seconds=PROVIDER_SECONDS)

        self.variables = environment_for(self.sandbox, servers.database_url, servers.redis_url, TOKEN)
        self.variables |= _VARIABLES | variables
        self.to_postgres = await self._relay(servers.postgres.port)
        self.to_redis = await self._relay(servers.redis.port)
        self.to_providers = await self._relay(self.sandbox.port)
        await asyncio.gather(*(self.add_replica() for _ in range(REPLICAS)))
        balancer = await enter(Relay(lambda: urlsplit(self._next().http_url).port))
        await self.control.configure(webhook_url=f"http://{HOST}:{balancer.port}/webhooks/primer/payments")
        await enter(running(self._check_health()))

    async def _relay(self, port):
        relay = await self._stack.enter_async_context(Relay(lambda: port))
        self.variables = {
            name: value.replace(f"{HOST}:{port}/", f"{HOST}:{relay.port}/")
            for name, value in self.variables.items()
        }
        return relay

    # The platform

    async def add_replica(self):
        replica = Replica(self.variables, self._log_folder / f"replica-{len(self._ever_started) + 1}.log")
        self._ever_started.append(replica)
        self._stack.push_async_callback(asyncio.to_thread, stop, replica.process)
        await replica.wait_until_ready()
        connecting = Client.connected(replica.grpc_address, replica.http_url, self.sandbox.webhook_secret)
        replica.client = await self._stack.enter_async_context(connecting)
        self.replicas.append(replica)

    async def replace(self, replica):
        """For one that has died."""
        await self.add_replica()
        self.replicas.remove(replica)

    async def _check_health(self):
        async def check(replica):
            status = None
            with suppress(aiohttp.ClientError, TimeoutError):
                async with asyncio.timeout(HEALTH_CHECK_SECONDS):
                    status = await replica.client.http_status("/health/ready")
            (self._unready.discard if status == 200 else self._unready.add)(replica)

        while True:
            await asyncio.gather(asyncio.sleep(HEALTH_CHECK_SECONDS), *map(check, self.replicas))

    def _next(self):
        ready = [replica for replica in self.replicas if replica not in self._unready] or self.replicas
        return ready[next(self._turns) % len(ready)]

    def call(self, method, **fields):
        return self._next().client.call(method, timeout=CALL_SECONDS, **fields)

    # Looking

    async def leader(self):
        def latest_term(replica):
            return max((line["term"] for line in _lines_with(replica, '"leading"')), default=0)

        await eventually(lambda: any(map(latest_term, self.replicas)), 60)
        return max(self.replicas, key=latest_term)

    def faults(self):
        """What no disturbance excuses: a replica that ended by itself, or an error that nothing expected."""
        ended = [f"{it.log.name}: it exited" for it in self.replicas if it.process.poll() is not None]
        return ended + [
            f"{replica.log.name}: {line['event']}: {line['exception'].splitlines()[-1]}"
            for replica in self._ever_started
            for line in _lines_with(replica, '"exception"')
        ]


def _lines_with(replica, text):
    return [json.loads(line) for line in replica.log.read_text().split("\n")[:-1] if text in line]
