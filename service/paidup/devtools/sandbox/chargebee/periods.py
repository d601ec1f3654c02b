"""Calendar arithmetic, in UTC."""

from datetime import UTC, datetime

from dateutil.relativedelta import relativedelta

UNITS = {
    "day": relativedelta(days=1),
    "week": relativedelta(weeks=1),
    "month": relativedelta(months=1),
    "year": relativedelta(years=1),
}


def add_periods(time: int, count: int, unit: str) -> int:
    """A day that the month lacks becomes its last."""
    return int((datetime.fromtimestamp(time, UTC) + UNITS[unit] * count).timestamp())
