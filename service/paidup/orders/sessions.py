"""Closes Primer sessions: once paid, once replaced, and before a saved card is charged for an invoice.

An invoice's checkouts are those that pay it, those that change its subscription, and those in which its
`buyers` can buy a new plan instead.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

import structlog

from paidup.context import Context
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql
from paidup.jobs.kinds import CLOSE_CHECKOUT, handles
from paidup.orders import repository
from paidup.orders.model import Checkout, CheckoutKind
from paidup.providers.chargebee.records import Invoice

log = structlog.get_logger()

# Long enough to fetch a card and pass 3-D Secure.
HOLD = timedelta(minutes=30)
# A payment made in a session's last moment has shown up in Primer's search by then.
SEARCH_LAG = timedelta(minutes=5)


async def plan_orders(sql: Sql, buyers: Collection[str]) -> list[str]:
    return [it.id for it in await repository.unfulfilled(sql, buyers, CheckoutKind.PLAN)] if buyers else []


async def for_changes(sql: Sql, invoice: Invoice) -> list[Checkout]:
    """Return the sessions for a change that staff may have made meanwhile, raising this invoice."""
    since = from_unix(invoice.raised_at) - SEARCH_LAG
    found = await repository.that_may_have_raised(sql, invoice)
    return [
        it for it in found if it.kind is CheckoutKind.CHANGE and it.client_token and it.expires_at > since
    ]


async def hold_on(
    ctx: Context, sql: Sql, invoice: Invoice, buyers: Collection[str]
) -> tuple[datetime | None, datetime | None]:
    """Return until when the invoice's checkouts delay a charge, and until when one can still be paid."""
    now, checkouts = ctx.clock.now(), await _checkouts(sql, invoice, buyers)
    holds = (it.created_at + HOLD if it.expires_at > now else it.expires_at + SEARCH_LAG for it in checkouts)
    still_open = (it.expires_at for it in checkouts if it.expires_at > now)
    return max(holds, default=None), max(still_open, default=None)


async def close_for_invoice(ctx: Context, invoice: Invoice, buyers: Collection[str]) -> None:
    """Close the checkouts whose hold is over. No intent is needed, as a repeat is harmless."""
    for checkout in await _checkouts(ctx.database, invoice, buyers):
        if checkout.created_at + HOLD <= ctx.clock.now():
            await _close(ctx, checkout)


@handles(CLOSE_CHECKOUT)
async def close_checkout(ctx: Context, checkout_id: str) -> None:
    if checkout := await repository.get(ctx.database, checkout_id):
        await _close(ctx, checkout)


async def _checkouts(sql: Sql, invoice: Invoice, buyers: Collection[str]) -> list[Checkout]:
    plans = await repository.unfulfilled(sql, buyers, CheckoutKind.PLAN) if buyers else []
    return await repository.for_invoice(sql, invoice.id) + plans + await for_changes(sql, invoice)


async def _close(ctx: Context, checkout: Checkout) -> None:
    if checkout.expires_at <= ctx.clock.now() or not checkout.client_token:
        return
    if await ctx.primer.close_client_session(checkout.client_token):
        await repository.expire(ctx.database, checkout.id, ctx.clock.now())
        log.info("checkout_closed", checkout_id=checkout.id)
    else:
        log.warning("checkout_not_closed", checkout_id=checkout.id)
