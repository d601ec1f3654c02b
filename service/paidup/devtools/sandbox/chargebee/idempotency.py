"""Chargebee's idempotency keys: for 30 minutes, a repeated request gets the first answer."""

import asyncio
import hashlib
from collections import OrderedDict
from collections.abc import Callable
from dataclasses import dataclass, field, replace

from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, invalid_state, wrong_value
from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.gateway import Interruption
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Call, Reply

KEY_HEADER = "chargebee-idempotency-key"
REPLAYED_HEADER = "chargebee-idempotency-replayed"
COMPARED_HEADERS = ("chargebee-event-", "chargebee-business-entity-id")
MAX_KEY_LENGTH = 100
WINDOW_SECONDS = 30 * 60
# These are answered in front of the application, so they are never stored under a key.
NEVER_REPLAYED = (429, 502, 503, 504)


@dataclass(slots=True)
class Use:
    fingerprint: bytes
    first_seen_at: float
    reply: Reply | None = None
    finished: asyncio.Event = field(default_factory=asyncio.Event)


class IdempotencyKeys:
    def __init__(self, clock: Clock, switches: Switches) -> None:
        self._clock = clock
        self._switches = switches
        self._uses: OrderedDict[str, Use] = OrderedDict()  # Oldest first.

    def forget(self) -> None:
        self._uses.clear()

    async def run_once(self, call: Call, interruption: Interruption, execute: Callable[[], Reply]) -> Reply:
        key, fingerprint = call.headers[KEY_HEADER], _fingerprint(call)
        if len(key) > MAX_KEY_LENGTH:
            raise wrong_value(KEY_HEADER, f"cannot be longer than {MAX_KEY_LENGTH} characters")
        while use := self._find(key):
            if use.fingerprint != fingerprint:
                raise ChargebeeError(422)
            if use.reply:
                return await interruption() or replace(use.reply, headers={REPLAYED_HEADER: "true"})
            if self._switches.duplicate_in_flight == "conflict":
                raise invalid_state("A request with this idempotency key is still being processed.")
            if self._switches.duplicate_in_flight == "execute":
                return await interruption() or execute()
            await use.finished.wait()

        use = self._uses[key] = Use(fingerprint, self._clock.now())
        try:
            reply = await interruption() or execute()
            if reply.status == 200 or (self._switches.replay_errors and reply.status not in NEVER_REPLAYED):
                use.reply = reply
            return reply
        finally:
            use.finished.set()
            if use.reply is None and self._uses.get(key) is use:
                del self._uses[key]

    def _find(self, key: str) -> Use | None:
        horizon = self._clock.now() - WINDOW_SECONDS
        while self._uses and next(iter(self._uses.values())).first_seen_at <= horizon:
            self._uses.popitem(last=False)
        return self._uses.get(key)


def _fingerprint(call: Call) -> bytes:
    headers = sorted(header for header in call.headers.items() if header[0].startswith(COMPARED_HEADERS))
    return hashlib.sha256(ascii((call.raw_path, call.query, headers, call.body)).encode()).digest()
