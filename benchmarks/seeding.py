"""Wallets with a history, written straight into the tables. Spending them into being would take minutes."""

import asyncpg

from benchmarks.traffic import BUSY_USER
from paidup.jobs.kinds import APPLY_EVENT

_LOT_CREDITS = 10**9

# Each user has a running subscription, a completed payment, a lot that expires and one that does not.
_WALLETS = f"""
    WITH wallet AS (
        INSERT INTO wallets (user_id, balance, spent, next_expiry_at, last_entry_at)
        SELECT user_id, 2 * {_LOT_CREDITS} - spends, spends, now() + interval '20 days', now() FROM seeded),
    subscription AS (
        INSERT INTO subscriptions (id, version, snapshot, user_id, status, item_price_id, created_at,
                                   current_term_start, current_term_end)
        SELECT 'plan-of-' || user_id, 1,
               json_build_object(
                   'id', 'plan-of-' || user_id, 'customer_id', user_id, 'status', 'active',
                   'subscription_items', '[{{"item_price_id": "pro-USD", "item_type": "plan"}}]'::json),
               user_id, 'active', 'pro-USD', now() - interval '1 year',
               now() - interval '10 days', now() + interval '20 days' FROM seeded),
    payment AS (
        INSERT INTO payments (id, state, user_id, recorded_amount, received_at, updated_at)
        SELECT 'payment-of-' || user_id, 'completed', user_id, 0, now(), now() FROM seeded)
    INSERT INTO lots (user_id, source_kind, source_id, source_part, given, remaining, paid_amount, expires_at,
                      created_at)
    SELECT user_id, 'goodwill', user_id, expires::text, {_LOT_CREDITS},
           {_LOT_CREDITS} - spends * expires::int, 0,
           CASE WHEN expires THEN now() + interval '20 days' END, now() - interval '1 year'
    FROM seeded, unnest(ARRAY[true, false]) AS expires"""
_GRANTS = """
    INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, lot_id, moved_lot_ids,
                                moved_credits, created_at)
    SELECT user_id, 'grant', given, sum(given) OVER (PARTITION BY user_id ORDER BY id), 0, id, ARRAY[id],
           ARRAY[given], created_at FROM lots ORDER BY id"""
# In the order of time, so that one wallet's entries are scattered as they would be.
_SPENDS = f"""
    INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, moved_lot_ids,
                                moved_credits, idempotency_key, created_at)
    SELECT user_id, 'spend', -1, 2 * {_LOT_CREDITS} - n, n, ARRAY[lots.id], '{{-1}}', md5(user_id || n),
           now() - interval '360 days' * (1 - n::float8 / spends) AS posted_at
    FROM seeded JOIN lots USING (user_id), generate_series(1, spends) AS n
    WHERE expires_at IS NOT NULL ORDER BY posted_at"""


async def seed(sql: asyncpg.Connection, wallets: int, entries: int) -> None:
    """Half of the spends are the busy user's."""
    spends = entries - 2 * wallets
    each = spends // 2 // (wallets - 1)
    await sql.execute("CREATE TEMPORARY TABLE seeded (user_id text, spends bigint)")
    await sql.execute("INSERT INTO seeded SELECT 'user-' || generate_series(1, $1), $2", wallets, each)
    await sql.execute(
        "UPDATE seeded SET spends = $2 WHERE user_id = $1", BUSY_USER, spends - each * (wallets - 1)
    )
    for statement in (_WALLETS, _GRANTS, "ANALYZE seeded, lots", _SPENDS):
        await sql.execute(statement)
    await tidy(sql)


async def add_lots(sql: asyncpg.Connection, count: int) -> None:
    """For the busy user. Each has an expiry of its own, and all have credits left."""
    await sql.execute(
        """WITH wallet AS (UPDATE wallets SET balance = balance + 100 * $2 WHERE user_id = $1 RETURNING *),
                made AS (
                    INSERT INTO lots (user_id, source_kind, source_id, source_part, given, remaining,
                                      paid_amount, expires_at, created_at)
                    SELECT $1, 'goodwill', $1, n, 100, 100, 0,
                           now() + interval '30 days' + n * interval '1 s', now()
                    FROM generate_series(1, $2) AS n RETURNING id, source_part::int AS n)
           INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, lot_id,
                                       moved_lot_ids, moved_credits, created_at)
           SELECT $1, 'grant', 100, balance - 100 * ($2 - n), spent, id, ARRAY[id], '{100}', now()
           FROM made, wallet ORDER BY n""",
        BUSY_USER,
        count,
    )
    await tidy(sql)


async def add_backlog(sql: asyncpg.Connection, count: int) -> None:
    """Events that change nothing, so that what is timed is the queue. The first is due first."""
    await sql.execute(
        """WITH events AS (
               INSERT INTO chargebee_events (id, event_type, occurred_at, snapshots)
               SELECT 'backlog-' || n, 'customer_changed', now() - ($1 - n) * interval '1 ms', '{}'
               FROM generate_series(1, $1) AS n RETURNING id, occurred_at)
           INSERT INTO jobs (queue, kind, subject, run_at, created_at)
           SELECT $2, $3, id, occurred_at, now() FROM events""",
        count,
        APPLY_EVENT.queue,
        APPLY_EVENT.name,
    )
    await tidy(sql)


async def tidy(sql: asyncpg.Connection) -> None:
    """Or Postgres would do this during the measurement."""
    await sql.execute("VACUUM ANALYZE")
    await sql.execute("CHECKPOINT")
