"""How many cycles a subscription has left, and so whether it ends by itself or because someone asked.

Chargebee shows both as `non_renewing` with no cycles remaining, and forgets the count on a cancellation.
So the mirror keeps the last count that it saw before a cancellation.
"""

from dataclasses import dataclass

import msgspec

from paidup.infra.database import Sql
from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.providers.chargebee.records import Subscription


class Count(msgspec.Struct, frozen=True):
    # None for a subscription without an end.
    cycles: int | None
    # When the first of them begins.
    starts_at: int
    # The term in which it was seen, as `_term_of` gives it. Staff can end that before `starts_at`.
    term: int | None = None
    # A change of plan brings a count of its own.
    price_id: str | None = None


@dataclass(frozen=True)
class Remembered:
    count: Count | None = None
    # The start of the term in which the user last asked paidup to cancel.
    cancel_asked_in_term: int | None = None


def count_of(subscription: Subscription) -> Count | None:
    """Return None once a cancellation is scheduled or done."""
    starts_at = subscription.current_term_end or subscription.trial_end or subscription.start_date
    goes_on = subscription.status in ("future", "in_trial", "active", "paused")
    if not goes_on or subscription.cancelled_at or not starts_at:
        return None
    cycles = subscription.remaining_billing_cycles
    return Count(cycles, starts_at, _term_of(subscription), subscription.plan_price_id)


def cycles_left(subscription: Subscription, count: Count) -> int | None:
    """Return the cycles that would follow this term had nobody cancelled. None if unlimited."""
    start, end = subscription.current_term_start, subscription.current_term_end
    if count.cycles is None or not start or not end or end <= start or _term_of(subscription) == count.term:
        return count.cycles
    begun = 1 + max(0, round((start - count.starts_at) / (end - start)))
    return max(0, count.cycles - begun)


def ends_by_itself(subscription: Subscription, remembered: Remembered, invoiced_at: int = 0) -> bool:
    """Whether it is in the last cycle of a fixed length, and nobody has asked to cancel it.

    When Chargebee schedules the end itself, it may date that at the renewal's `invoiced_at`.
    """
    if subscription.status != "non_renewing":
        return False
    start, count = subscription.current_term_start or 0, remembered.count
    scheduled_at = subscription.cancel_schedule_created_at
    came_with_the_invoice = scheduled_at is None or abs(scheduled_at - invoiced_at) <= SAME_TERM_SECONDS
    # A change of plan in a last cycle keeps the end, and dates it at the new term's start.
    was_kept = scheduled_at == start and count is not None and count.cycles is not None
    if count and _was_replaced(count, subscription) and (came_with_the_invoice or was_kept):
        count = None
    if (cycles_left(subscription, count) if count else subscription.remaining_billing_cycles) != 0:
        return False
    was_asked = scheduled_at is not None and not start <= scheduled_at <= max(start, invoiced_at)
    return not was_asked and remembered.cancel_asked_in_term != start


async def remembered(sql: Sql, subscription_id: str) -> Remembered:
    row = await sql.fetchrow(
        "SELECT cycles, cancel_asked_in_term FROM subscriptions WHERE id = $1", subscription_id
    )
    if row is None:
        return Remembered()
    return Remembered(msgspec.json.decode(row[0], type=Count) if row[0] else None, row[1])


async def note_cancel_request(sql: Sql, subscription: Subscription) -> None:
    await sql.execute(
        "UPDATE subscriptions SET cancel_asked_in_term = $2 WHERE id = $1",
        subscription.id,
        subscription.current_term_start,
    )


def _was_replaced(count: Count, subscription: Subscription) -> bool:
    """Whether a change of plan or a reactivation has brought a count of its own since."""
    opens_with_activation = subscription.activated_at == subscription.current_term_start
    is_reactivated = opens_with_activation and count.term != _term_of(subscription)
    return is_reactivated or count.price_id != subscription.plan_price_id


def _term_of(subscription: Subscription) -> int | None:
    """Return the seconds from the subscription's start to its current term's. None before the first."""
    if subscription.status in ("future", "in_trial") or not subscription.current_term_start:
        return None
    return subscription.current_term_start - (subscription.started_at or 0)
