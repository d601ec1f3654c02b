"""Paid lines whose item price states no credits, and the finding for each such price."""

from collections import Counter
from collections.abc import Collection
from datetime import datetime

from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.database import Sql
from paidup.invoices import repository
from paidup.invoices.model import MirroredInvoice, earning_lines, price_id_of, values_of

_MAX_CUSTOMERS_LISTED = 1000


async def store_lines(
    transaction: Sql, mirrored: MirroredInvoice, keys: Collection[str], now: datetime
) -> None:
    """Store which of the invoice's lines still wait for a repair."""
    invoice = mirrored.invoice
    positions, values = earning_lines(invoice), values_of(invoice, mirrored.price)
    amounts: Counter[str] = Counter()
    for key in keys:
        amounts[price_id_of(key)] += round(values[positions[key]])
    await transaction.execute(
        "DELETE FROM unstated_lines WHERE invoice_id = $1 AND item_price_id <> ALL($2)",
        invoice.id,
        list(amounts),
    )
    added = await transaction.fetch(
        """INSERT INTO unstated_lines SELECT $1, * FROM unnest($2::text[], $3::bigint[])
           ON CONFLICT DO NOTHING RETURNING item_price_id""",
        invoice.id,
        list(amounts),
        list(amounts.values()),
    )
    # Updating an open finding reads every line of its price, so `update_findings` does that later.
    reported = await findings.open_subjects(transaction, FindingKind.UNPRICED_ITEM) if added else set()
    for price_id in sorted({row[0] for row in added} - reported):
        await _report(transaction, price_id, now)


async def update_findings(sql: Sql, now: datetime) -> None:
    """Refresh the finding of each price that lines wait for, and clear the others."""
    unstated = await price_ids(sql)
    for price_id in unstated:
        await _report(sql, price_id, now)
    reported = await findings.open_subjects(sql, FindingKind.UNPRICED_ITEM)
    waiting = {*unstated, *await repository.unpriced_price_ids(sql)}
    await findings.clear(sql, reported - waiting, [FindingKind.UNPRICED_ITEM], now)


async def price_ids(sql: Sql) -> list[str]:
    return [row[0] for row in await sql.fetch("SELECT DISTINCT item_price_id FROM unstated_lines")]


async def invoice_ids(sql: Sql, price_id: str, user_id: str | None = None) -> list[str]:
    rows = await sql.fetch(
        """SELECT invoice_id FROM unstated_lines JOIN invoices ON id = invoice_id
           WHERE item_price_id = $1 AND user_id = coalesce($2, user_id) ORDER BY invoice_id""",
        price_id,
        user_id,
    )
    return [row[0] for row in rows]


async def is_dismissed(sql: Sql, price_id: str) -> bool:
    unresolved = await findings.unresolved(sql, [price_id])
    return any(dismissed and found.kind is FindingKind.UNPRICED_ITEM for found, dismissed in unresolved)


async def _report(sql: Sql, price_id: str, now: datetime) -> None:
    rows = await sql.fetch(
        """SELECT user_id, min(id) AS invoice_id, min(snapshot ->> 'currency_code') AS currency,
                  count(*) OVER () AS customers, (sum(sum(amount)) OVER ())::bigint AS amount
           FROM unstated_lines JOIN invoices ON id = invoice_id
           WHERE item_price_id = $1 GROUP BY user_id ORDER BY user_id LIMIT $2""",
        price_id,
        _MAX_CUSTOMERS_LISTED,
    )
    if not rows:
        return
    first = rows[0]
    evidence = {
        "item_price_id": price_id,
        "problem": "its metadata stated no credits when it was paid for",
        "customer_count": first["customers"],
        "customers": [row["user_id"] for row in rows],
    }
    finding = Finding(
        FindingKind.UNPRICED_ITEM,
        price_id,
        first["user_id"],
        first["invoice_id"],
        amount=first["amount"],
        currency=first["currency"],
        evidence=evidence,
    )
    await findings.report(sql, finding, now)
