"""Posts opening balances to many wallets at once, and undoes them.

Posting is `Wallet.settle` for a new lot, as set-based SQL over the temporary table `incoming`.
Neither raises an event.
"""

from collections import defaultdict
from collections.abc import Sequence
from datetime import datetime
from functools import partial

from paidup.events import outbox
from paidup.infra.database import Sql
from paidup.infra.errors import RetryLater
from paidup.wallet import repository
from paidup.wallet.model import SPENDING_ORDER_SQL, Wallet
from paidup.wallet.repository import Memo
from paidup.wallet.service import balance_sql

SOURCE_KIND = "opening"
STAGE = """CREATE TEMPORARY TABLE incoming (
    line bigint NOT NULL, user_id text NOT NULL, credits bigint NOT NULL, expires_at timestamptz
) ON COMMIT DROP"""
# The rows of `incoming` in the shape of `opening_balances`.
BY_USER = """
    SELECT user_id, min(line) AS line, array_agg(credits ORDER BY expires_at) AS credits,
           array_agg(expires_at ORDER BY expires_at) AS expiries
    FROM incoming GROUP BY user_id"""


def still_good_sql(now: str) -> str:
    """Leave out credits that expired before their import, so that they pay off no debt."""
    return f"(incoming.expires_at IS NULL OR incoming.expires_at > {now})"


_NEXT_WARNING = """wallet_next_warning(
    (balance + held + added.credits)::bigint, (SELECT threshold FROM low_balance))"""
# Debt is paid first, so a new lot keeps only what leaves the balance above zero. A negative opening balance,
# which is its user's only row, draws on the other lots in spending order and leaves the rest as debt.
_POST = f"""
    WITH part AS (
        SELECT user_id, credits, expires_at, spent, greatest(last_entry_at, $1) AS posted_at,
               (row_number() OVER in_order)::text AS source_part,
               (balance + sum(credits) OVER in_order)::bigint AS balance_after
        FROM incoming JOIN wallets USING (user_id)
        WHERE credits <> 0 AND {still_good_sql("$1")}
        WINDOW in_order AS (PARTITION BY user_id ORDER BY expires_at)
    ), opened AS (
        INSERT INTO lots (user_id, source_kind, source_id, source_part, given, remaining, paid_amount,
                          expires_at, created_at)
        SELECT user_id, '{SOURCE_KIND}', user_id, source_part, credits,
               greatest(0, least(credits, balance_after)), 0, expires_at, $1
        FROM part
        RETURNING id, user_id, source_part, remaining
    ), draw AS (
        SELECT lots.id, user_id,
               least(remaining, remaining - sum(remaining) OVER in_order - credits)::bigint AS credits
        FROM incoming JOIN lots USING (user_id) WHERE credits < 0 AND has_credits
        WINDOW in_order AS (PARTITION BY user_id ORDER BY {SPENDING_ORDER_SQL})
    ), drawn AS (
        UPDATE lots SET remaining = remaining - draw.credits
        FROM draw WHERE lots.id = draw.id AND draw.credits > 0
    ), taken AS (
        SELECT user_id, array_agg(id ORDER BY id) AS lot_ids, array_agg(-credits ORDER BY id) AS moved
        FROM draw WHERE credits > 0 GROUP BY user_id
    ), posted AS (
        INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, lot_id,
                                    moved_lot_ids, moved_credits, description, created_at)
        SELECT user_id, CASE WHEN credits > 0 THEN 'grant' ELSE 'clawback' END, credits, balance_after,
               spent, opened.id,
               CASE WHEN remaining > 0 THEN ARRAY[opened.id] ELSE coalesce(taken.lot_ids, '{{}}') END,
               CASE WHEN remaining > 0 THEN ARRAY[remaining] ELSE coalesce(taken.moved, '{{}}') END,
               'Opening balance', posted_at
        FROM part JOIN opened USING (user_id, source_part) LEFT JOIN taken USING (user_id)
        ORDER BY user_id, expires_at
    )
    UPDATE wallets
    SET balance = balance + added.credits, last_entry_at = added.posted_at,
        next_expiry_at = least(next_expiry_at, added.expires_at),
        warn_below = {_NEXT_WARNING}, alert_below = greatest({_NEXT_WARNING}, top_up_below)
    FROM (SELECT user_id, sum(credits) AS credits, max(posted_at) AS posted_at,
                 min(expires_at) FILTER (WHERE balance_after > 0) AS expires_at
          FROM part GROUP BY user_id) AS added
    WHERE wallets.user_id = added.user_id"""

