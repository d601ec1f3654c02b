"""The tables of automatic top-ups, and the facts that decide one."""

from datetime import datetime, timedelta

from paidup.checkout import catalog
from paidup.context import Context
from paidup.customers import repository as customers
from paidup.customers.merges import Cause
from paidup.customers.service import may_be_merged
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql
from paidup.jobs.kinds import AUTO_TOP_UP
from paidup.payments import checkout_charges, lost_payments
from paidup.payments import repository as payments
from paidup.top_ups.policy import Decision, Facts, Progress, Purchase, Setting, State, Terms
from paidup.wallet import alerts
from paidup.wallet import repository as wallets

# An older purchase is past most refunds.
_PURCHASES_WITHIN = timedelta(days=120)
# A checkout without a charge cost nothing, and has its credits once it is fulfilled.
# A charge without a checkout was read back from Primer after a restore.
_PURCHASES = """
    SELECT checkouts.created_at, CASE
        WHEN charges.state IN ('declined', 'refused', 'void') AND paid_at IS NULL THEN 'not_paid'
        WHEN payments.state = 'declined' AND paid_at IS NOT NULL OR json_array_length(refunds) > 0
            THEN 'returned'
        WHEN payments.state = 'needs_review' AND reason = 'unpriced_item' THEN 'in_review'
        WHEN payments.state = 'needs_review' THEN CASE
            WHEN EXISTS (SELECT FROM findings WHERE subject = payments.id AND state = 'open') THEN 'in_review'
            ELSE 'done' END
        WHEN payments.state = 'completed' OR fulfilled_at IS NOT NULL AND charges.state IS NULL THEN 'done'
        WHEN refusal IS NOT NULL THEN 'not_paid'
        ELSE 'under_way' END
    FROM (SELECT id, created_at, fulfilled_at, refusal FROM checkouts
          WHERE user_id = ANY($1) AND created_at > $2 AND is_automatic
          UNION ALL
          SELECT invoice_id, created_at, NULL, NULL FROM charges
          WHERE user_id = ANY($1) AND created_at > $2 AND payment_type = 'UNSCHEDULED'
            AND NOT EXISTS (SELECT FROM checkouts WHERE id = charges.invoice_id)) AS checkouts
    LEFT JOIN charges ON charges.invoice_id = checkouts.id
    LEFT JOIN payments ON payments.id = charges.payment_id"""


async def setting_of(sql: Sql, user_id: str) -> Setting | None:
    row = await sql.fetchrow("SELECT * FROM auto_top_ups WHERE user_id = $1", user_id)
    if row is None:
        return None
    return Setting(
        user_id,
        row["item_price_id"],
        row["threshold"],
        row["max_per_month"],
        Terms(row["price"], row["currency"], row["credits"]),
        row["set_at"],
        row["known_disputes"],
    )


async def facts_of(ctx: Context, sql: Sql, user_id: str) -> Facts | None:
    """Return None if the user has no automatic top-up. It posts due expiries, which locks the wallet."""
    setting, now = await setting_of(sql, user_id), ctx.clock.now()
    if setting is None:
        return None
    user_ids = [user_id, *await customers.former_ids(sql, user_id)]
    product = await catalog.mirrored_product(ctx, sql, setting.item_price_id)
    charges, disputes = await checkout_charges.of_account(sql, user_id), await count_disputes(sql, user_id)
    deletion = await customers.deletion_of(sql, user_id)
    merged_at = (await wallets.last_emptied(sql, [user_id])).get(user_id)
    departures = await customers.departures_from(sql, user_id)
    # Purchases before the balance: one that is done has its credits in it.
    rows = await sql.fetch(_PURCHASES, user_ids, now - _PURCHASES_WITHIN)
    return Facts(
        now=now,
        setting=setting,
        balance=await alerts.level_of(sql, user_id, now),
        was_clawed_back=await alerts.was_last_lowered_by_others(sql, user_id, setting.set_at),
        terms=Terms(product.price, product.currency_code, product.credits) if product else None,
        purchases=[Purchase(created_at, Progress(progress)) for created_at, progress in rows],
        charges=charges,
        disputes=disputes,
        merged_at=merged_at,
        deleted_at=from_unix(deletion.at) if deletion else None,
        is_held_by_a_restore=await lost_payments.holds_charges(sql, user_ids),
        may_be_merged=await may_be_merged(sql, user_id),
        has_unexplained_departure=any(it.cause is Cause.UNKNOWN for it in departures.values()),
    )


async def count_disputes(sql: Sql, user_id: str) -> int:
    user_ids = [user_id, *await customers.former_ids(sql, user_id)]
    return sum([len(it.disputes) for each in user_ids for it in await payments.paid_by(sql, each)])


async def put(transaction: Sql, setting: Setting) -> None:
    await transaction.execute(
        """INSERT INTO auto_top_ups (user_id, item_price_id, threshold, max_per_month, price, currency,
                                     credits, set_at, known_disputes, state, reason, bought, looked_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, '', 0, $8)
           ON CONFLICT (user_id) DO UPDATE
           SET item_price_id = $2, threshold = $3, max_per_month = $4, price = $5, currency = $6,
               credits = $7, set_at = $8, known_disputes = $9""",
        setting.user_id,
        setting.item_price_id,
        setting.threshold,
        setting.max_per_month,
        setting.agreed.price,
        setting.agreed.currency,
        setting.agreed.credits,
        setting.set_at,
        setting.known_disputes,
        State.ON,
    )


async def delete(transaction: Sql, user_id: str) -> None:
    await transaction.execute("DELETE FROM auto_top_ups WHERE user_id = $1", user_id)
    await alerts.set_level(transaction, user_id, None)


async def save(transaction: Sql, facts: Facts, decision: Decision) -> None:
    """Store the decision. Unless the balance is low already, have the wallet say when it is."""
    user_id = facts.setting.user_id
    await transaction.execute(
        """UPDATE auto_top_ups SET state = $2, reason = $3, next_at = $4, bought = $5, looked_at = $6
           WHERE user_id = $1""",
        user_id,
        decision.state,
        decision.reason,
        decision.at,
        facts.bought_this_month,
        facts.now,
    )
    await alerts.set_level(transaction, user_id, None if facts.is_low else facts.setting.threshold)


async def request_with_key(sql: Sql, user_id: str, key: str) -> str | None:
    request: str | None = await sql.fetchval(
        """SELECT request FROM auto_top_up_requests
           WHERE user_id = $1 AND idempotency_key IN ($2, erased_key($1, $2))""",
        user_id,
        key,
    )
    return request


async def add_request(transaction: Sql, user_id: str, key: str, request: str) -> None:
    await transaction.execute("INSERT INTO auto_top_up_requests VALUES ($1, $2, $3)", user_id, key, request)


async def due(sql: Sql, by: datetime) -> dict[str, datetime]:
    """Return when to decide again: those whose wait ends by then, or whose job died before it decided."""
    rows = await sql.fetch(
        """SELECT user_id, next_at FROM auto_top_ups WHERE next_at <= $1
           UNION ALL
           SELECT subject, finished_at FROM jobs JOIN auto_top_ups ON auto_top_ups.user_id = subject
           WHERE jobs.state = 'dead' AND kind = $2 AND finished_at > looked_at""",
        by,
        AUTO_TOP_UP.name,
    )
    return {row[0]: row[1] for row in rows}
