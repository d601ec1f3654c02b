"""Helpers for running and stopping asyncio tasks."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable, Coroutine, Iterable
from contextlib import asynccontextmanager, suppress
from typing import Any, NoReturn, TypeVar

import structlog

from paidup.infra.errors import RetryLater, describe

log = structlog.get_logger()
S = TypeVar("S")
T = TypeVar("T")


@asynccontextmanager
async def running(work: Coroutine[Any, Any, T]) -> AsyncIterator[asyncio.Task[T]]:
    """Run `work` beside the body, and stop it when the body ends."""
    task = asyncio.create_task(work)
    try:
        yield task
    finally:
        await cancel(task)


@asynccontextmanager
async def reading_ahead(items: AsyncIterator[T], limit: int) -> AsyncIterator[AsyncIterator[list[T]]]:
    """Prefetch up to `limit` items, and yield them in batches. An error follows the items before it."""
    room, arrived = asyncio.Semaphore(limit), asyncio.Event()
    fetched: list[T] = []

    async def fetch() -> None:
        await room.acquire()
        async for item in items:
            fetched.append(item)
            arrived.set()
            await room.acquire()

    async def in_batches(fetching: asyncio.Task[None]) -> AsyncIterator[list[T]]:
        while fetched or not fetching.done():
            if not fetched:
                arrived.clear()
                await arrived.wait()
                continue
            batch, fetched[:] = fetched[:], []
            for _ in batch:
                room.release()
            yield batch
        fetching.result()

    async with running(fetch()) as fetching:
        fetching.add_done_callback(lambda _: arrived.set())
        yield in_batches(fetching)


async def cancel(*tasks: asyncio.Task[Any]) -> None:
    # Repeated, because a library can swallow a cancellation that races with its timeout.
    while unfinished := [task for task in tasks if not task.done()]:
        for task in unfinished:
            task.cancel()
        await asyncio.wait(unfinished, timeout=5)
    for task in tasks:
        if not task.cancelled():
            task.exception()  # Mark it as retrieved, or asyncio would log it again.


async def at_most(limit: int, work: Callable[[S], Awaitable[T]], subjects: Iterable[S]) -> list[T]:
    """Map `work` over the subjects, `limit` at a time. The first failure cancels the rest, and is raised."""
    slots = asyncio.Semaphore(limit)

    async def run_one(subject: S) -> T:
        async with slots:
            return await work(subject)

    tasks = [asyncio.create_task(run_one(subject)) for subject in subjects]
    try:
        return await asyncio.gather(*tasks)
    finally:
        await cancel(*tasks)


async def drain(tasks: set[asyncio.Task[Any]], seconds: float) -> None:
    """Give the tasks some time to finish, then stop the rest."""
    if tasks:
        await asyncio.wait(tasks, timeout=seconds)
    await cancel(*tasks)


async def supervise(name: str, loop: Callable[[], Awaitable[None]], pause_seconds: float = 1) -> NoReturn:
    """Keep a loop running: start it again whenever it ends or crashes."""
    while True:
        try:
            await loop()
        except RetryLater as waiting:
            log.warning("loop_waiting", loop=name, cause=describe(waiting))
        except (Exception, asyncio.CancelledError) as error:
            # If this task is not being cancelled, the error has leaked from a task that the loop awaited.
            if isinstance(error, asyncio.CancelledError) and is_being_cancelled():
                raise
            log.exception("loop_crashed", loop=name)
        await asyncio.sleep(pause_seconds)


def is_being_cancelled() -> bool:
    task = asyncio.current_task()
    return task is None or task.cancelling() > 0


async def wait_for_event(event: asyncio.Event, seconds: float) -> None:
    with suppress(TimeoutError):
        async with asyncio.timeout(seconds):
            await event.wait()
