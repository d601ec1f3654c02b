import pytest

from tests.support.events import SECRET, Poller, Receiver


@pytest.fixture
async def receiver():
    async with Receiver.started() as running:
        yield running


@pytest.fixture
async def other():
    async with Receiver.started() as running:
        yield running


@pytest.fixture
def sending_to(make_world):
    """Starts a replica that has these receivers."""

    def make(*receivers, **settings):
        urls = [getattr(it, "url", it) for it in receivers]
        return make_world(**{"event_urls": urls, "event_secret": SECRET} | settings)

    return make


@pytest.fixture
def poller(world):
    return Poller(world)
