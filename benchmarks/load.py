"""Sends traffic at a server, and notes each answer."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import Any

from benchmarks.figures import expect
from benchmarks.rig import Server
from benchmarks.traffic import Traffic
from benchmarks.wires import OK, GrpcWire
from paidup.devtools.servers.processes import HOST

GRPC_CONNECTIONS = 8
_LAST_ANSWER_SECONDS = 60


@dataclass
class Answers:
    # How long each call took, by its outcome.
    latencies: dict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    seconds: float = 0

    @property
    def served(self) -> list[float]:
        return self.latencies.get(OK, [])

    @property
    def rate(self) -> float:
        return len(self.served) / self.seconds

    @property
    def failures(self) -> dict[str, int]:
        return {outcome: len(calls) for outcome, calls in self.latencies.items() if outcome != OK}


@asynccontextmanager
async def wires_for(server: Server, traffic: Traffic, callers: int) -> AsyncIterator[list[Any]]:
    """One for each caller. Callers of gRPC share a few connections, as a frontend's servers would."""
    is_grpc = issubclass(traffic.wire, GrpcWire)
    port, loop, wires = server.grpc_port if is_grpc else server.http_port, asyncio.get_running_loop(), []
    try:
        for _ in range(min(callers, GRPC_CONNECTIONS) if is_grpc else callers):
            wires.append((await loop.create_connection(traffic.wire, HOST, port))[1])
        yield [wires[caller % len(wires)] for caller in range(callers)]
    finally:
        for wire in wires:
            wire.transport.abort()


async def keep_busy(server: Server, traffic: Traffic, callers: int, seconds: float) -> Answers:
    """Each caller sends its next request as soon as it has an answer. All must succeed."""
    answers = Answers()

    async def call(wire: Any, until: float) -> None:
        now = 0.0
        while now < until:
            request, sent_at = traffic.next_request(), time.perf_counter()
            outcome = await wire.send(request)
            now = time.perf_counter()
            answers.latencies[outcome].append(now - sent_at)

    async with wires_for(server, traffic, callers) as wires, asyncio.timeout(seconds + _LAST_ANSWER_SECONDS):
        began = time.perf_counter()
        await asyncio.gather(*(call(wire, began + seconds) for wire in wires))
        answers.seconds = time.perf_counter() - began
    expect("failed calls", answers.failures, {})
    return answers


async def send_at_rate(
    server: Server,
    traffic: Traffic,
    rate: float,
    seconds: float,
    most_at_once: int,
    beside: Callable[[], Awaitable[None]] | None = None,
) -> Answers:
    """Keeps to its rate however slow the answers are, unless `most_at_once` are awaited.

    `beside` runs meanwhile, and the calls stop when it ends.
    """
    answers = Answers()

    def send(wire: Any) -> None:
        def note(answer: asyncio.Future[str]) -> None:
            answers.latencies[answer.result()].append(time.perf_counter() - sent_at)
            idle.append(wire)

        sent_at = time.perf_counter()
        wire.send(traffic.next_request()).add_done_callback(note)

    async def end_after(work: Callable[[], Awaitable[None]]) -> None:
        nonlocal seconds
        await work()
        seconds = 0

    async with (
        wires_for(server, traffic, most_at_once) as idle,
        asyncio.timeout(seconds + _LAST_ANSWER_SECONDS),
        asyncio.TaskGroup() as tasks,
    ):
        began, turns = time.perf_counter(), 0
        if beside:
            tasks.create_task(end_after(beside))
        while (elapsed := time.perf_counter() - began) < seconds or len(idle) < most_at_once:
            due = int(rate * elapsed) + 1 if elapsed < seconds else turns
            for _ in range(min(due - turns, len(idle))):
                send(idle.pop())
            turns = due
            await asyncio.sleep(0.001)
        answers.seconds = elapsed
    return answers
