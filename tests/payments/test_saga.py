"""The saga's steps, and each row of its table of situations."""

import itertools

import pytest

from paidup.payments import saga
from tests.support.client import status_of
from tests.support.world import DAY


async def test_a_settled_payment_is_recorded_starts_the_subscription_and_is_credited(world):
    subscription_id, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id)
    await world.work()

    usage = await world.usage()
    assert (usage.balance, usage.pending_payments) == (100, 0)
    assert (usage.subscription.id, usage.subscription.status) == (subscription_id, "active")
    assert await world.recorded() == [(payment_id, 1000)]
    assert await world.state_of(payment_id) == "completed"
    assert await world.findings() == []


@pytest.mark.parametrize("order", list(itertools.permutations(["webhook", "event", "rpc"])), ids="-".join)
async def test_webhook_event_and_call_in_any_order_grant_once(world, order):
    _, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id, webhook=False)
    for message in order * 2:
        if message == "webhook":
            await world.control.send_webhook(payment_id)
            await world.work()
        elif message == "event":
            await world.poll()
        else:
            assert status_of(await world.submit(payment_id=payment_id)) == "COMPLETED"
    assert await world.entries() == [("grant", 100)]
    assert await world.recorded() == [(payment_id, 1000)]


@pytest.mark.parametrize(("parked", "requests"), [(False, 2), (True, 4)])
async def test_chargebee_requests_for_one_payment_with_its_echo(world, parked, requests):
    _, invoice_id = await world.checkout(parked=parked)
    await world.poll()
    await world.control.clear_requests()
    await world.pay(invoice_id)
    await world.settle()
    assert await world.balance() == 100
    assert len([path for path in await world.requests() if path != "/events"]) == requests


async def test_the_webhook_body_is_not_believed(world):
    payment_id = await world.pay(await world.invoice(), status="AUTHORIZED", webhook=False)
    claim = {"id": payment_id, "status": "SETTLED", "customerId": "user-1", "amount": 1000}
    signed_at = str(int(world.clock.now().timestamp()))
    assert (
        await world.webhook({"eventType": "PAYMENT.STATUS", "signedAt": signed_at, "payment": claim}) == 200
    )
    await world.work()
    usage = await world.usage()
    assert (usage.balance, usage.pending_payments) == (0, 1)
    assert await world.recorded() == []


async def test_pending_delivered_after_settled_changes_nothing(world):
    await world.control.configure(webhook_mode="hold")
    payment_id = await world.pay(await world.invoice(), status="PENDING")
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.control.flush_webhooks(reverse=True)
    await world.work()
    assert (await world.state_of(payment_id), await world.entries()) == ("completed", [("grant", 100)])


async def test_a_stale_reading_of_primer_cannot_undo_a_settlement(world):
    payment_id = await world.pay(await world.invoice(), status="AUTHORIZED", webhook=False)
    stale = await saga.fetch(world.app, payment_id)
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.work()
    assert (await saga.store_reading(world.app, stale)).state == "completed"


async def test_an_unfinished_payment_is_followed_by_id(world):
    payment_id = await world.pay(await world.invoice(), status="SETTLING")
    await world.work()
    await world.advance(3 * DAY)
    await world.settle()
    assert await world.balance() == 0
    await world.control.set_payment_status(payment_id, "SETTLED", webhook=False)
    await world.advance(1200)
    await world.work()
    assert await world.balance() == 100
    assert await world.dead_letters() == []


@pytest.mark.parametrize("status", ["DECLINED", "FAILED", "CANCELLED"])
async def test_a_payment_without_money_is_declined(world, status):
    payment_id = await world.pay(await world.invoice(), status=status)
    await world.work()
    answer = await world.submit(payment_id=payment_id)
    assert (status_of(answer), answer.reason) == ("DECLINED", status.lower())
    assert (answer.usage.balance, answer.usage.pending_payments) == (0, 0)
    assert await world.requests() == []


async def test_a_payment_already_on_the_invoice_carries_on_from_the_next_step(world):
    subscription_id, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id, webhook=False)
    await world.pay_by_transfer(invoice_id, reference_number=payment_id)
    answer = await world.submit(payment_id=payment_id)
    assert (status_of(answer), answer.usage.balance) == ("COMPLETED", 100)
    assert answer.usage.subscription.status == "active"
    assert await world.requests(method="POST") == [f"/subscriptions/{subscription_id}/update_for_items"]


