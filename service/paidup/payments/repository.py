"""The payments table: one row for each Primer payment id."""

from collections.abc import Collection, Sequence
from datetime import datetime, timedelta
from typing import Any

import asyncpg
import msgspec

from paidup.entitlements.model import Reversal
from paidup.infra.database import Sql, to_json
from paidup.jobs.kinds import ADVANCE_PAYMENT
from paidup.payments.model import Payment, State
from paidup.providers.chargebee.records import Invoice

RECHECK_EVERY = timedelta(days=1)
_SELECT = "SELECT * FROM payments WHERE primer_status IS NOT NULL AND "


def _payment_of(row: asyncpg.Record) -> Payment:
    returns = {name: msgspec.json.decode(row[name]) for name in ("refunds", "disputes")}
    return msgspec.convert({**row, **returns}, Payment)


async def get(sql: Sql, payment_id: str) -> Payment | None:
    """None until it has been fetched from Primer."""
    row = await sql.fetchrow(_SELECT + "id = $1", payment_id)
    return None if row is None else _payment_of(row)


async def lock(transaction: Sql, payment_id: str) -> Payment:
    """Take this before the wallet's lock, never after."""
    [row] = await transaction.fetch(_SELECT + "id = $1 FOR UPDATE", payment_id)
    return _payment_of(row)


async def of_order(sql: Sql, order_id: str) -> list[Payment]:
    return [_payment_of(row) for row in await sql.fetch(_SELECT + "order_id = $1 ORDER BY id", order_id)]


async def of_orders(sql: Sql, order_ids: Collection[str]) -> list[Payment]:
    return [_payment_of(row) for row in await sql.fetch(_SELECT + "order_id = ANY($1)", list(order_ids))]


async def paid_by(sql: Sql, user_id: str) -> list[Payment]:
    rows = await sql.fetch(_SELECT + "user_id = $1 AND paid_at IS NOT NULL", user_id)
    return [_payment_of(row) for row in rows]


async def of_checkout(sql: Sql, user_id: str, checkout_id: str) -> list[Payment]:
    rows = await sql.fetch(_SELECT + "user_id = $1 AND $2 IN (order_id, checkout_id)", user_id, checkout_id)
    return [_payment_of(row) for row in rows]


async def orders_of(sql: Sql, ids: Collection[str]) -> dict[str, tuple[str, str | None]]:
    """The order and state of each payment that has been fetched."""
    rows = await sql.fetch(
        "SELECT id, order_id, state FROM payments WHERE id = ANY($1) AND primer_status IS NOT NULL", list(ids)
    )
    return {row["id"]: (row["order_id"], row["state"]) for row in rows}


async def ids_of_user(sql: Sql, user_id: str) -> list[str]:
    return [row["id"] for row in await sql.fetch("SELECT id FROM payments WHERE user_id = $1", user_id)]


async def unfetched_of_user(sql: Sql, user_id: str) -> list[str]:
    """Those that a webhook or a caller has said are this user's, and whose job has not read them yet."""
    rows = await sql.fetch(
        """SELECT subject FROM jobs LEFT JOIN payments ON payments.id = subject
           WHERE jobs.user_id = $1 AND kind = $2 AND jobs.state IN ('waiting', 'running')
             AND primer_status IS NULL""",
        user_id,
        ADVANCE_PAYMENT.name,
    )
    return [row["subject"] for row in rows]


async def was_announced(sql: Sql, payment_id: str) -> bool:
    """Whether Primer has named it, in a webhook or a list. A caller's word leaves no row."""
    return bool(await sql.fetchval("SELECT 1 FROM payments WHERE id = $1", payment_id))


async def announce(sql: Sql, ids: Sequence[str], statuses: Sequence[str], now: datetime) -> list[str]:
    """Note listed payments. Returns those that are new, or listed with a status that is news to us."""
    rows = await sql.fetch(
        """WITH listed AS (SELECT * FROM unnest($1::text[], $2::text[]) AS listed (id, status)),
           new AS (
               INSERT INTO payments (id, received_at, updated_at) SELECT id, $3, $3 FROM listed ORDER BY id
               ON CONFLICT DO NOTHING RETURNING id)
           SELECT id FROM new
           UNION SELECT id FROM listed JOIN payments USING (id)
           WHERE primer_status <> listed.status AND primer_status <> 'SETTLED'""",
        ids,
        statuses,
        now,
    )
    return [row["id"] for row in rows]


