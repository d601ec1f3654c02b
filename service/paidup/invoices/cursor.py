"""The poller's one row: where it began, how far it has read, and who may move that."""

from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.infra.database import Sql
from paidup.infra.errors import RetryLater

# Chargebee says 90 days.
EVENTS_KEPT_FOR = timedelta(days=89)


class Deposed(RetryLater):
    def __init__(self) -> None:
        super().__init__("another replica has taken over the polling")


@dataclass(frozen=True)
class Position:
    head: datetime
    trailing: datetime


async def begin(sql: Sql, configured: datetime | None, now: datetime) -> None:
    """Store where reading begins, unless an earlier start has. Chargebee's times are whole seconds."""
    await sql.execute(
        """INSERT INTO poller (read_from, head_cursor, trailing_cursor) VALUES ($1, $1, $1)
           ON CONFLICT DO NOTHING""",
        (configured or now).replace(microsecond=0),
    )


async def read_from(sql: Sql) -> datetime | None:
    """None if the service has never started."""
    moment: datetime | None = await sql.fetchval("SELECT read_from FROM poller")
    return moment


async def position(sql: Sql) -> Position:
    [row] = await sql.fetch("SELECT head_cursor, trailing_cursor FROM poller")
    return Position(*row)


async def begin_term(sql: Sql) -> int:
    term: int = await sql.fetchval("UPDATE poller SET term = term + 1 RETURNING term")
    return term


async def move_head_if_leader(
    sql: Sql, term: int, to: datetime, settle: timedelta, synced_at: datetime | None
) -> None:
    # It follows Chargebee's clock even backwards, so one wrong reading cannot strand it in the future.
    outcome = await sql.execute(
        """UPDATE poller
           SET head_cursor = greatest(read_from, $2),
               trailing_cursor = least(trailing_cursor, greatest(read_from, $3)),
               synced_at = coalesce($4, synced_at)
           WHERE term = $1""",
        term,
        to,
        to - settle,
        synced_at,
    )
    if outcome != "UPDATE 1":
        raise Deposed


async def move_trailing_if_leader(sql: Sql, term: int, to: datetime) -> None:
    outcome = await sql.execute(
        "UPDATE poller SET trailing_cursor = greatest(trailing_cursor, $2) WHERE term = $1", term, to
    )
    if outcome != "UPDATE 1":
        raise Deposed


async def skip_if_leader(sql: Sql, term: int, to: datetime) -> bool:
    """Skip the events before a time. Returns False if they had all been read."""
    outcome = await sql.execute(
        """UPDATE poller SET trailing_cursor = $2, head_cursor = greatest(head_cursor, $2)
           WHERE term = $1 AND trailing_cursor < $2""",
        term,
        to,
    )
    return outcome == "UPDATE 1"
