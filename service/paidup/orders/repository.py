"""The checkouts table."""

from collections.abc import Collection
from datetime import datetime

import asyncpg
import msgspec

from paidup.infra.database import Sql, to_json
from paidup.orders.model import Checkout, CheckoutKind, Order, Quote, quantities
from paidup.providers.chargebee.records import Invoice, SubscriptionItem
from paidup.providers.writes import Action

UNFULFILLED = "invoice_id IS NULL AND fulfilled_at IS NULL AND refusal IS NULL"
_BEING_FULFILLED = f"""{UNFULFILLED} AND (
    SELECT state NOT IN ('done', 'refused') FROM intents
    WHERE intents.invoice_id = checkouts.id AND action = '{Action.RAISE_INVOICE}'
    ORDER BY number DESC LIMIT 1)"""


def checkout_of(row: asyncpg.Record) -> Checkout:
    if row["request"] is not None:
        order = msgspec.json.decode(row["request"], type=Order)
        quote = msgspec.json.decode(row["quote"], type=Quote)
    elif row["kind"] == CheckoutKind.INVOICE:
        order, quote = Order(invoice_id=row["invoice_id"]), Quote()
    else:
        price_id, quantity = row["item_price_id"], row["quantity"]
        item = SubscriptionItem(item_price_id=price_id, quantity=quantity if quantity > 1 else None)
        order, quote = Order(item_price_id=price_id, quantity=quantity), Quote(items=(item,))
    return msgspec.convert({**row, "order": order, "quote": quote}, Checkout)


async def get(sql: Sql, checkout_id: str) -> Checkout | None:
    row = await sql.fetchrow("SELECT * FROM checkouts WHERE id = $1", checkout_id)
    return None if row is None else checkout_of(row)


async def with_key(sql: Sql, user_id: str, key: str) -> Checkout | None:
    row = await sql.fetchrow(
        "SELECT * FROM checkouts WHERE user_id = $1 AND idempotency_key IN ($2, erased_key($1, $2))",
        user_id,
        key,
    )
    return None if row is None else checkout_of(row)


async def has_any(sql: Sql, user_id: str) -> bool:
    return bool(await sql.fetchval("SELECT true FROM checkouts WHERE user_id = $1 LIMIT 1", user_id))


async def replaced_by(sql: Sql, checkout: Checkout) -> list[str]:
    """Return the user's open sessions that must not be paid as well as this checkout."""
    if not checkout.can_have_rivals:
        return []
    rows = await sql.fetch(
        "SELECT * FROM checkouts WHERE user_id = $1 AND id <> $2 AND expires_at > $3 AND client_token <> ''",
        checkout.user_id,
        checkout.id,
        checkout.created_at,
    )
    return [other.id for other in map(checkout_of, rows) if checkout.is_rival_of(other)]


async def coupons_used_by(sql: Sql, user_ids: Collection[str]) -> set[str]:
    rows = await sql.fetch(
        """SELECT * FROM checkouts
           WHERE user_id = ANY($1) AND fulfilled_at IS NOT NULL AND request -> 'coupon_codes' IS NOT NULL""",
        list(user_ids),
    )
    return {coupon for row in rows for coupon in checkout_of(row).coupons}


async def that_may_have_raised(sql: Sql, invoice: Invoice) -> list[Checkout]:
    """Return unfulfilled checkouts whose invoice this may be. The poller can see it before they know."""
    own_id = invoice.subscription_id if invoice.first_invoice else None
    rows = await sql.fetch(
        f"SELECT * FROM checkouts WHERE (id = ANY($1) OR subscription_id = ANY($2)) AND {UNFULFILLED}",
        list(filter(None, (invoice.po_number, own_id))),
        invoice.recurring_subscription_ids,
    )
    return [checkout_of(row) for row in rows]


async def orders_for(sql: Sql, invoice_id: str) -> list[str]:
    """Return the order ids that a payment for the invoice may name: its own, and its checkouts'."""
    rows = await sql.fetch("SELECT id FROM checkouts WHERE invoice_id = $1", invoice_id)
    return [invoice_id, *(row["id"] for row in rows)]


async def for_invoice(sql: Sql, invoice_id: str) -> list[Checkout]:
    rows = await sql.fetch("SELECT * FROM checkouts WHERE invoice_id = $1", invoice_id)
    return [checkout_of(row) for row in rows]


async def lock_invoice(transaction: Sql, invoice_id: str) -> None:
    """Take this before checking that no other checkout was fulfilled with the invoice."""
    await transaction.execute("SELECT pg_advisory_xact_lock(hashtextextended($1, 0))", f"raised:{invoice_id}")


async def times_fulfilled_by_others(sql: Sql, invoice_id: str, checkout_id: str) -> list[datetime]:
    others = [it for it in await for_invoice(sql, invoice_id) if it.id != checkout_id]
    return [it.fulfilled_at for it in others if it.fulfilled_at]


