"""Products, quotes, orders of several lines, and coupons."""

import aiohttp
import pytest

from paidup.checkout import catalog
from paidup.devtools.sandbox import SandboxError
from paidup.infra.errors import PaidupError
from paidup.providers.budget import Priority
from tests.support.calling import code
from tests.support.cards import refused
from tests.support.shopping import (
    assert_all_is_well,
    change,
    charged,
    held,
    line,
    outcome,
    pay,
    quote,
    subscriber,
)
from tests.support.world import DAY

REFUSED = "FAILED_PRECONDITION"


def sums(invoice):
    return (invoice.subtotal, invoice.discount, invoice.tax, invoice.credit_applied, invoice.amount_due)


async def test_a_pricing_page_needs_no_token(shop):
    monthly = {"credits": 100, "credits_interval": "month", "credits_expire": "period_end"}
    await shop.control.create_price("drip-USD", price=9000, period_unit="year", metadata=monthly)
    lasting = {"credits": 5, "credits_expire": 90}
    await shop.control.create_price(
        "pack-USD", item_type="charge", pricing_model="flat_fee", metadata=lasting
    )
    await shop.poll()
    url = f"{shop.http_url}/paidup.v1.BillingService"
    async with aiohttp.ClientSession() as browser:
        listed = await (await browser.post(f"{url}/ListProducts", json={})).json()
        wrong = await browser.post(f"{url}/ListProducts", json={}, headers={"Authorization": "Bearer no"})
        private = await browser.post(f"{url}/GetQuote", json={"userId": "user-1"})
    products = {it["itemPriceId"]: it for it in listed["products"]}
    assert (wrong.status, private.status) == (401, 401)
    assert [it["itemPriceId"] for it in listed["addons"]] == ["seat-USD"]
    assert products["drip-USD"].items() >= {"creditsInterval": "month", "creditsExpire": "period_end"}.items()
    assert products["pack-USD"].items() >= {"creditsExpire": "after_days", "creditsExpireDays": 90}.items()
    assert products["try-USD"].items() >= {"trialPeriod": 14, "trialCredits": "25"}.items()
    assert [key for key, it in products.items() if not it.get("takesQuantity")] == ["free-USD", "pack-USD"]


async def test_an_order_of_several_lines_costs_and_earns_what_was_quoted(shop):
    await shop.control.configure(tax_percent=20)
    await shop.control.create_coupon("ONCE", percent=10, duration="one_time")
    order = {
        "quantity": 2,
        "addons": [line("seat-USD", 3), line("topup-USD")],
        "coupon_codes": ["ONCE"],
        "billing_details": {"country": "fr"},
    }
    quoted = await quote(shop, "pro-USD", **order)
    assert [(it.item_price_id, it.quantity, it.amount, it.credits) for it in quoted.now.lines] == [
        ("pro-USD", 2, 2000, 200),
        ("seat-USD", 3, 1500, 150),
        ("topup-USD", 1, 1000, 100),
    ]
    assert (sums(quoted.now), quoted.now.credits) == ((4500, 450, 810, 0, 4860), 450)
    assert (sums(quoted.next_renewal), quoted.next_renewal.credits) == ((3500, 0, 700, 0, 4200), 350)
    assert await shop.listed("subscription") == []

    checkout = await shop.open_checkout(**order)
    await pay(shop, checkout)
    subscription = (await shop.usage()).subscription
    assert (subscription.quantity, [(it.item_price_id, it.quantity) for it in subscription.addons]) == (
        2,
        [("seat-USD", 3)],
    )
    assert abs(subscription.current_term_end.seconds - quoted.next_renewal.date.seconds) < 60
    await shop.raise_renewal(checkout.checkout_id)
    await shop.collect()
    assert (await charged(shop), await shop.balance()) == ([4860, 4200], 800)
    await assert_all_is_well(shop)


