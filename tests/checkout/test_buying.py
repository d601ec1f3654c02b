"""Pay first, create afterwards: whatever is paid in a checkout ends in the right credits or a finding."""

import asyncio
from contextlib import suppress

import pytest

from paidup.checkout import catalog
from paidup.infra.errors import RetryLater
from tests.support.client import refusal, status_of
from tests.support.faults import FAILED_WRITES, fault_id
from tests.support.reconciling import gaps, reconcile
from tests.support.waiting import eventually
from tests.support.world import DAY

CREATES = {"pro-USD": "subscription_for_items", "topup-USD": "create_for_charge_items_and_charges"}


async def made(world):
    return len(await world.listed("subscription")), len(await world.listed("invoice"))


async def test_a_plan_exists_only_once_it_is_paid_and_its_card_is_saved(world):
    checkout = await world.open_checkout(quantity=2)
    assert (checkout.amount, checkout.currency_code) == (2000, "USD")
    assert checkout.expires_at.seconds == pytest.approx(await world.control.now() + DAY, abs=60)
    await world.settle()
    assert await made(world) == (0, 0)

    payment_id = await world.pay_checkout(checkout)
    await world.work()
    usage = await world.usage()
    assert (usage.balance, usage.subscription.status) == (200, "active")
    assert (await world.at_chargebee("subscription", checkout.checkout_id))["auto_collection"] == "off"
    assert [payment["orderId"] for payment in await world.control.payments()] == [checkout.checkout_id]
    assert len(await world.app.primer.saved_methods("user-1")) == 1

    await world.settle()
    assert (await world.balance(), await made(world)) == (200, (1, 1))
    assert await world.recorded() == [(payment_id, 2000)]
    assert gaps(await reconcile(world)) == []


async def test_a_top_up_saves_no_card(world):
    await world.pay_checkout(await world.open_checkout(price="topup-USD", quantity=3))
    await world.settle()
    assert (await world.balance(), await made(world)) == (300, (0, 1))
    assert await world.app.primer.saved_methods("user-1") == []


@pytest.mark.parametrize("price", CREATES)
async def test_the_amount_includes_tax(world, price):
    await world.control.configure(tax_percent=20, multicurrency=True)
    await world.control.create_customer("user-1")
    checkout = await world.open_checkout(price=price)
    assert checkout.amount == 1200
    await world.pay_checkout(checkout)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])


@pytest.mark.parametrize("price", CREATES)
@pytest.mark.parametrize("is_new", [True, False])
async def test_a_purchase_costs_at_most_five_chargebee_requests(world, price, is_new):
    await catalog.copy_catalog(world.app)
    if not is_new:
        await world.control.create_customer("user-1")
    await world.poll()
    await world.control.clear_requests()
    await world.subscribe(price=price)
    await world.poll()
    assert await world.balance() == 100
    assert len([path for path in await world.requests() if "/events" not in path]) <= 5


async def test_a_renewal_does_not_wipe_a_purchase(make_world):
    world = await make_world(renewals=True)
    await world.control.create_price("some-USD", price=250, credits=25, item_type="charge")
    await world.control.create_price("month-USD", metadata={"credits": 50, "credits_expire": "period_end"})
    await world.subscribe(price="some-USD")
    subscription_id = await world.subscribe(price="month-USD")
    assert await world.balance() == 75
    await world.raise_renewal(subscription_id)
    await world.collect()
    assert await world.balance() == 75


@pytest.mark.parametrize("names", [("payment_id",), ("invoice_id",), ("payment_id", "invoice_id")])
async def test_the_frontend_can_submit_it(world, names):
    checkout = await world.open_checkout()
    assert status_of(await world.submit(invoice_id=checkout.checkout_id)) == "PENDING"
    ids = {
        "payment_id": await world.pay_checkout(checkout, webhook=False),
        "invoice_id": checkout.checkout_id,
    }
    fields = {name: ids[name] for name in names}
    assert (await refusal(world.submit("user-2", **fields)))[0] == "NOT_FOUND"
    for is_repeat in (False, True):
        answer = await world.submit(**fields)
        assert (status_of(answer), answer.already_processed) == ("COMPLETED", is_repeat)
        assert answer.usage.balance == 100


async def test_a_payment_that_settles_after_the_checkout_has_expired_is_honoured(world):
    payment_id = await world.pay_checkout(await world.open_checkout(), status="PENDING")
    await world.work()
    await world.advance(3 * DAY)
    assert await made(world) == (0, 0)
    await world.control.set_payment_status(payment_id, "SETTLED", webhook=False)
    await world.settle()
    assert await world.balance() == 100


