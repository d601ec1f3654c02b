"""What CreateCheckout would sell, by its own rules."""

from collections.abc import Collection, Mapping

from paidup.checkout.catalog import HOW_TO_MARK, product_of
from paidup.checkout.errors import NotPossible
from paidup.operations.doctor.results import Result, Verdict
from paidup.providers.chargebee.records import Item, ItemPrice

NAME = "products"


def check_products(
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

    plans = sum(product.is_plan for product in on_sale)
    saw = f"Plans on sale: {plans}, top-ups: {len(on_sale) - plans}"
    if offered and refusals:
        fix = "Correct these in Chargebee, or take them out of PAIDUP_OFFERED_PRICES."
        return Result(NAME, Verdict.FAULT, saw, fix, tuple(refusals))
    unmarked = tuple(it for it in refusals if it.endswith(HOW_TO_MARK))
    if not on_sale:
        advice = (
            "To use CreateCheckout, make an active plan or charge that has a price and gives credits, and "
            'add "for_sale": true to the price\'s metadata.'
        )
        return Result(NAME, Verdict.NOTE, "Nothing is on sale", advice, tuple(refusals))
    return Result(NAME, Verdict.OK, saw, details=unmarked)
