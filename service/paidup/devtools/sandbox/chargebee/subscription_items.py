"""Reads `subscription_items[...]`: the recurring items, with the plan first, and the one-off charges."""

from paidup.devtools.sandbox.chargebee.catalog import price_for_sale, read_quantity
from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

PRICE_PARAM = "subscription_items[item_price_id][{}]"
# Periods can be compared only within one of these two scales.
LENGTHS = {"day": ("day", 1), "week": ("day", 7), "month": ("month", 1), "year": ("month", 12)}


def read_items(site: Site, params: Params, current: list[Json]) -> tuple[list[Json], list[Json]]:
    """The requested items on top of the current ones, and the charges. A new plan replaces the old."""
    known = {item["item_price_id"]: item for item in current}
    requested: list[Json] = []
    named_by: dict[str, str] = {}
    for row in params.rows("subscription_items"):
        requested.append(_read_item(site, params, row, known))
        if requested[-1]["item_price_id"] in named_by:
            raise wrong_value(PRICE_PARAM.format(row), "is given twice")
        named_by[requested[-1]["item_price_id"]] = PRICE_PARAM.format(row)
    plans = [item for item in requested if item["item_type"] == "plan"] or current[:1]
    if len(plans) != 1:
        raise wrong_value(PRICE_PARAM.format(0), "a subscription needs exactly one plan")
    plan = _price(site, plans[0])
    replaces = params.flag("replace_items_list")
    listed = [*([] if replaces else current), *requested]
    addons = list({item["item_price_id"]: item for item in listed if item["item_type"] == "addon"}.values())
    if replaces or plan["id"] not in known:
        addons += _mandatory_addons(site, params, plan, addons)
    removed = params.texts("mandatory_items_to_remove").values()
    addons = [item for item in addons if _price(site, item)["item_id"] not in removed]
    charges = [item for item in requested if item["item_type"] == "charge"]

    currency = _price(site, [*current, *plans][0])["currency_code"]
    items = []
    for item in [*plans, *addons, *charges]:
        price = _price(site, item)
        param = named_by.get(price["id"]) or named_by.get(plan["id"])
        if price["currency_code"] != currency:
            raise ChargebeeError(400, f"{price['id']} is not in the subscription's {currency}.", param=param)
        if not (times := 1 if item["item_type"] == "charge" else _periods_per_term(plan, price)):
            raise ChargebeeError(400, f"The period of {price['id']} does not fit the plan's.", param=param)
        items.append(item | {"amount": item["unit_price"] * item["quantity"] * times})
    recurring = 1 + len(addons)
    return items[:recurring], items[recurring:]


def with_quantity(item: Json, quantity: int) -> Json:
    return item | {"quantity": quantity, "amount": item["amount"] // item["quantity"] * quantity}


def _price(site: Site, item: Json) -> Json:
    return site.get("item_price", item["item_price_id"])


def _periods_per_term(plan: Json, price: Json) -> int:
    """A monthly addon on a yearly plan is charged twelve times over. 0 where it does not divide the term."""
    (plan_scale, plan_units), (scale, units) = LENGTHS[plan["period_unit"]], LENGTHS[price["period_unit"]]
    times, rest = divmod(plan["period"] * plan_units, price["period"] * units)
    return int(times) if scale == plan_scale and not rest else 0


def _mandatory_addons(site: Site, params: Params, plan: Json, addons: list[Json]) -> list[Json]:
    """Each joins at its price in the plan's currency that has the longest period that fits."""
    settled = {_price(site, item)["item_id"] for item in addons}
    settled |= set(params.texts("mandatory_items_to_remove").values())
    joining = []
    for attached in site.children("attached_item", plan["item_id"]):
        if attached["type"] != "mandatory" or attached["item_id"] in settled:
            continue
        prices = [
            price
            for price in site.children("item_price", attached["item_id"])
            if (price["status"], price["currency_code"]) == ("active", plan["currency_code"])
            and _periods_per_term(plan, price)
        ]
        if not prices:
            raise ChargebeeError(400, f"The mandatory addon {attached['item_id']} has no price that fits.")
        price = min(prices, key=lambda each: _periods_per_term(plan, each))
        quantity = 1 if price["pricing_model"] == "flat_fee" else attached.get("quantity", 1)
        joining.append(_new_item(price) | {"quantity": quantity})
    return joining


def _new_item(price: Json) -> Json:
    return {
        "object": "subscription_item",
        "item_price_id": price["id"],
        "item_type": price["item_type"],
        "quantity": 1,
        "unit_price": price["price"],
        "free_quantity": 0,
    }


def _read_item(site: Site, params: Params, row: int, known: dict[str, Json]) -> Json:
    param = PRICE_PARAM.format(row)
    item = known.get(params.required_text(param)) or _new_item(price_for_sale(site, params, param))
    unit_price = params.integer(f"subscription_items[unit_price][{row}]")
    if unit_price is not None:
        item = item | {"unit_price": unit_price}
    quantity = read_quantity(params, f"subscription_items[quantity][{row}]", _price(site, item))
    return item | {"quantity": quantity or item["quantity"]}