# The wallets in which an undone import has drawn on other lots, with the lots that take its place.
_REIMPORTED = f"""
    SELECT undone.user_id, array_agg(DISTINCT undone.id), array_agg(DISTINCT new.id)
    FROM lots AS undone JOIN lots AS new USING (user_id, source_kind, source_id)
    WHERE source_kind = '{SOURCE_KIND}' AND undone.source_part LIKE 'undone %'
      AND jsonb_path_exists(undone.takings, '$[*] ? (@.lot_id != $own)', jsonb_build_object('own', undone.id))
      AND new.created_at = $1 AND new.expires_at IS NOT NULL
    GROUP BY 1"""
# The lots of an import that has not been undone. After a merge, they are not in their source's wallet.
_LOTS = f"""lots WHERE source_kind = '{SOURCE_KIND}' AND source_part NOT LIKE 'undone %'
    AND source_id IN (SELECT user_id FROM opening_balances WHERE imported_at = $1 {{}})"""
# What undoing the import of $1 takes at $2, and how many wallets it leaves below zero.
UNDOING = f"""
    SELECT sum(credits), count(*) FILTER (WHERE credits > 0 AND credits > {balance_sql("$2")})
    FROM (SELECT user_id,
                 sum(given - expired - CASE WHEN expires_at <= $2 THEN remaining ELSE 0 END) AS credits
          FROM {_LOTS.format("")} GROUP BY 1) AS taken JOIN wallets USING (user_id)"""


async def lock(transaction: Sql) -> None:
    # One statement, so that new and existing wallets are locked in the order of Python's `sorted`,
    # as `invoices.sync` locks them. A conflict locks its row even with `WHERE false`.
    await transaction.execute(
        """INSERT INTO wallets (user_id)
           SELECT user_id FROM incoming GROUP BY user_id ORDER BY user_id COLLATE "C"
           ON CONFLICT (user_id) DO UPDATE SET balance = wallets.balance WHERE false"""
    )


async def post(transaction: Sql, now: datetime) -> None:
    """Post `incoming`. The caller holds the locks. A user imported before violates a unique key."""
    await transaction.execute(
        """SELECT count(wallet_lock(user_id, $1)) FROM wallets
           WHERE next_expiry_at <= $1 AND user_id IN (SELECT user_id FROM incoming)""",
        now,
    )
    await transaction.execute(
        f"""INSERT INTO opening_balances (user_id, credits, expiries, imported_at)
            SELECT user_id, credits, expiries, $1 FROM ({BY_USER}) AS given""",
        now,
    )
    await transaction.execute(_POST, now)
    memo = Memo("Opening balance imported anew")
    for user_id, undone_ids, new_ids in await transaction.fetch(_REIMPORTED, now):
        act = partial(_repay_lenders, undone_ids, new_ids)
        await repository.change(transaction, user_id, undone_ids + new_ids, now, act, lambda _: memo)


async def users_of(sql: Sql, imported_at: datetime) -> list[str]:
    rows = await sql.fetch(
        "SELECT user_id FROM opening_balances WHERE imported_at = $1 ORDER BY 1", imported_at
    )
    return [row[0] for row in rows]


async def undo(transaction: Sql, user_ids: Sequence[str], imported_at: datetime, now: datetime) -> None:
    """Claw back these users' opening balances, to allow another import."""
    query = f"SELECT id, user_id FROM {_LOTS.format('AND user_id = ANY($2)')}"
    holders = {row["user_id"] for row in await transaction.fetch(query, imported_at, user_ids)}
    for holder in sorted(holders):
        await repository.lock(transaction, holder)
    lots_of: dict[str, list[int]] = defaultdict(list)
    for lot_id, holder in await transaction.fetch(query, imported_at, user_ids):
        lots_of[holder].append(lot_id)
    if not lots_of.keys() <= holders:
        raise RetryLater("a wallet has just moved to another customer; run it again")
    for holder in lots_of:
        await repository.post_expiries(transaction, holder, now)
    await outbox.silence(transaction)
    for holder, lot_ids in lots_of.items():
        act = partial(_claw_back, lot_ids)
        await repository.change(
            transaction,
            holder,
            lot_ids,
            now,
            act,
            lambda _: Memo("Opening balance undone"),
            takes=repository.EVERYTHING,
        )
    await transaction.execute(
        "UPDATE lots SET source_part = 'undone ' || id WHERE id = ANY($1)",
        [lot_id for lot_ids in lots_of.values() for lot_id in lot_ids],
    )
    await transaction.execute(
        "DELETE FROM opening_balances WHERE imported_at = $1 AND user_id = ANY($2)", imported_at, user_ids
    )


def _repay_lenders(undone_ids: list[int], new_ids: list[int], wallet: Wallet) -> None:
    for lot_id in undone_ids:
        wallet.repay_lenders(wallet.lots[lot_id], [wallet.lots[it] for it in new_ids])


def _claw_back(lot_ids: list[int], wallet: Wallet) -> None:
    for lot_id in lot_ids:
        wallet.settle(wallet.lots[lot_id], 0)
