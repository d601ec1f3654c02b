"""Decides whether an automatic top-up buys now, with which card, and if not, why. No I/O."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from enum import StrEnum

from paidup.payments.charges import Charge, ChargeState
from paidup.payments.declines import TOO_SMALL, Bar, Decline, for_its_user
from paidup.payments.payment_methods import SavedMethod
from paidup.providers.primer.client import PaymentType

# After each soft decline in a row of one card. One more decline pauses it.
WAITS = (timedelta(hours=1), timedelta(days=1), timedelta(days=3))
# Whatever the user sets or adds meanwhile, so that it is of no use for testing cards.
MAX_DECLINES_A_DAY = 3
# After a charge that Primer turned away.
WAIT_FOR_PRIMER = timedelta(minutes=5)
# Nothing announces that a review has ended, or that a price or a refusal has changed.
LOOK_AGAIN = timedelta(hours=6)
_DAY = timedelta(days=1)


class State(StrEnum):
    ON = "on"
    BUYING = "buying"
    WAITING = "waiting"
    PAUSED = "paused"


@dataclass(frozen=True)
class Terms:
    """A top-up's list price, and the credits for it."""

    price: int
    currency: str
    credits: int


@dataclass(frozen=True)
class Setting:
    user_id: str
    item_price_id: str
    threshold: int
    max_per_month: int
    agreed: Terms
    set_at: datetime
    known_disputes: int


class Progress(StrEnum):
    """How far an automatic purchase has come."""

    NOT_PAID = "not_paid"
    UNDER_WAY = "under_way"
    IN_REVIEW = "in_review"
    DONE = "done"
    RETURNED = "returned"


@dataclass(frozen=True)
class Purchase:
    created_at: datetime
    progress: Progress


@dataclass(frozen=True)
class Facts:
    now: datetime
    setting: Setting
    # With what is held.
    balance: int
    # Since it was set, the last entry that lowered the balance was neither a spend nor an expiry.
    was_clawed_back: bool
    # None if it is no longer for sale.
    terms: Terms | None
    purchases: Sequence[Purchase]
    # All of the user's, oldest first, as a renewal's decline can bar a card too.
    charges: Sequence[Charge]
    disputes: int
    merged_at: datetime | None
    deleted_at: datetime | None
    # The database was restored, and may not know of the user's last purchase.
    is_held_by_a_restore: bool = False
    # An operator has yet to say whether the customer was merged, which would end the consent.
    may_be_merged: bool = False
    # A subscription has just left, and paidup will know within minutes whether by a merge.
    has_unexplained_departure: bool = False

    @property
    def is_low(self) -> bool:
        return self.balance < self.setting.threshold and not self.was_clawed_back

    @property
    def bought_this_month(self) -> int:
        since = month_start(self.now)
        return sum(it.created_at >= since and it.progress is not Progress.NOT_PAID for it in self.purchases)

    @property
    def own_charges(self) -> list[Charge]:
        return [it for it in self.charges if it.payment_type is PaymentType.UNSCHEDULED]


@dataclass(frozen=True)
class Decision:
    state: State
    reason: str = ""
    # When to decide again, unless something happens sooner.
    at: datetime | None = None
    # Set if it is to be charged now.
    card: SavedMethod | None = None


def month_start(now: datetime) -> datetime:
    return now.astimezone(UTC).replace(day=1, hour=0, minute=0, second=0, microsecond=0)


def decide(facts: Facts, cards: Sequence[SavedMethod]) -> Decision:
    """`cards` has the default first."""
    if decision := without_cards(facts):
        return decision
    if not cards:
        return Decision(State.PAUSED, "no_payment_method")
    next_try = _next_try(facts, cards)
    if next_try.state is State.PAUSED:
        return next_try
    if not facts.is_low:
        return Decision(State.ON)
    if facts.bought_this_month >= facts.setting.max_per_month:
        return Decision(State.WAITING, "monthly_limit", month_start(month_start(facts.now) + 32 * _DAY))
    return _general_wait(facts) or next_try


def without_cards(facts: Facts) -> Decision | None:
    """Decide without the saved cards, which take a Primer request. None if they are needed."""
    if reason := _why_consent_ended(facts):
        return Decision(State.PAUSED, reason)
    progress = {it.progress for it in facts.purchases}
    if Progress.IN_REVIEW in progress or facts.may_be_merged:
        return Decision(State.PAUSED, "needs_review", facts.now + LOOK_AGAIN)
    if Progress.UNDER_WAY in progress or any(it.is_unfinished for it in facts.own_charges):
        return Decision(State.BUYING, at=facts.now + LOOK_AGAIN)
    if facts.terms is None:
        return refused(facts, "not_for_sale")
    return refused(facts, "price_increased") if is_worse(facts.terms, facts.setting.agreed) else None


