"""The lock and checks that keep a checkout and dunning from both collecting one invoice."""

from collections.abc import Collection, Iterable

from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.payments.model import Payment
from paidup.providers.chargebee.records import Invoice


async def lock_payer(transaction: Sql, user_id: str) -> None:
    """Take this before checking for other attempts to collect from the user, and adding one."""
    await transaction.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"payer:{user_id}")


def not_shown_on(invoice: Invoice, payments: Iterable[Payment]) -> list[Payment]:
    """Return the payments that hold money, or may yet, and are not deducted from the amount due."""
    return [
        payment
        for payment in payments
        if payment.amount
        and not payment.full_reversal_reason
        and not (payment.transaction_id and invoice.holds(payment.transaction_id))
    ]


def is_being_paid(invoice: Invoice, payments: Iterable[Payment]) -> bool:
    """Whether money for it has been taken or reserved, so that nobody should be asked to pay it again."""
    return invoice.is_being_collected or any(not it.is_pending for it in not_shown_on(invoice, payments))


async def has_changed(sql: Sql, invoice: Invoice) -> bool:
    """Whether the mirror has heard of a payment, or any other change, since the invoice was read."""
    known = await mirror.get(sql, Invoice, invoice.id)
    return known is not None and (known.version > invoice.version or known.deleted)


async def is_being_charged(sql: Sql, order_ids: Collection[str]) -> bool:
    """Whether one of these invoices or checkouts has a charge that has neither failed nor been recorded."""
    return bool(order_ids) and bool(
        await sql.fetchval(
            """SELECT 1 FROM charges LEFT JOIN payments ON payments.id = payment_id
               WHERE invoice_id = ANY($1) AND (
                   charges.state IN ('unknown', 'pending')
                   OR (charges.state = 'paid' AND payments.state IN ('received', 'verified')))""",
            list(order_ids),
        )
    )
