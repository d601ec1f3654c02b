"""Serves the RPCs over HTTP, as the Connect protocol's unary calls in JSON or binary, with CORS."""

import asyncio
import re
from collections.abc import Iterable, Mapping

import msgspec
from aiohttp import web
from aiohttp.http import HttpProcessingError
from google.protobuf.message import Message
from grpc import StatusCode

from paidup.api import errors, proto_json, rpcs
from paidup.api.auth import Authenticator
from paidup.api.pacing import CALLS_PER_TURN, REFUSALS_PER_TURN, Pace
from paidup.api.service import Service

_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": (
        "Authorization, Content-Type, Connect-Protocol-Version, Connect-Timeout-Ms, X-User-Agent"
    ),
    "Access-Control-Max-Age": "7200",
}
# Three times the longest valid request, with every character escaped.
MAX_BODY_BYTES = 64 * 1024
BODY_SECONDS = 10
# A refusal costs nearly as much CPU as a spend, so a lower limit would only waste a busy replica's time.
MAX_CALLS_AT_ONCE = 5000
_JSON, _BINARY = "application/json", "application/proto"
_HTTP_STATUS = {
    StatusCode.INVALID_ARGUMENT: 400,
    StatusCode.FAILED_PRECONDITION: 400,
    StatusCode.UNAUTHENTICATED: 401,
    StatusCode.PERMISSION_DENIED: 403,
    StatusCode.NOT_FOUND: 404,
    StatusCode.ALREADY_EXISTS: 409,
    StatusCode.RESOURCE_EXHAUSTED: 429,
    StatusCode.INTERNAL: 500,
    StatusCode.UNIMPLEMENTED: 501,
    StatusCode.UNAVAILABLE: 503,
    StatusCode.DEADLINE_EXCEEDED: 504,
}


class Cors:
    """Credentials are never allowed: tokens travel in a header, and cookies are not used."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = frozenset(origins)

    def preflight(self, request: web.Request) -> web.Response | None:
        """Return None unless the request is a browser's preflight."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return None
        if request.headers.get("Origin") not in self._origins:
            return web.Response(status=403, text="this origin is not in PAIDUP_CORS_ORIGINS")
        return web.Response(status=204, headers=_PREFLIGHT)

    def add_headers(self, request: web.Request, response: web.Response) -> None:
        response.headers["Vary"] = "Origin"
        origin = request.headers.get("Origin", "")
        if origin in self._origins:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, Paidup-Reason"


class Connect:
    def __init__(self, service: Service, auth: Authenticator, cors: Cors) -> None:
        self._service = service
        self._auth = auth
        self._cors = cors
        self._in_flight = 0
        self._calls, self._refusals = Pace(CALLS_PER_TURN), Pace(REFUSALS_PER_TURN)

    def route(self) -> web.RouteDef:
        return web.route("*", f"/{rpcs.SERVICE}/{{method:.*}}", self._serve)

    async def _serve(self, request: web.Request) -> web.Response:
        response = self._cors.preflight(request)
        if response is None:
            response = _refuse_if_not_rpc(request)
        if response is None:
            response = await self._answer(request)
        response.headers["Cache-Control"] = "no-store"
        response.headers["X-Content-Type-Options"] = "nosniff"
        self._cors.add_headers(request, response)
        return response

    async def _answer(self, request: web.Request) -> web.Response:
        if self._in_flight >= MAX_CALLS_AT_ONCE:
            await self._refusals.wait()
            return _error_response(errors.Overloaded())
        self._in_flight += 1
        try:
            _check_protocol(request.headers)
            answer = await self._call_with_deadline(request)
            if request.content_type == _BINARY:
                return web.Response(body=answer.SerializeToString(), content_type=_BINARY)
            return web.Response(body=proto_json.write(answer), content_type=_JSON)
        except Exception as error:
            return _error_response(error)
        finally:
            self._in_flight -= 1

    async def _call_with_deadline(self, request: web.Request) -> Message:
        if (seconds := _timeout_seconds(request.headers)) is None:
            return await self._call(request, None)
        deadline = asyncio.timeout(seconds)
        try:
            async with deadline:
                return await self._call(request, deadline.when())
        except TimeoutError:
            if not deadline.expired():
                raise
            raise errors.DeadlineExceeded(
                "Connect-Timeout-Ms has passed; the call is safe to repeat"
            ) from None

    async def _call(self, request: web.Request, ends_at: float | None) -> Message:
        await self._calls.wait()
        method = request.match_info["method"]
        caller = await rpcs.caller_of(self._auth, method, request.headers.get("Authorization", ""))
        rpc = rpcs.permitted(method, caller)
        message = _parse(request, await _read_body(request), rpcs.REQUEST_TYPES[method])
        seconds_left = None if ends_at is None else ends_at - asyncio.get_running_loop().time()
        return await rpc.run(self._service, message, caller, seconds_left)