async def test_a_decline_makes_nothing_and_the_next_card_buys(world):
    checkout = await world.open_checkout()
    await world.pay_checkout(checkout, decline="INSUFFICIENT_FUNDS")
    await world.work()
    assert status_of(await world.submit(invoice_id=checkout.checkout_id)) == "DECLINED"
    assert await made(world) == (0, 0)
    await world.pay_checkout(checkout, webhook=False)
    assert status_of(await world.submit(invoice_id=checkout.checkout_id)) == "COMPLETED"


@pytest.mark.parametrize("price", CREATES)
async def test_a_second_payment_for_one_checkout_is_a_finding_until_refunded(world, price):
    checkout = await world.open_checkout(price=price)
    ids = {await world.pay_checkout(checkout), await world.pay_checkout(checkout)}
    await world.settle()
    await world.recover()
    assert (await world.balance(), await world.findings()) == (100, ["duplicate_payment"])
    assert len(await world.listed("invoice")) == 1
    [(recorded, _)] = await world.recorded()
    await world.control.refund_payment((ids - {recorded}).pop())
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])


@pytest.mark.parametrize("price", CREATES)
async def test_a_payment_that_bought_nothing_is_a_duplicate_once_another_has_bought_it(world, price):
    checkout = await world.open_checkout(price=price)
    await world.control.configure(webhook_mode="drop")
    partly_refunded, whole = await world.pay_checkout(checkout), await world.pay_checkout(checkout)
    await world.control.refund_payment(partly_refunded, 300)
    await world.run_saga(partly_refunded)
    assert await world.findings() == ["checkout_not_fulfilled"]
    await world.run_saga(whole)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, ["duplicate_payment"])
    assert await world.recorded() == [(whole, 1000)]


@pytest.mark.parametrize("redis_is_flushed", [False, True])
async def test_two_plans_paid_at_once_make_one_subscription(make_world, redis_is_flushed):
    first, second = await make_world(), await make_world()
    await first.control.configure(session_updates="ignore")
    checkouts = [await first.open_checkout(), await first.open_checkout(price="max-USD")]
    ids = [await first.pay_checkout(checkout, webhook=False) for checkout in checkouts]
    await first.control.add_fault("chargebee", "hold_reply", path="subscription_for_items")
    racing = asyncio.create_task(first.run_saga(ids[0]))
    while not await first.listed("subscription"):
        assert not racing.done()
    if redis_is_flushed:
        await first.app.redis.flushall()
    with pytest.raises(RetryLater):
        await second.run_saga(ids[1])
    await first.control.release_holds()
    await asyncio.gather(racing, return_exceptions=True)
    await second.recover()
    for payment_id in reversed(ids):
        with suppress(RetryLater):
            await second.run_saga(payment_id)
    await second.run_saga(ids[1])
    assert (await first.balance(), await made(first)) == (100, (1, 1))
    assert await first.findings() == ["second_subscription"]
    assert status_of(await first.submit(payment_id=ids[1])) == "NEEDS_REVIEW"

    await first.control.refund_payment(ids[1])
    await second.settle()
    assert (await first.balance(), await first.findings()) == (100, [])


@pytest.mark.parametrize("price", CREATES)
@pytest.mark.parametrize(
    ("now_costs", "balance", "finding"), [(1200, 0, "underpayment"), (800, 100, "overpayment")]
)
async def test_a_price_that_has_changed_is_a_finding(world, price, now_costs, balance, finding):
    checkout = await world.open_checkout(price=price)
    await world.control.patch("item_price", price, {"price": now_costs})
    payment_id = await world.pay_checkout(checkout)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (balance, [finding])
    assert await world.recorded() == [(payment_id, min(1000, now_costs))]


@pytest.mark.parametrize("price", CREATES)
async def test_a_price_that_was_archived_meanwhile_is_a_finding_that_a_replay_ends(world, price):
    checkout = await world.open_checkout(price=price)
    await world.control.patch("item_price", price, {"status": "archived"})
    payment_id = await world.pay_checkout(checkout)
    await world.settle()
    assert (await made(world), await world.findings()) == ((0, 0), ["checkout_not_fulfilled"])
    await world.control.patch("item_price", price, {"status": "active"})
    await world.run_saga(payment_id)
    assert (await world.balance(), await world.findings()) == (100, [])


