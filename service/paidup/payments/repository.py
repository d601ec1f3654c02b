"""SQL for payments (one row for each Primer payment id), their webhooks, and their recorded refunds."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import astuple, fields
from datetime import datetime, timedelta
from typing import Any

import asyncpg
import msgspec

from paidup.entitlements.model import Reversal, ReversalKind
from paidup.findings.kinds import FindingKind
from paidup.infra.database import Sql, to_json
from paidup.infra.errors import RetryLater
from paidup.infra.statements import Statement
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT, AUTO_TOP_UP, RENEW_INVOICE
from paidup.payments.model import Payment, RefundRecord, State
from paidup.providers.chargebee.records import Invoice
from paidup.providers.primer.records import WITHOUT_MONEY

RECHECK_EVERY = timedelta(days=1)
_SELECT = "SELECT * FROM payments WHERE primer_status IS NOT NULL AND "
_COLUMNS = [it.name for it in fields(Payment) if it.name not in ("refunding", "stored_reversals")]
_FACTS = """primer_status = $2, user_id = $3, order_id = $4, amount = $5, currency = $6, refunds = $7,
            disputes = $8, primer_created_at = $9, paid_at = $10, state = $11, reason = $12, updated_at = $13,
            decline_reason = $14,
            recheck_at = CASE WHEN payments.paid_at IS NULL THEN $15 ELSE payments.recheck_at END"""


class MovedOn(RetryLater):
    def __init__(self) -> None:
        super().__init__("another worker has moved the payment on", retry_in=0)


def payment_of(row: asyncpg.Record | Mapping[str, Any]) -> Payment:
    reversals = {name: msgspec.json.decode(row[name]) for name in ("refunds", "disputes")}
    return msgspec.convert(
        {**row, **reversals, "stored_reversals": row["refunds"] + row["disputes"]}, Payment
    )


async def get(sql: Sql, payment_id: str) -> Payment | None:
    return await reading(payment_id).run(sql)


def reading(payment_id: str) -> Statement[Payment | None]:
    """Return the payment, or None until it has been fetched from Primer."""
    return Statement(
        f"SELECT {', '.join(_COLUMNS)} FROM payments WHERE primer_status IS NOT NULL AND id = $1",
        (payment_id,),
        lambda rows: payment_of(dict(zip(_COLUMNS, rows[0], strict=True))) if rows else None,
    )


async def lock(transaction: Sql, payment_id: str) -> Payment:
    """Lock and return the payment. Take this before the wallet's lock, never after."""
    [row] = await transaction.fetch(_SELECT + "id = $1 FOR UPDATE", payment_id)
    return payment_of(row)


async def of_order(sql: Sql, order_id: str) -> list[Payment]:
    return [payment_of(row) for row in await sql.fetch(_SELECT + "order_id = $1 ORDER BY id", order_id)]


async def of_orders(sql: Sql, order_ids: Collection[str]) -> list[Payment]:
    return [payment_of(row) for row in await sql.fetch(_SELECT + "order_id = ANY($1)", list(order_ids))]


async def paid_by(sql: Sql, user_id: str) -> list[Payment]:
    rows = await sql.fetch(_SELECT + "user_id = $1 AND paid_at IS NOT NULL", user_id)
    return [payment_of(row) for row in rows]


async def of_checkout(sql: Sql, user_id: str, checkout_id: str) -> list[Payment]:
    rows = await sql.fetch(_SELECT + "user_id = $1 AND $2 IN (order_id, checkout_id)", user_id, checkout_id)
    return [payment_of(row) for row in rows]


async def orders_of(sql: Sql, ids: Collection[str]) -> dict[str, tuple[str, str | None]]:
    """Return the order and state of each payment that has been fetched."""
    rows = await sql.fetch(
        "SELECT id, order_id, state FROM payments WHERE id = ANY($1) AND primer_status IS NOT NULL", list(ids)
    )
    return {row["id"]: (row["order_id"], row["state"]) for row in rows}


async def ids_of_user(sql: Sql, user_id: str) -> list[str]:
    return [row["id"] for row in await sql.fetch("SELECT id FROM payments WHERE user_id = $1", user_id)]


async def is_any_being_paid(sql: Sql, order_ids: Collection[str]) -> bool:
    return bool(
        await sql.fetchval(
            # The subquery keeps Postgres from walking everyone's backlog by its partial index.
            """SELECT 1 FROM payments WHERE order_id = ANY($1) AND state = (SELECT 'received')
                 AND primer_status IN ('AUTHORIZED', 'SETTLING', 'SETTLED')""",
            list(order_ids),
        )
    )


