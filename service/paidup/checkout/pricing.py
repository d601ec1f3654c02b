"""Checks that a user may have an order, and prices it. GetQuote and the checkouts both start here."""

from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from datetime import datetime, timedelta
from functools import partial

from msgspec import structs

from paidup.checkout import billing_details, catalog, estimates, items
from paidup.checkout.billing_details import BillingDetails
from paidup.checkout.errors import BadOrder, UnknownCoupon
from paidup.checkout.estimates import Price, Purchase, PurchaseEstimates
from paidup.checkout.items import Products
from paidup.context import Context
from paidup.customers import repository as customers
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import NotFound, NotPossible, RefusalReason, RetryLater
from paidup.invoices import backfill, mirror
from paidup.invoices.billing_reason import BillingReason, billing_reason, repeats_a_paid_term
from paidup.orders import repository as orders
from paidup.orders.model import QUOTE_LIFETIME, Change, CheckoutKind, Order, Quote, Timing, coupons_of
from paidup.payments import existing_plans, payment_methods
from paidup.payments import repository as payments
from paidup.providers import currencies
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import MAX_ID_LENGTH
from paidup.providers.chargebee.records import (
    Buyer,
    Discount,
    Estimates,
    Invoice,
    Subscription,
    SubscriptionToChange,
)
from paidup.providers.errors import Rejected
from paidup.subscriptions import service as subscriptions


@dataclass(frozen=True, kw_only=True)
class PricedOrder:
    kind: CheckoutKind
    amount: int
    currency: str
    quote: Quote = field(default_factory=Quote)
    estimates: Estimates = field(default_factory=Estimates)
    products: Products = field(default_factory=dict)
    aligns_later: bool = False
    # The invoice that it pays, or the subscription that it changes.
    invoice: Invoice | None = None
    subscription: SubscriptionToChange | None = None
    # Set if pricing has read or made the customer anyway.
    buyer: Buyer | None = None

    @property
    def renews(self) -> bool:
        if self.invoice:
            return bool(self.invoice.recurring_subscription_ids)
        return self.kind is not CheckoutKind.TOP_UP


def check_user_id(user_id: str) -> None:
    if len(user_id) > MAX_ID_LENGTH:
        raise BadOrder(f"user_id is longer than the {MAX_ID_LENGTH} characters that Chargebee allows")


async def price_order(
    ctx: Context, shared: PurchaseEstimates, user_id: str, order: Order, details: BillingDetails | None
) -> PricedOrder:
    """Billing details are saved before the estimate, which they can change."""
    if order.invoice_id:
        return await _price_invoice(ctx, user_id, order.invoice_id, details)
    if order.is_change:
        priced = await _price_change(ctx, user_id, order, details)
    else:
        priced = await _price_purchase(ctx, shared, user_id, order, details)
    await check_coupons_are_unused(ctx.database, user_id, coupons_of(order, priced.quote))
    await _check_credit_is_real(ctx.database, user_id, priced)
    return priced


# Purchases


async def _price_purchase(
    ctx: Context, shared: PurchaseEstimates, user_id: str, order: Order, details: BillingDetails | None
) -> PricedOrder:
    purchase, products = await purchase_of(ctx, order)
    if order.trial:
        await _check_may_have_trial(ctx, user_id, purchase.product)
    buyer, is_new = await billing_details.save(ctx, user_id, details) if details else None, False
    with _refusals():
        if buyer:
            price = await estimates.ask(ctx, user_id, purchase)
        else:
            price, is_new = await shared.price(user_id, purchase)
            buyer = Buyer(id=user_id) if is_new else None
    buyer = await _check_is_taxed(ctx, user_id, price.estimates, buyer)
    if purchase.product.is_plan and not is_new:
        await _check_not_subscribed(
            ctx, user_id, is_for_a_trial=order.trial and not price.estimates.invoice_estimate
        )
    priced = _priced_purchase(purchase, products, price, buyer)
    if purchase.coupon_codes or priced.quote.total > priced.amount:
        return replace(
            priced, quote=structs.replace(priced.quote, valid_until=await _valid_until(ctx, user_id))
        )
    return priced


