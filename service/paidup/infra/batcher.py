"""Lets concurrent calls share one statement, and so one round trip and one commit."""

import asyncio
import contextvars
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Generic, TypeVar

Item = TypeVar("Item")
Result = TypeVar("Result")

MAX_BATCH = 128
# Far above a healthy batch's time. After it, one connection that hangs holds up only its own batch.
PATIENCE_SECONDS = 0.05
# A statement's own cost is small beside this many items', so waiting for more would only leave Postgres idle.
ENOUGH = 32
_GATHER_SECONDS = 0.01
_GATHER_IDLE_TURNS = 8


@dataclass(slots=True)
class _Lane(Generic[Item, Result]):
    waiting: list[tuple[Item, asyncio.Future[Result]]] = field(default_factory=list)
    running: set[asyncio.Task[None]] = field(default_factory=set)
    departure: asyncio.Handle | None = None


class Batcher(Generic[Item, Result]):
    """Sends an item at once if nothing is under way, and otherwise with all that arrive meanwhile.

    An item never joins a batch that has left, so it sees whatever was committed before it was submitted.
    It waits little longer than `patience_seconds`, and a full batch not at all, so no queue builds up here.
    `run` returns a result for each item, in order. If it raises, so does every caller in that batch.
    """

    def __init__(
        self,
        run: Callable[[list[Item]], Awaitable[Sequence[Result]]],
        patience_seconds: float = PATIENCE_SECONDS,
    ) -> None:
        self._run = run
        self._patience_seconds = patience_seconds
        self._lanes: dict[str, _Lane[Item, Result]] = {}

    def submit(self, item: Item, lane_name: str = "") -> Awaitable[Result]:
        """Lanes neither mix nor wait for each other. Cancelling withdraws an item that has not left."""
        loop = asyncio.get_running_loop()
        lane = self._lanes.get(lane_name) or self._lanes.setdefault(lane_name, _Lane())
        answer: asyncio.Future[Result] = loop.create_future()
        lane.waiting.append((item, answer))
        if len(lane.waiting) >= (MAX_BATCH if lane.running else ENOUGH):
            self._send(lane_name)
        elif lane.departure is None and lane.running:
            lane.departure = loop.call_later(self._patience_seconds, self._send, lane_name)
        elif lane.departure is None:
            lane.departure = loop.call_soon(self._send, lane_name)
        return answer

    def _send(self, lane_name: str) -> None:
        lane = self._lanes[lane_name]
        if lane.departure:
            lane.departure.cancel()
        batch = [(item, answer) for item, answer in lane.waiting if not answer.cancelled()]
        lane.waiting, lane.departure = [], None
        if batch:
            # A task and a context of its own: no one caller's cancellation or log fields are the batch's.
            task = asyncio.create_task(self._answer(batch), context=contextvars.Context())
            lane.running.add(task)
            task.add_done_callback(partial(self._end, lane_name, batch))
        elif not lane.running:
            del self._lanes[lane_name]

    async def _answer(self, batch: list[tuple[Item, asyncio.Future[Result]]]) -> None:
        results = await self._run([item for item, _ in batch])
        for (_, answer), result in list(zip(batch, results, strict=True)):
            if not answer.done():
                answer.set_result(result)

    def _end(
        self, lane_name: str, batch: list[tuple[Item, asyncio.Future[Result]]], task: asyncio.Task[None]
    ) -> None:
        if error := RuntimeError("the batch was cancelled") if task.cancelled() else task.exception():
            for _, answer in batch:
                if not answer.done():
                    answer.set_exception(error)
        lane = self._lanes[lane_name]
        lane.running.remove(task)
        if len(batch) == 1 and not lane.waiting:
            self._send(lane_name)  # So that a caller who is alone never waits.
        else:
            self._gather(lane_name, task.get_loop().time() + _GATHER_SECONDS)

    def _gather(self, lane_name: str, until: float, seen: int = 0, idle_turns: int = 0) -> None:
        """Holds the next batch while items keep coming.

        gRPC hands over one call in every few turns of the event loop, so even a saturated replica would
        otherwise send batches of three. Counting turns costs an idle loop microseconds, unlike a timer.
        """
        loop, lane = asyncio.get_running_loop(), self._lanes[lane_name]
        count = len(lane.waiting)
        idle_turns = idle_turns + 1 if count == seen else 0
        if count >= ENOUGH or idle_turns >= _GATHER_IDLE_TURNS or loop.time() >= until:
            self._send(lane_name)
            return
        if lane.departure:
            lane.departure.cancel()
        lane.departure = loop.call_soon(self._gather, lane_name, until, count, idle_turns)