async def unfetched_of_user(sql: Sql, user_id: str) -> list[str]:
    """Return the ids that a webhook or caller named for this user, and whose job has yet to fetch them."""
    rows = await sql.fetch(
        """SELECT subject FROM jobs LEFT JOIN payments ON payments.id = subject
           WHERE jobs.user_id = $1 AND kind = $2 AND jobs.state IN ('waiting', 'running')
             AND primer_status IS NULL""",
        user_id,
        ADVANCE_PAYMENT.name,
    )
    return [row["subject"] for row in rows]


async def was_announced(sql: Sql, payment_id: str) -> bool:
    """Whether Primer has named the payment in a webhook or a list. An RPC alone leaves no row."""
    return bool(await sql.fetchval("SELECT 1 FROM payments WHERE id = $1", payment_id))


# Changing a payment


async def announce(sql: Sql, ids: Sequence[str], statuses: Sequence[str], now: datetime) -> list[str]:
    """Add rows for listed payments. Returns the ids that are new, or whose status has changed."""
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
    return payment_of(row) if row["primer_status"] else None


async def save_facts(transaction: Sql, payment: Payment, now: datetime) -> None:
    """Store what Primer says. The caller holds the row's lock."""
    await transaction.execute(f"UPDATE payments SET {_FACTS} WHERE id = $1", *_facts_of(payment, now))


async def save_if_first(sql: Sql, seen: Payment, now: datetime) -> bool:
    """Store a reading as it is, if the payment is announced, and has no other reading and no dispute.

    A dispute that arrives meanwhile has a job of its own, which reads the payment again.
    """
    outcome = await sql.execute(
        f"""UPDATE payments SET {_FACTS}
            WHERE id = $1 AND primer_status IS NULL AND NOT EXISTS (
                SELECT FROM webhook_events WHERE payment_id = $1 AND starts_with(event_type, 'DISPUTE.'))""",
        *_facts_of(seen, now),
    )
    return outcome == "UPDATE 1"


def _facts_of(payment: Payment, now: datetime) -> tuple[object, ...]:
    return (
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
        payment.decline_reason,
        payment.paid_at and payment.paid_at + RECHECK_EVERY,
    )


async def place(transaction: Sql, payment_id: str, checkout_id: str, invoice_id: str, now: datetime) -> None:
    """Make the checkout's invoice the payment's order. A paid payment keeps that when it is fetched again."""
    await transaction.execute(
        """UPDATE payments
           SET order_id = $3, checkout_id = $2, state = 'received', reason = '', updated_at = $4
           WHERE id = $1 AND order_id = $2""",
        payment_id,
        checkout_id,
        invoice_id,
        now,
    )


def moving(
    payment_id: str, state: State, now: datetime, reason: str = "", revision: int | None = None
) -> Statement[int]:
    """Set the state. The caller holds the row's lock, and has checked the row under it."""
    return Statement(
        """UPDATE payments SET state = $2, reason = $3, invoice_revision = $4, updated_at = $5
           WHERE id = $1 AND (state, reason, invoice_revision) IS DISTINCT FROM ($2, $3, $4::bigint)
           RETURNING true""",
        (payment_id, state, reason, revision, now),
        len,
    )


def verifying_if_unchanged(as_read: Payment, now: datetime) -> Statement[int]:
    """Lock it and mark it verified. Raises if it was recorded, attached or reversed since it was read."""
    return Statement(
        """UPDATE payments
           SET state = 'verified', reason = '', invoice_revision = NULL,
               updated_at = CASE WHEN state = 'verified' THEN updated_at ELSE $2 END
           WHERE id = $1 AND recorded_amount IS NULL AND order_id = $3 AND primer_status <> ALL($4)
             AND refunds::text || disputes::text = $5
           RETURNING true""",
        (as_read.id, now, as_read.order_id, list(WITHOUT_MONEY), as_read.stored_reversals),
        len,
        otherwise=MovedOn(),
    )


async def mark_recorded_if_unchanged(
    transaction: Sql,
    as_read: Payment,
    invoice: Invoice,
    transaction_id: str | None,
    amount: int,
    now: datetime,
) -> Payment:
    """In either case, lock the payment and return it."""
    row = await transaction.fetchrow(
        """UPDATE payments
           SET state = 'recorded', reason = '', transaction_id = $2, recorded_amount = $3, updated_at = $4,
               user_id = $5
           WHERE id = $1 AND (transaction_id, recorded_amount) IS NOT DISTINCT FROM ($6, $7::bigint)
           RETURNING *""",
        as_read.id,
        transaction_id,
        amount,
        now,
        invoice.customer_id,
        as_read.transaction_id,
        as_read.recorded_amount,
    )
    return payment_of(row) if row else await lock(transaction, as_read.id)


