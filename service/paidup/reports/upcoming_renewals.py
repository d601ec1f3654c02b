"""The renewals that Chargebee has yet to raise, with amounts estimated from the mirror."""

from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

import asyncpg
import msgspec

from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.providers.chargebee.records import Invoice, ItemPrice

_RENEWS_BY = """status = 'active' AND current_term_end <= $1 AND ($2::text IS NULL OR user_id = $2)
             AND snapshot ->> 'auto_collection' IS DISTINCT FROM 'on'"""
# An invoice's version is the time of its last change, so earlier terms' invoices are mostly left unread.
_SOONEST = f"""
    SELECT due.*, (SELECT snapshot FROM item_prices WHERE id = item_price_id) AS price,
           ARRAY(SELECT snapshot::text FROM invoice_view WHERE user_id = due.user_id
                   AND version >= (extract(epoch FROM current_term_start)::bigint - 86400) * 1000) AS invoices
    FROM (SELECT id, user_id, item_price_id, current_term_start, current_term_end FROM subscriptions
          WHERE {_RENEWS_BY} ORDER BY current_term_end, id LIMIT $3) AS due
    ORDER BY current_term_end, id"""


class HasMethod(StrEnum):
    YES = "yes"
    NO = "no"
    # The customer has one, but no mirrored invoice shows whether it paid for this subscription.
    MAYBE = "maybe"


class Basis(StrEnum):
    # The total of this term's invoice, with its tax, addons and discounts.
    THIS_TERM = "this_term"
    # The plan's price in the catalog, without them.
    LIST_PRICE = "list_price"


@dataclass(frozen=True)
class Upcoming:
    subscription_id: str
    user_id: str
    item_price_id: str | None
    renews_at: datetime
    # These three are None if the mirror has neither an invoice nor a price.
    estimated_amount: int | None = None
    currency: str | None = None
    estimated_from: Basis | None = None
    has_saved_method: HasMethod | None = None


async def count(sql: Sql, until: datetime, user_id: str | None) -> int:
    found: int = await sql.fetchval(f"SELECT count(*) FROM subscriptions WHERE {_RENEWS_BY}", until, user_id)
    return found


async def soonest(sql: Sql, until: datetime, user_id: str | None, limit: int) -> list[Upcoming]:
    return [
        Upcoming(row["id"], row["user_id"], row["item_price_id"], row["current_term_end"], *_estimate(row))
        for row in await sql.fetch(_SOONEST, until, user_id, limit)
    ]


def _estimate(row: asyncpg.Record) -> tuple[int | None, str | None, Basis | None]:
    invoices = (msgspec.json.decode(snapshot, type=Invoice) for snapshot in row["invoices"])
    billed = [
        (invoice, line)
        for invoice in invoices
        if not invoice.deleted and invoice.status != "voided"
        for line in invoice.line_items
        if line.is_plan
        and (invoice.subscription_of(line), line.entity_id) == (row["id"], row["item_price_id"])
    ]
    quantity = 1
    if billed:
        invoice, line = max(billed, key=lambda it: it[0].raised_at)
        # A line that starts later is for a change of plan, and covers only part of the term.
        is_whole = line.date_from == to_unix(row["current_term_start"])
        if is_whole and invoice.total is not None and len(invoice.recurring_subscription_ids) == 1:
            return invoice.total, invoice.currency_code, Basis.THIS_TERM
        quantity = line.quantity or 1
    price = msgspec.json.decode(row["price"], type=ItemPrice) if row["price"] else None
    if price is None or price.price is None or not price.currency_code:
        return None, None, None
    return price.price * quantity, price.currency_code, Basis.LIST_PRICE
