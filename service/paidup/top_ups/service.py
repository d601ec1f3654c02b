"""Sets an automatic top-up, and runs its job.

A spend, an expiry, a payment's end, a change of cards and the sweep all lead to `auto_top_up`. A purchase is
decided under the payer's lock, and commits as a checkout with its charge before that is sent. So running the
job again is always safe.
"""

import uuid
from collections.abc import Sequence
from dataclasses import astuple, dataclass, replace
from datetime import timedelta

import structlog

from paidup.checkout import catalog, pricing
from paidup.checkout import service as checkouts
from paidup.checkout.errors import BadOrder, KeyReused
from paidup.checkout.estimates import has_had_a_customer
from paidup.checkout.pricing import PricedOrder
from paidup.context import Context
from paidup.infra.database import Sql, to_json
from paidup.infra.errors import NotFound, NotPossible, ReadOnly, RefusalReason, RetryLater
from paidup.infra.limits import MAX_CREDITS
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import AUTO_TOP_UP, FINISH_CHARGE, SWEEP_TOP_UPS, handles
from paidup.jobs.repository import REVIVE_AFTER
from paidup.orders.model import Order
from paidup.payments import checkout_charges, collection_lock, payment_methods
from paidup.payments.payment_methods import SavedMethod
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Buyer
from paidup.top_ups import policy, repository
from paidup.top_ups.policy import Decision, Facts, Setting, State, Terms
from paidup.wallet import alerts
from paidup.wallet import repository as wallets

log = structlog.get_logger()

MAX_PER_MONTH = 100


@dataclass(frozen=True)
class Request:
    """Without an item price, it switches the top-up off."""

    item_price_id: str | None
    threshold: int
    max_per_month: int

    def __post_init__(self) -> None:
        if self.item_price_id and not 1 <= self.threshold <= MAX_CREDITS:
            raise BadOrder(f"threshold must be from 1 to {MAX_CREDITS}")
        if self.item_price_id and not 1 <= self.max_per_month <= MAX_PER_MONTH:
            raise BadOrder(f"max_per_month must be from 1 to {MAX_PER_MONTH}")


async def set_auto_top_up(ctx: Context, user_id: str, key: str | None, request: Request) -> None:
    if await _is_a_repeat(ctx.database, user_id, key, request):
        return
    terms, cards = None, []
    if request.item_price_id:
        terms = await _terms_on_offer(ctx, user_id, request.item_price_id)
        if not (cards := await payment_methods.cards_of(ctx, user_id)):
            raise NotPossible(RefusalReason.NO_PAYMENT_METHOD, "the user has no saved card")
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        if await _is_a_repeat(transaction, user_id, key, request):
            return
        if key:
            await repository.add_request(transaction, user_id, key, to_json(astuple(request)))
        if terms is None:
            return await repository.delete(transaction, user_id)
        now, disputes = ctx.clock.now(), await repository.count_disputes(transaction, user_id)
        setting = Setting(
            user_id,
            request.item_price_id or "",
            request.threshold,
            request.max_per_month,
            terms,
            now,
            disputes,
        )
        await repository.put(transaction, setting)
        await wallets.lock(transaction, user_id)  # It may not exist yet.
        if await _decide_and_save(ctx, transaction, user_id, cards):
            await jobs.enqueue(transaction, AUTO_TOP_UP, [user_id], now, user_id=user_id)
    log.info("auto_top_up_set", item_price_id=request.item_price_id, threshold=request.threshold)


async def _is_a_repeat(sql: Sql, user_id: str, key: str | None, request: Request) -> bool:
    earlier = await repository.request_with_key(sql, user_id, key) if key else None
    if earlier not in (None, to_json(astuple(request))):
        raise KeyReused
    return earlier is not None


async def _terms_on_offer(ctx: Context, user_id: str, item_price_id: str) -> Terms:
    pricing.check_user_id(user_id)
    product = await catalog.product(ctx, item_price_id)
    if not product.is_top_up:
        raise NotPossible(RefusalReason.NOT_A_TOP_UP, f"item price {item_price_id} is not a top-up")
    return Terms(product.price, product.currency_code, product.credits)


