"""Reads Chargebee's events, on one replica at a time.

Events can appear minutes late, and rereading minutes on every tick would eat the request budget. So a
head pass reads what is new, and a trailing pass rereads each window once it has settled.
"""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime, timedelta

import structlog
from msgspec import Raw

from paidup.context import Context
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import describe
from paidup.infra.locks import LockBusy
from paidup.infra.tasks import reading_ahead, running
from paidup.infra.telemetry import Conflict
from paidup.invoices import backfill, cursor, events
from paidup.invoices.cursor import EVENTS_KEPT_FOR, Deposed, Position
from paidup.jobs.kinds import Queue
from paidup.providers.budget import Priority, spending
from paidup.providers.errors import ProviderError
from paidup.providers.wire import Page

log = structlog.get_logger()

LEASE_NAME = "poller"
HEAD_OVERLAP_SECONDS = 5
TRAILING_PASSES_PER_SETTLE = 3
# Then the leader steps down, in case the fault is its own and another replica would do better.
MAX_FAILED_PASSES = 3
# A pass waits out a spent budget where it is. Starting over could never get past a long burst.
_BUDGET_PATIENCE_SECONDS = 90
# Pages that are fetched while others are being stored share the next commit.
_PAGES_AHEAD = 8

# Moves a cursor in the transaction that stores pages. The flag is true after the last page.
Move = Callable[[Sql, datetime, bool], Awaitable[None]]


class Poller:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        # The latest term in which this replica led.
        self.term: int | None = None
        self._settle = timedelta(seconds=ctx.settings.poll_settle_seconds)

    async def try_to_lead(self) -> None:
        """Poll for as long as the lease is ours. It is renewed only while both passes are alive."""
        try:
            async with self._ctx.locks.hold(LEASE_NAME) as lease:
                self.term = term = await cursor.begin_term(self._ctx.database)
                log.info("leading", term=term)
                async with (
                    running(self._repeat(self.head_pass, term)) as head,
                    running(self._repeat(self.trailing_pass, term)) as trailing,
                ):
                    ended, _ = await asyncio.wait(
                        [lease, head, trailing], return_when=asyncio.FIRST_COMPLETED
                    )
                    for task in ended:
                        task.result()
        except LockBusy:
            return
        except Deposed:
            log.warning("deposed")
            self._ctx.telemetry.conflict(Conflict.CURSOR)

    async def _repeat(self, one_pass: Callable[[int], Awaitable[None]], term: int) -> None:
        failures = 0
        while failures < MAX_FAILED_PASSES:
            try:
                await one_pass(term)
                failures = 0
            except ProviderError as error:
                log.warning("poll_failed", cause=describe(error))
                failures += 1
            await asyncio.sleep(self._ctx.settings.poll_interval_seconds)

    async def head_pass(self, term: int) -> None:
        async def move(transaction: Sql, to: datetime, is_last: bool) -> None:
            synced_at = self._ctx.clock.now() if is_last else None
            await cursor.move_head_if_leader(transaction, term, to, self._settle, synced_at)

        head = (await self._position(term)).head
        await self._read(head, to_unix(head) - HEAD_OVERLAP_SECONDS, None, move)

    async def trailing_pass(self, term: int) -> None:
        async def move(transaction: Sql, to: datetime, _: bool) -> None:
            await cursor.move_trailing_if_leader(transaction, term, to)

        position = await self._position(term)
        settled_until = position.head - self._settle
        if settled_until - position.trailing >= self._settle / TRAILING_PASSES_PER_SETTLE:
            await self._read(position.trailing, to_unix(position.trailing) - 1, to_unix(settled_until), move)

    async def _position(self, term: int) -> Position:
        """Return the cursors. If the next events have expired, skip them and queue a backfill."""
        position, now = await cursor.position(self._ctx.database), self._ctx.clock.now()
        if position.trailing >= now - EVENTS_KEPT_FOR:
            return position
        async with self._ctx.database.transaction() as transaction:
            # A day to spare, so that reading them does not fall behind again.
            if await cursor.skip_if_leader(transaction, term, now - EVENTS_KEPT_FOR + timedelta(days=1)):
                await backfill.replace_expired_events(transaction, position.trailing, now)
        return await cursor.position(self._ctx.database)

    async def _read(self, reached: datetime, after: int, before: int | None, move: Move) -> None:
        end = None if before is None else from_unix(before)
        with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
            async with reading_ahead(self._pages(after, before), _PAGES_AHEAD) as ready:
                async for pages in ready:
                    for page, read in pages:
                        # By Chargebee's clock: ours may be ahead, and would then skip events.
                        end = end or page.served_at
                        if page.is_last:
                            reached = end
                        elif read.times and read.times == sorted(read.times):
                            reached = max(reached, min(end, from_unix(read.times[-1])))
                    reads = [read for _, read in pages]
                    async with self._ctx.database.transaction() as transaction:
                        await move(transaction, reached, page.is_last)
                        stored = await events.store_pages(transaction, reads, self._ctx.clock.now())
                    if stored:
                        self._ctx.workers.wake(Queue.EVENTS)

    async def _pages(
        self, after: int, before: int | None
    ) -> AsyncIterator[tuple[Page[Raw], events.ReadPage]]:
        async for page in self._ctx.chargebee.events(max(0, after), before):
            read = events.read_page(page.rows)
            await events.drop_echoes(self._ctx.database, read)
            yield page, read
