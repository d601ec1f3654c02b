"""The events about payments. Each has a key, so advancing a payment again raises none twice."""

from datetime import datetime
from typing import Any

from paidup.events import outbox
from paidup.events.model import EventType, PaymentCompleted, PaymentDisputed, PaymentFailed, PaymentRefunded
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql
from paidup.infra.limits import is_checkout_id
from paidup.infra.statements import Statement
from paidup.invoices import mirror
from paidup.invoices import repository as invoice_repository
from paidup.orders import repository as orders
from paidup.payments import disputes
from paidup.payments.model import Payment
from paidup.providers.chargebee.records import Invoice
from paidup.wallet import service as wallet


async def silence_if_history(transaction: Sql, payment: Payment, invoice: Invoice) -> None:
    """For a payment that someone else has recorded: it may all have happened before paidup came."""
    changed_at = max(from_unix(invoice.changed_at), payment.paid_at or payment.primer_created_at)
    if not payment.has_reversals and await outbox.is_history(transaction, changed_at):
        await outbox.silence(transaction)


def announcing_recorded(
    payment: Payment, balance: int, now: datetime, *, by_us: bool
) -> list[Statement[int]]:
    """`balance` includes the invoice's credits."""
    if not payment.amount or payment.full_reversal_reason:
        return []
    data = PaymentCompleted(**_fields_of(payment), balance=balance)
    happened_at = None if by_us else payment.primer_created_at
    return [
        outbox.adding(EventType.PAYMENT_COMPLETED, data, now, once_for=payment.id, happened_at=happened_at)
    ]


async def announce_reversals(transaction: Sql, payment: Payment, now: datetime) -> None:
    """Raise the events of an ended payment's failure, refunds and disputes, whose credits have gone."""
    if not await _is_ours(transaction, payment):
        return
    if payment.has_failed:
        await _announce_failure(transaction, payment, now)
    if not (payment.refunds or payment.disputes):
        return
    fields = _fields_of(payment)
    fields["balance"] = await wallet.balance(transaction, payment.user_id, now)
    if total := sum(refund.amount for refund in payment.refunds):
        await outbox.add(
            transaction,
            EventType.PAYMENT_REFUNDED,
            PaymentRefunded(**fields, total_refunded=total),
            now,
            once_for=f"{payment.id} {total}",
            happened_at=from_unix(max(refund.at for refund in payment.refunds)),
        )
    for it in await disputes.disputes_of(transaction, payment) if payment.disputes else ():
        await outbox.add(
            transaction,
            EventType.PAYMENT_DISPUTED,
            PaymentDisputed(**fields, dispute_id=it.id, status=it.outcome, amount_disputed=it.amount),
            now,
            once_for=f"{payment.id} {it.id} {it.stage} {it.outcome}",
            happened_at=from_unix(it.opened_at),
        )


async def _announce_failure(transaction: Sql, payment: Payment, now: datetime) -> None:
    pending = "SELECT true FROM charges WHERE payment_id = $1 AND state = 'pending'"
    if await transaction.fetchval(pending, payment.id):
        return  # charging.py raises it, with the bank's reason.
    await outbox.add(
        transaction,
        EventType.PAYMENT_FAILED,
        PaymentFailed(**_fields_of(payment), reason=payment.primer_status.lower()),
        now,
        once_for=payment.id,
        happened_at=payment.primer_created_at,
    )


async def _is_ours(sql: Sql, payment: Payment) -> bool:
    """A Primer account can be shared, and the saga does not ask whose a failed payment is."""
    return bool(
        payment.is_recorded
        or await mirror.knows_user(sql, payment.user_id)
        or await invoice_repository.status_of(sql, payment.order_id)
        or (is_checkout_id(payment.order_id) and await orders.get(sql, payment.order_id))
    )


def _fields_of(payment: Payment) -> dict[str, Any]:
    is_for_a_checkout = is_checkout_id(payment.order_id)
    return {
        "user_id": payment.user_id or None,
        "payment_id": payment.id,
        "invoice_id": None if is_for_a_checkout else payment.order_id or None,
        "checkout_id": payment.order_id if is_for_a_checkout else payment.checkout_id,
        "amount": payment.amount,
        "currency_code": payment.currency,
    }
