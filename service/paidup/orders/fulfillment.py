"""Creates what a checkout bought in Chargebee, exactly once: a subscription, an invoice or a change.

A subscription takes its checkout's id, so Chargebee refuses a second. A change shows in its subscription's
items. An invoice takes no id. It carries the checkout's as `po_number`, and a request in doubt is repeated
only after the lists have had time to show what came of it.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import Enum
from functools import partial

from paidup.context import Context
from paidup.customers import repository as customers
from paidup.infra.database import Sql
from paidup.infra.errors import RetryLater
from paidup.invoices import mirror, scheduled_changes, sync
from paidup.invoices.snapshots import SnapshotBatch
from paidup.orders import changes, repository
from paidup.orders.model import Change, Checkout, CheckoutKind, Timing
from paidup.providers import writes
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import END_OF_TIME
from paidup.providers.chargebee.forms import Form
from paidup.providers.chargebee.records import Coupon, CreditNote, Invoice, Snapshots, Subscription
from paidup.providers.chargebee.responses import read_snapshots
from paidup.providers.transport import Outcome, Parameters, WriteResult
from paidup.providers.writes import KEY_LIFETIME, Action, Attempt, History, InDoubt, Intent, IntentState

ADVISED_LIST_LAG = timedelta(minutes=5)
# Twice the advised lag, for a new request that no idempotency key protects.
LIST_LAG = 2 * ADVISED_LIST_LAG
# So that a repeat reaches Chargebee before it forgets the key.
_REPEAT_WITHIN = KEY_LIFETIME - timedelta(minutes=5)
_LOOK_AGAIN_SECONDS = 15
# No database restore is faster, so a newer payment cannot have lost its intent.
_QUICKEST_RESTORE = timedelta(minutes=1)


@dataclass(frozen=True)
class Raised:
    """What Chargebee shows of the order."""

    invoice: Invoice | None = None
    # Set once the subscription is as it was ordered.
    subscription: Subscription | None = None
    credit_notes: tuple[CreditNote, ...] = ()
    # Why a change can no longer be made.
    obstacle: str | None = None

    def fulfils(self, checkout: Checkout) -> bool:
        return bool(self.invoice or (self.subscription and not checkout.quote.raises_invoice))


# Reading


async def find_raised(ctx: Context, checkout: Checkout, history: History, paid_at: datetime | None) -> Raised:
    """Look for what earlier requests made, if there can have been any. A change is always looked at."""
    if change := checkout.quote.change:
        return await _find_change(ctx, checkout, change, history)
    if not history.intents and not await _may_have_lost_intent(ctx, checkout, paid_at):
        return Raised()
    if checkout.kind is CheckoutKind.TOP_UP:
        since = int(checkout.created_at.timestamp()) - 86_400
        # A request that was in flight during a merge can have raised it for the emptied customer.
        for user_id in (checkout.user_id, *await customers.former_ids(ctx.database, checkout.user_id)):
            for invoice in await _invoices(ctx, checkout, "customer_id", user_id, since):
                if invoice.po_number == checkout.id:
                    return Raised(invoice)
        return Raised()
    subscription = await ctx.chargebee.retrieve(Subscription, checkout.id)
    if subscription is None or not checkout.quote.raises_invoice:
        return Raised(subscription=subscription)
    invoices = await _invoices(ctx, checkout, "subscription_id", checkout.id, 0)
    first = (it for it in invoices if it.first_invoice and it.subscription_id == checkout.id)
    # The latest: if staff deleted the subscription before we had heard of it, we have made it again.
    return Raised(max(first, key=lambda it: it.raised_at, default=None), subscription)


async def _may_have_lost_intent(ctx: Context, checkout: Checkout, paid_at: datetime | None) -> bool:
    """Whether a database restore may have lost the intent of a top-up invoice that was raised."""
    if checkout.kind is not CheckoutKind.TOP_UP:
        return False
    if ctx.clock.now() - (paid_at or checkout.created_at) > _QUICKEST_RESTORE:
        return True
    known = await mirror.of_user(ctx.database, Invoice, checkout.user_id)
    return any(invoice.po_number == checkout.id for invoice in known)


async def _find_change(ctx: Context, checkout: Checkout, change: Change, history: History) -> Raised:
    """It counts whoever made it. If staff did, the payment belongs on their invoice."""
    subscription = await ctx.chargebee.retrieve(Subscription, checkout.subscription_id or "")
    was_sent = bool(history.intents)
    if subscription and was_sent and change.timing is Timing.TERM_END and subscription.has_scheduled_changes:
        scheduled = await ctx.chargebee.with_scheduled_changes(subscription.id)
        if changes.shows(scheduled, checkout, change, was_sent=was_sent):
            return Raised(subscription=subscription)
    if not (subscription and changes.shows(subscription, checkout, change, was_sent=was_sent)):
        return Raised(obstacle=changes.obstacle(subscription, change))
    if checkout.quote.raises_invoice:
        found = await _invoices(ctx, checkout, "subscription_id", subscription.id, change.quoted_at - 86_400)
        # Intents before owners: one commit ends a rival's intent and gives it the invoice.
        if not history.in_doubt(Action.RAISE_INVOICE):
            await _wait_for_a_rival_that_made_it(ctx, checkout, subscription)
        for invoice in changes.invoices_of(checkout, change, found, was_sent=was_sent):
            times = await repository.times_fulfilled_by_others(ctx.database, invoice.id, checkout.id)
            if not times:
                return Raised(invoice, subscription)
            if max(times) > checkout.created_at:  # A rival made this change, so later invoices are renewals.
                break
    return Raised(subscription=subscription)


async def _wait_for_a_rival_that_made_it(
    ctx: Context, checkout: Checkout, subscription: Subscription
) -> None:
    for rival in await repository.other_changes_being_made(ctx.database, checkout):
        if rival.quote.change and changes.shows(subscription, rival, rival.quote.change, was_sent=True):
            raise RetryLater("another order may have made this change", _LOOK_AGAIN_SECONDS)


async def _invoices(ctx: Context, checkout: Checkout, field: str, value: str, since: int) -> list[Invoice]:
    """Return the mirrored and the listed invoices. The poller may know one that the list lacks."""
    known = await mirror.of_user(ctx.database, Invoice, checkout.user_id)
    dates = {"date": (since, END_OF_TIME)}
    return known + await ctx.chargebee.every(Invoice, {field: [value]}, between=dates, include_deleted=True)


# Deciding whether to send


class Coupons(Enum):
    """How a request gives the quoted discount. Each refusal moves on to the next way."""

    REDEEMED = 0
    AS_MANUAL_DISCOUNTS = 1
    WAIVED_AFTERWARDS = 2


def _next_way(checkout: Checkout, attempt: Attempt) -> Coupons | None:
    """Return None once no way is left. A free order has only the first: nobody has paid for it."""
    if checkout.is_free or not checkout.quote.discounts:
        return None if attempt.final_refusal() else Coupons.REDEEMED
    attempt.raise_if_in_doubt()
    return Coupons(len(attempt.refusals)) if len(attempt.refusals) < len(Coupons) else None


def refusal_of(checkout: Checkout, raised: Raised, attempt: Attempt) -> str | None:
    """Return why the order is given up, if it is."""
    refusal = None if _next_way(checkout, attempt) else attempt.refusals[-1]
    return raised.obstacle or refusal


async def repeatable(ctx: Context, checkout: Checkout, history: History) -> Intent | None:
    """Return the unanswered request, if Chargebee would still answer a repeat with its outcome."""
    earlier = history.unanswered(Action.RAISE_INVOICE, checkout.id)
    if earlier is None:
        return None
    if earlier.parameters.get("customer_id", checkout.user_id) != checkout.user_id:
        return None  # After a merge, a repeat could raise the invoice for the emptied customer.
    if checkout.kind is CheckoutKind.TOP_UP and history.read_at < earlier.held_until + ADVISED_LIST_LAG:
        return None
    age = ctx.clock.now() - await writes.first_used_at(ctx.database, earlier)
    return earlier if age < _REPEAT_WITHIN else None


def wait_while_it_may_exist(checkout: Checkout, history: History, raised: Raised) -> None:
    """Raise while an invoice that was not found may yet appear. `history` was read before Chargebee."""
    history.wait_for_any_write()
    is_unsure = checkout.kind is CheckoutKind.TOP_UP and history.in_doubt(Action.RAISE_INVOICE)
    if not history.intents or not (is_unsure or raised.subscription):
        return
    if history.read_at < history.intents[0].held_until + LIST_LAG:
        raise RetryLater(f"Chargebee may not list the invoice of {checkout.id} yet", _LOOK_AGAIN_SECONDS)


# Writing


async def form_for(ctx: Context, checkout: Checkout, attempt: Attempt) -> Form:
    quote, change = checkout.quote, checkout.quote.change
    if change and change.timing is Timing.UNDO:
        return {}
    if change:
        form = forms.change(
            quote.items, at_term_end=change.timing is Timing.TERM_END, trial_end=change.trial_end
        )
    elif checkout.kind is CheckoutKind.PLAN:
        trial, aligns_later = checkout.order.trial, checkout.aligns_later
        form = forms.subscription(checkout.id, quote.items, trial=trial, aligns_later=aligns_later)
    else:
        form = forms.charge(checkout.id, checkout.user_id, quote.items, checkout.currency)
    way = _next_way(checkout, attempt)
    if way is Coupons.AS_MANUAL_DISCOUNTS:
        rows = []
        for applied in quote.discounts:
            coupon = await ctx.chargebee.retrieve(Coupon, applied.coupon_id or "")
            rows += forms.discounts_like(coupon, applied, checkout.currency)
        return form | forms.discounts(
            rows, recur=checkout.kind is not CheckoutKind.TOP_UP, is_change=bool(change)
        )
    return form | forms.coupons(checkout.order.coupon_codes if way is Coupons.REDEEMED else ())


async def claim(
    ctx: Context, transaction: Sql, checkout: Checkout, history: History, form: Form, repeating: Intent | None
) -> Intent:
    return await ctx.writes.claim(transaction, history, Action.RAISE_INVOICE, checkout.id, form, repeating)


async def send(ctx: Context, checkout: Checkout, intent: Intent) -> Raised:
    """Send the claimed request. Raises `Refused` or `InDoubt` when Chargebee has to be read again."""
    chargebee, change = ctx.chargebee, checkout.quote.change
    create = chargebee.create_invoice
    if change:
        is_undo = change.timing is Timing.UNDO
        update = chargebee.remove_scheduled_changes if is_undo else chargebee.update_subscription
        create = partial(update, checkout.subscription_id or "")
    elif checkout.kind is CheckoutKind.PLAN:
        create = partial(chargebee.create_subscription, checkout.user_id)

    async def write(parameters: Parameters, key: str) -> WriteResult:
        result = await create(parameters, key)
        # Nothing was created, so there is no need to wait for the lists.
        if not intent.is_repeat and (result.turned_away or result.outcome is Outcome.NOT_SENT):
            await writes.close_if_open(ctx.database, intent, IntentState.REFUSED)
        return result

    made: Snapshots = await ctx.writes.send(intent, write, read_snapshots)
    raised = Raised(next(iter(made.invoices), None), next(iter(made.subscriptions), None), made.credit_notes)
    if not raised.fulfils(checkout):
        raise InDoubt(
            RetryLater(f"Chargebee's answer for {checkout.id} holds no invoice", _LOOK_AGAIN_SECONDS)
        )
    return raised


async def gather(ctx: Context, raised: Raised, *, is_fresh: bool) -> SnapshotBatch:
    resources = [*filter(None, (raised.subscription, raised.invoice)), *raised.credit_notes]
    return await (sync.gather(ctx, fresh=resources) if is_fresh else sync.gather(ctx, hints=resources))


async def commit(
    ctx: Context, transaction: Sql, checkout: Checkout, raised: Raised, batch: SnapshotBatch
) -> None:
    """Mark the checkout fulfilled, end its intent and mirror what it made."""
    invoice_id, change = raised.invoice.id if raised.invoice else None, checkout.quote.change
    if not await repository.fulfil_if_open(transaction, checkout.id, invoice_id, ctx.clock.now()):
        raise RetryLater("another worker has fulfilled the checkout", retry_in=0)
    if change and invoice_id:  # It bears no mark, so two orders can both find it.
        await repository.lock_invoice(transaction, invoice_id)
        if await repository.times_fulfilled_by_others(transaction, invoice_id, checkout.id):
            raise RetryLater("another order has just taken the invoice", retry_in=2)
    await writes.finish(transaction, checkout.id, Action.RAISE_INVOICE, checkout.id, IntentState.DONE)
    await sync.post(ctx, transaction, batch)
    if change and change.timing is Timing.TERM_END and raised.subscription:
        await scheduled_changes.put(transaction, raised.subscription, checkout.quote.items)
