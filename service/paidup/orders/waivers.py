"""Holds the quoted price when an order's invoice asks for more, by a credit note for the difference.

The credit for a plan's unused time shrinks while the customer pays, and a coupon can run out. The note counts
as a discount, so the customer gets all the credits.
"""

import math

import structlog

from paidup.context import Context
from paidup.invoices import sync
from paidup.orders.model import QUOTE_LIFETIME, Checkout
from paidup.providers import currencies, writes
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import Invoice, Resource
from paidup.providers.chargebee.responses import read_snapshots
from paidup.providers.writes import Action, Attempt, IntentState

log = structlog.get_logger()


def amount_to_waive(checkout: Checkout, invoice: Invoice, paid: int) -> int:
    """Return the part of what `paid` leaves due that the quote's drift explains."""
    is_untouched = invoice.is_payable and not (invoice.adjustment_credit_notes or invoice.successful_payments)
    is_paid_as_quoted = invoice.id == checkout.invoice_id and paid >= checkout.amount
    if not (checkout.price_can_drift and is_untouched and is_paid_as_quoted):
        return 0
    left_due, unit = (invoice.amount_due or 0) - paid, currencies.chargebee_unit(checkout.currency)
    return max(0, min(left_due, _drift(checkout, invoice))) // unit * unit


def _drift(checkout: Checkout, invoice: Invoice) -> int:
    """Return by how much the price has risen. Credit that has gone to another invoice is no part of that."""
    quote, change = checkout.quote, checkout.quote.change
    rise = (invoice.total or 0) - quote.total
    if change is None:
        return rise
    if invoice.raised_at >= change.term_end and rise > _rounding(checkout):
        return 0  # It is for a new term, which the quote did not cover.
    time_used = _used_of(quote.unused_time, invoice.raised_at - change.quoted_at, checkout)
    return rise + time_used + _rounding(checkout)


def expected_rise(checkout: Checkout) -> int:
    """Return by how much a change's price can rise in a quote's lifetime, as its unused time shrinks."""
    unused_time, seconds = checkout.quote.unused_time, int(QUOTE_LIFETIME.total_seconds())
    return _used_of(unused_time, seconds, checkout) + _rounding(checkout) if unused_time else 0


def expected_surplus(checkout: Checkout) -> int:
    """Return by how much a change's price can fall while its session is open."""
    if checkout.quote.change is None:
        return 0
    return _used_of(checkout.amount, int(QUOTE_LIFETIME.total_seconds()), checkout) + _rounding(checkout)


def _used_of(amount: int, seconds: int, checkout: Checkout) -> int:
    """Return how much of an amount for the rest of the term is used up in so many seconds."""
    change = checkout.quote.change
    rest = max(1, change.term_end - change.quoted_at) if change else 1
    return math.ceil(amount * min(max(0, seconds), rest) / rest)


def _rounding(checkout: Checkout) -> int:
    """Each line that is billed or credited is rounded, and so is its tax."""
    before = checkout.quote.change.before if checkout.quote.change else ()
    return 2 * (len(checkout.quote.items) + len(before)) * currencies.chargebee_unit(checkout.currency)


async def waive(ctx: Context, checkout: Checkout, invoice_id: str, paid: int) -> None:
    """Raise the note if one is due. If Chargebee refuses it, the invoice is left underpaid."""

    async def step(attempt: Attempt) -> None:
        history, invoice = attempt.history, await ctx.chargebee.retrieve(Invoice, invoice_id)
        amount = amount_to_waive(checkout, invoice, paid) if invoice else 0
        if invoice and invoice.adjustment_credit_notes and history.in_doubt(Action.WAIVE_DIFFERENCE):
            return await commit(invoice)
        if invoice is None or not amount:
            return None
        if refusal := attempt.final_refusal():
            log.warning("waiver_refused", invoice_id=invoice_id, answer=refusal)
            return None
        # Only a refusal shows that the site demands one of its own reason codes.
        reason = (ctx.settings.chargebee_refund_reason or forms.FALLBACK_REASON) if attempt.refusals else None
        earlier = history.unanswered(Action.WAIVE_DIFFERENCE, checkout.id)
        async with ctx.database.transaction() as transaction:
            form = forms.waiver(invoice, amount, reason)
            intent = await ctx.writes.claim(
                transaction, history, Action.WAIVE_DIFFERENCE, checkout.id, form, earlier
            )
        made = await ctx.writes.send(intent, ctx.chargebee.create_credit_note, read_snapshots)
        log.info("difference_waived", invoice_id=invoice_id, amount=amount)
        return await commit(*(made.all() if not intent.is_repeat else ()))

    async def commit(*fresh: Resource) -> None:
        batch = await sync.gather(ctx, fresh=fresh)
        async with ctx.database.transaction() as transaction:
            await writes.finish(
                transaction, invoice_id, Action.WAIVE_DIFFERENCE, checkout.id, IntentState.DONE
            )
            await sync.post(ctx, transaction, batch)

    await ctx.writes.execute(invoice_id, step)