async def void(world, invoice_id):
    await world.staff(f"/invoices/{invoice_id}/void")


async def pay_by_transfer(world, invoice_id):
    await world.pay_by_transfer(invoice_id)


async def leave_open(world, invoice_id):
    await world.control.patch("invoice", invoice_id, {"status": "pending"})


@pytest.mark.parametrize(
    ("before", "payment", "finding", "balance"),
    [
        (pay_by_transfer, {}, "duplicate_payment", 100),
        (void, {}, "payment_on_void_invoice", 0),
        (leave_open, {}, "payment_on_pending_invoice", 0),
        (None, {"currency": "EUR"}, "currency_mismatch", 0),
        (None, {"user_id": "user-2"}, "customer_mismatch", 0),
        (None, {"user_id": None}, "customer_mismatch", 0),
        (None, {"invoice_id": "no such/order"}, "unknown_order", 0),
        (None, {"status": "PARTIALLY_SETTLED"}, "unsettled_payment", 0),
    ],
)
async def test_money_that_does_not_fit_is_a_finding_and_is_not_recorded(
    world, before, payment, finding, balance
):
    invoice_id = await world.invoice()
    if before:
        await before(world, invoice_id)
    payment_id = await world.pay(**{"invoice_id": invoice_id} | payment)
    for _ in range(2):
        await world.control.send_webhook(payment_id)
        await world.settle()

    assert await world.state_of(payment_id) == "needs_review"
    [row] = await world.database.fetch("SELECT * FROM findings")
    assert (row["kind"], row["payment_id"], row["amount"], row["state"]) == (
        finding,
        payment_id,
        1000,
        "open",
    )
    assert row["repair"] and '"amount":1000' in row["evidence"]
    assert await world.requests(method="POST") == []
    assert (await world.balance(), await world.balance("user-2")) == (balance, 0)


async def test_the_second_of_two_payments_is_a_duplicate_until_it_is_refunded(world):
    invoice_id, first = await world.buy()
    second = await world.pay(invoice_id)
    await world.work()
    answer = await world.submit(payment_id=second)
    assert (status_of(answer), answer.reason) == ("NEEDS_REVIEW", "duplicate_payment")

    await world.control.refund_payment(second)
    await world.settle()
    assert await world.findings() == []
    assert await world.entries() == [("grant", 100)]
    assert await world.recorded() == [(first, 1000)]


async def test_an_underpayment_is_recorded_and_earns_once_the_rest_is_paid(world):
    subscription_id, invoice_id = await world.checkout()
    first = await world.pay(invoice_id, 400)
    await world.settle()
    answer = await world.submit(payment_id=first)
    assert (status_of(answer), answer.reason, answer.usage.balance) == ("NEEDS_REVIEW", "underpayment", 0)
    assert await world.database.fetchval("SELECT amount FROM findings WHERE kind = 'underpayment'") == 600
    assert (await world.at_chargebee("subscription", subscription_id))["status"] == "future"

    second = await world.pay(invoice_id, 600)
    await world.settle()
    assert await world.recorded() == sorted([(first, 400), (second, 600)])
    assert (await world.balance(), await world.findings()) == (100, [])
    assert await world.state_of(first) == "completed"


async def test_of_an_overpayment_only_what_is_due_is_recorded(world):
    payment_id = await world.pay(await world.invoice(), 2000)
    await world.settle()
    answer = await world.submit(payment_id=payment_id)
    assert (status_of(answer), answer.reason, answer.usage.balance) == ("COMPLETED", "overpayment", 100)
    assert await world.recorded() == [(payment_id, 1000)]
    assert await world.findings() == ["overpayment"]

    await world.control.refund_payment(payment_id, 1000)
    next_invoice = await world.invoice()
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])
    assert (await world.at_chargebee("invoice", next_invoice))["status"] == "payment_due"


async def test_a_stranger_s_payment_on_a_shared_account_is_only_counted(world):
    payment_id = await world.pay("their-order", user_id="their-customer")
    await world.settle()
    assert (await world.state_of(payment_id), await world.findings()) == ("foreign", [])
    assert (await world.usage("their-customer")).pending_payments == 0


