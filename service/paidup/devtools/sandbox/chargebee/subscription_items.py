"""Reads `subscription_items[...]` into a subscription's list of items, with the plan first."""

from paidup.devtools.sandbox.chargebee.catalog import price_for_sale, read_quantity
from paidup.devtools.sandbox.chargebee.errors import wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

FIRST_PRICE = "subscription_items[item_price_id][0]"


def read_items(site: Site, params: Params, current: list[Json]) -> list[Json]:
    """The requested items on top of the current ones. A new plan takes the old plan's place."""
    known = {item["item_price_id"]: item for item in current}
    requested = [_read_item(site, params, row, known) for row in params.rows("subscription_items")]
    plans = [item for item in requested if item["item_type"] == "plan"] or current[:1]
    if len(plans) != 1:
        raise wrong_value(FIRST_PRICE, "a subscription needs exactly one plan")
    kept = [] if params.flag("replace_items_list") else current
    addons = {item["item_price_id"]: item for item in [*kept, *requested] if item["item_type"] == "addon"}
    items = [*plans, *addons.values()]

    prices = [site.get("item_price", item["item_price_id"]) for item in [*items, *current[:1]]]
    if len({price["currency_code"] for price in prices}) > 1:
        raise wrong_value(FIRST_PRICE, "a subscription has one currency")
    if len({(price["period"], price["period_unit"]) for price in prices[: len(items)]}) > 1:
        raise wrong_value(FIRST_PRICE, "the sandbox needs addons to have their plan's billing period")
    return items


def with_quantity(item: Json, quantity: int) -> Json:
    return item | {"quantity": quantity, "amount": item["unit_price"] * quantity}


def _read_item(site: Site, params: Params, row: int, known: dict[str, Json]) -> Json:
    param = f"subscription_items[item_price_id][{row}]"
    item = known.get(params.required_text(param))
    if item is None:
        price = price_for_sale(site, params, param)
        if price["item_type"] == "charge":
            raise wrong_value(param, "the sandbox sells charge items only on one-off invoices")
        item = {
            "object": "subscription_item",
            "item_price_id": price["id"],
            "item_type": price["item_type"],
            "quantity": 1,
            "unit_price": price["price"],
            "free_quantity": 0,
        }
    unit_price = params.integer(f"subscription_items[unit_price][{row}]")
    if unit_price is not None:
        item = item | {"unit_price": unit_price}
    price = site.get("item_price", item["item_price_id"])
    quantity = read_quantity(params, f"subscription_items[quantity][{row}]", price)
    return with_quantity(item, quantity or item["quantity"])
