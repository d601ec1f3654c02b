"""Coupons and manual discounts on an order: reading them, and taking them off its lines before tax."""

from paidup.devtools.sandbox.chargebee import coupons
from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, wrong_value
from paidup.devtools.sandbox.chargebee.lines import apportion, net_amount, percent_of
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.periods import add_periods
from paidup.devtools.sandbox.chargebee.site import Discount, Extras, Site
from paidup.devtools.sandbox.wire import Json, without_none

MAX_COUPONS = 10


def read_for_invoice(site: Site, params: Params, currency: str, price_ids: list[str]) -> list[Discount]:
    found = _read_coupons(site, params, currency, price_ids, [], site.switches.one_off_coupons == "one_time")
    for row in _manual_rows(site, params):
        params.required_text(f"discounts[apply_on][{row}]")
        found.append(_read_manual(site, params, row, price_ids, "one_time"))
    return found


def read_for_subscription(
    site: Site, params: Params, items: list[Json], charges: list[Json], held: list[Discount] | None = None
) -> Extras:
    """`held` is what the subscription has, or None for a new one."""
    price_ids = [item["item_price_id"] for item in [*items, *charges]]
    currency = site.get("item_price", price_ids[0])["currency_code"]
    held_coupons = [each.id for each in held or () if each.is_coupon]
    extras = Extras(charges, _read_coupons(site, params, currency, price_ids, held_coupons, False))
    if params.flag("replace_coupon_list"):
        extras.removed_ids = list(set(held_coupons) - set(params.texts("coupon_ids").values()))
    for row in _manual_rows(site, params):
        operation = f"discounts[operation_type][{row}]"
        if held is None or params.required_choice(operation, ("add", "remove")) == "add":
            duration = params.required_choice(f"discounts[duration_type][{row}]", coupons.DURATIONS)
            extras.discounts.append(_read_manual(site, params, row, price_ids, duration))
            continue
        param = f"discounts[id][{row}]"
        discount_id = params.required_text(param, 50)
        if not any(each.id == discount_id and not each.is_coupon for each in held):
            raise ChargebeeError(404, f"The subscription has no discount {discount_id}.", param=param)
        extras.removed_ids.append(discount_id)
    return extras


def redeem(site: Site, discounts: list[Discount]) -> None:
    for discount in discounts:
        if discount.is_coupon:
            coupons.redeem(site, discount.id)


def add_extras(site: Site, subscription_id: str, extras: Extras) -> None:
    """They show on the subscription's next invoice."""
    schedule = site.schedules[subscription_id]
    schedule.charges += extras.charges
    kept = [each for each in schedule.discounts if each.id not in extras.removed_ids]
    schedule.discounts = kept + extras.discounts
    _show_coupons(site, subscription_id)


def use_on_subscription(
    site: Site, subscription_id: str, lines: list[Json], within_term: bool
) -> tuple[list[Json], Json]:
    """As `take_off`, and drops the discounts that are over. A fixed amount is given once in a term."""
    schedule, start = site.schedules[subscription_id], min(line["date_from"] for line in lines)
    live = [each for each in schedule.discounts if each.apply_till is None or start < each.apply_till]
    for discount in live:
        discount.given_in_term = discount.given_in_term if within_term else 0
    lines, fields = take_off(site, lines, live)
    for discount in live:
        given = [each["amount"] for each in fields.get("discounts", ()) if each["entity_id"] == discount.id]
        discount.given_in_term += sum(given)
        discount.applied_count += bool(given)
        if given and discount.period and discount.apply_till is None:
            discount.apply_till = add_periods(start, *discount.period)
    schedule.discounts = [each for each in live if not (each.duration == "one_time" and each.applied_count)]
    _show_coupons(site, subscription_id)
    return lines, fields


