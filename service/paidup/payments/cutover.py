"""Payments from before the cut-over: whether the old system recorded one, and whether it credited one."""

from collections.abc import Collection, Iterable, Mapping
from datetime import datetime

from paidup.infra.database import Sql
from paidup.invoices import repository as invoice_repository
from paidup.payments.model import Payment


def match_unnamed(
    records: Mapping[str, int], payments: Iterable[Payment], cut_over: datetime | None
) -> dict[str, Payment]:
    """Match an invoice's records that have no reference, by amount, to its payments that have no record.

    Of two equal payments, the one less refunded is matched, or else the earlier.
    """
    old = [
        it
        for it in payments
        if it.paid_at and not it.has_failed and (cut_over is None or it.primer_created_at < cut_over)
    ]
    old.sort(key=lambda it: (it.finally_reversed + it.refunding, it.primer_created_at, it.id))
    matched = {}
    for transaction_id, amount in records.items():
        if payment := next((it for it in old if it.amount == amount), None):
            matched[transaction_id] = payment
            old.remove(payment)
    return matched


async def needs_a_decision(sql: Sql, payment: Payment) -> bool:
    """Whether an operator must say if the old system credited this payment, before it is recorded."""
    cut_over = await sql.fetchval("SELECT start_from FROM poller WHERE had_an_old_system")
    if cut_over is None or payment.full_reversal_reason or not _was_paid_before(payment, cut_over):
        return False
    return not await decisions(sql, [payment.id])


async def decisions(sql: Sql, payment_ids: Collection[str]) -> dict[str, bool]:
    """Return whether the old system credited each payment, for those that are decided."""
    rows = await sql.fetch(
        "SELECT payment_id, was_credited FROM old_payments WHERE payment_id = ANY($1)", list(payment_ids)
    )
    return {row[0]: row[1] for row in rows}


async def decide(
    transaction: Sql, payment_id: str, invoice_id: str, was_credited: bool, now: datetime
) -> None:
    """Store whether the old system credited the payment."""
    await transaction.execute(
        """INSERT INTO old_payments (payment_id, invoice_id, was_credited, decided_at) VALUES ($1, $2, $3, $4)
           ON CONFLICT (payment_id) DO UPDATE SET invoice_id = $2, was_credited = $3, decided_at = $4""",
        payment_id,
        invoice_id,
        was_credited,
        now,
    )
    is_any = await transaction.fetchval(
        "SELECT bool_or(was_credited) FROM old_payments WHERE invoice_id = $1", invoice_id
    )
    await invoice_repository.set_credited_earlier(transaction, invoice_id, is_any)


def _was_paid_before(payment: Payment, cut_over: datetime) -> bool:
    if payment.paid_at is None or payment.primer_created_at >= cut_over:
        return False
    # `paid_at` is its last change when first seen, which a refund moves.
    return payment.paid_at < cut_over or payment.has_reversals
