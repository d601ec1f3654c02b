"""A sliding one-minute window. As at Chargebee, a breach shuts the caller out for a whole minute."""

import math
from collections import deque

WINDOW_SECONDS = 60


class RateLimit:
    def __init__(self) -> None:
        self._served_at: deque[float] = deque()
        self._blocked_until = 0.0

    def seconds_to_wait(self, now: float, per_minute: int | None) -> int:
        """Counts one request and returns 0, or refuses it."""
        if per_minute is None:
            self._served_at.clear()
            self._blocked_until = 0.0
            return 0
        while self._served_at and self._served_at[0] <= now - WINDOW_SECONDS:
            self._served_at.popleft()
        if now >= self._blocked_until and len(self._served_at) >= per_minute:
            self._blocked_until = now + WINDOW_SECONDS
        if now < self._blocked_until:
            return math.ceil(self._blocked_until - now)
        self._served_at.append(now)
        return 0
