"""What is on sale, to whom, and how often."""

import asyncio

import pytest

from paidup.checkout import catalog
from tests.support.cards import refused
from tests.support.client import refusal
from tests.support.world import DAY


async def products(world, **fields):
    await catalog.copy_catalog(world.app)
    return (await world.call("ListProducts", **fields)).products


async def test_the_products_come_from_the_mirror(world):
    await world.control.create_price("year-JPY", price=9000, credits=900, currency="JPY", period_unit="year")
    listed = await products(world)
    assert [(it.item_price_id, it.price, it.period, it.period_unit, it.credits) for it in listed] == [
        ("year-JPY", 9000, 1, "year", 900),
        ("pro-USD", 1000, 1, "month", 100),
        ("max-USD", 3000, 1, "month", 300),
        ("topup-USD", 1000, 0, "", 100),
    ]
    assert all(product.name for product in listed)
    await world.control.clear_requests()
    assert len((await world.call("ListProducts", currency_code="jpy")).products) == 1
    assert await world.requests() == []
    assert (await refusal(world.call("ListProducts", currency_code="dollars")))[0] == "INVALID_ARGUMENT"


async def test_what_is_not_listed_cannot_be_bought(make_world, control):
    odd = {
        "old-USD": ({"credits": 5}, "archived"),
        "free-USD": ({"credits": 5, "price": 0, "item_type": "charge"}, "free top-up"),
        "gift-USD": (
            {"price": 0, "period_unit": "year", "metadata": {"credits": 5, "credits_interval": "month"}},
            "renew monthly",
        ),
        "mug-USD": ({"metadata": {}}, "no credits"),
        "typo-USD": ({"metadata": {"credits": "lots"}}, "cannot be read"),
        "extra-USD": ({"credits": 5, "item_type": "addon"}, "needs a plan"),
    }
    for price, (fields, _) in odd.items():
        await control.create_price(price, **fields)
    await control.patch("item_price", "old-USD", {"status": "archived"})
    world = await make_world(offered_prices=("pro-USD", *odd))
    assert [product.item_price_id for product in await products(world)] == ["pro-USD"]
    for price, (_, cause) in (odd | {"max-USD": ({}, "not offered")}).items():
        code, message = await refusal(world.open_checkout(price=price))
        assert code == "FAILED_PRECONDITION"
        assert cause in message
    assert (await refusal(world.open_checkout(price="nothing-USD")))[0] == "NOT_FOUND"
    assert await world.requests("primer") == []


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"price": ""}, "item_price_id"),
        ({"item_price_id": "pro-USD", "invoice_id": "1"}, "exactly one"),
        ({"quantity": -1}, "quantity"),
        ({"quantity": 10_001}, "quantity"),
        ({"invoice_id": "1", "quantity": 2}, "quantity"),
        ({"user_id": "u" * 51}, "user_id"),
        ({"key": "\n"}, "idempotency_key"),
    ],
)
async def test_a_malformed_order_names_its_field(world, fields, named):
    code, message = await refusal(world.open_checkout(**fields))
    assert code == "INVALID_ARGUMENT"
    assert named in message


async def test_a_repeat_gets_the_first_answer(world):
    answers = await asyncio.gather(*(world.open_checkout(key="once") for _ in range(5)))
    assert all(answer == answers[0] for answer in answers)
    await world.pay_checkout(answers[0])
    await world.work()
    late = await world.open_checkout(key="once", quantity=1)
    assert late.expires_at.ToSeconds() <= world.clock.now().timestamp()  # Its session has been closed.
    late.expires_at.CopyFrom(answers[0].expires_at)
    assert late == answers[0]
    assert (await refusal(world.open_checkout(key="once", quantity=2)))[0] == "ALREADY_EXISTS"
    assert (await world.open_checkout("user-2", key="once")).checkout_id != answers[0].checkout_id


async def test_a_subscriber_can_top_up_but_not_subscribe_again_until_it_has_ended(world):
    await world.control.configure(drop_events=True)
    subscription_id, _ = await world.checkout(parked=False)
    code, message = await refusal(world.open_checkout(price="max-USD"))
    assert (code, subscription_id in message) == ("FAILED_PRECONDITION", True)
    await world.open_checkout(price="topup-USD")
    await world.cancel(subscription_id)
    await world.open_checkout(price="max-USD")


async def test_checkouts_are_limited_even_at_once(make_world):
    world = await make_world(checkouts_per_hour=3)
    answers = await asyncio.gather(*(world.open_checkout() for _ in range(8)), return_exceptions=True)
    codes = sorted(answer.code().name if isinstance(answer, Exception) else "OK" for answer in answers)
    assert codes == ["OK"] * 3 + ["RESOURCE_EXHAUSTED"] * 5
    await world.open_checkout("user-2")
    await world.advance(3601)
    await world.open_checkout()


