"""Background work on invoices: merges (Chargebee has no event for one), monthly grants and repricing."""

from contextlib import suppress
from datetime import timedelta

from paidup.context import Context
from paidup.infra.clock import to_unix
from paidup.invoices import cursor, free_credits, mirror, repository, sync, unpriced
from paidup.invoices.catalog import InvalidCreditMetadata, offer_of
from paidup.jobs.kinds import FOLLOW_CUSTOMER, GRANT_SCHEDULED, SWEEP_OWNERS, handles
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import END_OF_TIME
from paidup.providers.chargebee.records import Invoice, Item, Subscription

_BUDGET_PATIENCE_SECONDS = 300


@handles(FOLLOW_CUSTOMER)
async def follow_customer(ctx: Context, user_id: str) -> None:
    """Move the wallet, if Chargebee shows that its customer has been merged into another."""
    with spending(Priority.EVENTS):
        batch = await sync.gather(ctx)
        await batch.add_customer(user_id)
        await sync.commit(ctx, batch)


@handles(SWEEP_OWNERS)
async def sweep_owners(ctx: Context) -> None:
    """Look for records that changed customer. Costs two requests, plus one per 100 recent changes."""
    database, chargebee, lag_seconds = ctx.database, ctx.chargebee, ctx.settings.poll_settle_seconds
    # The poller's cursor follows Chargebee's clock.
    until = (await cursor.position(database)).head
    since = await database.fetchval("SELECT swept_until FROM owner_sweep") or until
    changed = {"updated_at": (to_unix(min(since, until) - timedelta(seconds=lag_seconds)), END_OF_TIME)}
    with spending(Priority.BACKGROUND, _BUDGET_PATIENCE_SECONDS):
        for kind in (Subscription, Invoice):
            async for page in chargebee.listed(kind, {}, between=changed):
                # The poller reports a record that cannot be read.
                rows = [it for it in page if isinstance(it, Invoice | Subscription)]
                held = await mirror.owners_of(database, kind, [it.id for it in rows])
                for row in rows:
                    if row.id in held and row.customer_id != held[row.id][1]:
                        await sync.apply(ctx, hints=[row])
    await database.execute(
        """INSERT INTO owner_sweep (swept_until) VALUES ($1)
           ON CONFLICT (only_row) DO UPDATE SET swept_until = $1""",
        until,
    )


@handles(GRANT_SCHEDULED)
async def grant_scheduled(ctx: Context) -> None:
    """Grant the monthly credits that have come due."""
    for invoice_id in await repository.ids_with_grants_due(ctx.database, ctx.clock.now()):
        await sync.commit(ctx, await sync.gather(ctx), also=[invoice_id])


async def release_repriced(ctx: Context) -> None:
    """Grant the credits that waited for an item price whose metadata can now be read."""
    for price_id in await repository.unpriced_price_ids(ctx.database):
        price, item = await mirror.catalog_entry(ctx.database, price_id)
        if price and price.item_id and item is None:
            item = await ctx.chargebee.retrieve(Item, price.item_id)
        try:
            offer_of(price, item)
        except InvalidCreditMetadata:
            continue
        for invoice_id in await repository.ids_waiting_for_price(ctx.database, price_id):
            batch = await sync.gather(ctx)
            if invoice := await mirror.get(ctx.database, Invoice, invoice_id):
                await batch.add_catalog_for(invoice)
            await sync.commit(ctx, batch, also=[invoice_id])
    for price_id in await unpriced.price_ids(ctx.database):
        with suppress(InvalidCreditMetadata):
            offer = offer_of(*await mirror.catalog_entry(ctx.database, price_id))
            if offer.is_stated and not offer.credits:
                for invoice_id in await unpriced.invoice_ids(ctx.database, price_id):
                    await sync.commit(ctx, await sync.gather(ctx), also=[invoice_id])
    await free_credits.retry_unreadable(ctx.database, ctx.clock.now())
    await unpriced.update_findings(ctx.database, ctx.clock.now())
