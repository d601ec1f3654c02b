"""The probe's throw-away catalog and customers at Chargebee, and their removal."""

import secrets
import uuid
from datetime import datetime, timedelta
from urllib.parse import urlencode

import msgspec

from paidup.doctor.results import NOTE, OK, Result, error_text
from paidup.infra.clock import to_unix
from paidup.infra.errors import PaidupError
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Invoice, ItemPrice, R, Subscription
from paidup.providers.chargebee.responses import Listing, read_error, read_wrapped
from paidup.providers.errors import Rejected
from paidup.providers.transport import Parameters, Reply, path_of
from paidup.providers.wire import Word, decode

PREFIX = "paidup-probe"
PRICE = 1000
_MONTHLY: Parameters = {"pricing_model": "flat_fee", "price": PRICE, "period": 1, "period_unit": "month"}
_NO_CREDITS = {"metadata": '{"credits":0}'}


class _Price(msgspec.Struct):
    currency_code: Word


class _Row(msgspec.Struct):
    item_price: _Price


class ProbeSite:
    def __init__(self, chargebee: Chargebee) -> None:
        self.name = f"{PREFIX}-{secrets.token_hex(4)}"
        self._transport = chargebee.transport
        self._currency: dict[str, str] = {}
        # Collection and id. Noted before each request, because its reply may be lost.
        self._created: list[tuple[str, str]] = []

    @property
    def now(self) -> datetime:
        return self._transport.last_answered_at

    async def send(self, path: str, form: Parameters, key: str | None = None) -> Reply:
        headers = {
            "chargebee-idempotency-key": key or f"{PREFIX}-{uuid.uuid4()}",
            # Do not trigger the site's e-mails and webhooks.
            "chargebee-event-actions": "all-disabled",
        }
        return await self._transport.send("POST", path, form, headers)

    def body_of(self, reply: Reply) -> bytes:
        if failure := self._transport.failure_of(reply):
            raise failure
        return reply.body

    async def post(self, path: str, form: Parameters, key: str | None = None) -> bytes:
        return self.body_of(await self.send(path, form, key))

    async def refusal_of(self, path: str, form: Parameters, key: str | None = None) -> Rejected | None:
        try:
            await self.post(path, form, key)
        except Rejected as rejection:
            return rejection
        return None

    async def read(self, path: str) -> bytes:
        return self.body_of(await self._transport.send("GET", path))

    async def get(self, kind: type[R], resource_id: str) -> R:
        return read_wrapped(await self.read(path_of(kind.COLLECTION, resource_id)), kind)

    async def rows(self, collection: str, query: Parameters) -> list[msgspec.Raw]:
        body = await self.read(f"/{collection}?{urlencode(query)}")
        return decode(body, Listing, f"Chargebee's list of {collection}").list

    async def create_plan(self) -> None:
        # A site with several currencies needs one to be named, so use an existing price's.
        for row in await self.rows("item_prices", {"limit": 1}):
            self._currency = {
                "currency_code": decode(row, _Row, "Chargebee's price").item_price.currency_code
            }
        await self._create("item_families", self.name, {"name": self.name})
        await self._item(self.name, "plan")
        await self._price(self.price_id, self.name, _MONTHLY)

    async def top_up_price(self) -> str:
        return await self._item_with_price("top-up", "charge", {"pricing_model": "flat_fee", "price": PRICE})

    async def addon_price(self) -> str:
        return await self._item_with_price("addon", "addon", {**_MONTHLY, "pricing_model": "per_unit"})

    async def free_price(self) -> str:
        return await self._item_with_price("free", "plan", {**_MONTHLY, "price": 0})

    async def yearly_price(self) -> str:
        form = {**_MONTHLY, "price": 10 * PRICE, "period_unit": "year"}
        return await self._price(f"{self.name}-yearly", self.name, form)

    async def coupon(self) -> str:
        form: Parameters = {
            "name": self.name,
            "discount_type": "percentage",
            "discount_percentage": 25,
            "apply_on": "invoice_amount",
            "duration_type": "one_time",
        }
        await self._create("coupons", self.name, form, "create_for_items")
        return self.name

    async def _item_with_price(self, label: str, item_type: str, form: Parameters) -> str:
        name = f"{self.name}-{label}"
        await self._item(name, item_type)
        return await self._price(f"{name}-price", name, form)

    async def _item(self, item_id: str, item_type: str) -> None:
        form = {"name": item_id, "type": item_type, "item_family_id": self.name}
        hidden = {"enabled_for_checkout": "false", "enabled_in_portal": "false"}
        await self._create("items", item_id, {**form, **hidden, **_NO_CREDITS})

    async def _price(self, price_id: str, item_id: str, form: Parameters) -> str:
        fields = {"name": price_id, "item_id": item_id, **form, **_NO_CREDITS, **self._currency}
        await self._create("item_prices", price_id, fields)
        return price_id

    @property
    def price_id(self) -> str:
        return f"{self.name}-monthly"

    async def _create(self, collection: str, resource_id: str, form: Parameters, *action: str) -> None:
        """Does nothing for a record that an earlier experiment made."""
        if (collection, resource_id) in self._created:
            return
        self._created.append((collection, resource_id))
        try:
            await self.post(path_of(collection, *action), {"id": resource_id, **form})
        except Rejected:
            self._created.pop()
            raise

    async def customer(self, label: str) -> str:
        """Each experiment needs its own customer, or leftover credit would pay the next one's invoice."""
        form = {"first_name": "paidup probe", "last_name": "(safe to delete)", "auto_collection": "off"}
        await self._create("customers", f"{self.name}-{label}", form)
        return f"{self.name}-{label}"

    async def parked_subscription(self, customer_id: str) -> Subscription:
        form: Parameters = {
            "id": customer_id,
            "subscription_items[item_price_id][0]": self.price_id,
            "start_date": to_unix(self.now + timedelta(days=365)),
            "auto_collection": "off",
        }
        path = path_of("customers", customer_id, "subscription_for_items")
        return read_wrapped(await self.post(path, form), Subscription)

    async def invoice(self, label: str) -> Invoice:
        form: Parameters = {
            "customer_id": await self.customer(label),
            "auto_collection": "off",
            "charges[amount][0]": PRICE,
            "charges[description][0]": self.name,
            **self._currency,
        }
        return read_wrapped(await self.post("/invoices/create_for_charge_items_and_charges", form), Invoice)

    def payment(
        self, invoice: Invoice, reference: str = "a", *, in_part: bool = False, date: datetime | None = None
    ) -> tuple[str, Parameters]:
        """Return the request that the saga would send. `in_part` leaves room for a duplicate to show."""
        amount = (invoice.amount_due or 0) // (10 if in_part else 1)
        form = forms.payment(f"{invoice.customer_id}-{reference}", amount, invoice.currency_code, date)
        return path_of("invoices", invoice.id, "record_payment"), {
            **form,
            "comment": "Made by paidup's probe.",
        }

    async def clear(self) -> Result:
        left, is_answering = [], True
        for collection, resource_id in reversed(self._created):
            why: str | None = "not tried"
            try:
                why = await self._delete(collection, resource_id) if is_answering else why
            except PaidupError as error:
                why, is_answering = error_text(error), False
            if why:
                left.append(f"{collection}/{resource_id}: {why}")
        self._created.clear()
        if left:
            advice = "None of it gives credits. Delete it in Chargebee, in this order."
            return Result("clean-up", NOTE, "Left behind", advice, tuple(left))
        return Result("clean-up", OK, f"Deleted all that it made ({self.name}); its events remain")

    async def _delete(self, collection: str, resource_id: str) -> str | None:
        reply = await self.send(path_of(collection, resource_id, "delete"), {})
        code = read_error(reply.body)[0]
        if reply.status != 200:
            return (
                None if code == "resource_not_found" else f"Chargebee answered {reply.status} {code}".strip()
            )
        if collection == "item_prices" and read_wrapped(reply.body, ItemPrice).status == "archived":
            return "archived, as it is still in use"
        return None
