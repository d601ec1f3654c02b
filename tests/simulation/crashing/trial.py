"""Runs one flow on a new database and sandbox, stops it at one point, recovers, and audits."""

from contextlib import AsyncExitStack, asynccontextmanager

import grpc
from redis.asyncio import Redis

from paidup.devtools.sandbox import Sandbox, SandboxControl
from paidup.infra.errors import RetryLater
from tests.simulation.auditing import audit
from tests.simulation.crashing.tripwire import Tripwire
from tests.support.databases import scratch_database
from tests.support.world import World, stock_catalog

# Providers that forgive nothing, and that do things in one order.
SWITCHES = {"paying_paid_invoice": "excess", "webhook_mode": "hold", "shuffle_event_ties": False}


async def points_of(flow_type, servers):
    """Those of a run that is never stopped, and has to end as well as the others."""
    return await stop_and_recover(flow_type, servers, None, None)


async def stop_and_recover(flow_type, servers, side, point):
    flow, tripwire = flow_type(), Tripwire(side, point)
    async with _surroundings(servers) as (sandbox, control, database_url):

        def replica():
            return World.started(sandbox, control, database_url, servers.redis_url, **flow.settings)

        async with AsyncExitStack() as until_it_has_gone, replica() as doomed:
            _stop_the_clock(doomed.clock)
            await flow.arrange(doomed)
            await control.configure(**flow.lags)
            until_it_has_gone.enter_context(tripwire.laid())
            await _act(flow, doomed, tripwire)
            flow.journal.clock_lag = await control.now() - doomed.clock.now().timestamp()
            passed = list(tripwire.passed)
            assert point is None or tripwire.has_tripped, f"the flow never came to {point}"

        await _empty(servers.redis_url)
        await control.forget_idempotency_keys()
        async with replica() as successor:
            for seconds in flow.rests:
                await successor.recover(seconds)
                await flow.carry_on(successor)
                await successor.settle()
            await control.configure(**dict.fromkeys(flow.lags, 0))
            (await audit(database_url, sandbox.url, flow.journal)).check()
            await flow.check(successor)
    return passed


async def _act(flow, world, tripwire):
    try:
        await flow.act(world)
    except (RetryLater, grpc.aio.AioRpcError):
        if not tripwire.has_tripped:
            raise


def _stop_the_clock(clock):
    """Or a slow machine would take other paths than a quick one."""
    start = clock.now() - clock.offset
    clock.now = lambda: start + clock.offset


async def _empty(redis_url):
    async with Redis.from_url(redis_url) as redis:
        await redis.flushall()


@asynccontextmanager
async def _surroundings(servers):
    await _empty(servers.redis_url)
    async with (
        scratch_database(servers) as database_url,
        Sandbox(**SWITCHES) as sandbox,
        SandboxControl(sandbox.url) as control,
    ):
        await stock_catalog(control)
        yield sandbox, control, database_url
