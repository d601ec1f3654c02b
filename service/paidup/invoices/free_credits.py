"""Grants the credits that no invoice earns: a trial's, and a free plan's if its site raises none."""

import math
from collections.abc import Iterable
from datetime import datetime

from paidup.context import Context
from paidup.customers import service as customers
from paidup.entitlements.model import SAME_START_SECONDS, period_of
from paidup.entitlements.periods import DAY, add_periods
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import ReadOnly
from paidup.invoices import cutover, mirror
from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.invoices.catalog import InvalidCreditMetadata, is_for_sale, offer_of, terms_of, trial_credits_of
from paidup.invoices.model import MirroredInvoice, has_free_lines, invoice_facts
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import GRANT_FREE_CREDITS, handles
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Invoice, Item, ItemPrice, Line, Resource, Subscription
from paidup.wallet import history
from paidup.wallet import repository as wallets
from paidup.wallet.repository import Earning

TRIAL, FREE_PLAN = "trial", "free_plan"


async def enqueue_for(
    transaction: Sql, resources: Iterable[Resource], cut_over: datetime, now: datetime
) -> None:
    """What began before the cut-over was the old system's to grant."""
    ids = []
    for resource in resources:
        if isinstance(resource, Subscription) and _began_at(resource) >= to_unix(cut_over):
            ids.append(resource.id)
        elif isinstance(resource, Invoice) and has_free_lines(resource):
            ids += resource.recurring_subscription_ids
    await jobs.enqueue(transaction, GRANT_FREE_CREDITS, ids, now)


def _began_at(subscription: Subscription) -> int:
    """Return the start of its trial or its free term, or 0 if it is in neither."""
    if subscription.deleted:
        return 0
    if subscription.status == "in_trial":
        return subscription.starts_at or subscription.created_at or 0
    is_free = subscription.is_free and subscription.status in ("active", "non_renewing")
    return (subscription.current_term_start or 0) if is_free else 0


@handles(GRANT_FREE_CREDITS)
async def grant_free_credits(ctx: Context, subscription_id: str) -> None:
    known, cut_over = (
        await mirror.get(ctx.database, Subscription, subscription_id),
        await cutover.start_from(ctx.database),
    )
    if known is None or cut_over is None or _began_at(known) < to_unix(cut_over):
        return
    if ctx.settings.read_only:
        raise ReadOnly
    with spending(Priority.EVENTS):
        catalog = {
            it.item_price_id: await _catalog_entry(ctx, it.item_price_id) for it in known.recurring_items
        }
    user_id, now = known.customer_id, ctx.clock.now()
    async with ctx.database.transaction() as transaction:
        await wallets.lock(transaction, user_id)
        # A change since then has enqueued this job again.
        if await mirror.get(transaction, Subscription, subscription_id) != known:
            return
        if (known.created_at or 0) <= (await customers.deleted_at(transaction, user_id) or -1):
            return
        try:
            if known.status == "in_trial":
                await _grant_trial(transaction, known, catalog, now)
            else:
                await _grant_free_term(ctx, transaction, known, catalog, now)
        except InvalidCreditMetadata as problem:
            evidence = {"item_price_id": known.plan_price_id, "problem": str(problem)}
            finding = Finding(FindingKind.FREE_CREDITS_UNREADABLE, known.id, user_id, evidence=evidence)
            return await findings.report(transaction, finding, now)
        await findings.clear(transaction, [known.id], [FindingKind.FREE_CREDITS_UNREADABLE], now)
    return None


async def retry_unreadable(sql: Sql, now: datetime) -> None:
    """Call this when the catalog has changed."""
    ids = await findings.open_subjects(sql, FindingKind.FREE_CREDITS_UNREADABLE)
    await jobs.enqueue(sql, GRANT_FREE_CREDITS, sorted(ids), now)


Catalog = dict[str, tuple[ItemPrice | None, Item | None]]


