"""Replicas that keep the simulation's time, work when told to, and can freeze or lose their database."""

import asyncio
from collections import Counter
from contextlib import asynccontextmanager, suppress
from dataclasses import replace
from datetime import timedelta
from functools import partial

from paidup.infra.database import DatabaseUnavailable
from paidup.infra.errors import PaidupError
from paidup.invoices import cursor
from paidup.jobs import repository as jobs
from paidup.providers.circuit import Circuit
from paidup.providers.errors import BudgetSpent

# Of one job, between two steps of the clock.
SPINS_AFTER_RUNS = 300


class VirtualGate:
    """Stands in for the request budget, whose pauses pass in real time."""

    def __init__(self, clock):
        self._clock, self._until = clock, clock.now()

    async def try_enter(self, priority):
        if (wait := (self._until - self._clock.now()).total_seconds()) > 0:
            raise BudgetSpent("the provider has asked for a pause", retry_in=wait)
        return 0

    async def pause(self, seconds):
        self._until = max(self._until, self._clock.now() + timedelta(seconds=seconds))


class DatabaseLine:
    """Sits before a replica's pool. A transaction counts as one operation, and is never split."""

    def __init__(self, database):
        self.operations = 0
        self._mishap, self._fails_after = None, 0
        self._mended = asyncio.Event()
        for name in ("fetch", "fetchrow", "fetchval", "execute"):
            setattr(database, name, self._statement(getattr(database, name)))
        database.transaction = self._transaction(database.transaction)

    def fail(self, mishap, after_operations):
        """After a "cut", operations under way still commit, but their callers never hear of it."""
        self._mishap, self._fails_after = mishap, self.operations + after_operations
        self._mended = asyncio.Event()

    def mend(self):
        self._mishap = None
        self._mended.set()

    async def _pass(self, operations):
        self.operations += operations
        if self._mishap == "freeze" and self.operations > self._fails_after:
            await self._mended.wait()
        elif self._mishap == "cut" and self.operations > self._fails_after:
            raise DatabaseUnavailable(ConnectionResetError("the simulation has cut the line"))

    def _statement(self, run):
        async def statement(*arguments):
            await self._pass(1)
            result = await run(*arguments)
            await self._pass(0)
            return result

        return statement

    def _transaction(self, begin):
        @asynccontextmanager
        async def transaction(**options):
            await self._pass(1)
            async with begin(**options) as sql:
                yield sql
            await self._pass(0)

        return transaction


class Replica:
    def __init__(self, world, stop):
        self.world, self.app, self.stop = world, world.app, stop
        self.line = DatabaseLine(world.database)
        self.term = None
        self._runs = Counter()
        for kind, handler in self.app.workers.handlers.items():
            self.app.workers.handlers[kind] = replace(handler, run=partial(self._count, kind, handler.run))
        self._transports = (self.app.chargebee.transport, self.app.primer.transport)
        for transport in self._transports:
            transport.gate = VirtualGate(world.clock)

    def _count(self, kind, run, subject):
        self._runs[kind, subject] += 1
        return run(subject)

    def move_clock(self, seconds):
        self._runs.clear()
        self.world.clock.offset += timedelta(seconds=seconds)
        for transport in self._transports:  # An open circuit waits three real seconds.
            if not transport.circuit.is_closed:
                transport.circuit = Circuit(transport.provider)

    async def schedule_periodic_jobs(self):
        now = self.app.clock.now()
        for kind, waits in self.app.workers.periodic.items():
            await jobs.ensure_periodic(self.app.database, kind, *(now + timedelta(seconds=s) for s in waits))

    async def lead(self):
        self.term = await cursor.begin_term(self.app.database)

    async def poll(self):
        """One tick of each pass, in the term in which it last led, whether or not that has ended."""
        term = self.term
        for one_pass in (self.app.poller.head_pass, self.app.poller.trailing_pass):
            with suppress(PaidupError):
                await one_pass(term)

    async def rescue(self):
        with suppress(DatabaseUnavailable):
            await self.app.workers.rescue()

    async def work(self, queue):
        """Runs a queue's jobs until none is due and its own have ended. Returns how many."""
        running, count = set(), 0
        while True:
            started = []
            with suppress(DatabaseUnavailable):
                started = await self.app.workers.start_due(queue)
            for job, runs in self._runs.most_common(1):
                assert runs < SPINS_AFTER_RUNS, f"the job {job} runs over and over, without waiting"
            count += len(started)
            running.update(started)
            if not running:
                return count
            # Claiming for each job that ends would cost more than the jobs do.
            target = len(running) // 2 if not started or len(running) > 8 else len(running)
            while len(running) > target:
                ended, running = await asyncio.wait(running, return_when=asyncio.FIRST_COMPLETED)
                for task in ended:
                    task.result()
