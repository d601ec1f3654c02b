"""The feed: events in one fixed order, which a page token can follow without missing one.

An event gets its position only after its transaction has committed, so a slow transaction holds up nothing,
and its event still lands ahead of every token.
"""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime, timedelta
from typing import Self

import asyncpg

from paidup.events.model import Event
from paidup.infra.database import Sql
from paidup.infra.errors import PaidupError

DEFAULT_PAGE_SIZE = 100
MAX_PAGE_SIZE = 500
# So that a poller can be down for a long weekend, whatever the retention of other records.
KEPT_AT_LEAST = timedelta(days=7)
PUBLISH_AT_ONCE = 500
COLUMNS = "position, events.id, type, user_id, data, created_at"


class UnknownToken(PaidupError):
    def __init__(self) -> None:
        super().__init__("page_token is not one that this call gave for this user_id")


class TokenExpired(PaidupError):
    def __init__(self) -> None:
        super().__init__("events after page_token are past their retention; start again without a token")


class FeedRestored(PaidupError):
    def __init__(self) -> None:
        super().__init__(
            "page_token is from another database, or from before a restore; start again without a token"
        )


@dataclass(frozen=True)
class Token:
    position: int
    mark: int

    def write(self, user_id: str | None) -> str:
        # The check covers the filter: a token that skipped other users' events would miss them elsewhere.
        check = hashlib.sha256(f"{self.position} {self.mark} {user_id or ''}".encode()).hexdigest()[:8]
        return f"{self.position:x}-{self.mark:x}-{check}"

    @classmethod
    def read(cls, text: str, user_id: str | None) -> Self:
        parts = re.fullmatch(r"([0-9a-f]{1,15})-([0-9a-f]{1,15})-[0-9a-f]{8}", text)
        token = parts and cls(int(parts[1], 16), int(parts[2], 16))
        if not token or token.write(user_id) != text:
            raise UnknownToken
        return token


@dataclass(frozen=True)
class Page:
    events: list[Event]
    next_token: str
    has_more: bool


async def publish(sql: Sql, now: datetime) -> int:
    """Move a batch of committed events into the feed. Returns how many left the outbox."""
    taken: int = await sql.fetchval("SELECT event_publish($1, $2)", PUBLISH_AT_ONCE, now)
    return taken


async def read_page(
    sql: Sql, page_token: str, page_size: int, now: datetime, user_id: str | None = None
) -> Page:
    """Return the events after the token, oldest first. Without one, start at the oldest that is kept."""
    size = min(page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
    given = Token.read(page_token, user_id) if page_token else None
    is_behind = await publish(sql, now) == PUBLISH_AT_ONCE
    expired, head = await _ends(sql)
    after = given or expired
    rows = await sql.fetch(
        f"""SELECT {COLUMNS}, mark FROM events
            WHERE position > $1 AND position <= $2 {"AND user_id = $4" if user_id else ""}
            ORDER BY position LIMIT $3""",
        after.position,
        head.position,
        size + 1,
        *filter(None, [user_id]),
    )
    if given:  # After the read, as retention may have run meanwhile.
        await _check(sql, given)
    is_cut = len(rows) > size
    last = Token(rows[size - 1]["position"], rows[size - 1]["mark"]) if is_cut else head
    return Page([event_of(row) for row in rows[:size]], last.write(user_id), is_cut or is_behind)


async def token_at_head(sql: Sql, now: datetime, user_id: str | None = None) -> str:
    await publish(sql, now)
    return (await _ends(sql))[1].write(user_id)


async def _ends(sql: Sql) -> tuple[Token, Token]:
    """Return the tokens for just before the oldest event, and for just after the newest."""
    [row] = await sql.fetch(
        """SELECT expired_through, expired_mark, head,
                  coalesce((SELECT mark FROM events WHERE position = head), expired_mark)
           FROM event_feed"""
    )
    return Token(row[0], row[1]), Token(row[2], row[3])


async def _check(sql: Sql, token: Token) -> None:
    [(expired_through, mark)] = await sql.fetch(
        """SELECT expired_through, CASE WHEN expired_through = $1 THEN expired_mark
                                        ELSE (SELECT mark FROM events WHERE position = $1) END
           FROM event_feed""",
        token.position,
    )
    if token.position < expired_through:
        raise TokenExpired
    if mark != token.mark:
        raise FeedRestored


def event_of(row: asyncpg.Record) -> Event:
    return Event(row["position"], row["id"], row["type"], row["user_id"], row["data"], row["created_at"])


# For operators


async def latest(
    sql: Sql, limit: int, *, kind: str | None = None, user_id: str | None = None, before: int | None = None
) -> list[Event]:
    """Newest first."""
    wanted = {"type =": kind, "user_id =": user_id, "position <": before}
    given = {test: value for test, value in wanted.items() if value}
    conditions = "".join(f" AND {test} ${index}" for index, test in enumerate(given, 2))
    rows = await sql.fetch(
        f"SELECT {COLUMNS} FROM events WHERE true{conditions} ORDER BY position DESC LIMIT $1",
        limit,
        *given.values(),
    )
    return [event_of(row) for row in rows]


async def get(sql: Sql, event_id: str) -> Event | None:
    row = await sql.fetchrow(f"SELECT {COLUMNS} FROM events WHERE id = $1", event_id)
    return None if row is None else event_of(row)


# Retention


async def expire(sql: Sql, before: datetime, limit: int) -> int:
    """Take the oldest events out of the feed, up to one that is too new or that a receiver has yet to get."""
    expired = await sql.fetchval(
        """WITH oldest AS (
               SELECT position, mark, published_at FROM events
               WHERE position > (SELECT expired_through FROM event_feed) ORDER BY position LIMIT $2),
           last AS (
               SELECT position, mark FROM oldest
               WHERE position < ALL(SELECT position FROM oldest WHERE published_at >= $1)
                 AND position <= ALL(SELECT position FROM event_receivers WHERE NOT is_removed)
               ORDER BY position DESC LIMIT 1)
           UPDATE event_feed SET expired_through = last.position, expired_mark = last.mark
           FROM last WHERE expired_through < last.position
           RETURNING (SELECT count(*) FROM oldest WHERE position <= last.position)""",
        before,
        limit,
    )
    return expired or 0


async def delete_expired(sql: Sql, after: int, limit: int) -> tuple[int, int | None]:
    """Delete the next events that have left the feed, except those with a waiting or dead delivery.

    Returns how many, and the next call's `after`, which is None at the end.
    """
    [(deleted, last)] = await sql.fetch(
        """WITH batch AS MATERIALIZED (
               SELECT position FROM events
               WHERE position > $1 AND position <= (SELECT expired_through FROM event_feed)
               ORDER BY position LIMIT $2),
           deleted AS (
               DELETE FROM events WHERE position = ANY(ARRAY(
                   SELECT position FROM batch EXCEPT
                   SELECT position FROM event_deliveries
                   WHERE position = ANY(ARRAY(SELECT position FROM batch)) AND state IN ('waiting', 'dead')))
               RETURNING position)
           SELECT (SELECT count(*) FROM deleted), max(position) FROM batch""",
        after,
        limit,
    )
    return deleted, last
