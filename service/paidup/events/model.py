"""Every type of event, and the shape of its `data`. A field may be added, but never renamed or removed."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum
from typing import Any

import msgspec

from paidup.infra.clock import as_utc


class EventType(StrEnum):
    CREDITS_GRANTED = "credits.granted"
    CREDITS_REVOKED = "credits.revoked"
    CREDITS_EXPIRING = "credits.expiring"
    CREDITS_EXPIRED = "credits.expired"
    BALANCE_LOW = "balance.low"
    BALANCE_EXHAUSTED = "balance.exhausted"
    PAYMENT_COMPLETED = "payment.completed"
    PAYMENT_FAILED = "payment.failed"
    PAYMENT_ACTION_REQUIRED = "payment.action_required"
    PAYMENT_REFUNDED = "payment.refunded"
    PAYMENT_DISPUTED = "payment.disputed"
    SUBSCRIPTION_STARTED = "subscription.started"
    SUBSCRIPTION_CHANGED = "subscription.changed"
    SUBSCRIPTION_PAST_DUE = "subscription.past_due"
    SUBSCRIPTION_CANCELED = "subscription.canceled"
    TRIAL_ENDING = "trial.ending"
    FINDING_OPENED = "finding.opened"


class Data(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    user_id: str | None


class CreditsMoved(Data, frozen=True):
    """Built by the schema's `wallet_announce`."""

    credits: int
    balance: int
    reason: str
    entry_id: str
    invoice_id: str | None
    payment_id: str | None
    expires_at: datetime | None


class CreditsExpiring(Data, frozen=True):
    credits: int
    balance: int
    expires_at: datetime


class BalanceFell(Data, frozen=True):
    """Built by the schema's `wallet_warn`."""

    balance: int
    held: int
    threshold: int


class PaymentData(Data, frozen=True):
    # None if Primer refused a charge without creating a payment.
    payment_id: str | None
    invoice_id: str | None
    checkout_id: str | None
    amount: int
    currency_code: str


class PaymentCompleted(PaymentData, frozen=True):
    balance: int


class PaymentFailed(PaymentData, frozen=True):
    reason: str


class PaymentRefunded(PaymentData, frozen=True):
    total_refunded: int
    balance: int


class PaymentDisputed(PaymentData, frozen=True):
    dispute_id: str
    status: str
    amount_disputed: int
    balance: int


class SubscriptionItem(msgspec.Struct, frozen=True, forbid_unknown_fields=True):
    item_price_id: str
    quantity: int | None


class SubscriptionData(Data, frozen=True):
    subscription_id: str
    status: str
    item_price_id: str | None
    items: tuple[SubscriptionItem, ...]
    current_term_end: datetime | None
    trial_end: datetime | None
    cancel_at: datetime | None
    has_scheduled_changes: bool


class SubscriptionChanged(SubscriptionData, frozen=True):
    # What the fields that changed held before.
    previous: dict[str, Any]


class SubscriptionPastDue(Data, frozen=True):
    subscription_id: str
    invoice_id: str
    amount: int
    currency_code: str
    due_at: datetime
    decline_reason: str | None
    next_attempt_at: datetime | None


class FindingOpened(Data, frozen=True):
    """Built by the schema's `finding_opened`."""

    number: int
    kind: str
    subject: str
    invoice_id: str | None
    payment_id: str | None
    amount: int | None
    currency_code: str | None


DATA: dict[EventType, type[Data]] = {
    EventType.CREDITS_GRANTED: CreditsMoved,
    EventType.CREDITS_REVOKED: CreditsMoved,
    EventType.CREDITS_EXPIRING: CreditsExpiring,
    EventType.CREDITS_EXPIRED: CreditsMoved,
    EventType.BALANCE_LOW: BalanceFell,
    EventType.BALANCE_EXHAUSTED: BalanceFell,
    EventType.PAYMENT_COMPLETED: PaymentCompleted,
    EventType.PAYMENT_FAILED: PaymentFailed,
    EventType.PAYMENT_ACTION_REQUIRED: PaymentFailed,
    EventType.PAYMENT_REFUNDED: PaymentRefunded,
    EventType.PAYMENT_DISPUTED: PaymentDisputed,
    EventType.SUBSCRIPTION_STARTED: SubscriptionData,
    EventType.SUBSCRIPTION_CHANGED: SubscriptionChanged,
    EventType.SUBSCRIPTION_PAST_DUE: SubscriptionPastDue,
    EventType.SUBSCRIPTION_CANCELED: SubscriptionData,
    EventType.TRIAL_ENDING: SubscriptionData,
    EventType.FINDING_OPENED: FindingOpened,
}


@dataclass(frozen=True)
class Event:
    position: int
    id: str
    # Plain text, since a newer replica may know more types than this one.
    type: str
    user_id: str | None
    # JSON, as it was stored.
    data: str
    created_at: datetime

    @property
    def body(self) -> bytes:
        """What a receiver is sent. It is the same on every attempt."""
        data = msgspec.json.decode(self.data)
        return msgspec.json.encode({"type": self.type, "timestamp": as_utc(self.created_at), "data": data})


def whole_seconds(moment: datetime) -> datetime:
    """Times in `data` have no fractions."""
    return as_utc(moment).replace(microsecond=0)
