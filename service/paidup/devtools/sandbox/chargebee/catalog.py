"""Item families, items and their prices."""

import re
from collections.abc import Iterator

from paidup.devtools.sandbox.chargebee.errors import duplicate_entry, invalid_state, wrong_value
from paidup.devtools.sandbox.chargebee.params import MAX_QUANTITY, Params
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.table import Walk
from paidup.devtools.sandbox.wire import Json, without_none

ITEM_TYPES = ("plan", "addon", "charge")
PERIOD_UNITS = ("day", "week", "month", "year")
MAX_PERIOD = 100
MAX_TRIAL_PERIOD = 3660
MAX_BILLING_CYCLES = 10_000


def create_item_family(site: Site, params: Params) -> Json:
    fields: Json = {
        "id": params.required_text("id", 50),
        "name": params.required_text("name", 50),
        "description": params.text("description", 500),
        "status": "active",
    }
    site.require_unused("item_family", fields["id"])
    site.announce("item_family_created", item_family=fields["id"])
    return {"item_family": site.create("item_family", fields)}


def create_item(site: Site, params: Params) -> Json:
    fields: Json = {
        "id": params.required_text("id"),
        "name": params.required_text("name"),
        "type": params.required_choice("type", ITEM_TYPES),
        "item_family_id": params.required_text("item_family_id"),
        "status": "active",
        "is_giftable": False,
        "enabled_for_checkout": True,
        "enabled_in_portal": True,
        "metered": params.flag("metered"),
    } | _editable_fields(params)
    site.require_unused("item", fields["id"])
    site.announce("item_created", item=fields["id"])
    return {"item": site.create("item", fields)}


def update_item(site: Site, params: Params, item_id: str) -> Json:
    item = site.update("item", item_id, **_editable_fields(params))
    site.announce("item_updated", item=item_id)
    return {"item": item}


def create_item_price(site: Site, params: Params) -> Json:
    item = site.get("item", params.required_text("item_id"), "item_id")
    currency = params.text("currency_code", 3) or "USD"
    if not re.fullmatch("[A-Z]{3}", currency):
        raise wrong_value("currency_code", "must be three capital letters")
    fields: Json = {
        "id": params.required_text("id"),
        "name": params.required_text("name"),
        "item_id": item["id"],
        "item_family_id": item.get("item_family_id"),
        "item_type": item["type"],
        "status": "active",
        "pricing_model": params.choice("pricing_model", ("flat_fee", "per_unit")) or "flat_fee",
        "price": params.integer("price") or 0,
        "currency_code": currency,
        "free_quantity": 0,
        "is_taxable": True,
        "created_at": site.now,
    } | _editable_fields(params)
    if item["type"] != "charge":
        fields["period"] = params.integer("period", 1, MAX_PERIOD) or 1
        fields["period_unit"] = params.required_choice("period_unit", PERIOD_UNITS)
        fields |= _duration_fields(params)
    site.require_unused("item_price", fields["id"])
    site.announce("item_price_created", item_price=fields["id"])
    return {"item_price": site.create("item_price", fields)}


def update_item_price(site: Site, params: Params, price_id: str) -> Json:
    changes = _editable_fields(params) | without_none({"price": params.integer("price")})
    if site.get("item_price", price_id).get("item_type") != "charge":
        changes |= _duration_fields(params)
    price = site.update("item_price", price_id, **changes)
    site.announce("item_price_updated", item_price=price_id)
    return {"item_price": price}


def attach_item(site: Site, params: Params, plan_id: str) -> Json:
    plan, addon = site.get("item", plan_id), site.get("item", params.required_text("item_id"), "item_id")
    if (plan["type"], addon["type"]) != ("plan", "addon"):
        raise wrong_value("item_id", "the sandbox attaches only addons, and only to plans")
    if any(each["item_id"] == addon["id"] for each in site.children("attached_item", plan_id)):
        raise duplicate_entry("item_id", addon["id"])
    fields: Json = {
        "id": site.random_id("att"),
        "parent_item_id": plan_id,
        "item_id": addon["id"],
        "type": params.required_choice("type", ("recommended", "mandatory", "optional")),
        "quantity": params.integer("quantity", 1, MAX_QUANTITY),
        "status": "active",
        "created_at": site.now,
    }
    site.announce("attached_item_created", attached_item=fields["id"])
    return {"attached_item": site.create("attached_item", fields)}


def delete_item_family(site: Site, params: Params, family_id: str) -> Json:
    site.get("item_family", family_id)
    items = _undeleted(site, "item")
    if any(item.get("item_family_id") == family_id and item.get("status") == "active" for item in items):
        raise invalid_state("The item family has active items.")
    return _delete(site, "item_family", family_id)


def delete_item(site: Site, params: Params, item_id: str) -> Json:
    site.get("item", item_id)
    if any(price.get("item_id") == item_id for price in _undeleted(site, "item_price")):
        raise invalid_state("The item has active or archived item prices.")
    return _delete(site, "item", item_id)


def delete_item_price(site: Site, params: Params, price_id: str) -> Json:
    """A price that a subscription or an invoice uses is archived instead."""
    uses = (("subscription", "subscription_items", "item_price_id"), ("invoice", "line_items", "entity_id"))
    for kind, parts, field in uses:
        if any(part.get(field) == price_id for row in _undeleted(site, kind) for part in row.get(parts, ())):
            return update_item_price(site, Params.of({"status": "archived"}), price_id)
    return _delete(site, "item_price", price_id)


def _undeleted(site: Site, kind: str) -> Iterator[Json]:
    rows = site.tables[kind].walk(Walk("updated_at", descending=True, ignore_lag=True))
    return (row for _, row in rows if not row.get("deleted"))


def _delete(site: Site, kind: str, resource_id: str) -> Json:
    resource = site.update(kind, resource_id, status="deleted", deleted=True)
    site.announce(f"{kind}_deleted", **{kind: resource_id})
    return {kind: resource}


def price_for_sale(site: Site, params: Params, param: str) -> Json:
    price = site.get("item_price", params.required_text(param), param)
    if price.get("status") != "active":
        raise wrong_value(param, "is not an active item price")
    return price


def read_quantity(params: Params, param: str, price: Json) -> int | None:
    quantity = params.integer(param, 1, MAX_QUANTITY)
    if quantity not in (None, 1) and price.get("pricing_model") == "flat_fee":
        raise wrong_value(param, "cannot be given for a flat fee")
    return quantity


def _duration_fields(params: Params) -> Json:
    fields: Json = {"billing_cycles": params.integer("billing_cycles", 1, MAX_BILLING_CYCLES)}
    if trial_period := params.integer("trial_period", 0, MAX_TRIAL_PERIOD):
        unit = params.required_choice("trial_period_unit", ("day", "month"))
        fields |= {"trial_period": trial_period, "trial_period_unit": unit}
    return without_none(fields)


def _editable_fields(params: Params) -> Json:
    return without_none(
        {
            "name": params.text("name"),
            "description": params.text("description", 2000),
            "status": params.choice("status", ("active", "archived")),
            "metadata": params.json_object("metadata"),
        }
    )
