"""Identifies a caller by a service token, or by an end user's JWT. No error quotes any part of a token."""

import hashlib
import hmac
import math
import re
from collections.abc import Iterable
from dataclasses import dataclass
from typing import Any, TypeGuard

import jwt

from paidup.api.errors import Unauthenticated
from paidup.api.signing_keys import SigningKeys
from paidup.infra.clock import Clock
from paidup.infra.limits import is_id
from paidup.infra.settings import ServeSettings

# Allows for clock skew between the issuer and paidup.
LEEWAY_SECONDS = 5
_MAX_TOKEN_LENGTH = 8192
_JWT_SHAPE = re.compile(r"[\w-]+\.[\w-]+\.[\w-]*", re.ASCII)


@dataclass(frozen=True, slots=True)
class Caller:
    # None for the service token, which acts for any user.
    user_id: str | None


_SERVICE = Caller(None)


class ServiceTokens:
    def __init__(self, tokens: Iterable[str]) -> None:
        self._digests = [_digest(token) for token in tokens]

    def accept(self, token: str) -> bool:
        given = _digest(token)
        # Compare digests, and every one, so that timing reveals neither a token's length nor which matched.
        matches = [hmac.compare_digest(given, digest) for digest in self._digests]
        return any(matches)


class UserTokens:
    def __init__(self, settings: ServeSettings, keys: SigningKeys, clock: Clock) -> None:
        self._settings = settings
        self._keys = keys
        self._clock = clock

    async def verify(self, token: str) -> str:
        """Return the token's user id."""
        # Checks that need no key come first: they cost no fetch, and work while the issuer is down.
        header, claims = _read_unverified(token)
        algorithm = header.get("alg")
        if algorithm not in self._settings.jwt_algorithms:
            raise Unauthenticated("the token's algorithm is not accepted")
        self._check_parties(claims)
        self._check_times(claims)
        user_id = claims.get(self._settings.jwt_user_claim)
        if not is_id(user_id):
            raise Unauthenticated(f"the token's {self._settings.jwt_user_claim} claim is not a user id")

        key = await self._keys.find(header.get("kid"))
        if key is None:
            raise Unauthenticated("the token's key is not one of the issuer's")
        if algorithm not in key:
            raise Unauthenticated("the token's algorithm does not suit its key")
        try:
            jwt.api_jws.decode(token, key[algorithm], [algorithm])
        except jwt.PyJWTError:
            raise Unauthenticated("the token's signature is wrong") from None
        return user_id

    def _check_parties(self, claims: dict[str, Any]) -> None:
        audiences, parties = self._settings.jwt_audience, self._settings.jwt_authorized_parties
        if claims.get("iss") != self._settings.jwt_issuer:
            raise Unauthenticated("the token is from another issuer")
        named = claims["aud"] if isinstance(claims.get("aud"), list) else [claims.get("aud")]
        if audiences and not any(audience in named for audience in audiences):
            raise Unauthenticated("the token is for another audience")
        if parties and claims.get("azp") not in parties:
            raise Unauthenticated("the token is for another authorized party")

    def _check_times(self, claims: dict[str, Any]) -> None:
        now = self._clock.now().timestamp()
        expires, begins = claims.get("exp"), claims.get("nbf", 0)
        if not _is_time(expires):
            raise Unauthenticated("the token has no expiry")
        if expires <= now - LEEWAY_SECONDS:
            raise Unauthenticated("the token has expired")
        if not _is_time(begins) or begins > now + LEEWAY_SECONDS:
            raise Unauthenticated("the token is not valid yet")


class Authenticator:
    def __init__(self, service_tokens: ServiceTokens, user_tokens: UserTokens | None) -> None:
        self._service_tokens = service_tokens
        self._user_tokens = user_tokens

    async def identify(self, authorization: str) -> Caller:
        scheme, _, token = authorization.partition(" ")
        token = token.strip()
        if scheme.lower() != "bearer" or not token:
            raise Unauthenticated("send `authorization: Bearer <token>`")
        if self._service_tokens.accept(token):
            return _SERVICE
        if self._user_tokens is None:
            raise Unauthenticated("the token is not the service token")
        return Caller(await self._user_tokens.verify(token))


def _digest(token: str) -> bytes:
    return hashlib.sha256(token.encode(errors="replace")).digest()


def _read_unverified(token: str) -> tuple[dict[str, Any], dict[str, Any]]:
    refusal = "the token is neither the service token nor a JWT"
    if len(token) > _MAX_TOKEN_LENGTH or not _JWT_SHAPE.fullmatch(token):
        raise Unauthenticated(refusal)
    try:
        parts = jwt.decode_complete(token, options={"verify_signature": False})
    except (jwt.PyJWTError, ValueError, RecursionError):
        raise Unauthenticated(refusal) from None
    return parts["header"], parts["payload"]


def _is_time(value: object) -> TypeGuard[float]:
    return type(value) is int or (type(value) is float and math.isfinite(value))
