"""What can be bought: the active plans, addons and top-ups that are marked for sale."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from paidup.context import Context
from paidup.entitlements.periods import MONTHS
from paidup.infra.database import Sql
from paidup.infra.errors import NotFound, NotPossible, RefusalReason, describe
from paidup.invoices import sync
from paidup.invoices.catalog import (
    InvalidCreditMetadata,
    Offer,
    is_for_sale,
    offer_of,
    trial_credits_of,
    trial_needs_card,
)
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
class Trial:
    period: int
    period_unit: str
    credits: int
    needs_card: bool


@dataclass(frozen=True)
class Product:
    item_price_id: str
    # Chargebee's: plan, addon, or charge for a top-up.
    item_type: str
    name: str
    price: int
    currency_code: str
    # Zero and empty for a top-up.
    period: int
    period_unit: str
    offer: Offer
    takes_quantity: bool = True
    trial: Trial | None = None

    @property
    def is_plan(self) -> bool:
        return self.item_type == "plan"

    @property
    def is_addon(self) -> bool:
        return self.item_type == "addon"

    @property
    def is_top_up(self) -> bool:
        return self.item_type == "charge"

    @property
    def credits(self) -> int:
        return self.offer.credits

    @property
    def grants_monthly(self) -> bool:
        return self.offer.is_monthly and not self.is_top_up

    @property
    def grants_per_period(self) -> int:
        return max(1, self.period * MONTHS.get(self.period_unit, 0)) if self.grants_monthly else 1


def product_of(price: ItemPrice, item: Item | None, offered: Collection[str]) -> Product:
    """Return the price as a product, or raise `NotPossible` with the reason why it cannot be bought."""

    def refusal(why: str) -> NotPossible:
        return NotPossible(RefusalReason.NOT_FOR_SALE, f"item price {price.id} {why}")

    for entry in filter(None, (price, item)):
        if entry.deleted or entry.status != "active":
            raise refusal(f"is {'deleted' if entry.deleted else entry.status}")
    if offered and price.id not in offered:
        raise refusal("is not offered: it is not in PAIDUP_OFFERED_PRICES")
    if price.item_type not in ("plan", "addon", "charge") or (item and item.metered):
        raise refusal("is not offered: it is not a plan, addon or charge that is paid in advance")
    if price.price is None:
        raise refusal("is not offered: it is priced in tiers")
    if not currencies.is_supported(price.currency_code):
        raise refusal(f"is not offered: paidup cannot record {price.currency_code}")
    try:
        product = _product_of(price, item)
        is_marked = bool(offered) or is_for_sale(price)
    except InvalidCreditMetadata:
        raise refusal("is not offered: its credits cannot be read") from None
    if why := _why_not_sold(product):
        raise refusal(f"is not offered: {why}")
    if not is_marked:
        raise refusal(f"is not offered: {HOW_TO_MARK}")
    return product


def _why_not_sold(product: Product) -> str | None:
    """A plan or an addon may give no credits, if it says so."""
    if not product.offer.is_stated or (product.is_top_up and not product.credits):
        return "it gives no credits"
    if not product.price and product.is_top_up:
        return "a free top-up could be taken without end"
    if not product.price and product.grants_per_period > 1:
        return "a free price that grants monthly has to renew monthly"
    return None


def _product_of(price: ItemPrice, item: Item | None) -> Product:
    renews, trial = price.item_type != "charge", None
    if price.item_type == "plan" and price.trial_period:
        credits, needs_card = trial_credits_of(price, item), trial_needs_card(price, item)
        trial = Trial(price.trial_period, price.trial_period_unit, credits, needs_card)
    return Product(
        price.id,
        price.item_type,
        price.external_name or price.name or price.id,
        price.price or 0,
        price.currency_code,
        (price.period or 1) if renews else 0,
        (price.period_unit or "") if renews else "",
        offer_of(price, item),
        takes_quantity=bool(price.price) and price.pricing_model != "flat_fee",
        trial=trial,
    )


async def products(ctx: Context) -> list[Product]:
    found = []
    for price, item in await _entries(ctx.database):
        with suppress(NotPossible):
            found.append(product_of(price, item, ctx.settings.offered_prices))
    return sorted(found, key=lambda it: (it.currency_code, not it.is_plan, it.price, it.item_price_id))


async def product(ctx: Context, price_id: str) -> Product:
    entries = await _entries(ctx.database, price_id)
    # It may be newer than the last poll, or have been mirrored without its price.
    if not entries or not entries[0][0].currency_code or entries[0][1] is None:
        if price := await ctx.chargebee.retrieve(ItemPrice, price_id):
            item = await ctx.chargebee.retrieve(Item, price.item_id) if price.item_id else None
            await sync.apply(ctx, fresh=filter(None, (price, item)))
        entries = await _entries(ctx.database, price_id) if price else []
    if not entries:
        raise NotFound("there is no such item price")
    return product_of(*entries[0], ctx.settings.offered_prices)


async def mirrored_product(ctx: Context, sql: Sql, price_id: str) -> Product | None:
    """Return the product if the mirror shows it for sale. It asks no provider."""
    with suppress(NotPossible):
        for price, item in await _entries(sql, price_id):
            return product_of(price, item, ctx.settings.offered_prices)
    return None


@handles(COPY_CATALOG)
async def copy_catalog(ctx: Context) -> None:
    """Mirror every item and price. Events alone would miss a price that nobody edits or buys."""
    with spending(Priority.BACKGROUND, patience_seconds=300):
        for kind in (Item, ItemPrice):
            async for page in ctx.chargebee.listed(kind, {}):
                await sync.apply(ctx, hints=[row for row in page if not isinstance(row, Unreadable)])
                for problem in (describe(row) for row in page if isinstance(row, Unreadable)):
                    await jobs.dead_letter(ctx.database, COPY_CATALOG, problem, problem, ctx.clock.now())


async def _entries(sql: Sql, price_id: str | None = None) -> list[tuple[ItemPrice, Item | None]]:
    rows = await (sql.fetch(f"{_ENTRIES} WHERE price.id = $1", price_id) if price_id else sql.fetch(_ENTRIES))
    return [
        (msgspec.json.decode(price, type=ItemPrice), item and msgspec.json.decode(item, type=Item))
        for price, item in rows
    ]
