"""Coupons: creating them, counting their redemptions, and refusing those that cannot be used."""

from paidup.devtools.sandbox.chargebee.catalog import ITEM_TYPES, MAX_PERIOD, PERIOD_UNITS
from paidup.devtools.sandbox.chargebee.errors import ChargebeeError
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

DURATIONS = ("one_time", "forever", "limited_period")
CONSTRAINTS = ("none", "all", "specific")


def create_coupon(site: Site, params: Params) -> Json:
    fields: Json = {
        "id": params.required_text("id"),
        "name": params.required_text("name", 50),
        "discount_type": params.choice("discount_type", ("fixed_amount", "percentage")) or "percentage",
        "apply_on": params.required_choice("apply_on", ("invoice_amount", "each_specified_item")),
        "duration_type": params.choice("duration_type", DURATIONS) or "forever",
        "valid_till": params.time("valid_till"),
        "max_redemptions": params.integer("max_redemptions", 1),
        "status": params.choice("status", ("active", "archived")) or "active",
        "item_constraints": [_constraint(params, row) for row in params.rows("item_constraints")] or None,
        "redemptions": 0,
        "created_at": site.now,
    }
    if fields["discount_type"] == "percentage":
        params.required_text("discount_percentage")
        fields["discount_percentage"] = params.percentage("discount_percentage")
    else:
        params.required_text("discount_amount")
        fields["discount_amount"] = params.integer("discount_amount")
        fields["currency_code"] = params.text("currency_code", 3) or "USD"
    if fields["duration_type"] == "limited_period":
        fields["period"], fields["period_unit"] = read_period(params, "period", "period_unit")
    coupon_id = fields["id"]
    site.require_unused("coupon", coupon_id)
    site.create("coupon", fields)
    site.announce("coupon_created", coupon=coupon_id)
    _expire_if_over(site, coupon_id)
    if fields["valid_till"] is not None and fields["valid_till"] >= site.now:
        site.run_at(fields["valid_till"] + 1, lambda: _expire_if_over(site, coupon_id))
    return site.snapshots({"coupon": coupon_id})


def delete_coupon(site: Site, params: Params, coupon_id: str) -> Json:
    """One that has been redeemed is archived instead."""
    if site.get("coupon", coupon_id)["redemptions"]:
        return {"coupon": withdraw(site, coupon_id, "archived")}
    site.announce("coupon_deleted", coupon=coupon_id)
    return {"coupon": site.update("coupon", coupon_id, status="deleted", deleted=True)}


def withdraw(site: Site, coupon_id: str, status: str) -> Json:
    """Subscriptions that have the coupon keep it."""
    archived_at = site.now if status == "archived" else None
    coupon = site.update("coupon", coupon_id, status=status, archived_at=archived_at)
    site.announce("coupon_updated", coupon=coupon_id)
    return coupon


def redeem(site: Site, coupon_id: str) -> None:
    site.update("coupon", coupon_id, redemptions=site.get("coupon", coupon_id)["redemptions"] + 1)
    _expire_if_over(site, coupon_id)


def usable_coupon(site: Site, coupon_id: str, param: str, currency: str, price_ids: list[str]) -> Json:
    """An expired coupon and a used-up one get the same code."""
    coupon = site.get("coupon", coupon_id, param)
    if coupon["status"] == "expired":
        problem = f"The coupon {coupon_id} has expired or has no redemptions left."
        raise ChargebeeError(400, problem, code="resource_limit_exhausted", param=param)
    if coupon["status"] != "active":
        raise ChargebeeError(400, f"The coupon {coupon_id} is {coupon['status']}.", param=param)
    if coupon.get("currency_code", currency) != currency:
        raise ChargebeeError(400, f"The coupon {coupon_id} is not in {currency}.", param=param)
    if not any(covers(site, coupon.get("item_constraints"), price_id) for price_id in price_ids or [""]):
        raise ChargebeeError(400, f"The coupon {coupon_id} applies to none of the items.", param=param)
    return coupon


def covers(site: Site, constraints: list[Json] | None, price_id: str | None) -> bool:
    if constraints is None:
        return True
    item_type = (site.find("item_price", price_id) or {}).get("item_type")
    return any(
        price_id in each.get("item_price_ids", ())
        or (each["constraint"], each["item_type"]) == ("all", item_type)
        for each in constraints
    )


def read_period(params: Params, count_param: str, unit_param: str) -> tuple[int, str]:
    params.required_text(count_param)
    return params.integer(count_param, 1, MAX_PERIOD) or 1, params.required_choice(unit_param, PERIOD_UNITS)


def _constraint(params: Params, row: int) -> Json:
    constraint: Json = {
        "item_type": params.required_choice(f"item_constraints[item_type][{row}]", ITEM_TYPES),
        "constraint": params.required_choice(f"item_constraints[constraint][{row}]", CONSTRAINTS),
    }
    if constraint["constraint"] == "specific":
        param = f"item_constraints[item_price_ids][{row}]"
        params.required_text(param, 65_535)
        constraint["item_price_ids"] = params.array(param)
    return constraint


def _expire_if_over(site: Site, coupon_id: str) -> None:
    coupon = site.find("coupon", coupon_id)
    if coupon is None or coupon["status"] != "active":
        return
    if coupon.get("valid_till", site.now) < site.now or coupon["redemptions"] == coupon.get(
        "max_redemptions"
    ):
        withdraw(site, coupon_id, "expired")
