import pytest

from tests.support.renewing import Subscriber


@pytest.fixture
async def subscriber(make_world):
    return await Subscriber.owing(await make_world(renewals=True))
