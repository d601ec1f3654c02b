"""Reads an item price's credits from the catalog's metadata. The price's keys override its item's."""

import re
from dataclasses import dataclass

from paidup.infra.errors import PaidupError
from paidup.infra.limits import MAX_CREDITS
from paidup.providers.chargebee.records import CatalogEntry, Item, ItemPrice

_MAX_LASTING_DAYS = 36_500


class InvalidCreditMetadata(PaidupError):
    """The catalog does not say, in a form that we can read, what a line earns."""


@dataclass(frozen=True)
class Offer:
    credits: int
    lasts_days: int | None = None
    ends_with_period: bool = False
    # `credits` is for each month, whatever the price's billing period.
    is_monthly: bool = False
    # False if there is no `credits` key, which is not the same as a zero.
    is_stated: bool = True


def offer_of(price: ItemPrice | None, item: Item | None) -> Offer:
    if price is None:
        raise InvalidCreditMetadata("Chargebee has no such item price")
    entries: list[CatalogEntry] = [price, item] if item else [price]
    given = _look_up("credits", entries)
    if given is None and item is None and price.item_id:
        raise InvalidCreditMetadata(f"Chargebee has no item {price.item_id}")
    if given is None:
        return Offer(0, is_stated=False)
    credits = _whole_number(given[1], 0, MAX_CREDITS)
    if credits is None:
        raise _malformed("credits", *given, "a whole number from 0 up")

    interval = _look_up("credits_interval", entries) if credits else None
    if interval and str(interval[1]).strip().lower() not in ("month", "monthly"):
        raise _malformed("credits_interval", *interval, '"month"')
    is_monthly = interval is not None

    expiry = _look_up("credits_expire", entries) if credits else None
    word = re.sub(r"[ -]", "_", str(expiry[1]).strip().lower()) if expiry else "never"
    if expiry is None or word in ("never", "period_end"):
        return Offer(credits, ends_with_period=word == "period_end", is_monthly=is_monthly)
    if days := _whole_number(expiry[1], 1, _MAX_LASTING_DAYS):
        return Offer(credits, lasts_days=days, is_monthly=is_monthly)
    raise _malformed("credits_expire", *expiry, '"never", "period_end" or a number of days')


def is_for_sale(price: ItemPrice) -> bool:
    """Ignores the item's metadata, or a price made for staff would be sold with the item's others."""
    mark = _look_up("for_sale", [price])
    return mark is not None and str(mark[1]).strip().lower() in ("true", "yes", "1")


def _look_up(name: str, entries: list[CatalogEntry]) -> tuple[CatalogEntry, object] | None:
    for entry in entries:
        if not isinstance(entry.metadata, dict | None):
            raise InvalidCreditMetadata(f"the metadata of {entry.NAME} {entry.id} is not a JSON object")
        values = [value for key, value in (entry.metadata or {}).items() if key.strip().lower() == name]
        if len(values) > 1:
            raise InvalidCreditMetadata(
                f"the metadata of {entry.NAME} {entry.id} gives {name} more than once"
            )
        if values:
            return entry, values[0]
    return None


def _whole_number(value: object, least: int, most: int) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # "1,000" and "1.000" are refused: each means one in some countries and a thousand in others.
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
        value = int(value)
    return value if type(value) is int and least <= value <= most else None


def _malformed(name: str, entry: CatalogEntry, value: object, expected: str) -> InvalidCreditMetadata:
    return InvalidCreditMetadata(f"{name} on {entry.NAME} {entry.id} is {str(value)[:40]!r}, not {expected}")
