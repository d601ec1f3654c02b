"""Gives back a spend, whole or in parts."""

from datetime import datetime
from typing import NamedTuple

import asyncpg

from paidup.infra.database import Database, Sql
from paidup.wallet import holds, repository, transfers
from paidup.wallet.errors import MoreThanSpent, NoSuchSpend, ReversalKeyReused, WalletClosed
from paidup.wallet.model import Receipt, part_of
from paidup.wallet.repository import Memo


class Part(NamedTuple):
    credits: int
    # Tells a repeat from another part of the same size.
    key: str


async def reverse_spend(
    database: Database,
    user_id: str,
    entry_id: int | None,
    key: str | None,
    reason: str,
    now: datetime,
    part: Part | None = None,
) -> Receipt:
    """Reverse a part of a spend, or all that is left. It may be from a wallet merged into this one.

    The credits go to the wallet that now holds the spend's lots. The receipt has `user_id`'s balance.
    """
    spend = await _find_spend(database, user_id, entry_id, key)
    await holds.expire(database, user_id, now)
    while True:
        path = await transfers.onward(database, spend["user_id"], spend["id"])
        holders = [spend["user_id"], *(transfer.to_user_id for transfer in path)]
        if user_id not in holders:
            raise NoSuchSpend
        async with database.transaction() as transaction:
            for locked in sorted({user_id, holders[-1]}):
                await repository.lock(transaction, locked)
            if path != await transfers.onward(transaction, spend["user_id"], spend["id"]):
                continue  # The wallet moved while we waited for its lock.
            last_id = await transaction.fetchval(
                """SELECT id FROM ledger_entries
                   WHERE user_id = ANY($1) AND kind = 'reversal' AND idempotency_key = $2""",
                holders,
                str(spend["id"]),
            )
            reversal_id = await _earlier_part(transaction, spend["id"], part) if part else last_id
            if reversal_id is None:
                if last_id is not None:
                    raise MoreThanSpent(0)
                await _require_never_closed(transaction, spend["id"], path, holders[-1])
                reversal_id = await _post(transaction, holders[-1], spend, part, reason, now)
            return Receipt(await repository.post_expiries(transaction, user_id, now), reversal_id)


async def _find_spend(sql: Sql, user_id: str, entry_id: int | None, key: str | None) -> asyncpg.Record:
    """Find a spend by entry, key or both, preferring the user's own wallet to a former one."""
    former = [transfer.from_user_id for transfer in await transfers.inward(sql, user_id)]
    keys = "$2::text || ARRAY(SELECT erased_key(unnest($1::text[]), $2))"
    is_named = "id = $2" if key is None else f"idempotency_key = ANY({keys})"
    spend = await sql.fetchrow(
        f"""SELECT * FROM ledger_entries
            WHERE user_id = ANY($1) AND kind = 'spend' AND {is_named} AND id = coalesce($3, id)
            ORDER BY array_position($1, user_id) LIMIT 1""",
        [user_id, *former],
        entry_id if key is None else key,
        entry_id,
    )
    if spend is None:
        raise NoSuchSpend
    return spend


async def _earlier_part(sql: Sql, spend_id: int, part: Part) -> int | None:
    row = await sql.fetchrow(
        """SELECT * FROM spend_reversals
           WHERE spend_id = $1 AND reversal_key IN ($2, erased_key($1::bigint::text, $2))""",
        spend_id,
        part.key,
    )
    if row and row["credits"] != part.credits:
        raise ReversalKeyReused
    return row["entry_id"] if row else None


async def _require_never_closed(
    transaction: Sql, spend_id: int, path: list[transfers.Transfer], holder: str
) -> None:
    arrived = [spend_id, *(transfer.position for transfer in path)]
    closed = [transfer.closed_through for transfer in path]
    closed.append(await transaction.fetchval("SELECT closed_through FROM wallets WHERE user_id = $1", holder))
    if any(since <= through for since, through in zip(arrived, closed, strict=True)):
        raise WalletClosed


async def _post(
    transaction: Sql, user_id: str, spend: asyncpg.Record, part: Part | None, reason: str, now: datetime
) -> int:
    """Give back what was drawn last, so that the wallet stands as if the spend had been smaller."""
    returned = "SELECT coalesce(sum(credits), 0)::bigint FROM spend_reversals WHERE spend_id = $1"
    left = -spend["credits"] - await transaction.fetchval(returned, spend["id"])
    credits = part.credits if part else left
    if credits > left:
        raise MoreThanSpent(left)
    drawn = part_of(repository.drawn_by(spend), left - credits, left)
    # Only the last part has the spend's bare id, which tells a repeat of the spend that it is reversed.
    key = str(spend["id"]) if credits == left else f"{spend['id']}/{left - credits}"
    spare_id = await repository.open_lot(transaction, user_id, ("reversal", user_id, key), now)
    [receipt] = await repository.change(
        transaction,
        user_id,
        [*drawn, spare_id],
        now,
        lambda wallet: wallet.reverse_spend(credits, drawn, wallet.lots[spare_id]),
        lambda _: Memo(reason or "Spend reversed", idempotency_key=key, feature=spend["feature"]),
        spare_id=spare_id,
    )
    if part:
        await transaction.execute(
            "INSERT INTO spend_reversals (spend_id, reversal_key, credits, entry_id) VALUES ($1, $2, $3, $4)",
            spend["id"],
            part.key,
            credits,
            receipt.entry_id,
        )
    return receipt.entry_id
