"""Credits that a caller gives, or gives back."""

from datetime import datetime

import asyncpg

from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.database import Database, Sql
from paidup.wallet import store, transfers
from paidup.wallet.errors import AlreadyExpired, KeyReused, NoSuchSpend, WalletClosed
from paidup.wallet.model import Receipt
from paidup.wallet.store import Memo

UNNAMED_OPERATOR = "service token"


async def grant(
    database: Database,
    user_id: str,
    credits: int,
    key: str,
    reason: str,
    expires_at: datetime | None,
    now: datetime,
    *,
    operator: str = UNNAMED_OPERATOR,
    user_description: str | None = None,
) -> Receipt:
    async with database.transaction() as transaction:
        await store.lock(transaction, user_id)
        earlier = await transaction.fetchrow(
            """SELECT entry.id, balance_after,
                      (credits, description, expires_at, user_description)
                          IS NOT DISTINCT FROM ($3::bigint, $4::text, $5::timestamptz, $6::text) AS is_same
               FROM ledger_entries AS entry JOIN lots ON lots.id = lot_id
               WHERE entry.user_id = $1 AND kind = 'grant' AND idempotency_key = $2""",
            *(user_id, key, credits, reason, expires_at, user_description),
        )
        if earlier is not None:
            if not earlier["is_same"]:
                raise KeyReused
            return Receipt(earlier["balance_after"], earlier["id"])
        if expires_at is not None and expires_at <= now:
            raise AlreadyExpired
        lot_id = await store.open_lot(transaction, user_id, ("goodwill", user_id, key), now, expires_at)
        [receipt] = await store.change(
            transaction,
            user_id,
            [lot_id],
            now,
            lambda wallet: wallet.settle(wallet.lots[lot_id], credits),
            lambda _: Memo(reason, idempotency_key=key, user_description=user_description),
        )
        before = {"balance": receipt.balance - credits}
        after = {"balance": receipt.balance, "credits": credits, "expires_at": expires_at}
        by = Operator(operator, reason)
        await audit.record(transaction, by, "grant_credits", key, user_id, before, after, now)
        return receipt


async def reverse_spend(
    database: Database, user_id: str, entry_id: int | None, key: str | None, reason: str, now: datetime
) -> Receipt:
    """The spend is named by its entry, its key, or both. It can be of a wallet that moved into this one.

    The credits go to the wallet that now holds the spend's lots. The receipt has `user_id`'s balance.
    """
    spend = await _find_spend(database, user_id, entry_id, key)
    while True:
        path = await transfers.onward(database, spend["user_id"], spend["id"])
        holders = [spend["user_id"], *(transfer.to_user_id for transfer in path)]
        if user_id not in holders:
            raise NoSuchSpend
        async with database.transaction() as transaction:
            for locked in sorted({user_id, holders[-1]}):
                await store.lock(transaction, locked)
            if path != await transfers.onward(transaction, spend["user_id"], spend["id"]):
                continue  # The wallet moved while we waited for its lock.
            reversal_id = await transaction.fetchval(
                """SELECT id FROM ledger_entries
                   WHERE user_id = ANY($1) AND kind = 'reversal' AND idempotency_key = $2""",
                holders,
                str(spend["id"]),
            )
            if reversal_id is None:
                await _require_never_closed(transaction, spend["id"], path, holders[-1])
                reversal_id = await _post_reversal(transaction, holders[-1], spend, reason, now)
            return Receipt(await store.post_expiries(transaction, user_id, now), reversal_id)


async def _find_spend(sql: Sql, user_id: str, entry_id: int | None, key: str | None) -> asyncpg.Record:
    """A key names the user's own spend before one of a former wallet's."""
    former = [transfer.from_user_id for transfer in await transfers.inward(sql, user_id)]
    column = "id" if key is None else "idempotency_key"
    spend = await sql.fetchrow(
        f"""SELECT * FROM ledger_entries
            WHERE user_id = ANY($1) AND kind = 'spend' AND {column} = $2 AND id = coalesce($3, id)
            ORDER BY array_position($1, user_id) LIMIT 1""",
        [user_id, *former],
        entry_id if key is None else key,
        entry_id,
    )
    if spend is None:
        raise NoSuchSpend
    return spend


async def _require_never_closed(
    transaction: Sql, spend_id: int, path: list[transfers.Transfer], holder: str
) -> None:
    arrived = [spend_id, *(transfer.position for transfer in path)]
    closed = [transfer.closed_through for transfer in path]
    closed.append(await transaction.fetchval("SELECT closed_through FROM wallets WHERE user_id = $1", holder))
    if any(since <= through for since, through in zip(arrived, closed, strict=True)):
        raise WalletClosed


async def _post_reversal(
    transaction: Sql, user_id: str, spend: asyncpg.Record, reason: str, now: datetime
) -> int:
    drawn = {lot: -moved for lot, moved in zip(spend["moved_lot_ids"], spend["moved_credits"], strict=True)}
    spare_id = await store.open_lot(transaction, user_id, ("reversal", user_id, str(spend["id"])), now)
    [receipt] = await store.change(
        transaction,
        user_id,
        [*drawn, spare_id],
        now,
        lambda wallet: wallet.reverse_spend(-spend["credits"], drawn, wallet.lots[spare_id]),
        lambda _: Memo(reason or "Spend reversed", idempotency_key=str(spend["id"])),
    )
    await transaction.execute("DELETE FROM lots WHERE id = $1 AND NOT has_credits", spare_id)
    return receipt.entry_id
