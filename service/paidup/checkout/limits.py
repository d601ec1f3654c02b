"""Limits a user's checkouts, and more tightly after declines, so that they are no use for testing cards."""

from collections.abc import Sequence
from datetime import datetime, timedelta

from paidup.checkout.errors import TooManyCheckouts
from paidup.infra.database import Sql
from paidup.infra.limits import CHECKOUT_PREFIX

HOUR, DAY = timedelta(hours=1), timedelta(days=1)
# Declines in a day. From the first number on, a user gets one checkout an hour; from the second, none.
DECLINES_THAT_SLOW, DECLINES_THAT_STOP = 3, 6


async def check(sql: Sql, user_id: str, per_hour: int, now: datetime, *, is_paid: bool) -> None:
    """Declines do not hold up an order that needs no card, such as a downgrade."""
    # Only declines in checkouts count: a user whose renewal has failed must be able to pay it.
    [(made, declined)] = await sql.fetch(
        """SELECT ARRAY(SELECT created_at FROM checkouts
                        WHERE user_id = $1 AND created_at > $2 AND NOT is_automatic ORDER BY 1 DESC LIMIT $3),
                  ARRAY(SELECT received_at FROM payments
                        WHERE user_id = $1 AND state = 'declined' AND primer_status IN ('DECLINED', 'FAILED')
                          AND starts_with(order_id, $4) AND received_at > $5
                          AND NOT EXISTS (SELECT FROM checkouts WHERE id = order_id AND is_automatic)
                        ORDER BY 1 DESC LIMIT $6)""",
        user_id,
        now - HOUR,
        per_hour,
        CHECKOUT_PREFIX,
        now - DAY,
        DECLINES_THAT_STOP,
    )
    if refusal := _refusal(made, declined if is_paid else [], per_hour, now):
        raise refusal


def _refusal(
    made: Sequence[datetime], declined: Sequence[datetime], per_hour: int, now: datetime
) -> TooManyCheckouts | None:
    """`made` and `declined` are newest first."""
    if len(declined) >= DECLINES_THAT_STOP:
        return TooManyCheckouts("declines", declined[-1] + DAY - now)
    if len(declined) >= DECLINES_THAT_SLOW and made:
        return TooManyCheckouts("declines", made[0] + HOUR - now)
    if len(made) >= per_hour:
        return TooManyCheckouts("checkouts", made[-1] + HOUR - now)
    return None
