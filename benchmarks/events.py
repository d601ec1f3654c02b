"""What events cost a spend, and how fast they are delivered."""

import time
from collections.abc import AsyncIterator
from functools import partial
from statistics import median

from benchmarks import traffic
from benchmarks.figures import Row, alternate, expect, with_spread
from benchmarks.load import keep_busy
from benchmarks.plan import Plan
from benchmarks.rig import Rig, cpu_seconds, wait_until
from benchmarks.seeding import seed
from paidup.devtools.demo.receiver import Inbox, receiving

TARGET = 0.95
# The next spend from one wallet in a hundred crosses its threshold, so about one spend in a hundred does.
_ARM = """UPDATE wallets SET warn_below = balance, alert_below = balance
          WHERE user_id IN (SELECT 'user-' || generate_series(1, $1::int, 100))"""
_BACKLOG = """SELECT count(event_raise('balance.low', 'user-' || n, json_build_object(
                  'user_id', 'user-' || n, 'balance', 9, 'held', 0, 'threshold', 10), now()))
              FROM generate_series(1, $1::int) AS n"""


async def measure(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    off_url, off_sql = await rig.new_database()
    for sql in (off_sql, rig.sql):
        await seed(sql, plan.wallets, plan.small_ledger)
    await off_sql.execute("UPDATE low_balance SET threshold = 0, is_applied = true")  # No wallet is armed.
    async with receiving() as inbox:
        on = await rig.replica(**inbox.variables)
        off = await rig.replica(PAIDUP_DATABASE_URL=off_url, PAIDUP_LOW_BALANCE="0")
        await wait_until(
            "every wallet's threshold", lambda: rig.sql.fetchval("SELECT is_applied FROM low_balance")
        )
        await rig.sql.execute("VACUUM FULL wallets")
        await off_sql.execute("VACUUM FULL wallets")
        sent, spends = traffic.spends(traffic.any_of(plan.wallets)), 0

        async def turn(*, has_events: bool) -> tuple[float, float]:
            """Spends a second, and µs of CPU for each in the replica and Postgres."""
            nonlocal spends
            server = on if has_events else off
            if has_events:
                await rig.sql.execute(_ARM, plan.wallets)
            before = cpu_seconds(server.pid) + cpu_seconds(rig.postgres_pid)
            answers = await keep_busy(server, sent, plan.callers, plan.round_seconds / 3)
            used = cpu_seconds(server.pid) + cpu_seconds(rig.postgres_pid) - before
            if has_events:
                spends += len(answers.served)
                await _wait_for_delivery(rig, inbox)
            return answers.rate, 1e6 * used / len(answers.served)

        # Many short rounds, each compared with its neighbour, so that both sides meet the same noise.
        turns = (partial(turn, has_events=has_events) for has_events in (True, False))
        sides = await alternate(8 * plan.rounds + 1, *turns)
        (ours, our_cpu), (theirs, their_cpu) = (zip(*rounds[1:], strict=True) for rounds in sides)
        ratios = [one / other for one, other in zip(ours, theirs, strict=True)]
        expect("events with events off", await off_sql.fetchval("SELECT head FROM event_feed"), 0)
        details = [
            f"{len(inbox.events):,} of {spends:,} spends raised an event that was delivered",
            f"CPU a spend: {median(our_cpu):.0f} µs with events, and {median(their_cpu):.0f} without",
            f"ratios of single rounds: {with_spread(ratios, 2)}",
        ]
        figures = (with_spread(ours), with_spread(theirs), median(ratios))
        yield Row(
            "Spends a second, events on and off", *figures, f"≥ {TARGET}", median(ratios) >= TARGET, details
        )

        rates, count = [], max(1, plan.events // 50)
        for _ in range(plan.rounds):
            began = time.monotonic()
            await rig.sql.execute(_BACKLOG, count)
            await _wait_for_delivery(rig, inbox)
            rates.append(count / (time.monotonic() - began))
        yield Row("Events delivered a second, to one receiver", with_spread(rates))


async def _wait_for_delivery(rig: Rig, inbox: Inbox) -> None:
    async def have_all_arrived() -> bool:
        raised = await rig.sql.fetchval("SELECT head + (SELECT count(*) FROM outbox) FROM event_feed")
        return len(inbox.events) == raised

    await wait_until("every event to arrive", have_all_arrived)
