"""When a change applies, and what is waived. No servers."""

from datetime import UTC, datetime

import pytest

from paidup.checkout import items
from paidup.checkout.catalog import Product
from paidup.invoices.catalog import Offer
from paidup.orders import waivers
from paidup.orders.model import Change, Checkout, CheckoutKind, Order, OrderLine, Quote, Timing
from paidup.providers.chargebee.records import (
    Discount,
    Invoice,
    NoteLink,
    SubscriptionItem,
    SubscriptionToChange,
)

DAY = 86_400
CATALOG = {
    name: Product(name, kind, name, price, "USD", 1, unit, Offer(1), takes_quantity=bool(price))
    for name, kind, price, unit in [
        ("free", "plan", 0, "month"),
        ("free-year", "plan", 0, "year"),
        ("small", "plan", 1000, "month"),
        ("twin", "plan", 1000, "month"),
        ("big", "plan", 3000, "month"),
        ("small-year", "plan", 10_000, "year"),
        ("huge", "plan", 50_000, "month"),
        ("extra", "addon", 500, "month"),
    ]
}


@pytest.mark.parametrize(
    ("held", "asked", "timing"),
    [
        ({"small": 1}, {"item_price_id": "big"}, Timing.NOW),
        ({"small": 1}, {"quantity": 2}, Timing.NOW),
        ({"small": 1}, {"addons": (OrderLine("extra"),)}, Timing.NOW),
        ({"small": 1}, {"item_price_id": "small-year"}, Timing.NOW),
        ({"big": 1}, {"item_price_id": "small-year"}, Timing.NOW),
        ({"free": 1}, {"item_price_id": "small"}, Timing.NOW),
        ({"free-year": 1}, {"item_price_id": "small"}, Timing.NOW),
        ({"big": 1}, {"item_price_id": "small", "quantity": 4}, Timing.NOW),
        ({"big": 1}, {"item_price_id": "small"}, Timing.TERM_END),
        ({"small": 1}, {"item_price_id": "twin"}, Timing.TERM_END),
        ({"small": 3}, {"quantity": 1}, Timing.TERM_END),
        ({"small": 4}, {"item_price_id": "big", "quantity": 1}, Timing.TERM_END),
        ({"small": 3}, {"item_price_id": "free"}, Timing.TERM_END),
        ({"small": 1, "extra": 1}, {"remove_addons": ("extra",)}, Timing.TERM_END),
        ({"small-year": 1}, {"item_price_id": "huge"}, Timing.TERM_END),
        ({"free": 1}, {"item_price_id": "free-year"}, Timing.TERM_END),
        ({"small": 2, "extra": 1}, {}, Timing.UNDO),
        ({"small": 2}, {"item_price_id": "small"}, Timing.UNDO),
    ],
)
def test_when_a_change_applies(held, asked, timing):
    subscription = SubscriptionToChange(
        id="s",
        customer_id="c",
        status="active",
        currency_code="USD",
        billing_period_unit=CATALOG[next(iter(held))].period_unit,
        subscription_items=tuple(
            SubscriptionItem(
                item_price_id=name,
                item_type=CATALOG[name].item_type,
                quantity=count,
                amount=CATALOG[name].price * count,
            )
            for name, count in held.items()
        ),
    )
    order = Order(**{"quantity": None} | asked, is_change=True)
    products = {name: CATALOG[name] for name in items.to_be_bought(order, subscription)}
    assert (
        items.timing_of(items.after_change(order, subscription, products), subscription, products) is timing
    )


ITEMS = (SubscriptionItem(item_price_id="a"),)
# To a year at 100.00, with 6.00 of credit for the 20 days that are left of a month.
TO_A_YEAR = Quote(
    items=ITEMS,
    total=10_000,
    unused_time=600,
    change=Change(timing=Timing.NOW, before=ITEMS, quoted_at=0, term_end=20 * DAY),
)
WITH_A_COUPON = Quote(items=ITEMS, total=9400, discounts=(Discount(amount=600),))


@pytest.mark.parametrize(
    ("quote", "days", "total", "due", "paid", "waived"),
    [
        (TO_A_YEAR, 0, 10_000, 9400, 9400, 0),
        (TO_A_YEAR, 1, 10_000, 9430, 9400, 30),
        (TO_A_YEAR, 25, 10_000, 10_000, 9400, 600),
        (TO_A_YEAR, 1, 12_000, 11_430, 9400, 2030),
        # Not in a later term, nor for a short payment.
        (TO_A_YEAR, 25, 12_000, 12_000, 9400, 0),
        (TO_A_YEAR, 1, 10_000, 9430, 9000, 0),
        # The credit went to another invoice. Only a day's drift, and rounding, is waived.
        (TO_A_YEAR, 1, 10_000, 10_000, 9400, 34),
        (WITH_A_COUPON, 0, 10_000, 10_000, 9400, 600),
        (WITH_A_COUPON, 0, 9400, 9400, 9400, 0),
        (Quote(items=ITEMS, total=9400), 0, 10_000, 10_000, 9400, 0),
    ],
)
def test_what_is_waived(quote, days, total, due, paid, waived):
    now = datetime.now(UTC)
    checkout = Checkout(
        id="c",
        user_id="u",
        idempotency_key="k",
        kind=CheckoutKind.CHANGE,
        order=Order(),
        quote=quote,
        amount=9400,
        currency="USD",
        client_token="",
        created_at=now,
        expires_at=now,
        invoice_id="1",
    )
    fields = {"id": "1", "customer_id": "u", "status": "payment_due", "currency_code": "USD"}
    fields |= {"date": days * DAY, "total": total, "amount_due": due}
    assert waivers.amount_to_waive(checkout, Invoice(**fields), paid) == waived
    adjusted = Invoice(**fields, adjustment_credit_notes=(NoteLink(cn_id="n"),))
    assert waivers.amount_to_waive(checkout, adjusted, paid) == 0