async def mark_unknown_at_primer(sql: Sql, payment_id: str) -> None:
    """Set that reason, which a later successful fetch replaces."""
    await sql.execute(
        "UPDATE payments SET reason = 'unknown_at_primer' WHERE id = $1 AND primer_status IS NULL", payment_id
    )


async def wake_dunning(sql: Sql, invoice_id: str, now: datetime) -> None:
    await waking_dunning(invoice_id, now).run(sql)


def waking_dunning(invoice_id: str, now: datetime) -> Statement[int]:
    """Enqueue the invoice's dunning job, if dunning has an open row for it."""
    rows = """SELECT $2, $3, invoice_id, user_id, $4, $4, NULL FROM renewals
              WHERE invoice_id = $1 AND status <> 'closed'"""
    arguments = (invoice_id, RENEW_INVOICE.queue, RENEW_INVOICE.name, now)
    return Statement(f"{jobs.enqueue_sql(rows)} RETURNING true", arguments, len)


async def wake_dunning_of(sql: Sql, user_id: str, now: datetime) -> None:
    """Enqueue the dunning job of each of the user's open invoices."""
    rows = """SELECT $2, $3, invoice_id, user_id, $4, $4, NULL FROM renewals
              WHERE user_id = $1 AND status <> 'closed'"""
    await sql.execute(jobs.enqueue_sql(rows), user_id, RENEW_INVOICE.queue, RENEW_INVOICE.name, now)


async def has_auto_top_up(sql: Sql, user_id: str) -> bool:
    return bool(await sql.fetchval("SELECT true FROM auto_top_ups WHERE user_id = $1", user_id))


async def wake_auto_top_up(sql: Sql, user_id: str, now: datetime, checkout_id: str | None = None) -> None:
    """Enqueue the user's automatic top-up, and the buyer's: a merged customer's card may have paid."""
    rows = """SELECT $2, $3, user_id, user_id, $4, $4, NULL FROM auto_top_ups
              WHERE user_id IN ($1, (SELECT user_id FROM checkouts WHERE id = $5))"""
    await sql.execute(jobs.enqueue_sql(rows), user_id, AUTO_TOP_UP.queue, AUTO_TOP_UP.name, now, checkout_id)


# Finding payments that need another look


async def under_way(sql: Sql, unchanged_since: datetime) -> list[str]:
    """Return unfinished payments, also unfetched and unsettled ones: they may be paid by now."""
    rows = await sql.fetch(
        """SELECT id FROM payments
           WHERE state IN ('received', 'verified', 'recorded') AND reason <> 'unknown_at_primer'
             AND updated_at < $1""",
        unchanged_since,
    )
    return [row["id"] for row in rows]


async def refused_before_a_merge(sql: Sql, merged_since: datetime) -> list[str]:
    """Return payments that we or Chargebee refused for a customer later found to have been merged.

    A decision that was made in the minute after a merge may rest on a reading from before it.
    """
    rows = await sql.fetch(
        """SELECT payments.id FROM findings
               JOIN payments ON payments.id = subject JOIN checkouts ON checkouts.id = order_id
               JOIN wallet_transfers AS merges ON from_user_id = checkouts.user_id
           WHERE findings.state = 'open' AND findings.kind = 'checkout_not_fulfilled'
             AND merges.created_at > $1
             AND merges.created_at >= (SELECT max(created_at) FROM intents WHERE invoice_id = order_id)
           UNION
           SELECT payments.id FROM findings
               JOIN payments ON payments.id = subject
               JOIN wallet_transfers AS merges ON from_user_id = payments.user_id
           WHERE findings.state = 'open' AND findings.kind = 'customer_mismatch'
             AND merges.created_at > $1 AND last_seen_at < merges.created_at + interval '1 minute'""",
        merged_since,
    )
    return [row["id"] for row in rows]