async def _valid_until(ctx: Context, user_id: str) -> datetime:
    """A coupon can run out, and the user's next renewal would take their credit in Chargebee."""
    now = ctx.clock.now()
    renewals = (
        from_unix(it.renews_at or 0) for it in await mirror.of_user(ctx.database, Subscription, user_id)
    )
    return min([now + QUOTE_LIFETIME, *(at for at in renewals if at > now)])


async def price_for(ctx: Context, buyer: Buyer, order: Order) -> PricedOrder:
    """Price top-ups for a customer who has just been read."""
    purchase, products = await purchase_of(ctx, order)
    with _refusals():
        price = await estimates.ask(ctx, buyer.id, purchase)
    await _check_is_taxed(ctx, buyer.id, price.estimates, buyer)
    priced = _priced_purchase(purchase, products, price, buyer)
    await _check_credit_is_real(ctx.database, buyer.id, priced)
    return priced


async def purchase_of(ctx: Context, order: Order) -> tuple[Purchase, Products]:
    products = {
        it.item_price_id: await catalog.product(ctx, it.item_price_id) for it in items.lines_of(order)
    }
    wanted = items.of_purchase(order, products)
    return Purchase(products[wanted[0].item_price_id], wanted, order.coupon_codes, order.trial), products


def _priced_purchase(
    purchase: Purchase, products: Products, price: Price, buyer: Buyer | None
) -> PricedOrder:
    estimate, product = price.estimates.invoice_estimate, purchase.product
    if estimate is None and not purchase.trial and any(it.price for it in products.values()):
        raise NotPossible(
            RefusalReason.REFUSED_BY_CHARGEBEE, "Chargebee would not invoice this order at once"
        )
    trial_credits = product.trial.credits if product.trial else 0
    quote = Quote(
        items=purchase.items,
        raises_invoice=estimate is not None,
        total=estimate.total if estimate else 0,
        discounts=_new_discounts(price.estimates) if purchase.coupon_codes else (),
        credits=trial_credits if purchase.trial else items.credits_of(purchase.items, products),
    )
    return PricedOrder(
        kind=CheckoutKind.PLAN if product.is_plan else CheckoutKind.TOP_UP,
        amount=estimate.amount_due if estimate else 0,
        currency=estimate.currency_code if estimate else product.currency_code,
        quote=quote,
        estimates=price.estimates,
        products=products,
        aligns_later=price.aligns_later,
        buyer=buyer,
    )


async def _check_may_have_trial(ctx: Context, user_id: str, plan: catalog.Product) -> None:
    await check_trial_is_unused(ctx.database, user_id)
    if not await backfill.is_mirror_whole(ctx.database):
        listed = await ctx.chargebee.every(Subscription, {"customer_id": [user_id]})
        if any(it.had_a_trial for it in listed):
            raise _trial_used()
    if plan.trial and plan.trial.needs_card and not await payment_methods.has_any(ctx, user_id):
        raise NotPossible(RefusalReason.NO_PAYMENT_METHOD, "this trial needs a saved card; add one first")


async def check_trial_is_unused(sql: Sql, user_id: str) -> None:
    user_ids = [user_id, *await customers.former_ids(sql, user_id)]
    if await mirror.had_trial(sql, user_ids) or await orders.has_trial(sql, user_ids):
        raise _trial_used()


def _trial_used() -> NotPossible:
    return NotPossible(RefusalReason.TRIAL_USED, "this user has had a trial already")


async def _check_not_subscribed(
    ctx: Context,
    user_id: str,
    but: Collection[str] = (),
    *,
    lapsed_too: bool = False,
    is_for_a_trial: bool = False,
) -> None:
    still_held = partial(existing_plans.still_held, ctx, lapsed_too=lapsed_too, is_for_a_trial=is_for_a_trial)
    known = await subscriptions.held_in_mirror(ctx, ctx.database, user_id)
    held = await still_held(known.difference(but))
    if held is None and not await backfill.is_mirror_whole(ctx.database):
        listed = await subscriptions.held_in_list(ctx, user_id)
        held = await still_held(listed.difference(but))
    if held:
        raise NotPossible(
            RefusalReason.ALREADY_SUBSCRIBED,
            f"this user has a subscription already: {held.id}, which is {held.status}",
        )


