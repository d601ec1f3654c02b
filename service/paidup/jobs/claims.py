"""The workers' queries on the jobs table. A stale worker's claim token makes its writes no-ops."""

from collections.abc import Collection
from dataclasses import astuple, dataclass
from datetime import datetime, timedelta
from uuid import UUID

import asyncpg

from paidup.infra.database import Sql
from paidup.jobs.kinds import Queue
from paidup.jobs.repository import LOCK_ORDER
from paidup.jobs.retry import Attempts, Retry

UNCLAIMED = "again = false, claim_token = NULL, claimed_until = NULL, started_at = NULL"


@dataclass(frozen=True)
class Job:
    id: int
    queue: str
    kind: str
    subject: str
    used: Attempts
    claim_token: UUID
    has_started: bool
    is_edited: bool
    timeout_seconds: float
    trace_parent: str | None
    # It is on its first try, and as it was enqueued.
    may_join_a_batch: bool


async def claim(sql: Sql, queue: Queue, limit: int, now: datetime, until: datetime) -> list[Job]:
    """Claim due jobs, unless the queue is paused or full. From now on, losing the worker costs an attempt."""
    rows = await sql.fetch(
        """SELECT claimed.*, timeout_seconds FROM jobs_claim($1, $2, $3, $4) AS claimed
           JOIN queues ON name = queue ORDER BY run_at""",
        queue,
        limit,
        now,
        until,
    )
    return [_job_of(row) for row in rows]


async def take_along(sql: Sql, job: Job, limit: int, now: datetime, until: datetime) -> dict[str, int]:
    """Claim more due jobs of this kind, under this job's token. Returns their ids by subject.

    They do not count as started, so losing the worker costs them no attempt.
    """
    rows = await sql.fetch(
        """UPDATE jobs SET state = 'running', claim_token = $3, claimed_until = $6, was_taken_along = true
           WHERE id = ANY(ARRAY(
               SELECT id FROM jobs
               WHERE queue = $1 AND state = 'waiting' AND run_at <= $5 AND kind = $2 AND NOT was_taken_along
                 AND attempts = 0 AND last_error IS NULL AND original_kind IS NULL
               ORDER BY run_at LIMIT $4 FOR UPDATE SKIP LOCKED))
           RETURNING subject, id""",
        job.queue,
        job.kind,
        job.claim_token,
        limit,
        now,
        until,
    )
    return {row["subject"]: row["id"] for row in rows}


async def end_those_taken_along(
    sql: Sql, job: Job, ids: Collection[int], done_ids: Collection[int], now: datetime
) -> int:
    """Finish those that are done, as `finish_if_claimed` does, and put the others back in their places."""
    finished: int = await sql.fetchval(
        f"""WITH ours AS MATERIALIZED (
               SELECT id, id = ANY($3) AS is_done, id = ANY($3) AND NOT again AS is_final FROM jobs
               WHERE id = ANY($1) AND claim_token = $2 {LOCK_ORDER} FOR UPDATE),
           ended AS (
               UPDATE jobs
               SET state = CASE WHEN is_final THEN 'done' ELSE 'waiting' END,
                   finished_at = CASE WHEN is_final THEN $4::timestamptz END, {UNCLAIMED}
               FROM ours WHERE jobs.id = ours.id AND jobs.id = ANY($1) RETURNING kind, subject, is_done),
           outdated AS (
               DELETE FROM jobs USING ended
               WHERE is_done AND jobs.state = 'dead' AND jobs.kind = ended.kind
                 AND jobs.subject = ended.subject)
           SELECT count(*) FROM ended WHERE is_done""",
        list(ids),
        job.claim_token,
        list(done_ids),
        now,
    )
    return finished


async def renew_if_claimed(sql: Sql, job: Job, until: datetime) -> bool:
    outcome = await sql.execute(
        "UPDATE jobs SET claimed_until = $3 WHERE id = $1 AND claim_token = $2",
        job.id,
        job.claim_token,
        until,
    )
    return outcome == "UPDATE 1"


