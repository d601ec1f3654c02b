"""Enqueues jobs and looks them up, for the other packages."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from enum import StrEnum

import structlog

from paidup.infra.database import Sql
from paidup.infra.errors import ErrorFamily, Fatal
from paidup.infra.telemetry import trace_parent
from paidup.jobs.kinds import JobKind

log = structlog.get_logger()

# How long after a dead letter a sweep may enqueue the same work again.
REVIVE_AFTER = timedelta(minutes=15)
# Lock jobs in this order, to avoid deadlocks. The "C" collation matches Python's `sorted`.
LOCK_ORDER = 'ORDER BY kind, subject COLLATE "C", id'


class DeadReason(StrEnum):
    FATAL = "fatal"
    THROTTLED = "throttled"
    TIMEOUT = "timeout"
    MAX_RETRIES_EXCEEDED = "max_retries_exceeded"
    CANCELLED = "cancelled"
    ZOMBIE = "zombie"


class NoSuchSubject(Fatal):
    """The subject does not exist. The job just ends, unless an operator edited it: then it is dead."""

    family = ErrorFamily.PAYLOAD


def enqueue_sql(rows: str) -> str:
    """Return the statement that enqueues `rows`, a SELECT of the columns below.

    A subject has one live job of each kind. Enqueuing again brings a waiting job forward, and makes a
    running job run once more, as it may have missed the latest change. That run is at the time asked for,
    or a job that enqueues itself for later would spin. A job that is backing off keeps its time, or
    repeated calls would use up its attempts in seconds.
    """
    return f"""
        INSERT INTO jobs (queue, kind, subject, user_id, run_at, created_at, trace_parent) {rows}
        ON CONFLICT (kind, subject) WHERE state IN ('waiting', 'running') DO UPDATE
        SET run_at = CASE WHEN jobs.state = 'running' AND NOT jobs.again
                               AND excluded.run_at > excluded.created_at THEN excluded.run_at
                          WHEN jobs.state = 'waiting' AND jobs.attempts > 0 THEN jobs.run_at
                          ELSE least(jobs.run_at, excluded.run_at) END,
            trace_parent = coalesce(excluded.trace_parent, jobs.trace_parent),
            revision = jobs.revision + 1, again = jobs.state = 'running'"""


async def enqueue(
    sql: Sql,
    kind: JobKind,
    subjects: Sequence[str],
    now: datetime,
    *,
    run_at: datetime | None = None,
    user_id: str | None = None,
) -> None:
    # Sorted, to follow LOCK_ORDER.
    if subjects:
        await sql.execute(
            enqueue_sql("SELECT $1, $2, unnest($3::text[]), $4, $5, $6, $7"),
            kind.queue,
            kind.name,
            sorted(set(subjects)),
            user_id,
            run_at or now,
            now,
            trace_parent(),
        )


async def enqueue_if_absent(sql: Sql, kind: JobKind, subjects: Collection[str], now: datetime) -> None:
    """Enqueue without bringing a waiting job forward, for a caller that knows of no change."""
    if subjects:
        await sql.execute(
            """INSERT INTO jobs (queue, kind, subject, run_at, created_at)
               SELECT $1, $2, unnest($3::text[]), $4, $4 ON CONFLICT DO NOTHING""",
            kind.queue,
            kind.name,
            sorted(subjects),
            now,
        )


async def unattended(sql: Sql, kind: JobKind, subjects: Collection[str], died_before: datetime) -> list[str]:
    """Return the subjects that have no live job, and no dead letter that is recent or final."""
    rows = await sql.fetch(
        """SELECT wanted FROM unnest($2::text[]) AS wanted
           WHERE NOT EXISTS (
               SELECT FROM jobs WHERE kind = $1 AND subject = wanted AND state IN ('waiting', 'running'))
             AND NOT EXISTS (
               SELECT FROM jobs WHERE kind = $1 AND subject = wanted AND state = 'dead'
                 AND (dead_reason IN ('fatal', 'cancelled', 'zombie') OR finished_at >= $3))""",
        kind.name,
        list(subjects),
        died_before,
    )
    return [row[0] for row in rows]


async def live_subjects(sql: Sql, kind: JobKind) -> list[str]:
    rows = await sql.fetch(
        "SELECT subject FROM jobs WHERE kind = $1 AND state IN ('waiting', 'running')", kind.name
    )
    return [row["subject"] for row in rows]


async def release_waiting_for(sql: Sql, cause: str, now: datetime) -> None:
    await sql.execute(
        "UPDATE jobs SET run_at = $2 WHERE state = 'waiting' AND run_at > $2 AND last_error = $1", cause, now
    )


async def bring_forward(sql: Sql, kind: JobKind, subject: str, now: datetime) -> None:
    """Make the subject's waiting job due, if it has one."""
    await sql.execute(
        "UPDATE jobs SET run_at = $3 WHERE kind = $1 AND subject = $2 AND state = 'waiting' AND run_at > $3",
        kind.name,
        subject,
        now,
    )


