"""Fulfils an order that needs no payment: a free plan, a trial, a full coupon, or a change with nothing due.

Its job is stored with the checkout, and the call that made it tries at once.
"""

from datetime import timedelta
from functools import partial

import structlog

from paidup.context import Context
from paidup.entitlements.model import CreditStatus
from paidup.infra.database import Sql
from paidup.infra.errors import ReadOnly, RefusalReason, RetryLater
from paidup.infra.telemetry import CheckoutOutcome
from paidup.invoices import free_credits, mirror
from paidup.invoices import repository as invoice_repository
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import FULFIL_FREE_ORDER, handles
from paidup.jobs.repository import REVIVE_AFTER, NoSuchSubject
from paidup.orders import fulfillment, waivers
from paidup.orders import repository as orders
from paidup.orders.fulfillment import Raised
from paidup.orders.model import Checkout, CheckoutKind
from paidup.payments import collection_lock, existing_plans, repository
from paidup.payments import facts as payment_facts
from paidup.payments.decisions import Answer, Status
from paidup.providers import writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Invoice
from paidup.providers.writes import Attempt

log = structlog.get_logger()

NOT_FULFILLED = "order_not_fulfilled"
# After an outage, a change that the user has given up on would come as a surprise.
GIVE_UP_AFTER = timedelta(hours=1)
# So that the call's own attempt can finish first.
_HEAD_START = timedelta(seconds=2)


async def enqueue(transaction: Sql, checkout: Checkout) -> None:
    now, user_id = checkout.created_at, checkout.user_id
    await jobs.enqueue(
        transaction, FULFIL_FREE_ORDER, [checkout.id], now, run_at=now + _HEAD_START, user_id=user_id
    )


async def revive(ctx: Context) -> None:
    """Enqueue the orders whose job has died."""
    database, now = ctx.database, ctx.clock.now()
    ids = await orders.unfulfilled_free_ids(database)
    unattended = await jobs.unattended(database, FULFIL_FREE_ORDER, ids, now - REVIVE_AFTER) if ids else []
    await jobs.enqueue_if_absent(database, FULFIL_FREE_ORDER, unattended, now)


@handles(FULFIL_FREE_ORDER)
async def fulfil_free_order(ctx: Context, checkout_id: str) -> None:
    structlog.contextvars.bind_contextvars(checkout_id=checkout_id)
    if ctx.settings.read_only:
        raise ReadOnly
    checkout = await _read(ctx, checkout_id)
    with spending(Priority.PAYMENT):
        if not checkout.has_ended:
            async with ctx.locks.user(checkout.user_id):
                await ctx.writes.execute(checkout_id, partial(_fulfil, ctx, checkout_id))
            checkout = await _read(ctx, checkout_id)
        invoice = await mirror.get(ctx.database, Invoice, checkout.invoice_id or "")
        if invoice and waivers.amount_to_waive(checkout, invoice, 0):
            await waivers.waive(ctx, checkout, invoice.id, 0)
    if checkout.kind is CheckoutKind.PLAN:  # It has a job of its own, but the caller is waiting.
        await free_credits.grant_free_credits(ctx, checkout.id)
    if checkout.is_automatic:
        await repository.wake_auto_top_up(ctx.database, checkout.user_id, ctx.clock.now())


async def answer_for(sql: Sql, checkout: Checkout) -> Answer:
    if checkout.refusal:
        return Answer(Status.DECLINED, checkout.refusal)
    if not checkout.has_ended:
        return Answer(Status.PROCESSING)
    status = await invoice_repository.status_of(sql, checkout.invoice_id) if checkout.invoice_id else None
    if status and status.credit_status is CreditStatus.UNPAID:
        # The credit that was to pay it has gone elsewhere.
        return Answer(Status.PENDING, "invoice_unpaid")
    return Answer(Status.COMPLETED)


async def _read(ctx: Context, checkout_id: str) -> Checkout:
    checkout = await payment_facts.current_checkout(ctx, checkout_id)
    if checkout is None or not checkout.is_free:
        raise NoSuchSubject("there is no such free order")
    return checkout


async def _fulfil(ctx: Context, checkout_id: str, attempt: Attempt) -> None:
    history, checkout = attempt.history, await _read(ctx, checkout_id)
    if checkout.has_ended:
        return None
    raised = await fulfillment.find_raised(ctx, checkout, history, None)
    if raised.fulfils(checkout):
        return await _commit(ctx, checkout, raised, is_fresh=False)

    plan_ids = await payment_facts.other_plans(ctx, ctx.database, checkout)
    refusal = await _refusal(ctx, checkout, raised, attempt, plan_ids)
    repeating = None if refusal else await fulfillment.repeatable(ctx, checkout, history)
    if repeating is None:
        fulfillment.wait_while_it_may_exist(checkout, history, raised)
        if raised.subscription:  # It is as ordered, although no invoice came of it.
            return await _commit(ctx, checkout, raised, is_fresh=False)
    if refusal:
        async with ctx.database.transaction() as transaction:
            await collection_lock.lock_payer(transaction, checkout.user_id)
            if (await ctx.writes.history(checkout.id, transaction)).intents != history.intents:
                raise RetryLater("another worker has tried the order", retry_in=0)
            if history.intents:
                await writes.give_up(transaction, history.intents[0])
            await orders.refuse_if_open(transaction, checkout.id, refusal)
        log.info("order_refused", reason=refusal)
        return None

    form = await fulfillment.form_for(ctx, checkout, attempt)
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, checkout.user_id)
        current = await orders.get(transaction, checkout.id)
        if current is None or current.has_ended:
            return None
        await payment_facts.check_no_rival_came_first(ctx, transaction, checkout, history, plan_ids)
        intent = await fulfillment.claim(ctx, transaction, checkout, history, form, repeating)
    raised = await fulfillment.send(ctx, checkout, intent)
    return await _commit(ctx, checkout, raised, is_fresh=not intent.is_repeat)


async def _refusal(
    ctx: Context, checkout: Checkout, raised: Raised, attempt: Attempt, plan_ids: set[str]
) -> str | None:
    if fulfillment.refusal_of(checkout, raised, attempt):
        is_about_a_coupon = any("coupon" in parameter for parameter in attempt.refused_parameters)
        return RefusalReason.COUPON_EXPIRED if is_about_a_coupon else NOT_FULFILLED
    if ctx.clock.now() - checkout.created_at > GIVE_UP_AFTER:
        return NOT_FULFILLED
    other = await existing_plans.end_lapsed(ctx, plan_ids, is_for_a_trial=checkout.order.trial)
    return RefusalReason.ALREADY_SUBSCRIBED if other else None


async def _commit(ctx: Context, checkout: Checkout, raised: Raised, *, is_fresh: bool) -> None:
    batch = await fulfillment.gather(ctx, raised, is_fresh=is_fresh)
    async with ctx.database.transaction() as transaction:
        await fulfillment.commit(ctx, transaction, checkout, raised, batch)
    ctx.telemetry.checkout(CheckoutOutcome.FULFILLED)
    log.info("checkout_fulfilled", checkout_id=checkout.id)
