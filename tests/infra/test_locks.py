import asyncio
import signal
from contextlib import suppress

import pytest
from redis.asyncio.lock import Lock

from paidup.devtools.servers.redis import Redis
from paidup.infra import locks as infra_locks
from paidup.infra.errors import RedisUnavailable
from paidup.infra.locks import LockBusy, Locks, connect_redis
from paidup.infra.tasks import cancel
from tests.support.waiting import eventually

KEY = "paidup:lock:a"


async def is_free(locks, name="a"):
    try:
        async with locks.hold(name):
            return True
    except LockBusy:
        return False


async def test_one_holder_at_a_time_for_each_user(redis):
    locks = Locks(redis, 60)
    async with locks.user("a"), locks.user("b"):
        with pytest.raises(LockBusy):
            async with Locks(redis, 60).user("a"):
                pass
    assert await is_free(locks, "user:a")


async def test_patient_rivals_take_turns(redis):
    async def increment():
        async with Locks(redis, 60).hold("a", patience=20):
            await redis.set("count", int(await redis.get("count") or 0) + 1)

    await asyncio.gather(*(increment() for _ in range(10)))
    assert await redis.get("count") == b"10"


async def test_a_lock_is_renewed_beyond_its_lease(redis):
    locks = Locks(redis, 0.9)
    async with locks.hold("a") as renewal:
        await redis.set("lease", "", px=1200)
        await eventually(lambda: is_gone(redis, "lease"))
        assert not renewal.done()
        assert not await is_free(locks)


async def is_gone(redis, key):
    return not await redis.exists(key)


async def test_a_renewal_that_swallows_its_cancellation_is_the_last(redis, monkeypatch):
    renewals = []

    async def reacquire(lock):
        renewals.append(lock)
        with suppress(asyncio.CancelledError):
            await asyncio.sleep(600 if len(renewals) == 1 else 0)

    monkeypatch.setattr(Lock, "reacquire", reacquire)
    async with Locks(redis, 0.3).hold("a"):
        await eventually(lambda: renewals)
    assert len(renewals) == 1


async def test_a_holder_learns_of_a_flush_and_leaves_its_successor_alone(redis):
    successor = Locks(redis, 60).hold("a")
    async with Locks(redis, 0.3).hold("a") as renewal:
        await redis.flushall()
        await successor.__aenter__()
        await eventually(renewal.done)
    assert await redis.pttl(KEY) > 1000
    await successor.__aexit__(None, None, None)


async def test_a_dead_holders_lock_expires(redis):
    locks = Locks(redis, 0.3)
    async with locks.hold("a") as renewal:
        await cancel(renewal)
        await eventually(lambda: is_free(locks))


async def test_a_cancelled_holder_releases(redis):
    locks, held = Locks(redis, 60), asyncio.Event()

    async def hold():
        async with locks.hold("a"):
            held.set()
            await asyncio.Future()

    task = asyncio.create_task(hold())
    await held.wait()
    await cancel(task)
    assert await is_free(locks)


async def test_the_bodys_own_error_is_not_blamed_on_redis(redis):
    locks = Locks(redis, 60)
    with pytest.raises(FileNotFoundError):
        async with locks.hold("a"):
            raise FileNotFoundError
    assert await is_free(locks)


@pytest.mark.parametrize("frozen", [False, True], ids=["stopped", "frozen"])
async def test_without_redis_holders_are_told_and_others_wait(monkeypatch, frozen):
    monkeypatch.setattr(infra_locks, "REDIS_TIMEOUT_SECONDS", 0.4)
    with Redis() as server:
        async with connect_redis(server.url) as redis:
            locks = Locks(redis, 0.3)
            try:
                async with locks.hold("a") as renewal:
                    server.process.send_signal(signal.SIGSTOP) if frozen else server.stop()
                    await eventually(renewal.done)
                with pytest.raises(RedisUnavailable):
                    await is_free(locks, "b")
            finally:
                server.process.send_signal(signal.SIGCONT) if frozen else server.start()
            await eventually(lambda: is_free(locks, "b"))
