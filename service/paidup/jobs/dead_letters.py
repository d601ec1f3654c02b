"""Operators' changes to jobs and dead letters. The caller locks the rows, and writes the audit log."""

from collections.abc import Sequence
from datetime import datetime

from paidup.infra.database import Sql
from paidup.jobs.claims import UNCLAIMED
from paidup.jobs.kinds import JobKind
from paidup.jobs.repository import LOCK_ORDER


async def lock(transaction: Sql, ids: Sequence[int]) -> None:
    await transaction.execute(f"SELECT FROM jobs WHERE id = ANY($1) {LOCK_ORDER} FOR UPDATE", ids)


async def cancel(transaction: Sql, ids: Sequence[int], note: str, now: datetime) -> None:
    """A running job stops at its next heartbeat."""
    await transaction.execute(
        f"""UPDATE jobs
           SET state = 'dead', dead_reason = 'cancelled', error_family = 'operator', finished_at = $3,
               last_error = $2 || coalesce('; before that: ' || last_error, ''), revision = revision + 1,
               {UNCLAIMED}
           WHERE id = ANY($1)""",
        ids,
        note,
        now,
    )


async def edit(transaction: Sql, job_id: int, kind: JobKind, subject: str) -> None:
    await transaction.execute(
        """UPDATE jobs
           SET original_kind = coalesce(original_kind, kind), user_id = NULL, queue = $2, kind = $3,
               original_subject = coalesce(original_subject, subject), subject = $4
           WHERE id = $1""",
        job_id,
        kind.queue,
        kind.name,
        subject,
    )


async def requeue(transaction: Sql, ids: Sequence[int], run_at: Sequence[datetime]) -> set[int]:
    """Return the ids that were requeued. The others are dropped, as a live job already has their work."""
    # Delete and insert, because an update would fail if the same work were enqueued at that moment.
    rows = await transaction.fetch(
        f"""WITH letters AS (DELETE FROM jobs WHERE id = ANY($1) RETURNING *)
           INSERT INTO jobs (id, queue, kind, subject, user_id, run_at, created_at, trace_parent,
                             original_kind, original_subject, revision)
           OVERRIDING SYSTEM VALUE
           SELECT id, queue, kind, subject, user_id, release.run_at, created_at, trace_parent,
                  original_kind, original_subject, revision + 1
           FROM letters JOIN unnest($1::bigint[], $2::timestamptz[]) AS release (id, run_at) USING (id)
           {LOCK_ORDER}
           ON CONFLICT (kind, subject) WHERE state IN ('waiting', 'running') DO NOTHING RETURNING id""",
        ids,
        run_at,
    )
    return {row["id"] for row in rows}


async def purge(transaction: Sql, ids: Sequence[int]) -> None:
    await transaction.execute("DELETE FROM jobs WHERE id = ANY($1) AND state = 'dead'", ids)
