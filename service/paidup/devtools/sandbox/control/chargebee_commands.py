"""Commands that do in Chargebee what staff or a checkout would."""

import asyncio
import math
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Annotated, Any, Literal
from urllib.parse import parse_qsl

from msgspec import Meta

from paidup.devtools.sandbox.chargebee import (
    catalog,
    coupons,
    customers,
    invoices,
    lifecycle,
    subscriptions,
    transactions,
)
from paidup.devtools.sandbox.chargebee.params import MAX_TIME, Params
from paidup.devtools.sandbox.chargebee.routes import dispatch
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.control.command import Amount, Command, CommandError, Currency, Id, Quantity
from paidup.devtools.sandbox.switches import Percent
from paidup.devtools.sandbox.wire import Json
from paidup.devtools.sandbox.world import World

PARKED_DAYS = 365
MAX_PURCHASES_PER_CALL = 10_000
PURCHASES_BETWEEN_YIELDS = 100
_TAXED_ADDRESS = {"billing_address[country]": "DE"}

Cycles = Annotated[int, Meta(ge=1, le=catalog.MAX_BILLING_CYCLES)]


@contextmanager
def as_staff(world: World) -> Iterator[Site]:
    lifecycle.catch_up(world.site)
    with world.site.operation("admin_console"):
        yield world.site


class CreatePrice(Command):
    """Its item is `pro` for `pro-USD`, and otherwise `<price_id>-item`."""

    price_id: Id
    price: Amount = 1000
    credits: Any = 100  # Anything, so that a test can write a malformed catalog.
    item_type: Literal["plan", "addon", "charge"] = "plan"
    currency: Currency = "USD"
    period: Annotated[int, Meta(ge=1, le=catalog.MAX_PERIOD)] = 1
    period_unit: Literal["day", "week", "month", "year"] = "month"
    metadata: Json | None = None
    item_metadata: Json | None = None
    pricing_model: Literal["per_unit", "flat_fee"] = "per_unit"
    trial_days: Annotated[int, Meta(ge=0, le=catalog.MAX_TRIAL_PERIOD)] | None = None
    billing_cycles: Cycles | None = None
    for_sale: bool = True

    async def run(self, world: World) -> Json:
        metadata = self.metadata
        if metadata is None and self.credits is not None:
            metadata = {"credits": self.credits}
        if self.for_sale and (metadata or self.item_metadata):
            metadata = {**(metadata or {}), "for_sale": True}
        with as_staff(world) as site:
            site.require_unused("item_price", self.price_id)
            fields = {
                "id": self.price_id,
                "name": self.price_id,
                "item_id": self._item_id(site),
                "pricing_model": self.pricing_model,
                "price": self.price,
                "currency_code": self.currency,
                "period": self.period,
                "period_unit": self.period_unit,
                "metadata": metadata,
                "trial_period": self.trial_days,
                "trial_period_unit": "day",
                "billing_cycles": self.billing_cycles,
            }
            price: Json = catalog.create_item_price(site, Params.of(fields))["item_price"]
            return price

    def _item_id(self, site: Site) -> str:
        """`pro-USD` and `pro-EUR` share the item `pro`. An item never has its price's id."""
        stem = self.price_id.removesuffix(f"-{self.currency}")
        item_id = stem if stem and stem != self.price_id else f"{self.price_id[:95]}-item"
        item = site.find("item", item_id)
        fields = {"name": item_id, "metadata": self.item_metadata}
        if item is None:
            catalog.create_item(
                site, Params.of(fields | {"id": item_id, "type": self.item_type, "item_family_id": "sandbox"})
            )
        elif item["type"] != self.item_type:
            raise CommandError(f"The item {item_id} already exists, as a {item['type']}")
        elif self.item_metadata is not None:
            catalog.update_item(site, Params.of(fields), item_id)
        return item_id


class UpdatePrice(Command):
    """Subscriptions keep the price that they were sold at."""

    price_id: Id
    price: Amount | None = None
    status: Literal["active", "archived"] | None = None

    async def run(self, world: World) -> object:
        with as_staff(world) as site:
            changes = Params.of({"price": self.price, "status": self.status})
            return catalog.update_item_price(site, changes, self.price_id)["item_price"]


class AttachAddon(Command):
    """Attaches the addon's item to the plan's. A mandatory one joins new subscriptions by itself."""

    plan_price_id: Id
    addon_price_id: Id
    type: Literal["mandatory", "recommended", "optional"] = "mandatory"
    quantity: Quantity = 1

    async def run(self, world: World) -> object:
        with as_staff(world) as site:
            plan = site.get("item_price", self.plan_price_id, "plan_price_id")
            addon = site.get("item_price", self.addon_price_id, "addon_price_id")
            fields = {"item_id": addon["item_id"], "type": self.type, "quantity": self.quantity}
            return catalog.attach_item(site, Params.of(fields), plan["item_id"])["attached_item"]


