"""A replica's loops that publish events and deliver them.

Each receiver has its own loop, connections and limit, and none uses a job queue. A request holds no database
connection. So a receiver that is slow or down delays nothing but itself.
"""

import asyncio
import time
from collections.abc import Awaitable, Callable
from datetime import timedelta

import aiohttp
import structlog
from pydantic import SecretStr

from paidup.events import deliveries, feed, receivers, sending
from paidup.events.deliveries import Claim
from paidup.events.sending import Failure
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.infra.settings import EventSettings
from paidup.infra.tasks import cancel, wait_for_event

log = structlog.get_logger()

# For each receiver, on each replica.
REQUESTS_AT_ONCE = 16
_PUBLISH_EVERY_SECONDS = 0.5
_IDLE_SECONDS = 1
# Between a sender's rounds, so that answers are stored together, and a backlog leaves room for payments.
_REST_SECONDS = 0.02
_NOTE_PRESENT_EVERY_SECONDS = 60
# After a request's own time limit, for storing its outcome.
_CLAIM_MARGIN_SECONDS = 10

Outcome = tuple[Claim, Failure | None]


class Sender:
    """Delivers one receiver's events."""

    def __init__(self, database: Database, clock: Clock, settings: EventSettings, url: SecretStr) -> None:
        self._database = database
        self._clock = clock
        self._settings = settings
        self._url = url
        self.name = sending.name_of(url)
        self._wakeup = asyncio.Event()
        # When to look for due deliveries. An answer that frees a slot is no reason, unless all were taken.
        self._look_at = 0.0
        self._requests: set[asyncio.Task[Outcome]] = set()

    def wake(self) -> None:
        self._look_at = 0
        self._wakeup.set()

    async def run(self) -> None:
        async with sending.new_session() as session:
            try:
                while True:
                    self._wakeup.clear()
                    await self._store_outcomes()
                    if time.monotonic() >= self._look_at:
                        await self._start_due(session)
                    await wait_for_event(self._wakeup, _IDLE_SECONDS)
                    await asyncio.sleep(_REST_SECONDS)
            finally:
                await cancel(*self._requests)  # They are made again when their claims run out.
                self._requests.clear()

    async def deliver_due(self) -> None:
        """Attempt everything that is due, and return once the outcomes are stored."""
        async with sending.new_session() as session:
            while await self._start_due(session):
                await asyncio.wait(self._requests)
                await self._store_outcomes()

    async def _start_due(self, session: aiohttp.ClientSession) -> bool:
        room, now = REQUESTS_AT_ONCE - len(self._requests), self._clock.now()
        self._look_at = time.monotonic() + _IDLE_SECONDS
        await deliveries.add_new(self._database, self.name, now)
        until = now + timedelta(seconds=self._settings.event_timeout_seconds + _CLAIM_MARGIN_SECONDS)
        claims = await deliveries.claim_due(self._database, self.name, room, now, until) if room else []
        if len(claims) == room:
            self._look_at = 0
        for claim in claims:
            request = asyncio.create_task(self._attempt(session, claim))
            request.add_done_callback(lambda _: self._wakeup.set())
            self._requests.add(request)
        return bool(claims)

    async def _attempt(self, session: aiohttp.ClientSession, claim: Claim) -> Outcome:
        settings, body = self._settings, claim.event.body
        headers = sending.signed_headers(settings.event_secret, claim.event.id, body)
        return claim, await sending.post(session, self._url, body, headers, settings.event_timeout_seconds)

    async def _store_outcomes(self) -> None:
        ended = {request for request in self._requests if request.done()}
        if not ended:
            return
        self._requests -= ended
        outcomes, now = [request.result() for request in ended], self._clock.now()
        dead_ids = await deliveries.store_if_claimed(self._database, outcomes, now)
        errors = [failure.error for _, failure in outcomes if failure]
        is_failing = len(errors) == len(outcomes)
        await receivers.note_outcome(self._database, self.name, errors[0] if is_failing else None, now)
        if errors:
            log.warning("event_delivery_failed", receiver=self.name, count=len(errors), cause=errors[0])
        if dead_ids:
            log.error("event_dead_letters", receiver=self.name, count=len(dead_ids))


class Dispatcher:
    def __init__(self, database: Database, clock: Clock, settings: EventSettings) -> None:
        self._database = database
        self._clock = clock
        self._is_read_only = settings.read_only
        self._senders = [Sender(database, clock, settings, url) for url in dict.fromkeys(settings.event_urls)]

    def loops(self) -> dict[str, Callable[[], Awaitable[None]]]:
        """A read-only replica sends nothing: it may be running on a copy of the live database."""
        if self._is_read_only:
            return {}
        return {"event_feed": self._publish, **{f"events_to_{it.name}": it.run for it in self._senders}}

    async def note_receivers(self) -> None:
        """Call this before serving, so that a new receiver misses nothing that this replica does."""
        if self._is_read_only:
            return
        await receivers.note_present(self._database, [it.name for it in self._senders], self._clock.now())
        while count := await deliveries.bury_those_of_removed(self._database):
            log.error("event_dead_letters", count=count, cause=deliveries.REMOVED)

    async def deliver_due(self) -> None:
        """Do one turn of what the loops do."""
        while await feed.publish(self._database, self._clock.now()):
            pass
        await asyncio.gather(*(sender.deliver_due() for sender in self._senders))

    async def _publish(self) -> None:
        noted_at = time.monotonic() - _NOTE_PRESENT_EVERY_SECONDS
        while True:
            if time.monotonic() - noted_at >= _NOTE_PRESENT_EVERY_SECONDS:
                await self.note_receivers()
                noted_at = time.monotonic()
            taken = await feed.publish(self._database, self._clock.now())
            for sender in self._senders if taken else ():
                sender.wake()
            if taken < feed.PUBLISH_AT_ONCE:
                await asyncio.sleep(_PUBLISH_EVERY_SECONDS)
