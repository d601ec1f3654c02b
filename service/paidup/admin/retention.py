"""Deletes the traces of work that is over. Never the ledger, the audit log, a dispute or anything open."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial

import structlog

from paidup.context import Context
from paidup.infra.database import Database
from paidup.invoices import events
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import RETENTION, handles
from paidup.orders import repository as orders
from paidup.payments import intake

log = structlog.get_logger()

# Each batch is a transaction of its own, short enough to hold up nobody.
BATCH = 500
# A payment that only a late reconciliation finds can be fulfilled for as long as its checkout is kept.
CHECKOUTS_KEPT_FOR = timedelta(days=90)


@handles(RETENTION)
async def delete_old_records(ctx: Context) -> None:
    database, clock = ctx.database, ctx.clock
    before = clock.now() - timedelta(days=ctx.settings.retention_days)
    deleted = {
        "jobs": await _in_batches(partial(jobs.delete_finished, database, before)),
        "events": await _in_batches(partial(events.delete_applied, database, before)),
        "webhooks": await _delete_webhooks(database, before),
        "checkouts": await _in_batches(
            partial(orders.forget_expired, database, min(before, clock.now() - CHECKOUTS_KEPT_FOR))
        ),
    }
    await database.execute("DELETE FROM job_previews WHERE created_at < $1", clock.now() - timedelta(days=1))
    await database.execute("DELETE FROM activity WHERE minute < now() - interval '1 day'")
    await database.execute("DELETE FROM replicas WHERE seen_at < now() - interval '1 day'")
    if any(deleted.values()):
        log.info("old_records_deleted", **deleted)


async def _in_batches(delete: Callable[[int], Awaitable[int]]) -> int:
    total = 0
    while deleted := await delete(BATCH):
        total += deleted
    return total


async def _delete_webhooks(database: Database, before: datetime) -> int:
    total, after = 0, 0
    while True:
        deleted, last = await intake.delete_settled_webhooks(database, before, after, BATCH)
        total += deleted
        if last is None:
            return total
        after = last