@pytest.mark.parametrize(
    ("coupon", "renewal"),
    [
        ({"duration": "forever"}, 750),
        ({"duration": "one_time"}, 1000),
        ({"duration": "limited_period", "period": 1}, 1000),
        ({"duration": "limited_period", "period": 2}, 750),
    ],
)
async def test_the_next_renewal_is_quoted_as_it_will_be_charged(shop, coupon, renewal):
    await shop.control.create_coupon("OFF", percent=25, **coupon)
    quoted = await quote(shop, "pro-USD", coupon_codes=[" OFF "])
    checkout = await shop.open_checkout(coupon_codes=["OFF"])
    await pay(shop, checkout)
    await shop.raise_renewal(checkout.checkout_id)
    await shop.collect()
    assert [quoted.now.amount_due, quoted.next_renewal.amount_due] == await charged(shop) == [750, renewal]


async def test_credit_in_chargebee_pays_first(shop):
    invoice_id, _ = await shop.buy()
    note = {"reference_invoice_id": invoice_id, "type": "refundable", "total": 400}
    await shop.staff("/credit_notes", note)
    quoted = await quote(shop, "pro-USD")
    assert (sums(quoted.now), sums(quoted.next_renewal)) == ((1000, 0, 0, 400, 600), (1000, 0, 0, 0, 1000))
    assert not (await quote(shop, "topup-USD")).HasField("next_renewal")


async def test_quotes_never_lock_a_user_out_of_buying(shop):
    for _ in range(15):
        await quote(shop, "topup-USD")
    assert await refused(quote(shop, "topup-USD")) == ("RESOURCE_EXHAUSTED", "too_many_calls")
    await shop.subscribe()
    assert await shop.balance() == 100


async def test_quotes_stop_while_there_is_still_budget_to_buy(make_world):
    world = await make_world(chargebee_requests_per_minute=100)
    while not await world.app.chargebee.transport.gate.try_enter(Priority.QUOTE):
        pass
    assert await refused(quote(world, "pro-USD")) == ("UNAVAILABLE", "request_budget_spent")
    await world.subscribe()
    assert await world.balance() == 100


@pytest.mark.parametrize("price", ["pro-USD", "topup-USD"])
@pytest.mark.parametrize("manual_discounts", [True, False])
async def test_a_coupon_that_runs_out_before_the_payment_is_honoured(shop, price, manual_discounts):
    await shop.control.configure(manual_discounts=manual_discounts)
    await shop.control.create_coupon("LAST", percent=40, max_redemptions=1)
    first, second = [
        await shop.open_checkout(it, price, coupon_codes=["LAST"]) for it in ("user-2", "user-1")
    ]
    await pay(shop, first)
    payment_id = await pay(shop, second)
    assert (await charged(shop), await shop.balance()) == ([600, 600], 100)
    await assert_all_is_well(shop)
    await shop.control.refund_payment(payment_id, 300)
    await assert_all_is_well(shop)
    assert await shop.balance() == 50


@pytest.mark.parametrize("manual_discounts", [True, False])
async def test_a_lost_request_does_not_hold_up_a_coupon_that_ran_out(shop, manual_discounts):
    await shop.control.configure(manual_discounts=manual_discounts)
    await shop.control.create_coupon("GONE", percent=40)
    checkout = await shop.open_checkout(coupon_codes=["GONE"])
    await shop.control.withdraw_coupon("GONE")
    await shop.control.add_fault("chargebee", "lost_request", method="POST", path="/subscription_for_items")
    await pay(shop, checkout)
    await shop.recover()
    assert (await charged(shop), await shop.balance()) == ([600], 100)


async def test_a_lasting_coupon_that_ran_out_still_lasts(shop):
    await shop.control.create_coupon("EVER", percent=40)
    checkout = await shop.open_checkout(coupon_codes=["EVER"])
    await shop.control.withdraw_coupon("EVER")
    await pay(shop, checkout)
    await shop.raise_renewal(checkout.checkout_id)
    await shop.collect()
    assert await charged(shop) == [600, 600]


async def test_one_use_of_a_coupon_cannot_be_spread_over_many_sessions(shop):
    await shop.control.create_coupon("LAST", percent=90, max_redemptions=1)
    first, second = [await shop.open_checkout(price="topup-USD", coupon_codes=["LAST"]) for _ in range(2)]
    with pytest.raises(SandboxError):
        await shop.pay_checkout(first)
    assert second.expires_at.seconds <= shop.clock.now().timestamp() + 3600
    await shop.recover(3601)
    with pytest.raises(SandboxError):
        await shop.pay_checkout(second)


