"""A long backlog makes no step of the queue read more of the table."""

from datetime import UTC, datetime

import pytest

from paidup.jobs import claims
from paidup.jobs.kinds import Queue

ROWS_READ = """SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'jobs'"""
# Postgres plans a statement afresh five times, and may then keep one plan for all arguments.
TURNS = 12


@pytest.mark.parametrize(("queue", "claimed"), [(Queue.PAYMENTS, 0), (Queue.EVENTS, 2)])
async def test_working_beside_a_backlog_reads_few_rows(database, queue, claimed):
    await database.execute(
        """INSERT INTO jobs (queue, kind, subject, run_at, created_at)
           SELECT 'events', 'apply_event', n::text, now() - n * interval '1 s', now()
           FROM generate_series(1, 5000) AS n; ANALYZE jobs"""
    )
    now = datetime.now(UTC)
    async with database.transaction() as transaction:
        await transaction.execute("SET LOCAL plan_cache_mode = auto")  # As in production.
        before = await transaction.fetchval(ROWS_READ)
        for _ in range(TURNS):
            jobs = await claims.claim(transaction, queue, 2, now, now)
            assert len(jobs) == claimed
            for job in jobs:
                assert await claims.finish_if_claimed(transaction, job, now)
            assert await claims.take_over_expired(transaction, now, now) == []
        assert await transaction.fetchval(ROWS_READ) - before < 1000
