"""What can be bought: the active plans and top-ups that are marked for sale, and give credits."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from paidup.context import Context
from paidup.infra.errors import NotFound, NotPossible, RefusalReason, describe
from paidup.invoices import sync
from paidup.invoices.catalog import InvalidCreditMetadata, is_for_sale, offer_of
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import COPY_CATALOG, handles
from paidup.providers import currencies
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Item, ItemPrice
from paidup.providers.errors import Unreadable

HOW_TO_MARK = 'to sell it, add "for_sale": true to its metadata in Chargebee'
_ENTRIES = """SELECT price.snapshot, item.snapshot FROM item_prices AS price
              LEFT JOIN items AS item ON item.id = price.snapshot ->> 'item_id'"""


@dataclass(frozen=True)
class Product:
    item_price_id: str
    name: str
    price: int
    currency_code: str
    # Zero and empty for a top-up.
    period: int
    period_unit: str
    credits: int

    @property
    def is_plan(self) -> bool:
        return self.period > 0


def product_of(price: ItemPrice, item: Item | None, offered: Collection[str]) -> Product:
    """Return the price as a product, or raise `NotPossible` with the reason why it cannot be bought."""

    def refusal(why: str) -> NotPossible:
        return NotPossible(RefusalReason.NOT_FOR_SALE, f"item price {price.id} {why}")

    for entry in filter(None, (price, item)):
        if entry.deleted or entry.status != "active":
            raise refusal(f"is {'deleted' if entry.deleted else entry.status}")
    if offered and price.id not in offered:
        raise refusal("is not offered: it is not in PAIDUP_OFFERED_PRICES")
    is_plan = price.item_type == "plan"
    if not (is_plan or price.item_type == "charge") or (item and item.metered):
        raise refusal("is not offered: it is neither a plan that is paid in advance nor a one-off charge")
    if not price.price:
        raise refusal("is not offered: it is free, or priced in tiers")
    if not currencies.is_supported(price.currency_code):
        raise refusal(f"is not offered: paidup cannot record {price.currency_code}")
    try:
        credits = offer_of(price, item).credits
        is_marked = bool(offered) or is_for_sale(price)
    except InvalidCreditMetadata:
        raise refusal("is not offered: its credits cannot be read") from None
    if not credits:
        raise refusal("is not offered: it gives no credits")
    if not is_marked:
        raise refusal(f"is not offered: {HOW_TO_MARK}")
    period, unit = (price.period or 1, price.period_unit or "") if is_plan else (0, "")
    name = price.external_name or price.name or price.id
    return Product(price.id, name, price.price, price.currency_code, period, unit, credits)


async def products(ctx: Context, currency: str | None) -> list[Product]:
    found = []
    for price, item in await _entries(
        ctx, "coalesce($1 = price.snapshot ->> 'currency_code', $1 IS NULL)", currency
    ):
        with suppress(NotPossible):
            found.append(product_of(price, item, ctx.settings.offered_prices))
    return sorted(found, key=lambda it: (it.currency_code, not it.is_plan, it.price, it.item_price_id))


async def product(ctx: Context, price_id: str) -> Product:
    entries = await _entries(ctx, "price.id = $1", price_id)
    # It may be newer than the last poll, or have been mirrored without its price.
    if not entries or not entries[0][0].currency_code or entries[0][1] is None:
        if price := await ctx.chargebee.retrieve(ItemPrice, price_id):
            item = await ctx.chargebee.retrieve(Item, price.item_id) if price.item_id else None
            await sync.apply(ctx, fresh=filter(None, (price, item)))
        entries = await _entries(ctx, "price.id = $1", price_id) if price else []
    if not entries:
        raise NotFound("there is no such item price")
    return product_of(*entries[0], ctx.settings.offered_prices)


@handles(COPY_CATALOG)
async def copy_catalog(ctx: Context) -> None:
    """Mirror every item and price. Events alone would miss a price that nobody edits or buys."""
    with spending(Priority.BACKGROUND, patience_seconds=300):
        for kind in (Item, ItemPrice):
            async for page in ctx.chargebee.listed(kind, {}):
                await sync.apply(ctx, hints=[row for row in page if not isinstance(row, Unreadable)])
                for problem in (describe(row) for row in page if isinstance(row, Unreadable)):
                    await jobs.dead_letter(ctx.database, COPY_CATALOG, problem, problem, ctx.clock.now())


async def _entries(ctx: Context, condition: str, value: str | None) -> list[tuple[ItemPrice, Item | None]]:
    return [
        (msgspec.json.decode(price, type=ItemPrice), item and msgspec.json.decode(item, type=Item))
        for price, item in await ctx.database.fetch(f"{_ENTRIES} WHERE {condition}", value)
    ]