async def withdraw_if_untouched(sql: Sql, kind: JobKind, subject: str, run_at: datetime) -> None:
    """Delete a job that was enqueued for `run_at`, which must still be ahead.

    If anyone has since enqueued it for sooner, its time has changed, and it stays.
    """
    await sql.execute(
        "DELETE FROM jobs WHERE kind = $1 AND subject = $2 AND state = 'waiting' AND run_at = $3",
        kind.name,
        subject,
        run_at,
    )


async def withdraw_all(sql: Sql, kind: JobKind) -> None:
    """Delete a kind's waiting jobs and dead letters."""
    await sql.execute(
        """WITH dead AS (DELETE FROM jobs WHERE kind = $1 AND state = 'dead')
           DELETE FROM jobs WHERE kind = $1 AND state = 'waiting'""",
        kind.name,
    )


async def ensure_periodic(sql: Sql, kind: JobKind, first_run_at: datetime, next_run_by: datetime) -> None:
    """Create a periodic job's one row, or pull it forward if its interval has been shortened.

    Also deletes the dead letter that an older release makes of a kind that it does not know.
    """
    await sql.execute(
        """WITH revived AS (
               DELETE FROM jobs WHERE state = 'dead' AND kind = $2 AND error_family = 'unknown_kind')
           INSERT INTO jobs (queue, kind, subject, run_at, created_at) VALUES ($1, $2, '', $3, $3)
           ON CONFLICT (kind, subject) WHERE state IN ('waiting', 'running')
           DO UPDATE SET run_at = least(jobs.run_at, $4)""",
        kind.queue,
        kind.name,
        first_run_at,
        next_run_by,
    )


async def dead_letter(sql: Sql, kind: JobKind, subject: str, error: str, now: datetime) -> None:
    """Store a dead letter for a payload that is too malformed to enqueue."""
    outcome = await sql.execute(
        """INSERT INTO jobs (queue, kind, subject, state, dead_reason, error_family, last_error, run_at,
                             created_at, finished_at)
           SELECT $1, $2, $3, 'dead', 'fatal', 'payload', $4, $5, $5, $5
           WHERE NOT EXISTS (SELECT FROM jobs WHERE state = 'dead' AND kind = $2 AND subject = $3)""",
        kind.queue,
        kind.name,
        subject,
        error,
        now,
    )
    if outcome == "INSERT 0 1":
        log.error("dead_letter", job_kind=kind.name, subject=subject, reason=DeadReason.FATAL, cause=error)


async def delete_finished(sql: Sql, before: datetime, limit: int) -> int:
    outcome = await sql.execute(
        """DELETE FROM jobs WHERE id IN (
               SELECT id FROM jobs WHERE state = 'done' AND finished_at < $1
               LIMIT $2 FOR UPDATE SKIP LOCKED)""",
        before,
        limit,
    )
    return int(outcome.removeprefix("DELETE "))
