"""An identity provider on loopback: it publishes keys, and signs end users' tokens."""

import asyncio
import base64
import json
from contextlib import asynccontextmanager
from functools import cache

import jwt
from aiohttp import web
from aiohttp.test_utils import TestServer
from cryptography.hazmat.primitives.asymmetric import ec, ed25519, rsa

AUDIENCE = "paidup"
FAR_FUTURE = 2**33
ABSENT = object()


@cache
def private_key(name, algorithm):
    if algorithm == "EdDSA":
        return ed25519.Ed25519PrivateKey.generate()
    if algorithm == "ES256":
        return ec.generate_private_key(ec.SECP256R1())
    return rsa.generate_private_key(65537, 1024 if name == "short" else 2048)


def public_jwk(name, algorithm="RS256"):
    key = private_key(name, algorithm).public_key()
    return jwt.get_algorithm_by_name(algorithm).to_jwk(key, as_dict=True) | {"kid": name, "alg": algorithm}


def _encoded(part):
    if isinstance(part, dict):
        part = json.dumps({name: value for name, value in part.items() if value is not ABSENT}).encode()
    return base64.urlsafe_b64encode(part).rstrip(b"=").decode()


class Issuer:
    def __init__(self):
        self.keys = [public_jwk("first")]
        self.fetches = 0
        # Makes the answer, in place of the keys.
        self.fault = None
        self.answering = asyncio.Event()
        self.answering.set()

    @classmethod
    @asynccontextmanager
    async def started(cls):
        issuer, application = cls(), web.Application()
        application.add_routes([web.get("/.well-known/jwks.json", issuer._serve)])
        application.add_routes([web.get("/.well-known/openid-configuration", issuer._describe)])
        async with TestServer(application, host="127.0.0.1") as issuer.server:
            issuer.url = str(issuer.server.make_url("/"))
            issuer.jwks_url = f"{issuer.url}.well-known/jwks.json"
            issuer.settings = {"jwt_issuer": issuer.url, "jwt_audience": AUDIENCE}
            try:
                yield issuer
            finally:
                issuer.answering.set()

    async def _describe(self, _):
        return web.json_response({"issuer": self.url, "jwks_uri": self.jwks_url})

    async def _serve(self, _):
        self.fetches += 1
        await self.answering.wait()
        return self.fault() if self.fault else web.json_response({"keys": self.keys})

    def token(self, key="first", algorithm="RS256", header=None, secret=None, **claims):
        """Put together here, because PyJWT refuses to make some of the bad ones."""
        header = {"alg": algorithm, "kid": key} | (header or {})
        claims = {"iss": self.url, "aud": AUDIENCE, "sub": "user-1", "exp": FAR_FUTURE} | claims
        signed = f"{_encoded(header)}.{_encoded(claims)}"
        signer = jwt.get_algorithm_by_name(algorithm)
        return f"{signed}.{_encoded(signer.sign(signed.encode(), secret or private_key(key, algorithm)))}"
