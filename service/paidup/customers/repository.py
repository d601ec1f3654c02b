"""Customers' former ids, subscriptions' former customers, and deleted customers."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

from paidup.customers.merges import Cause, Departure
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.wallet import transfers


@dataclass(frozen=True)
class Deletion:
    at: int
    # Invoices raised up to then earn nothing.
    voids_invoices: bool
    # Invoices deleted before the customer was. None if that was not stored.
    deleted_invoice_ids: list[str] | None


async def former_ids(sql: Sql, user_id: str) -> list[str]:
    """Return the customers merged into this one, directly or not, latest first."""
    merged = (transfer.from_user_id for transfer in await transfers.inward(sql, user_id))
    return [former for former in dict.fromkeys(merged) if former != user_id]


async def current_id(sql: Sql, user_id: str, since: datetime | None = None) -> str:
    """Return the customer that this one was last merged into, or else the same id.

    A merged id can be used again. With `since`, only a merge noticed from then on counts.
    """
    last = await transfers.latest(sql, user_id)
    if last is None or last.to_user_id == user_id or (since and last.created_at < since):
        return user_id
    return (await transfers.onward(sql, user_id, last.position - 1))[-1].to_user_id


async def all_ids(sql: Sql, user_id: str) -> set[str]:
    """Return this id, its current id, and the former ids of that."""
    if await transfers.latest(sql, user_id) is None:
        return {user_id}
    current = await current_id(sql, user_id)
    return {user_id, current, *await former_ids(sql, current)}


async def former_owners(sql: Sql, subscription_ids: Collection[str]) -> set[str]:
    """Return who may hold these subscriptions' earlier invoices.

    They are the customers that one has left, by a move or a merge, and those that they were merged into.
    """
    rows = await sql.fetch(
        "SELECT DISTINCT from_user_id FROM subscription_moves WHERE subscription_id = ANY($1)",
        list(subscription_ids),
    )
    owners = {row[0] for row in rows}
    for owner in list(owners):  # An id can be used again, and merged again.
        owners |= {
            await current_id(sql, owner),
            *(it.to_user_id for it in await transfers.onward(sql, owner, 0)),
        }
    return owners


async def departures_from(sql: Sql, user_id: str) -> dict[str, Departure]:
    """By subscription."""
    rows = await sql.fetch("SELECT * FROM subscription_moves WHERE from_user_id = $1", user_id)
    return {
        row["subscription_id"]: Departure(row["left_after"], row["left_by"], Cause(row["cause"]))
        for row in rows
    }


async def left_for_unknown_cause(sql: Sql, subscription_ids: Collection[str]) -> list[str]:
    rows = await sql.fetch(
        """SELECT DISTINCT from_user_id FROM subscription_moves
           WHERE subscription_id = ANY($1) AND cause = 'unknown' ORDER BY 1""",
        list(subscription_ids),
    )
    return [row[0] for row in rows]


async def put_departure(
    transaction: Sql, subscription_id: str, user_id: str, departure: Departure, now: datetime
) -> None:
    await transaction.execute(
        """INSERT INTO subscription_moves (subscription_id, from_user_id, left_after, left_by, cause, seen_at)
           VALUES ($1, $2, $3, $4, $5, $6)
           ON CONFLICT (subscription_id, from_user_id) DO UPDATE
           SET left_after = $3, left_by = $4, cause = $5,
               seen_at = CASE WHEN subscription_moves.left_by = $4 THEN subscription_moves.seen_at ELSE $6 END
           WHERE subscription_moves.left_by < $4 OR $5 <> 'unknown'""",
        subscription_id,
        user_id,
        departure.after,
        departure.by,
        departure.cause,
        now,
    )


async def deletion_of(sql: Sql, user_id: str) -> Deletion | None:
    row = await sql.fetchrow("SELECT * FROM deleted_customers WHERE user_id = $1", user_id)
    if row is None:
        return None
    return Deletion(to_unix(row["deleted_at"]), row["voids_invoices"], row["deleted_invoice_ids"])


async def put_deletion(
    transaction: Sql, user_id: str, deleted_at: datetime, deleted_invoice_ids: list[str]
) -> bool:
    """Store a deletion. Returns whether it is new."""
    return bool(
        await transaction.fetchval(
            """INSERT INTO deleted_customers (user_id, deleted_at, deleted_invoice_ids) VALUES ($1, $2, $3)
               ON CONFLICT (user_id) DO UPDATE
               SET deleted_at = $2, voids_invoices = true,
                   deleted_invoice_ids = deleted_customers.deleted_invoice_ids || $3
               WHERE deleted_customers.deleted_at < $2
               RETURNING true""",
            user_id,
            deleted_at,
            deleted_invoice_ids,
        )
    )


async def stop_voiding(transaction: Sql, user_id: str) -> None:
    await transaction.execute(
        "UPDATE deleted_customers SET voids_invoices = false WHERE user_id = $1", user_id
    )


async def closed_unreported(sql: Sql, user_id: str | None = None) -> list[str]:
    """Return the customers whose deletion changed a balance under schema 0005, and is unchecked."""
    rows = await sql.fetch(
        """SELECT user_id FROM deleted_customers AS deleted
           WHERE deleted_invoice_ids IS NULL AND voids_invoices AND NOT is_checked
             AND user_id = coalesce($1, user_id)
             AND EXISTS (SELECT FROM ledger_entries WHERE user_id = deleted.user_id AND kind = 'closure')
           ORDER BY 1""",
        user_id,
    )
    return [row[0] for row in rows]


async def mark_checked(transaction: Sql, user_id: str) -> None:
    await transaction.execute("UPDATE deleted_customers SET is_checked = true WHERE user_id = $1", user_id)
