"""The receivers table: how far each has come in the feed, and how it is doing.

A receiver is a URL in some replica's settings. Replicas can differ during a deploy, so each serves only its
own, and a receiver counts as removed once none has had it for a while.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.infra.database import Sql

# Longer than a receiver's own deploy takes.
FAILING_AFTER = timedelta(minutes=10)
REMOVED_AFTER = timedelta(minutes=10)
# One that comes back sooner gets the events in between, as it would have after an outage.
RESUMED_WITHIN = timedelta(days=3)
# Counting stops here, so that a long outage does not slow the health check.
MAX_COUNTED = 100_000


@dataclass(frozen=True)
class Receiver:
    name: str
    is_removed: bool
    delivered_at: datetime | None
    failing_since: datetime | None
    last_error: str | None
    waiting: int
    dead: int

    @property
    def state(self) -> str:
        return "removed" if self.is_removed else "failing" if self.failing_since else "healthy"


async def note_present(sql: Sql, names: Sequence[str], now: datetime) -> None:
    """Note that this replica has these receivers, and that those which none has had lately are removed.

    A new one starts where the others are, so that changing a URL leaves no gap.
    """
    await sql.execute(
        """INSERT INTO event_receivers AS known (name, position, seen_at)
           SELECT name, coalesce((SELECT min(position) FROM event_receivers WHERE NOT is_removed), head), $2
           FROM unnest($1::text[]) AS name, event_feed ORDER BY name
           ON CONFLICT (name) DO UPDATE
           SET seen_at = $2, is_removed = false,
               position = CASE WHEN known.is_removed AND known.seen_at < $3
                               THEN excluded.position ELSE known.position END""",
        names,
        now,
        now - RESUMED_WITHIN,
    )
    await sql.execute(
        """UPDATE event_receivers SET is_removed = true, failing_since = NULL WHERE name IN (
               SELECT name FROM event_receivers WHERE NOT is_removed AND seen_at < $1
               FOR NO KEY UPDATE SKIP LOCKED)""",
        now - REMOVED_AFTER,
    )


async def note_outcome(sql: Sql, name: str, error: str | None, now: datetime) -> None:
    await sql.execute(
        """UPDATE event_receivers
           SET delivered_at = CASE WHEN $2::text IS NULL THEN $3 ELSE delivered_at END, last_error = $2,
               failing_since = CASE WHEN $2::text IS NOT NULL THEN coalesce(failing_since, $3) END
           WHERE name = $1""",
        name,
        error,
        now,
    )


async def states(sql: Sql) -> list[Receiver]:
    """Return the receivers. A removed one is left out once none of its deliveries is waiting or dead."""

    def count(state: str) -> str:
        rows = f"SELECT FROM event_deliveries WHERE receiver = name AND state = '{state}'"
        return f"(SELECT count(*) FROM ({rows} LIMIT {MAX_COUNTED}) AS counted)"

    rows = await sql.fetch(
        f"""SELECT name, is_removed, delivered_at, failing_since, last_error,
                   {count("waiting")} AS waiting, {count("dead")} AS dead
            FROM event_receivers ORDER BY is_removed, name"""
    )
    return [Receiver(**row) for row in rows if not row["is_removed"] or row["waiting"] or row["dead"]]
