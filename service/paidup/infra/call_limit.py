"""Limits each user's calls that reach a provider, so that one user cannot spend the site's budget."""

import asyncio
import math
import time
import uuid
from collections import OrderedDict

import structlog
from redis.asyncio import Redis
from redis.exceptions import RedisError

from paidup.infra.clock import Clock
from paidup.infra.errors import PaidupError, describe

log = structlog.get_logger()

WINDOW_MS = 60_000
HOUR_MS = 3_600_000
MAX_USERS_IN_MEMORY = 10_000
# A hung Redis must not use up the deadline of a call that has yet to store its work.
_REDIS_SECONDS = 0.25
_SKIP_REDIS_SECONDS = 1
# A sliding log of calls. A counter would let twice the limit through around its reset.
_ACQUIRE = """
local allowed, window, now = tonumber(ARGV[1]), tonumber(ARGV[2]), tonumber(ARGV[3])
redis.call('ZREMRANGEBYSCORE', KEYS[1], '-inf', now - window)
local excess = redis.call('ZCARD', KEYS[1]) - allowed
if excess >= 0 then
    return redis.call('ZRANGE', KEYS[1], excess, excess, 'WITHSCORES')[2] + window - now
end
redis.call('ZADD', KEYS[1], now, ARGV[4])
redis.call('PEXPIRE', KEYS[1], window)
return 0
"""


class TooManyCalls(PaidupError):
    def __init__(self, retry_in_seconds: int) -> None:
        super().__init__(
            f"this user has made too many calls that reach a provider; try again in {retry_in_seconds} s"
        )
        self.retry_in_seconds = retry_in_seconds


class CallLimit:
    def __init__(
        self, redis: Redis, name: str, allowed: int, clock: Clock, window_ms: int = WINDOW_MS
    ) -> None:
        self._acquire = redis.register_script(_ACQUIRE)
        self._name = name
        self._allowed = allowed
        self._window_ms = window_ms
        self._clock = clock
        self._fallback = _LocalCounts(allowed, window_ms)
        self._skip_redis_until = 0.0

    async def admit(self, user_id: str) -> None:
        now_ms = int(self._clock.now().timestamp() * 1000)
        wait_ms = await self._ask_redis(user_id, now_ms)
        if wait_ms is None:
            wait_ms = self._fallback.acquire(user_id, now_ms)
        if wait_ms:
            raise TooManyCalls(math.ceil(min(wait_ms, self._window_ms) / 1000))

    async def _ask_redis(self, user_id: str, now_ms: int) -> int | None:
        if time.monotonic() < self._skip_redis_until:
            return None
        key = f"paidup:calls:{self._name}:{user_id}"
        try:
            async with asyncio.timeout(_REDIS_SECONDS):
                return int(
                    await self._acquire([key], [self._allowed, self._window_ms, now_ms, uuid.uuid4().hex])
                )
        except (RedisError, OSError) as error:
            log.warning("call_limit_not_shared", cause=describe(error))
            self._skip_redis_until = time.monotonic() + _SKIP_REDIS_SECONDS
            return None


class _LocalCounts:
    """This process's own counts, for when Redis is down."""

    def __init__(self, allowed: int, window_ms: int = WINDOW_MS) -> None:
        self._allowed = allowed
        self._window_ms = window_ms
        self._windows: OrderedDict[str, tuple[int, int]] = OrderedDict()

    def acquire(self, user_id: str, now_ms: int) -> int:
        """Return 0 if the call is allowed, or else the milliseconds to wait."""
        began_ms, calls = self._windows.pop(user_id, (now_ms, 0))
        if abs(now_ms - began_ms) >= self._window_ms:
            began_ms, calls = now_ms, 0
        self._windows[user_id] = (began_ms, calls + 1)
        if len(self._windows) > MAX_USERS_IN_MEMORY:
            self._windows.popitem(last=False)
        return 0 if calls < self._allowed else began_ms + self._window_ms - now_ms
