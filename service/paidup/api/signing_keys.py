"""The token issuer's public keys: fetched on demand, cached, and refreshed to follow rotations."""

import asyncio
import json
import math
from collections.abc import Sequence
from contextlib import suppress
from datetime import datetime
from typing import Any

import aiohttp
import jwt
import structlog

from paidup.api.errors import KeysUnavailable
from paidup.infra.clock import Clock
from paidup.infra.errors import describe
from paidup.infra.tasks import cancel

log = structlog.get_logger()

# How long a key that the issuer has removed goes on working.
FRESH_SECONDS = 300
# How long cached keys work while the issuer is unreachable.
USABLE_SECONDS = 3600
# The least time between fetches, whatever callers send.
PAUSE_SECONDS = 5
FETCH_SECONDS = 3
# How long a call whose key is cached waits for a newer set.
_WAIT_SECONDS = 1
_MAX_SET_BYTES = 256 * 1024
_MIN_RSA_BITS = 2048
_CURVES = {"ES256": ["P-256"], "ES384": ["P-384"], "ES512": ["P-521"], "EdDSA": ["Ed25519", "Ed448"]}

# One published key, prepared for each algorithm that it may be used with.
Key = dict[str, jwt.PyJWK]


class SigningKeys:
    def __init__(self, url: str, algorithms: Sequence[str], clock: Clock) -> None:
        self._url = url
        self._algorithms = algorithms
        self._clock = clock
        self._keys: dict[str | None, Key] = {}
        self._fetched_at: datetime | None = None
        self._tried_at: datetime | None = None
        self._is_failing = False
        self._fetch: asyncio.Task[None] | None = None

    async def find(self, key_id: str | None) -> Key | None:
        """Return the key, or None if the issuer has no such key."""
        key = self._cached(key_id)
        if key is not None and self._age(self._fetched_at) < FRESH_SECONDS:
            return key
        if self._fetch is None and self._age(self._tried_at) >= PAUSE_SECONDS:
            self._fetch = asyncio.create_task(self._refresh())
        if self._fetch is not None and (key is None or not self._is_failing):
            # Unlike a bare await, this leaves the shared fetch running when one caller hangs up.
            await asyncio.wait([self._fetch], timeout=None if key is None else _WAIT_SECONDS)
        key = self._cached(key_id)
        if key is None and self._is_failing:
            raise KeysUnavailable
        return key

    async def close(self) -> None:
        if self._fetch is not None:
            await cancel(self._fetch)

    def _cached(self, key_id: str | None) -> Key | None:
        return self._keys.get(key_id) if self._age(self._fetched_at) < USABLE_SECONDS else None

    def _age(self, moment: datetime | None) -> float:
        # Absolute, so that setting the clock back cannot keep keys fresh or hold up fetches.
        return math.inf if moment is None else abs((self._clock.now() - moment).total_seconds())

    async def _refresh(self) -> None:
        try:
            self._keys = _read_set(await self._download(), self._algorithms)
        except Exception as error:  # After any failure, callers must learn that the keys are unknown.
            self._is_failing = True
            # aiohttp's messages can repeat the URL, and with it a password.
            is_safe = not isinstance(error, aiohttp.ClientError)
            log.warning("jwks_unavailable", cause=describe(error) if is_safe else type(error).__name__)
        else:
            self._is_failing, self._fetched_at = False, self._clock.now()
            if not any(self._keys.values()):
                log.warning("jwks_has_no_usable_key", algorithms=list(self._algorithms))
        finally:
            self._tried_at, self._fetch = self._clock.now(), None

    async def _download(self) -> bytes:
        async with (
            asyncio.timeout(FETCH_SECONDS),
            aiohttp.ClientSession(headers={"Accept": "application/json", "User-Agent": "paidup"}) as session,
            session.get(self._url, allow_redirects=False) as response,
        ):
            if response.status != 200:
                raise ValueError(f"the answer has status {response.status}")
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > _MAX_SET_BYTES:
                    raise ValueError(f"the answer is over {_MAX_SET_BYTES} bytes")
            return bytes(body)


def _read_set(body: bytes, algorithms: Sequence[str]) -> dict[str | None, Key]:
    document = json.loads(body)
    if not isinstance(document, dict) or not isinstance(document.get("keys"), list):
        raise ValueError("the answer is not a key set")
    keys: dict[str | None, Key] = {}
    for published in document["keys"]:
        if isinstance(published, dict) and isinstance(published.get("kid"), str | None):
            keys.setdefault(published.get("kid"), {}).update(_read_key(published, algorithms))
    if len(keys) == 1:  # A token need not name the only key.
        [keys[None]] = keys.values()
    return keys


def _read_key(published: dict[str, Any], algorithms: Sequence[str]) -> Key:
    key = {}
    for algorithm in algorithms:
        # One odd key must not spoil the rest of the set.
        with suppress(jwt.PyJWTError, ValueError, TypeError, KeyError):
            if _can_verify(published, algorithm):
                prepared = jwt.PyJWK(published, algorithm)
                if published["kty"] != "RSA" or prepared.key.key_size >= _MIN_RSA_BITS:
                    key[algorithm] = prepared
    return key


def _can_verify(published: dict[str, Any], algorithm: str) -> bool:
    return (
        published.get("use", "sig") == "sig"
        and "verify" in published.get("key_ops", ["verify"])
        and "d" not in published  # Anyone can sign with a private key that was published.
        and published.get("alg", algorithm) == algorithm
        and (published["crv"] in _CURVES[algorithm] if algorithm in _CURVES else published["kty"] == "RSA")
    )
