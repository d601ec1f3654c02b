"""Spends, balances, manual grants, spend reversals and expiry."""

from datetime import datetime
from functools import partial
from typing import NamedTuple

import asyncpg

from paidup.context import Context
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.batcher import Batcher
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.jobs.kinds import EXPIRE_CREDITS, handles
from paidup.wallet import repository, transfers
from paidup.wallet.errors import (
    AlreadyExpired,
    KeyReused,
    NoSuchSpend,
    Overflow,
    SpendReversed,
    TooFewCredits,
    WalletClosed,
)
from paidup.wallet.model import Receipt
from paidup.wallet.repository import Memo

# So that a wallet which stays locked takes few of the pool's connections.
_ONE_WALLET_PATIENCE_SECONDS = 2
# A spend that draws on more would hold up the other wallets of its batch.
_MAX_LOTS_IN_A_SHARED_BATCH = 50
# MATERIALIZED, so that the function is called only for the rows that pass the condition.
_SPEND = """
    WITH wanted AS MATERIALIZED (
        SELECT * FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::text[]),
                             (SELECT $4::text[]), (SELECT $5::boolean[]))
            WITH ORDINALITY AS wanted (user_id, credits, key, description, allow_debt, place)
        WHERE {condition})
    SELECT place, outcome, new_balance, entry_id
    FROM wanted, wallet_spend(user_id, credits, key, description, allow_debt, $6, {max_lots})"""
# Skips locked wallets, so one wallet cannot delay the others or cause a deadlock.
# Also skips wallets with expiries due, as there may be any number to post.
_SPEND_FROM_FREE_WALLETS = _SPEND.format(
    condition="""user_id = ANY(ARRAY(
           SELECT user_id FROM wallets
           WHERE user_id = ANY((SELECT $1::text[])::text[]) AND coalesce(next_expiry_at > $6, true)
           FOR NO KEY UPDATE SKIP LOCKED))""",
    max_lots=_MAX_LOTS_IN_A_SHARED_BATCH,
)
_SPEND_FROM_ONE_WALLET = _SPEND.format(condition="true", max_lots="NULL")
UNNAMED_OPERATOR = "service token"


class Spend(NamedTuple):
    user_id: str
    credits: int
    key: str
    description: str
    allow_debt: bool


async def spend(
    sql: Sql,
    user_id: str,
    credits: int,
    key: str,
    description: str,
    now: datetime,
    *,
    allow_debt: bool = False,
) -> Receipt:
    """Spend in one round trip, through `wallet_spend` in the schema."""
    try:
        [row] = await sql.fetch(
            "SELECT * FROM wallet_spend($1, $2, $3, $4, $5, $6)",
            user_id,
            credits,
            key,
            description,
            allow_debt,
            now,
        )
    except asyncpg.NumericValueOutOfRangeError:
        raise Overflow from None
    return _receipt_of(row, credits)


class GroupedSpends:
    """Spends that arrive together share one statement. Each is answered after the commit."""

    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._free_wallets = Batcher(partial(self._run, _SPEND_FROM_FREE_WALLETS))
        self._one_wallet = Batcher(partial(self._run, _SPEND_FROM_ONE_WALLET), _ONE_WALLET_PATIENCE_SECONDS)

    async def spend(self, wanted: Spend) -> Receipt:
        user_id, credits, key, description, allow_debt = wanted
        try:
            # A spend that the shared batch skips goes in a batch for its wallet, which may wait.
            row = await self._free_wallets.submit(wanted) or await self._one_wallet.submit(wanted, user_id)
        except asyncpg.PostgresError:
            # The whole batch was rolled back, perhaps for another spend's fault.
            return await spend(
                self._database, user_id, credits, key, description, self._clock.now(), allow_debt=allow_debt
            )
        assert row is not None
        return _receipt_of(row, credits)

    async def _run(self, statement: str, batch: list[Spend]) -> list[asyncpg.Record | None]:
        rows = await self._database.fetch(statement, *zip(*batch, strict=True), self._clock.now())
        by_place = {row["place"]: row for row in rows if row["outcome"] != "too_large"}
        return [by_place.get(place) for place in range(1, len(batch) + 1)]


