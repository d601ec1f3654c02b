import asyncio
from datetime import timedelta

from paidup.admin import jobs as job_admin
from paidup.infra.audit import Operator
from paidup.infra.telemetry import Telemetry
from paidup.jobs import claims
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import JobKind, Queue
from paidup.jobs.workers import Workers
from tests.support.world import MovableClock

KIND = JobKind("work", Queue.PAYMENTS)
PERIODIC = JobKind("tick", Queue.BACKGROUND)
LEASE = 60


class Bench:
    """A queue whose one handler notes its subject, then raises or awaits what `script` holds for it."""

    def __init__(self, database):
        self.database, self.clock, self.script, self.ran = database, MovableClock(), {}, []
        self.telemetry = Telemetry()
        self.workers = self.replica()

    def replica(self, lease=LEASE):
        workers = Workers(self.database, self.clock, lease, self.telemetry)
        workers.register(KIND, self.handle)
        return workers

    async def handle(self, subject=""):
        self.ran.append(subject)
        step = self.script.get(subject)
        if isinstance(step, Exception):
            raise step
        if step:
            await step()

    def after(self, seconds):
        return self.clock.now() + timedelta(seconds=seconds)

    def advance(self, seconds):
        self.clock.offset += timedelta(seconds=seconds)

    async def enqueue(self, *subjects, kind=KIND, **more):
        await jobs.enqueue(self.database, kind, subjects, self.clock.now(), **more)

    async def claim(self, limit=1):
        return await claims.claim(self.database, KIND.queue, limit, self.clock.now(), self.after(LEASE))

    async def work(self, queue=KIND.queue):
        await asyncio.gather(*await self.workers.start_due(queue))

    async def tune(self, queue=KIND.queue, **changes):
        await job_admin.change_queue(
            self.database, queue, Operator("test", "test"), self.clock.now(), **changes
        )

    async def rows(self, columns="state, attempts"):
        return [tuple(row) for row in await self.database.fetch(f"SELECT {columns} FROM jobs ORDER BY id")]

    async def has(self, condition):
        return await self.database.fetchval(f"SELECT count(*) FROM jobs WHERE {condition}")
