"""Changes of plan. Each subscriber is 40% through a month of pro, unless the test says otherwise."""

import asyncio
from contextlib import suppress
from functools import partial

import pytest

from paidup.devtools.sandbox import SandboxError
from paidup.explain import service as explain_service
from paidup.infra.errors import RetryLater
from tests.support import customers
from tests.support.cards import refused
from tests.support.faults import FAILED_WRITES, fault_id, lose_locks_and_keys
from tests.support.shopping import (
    CHANGE,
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
from tests.support.waiting import eventually, request_arrived
from tests.support.world import DAY

REFUSED = "FAILED_PRECONDITION"
DONE = ("COMPLETED", "")


def about(number):
    """Credits are rounded down on each line."""
    return pytest.approx(number, abs=2)


async def scheduled(shop):
    subscription = (await shop.usage()).subscription
    return subscription.scheduled_change.item_price_id if subscription.HasField("scheduled_change") else None


@pytest.mark.parametrize(
    ("order", "due", "balance", "items", "renewal"),
    [
        ({"price": "max-USD"}, 1200, 220, {"max-USD": 1}, 3000),
        ({"quantity": 3}, 1200, 220, {"pro-USD": 3}, 3000),
        ({"addons": [line("seat-USD", 2)]}, 600, 160, {"pro-USD": 1, "seat-USD": 2}, 2000),
        ({"price": "year-USD"}, 9400, 1240, {"year-USD": 1}, 10_000),
    ],
)
async def test_an_upgrade_is_paid_first_and_applied_after(shop, order, due, balance, items, renewal):
    subscription_id = await subscriber(shop)
    quoted = await quote(shop, subscription_id=subscription_id, **order)
    checkout = await change(shop, **order)
    assert (quoted.now.amount_due, checkout.amount, quoted.next_renewal.amount_due) == (due, due, renewal)
    assert 100 + quoted.now.credits - quoted.now.credits_returned == about(balance)

    await pay(shop, checkout, status="DECLINED")
    await shop.settle()
    assert (await held(shop, subscription_id), await shop.balance()) == ({"pro-USD": 1}, 100)

    await pay(shop, checkout)
    assert outcome(await shop.submit(invoice_id=checkout.checkout_id)) == DONE
    assert (await held(shop, subscription_id), await shop.balance()) == (items, about(balance))
    await assert_all_is_well(shop)
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    assert await charged(shop) == [1000, due, renewal]


@pytest.mark.parametrize("zero_value_invoices", [True, False])
async def test_free_to_paid(shop, zero_value_invoices):
    await shop.control.configure(zero_value_invoices=zero_value_invoices)
    subscription_id = (await shop.open_checkout(price="free-USD")).checkout_id
    await shop.advance_through_term(subscription_id, 0.5)
    await pay(shop, await change(shop, "pro-USD"))
    assert await shop.balance() == about(60)
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    assert (await charged(shop), await shop.balance()) == ([500, 1000], about(160))
    await assert_all_is_well(shop)


@pytest.mark.parametrize("tax_percent", [0, 19])
@pytest.mark.parametrize(("price", "balance"), [("year-USD", 1240), ("max-USD", 220)])
async def test_a_price_that_drifts_while_the_customer_pays_costs_no_credits(
    shop, price, balance, tax_percent
):
    await shop.control.configure(tax_percent=tax_percent)
    await shop.call("UpdateBillingDetails", user_id="user-1", billing_details={"country": "FR"})
    await subscriber(shop)
    checkout = await change(shop, price)
    await shop.advance(3500)
    await pay(shop, checkout)
    assert (await shop.balance(), (await charged(shop))[1:]) == (about(balance), [checkout.amount])
    await assert_all_is_well(shop)
    assert len(await charged(shop)) == 2


async def test_a_payment_that_settles_days_later_gets_the_whole_year(shop):
    await subscriber(shop)
    payment_id = await pay(shop, await change(shop, "year-USD"), status="SETTLING")
    await shop.advance(3 * DAY)
    await shop.control.set_payment_status(payment_id, "SETTLED")
    await shop.work()
    assert await shop.balance() == about(1250)
    await assert_all_is_well(shop)
    await shop.control.refund_payment(payment_id)
    await shop.settle()
    assert await shop.balance() < 120


async def test_a_list_price_that_rises_meanwhile_is_not_the_customers_loss(shop):
    await subscriber(shop)
    checkout = await change(shop, "max-USD")
    await shop.control.update_price("max-USD", price=4000)
    await pay(shop, checkout)
    assert await shop.balance() == about(220)
    await assert_all_is_well(shop)


async def test_a_session_ends_with_the_term_and_a_late_payment_counts_towards_the_next(shop):
    subscription_id = await subscriber(shop, share=0.9995)
    unpaid = await change(shop, "max-USD")
    await shop.recover(3000)
    with pytest.raises(SandboxError):
        await shop.pay_checkout(unpaid)

    await shop.settle()
    await shop.collect(after=400)
    await shop.advance_through_term(subscription_id, 0.95)
    payment_id = await pay(shop, await change(shop, "max-USD"), status="SETTLING")
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    await shop.control.set_payment_status(payment_id, "SETTLED")
    for _ in range(3):
        await shop.settle()
        await shop.advance(400)
    assert (await held(shop, subscription_id), sum(await charged(shop))) == ({"max-USD": 1}, about(5000))
    assert await shop.balance() == about(500)
    await assert_all_is_well(shop)


@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
@pytest.mark.parametrize("write", ["update_for_items", "/credit_notes"])
async def test_a_failed_write_ends_as_one_change_and_one_charge(shop, fault, write):
    subscription_id = await subscriber(shop)
    checkout = await change(shop, "year-USD")
    await shop.advance(3000)
    await shop.control.configure(chargebee_list_lag_seconds=200)
    await shop.control.add_fault(**CHANGE | {"path": write}, **fault)
    await pay(shop, checkout)
    await shop.app.redis.flushall()  # Ends a 429's pause.
    await shop.settle()  # The poller may find the invoice unpaid, and dunning must leave it alone.
    await shop.collect()
    await lose_locks_and_keys(shop)
    for _ in range(3):
        await shop.recover(120)
    assert (await held(shop, subscription_id), await shop.balance()) == ({"year-USD": 1}, about(1240))
    await assert_all_is_well(shop)
    assert (await charged(shop), len(await shop.listed("invoice"))) == ([1000, checkout.amount], 2)
    assert len(await shop.listed("credit_note", type="adjustment")) == 1


async def test_a_downgrade_waits_for_the_terms_end_and_can_be_undone(shop):
    subscription_id = await subscriber(shop, "max-USD")
    quoted = await quote(shop, "pro-USD", subscription_id=subscription_id)
    answer = await change(shop, "pro-USD")
    shown = answer.usage.subscription
    assert (outcome(answer), answer.client_token, answer.usage.balance) == (DONE, "", 300)
    assert (shown.item_price_id, shown.scheduled_change.item_price_id) == ("max-USD", "pro-USD")
    assert shown.scheduled_change.effective_at == shown.current_term_end == quoted.scheduled_for
    assert (quoted.now.amount_due, quoted.next_renewal.amount_due, quoted.next_renewal.credits) == (
        0,
        1000,
        100,
    )
    [explanation] = (await explain_service.explain(shop.app, "user-1")).explanations
    assert any("changes to pro-USD" in it.words for it in explanation.verdicts)

    assert (await quote(shop, subscription_id=subscription_id)).next_renewal.amount_due == 3000
    for _ in range(2):
        assert (outcome(await change(shop)), await scheduled(shop)) == (DONE, None)
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    await change(shop, "pro-USD")
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    assert (await charged(shop), await shop.balance(), await scheduled(shop)) == (
        [3000, 3000, 1000],
        700,
        None,
    )
    await assert_all_is_well(shop)


async def test_a_late_repeat_of_a_downgrade_does_not_undo_its_undoing(shop):
    await subscriber(shop, "max-USD")
    await change(shop, "pro-USD", key="down")
    await change(shop)
    assert (outcome(await change(shop, "pro-USD", key="down")), await scheduled(shop)) == (DONE, None)
    assert await refused(change(shop, "free-USD", key="down")) == ("ALREADY_EXISTS", "key_reused")


async def test_an_upgrade_drops_a_scheduled_downgrade(shop):
    await subscriber(shop)
    await change(shop, "free-USD")
    checkout = await change(shop, "max-USD")
    assert await scheduled(shop) == "free-USD"
    await pay(shop, checkout)
    assert await scheduled(shop) is None


async def test_a_change_that_staff_schedule_shows_too(shop):
    subscription_id = await subscriber(shop)
    form = {"subscription_items[item_price_id][0]": "max-USD", "change_option": "end_of_term"}
    await shop.staff(f"/subscriptions/{subscription_id}/update_for_items", form)
    await shop.poll()
    assert await scheduled(shop) == "max-USD"


@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
async def test_a_downgrade_survives_a_failed_write(shop, fault):
    await subscriber(shop, "max-USD")
    await shop.control.add_fault(**CHANGE, **fault)
    await change(shop, "pro-USD", key="key")
    await lose_locks_and_keys(shop)
    for _ in range(2):
        await shop.recover(100)
    assert (outcome(await change(shop, "pro-USD", key="key")), await scheduled(shop)) == (DONE, "pro-USD")


async def test_a_downgrade_is_given_up_after_a_long_outage(shop):
    await subscriber(shop, "max-USD")
    await shop.control.add_fault(**CHANGE, kind="error", status=503, times=None)
    assert outcome(await change(shop, "pro-USD", key="key")) == ("PROCESSING", "")
    assert await refused(change(shop, "free-USD")) == (REFUSED, "change_under_way")
    await shop.recover(2 * 3600)
    assert outcome(await change(shop, "pro-USD", key="key")) == ("DECLINED", "order_not_fulfilled")
    assert (await scheduled(shop), outcome(await change(shop, "free-USD"))) == (None, DONE)


async def test_declines_do_not_hold_up_a_downgrade(shop):
    await subscriber(shop)
    checkout = await change(shop, "max-USD")
    for _ in range(6):
        await pay(shop, checkout, status="DECLINED")
    assert await refused(change(shop, "max-USD")) == ("RESOURCE_EXHAUSTED", "too_many_checkouts")
    assert outcome(await change(shop, "free-USD")) == DONE


async def test_a_second_change_replaces_one_that_is_unpaid_and_waits_for_one_that_is_paid(shop):
    subscription_id = await subscriber(shop)
    first, second = await change(shop, "max-USD"), await change(shop, "year-USD")
    with pytest.raises(SandboxError):
        await shop.pay_checkout(first)
    await pay(shop, second, status="SETTLING")
    for price in ("max-USD", "free-USD"):
        assert await refused(change(shop, price)) == (REFUSED, "change_under_way")
    assert await held(shop, subscription_id) == {"pro-USD": 1}


@pytest.mark.parametrize("body", ["<html>", "", "{}"])
async def test_a_paid_session_is_closed_although_primers_first_answer_cannot_be_read(shop, body):
    await subscriber(shop)
    checkout = await change(shop, "max-USD")
    await shop.control.add_fault("primer", "garbage", method="PATCH", body=body)
    await pay(shop, checkout)
    await shop.recover()
    assert await shop.dead_letters() == []
    with pytest.raises(SandboxError):
        await shop.pay_checkout(checkout)


@pytest.mark.parametrize("other", ["max-USD", "year-USD"])
async def test_of_two_changes_that_are_both_paid_one_is_held_for_a_refund(shop, make_world, other):
    await shop.control.configure(session_updates="ignore")
    await subscriber(shop)
    checkouts = [await change(shop, "max-USD"), await change(shop, other)]
    replica = await make_world()
    for checkout in checkouts:
        await shop.pay_checkout(checkout)
    await asyncio.gather(shop.work(), replica.work())
    await shop.recover()
    assert (await shop.findings(), len(await shop.listed("invoice"))) == (["checkout_not_fulfilled"], 2)
    assert len((await shop.usage()).held_payments) == 1


async def two_paid_upgrades(shop):
    """Returns the subscription, the checkouts, and their payments, whose jobs have not run."""
    await shop.control.configure(session_updates="ignore")
    subscription_id = await subscriber(shop)
    checkouts = [await change(shop, "max-USD") for _ in range(2)]
    return subscription_id, checkouts, [await shop.pay_checkout(it) for it in checkouts]


async def assert_only_one_has_the_invoice(shop, checkout, payment_id):
    for _ in range(2):
        await shop.recover(700)
        await shop.settle()
    rows = await shop.database.fetch("SELECT id FROM checkouts WHERE kind = 'change' AND invoice_id <> ''")
    assert ([row["id"] for row in rows], await shop.state_of(payment_id)) == (
        [checkout.checkout_id],
        "completed",
    )
    assert (await shop.findings(), await shop.balance()) == (["checkout_not_fulfilled"], about(220))


@pytest.mark.parametrize("sender", ["slow", "stopped"])
async def test_a_second_order_does_not_take_the_invoice_of_a_change_that_is_being_made(shop, sender):
    subscription_id, checkouts, payments = await two_paid_upgrades(shop)
    await shop.control.add_fault(**CHANGE, kind="hold_reply")
    sending = asyncio.create_task(shop.run_saga(payments[0]))
    await request_arrived(shop, CHANGE["path"])
    assert await held(shop, subscription_id) == {"max-USD": 1}
    if sender == "stopped":
        sending.cancel()
    await shop.app.redis.flushall()
    with suppress(RetryLater):
        await shop.run_saga(payments[1])
    await shop.control.release_holds()
    with suppress(asyncio.CancelledError):
        await sending
    await assert_only_one_has_the_invoice(shop, checkouts[0], payments[0])


async def test_a_change_by_staff_is_paid_although_an_order_for_another_plan_is_in_doubt(shop):
    await shop.control.configure(session_updates="ignore")
    subscription_id = await subscriber(shop)
    yearly, larger = await change(shop, "year-USD"), await change(shop, "max-USD")
    await shop.control.add_fault(**CHANGE, kind="error", status=500)
    await pay(shop, yearly)
    await shop.change_plan(subscription_id, "max-USD")
    await shop.run_saga(await shop.pay_checkout(larger))
    assert await shop.balance() == about(220)


async def test_of_two_orders_that_find_a_change_by_staff_only_one_takes_its_invoice(shop):
    subscription_id, checkouts, payments = await two_paid_upgrades(shop)
    await shop.change_plan(subscription_id, "max-USD")
    async with shop.database.transaction() as in_the_way:
        await in_the_way.execute(
            "SELECT FROM checkouts WHERE id = $1 FOR NO KEY UPDATE", checkouts[0].checkout_id
        )
        slow = asyncio.create_task(shop.run_saga(payments[0]))
        await eventually(
            lambda: shop.database.fetchval(
                "SELECT true FROM pg_stat_activity WHERE datname = current_database()"
                " AND wait_event_type = 'Lock'"
            )
        )
        await shop.app.redis.flushall()
        await shop.run_saga(payments[1])
    with suppress(RetryLater):
        await slow
    await assert_only_one_has_the_invoice(shop, checkouts[1], payments[1])


async def test_if_staff_have_made_the_same_change_the_payment_pays_their_invoice(shop):
    subscription_id = await subscriber(shop)
    checkout = await change(shop, "max-USD")
    await shop.change_plan(subscription_id, "max-USD")
    await pay(shop, checkout)
    await assert_all_is_well(shop)
    assert (await charged(shop), await shop.balance()) == ([1000, 1200], about(220))


async def test_an_upgrade_does_not_revive_a_subscription_that_has_ended_meanwhile(shop):
    subscription_id = await subscriber(shop)
    checkout = await change(shop, "max-USD")
    await shop.cancel(subscription_id)
    await pay(shop, checkout)
    assert (await shop.at_chargebee("subscription", subscription_id))["status"] == "cancelled"
    assert await shop.findings() == ["checkout_not_fulfilled"]


async def test_an_upgrade_follows_a_merge(shop):
    await subscriber(shop)
    checkout = await change(shop, "max-USD")
    await customers.merge(shop, "user-1")
    await pay(shop, checkout)
    await shop.recover(700)
    await shop.settle()
    assert (await shop.balance(customers.NEW), await shop.findings()) == (about(220), [])


@pytest.mark.parametrize("manual_discounts", [True, False])
async def test_an_upgrades_coupon_is_honoured_after_it_has_run_out(shop, manual_discounts):
    await shop.control.configure(manual_discounts=manual_discounts)
    await shop.control.create_coupon("HALF", percent=50, duration="one_time")
    await subscriber(shop)
    checkout = await change(shop, "max-USD", coupon_codes=["HALF"])
    await shop.control.withdraw_coupon("HALF")
    await pay(shop, checkout)
    await assert_all_is_well(shop)
    assert (await charged(shop), await shop.balance()) == ([1000, 300], about(220))


async def test_none_of_an_addon_is_not_taken_for_one(shop):
    subscription_id = await subscriber(shop)
    for call in (quote, change):
        asked = call(shop, subscription_id=subscription_id, addons=[line("seat-USD", 0)])
        assert await refused(asked) == ("INVALID_ARGUMENT", "invalid_argument")
    unset = await quote(shop, subscription_id=subscription_id, addons=[{"item_price_id": "seat-USD"}])
    assert [(it.item_price_id, it.quantity) for it in unset.now.lines] == [("seat-USD", 1)]


async def test_a_change_that_cannot_be_made_says_why_and_changes_nothing(shop):
    await shop.control.create_price("pro-EUR", currency="EUR", price=5000)
    await shop.control.create_price("staff-USD", price=5000, for_sale=False)
    subscription_id = await subscriber(shop)

    async def assert_refused(expected, price="max-USD", **order):
        order = {"subscription_id": subscription_id} | order
        assert [await refused(call(shop, price, **order)) for call in (quote, change)] == [expected] * 2

    await assert_refused(("NOT_FOUND", "not_found"), user_id="user-2")
    await assert_refused((REFUSED, "currency_mismatch"), "pro-EUR")
    await assert_refused((REFUSED, "not_for_sale"), "staff-USD")
    await assert_refused((REFUSED, "incompatible_items"), "topup-USD")
    await assert_refused((REFUSED, "incompatible_items"), addons=[line("topup-USD")])
    await assert_refused((REFUSED, "incompatible_items"), remove_addons=["seat-USD"])
    await assert_refused(("NOT_FOUND", "unknown_coupon"), coupon_codes=["NOPE"])
    await shop.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    await assert_refused((REFUSED, "subscription_ending"))
    await shop.call("ResumeSubscription", user_id="user-1", subscription_id=subscription_id)
    await shop.control.patch("subscription", subscription_id, {"auto_collection": "on"})
    await assert_refused((REFUSED, "not_changeable"))
    await shop.control.patch("subscription", subscription_id, {"auto_collection": "off"})
    await shop.raise_renewal(subscription_id)
    await assert_refused((REFUSED, "past_due"))
    await assert_refused((REFUSED, "past_due"), "free-USD")
    assert (await held(shop, subscription_id), await scheduled(shop)) == ({"pro-USD": 1}, None)


async def test_a_stand_in_for_an_upgrades_coupon_renews_as_quoted(shop):
    await shop.control.create_coupon("MAXHALF", percent=50, item_price_ids=["max-USD"])
    subscription_id = await subscriber(shop)
    quoted = await quote(shop, "max-USD", subscription_id=subscription_id, coupon_codes=["MAXHALF"])
    checkout = await change(shop, "max-USD", coupon_codes=["MAXHALF"])
    await shop.control.withdraw_coupon("MAXHALF")
    await pay(shop, checkout)
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    assert (await charged(shop))[-1] == quoted.next_renewal.amount_due


@pytest.mark.parametrize("start", ["free_plan", "full_coupon"])
async def test_an_upgrade_with_a_full_coupon_earns_what_was_quoted(shop, start):
    await shop.control.configure(zero_value_invoices=True)
    await shop.control.create_coupon(
        "ALL", percent=100, duration="one_time" if start == "free_plan" else "forever"
    )
    first = {"price": "free-USD"} if start == "free_plan" else {"coupon_codes": ["ALL"]}
    order = {"coupon_codes": ["ALL"]} if start == "free_plan" else {}
    subscription_id = (await shop.open_checkout(**first)).checkout_id
    await shop.advance_through_term(subscription_id, 0.1)
    before = await shop.balance()
    quoted = (await quote(shop, "max-USD", subscription_id=subscription_id, **order)).now
    assert outcome(await change(shop, "max-USD", **order)) == ("COMPLETED", "")
    await shop.settle()
    assert await shop.balance() == pytest.approx(before + quoted.credits - quoted.credits_returned, abs=2)


async def test_an_upgrade_after_a_waiver_earns_what_was_quoted(shop):
    await shop.control.configure(manual_discounts=False)
    await shop.control.create_coupon("OFF", percent=40, duration="one_time")
    checkout = await shop.open_checkout(coupon_codes=["OFF"])
    await shop.control.withdraw_coupon("OFF")
    await pay(shop, checkout)
    await shop.advance_through_term(checkout.checkout_id, 0.4)
    quoted = (await quote(shop, "max-USD", subscription_id=checkout.checkout_id)).now
    await pay(shop, await change(shop, "max-USD"))
    await shop.settle()
    assert await shop.balance() == pytest.approx(100 + quoted.credits - quoted.credits_returned, abs=2)


async def test_a_second_downgrade_is_not_taken_for_the_first_after_an_error(shop):
    checkout = await shop.open_checkout(price="max-USD", addons=[line("seat-USD", 2)])
    await pay(shop, checkout)
    await change(shop, "pro-USD")
    await shop.control.add_fault(**CHANGE, kind="error", status=503)
    order = {"key": "key", "remove_addons": ["seat-USD"]}
    await change(shop, "pro-USD", **order)
    for _ in range(2):
        await shop.recover(100)
    answer = await change(shop, "pro-USD", **order)
    assert outcome(answer) == ("COMPLETED", "")
    await shop.raise_renewal(checkout.checkout_id)
    await shop.collect()
    assert (await held(shop, checkout.checkout_id), await charged(shop)) == ({"pro-USD": 1}, [4000, 1000])


async def test_a_session_is_not_paid_on_top_of_dunning_after_staff_made_the_change(shop):
    subscription_id = await subscriber(shop)
    checkout = await change(shop, "max-USD")
    await shop.change_plan(subscription_id, "max-USD")
    await shop.settle()
    await pay(shop, checkout)
    await shop.settle()
    assert (await charged(shop), await shop.findings()) == ([1000, 1200], [])


async def test_a_held_payment_that_is_refunded_does_not_spoil_a_later_renewal(shop):
    await shop.control.configure(session_updates="ignore")
    subscription_id = await subscriber(shop)
    first, second = await change(shop, "max-USD"), await change(shop, "max-USD")
    await pay(shop, first)
    payment_id = await pay(shop, second)
    assert await shop.findings() == ["checkout_not_fulfilled"]
    before = await shop.balance()
    await shop.advance_through_term(subscription_id, 1)
    await shop.advance(5)
    await shop.control.refund_payment(payment_id)
    await shop.work()
    for _ in range(3):
        await shop.settle()
        await shop.advance(400)
    assert ((await charged(shop))[-1], await shop.balance() - before) == (3000, 300)


@pytest.mark.parametrize(("currency", "unit", "manual"), [("KWD", 10, True), ("JPY", 1, False)])
async def test_drift_and_coupons_in_currencies_with_no_or_three_decimals(shop, currency, unit, manual):
    await shop.control.configure(manual_discounts=manual)
    await shop.control.create_price("a", price=1000, credits=100, currency=currency)
    await shop.control.create_price("y", price=10_000, credits=1200, currency=currency, period_unit="year")
    await shop.control.create_coupon("OFF", amount=300, currency=currency, duration="one_time")
    checkout = await shop.open_checkout(price="a")
    await pay(shop, checkout)
    await shop.advance_through_term(checkout.checkout_id, 0.4)
    quoted = await quote(shop, "y", subscription_id=checkout.checkout_id, coupon_codes=["OFF"])
    assert (quoted.now.discount, quoted.now.subtotal, quoted.next_renewal.total) == (
        300 * unit,
        10_000 * unit,
        10_000 * unit,
    )
    upgrade = await change(shop, "y", coupon_codes=["OFF"])
    await shop.control.withdraw_coupon("OFF")
    await shop.advance(3400)
    await pay(shop, upgrade)
    await shop.settle()
    assert (await charged(shop), await shop.findings()) == ([1000 * unit, 9100 * unit], [])
    assert await shop.balance() == pytest.approx(1240, abs=2)


async def test_a_saved_card_is_not_charged_more_than_the_quote_on_the_screen(shop):
    subscription_id = await subscriber(shop, share=0.99)
    seen = (await quote(shop, "max-USD", subscription_id=subscription_id)).now.amount_due
    await shop.raise_renewal(subscription_id)
    await shop.collect()
    upgrade = change(shop, "max-USD", payment_method_id="default", max_amount=seen)
    assert (await refused(upgrade), await charged(shop)) == ((REFUSED, "price_changed"), [1000, 1000])

    seen = (await quote(shop, "year-USD", subscription_id=subscription_id)).now.amount_due
    await shop.advance(3500)
    assert (await quote(shop, "year-USD", subscription_id=subscription_id)).now.amount_due > seen
    answer = await change(shop, "year-USD", payment_method_id="default", max_amount=seen)
    assert (outcome(answer), (await charged(shop))[2:], answer.usage.balance) == (DONE, [seen], about(1300))
    await assert_all_is_well(shop)


@pytest.mark.parametrize("what", ["invoice", "upgrade"])
async def test_a_saved_card_is_not_charged_for_what_a_session_has_just_paid(shop, what):
    await subscriber(shop)
    order = (
        partial(shop.open_checkout, invoice_id=await shop.invoice())
        if what == "invoice"
        else partial(change, shop, "max-USD")
    )
    await shop.pay_checkout(await order(), webhook=False)
    assert (await refused(order(payment_method_id="default")))[1].endswith("_under_way")
    await shop.settle()
    assert (len(await charged(shop)), await shop.findings()) == (2, [])
