"""What a customer orders from a billing page: quotes, addons, coupons, trials, free plans and changes."""

from tests.simulation.simulating import billing_page, cards, shopping
from tests.simulation.simulating.customers import PLANS

FREE_PLAN, TRIAL_PLAN, CARD_TRIAL_PLAN, ADDON = "free-USD", "try-USD", "try-with-card-USD", "extra-USD"
# Monthly, as the addon is.
MONTHLY_PLANS = ["pro-USD", "max-USD", "monthly-expiring-USD"]
COUPONS = [{"percent": 50}, {"percent": 20}, {"percent": 100}, {"amount": 300}]


async def stock_catalog(control):
    await control.create_price(FREE_PLAN, price=0, credits=10)
    trial = {"credits": 200, "trial_credits": 25}
    await control.create_price(TRIAL_PLAN, price=2000, trial_days=14, metadata=trial)
    trial |= {"trial_credits": 40, "trial_needs_card": True}
    await control.create_price(CARD_TRIAL_PLAN, price=2000, trial_days=3, metadata=trial)


# Purchases


async def ask_for_quotes(customer):
    for _ in range(customer.chance.randint(1, 3)):
        await customer.call("GetQuote", **_some_order(customer))


async def order_several_things(customer):
    await _order(customer, _some_order(customer))


async def order_with_a_coupon(customer):
    await _order(customer, _some_order(customer), await _coupon(customer))


async def take_a_free_plan(customer):
    await _leave_other_plans(customer)
    await _order(customer, {"item_price_id": FREE_PLAN})
    if customer.chance.random() < 0.5:
        customer.sequels.append(lambda: customer.chance.choice([upgrade, upgrade, _begin_a_trial])(customer))


async def take_a_trial(customer):
    await _leave_other_plans(customer)
    await _begin_a_trial(customer)


async def _begin_a_trial(customer):
    """Some change the plan during it, or cancel and try for another."""
    if customer.is_gone:
        return
    if customer.chance.random() < 0.6:
        await billing_page.add_a_card(customer)
    plan = customer.chance.choice([TRIAL_PLAN, TRIAL_PLAN, CARD_TRIAL_PLAN])
    order = {"item_price_id": plan, "quantity": customer.chance.choice([1, 1, 2]), "trial": True}
    if checkout := await _order(customer, order):
        customer.site.journal.collectable.add(checkout.checkout_id)
        if sequel := customer.chance.choice([None, None, upgrade, downgrade, take_a_trial]):
            customer.sequels.append(lambda: sequel(customer))


async def _leave_other_plans(customer):
    """Most do. The others are to be refused."""
    if customer.chance.random() < 0.7:
        for it in await customer.listed("subscription", status="active") + await customer.listed(
            "subscription", status="in_trial"
        ):
            await customer.ask_staff(
                f"/subscriptions/{it['id']}/cancel_for_items", {"cancel_option": "immediately"}
            )
        customer.subscription_id = None


def _some_order(customer):
    chance = customer.chance
    top_up = {"item_price_id": "topup-expiring-USD", "quantity": chance.randint(1, 2)}
    addon = {"item_price_id": ADDON, "quantity": chance.randint(1, 3)}
    price_id, addons = chance.choice(
        [
            ("topup-USD", []),
            ("topup-USD", [top_up]),
            (chance.choice(PLANS), []),
            (chance.choice(MONTHLY_PLANS), [addon]),
            (chance.choice(MONTHLY_PLANS), [addon, top_up]),
        ]
    )
    return {"item_price_id": price_id, "quantity": chance.randint(1, 3), "addons": addons}


async def _coupon(customer):
    code = f"{customer.user_id}-{len(customer.history)}"
    terms = customer.chance.choice(COUPONS) | {"duration": customer.chance.choice(["one_time", "forever"])}
    customer.note(f"staff: make the coupon {code}: {terms}")
    await customer.control.create_coupon(code, **terms)
    return code


# Changes


