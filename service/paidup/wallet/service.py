"""Balances, manual grants and the expiry of credits."""

from datetime import datetime

from paidup.context import Context
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.database import Database, Sql
from paidup.infra.statements import Statement, only_value
from paidup.jobs.kinds import EXPIRE_CREDITS, handles
from paidup.wallet import holds, repository
from paidup.wallet.errors import AlreadyExpired, KeyReused
from paidup.wallet.model import Receipt
from paidup.wallet.repository import Memo

UNNAMED_OPERATOR = "service token"


async def balance(sql: Sql, user_id: str, now: datetime) -> int:
    return await reading_balance(user_id, now).run(sql)


def reading_balance(user_id: str, now: datetime) -> Statement[int]:
    query = f"SELECT {balance_sql('$2')} FROM wallets WHERE user_id = $1"
    return Statement(query, (user_id, now), lambda rows: only_value(rows) or 0)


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
    await holds.expire(database, user_id, now)
    async with database.transaction() as transaction:
        await repository.lock(transaction, user_id)
        earlier = await transaction.fetchrow(
            """SELECT entry.id, balance_after,
                      (credits, expires_at) IS NOT DISTINCT FROM ($3::bigint, $5::timestamptz) AND (
                          idempotency_key <> $2  -- Its words were erased.
                          OR (description, user_description) IS NOT DISTINCT FROM ($4::text, $6::text)
                      ) AS is_same
               FROM ledger_entries AS entry JOIN lots ON lots.id = lot_id
               WHERE entry.user_id = $1 AND kind = 'grant' AND idempotency_key IN ($2, erased_key($1, $2))""",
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
