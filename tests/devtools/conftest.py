import pytest

from paidup.devtools.demo import catalog
from paidup.devtools.demo.website import Website
from paidup.devtools.sandbox import SandboxControl
from tests.support.client import TOKEN


@pytest.fixture
async def control(sandbox):
    async with SandboxControl(sandbox.url) as client:
        yield client


@pytest.fixture
async def shop(make_world, control, sandbox):
    """A replica with the demo's catalog and page. The page is at `shop.page_url`."""
    website = Website(control)
    world = await make_world(
        renewals=True, user_calls_per_minute=1000, checkouts_per_hour=100, **website.settings
    )
    await world.collect(after=2)
    await catalog.stock(control)
    await world.poll()
    world.page_url, world.origins = website.url, (website.url, world.http_url, sandbox.url)
    async with website.serving(world.http_url, world.stub, TOKEN):
        yield world
