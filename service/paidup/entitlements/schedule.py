"""When a line's credits are granted, and when they expire."""

import math
from fractions import Fraction
from itertools import pairwise

from dateutil.relativedelta import relativedelta

from paidup.entitlements.model import Grant, InvoiceFacts, LineFacts, Terms
from paidup.entitlements.periods import DAY, add_periods, periods_covered
from paidup.infra.clock import from_unix, to_unix


def period_of(line: LineFacts, invoice: InvoiceFacts, started_at: int | None) -> tuple[int, int]:
    """Return the time that a line pays for. After an early start, its invoice may keep the old dates."""
    billed_from = min(other.starts_at for other in invoice.lines if other.is_recurring or other is line)
    # The first invoice after a trial is later than the start too, but was not raised in advance.
    if not (invoice.is_first and started_at and billed_from > max(started_at, invoice.raised_at) + DAY):
        return line.starts_at, line.ends_at
    start, end = (
        to_unix(from_unix(started_at) + relativedelta(from_unix(moment), from_unix(billed_from)))
        for moment in (line.starts_at, line.ends_at)
    )
    return start, end


def schedule(
    key: str, line: LineFacts, terms: Terms, period: tuple[int, int], share: Fraction
) -> list[Grant]:
    """Return the grants for this share of a line, rounded down once."""
    credits = math.floor(terms.credits * share)
    if terms.is_monthly and line.ends_at > line.starts_at:
        return _monthly(key, line, terms, period, credits)
    expires_at = terms.expires_at
    if terms.ends_with_period:
        # A one-off charge has no period, and must not expire as it is bought.
        has_period = line.ends_at > line.starts_at
        expires_at = max(terms.term_end or period[1], expires_at or 0) if has_period else None
    return [Grant(key, credits, round(line.value), None, expires_at)]


def _monthly(key: str, line: LineFacts, terms: Terms, period: tuple[int, int], credits: int) -> list[Grant]:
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
        due, value = min(credits, math.floor(terms.credits * so_far)), round(line.value * so_far)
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
