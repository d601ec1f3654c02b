"""Net spend by UTC day and feature, at a cost that depends on the days asked for, and not on the ledger.

A day's total is the difference of two entries' running totals. `feature_usage` has the labelled part of it,
so a spend without a label writes nothing for this.
"""

from dataclasses import dataclass
from datetime import date

from paidup.infra.database import Sql

DEFAULT_DAYS = 30
MAX_DAYS = 366
MAX_FEATURE_LENGTH = 64
# One statement, so that the totals and their parts are seen at one moment.
_USAGE = """
    WITH midnights AS (
        SELECT $2::date + number AS day, coalesce((
            SELECT spent_after FROM ledger_entries
            WHERE user_id = $1 AND created_at < ($2::date + number)::timestamp AT TIME ZONE 'UTC'
            ORDER BY created_at DESC, id DESC LIMIT 1), 0) AS spent
        FROM generate_series(0, $3::date - $2::date + 1) AS number
    ), labelled AS (
        SELECT day, feature, credits FROM feature_usage WHERE user_id = $1 AND day BETWEEN $2 AND $3
    ), parts AS (
        SELECT * FROM labelled
        UNION ALL SELECT day, '', -credits FROM labelled
        UNION ALL SELECT day, '', lead(spent) OVER (ORDER BY day) - spent FROM midnights)
    SELECT day, feature, sum(credits)::bigint FROM parts GROUP BY day, feature HAVING sum(credits) <> 0
    ORDER BY day, feature COLLATE "C" """


@dataclass(frozen=True, slots=True)
class DailyUsage:
    day: date
    # Empty for spends without a label.
    feature: str
    credits: int


async def read(sql: Sql, user_id: str, first: date, last: date) -> list[DailyUsage]:
    return [DailyUsage(*row) for row in await sql.fetch(_USAGE, user_id, first, last)]
