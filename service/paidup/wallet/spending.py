"""Spending and reading a balance. The spend itself is `wallet_spend` in the schema: one round trip."""

from datetime import datetime

import asyncpg

from paidup.infra.database import Sql
from paidup.wallet.errors import KeyReused, Overflow, SpendReversed, TooFewCredits
from paidup.wallet.model import Receipt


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
    return receipt_of(row, credits)


def receipt_of(row: asyncpg.Record, credits: int) -> Receipt:
    """Reads what `wallet_spend` returned."""
    if row["outcome"] == "too_few":
        raise TooFewCredits(row["new_balance"], credits)
    if row["outcome"] == "key_reused":
        raise KeyReused
    if row["outcome"] == "reversed":
        raise SpendReversed
    return Receipt(row["new_balance"], row["entry_id"])


def balance_sql(now: str) -> str:
    """The balance of the row `wallets`, without credits whose expiry is due but not yet posted."""
    return f"""coalesce(wallets.balance, 0) - CASE WHEN wallets.next_expiry_at <= {now} THEN (
        SELECT coalesce(sum(remaining), 0)::bigint FROM lots
        WHERE lots.user_id = wallets.user_id AND has_credits AND expires_at <= {now}) ELSE 0 END"""


def next_expiry_sql(now: str) -> str:
    """A subquery for the row `wallets`: when some of its balance next expires, and how much."""
    return f"""SELECT expires_at, sum(remaining)::bigint AS credits FROM lots
        WHERE wallets.next_expiry_at IS NOT NULL AND lots.user_id = wallets.user_id AND has_credits
          AND expires_at > {now}
        GROUP BY expires_at ORDER BY expires_at LIMIT 1"""


def spent_since_sql(since: str) -> str:
    """The net spend of the row `wallets` since a time: one index look-up, however long the ledger."""
    return f"""greatest(0, coalesce(wallets.spent, 0) - coalesce((
        SELECT spent_after FROM ledger_entries AS entry
        WHERE entry.user_id = wallets.user_id AND entry.created_at < {since}
        ORDER BY entry.created_at DESC, entry.id DESC LIMIT 1), 0))"""


async def balance(sql: Sql, user_id: str, now: datetime) -> int:
    return (
        await sql.fetchval(f"SELECT {balance_sql('$2')} FROM wallets WHERE user_id = $1", user_id, now) or 0
    )
