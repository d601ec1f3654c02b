"""What an order costs and earns, now and at the next renewal, for a user who has yet to decide."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction

from paidup.checkout import pricing
from paidup.checkout.billing_details import BillingDetails
from paidup.checkout.estimates import PurchaseEstimates
from paidup.checkout.pricing import PricedOrder
from paidup.context import Context
from paidup.entitlements.free_lines import unclaimed_shares
from paidup.entitlements.periods import add_periods
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.invoices import repository as invoice_repository
from paidup.invoices.catalog import InvalidCreditMetadata, terms_of
from paidup.invoices.mirror import Term
from paidup.invoices.model import MirroredInvoice, cost_of, invoice_facts, price_id_of
from paidup.orders.model import CheckoutKind, Order, Timing, quantities
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import (
    Coupon,
    CreditNoteEstimate,
    Estimate,
    EstimateLine,
    Invoice,
    Subscription,
)


@dataclass(frozen=True)
class QuotedLine:
    item_price_id: str
    description: str
    quantity: int
    amount: int
    credits: int


@dataclass(frozen=True, kw_only=True)
class QuotedInvoice:
    date: int
    lines: Sequence[QuotedLine] = ()
    discount: int = 0
    tax: int = 0
    total: int = 0
    amount_due: int = 0
    credits: int = 0
    credits_returned: int = 0


@dataclass(frozen=True)
class Quotation:
    currency: str
    now: QuotedInvoice
    next_renewal: QuotedInvoice | None
    scheduled_for: int | None
    trial_end: int | None


async def get_quote(
    ctx: Context, shared: PurchaseEstimates, user_id: str, order: Order, details: BillingDetails | None
) -> Quotation:
    with spending(Priority.QUOTE):
        priced = await pricing.price_order(ctx, shared, user_id, order, details)
        change, now = priced.quote.change, to_unix(ctx.chargebee.transport.last_answered_at)
        renews_at = priced.estimates.subscription_estimate.next_billing_at or (
            change.term_end if change else None
        )
        renewal = None
        if renews_at and priced.kind is not CheckoutKind.TOP_UP:
            estimate = await _estimate_renewal(ctx, user_id, order, priced, now, renews_at)
            renewal = await _renewal(ctx.database, priced, estimate, renews_at)
    return Quotation(
        priced.currency,
        await _due_now(ctx.database, order, priced, now),
        renewal,
        scheduled_for=change.term_end if change and change.timing is Timing.TERM_END else None,
        trial_end=renews_at if order.trial else change.trial_end if change else None,
    )


async def _due_now(sql: Sql, order: Order, priced: PricedOrder, now: int) -> QuotedInvoice:
    estimate, subscription = priced.estimates.invoice_estimate, priced.subscription
    if estimate is None or not priced.quote.raises_invoice:
        return QuotedInvoice(date=now, credits=priced.quote.credits or 0)
    terms = []
    if subscription and subscription.current_term_start and subscription.current_term_end:
        terms = [Term(subscription.current_term_start, subscription.current_term_end, 0)]
    shares = await _shares_of_free_lines(sql, estimate, subscription, now) if subscription else {}
    notes = priced.estimates.credit_note_estimates
    return replace(
        await _of_lines(sql, estimate, estimate.line_items, now, terms, shares),
        total=estimate.total,
        amount_due=estimate.amount_due,
        credits_returned=sum([await _credits_returned(sql, note, terms) for note in notes]),
    )


async def _shares_of_free_lines(
    sql: Sql, estimate: Estimate, subscription: Subscription, now: int
) -> Mapping[int, Fraction]:
    """Time that a free line has earned for does not earn again. By the line's position."""
    if all(cost_of(line, estimate) for line in estimate.line_items):
        return {}
    quoted = Invoice(
        id="quote",
        customer_id=subscription.customer_id,
        subscription_id=subscription.id,
        status="paid",
        currency_code=estimate.currency_code,
        date=now + 1,
        total=estimate.total,
        line_items=estimate.line_items,
    )
    paid = [it for it in await mirror.of_user(sql, Invoice, subscription.customer_id) if it.is_paid]
    shares = unclaimed_shares([invoice_facts(MirroredInvoice(it)) for it in (*paid, quoted)], {})
    return {position: share for (invoice_id, position), share in shares.items() if invoice_id == quoted.id}