# Changes


async def _price_change(
    ctx: Context, user_id: str, order: Order, details: BillingDetails | None
) -> PricedOrder:
    subscription = await _subscription_to_change(ctx, user_id, order.subscription_id)
    products = {it: await catalog.product(ctx, it) for it in items.to_be_bought(order, subscription)}
    wanted = items.after_change(order, subscription, products)
    timing = items.timing_of(wanted, subscription, products)
    if timing is Timing.UNDO and order.coupon_codes:
        raise NotPossible(RefusalReason.COUPON_NOT_APPLICABLE, "a coupon needs a purchase or a change")
    buyer = None
    if not subscription.auto_collection:
        buyer = await ctx.chargebee.retrieve(Buyer, user_id)
        if buyer and buyer.auto_collection == "on":
            raise items.collected_by_chargebee()
    buyer = await billing_details.save(ctx, user_id, details) if details else buyer

    quoted_at, term_end = to_unix(ctx.chargebee.transport.last_answered_at), subscription.renews_at or 0
    change = Change(
        timing=timing,
        before=subscription.recurring_items,
        quoted_at=quoted_at,
        term_end=term_end,
        is_in_trial=subscription.status == "in_trial",
    )
    found = Estimates()
    if timing is not Timing.UNDO:
        form = forms.change_estimate(
            subscription.id, wanted, at_term_end=timing is Timing.TERM_END, trial_end=change.trial_end
        )
        with _refusals():
            found = await ctx.chargebee.estimate_change(form | forms.coupons(order.coupon_codes))
    # An invoice that is unpaid but not yet due would be lowered, and its credits never granted.
    if any(note.type == "adjustment" for note in found.credit_note_estimates):
        raise items.past_due()
    if timing is Timing.NOW:
        buyer = await _check_is_taxed(ctx, user_id, found, buyer)
    estimate = found.invoice_estimate if timing is Timing.NOW else None
    held_coupons = [it.coupon_id for it in subscription.coupons]
    quote = Quote(
        items=wanted,
        change=change,
        raises_invoice=estimate is not None,
        total=estimate.total if estimate else 0,
        discounts=_new_discounts(found, held_coupons) if order.coupon_codes else (),
        unused_time=sum(note.total for note in found.credit_note_estimates),
        valid_until=ctx.clock.now() + min(QUOTE_LIFETIME, timedelta(seconds=term_end - quoted_at)),
    )
    return PricedOrder(
        kind=CheckoutKind.CHANGE,
        amount=estimate.amount_due if estimate else 0,
        currency=subscription.currency_code,
        quote=quote,
        estimates=found,
        products=products,
        subscription=subscription,
        buyer=buyer,
    )


async def _subscription_to_change(ctx: Context, user_id: str, named: str | None) -> SubscriptionToChange:
    subscription_id = named or await mirror.current_subscription_id(ctx.database, user_id)
    found = await ctx.chargebee.retrieve(SubscriptionToChange, subscription_id) if subscription_id else None
    if found is None or found.deleted or (found.id, found.customer_id) != (subscription_id, user_id):
        raise NotFound("this user has no such subscription")
    items.check_changeable(found)
    _check_currency(found.currency_code)
    return found


# Invoices


