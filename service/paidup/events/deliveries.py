"""The deliveries table, with one row for each event and receiver, and the retry schedule."""

import random
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

import msgspec

from paidup.events import feed
from paidup.events.model import Event
from paidup.events.sending import Failure
from paidup.infra.database import Sql

# The wait after each failed attempt. They add up to three days.
WAITS = (
    *(timedelta(seconds=seconds) for seconds in (5, 30)),
    *(timedelta(minutes=minutes) for minutes in (2, 10, 30)),
    *(timedelta(hours=hours) for hours in (1, 2, 4, 8, 12, 20, 24)),
)
AT_ONCE = 1000
REMOVED = "no replica has this receiver's URL any more"


class DeliveryState(StrEnum):
    WAITING = "waiting"
    DELIVERED = "delivered"
    DEAD = "dead"
    DISCARDED = "discarded"


@dataclass(frozen=True)
class Claim:
    delivery_id: int
    event: Event
    # Before this one.
    attempts: int
    until: datetime


@dataclass(frozen=True)
class Delivery:
    id: int
    event_id: str
    type: str
    user_id: str | None
    receiver: str
    state: DeliveryState
    attempts: int
    attempted_at: datetime | None
    next_at: datetime | None
    last_error: str | None


def wait_after(attempts: int, failure: Failure) -> timedelta | None:
    """Return the wait after that many attempts have failed, or None if the delivery is now a dead letter."""
    if attempts > len(WAITS):
        return None
    return max(WAITS[attempts - 1] * random.uniform(0.9, 1.1), timedelta(seconds=failure.retry_after))


# For the senders


async def add_new(sql: Sql, receiver: str, now: datetime) -> bool:
    """Give the receiver a delivery for each of its next events. Returns whether there were any."""
    has_moved = await sql.fetchval(
        """WITH behind AS MATERIALIZED (
               SELECT position AS after, least(head, greatest(position, expired_through) + $3) AS through
               FROM event_receivers, event_feed WHERE name = $1 AND position < head
               FOR NO KEY UPDATE OF event_receivers SKIP LOCKED),
           added AS (
               INSERT INTO event_deliveries (position, receiver, next_at)
               SELECT position, $1, $2 FROM events
               WHERE position > (SELECT after FROM behind) AND position <= (SELECT through FROM behind)
               ORDER BY position ON CONFLICT DO NOTHING)
           UPDATE event_receivers SET position = through FROM behind WHERE name = $1 RETURNING true""",
        receiver,
        now,
        AT_ONCE,
    )
    return bool(has_moved)


async def claim_due(sql: Sql, receiver: str, limit: int, now: datetime, until: datetime) -> list[Claim]:
    rows = await sql.fetch(
        f"""WITH claimed AS (
                UPDATE event_deliveries SET next_at = $4 WHERE id = ANY(ARRAY(
                    SELECT id FROM event_deliveries
                    WHERE receiver = $1 AND state = 'waiting' AND next_at <= $3
                    ORDER BY next_at, position LIMIT $2 FOR NO KEY UPDATE SKIP LOCKED))
                RETURNING id AS delivery_id, position, attempts)
            SELECT delivery_id, attempts, {feed.COLUMNS} FROM claimed JOIN events USING (position)
            ORDER BY position""",
        receiver,
        limit,
        now,
        until,
    )
    return [Claim(row["delivery_id"], feed.event_of(row), row["attempts"], until) for row in rows]


