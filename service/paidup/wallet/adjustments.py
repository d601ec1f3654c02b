"""Credits that an operator adds or removes. Each adjustment has a lot of its own, which no sync looks at."""

from dataclasses import dataclass
from datetime import datetime

import asyncpg
import msgspec

from paidup.infra.database import Sql
from paidup.wallet import repository
from paidup.wallet.repository import Memo

SOURCE_KIND = "adjustment"


@dataclass(frozen=True)
class Adjustment:
    user_id: str
    number: int
    # Below zero for a removal.
    credits: int
    expires_at: datetime | None
    operator: str
    balance_after: int
    created_at: datetime


def _adjustment_of(row: asyncpg.Record) -> Adjustment:
    return msgspec.convert(dict(row), Adjustment)


async def latest(sql: Sql, user_id: str) -> Adjustment | None:
    row = await sql.fetchrow(
        "SELECT * FROM adjustments WHERE user_id = $1 ORDER BY number DESC LIMIT 1", user_id
    )
    return None if row is None else _adjustment_of(row)


async def of_preview(sql: Sql, user_id: str, code: str) -> Adjustment | None:
    row = await sql.fetchrow(
        "SELECT * FROM adjustments WHERE user_id = $1 AND preview_code = $2", user_id, code
    )
    return None if row is None else _adjustment_of(row)


async def moved_since(sql: Sql, account: str, since: datetime) -> int:
    """Additions and removals both count."""
    query = "SELECT sum(abs(credits))::bigint FROM adjustments WHERE account = $1 AND created_at > $2"
    return await sql.fetchval(query, account, since) or 0


async def has_entries_after(sql: Sql, user_id: str, position: int) -> bool:
    query = "SELECT true FROM ledger_entries WHERE user_id = $1 AND id > $2 LIMIT 1"
    return bool(await sql.fetchval(query, user_id, position))


async def post(
    transaction: Sql,
    user_id: str,
    number: int,
    credits: int,
    expires_at: datetime | None,
    operator: str,
    account: str,
    code: str,
    now: datetime,
) -> Adjustment:
    """The caller holds the wallet's lock. The user reads the entry's words, so they give no reason."""
    lot_id = await repository.open_lot(
        transaction, user_id, (SOURCE_KIND, user_id, str(number)), now, expires_at
    )
    [receipt] = await repository.change(
        transaction,
        user_id,
        [lot_id],
        now,
        lambda wallet: wallet.settle(wallet.lots[lot_id], credits),
        lambda _: Memo(f"Credits {'added' if credits > 0 else 'removed'} by support"),
        takes=max(0, -credits),
    )
    [row] = await transaction.fetch(
        """INSERT INTO adjustments (user_id, number, credits, expires_at, operator, account, preview_code,
                                    balance_after, created_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9) RETURNING *""",
        user_id,
        number,
        credits,
        expires_at,
        operator,
        account,
        code,
        receipt.balance,
        now,
    )
    return _adjustment_of(row)
