"""Cancels and resumes subscriptions, and tells which ones a user holds."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass
from functools import partial

import structlog

from paidup.context import Context
from paidup.infra.database import Sql
from paidup.infra.errors import NotFound, NotPossible, RefusalReason
from paidup.invoices import cycles, mirror, sync
from paidup.invoices import repository as invoice_repository
from paidup.providers import writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import ItemPrice, Subscription
from paidup.providers.chargebee.responses import read_snapshots
from paidup.providers.errors import CallFailed
from paidup.providers.transport import Parameters
from paidup.providers.writes import Action, Attempt, InDoubt, IntentState
from paidup.subscriptions.activation import is_parked

log = structlog.get_logger()

_ENDED = ("cancelled", "transferred")


@dataclass(frozen=True)
class Refusal:
    """Chargebee's answer to a change, and the subscription's status then."""

    status: str
    answer: str

    def for_the_caller(self, verb: str) -> NotPossible:
        words = f"the subscription cannot be {verb}: it is {self.status}, and {self.answer}"
        return NotPossible(RefusalReason.REFUSED_BY_CHARGEBEE, words)


async def is_held(ctx: Context, sql: Sql, subscription: Subscription) -> bool:
    """Whether the subscription has neither ended nor been abandoned."""
    if subscription.deleted or subscription.status in _ENDED:
        return False
    if is_parked(subscription, ctx.settings.parked_after_days):  # Abandoned, unless it has been paid for.
        return await invoice_repository.invoice_funding_subscription(sql, subscription.id) is not None
    return True


async def held_in_mirror(ctx: Context, sql: Sql, user_id: str) -> set[str]:
    return {it.id for it in await mirror.of_user(sql, Subscription, user_id) if await is_held(ctx, sql, it)}


async def held_in_list(ctx: Context, user_id: str) -> set[str]:
    """Ask Chargebee. Without a backfill, the mirror lacks an old subscription until it changes."""
    listed = await ctx.chargebee.every(Subscription, {"customer_id": [user_id]})
    return {it.id for it in listed if await is_held(ctx, ctx.database, it)}


async def cancel(ctx: Context, user_id: str, subscription_id: str) -> None:
    """End the user's subscription with its term."""

    async def decide(subscription: Subscription, demanded: Collection[str]) -> Parameters | None:
        # In a last cycle there is nothing to tell Chargebee, but the charging has to stop.
        await cycles.note_cancel_request(ctx.database, subscription)
        if _is_ending(subscription):
            return None
        return forms.cancellation(
            at_once=False, reason=ctx.settings.chargebee_cancel_reason, demanded=demanded
        )

    with spending(Priority.CHECKOUT):
        if refusal := await _change(ctx, subscription_id, Action.CANCEL_SUBSCRIPTION, decide, user_id):
            raise refusal.for_the_caller("cancelled")


async def resume(ctx: Context, user_id: str, subscription_id: str) -> None:
    """Take back a cancellation that has not happened yet."""
    form: Parameters | None = None

    async def decide(subscription: Subscription, _: Collection[str]) -> Parameters | None:
        nonlocal form
        if _goes_on(subscription):
            return None
        if form is None:  # Only once, so that a refusal is final.
            form = await _resume_form(ctx, subscription)
        return form

    with spending(Priority.CHECKOUT):
        if refusal := await _change(ctx, subscription_id, Action.RESUME_SUBSCRIPTION, decide, user_id):
            raise refusal.for_the_caller("resumed")


async def cancel_at_once(ctx: Context, subscription_id: str) -> Refusal | None:
    """End a subscription now, with no credit for its unused time."""

    async def decide(subscription: Subscription, demanded: Collection[str]) -> Parameters | None:
        if subscription.deleted or subscription.status in _ENDED:
            return None
        # Stops a last cycle's charges, even if Chargebee refuses.
        await cycles.note_cancel_request(ctx.database, subscription)
        return forms.cancellation(
            at_once=True, reason=ctx.settings.chargebee_cancel_reason, demanded=demanded
        )

    return await _change(ctx, subscription_id, Action.CANCEL_SUBSCRIPTION, decide)


