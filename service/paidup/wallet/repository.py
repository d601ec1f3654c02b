"""Loads a wallet and saves what changed, inside the caller's transaction."""

from collections.abc import Callable, Collection
from dataclasses import dataclass
from datetime import datetime

import asyncpg
import msgspec

from paidup.infra.clock import as_utc
from paidup.infra.database import Sql, to_json
from paidup.wallet.errors import Overflow
from paidup.wallet.model import ClawbackDraw, Entry, EntryKind, Lot, Receipt, Wallet

# The kind of thing that earned a lot, its id, and which part of it.
LotName = tuple[str, str, str]
_LOTS_AT_ONCE = 1000


@dataclass(frozen=True)
class Memo:
    description: str
    payment_id: str | None = None
    idempotency_key: str | None = None
    # Shown to the wallet's user instead of `description`.
    user_description: str | None = None


async def lock(transaction: Sql, user_id: str) -> None:
    """Lock the wallet's row until the transaction ends. Call it before reading what decides a posting."""
    await transaction.execute("INSERT INTO wallets (user_id) VALUES ($1) ON CONFLICT DO NOTHING", user_id)
    await transaction.execute("SELECT FROM wallets WHERE user_id = $1 FOR NO KEY UPDATE", user_id)


async def exists(sql: Sql, user_id: str) -> bool:
    return bool(await sql.fetchval("SELECT true FROM wallets WHERE user_id = $1", user_id))


async def post_expiries(sql: Sql, user_id: str, now: datetime) -> int:
    """Returns the balance afterwards."""
    balance: int = await sql.fetchval("SELECT balance FROM wallet_lock($1, $2)", user_id, now)
    return balance


async def next_position(transaction: Sql) -> int:
    """Return a number between the ids of a locked wallet's past and future entries."""
    position: int = await transaction.fetchval(
        "SELECT nextval(pg_get_serial_sequence('ledger_entries', 'id'))"
    )
    return position


async def open_lot(
    transaction: Sql,
    user_id: str,
    name: LotName,
    now: datetime,
    expires_at: datetime | None = None,
    paid: tuple[int, str | None] = (0, None),
) -> int:
    lot_id: int = await transaction.fetchval(
        """INSERT INTO lots (user_id, source_kind, source_id, source_part, paid_amount, paid_currency,
                             expires_at, created_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8) RETURNING id""",
        user_id,
        *name,
        *paid,
        expires_at,
        now,
    )
    return lot_id


async def change(
    transaction: Sql,
    user_id: str,
    lot_ids: Collection[int],
    now: datetime,
    act: Callable[[Wallet], None],
    memo_of: Callable[[Entry], Memo],
    *,
    takes: bool = False,
) -> list[Receipt]:
    """Load the wallet with these lots, call `act` on it, and post the resulting entries."""
    balance = await post_expiries(transaction, user_id, now)
    # The other lots are loaded only if `takes`, so a grant costs the same however many there are.
    rows = await transaction.fetch(
        """SELECT * FROM lots WHERE id = ANY($2)
           UNION ALL SELECT * FROM lots WHERE $3 AND user_id = $1 AND has_credits AND id <> ALL($2)""",
        user_id,
        list(lot_ids),
        takes,
    )
    for _ in range(2):  # A restore refills its lenders, which first repay their own.
        lenders = {draw.lot_id for row in rows for draw in _lot_of(row).draws} - {row["id"] for row in rows}
        if not lenders - {None}:
            break
        rows += await transaction.fetch("SELECT * FROM lots WHERE id = ANY($1)", list(lenders))
    wallet = Wallet(balance, [_lot_of(row) for row in rows])
    act(wallet)

    changed = [wallet.lots[row["id"]] for row in rows if wallet.lots[row["id"]] != _lot_of(row)]
    await _save(transaction, changed)
    receipts = [await _post(transaction, user_id, entry, memo_of(entry), now) for entry in wallet.entries]
    if expiries := [lot.expires_at for lot in changed if lot.expires_at and lot.remaining]:
        await transaction.execute(
            "UPDATE wallets SET next_expiry_at = least(next_expiry_at, $2) WHERE user_id = $1",
            user_id,
            min(expiries),
        )
        await post_expiries(transaction, user_id, now)  # Credits can go back to an expired lot.
    return receipts


async def _save(transaction: Sql, lots: list[Lot]) -> None:
    rows = [(it.id, it.given, it.remaining, it.expired, to_json(it.draws), it.expires_at) for it in lots]
    for first in range(0, len(rows), _LOTS_AT_ONCE):
        await transaction.execute(
            """UPDATE lots SET given = new.given, remaining = new.remaining, expired = new.expired,
                               takings = new.takings, expires_at = new.expires_at
               FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::jsonb[],
                           $6::timestamptz[]) AS new (id, given, remaining, expired, takings, expires_at)
               WHERE lots.id = new.id AND lots.id = ANY($1)""",
            *zip(*rows[first : first + _LOTS_AT_ONCE], strict=True),
        )


def _lot_of(row: asyncpg.Record) -> Lot:
    draws = msgspec.json.decode(row["takings"], type=list[ClawbackDraw])
    # asyncpg stores the last microsecond of 9999 as infinity, and reads that back without a zone.
    expires_at = row["expires_at"] and as_utc(row["expires_at"])
    return Lot(row["id"], expires_at, row["given"], row["remaining"], row["expired"], draws)


async def _post(transaction: Sql, user_id: str, entry: Entry, memo: Memo, now: datetime) -> Receipt:
    unspent = entry.credits if entry.kind is EntryKind.REVERSAL else 0
    try:
        [row] = await transaction.fetch(
            """WITH wallet AS (
                   UPDATE wallets
                   SET balance = balance + $3, spent = spent - $4, last_entry_at = greatest(last_entry_at, $5)
                   WHERE user_id = $1 RETURNING *)
               INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, created_at,
                                           lot_id, moved_lot_ids, moved_credits, description, payment_id,
                                           idempotency_key, user_description)
               SELECT user_id, $2, $3, balance, spent, last_entry_at, $6, $7, $8, $9, $10, $11, $12
               FROM wallet
               RETURNING balance_after, id""",
            user_id,
            entry.kind,
            entry.credits,
            unspent,
            now,
            entry.lot_id,
            list(entry.moves),
            list(entry.moves.values()),
            memo.description,
            memo.payment_id,
            memo.idempotency_key,
            memo.user_description,
        )
    except asyncpg.NumericValueOutOfRangeError:
        raise Overflow from None
    return Receipt(*row)
