"""An async guard around pybreaker, which keeps the state.

pybreaker's own wrappers do not suit coroutines: they admit every caller while half open, and count a
cancellation as a failure. Here one caller probes, and only a reported outcome counts.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from datetime import UTC, datetime

import pybreaker
import structlog

from paidup.providers.errors import NotSent

log = structlog.get_logger()

FAILURES_TO_OPEN = 5
OPEN_SECONDS = 3.0


class _Failure(Exception):
    pass


def _fail() -> None:
    raise _Failure


class Circuit:
    def __init__(self, provider: str, open_seconds: float = OPEN_SECONDS) -> None:
        self._provider = provider
        self._state = pybreaker.CircuitMemoryStorage(pybreaker.STATE_CLOSED)
        self._breaker = pybreaker.CircuitBreaker(FAILURES_TO_OPEN, open_seconds, state_storage=self._state)
        self._probing = False

    @property
    def is_closed(self) -> bool:
        return self._breaker.current_state == pybreaker.STATE_CLOSED

    @contextmanager
    def admit(self) -> Iterator[Callable[[bool], None]]:
        """Let one call through, or raise. The call reports whether the provider was healthy."""
        if self.is_closed:
            # A slow call from before the circuit opened says nothing about now.
            yield lambda healthy: self._count(healthy) if self.is_closed else None
            return
        # pybreaker stamps this with the system's clock, not ours.
        open_for = (datetime.now(UTC) - (self._state.opened_at or datetime.now(UTC))).total_seconds()
        wait = self._breaker.reset_timeout - open_for
        if self._probing or wait > 0:
            raise NotSent(f"{self._provider}'s circuit is open", retry_in=max(wait, 1))
        self._breaker.half_open()
        self._probing = True
        try:
            yield self._count
        finally:
            self._probing = False

    def _count(self, healthy: bool) -> None:
        was_closed = self.is_closed
        with suppress(_Failure, pybreaker.CircuitBreakerError):
            self._breaker.call((lambda: None) if healthy else _fail)
        if was_closed != self.is_closed:
            log.warning("circuit_closed" if self.is_closed else "circuit_opened", provider=self._provider)
