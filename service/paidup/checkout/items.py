"""Turns an order into the items that Chargebee is asked for, and says when a change applies. No I/O."""

from collections.abc import Mapping, Sequence
from fractions import Fraction

from paidup.checkout.catalog import Product
from paidup.checkout.errors import BadOrder
from paidup.entitlements.periods import nominal_days
from paidup.infra.errors import NotPossible, RefusalReason
from paidup.infra.limits import MAX_CREDITS
from paidup.orders.model import Order, OrderLine, Timing, quantities
from paidup.providers import currencies
from paidup.providers.chargebee.records import SubscriptionItem, SubscriptionToChange

MAX_QUANTITY = 10_000
MAX_ADDONS = 20
MAX_COUPONS = 5
Products = Mapping[str, Product]


def check_form(order: Order) -> None:
    """Raise if the order makes no sense, whatever the catalog holds."""
    if not order.is_change and bool(order.item_price_id) == bool(order.invoice_id):
        raise BadOrder("exactly one of item_price_id and invoice_id is needed")
    counts = [order.quantity or 1, *(line.quantity for line in order.addons)]
    if not all(1 <= count <= (1 if order.invoice_id else MAX_QUANTITY) for count in counts):
        raise BadOrder(f"quantity must be from 1 to {MAX_QUANTITY}, and is not for an invoice")
    if order.invoice_id and (order.addons or order.coupon_codes or order.trial):
        raise BadOrder("an invoice is paid as it is, with no addons, coupon_codes or trial")
    if order.is_change and order.trial:
        raise BadOrder("a trial is only for a new subscription")
    if order.remove_addons and not order.is_change:
        raise BadOrder("remove_addons needs a subscription_id")
    if max(len(order.addons), len(order.remove_addons)) > MAX_ADDONS:
        raise BadOrder(f"there can be at most {MAX_ADDONS} addons")
    if len(order.coupon_codes) > MAX_COUPONS:
        raise BadOrder(f"there can be at most {MAX_COUPONS} coupon_codes")
    named = [order.item_price_id, *(line.item_price_id for line in order.addons), *order.remove_addons]
    if len(set(named)) < len(named):
        raise BadOrder("an item price is named twice")


# Purchases


def lines_of(order: Order) -> list[OrderLine]:
    return [OrderLine(order.item_price_id or "", order.quantity or 1), *order.addons]


def of_purchase(order: Order, products: Products) -> tuple[SubscriptionItem, ...]:
    lines = lines_of(order)
    first, *others = (products[line.item_price_id] for line in lines)
    if first.is_addon:
        raise _incompatible(first, "is an addon, and needs a plan")
    for product in others:
        _check_currency(product, first.currency_code)
        if not product.is_top_up:
            _check_addon(product, first.period, first.period_unit)
        elif order.trial:
            raise _incompatible(product, "is a top-up, and cannot be part of a trial")
    if order.trial and first.trial is None:
        raise NotPossible(RefusalReason.NO_TRIAL, f"item price {first.item_price_id} has no trial")
    for line in lines:
        _check_quantity(products[line.item_price_id], line.quantity)
    return tuple(_item(it.item_price_id, products[it.item_price_id].item_type, it.quantity) for it in lines)


def credits_of(items: Sequence[SubscriptionItem], products: Products) -> int:
    """Return what the items earn in a whole period."""
    return sum(
        products[price_id].credits * products[price_id].grants_per_period * quantity
        for price_id, quantity in quantities(items).items()
    )


# Changes


def check_changeable(subscription: SubscriptionToChange) -> None:
    status = subscription.status
    if status in ("cancelled", "transferred"):
        raise NotPossible(RefusalReason.SUBSCRIPTION_ENDED, "the subscription has ended; buy a plan instead")
    if subscription.due_invoices_count:
        raise past_due()
    if status == "non_renewing" or (status == "in_trial" and subscription.cancelled_at):
        raise NotPossible(
            RefusalReason.SUBSCRIPTION_ENDING,
            "the subscription is ending; if it was cancelled, resume it first",
        )
    if status not in ("active", "in_trial") or not (subscription.recurring_items and subscription.renews_at):
        raise NotPossible(RefusalReason.NOT_CHANGEABLE, f"a subscription that is {status} cannot be changed")
    if subscription.auto_collection == "on":
        raise collected_by_chargebee()


def past_due() -> NotPossible:
    return NotPossible(RefusalReason.PAST_DUE, "the subscription has an unpaid invoice; pay that first")


def collected_by_chargebee() -> NotPossible:
    words = "Chargebee collects this subscription itself, and would charge for the change as well"
    return NotPossible(RefusalReason.NOT_CHANGEABLE, words)


