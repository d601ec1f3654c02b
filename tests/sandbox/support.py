"""Small tools that the sandbox's tests share."""

import json
from collections.abc import Awaitable, Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import pytest
from aiohttp import web
from yarl import URL

from paidup.devtools.sandbox import SandboxControl
from paidup.devtools.sandbox.control.client import SandboxError
from tests.support.waiting import eventually

Json = dict[str, Any]

DAY = 86_400
PAYMENT = {"transaction[payment_method]": "other"}
ORDER = {"orderId": "1", "customerId": "a", "amount": 1000, "currencyCode": "USD"}
VAULTING = {
    "paymentMethod": {
        "vaultOnSuccess": True,
        "paymentType": "FIRST_PAYMENT",
        "firstPaymentReason": "Recurring",
    }
}


@dataclass
class Answer:
    status: int
    headers: Mapping[str, str]
    text: str

    @property
    def json(self) -> Any:
        return json.loads(self.text)


@dataclass
class Http:
    """Plain HTTP to one provider, for what an SDK would hide."""

    session: aiohttp.ClientSession
    base_url: str
    headers: dict[str, str]

    async def get(self, path: str, params: Any = None, **options: Any) -> Answer:
        return await self.send("GET", path, params=params, **options)

    async def post(self, path: str, data: Any = None, **options: Any) -> Answer:
        return await self.send("POST", path, data=data, **options)

    async def send(self, method: str, path: str, headers: Json | None = None, **options: Any) -> Answer:
        url = URL(self.base_url + path, encoded=True)
        async with self.session.request(
            method, url, headers=self.headers | (headers or {}), **options
        ) as reply:
            return Answer(reply.status, reply.headers, await reply.text())


@dataclass
class Receiver:
    """A webhook endpoint that keeps what it is sent."""

    status: int = 200
    received: list[tuple[Mapping[str, str], bytes]] = field(default_factory=list)

    @property
    def bodies(self) -> list[Json]:
        return [json.loads(body) for _, body in self.received]

    async def handle(self, request: web.Request) -> web.Response:
        self.received.append((request.headers, await request.read()))
        return web.Response(status=self.status)


async def wait_for_count(read: Callable[[], Awaitable[list[Json]]], count: int) -> list[Json]:
    """Polls, because the state is behind HTTP and has no event to wait on."""

    async def enough() -> list[Json]:
        entries = await read()
        return entries if len(entries) >= count else []

    return await eventually(enough)


def items(*lines: str | tuple[str, int], prefix: str = "subscription_items") -> Json:
    """An order's parameters. Each line is a price's id, alone or with a quantity."""
    params: Json = {}
    for row, line in enumerate(lines):
        params[f"{prefix}[item_price_id][{row}]"] = line if isinstance(line, str) else line[0]
        if not isinstance(line, str):
            params[f"{prefix}[quantity][{row}]"] = line[1]
    return params


def amounts(document: Json) -> dict[str, int]:
    return {line["entity_id"]: line["amount"] for line in document["line_items"]}


def assert_as_estimated(invoice: Json, estimate: Json) -> None:
    def money(document: Json) -> object:
        names = ("entity_type", "entity_id", "quantity", "amount", "discount_amount", "tax_amount")
        totals = ("sub_total", "discounts", "taxes", "total", "credits_applied", "amount_paid", "amount_due")
        lines = [[line[name] for name in names] for line in document["line_items"]]
        return lines, [document.get(name) for name in totals]

    assert money(invoice) == money(estimate)


async def refusal(control: SandboxControl, path: str, params: Json) -> tuple[int, str, str | None]:
    """The status, code and parameter with which Chargebee refuses a POST."""
    with pytest.raises(SandboxError) as raised:
        await control.chargebee("POST", path, params)
    error = raised.value.provider_error
    assert error is not None
    return raised.value.status, error["api_error_code"], error.get("param")


async def read(control: SandboxControl, kind: str, resource_id: str) -> Json:
    resource: Json = (await control.chargebee("GET", f"/{kind}s/{resource_id}"))[kind]
    return resource


async def read_all(control: SandboxControl, kind: str) -> list[Json]:
    """Oldest first."""
    sort_field = "occurred_at" if kind == "event" else "date"
    page = await control.chargebee("GET", f"/{kind}s", {"limit": 100, "sort_by[asc]": sort_field})
    return [entry[kind] for entry in page["list"]]


async def act(control: SandboxControl, subscription: Json, action: str, **params: object) -> Json:
    return await control.chargebee("POST", f"/subscriptions/{subscription['id']}/{action}", params)


async def events_during(control: SandboxControl, work: Awaitable[object]) -> list[Json]:
    before = len(await read_all(control, "event"))
    await work
    return (await read_all(control, "event"))[before:]


def types_of(events: list[Json]) -> list[str]:
    return [event["event_type"] for event in events]


async def advance_to(control: SandboxControl, time: float) -> None:
    await control.advance_clock(time - await control.now() + 1)


async def paid_subscription(
    control: SandboxControl, customer_id: str = "a", price_id: str = "pro-USD", **options: Any
) -> tuple[Json, Json]:
    created = await control.create_subscription(customer_id, price_id, **options)
    return created["subscription"], (await pay(control, created["invoice"]))["invoice"]


async def pay(control: SandboxControl, invoice: Json, amount: int | None = None) -> Json:
    params = PAYMENT | {"transaction[amount]": amount}
    return await control.chargebee("POST", f"/invoices/{invoice['id']}/record_payment", params)