class CreateCoupon(Command):
    """Takes `percent` or `amount` off the invoice, or with `item_price_ids` off each of those lines."""

    coupon_id: Id
    percent: Percent | None = None
    amount: Amount | None = None
    currency: Currency = "USD"
    duration: Literal["forever", "one_time", "limited_period"] = "forever"
    valid_till: Annotated[float, Meta(ge=0, le=MAX_TIME)] | None = None
    max_redemptions: Quantity | None = None
    item_price_ids: list[Id] | None = None
    period: Annotated[int, Meta(ge=1, le=catalog.MAX_PERIOD)] = 1
    period_unit: Literal["day", "week", "month", "year"] = "month"

    async def run(self, world: World) -> object:
        if (self.percent is None) == (self.amount is None):
            raise CommandError("A coupon needs either a percent or an amount")
        fields: Json = {
            "id": self.coupon_id,
            "name": self.coupon_id[:50],
            "discount_type": "percentage" if self.amount is None else "fixed_amount",
            "discount_percentage": self.percent,
            "discount_amount": self.amount,
            "currency_code": self.currency,
            "apply_on": "each_specified_item" if self.item_price_ids else "invoice_amount",
            "duration_type": self.duration,
            "period": self.period,
            "period_unit": self.period_unit,
            "valid_till": None if self.valid_till is None else int(self.valid_till),
            "max_redemptions": self.max_redemptions,
        }
        with as_staff(world) as site:
            prices = [site.get("item_price", each, "item_price_ids") for each in self.item_price_ids or ()]
            for row, item_type in enumerate(catalog.ITEM_TYPES if prices else ()):
                ids = [price["id"] for price in prices if price["item_type"] == item_type]
                fields[f"item_constraints[item_type][{row}]"] = item_type
                fields[f"item_constraints[constraint][{row}]"] = "specific" if ids else "none"
                fields[f"item_constraints[item_price_ids][{row}]"] = ids or None
            return coupons.create_coupon(site, Params.of(fields))["coupon"]


class WithdrawCoupon(Command):
    """Ends a coupon now, without moving the clock. Subscriptions that have it keep it."""

    coupon_id: Id
    status: Literal["expired", "archived"] = "expired"

    async def run(self, world: World) -> Json:
        with as_staff(world) as site:
            return coupons.withdraw(site, self.coupon_id, self.status)


class SetCustomerTax(Command):
    """Null returns to `tax_percent`. Creates the customer if needed."""

    customer_id: Id
    percent: Percent | None

    async def run(self, world: World) -> None:
        with as_staff(world) as site:
            _ensure_customer(site, self.customer_id)
            customers.update_billing_info(site, Params.of(_TAXED_ADDRESS), self.customer_id)
            site.accounts[self.customer_id].tax_percent = self.percent


class CreateCustomer(Command):
    customer_id: Id

    async def run(self, world: World) -> object:
        with as_staff(world) as site:
            return _create_customer(site, self.customer_id)


class CreateSubscription(Command):
    """With `parked` (365 days) or `start_in_days`, a `future` one and an advance invoice."""

    customer_id: Id
    price_id: Id
    quantity: Quantity = 1
    parked: bool = False
    start_in_days: Annotated[float, Meta(ge=0.001, le=3660)] | None = None
    subscription_id: Id | None = None
    trial_days: Annotated[float, Meta(ge=0, le=catalog.MAX_TRIAL_PERIOD)] | None = None
    billing_cycles: Cycles | None = None

    async def run(self, world: World) -> Json:
        days = self.start_in_days or (PARKED_DAYS if self.parked else None)
        with as_staff(world) as site:
            _prepare_sale(site, self.customer_id, self.price_id)
            start = site.now + int((days or 0) * DAY_SECONDS)
            fields = {
                "id": self.subscription_id,
                "subscription_items[item_price_id][0]": self.price_id,
                "subscription_items[quantity][0]": self.quantity,
                "start_date": start if days else None,
                "trial_end": self._trial_end(start),
                "billing_cycles": self.billing_cycles,
                "auto_collection": "off",
            }
            created = subscriptions.create_subscription(site, Params.of(fields), self.customer_id)
            subscription_id = created["subscription"]["id"]
            invoice_id = created.get("invoice", {}).get("id")
            if days and "trial_end" not in created["subscription"]:
                invoice_id = subscriptions.bill_in_advance(site, subscription_id, 1)
            return site.snapshots({"subscription": subscription_id, "invoice": invoice_id})

    def _trial_end(self, start: int) -> int | None:
        """None leaves the trial to the price, and 0 skips it."""
        if self.trial_days is None:
            return None
        return start + math.ceil(self.trial_days * DAY_SECONDS) if self.trial_days else 0


