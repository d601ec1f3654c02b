"""Asks Chargebee what a purchase costs a user, in as few requests as that takes."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.checkout.catalog import Product
from paidup.context import Context
from paidup.entitlements.periods import UNITS, periods_covered
from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.orders import repository as orders
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import Estimate, Estimates, SubscriptionItem
from paidup.providers.errors import Rejected

# A customer who has just been created has no address or balance. All of them pay the same,
# so they share an estimate for this long.
SHARED_FOR = timedelta(minutes=1)


@dataclass(frozen=True)
class Purchase:
    # The plan, or else the first top-up.
    product: Product
    items: tuple[SubscriptionItem, ...]
    coupon_codes: tuple[str, ...] = ()
    trial: bool = False


@dataclass(frozen=True)
class Price:
    estimates: Estimates
    # The site has calendar billing, so the subscription is aligned only after a whole first term.
    aligns_later: bool = False


class PurchaseEstimates:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._shared: dict[Purchase, tuple[datetime, Price]] = {}
        # Some sites make the customer at sign-up. The last first-time buyer shows which request to try.
        self._customers_are_made_earlier = True

    async def price(self, user_id: str, purchase: Purchase) -> tuple[Price, bool]:
        """Return the user's price, and whether their customer had to be created in Chargebee."""
        database, chargebee = self._ctx.database, self._ctx.chargebee
        is_known = await has_had_a_customer(database, user_id)
        if is_known or self._customers_are_made_earlier:
            price, is_new = await self._ask_or_create(user_id, purchase)
        else:
            is_new = await chargebee.create_customer_if_absent(user_id)
            price = await (
                self._shared_price(user_id, purchase) if is_new else ask(self._ctx, user_id, purchase)
            )
        if not is_known:
            self._customers_are_made_earlier = not is_new
        return price, is_new

    async def _shared_price(self, user_id: str, purchase: Purchase) -> Price:
        now = self._ctx.clock.now()
        self._shared = {key: kept for key, kept in self._shared.items() if now < kept[0]}
        if kept := self._shared.get(purchase):
            return kept[1]
        price = await ask(self._ctx, user_id, purchase)
        estimate = price.estimates.invoice_estimate
        # A coupon can run out with any sale.
        if estimate and not purchase.coupon_codes and not any(it.is_taxed for it in estimate.line_items):
            self._shared[purchase] = (now + SHARED_FOR, price)
        return price

    async def _ask_or_create(self, user_id: str, purchase: Purchase) -> tuple[Price, bool]:
        """Any refusal may mean a missing customer: how a top-up's estimate reports one is not documented."""
        try:
            return await ask(self._ctx, user_id, purchase), False
        except Rejected as rejection:
            if "item_price_id" in rejection.parameter or "coupon" in rejection.parameter:
                raise
        if await self._ctx.chargebee.create_customer_if_absent(user_id):
            return await self._shared_price(user_id, purchase), True
        # Another call may have created it just now.
        return await ask(self._ctx, user_id, purchase), False


async def has_had_a_customer(sql: Sql, user_id: str) -> bool:
    """Whether our own tables show that the user has been in Chargebee."""
    return await mirror.knows_user(sql, user_id) or await orders.has_any(sql, user_id)


async def ask(ctx: Context, user_id: str, purchase: Purchase) -> Price:
    """Return the price for a customer who exists."""
    product, items, coupons = purchase.product, purchase.items, forms.coupons(purchase.coupon_codes)
    if not product.is_plan:
        form = forms.charge_estimate(user_id, items, product.currency_code)
        return Price(await ctx.chargebee.estimate_charge(form | coupons))
    form = forms.subscription_estimate(items, trial=purchase.trial)
    found = await ctx.chargebee.estimate_subscription(user_id, form | coupons)
    if found.invoice_estimate and _is_prorated(found.invoice_estimate, product):
        form = forms.subscription_estimate(items, aligns_later=True)
        return Price(await ctx.chargebee.estimate_subscription(user_id, form | coupons), aligns_later=True)
    return Price(found)


def _is_prorated(estimate: Estimate, product: Product) -> bool:
    """Whether calendar billing cut the first term short. Its price would then fall while the user pays."""
    return product.period_unit in UNITS and any(
        0 < periods_covered(line.date_from, line.date_to, product.period, product.period_unit) < 1
        for line in estimate.line_items
        if line.entity_id == product.item_price_id
    )