async def finish_if_claimed(sql: Sql, job: Job, now: datetime) -> bool:
    """Finish the job, and delete any earlier dead letter for the same work."""
    finished = await sql.fetchval(
        f"""WITH finished AS (
               UPDATE jobs
               SET state = CASE WHEN again THEN 'waiting' ELSE 'done' END,
                   finished_at = CASE WHEN NOT again THEN $3::timestamptz END,
                   attempts = CASE WHEN again THEN 0 ELSE attempts END, overruns = 0, throttled_seconds = 0,
                   {UNCLAIMED}
               WHERE id = $1 AND claim_token = $2 RETURNING kind, subject),
           outdated AS (
               DELETE FROM jobs USING finished
               WHERE jobs.state = 'dead' AND jobs.kind = finished.kind AND jobs.subject = finished.subject)
           SELECT count(*) FROM finished""",
        job.id,
        job.claim_token,
        now,
    )
    return bool(finished)


async def delete_if_claimed(sql: Sql, job: Job) -> None:
    await sql.execute("DELETE FROM jobs WHERE id = $1 AND claim_token = $2", job.id, job.claim_token)


async def reschedule_if_claimed(sql: Sql, job: Job, retry: Retry, now: datetime) -> bool:
    run_at = now + timedelta(seconds=retry.delay)
    outcome = await sql.execute(
        f"""UPDATE jobs
           SET state = 'waiting',
               run_at = CASE WHEN again AND $4::bigint = 0 THEN least(run_at, $9) ELSE $3 END,
               attempts = $4, overruns = $5, throttled_seconds = $6, last_error = $7, error_family = $8,
               failing_since = CASE WHEN $7::text IS NOT NULL THEN coalesce(failing_since, $9) END,
               {UNCLAIMED}
           WHERE id = $1 AND claim_token = $2""",
        job.id,
        job.claim_token,
        run_at,
        *astuple(retry.used),
        retry.error,
        retry.family,
        now,
    )
    return outcome == "UPDATE 1"


async def bury_if_claimed(sql: Sql, job: Job, retry: Retry, now: datetime) -> bool:
    """Make a dead letter, in place of any earlier one for the same work.

    Work that was enqueued again while it ran gets a new job.
    """
    buried = await sql.fetchval(
        f"""WITH claimed AS MATERIALIZED (
               SELECT id, again FROM jobs WHERE id = $1 AND claim_token = $2 FOR UPDATE),
           buried AS (
               UPDATE jobs
               SET state = 'dead', dead_reason = $3, last_error = $4, error_family = $5, attempts = $6,
                   finished_at = $7, revision = revision + 1, {UNCLAIMED}
               FROM claimed WHERE jobs.id = claimed.id
               RETURNING queue, kind, subject, user_id, claimed.again),
           asked_again AS (
               INSERT INTO jobs (queue, kind, subject, user_id, run_at, created_at)
               SELECT queue, kind, subject, user_id, $7, $7 FROM buried WHERE again),
           replaced AS (
               DELETE FROM jobs USING buried
               WHERE jobs.state = 'dead' AND jobs.kind = buried.kind AND jobs.subject = buried.subject)
           SELECT count(*) FROM buried""",
        job.id,
        job.claim_token,
        retry.dead_reason,
        retry.error,
        retry.family,
        retry.used.attempts,
        now,
    )
    return bool(buried)


async def take_over_expired(sql: Sql, now: datetime, until: datetime) -> list[Job]:
    """Claim the jobs whose worker has stopped renewing. One that finishes meanwhile is left alone."""
    rows = await sql.fetch(
        """WITH expired AS MATERIALIZED (
               SELECT id FROM jobs WHERE state = 'running' AND claimed_until < $1
               LIMIT 100 FOR UPDATE SKIP LOCKED)
           UPDATE jobs SET claim_token = gen_random_uuid(), claimed_until = $2
           FROM expired, queues WHERE jobs.id = expired.id AND name = queue
           RETURNING jobs.*, timeout_seconds""",
        now,
        until,
    )
    return [_job_of(row) for row in rows]


def _job_of(row: asyncpg.Record) -> Job:
    return Job(
        row["id"],
        row["queue"],
        row["kind"],
        row["subject"],
        Attempts(row["attempts"], row["overruns"], row["throttled_seconds"]),
        row["claim_token"],
        row["started_at"] is not None,
        row["original_kind"] is not None,
        row["timeout_seconds"],
        row["trace_parent"],
        not (row["was_taken_along"] or row["attempts"] or row["last_error"] or row["original_kind"]),
    )
