"""What a checkout refuses, closes and saves without being told to."""

import pytest

from paidup.checkout import catalog
from paidup.devtools.sandbox import SandboxError
from paidup.invoices import backfill
from paidup.providers.budget import Priority
from tests.support.calling import post
from tests.support.world import DAY


async def check_out(world, user_id="user-1", price="pro-USD", key="key"):
    return await post(
        world, "CreateCheckout", {"userId": user_id, "itemPriceId": price, "idempotencyKey": key}
    )


async def test_only_a_price_that_is_marked_is_sold(world, control):
    await control.create_price("staff-USD", price=1, for_sale=False, item_metadata={"for_sale": True})
    await catalog.copy_catalog(world.app)
    assert "staff-USD" not in [it.item_price_id for it in (await world.call("ListProducts")).products]
    refused = (await check_out(world, price="staff-USD")).body
    assert (refused["reason"], '"for_sale": true' in refused["message"]) == ("not_for_sale", True)


async def test_a_listed_price_needs_no_mark(make_world, control):
    await control.create_price("listed-USD", for_sale=False)
    world = await make_world(offered_prices="listed-USD")
    assert [(await check_out(world, price=it, key=it)).status for it in ("listed-USD", "pro-USD")] == [
        200,
        400,
    ]


@pytest.mark.parametrize("what", ["plan", "invoice"])
async def test_a_second_tab_closes_the_first(world, what):
    order = {"invoice_id": await world.invoice()} if what == "invoice" else {}
    first, second = await world.open_checkout(**order), await world.open_checkout(**order)
    with pytest.raises(SandboxError):
        await world.pay_checkout(first)
    await world.pay_checkout(second)
    await world.work()
    assert (await world.balance(), await world.findings()) == (100, [])


async def test_two_top_ups_are_two_purchases(world):
    for checkout in [await world.open_checkout(price="topup-USD") for _ in range(2)]:
        await world.pay_checkout(checkout)
    await world.work()
    assert await world.balance() == 200


async def test_a_session_that_cannot_be_closed_at_once_is_closed_later(world, control):
    first = await world.open_checkout()
    await control.add_fault("primer", "error", method="PATCH", status=500)
    await world.open_checkout()
    await world.recover()
    with pytest.raises(SandboxError):
        await world.pay_checkout(first)


@pytest.mark.parametrize(
    ("status", "is_closed"), [("SETTLED", True), ("SETTLING", True), ("DECLINED", False)]
)
async def test_a_session_that_has_been_paid_takes_no_further_card(world, status, is_closed):
    checkout = await world.open_checkout(price="topup-USD")
    await world.pay_checkout(checkout, status=status)
    await world.work()
    if is_closed:
        with pytest.raises(SandboxError):
            await world.pay_checkout(checkout)
    else:
        assert await world.pay_checkout(checkout)


async def test_a_payment_that_is_held_is_shown_until_it_is_refunded(world, control):
    await control.configure(session_updates="ignore")
    first, second = await world.open_checkout(), await world.open_checkout()
    await world.pay_checkout(first)
    await world.work()
    payment_id = await world.pay_checkout(second)
    await world.work()
    [held] = (await world.usage()).held_payments
    assert (held.payment_id, held.amount, held.reason) == (payment_id, 1000, "second_subscription")
    await control.refund_payment(payment_id)
    await world.work()
    assert not (await world.usage()).held_payments


@pytest.mark.parametrize("price", ["pro-USD", "topup-USD"])
async def test_where_the_site_taxes_a_buyer_without_a_country_is_refused(world, control, price):
    await control.configure(tax_percent=20)
    for user_id in ("user-1", "user-2", "user-1"):
        assert (await check_out(world, user_id, price)).body["reason"] == "billing_country_needed"
    await world.staff("/customers/user-1/update_billing_info", {"billing_address[country]": "FR"})
    assert (await check_out(world, price=price)).body["amount"] == "1200"


