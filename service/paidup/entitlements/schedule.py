"""When a line's credits are granted, and when they expire."""

import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction
from itertools import pairwise

from dateutil.relativedelta import relativedelta

from paidup.entitlements.model import DroppedSeats, Grant, InvoiceFacts, LineFacts, Terms, oldest_first
from paidup.entitlements.periods import DAY, add_periods, periods_covered
from paidup.infra.clock import from_unix, to_unix

# How far a first term's line may begin from its subscription's start.
_SAME_START_SECONDS = 3600


def period_of(line: LineFacts, invoice: InvoiceFacts, started_at: int | None) -> tuple[int, int]:
    """Return the time that a line pays for. If the start has moved, its invoice may keep the old dates."""
    billed_from = min(other.starts_at for other in invoice.lines if other.is_recurring or other is line)
    # The first invoice after a trial is later than the start too, but was not raised in advance.
    is_advance = invoice.is_first and billed_from > invoice.raised_at + DAY
    if not (is_advance and started_at) or -_SAME_START_SECONDS <= billed_from - started_at <= DAY:
        return line.starts_at, line.ends_at
    start, end = (
        to_unix(from_unix(started_at) + relativedelta(from_unix(moment), from_unix(billed_from)))
        for moment in (line.starts_at, line.ends_at)
    )
    return start, end


def schedule(
    key: str,
    line: LineFacts,
    terms: Terms,
    period: tuple[int, int],
    share: Fraction,
    dropped: Sequence[DroppedSeats] = (),
) -> list[Grant]:
    """Return the grants for this share of a line, rounded down once."""
    credits = math.floor(terms.credits * share)
    if terms.is_monthly and line.ends_at > line.starts_at:
        return _monthly(key, line, terms, period, credits, dropped)
    expires_at = terms.expires_at
    if terms.ends_with_period:
        # A one-off charge has no period, and must not expire as it is bought.
        has_period = line.ends_at > line.starts_at
        expires_at = max(terms.term_end or period[1], expires_at or 0) if has_period else None
    return [Grant(key, credits, round(line.value), None, expires_at)]


def _monthly(
    key: str,
    line: LineFacts,
    terms: Terms,
    period: tuple[int, int],
    credits: int,
    dropped: Sequence[DroppedSeats],
) -> list[Grant]:
    """Fill the earliest months first, so that a refund cuts what has not been granted yet."""
    months = periods_covered(line.starts_at, line.ends_at, 1, "month")
    count, (start, end) = math.ceil(months), period
    if months == count:
        starts = [add_periods(start, month, "month") for month in range(count)]
    else:  # A prorated line ends where its term does, and its first month is the short one.
        starts = [start, *(add_periods(end, month - count, "month") for month in range(1, count))]

    grants, granted, valued = [], 0, 0
    for number, (starts_at, ends_at) in enumerate(pairwise([*starts, terms.term_end or end]), 1):
        so_far = 1 - (count - number) / months
        # Seats that were given up make each later month smaller. The last month takes whatever is left.
        lost = sum(it.share_of_quantity * max(Fraction(0), so_far + it.share_of_time - 1) for it in dropped)
        most = credits if number == count else max(granted, math.floor(terms.credits * (so_far - lost)))
        due, value = min(credits, most), round(line.value * so_far)
        own_expiry = ends_at if terms.ends_with_period else None
        if terms.lasts_days:
            own_expiry = starts_at + terms.lasts_days * DAY
        grants.append(
            Grant(
                key if number == 1 else f"{key}/{number}",
                due - granted,
                value - valued,
                None if number == 1 else starts_at,
                own_expiry and max(own_expiry, terms.expires_at or 0),
            )
        )
        granted, valued = due, value
    return grants


# Lines that cost nothing earn once for any part of a subscription's time. A paid plan is credited back
# when it is left. A free one is not, so switching would mint credits.

_Interval = tuple[int, int]


@dataclass(frozen=True)
class _FreeLine:
    invoice_id: str
    position: int
    start: int
    end: int
    # The start on the invoice, which an early start does not always update.
    billed_from: int


def unclaimed_shares(
    invoices: Sequence[InvoiceFacts], started_at: Mapping[str, int]
) -> dict[tuple[str, int], Fraction]:
    """Return the share of each free line's time that no earlier line covered, by invoice and position.

    Plans count against plans, and addons against addons.
    """
    shares: dict[tuple[str, int], Fraction] = {}
    for (subscription_id, _), group in _grouped(invoices, started_at).items():
        replaced = _replaced_by_an_early_start(group, started_at.get(subscription_id))
        shares |= {(line.invoice_id, line.position): Fraction(0) for line in replaced}
        claimed: list[_Interval] = []
        for lines in group:
            live = [line for line in lines if line not in replaced]
            for line in live:
                overlap = sum(max(0, min(line.end, end) - max(line.start, start)) for start, end in claimed)
                shares[line.invoice_id, line.position] = 1 - Fraction(overlap, line.end - line.start)
            claimed = _merged(claimed + [(line.start, line.end) for line in live])
    return shares


def _grouped(
    invoices: Sequence[InvoiceFacts], started_at: Mapping[str, int]
) -> dict[tuple[str, bool], list[list[_FreeLine]]]:
    """Group by subscription and kind of line, then by invoice, oldest first."""
    groups: dict[tuple[str, bool], dict[str, list[_FreeLine]]] = defaultdict(lambda: defaultdict(list))
    for invoice in oldest_first(invoices):
        for position, line in enumerate(invoice.lines):
            subscription_id = line.subscription_id
            if subscription_id and line.is_free and line.ends_at > line.starts_at:
                start, end = period_of(line, invoice, started_at.get(subscription_id))
                free_line = _FreeLine(invoice.id, position, start, max(end, start + 1), line.starts_at)
                groups[subscription_id, line.is_plan][invoice.id].append(free_line)
    return {group: list(lines.values()) for group, lines in groups.items()}


def _replaced_by_an_early_start(invoices: list[list[_FreeLine]], started_at: int | None) -> set[_FreeLine]:
    """Return the advance lines that an early start billed again. No credit note shows this."""
    if started_at is not None:
        for count, lines in enumerate(invoices):
            if any(abs(line.billed_from - started_at) <= _SAME_START_SECONDS for line in lines):
                return {
                    line
                    for earlier in invoices[:count]
                    for line in earlier
                    if line.billed_from > started_at + DAY
                }
    return set()


def _merged(intervals: list[_Interval]) -> list[_Interval]:
    merged: list[_Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
