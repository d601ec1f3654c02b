"""The sandbox as one HTTP server in the caller's event loop."""

from functools import partial
from typing import Self

from aiohttp import web

from paidup.devtools.sandbox.chargebee import downloads
from paidup.devtools.sandbox.control.api import add_control_routes
from paidup.devtools.sandbox.switches import DEFAULT_WEBHOOK_SECRET, Switches
from paidup.devtools.sandbox.wire import MAX_BODY_BYTES
from paidup.devtools.sandbox.world import World

DEFAULT_CHARGEBEE_API_KEY = "sandbox-chargebee-key"
DEFAULT_PRIMER_API_KEY = "sandbox-primer-key"
SHUTDOWN_SECONDS = 0.5


class Sandbox:
    """Serves while it is entered. Port 0 picks a free one; bad settings raise `ValueError`."""

    def __init__(
        self,
        host: str = "127.0.0.1",
        port: int = 0,
        webhook_url: str | None = None,
        *,
        chargebee_api_key: str = DEFAULT_CHARGEBEE_API_KEY,
        primer_api_key: str = DEFAULT_PRIMER_API_KEY,
        webhook_secret: str = DEFAULT_WEBHOOK_SECRET,
        **switches: object,
    ) -> None:
        if not (chargebee_api_key and primer_api_key):
            raise ValueError("An API key cannot be empty")
        self.host = host
        self.port = port
        self.chargebee_api_key = chargebee_api_key
        self.primer_api_key = primer_api_key
        settings = Switches()
        settings.change({"webhook_url": webhook_url, "webhook_secret": webhook_secret, **switches})
        self._world = World(settings, chargebee_api_key, primer_api_key)
        self._runner = web.AppRunner(self._application(), access_log=None, shutdown_timeout=SHUTDOWN_SECONDS)

    @property
    def url(self) -> str:
        host = f"[{self.host}]" if ":" in self.host else self.host
        return f"http://{host}:{self.port}"

    @property
    def chargebee_url(self) -> str:
        return self.url + self._world.chargebee.prefix

    @property
    def primer_url(self) -> str:
        return self.url + self._world.primer.prefix

    @property
    def webhook_secret(self) -> str:
        return self._world.switches.webhook_secret

    async def __aenter__(self) -> Self:
        await self._runner.setup()
        try:
            await web.TCPSite(self._runner, self.host, self.port, backlog=1024).start()
        except BaseException:
            await self._runner.cleanup()
            raise
        self.port = self._runner.addresses[0][1]
        self._world.site.url = self.url
        self._world.webhooks.start()
        return self

    async def __aexit__(self, *exception: object) -> None:
        self._world.faults.close()
        await self._runner.cleanup()
        await self._world.webhooks.stop()

    def _application(self) -> web.Application:
        world = self._world
        application = web.Application(client_max_size=MAX_BODY_BYTES)
        for provider in (world.chargebee, world.primer):
            route = provider.prefix + "/{path:.*}"
            application.router.add_route("*", route, partial(world.gateway.handle, provider))
        application.router.add_get(downloads.PREFIX + "/{token}", self._download)
        add_control_routes(application, world)
        return application

    async def _download(self, request: web.Request) -> web.Response:
        reply = downloads.fetch(self._world.site, request.match_info["token"])
        return web.Response(
            status=reply.status, body=reply.body, content_type=reply.content_type, headers=reply.headers
        )
