"""The only source of the time of day, and time parsing. Timeouts use the event loop's monotonic time."""

import re
from datetime import UTC, date, datetime, time, timedelta

from paidup.infra.errors import PaidupError, printable

_SECONDS = {"S": 1, "M": 60, "H": 3600, "D": 86_400}


class Clock:
    def now(self) -> datetime:
        return datetime.now(UTC)


def from_unix(seconds: float) -> datetime:
    return datetime.fromtimestamp(seconds, UTC)


def to_unix(moment: datetime) -> int:
    return int(moment.timestamp())


def as_utc(moment: datetime) -> datetime:
    """Read a time without an offset as UTC."""
    return moment.replace(tzinfo=UTC) if moment.tzinfo is None else moment.astimezone(UTC)


def read_moment(text: str, time_of_day: time, now: datetime) -> datetime:
    """Parse ISO 8601 (UTC unless it has an offset) or an age such as 2h. A bare date gets `time_of_day`."""
    text = text.strip().upper()
    if age := re.fullmatch(r"([0-9]{1,4}) ?([SMHD])", text):
        return now - timedelta(seconds=int(age[1]) * _SECONDS[age[2]])
    try:
        is_a_date = len(text) <= len("2027-01-31")
        given = (
            datetime.combine(date.fromisoformat(text), time_of_day)
            if is_a_date
            else datetime.fromisoformat(text)
        )
        if 1972 <= given.year < 2100:
            return as_utc(given)
    except ValueError:
        pass
    # No other formats: "1/2/27" is January in some countries and February in others.
    raise PaidupError(
        f"'{printable(text[:40])}' is not a date such as 2027-01-31, a time such as 2027-01-31T09:00Z, "
        "or an age such as 30m, 2h or 7d"
    )
