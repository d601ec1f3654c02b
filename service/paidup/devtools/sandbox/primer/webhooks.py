"""Signs, sends and retries webhooks."""

import asyncio
import base64
import contextlib
import heapq
import hmac
import itertools
import logging
import time
from collections import deque
from dataclasses import dataclass, replace

import aiohttp
import msgspec

from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Json

RETRY_DELAYS_SECONDS = (10, 60, 300, 600, 900)  # After the last, the event is dropped for good.
ANSWER_TIMEOUT_SECONDS = 10
CONCURRENT_DELIVERIES = 32
MAX_LOGGED_DELIVERIES = 50_000

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class Webhook:
    body: Json
    payment_id: str | None
    carries_time: bool = True
    signed: bool = True
    attempts: int = 0
    signed_at: int | None = None


def signature(secret: str, body: bytes) -> str:
    return base64.b64encode(hmac.digest(secret.encode(), body, "sha256")).decode()


class Webhooks:
    def __init__(self, clock: Clock, switches: Switches) -> None:
        self._clock = clock
        self._switches = switches
        self.deliveries: deque[Json] = deque(maxlen=MAX_LOGGED_DELIVERIES)
        self._sequence = itertools.count()
        self._held: list[tuple[int, Webhook]] = []
        self._retries: list[tuple[float, int, Webhook]] = []  # A heap, by the time each is due.
        self._retries_changed = asyncio.Event()
        self._slots = asyncio.Semaphore(CONCURRENT_DELIVERIES)
        self._in_flight: set[asyncio.Task[None]] = set()
        self._session: aiohttp.ClientSession
        self._retry_task: asyncio.Task[None]

    def start(self) -> None:
        # A new connection each time, so that a receiver's restart does not cost a delivery.
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(force_close=True),
            timeout=aiohttp.ClientTimeout(total=ANSWER_TIMEOUT_SECONDS),
        )
        self._retry_task = asyncio.create_task(self._retry_when_due())

    async def stop(self) -> None:
        tasks = [self._retry_task, *self._in_flight]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        await self._session.close()

    def send(self, webhook: Webhook) -> None:
        mode = self._switches.webhook_mode
        if mode == "hold":
            self._held.append((next(self._sequence), webhook))
        elif mode != "drop" and self._switches.webhook_url:
            for _ in range(2 if mode == "duplicate" else 1):
                self._begin(next(self._sequence), replace(webhook))

    def clock_moved(self) -> None:
        self._begin_due_retries()
        self._retries_changed.set()

    async def flush(self, reverse: bool) -> None:
        """Waits for what is in flight, then sends what is held or awaits a retry, one at a time."""
        if self._in_flight:
            await asyncio.wait(self._in_flight)
        waiting = self._held + [(sequence, webhook) for _, sequence, webhook in self._retries]
        self._held, self._retries = [], []
        for sequence, webhook in sorted(waiting, reverse=reverse):
            await self._begin(sequence, webhook)

    def _begin(self, sequence: int, webhook: Webhook) -> asyncio.Task[None]:
        task = asyncio.create_task(self._attempt(sequence, webhook))
        self._in_flight.add(task)
        task.add_done_callback(self._in_flight.discard)
        return task

    def _begin_due_retries(self) -> None:
        while self._retries and self._retries[0][0] <= self._clock.now():
            self._begin(*heapq.heappop(self._retries)[1:])

    async def _retry_when_due(self) -> None:
        while True:
            self._retries_changed.clear()
            self._begin_due_retries()
            wait_seconds = self._retries[0][0] - self._clock.now() if self._retries else None
            with contextlib.suppress(TimeoutError):
                async with asyncio.timeout(wait_seconds):
                    await self._retries_changed.wait()

    async def _attempt(self, sequence: int, webhook: Webhook) -> None:
        async with self._slots:
            url = self._switches.webhook_url
            if url is None:
                return
            webhook.attempts += 1
            status = await self._post(url, webhook)
        self.deliveries.append(
            {
                "event_type": webhook.body.get("eventType"),
                "payment_id": webhook.payment_id,
                "attempt": webhook.attempts,
                "status": status,
            }
        )
        accepted = status is not None and 200 <= status < 300
        if not accepted and webhook.attempts <= len(RETRY_DELAYS_SECONDS):
            due_at = self._clock.now() + RETRY_DELAYS_SECONDS[webhook.attempts - 1]
            heapq.heappush(self._retries, (due_at, sequence, webhook))
            self._retries_changed.set()

    async def _post(self, url: str, webhook: Webhook) -> int | None:
        # Real time, because the receiver checks it against its own clock, which has not been moved.
        if webhook.signed_at is None or self._switches.sign_retries_afresh:
            webhook.signed_at = int(time.time() + self._switches.webhook_clock_skew_seconds)
        signed_at = {"signedAt": str(webhook.signed_at)} if webhook.carries_time else {}
        body = msgspec.json.encode(webhook.body | signed_at)
        headers = {"Content-Type": "application/json"} | (self._signatures(body) if webhook.signed else {})
        try:
            async with self._session.post(url, data=body, headers=headers, allow_redirects=False) as response:
                return response.status
        except (aiohttp.ClientError, TimeoutError, ValueError) as error:
            logger.info("sandbox webhook got no answer: %r", error)
            return None

    def _signatures(self, body: bytes) -> dict[str, str]:
        secrets = [self._switches.webhook_secret]
        if previous := self._switches.previous_webhook_secret:
            secrets.insert(0 if self._switches.previous_secret_signs_primary else 1, previous)
        names = ("X-Signature-Primary", "X-Signature-Secondary")
        return {name: signature(secret, body) for name, secret in zip(names, secrets, strict=False)}
