"""Checks the settings, and salvages the good ones so that other checks can still run.

Compares the settings for end users' tokens with what their issuer publishes.
"""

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

from paidup.doctor.results import Result, Verdict, attempt
from paidup.infra.errors import printable
from paidup.infra.settings import PREFIX, ServeSettings, Settings, SettingsError, load

# They only satisfy validation: a check that needs a broken setting is skipped.
_STAND_INS = {
    "database_url": "postgresql://unset.invalid",
    "redis_url": "redis://unset.invalid",
    "chargebee_url": "http://unset.invalid/api/v2",
    "chargebee_api_key": "unset",
    "primer_url": "http://unset.invalid",
    "primer_api_key": "unset",
    "read_only": True,
}
NAME = "token issuer"
T = TypeVar("T")
_MAX_BYTES = 256 * 1024
_REACH = "Check PAIDUP_JWT_ISSUER and PAIDUP_JWT_JWKS_URL against a real token's `iss`, and the network."


PRIMER_SANDBOX_HOST = "api.sandbox.primer.io"


class Account(Enum):
    TEST = auto()
    LOOPBACK = auto()
    # Or not known to be anything else.
    LIVE = auto()


def accounts_of(settings: Settings) -> dict[str, Account]:
    return {
        "Chargebee": _account(settings.chargebee_base_url, r"[a-z0-9-]+-test\.chargebee\.com"),
        "Primer": _account(settings.primer_url, re.escape(PRIMER_SANDBOX_HOST)),
    }


def _account(address: str, test_host: str) -> Account:
    host = URL(address).raw_host or ""
    if re.fullmatch(test_host, host):
        return Account.TEST
    try:
        is_loopback = host == "localhost" or ipaddress.ip_address(host).is_loopback
    except ValueError:
        is_loopback = False
    return Account.LOOPBACK if is_loopback else Account.LIVE


@dataclass(frozen=True)
class Configuration:
    settings: Settings
    broken: frozenset[str]

    def lacks(self, *fields: str) -> str | None:
        """Why a check that needs these cannot run."""
        names = [PREFIX + field.upper() for field in fields if field in self.broken]
        return f"Needs {' and '.join(names)}" if names else None


def read() -> Configuration:
    broken: set[str] = set()
    while True:
        try:
            return Configuration(load(Settings, **dict(map(_stand_in, broken))), frozenset(broken))
        except SettingsError as error:
            found = {line.partition(":")[0].removeprefix(PREFIX).lower() for line in _problems(error)}
            if "chargebee_site" in found & broken:  # The site was all that named Chargebee.
                found.add("chargebee_url")
            if found <= broken:
                raise
            broken |= found


def _stand_in(name: str) -> tuple[str, object]:
    field = Settings.model_fields[name]
    return PREFIX + name.upper() if field.validation_alias else name, _STAND_INS.get(name, field.default)


def _problems(error: SettingsError) -> list[str]:
    return [line.strip() for line in str(error).splitlines()[1:]]


def check_settings(configuration: Configuration) -> Result:
    problems = _misspelt()
    try:
        load(ServeSettings)
    except SettingsError as error:
        problems = _problems(error) + problems
    accounts = accounts_of(configuration.settings)
    is_mixed = (accounts["Chargebee"], accounts["Primer"]) == (Account.LIVE, Account.TEST)
    # Behind a proxy, nothing tells what kind of site it is.
    if is_mixed and ".chargebee.com/" in configuration.settings.chargebee_base_url:
        problems.append(f"{PREFIX}PRIMER_URL: is Primer's sandbox, so test payments would pay a live site")
    if problems:
        fix = "Correct these variables; docs/settings.md describes each."
        return Result("settings", Verdict.FAULT, "Incomplete or malformed", fix, tuple(problems))
    if configuration.settings.read_only:
        return Result("settings", Verdict.NOTE, "Valid, and read-only: no balance changes")
    return Result("settings", Verdict.OK, "Complete and valid")


def _misspelt() -> list[str]:
    """The service ignores these in silence, and one of them may be meant to keep it read-only."""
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
