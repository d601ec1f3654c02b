"""Deletes the records of finished work. The ledger, the audit log, disputes and open work are kept."""

from collections.abc import Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial

import structlog

from paidup.admin.jobs import delete_old_previews
from paidup.context import Context
from paidup.events import feed
from paidup.infra.database import Database
from paidup.invoices import events
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import RETENTION, handles
from paidup.orders import repository as orders
from paidup.payments import intake

log = structlog.get_logger()

# Each batch is its own transaction, so that locks are held briefly.
BATCH = 500
# A payment that is found late can be fulfilled only while its checkout is kept.
CHECKOUTS_KEPT_FOR = timedelta(days=90)


@handles(RETENTION)
async def delete_old_records(ctx: Context) -> None:
    database, clock = ctx.database, ctx.clock
    before = clock.now() - timedelta(days=ctx.settings.retention_days)
    deleted = {
        "jobs": await _in_batches(partial(jobs.delete_finished, database, before)),
        "events": await _in_batches(partial(events.delete_applied, database, before)),
        "outbound_events": await _delete_outbound_events(
            database, min(before, clock.now() - feed.KEPT_AT_LEAST)
        ),
        "webhooks": await _in_order(partial(intake.delete_settled_webhooks, database, before)),
        "checkouts": await _in_batches(
            partial(orders.forget_expired, database, min(before, clock.now() - CHECKOUTS_KEPT_FOR))
        ),
    }
    await delete_old_previews(database, clock.now())
    if any(deleted.values()):
        log.info("old_records_deleted", **deleted)


async def _in_batches(delete: Callable[[int], Awaitable[int]]) -> int:
    total = 0
    while deleted := await delete(BATCH):
        total += deleted
    return total


async def _delete_outbound_events(database: Database, before: datetime) -> int:
    await _in_batches(partial(feed.expire, database, before))
    return await _in_order(partial(feed.delete_expired, database))


async def _in_order(delete: Callable[[int, int], Awaitable[tuple[int, int | None]]]) -> int:
    """For a table in which some old rows stay, so that each batch starts where the last one ended."""
    total, after = 0, 0
    while True:
        deleted, last = await delete(after, BATCH)
        total += deleted
        if last is None:
            return total
        after = last
