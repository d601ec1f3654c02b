"""Which web pages may read the answers to their calls."""

from collections.abc import Iterable

from aiohttp import web

_PREFLIGHT = {
    "Access-Control-Allow-Methods": "POST",
    "Access-Control-Allow-Headers": (
        "Authorization, Content-Type, Connect-Protocol-Version, Connect-Timeout-Ms, X-User-Agent"
    ),
    "Access-Control-Max-Age": "7200",
}


class Cors:
    """Credentials are never allowed: a token travels in a header, and cookies mean nothing here."""

    def __init__(self, origins: Iterable[str]) -> None:
        self._origins = frozenset(origins)

    def preflight(self, request: web.Request) -> web.Response | None:
        """The answer, if the request is a browser's preflight."""
        if request.method != "OPTIONS" or "Access-Control-Request-Method" not in request.headers:
            return None
        if request.headers.get("Origin") not in self._origins:
            return web.Response(status=403, text="this origin is not in PAIDUP_CORS_ORIGINS")
        return web.Response(status=204, headers=_PREFLIGHT)

    def mark(self, request: web.Request, response: web.Response) -> None:
        response.headers["Vary"] = "Origin"
        origin = request.headers.get("Origin", "")
        if origin in self._origins:
            response.headers["Access-Control-Allow-Origin"] = origin
            response.headers["Access-Control-Expose-Headers"] = "Retry-After, Paidup-Reason"
