"""HTTP to one provider, with a rate limit, a circuit breaker, a timeout, and retries of reads."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from datetime import datetime
from email.utils import parsedate_to_datetime
from enum import Enum, auto
from typing import TypeVar
from urllib.parse import quote, urlencode

import aiohttp
import msgspec
import structlog
import tenacity
from yarl import URL

from paidup.infra.clock import Clock, as_utc
from paidup.infra.errors import ReadOnly, describe
from paidup.infra.telemetry import Telemetry
from paidup.providers.budget import Gate, is_patient, wait_for_turn
from paidup.providers.circuit import Circuit
from paidup.providers.errors import (
    CallFailed,
    KeyRefused,
    NotSent,
    Rejected,
    Throttled,
    Unavailable,
    Unconfirmed,
    Unreadable,
)
from paidup.providers.metrics import CallMetrics, Condition

log = structlog.get_logger()

READ_ATTEMPTS = 3
MAX_REPLY_BYTES = 32 * 2**20
MAX_PAUSE_SECONDS = 900
# Chargebee allows a site 50 reads at once, for all replicas and other programs.
_MAX_CALLS_AT_ONCE = 24

T = TypeVar("T")
Parameters = Mapping[str, str | int]
# Finds the error code, and the parameter at fault, in an error's body. Empty if it is not the provider's.
ErrorReader = Callable[[bytes], tuple[str, str]]


@dataclass(frozen=True)
class Reply:
    status: int
    headers: Mapping[str, str]
    body: bytes
    served_at: datetime


class Outcome(Enum):
    DONE = auto()
    NOT_SENT = auto()
    # The provider has finished with the request, and answered an error.
    FAILED = auto()
    # The request may still be on its way, or running.
    UNKNOWN = auto()


@dataclass(frozen=True)
class WriteResult:
    outcome: Outcome
    body: bytes = b""
    error: Exception | None = None
    replayed: bool = False
    # The provider refused it without processing it: a wrong key, too many requests, or maintenance.
    turned_away: bool = False


class _Transient(Exception):
    """An error that a quick retry may cure."""

    def __init__(self, error: Exception) -> None:
        self.error = error


def path_of(*segments: str) -> str:
    return "".join(f"/{quote(segment, safe='')}" for segment in segments)


class Transport:
    def __init__(
        self,
        provider: str,
        base_url: str,
        headers: Mapping[str, str],
        read_error: ErrorReader,
        gate: Gate,
        clock: Clock,
        timeout_seconds: float,
        telemetry: Telemetry,
        *,
        read_only: bool = False,
    ) -> None:
        self.watch = CallMetrics(provider, telemetry)
        self._read_only = read_only
        self.provider = provider
        self.timeout_seconds = timeout_seconds
        self.circuit = Circuit(provider)
        # By the provider's clock, so it is never in the provider's future, however wrong our clock is.
        self.last_answered_at = clock.now()
        self.base_url = base_url
        self._read_error = read_error
        self.gate = gate
        self._clock = clock
        self._session = aiohttp.ClientSession(
            headers={"Accept": "application/json", "User-Agent": "paidup", **headers},
            cookie_jar=aiohttp.DummyCookieJar(),
            connector=aiohttp.TCPConnector(limit=0),
        )
        # Not the connector's own limit, where a wait would count as a provider timeout.
        self._connections = asyncio.Semaphore(_MAX_CALLS_AT_ONCE)

    async def close(self) -> None:
        await self._session.close()

    def condition(self) -> Condition:
        return self.watch.condition(is_circuit_open=not self.circuit.is_closed)

    async def ask(
        self,
        method: str,
        path: str,
        read: Callable[[bytes], T],
        form: Parameters | None = None,
        *,
        json: object = None,
    ) -> T:
        """Send once, without an intent. Only for a request that is harmless to repeat, as its job will."""
        reply = await self.send(method, path, form, json=json)
        if failure := self.failure_of(reply) or self._not_json_error(reply):
            raise failure
        try:
            return read(reply.body)
        except Unreadable as unreadable:
            raise Unconfirmed(str(unreadable)) from None

    async def get(self, path: str, query: Parameters | None = None) -> Reply:
        retrying = tenacity.AsyncRetrying(
            retry=tenacity.retry_if_exception_type(_Transient),
            stop=tenacity.stop_after_attempt(READ_ATTEMPTS),
            wait=tenacity.wait_random_exponential(multiplier=0.1, max=2),
            reraise=True,
        )
        try:
            return await retrying(self._get_once, f"{path}?{urlencode(query)}" if query else path)
        except _Transient as transient:
            raise transient.error from None

    async def _get_once(self, target: str) -> Reply:
        try:
            reply = await self.send("GET", target)
        except (CallFailed, Unavailable) as error:
            raise _Transient(error) from None
        if (failure := self.failure_of(reply)) is None:
            if not_json := self._not_json_error(reply):
                raise _Transient(not_json)
            return reply
        if reply.status == 503 and "Retry-After" in reply.headers:
            raise failure
        if reply.status >= 500 or reply.status == 408 or self._is_contention(reply):
            raise _Transient(failure)
        if reply.status == 429 and is_patient():  # The gate makes the next try wait.
            raise _Transient(failure)
        raise failure

    async def send(
        self,
        method: str,
        target: str,
        form: Parameters | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        json: object = None,
        timeout_seconds: float | None = None,
    ) -> Reply:
        """Send once, and return any answer. Only `NotSent` proves that the provider did nothing."""
        if self._read_only and method != "GET":
            raise ReadOnly
        if timeout_seconds:  # A charge can take minutes. Its queue's workers bound how many there are.
            return await self._send(method, target, form, headers, json, timeout_seconds)
        try:
            async with asyncio.timeout(self.timeout_seconds):
                await self._connections.acquire()
        except TimeoutError:
            raise NotSent(f"every connection to {self.provider} is in use") from None
        try:
            return await self._send(method, target, form, headers, json, self.timeout_seconds)
        finally:
            self._connections.release()

    async def _send(
        self,
        method: str,
        target: str,
        form: Parameters | None,
        headers: Mapping[str, str] | None,
        json: object,
        timeout_seconds: float,
    ) -> Reply:
        with self.circuit.admit() as report:
            await wait_for_turn(self.gate, self.provider)
            try:
                with self.watch.call(method, target) as call:
                    async with asyncio.timeout(timeout_seconds or self.timeout_seconds):
                        reply = await self.exchange(method, target, form, json, headers)
                    call.status, call.is_key_refused = reply.status, self._is_key_refused(reply)
            except aiohttp.ClientConnectorError as error:
                report(False)
                raise NotSent(f"{self.provider} cannot be reached ({describe(error)})") from None
            except (aiohttp.ClientError, OSError, TimeoutError) as error:
                report(False)
                # Only the type: aiohttp's messages can repeat the request's headers.
                raise self._fault(f"{self.provider} did not answer ({type(error).__name__})") from None
            report(reply.status < 500)
        if reply.status == 429 and not self._is_contention(reply):
            log.warning("provider_throttled", provider=self.provider, seconds=self._pause_of(reply))
            await self.gate.pause(self._pause_of(reply))
        return reply

    async def exchange(
        self,
        method: str,
        target: str,
        form: Parameters | None,
        json: object,
        headers: Mapping[str, str] | None,
    ) -> Reply:
        url = URL(self.base_url + target, encoded=True)
        async with self._session.request(
            method, url, data=form, json=json, headers=headers, allow_redirects=False
        ) as response:
            body = bytearray()
            async for chunk in response.content.iter_any():
                body += chunk
                if len(body) > MAX_REPLY_BYTES:
                    raise Unreadable(f"{self.provider}'s answer is over {MAX_REPLY_BYTES} bytes")
        served_at = _http_date(response.headers.get("Date", "")) or self._clock.now()
        self.last_answered_at = served_at
        return Reply(response.status, response.headers, bytes(body), served_at)

    def failure_of(self, reply: Reply) -> Exception | None:
        if reply.status == 200:
            return None
        code, parameter = self._read_error(reply.body)
        message = f"{self.provider} answered {reply.status} {code}".strip()
        if reply.status == 429:
            pause = 1 if self._is_contention(reply) else self._pause_of(reply)
            return Throttled(message, pause, is_singled_out=self.watch.served_between_refusals)
        if reply.status == 503:
            return Unavailable(message, retry_in=self._pause_of(reply, default=2))
        if reply.status >= 500 or reply.status == 408:
            return self._fault(message)
        if self._is_key_refused(reply):
            # Our key or address is wrong. All work waits for a fix, and uses up no attempts.
            log.error("provider_misconfigured", provider=self.provider, status=reply.status, code=code)
            return KeyRefused(f"{message}; check its URL and API key", retry_in=15)
        return Rejected(self.provider, reply.status, code, parameter)

    def _not_json_error(self, reply: Reply) -> Exception | None:
        """Treat a body that is not JSON, such as a proxy's page, as a transient error."""
        try:
            msgspec.json.decode(reply.body, type=msgspec.Raw)
        except msgspec.DecodeError:
            return self._fault(f"{self.provider}'s answer is not JSON")
        except RecursionError:
            pass  # Decoding the record reports this.
        return None

    def _is_key_refused(self, reply: Reply) -> bool:
        # 413 and 414 are a proxy's answers, without the provider's body, but about this request alone.
        if reply.status in (200, 408, 413, 414, 429) or reply.status >= 500:
            return False
        return reply.status in (401, 403) or self._read_error(reply.body)[0] in ("", "site_not_found")

    def _fault(self, message: str) -> Exception:
        return CallFailed(message) if self.circuit.is_closed else Unavailable(message)

    def _is_contention(self, reply: Reply) -> bool:
        """Chargebee also says 429 when one resource is busy, which is no reason to pause the site."""
        return reply.status == 429 and self._read_error(reply.body)[0] == "lock_timeout"

    def _pause_of(self, reply: Reply, default: float = 10) -> float:
        text = reply.headers.get("Retry-After", "").strip()
        if text.isdecimal():
            default = int(text[:9])
        elif until := _http_date(text):
            default = (until - reply.served_at).total_seconds()
        return min(max(default, 0.1), MAX_PAUSE_SECONDS)


def _http_date(text: str) -> datetime | None:
    try:
        return as_utc(parsedate_to_datetime(text))
    except (ValueError, OverflowError):
        return None
