"""Converts domain objects to the API's protobuf messages."""

from collections.abc import Sequence

from google.protobuf.timestamp_pb2 import Timestamp

from paidup.providers.chargebee.records import Subscription, SubscriptionItem
from paidup.reports.usage import AutoTopUp, HeldPayment, LedgerEntry, Overdue, Usage
from paidup.v1 import billing_pb2 as api

_MAX_INT32 = 2**31 - 1


def of_usage(usage: Usage) -> api.Usage:
    message = api.Usage(
        balance=usage.balance,
        held=usage.held,
        used_this_period=usage.used_this_period,
        pending_payments=usage.pending_payments,
        next_expiry_credits=usage.next_expiry_credits,
        had_trial=bool(usage.had_trial),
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
    if subscription := usage.subscription:
        _add_details(message.subscription, subscription, usage)
    if usage.next_grant_at:
        message.next_grant_at.FromDatetime(usage.next_grant_at)
    if top_up := usage.auto_top_up:
        message.auto_top_up.CopyFrom(_of_auto_top_up(top_up))
    if usage.overdue_rows:
        message.overdue.extend(map(_of_overdue, usage.overdue))
    if usage.held_rows:
        message.held_payments.extend(map(_of_held, usage.held_payments))
    return message


def _add_details(message: api.Subscription, subscription: Subscription, usage: Usage) -> None:
    _add_items(message, subscription.recurring_items)
    if subscription.status == "in_trial" and subscription.trial_end:
        message.trial_end.FromSeconds(subscription.trial_end)
    if cancels_at := _cancels_at(subscription):
        message.cancels_at.FromSeconds(cancels_at)
    if items := usage.scheduled_items(subscription):
        change = message.scheduled_change
        change.item_price_id = items[0].item_price_id
        _add_items(change, items)
        change.effective_at.FromSeconds(subscription.changes_scheduled_at or subscription.renews_at or 0)


def _cancels_at(subscription: Subscription) -> int | None:
    if subscription.status in ("cancelled", "transferred"):
        return None
    is_last_term = subscription.status == "non_renewing"
    return subscription.cancelled_at or (subscription.current_term_end if is_last_term else None)


def _add_items(message: api.Subscription | api.ScheduledChange, items: Sequence[SubscriptionItem]) -> None:
    """The plan comes first."""
    message.quantity = min(_MAX_INT32, items[0].quantity or 1) if items else 0
    for item in items[1:]:
        message.addons.add(item_price_id=item.item_price_id, quantity=min(_MAX_INT32, item.quantity or 1))


def _of_auto_top_up(top_up: AutoTopUp) -> api.AutoTopUp:
    message = api.AutoTopUp(
        item_price_id=top_up.item_price_id,
        threshold=top_up.threshold,
        max_per_month=top_up.max_per_month,
        bought_this_month=top_up.bought_this_month,
        state=top_up.state,
        reason=top_up.reason,
        price=top_up.price,
        currency_code=top_up.currency,
    )
    if top_up.next_attempt_at:
        message.next_attempt_at.FromDatetime(top_up.next_attempt_at)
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


def of_time(seconds: int | None) -> Timestamp | None:
    return Timestamp(seconds=seconds) if seconds else None
