"""The checkouts table."""

from collections.abc import Collection
from dataclasses import astuple, dataclass, field
from datetime import datetime
from enum import StrEnum

import asyncpg
import msgspec

from paidup.infra.database import Sql
from paidup.providers.writes import Action


class CheckoutKind(StrEnum):
    PLAN = "plan"
    TOP_UP = "top_up"
    INVOICE = "invoice"


@dataclass(frozen=True)
class Checkout:
    id: str
    user_id: str
    idempotency_key: str
    kind: CheckoutKind
    item_price_id: str | None
    quantity: int
    amount: int
    currency: str
    client_token: str = field(repr=False)
    invoice_id: str | None
    created_at: datetime
    expires_at: datetime
    # See `estimates.Price`.
    aligns_later: bool = False


def _checkout_of(row: asyncpg.Record) -> Checkout:
    return msgspec.convert(dict(row), Checkout)


async def get(sql: Sql, checkout_id: str) -> Checkout | None:
    row = await sql.fetchrow("SELECT * FROM checkouts WHERE id = $1", checkout_id)
    return None if row is None else _checkout_of(row)


async def with_key(sql: Sql, user_id: str, key: str) -> Checkout | None:
    row = await sql.fetchrow(
        "SELECT * FROM checkouts WHERE user_id = $1 AND idempotency_key = $2", user_id, key
    )
    return None if row is None else _checkout_of(row)


async def has_any(sql: Sql, user_id: str) -> bool:
    return bool(await sql.fetchval("SELECT true FROM checkouts WHERE user_id = $1 LIMIT 1", user_id))


async def replaced_by(transaction: Sql, checkout: Checkout) -> list[str]:
    """Return the user's other open checkouts for a plan or the same invoice. Only one may be paid."""
    rows = await transaction.fetch(
        """SELECT id FROM checkouts
           WHERE user_id = $1 AND id <> $2 AND expires_at > $3
             AND (($4 AND kind = 'plan' AND invoice_id IS NULL) OR invoice_id = $5)""",
        checkout.user_id,
        checkout.id,
        checkout.created_at,
        checkout.kind is CheckoutKind.PLAN,
        checkout.invoice_id,
    )
    return [row["id"] for row in rows]


async def orders_for(sql: Sql, invoice_id: str) -> list[str]:
    """Return the order ids that a payment for the invoice may name: its own, and its checkouts'."""
    rows = await sql.fetch("SELECT id FROM checkouts WHERE invoice_id = $1", invoice_id)
    return [invoice_id, *(row["id"] for row in rows)]


async def for_invoice(sql: Sql, invoice_id: str) -> list[Checkout]:
    rows = await sql.fetch("SELECT * FROM checkouts WHERE invoice_id = $1", invoice_id)
    return [_checkout_of(row) for row in rows]


async def unfulfilled_plans(sql: Sql, user_ids: Collection[str]) -> list[Checkout]:
    rows = await sql.fetch(
        "SELECT * FROM checkouts WHERE user_id = ANY($1) AND kind = 'plan' AND invoice_id IS NULL",
        list(user_ids),
    )
    return [_checkout_of(row) for row in rows]


async def expire(sql: Sql, checkout_id: str, now: datetime) -> None:
    await sql.execute(
        "UPDATE checkouts SET expires_at = least(expires_at, $2) WHERE id = $1", checkout_id, now
    )


async def add(transaction: Sql, checkout: Checkout) -> None:
    await transaction.execute(
        """INSERT INTO checkouts (id, user_id, idempotency_key, kind, item_price_id, quantity, amount,
                                  currency, client_token, invoice_id, created_at, expires_at, aligns_later)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13)""",
        *astuple(checkout),
    )


async def set_invoice_if_none(transaction: Sql, checkout_id: str, invoice_id: str) -> bool:
    outcome = await transaction.execute(
        "UPDATE checkouts SET invoice_id = $2 WHERE id = $1 AND invoice_id IS NULL", checkout_id, invoice_id
    )
    return outcome == "UPDATE 1"


async def is_another_plan_being_made(sql: Sql, checkout: Checkout) -> bool:
    """Whether Chargebee may have, or may be about to have, a subscription that the mirror lacks."""
    return bool(
        await sql.fetchval(
            """SELECT 1 FROM checkouts
               WHERE user_id = $1 AND id <> $2 AND kind = 'plan' AND invoice_id IS NULL
                 AND (SELECT state NOT IN ('done', 'refused') FROM intents
                      WHERE intents.invoice_id = checkouts.id AND action = $3
                      ORDER BY number DESC LIMIT 1)""",
            checkout.user_id,
            checkout.id,
            Action.RAISE_INVOICE,
        )
    )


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