async def unfulfilled(
    sql: Sql, user_ids: Collection[str], kind: CheckoutKind | None = None
) -> list[Checkout]:
    rows = await sql.fetch(
        f"SELECT * FROM checkouts WHERE user_id = ANY($1) AND kind = coalesce($2, kind) AND {UNFULFILLED}",
        list(user_ids),
        kind,
    )
    return [checkout_of(row) for row in rows]


async def unfulfilled_free_ids(sql: Sql) -> list[str]:
    return [row[0] for row in await sql.fetch(f"SELECT id FROM checkouts WHERE amount = 0 AND {UNFULFILLED}")]


async def was_fulfilled_since(sql: Sql, user_id: str, kind: CheckoutKind, since: datetime) -> bool:
    query = "SELECT true FROM checkouts WHERE user_id = $1 AND kind = $2 AND fulfilled_at >= $3 LIMIT 1"
    return bool(await sql.fetchval(query, user_id, kind, since))


async def has_trial(sql: Sql, user_ids: Collection[str]) -> bool:
    """Whether one of them has been given a trial, or is about to be."""
    return bool(
        await sql.fetchval(
            """SELECT true FROM checkouts
               WHERE user_id = ANY($1) AND refusal IS NULL AND request ->> 'trial' = 'true'
                 AND (amount = 0 OR fulfilled_at IS NOT NULL) LIMIT 1""",
            list(user_ids),
        )
    )


async def expire(sql: Sql, checkout_id: str, now: datetime) -> None:
    await sql.execute(
        "UPDATE checkouts SET expires_at = least(expires_at, $2) WHERE id = $1", checkout_id, now
    )


async def add(transaction: Sql, checkout: Checkout) -> None:
    price_id, quantity = next(iter(quantities(checkout.quote.items).items()), (None, 1))
    await transaction.execute(
        """INSERT INTO checkouts (id, user_id, idempotency_key, kind, item_price_id, quantity, amount,
                                  currency, client_token, invoice_id, created_at, expires_at, aligns_later,
                                  request, quote, subscription_id, is_automatic)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, $14, $15, $16, $17)""",
        checkout.id,
        checkout.user_id,
        checkout.idempotency_key,
        checkout.kind,
        price_id,
        quantity,
        checkout.amount,
        checkout.currency,
        checkout.client_token,
        checkout.invoice_id,
        checkout.created_at,
        checkout.expires_at,
        checkout.aligns_later,
        to_json(checkout.order),
        to_json(checkout.quote),
        checkout.subscription_id,
        checkout.is_automatic,
    )


async def fulfil_if_open(transaction: Sql, checkout_id: str, invoice_id: str | None, now: datetime) -> bool:
    outcome = await transaction.execute(
        f"UPDATE checkouts SET invoice_id = $2, fulfilled_at = $3 WHERE id = $1 AND {UNFULFILLED}",
        checkout_id,
        invoice_id,
        now,
    )
    return outcome == "UPDATE 1"


async def refuse_if_open(transaction: Sql, checkout_id: str, refusal: str) -> None:
    await transaction.execute(
        f"UPDATE checkouts SET refusal = $2 WHERE id = $1 AND {UNFULFILLED}", checkout_id, refusal
    )


async def is_a_rival_being_fulfilled(sql: Sql, checkout: Checkout) -> bool:
    """Whether Chargebee may have, or be about to have, another plan or change that the mirror lacks."""
    return bool(
        await sql.fetchval(
            f"SELECT 1 FROM checkouts WHERE user_id = $1 AND id <> $2 AND kind = $3 AND {_BEING_FULFILLED}",
            checkout.user_id,
            checkout.id,
            checkout.kind,
        )
    )


async def other_changes_being_made(sql: Sql, checkout: Checkout) -> list[Checkout]:
    """Return those of the same subscription, whoever owned it when they were ordered."""
    rows = await sql.fetch(
        f"SELECT * FROM checkouts WHERE subscription_id = $1 AND id <> $2 AND {_BEING_FULFILLED}",
        checkout.subscription_id,
        checkout.id,
    )
    return [checkout_of(row) for row in rows]


async def forget_expired(sql: Sql, before: datetime, limit: int) -> int:
    """Delete expired checkouts. One with a payment loses only its token, so that its key never buys twice."""
    forgotten: int = await sql.fetchval(
        """WITH old AS (
               SELECT id, (kind = 'invoice' OR invoice_id IS NULL)
                      AND NOT EXISTS (SELECT FROM payments WHERE order_id = checkouts.id)
                      AND NOT EXISTS (SELECT FROM payments
                                      WHERE user_id = checkouts.user_id AND checkout_id = checkouts.id)
                      AS is_abandoned
               FROM checkouts WHERE client_token <> '' AND expires_at < $1 LIMIT $2 FOR UPDATE SKIP LOCKED),
           deleted AS (DELETE FROM checkouts USING old WHERE checkouts.id = old.id AND is_abandoned),
           blanked AS (UPDATE checkouts SET client_token = ''
                       FROM old WHERE checkouts.id = old.id AND NOT is_abandoned)
           SELECT count(*) FROM old""",
        before,
        limit,
    )
    return forgotten
