"""How many of a price's billing periods an invoice line covers."""

import calendar
from datetime import date, timedelta
from fractions import Fraction

from dateutil.relativedelta import relativedelta

from paidup.infra.clock import from_unix, to_unix

DAY = 86_400
_DAYS = {"day": 1, "week": 7}
MONTHS = {"month": 1, "year": 12}
UNITS = (*_DAYS, *MONTHS)

# A daylight saving change, plus the second by which some sites end a term early.
_SLACK_SECONDS = 3601
# The site's time zone is not known. These offsets cover every date that a moment can have.
_ZONE_OFFSETS = (0, -12 * 3600, 14 * 3600)


def periods_covered(start: int, end: int, period: int, unit: str) -> Fraction:
    if end <= start:
        return Fraction(0)
    days = round((end - start) / DAY)
    is_whole_days = days > 0 and abs(end - start - days * DAY) <= _SLACK_SECONDS
    if unit in _DAYS:
        length = period * _DAYS[unit]
        if is_whole_days and days % length == 0:
            return Fraction(days, length)
        return Fraction(end - start, length * DAY)

    length = period * MONTHS[unit]
    if is_whole_days:
        for offset in _ZONE_OFFSETS:
            first = from_unix(start + offset).date()
            months = _whole_months(first, first + timedelta(days))
            if months and months % length == 0:
                return Fraction(months, length)
    return _by_share_of_time(start, end, length)


def nominal_days(count: int, unit: str) -> int:
    """Return a length by which billing periods can be compared."""
    return count * (_DAYS.get(unit) or 30 * MONTHS.get(unit, 0))


def add_periods(moment: int, count: int, unit: str) -> int:
    step = relativedelta(days=count * _DAYS.get(unit, 0), months=count * MONTHS.get(unit, 0))
    return to_unix(from_unix(moment) + step)


def _whole_months(first: date, last: date) -> int | None:
    """Count the months between two dates with one anchor day: 31 gives 28 February and 31 March."""
    anchor = max(first.day, last.day)
    if all(day.day == min(anchor, calendar.monthrange(day.year, day.month)[1]) for day in (first, last)):
        return (last.year - first.year) * 12 + last.month - first.month
    return None


def _by_share_of_time(start: int, end: int, months: int) -> Fraction:
    """Count back from the end, because a prorated line ends where its term does."""

    def periods_before_end(count: int) -> int:
        return add_periods(end, -count * months, "month")

    whole = (end - start) // (31 * DAY * months)
    while periods_before_end(whole + 1) >= start:
        whole += 1
    part_end = periods_before_end(whole)
    return whole + Fraction(part_end - start, part_end - periods_before_end(whole + 1))