def _receipt_of(row: asyncpg.Record, credits: int) -> Receipt:
    if row["outcome"] == "too_few":
        raise TooFewCredits(row["new_balance"], credits)
    if row["outcome"] == "key_reused":
        raise KeyReused
    if row["outcome"] == "reversed":
        raise SpendReversed
    return Receipt(row["new_balance"], row["entry_id"])


async def balance(sql: Sql, user_id: str, now: datetime) -> int:
    query = f"SELECT {balance_sql('$2')} FROM wallets WHERE user_id = $1"
    return await sql.fetchval(query, user_id, now) or 0


def balance_sql(now: str) -> str:
    """SQL for the balance of the row `wallets`, less expiries that are due but not posted."""
    return f"""coalesce(wallets.balance, 0) - CASE WHEN wallets.next_expiry_at <= {now} THEN (
        SELECT coalesce(sum(remaining), 0)::bigint FROM lots
        WHERE lots.user_id = wallets.user_id AND has_credits AND expires_at <= {now}) ELSE 0 END"""


def next_expiry_sql(now: str) -> str:
    """SQL for when some credits of the row `wallets` next expire, and how many."""
    return f"""SELECT expires_at, sum(remaining)::bigint AS credits FROM lots
        WHERE wallets.next_expiry_at IS NOT NULL AND lots.user_id = wallets.user_id AND has_credits
          AND expires_at > {now}
        GROUP BY expires_at ORDER BY expires_at LIMIT 1"""


def spent_since_sql(since: str) -> str:
    """SQL for the net spend of the row `wallets` since a time. It is one index look-up."""
    return f"""greatest(0, coalesce(wallets.spent, 0) - coalesce((
        SELECT spent_after FROM ledger_entries AS entry
        WHERE entry.user_id = wallets.user_id AND entry.created_at < {since}
        ORDER BY entry.created_at DESC, entry.id DESC LIMIT 1), 0))"""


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
        await repository.lock(transaction, user_id)
        earlier = await transaction.fetchrow(
            """SELECT entry.id, balance_after,
                      (credits, description, expires_at, user_description)
                          IS NOT DISTINCT FROM ($3::bigint, $4::text, $5::timestamptz, $6::text) AS is_same
               FROM ledger_entries AS entry JOIN lots ON lots.id = lot_id
               WHERE entry.user_id = $1 AND kind = 'grant' AND idempotency_key = $2""",
            user_id,
            key,
            credits,
            reason,
            expires_at,
            user_description,
        )
        if earlier is not None:
            if not earlier["is_same"]:
                raise KeyReused
            return Receipt(earlier["balance_after"], earlier["id"])
        if expires_at is not None and expires_at <= now:
            raise AlreadyExpired
        lot_id = await repository.open_lot(transaction, user_id, ("goodwill", user_id, key), now, expires_at)
        [receipt] = await repository.change(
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


@handles(EXPIRE_CREDITS)
async def expire_credits(ctx: Context) -> None:
    """Post due expiries to the ledger. Reads and spends ignore expired credits even if this is late."""
    database, now = ctx.database, ctx.clock.now()
    while due := await database.fetch(
        "SELECT user_id FROM wallets WHERE next_expiry_at <= $1 LIMIT 500", now
    ):
        for row in due:
            await repository.post_expiries(database, row["user_id"], now)


async def reverse_spend(
    database: Database, user_id: str, entry_id: int | None, key: str | None, reason: str, now: datetime
) -> Receipt:
    """Reverse a spend, named by entry, key or both. It may be from a wallet merged into this one.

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
                await repository.lock(transaction, locked)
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
            return Receipt(await repository.post_expiries(transaction, user_id, now), reversal_id)


async def _find_spend(sql: Sql, user_id: str, entry_id: int | None, key: str | None) -> asyncpg.Record:
    """Find a spend, preferring the user's own wallet to a former one."""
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
    spare_id = await repository.open_lot(transaction, user_id, ("reversal", user_id, str(spend["id"])), now)
    [receipt] = await repository.change(
        transaction,
        user_id,
        [*drawn, spare_id],
        now,
        lambda wallet: wallet.reverse_spend(-spend["credits"], drawn, wallet.lots[spare_id]),
        lambda _: Memo(reason or "Spend reversed", idempotency_key=str(spend["id"])),
    )
    await transaction.execute("DELETE FROM lots WHERE id = $1 AND NOT has_credits", spare_id)
    return receipt.entry_id
