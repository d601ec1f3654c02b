"""The auditor passes honest orders, changes, trials and top-ups, and complains of each planted fault."""

import uuid
from dataclasses import replace

import pytest

from paidup.checkout import items, pricing
from paidup.invoices import free_credits
from paidup.orders import waivers
from paidup.orders.model import Timing
from paidup.top_ups import policy
from paidup.wallet import history
from tests.simulation.auditing import Journal, audit
from tests.support import shopping
from tests.support.cards import add_card
from tests.support.shopping import line, pay
from tests.support.world import DAY

TOP_UP = {"item_price_id": "topup-USD", "threshold": 50, "max_per_month": 2}


@pytest.fixture
async def shop(make_world):
    world = await make_world(renewals=True)
    await shopping.stock(world)
    return world


@pytest.fixture
def journal():
    return Journal()


@pytest.fixture
def complaints(database_url, sandbox, journal, shop):
    async def audited(kind=None):
        found = (await audit(database_url, sandbox.url, journal, shop)).complaints
        return "\n".join(str(each) for each in found if kind in (None, each.kind))

    return audited


@pytest.fixture
def order(shop, journal):
    async def quote_and_order(price=None, user_id="user-1", **fields):
        fields |= {"item_price_id": price} if price else {}
        quote = await shop.call("GetQuote", user_id=user_id, **fields)
        return await journal.checkout(shop, user_id, uuid.uuid4().hex, quote, **fields)

    return quote_and_order


async def subscriber(shop, price="pro-USD"):
    subscription_id = await shop.subscribe(price=price)
    await shop.advance_through_term(subscription_id, 0.4)
    return subscription_id


async def spend(shop, journal, credits):
    await journal.spend(shop, "user-1", credits, uuid.uuid4().hex)
    await shop.work()
    await shop.recover(10)


async def nothing(*_, **__):
    return None


async def test_honest_orders_are_clean(shop, order, complaints):
    await shop.control.create_coupon("HALF", percent=50)
    await shop.control.create_coupon("ALL", percent=100)
    await pay(shop, await order("pro-USD", "user-2", addons=[line("seat-USD", 2)], coupon_codes=["HALF"]))
    await order("topup-USD", "user-2", coupon_codes=["ALL"])
    await order("try-USD", "user-3", trial=True)
    await order("free-USD", "user-4")
    subscription_id = await subscriber(shop)
    upgrade = await order("year-USD", subscription_id=subscription_id)
    await shop.advance(3000)
    await pay(shop, upgrade)
    await shop.advance(60)
    await order("pro-USD", subscription_id=subscription_id)
    await shop.settle()
    assert len(await shop.listed("credit_note", type="adjustment")) == 1
    assert await complaints() == ""


@pytest.mark.parametrize("price", ["pro-USD", "topup-USD"])
async def test_an_order_waits_for_a_pending_refund_and_is_made_if_that_fails(shop, order, complaints, price):
    payment_id = await shop.pay_checkout(await order(price))
    await shop.control.refund_payment(payment_id, 200, "PENDING")
    await shop.settle()
    assert (await shop.balance(), await shop.findings()) == (0, ["checkout_not_fulfilled"])
    assert await complaints() == ""
    await shop.control.finish_refund(payment_id, "FAILED")
    assert "no finding" in await complaints("lost")
    await shop.settle()
    assert (await shop.balance(), await shop.findings(), await complaints()) == (100, [], "")


async def test_credit_that_a_free_change_left_is_no_dip_when_the_next_change_takes_it(
    shop, order, complaints
):
    await shop.control.create_coupon("ALL", percent=100, duration="one_time")
    subscription_id = await subscriber(shop)
    await order("year-USD", subscription_id=subscription_id, coupon_codes=["ALL"])
    await shop.change_plan(subscription_id, "max-USD")
    assert [it["status"] for it in await shop.control.books("invoice")] == ["paid", "paid", "payment_due"]
    assert await complaints("dipped") == ""


# Prices


async def test_a_checkout_that_asks_for_more_than_its_quote(shop, journal, complaints):
    quote = await shopping.quote(shop, "topup-USD")
    await pay(
        shop, await journal.checkout(shop, "user-1", "key", quote, item_price_id="topup-USD", quantity=2)
    )
    found = await complaints()
    assert "is for 2000, but 1000 was quoted" in found
    assert "was quoted 100 credits, but bought 200" in found


async def test_a_drift_that_is_left_to_the_customer(shop, order, complaints, monkeypatch):
    monkeypatch.setattr(waivers, "waive", nothing)
    upgrade = await order("year-USD", subscription_id=await subscriber(shop))
    await shop.advance(3000)
    await pay(shop, upgrade)
    assert "was paid as quoted, but its invoice" in await complaints("wrong_price")


