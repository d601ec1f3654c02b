"""Raises events, inside the transaction that causes them. History raises none."""

from collections.abc import Collection
from datetime import datetime

from paidup.events.model import DATA, Data, EventType
from paidup.infra.database import Sql, to_json
from paidup.infra.statements import Statement


async def add(
    transaction: Sql,
    kind: EventType,
    data: Data,
    now: datetime,
    *,
    once_for: str | None = None,
    happened_at: datetime | None = None,
) -> None:
    await adding(kind, data, now, once_for=once_for, happened_at=happened_at).run(transaction)


def adding(
    kind: EventType,
    data: Data,
    now: datetime,
    *,
    once_for: str | None = None,
    happened_at: datetime | None = None,
) -> Statement[int]:
    """Raise an event, unless `happened_at` makes it history. Each `once_for` raises one of a type, ever."""
    assert type(data) is DATA[kind]
    return Statement(
        "SELECT event_raise($1, $2, $3, $4, $5, $6)",
        (kind, data.user_id, to_json(data), now, once_for and f"{kind}:{once_for}", happened_at),
        len,
    )


async def not_yet_raised(sql: Sql, kind: EventType, once_for: Collection[str]) -> set[str]:
    """Filter a sweep's candidates in one statement. `add` still decides."""
    rows = await sql.fetch(
        """SELECT wanted FROM unnest($2::text[]) AS wanted
           WHERE NOT EXISTS (SELECT FROM event_keys WHERE key = $1 || ':' || wanted)""",
        kind,
        list(once_for),
    )
    return {row[0] for row in rows}


async def silence(transaction: Sql) -> None:
    """Treat the rest of the transaction as history."""
    await transaction.execute("SELECT set_config('paidup.history', 'on', true)")


async def is_history(sql: Sql, happened_at: datetime) -> bool:
    since = await live_since(sql)
    return since is None or happened_at < since


async def live_since(sql: Sql) -> datetime | None:
    moment: datetime | None = await sql.fetchval("SELECT live_since FROM event_feed")
    return moment


async def salt(sql: Sql) -> str:
    """Return what keeps two installations from deriving the same id. A restore does not change it."""
    return str(await sql.fetchval("SELECT salt FROM event_feed"))


async def go_live(sql: Sql, now: datetime) -> None:
    """End history, if this is the first start that may write."""
    # The providers' times are whole seconds.
    await sql.execute(
        "UPDATE event_feed SET live_since = $1 WHERE live_since IS NULL", now.replace(microsecond=0)
    )