@handles(SWEEP_TOP_UPS)
async def sweep_top_ups(ctx: Context) -> None:
    """Enqueue, for its moment, each top-up whose wait ends or whose credits expire before the next sweep."""
    database, now = ctx.database, ctx.clock.now()
    by = now + timedelta(seconds=2 * ctx.settings.sweep_interval_seconds)
    due = await repository.due(database, by) | await alerts.next_expiries(database, by)
    for user_id in await jobs.unattended(database, AUTO_TOP_UP, due, now - REVIVE_AFTER):
        await jobs.enqueue(database, AUTO_TOP_UP, [user_id], now, run_at=due[user_id], user_id=user_id)


@handles(AUTO_TOP_UP)
async def auto_top_up(ctx: Context, user_id: str) -> None:
    structlog.contextvars.bind_contextvars(user_id=user_id)
    if ctx.settings.read_only:
        raise ReadOnly
    facts = await repository.facts_of(ctx, ctx.database, user_id)
    if facts is None:
        return
    cards = None if policy.without_cards(facts) else await payment_methods.cards_of(ctx, user_id)
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        facts = await _decide_and_save(ctx, transaction, user_id, cards)
    if facts and cards:
        await _buy(ctx, facts, cards)


async def _decide_and_save(
    ctx: Context, transaction: Sql, user_id: str, cards: Sequence[SavedMethod] | None
) -> Facts | None:
    """Store the decision, and return the facts if it is to buy. The caller holds the payer's lock."""
    facts = await repository.facts_of(ctx, transaction, user_id)
    if facts is None:
        return None
    if cards is None and policy.without_cards(facts) is None:
        raise RetryLater("the top-up has just changed", retry_in=0)
    decision = policy.decide(facts, cards or ())
    # With a time, so that the sweep comes back if this job dies.
    await repository.save(
        transaction, facts, Decision(State.BUYING, at=facts.now) if decision.card else decision
    )
    return facts if decision.card else None


async def _buy(ctx: Context, facts: Facts, cards: Sequence[SavedMethod]) -> None:
    user_id, order = facts.setting.user_id, Order(item_price_id=facts.setting.item_price_id)
    priced = await _price(ctx, facts, order)
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        current = await _decide_and_save(ctx, transaction, user_id, cards)
        if current is None:
            return
        if current.setting != facts.setting:
            raise RetryLater("the top-up has just changed", retry_in=0)
        if isinstance(priced, str):
            return await repository.save(transaction, current, policy.refused(current, priced))
        checkout = checkouts.new_checkout(ctx, user_id, f"auto-{uuid.uuid4()}", order, priced)
        checkout = replace(checkout, is_automatic=True)
        charge = await checkouts.store(ctx, transaction, checkout, policy.decide(current, cards).card)
    log.info("auto_top_up_bought", checkout_id=checkout.id, amount=checkout.amount)
    if charge:
        await checkout_charges.send(ctx, charge)
        await jobs.enqueue(ctx.database, FINISH_CHARGE, [checkout.id], ctx.clock.now(), user_id=user_id)


async def _price(ctx: Context, facts: Facts, order: Order) -> PricedOrder | str:
    """Return the priced order, or why it is not bought. The mirror may not show the cause yet."""
    user_id = facts.setting.user_id
    with spending(Priority.PAYMENT):
        buyer = await ctx.chargebee.retrieve(Buyer, user_id)
        if buyer is None and facts.deleted_at is None and await has_had_a_customer(ctx.database, user_id):
            return "customer_deleted"
        if buyer is None:
            await ctx.chargebee.create_customer_if_absent(user_id)
        try:
            priced = await pricing.price_for(ctx, buyer or Buyer(id=user_id), order)
        except NotPossible as refusal:
            return refusal.reason
        except NotFound:
            return RefusalReason.NOT_FOR_SALE
    lines = priced.estimates.invoice_estimate.line_items if priced.estimates.invoice_estimate else ()
    return "price_increased" if any(it.unit_amount > facts.setting.agreed.price for it in lines) else priced
