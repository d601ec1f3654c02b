"""The first route into the saga: stores a webhook, with its job, in one statement."""

from datetime import datetime
from functools import partial
from typing import NamedTuple

import asyncpg

from paidup.infra.batcher import Batcher
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Deadlocked, Sql, to_json
from paidup.infra.errors import PaidupError, describe
from paidup.infra.telemetry import trace_parent
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT, READ_WEBHOOK
from paidup.payments import repository
from paidup.providers.primer.webhooks import WORKFLOW_FAILED, WebhookEvent
from paidup.providers.wire import name_of

# Rows are locked as the sweep locks them: payments before jobs, and each in order.
_JOBS = """SELECT $8, $9, payment_id, user_id, $7, $7, trace_parent
           FROM announced, (SELECT count(*) FROM payment) AS first ORDER BY payment_id COLLATE "C" """
_STORE = f"""
    WITH arrived AS MATERIALIZED (
        SELECT arrived.* FROM set_config('lock_timeout', $10, true),
            unnest((SELECT $1::text[]), (SELECT $2::text[]), (SELECT $3::json[]), (SELECT $4::text[]),
                   (SELECT $5::text[]), (SELECT $6::boolean[]))
            WITH ORDINALITY
            AS arrived (event_type, payment_id, fields, user_id, trace_parent, has_job, place)),
    event AS (
        INSERT INTO webhook_events (event_type, payment_id, fields, received_at)
        SELECT event_type, payment_id, fields, $7 FROM arrived ORDER BY place),
    announced AS (
        SELECT DISTINCT ON (payment_id) * FROM arrived WHERE has_job
        ORDER BY payment_id, user_id IS NULL, place DESC),
    payment AS (
        INSERT INTO payments (id, user_id, received_at, updated_at)
        SELECT payment_id, user_id, $7, $7 FROM announced ORDER BY payment_id
        ON CONFLICT DO NOTHING RETURNING id)
    {jobs.enqueue_sql(_JOBS)}"""
# One payment that is locked must not hold up the other webhooks of its batch.
_BATCH_LOCK_TIMEOUT = "50ms"
_NO_LOCK_TIMEOUT = "0"


class _Arrival(NamedTuple):
    event_type: str
    payment_id: str | None
    fields: str
    user_id: str | None
    trace_parent: str | None
    has_job: bool


class Intake:
    """Webhooks that arrive together share one commit."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._together = Batcher(partial(self._insert, _BATCH_LOCK_TIMEOUT))

    async def store(self, event: WebhookEvent) -> None:
        """Commit the event before returning. It is only a hint: its job asks Primer what is true."""
        concerns_money = event.is_about_a_payment or event.is_about_a_dispute
        if concerns_money and not event.payment_id:
            await self._store_as_dead_letter(event)
            return
        arrival = _Arrival(
            event.type, event.payment_id, to_json(event.fields), event.user_id, trace_parent(), concerns_money
        )
        try:
            await self._together.submit(arrival)
        except (asyncpg.PostgresError, Deadlocked):
            # The whole batch was rolled back, perhaps because of another webhook.
            await self._insert(_NO_LOCK_TIMEOUT, [arrival])
        # A workflow's trigger need not be a payment, so only a known one is followed. The sweep finds others.
        payment_id = event.payment_id if event.type == WORKFLOW_FAILED else None
        if payment_id and await repository.was_announced(self._database, payment_id):
            await jobs.enqueue(self._database, ADVANCE_PAYMENT, [payment_id], self._clock.now())

    async def _insert(self, lock_timeout: str, batch: list[_Arrival]) -> list[None]:
        kind, now = ADVANCE_PAYMENT, self._clock.now()
        await self._database.fetch_batch(
            _STORE, *zip(*batch, strict=True), now, kind.queue, kind.name, lock_timeout
        )
        return [None] * len(batch)

    async def _store_as_dead_letter(self, event: WebhookEvent) -> None:
        fields, now = to_json(event.fields), self._clock.now()
        problem = describe(PaidupError(f"a {event.type} webhook names no payment: {fields}"))
        name = name_of(to_json([event.type, event.fields]).encode())
        async with self._database.transaction() as transaction:
            await transaction.execute(
                """INSERT INTO webhook_events (event_type, fields, received_at, dead_letter)
                   VALUES ($1, $2, $3, $4)""",
                event.type,
                fields,
                now,
                name,
            )
            await jobs.dead_letter(transaction, READ_WEBHOOK, name, problem, now)


async def give_payment_to_webhook(transaction: Sql, dead_letter: str, payment_id: str) -> None:
    """Link a dead-lettered webhook to its payment. The saga knows of a dispute only through its events."""
    orders = await transaction.fetch(
        """UPDATE webhook_events SET payment_id = $2 WHERE dead_letter = $1
           RETURNING fields ->> 'orderId', (SELECT order_id FROM payments WHERE id = $2)""",
        dead_letter,
        payment_id,
    )
    for named, actual in orders:
        if named and actual and named != actual:
            raise PaidupError(f"The webhook is about order {named}, but that payment is for order {actual}.")


async def delete_settled_webhooks(
    database: Database, before: datetime, after_id: int, limit: int
) -> tuple[int, int | None]:
    """Delete the next old webhooks that are no longer needed. Returns their count, and the last old id."""
    [(deleted, last)] = await database.fetch(
        """WITH old AS (
               SELECT * FROM (SELECT * FROM webhook_events WHERE id > $2 ORDER BY id LIMIT $3) AS next
               WHERE received_at < $1),
           deleted AS (
               DELETE FROM webhook_events WHERE id IN (
                   SELECT id FROM old
                   WHERE NOT starts_with(event_type, 'DISPUTE.')
                     AND NOT EXISTS (
                         SELECT FROM payments
                         WHERE id = payment_id AND state NOT IN ('completed', 'declined', 'foreign'))
                     AND NOT EXISTS (SELECT FROM findings WHERE subject = old.payment_id AND state = 'open')
                     AND NOT EXISTS (
                         SELECT FROM jobs WHERE kind = $4 AND subject = payment_id AND state = 'dead')
                     AND (dead_letter IS NULL OR NOT EXISTS (
                         SELECT FROM jobs
                         WHERE state = 'dead' AND old.dead_letter IN (subject, original_subject))))
               RETURNING id)
           SELECT (SELECT count(*) FROM deleted), (SELECT max(id) FROM old)""",
        before,
        after_id,
        limit,
        ADVANCE_PAYMENT.name,
    )
    return deleted, last