@pytest.mark.parametrize(
    ("payment", "finding"),
    [
        ({"amount": 1}, "checkout_not_fulfilled"),
        ({"currency": "EUR"}, "currency_mismatch"),
        ({"user_id": "user-2"}, "customer_mismatch"),
    ],
)
async def test_a_payment_that_only_names_a_checkout_buys_nothing(world, payment, finding):
    await world.pay((await world.open_checkout()).checkout_id, **payment)
    await world.settle()
    assert (await made(world), await world.findings()) == ((0, 0), [finding])


async def test_a_payment_refunded_before_we_see_it_makes_nothing(world):
    await world.control.configure(webhook_mode="hold")
    await world.control.refund_payment(await world.pay_checkout(await world.open_checkout()))
    await world.settle()
    assert (await made(world), await world.findings(), await world.entries()) == ((0, 0), [], [])


async def test_a_refund_takes_the_credits_back(world):
    payment_id = await world.pay_checkout(await world.open_checkout(price="topup-USD"))
    await world.settle()
    await world.control.refund_payment(payment_id, amount=400)
    await world.settle()
    assert await world.balance() == 60
    assert [amount for _, amount in await world.recorded("refund")] == [400]
    assert gaps(await reconcile(world)) == []


@pytest.mark.parametrize("price", CREATES)
@pytest.mark.parametrize("keys_are_forgotten", [False, True])
@pytest.mark.parametrize("fault", FAILED_WRITES, ids=fault_id)
async def test_a_failed_creation_ends_in_one_invoice(world, price, fault, keys_are_forgotten):
    checkout = await world.open_checkout(price=price)
    await world.control.configure(chargebee_list_lag_seconds=300, event_delay_seconds=300)
    await world.control.add_fault("chargebee", path=CREATES[price], **fault)
    await world.pay_checkout(checkout)
    await world.work()
    await world.app.redis.flushall()
    if keys_are_forgotten:
        await world.control.forget_idempotency_keys()
    for _ in range(4):
        await world.recover(240)
    await world.settle()
    assert await made(world) == (price == "pro-USD", 1)
    assert (await world.balance(), await world.findings()) == (100, [])


@pytest.mark.parametrize("trigger", ["dispute", "partial_refund"])
async def test_a_second_plan_payment_does_not_subscribe_someone_who_has_left(make_world, trigger):
    world = await make_world(renewals=True)
    await world.control.configure(session_updates="ignore")
    first, second = await world.open_checkout(), await world.open_checkout()
    await world.pay_checkout(first)
    await world.work()
    extra = await world.pay_checkout(second)
    await world.settle()
    assert await world.findings() == ["second_subscription"]
    await world.call("CancelSubscription", user_id="user-1", subscription_id=first.checkout_id)
    await world.advance(33 * DAY)
    await world.poll()
    if trigger == "dispute":
        await world.control.send_dispute(extra, status="OPEN")
    else:
        await world.control.refund_payment(extra, amount=950)
    await world.settle()
    await world.advance(32 * DAY)
    await world.settle()
    statuses = sorted(it["status"] for it in await world.listed("subscription"))
    assert (statuses, len(await world.control.payments())) == (["cancelled"], 2)


async def test_a_plan_whose_payment_fails_after_all_is_overdue_and_can_be_paid(make_world):
    world = await make_world(renewals=True, paid_status="settling")
    payment_id = await world.pay_checkout(await world.open_checkout(), status="SETTLING")
    await world.work()
    await world.control.set_payment_status(payment_id, "FAILED")
    await world.settle()
    usage = await world.usage()
    [overdue] = usage.overdue
    assert (usage.balance, overdue.needs_new_method, len(await world.control.payments())) == (0, True, 1)
    await world.pay_checkout(await world.open_checkout(invoice_id=overdue.invoice_id))
    await world.work()
    assert await world.balance() == 100


async def test_a_plan_that_was_deleted_before_paidup_heard_of_it_is_made_again_and_paid(world):
    checkout = await world.open_checkout()
    payment_id = await world.pay_checkout(checkout)
    await world.control.add_fault("chargebee", "hold_reply", path=CREATES["pro-USD"])
    stopped = asyncio.create_task(world.run_saga(payment_id))
    await eventually(lambda: world.listed("subscription"))
    stopped.cancel()
    await asyncio.gather(stopped, return_exceptions=True)
    await world.staff(f"/subscriptions/{checkout.checkout_id}/delete")
    await world.advance(DAY)
    await world.app.redis.flushall()
    await world.control.add_fault("chargebee", "lost_reply", path=CREATES["pro-USD"])
    await world.work()
    await world.recover(700)
    await world.settle()
    assert (await world.state_of(payment_id), await world.balance()) == ("completed", 100)
    assert await made(world) == (1, 1)
