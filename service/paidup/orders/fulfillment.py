"""Raises a paid checkout's invoice in Chargebee, with its subscription if it is for a plan, exactly once.

A subscription takes its checkout's id, so Chargebee refuses a second. An invoice takes no id. It
carries the checkout's as `po_number`, and a request in doubt is repeated only after the lists have had
time to show what came of it.
"""

from dataclasses import dataclass
from datetime import datetime, timedelta
from functools import partial

from paidup.context import Context
from paidup.infra.database import Sql
from paidup.infra.errors import RetryLater
from paidup.invoices import mirror
from paidup.orders.repository import Checkout, CheckoutKind
from paidup.providers import writes
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import END_OF_TIME, Outcome, WriteResult
from paidup.providers.chargebee.records import Invoice, Snapshots, Subscription
from paidup.providers.chargebee.responses import read_snapshots
from paidup.providers.transport import Parameters
from paidup.providers.writes import KEY_LIFETIME, Action, History, InDoubt, Intent, IntentState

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
    """What Chargebee shows of our earlier requests."""

    invoice: Invoice | None = None
    subscription: Subscription | None = None


async def may_have_lost_intent(ctx: Context, checkout: Checkout, paid_at: datetime | None) -> bool:
    """Whether a database restore may have lost the intent of a top-up invoice that was raised."""
    if checkout.kind is not CheckoutKind.TOP_UP:
        return False
    if ctx.clock.now() - (paid_at or checkout.created_at) > _QUICKEST_RESTORE:
        return True
    known = await mirror.of_user(ctx.database, Invoice, checkout.user_id)
    return any(invoice.po_number == checkout.id for invoice in known)


async def find_raised(ctx: Context, checkout: Checkout) -> Raised:
    if checkout.kind is CheckoutKind.TOP_UP:
        since = int(checkout.created_at.timestamp()) - 86_400
        invoices = await _invoices(ctx, checkout, "customer_id", checkout.user_id, since)
        return Raised(next((it for it in invoices if it.po_number == checkout.id), None))
    subscription = await ctx.chargebee.retrieve(Subscription, checkout.id)
    if subscription is None:
        return Raised()
    invoices = await _invoices(ctx, checkout, "subscription_id", checkout.id, 0)
    first = (it for it in invoices if it.first_invoice and it.subscription_id == checkout.id)
    return Raised(next(first, None), subscription)


async def repeatable(ctx: Context, checkout: Checkout, history: History) -> Intent | None:
    """Return the unanswered request, if Chargebee would still answer a repeat with its outcome."""
    earlier = history.unanswered(Action.RAISE_INVOICE, checkout.id)
    if earlier is None:
        return None
    if checkout.kind is CheckoutKind.TOP_UP and history.read_at < earlier.held_until + ADVISED_LIST_LAG:
        return None
    age = ctx.clock.now() - await writes.first_used_at(ctx.database, earlier)
    return earlier if age < _REPEAT_WITHIN else None


def wait_while_it_may_exist(checkout: Checkout, history: History, raised: Raised) -> None:
    """Raise while an invoice that was not found may yet appear. `history` was read before Chargebee."""
    history.wait_for_any_write()
    is_unsure = checkout.kind is CheckoutKind.TOP_UP and history.in_doubt(Action.RAISE_INVOICE)
    if (is_unsure or raised.subscription) and history.read_at < history.intents[0].held_until + LIST_LAG:
        raise RetryLater(f"Chargebee may not list the invoice of {checkout.id} yet", _LOOK_AGAIN_SECONDS)


async def claim(
    ctx: Context, transaction: Sql, checkout: Checkout, history: History, repeating: Intent | None
) -> Intent:
    price_id = checkout.item_price_id or ""
    if checkout.kind is CheckoutKind.PLAN:
        parameters = forms.subscription(
            checkout.id, price_id, checkout.quantity, aligns_later=checkout.aligns_later
        )
    else:
        parameters = forms.charge(
            checkout.id, checkout.user_id, price_id, checkout.quantity, checkout.currency
        )
    return await ctx.writes.claim(
        transaction, history, Action.RAISE_INVOICE, checkout.id, parameters, repeating
    )


async def send(ctx: Context, checkout: Checkout, intent: Intent) -> Raised:
    """Send the claimed request. Raises `Refused` or `InDoubt` when Chargebee has to be read again."""
    create = ctx.chargebee.create_invoice
    if checkout.kind is CheckoutKind.PLAN:
        create = partial(ctx.chargebee.create_subscription, checkout.user_id)

    async def write(parameters: Parameters, key: str) -> WriteResult:
        result = await create(parameters, key)
        # Nothing was created, so there is no need to wait for the lists.
        if not intent.is_repeat and (result.turned_away or result.outcome is Outcome.NOT_SENT):
            await writes.close_if_open(ctx.database, intent, IntentState.REFUSED)
        return result

    made: Snapshots = await ctx.writes.send(intent, write, read_snapshots)
    if not made.invoices:
        raise InDoubt(
            RetryLater(f"Chargebee's answer for {checkout.id} holds no invoice", _LOOK_AGAIN_SECONDS)
        )
    return Raised(made.invoices[0], next(iter(made.subscriptions), None))


async def _invoices(ctx: Context, checkout: Checkout, field: str, value: str, since: int) -> list[Invoice]:
    """Return the mirrored and the listed invoices. The poller may know one that the list lacks."""
    known = await mirror.of_user(ctx.database, Invoice, checkout.user_id)
    dates = {"date": (since, END_OF_TIME)}
    return known + await ctx.chargebee.every(Invoice, {field: [value]}, between=dates, include_deleted=True)
