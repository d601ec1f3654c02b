"""Keeps each turn of the event loop short, however many HTTP calls arrive at once.

A payment takes some hundred turns. If each served every call that had arrived, a few thousand busy
connections would hold it up for ten seconds. gRPC needs no pacing, as it hands over one call at a time.
"""

import asyncio
from collections import deque

CALLS_PER_TURN = 16
# Fewer, since a refusal costs half as much as serving, and would crowd it out.
REFUSALS_PER_TURN = 4


class Pace:
    """Lets so many callers go on in each turn, in order of arrival. A slow one holds nobody up."""

    def __init__(self, per_turn: int) -> None:
        self._per_turn = per_turn
        self._passed = 0
        self._waiting: deque[asyncio.Future[None]] = deque()

    async def wait(self) -> None:
        loop = asyncio.get_running_loop()
        if self._passed == self._per_turn:
            self._waiting.append(turn := loop.create_future())
            await turn
            return
        if not self._passed:
            loop.call_soon(self._begin_turn)
        self._passed += 1

    def _begin_turn(self) -> None:
        self._passed = 0
        while self._waiting and self._passed < self._per_turn:
            if not (turn := self._waiting.popleft()).cancelled():
                turn.set_result(None)
                self._passed += 1
        if self._passed:
            asyncio.get_running_loop().call_soon(self._begin_turn)