class RenewNow(Command):
    """Renews without moving the clock, as paidup runs on real time and would not see the renewal as due."""

    subscription_id: Id

    async def run(self, world: World) -> Json:
        with as_staff(world) as site:
            subscription = site.get("subscription", self.subscription_id)
            if subscription["status"] != "active":
                raise CommandError(f"A subscription that is {subscription['status']} does not renew")
            return lifecycle.renew_now(site, subscription)


class CreateInvoice(Command):
    customer_id: Id
    price_id: Id
    quantity: Quantity = 1

    async def run(self, world: World) -> Json:
        with as_staff(world) as site:
            return _sell_charge(site, self.customer_id, self.price_id, self.quantity)


class CreatePurchases(Command):
    """Many one-off invoices, each with a settled Primer payment and no webhook."""

    price_id: Id
    count: Annotated[int, Meta(ge=1, le=MAX_PURCHASES_PER_CALL)]
    customers: Annotated[int, Meta(ge=1, le=1_000_000)] = 100
    recorded: bool = True

    async def run(self, world: World) -> list[Json]:
        purchases = []
        for number in range(self.count):
            purchases.append(self._purchase(world, f"user-{number % self.customers + 1}"))
            if number % PURCHASES_BETWEEN_YIELDS == 0:
                await asyncio.sleep(0)
        return purchases

    def _purchase(self, world: World, customer_id: str) -> Json:
        with as_staff(world) as site:
            invoice = _sell_charge(site, customer_id, self.price_id, 1)
        order = {"orderId": invoice["id"], "customerId": customer_id, "amount": invoice["amount_due"]}
        payment = world.payments.create(order | {"currencyCode": invoice["currency_code"]}, "SETTLED")
        if self.recorded and invoice["amount_due"]:
            fields = {"transaction[payment_method]": "other", "transaction[reference_number]": payment["id"]}
            with as_staff(world) as site:
                transactions.record_payment(site, Params(fields), invoice["id"])
        return {"customer_id": customer_id, "invoice_id": invoice["id"], "payment_id": payment["id"]}


class CallChargebee(Command):
    """Any Chargebee call, as staff: no faults, rate limit, lag or log entry."""

    method: Literal["GET", "POST"]
    path: str
    params: Json | None = None

    async def run(self, world: World) -> Json:
        path, _, query = self.path.partition("?")
        params = Params.of(dict(parse_qsl(query)) | (self.params or {}))
        return dispatch(world.site, self.method, path, params, as_staff=True)


class AddEvent(Command):
    event_type: Any
    content: Any
    occurred_at: Annotated[float, Meta(ge=0, le=MAX_TIME)] | None = None
    event_id: Id | None = None

    async def run(self, world: World) -> Json:
        occurred_at = None if self.occurred_at is None else int(self.occurred_at)
        with as_staff(world) as site:
            return site.add_event(self.event_type, self.content, occurred_at, self.event_id)


class Patch(Command):
    """Overwrites fields of a record. Null removes one."""

    kind: Literal["invoice", "subscription", "item_price", "item", "credit_note"]
    id: Id
    fields: Json
    event: bool = True

    async def run(self, world: World) -> Json:
        if "id" in self.fields:
            raise CommandError("A resource's id cannot be patched")
        with as_staff(world) as site:
            customer_id = site.get(self.kind, self.id).get("customer_id")
            resource = site.update(self.kind, self.id, **self.fields)
            if self.event and self.kind == "subscription":
                owner = site.find("customer", str(customer_id))
                site.announce(
                    "subscription_changed", subscription=self.id, customer=owner["id"] if owner else None
                )
            elif self.event:
                site.announce(f"{self.kind}_updated", **{self.kind: self.id})
            return resource


def _prepare_sale(site: Site, customer_id: str, price_id: str) -> None:
    site.get("item_price", price_id, "price_id")
    _ensure_customer(site, customer_id)


def _ensure_customer(site: Site, customer_id: str) -> None:
    if site.find("customer", customer_id) is None:
        _create_customer(site, customer_id)


def _create_customer(site: Site, customer_id: str) -> object:
    fields = {"id": customer_id, "auto_collection": "off"}
    if site.switches.tax_percent:
        fields |= _TAXED_ADDRESS
    return customers.create_customer(site, Params.of(fields))["customer"]


def _sell_charge(site: Site, customer_id: str, price_id: str, quantity: int) -> Json:
    _prepare_sale(site, customer_id, price_id)
    fields = {
        "customer_id": customer_id,
        "item_prices[item_price_id][0]": price_id,
        "item_prices[quantity][0]": quantity,
        "auto_collection": "off",
        "currency_code": site.get("item_price", price_id).get("currency_code"),
    }
    invoice: Json = invoices.create_for_charges(site, Params.of(fields))["invoice"]
    return invoice
