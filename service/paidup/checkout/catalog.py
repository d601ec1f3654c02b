"""What can be bought: the active plans and top-ups that are marked for sale, and give credits."""

from collections.abc import Collection
from contextlib import suppress
from dataclasses import dataclass

import msgspec

from paidup.billing.service import Billing
from paidup.checkout.errors import NotPossible, Reason
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.infra.errors import describe
from paidup.invoices.catalog import InvalidCreditMetadata, is_for_sale, offer_of
from paidup.jobs import store as jobs
from paidup.jobs.store import Kind, Queue
from paidup.payments.submitting import NotFound
from paidup.providers import currencies
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Item, ItemPrice
from paidup.providers.errors import Unreadable

COPY_CATALOG = Kind("copy_catalog", Queue.BACKGROUND)
COPY_CATALOG_EVERY_SECONDS = 86_400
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
    """Raises `NotPossible` with the reason why it cannot be bought."""

    def refusal(why: str) -> NotPossible:
        return NotPossible(Reason.NOT_FOR_SALE, f"item price {price.id} {why}")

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


class Catalog:
    def __init__(
        self,
        database: Database,
        chargebee: Chargebee,
        billing: Billing,
        clock: Clock,
        offered: Collection[str],
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._clock = clock
        self._offered = frozenset(offered)

    async def products(self, currency: str | None) -> list[Product]:
        found = []
        for price, item in await self._entries(
            "coalesce($1 = price.snapshot ->> 'currency_code', $1 IS NULL)", currency
        ):
            with suppress(NotPossible):
                found.append(product_of(price, item, self._offered))
        return sorted(found, key=lambda it: (it.currency_code, not it.is_plan, it.price, it.item_price_id))

    async def product(self, price_id: str) -> Product:
        entries = await self._entries("price.id = $1", price_id)
        # It may be newer than the last poll, or have been mirrored without its price.
        if not entries or not entries[0][0].currency_code or entries[0][1] is None:
            if price := await self._chargebee.retrieve(ItemPrice, price_id):
                item = await self._chargebee.retrieve(Item, price.item_id) if price.item_id else None
                await self._billing.apply(fresh=filter(None, (price, item)))
            entries = await self._entries("price.id = $1", price_id) if price else []
        if not entries:
            raise NotFound("there is no such item price")
        return product_of(*entries[0], self._offered)

    async def copy(self) -> None:
        """Events tell only of changes, so a price that nobody edits or buys would never be listed."""
        with spending(Priority.BACKGROUND, patience_seconds=300):
            for kind in (Item, ItemPrice):
                async for page in self._chargebee.listed(kind, {}):
                    await self._billing.apply(hints=[row for row in page if not isinstance(row, Unreadable)])
                    for problem in (describe(row) for row in page if isinstance(row, Unreadable)):
                        await jobs.dead_letter(
                            self._database, COPY_CATALOG, problem, problem, self._clock.now()
                        )

    async def _entries(self, condition: str, value: str | None) -> list[tuple[ItemPrice, Item | None]]:
        return [
            (msgspec.json.decode(price, type=ItemPrice), item and msgspec.json.decode(item, type=Item))
            for price, item in await self._database.fetch(f"{_ENTRIES} WHERE {condition}", value)
        ]