async def _credits_returned(sql: Sql, note: CreditNoteEstimate, terms: Sequence[Term]) -> int:
    """A credit note takes a line's credits by its share of the line's money."""
    loaded = await invoice_repository.load_each(sql, [note.reference_invoice_id or ""])
    billed = [line for _, it in loaded for line in invoice_facts(it).lines if line.key and line.value]
    returned = 0
    for credited in note.line_items:
        line = next((it for it in billed if price_id_of(it.key or "") == credited.entity_id), None)
        if line and line.terms:
            returned += math.ceil(line.terms.credits * min(Fraction(1), cost_of(credited, note) / line.value))
        else:
            returned += math.ceil(await _credits_of(sql, credited, terms))
    return returned


async def _estimate_renewal(
    ctx: Context, user_id: str, order: Order, priced: PricedOrder, now: int, renews_at: int
) -> Estimate | None:
    """Chargebee estimates the next invoice only if there is none now. Otherwise price a whole term."""
    found, change = priced.estimates, priced.quote.change
    first = found.invoice_estimate
    if found.next_invoice_estimate or (first is None and not (change and change.timing is Timing.UNDO)):
        return found.next_invoice_estimate
    if first and not change and not first.discounts:
        return first
    lasting = [code for code in order.coupon_codes if await _lasts(ctx, code, priced, now, renews_at)]
    items = [item for item in priced.quote.items if item.is_recurring]
    extras = forms.coupons(lasting) | forms.WITHOUT_BALANCES
    if priced.subscription:
        form = forms.change_estimate(priced.subscription.id, items, at_term_end=True)
        return (await ctx.chargebee.estimate_change(form | extras)).next_invoice_estimate
    form = forms.subscription_estimate(items, aligns_later=priced.aligns_later)
    return (await ctx.chargebee.estimate_subscription(user_id, form | extras)).invoice_estimate


async def _lasts(ctx: Context, code: str, priced: PricedOrder, now: int, until: int) -> bool:
    """Whether the coupon still applies then. A single-use code shows as its coupon's id in the estimate."""
    applied = [it.coupon_id for it in priced.quote.discounts]
    coupon_id = applied[0] if len(applied) == 1 and code not in applied else code
    coupon = await ctx.chargebee.retrieve(Coupon, coupon_id or code)
    if coupon is None or coupon.duration_type != "limited_period":
        return coupon is not None and coupon.duration_type == "forever"
    return add_periods(now, coupon.period or 0, coupon.period_unit or "") > until + 60


async def _renewal(sql: Sql, priced: PricedOrder, estimate: Estimate | None, date: int) -> QuotedInvoice:
    if estimate:
        return await _of_lines(sql, estimate, [it for it in estimate.line_items if it.is_recurring], date)
    # A site can raise no invoice for a term that is free.
    lines = [
        QuotedLine(price_id, product.name, quantity, 0, product.credits * quantity)
        for price_id, quantity in quantities(priced.quote.items).items()
        if (product := priced.products.get(price_id))
    ]
    return QuotedInvoice(date=date, lines=lines, credits=sum(line.credits for line in lines))


async def _of_lines(
    sql: Sql,
    estimate: Estimate,
    lines: Sequence[EstimateLine],
    date: int,
    terms: Sequence[Term] = (),
    shares: Mapping[int, Fraction] | None = None,
) -> QuotedInvoice:
    quoted = [
        QuotedLine(
            line.entity_id or "",
            line.description,
            line.quantity or 1,
            line.unit_amount * (line.quantity or 1) if line.amount is None else line.amount,
            math.floor(await _credits_of(sql, line, terms) * (shares or {}).get(position, 1)),
        )
        for position, line in enumerate(lines)
    ]
    total = int(sum(cost_of(line, estimate) for line in lines))
    return QuotedInvoice(
        date=date,
        lines=quoted,
        discount=sum(line.discount_amount for line in lines),
        tax=sum(line.tax_amount for line in lines),
        total=total,
        amount_due=total,
        credits=sum(line.credits for line in quoted),
    )


async def _credits_of(sql: Sql, line: EstimateLine, terms: Sequence[Term]) -> Fraction:
    if not line.entity_type.endswith("_item_price"):
        return Fraction(0)
    price, item = await mirror.catalog_entry(sql, line.entity_id or "")
    try:
        return terms_of(line, price, item, line.date_from, None, terms).credits
    except InvalidCreditMetadata:
        return Fraction(0)
