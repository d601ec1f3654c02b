"""A wallet's low-balance alert. A spend, a capture or an expiry fires it, once.

Held credits count as the wallet's until they are captured, as they may all come back.
"""

from datetime import datetime

from paidup.infra.database import Sql


async def set_level(transaction: Sql, user_id: str, below: int | None) -> None:
    """The caller has read the balance under the wallet's lock, so that no spend falls in between."""
    await transaction.execute(
        """UPDATE wallets SET top_up_below = $2, alert_below = greatest($2, warn_below)
           WHERE user_id = $1 AND top_up_below IS DISTINCT FROM $2""",
        user_id,
        below,
    )


async def fire_if_low(transaction: Sql, user_id: str, now: datetime) -> None:
    await transaction.execute(
        "SELECT wallet_alert(user_id, $2) FROM wallets WHERE user_id = $1 AND balance + held < alert_below",
        user_id,
        now,
    )


async def level_of(sql: Sql, user_id: str, now: datetime) -> int:
    """Return what the alert watches: the balance and what is held. It posts due expiries."""
    return await sql.fetchval("SELECT balance + held FROM wallet_lock($1, $2)", user_id, now) or 0


async def next_expiries(sql: Sql, by: datetime) -> dict[str, datetime]:
    """Return when credits next expire in each wallet that has an alert, if they do by then."""
    rows = await sql.fetch(
        "SELECT user_id, next_expiry_at FROM wallets WHERE next_expiry_at <= $1 AND top_up_below IS NOT NULL",
        by,
    )
    return {row[0]: row[1] for row in rows}


async def was_last_lowered_by_others(sql: Sql, user_id: str, since: datetime) -> bool:
    """Whether the last fall of the level since then was neither a spend nor an expiry."""
    kind = await sql.fetchval(
        """SELECT kind FROM ledger_entries
           WHERE user_id = $1 AND created_at >= $2 AND credits < 0 AND kind <> 'hold'
           ORDER BY created_at DESC, id DESC LIMIT 1""",
        user_id,
        since,
    )
    return kind not in (None, "spend", "expiry")
