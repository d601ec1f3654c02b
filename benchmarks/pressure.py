"""A replica's memory under load, and what it does with more load than it can serve."""

import asyncio
import resource
from collections import defaultdict
from collections.abc import AsyncIterator
from statistics import median

from benchmarks import crediting, traffic
from benchmarks.figures import Row, WrongResult, percentile, percentiles, with_spread
from benchmarks.load import keep_busy, send_at_rate
from benchmarks.plan import Plan
from benchmarks.rig import UNLIMITED_BUDGET, Rig, Server, megabytes
from benchmarks.seeding import seed
from benchmarks.traffic import Traffic
from benchmarks.wires import OK

TARGET_MEGABYTES = 200
# Over the last two thirds of the run.
FLAT_MEGABYTES = 2
_SAMPLES = 12

OVERLOADS = (2, 10)
SERVED_SHARE = 0.9
REFUSAL_SECONDS = 1
PAYMENT_SECONDS = 5
_LONGEST_FLOOD_SECONDS = 60
# RESOURCE_EXHAUSTED, and its HTTP status.
_PROPER_REFUSALS = {"gRPC status 8", "HTTP 429"}


async def _loaded_replica(rig: Rig, plan: Plan) -> Server:
    await seed(rig.sql, plan.wallets, plan.small_ledger)
    return await rig.replica(**UNLIMITED_BUDGET)


async def measure_memory(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    replica, anyone = await _loaded_replica(rig, plan), traffic.any_of(plan.wallets)
    mix = (traffic.reads(anyone), traffic.spends(anyone), traffic.webhooks(anyone))
    samples, calls = [], 0
    for _ in range(_SAMPLES):
        turns = (keep_busy(replica, sent, plan.callers, plan.memory_seconds / _SAMPLES) for sent in mix)
        calls += sum(len(answers.served) for answers in await asyncio.gather(*turns))
        samples.append(megabytes(replica.pid))
    peak, growth = megabytes(replica.pid, peak=True), samples[-1] - samples[_SAMPLES // 3]
    yield Row(
        "A replica's memory under load, MB",
        f"{peak:.0f}, {growth:+.1f} once warm",
        target=f"≤ {TARGET_MEGABYTES}, ≤ +{FLAT_MEGABYTES}",
        is_met=peak <= TARGET_MEGABYTES and growth <= FLAT_MEGABYTES,
        details=[f"{calls:,} calls; MB along the way: {' '.join(f'{it:.0f}' for it in samples)}"],
    )


async def measure_overload(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    replica, anyone = await _loaded_replica(rig, plan), traffic.any_of(plan.wallets)
    await rig.control.configure(webhook_url=replica.webhook_url)
    # Over HTTP, each call that is under way needs a connection. This is enough to pass the replica's limit.
    connections = 100 * plan.callers
    for name, sent, most_at_once in (
        ("spends by gRPC", traffic.spends(anyone), 1000 * plan.callers),
        ("spends by Connect", traffic.connect_spends(anyone), connections),
    ):
        for times in OVERLOADS:
            yield await _overload(rig, plan, replica, name, sent, "ledger_entries", most_at_once, times)
        yield await _payments_during_overload(rig, plan, replica, name, sent, most_at_once)
    await rig.pause("payments")  # Primer knows none of the payments that these webhooks name.
    for times in OVERLOADS:
        sent = traffic.webhooks(anyone)
        yield await _overload(rig, plan, replica, "webhooks", sent, "webhook_events", connections, times)


async def _payments_during_overload(
    rig: Rig, plan: Plan, replica: Server, name: str, sent: Traffic, most_at_once: int
) -> Row:
    seconds: list[float] = []

    async def pay() -> None:
        await asyncio.sleep(plan.overload_seconds / 3)  # The queues fill meanwhile.
        for _ in range(plan.rounds):
            seconds.extend(await crediting.through_paidup(rig, replica, plan.counted_payments))

    capacity = (await keep_busy(replica, sent, plan.callers, plan.round_seconds / 2)).rate
    await send_at_rate(replica, sent, max(OVERLOADS) * capacity, _LONGEST_FLOOD_SECONDS, most_at_once, pay)
    return Row(
        f"Webhook to credits while offered {max(OVERLOADS)} times its capacity of {name}, seconds",
        with_spread(seconds, 1),
        target=f"≤ {PAYMENT_SECONDS} for each of {len(seconds)}",
        is_met=max(seconds) <= PAYMENT_SECONDS,
    )


async def _overload(
    rig: Rig, plan: Plan, replica: Server, name: str, sent: Traffic, table: str, most_at_once: int, times: int
) -> Row:
    count = f"SELECT count(*) FROM {table}"
    capacities, rounds = [], []
    for _ in range(min(plan.rounds, 3)):
        capacities.append((await keep_busy(replica, sent, plan.callers, plan.round_seconds / 2)).rate)
        before = await rig.sql.fetchval(count)
        answers = await send_at_rate(
            replica, sent, times * median(capacities), plan.overload_seconds, most_at_once
        )
        stored = await rig.sql.fetchval(count) - before
        # A call that timed out may have been stored all the same.
        if not 0 <= stored - len(answers.served) <= sum(answers.failures.values()):
            raise WrongResult(
                f"{stored} new rows in {table}, for {len(answers.served)} calls that were served"
            )
        rounds.append(answers)

    latencies: dict[str, list[float]] = defaultdict(list)
    for outcome, calls in (each for it in rounds for each in it.latencies.items()):
        latencies[outcome] += calls
    refused = latencies.keys() - {OK}
    refusals = [call for outcome in refused for call in latencies[outcome]]
    served, peak = [it.rate for it in rounds], megabytes(replica.pid, peak=True)
    share = median(served) / median(capacities)
    sent_rate = sum(map(len, latencies.values())) / sum(it.seconds for it in rounds)
    details = [
        f"{sent_rate:,.0f} a second could be sent; peak {peak:.0f} MB",
        *(f"{outcome}: {len(calls):,}, {percentiles(calls, 0)}" for outcome, calls in latencies.items()),
    ]
    is_met = (
        share >= SERVED_SHARE
        # Or calls waited in the sender, for want of a connection or of CPU, and were never refused.
        and sent_rate >= SERVED_SHARE * times * median(capacities)
        and refused <= _PROPER_REFUSALS
        and percentile(refusals or [0], 0.99) <= REFUSAL_SECONDS
        and peak <= TARGET_MEGABYTES
    )
    return Row(
        f"Offered {times} times its capacity of {name}: served a second, beside that capacity",
        with_spread(served),
        with_spread(capacities),
        share,
        f"≥ {SERVED_SHARE}, the rest refused within {REFUSAL_SECONDS} s as RESOURCE_EXHAUSTED or 429",
        is_met,
        details,
    )
