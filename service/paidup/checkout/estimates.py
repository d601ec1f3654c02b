"""Asks Chargebee what a product costs a user, in as few requests as that takes."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.checkout.catalog import Product
from paidup.context import Context
from paidup.entitlements.periods import UNITS, periods_covered
from paidup.infra.errors import NotPossible, RefusalReason
from paidup.invoices import mirror
from paidup.orders import repository as orders
from paidup.providers.chargebee.records import Buyer, Estimate
from paidup.providers.errors import Rejected

# A customer who has just been created has no address or balance. All of them pay the same,
# so they share an estimate for this long.
SHARED_FOR = timedelta(minutes=1)


@dataclass(frozen=True)
class Price:
    # None if no invoice would be raised at once.
    estimate: Estimate | None
    # The site has calendar billing, so the subscription is aligned only after a whole first term.
    aligns_later: bool = False


class Estimates:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._shared: dict[tuple[Product, int], tuple[datetime, Price]] = {}
        # Some sites make the customer at sign-up. The last first-time buyer shows which request to try.
        self._customers_are_made_earlier = False

    async def price(self, user_id: str, product: Product, quantity: int) -> Price:
        """Return the user's price, creating their customer in Chargebee if there is none."""
        database, chargebee = self._ctx.database, self._ctx.chargebee
        is_known = await mirror.knows_user(database, user_id) or await orders.has_any(database, user_id)
        if is_known or self._customers_are_made_earlier:
            price, is_new = await self._ask_or_create(user_id, product, quantity)
        else:
            is_new = await chargebee.create_customer_if_absent(user_id)
            price = await (self._shared_price if is_new else self._ask)(user_id, product, quantity)
        if not is_known:
            self._customers_are_made_earlier = not is_new
        if price.estimate and price.estimate.may_lack_tax:
            buyer = None if is_new else await chargebee.retrieve(Buyer, user_id)
            if buyer is None or not buyer.has_country:
                raise NotPossible(
                    RefusalReason.BILLING_COUNTRY_NEEDED,
                    "tax cannot be worked out: this customer needs a billing country in Chargebee",
                )
        return price

    async def _shared_price(self, user_id: str, product: Product, quantity: int) -> Price:
        now = self._ctx.clock.now()
        self._shared = {key: kept for key, kept in self._shared.items() if now < kept[0]}
        if kept := self._shared.get((product, quantity)):
            return kept[1]
        price = await self._ask(user_id, product, quantity)
        if price.estimate and not any(line.is_taxed for line in price.estimate.line_items):
            self._shared[product, quantity] = (now + SHARED_FOR, price)
        return price

    async def _ask_or_create(self, user_id: str, product: Product, quantity: int) -> tuple[Price, bool]:
        """Return the price, and whether the customer had to be created for it.

        Any refusal may mean a missing customer: how a top-up's estimate reports one is not documented.
        """
        try:
            return await self._ask(user_id, product, quantity), False
        except Rejected as rejection:
            if "item_price_id" in rejection.parameter:
                raise
            if not await self._ctx.chargebee.create_customer_if_absent(user_id):
                raise
        return await self._shared_price(user_id, product, quantity), True

    async def _ask(self, user_id: str, product: Product, quantity: int) -> Price:
        chargebee, price_id = self._ctx.chargebee, product.item_price_id
        if not product.is_plan:
            return Price(await chargebee.estimate_charge(user_id, price_id, quantity, product.currency_code))
        estimate = await chargebee.estimate_subscription(user_id, price_id, quantity)
        if estimate and _is_prorated(estimate, product):
            whole = await chargebee.estimate_subscription(user_id, price_id, quantity, aligns_later=True)
            return Price(whole, aligns_later=True)
        return Price(estimate)


def _is_prorated(estimate: Estimate, product: Product) -> bool:
    """Whether calendar billing cut the first term short. Its price would then fall while the user pays."""
    return product.period_unit in UNITS and any(
        0 < periods_covered(line.date_from, line.date_to, product.period, product.period_unit) < 1
        for line in estimate.line_items
        if line.entity_id == product.item_price_id
    )