def to_be_bought(order: Order, subscription: SubscriptionToChange) -> list[str]:
    """Return the item prices that a change adds or takes more of. Only those have to be for sale."""
    held = quantities(subscription.recurring_items)
    plan = OrderLine(order.item_price_id or subscription.plan_price_id or "", order.quantity or 1)
    return [it.item_price_id for it in (plan, *order.addons) if it.quantity > held.get(it.item_price_id, 0)]


def after_change(
    order: Order, subscription: SubscriptionToChange, products: Products
) -> tuple[SubscriptionItem, ...]:
    """Return all that the subscription will hold. `products` are those of `to_be_bought`."""
    held, old_plan_id = quantities(subscription.recurring_items), subscription.plan_price_id or ""
    plan_id = order.item_price_id or old_plan_id
    plan = products.get(plan_id)
    if plan_id != old_plan_id and not (plan and plan.is_plan):
        raise NotPossible(RefusalReason.INCOMPATIBLE_ITEMS, f"item price {plan_id} is not a plan")
    addons = {price_id: quantity for price_id, quantity in held.items() if price_id != old_plan_id}
    for price_id in order.remove_addons:
        if addons.pop(price_id, None) is None:
            raise NotPossible(RefusalReason.INCOMPATIBLE_ITEMS, f"the subscription has no addon {price_id}")
    addons |= {line.item_price_id: line.quantity for line in order.addons}
    if old_plan_id in addons:
        raise NotPossible(RefusalReason.INCOMPATIBLE_ITEMS, f"item price {old_plan_id} is not an addon")
    quantity = order.quantity or (held[old_plan_id] if plan is None or plan.takes_quantity else 1)
    wanted = {plan_id: quantity} | addons
    for price_id, product in products.items():
        _check_currency(product, subscription.currency_code)
        _check_quantity(product, wanted[price_id])
        if price_id != plan_id and price_id not in held:
            _check_addon(product, *_period_of(plan, subscription))
    return tuple(
        _item(price_id, "plan" if price_id == plan_id else "addon", count, held.get(price_id, 1))
        for price_id, count in wanted.items()
    )


def timing_of(
    items: Sequence[SubscriptionItem], subscription: SubscriptionToChange, products: Products
) -> Timing:
    """An upgrade costs more for each term, and does not shorten the term unless the old plan is free."""
    if quantities(items) == quantities(subscription.recurring_items):
        return Timing.UNDO
    if subscription.status == "in_trial":
        return Timing.NOW
    unit = currencies.chargebee_unit(subscription.currency_code)
    held = subscription.recurring_items
    prices = {price_id: Fraction(product.price) for price_id, product in products.items()}
    prices |= {it.item_price_id: Fraction((it.amount or 0) * unit, it.quantity or 1) for it in held}
    old, new = (sum(prices[key] * count for key, count in quantities(it).items()) for it in (held, items))
    period = _period_of(products.get(items[0].item_price_id), subscription)
    is_shorter = nominal_days(*period) < nominal_days(*_period_of(None, subscription))
    return Timing.NOW if new > old and not (is_shorter and old) else Timing.TERM_END


def _period_of(plan: Product | None, subscription: SubscriptionToChange) -> tuple[int, str]:
    if plan:
        return plan.period, plan.period_unit
    return subscription.billing_period, subscription.billing_period_unit


def _item(price_id: str, item_type: str, quantity: int, held: int = 1) -> SubscriptionItem:
    """Chargebee refuses a quantity for a flat fee, so 1 is sent only to lower a higher one."""
    is_needed = max(quantity, held) > 1
    return SubscriptionItem(
        item_price_id=price_id, item_type=item_type, quantity=quantity if is_needed else None
    )


def _check_currency(product: Product, currency: str) -> None:
    if product.currency_code != currency:
        words = f"item price {product.item_price_id} is in {product.currency_code}, not {currency}"
        raise NotPossible(RefusalReason.CURRENCY_MISMATCH, words)


def _check_addon(product: Product, period: int, period_unit: str) -> None:
    if not product.is_addon:
        raise _incompatible(product, "is not an addon")
    if nominal_days(product.period, product.period_unit) != nominal_days(period, period_unit):
        raise _incompatible(product, "needs a plan with the same billing period")


def _check_quantity(product: Product, quantity: int) -> None:
    if quantity > 1 and not product.takes_quantity:
        words = f"item price {product.item_price_id} is free or a flat fee, so its quantity is 1"
        raise NotPossible(RefusalReason.QUANTITY_NOT_ALLOWED, words)
    if product.credits * product.grants_per_period * quantity > MAX_CREDITS:
        raise BadOrder(f"quantity would give more than {MAX_CREDITS} credits")


def _incompatible(product: Product, why: str) -> NotPossible:
    return NotPossible(RefusalReason.INCOMPATIBLE_ITEMS, f"item price {product.item_price_id} {why}")
