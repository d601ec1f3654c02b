"""From a payment's webhook to its credits, with providers that take their time."""

import asyncio
import itertools
import json
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime
from statistics import median
from typing import Any

import aiohttp

from benchmarks.figures import Row, alternate, expect, percentile, percentiles, with_spread
from benchmarks.plan import Plan
from benchmarks.rig import UNLIMITED_BUDGET, Rig, Server, cpu_seconds, wait_until
from paidup.providers.chargebee import forms

PAYMENTS_A_SECOND = 20
PROVIDER_SECONDS = 0.05
TARGET = 1.5
_PRICE, _CREDITS = 1000, 100


async def measure(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    # The baseline has a site of its own, or paidup would be crediting its payments too.
    async with rig.another() as other, aiohttp.ClientSession() as session:
        replica = await rig.replica(**UNLIMITED_BUDGET)
        await rig.control.configure(webhook_url=replica.webhook_url)
        for site, provider in itertools.product((rig, other), ("chargebee", "primer")):
            await site.control.add_fault(provider, "latency", times=None, seconds=PROVIDER_SECONDS)
        await through_paidup(rig, replica, max(1, plan.payments_in_a_round // 8))
        before = await _used(rig, replica)
        sides = await alternate(
            plan.rounds,
            lambda: through_paidup(rig, replica, plan.payments_in_a_round),
            lambda: _providers_alone(other, session, plan.payments_in_a_round),
        )
        payments = plan.rounds * plan.payments_in_a_round
        used = [
            (end - start) / payments for start, end in zip(before, await _used(rig, replica), strict=True)
        ]
    ours, theirs = ([1000 * percentile(seconds, 0.99) for seconds in rounds] for rounds in sides)
    ratio = median(ours) / median(theirs)
    details = [
        f"{name}, all rounds together: {percentiles([each for seconds in rounds for each in seconds], 0)}"
        for name, rounds in zip(("paidup", "baseline"), sides, strict=True)
    ]
    details.append(
        "for a payment and its echo: CPU {:.1f} ms, Postgres {:.1f}; {:.1f} kB stored".format(*used)
    )
    figures = (with_spread(ours), with_spread(theirs), ratio)
    yield Row("Webhook to credits, p99 in ms", *figures, f"≤ {TARGET}", ratio <= TARGET, details)


async def _used(rig: Rig, replica: Server) -> tuple[float, ...]:
    stored = await rig.sql.fetchval("SELECT pg_database_size(current_database())")
    return 1000 * cpu_seconds(replica.pid), 1000 * cpu_seconds(rig.postgres_pid), stored / 1000


async def _paced(rig: Rig, count: int, pay: Callable[[dict[str, Any]], Awaitable[Any]]) -> list[Any]:
    """Raises and pays that many new customers' invoices, at a steady rate whatever becomes of them."""

    async def in_turn(number: int) -> Any:
        await asyncio.sleep(number / PAYMENTS_A_SECOND)
        return await pay(await rig.control.create_invoice(f"user-{time.time_ns()}", "topup-USD"))

    return await asyncio.gather(*map(in_turn, range(count)))


async def through_paidup(rig: Rig, replica: Server, count: int) -> list[float]:
    """From just before Primer is told to settle, to the line logged once the credits have committed."""

    async def pay(invoice: dict[str, Any]) -> tuple[str, float]:
        began = time.time()
        return (await rig.control.create_payment(invoice["id"], invoice["customer_id"], _PRICE))["id"], began

    def logged_at() -> dict[str, float]:
        whole = replica.log.read_text().split("\n")[:-1]
        lines = [json.loads(it) for it in whole if '"payment_recorded"' in it]
        return {line["payment_id"]: datetime.fromisoformat(line["timestamp"]).timestamp() for line in lines}

    async def are_completed() -> bool:
        """And logged, which follows the commit."""
        query = "SELECT count(*) FROM payments WHERE id = ANY($1) AND state = 'completed'"
        return (
            bool(await rig.sql.fetchval(query, list(began)) == count) and began.keys() <= logged_at().keys()
        )

    began = dict(await _paced(rig, count, pay))
    await wait_until("the payments", are_completed)
    granted = await rig.sql.fetchval(
        "SELECT sum(credits) FROM ledger_entries WHERE payment_id = ANY($1)", list(began)
    )
    expect("credits granted", granted, count * _CREDITS)
    ended = logged_at()
    return [ended[payment_id] - began_at for payment_id, began_at in began.items()]


async def _providers_alone(rig: Rig, session: aiohttp.ClientSession, count: int) -> list[float]:
    """The three requests that no payment can do without, one after another."""
    site = rig.sandbox
    primer = {"X-Api-Key": site.primer_api_key, "X-Api-Version": "2.4"}
    chargebee = rig.chargebee_headers()

    async def pay(invoice: dict[str, Any]) -> float:
        payment = await rig.control.create_payment(invoice["id"], invoice["customer_id"], _PRICE)
        address, began = f"{site.chargebee_url}/invoices/{invoice['id']}", time.perf_counter()
        for method, url, headers, form in (
            ("GET", f"{site.primer_url}/payments/{payment['id']}", primer, None),
            ("GET", address, chargebee, None),
            (
                "POST",
                f"{address}/record_payment",
                chargebee,
                forms.payment(payment["id"], _PRICE, "USD", None),
            ),
        ):
            async with session.request(
                method, url, headers=headers, data=form, raise_for_status=True
            ) as response:
                await response.read()
        return time.perf_counter() - began

    return await _paced(rig, count, pay)
