"""Pausing a queue, and changing its limits. Every replica obeys from its next claim."""

from dataclasses import replace
from datetime import datetime
from typing import Any

from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.database import Database
from paidup.infra.errors import PaidupError
from paidup.jobs import queues
from paidup.jobs.queues import MAX_TIMEOUT_SECONDS, MAX_WORKERS, QueueSettings
from paidup.jobs.store import Queue

WHILE_PAUSED = {
    Queue.PAYMENTS: "Webhooks are stored, but earn no credits unless the frontend submits the payment.",
    Queue.EVENTS: "Changes made in Chargebee reach no wallet, and refunds are not recorded there.",
    Queue.RENEWALS: "No renewal is charged or retried. Charges that were made are still credited.",
    Queue.BACKGROUND: "Lost webhooks and parked subscriptions are not found, and nothing is reconciled.",
}


async def change(
    database: Database, queue: Queue, by: Operator, now: datetime, **changes: Any
) -> QueueSettings:
    """`changes` are fields of `QueueSettings`. None leaves one as it is."""
    async with database.transaction() as transaction:
        before = await queues.lock(transaction, queue)
        after = replace(before, **{name: value for name, value in changes.items() if value is not None})
        if not 1 <= after.max_workers <= MAX_WORKERS:
            raise PaidupError(f"A queue has 1 to {MAX_WORKERS} workers. To stop it, pause it.")
        if not 1 <= after.timeout_seconds <= MAX_TIMEOUT_SECONDS:
            raise PaidupError(f"A queue's timeout is 1 to {MAX_TIMEOUT_SECONDS:,} seconds.")
        if after != before:
            await queues.save(transaction, queue, after)
            verb = "set" if after.paused == before.paused else "pause" if after.paused else "resume"
            await audit.record(transaction, by, f"{verb}_queue", queue, None, before, after, now)
        return after