@pytest.mark.parametrize("price", ["pro-USD", "topup-USD"])
async def test_a_full_coupon_needs_no_payment(shop, price):
    await shop.control.create_coupon("ALL", percent=100, duration="one_time")
    answers = [await shop.open_checkout(price=price, key="key", coupon_codes=["ALL"]) for _ in range(2)]
    assert answers[0] == answers[1]
    assert (outcome(answers[0]), answers[0].client_token, await shop.balance()) == (
        ("COMPLETED", ""),
        "",
        100,
    )
    assert outcome(await shop.submit(invoice_id=answers[0].checkout_id)) == ("COMPLETED", "")
    await assert_all_is_well(shop)
    assert (await shop.control.payments(), await shop.balance()) == ([], 100)


async def test_an_order_that_cannot_be_had_says_why_and_changes_nothing(shop):
    control = shop.control
    await control.create_price("pro-EUR", currency="EUR")
    await control.create_price("seat-EUR", currency="EUR", item_type="addon")
    await control.create_price("flat-USD", pricing_model="flat_fee")
    await control.create_coupon("OLD", percent=10, valid_till=await control.now() - DAY)
    await control.create_coupon("EURO", amount=100, currency="EUR")
    await control.create_coupon("MAX", percent=10, item_price_ids=["max-USD"])
    await catalog.copy_catalog(shop.app)
    cases = [
        ({"coupon_codes": ["NOPE"]}, "NOT_FOUND", "unknown_coupon"),
        ({"coupon_codes": ["OLD"]}, REFUSED, "coupon_expired"),
        ({"coupon_codes": ["EURO"]}, REFUSED, "coupon_not_applicable"),
        ({"coupon_codes": ["MAX"]}, REFUSED, "coupon_not_applicable"),
        ({"coupon_codes": list("abcdef")}, "INVALID_ARGUMENT", "invalid_argument"),
        ({"addons": [line("seat-EUR")]}, REFUSED, "currency_mismatch"),
        ({"addons": [line("max-USD")]}, REFUSED, "incompatible_items"),
        ({"addons": [line("seat-USD"), line("seat-USD")]}, "INVALID_ARGUMENT", "invalid_argument"),
        ({"addons": [line("seat-USD", -1)]}, "INVALID_ARGUMENT", "invalid_argument"),
        ({"addons": [line("nothing")]}, "NOT_FOUND", "not_found"),
        ({"price": "year-USD", "addons": [line("seat-USD")]}, REFUSED, "incompatible_items"),
        ({"price": "topup-USD", "addons": [line("seat-USD")]}, REFUSED, "incompatible_items"),
        ({"price": "flat-USD", "quantity": 2}, REFUSED, "quantity_not_allowed"),
        ({"price": "free-USD", "quantity": 2}, REFUSED, "quantity_not_allowed"),
        ({"trial": True}, REFUSED, "no_trial"),
        ({"price": "try-USD", "trial": True, "addons": [line("topup-USD")]}, REFUSED, "incompatible_items"),
    ]
    for number, (order, *expected) in enumerate(cases):
        order = {"price": "pro-USD", "user_id": f"user-{number}"} | order
        assert [list(await refused(call(shop, **order))) for call in (quote, type(shop).open_checkout)] == [
            expected
        ] * 2, order
    assert await refused(change(shop, "max-USD")) == ("NOT_FOUND", "not_found")
    assert (
        await shop.listed("subscription")
        == await shop.listed("invoice")
        == await shop.requests("primer")
        == []
    )


async def test_a_mandatory_addon_is_quoted_and_kept(shop):
    await shop.control.attach_addon("pro-USD", "seat-USD")
    quoted = await quote(shop, "pro-USD")
    subscription_id = await shop.subscribe()
    assert ((quoted.now.amount_due, quoted.now.credits), await shop.balance()) == ((1500, 150), 150)
    await pay(shop, await change(shop, quantity=2))
    assert await held(shop, subscription_id) == {"pro-USD": 2, "seat-USD": 1}


