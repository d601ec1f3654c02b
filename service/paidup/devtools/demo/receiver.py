"""A receiver of events, on loopback, that checks each signature as yours would."""

import base64
import secrets
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from aiohttp import web
from standardwebhooks import Webhook, WebhookVerificationError

from paidup.devtools.servers.processes import HOST


@dataclass
class Inbox:
    # The settings that make a replica send here.
    variables: dict[str, str] = field(default_factory=dict)
    # By id, as an event can come twice.
    events: dict[str, Any] = field(default_factory=dict)


@asynccontextmanager
async def receiving() -> AsyncIterator[Inbox]:
    inbox, secret = Inbox(), "whsec_" + base64.b64encode(secrets.token_bytes(32)).decode()

    async def receive(request: web.BaseRequest) -> web.Response:
        try:
            event = Webhook(secret).verify(await request.read(), dict(request.headers))
        except WebhookVerificationError:
            return web.Response(status=401)
        inbox.events[request.headers["webhook-id"]] = event
        return web.Response(status=204)

    runner = web.ServerRunner(web.Server(receive, access_log=None), shutdown_timeout=1)
    await runner.setup()
    try:
        await web.TCPSite(runner, HOST, 0).start()
        url = f"http://{HOST}:{runner.addresses[0][1]}/events"
        inbox.variables = {"PAIDUP_EVENT_URLS": url, "PAIDUP_EVENT_SECRET": secret}
        yield inbox
    finally:
        await runner.cleanup()
