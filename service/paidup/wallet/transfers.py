"""Moves a whole wallet into another, and says where wallets have gone."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import asyncpg
import msgspec

from paidup.infra.database import Sql
from paidup.wallet import events, holds, repository
from paidup.wallet.model import Wallet
from paidup.wallet.repository import Memo


@dataclass(frozen=True)
class Transfer:
    # Entries with a lower id came before it.
    position: int
    from_user_id: str
    to_user_id: str
    credits: int
    closed_through: int
    created_at: datetime


async def transfer(
    transaction: Sql,
    from_user_id: str,
    to_user_id: str,
    now: datetime,
    *,
    but_lot_ids: Collection[int] = (),
    prefix: str = "",
) -> Transfer:
    """Move the lots themselves, so that clawbacks and reversals find them. The caller holds both locks."""
    balance = await repository.post_expiries(transaction, from_user_id, now)
    rows = await transaction.fetch(
        "SELECT id, remaining FROM lots WHERE user_id = $1 AND (has_credits OR id <> ALL($2))",
        from_user_id,
        list(but_lot_ids),
    )
    remainders = {row["id"]: row["remaining"] for row in rows if row["remaining"]}
    why_out = Memo(f"{prefix}Moved to {to_user_id}: the customers were merged", is_correction=bool(prefix))
    await repository.change(
        transaction, from_user_id, remainders, now, Wallet.transfer_out, lambda _: why_out
    )
    await transaction.execute(
        "UPDATE lots SET user_id = $2 WHERE id = ANY($1)", [row["id"] for row in rows], to_user_id
    )
    await holds.move_all(transaction, from_user_id, to_user_id)
    await events.warn(transaction, from_user_id, (), now)
    why_in = Memo(f"{prefix}Moved from {from_user_id}: the customers were merged", is_correction=bool(prefix))
    debtor_ids = await repository.debtor_ids(transaction, to_user_id) if balance < 0 else []
    await repository.change(
        transaction,
        to_user_id,
        [*remainders, *debtor_ids],
        now,
        lambda wallet: wallet.transfer_in(remainders, max(0, -balance)),
        lambda _: why_in,
        takes=repository.EVERYTHING,
    )
    [row] = await transaction.fetch(
        """INSERT INTO wallet_transfers (position, from_user_id, to_user_id, credits, closed_through,
                                         created_at)
           SELECT $1, user_id, $3, $4, closed_through, $5 FROM wallets WHERE user_id = $2 RETURNING *""",
        await repository.next_position(transaction),
        from_user_id,
        to_user_id,
        balance,
        now,
    )
    return _transfer_of(row)


async def onward(sql: Sql, user_id: str, after: int) -> list[Transfer]:
    """Return the chain of transfers that moved what the wallet held at position `after`."""
    path: list[Transfer] = []
    while row := await sql.fetchrow(
        "SELECT * FROM wallet_transfers WHERE from_user_id = $1 AND position > $2 ORDER BY position LIMIT 1",
        user_id,
        after,
    ):
        path.append(_transfer_of(row))
        user_id, after = row["to_user_id"], row["position"]
    return path


async def inward(sql: Sql, user_id: str) -> list[Transfer]:
    """Return the transfers into the wallet, directly or not, latest first."""
    rows = await sql.fetch(
        """WITH RECURSIVE found AS (
               SELECT position, from_user_id FROM wallet_transfers WHERE to_user_id = $1
               UNION
               SELECT earlier.position, earlier.from_user_id FROM wallet_transfers AS earlier JOIN found
                   ON earlier.to_user_id = found.from_user_id AND earlier.position < found.position)
           SELECT * FROM wallet_transfers WHERE position IN (SELECT position FROM found)
           ORDER BY position DESC""",
        user_id,
    )
    return [_transfer_of(row) for row in rows]


async def latest(sql: Sql, user_id: str) -> Transfer | None:
    """Return the last transfer in or out."""
    row = await sql.fetchrow(
        """SELECT * FROM wallet_transfers WHERE from_user_id = $1 OR to_user_id = $1
           ORDER BY position DESC LIMIT 1""",
        user_id,
    )
    return None if row is None else _transfer_of(row)


def _transfer_of(row: asyncpg.Record) -> Transfer:
    return msgspec.convert(dict(row), Transfer)