def refused(facts: Facts, reason: str) -> Decision:
    """Pause for a cause that can pass without the user's help."""
    return Decision(State.PAUSED, reason, facts.now + LOOK_AGAIN if facts.is_low else None)


def is_worse(terms: Terms, agreed: Terms) -> bool:
    return terms.currency != agreed.currency or terms.price > agreed.price or terms.credits < agreed.credits


def _why_consent_ended(facts: Facts) -> str | None:
    set_at = facts.setting.set_at
    if facts.merged_at and facts.merged_at >= set_at:
        return "customer_merged"
    # Chargebee's times are in whole seconds.
    if facts.deleted_at and facts.deleted_at >= set_at.replace(microsecond=0):
        return "customer_deleted"
    if facts.disputes > facts.setting.known_disputes:
        return "disputed"
    if any(it.progress is Progress.RETURNED and it.created_at >= set_at for it in facts.purchases):
        return "refunded"
    return None


def _general_wait(facts: Facts) -> Decision | None:
    """Return a wait that holds for every card."""
    if facts.is_held_by_a_restore or facts.has_unexplained_departure:
        return Decision(State.WAITING, "not_charged", facts.now + WAIT_FOR_PRIMER)
    own = facts.own_charges
    declined = [it for it in own if it.decline and it.created_at > facts.now - _DAY]
    if len(declined) >= MAX_DECLINES_A_DAY:
        return Decision(State.WAITING, "too_many_declines", declined[-MAX_DECLINES_A_DAY].created_at + _DAY)
    if own and own[-1].state is ChargeState.VOID and facts.now < own[-1].created_at + WAIT_FOR_PRIMER:
        return Decision(State.WAITING, "not_charged", own[-1].created_at + WAIT_FOR_PRIMER)
    return None


def _next_try(facts: Facts, cards: Sequence[SavedMethod]) -> Decision:
    """Use the default. While that is declined, use a card that was saved after it began to be."""
    default, *others = cards
    failures = _failures(facts, default)
    newer = [it for it in others if failures and it.saved_at > failures[0][0]]
    tries = [_try_of(facts, card) for card in (default, *newer)]
    possible = [it for it in tries if it.state is not State.PAUSED]
    return min(possible, key=lambda it: it.at or facts.now, default=tries[-1])


def _try_of(facts: Facts, card: SavedMethod) -> Decision:
    failures = _failures(facts, card)
    reason = for_its_user(failures[-1][1].reason) if failures else ""
    is_final = any(it.bars is not Bar.NOTHING or it.reason == TOO_SMALL for _, it in failures)
    if is_final or len(failures) > len(WAITS):
        return Decision(State.PAUSED, reason)
    times = [
        it.ended_at + timedelta(hours=it.decline.wait_hours)
        for it in facts.charges
        if it.card == card.card and it.decline and it.decline.wait_hours and it.ended_at
    ]
    if failures:
        times.append(failures[-1][0] + WAITS[len(failures) - 1])
    if times and max(times) > facts.now:
        return Decision(State.WAITING, reason or "declined", max(times))
    return Decision(State.ON, card=card)


def _failures(facts: Facts, card: SavedMethod) -> list[tuple[datetime, Decline]]:
    """Return the declines that count against the card, oldest first.

    Setting the top-up again, or saving, choosing or paying with the card, wipes all but a bar for good.
    """
    of_card = [it for it in facts.charges if it.card == card.card]
    paid = [it.created_at for it in of_card if it.state is ChargeState.PAID]
    since = max([facts.setting.set_at, card.chosen_at or facts.setting.set_at, *paid])
    failures = []
    for charge in of_card:
        if charge.decline is None:
            continue
        is_ours = charge.payment_type is PaymentType.UNSCHEDULED or charge.decline.bars is Bar.METHOD
        was_saved_again = charge.token != card.token and charge.created_at < card.saved_at
        is_current = charge.created_at >= since and not was_saved_again
        if charge.decline.bars is Bar.CARD or (is_ours and is_current):
            failures.append((charge.created_at, charge.decline))
    return failures
