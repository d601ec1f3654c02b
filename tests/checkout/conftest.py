import pytest

from tests.support.shopping import stock


@pytest.fixture
async def shop(make_world):
    world = await make_world(renewals=True)
    await stock(world)
    return world
