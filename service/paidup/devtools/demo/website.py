"""Serves the example billing page, and stands in for what a real product has around it.

That is an identity provider, a backend that spends credits, and Primer's side of the card form. Anyone may
sign in as anyone, so it answers only its own page, on loopback.
"""

import re
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Annotated, Any, Literal, TypeVar

import grpc
import jwt
import msgspec
from aiohttp import web
from cryptography.hazmat.primitives.asymmetric import ec
from jwt.algorithms import ECAlgorithm

from paidup.devtools.sandbox import SandboxControl
from paidup.devtools.sandbox.control.client import SandboxError
from paidup.devtools.servers.processes import HOST, free_port
from paidup.v1 import billing_pb2 as api

FILES = Path(__file__).with_name("page")
TOKEN_SECONDS = 12 * 3600
CREDITS_PER_SPEND = 50
_AUDIENCE = "paidup-demo"
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_DECLINE = "INSUFFICIENT_FUNDS"
_USER_ID = re.compile(r"[A-Za-z0-9_.-]{1,50}")

T = TypeVar("T")
Text = Annotated[str, msgspec.Meta(max_length=500)]


class _User(msgspec.Struct, rename="camel"):
    user_id: Text

    def __post_init__(self) -> None:
        if not _USER_ID.fullmatch(self.user_id):
            raise ValueError("A user id here is 1 to 50 letters, digits, dots, hyphens or underscores")


class _Renewal(_User):
    declined: bool = False


class _Card(msgspec.Struct, rename="camel"):
    client_token: Text
    card: Literal["visa", "mastercard", "declined"]

    @property
    def network(self) -> str:
        return "MASTERCARD" if self.card == "mastercard" else "VISA"


class Website:
    def __init__(self, control: SandboxControl) -> None:
        self._control = control
        self._port = free_port()
        self._key = ec.generate_private_key(ec.SECP256R1())
        self.url = f"http://{HOST}:{self._port}"
        # What paidup needs to accept the page's calls.
        self.settings = {"jwt_issuer": self.url, "jwt_audience": _AUDIENCE, "cors_origins": self.url}

    @asynccontextmanager
    async def serving(self, paidup_url: str, stub: Any, service_token: str) -> AsyncIterator[None]:
        self._paidup_url, self._stub = paidup_url, stub
        self._options = {"metadata": (("authorization", f"Bearer {service_token}"),), "timeout": 10}
        application = web.Application(middlewares=[self._guard], client_max_size=4096)
        application.add_routes(
            [
                web.get("/.well-known/jwks.json", self._keys),
                web.get("/config.js", self._config),
                web.get("/{name:[a-z.]*}", self._file),
                web.post("/demo/sign-in", self._sign_in),
                web.post("/demo/spend", self._spend),
                web.post("/demo/renew", self._renew),
                web.post("/demo/pay", self._pay),
                web.post("/demo/tokenize", self._tokenize),
            ]
        )
        runner = web.AppRunner(application, access_log=None, shutdown_timeout=0.5)
        await runner.setup()
        try:
            await web.TCPSite(runner, HOST, self._port).start()
            yield
        finally:
            await runner.cleanup()

    @web.middleware
    async def _guard(
        self, request: web.Request, handler: Callable[[web.Request], Awaitable[web.StreamResponse]]
    ) -> web.StreamResponse:
        # Another site can neither post here, nor point a name of its own at this address.
        is_foreign = request.method == "POST" and request.headers.get("Origin") != self.url
        if is_foreign or f"http://{request.host}" != self.url:
            return _problem(403, f"This serves only the page at {self.url}")
        try:
            response = await handler(request)
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError, SandboxError) as error:
            response = _problem(400, str(error))
        except grpc.aio.AioRpcError as error:
            response = _problem(400, error.details() or error.code().name)
        response.headers["Content-Security-Policy"] = (
            f"default-src 'self'; connect-src 'self' {self._paidup_url}; frame-ancestors 'none'"
        )
        response.headers["Cache-Control"] = "no-store"
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    async def _file(self, request: web.Request) -> web.Response:
        path = FILES / (request.match_info["name"] or "index.html")
        if path.suffix not in _TYPES or path not in FILES.iterdir():
            raise web.HTTPNotFound
        return web.Response(body=path.read_bytes(), content_type=_TYPES[path.suffix], charset="utf-8")

    async def _config(self, _: web.Request) -> web.Response:
        return web.Response(
            text=f'export const paidupUrl = "{self._paidup_url}";\n', content_type=_TYPES[".js"]
        )

    # The identity provider

    async def _keys(self, _: web.Request) -> web.Response:
        key = ECAlgorithm.to_jwk(self._key.public_key(), as_dict=True)
        return web.json_response({"keys": [key | {"kid": "demo", "alg": "ES256"}]})

    async def _sign_in(self, request: web.Request) -> web.Response:
        user_id = (await _body(request, _User)).user_id
        claims = {"iss": self.url, "aud": _AUDIENCE, "sub": user_id, "exp": int(time.time()) + TOKEN_SECONDS}
        token = jwt.encode(claims, self._key, "ES256", {"kid": "demo"})
        return web.json_response({"userId": user_id, "token": token})

    # The product's backend, and the passing of time

    async def _spend(self, request: web.Request) -> web.Response:
        spend = api.SpendCreditsRequest(
            user_id=(await _body(request, _User)).user_id,
            credits=CREDITS_PER_SPEND,
            idempotency_key=uuid.uuid4().hex,
            description="Rendered a video",
        )
        await self._stub.SpendCredits(spend, **self._options)
        return web.json_response({})

    async def _renew(self, request: web.Request) -> web.Response:
        renewal = await _body(request, _Renewal)
        asked = api.GetCurrentUsageRequest(user_id=renewal.user_id)
        subscription = (await self._stub.GetCurrentUsage(asked, **self._options)).usage.subscription
        if subscription.status != "active":
            return _problem(400, "Only an active subscription can be renewed ahead of time")
        if renewal.declined:
            await self._control.plan_charges(renewal.user_id, [{"decline": _DECLINE}])
        await self._control.renew_now(subscription.id)
        return web.json_response({})

    # Primer's side of the card form. The sandbox's control takes no requests from browsers.

    async def _pay(self, request: web.Request) -> web.Response:
        entered = await _body(request, _Card)
        payment = await self._control.pay_client_session(
            entered.client_token,
            decline=_DECLINE if entered.card == "declined" else None,
            network=entered.network,
            card=entered.card,
        )
        return web.json_response({"id": payment["id"], "status": payment["status"]})

    async def _tokenize(self, request: web.Request) -> web.Response:
        entered = await _body(request, _Card)
        method = await self._control.tokenize_card(
            entered.client_token, network=entered.network, card=entered.card
        )
        return web.json_response({"token": method["token"]})


async def _body(request: web.Request, kind: type[T]) -> T:
    return msgspec.json.decode(await request.read(), type=kind)


def _problem(status: int, message: str) -> web.Response:
    return web.json_response({"message": message}, status=status)
