"""Validates the fields of a request. Each error names its field."""

import re
from collections.abc import Callable
from datetime import UTC, datetime

from google.protobuf.timestamp_pb2 import Timestamp

from paidup.api.errors import InvalidArgument
from paidup.infra.limits import MAX_CREDITS, MAX_DESCRIPTION_LENGTH, id_problem
from paidup.wallet.daily_usage import MAX_FEATURE_LENGTH


def id_of(field: str, value: str) -> str:
    if problem := id_problem(value):
        raise InvalidArgument(f"{field} {problem}")
    return value


def optional_id(field: str, value: str) -> str | None:
    return id_of(field, value) if value else None


def optional_currency(value: str) -> str | None:
    if value and not re.fullmatch(r"[A-Za-z]{3}", value):
        raise InvalidArgument("currency_code must be three letters, such as USD")
    return value.upper() or None


def credits(value: int) -> int:
    if not 1 <= value <= MAX_CREDITS:
        raise InvalidArgument(f"credits must be from 1 to {MAX_CREDITS}")
    return value


def feature(value: str) -> str | None:
    if len(value) > MAX_FEATURE_LENGTH:
        raise InvalidArgument(f"feature is longer than {MAX_FEATURE_LENGTH} characters")
    return optional_id("feature", value)


def page_size(value: int) -> int:
    if value < 0:
        raise InvalidArgument("page_size is negative")
    return value


def text(field: str, value: str) -> str:
    if len(value) > MAX_DESCRIPTION_LENGTH:
        raise InvalidArgument(f"{field} is longer than {MAX_DESCRIPTION_LENGTH} characters")
    if "\0" in value:
        raise InvalidArgument(f"{field} holds a NUL character")
    return value


def required_text(field: str, value: str) -> str:
    if not value.strip():
        raise InvalidArgument(f"{field} is empty")
    return text(field, value)


def moment(field: str, value: Timestamp) -> datetime:
    try:
        return value.ToDatetime(UTC)
    except (ValueError, OverflowError):
        raise InvalidArgument(f"{field} is not a time in the years 1 to 9999") from None


def entry_number(value: str, not_found: Callable[[], Exception]) -> int:
    """Parse a ledger entry's id. It is opaque text to callers, so a malformed one raises `not_found`."""
    if not re.fullmatch(r"[1-9][0-9]{0,17}", value):
        raise not_found()
    return int(value)
