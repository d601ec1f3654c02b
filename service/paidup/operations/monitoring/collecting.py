"""How the collecting of money stands: renewals as the last sweep left them, and the last hour's checkouts."""

from collections import Counter
from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.infra.database import Sql
from paidup.infra.limits import CHECKOUT_PREFIX
from paidup.operations.renewals.unpaid import DUE_AT
from paidup.renewals import store
from paidup.renewals.charges import RESEND_AFTER

# Time for whatever else charges renewals to do so.
UNCOLLECTED_AFTER = timedelta(days=1)
# Since when each has waited for the service: to be charged, to be looked at once approved, or to be seen.
_WAITING_SINCE = f"""
    SELECT min(since) FROM (
        SELECT greatest(next_at, looked_at) AS since FROM renewals WHERE status = 'scheduled'
        UNION ALL
        SELECT approved_at FROM renewals WHERE status <> 'closed' AND looked_at < approved_at
        UNION ALL
        SELECT greatest({DUE_AT}, to_timestamp(version / 1000), $1) FROM invoices
        WHERE NOT EXISTS (SELECT FROM renewals WHERE invoice_id = id) AND standing = 'unpaid'
          AND snapshot ->> 'subscription_id' IS NOT NULL) AS waiting"""


@dataclass(frozen=True)
class Collecting:
    renewals_are_on: bool
    # Unpaid invoices by status, and by currency what is due on them.
    renewals: dict[str, int]
    overdue: dict[str, int]
    oldest_uncharged_seconds: float
    unknown_charges: int
    checkouts_in_an_hour: int
    checkout_declines_in_an_hour: int
    # A day overdue, and not charged because renewals are off.
    uncollected_renewals: int


async def read(sql: Sql, now: datetime, *, read_only: bool) -> Collecting:
    statuses: Counter[str] = Counter()
    overdue: Counter[str] = Counter()
    for status, currency, count, amount in await sql.fetch(
        """SELECT status, currency, count(*), sum(amount) FILTER (WHERE due_at <= $1) FROM renewals
           WHERE status <> 'closed' GROUP BY 1, 2 ORDER BY 1, 2""",
        now,
    ):
        statuses[status] += count
        overdue[currency] += int(amount or 0)
    on_since = None if read_only else await store.on_since(sql)
    since = on_since and await sql.fetchval(_WAITING_SINCE, on_since)
    # Every charge is unknown while its first request is on its way.
    [(unknown, checkouts, declines, uncollected)] = await sql.fetch(
        """SELECT (SELECT count(*) FROM charges WHERE state = 'unknown' AND created_at < $1),
                  (SELECT count(*) FROM checkouts WHERE created_at > $2),
                  (SELECT count(*) FROM payments
                   WHERE received_at > $2 AND state = 'declined' AND paid_at IS NULL
                     AND starts_with(order_id, $3)),
                  (SELECT count(*) FROM renewals WHERE status = 'off' AND due_at < $4)""",
        *(now - RESEND_AFTER, now - timedelta(hours=1), CHECKOUT_PREFIX, now - UNCOLLECTED_AFTER),
    )
    waited = max(0, (now - since).total_seconds()) if since else 0
    return Collecting(
        on_since is not None,
        dict(statuses),
        dict(overdue),
        waited,
        unknown,
        checkouts,
        declines,
        0 if read_only else uncollected,
    )
