"""What paidup costs in Chargebee requests."""

import asyncio
import re
from collections import Counter
from collections.abc import AsyncIterator, Awaitable, Callable
from functools import partial

import aiohttp

from benchmarks.figures import Row, expect
from benchmarks.plan import Plan
from benchmarks.rig import UNLIMITED_BUDGET, Rig, Server, wait_until
from benchmarks.traffic import TOKEN
from paidup.api.rpcs import SERVICE
from paidup.devtools.servers.processes import HOST

IDLE_TARGET = 20
_CREDITS = 100

Purchase = Callable[[Rig, Server, str], Awaitable[None]]


async def _top_up(rig: Rig, _: Server, user_id: str) -> None:
    invoice = await rig.control.create_invoice(user_id, "topup-USD")
    await rig.control.create_payment(invoice["id"], user_id, invoice["amount_due"])


async def _parked_plan(rig: Rig, _: Server, user_id: str) -> None:
    invoice = (await rig.control.create_subscription(user_id, "starter-USD", parked=True))["invoice"]
    await rig.control.create_payment(invoice["id"], user_id, invoice["amount_due"])


async def _check_out(price_id: str, rig: Rig, replica: Server, user_id: str) -> None:
    url = f"http://{HOST}:{replica.http_port}/{SERVICE}/CreateCheckout"
    order = {"userId": user_id, "itemPriceId": price_id, "idempotencyKey": "first"}
    headers = {"Authorization": f"Bearer {TOKEN}"}
    async with aiohttp.request("POST", url, json=order, headers=headers, raise_for_status=True) as response:
        await rig.control.pay_client_session((await response.json())["clientToken"])


async def _renew(rig: Rig, _: Server, user_id: str) -> None:
    await rig.control.renew_now(
        await rig.sql.fetchval("SELECT id FROM checkouts WHERE user_id = $1", user_id)
    )


# What is bought, by whom, and the target.
_PURCHASES: list[tuple[str, Purchase, str, int | None]] = [
    ("Chargebee requests for a payment", _top_up, "payer", 2),
    ("... with activation", _parked_plan, "starter", 4),
    ("... for a top-up through checkout", partial(_check_out, "topup-USD"), "shopper", 5),
    ("... for a plan through checkout", partial(_check_out, "starter-USD"), "subscriber", 5),
    ("... for a renewal that paidup charges", _renew, "subscriber", None),
]


async def measure_payments(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    replica = await rig.replica(
        **UNLIMITED_BUDGET,
        PAIDUP_POLL_INTERVAL_SECONDS="0.2",
        PAIDUP_SWEEP_INTERVAL_SECONDS="1",
        PAIDUP_RENEWALS="true",
    )
    await rig.control.configure(webhook_url=replica.webhook_url)
    await _come_to_rest(rig, 0)
    for number, (name, buy, buyer, target) in enumerate(_PURCHASES, 1):
        await rig.control.clear_requests()
        for customer in range(plan.counted_payments):
            await buy(rig, replica, f"{buyer}-{customer}")
        await _come_to_rest(rig, number * plan.counted_payments)
        # The poller and the sweeps ask whether or not anyone pays, so theirs belong to the idle minute.
        requests = await _requests(rig)
        for listing in ("/events", "/invoices", "/subscriptions"):
            del requests[f"GET {listing}"]
        at_primer = Counter((it["method"], it["path"]) for it in await rig.control.requests("primer"))
        del at_primer["GET", "/payments"]
        each = requests.total() / plan.counted_payments
        details = [
            str(dict(requests)),
            f"to Primer, lists apart: {at_primer.total() / plan.counted_payments:g}",
        ]
        verdict = {"target": f"≤ {target}", "is_met": each <= target} if target else {}
        yield Row(name, f"{each:g}", details=details, **verdict)


async def measure_idling(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    await asyncio.gather(*(rig.replica(PAIDUP_RENEWALS="true") for _ in range(plan.idle_replicas)))
    await wait_until("the first jobs", lambda: _is_idle(rig))
    await rig.control.clear_requests()
    await asyncio.sleep(plan.idle_seconds)
    requests = await _requests(rig)
    each = requests.total() * 60 / plan.idle_seconds
    name = f"Chargebee requests in an idle minute, {plan.idle_replicas} replicas"
    yield Row(
        name,
        f"{each:g}",
        target=f"≤ {IDLE_TARGET}",
        is_met=each <= IDLE_TARGET,
        details=[str(dict(requests))],
    )


async def _requests(rig: Rig) -> Counter[str]:
    """By method and collection. A request that names one resource ends in a slash."""
    made = await rig.control.requests("chargebee")
    return Counter(f"{it['method']} {re.sub('(?<=.)/.*', '/', it['path'])}" for it in made)


async def _come_to_rest(rig: Rig, payments: int) -> None:
    """Waits for the payments, and then for the events that echo them to be read and applied."""
    completed = "SELECT count(*) >= $1 FROM payments WHERE state = 'completed'"
    await wait_until("the payments", lambda: rig.sql.fetchval(completed, payments))
    for _ in range(2):  # A pass that ends now may have begun before.
        now = await rig.sql.fetchval("SELECT now()")
        await wait_until("the poller", partial(rig.sql.fetchval, "SELECT synced_at > $1 FROM poller", now))
    await wait_until("the events", lambda: _is_idle(rig))
    expect(
        "credits",
        await rig.sql.fetchval("SELECT coalesce(sum(balance), 0) FROM wallets"),
        payments * _CREDITS,
    )


async def _is_idle(rig: Rig) -> bool:
    query = """SELECT (SELECT synced_at FROM poller) IS NOT NULL AND NOT EXISTS (
                   SELECT FROM jobs
                   WHERE state = 'running' OR state = 'waiting' AND (subject <> '' OR run_at <= now()))"""
    return bool(await rig.sql.fetchval(query))
