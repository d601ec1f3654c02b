"""What a billing page does with quotes, trials and changes of plan."""

import uuid

from paidup.checkout import catalog
from tests.support.client import status_of
from tests.support.reconciling import gaps, reconcile

CHANGE = {"provider": "chargebee", "method": "POST", "path": "update_for_items"}


async def stock(world):
    """Beside pro (10.00 for 100), max (30.00 for 300) and the top-up (10.00 for 100)."""
    create = world.control.create_price
    await create("free-USD", price=0, credits=10)
    await create("year-USD", price=10_000, credits=1200, period_unit="year")
    await create("seat-USD", price=500, credits=50, item_type="addon")
    await create("try-USD", price=2000, trial_days=14, metadata={"credits": 200, "trial_credits": 25})
    await catalog.copy_catalog(world.app)


def line(price, quantity=1):
    return {"item_price_id": price, "quantity": quantity}


def quote(world, price="", user_id="user-1", **fields):
    return world.call("GetQuote", user_id=user_id, item_price_id=price, **fields)


def change(world, price="", user_id="user-1", key=None, **fields):
    key = key or uuid.uuid4().hex
    return world.call(
        "ChangeSubscription", user_id=user_id, item_price_id=price, idempotency_key=key, **fields
    )


async def pay(world, checkout, **more):
    payment_id = await world.pay_checkout(checkout, **more)
    await world.work()
    return payment_id


def outcome(answer):
    return status_of(answer), answer.reason


async def held(world, subscription_id):
    """The subscription's items, as Chargebee has them."""
    items = (await world.at_chargebee("subscription", subscription_id))["subscription_items"]
    return {it["item_price_id"]: it["quantity"] for it in items}


async def charged(world):
    return [it["amount"] for it in await world.control.payments() if it["status"] == "SETTLED"]


async def assert_all_is_well(world):
    await world.settle()
    await world.advance(400)
    await world.settle()
    wrong = [
        *await world.findings(),
        *await world.dead_letters(),
        *(it for it in gaps(await reconcile(world)) if it[:2] != ("overpayment", "dismissed")),
    ]
    assert not wrong, wrong
    assert await world.listed("invoice", status="payment_due") == []


async def subscriber(shop, price="pro-USD", share=0.4):
    subscription_id = await shop.subscribe(price=price)
    await shop.advance_through_term(subscription_id, share)
    return subscription_id