async def test_a_yearly_plan_that_grants_monthly_shows_its_next_grant(shop):
    monthly = {"credits": 100, "credits_interval": "month"}
    await shop.control.create_price("drip-USD", price=9000, period_unit="year", metadata=monthly)
    assert (await quote(shop, "drip-USD")).now.credits == 1200
    await shop.subscribe(price="drip-USD")
    usage = await shop.usage()
    days = (usage.next_grant_at.seconds - shop.clock.now().timestamp()) / DAY
    assert (usage.balance, 27 < days < 32) == (100, True)


async def test_an_end_user_quotes_changes_and_updates_only_their_own(make_world, issuer):
    world, token = await make_world(**issuer.settings), issuer.token()
    await world.subscribe()
    for method, fields in {
        "GetQuote": {"item_price_id": "topup-USD"},
        "ChangeSubscription": {"idempotency_key": "key"},
        "UpdateBillingDetails": {"billing_details": {"country": "DE"}},
    }.items():
        codes = [await code(world, token, method, it, **fields) for it in ("user-1", "user-2")]
        assert codes == ["OK", "PERMISSION_DENIED"]


async def test_a_stand_in_for_a_plans_coupon_does_not_make_another_plan_free(shop):
    await shop.control.create_coupon("MAXHALF", percent=50, item_price_ids=["max-USD"])
    checkout = await shop.open_checkout(price="max-USD", coupon_codes=["MAXHALF"])
    await shop.control.withdraw_coupon("MAXHALF")
    await pay(shop, checkout)
    await change(shop, "pro-USD")
    for _ in range(2):
        await shop.raise_renewal(checkout.checkout_id)
        await shop.collect()
    assert (await charged(shop), await shop.balance()) == ([1500, 1000, 1000], 500)


async def test_a_user_gets_a_coupon_once_however_slowly_they_pay(shop):
    await shop.control.create_coupon("WELCOME", percent=90, duration="one_time")
    order = {"price": "topup-USD", "coupon_codes": ["WELCOME"]}
    payment_id = await pay(shop, await shop.open_checkout(**order), status="SETTLING")
    assert await refused(shop.open_checkout(**order)) == (REFUSED, "payment_under_way")
    await shop.control.set_payment_status(payment_id, "SETTLED")
    await shop.work()
    assert (
        await refused(shop.open_checkout(**order))
        == await refused(quote(shop, **order))
        == (REFUSED, "coupon_used")
    )
    assert (await shop.open_checkout("user-2", **order)).amount == 100


async def test_a_session_that_counts_on_credit_closes_before_something_else_can_take_it(shop):
    subscription_id = await subscriber(shop, share=0.9995)
    invoice_id, _ = await shop.buy()
    await shop.staff(
        "/credit_notes", {"reference_invoice_id": invoice_id, "type": "refundable", "total": 400}
    )
    first, second = [await shop.open_checkout(price="topup-USD") for _ in range(2)]
    with pytest.raises(SandboxError):
        await shop.pay_checkout(first)
    await shop.raise_renewal(subscription_id)
    with pytest.raises(SandboxError):
        await shop.pay_checkout(second)


@pytest.mark.parametrize("price", ["topup-USD", "pro-USD"])
async def test_the_invoice_of_a_paid_order_cannot_be_paid_again_after_a_lost_reply(shop, price):
    checkout = await shop.open_checkout(price=price)
    await shop.control.configure(chargebee_list_lag_seconds=200)
    await shop.control.add_fault("chargebee", "error_after_commit", method="POST", status=504)
    with pytest.raises(PaidupError):
        await shop.run_saga(await shop.pay_checkout(checkout, webhook=False))
    await shop.poll()
    [listed] = (await shop.call("ListInvoices", user_id="user-1")).invoices
    assert listed.unpayable_reason == "payment_under_way"
    assert await refused(shop.open_checkout(invoice_id=listed.id)) == (REFUSED, "payment_under_way")
