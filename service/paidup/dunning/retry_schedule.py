"""The retry schedule: when a declined renewal is charged again, and to which payment method. No I/O.

Each method is tried when the invoice is due, then once after each wait in PAIDUP_DUNNING_WAITS_DAYS. A wait
counts from that method's last decline, so the default of 2, 5, 7, 7 charges on days 0, 2, 7, 14 and 21.
A decline can also delay a method or bar it (payments/declines.py). An operator's approval restarts the count.
A method that the user has chosen as the default since its last decline gets one try at once.

The result depends only on the declines and the saved methods, not on how or how often we heard of them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.payments.charges import Charge
from paidup.payments.declines import Bar, Decline

# Declines for one card, over all invoices: the stricter of Visa's and Mastercard's limits.
NETWORK_LIMITS = ((10, timedelta(hours=24)), (15, timedelta(days=30)))
MAX_METHODS_FOR_AN_INVOICE = 10


@dataclass(frozen=True)
class Method:
    """A saved payment method."""

    token: str
    # The same for every token of one card.
    card: str
    saved_at: datetime
    # When it last paid, which shows that its details are good.
    used_at: datetime | None = None
    # The customer id that Primer keeps it under, which a merge in Chargebee does not change.
    owner_id: str | None = None
    # When the user chose it as the default.
    chosen_at: datetime | None = None


@dataclass(frozen=True)
class Failure:
    """A charge that was declined or refused."""

    invoice_id: str
    token: str
    card: str
    at: datetime
    decline: Decline

    def was_of(self, method: Method) -> bool:
        """Whether this charge used the method. A card that was saved again since is a new method."""
        return self.token == method.token or (self.card == method.card and method.saved_at <= self.at)


@dataclass(frozen=True)
class Attempt:
    at: datetime
    method: Method


@dataclass(frozen=True)
class NoMethodLeft:
    # The customer has as long to save one as the retries would have taken.
    until: datetime


@dataclass(frozen=True)
class RetriesUsed:
    """Every usable method has had all of its tries."""


def next_step(
    invoice_id: str,
    due_at: datetime,
    approved_at: datetime | None,
    methods: Sequence[Method],
    failures: Sequence[Failure],
    waits: Sequence[timedelta],
) -> Attempt | NoMethodLeft | RetriesUsed:
    """Return the invoice's earliest next attempt, or why there is none.

    `methods` has the preferred first. `failures` are all of the user's, oldest first.
    """
    own = [it for it in failures if it.invoice_id == invoice_id and it.at >= (approved_at or it.at)]
    usable = [method for method in methods if not any(_bars(it, method, invoice_id) for it in failures)]
    may_try_another = len({failure.token for failure in own}) < MAX_METHODS_FOR_AN_INVOICE
    attempts = []
    for method in usable:
        tries = [failure for failure in own if failure.was_of(method)]
        if tries and method.chosen_at and method.chosen_at > tries[-1].at:
            at = due_at
        elif len(tries) <= len(waits) and (tries or may_try_another):
            at = tries[-1].at + waits[len(tries) - 1] if tries else due_at
        else:
            continue
        attempts.append(Attempt(max([at, *_not_before(method, failures)]), method))
    if attempts:
        return min(attempts, key=lambda attempt: attempt.at)
    if usable:
        return RetriesUsed()
    since = own[0].at if own else max(due_at, approved_at or due_at)
    return NoMethodLeft(since + sum(waits, timedelta()))


def failures_among(charges: Iterable[Charge]) -> list[Failure]:
    failures = (
        Failure(charge.invoice_id, charge.token, charge.card, charge.ended_at, charge.decline)
        for charge in charges
        if charge.decline and charge.ended_at
    )
    return sorted(failures, key=lambda failure: failure.at)


def _bars(failure: Failure, method: Method, invoice_id: str) -> bool:
    match failure.decline.bars:
        case Bar.CARD:
            return failure.card == method.card
        case Bar.METHOD:
            return failure.was_of(method) and not (method.used_at and method.used_at > failure.at)
        case Bar.INVOICE:
            return failure.card == method.card and failure.invoice_id == invoice_id
    return False


def _not_before(method: Method, failures: Sequence[Failure]) -> list[datetime]:
    """Return the times before which the issuer's advice or a network's limit forbids a charge."""
    of_card = [failure for failure in failures if failure.card == method.card]
    advised = [it.at + timedelta(hours=it.decline.wait_hours) for it in of_card if it.decline.wait_hours]
    limited = [of_card[-most].at + period for most, period in NETWORK_LIMITS if len(of_card) >= most]
    return advised + limited
