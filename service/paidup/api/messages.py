"""Converts domain objects to the API's protobuf messages."""

from paidup.checkout.catalog import Product
from paidup.reports.usage import HeldPayment, LedgerEntry, Overdue, Usage
from paidup.v1 import billing_pb2 as api


def of_usage(usage: Usage) -> api.Usage:
    message = api.Usage(
        balance=usage.balance,
        held=usage.held,
        used_this_period=usage.used_this_period,
        pending_payments=usage.pending_payments,
        next_expiry_credits=usage.next_expiry_credits,
    )
    if usage.next_expiry_at:
        message.next_expiry_at.FromDatetime(usage.next_expiry_at)
    if usage.synced_at:
        message.synced_at.FromDatetime(usage.synced_at)
    if usage.subscription_id:
        message.subscription.id = usage.subscription_id
        message.subscription.status = usage.subscription_status or ""
        message.subscription.item_price_id = usage.item_price_id or ""
        if usage.current_term_end:
            message.subscription.current_term_end.FromDatetime(usage.current_term_end)
    if usage.overdue_rows:
        message.overdue.extend(map(_of_overdue, usage.overdue))
    if usage.held_rows:
        message.held_payments.extend(map(_of_held, usage.held_payments))
    return message


def _of_held(held: HeldPayment) -> api.HeldPayment:
    message = api.HeldPayment(
        payment_id=held.payment_id, amount=held.amount, currency_code=held.currency, reason=held.reason
    )
    message.paid_at.FromDatetime(held.paid_at)
    return message


def _of_overdue(overdue: Overdue) -> api.OverdueInvoice:
    message = api.OverdueInvoice(
        invoice_id=overdue.invoice_id,
        subscription_id=overdue.subscription_id,
        amount=overdue.amount,
        currency_code=overdue.currency,
        decline_reason=overdue.decline_reason,
        is_being_charged=overdue.is_being_charged,
        needs_new_method=overdue.needs_new_method,
        billing_reason=overdue.billing_reason,
        needs_authentication=overdue.needs_authentication,
    )
    message.due_at.FromDatetime(overdue.due_at)
    if overdue.next_attempt_at:
        message.next_attempt_at.FromDatetime(overdue.next_attempt_at)
    return message


def of_entry(entry: LedgerEntry) -> api.LedgerEntry:
    message = api.LedgerEntry(
        id=str(entry.id),
        kind=api.LedgerEntryKind.Value(f"LEDGER_ENTRY_KIND_{entry.kind.upper()}"),
        credits=entry.credits,
        balance_after=entry.balance_after,
        reason=entry.reason,
        invoice_id=entry.invoice_id or "",
        payment_id=entry.payment_id or "",
        reversed_entry_id=entry.reversed_entry_id or "",
        idempotency_key=entry.idempotency_key or "",
        feature=entry.feature or "",
        hold_id=str(entry.hold_id or ""),
    )
    message.created_at.FromDatetime(entry.created_at)
    return message


def of_product(product: Product) -> api.Product:
    return api.Product(
        item_price_id=product.item_price_id,
        name=product.name,
        price=product.price,
        currency_code=product.currency_code,
        period=product.period,
        period_unit=product.period_unit,
        credits=product.credits,
    )
