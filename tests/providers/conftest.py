from contextlib import AsyncExitStack

import pytest

from paidup.infra.clock import Clock
from paidup.providers.budget import SharedBudget
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.primer.client import Primer
from tests.support.world import serve_settings


@pytest.fixture
async def connect(sandbox, redis, redis_url):
    """Makes a client of either provider, as another replica would."""
    async with AsyncExitStack() as stack:

        def connect(provider, budget=None, **more):
            settings = serve_settings(sandbox, "postgresql:///unused", redis_url, **more)
            if provider == "primer":
                client = Primer(settings, Clock())
            else:
                client = Chargebee(settings, budget or SharedBudget(redis, 100_000), Clock())
            stack.push_async_callback(client.transport.close)
            return client

        yield connect


@pytest.fixture
async def chargebee(connect):
    return connect("chargebee")


@pytest.fixture
async def primer(connect):
    return connect("primer")