async def test_a_payment_unfinished_after_14_days_is_a_finding_until_it_settles(world):
    payment_id = await world.pay(await world.invoice(), status="AUTHORIZED")
    await world.advance(13 * DAY)
    await world.work()
    assert await world.findings() == ["stuck_payment"]
    await world.advance(DAY + 60)
    await world.work()
    assert await world.findings() == ["unsettled_payment"]

    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.work()
    assert (await world.balance(), await world.findings()) == (100, [])


async def test_a_payment_on_an_open_invoice_is_recorded_once_that_closes(world):
    invoice_id = await world.invoice()
    await leave_open(world, invoice_id)
    await world.pay(invoice_id)
    await world.settle()
    await world.control.patch("invoice", invoice_id, {"status": "payment_due"})
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])


@pytest.mark.parametrize(
    ("refunds", "entries", "answer", "subscription"),
    [
        ([(300, "SETTLED")], [("grant", 70)], ("COMPLETED", "partly_refunded"), "active"),
        ([(300, "SETTLED"), (700, "SETTLED")], [], ("DECLINED", "refunded"), "future"),
        ([(1000, "FAILED"), (500, "PENDING")], [("grant", 100)], ("COMPLETED", ""), "active"),
    ],
)
async def test_refunds_seen_at_verify_reduce_the_grant(world, refunds, entries, answer, subscription):
    await world.control.configure(amount_refunded_counts="all")
    _, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id, webhook=False)
    for amount, status in refunds:
        await world.control.refund_payment(payment_id, amount, status, webhook=False)
    submitted = await world.submit(payment_id=payment_id)
    await world.settle()
    assert (status_of(submitted), submitted.reason) == answer
    assert await world.entries() == entries
    assert (await world.usage()).subscription.status == subscription


@pytest.mark.parametrize(
    ("currency", "price", "paid", "recorded"), [("JPY", 1500, 1500, 1500), ("KWD", 125, 1250, 125)]
)
async def test_amounts_are_converted_between_the_providers_exponents(world, currency, price, paid, recorded):
    await world.control.create_price(
        "abroad", price=price, credits=100, item_type="charge", currency=currency
    )
    payment_id = await world.pay(await world.invoice(price="abroad"), paid, currency=currency)
    await world.settle()
    assert await world.recorded() == [(payment_id, recorded)]
    assert (await world.balance(), await world.findings()) == (100, [])


async def test_a_currency_outside_the_table_is_a_finding(world):
    await world.control.create_price("abroad", price=1000, item_type="charge", currency="CLP")
    await world.pay(await world.invoice(price="abroad"), currency="CLP")
    await world.settle()
    assert (await world.recorded(), await world.findings()) == ([], ["unsupported_currency"])


async def test_the_card_check_of_a_free_plan_is_no_duplicate(world):
    await world.control.configure(zero_value_invoices=True)
    await world.control.create_price("free-USD", price=0, credits=10)
    _, invoice_id = await world.checkout(price="free-USD")
    answer = await world.submit(payment_id=await world.pay(invoice_id, 0, webhook=False))
    assert (status_of(answer), answer.usage.balance) == ("COMPLETED", 10)
    assert (await world.recorded(), await world.findings()) == ([], [])


async def test_a_payment_that_staff_removed_is_not_recorded_again(world):
    invoice_id, payment_id = await world.buy()
    [transaction] = await world.listed("transaction")
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": transaction["id"]})
    await world.poll()
    answer = await world.submit(payment_id=payment_id)
    assert (status_of(answer), answer.reason, answer.usage.balance) == ("NEEDS_REVIEW", "invoice_reopened", 0)
    assert len(await world.requests(method="POST")) == 1
    assert await world.findings() == ["invoice_reopened"]


async def test_an_unreadable_payment_is_a_dead_letter_and_blocks_no_other(world):
    await world.control.add_fault("primer", "garbage", path="/payments/bad", body='{"id": "bad"}', times=None)
    await world.pay(await world.invoice(), payment_id="bad")
    await world.buy()
    assert await world.dead_letters() == [("advance_payment", "bad", "fatal")]
    assert await world.balance() == 100