async def store_if_claimed(
    sql: Sql, outcomes: Sequence[tuple[Claim, Failure | None]], now: datetime
) -> set[int]:
    """Store attempts, unless a resend or another replica has taken over. Returns the new dead letters."""
    rows = []
    for claim, failure in outcomes:
        wait = failure and wait_after(claim.attempts + 1, failure)
        state = DeliveryState.WAITING if wait else DeliveryState.DEAD if failure else DeliveryState.DELIVERED
        rows.append((claim.delivery_id, claim.until, state, wait and now + wait, failure and failure.error))
    stored = await sql.fetch(
        """UPDATE event_deliveries AS delivery
           SET state = new.state, next_at = new.next_at, attempts = attempts + 1, attempted_at = $6,
               last_error = coalesce(new.error, last_error)
           FROM unnest($1::bigint[], $2::timestamptz[], $3::text[], $4::timestamptz[], $5::text[])
               AS new (id, claimed_until, state, next_at, error)
           WHERE delivery.id = ANY($1) AND delivery.id = new.id AND delivery.next_at = claimed_until
           RETURNING delivery.id, delivery.state""",
        *zip(*rows, strict=True),
        now,
    )
    return {row["id"] for row in stored if row["state"] == DeliveryState.DEAD}


async def bury_those_of_removed(sql: Sql) -> int:
    """Make dead letters of a batch of the deliveries that no replica can attempt."""
    outcome = await sql.execute(
        """UPDATE event_deliveries SET state = 'dead', next_at = NULL, last_error = $1 WHERE id = ANY(ARRAY(
               SELECT id FROM event_deliveries
               WHERE state = 'waiting'
                 AND receiver = ANY(ARRAY(SELECT name FROM event_receivers WHERE is_removed))
               LIMIT $2 FOR NO KEY UPDATE SKIP LOCKED))""",
        REMOVED,
        AT_ONCE,
    )
    return int(outcome.removeprefix("UPDATE "))


# For operators


async def latest(
    sql: Sql,
    limit: int,
    *,
    state: DeliveryState | None = None,
    receiver: str | None = None,
    user_id: str | None = None,
    event_id: str | None = None,
    before: int | None = None,
) -> list[Delivery]:
    """Newest first."""
    wanted = {"receiver =": receiver, "user_id =": user_id, "events.id =": event_id, "delivery.id <": before}
    given = {test: value for test, value in wanted.items() if value}
    conditions = "".join(f" AND {test} ${index}" for index, test in enumerate(given, 2))
    # Not a parameter, which would hide the partial indexes from a generic plan.
    conditions += f" AND state = '{DeliveryState(state)}'" if state else ""
    rows = await sql.fetch(
        f"""SELECT delivery.*, events.id AS event_id, type, user_id
            FROM event_deliveries AS delivery JOIN events USING (position)
            WHERE true{conditions} ORDER BY delivery.id DESC LIMIT $1""",
        limit,
        *given.values(),
    )
    return [msgspec.convert(dict(row), Delivery) for row in rows]


async def lock_undelivered(transaction: Sql, receiver: str, after: int, *, only_dead: bool) -> list[int]:
    """Lock a batch of the receiver's dead letters, or of its waiting deliveries too. Returns positions."""
    states = "'dead'" if only_dead else "'dead', 'waiting'"
    rows = await transaction.fetch(
        f"""SELECT position FROM event_deliveries
            WHERE receiver = $1 AND state IN ({states}) AND position > $2
            ORDER BY position LIMIT $3 FOR NO KEY UPDATE""",
        receiver,
        after,
        AT_ONCE,
    )
    return [row[0] for row in rows]


async def restart(transaction: Sql, receiver: str, positions: Sequence[int], now: datetime) -> None:
    """Make these events due for the receiver, with the whole schedule ahead of them."""
    await transaction.execute(
        """INSERT INTO event_deliveries (position, receiver, next_at)
           SELECT position, $1, $3 FROM events WHERE position = ANY($2) ORDER BY position
           ON CONFLICT (position, receiver) DO UPDATE SET state = 'waiting', attempts = 0, next_at = $3""",
        receiver,
        positions,
        now,
    )


async def discard(transaction: Sql, receiver: str, positions: Sequence[int]) -> None:
    await transaction.execute(
        """UPDATE event_deliveries SET state = 'discarded', next_at = NULL
           WHERE receiver = $1 AND position = ANY($2)""",
        receiver,
        positions,
    )
