"""A backlog of other users' payments makes no call read more of the table."""

from datetime import UTC, datetime

import pytest

from paidup.payments import repository
from paidup.reports.usage import read_usage

ROWS_READ = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'payments'"
ADD = """INSERT INTO payments (id, user_id, order_id, state, received_at, updated_at)
         SELECT $1 || n, 'user-' || n % 1000, 'order-' || n % 1000, $1, now(), now()
         FROM generate_series(1, $2) AS n"""


@pytest.mark.parametrize("plans", ["force_custom_plan", "force_generic_plan"])
async def test_a_backlog_that_postgres_has_not_yet_counted_is_not_read(database, plans):
    async with database.transaction(commit=False) as transaction:
        await transaction.execute(ADD, "declined", 5000)
        await transaction.execute("ANALYZE payments")
        for state in ("received", "needs_review"):
            await transaction.execute(ADD, state, 2000)
        await transaction.execute(f"SET LOCAL plan_cache_mode = {plans}")
        before = await transaction.fetchval(ROWS_READ)
        assert (await read_usage(transaction, "user-1", datetime.now(UTC))).pending_payments == 2
        assert not await repository.is_any_being_paid(transaction, ["order-1"])
        assert await transaction.fetchval(ROWS_READ) - before < 50
