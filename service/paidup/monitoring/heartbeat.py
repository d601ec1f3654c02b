"""Each replica's heartbeat, with its providers' condition and its counts."""

import asyncio
from collections import Counter
from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime
from importlib.metadata import version

import msgspec

from paidup.context import Context
from paidup.infra.database import DatabaseUnavailable, Sql, to_json
from paidup.invoices.poller import Poller
from paidup.providers.metrics import Condition

# A replica that died is reported for this long.
_REPORT_DEAD_FOR = "5 minutes"
_LONGEST_INTERVAL_SECONDS = 3
_BEATS_BETWEEN_DELETIONS = 1000


@dataclass(frozen=True)
class Replica:
    name: str
    version: str
    started_at: datetime
    is_alive: bool
    is_leader: bool
    silent_seconds: float
    clock_ahead_seconds: float
    stalled_queues: list[str]
    providers: dict[str, Condition]


class Heartbeat:
    def __init__(self, ctx: Context, poller: Poller) -> None:
        self._ctx = ctx
        self._poller = poller
        self._transports = (ctx.chargebee.transport, ctx.primer.transport)
        self._interval_seconds = min(_LONGEST_INTERVAL_SECONDS, ctx.settings.lease_seconds / 3)
        self._version = version("paidup")

    async def run(self) -> None:
        while True:
            await delete_old_rows(self._ctx.database)
            for _ in range(_BEATS_BETWEEN_DELETIONS):
                await self.beat()
                await asyncio.sleep(self._interval_seconds)

    async def beat(self) -> None:
        conditions = {it.provider.lower(): it.condition() for it in self._transports}
        await self._ctx.database.execute(
            """INSERT INTO replicas (name, version, seen_at, expected_by, clock_ahead_seconds, term,
                                     stalled_queues, providers)
               VALUES ($1, $2, now(), now() + make_interval(secs => $3),
                       extract(epoch FROM $4::timestamptz - now()), $5, $6, $7)
               ON CONFLICT (name) DO UPDATE
               SET seen_at = now(), expected_by = excluded.expected_by, term = $5, stalled_queues = $6,
                   providers = $7, clock_ahead_seconds = excluded.clock_ahead_seconds""",
            self._ctx.telemetry.replica_name,
            self._version,
            3 * self._interval_seconds,
            self._ctx.clock.now(),
            self._poller.term,
            self._ctx.workers.stalled(),
            to_json(conditions),
        )
        await self._add_activity()

    async def _add_activity(self) -> None:
        # Sorted, so that replicas lock the rows in one order.
        counts = Counter(dict(sorted(self._ctx.telemetry.activity.items())))
        if counts:
            await self._ctx.database.execute(
                """INSERT INTO activity (minute, name, count)
                   SELECT date_trunc('minute', now()), * FROM unnest($1::text[], $2::bigint[])
                   ON CONFLICT (minute, name) DO UPDATE SET count = activity.count + excluded.count""",
                list(counts),
                list(counts.values()),
            )
            self._ctx.telemetry.activity -= counts

    async def sign_off(self) -> None:
        """Delete this replica's row, so that a clean stop is not reported as a death."""
        with suppress(DatabaseUnavailable):
            await self._ctx.database.execute(
                "DELETE FROM replicas WHERE name = $1", self._ctx.telemetry.replica_name
            )
            await self._add_activity()


async def delete_old_rows(sql: Sql) -> None:
    await sql.execute("DELETE FROM activity WHERE minute < now() - interval '1 day'")
    await sql.execute("DELETE FROM replicas WHERE seen_at < now() - interval '1 day'")


async def replicas(sql: Sql) -> list[Replica]:
    rows = await sql.fetch(
        f"""SELECT *, expected_by >= now() AS is_alive,
                   extract(epoch FROM now() - seen_at)::float8 AS silent_seconds,
                   coalesce(term = (SELECT term FROM poller) AND expected_by >= now(), false) AS is_leader
            FROM replicas WHERE seen_at > now() - interval '{_REPORT_DEAD_FOR}' ORDER BY started_at, name"""
    )
    return [
        msgspec.convert({**row, "providers": msgspec.json.decode(row["providers"])}, Replica) for row in rows
    ]


async def recent_activity(sql: Sql, minutes: int) -> Counter[str]:
    rows = await sql.fetch(
        """SELECT name, sum(count)::bigint FROM activity
           WHERE minute >= now() - make_interval(mins => $1) GROUP BY name""",
        minutes,
    )
    return Counter({row["name"]: row["sum"] for row in rows})


async def was_last_webhook_rejected(sql: Sql) -> bool:
    """Looks back an hour, which is longer than Primer goes on retrying."""
    name = await sql.fetchval(
        """SELECT name FROM activity
           WHERE minute > now() - interval '1 hour'
             AND name IN ('webhook.stored', 'webhook.signature', 'webhook.clock')
           ORDER BY minute DESC, name = 'webhook.stored' DESC LIMIT 1"""
    )
    return name not in (None, "webhook.stored")


async def activity_over_time(sql: Sql, steps: int, minutes_each: int) -> list[Counter[str]]:
    """Oldest first, ending now."""
    rows = await sql.fetch(
        """SELECT floor(extract(epoch FROM now() - minute) / 60 / $2::int)::int, name, sum(count)::bigint
           FROM activity WHERE minute > now() - make_interval(mins => $1::int * $2::int) AND minute <= now()
           GROUP BY 1, 2""",
        steps,
        minutes_each,
    )
    history: list[Counter[str]] = [Counter() for _ in range(steps)]
    for steps_ago, name, count in rows:
        history[-1 - steps_ago][name] = count
    return history
