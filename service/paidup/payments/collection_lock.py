"""The lock and checks that keep a checkout and dunning from both collecting one invoice."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from datetime import timedelta

from paidup.findings.kinds import FindingKind
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.orders import repository as orders
from paidup.payments import repository
from paidup.payments.model import Payment
from paidup.providers import currencies
from paidup.providers.chargebee.records import Invoice

# A payment in review that was made this long before an invoice may have raised it.
_FULFILLED_WITHIN = timedelta(hours=1)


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
        and (not invoice.holds(payment.transaction_id or "") or _is_only_partly_on(invoice, payment))
    ]


def _is_only_partly_on(invoice: Invoice, payment: Payment) -> bool:
    """Whether the invoice owes, while the payer has paid more than it shows."""
    if not (invoice.is_payable and invoice.amount_due):
        return False
    first = sum(
        it.applied_amount for it in invoice.successful_payments if it.txn_id == payment.transaction_id
    )
    # Until the saga has seen the invoice owing, one of the payment's further records may be what came off it.
    is_unchecked = first < (payment.recorded_amount or 0) and payment.reason != FindingKind.UNDERPAYMENT
    return is_unchecked or payment.surplus >= currencies.chargebee_unit(payment.currency)


def is_being_paid(invoice: Invoice, payments: Iterable[Payment]) -> bool:
    """Whether money for it has been taken or reserved, so that nobody should be asked to pay it again."""
    return invoice.is_being_collected or any(not it.is_pending for it in not_shown_on(invoice, payments))


@dataclass(frozen=True)
class Attempts:
    """Everything but dunning's own charges that may pay an invoice."""

    # What Primer would give as their payments' orderId.
    order_ids: list[str]
    # One of its checkouts is being charged to a saved card.
    has_checkout_charge: bool
    payments: list[Payment]


async def attempts_at(sql: Sql, invoice: Invoice, also: Sequence[str] = ()) -> Attempts:
    """`also` are further checkouts that would make it unnecessary to pay the invoice."""
    # Unfulfilled orders before the invoice's own, and charges before payments: money moves in that order,
    # so none is missed between two reads.
    others = [*also, *(it.id for it in await orders.that_may_have_raised(sql, invoice))]
    own = await orders.orders_for(sql, invoice.id)
    has_charge = await is_being_charged(sql, [it for it in own + others if it != invoice.id])
    since = from_unix(invoice.raised_at) - _FULFILLED_WITHIN
    found = await repository.of_orders(sql, others) if others else []
    found = [it for it in found if not it.has_ended or it.primer_created_at >= since]
    return Attempts(own + others, has_charge, await repository.of_orders(sql, own) + found)


async def has_money_under_way(sql: Sql, invoice: Invoice) -> bool:
    if await is_being_charged(sql, [invoice.id]):
        return True
    attempts = await attempts_at(sql, invoice)
    return attempts.has_checkout_charge or is_being_paid(invoice, attempts.payments)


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
