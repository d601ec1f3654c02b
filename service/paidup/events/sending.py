"""One HTTP request to a receiver or to the chat, bounded in time and size.

A URL can hold a secret, and both aiohttp's errors and a server's answers can quote it. So neither is kept:
a failure is described in our own words.
"""

import asyncio
import errno
import hashlib
import os
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass

import aiohttp
from pydantic import SecretStr
from standardwebhooks import Webhook
from yarl import URL

from paidup.infra.clock import Clock, to_unix

# An answer is read only so that its connection can be used again.
MAX_ANSWER_BYTES = 64 * 1024
_READ_ANSWER_SECONDS = 0.5
MAX_RETRY_AFTER_SECONDS = 3600


@dataclass(frozen=True)
class Failure:
    error: str
    # The wait that the server asked for.
    retry_after: int = 0


def name_of(url: SecretStr) -> str:
    """Return a name for the URL that is safe to store and show: its host, and a digest of the whole."""
    text = url.get_secret_value()
    return f"{URL(text).raw_host}~{hashlib.sha256(text.encode()).hexdigest()[:8]}"


def new_session() -> aiohttp.ClientSession:
    return aiohttp.ClientSession(
        headers={"Content-Type": "application/json", "User-Agent": "paidup", "Accept-Encoding": "identity"},
        cookie_jar=aiohttp.DummyCookieJar(),
        auto_decompress=False,
    )


def signed_headers(secrets: Sequence[SecretStr], event_id: str, body: bytes) -> dict[str, str]:
    """Sign with every secret, so that during a rotation a receiver may know any one of them."""
    now = Clock().now()  # The receiver compares it with its own wall clock.
    signatures = (Webhook(secret.get_secret_value()).sign(event_id, now, body.decode()) for secret in secrets)
    return {
        "webhook-id": event_id,
        "webhook-timestamp": str(to_unix(now)),
        "webhook-signature": " ".join(signatures),
    }


async def post(
    session: aiohttp.ClientSession, url: SecretStr, body: bytes, headers: Mapping[str, str], seconds: float
) -> Failure | None:
    """Return None if the server answers 2xx in time, whatever follows the status."""
    try:
        async with asyncio.timeout(seconds):
            response = await session.post(
                url.get_secret_value(), data=body, headers=headers, allow_redirects=False
            )
    except TimeoutError:
        return Failure(f"no answer in {seconds:g} s")
    except (aiohttp.ClientError, OSError, ValueError) as error:
        return Failure(_describe(error))
    async with response:
        await _discard_answer(response)
    if 200 <= response.status < 300:
        return None
    asked = response.headers.get("Retry-After", "")
    retry_after = int(asked) if asked.isascii() and asked.isdecimal() and len(asked) < 10 else 0
    redirect = ", and redirects are not followed" if 300 <= response.status < 400 else ""
    return Failure(f"HTTP {response.status}{redirect}", min(retry_after, MAX_RETRY_AFTER_SECONDS))


async def _discard_answer(response: aiohttp.ClientResponse) -> None:
    left = MAX_ANSWER_BYTES
    with suppress(TimeoutError, aiohttp.ClientError, OSError):
        async with asyncio.timeout(_READ_ANSWER_SECONDS):
            while left > 0 and (chunk := await response.content.read(left)):
                left -= len(chunk)
    if not response.content.at_eof():
        response.close()


def _describe(error: Exception) -> str:
    match error:
        case aiohttp.ClientConnectorCertificateError():
            return "its TLS certificate is not trusted"
        case aiohttp.ClientSSLError():
            return "the TLS handshake failed"
        case aiohttp.ClientConnectorDNSError():
            return "its host name was not found"
        case OSError(errno=number) if number in errno.errorcode:
            return f"the connection failed ({os.strerror(number or 0).lower()})"
        case aiohttp.ServerDisconnectedError():
            return "it closed the connection without an answer"
        case aiohttp.ClientResponseError():
            return "its answer is not valid HTTP, or has oversized headers"
    return f"the request failed ({type(error).__name__})"