async def _change(
    ctx: Context,
    subscription_id: str,
    action: Action,
    decide: Callable[[Subscription, Collection[str]], Awaitable[Parameters | None]],
    owner_id: str | None = None,
) -> Refusal | None:
    """Send the request that `decide` returns, until it returns None or Chargebee refuses the same one."""
    chargebee = ctx.chargebee
    is_cancellation = action is Action.CANCEL_SUBSCRIPTION
    write = chargebee.cancel_subscription if is_cancellation else chargebee.remove_scheduled_cancellation

    async def step(attempt: Attempt) -> Refusal | None:
        history = attempt.history
        subscription = await chargebee.retrieve(Subscription, subscription_id)
        if owner_id is not None:
            _check_owner(subscription, owner_id, subscription_id)
        await sync.apply(ctx, fresh=[subscription] if subscription else [])
        parameters = await decide(subscription, attempt.refused_parameters) if subscription else None
        if subscription is None or parameters is None:
            for intent in history.in_doubt(action):
                await writes.close_if_open(ctx.database, intent, IntentState.DONE)
            if history.intents and history.intents[0].action is not action:
                history.wait_for_any_write()  # The opposite change may still land.
            attempt.raise_if_in_doubt()  # A lost reply is reported as a failure, and the caller asks again.
            return None
        attempt.raise_if_in_doubt()
        if attempt.refusals and parameters == history.intents[0].parameters:
            return Refusal(subscription.status, attempt.refusals[-1])
        async with ctx.database.transaction() as transaction:
            intent = await ctx.writes.claim(transaction, history, action, subscription_id, parameters)
        snapshots = await ctx.writes.send(intent, partial(write, subscription_id), read_snapshots)
        if not snapshots.subscriptions:
            raise InDoubt(CallFailed("Chargebee's answer holds no subscription"))
        await writes.close_if_open(ctx.database, intent, IntentState.DONE)
        await sync.apply(ctx, fresh=snapshots.all())
        return None

    return await ctx.writes.execute(f"subscription:{subscription_id}", step)


async def _resume_form(ctx: Context, subscription: Subscription) -> Parameters:
    """Name the cycles that are left after this term. Without that, Chargebee restarts a fixed length."""
    if subscription.status in _ENDED:
        raise NotPossible(
            RefusalReason.SUBSCRIPTION_ENDED, "the subscription cannot be resumed: it has ended"
        )
    remembered = await cycles.remembered(ctx.database, subscription.id)
    left = subscription.remaining_billing_cycles or None
    if remembered.count:
        left = cycles.cycles_left(subscription, remembered.count)
    if left == 0 or cycles.ends_by_itself(subscription, remembered):
        raise NotPossible(
            RefusalReason.NOT_RESUMABLE,
            "the subscription cannot be resumed: this is the last of its billing cycles",
        )
    if left is None and remembered.count is None:
        price = await ctx.chargebee.retrieve(ItemPrice, subscription.plan_price_id or "")
        if price and price.billing_cycles:
            raise NotPossible(
                RefusalReason.NOT_RESUMABLE,
                "the subscription cannot be resumed: its remaining billing cycles are not known",
            )
    return {} if left is None else {"billing_cycles": left}


def _check_owner(found: Subscription | None, user_id: str, subscription_id: str) -> None:
    if found is None or found.deleted or (found.id, found.customer_id) != (subscription_id, user_id):
        raise NotFound("this user has no such subscription")


def _is_ending(subscription: Subscription) -> bool:
    is_last_trial = subscription.status == "in_trial" and subscription.cancelled_at is not None
    return subscription.status in ("non_renewing", *_ENDED) or is_last_trial


def _goes_on(subscription: Subscription) -> bool:
    return subscription.status in ("active", "in_trial", "future") and subscription.cancelled_at is None