def take_off(site: Site, lines: list[Json], discounts: list[Discount]) -> tuple[list[Json], Json]:
    """The discounted lines, and the invoice's fields that list the discounts.

    Chargebee's order: those on lines before those on the invoice, then amounts before percentages, then
    coupons before manual ones.
    """
    lines = [dict(line) for line in lines]
    listed, by_line = [], []
    for discount in sorted(discounts, key=lambda d: (not d.on_lines, d.amount is None, not d.is_coupon)):
        covered = [
            line for line in lines if coupons.covers(site, discount.constraints, line.get("entity_id"))
        ]
        shares = _shares(discount, [net_amount(line) for line in covered])
        kind = f"{'item' if discount.on_lines else 'document'}_level_"
        kind += "coupon" if discount.is_coupon else "discount"
        for line, share in zip(covered, shares, strict=True):
            line["discount_amount"] += share
            line["item_level_discount_amount"] += share if discount.on_lines else 0
            entry = {
                "object": "line_item_discount",
                "line_item_id": line["id"],
                "discount_type": kind,
                "discount_amount": share,
                "coupon_id": discount.id if discount.is_coupon else None,
                "entity_id": discount.id,
            }
            by_line += [without_none(entry)] if share else []
        total = {
            "object": "discount",
            "entity_type": kind,
            "entity_id": discount.id,
            "description": discount.name,
            "discount_type": "percentage" if discount.amount is None else "fixed_amount",
            "amount": sum(shares),
        }
        listed += [total] if sum(shares) else []
    return lines, {"discounts": listed, "line_item_discounts": by_line} if listed else {}


def _shares(discount: Discount, amounts: list[int]) -> list[int]:
    def off(amount: int) -> int:
        if discount.amount is None:
            return percent_of(amount, discount.percentage or 0)
        return min(amount, max(0, discount.amount - discount.given_in_term))

    return [off(amount) for amount in amounts] if discount.on_lines else apportion(off(sum(amounts)), amounts)


def _show_coupons(site: Site, subscription_id: str) -> None:
    shown = [
        without_none(
            {
                "object": "coupon",
                "coupon_id": each.id,
                "applied_count": each.applied_count,
                "apply_till": each.apply_till,
            }
        )
        for each in site.schedules[subscription_id].discounts
        if each.is_coupon
    ]
    if shown != site.get("subscription", subscription_id).get("coupons", []):
        site.update("subscription", subscription_id, coupons=shown or None)


def _read_coupons(
    site: Site, params: Params, currency: str, price_ids: list[str], held: list[str], one_time_only: bool
) -> list[Discount]:
    """A coupon that the subscription already has is neither checked nor redeemed again."""
    found: list[Discount] = []
    for param, coupon_id in params.texts("coupon_ids").items():
        if coupon_id in held or any(each.id == coupon_id for each in found):
            continue
        if len(found) + len(held) >= MAX_COUPONS:
            raise wrong_value(param, f"there cannot be more than {MAX_COUPONS} coupons")
        coupon = coupons.usable_coupon(site, coupon_id, param, currency, price_ids)
        if one_time_only and coupon["duration_type"] != "one_time":
            raise ChargebeeError(400, "A one-off invoice takes only one-time coupons.", param=param)
        discount = Discount(
            id=coupon_id,
            name=coupon["name"],
            is_coupon=True,
            amount=coupon.get("discount_amount"),
            percentage=coupon.get("discount_percentage"),
            on_lines=coupon["apply_on"] == "each_specified_item",
            constraints=coupon.get("item_constraints"),
            duration=coupon["duration_type"],
            period=(coupon["period"], coupon["period_unit"]) if "period" in coupon else None,
        )
        found.append(discount)
    return found


def _manual_rows(site: Site, params: Params) -> list[int]:
    rows = params.rows("discounts")
    if rows and not site.switches.manual_discounts:
        raise ChargebeeError(400, "Manual discounts are not enabled.", code="configuration_incompatible")
    return rows


def _read_manual(site: Site, params: Params, row: int, price_ids: list[str], duration: str) -> Discount:
    def param(name: str) -> str:
        return f"discounts[{name}][{row}]"

    amount, percentage = params.integer(param("amount")), params.percentage(param("percentage"))
    if (amount is None) == (percentage is None):
        raise wrong_value(param("amount"), "give either an amount or a percentage")
    constraints = None
    if params.choice(param("apply_on"), ("invoice_amount", "specific_item_price")) == "specific_item_price":
        price = site.get("item_price", params.required_text(param("item_price_id")), param("item_price_id"))
        if price["id"] not in price_ids:
            raise wrong_value(param("item_price_id"), "is not one of the items")
        constraints = [
            {"constraint": "specific", "item_type": price["item_type"], "item_price_ids": [price["id"]]}
        ]
    is_limited = duration == "limited_period"
    return Discount(
        id=site.random_id("di"),
        name="Discount",
        is_coupon=False,
        amount=amount,
        percentage=percentage,
        on_lines=constraints is not None,
        constraints=constraints,
        duration=duration,
        period=coupons.read_period(params, param("period"), param("period_unit")) if is_limited else None,
    )