def _parse(request: web.Request, body: bytes, kind: type[Message]) -> Message:
    if request.content_type == _BINARY:
        return rpcs.read_binary(body, kind)
    # Generated clients send this header, and may know newer fields. Without it, an unknown field is a typo.
    return proto_json.read(body, kind, skip_unknown="Connect-Protocol-Version" in request.headers)


def _refuse_if_not_rpc(request: web.Request) -> web.Response | None:
    def refuse(status: int, message: str, headers: Mapping[str, str] | None = None) -> web.Response:
        return _response(status, errors.report(errors.Unimplemented(message)), headers)

    if request.match_info["method"] not in rpcs.REQUEST_TYPES:
        return refuse(404, f"no such method; there are {', '.join(rpcs.REQUEST_TYPES)}")
    if request.method != "POST":
        return refuse(405, "send a POST", {"Allow": "POST"})
    if request.content_type not in (_JSON, _BINARY) or (request.charset or "utf-8").lower() != "utf-8":
        return refuse(415, f"send `Content-Type: {_JSON}`, in UTF-8", {"Accept-Post": f"{_JSON}, {_BINARY}"})
    return None


def _check_protocol(headers: Mapping[str, str]) -> None:
    if headers.get("Connect-Protocol-Version", "1") != "1":
        raise errors.InvalidArgument("Connect-Protocol-Version must be 1")
    if headers.get("Content-Encoding", "identity").lower() != "identity":
        raise errors.Unimplemented("the only supported Content-Encoding is identity")


def _timeout_seconds(headers: Mapping[str, str]) -> float | None:
    milliseconds = headers.get("Connect-Timeout-Ms")
    if milliseconds is None:
        return None
    if not re.fullmatch(r"[0-9]{1,10}", milliseconds) or not int(milliseconds):
        raise errors.InvalidArgument(
            "Connect-Timeout-Ms must be a positive whole number of at most 10 digits"
        )
    return int(milliseconds) / 1000


async def _read_body(request: web.Request) -> bytes:
    content = request.content
    if content.is_eof() and content.total_bytes <= MAX_BODY_BYTES and not content.exception():
        return content.read_nowait()  # It came with the headers, as most do, so no timer is needed.
    body = bytearray()
    try:
        async with asyncio.timeout(BODY_SECONDS):
            async for chunk in request.content.iter_any():
                body += chunk
                if len(body) > MAX_BODY_BYTES:
                    raise errors.TooLarge(f"the body is over {MAX_BODY_BYTES} bytes")
    except TimeoutError:
        raise errors.DeadlineExceeded(f"the body did not arrive within {BODY_SECONDS} s") from None
    except (OSError, HttpProcessingError, web.RequestPayloadError):
        raise errors.InvalidArgument("the body was cut short") from None
    return bytes(body)


def _error_response(error: Exception) -> web.Response:
    refusal = errors.report(error)
    headers = {"WWW-Authenticate": "Bearer"} if refusal.code is StatusCode.UNAUTHENTICATED else None
    return _response(_HTTP_STATUS[refusal.code], refusal, headers)


def _response(status: int, refusal: errors.Refusal, headers: Mapping[str, str] | None) -> web.Response:
    body = {"code": refusal.code.name.lower(), "message": refusal.message, "reason": refusal.reason}
    headers = {**refusal.metadata, **(headers or {})}
    return web.Response(status=status, body=msgspec.json.encode(body), content_type=_JSON, headers=headers)
