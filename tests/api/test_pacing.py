"""A flood of HTTP calls is spread over turns of the event loop, so that payments get their turns too."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager

import pytest

from benchmarks import traffic
from benchmarks.wires import OK, HttpWire
from paidup.api import connect, rpcs
from paidup.api.pacing import CALLS_PER_TURN, REFUSALS_PER_TURN, Pace
from paidup.infra.tasks import cancel
from paidup.payments.intake import Intake

FLOOD = 100


@asynccontextmanager
async def counted_by_turn():
    """Yields a counter, and a function that adds one to it for the present turn."""
    counts, turn = Counter(), 0

    async def count_turns():
        nonlocal turn
        while True:
            await asyncio.sleep(0)
            turn += 1

    counting = asyncio.create_task(count_turns())
    try:
        yield counts, lambda: counts.update([turn])
    finally:
        await cancel(counting)


async def test_callers_go_on_in_order_and_one_that_gave_up_takes_no_place():
    pace, passed = Pace(2), []

    async def call(number):
        await pace.wait()
        passed.append(number)
        note()

    async with counted_by_turn() as (counts, note):
        calls = [asyncio.create_task(call(number)) for number in range(7)]
        await asyncio.sleep(0)
        assert passed == [0, 1]
        await cancel(calls.pop(5))
        await asyncio.gather(*calls)
    assert passed == [0, 1, 2, 3, 4, 6]
    assert list(counts.values()) == [2, 2, 2]


async def test_a_lone_caller_never_waits():
    pace = Pace(1)
    for _ in range(3):
        with pytest.raises(StopIteration):
            pace.wait().send(None)
        await asyncio.sleep(0)


@pytest.mark.parametrize("kind", ["calls", "refusals", "webhooks"])
async def test_a_flood_is_spread_over_many_turns(world, monkeypatch, kind):
    anyone, per_turn = traffic.any_of(10), CALLS_PER_TURN
    sent, (owner, name), outcome = traffic.connect_spends(anyone), (rpcs, "caller_of"), "HTTP 401"
    if kind == "refusals":
        monkeypatch.setattr(connect, "MAX_CALLS_AT_ONCE", 0)
        (owner, name), outcome, per_turn = (connect, "_error_response"), "HTTP 429", REFUSALS_PER_TURN
    elif kind == "webhooks":
        sent, (owner, name), outcome = traffic.webhooks(anyone), (Intake, "store"), OK
    loop, port, real = asyncio.get_running_loop(), world.app.settings.http_port, getattr(owner, name)
    wires = [(await loop.create_connection(HttpWire, "127.0.0.1", port))[1] for _ in range(FLOOD)]
    async with counted_by_turn() as (counts, note):
        monkeypatch.setattr(owner, name, lambda *given: note() or real(*given))
        answers = await asyncio.gather(*[wire.send(sent.next_request()) for wire in wires])
    for wire in wires:
        wire.transport.close()
    assert (set(answers), counts.total()) == ({outcome}, FLOOD)
    # The pace's turns and those counted here need not begin together.
    assert max(counts.values()) <= 2 * per_turn