async def lock_or_add(transaction: Sql, payment_id: str, now: datetime) -> Payment | None:
    [row] = await transaction.fetch(
        """INSERT INTO payments (id, received_at, updated_at) VALUES ($1, $2, $2)
           ON CONFLICT (id) DO UPDATE SET id = excluded.id RETURNING *""",
        payment_id,
        now,
    )
    return _payment_of(row) if row["primer_status"] else None


async def save_facts(transaction: Sql, payment: Payment, now: datetime) -> None:
    """The caller holds the row's lock."""
    await transaction.execute(
        """UPDATE payments
           SET primer_status = $2, user_id = $3, order_id = $4, amount = $5, currency = $6, refunds = $7,
               disputes = $8, primer_created_at = $9, paid_at = $10, state = $11, reason = $12,
               updated_at = $13,
               recheck_at = CASE WHEN paid_at IS NULL THEN $10::timestamptz + $14 ELSE recheck_at END
           WHERE id = $1""",
        payment.id,
        payment.primer_status,
        payment.user_id,
        payment.order_id,
        payment.amount,
        payment.currency,
        to_json(payment.refunds),
        to_json(payment.disputes),
        payment.primer_created_at,
        payment.paid_at,
        payment.state,
        payment.reason,
        now,
        RECHECK_EVERY,
    )


async def place(transaction: Sql, payment_id: str, checkout_id: str, invoice_id: str, now: datetime) -> None:
    """It has been paid, and so keeps this order when Primer is read again."""
    await transaction.execute(
        """UPDATE payments
           SET order_id = $3, checkout_id = $2, state = 'received', reason = '', updated_at = $4
           WHERE id = $1 AND order_id = $2""",
        payment_id,
        checkout_id,
        invoice_id,
        now,
    )


async def due_for_recheck(sql: Sql, now: datetime, limit: int) -> list[Payment]:
    rows = await sql.fetch(_SELECT + "recheck_at <= $1 ORDER BY recheck_at LIMIT $2", now, limit)
    return [_payment_of(row) for row in rows]


async def recheck_next(sql: Sql, payment_id: str, at: datetime | None) -> None:
    await sql.execute("UPDATE payments SET recheck_at = $2 WHERE id = $1", payment_id, at)


async def stored_events(
    sql: Sql, payment_id: str, type_prefix: str
) -> list[tuple[str, dict[str, Any], datetime]]:
    """The type, fields and arrival time of each stored webhook."""
    rows = await sql.fetch(
        "SELECT * FROM webhook_events WHERE payment_id = $1 AND starts_with(event_type, $2) ORDER BY id",
        payment_id,
        type_prefix,
    )
    return [(row["event_type"], msgspec.json.decode(row["fields"]), row["received_at"]) for row in rows]


async def named_by_return_events(sql: Sql, since: datetime | None, user_id: str | None) -> list[str]:
    """Those whose row may not show a stored refund or dispute webhook yet.

    Whose an unfetched payment is cannot be told, so it is included for any user.
    """
    rows = await sql.fetch(
        """SELECT DISTINCT payments.id FROM webhook_events AS event JOIN payments ON payments.id = payment_id
           WHERE (event_type LIKE 'DISPUTE.%' OR event_type LIKE 'PAYMENT.REFUND%')
             AND (event_type LIKE 'DISPUTE.%' OR event.received_at >= updated_at)
             AND event.received_at >= coalesce($1::timestamptz, '-infinity') AND state <> 'foreign'
             AND ($2::text IS NULL OR user_id = $2 OR primer_status IS NULL)""",
        since,
        user_id,
    )
    return [row["id"] for row in rows]


async def with_uncounted_returns(sql: Sql, user_id: str | None) -> list[Payment]:
    """Those whose row has news of money going or coming back, which their invoice's funding lacks."""
    rows = await sql.fetch(
        """SELECT payments.*, funding.returns AS counted
           FROM payments LEFT JOIN invoice_funding AS funding ON funding.payment_id = payments.id
           WHERE paid_at IS NOT NULL
             AND (refunds::text <> '[]' OR disputes::text <> '[]' OR primer_status <> 'SETTLED')
             AND (recorded_amount IS NOT NULL OR state IN ('received', 'verified'))
             AND (primer_status NOT IN ('SETTLED', 'SETTLING')
                  OR coalesce(funding.returns::jsonb, '[]') <> refunds::jsonb || disputes::jsonb)
             AND ($1::text IS NULL OR user_id = $1)""",
        user_id,
    )
    return [
        payment
        for row in rows
        if (payment := _payment_of(row)).reversals
        != msgspec.json.decode(row["counted"] or "[]", type=tuple[Reversal, ...])
    ]