async def test_a_buyer_whose_country_has_no_tax_is_sold_to(world, control):
    await control.configure(tax_percent=20)
    await control.set_customer_tax("user-1", 0)
    assert (await check_out(world)).body["amount"] == "1000"


async def test_under_calendar_billing_the_quote_holds_and_the_credits_are_whole(world, control):
    await control.configure(calendar_billing_day=(world.clock.now().day + 12) % 28 + 1)
    checkout = await world.open_checkout()
    await world.advance(DAY / 2)
    await world.pay_checkout(checkout)
    await world.work()
    assert (checkout.amount, await world.balance(), await world.findings()) == (1000, 100, [])


async def test_a_site_that_demands_reason_codes_still_cancels_and_records_refunds(world, control):
    subscription_id = await world.subscribe()
    await world.advance_through_term(subscription_id, 0.5)
    await world.cancel(await world.subscribe("user-2"))
    await control.configure(require_cancel_reason=True, require_refund_reason=True)
    answer = await world.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    assert answer.usage.subscription.status == "non_renewing"
    await world.settle()
    for each, _ in await world.recorded():  # One needs a new note, and one pays out a waiting note.
        await control.refund_payment(each, 300)
    await world.settle()
    assert ([amount for _, amount in await world.recorded("refund")], await world.findings()) == (
        [300, 300],
        [],
    )


async def test_a_subscription_under_contract_ends_with_its_contract(world, control):
    subscription_id = await world.subscribe()
    end = (await world.at_chargebee("subscription", subscription_id))["current_term_end"]
    await control.patch("subscription", subscription_id, {"contract_term": {"contract_end": end}})
    answer = await world.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    assert answer.usage.subscription.status == "non_renewing"


@pytest.mark.parametrize("buyers", ["new", "signed up", "taxed", "returning"])
async def test_forty_buyers_in_a_minute_all_get_their_checkout(make_world, control, buyers):
    """On the default budget, at three requests a sale, with the poller's share spent as well."""
    users = [f"user-{number}" for number in range(40)]
    before = await make_world()
    for user_id in users:
        if buyers == "returning":
            await control.create_invoice(user_id, "topup-USD")
        elif buyers != "new":
            await control.create_customer(user_id)
        if buyers == "taxed":
            await control.configure(tax_percent=20)
            await before.staff(
                f"/customers/{user_id}/update_billing_info", {"billing_address[country]": "FR"}
            )
    await backfill.run(before.app)
    world = await make_world(chargebee_requests_per_minute=120)
    assert await backfill.is_mirror_whole(world.database)
    await world.app.redis.flushall()
    for _ in range(5):
        await world.read_events()

    for user_id in users:
        await world.pay_checkout(await world.open_checkout(user_id))
        await world.work()
    assert sum([await world.balance(user_id) for user_id in users]) >= 2500

    await world.app.redis.flushall()  # The minute is over.
    await world.recover(80)
    assert [await world.balance(user_id) for user_id in users] == [100] * 40


async def test_a_user_can_cancel_while_payments_and_checkouts_fill_the_budget(make_world):
    world = await make_world(chargebee_requests_per_minute=100)
    subscription_id = await world.subscribe()
    await world.app.redis.flushall()
    for priority in [Priority.PAYMENT] * 60 + [Priority.CHECKOUT] * 20:
        assert await world.app.chargebee.transport.gate.try_enter(priority) == 0
    answer = await world.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    assert answer.usage.subscription.status == "non_renewing"


async def test_past_the_ceiling_a_buyer_is_told_when_to_come_back_and_status_says_so(make_world, control):
    world = await make_world(chargebee_requests_per_minute=20)
    replies = [await check_out(world, f"user-{number}", "topup-USD") for number in range(12)]
    assert (replies[0].status, replies[-1].status, replies[-1].body["reason"]) == (
        200,
        503,
        "request_budget_spent",
    )
    assert 0 < int(replies[-1].headers["Retry-After"]) <= 61
    await world.app.heartbeat.beat()
    checks = {check.name: check.status for check in (await world.app.monitor.vitals()).checks}
    assert checks["checkouts"] == "degraded"
