"""Expiring locks in Redis. They reduce contention; correctness never depends on holding one."""

import asyncio
from collections.abc import AsyncIterator, Iterator
from contextlib import asynccontextmanager, contextmanager, suppress
from typing import Any

import structlog
from redis.asyncio import BlockingConnectionPool, Redis
from redis.asyncio.lock import Lock
from redis.asyncio.retry import Retry
from redis.backoff import NoBackoff
from redis.exceptions import ConnectionError as RedisConnectionError
from redis.exceptions import LockError, RedisError
from redis.exceptions import TimeoutError as RedisTimeoutError

from paidup.infra.errors import RedisUnavailable, RetryLater
from paidup.infra.tasks import is_being_cancelled, running

log = structlog.get_logger()

REDIS_TIMEOUT_SECONDS = 2
_MAX_CONNECTIONS = 100
_USER_LOCK_WAIT_SECONDS = 1.0


class LockBusy(RetryLater):
    def __init__(self) -> None:
        super().__init__("another worker holds the lock", retry_in=0.25)


class Locks:
    def __init__(self, redis: Redis, lease_seconds: float) -> None:
        self._redis = redis
        self._lease_seconds = lease_seconds

    @asynccontextmanager
    async def user(self, user_id: str) -> AsyncIterator[None]:
        async with self.hold(f"user:{user_id}", patience=_USER_LOCK_WAIT_SECONDS):
            yield

    @asynccontextmanager
    async def hold(self, name: str, patience: float = 0) -> AsyncIterator[asyncio.Task[None]]:
        """Take a lock, and renew it while the body runs. The yielded task ends if the lock is lost."""
        lock = self._redis.lock(
            f"paidup:lock:{name}",
            timeout=self._lease_seconds,
            blocking=patience > 0,
            blocking_timeout=patience,
            sleep=0.025,
            thread_local=False,
        )
        with redis_errors_wait():
            if not await lock.acquire():
                raise LockBusy
        try:
            async with running(self._renew(lock, name)) as renewal:
                yield renewal
        finally:
            with suppress(RedisError, OSError):  # It expires by itself.
                await lock.release()

    async def _renew(self, lock: Lock, name: str) -> None:
        # The Redis client can swallow a cancellation, which would hold up the release.
        while not is_being_cancelled():
            await asyncio.sleep(self._lease_seconds / 3)
            try:
                await lock.reacquire()
            except (LockError, RedisError, OSError):
                log.warning("lock_lost", lock=name)
                return


def connect_redis(url: str) -> Redis:
    # The default pool raises when all its connections are in use.
    pool = BlockingConnectionPool.from_url(
        url,
        max_connections=_MAX_CONNECTIONS,
        timeout=REDIS_TIMEOUT_SECONDS,
        socket_timeout=REDIS_TIMEOUT_SECONDS,
        socket_connect_timeout=REDIS_TIMEOUT_SECONDS,
        # One retry replaces a connection that went stale in the pool.
        retry=Retry(NoBackoff(), 1, (RedisConnectionError,)),
    )
    client: Redis = _ReconnectingRedis.from_pool(pool)
    return client


@contextmanager
def redis_errors_wait() -> Iterator[None]:
    try:
        yield
    except (RedisError, OSError) as error:
        raise RedisUnavailable(error) from error


class _ReconnectingRedis(Redis):
    async def execute_command(self, *args: Any, **options: Any) -> Any:
        try:
            return await super().execute_command(*args, **options)  # type: ignore[no-untyped-call]
        except RedisTimeoutError:
            # If one connection hangs, the idle ones probably do too.
            await self.connection_pool.disconnect(inuse_connections=False)
            raise
