"""Compares the settings for end users' tokens with what their issuer publishes."""

from typing import TypeVar

import aiohttp
import msgspec

from paidup.infra.errors import printable
from paidup.infra.settings import ServeSettings, SettingsError, load
from paidup.operations.doctor.results import Result, Verdict, attempt

NAME = "token issuer"
T = TypeVar("T")
_MAX_BYTES = 256 * 1024
_REACH = "Check PAIDUP_JWT_ISSUER and PAIDUP_JWT_JWKS_URL against a real token's `iss`, and the network."


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str = ""


class _KeySet(msgspec.Struct):
    keys: list[msgspec.Raw]


async def check_issuer(seconds: float) -> list[Result]:
    """Nothing, unless an issuer is set. The check of the settings names a malformed one."""
    try:
        settings = load(ServeSettings)
    except SettingsError:
        return []
    if settings.jwt_issuer is None or settings.jwks_url is None:
        return []
    return [await attempt(NAME, _compare(settings.jwt_issuer, settings.jwks_url), seconds, _REACH)]


async def _compare(issuer: str, jwks_url: str) -> Result:
    async with aiohttp.ClientSession(
        headers={"Accept": "application/json", "User-Agent": "paidup"}
    ) as session:
        found: _Discovery | None = None
        # The second place tells of an issuer that is mistyped, where the keys' address is right.
        for base in dict.fromkeys((issuer.rstrip("/"), jwks_url.partition("/.well-known/")[0])):
            found = found or await _read(session, f"{base}/.well-known/openid-configuration", _Discovery)
        keys = await _read(session, jwks_url, _KeySet)
    if found and found.issuer != issuer:
        saw = f"It calls itself {printable(found.issuer[:200])}, so every token would be refused"
        return Result(NAME, Verdict.FAULT, saw, "Set PAIDUP_JWT_ISSUER to exactly that.")
    if keys is None or not keys.keys:
        where = (
            f"Set PAIDUP_JWT_JWKS_URL to {printable(found.jwks_uri[:200])}."
            if found and found.jwks_uri
            else _REACH
        )
        return Result(
            NAME, Verdict.FAULT, "No signing keys were found, so every token would be refused", where
        )
    if found is None:
        saw = "Its keys were read, but it has no discovery document to compare its name with"
        return Result(NAME, Verdict.NOTE, saw, "Compare PAIDUP_JWT_ISSUER with a real token's `iss`.")
    return Result(NAME, Verdict.OK, "Its discovery document agrees, and its keys were read")


async def _read(session: aiohttp.ClientSession, url: str, kind: type[T]) -> T | None:
    try:
        async with session.get(url, allow_redirects=False) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MAX_BYTES:
                    return None
            return msgspec.json.decode(body, type=kind) if response.status == 200 else None
    except (aiohttp.ClientError, msgspec.DecodeError):
        return None
