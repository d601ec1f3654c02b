"""Runs jobs: claims them, keeps the claims alive, and stores each outcome."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Collection
from contextlib import AbstractContextManager
from dataclasses import dataclass
from datetime import datetime, timedelta

import structlog
from opentelemetry.trace import Span, SpanKind

from paidup.infra.clock import Clock
from paidup.infra.database import Database, DatabaseUnavailable
from paidup.infra.errors import ErrorFamily, Fatal, PaidupError, RetryLater, describe
from paidup.infra.limits import id_problem
from paidup.infra.tasks import drain, running, wait_for_event
from paidup.infra.telemetry import NO_SPAN, Conflict, Telemetry
from paidup.jobs import claims, repository
from paidup.jobs.claims import Job
from paidup.jobs.kinds import ANSWER_CANARY, JobKind, Queue
from paidup.jobs.repository import NoSuchSubject
from paidup.jobs.retry import Attempts, Retry, after_error, after_timeout, after_worker_lost

log = structlog.get_logger()

# A few at a time, so that replicas share a backlog.
CLAIM_AT_ONCE = 8
# The most jobs that one worker runs together.
BATCH_SIZE = 100
# How soon a replica notices work that another one enqueued.
IDLE_SECONDS = 0.25
RESCUES_PER_PERIODIC_CHECK = 30
_CLAIM_SECONDS = 2
# Rest after this many, or a flood of webhooks would keep polling a full or paused queue.
_MAX_EMPTY_WAKEUPS = 8
REST_SECONDS = 0.05


class UnknownKind(Fatal):
    family = ErrorFamily.UNKNOWN_KIND


class UnreadablePayload(Fatal):
    family = ErrorFamily.PAYLOAD


@dataclass(frozen=True)
class Handler:
    run: Callable[[str], Awaitable[object]]
    every_seconds: float | None = None


class Workers:
    def __init__(self, database: Database, clock: Clock, lease_seconds: float, telemetry: Telemetry) -> None:
        self._database = database
        self._clock = clock
        self._lease_seconds = lease_seconds
        self._telemetry = telemetry
        self.handlers: dict[str, Handler] = {}
        self.batch_handlers: dict[str, Callable[[list[str]], Awaitable[Collection[str]]]] = {}
        self.periodic: dict[JobKind, tuple[float, float]] = {}
        self._running: dict[Queue, set[asyncio.Task[None]]] = {queue: set() for queue in Queue}
        self._claiming: dict[Queue, asyncio.Task[list[asyncio.Task[None]]]] = {}
        self._wakeups = {queue: asyncio.Event() for queue in Queue}
        self.polled_at = dict.fromkeys(Queue, time.monotonic())

    def register(self, kind: JobKind, run: Callable[[str], Awaitable[object]]) -> None:
        self.handlers[kind.name] = Handler(run)

    def register_periodic(
        self,
        kind: JobKind,
        run: Callable[[], Awaitable[object]],
        every_seconds: float,
        first_in_seconds: float = 0,
    ) -> None:
        self.handlers[kind.name] = Handler(lambda _: run(), every_seconds)
        self.periodic[kind] = (first_in_seconds, every_seconds)

    def wake(self, queue: Queue) -> None:
        """Look for work now. This only shortens a wait."""
        self._wakeups[queue].set()

    def stalled(self) -> list[Queue]:
        """Return the queues that this replica has not managed to poll lately."""
        long_ago = time.monotonic() - max(10, self._lease_seconds)
        return [queue for queue, polled_at in self.polled_at.items() if polled_at < long_ago]

    async def work(self, queue: Queue) -> None:
        empty_wakeups = 0
        while True:
            self._wakeups[queue].clear()
            # Shielded, or a shutdown would strand newly claimed jobs until their claims expired.
            self._claiming[queue] = asyncio.create_task(self.start_due(queue))
            started = len(await asyncio.shield(self._claiming[queue]))
            if started < CLAIM_AT_ONCE:
                await wait_for_event(self._wakeups[queue], IDLE_SECONDS)
            empty_wakeups = empty_wakeups + 1 if not started and self._wakeups[queue].is_set() else 0
            if empty_wakeups > _MAX_EMPTY_WAKEUPS:
                await asyncio.sleep(REST_SECONDS)

    async def start_due(self, queue: Queue) -> list[asyncio.Task[None]]:
        jobs = await claims.claim(
            self._database, queue, CLAIM_AT_ONCE, self._clock.now(), self._after(self._lease_seconds)
        )
        self.polled_at[queue] = time.monotonic()
        tasks = [asyncio.create_task(self._run(job)) for job in jobs]
        for task in tasks:
            self._running[queue].add(task)
            task.add_done_callback(self._running[queue].discard)
            task.add_done_callback(lambda _: self.wake(queue))
        return tasks

    async def maintain(self) -> None:
        while True:
            # Repeated, as during a deploy the old release dead-letters the kinds that it does not know.
            for kind, (first_in, every) in self.periodic.items():
                await repository.ensure_periodic(
                    self._database, kind, self._after(first_in), self._after(every)
                )
            for _ in range(RESCUES_PER_PERIODIC_CHECK):
                await self.rescue()
                await asyncio.sleep(min(1, self._lease_seconds / 3))

    async def rescue(self) -> None:
        """Requeue the jobs of dead workers. A job that keeps killing its worker becomes a dead letter."""
        now = self._clock.now()
        for job in await claims.take_over_expired(self._database, now, self._after(self._lease_seconds)):
            log.warning("job_rescued", job_kind=job.kind, job_id=job.id, had_started=job.has_started)
            if job.has_started:
                await self._store_outcome(job, after_worker_lost(job.used, self._lease_seconds))
            else:
                await self._store_outcome(job, Retry(job.used, 0))

    async def drain(self, seconds: float) -> None:
        """Call once the `work` loops have stopped. Jobs that do not finish go back to the queue."""
        await drain(set(self._claiming.values()), _CLAIM_SECONDS)
        await asyncio.gather(
            *(drain(self._running[queue], 0 if queue is Queue.BACKGROUND else seconds) for queue in Queue)
        )

    async def _run(self, job: Job) -> None:
        structlog.contextvars.bind_contextvars(job_kind=job.kind, job_id=job.id)
        try:
            await self._store_outcome(job, await self._attempt(job))
        except DatabaseUnavailable as error:
            log.warning("job_outcome_not_stored", cause=describe(error))  # `rescue` will find it.

    async def _attempt(self, job: Job) -> Retry | None:
        deadline = asyncio.timeout(job.timeout_seconds)
        try:
            with self._span_of(job) as span:
                span.set_attributes({"paidup.subject": job.subject, "paidup.attempts": job.used.attempts})
                async with deadline, running(self._renew_claim(job, deadline)):
                    handler = self._handler_of(job)
                    if job.subject not in await self._run_in_a_batch(job):
                        await handler.run(job.subject)
        except asyncio.CancelledError:
            return Retry(job.used, 0)  # A shutdown costs no attempt.
        except NoSuchSubject as error:
            return after_error(job.used, error) if job.is_edited else None
        except RetryLater as waiting:
            log.info("job_waiting", subject=job.subject, cause=describe(waiting))
            return after_error(job.used, waiting)
        except Exception as error:
            if deadline.expired():
                log.warning("job_stopped", subject=job.subject)
                return after_timeout(job.used, job.timeout_seconds)
            is_bug = not isinstance(error, PaidupError)
            log.warning("job_failed", subject=job.subject, cause=describe(error), exc_info=is_bug)
            return after_error(job.used, error)
        return None

    async def _run_in_a_batch(self, job: Job) -> Collection[str]:
        """Run the job with others of its kind that are due, if any. Returns the subjects that are done."""
        run = self.batch_handlers.get(job.kind)
        if run is None or not job.may_join_a_batch:
            return ()
        others = await claims.take_along(
            self._database, job, BATCH_SIZE - 1, self._clock.now(), self._after(self._lease_seconds)
        )
        if not others:
            return ()
        done: Collection[str] = ()
        try:
            done = await run([job.subject, *others])
        except Exception as error:  # Whichever job is at fault will meet the error again by itself.
            log.warning("batch_failed", cause=describe(error), exc_info=not isinstance(error, PaidupError))
        finally:
            done_ids = [others[subject] for subject in done if subject in others]
            finished = await claims.end_those_taken_along(
                self._database, job, others.values(), done_ids, self._clock.now()
            )
            self._telemetry.job_run(job.queue, job.kind, "done", finished)
        return done

    def _handler_of(self, job: Job) -> Handler:
        handler = self.handlers.get(job.kind)
        if handler is None:
            raise UnknownKind("this release does not know the job's kind")
        if handler.every_seconds is None and (problem := id_problem(job.subject)):
            raise UnreadablePayload(f"the job's subject {problem}")
        return handler

    def _span_of(self, job: Job) -> AbstractContextManager[Span]:
        if not job.subject:
            return NO_SPAN
        return self._telemetry.span(f"job {job.kind}", SpanKind.CONSUMER, job.trace_parent)

    async def _store_outcome(self, job: Job, retry: Retry | None) -> None:
        handler, database = self.handlers.get(job.kind), self._database
        if job.kind == ANSWER_CANARY.name:  # It is no work of the business, so it leaves no row and no count.
            await claims.delete_if_claimed(database, job)
            return
        if retry is None:
            outcome = "done"
        else:
            outcome = "waiting" if retry.used.attempts == job.used.attempts else "failed"
        if handler and (every := handler.every_seconds):
            retry = retry.for_periodic_job(every) if retry else Retry(Attempts(), every)

        if retry is None:
            is_stored = await claims.finish_if_claimed(database, job, self._clock.now())
        elif retry.dead_reason is None:
            is_stored = await claims.reschedule_if_claimed(database, job, retry, self._clock.now())
        elif is_stored := await claims.bury_if_claimed(database, job, retry, self._clock.now()):
            outcome, reason = "dead", retry.dead_reason
            log.error("dead_letter", job_kind=job.kind, subject=job.subject, reason=reason, cause=retry.error)

        if is_stored:
            self._telemetry.job_run(job.queue, job.kind if handler else "unknown", outcome)
        else:
            log.warning("job_claim_lost", job_kind=job.kind, job_id=job.id)
            self._telemetry.conflict(Conflict.JOB)

    async def _renew_claim(self, job: Job, deadline: asyncio.Timeout) -> None:
        """The job's heartbeat. Stops the handler once the job is cancelled or another worker has it."""
        while True:
            await asyncio.sleep(self._lease_seconds / 3)
            try:
                is_held = await claims.renew_if_claimed(self._database, job, self._after(self._lease_seconds))
            except DatabaseUnavailable:
                continue
            if not is_held:
                if not deadline.expired():
                    deadline.reschedule(0)
                return

    def _after(self, seconds: float) -> datetime:
        return self._clock.now() + timedelta(seconds=seconds)
