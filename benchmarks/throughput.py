"""Reads, spends and webhooks a second."""

import os
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack
from dataclasses import dataclass
from functools import partial
from statistics import median

from benchmarks import bare, conditions, traffic
from benchmarks.figures import Row, alternate, expect, percentiles, ratio_of_neighbours, with_spread
from benchmarks.load import Answers, keep_busy
from benchmarks.plan import Plan
from benchmarks.rig import Rig, Server, cpu_seconds, wait_until
from benchmarks.seeding import seed
from benchmarks.traffic import Traffic

LONE_TARGET = 1.1


@dataclass(frozen=True)
class Contest:
    name: str
    traffic: Traffic
    target: float
    # Where paidup and the baseline must each gain a row for each call.
    tables: tuple[str | None, str | None] = (None, None)


@dataclass(frozen=True)
class Round:
    answers: Answers
    # Microseconds for each call: in the server, in Postgres, and in sending the load.
    cpu: tuple[float, ...]


async def measure(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    await seed(rig.sql, plan.wallets, plan.small_ledger)
    await rig.sql.execute(bare.SCHEMA)
    await rig.pause("payments")  # The baseline only stores a webhook, too.
    anyone, entries = traffic.any_of(plan.wallets), ("ledger_entries", "bare_entries")
    replica = await rig.replica()
    await conditions.commits_are_durable(rig)
    await conditions.callers_are_checked(replica)
    async with AsyncExitStack() as stack:
        baselines = {
            size: await stack.enter_async_context(rig.baseline(size)) for size in plan.baseline_pool_sizes
        }
        for contest in (
            Contest("GetCurrentUsage a second", traffic.reads(anyone), 1.5),
            Contest("GetCurrentUsage a second, by Connect", traffic.connect_reads(anyone), 1.5),
            Contest("SpendCredits a second, many wallets", traffic.spends(anyone), 0.8, entries),
            Contest("SpendCredits a second, one wallet", traffic.spends(traffic.the_busy_user), 0.8, entries),
            Contest("Webhooks a second", traffic.webhooks(anyone), 1.0, ("webhook_events", "bare_webhooks")),
        ):
            async for row in _hold(contest, rig, plan, replica, baselines):
                yield row
    await conditions.webhooks_were_logged_and_counted(rig, replica)


async def _hold(
    contest: Contest, rig: Rig, plan: Plan, replica: Server, baselines: dict[int, Server]
) -> AsyncIterator[Row]:
    async def trial(server: Server) -> float:
        return (await keep_busy(server, contest.traffic, plan.callers, plan.round_seconds / 6)).rate

    await trial(replica)
    trials = await alternate(min(2, plan.rounds), *(partial(trial, it) for it in baselines.values()))
    _, pool_size = max(zip(map(max, trials), baselines, strict=True))
    servers = (replica, baselines[pool_size])
    sides = await alternate(
        plan.rounds,
        *(
            partial(_round, rig, plan, contest.traffic, *it)
            for it in zip(servers, contest.tables, strict=True)
        ),
    )
    ours, theirs = ([it.answers.rate for it in rounds] for rounds in sides)
    ratio = median(ours) / median(theirs)
    details = []
    for name, rounds in zip(("paidup", f"baseline, pool of {pool_size}"), sides, strict=True):
        in_server, in_postgres, in_load = map(median, zip(*(it.cpu for it in rounds), strict=True))
        details += [
            f"{name}: {percentiles([call for it in rounds for call in it.answers.served])}; "
            f"CPU a call {in_server:.0f} µs, Postgres {in_postgres:.0f}, load {in_load:.0f}"
        ]
    target = f"≥ {contest.target}"
    yield Row(
        contest.name, with_spread(ours), with_spread(theirs), ratio, target, ratio >= contest.target, details
    )
    turns = (partial(keep_busy, server, contest.traffic, 1, plan.short_round_seconds) for server in servers)
    ours, theirs = (
        [1000 * median(it.served) for it in side] for side in await alternate(plan.short_rounds, *turns)
    )
    ratio, name = ratio_of_neighbours(ours, theirs), contest.name.replace(" a second", "")
    figures = (with_spread(ours, 2), with_spread(theirs, 2), ratio)
    yield Row(f"{name}: a lone caller's p50 in ms", *figures, f"≤ {LONE_TARGET}", ratio <= LONE_TARGET)


async def measure_workers(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    """A worker for each core, beside one alone. Postgres and the load use the same cores."""
    await seed(rig.sql, plan.wallets, plan.small_ledger)
    count, anyone = os.cpu_count() or 1, traffic.any_of(plan.wallets)
    replicas = (await rig.replica(PAIDUP_WORKERS=str(count)), await rig.replica())

    async def all_are_serving() -> bool:
        return replicas[0].log.read_text().count('"event": "serving"') == count

    await wait_until("every worker", all_are_serving)
    for name, sent in (("GetCurrentUsage", traffic.reads(anyone)), ("SpendCredits", traffic.spends(anyone))):
        turns = (partial(keep_busy, it, sent, 2 * plan.callers, plan.round_seconds) for it in replicas)
        several, one = ([it.rate for it in side] for side in await alternate(plan.rounds, *turns))
        figures = (with_spread(several), with_spread(one), median(several) / median(one))
        yield Row(f"{name} a second with {count} workers, beside one", *figures)


async def _round(rig: Rig, plan: Plan, sent: Traffic, server: Server, table: str | None) -> Round:
    def cpu() -> tuple[float, ...]:
        return cpu_seconds(server.pid), cpu_seconds(rig.postgres_pid), time.process_time()

    last_id = table and await rig.sql.fetchval(f"SELECT coalesce(max(id), 0) FROM {table}")
    before = cpu()
    answers = await keep_busy(server, sent, plan.callers, plan.round_seconds)
    used = [end - start for start, end in zip(before, cpu(), strict=True)]
    conditions.load_had_time_to_spare(used[-1], answers.seconds)
    if table:
        stored = await rig.sql.fetchval(f"SELECT count(*) FROM {table} WHERE id > $1", last_id)
        expect(f"new rows in {table}", stored, len(answers.served))
    return Round(answers, tuple(1e6 * seconds / len(answers.served) for seconds in used))