@pytest.mark.parametrize("quantity", [1, 3])
async def test_what_a_failed_payment_took_off_a_quote_is_still_owed(
    make_world, journal, database_url, sandbox, quantity
):
    shop = await make_world(paid_status="settling")
    await shopping.stock(shop)
    failing = await shop.pay(await shop.invoice(), status="SETTLING")
    await shop.work()
    await shop.control.add_fault(
        "chargebee", "error", path="delete_offline_transaction", status=400, times=None
    )
    await shop.control.set_payment_status(failing, "FAILED")
    await shop.work()
    await shop.advance(60)
    await shop.work()
    assert "undo_refused" in str(await shop.findings())
    opened = await journal.checkout(shop, "user-1", "key", item_price_id="topup-USD", quantity=quantity)
    assert opened.amount == 1000 * quantity - 1000
    if opened.amount:
        await shop.pay_checkout(opened)
        await shop.work()
    await shop.recover()
    await shop.remove_payment("2")
    await shop.settle()
    assert [it["amount_due"] for it in await shop.control.books("invoice")] == [1000, 1000]
    assert await shop.balance() == 0
    (await audit(database_url, sandbox.url, journal, shop)).check()

    # One who had been asked for the whole price would owe nothing.
    if opened.amount:
        journal.checkouts[opened.checkout_id] = replace(journal.checkouts[opened.checkout_id], amount=3000)
        found = (await audit(database_url, sandbox.url, journal, shop)).complaints
        assert any("asks for 1000 more" in each.detail for each in found)


async def test_a_waiver_of_too_much(shop, order, complaints, monkeypatch):
    monkeypatch.setattr(
        waivers, "amount_to_waive", lambda _, invoice, __: 0 if invoice.adjustment_credit_notes else 50
    )
    upgrade = await order("year-USD", subscription_id=await subscriber(shop))
    await shop.advance(3000)
    await pay(shop, upgrade)
    assert "had [50] waived" in await complaints("wrong_price")


async def test_a_sale_without_its_tax(shop, order, complaints, monkeypatch):
    monkeypatch.setattr(pricing, "_check_is_taxed", nothing)
    await shop.control.configure(tax_percent=19)
    await pay(shop, await order("topup-USD"))
    assert "is untaxed" in await complaints("wrong_price")


async def test_a_full_coupon_that_gives_nothing(shop, order, complaints):
    await shop.control.create_coupon("ALL", percent=100)
    await order("topup-USD", coupon_codes=["ALL"])
    await shop.control.patch("item_price", "topup-USD", {"metadata": {"credits": 150}}, event=False)
    assert "gave 100 credits, not 150" in await complaints("lost")


# Changes


async def test_a_declined_upgrade_that_is_applied(shop, order, complaints):
    subscription_id = await subscriber(shop)
    await pay(shop, await order("max-USD", subscription_id=subscription_id), status="DECLINED")
    assert await complaints() == ""
    await shop.change_plan(subscription_id, "max-USD")
    assert "nobody had paid or asked for" in await complaints("wrong_change")


async def test_a_paid_upgrade_that_is_applied_again(shop, journal, order, complaints):
    subscription_id = await subscriber(shop)
    await pay(shop, await order("max-USD", subscription_id=subscription_id))
    journal.staff_changes[subscription_id].append((await shop.control.now(), {"pro-USD": 1}))
    await shop.change_plan(subscription_id, "pro-USD")
    assert await complaints("wrong_change") == ""
    await shop.change_plan(subscription_id, "max-USD")
    assert "nobody had paid or asked for" in await complaints("wrong_change")


async def test_a_paid_upgrade_that_is_given_up_for_no_reason(shop, order, complaints, monkeypatch):
    monkeypatch.setattr("paidup.orders.changes.obstacle", lambda *_: "it is too late")
    await pay(shop, await order("max-USD", subscription_id=await subscriber(shop)))
    assert await shop.findings() == ["checkout_not_fulfilled"]
    assert "has 0 recorded" in await complaints("lost")


async def test_a_downgrade_that_does_not_wait(shop, order, complaints, monkeypatch):
    monkeypatch.setattr(items, "timing_of", lambda *_: Timing.NOW)
    await order("pro-USD", subscription_id=await subscriber(shop, "max-USD"))
    assert "before its term had ended" in await complaints("wrong_change")


async def test_a_downgrade_that_is_forgotten(shop, order, complaints):
    subscription_id = await subscriber(shop, "max-USD")
    await order("pro-USD", subscription_id=subscription_id)
    await shop.staff(f"/subscriptions/{subscription_id}/remove_scheduled_changes")
    await shop.raise_renewal(subscription_id)
    assert "was confirmed" in await complaints("wrong_change")


