"""What subscriptions will change to. A snapshot says only that a change is scheduled."""

from collections.abc import Sequence

from paidup.context import Context
from paidup.infra.database import Sql, to_json
from paidup.invoices import mirror
from paidup.jobs.kinds import READ_SCHEDULED_CHANGE, handles
from paidup.providers.chargebee.records import Subscription, SubscriptionItem
from paidup.providers.errors import Rejected


async def put(sql: Sql, subscription: Subscription, items: Sequence[SubscriptionItem]) -> None:
    await sql.execute(
        """INSERT INTO scheduled_changes VALUES ($1, $2, $3) ON CONFLICT (subscription_id)
           DO UPDATE SET version = $2, items = $3 WHERE scheduled_changes.version < $2""",
        subscription.id,
        subscription.version,
        to_json(items),
    )


@handles(READ_SCHEDULED_CHANGE)
async def read_scheduled_change(ctx: Context, subscription_id: str) -> None:
    known = await mirror.get(ctx.database, Subscription, subscription_id)
    version = await ctx.database.fetchval(
        "SELECT version FROM scheduled_changes WHERE subscription_id = $1", subscription_id
    )
    if known is None or known.deleted or not known.has_scheduled_changes or known.version <= (version or -1):
        return
    try:
        scheduled = await ctx.chargebee.with_scheduled_changes(subscription_id)
    except Rejected as rejection:
        if rejection.status == 404:
            return
        raise
    await put(ctx.database, scheduled, scheduled.recurring_items)
