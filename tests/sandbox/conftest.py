import base64
from collections.abc import AsyncIterator

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer
from chargebee import Chargebee

from paidup.devtools.sandbox import Sandbox, SandboxControl
from tests.sandbox.support import Http, Receiver


@pytest.fixture
async def sandbox() -> AsyncIterator[Sandbox]:
    async with Sandbox(shuffle_event_ties=False) as running:
        yield running


@pytest.fixture
async def control(sandbox: Sandbox) -> AsyncIterator[SandboxControl]:
    async with SandboxControl(sandbox.url) as client:
        await client.create_price("pro-USD", price=1000)
        await client.create_price("max-USD", price=3000, credits=300)
        await client.create_price("topup-USD", price=1000, item_type="charge")
        yield client


@pytest.fixture
def sdk(sandbox: Sandbox, monkeypatch: pytest.MonkeyPatch) -> Chargebee:
    """The official SDK. It builds `{site}.{domain}/api/v2`, so the address is split across the two."""
    monkeypatch.setattr(Chargebee, "verify_ca_certs", False)
    domain = f"1:{sandbox.port}/chargebee"
    return Chargebee(
        sandbox.chargebee_api_key, "127.0.0", chargebee_domain=domain, protocol="http", use_async_client=True
    )


@pytest.fixture
async def session() -> AsyncIterator[aiohttp.ClientSession]:
    async with aiohttp.ClientSession() as opened:
        yield opened


@pytest.fixture
def chargebee(sandbox: Sandbox, session: aiohttp.ClientSession) -> Http:
    credentials = base64.b64encode(f"{sandbox.chargebee_api_key}:".encode()).decode()
    return Http(session, sandbox.chargebee_url, {"Authorization": f"Basic {credentials}"})


@pytest.fixture
def primer(sandbox: Sandbox, session: aiohttp.ClientSession) -> Http:
    return Http(session, sandbox.primer_url, {"X-Api-Key": sandbox.primer_api_key, "X-Api-Version": "2.4"})


@pytest.fixture
async def receiver(control: SandboxControl) -> AsyncIterator[Receiver]:
    endpoint = Receiver()
    application = web.Application()
    application.router.add_post("/hook", endpoint.handle)
    async with TestServer(application) as server:
        await control.configure(webhook_url=str(server.make_url("/hook")))
        yield endpoint