async def test_declines_slow_checkouts_and_then_stop_them(world):
    async def decline_three_cards():
        checkout = await world.open_checkout()
        for _ in range(3):
            await world.pay_checkout(checkout, decline="DO_NOT_HONOR")
        await world.work()

    for too_early in (3500, DAY - 3900):
        await decline_three_cards()
        await world.advance(too_early)
        code, message = await refusal(world.open_checkout())
        assert (code, "declines" in message) == ("RESOURCE_EXHAUSTED", True)
        await world.advance(250)
    await world.open_checkout()


@pytest.mark.parametrize("provider", ["chargebee", "primer"])
async def test_an_outage_is_unavailable_and_leaves_the_key_free(world, provider):
    await world.control.add_fault(provider, "error", status=503, times=None)
    assert (await refusal(world.open_checkout(key="once")))[0] == "UNAVAILABLE"
    await world.recover()
    assert (await world.open_checkout(key="once")).amount == 1000


async def test_end_users_act_for_themselves_alone(make_world, issuer):
    world = await make_world(**issuer.settings)
    theirs = await world.subscribe("user-2")
    invoice_id = await world.invoice("user-2")
    own = {"metadata": (("authorization", f"Bearer {issuer.token()}"),)}
    assert await products(world, **own)
    assert (await world.open_checkout(**own)).client_token
    assert (await refusal(world.open_checkout("user-2", **own)))[0] == "PERMISSION_DENIED"
    assert (await refusal(world.open_checkout(invoice_id=invoice_id, **own)))[0] == "NOT_FOUND"
    for method in ("CancelSubscription", "ResumeSubscription"):
        for user_id, code in (("user-1", "NOT_FOUND"), ("user-2", "PERMISSION_DENIED")):
            assert (await refusal(world.call(method, user_id=user_id, subscription_id=theirs, **own)))[
                0
            ] == code
    assert (await world.at_chargebee("subscription", theirs))["status"] == "active"


async def test_cancelling_takes_effect_with_the_term_and_resuming_undoes_it(world):
    subscription_id = await world.subscribe()

    async def ask(verb):
        answer = await world.call(f"{verb}Subscription", user_id="user-1", subscription_id=subscription_id)
        return answer.usage.subscription.status, answer.usage.balance

    assert [await ask(verb) for verb in ("Resume", "Cancel", "Cancel", "Resume")] == [
        (status, 100) for status in ("active", "non_renewing", "non_renewing", "active")
    ]
    await world.control.add_fault("chargebee", "lost_reply", path="cancel_for_items")
    assert (await refusal(ask("Cancel")))[0] == "UNAVAILABLE"
    assert await ask("Cancel") == ("non_renewing", 100)
    await world.advance(32 * DAY)
    assert await ask("Cancel") == ("cancelled", 100)
    assert (await refusal(ask("Resume")))[0] == "FAILED_PRECONDITION"
    assert len(await world.listed("invoice")) == 1


async def test_whoever_has_paid_for_a_plan_that_is_settling_cannot_buy_another(world):
    payment_id = await world.pay_checkout(await world.open_checkout(), status="SETTLING")
    await world.work()
    assert (await refusal(world.open_checkout()))[0] == "FAILED_PRECONDITION"
    await world.control.set_payment_status(payment_id, "FAILED")
    await world.work()
    await world.open_checkout()


async def test_a_subscriber_cannot_pay_an_abandoned_parked_invoice(world):
    _, parked_invoice = await world.checkout()
    await world.open_checkout(invoice_id=parked_invoice)
    await world.subscribe()
    code, message = await refusal(world.open_checkout(invoice_id=parked_invoice))
    assert (code, "subscription already" in message) == ("FAILED_PRECONDITION", True)


async def test_refused_calls_cost_one_request_each_and_are_limited_by_the_hour(make_world):
    world = await make_world(checkouts_per_hour=2)
    ended, _ = await world.checkout(parked=False)
    await world.cancel(ended)
    await world.control.clear_requests()
    codes = []
    for _ in range(8):
        codes.append(
            (await refusal(world.call("ResumeSubscription", user_id="user-1", subscription_id=ended)))[0]
        )
        await world.advance(120)
    assert codes == ["FAILED_PRECONDITION"] * 6 + ["RESOURCE_EXHAUSTED"] * 2
    assert len(await world.requests()) == 6


async def test_a_failed_payment_that_is_still_being_deleted_lowers_no_price(make_world):
    world = await make_world(paid_status="settling")
    failing = await world.pay(await world.invoice(), status="SETTLING")
    await world.work()
    await world.control.add_fault("chargebee", "error", path="delete_offline_transaction", status=503)
    await world.control.set_payment_status(failing, "FAILED")
    await world.work()
    assert await refused(world.open_checkout(price="topup-USD", quantity=3)) == ("UNAVAILABLE", "busy")
    assert (await world.open_checkout("user-2", "topup-USD", quantity=3)).amount == 3000

    await world.recover()
    opened = await world.open_checkout(price="topup-USD", quantity=3)
    assert opened.amount == 3000
    await world.pay_checkout(opened)
    await world.settle()
    assert await world.balance() == 300
