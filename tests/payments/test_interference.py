"""Other people act on the same invoice, or the catalog, while a payment is under way."""

import asyncio

import pytest

from paidup.reconciliation import repair
from tests.support.client import status_of
from tests.support.waiting import request_arrived


async def test_refund_of_a_removed_payment_spares_the_next_payment(world):
    invoice_id, first = await world.buy()
    await world.remove_payment(invoice_id)
    await world.settle()
    await world.control.refund_payment(first)
    await world.settle()
    second = await world.pay(invoice_id)
    await world.settle()
    answer = await world.submit(payment_id=second)
    assert (await world.balance(), status_of(answer), answer.reason, await world.findings()) == (
        100,
        "COMPLETED",
        "",
        [],
    )


async def test_a_refunded_payment_does_not_displace_a_live_one(world):
    invoice_id = await world.invoice()
    first = await world.pay(invoice_id, webhook=False)
    await world.advance(2)
    await world.pay(invoice_id, webhook=False)
    await world.control.refund_payment(first, webhook=False)
    await repair.repair_user(world.app, "user-1", apply=True)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])


@pytest.mark.parametrize("switch,amount", [("excess", 1000), ("conflict", 400)])
async def test_money_that_became_excess_is_reported_as_such(world, switch, amount):
    await world.control.configure(paying_paid_invoice=switch)
    await world.control.add_fault("chargebee", "hold", path="record_payment")
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, webhook=False)
    task = asyncio.create_task(world.run_saga(payment_id))
    await request_arrived(world, "record_payment")
    await world.pay_by_transfer(invoice_id, amount=amount)
    await world.control.release_holds()
    await task
    await world.settle()
    await world.control.refund_payment(payment_id, amount)
    await world.settle()

    assert (await world.balance(), await world.findings()) == (100, ["excess_in_chargebee"])
    assert (await world.at_chargebee("customer", "user-1"))["excess_payments"] == amount
    assert await world.database.fetchval("SELECT amount FROM findings WHERE state = 'open'") == amount


async def test_a_hand_recorded_mismatch_closes_and_its_refund_counts(world):
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, user_id=None)
    await world.settle()
    assert await world.findings() == ["customer_mismatch"]
    await world.pay_by_transfer(invoice_id, reference_number=payment_id)
    await world.settle()
    after_repair = await world.findings()
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert (after_repair, await world.balance()) == ([], 0)


async def test_a_replaced_invoice_keeps_the_rate_that_was_paid_for(world):
    await world.control.configure(early_start="replace")
    await world.control.add_fault("chargebee", "error", path="update_for_items", status=500)
    _, invoice_id = await world.checkout()
    await world.pay(invoice_id)
    await world.work()
    assert await world.balance() == 100
    await world.control.patch("item_price", "pro-USD", {"metadata": {"credits": "1,000"}})
    await world.poll()
    await world.recover()
    await world.settle()
    assert await world.balance() == 100
