import asyncio
import inspect
import time


async def eventually(check, seconds=20):
    """Wait until `check` returns something true, and return that."""
    deadline = time.monotonic() + seconds
    while True:
        value = check()
        if inspect.isawaitable(value):
            value = await value
        if value:
            return value
        assert time.monotonic() < deadline, f"still {value!r} after {seconds} s"
        await asyncio.sleep(0.02)


async def request_arrived(world, path):
    """Wait until Chargebee has a request whose path holds this, answered or not."""

    async def has_arrived():
        return any(path in seen for seen in await world.requests())

    await eventually(has_arrived)
