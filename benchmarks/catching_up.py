"""The poller, with a long backlog of events."""

import asyncio
import os
import time
from collections.abc import AsyncIterator
from statistics import median
from unittest import mock

import aiohttp
import msgspec

from benchmarks.figures import Row, alternate, expect, with_spread
from benchmarks.plan import Plan
from benchmarks.rig import UNLIMITED_BUDGET, Rig, cpu_seconds
from paidup.app import App
from paidup.devtools.demo.replica import only
from paidup.infra.settings import Settings, load
from paidup.invoices import cursor
from paidup.providers.chargebee.client import PAGE_SIZE

TARGET = 0.5
_MOST_ROUNDS = 3
_PURCHASES_AT_ONCE = 2000


async def measure(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    with mock.patch.dict(os.environ, only(rig.variables() | UNLIMITED_BUDGET), clear=True):
        settings = load(Settings)
    async with App(settings) as app, aiohttp.ClientSession(headers=rig.chargebee_headers()) as session:
        await app.prepare()
        events, invoices = await _make_events(rig, session, plan.events)

        async def poll() -> float:
            await rig.sql.execute(
                "TRUNCATE chargebee_events, jobs; UPDATE poller SET head_cursor = read_from"
            )
            term, began = await cursor.begin_term(app.database), time.perf_counter()
            await app.poller.head_pass(term)
            rate = events / (time.perf_counter() - began)
            paid = await rig.sql.fetchval("SELECT count(DISTINCT paid_invoice_id) FROM chargebee_events")
            expect("paid invoices among the stored events", paid, invoices)
            return rate

        async def only_read() -> float:
            began = time.perf_counter()
            expect("events", await _count_events(rig, session), events)
            return events / (time.perf_counter() - began)

        ours, theirs = await alternate(min(plan.rounds, _MOST_ROUNDS), poll, only_read)
    ratio = median(ours) / median(theirs)
    stored = await rig.sql.fetchval("SELECT count(*) FROM chargebee_events")
    details = [f"{events:,} events, of which {stored:,} concern paidup and are stored, each with a job"]
    figures = (with_spread(ours), with_spread(theirs), ratio)
    yield Row("Poller catching up, events a second", *figures, f"≥ {TARGET}", ratio >= TARGET, details)
    yield await _apply(rig, plan)


async def _make_events(rig: Rig, session: aiohttp.ClientSession, wanted: int) -> tuple[int, int]:
    """At least as many as wanted. Also returns how many purchases that took."""
    customers, purchases = max(1, wanted // 100), 0
    events = await _count_events(rig, session)
    while events < wanted:
        per_purchase = events / purchases if purchases else wanted / customers
        more = int((wanted - events) / per_purchase) + 1
        for made in range(0, more, _PURCHASES_AT_ONCE):
            await rig.control.create_purchases("topup-USD", min(_PURCHASES_AT_ONCE, more - made), customers)
        events, purchases = await _count_events(rig, session), purchases + more
    return events, purchases


async def _count_events(rig: Rig, session: aiohttp.ClientSession) -> int:
    query = {"limit": PAGE_SIZE, "sort_by[asc]": "occurred_at", "occurred_at[after]": 0}
    count = 0
    while True:
        async with session.get(f"{rig.sandbox.chargebee_url}/events", params=query) as response:
            page = msgspec.json.decode(await response.read())
        count += len(page["list"])
        if "next_offset" not in page:
            return count
        query["offset"] = page["next_offset"]


async def _apply(rig: Rig, plan: Plan) -> Row:
    """Storing an event is the lesser half, so this samples how fast one replica then applies them."""
    await rig.sql.execute("ANALYZE")
    await rig.pause("background")
    replica = await rig.replica(**UNLIMITED_BUDGET)

    async def progress() -> tuple[float, ...]:
        applied = await rig.sql.fetchval("SELECT count(*) FROM chargebee_events WHERE applied_at IS NOT NULL")
        return applied, time.perf_counter(), cpu_seconds(replica.pid), cpu_seconds(rig.postgres_pid)

    before = await progress()
    await asyncio.sleep(2 * plan.round_seconds)
    applied, seconds, in_server, in_postgres = (b - a for a, b in zip(before, await progress(), strict=True))
    each = 1e6 / max(1, applied)
    details = [f"CPU an event {in_server * each:.0f} µs, Postgres {in_postgres * each:.0f}"]
    return Row("... and applying them, a second", f"{applied / seconds:,.0f}", details=details)