async def _catalog_entry(ctx: Context, price_id: str) -> tuple[ItemPrice | None, Item | None]:
    price, item = await mirror.catalog_entry(ctx.database, price_id)
    price = price or await ctx.chargebee.retrieve(ItemPrice, price_id)
    if price and price.item_id and item is None:
        item = await ctx.chargebee.retrieve(Item, price.item_id)
    return price, item


async def _grant_trial(transaction: Sql, subscription: Subscription, catalog: Catalog, now: datetime) -> None:
    """A user gets them once. Later runs only move their expiry, by the first plan's rule."""
    user_id, began_at = subscription.customer_id, _began_at(subscription)
    given = await history.given_by_owner(transaction, TRIAL, subscription.id, or_any_of=user_id)
    credits = given.get((user_id, subscription.id))
    if given and credits is None:
        return
    price_id = subscription.plan_price_id or ""
    if credits is not None:
        [price_id] = (await history.lots_of_sources(transaction, TRIAL, [subscription.id]))[subscription.id]
    price, item = catalog.get(price_id) or await mirror.catalog_entry(transaction, price_id)
    if price and (credits := credits or trial_credits_of(price, item)):
        offer = offer_of(price, item)
        expires_at = began_at + offer.lasts_days * DAY if offer.lasts_days else None
        expires_at = subscription.trial_end if offer.ends_with_period else expires_at
        why = f"The trial of {price_id} began"
        earning = Earning(credits, expires_at=from_unix(expires_at) if expires_at else None, why_granted=why)
        await wallets.settle(
            transaction, user_id, TRIAL, [subscription.id], {(subscription.id, price_id): earning}, now
        )


async def _grant_free_term(
    ctx: Context, transaction: Sql, subscription: Subscription, catalog: Catalog, now: datetime
) -> None:
    """Each term earns once, for the items that it began with, unless an invoice earns for it after all."""
    user_id, start, end = (
        subscription.customer_id,
        _began_at(subscription),
        subscription.current_term_end or 0,
    )
    term_id = f"{subscription.id} from {start}"
    given = await history.given_by_owner(transaction, FREE_PLAN, term_id)
    if given and (user_id, term_id) not in given:  # The subscription has been moved since.
        return
    plan, _ = catalog.get(subscription.plan_price_id or "", (None, None))
    # A term that staff extend earns no more, whether that is heard before its start or after.
    earns_to = min(end, add_periods(start, plan.period or 1, plan.period_unit or "")) if plan else end
    credits, expiries = 0, []
    for held in subscription.recurring_items:
        price, item = catalog[held.item_price_id]
        if price and (price.id in ctx.settings.offered_prices or is_for_sale(price)):
            line = Line(
                entity_type="plan_item_price", date_from=start, date_to=earns_to, quantity=held.quantity
            )
            terms = terms_of(line, price, item, start)
            credits += math.floor(terms.credits)
            expiries += [end if terms.ends_with_period else terms.expires_at] if terms.rate else []
    credits = given.get((user_id, term_id), credits)
    if await _is_invoiced(transaction, subscription, start):
        credits = 0
    expires_at = max(filter(None, expiries)) if expiries and all(expiries) else None
    earning = Earning(
        credits,
        expires_at=from_unix(expires_at) if expires_at else None,
        why_granted=f"A term of {subscription.plan_price_id} began",
        why_taken="The term's invoice gives these credits instead",
    )
    await wallets.settle(transaction, user_id, FREE_PLAN, [term_id], {(term_id, ""): earning}, now)


async def _is_invoiced(sql: Sql, subscription: Subscription, start: int) -> bool:
    """Whether an invoice bills the plan for this term. A paid one from before it has been left behind."""
    for invoice in await mirror.invoices_of_subscription(sql, subscription.id, [subscription.customer_id]):
        if invoice.total and invoice.raised_at < start - SAME_TERM_SECONDS:
            continue
        facts = invoice_facts(MirroredInvoice(invoice))
        for line in facts.lines:
            if line.is_plan and line.subscription_id == subscription.id:
                begins, ends = period_of(line, facts, subscription.starts_at)
                if begins - SAME_START_SECONDS <= start < ends - SAME_START_SECONDS:
                    return True
    return False
