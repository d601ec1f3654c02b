"""The events that time alone causes: credits about to expire, trials about to end, renewals left unpaid."""

from datetime import datetime, timedelta

import msgspec

from paidup.context import Context
from paidup.dunning.events import announce_past_due
from paidup.events import outbox
from paidup.events.model import CreditsExpiring, EventType, whole_seconds
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices.subscription_events import data_of
from paidup.jobs.kinds import RAISE_NOTICES, handles
from paidup.providers.chargebee.records import Subscription
from paidup.wallet.service import balance_sql

NOTICE = timedelta(days=3)
_WALLETS_AT_ONCE = 1000


@handles(RAISE_NOTICES)
async def raise_notices(ctx: Context) -> None:
    if ctx.settings.read_only:
        return
    now = ctx.clock.now()
    await announce_past_due(ctx.database, now)
    await _announce_trials(ctx.database, now)
    due = await ctx.database.fetch("SELECT user_id FROM wallets WHERE next_expiry_at <= $1", now + NOTICE)
    for first in range(0, len(due), _WALLETS_AT_ONCE):
        await _announce_expiries(ctx.database, [row[0] for row in due[first : first + _WALLETS_AT_ONCE]], now)


async def _announce_expiries(sql: Sql, user_ids: list[str], now: datetime) -> None:
    """Raise one event for each user and time of expiry."""
    rows = await sql.fetch(
        f"""SELECT user_id, credits, {balance_sql("$2")}, expiring.expires_at
            FROM wallets, LATERAL (
                SELECT expires_at, sum(remaining)::bigint AS credits FROM lots
                WHERE lots.user_id = wallets.user_id AND has_credits AND expires_at > $2 AND expires_at <= $3
                GROUP BY expires_at) AS expiring
            WHERE user_id = ANY($1)""",
        user_ids,
        now,
        now + NOTICE,
    )
    kind = EventType.CREDITS_EXPIRING
    notices = {
        f"{user_id} {to_unix(at)}": CreditsExpiring(user_id, credits, balance, whole_seconds(at))
        for user_id, credits, balance, at in rows
    }
    for key in sorted(await outbox.not_yet_raised(sql, kind, notices)):
        await outbox.add(sql, kind, notices[key], now, once_for=key)


async def _announce_trials(sql: Sql, now: datetime) -> None:
    """A trial whose end is moved gets another event."""
    rows = await sql.fetch(
        """SELECT snapshot FROM subscriptions
           WHERE status = 'in_trial' AND (snapshot ->> 'trial_end')::bigint BETWEEN $1 AND $2""",
        to_unix(now),
        to_unix(now + NOTICE),
    )
    trials = (msgspec.json.decode(row[0], type=Subscription) for row in rows)
    kind, notices = EventType.TRIAL_ENDING, {f"{it.id} {it.trial_end}": data_of(it) for it in trials}
    for key in sorted(await outbox.not_yet_raised(sql, kind, notices)):
        await outbox.add(sql, kind, notices[key], now, once_for=key)
