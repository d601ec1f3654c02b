"""Checks the settings, and compares those for end users' tokens with what the issuer publishes."""

import difflib
import ipaddress
import os
import re
from dataclasses import dataclass
from enum import Enum, auto
from typing import TypeVar

import aiohttp
import msgspec
from yarl import URL

from paidup.doctor.results import FAULT, NOTE, OK, Result, run_check
from paidup.infra.errors import printable
from paidup.infra.settings import PREFIX, ServeSettings, Settings, SettingsError, load

# These only satisfy validation. A check that needs a broken setting is skipped.
_PLACEHOLDERS = {
    "database_url": "postgresql://unset.invalid",
    "redis_url": "redis://unset.invalid",
    "chargebee_url": "http://unset.invalid/api/v2",
    "chargebee_api_key": "unset",
    "primer_url": "http://unset.invalid",
    "primer_api_key": "unset",
    "read_only": True,
    "event_secret": "whsec_" + "A" * 32,
}
_ISSUER = "token issuer"
T = TypeVar("T")
_MAX_BYTES = 256 * 1024
_FIX_ISSUER = "Check PAIDUP_JWT_ISSUER and PAIDUP_JWT_JWKS_URL against a real token's `iss`, and the network."
PRIMER_SANDBOX_HOST = "api.sandbox.primer.io"


class AccountKind(Enum):
    TEST = auto()
    LOOPBACK = auto()
    # Or unknown, which is treated as live.
    LIVE = auto()


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    broken: frozenset[str]

    def skip_reason(self, *fields: str) -> str | None:
        names = [PREFIX + field.upper() for field in fields if field in self.broken]
        return f"Needs {' and '.join(names)}" if names else None


def read() -> Configuration:
    """Load the settings, with placeholders for the broken ones so that other checks can still run."""
    broken: set[str] = set()
    while True:
        try:
            return Configuration(load(Settings, **dict(map(_placeholder, broken))), frozenset(broken))
        except SettingsError as error:
            found = {line.partition(":")[0].removeprefix(PREFIX).lower() for line in _problems(error)}
            if "chargebee_site" in found & broken:  # The site was all that named Chargebee.
                found.add("chargebee_url")
            if found <= broken:
                raise
            broken |= found


def check_settings(configuration: Configuration) -> Result:
    problems = _misspelt()
    try:
        load(ServeSettings)
    except SettingsError as error:
        problems = _problems(error) + problems
    accounts = account_kinds(configuration.settings)
    is_mixed = (accounts["Chargebee"], accounts["Primer"]) == (AccountKind.LIVE, AccountKind.TEST)
    # Behind a proxy, the URL does not show whether the site is live.
    if is_mixed and ".chargebee.com/" in configuration.settings.chargebee_base_url:
        problems.append(f"{PREFIX}PRIMER_URL: is Primer's sandbox, so test payments would pay a live site")
    if problems:
        fix = "Correct these variables; docs/settings.md describes each."
        return Result("settings", FAULT, "Incomplete or malformed", fix, tuple(problems))
    if configuration.settings.read_only:
        return Result("settings", NOTE, "Valid, and read-only: no balance changes")
    return Result("settings", OK, "Complete and valid")


def _placeholder(name: str) -> tuple[str, object]:
    field = Settings.model_fields[name]
    return PREFIX + name.upper() if field.validation_alias else name, _PLACEHOLDERS.get(name, field.default)


def _problems(error: SettingsError) -> list[str]:
    return [line.strip() for line in str(error).splitlines()[1:]]


def _misspelt() -> list[str]:
    """Find misspelt variables. The service ignores them, and one may be meant to keep it read-only."""
    known = [name.upper() for name in ServeSettings.model_fields]
    given = sorted(
        name.upper().removeprefix(PREFIX) for name in os.environ if name.upper().startswith(PREFIX)
    )
    return [
        f"{PREFIX}{name}: is not a setting; did you mean {PREFIX}{meant}?"
        for name in given
        if name not in known
        for meant in difflib.get_close_matches(name, known, n=1, cutoff=0.85)
    ]


def account_kinds(settings: Settings) -> dict[str, AccountKind]:
    return {
        "Chargebee": _account_kind(settings.chargebee_base_url, r"[a-z0-9-]+-test\.chargebee\.com"),
        "Primer": _account_kind(settings.primer_url, re.escape(PRIMER_SANDBOX_HOST)),
    }


def _account_kind(address: str, test_host: str) -> AccountKind:
    host = URL(address).raw_host or ""
    if re.fullmatch(test_host, host):
        return AccountKind.TEST
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    return AccountKind.LOOPBACK if is_loopback else AccountKind.LIVE


# The token issuer


class _Discovery(msgspec.Struct):
    issuer: str
    jwks_uri: str = ""


class _KeySet(msgspec.Struct):
    keys: list[msgspec.Raw]


async def check_issuer(seconds: float) -> list[Result]:
    """Return no result unless an issuer is set. `check_settings` reports a malformed one."""
    try:
        settings = load(ServeSettings)
    except SettingsError:
        return []
    if settings.jwt_issuer is None or settings.jwks_url is None:
        return []
    return [
        await run_check(
            _ISSUER, _compare_issuer(settings.jwt_issuer, settings.jwks_url), seconds, _FIX_ISSUER
        )
    ]


async def _compare_issuer(issuer: str, jwks_url: str) -> Result:
    async with aiohttp.ClientSession(
        headers={"Accept": "application/json", "User-Agent": "paidup"}
    ) as session:
        found: _Discovery | None = None
        # The second URL finds a mistyped issuer, if the keys' URL is right.
        for base in dict.fromkeys((issuer.rstrip("/"), jwks_url.partition("/.well-known/")[0])):
            found = found or await _get_json(session, f"{base}/.well-known/openid-configuration", _Discovery)
        keys = await _get_json(session, jwks_url, _KeySet)
    if found and found.issuer != issuer:
        saw = f"It calls itself {printable(found.issuer[:200])}, so every token would be refused"
        return Result(_ISSUER, FAULT, saw, "Set PAIDUP_JWT_ISSUER to exactly that.")
    if keys is None or not keys.keys:
        where = (
            f"Set PAIDUP_JWT_JWKS_URL to {printable(found.jwks_uri[:200])}."
            if found and found.jwks_uri
            else _FIX_ISSUER
        )
        return Result(_ISSUER, FAULT, "No signing keys were found, so every token would be refused", where)
    if found is None:
        saw = "Its keys were read, but it has no discovery document to compare its name with"
        return Result(_ISSUER, NOTE, saw, "Compare PAIDUP_JWT_ISSUER with a real token's `iss`.")
    return Result(_ISSUER, OK, "Its discovery document agrees, and its keys were read")


async def _get_json(session: aiohttp.ClientSession, url: str, kind: type[T]) -> T | None:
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