async def subscribe_and_change(customer):
    await _leave_other_plans(customer)
    order = {
        "item_price_id": customer.chance.choice(MONTHLY_PLANS),
        "quantity": customer.chance.randint(1, 2),
    }
    await shopping.pay(customer, await shopping.open_checkout(customer, **order))
    for _ in range(2):
        sequel = customer.chance.choice([upgrade, upgrade, downgrade, upgrade_twice, be_declined_an_upgrade])
        customer.later(customer.chance.choice([0, 300, 86_400]), lambda sequel=sequel: sequel(customer))


async def upgrade(customer):
    if order := await _an_upgrade(customer):
        await _order(customer, order, await _coupon(customer) if customer.chance.random() < 0.2 else None)


async def upgrade_twice(customer):
    """In two tabs."""
    orders = filter(None, [await _an_upgrade(customer), await _an_upgrade(customer)])
    for checkout in [await shopping.open_checkout(customer, **order) for order in orders]:
        await shopping.pay(customer, checkout)


async def be_declined_an_upgrade(customer):
    if order := await _an_upgrade(customer):
        await shopping.pay(customer, await shopping.open_checkout(customer, **order), status="DECLINED")


async def downgrade(customer):
    if not (held := await _subscription(customer)):
        return
    ways = [{"item_price_id": it, "quantity": 1} for it in ("pro-USD", "weekly-USD", FREE_PLAN, TRIAL_PLAN)]
    order = customer.chance.choice(ways) | {"remove_addons": [it.item_price_id for it in held.addons]}
    await _order(customer, {"subscription_id": held.id} | order)
    if customer.chance.random() < 0.4:
        customer.sequels.append(lambda: undo_a_change(customer))


async def undo_a_change(customer):
    if held := await _subscription(customer):
        await _order(customer, {"subscription_id": held.id})


async def _an_upgrade(customer):
    """Most of these are one. What the subscription holds decides."""
    if not (held := await _subscription(customer)):
        return None
    same = {"item_price_id": held.item_price_id, "quantity": held.quantity or 1}
    addons = [it.item_price_id for it in held.addons]
    ways = [
        {"item_price_id": "max-USD", "quantity": same["quantity"]},
        same | {"quantity": same["quantity"] + 1},
        same | {"addons": [{"item_price_id": ADDON, "quantity": customer.chance.randint(1, 4)}]},
        *({"item_price_id": it, "quantity": 1, "remove_addons": addons} for it in PLANS[-2:]),
    ]
    return {"subscription_id": held.id} | customer.chance.choice(ways)


async def _subscription(customer):
    answer = None if customer.is_gone else await customer.call("GetCurrentUsage")
    return answer.usage.subscription if answer and answer.usage.subscription.id else None


# For all of them


async def _order(customer, order, coupon=None):
    """Asks for a quote, orders, and pays somehow. Half of the coupons run out before the payment."""
    chance = customer.chance
    order = order | ({"coupon_codes": [coupon]} if coupon else {})
    if chance.random() < 0.15:
        order["billing_details"] = billing_page.some_details(customer)
    quote = await customer.call("GetQuote", **order) if chance.random() < 0.7 else None
    if chance.random() < 0.25:
        return await billing_page.pay_with_a_saved_card(customer, order, quote)
    checkout = await shopping.open_checkout(customer, quote=quote, **order)
    if coupon and chance.random() < 0.5:
        customer.note(f"staff: end the coupon {coupon}")
        await customer.control.withdraw_coupon(coupon, chance.choice(["expired", "archived"]))
    await shopping.pay_somehow(customer, checkout)
    if chance.random() < 0.2:
        await cards.have_card_trouble(customer)
    return checkout


DEEDS = {
    ask_for_quotes: 1,
    order_several_things: 4,
    order_with_a_coupon: 4,
    take_a_free_plan: 2,
    take_a_trial: 3,
    subscribe_and_change: 5,
    upgrade: 5,
    upgrade_twice: 1,
    be_declined_an_upgrade: 1,
    downgrade: 3,
    undo_a_change: 0.5,
}