async def move(
    transaction: Sql,
    payment_id: str,
    state: State,
    now: datetime,
    reason: str = "",
    revision: int | None = None,
) -> None:
    """The caller holds the row's lock, and has looked at it."""
    await transaction.execute(
        """UPDATE payments SET state = $2, reason = $3, invoice_revision = $4, updated_at = $5
           WHERE id = $1 AND (state, reason, invoice_revision) IS DISTINCT FROM ($2, $3, $4::bigint)""",
        payment_id,
        state,
        reason,
        revision,
        now,
    )


async def mark_recorded_if_unchanged(
    transaction: Sql,
    as_read: Payment,
    invoice: Invoice,
    transaction_id: str | None,
    amount: int,
    now: datetime,
) -> None:
    await transaction.execute(
        """UPDATE payments
           SET state = 'recorded', reason = '', transaction_id = $2, recorded_amount = $3, updated_at = $4,
               user_id = $5
           WHERE id = $1 AND (transaction_id, recorded_amount) IS NOT DISTINCT FROM ($6, $7::bigint)""",
        as_read.id,
        transaction_id,
        amount,
        now,
        invoice.customer_id,
        as_read.transaction_id,
        as_read.recorded_amount,
    )


async def mark_unknown_at_primer(sql: Sql, payment_id: str) -> None:
    """Until it is fetched, which replaces the reason."""
    await sql.execute(
        "UPDATE payments SET reason = 'unknown_at_primer' WHERE id = $1 AND primer_status IS NULL", payment_id
    )


async def under_way(sql: Sql, unchanged_since: datetime) -> list[str]:
    """Also those that have not been fetched, or had not settled: either may be paid by now."""
    rows = await sql.fetch(
        """SELECT id FROM payments
           WHERE state IN ('received', 'verified', 'recorded') AND reason <> 'unknown_at_primer'
             AND updated_at < $1""",
        unchanged_since,
    )
    return [row["id"] for row in rows]


async def refused_before_a_merge(sql: Sql, merged_since: datetime) -> list[str]:
    """Paid checkouts that Chargebee refused under an id which, as we have since learnt, was merged away."""
    rows = await sql.fetch(
        """SELECT payments.id FROM findings
               JOIN payments ON payments.id = subject JOIN checkouts ON checkouts.id = order_id
               JOIN wallet_transfers AS merges ON from_user_id = checkouts.user_id
           WHERE findings.state = 'open' AND findings.kind = 'checkout_not_fulfilled'
             AND merges.created_at > $1
             AND merges.created_at >= (SELECT max(created_at) FROM intents WHERE invoice_id = order_id)""",
        merged_since,
    )
    return [row["id"] for row in rows]


async def in_review_on_a_changed_invoice(sql: Sql, limit: int) -> list[str]:
    """Also those whose checkout has got its invoice since, through another payment."""
    rows = await sql.fetch(
        """SELECT payments.id FROM payments
               LEFT JOIN invoice_view ON invoice_view.id = order_id LEFT JOIN checkouts ON checkouts.id = order_id
           WHERE state = 'needs_review' AND paid_at IS NOT NULL
             AND (invoice_view.id IS NOT NULL AND invoice_view.revision IS DISTINCT FROM invoice_revision
                  OR checkouts.invoice_id IS NOT NULL)
           LIMIT $1""",
        limit,
    )
    return [row["id"] for row in rows]


async def is_a_plan_being_paid(sql: Sql, user_id: str) -> bool:
    return bool(
        await sql.fetchval(
            """SELECT 1 FROM payments JOIN checkouts ON checkouts.id = order_id
               WHERE payments.user_id = $1 AND state = 'received' AND kind = 'plan'
                 AND primer_status IN ('AUTHORIZED', 'SETTLING', 'SETTLED')""",
            user_id,
        )
    )
