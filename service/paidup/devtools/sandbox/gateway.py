"""The HTTP front of both providers: logs each request, applies faults, and stamps the date."""

import logging
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import replace
from email.utils import formatdate
from typing import Protocol
from urllib.parse import unquote

from aiohttp import web

from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.faults import Fault, Faults
from paidup.devtools.sandbox.wire import Call, Json, Reply

MAX_LOGGED_REQUESTS = 50_000
PROXY_STATUSES = (502, 504)

logger = logging.getLogger(__name__)

# Awaited just before a request is executed. It may wait, and may return a reply to send instead.
Interruption = Callable[[], Awaitable[Reply | None]]


class Provider(Protocol):
    name: str
    prefix: str

    async def serve(self, call: Call, interruption: Interruption) -> Reply: ...

    def error_reply(self, status: int) -> Reply: ...


class Gateway:
    def __init__(self, clock: Clock, faults: Faults) -> None:
        self._clock = clock
        self._faults = faults
        self.requests: deque[Json] = deque(maxlen=MAX_LOGGED_REQUESTS)

    async def handle(self, provider: Provider, request: web.Request) -> web.Response:
        raw_path = request.rel_url.raw_path.removeprefix(provider.prefix)
        path = unquote(raw_path)
        try:
            body = await request.read()
        except web.HTTPRequestEntityTooLarge:
            body = None
        except ConnectionError:
            return _hang_up(request)
        entry: Json = {"provider": provider.name, "method": request.method, "path": path, "status": None}
        self.requests.append(entry)

        reply: Reply | None = provider.error_reply(413)
        if body is not None:
            headers = {name.lower(): value for name, value in request.headers.items()}
            call = Call(request.method, raw_path, list(request.query.items()), headers, body)
            reply = await self._answer(provider, call, self._faults.take(provider.name, call.method, path))
        if reply is None:
            return _hang_up(request)
        entry["status"] = reply.status
        return web.Response(
            status=reply.status,
            body=reply.body,
            content_type=reply.content_type,
            headers={
                **reply.headers,
                "Date": formatdate(self._clock.now(), usegmt=True),
                # Tells the sandbox from a local tunnel to a real account.
                "Paidup-Sandbox": provider.name,
            },
        )

    async def _answer(self, provider: Provider, call: Call, fault: Fault | None) -> Reply | None:
        """Returns None where the connection is to be dropped."""
        if fault is None:
            return await _serve(provider, call, _no_interruption)
        # Taken on arrival, so that a release cannot slip past a request that is already in the log.
        release = self._faults.next_release
        if fault.kind == "lost_request":
            return None
        if fault.kind == "garbage":
            return Reply(200, (fault.body or "").encode())

        async def interruption() -> Reply | None:
            if fault.kind == "latency":
                await self._faults.sleep(fault.seconds)
            elif fault.kind == "hold":
                await release.wait()
            return _injected_error(provider, fault) if fault.kind == "error" else None

        reply = await _serve(provider, call, interruption)
        if fault.kind == "hold_reply":
            await release.wait()
        if fault.kind in ("error", "error_after_commit"):
            return _injected_error(provider, fault)
        return None if fault.kind == "lost_reply" else reply


async def _no_interruption() -> None:
    return None


async def _serve(provider: Provider, call: Call, interruption: Interruption) -> Reply:
    try:
        return await provider.serve(call, interruption)
    except Exception:
        # A resource that was patched into nonsense can break the rules that read it.
        logger.exception("sandbox %s failed on %s %s", provider.name, call.method, call.raw_path)
        return provider.error_reply(500)


def _injected_error(provider: Provider, fault: Fault) -> Reply:
    if fault.body is not None:
        reply = Reply(fault.status, fault.body.encode())
    elif fault.status in PROXY_STATUSES:
        page = f"<html><body><h1>{fault.status} from the gateway</h1></body></html>"
        reply = Reply(fault.status, page.encode(), content_type="text/html")
    else:
        reply = provider.error_reply(fault.status)
    if fault.retry_after is None:
        return reply
    return replace(reply, headers={"Retry-After": str(fault.retry_after).removesuffix(".0")})


def _hang_up(request: web.Request) -> web.Response:
    if request.transport is not None:
        request.transport.abort()
    return web.Response()  # Never sent.
