"""The HTTP listener."""

import logging
from collections.abc import Iterable

from aiohttp import web
from aiohttp.http import HttpProcessingError

from paidup.infra.errors import PaidupError
from paidup.providers.primer import webhooks

# Above the longest token, whose refusal a browser could not read if it came from aiohttp's parser.
_MAX_HEADER_BYTES = 16 * 1024
# For a request's headers to arrive in full. Above the minute for which proxies keep idle connections.
IDLE_SECONDS = 75


def _hide_the_request(record: logging.LogRecord) -> bool:
    """aiohttp's error for a malformed request quotes the line at fault, which may hold a token."""
    if record.exc_info and isinstance(record.exc_info[1], HttpProcessingError):
        record.msg, record.args = "Malformed HTTP request (%s)", (type(record.exc_info[1]).__name__,)
        record.exc_info = None
    return True


class HttpServer:
    def __init__(self, routes: Iterable[web.AbstractRouteDef], grace_seconds: float) -> None:
        application = web.Application(client_max_size=webhooks.MAX_BODY_BYTES)
        application.add_routes(routes)
        logging.getLogger("aiohttp.server").addFilter(_hide_the_request)
        # The signature covers the bytes as they were sent, so nothing is decompressed.
        self._runner = web.AppRunner(
            application,
            access_log=None,
            shutdown_timeout=grace_seconds,
            keepalive_timeout=IDLE_SECONDS,
            auto_decompress=False,
            max_field_size=_MAX_HEADER_BYTES,
        )

    async def start(self, host: str | None, port: int) -> None:
        await self._runner.setup()
        try:
            # To asyncio "::" would mean IPv6 alone, and no host means both families.
            await web.TCPSite(self._runner, None if host == "::" else host, port, backlog=1024).start()
        except OSError as error:
            raise PaidupError(f"Cannot listen for HTTP on port {port}: {error.strerror}") from None

    async def stop(self) -> None:
        await self._runner.cleanup()
