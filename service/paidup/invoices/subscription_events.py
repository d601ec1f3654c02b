"""The events about subscriptions. They come from the mirror's changes, so they cover anyone's changes."""

from dataclasses import dataclass
from datetime import datetime
from typing import Any

import msgspec
from msgspec import structs

from paidup.events import outbox
from paidup.events.model import EventType, SubscriptionChanged, SubscriptionData, SubscriptionItem
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql
from paidup.providers.chargebee.records import Subscription

_RUNNING = ("in_trial", "active", "non_renewing", "paused")


@dataclass(frozen=True)
class Change:
    kind: EventType
    data: SubscriptionData
    # Set if it is not known to be recent, and so may be history.
    happened_at: int | None = None


async def announce(transaction: Sql, before: Subscription | None, after: Subscription, now: datetime) -> None:
    if change := change_between(before, after):
        at = None if change.happened_at is None else from_unix(change.happened_at)
        await outbox.add(transaction, change.kind, change.data, now, happened_at=at)


def change_between(before: Subscription | None, after: Subscription) -> Change | None:
    """Return the event that replacing one snapshot by the other calls for, if any."""
    if before and before.deleted:
        if before.created_at == after.created_at:
            return None  # Late news of one that went with its customer.
        before = None
    data = data_of(after)
    was_running, is_running = before is not None and before.status in _RUNNING, data.status in _RUNNING
    if before and was_running:
        return _change_of_running(data_of(before), data) if is_running else _canceled(data)
    if is_running:
        # One that is seen for the first time may be years old.
        began = max(after.activated_at or 0, after.starts_at or after.created_at or 0)
        return Change(EventType.SUBSCRIPTION_STARTED, data, None if before else began)
    # It can start and end between two snapshots. One that was only ever parked did neither.
    has_run = after.current_term_start or after.started_at
    if data.status == "cancelled" and has_run and (before is None or before.status == "future"):
        return _canceled(data, after.cancelled_at or 0)
    return None


def data_of(subscription: Subscription) -> SubscriptionData:
    return SubscriptionData(
        subscription.customer_id,
        subscription.id,
        "deleted" if subscription.deleted else subscription.status,
        subscription.plan_price_id,
        tuple(SubscriptionItem(it.item_price_id, it.quantity) for it in subscription.recurring_items),
        _moment(subscription.current_term_end),
        _moment(subscription.trial_end),
        _moment(subscription.cancelled_at),
        subscription.has_scheduled_changes,
    )


def _canceled(data: SubscriptionData, happened_at: int | None = None) -> Change:
    return Change(EventType.SUBSCRIPTION_CANCELED, data, happened_at)


def _change_of_running(before: SubscriptionData, after: SubscriptionData) -> Change | None:
    old, new = structs.asdict(before), structs.asdict(after)
    previous: dict[str, Any] = {name: value for name, value in old.items() if value != new[name]}
    # A snapshot that an earlier release stored has no quantities.
    if before.items == tuple(structs.replace(item, quantity=None) for item in after.items):
        previous.pop("items", None)
    if not previous:
        return None
    data = SubscriptionChanged(**new, previous=msgspec.to_builtins(previous))
    return Change(EventType.SUBSCRIPTION_CHANGED, data)


def _moment(seconds: int | None) -> datetime | None:
    return from_unix(seconds) if seconds else None
