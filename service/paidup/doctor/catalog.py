"""Checks each item price's credit metadata, and what CreateCheckout would sell, by paidup's own rules."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress

from paidup.checkout.catalog import HOW_TO_MARK, product_of
from paidup.doctor.results import FAULT, NOTE, OK, SKIPPED, Result, error_text, skipped
from paidup.doctor.settings import Configuration
from paidup.entitlements.periods import nominal_days
from paidup.infra.errors import NotPossible, PaidupError
from paidup.invoices.catalog import InvalidCreditMetadata, offer_of, trial_credits_of
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import CatalogEntry, Item, ItemPrice, R
from paidup.providers.chargebee.responses import key_meant_by
from paidup.providers.errors import Unreadable

_METADATA, _PRODUCTS = NAMES = ("credit metadata", "products")
_ADD_CREDITS = 'give it, or its item, metadata such as {"credits": 300}.'
_FIX_MALFORMED = (
    "Correct the malformed metadata in Chargebee. Until then, invoices for those prices earn nothing."
)
_FIX_INHERITED = (
    "A price that inherits its credits gives them once in its own period. Give it credits of its own, or, "
    'to grant them each month, {"credits_interval": "month"}.'
)
_FIX_UNSTATED = (
    f"If a price that states no credits should earn some, {_ADD_CREDITS} "
    'If it should not, say so with {"credits": 0}, or each payment for it is a finding.'
)


async def check_catalog(chargebee: Chargebee, configuration: Configuration, seconds: float) -> list[Result]:
    offered = configuration.settings.offered_prices
    try:
        prices, items, unreadable = await _read_catalog(chargebee, offered, seconds)
    except (PaidupError, TimeoutError) as error:
        advice = "Try again in a minute. If this stays, check that the key may read the catalog."
        saw = f"The catalog could not be read: {error_text(error)}"
        return [Result(_METADATA, SKIPPED, saw, advice), *skipped("Needs the catalog", _PRODUCTS)]
    credits = _check_metadata(prices, items, unreadable)
    if why := configuration.skip_reason("offered_prices"):
        return [credits, *skipped(why, _PRODUCTS)]
    return [credits, _check_products(prices, items, offered)]


async def _read_catalog(
    chargebee: Chargebee, offered: Collection[str], seconds: float
) -> tuple[dict[str, ItemPrice], dict[str, Item], list[str]]:
    items, unreadable_items = await _list_all(chargebee, Item, seconds)
    prices, unreadable_prices = await _list_all(chargebee, ItemPrice, seconds)
    # Lists lag, so missing entries are fetched by id.
    for price_id in sorted(set(offered) - set(prices)):
        with suppress(Unreadable):  # `_check_products` reports it.
            prices |= await _by_id(chargebee, ItemPrice, price_id, seconds)
    needed = {price.item_id for price in prices.values() if price.item_id and not _is_deleted(price)}
    for item_id in sorted(needed - set(items)):
        items |= await _by_id(chargebee, Item, item_id, seconds)
    return prices, items, unreadable_items + unreadable_prices


async def _list_all(chargebee: Chargebee, kind: type[R], seconds: float) -> tuple[dict[str, R], list[str]]:
    found: dict[str, R] = {}
    unreadable: list[str] = []
    # The limit is for each page, so that a large catalog does not pass for a hang.
    async with asyncio.timeout(seconds) as limit:
        async for page in chargebee.listed(kind, {}):
            limit.reschedule(asyncio.get_running_loop().time() + seconds)
            found |= {row.id: row for row in page if not isinstance(row, Unreadable)}
            unreadable += [str(row) for row in page if isinstance(row, Unreadable)]
    return found, unreadable


async def _by_id(chargebee: Chargebee, kind: type[R], resource_id: str, seconds: float) -> dict[str, R]:
    async with asyncio.timeout(seconds):
        resource = await chargebee.retrieve(kind, resource_id)
    return {resource_id: resource} if resource else {}


def _is_deleted(price: ItemPrice) -> bool:
    return price.deleted or price.status == "deleted"


def _check_metadata(prices: dict[str, ItemPrice], items: dict[str, Item], unreadable: list[str]) -> Result:
    malformed = list(unreadable)
    with_credits, without, misspelt, unstated, inherited, metered = 0, 0, [], [], [], []
    live = [price for price in prices.values() if not _is_deleted(price)]  # An archived one still renews.
    of_item: dict[str | None, list[ItemPrice]] = defaultdict(list)
    for price in live:
        of_item[price.item_id].append(price)
    for price in live:
        item = items.get(price.item_id or "")
        try:
            credits = offer_of(price, item).credits
            trial_credits_of(price, item)
        except InvalidCreditMetadata as problem:
            malformed.append(f"{price.id}: {problem}")
            continue
        is_metered = bool(item and item.metered)
        with_credits += bool(credits and not is_metered)
        without += not credits or is_metered
        if typo := _misspelling(price, item):
            misspelt.append(f"{price.id}: {typo}")
        elif not _has_key("credits", price, item):
            unstated.append(f"{price.id}: states no credits")
        elif credits and is_metered:
            metered.append(f"{price.id}: gives no credits, as it is metered")
        elif credits and (doubt := _inherited_period(price, item, of_item[price.item_id])):
            inherited.append(f"{price.id}: {doubt}")

    saw = f"Item prices: {with_credits} with credits, {without} without, {len(malformed)} malformed"
    groups = (
        (malformed, _FIX_MALFORMED),
        (misspelt, "Correct the misspelt keys in Chargebee."),
        (inherited, _FIX_INHERITED),
        (unstated, _FIX_UNSTATED),
        (metered, "A metered item earns no credits, whatever its metadata says."),
    )
    details = tuple(line for lines, _ in groups for line in sorted(lines))
    advice = " ".join(words for lines, words in groups if lines)
    if malformed or misspelt or not with_credits:
        return Result(
            _METADATA,
            FAULT,
            saw,
            advice or f"For each price that should earn credits, {_ADD_CREDITS}",
            details,
        )
    return Result(_METADATA, NOTE if details else OK, saw, advice, details)


def _keys_of(entry: CatalogEntry | None) -> set[str]:
    is_object = entry is not None and isinstance(entry.metadata, dict)
    return {key.strip().lower() for key in entry.metadata} if entry and is_object else set()


def _has_key(key: str, price: ItemPrice, item: Item | None) -> bool:
    return key in _keys_of(price) | _keys_of(item)


def _misspelling(price: ItemPrice, item: Item | None) -> str | None:
    """Describe a key that looks like a typo of a missing one."""
    stated: set[str] = set()
    for entry in filter(None, (price, item)):
        stated |= _keys_of(entry)
        for key in sorted(_keys_of(entry)):
            if (meant := key_meant_by(key)) and meant not in stated:
                return f'{entry.NAME} {entry.id} has the key "{key}", which is not read; is "{meant}" meant?'
    return None


def _inherited_period(price: ItemPrice, item: Item | None, siblings: Iterable[ItemPrice]) -> str | None:
    """Describe credits that the price inherits from its item, but that seem meant for another period."""
    if "credits" in _keys_of(price) or _has_key("credits_interval", price, item) or not _days(price):
        return None
    # The item's credits are assumed to be for a month, or else for its shortest period.
    usual = min(
        filter(_days, siblings), key=lambda it: (_days(it) != nominal_days(1, "month"), _days(it), it.id)
    )
    if _days(usual) == _days(price):
        return None
    return (
        f"inherits the credits of its item {price.item_id} for {_period(price)}, "
        f"while {usual.id} is for {_period(usual)}"
    )


def _days(price: ItemPrice) -> int:
    return nominal_days(price.period or 1, price.period_unit or "")


def _period(price: ItemPrice) -> str:
    count = price.period or 1
    return f"a {price.period_unit}" if count == 1 else f"{count} {price.period_unit}s"


def _check_products(
    prices: Mapping[str, ItemPrice], items: Mapping[str, Item], offered: Collection[str]
) -> Result:
    on_sale, refusals = [], []
    for price_id in sorted(set(offered) or prices):
        if (price := prices.get(price_id)) is None:
            refusals.append(f"item price {price_id} does not exist, or cannot be read")
            continue
        try:
            on_sale.append(product_of(price, items.get(price.item_id or ""), offered))
        except NotPossible as refusal:
            refusals.append(str(refusal))

    counts = Counter(product.item_type for product in on_sale)
    saw = f"Plans on sale: {counts['plan']}, top-ups: {counts['charge']}"
    saw += f", addons: {counts['addon']}" if counts["addon"] else ""
    if offered and refusals:
        fix = "Correct these in Chargebee, or take them out of PAIDUP_OFFERED_PRICES."
        return Result(_PRODUCTS, FAULT, saw, fix, tuple(refusals))
    unmarked = tuple(it for it in refusals if it.endswith(HOW_TO_MARK))
    if not on_sale:
        advice = (
            "To use CreateCheckout, make an active plan or charge that has a price and gives credits, and "
            'add "for_sale": true to the price\'s metadata.'
        )
        return Result(_PRODUCTS, NOTE, "Nothing is on sale", advice, tuple(refusals))
    return Result(_PRODUCTS, OK, saw, details=unmarked)