async def test_a_downgrade_that_outlives_its_undoing(shop, order, complaints):
    subscription_id = await subscriber(shop, "max-USD")
    await order("pro-USD", subscription_id=subscription_id)
    await shop.advance(60)
    await order(subscription_id=subscription_id)
    form = {"subscription_items[item_price_id][0]": "pro-USD", "change_option": "end_of_term"}
    await shop.staff(f"/subscriptions/{subscription_id}/update_for_items", form)
    await shop.raise_renewal(subscription_id)
    assert "nobody had paid or asked for" in await complaints("wrong_change")


# Trials and free plans


async def test_a_second_trial(shop, order, complaints, monkeypatch):
    async def never_given(*_, **__):
        return {}

    monkeypatch.setattr(pricing, "_check_may_have_trial", nothing)
    monkeypatch.setattr(pricing, "check_trial_is_unused", nothing)
    monkeypatch.setattr(history, "given_by_owner", never_given)
    for _ in range(2):
        await shop.cancel((await order("try-USD", trial=True)).checkout_id)
        await shop.advance(60)
        await shop.poll()
    found = await complaints()
    assert "each gave credits" in found
    assert "were each granted" in found


@pytest.mark.parametrize("fields", [{"price": "try-USD", "trial": True}, {"price": "free-USD"}])
async def test_a_trial_or_a_free_plan_without_its_credits(order, complaints, monkeypatch, fields):
    monkeypatch.setattr(free_credits, "grant_free_credits", nothing)
    await order(**fields)
    assert "credits" in await complaints("lost")


async def test_a_free_term_that_earns_beside_its_invoice(shop, order, complaints, monkeypatch):
    monkeypatch.setattr(free_credits, "_is_invoiced", nothing)
    await shop.control.configure(zero_value_invoices=True)
    await order("free-USD")
    assert "gave 10 credits for 0 free terms" in await complaints("doubled")


# Automatic top-up


@pytest.fixture
async def topped_up(shop, journal):
    """It has bought once, and the balance is 100."""
    now = shop.clock.now()
    await shop.advance((policy.month_start(now) - now).total_seconds() + 40 * DAY)  # Far from a month's end.
    await add_card(shop)
    await journal.set_top_up(shop, "user-1", **TOP_UP)
    await shop.work()
    await shop.recover(10)


@pytest.mark.usefixtures("topped_up")
async def test_a_top_up_past_its_monthly_limit(shop, journal, complaints, monkeypatch):
    for _ in range(2):
        await spend(shop, journal, 100)
    assert (await shop.balance(), await complaints()) == (0, "")
    monkeypatch.setattr(policy.Facts, "bought_this_month", 0)
    await journal.set_top_up(shop, "user-1", **TOP_UP)
    await shop.work()
    assert "after 2 others that month" in await complaints("wrong_top_up")


@pytest.mark.usefixtures("topped_up")
async def test_a_top_up_above_its_threshold(shop, journal, complaints, monkeypatch):
    monkeypatch.setattr(policy.Facts, "is_low", True)
    await journal.set_top_up(shop, "user-1", **TOP_UP)
    await shop.work()
    assert "at a balance of 100" in await complaints("wrong_top_up")


@pytest.mark.usefixtures("topped_up")
async def test_a_top_up_that_was_switched_off(shop, journal, complaints, monkeypatch):
    monkeypatch.setattr("paidup.top_ups.repository.delete", nothing)
    await journal.set_top_up(shop, "user-1", item_price_id="")
    await spend(shop, journal, 100)
    found = await complaints("wrong_top_up")
    assert "while no top-up was set" in found
    assert "but was set to" in found


@pytest.mark.usefixtures("topped_up")
async def test_a_top_up_that_does_not_back_off(shop, journal, complaints, monkeypatch):
    monkeypatch.setattr(policy, "_failures", lambda *_: [])
    monkeypatch.setattr(policy, "MAX_DECLINES_A_DAY", 4)
    await shop.control.plan_charges("user-1", [{"decline": "INSUFFICIENT_FUNDS", "times": 9}])
    await spend(shop, journal, 100)
    found = await complaints("wrong_top_up")
    assert "was declined" in found
    assert "after 3 declines within a day" in found


@pytest.mark.usefixtures("topped_up")
async def test_a_top_up_that_does_not_wait_for_the_last(shop, journal, complaints, monkeypatch):
    monkeypatch.setattr(policy, "without_cards", lambda _: None)
    await shop.control.plan_charges("user-1", [{"status": "AUTHORIZED"}])
    await spend(shop, journal, 100)
    await journal.set_top_up(shop, "user-1", **TOP_UP | {"max_per_month": 3})
    await shop.work()
    assert "was under way" in await complaints("wrong_top_up")


@pytest.mark.usefixtures("topped_up")
async def test_a_top_up_that_does_not_buy(shop, journal, complaints, monkeypatch):
    decide = policy.decide
    monkeypatch.setattr(policy, "decide", lambda *facts: replace(decide(*facts), card=None))
    await spend(shop, journal, 100)
    assert "is on, but the balance is 0" in await complaints("wrong_top_up")