async def in_review_on_a_changed_invoice(sql: Sql, limit: int) -> list[str]:
    """Return payments in review whose invoice has changed, or whose checkout another payment fulfilled."""
    rows = await sql.fetch(
        """SELECT payments.id FROM payments
               LEFT JOIN invoice_view ON invoice_view.id = order_id
               LEFT JOIN checkouts ON checkouts.id = order_id
           WHERE state = 'needs_review' AND paid_at IS NOT NULL
             AND (invoice_view.id IS NOT NULL AND invoice_view.revision IS DISTINCT FROM invoice_revision
                  OR checkouts.invoice_id IS NOT NULL)
           UNION  -- Staff may have entered the surplus.
           SELECT payments.id FROM findings
               JOIN payments ON payments.id = subject JOIN invoice_view ON invoice_view.id = order_id
           WHERE findings.state = 'open' AND findings.kind = 'overpayment'
             AND invoice_view.revision IS DISTINCT FROM invoice_revision
           LIMIT $1""",
        limit,
    )
    return [row["id"] for row in rows]


async def due_for_recheck(sql: Sql, now: datetime, limit: int) -> list[Payment]:
    rows = await sql.fetch(_SELECT + "recheck_at <= $1 ORDER BY recheck_at LIMIT $2", now, limit)
    return [payment_of(row) for row in rows]


async def recheck_next(sql: Sql, payment_id: str, at: datetime | None) -> None:
    await sql.execute("UPDATE payments SET recheck_at = $2 WHERE id = $1", payment_id, at)


# Refunds and disputes


async def stored_events(
    sql: Sql, payment_id: str, type_prefix: str
) -> list[tuple[str, dict[str, Any], datetime]]:
    """Return the type, fields and arrival time of each stored webhook."""
    rows = await sql.fetch(
        "SELECT * FROM webhook_events WHERE payment_id = $1 AND starts_with(event_type, $2) ORDER BY id",
        payment_id,
        type_prefix,
    )
    return [(row["event_type"], msgspec.json.decode(row["fields"]), row["received_at"]) for row in rows]


async def named_by_return_events(sql: Sql, since: datetime | None, user_id: str | None) -> list[str]:
    """Return payments whose row may not reflect a stored refund or dispute webhook yet.

    An unfetched payment's user is unknown, so it is included for any user.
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
    """Return payments whose reversals differ from those that their invoice's credits allow for."""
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
        if (payment := payment_of(row)).reversals
        != msgspec.json.decode(row["counted"] or "[]", type=tuple[Reversal, ...])
    ]


async def refund_records(sql: Sql, invoice_id: str) -> list[RefundRecord]:
    rows = await sql.fetch("SELECT * FROM return_records WHERE invoice_id = $1", invoice_id)
    return [msgspec.convert(dict(row), RefundRecord) for row in rows]


async def add_refund_record(transaction: Sql, invoice_id: str, record: RefundRecord, now: datetime) -> bool:
    outcome = await transaction.execute(
        """INSERT INTO return_records (reference, payment_id, kind, amount, note_id, own_note, invoice_id,
                                       created_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING""",
        *astuple(record),
        invoice_id,
        now,
    )
    return outcome == "INSERT 0 1"


async def is_undoing_one_of(sql: Sql, user_id: str) -> bool:
    """Whether a failed payment is yet to be deleted from Chargebee, and that is not left to a person."""
    found = await sql.fetchval(
        """SELECT true FROM payments
           WHERE user_id = $1 AND primer_status = ANY($2) AND transaction_id IS NOT NULL
             AND NOT EXISTS (SELECT FROM return_records
                             WHERE invoice_id = order_id AND payment_id = payments.id AND kind = $3)
             AND NOT EXISTS (SELECT FROM findings WHERE subject = order_id AND kind = $4)
           LIMIT 1""",
        user_id,
        WITHOUT_MONEY,
        ReversalKind.FAILURE,
        FindingKind.UNDO_REFUSED,
    )
    return bool(found)


async def mark_refunds_checked(sql: Sql, invoice_id: str, revision: int, now: datetime) -> None:
    await sql.execute(
        """INSERT INTO return_checks (invoice_id, revision, checked_at) VALUES ($1, $2, $3)
           ON CONFLICT (invoice_id) DO UPDATE SET revision = $2, checked_at = $3""",
        invoice_id,
        revision,
        now,
    )


async def changed_since_refunds_checked(sql: Sql, checked_since: datetime, limit: int) -> list[str]:
    rows = await sql.fetch(
        """SELECT invoice_id FROM return_checks JOIN invoice_view ON invoice_view.id = invoice_id
           WHERE checked_at >= $1 AND invoice_view.revision <> return_checks.revision LIMIT $2""",
        checked_since,
        limit,
    )
    return [row["invoice_id"] for row in rows]
