"""Whether ten times the ledger, the wallets, one wallet's lots or the backlog slows a call or takes memory.

Each size has its own database and replica.
"""

import asyncio
import itertools
import time
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from statistics import median

import asyncpg

from benchmarks import seeding, traffic
from benchmarks.figures import Row, alternate, expect, percentiles, ratio_of_neighbours, with_spread
from benchmarks.holding import HoldingWire
from benchmarks.load import keep_busy
from benchmarks.plan import Plan
from benchmarks.rig import UNLIMITED_BUDGET, Rig, Server, megabytes, wait_until
from benchmarks.traffic import BUSY_USER, Traffic
from paidup.infra import migrations
from paidup.infra.settings import DatabaseSettings
from paidup.jobs.kinds import Queue
from paidup.wallet import repository as wallets
from paidup.wallet.repository import Earning

TARGET = 1.2
MEMORY_TARGET = 1.1


@dataclass(frozen=True)
class Side:
    size: int
    url: str
    sql: asyncpg.Connection
    replica: Server


# Works on a side for some seconds, and returns how long each call took.
Turn = Callable[[Side, float], Awaitable[list[float]]]


async def measure_ledger(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    sides = await _sides(rig, plan.small_ledger, lambda sql, size: seeding.seed(sql, plan.wallets, size))
    anyone = traffic.any_of(plan.wallets)
    turns = {
        "read": _calling(traffic.reads(anyone)),
        "read of the busy wallet": _calling(traffic.reads(traffic.the_busy_user)),
        "spend": _calling(traffic.spends(anyone)),
        "spend from the busy wallet": _calling(traffic.spends(traffic.the_busy_user)),
    }
    for name, turn in turns.items():
        yield await _compare(f"Ten times the ledger: {name}", plan, sides, turn)
    yield _memory("Ten times the ledger", sides)
    size = "SELECT pg_total_relation_size('ledger_entries') / count(*) FROM ledger_entries"
    yield Row("Bytes for a ledger entry, with its indexes", str(await sides[0].sql.fetchval(size)))


async def measure_wallets(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    sides = await _sides(rig, plan.few_wallets, lambda sql, size: seeding.seed(sql, size, 3 * size))
    users = {side.size: traffic.any_of(side.size) for side in sides}

    def of_anyone(sent: Callable[[traffic.Users], Traffic]) -> Turn:
        return lambda side, seconds: _calling(sent(users[side.size]))(side, seconds)

    for name, turn in {"read": of_anyone(traffic.reads), "spend": of_anyone(traffic.spends)}.items():
        yield await _compare(f"Ten times the wallets: {name}", plan, sides, turn)
    yield _memory("Ten times the wallets", sides)
    # Here, as this ledger is the longest.
    yield await _archive_under_load(plan, sides[0], traffic.spends(users[sides[0].size]))


async def measure_lots(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    async def fill(sql: asyncpg.Connection, size: int) -> None:
        await seeding.seed(sql, plan.wallets, plan.small_ledger)
        await seeding.add_lots(sql, size)

    sides = await _sides(rig, plan.few_lots, fill)
    turns = {
        "read": _calling(traffic.reads(traffic.the_busy_user)),
        "spend": _calling(traffic.spends(traffic.the_busy_user)),
        "hold and capture": _calling(Traffic(HoldingWire, traffic.the_busy_user)),
        "posting a purchase": partial(_post, 100),
        "posting a refund of spent credits": partial(_post, -100),
    }
    for name, turn in turns.items():
        yield await _compare(f"Ten times the lots in one wallet: {name}", plan, sides, turn)
    yield _memory("Ten times the lots in one wallet", sides)


async def measure_backlog(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    async def fill(sql: asyncpg.Connection, size: int) -> None:
        await seeding.seed(sql, plan.wallets, plan.small_ledger)
        await sql.execute(
            "UPDATE queues SET paused = true WHERE name = ANY($1)", [Queue.EVENTS, Queue.PAYMENTS]
        )
        await seeding.add_backlog(sql, size)

    sides = await _sides(rig, plan.small_backlog, fill)
    anyone = traffic.any_of(plan.wallets)
    for name, sent in (("read", traffic.reads), ("spend", traffic.spends), ("webhook", traffic.webhooks)):
        yield await _compare(f"Ten times the backlog: {name}", plan, sides, _calling(sent(anyone)))
    yield await _work_off(plan, sides)
    yield _memory("Ten times the backlog", sides)


async def _sides(
    rig: Rig, small: int, fill: Callable[[asyncpg.Connection, int], Awaitable[None]]
) -> list[Side]:
    """The large one first. The replicas start last, so that they are of one age."""
    databases = {size: await rig.new_database() for size in (10 * small, small)}
    await asyncio.gather(*(fill(sql, size) for size, (_, sql) in databases.items()))
    sides = [
        Side(size, url, sql, await rig.replica(PAIDUP_DATABASE_URL=url, **UNLIMITED_BUDGET))
        for size, (url, sql) in databases.items()
    ]
    for side in sides:  # A first start writes the low-balance threshold into every wallet.
        await wait_until("the threshold", partial(side.sql.fetchval, "SELECT is_applied FROM low_balance"))
        await seeding.tidy(side.sql)
    return sides


def _calling(sent: Traffic) -> Turn:
    """One caller, so that what is timed is the call and not the queue."""

    async def turn(side: Side, seconds: float) -> list[float]:
        return (await keep_busy(side.replica, sent, 1, seconds)).served

    return turn


async def _post(credits: int, side: Side, seconds: float) -> list[float]:
    """The wallet's part in applying an invoice. It is rolled back, so that the lots stay as many."""
    times: list[float] = []
    while sum(times) < seconds:
        invoice_id, began = uuid.uuid4().hex, time.perf_counter()
        await side.sql.execute("BEGIN")
        await wallets.lock(side.sql, BUSY_USER)
        earnings = {(invoice_id, "line"): Earning(credits)}
        posted = await wallets.settle(
            side.sql, BUSY_USER, "invoice", [invoice_id], earnings, datetime.now(UTC)
        )
        await side.sql.execute("ROLLBACK")
        times.append(time.perf_counter() - began)
        expect("a posting", posted, True)
    return times


async def _compare(name: str, plan: Plan, sides: Sequence[Side], turn: Turn) -> Row:
    await alternate(1, *(partial(turn, side, plan.round_seconds / 10) for side in sides))  # To warm up.
    turns = (partial(turn, side, plan.short_round_seconds) for side in sides)
    results = await alternate(plan.short_rounds, *turns)
    details = [
        f"{side.size:,}: {percentiles([call for calls in rounds for call in calls], 2)}"
        for side, rounds in zip(sides, results, strict=True)
    ]
    large, small = ([1000 * median(calls) for calls in rounds] for rounds in results)
    return _row(f"{name}, p50 in ms", large, small, ratio_of_neighbours(large, small), details)


def _row(name: str, large: list[float], small: list[float], ratio: float, details: list[str]) -> Row:
    return Row(
        name, with_spread(large, 2), with_spread(small, 2), ratio, f"≤ {TARGET}", ratio <= TARGET, details
    )


def _memory(name: str, sides: Sequence[Side]) -> Row:
    large, small = (megabytes(side.replica.pid, peak=True) for side in sides)
    figures = (f"{large:.0f}", f"{small:.0f}", large / small)
    return Row(f"{name}: peak memory in MB", *figures, f"≤ {MEMORY_TARGET}", large / small <= MEMORY_TARGET)


async def _work_off(plan: Plan, sides: Sequence[Side]) -> Row:
    """Both replicas do the same number of jobs at once. They can end in bursts, so totals are compared."""
    rounds = plan.rounds
    step = max(1, plan.small_backlog // 20 // (rounds + 2))

    async def times(side: Side) -> list[float]:
        async def is_done(number: int) -> bool:
            query = "SELECT applied_at IS NOT NULL FROM chargebee_events WHERE id = $1"
            return bool(await side.sql.fetchval(query, f"backlog-{number}"))

        await side.sql.execute("UPDATE queues SET paused = false WHERE name = $1", Queue.EVENTS)
        await wait_until("the backlog", partial(is_done, step * (rounds + 2)))
        stamps = await side.sql.fetch(
            "SELECT applied_at FROM chargebee_events WHERE applied_at IS NOT NULL ORDER BY 1 LIMIT $1",
            step * (rounds + 1) + 1,
        )
        marks = [row[0].timestamp() for row in stamps[step::step]]
        return [1000 * max(end - start, 1e-6) / step for start, end in itertools.pairwise(marks)]

    large, small = await asyncio.gather(*map(times, sides))
    return _row(
        "Ten times the backlog: working it off, ms for a job", large, small, sum(large) / sum(small), []
    )


async def _archive_under_load(plan: Plan, side: Side, sent: Traffic) -> Row:
    count, settings = "SELECT count(*) FROM ledger_entries", DatabaseSettings(PAIDUP_DATABASE_URL=side.url)
    entries = await side.sql.fetchval(count)
    spent, seconds = 0, plan.round_seconds / 2

    async def longest_spend() -> float:
        nonlocal spent
        served = (await keep_busy(side.replica, sent, plan.callers, seconds)).served
        spent += len(served)
        return 1000 * max(served)

    async def while_archiving() -> float:
        spending = asyncio.create_task(longest_spend())
        await asyncio.sleep(seconds / 3)
        await migrations.archive_ledger(settings, 0)
        return await spending

    await longest_spend()  # To warm up.
    archiving, usual = await alternate(plan.rounds, while_archiving, longest_spend)
    expect("entries", await side.sql.fetchval(count), entries + spent)
    name = f"The longest spend while {entries:,} entries are archived, beside other times, in ms"
    return Row(name, with_spread(archiving), with_spread(usual), median(archiving) / median(usual))
