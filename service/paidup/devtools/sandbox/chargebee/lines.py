"""Line items, and the arithmetic of splitting an amount."""

from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json, without_none

WHOLE = 1_000_000  # A hundred percent. Rates have up to four decimals.
DISCOUNT_FIELDS = ("discount_amount", "item_level_discount_amount")


def new_line(
    site: Site, price: Json | None, quantity: int, amount: int, date_from: int, date_to: int, **fields: object
) -> Json:
    """A line for an item price, or without one an `adhoc` line. Proration shows in `unit_amount`."""
    return without_none(
        {
            "id": site.random_id("li"),
            "object": "line_item",
            "date_from": date_from,
            "date_to": date_to,
            "unit_amount": amount // quantity,
            "quantity": quantity,
            "amount": amount,
            "pricing_model": price.get("pricing_model") if price else "flat_fee",
            "is_taxed": False,
            "tax_amount": 0,
            "discount_amount": 0,
            "item_level_discount_amount": 0,
            "description": price.get("name", price["id"]) if price else "Charge",
            "entity_type": f"{price['item_type']}_item_price" if price else "adhoc",
            "entity_id": price["id"] if price else None,
        }
        | fields
    )


def net_amount(line: Json) -> int:
    """After discounts and before tax."""
    return int(line.get("amount", 0) - line.get("discount_amount", 0))


def resized(line: Json, amount: int) -> Json:
    """The line with another amount, and its discounts in proportion."""
    discounts = {
        name: prorate(line[name], amount, line["amount"]) for name in DISCOUNT_FIELDS if line.get(name)
    }
    return line | discounts | {"amount": amount}


def percent_of(amount: int, percent: float) -> int:
    return prorate(amount, parts(percent), WHOLE)


def parts(percent: float) -> int:
    return round(percent * WHOLE / 100)


def prorate(amount: int, part: int, whole: int) -> int:
    """Rounds to the nearest minor unit."""
    return (2 * amount * part + whole) // (2 * whole) if whole else amount


def apportion(total: int, weights: list[int]) -> list[int]:
    """Splits `total` in proportion, so that the shares add up to it exactly."""
    shares = []
    remaining_weight = sum(weights)
    for weight in weights:
        shares.append(prorate(total, weight, remaining_weight))
        total -= shares[-1]
        remaining_weight -= weight
    return shares
