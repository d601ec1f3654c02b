"""Checks whether a buyer already has a plan, and ends a lapsed one to make way for the new one."""

from collections.abc import Collection

import structlog

from paidup.context import Context
from paidup.entitlements.model import CreditStatus
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.clock import to_unix
from paidup.invoices import mirror
from paidup.invoices import repository as invoice_repository
from paidup.payments import collection_lock
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.subscriptions import lapsed
from paidup.subscriptions import service as subscriptions

log = structlog.get_logger()


async def still_held(
    ctx: Context, ids: Collection[str], *, lapsed_too: bool = False, is_for_a_trial: bool = False
) -> Subscription | None:
    """Return one of these subscriptions that blocks a new plan. Reads by id, as the mirror and lists lag."""
    for subscription_id in sorted(ids):
        subscription = await ctx.chargebee.retrieve(Subscription, subscription_id)
        if subscription is None or not await subscriptions.is_held(ctx, ctx.database, subscription):
            continue
        if lapsed_too or not await _makes_way(ctx, subscription, is_for_a_trial):
            return subscription
    return None


async def end_lapsed(
    ctx: Context, ids: Collection[str], *, is_for_a_trial: bool = False
) -> Subscription | None:
    """Cancel those that have lapsed. Returns a subscription that still blocks the new plan, if any."""
    for subscription_id in sorted(ids):
        subscription = await ctx.chargebee.retrieve(Subscription, subscription_id)
        if subscription is None or not await subscriptions.is_held(ctx, ctx.database, subscription):
            continue
        if not await _makes_way(ctx, subscription, is_for_a_trial):
            return subscription
        if await subscriptions.cancel_at_once(ctx, subscription_id):
            if subscription.status == "non_renewing":  # It ends anyway.
                continue
            return subscription
        log.info("lapsed_subscription_ended", subscription_id=subscription_id)
    return None


async def _makes_way(ctx: Context, subscription: Subscription, is_for_a_trial: bool) -> bool:
    """Chargebee gives no trial to a subscription that runs, so a trial replaces a free plan."""
    return (is_for_a_trial and subscription.is_free) or await _has_lapsed(ctx, subscription)


async def _has_lapsed(ctx: Context, subscription: Subscription) -> bool:
    database = ctx.database
    invoices = await mirror.invoices_of_subscription(database, subscription.id, [subscription.customer_id])
    unresolved = await findings.unresolved(database, [it.id for it in invoices])
    is_given_up = any(it.kind is FindingKind.DUNNING_EXHAUSTED for it, _ in unresolved)
    if subscription.status == "active" and not is_given_up:
        return False
    of_the_term, emptied = [], []
    for known in lapsed.invoices_of_the_term(subscription, invoices):
        invoice = await ctx.chargebee.retrieve(Invoice, known.id) or known.as_deleted()
        if invoice.is_payable and await collection_lock.has_money_under_way(database, invoice):
            return False
        status = await invoice_repository.status_of(database, invoice.id)
        emptied += [invoice.id] if status and status.credit_status is CreditStatus.EMPTIED else []
        of_the_term.append(invoice)
    now = to_unix(ctx.chargebee.transport.last_answered_at)
    return lapsed.has_lapsed(subscription, of_the_term, emptied=emptied, is_given_up=is_given_up, now=now)
