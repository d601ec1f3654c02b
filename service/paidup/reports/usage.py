"""Reads what a user is shown: their usage, and their ledger a page at a time."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from typing import Any

import msgspec

from paidup.infra.database import Database, Sql
from paidup.infra.errors import PaidupError
from paidup.invoices.mirror import RUNNING_SQL, current_subscription_sql
from paidup.orders.model import quantities
from paidup.payments.declines import Reason
from paidup.providers.chargebee.records import Subscription, SubscriptionItem
from paidup.wallet.service import balance_sql, next_expiry_sql, spent_since_sql

MAX_OVERDUE = 10
MAX_HELD = 10
DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 200
_SUBSCRIPTION = msgspec.json.Decoder(Subscription)
_PERIOD_START = f"""coalesce(
    CASE WHEN subscription.status IN {RUNNING_SQL} THEN subscription.current_term_start END,
    date_trunc('month', $2::timestamptz, 'UTC'))"""
# These decline reasons are hidden, so that a card thief is not warned.
_HIDDEN_DECLINES = "('lost_or_stolen_card', 'suspected_fraud')"
# The invoice's status is checked too, so that it stops being overdue as its credits are granted.
_OVERDUE = f"""
    SELECT (invoice_id, coalesce(subscription_id, ''), amount, currency, due_at,
            CASE WHEN decline_reason IN {_HIDDEN_DECLINES} THEN 'declined' ELSE decline_reason END,
            CASE status WHEN 'scheduled' THEN next_at END,
            status IN ('charging', 'unknown') OR reason IN ('other_payment', 'already_charged'),
            (status IN ('no_method', 'exhausted') AND reason <> 'amount_too_small')
                OR reason IN ('first_invoice', 'purchase', 'manual', 'term_ended'),
            coalesce(billing_reason, ''))
    FROM renewals
    WHERE user_id = wanted.user_id AND status <> 'closed' AND due_at <= $2
      AND (SELECT credit_status FROM invoice_view WHERE id = invoice_id) = 'unpaid'
    ORDER BY reason IN ('first_invoice', 'purchase'), due_at, invoice_id LIMIT {MAX_OVERDUE}"""
_HELD = f"""
    SELECT (id, coalesce(amount, 0), coalesce(currency, ''), reason, paid_at) FROM payments
    WHERE user_id = wanted.user_id AND state = (SELECT 'needs_review') AND paid_at IS NOT NULL
      AND (reason = 'unpriced_item'
           OR EXISTS (SELECT FROM findings WHERE subject = payments.id AND state = 'open'))
    ORDER BY paid_at DESC, id LIMIT {MAX_HELD}"""
_AUTO_TOP_UP = """
    SELECT (item_price_id, threshold, max_per_month,
            CASE WHEN looked_at >= date_trunc('month', $2::timestamptz, 'UTC') THEN bought ELSE 0 END,
            state, reason, CASE state WHEN 'waiting' THEN next_at END, price, currency)
    FROM auto_top_ups WHERE user_id = wanted.user_id"""
# $1 is in a subquery, which hides its length: Postgres would otherwise plan each small batch afresh.
# The LIMIT on wallets keeps it to a look-up for each user, even in a plan made while the table was small.
# Payments' states are in subqueries too, or Postgres may walk everyone's backlog by its partial index.
_USAGE = f"""
    SELECT {balance_sql("$2")},
           coalesce(wallets.held, 0), coalesce(wallets.next_hold_expiry_at <= $2, false),
           {spent_since_sql(_PERIOD_START)},
           (SELECT count(*) FROM payments
            WHERE user_id = wanted.user_id AND state = ANY((SELECT ARRAY['received', 'verified'])::text[])),
           (SELECT synced_at FROM poller),
           subscription.id, subscription.status, subscription.item_price_id, subscription.current_term_end,
           expiry.expires_at, coalesce(expiry.credits, 0),
           ARRAY({_OVERDUE}), ARRAY({_HELD}),
           subscription.snapshot,
           (SELECT items FROM scheduled_changes WHERE subscription_id = subscription.id),
           (SELECT min(due_at) FROM scheduled_grants WHERE user_id = wanted.user_id),
           (SELECT true FROM subscriptions WHERE user_id = wanted.user_id AND had_trial LIMIT 1),
           ({_AUTO_TOP_UP})
    FROM unnest((SELECT $1::text[])) WITH ORDINALITY AS wanted (user_id, place)
    LEFT JOIN LATERAL (SELECT * FROM wallets WHERE user_id = wanted.user_id LIMIT 1) AS wallets ON true
    LEFT JOIN LATERAL ({next_expiry_sql("$2")}) AS expiry ON true
    LEFT JOIN LATERAL ({current_subscription_sql("wanted.user_id")}) AS subscription ON true
    ORDER BY place"""
_ENTRIES = """
    SELECT entry.id, kind, credits, balance_after,
           CASE WHEN description <> '' THEN description WHEN kind = 'spend' THEN 'Spent'
                WHEN kind = 'hold' THEN 'Held' ELSE '' END,
           CASE WHEN source_kind = 'invoice' THEN source_id END,
           payment_id,
           entry.created_at,
           CASE WHEN kind = 'reversal' THEN split_part(idempotency_key, '/', 1) END,
           CASE WHEN kind <> 'reversal' THEN idempotency_key END,
           user_description, feature, CASE WHEN kind = 'hold' THEN entry.id ELSE hold_id END
    FROM ledger_entries AS entry LEFT JOIN lots ON lots.id = lot_id
    WHERE entry.user_id = $1 {} ORDER BY entry.created_at DESC, entry.id DESC LIMIT $2"""


class UnknownPosition(PaidupError):
    def __init__(self) -> None:
        super().__init__("page_token is not one that this call gave for this user")


@dataclass(frozen=True, slots=True)
class Overdue:
    invoice_id: str
    subscription_id: str
    amount: int
    currency: str
    due_at: datetime
    decline_reason: str
    next_attempt_at: datetime | None
    is_being_charged: bool
    needs_new_method: bool
    billing_reason: str

    @property
    def needs_authentication(self) -> bool:
        return self.decline_reason == Reason.AUTHENTICATION_REQUIRED and not self.is_being_charged


@dataclass(frozen=True, slots=True)
class HeldPayment:
    """Money that was taken, and waits for a person."""

    payment_id: str
    amount: int
    currency: str
    reason: str
    paid_at: datetime


@dataclass(frozen=True, slots=True)
class AutoTopUp:
    item_price_id: str
    threshold: int
    max_per_month: int
    bought_this_month: int
    state: str
    reason: str
    next_attempt_at: datetime | None
    price: int
    currency: str

    @property
    def words(self) -> str:
        why = f": {self.reason}" if self.reason else ""
        return (
            f"Buys {self.item_price_id} below {self.threshold:,} credits; {self.bought_this_month} of "
            f"{self.max_per_month} this month. {self.state.capitalize()}{why}."
        )


@dataclass(frozen=True, slots=True)
class Usage:
    balance: int
    held: int
    # If so, `balance` may lack credits that `held` still counts.
    has_expired_holds: bool
    used_this_period: int
    pending_payments: int
    synced_at: datetime | None
    subscription_id: str | None
    subscription_status: str | None
    item_price_id: str | None
    current_term_end: datetime | None
    next_expiry_at: datetime | None
    next_expiry_credits: int
    overdue_rows: Sequence[tuple[Any, ...]]
    held_rows: Sequence[tuple[Any, ...]]
    subscription_json: str | None
    scheduled_json: str | None
    next_grant_at: datetime | None
    had_trial: bool | None
    auto_top_up_row: tuple[Any, ...] | None

    @property
    def subscription(self) -> Subscription | None:
        return _SUBSCRIPTION.decode(self.subscription_json) if self.subscription_json else None

    def scheduled_items(self, subscription: Subscription) -> list[SubscriptionItem]:
        """Return what it will change to, if a change of its items is scheduled."""
        if not (subscription.has_scheduled_changes and self.scheduled_json):
            return []
        items = msgspec.json.decode(self.scheduled_json, type=list[SubscriptionItem])
        return items if quantities(items) != quantities(subscription.recurring_items) else []

    @property
    def auto_top_up(self) -> AutoTopUp | None:
        return AutoTopUp(*self.auto_top_up_row) if self.auto_top_up_row else None

    @property
    def held_payments(self) -> list[HeldPayment]:
        return [HeldPayment(*row) for row in self.held_rows]

    @property
    def overdue(self) -> list[Overdue]:
        return [Overdue(*row) for row in self.overdue_rows]


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    id: int
    kind: str
    credits: int
    balance_after: int
    reason: str
    invoice_id: str | None
    payment_id: str | None
    created_at: datetime
    reversed_entry_id: str | None
    idempotency_key: str | None
    user_description: str | None
    feature: str | None
    hold_id: int | None

    def for_its_user(self) -> "LedgerEntry":
        """Hide a goodwill grant's reason and key, which staff wrote for themselves."""
        if self.kind != "grant" or self.idempotency_key is None:
            return self
        return replace(self, reason=self.user_description or "Credits granted", idempotency_key=None)


async def read_usage(sql: Sql, user_id: str, now: datetime) -> Usage:
    [row] = await sql.fetch(_USAGE, [user_id], now)
    return Usage(*row)


async def read_usages(database: Database, user_ids: Sequence[str], now: datetime) -> list[Usage]:
    """Read the users' usage in one statement, for one round trip and one consistent snapshot."""
    return [Usage(*row) for row in await database.fetch_batch(_USAGE, user_ids, now)]


async def read_entries(
    sql: Sql, user_id: str, page_size: int, before_id: int | None
) -> tuple[list[LedgerEntry], bool]:
    """Return the entries older than `before_id`, newest first, and whether there are more."""
    size = min(page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
    if before_id is None:
        rows = await sql.fetch(_ENTRIES.format(""), user_id, size + 1)
    else:
        posted_at = await sql.fetchval(
            "SELECT created_at FROM ledger_entries WHERE id = $1 AND user_id = $2", before_id, user_id
        )
        if posted_at is None:
            raise UnknownPosition
        older = "AND (entry.created_at, entry.id) < ($3, $4)"
        rows = await sql.fetch(_ENTRIES.format(older), user_id, size + 1, posted_at, before_id)
    return [LedgerEntry(*row) for row in rows[:size]], len(rows) > size