async def _price_invoice(
    ctx: Context, user_id: str, invoice_id: str, details: BillingDetails | None
) -> PricedOrder:
    invoice = await ctx.chargebee.retrieve(Invoice, invoice_id)
    if invoice is None or invoice.deleted or (invoice.id, invoice.customer_id) != (invoice_id, user_id):
        raise NotFound("this user has no such invoice")
    if not invoice.is_payable or not invoice.amount_due:
        raise NotPossible(
            RefusalReason.NOTHING_TO_PAY, f"there is nothing to pay: the invoice is {invoice.status}"
        )
    _check_currency(invoice.currency_code)
    unresolved = await findings.unresolved(ctx.database, [invoice.id])
    subscription_id = min(invoice.recurring_subscription_ids, default="")
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    invoices = await mirror.of_user(ctx.database, Invoice, user_id)
    is_second = any(finding.kind is FindingKind.SECOND_FIRST_INVOICE for finding, _ in unresolved)
    if is_second or repeats_a_paid_term(invoice, subscription, invoices):
        raise NotPossible(
            RefusalReason.NOTHING_TO_PAY, "there is nothing to pay: the invoice's term was paid in advance"
        )
    is_first = billing_reason(invoice, subscription, invoices) is BillingReason.SUBSCRIPTION_CREATE
    if is_first and (subscription is None or subscription.status == "future"):
        # Paying it may start a parked subscription, which would not end a lapsed one.
        await _check_not_subscribed(ctx, user_id, but=invoice.plan_subscription_ids, lapsed_too=True)
    return PricedOrder(
        kind=CheckoutKind.INVOICE,
        amount=invoice.amount_due,
        currency=invoice.currency_code,
        invoice=invoice,
        buyer=await billing_details.save(ctx, user_id, details) if details else None,
    )


# For all of them


def _check_currency(currency: str) -> None:
    if not currencies.is_supported(currency):
        raise NotPossible(RefusalReason.UNSUPPORTED_CURRENCY, f"paidup cannot record {currency}")


async def _check_is_taxed(ctx: Context, user_id: str, found: Estimates, buyer: Buyer | None) -> Buyer | None:
    """Refuse a sale that lacks tax only because the buyer lacks a country. Returns the buyer, if read."""
    estimate = found.invoice_estimate or found.next_invoice_estimate
    if estimate and estimate.may_lack_tax:
        buyer = buyer or await ctx.chargebee.retrieve(Buyer, user_id)
        if buyer is None or not buyer.country:
            words = "tax cannot be worked out without a billing country; send billing_details.country"
            raise NotPossible(RefusalReason.BILLING_COUNTRY_NEEDED, words)
    return buyer


async def _check_credit_is_real(sql: Sql, user_id: str, priced: PricedOrder) -> None:
    """Until a failed payment is deleted, Chargebee takes it off the price, and later asks for that part."""
    if priced.quote.total > priced.amount and await payments.is_undoing_one_of(sql, user_id):
        raise RetryLater("a failed payment is still being deleted from Chargebee", retry_in=30)


async def check_coupons_are_unused(sql: Sql, user_id: str, coupons: set[str]) -> None:
    """Otherwise a welcome coupon would buy top-ups without end."""
    if coupons and coupons & await orders.coupons_used_by(
        sql, [user_id, *await customers.former_ids(sql, user_id)]
    ):
        raise NotPossible(RefusalReason.COUPON_USED, "this user has used that coupon already")


def _new_discounts(found: Estimates, held_coupons: Collection[str] = ()) -> tuple[Discount, ...]:
    estimate = found.invoice_estimate
    return tuple(
        structs.replace(it, item_price_ids=estimate.prices_discounted_by(it.coupon_id))
        for it in (estimate.discounts if estimate else ())
        if estimate and it.coupon_id and it.coupon_id not in held_coupons
    )


@contextmanager
def _refusals() -> Iterator[None]:
    """Turn Chargebee's refusal of an estimate into the caller's error."""
    try:
        yield
    except Rejected as rejection:
        if "coupon" not in rejection.parameter:
            words = f"this user cannot have this order: {rejection}"
            raise NotPossible(RefusalReason.REFUSED_BY_CHARGEBEE, words) from None
        if rejection.status == 404:
            raise UnknownCoupon from None
        if rejection.code == "resource_limit_exhausted":
            raise NotPossible(RefusalReason.COUPON_EXPIRED, "the coupon has expired, or is used up") from None
        words = "the coupon is withdrawn, or is not for these items or this currency"
        raise NotPossible(RefusalReason.COUPON_NOT_APPLICABLE, words) from None
