import asyncio
from contextlib import AsyncExitStack

import pytest

from paidup.devtools.demo.replica import Replica, environment_for
from paidup.devtools.servers.processes import stop
from paidup.infra.database import Database
from tests.support.client import TOKEN, Client
from tests.support.world import database_settings

QUICK = {
    "PAIDUP_POLL_INTERVAL_SECONDS": "0.1",
    "PAIDUP_SWEEP_INTERVAL_SECONDS": "0.5",
    "PAIDUP_LEASE_SECONDS": "2",
    "PAIDUP_PROVIDER_TIMEOUT_SECONDS": "3",
    "PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE": "100000",
}


@pytest.fixture
async def start(sandbox, control, empty_database_url, redis_url, tmp_path):
    """Starts replicas together, on a database with no schema. Each has a `client`."""
    started = []
    async with AsyncExitStack() as stack:

        async def start(count, *options, **more):
            variables = environment_for(sandbox, empty_database_url, redis_url, TOKEN) | QUICK | more
            replicas = [
                Replica(variables, tmp_path / f"{len(started) + n}.log", *options) for n in range(count)
            ]
            started.extend(replicas)
            for replica in replicas:
                replica.variables = variables
                stack.push_async_callback(asyncio.to_thread, stop, replica.process)
            for replica in replicas:
                await replica.wait_until_ready()
                connecting = Client.connected(replica.grpc_address, replica.http_url, sandbox.webhook_secret)
                replica.client = await stack.enter_async_context(connecting)
            return replicas

        yield start
        await control.clear_faults()


@pytest.fixture
async def database(empty_database_url):
    async with Database(database_settings(empty_database_url)) as pool:
        yield pool
