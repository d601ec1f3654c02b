"""Refunds of money whose invoice was credited back, and has paid others."""

import pytest

from paidup.invoices import backfill
from paidup.reconciliation import repair
from tests.support.world import BANK_TRANSFER, DAY


async def credit_back(control, invoice_id, total):
    note = {"reference_invoice_id": invoice_id, "type": "refundable", "total": total}
    await control.chargebee("POST", "/credit_notes", note)


async def excesses(world):
    rows = await world.database.fetch("SELECT kind, subject, amount FROM findings WHERE state = 'open'")
    assert {row["kind"] for row in rows} <= {"return_exceeds_invoice"}
    return {row["subject"]: row["amount"] for row in rows}


async def test_only_what_could_not_be_recorded_is_reported(world):
    subscription_id, first = await world.checkout(parked=False)
    payment_ids = [await world.pay(first)]
    await world.settle()
    await world.advance_through_term(subscription_id, 0.5)
    upgrade = (await world.change_plan(subscription_id, "max-USD"))["invoice"]
    payment_ids.append(await world.pay(upgrade["id"], upgrade["amount_due"]))
    await world.settle()
    await world.advance_through_term(subscription_id, 0.75)
    await world.change_plan(subscription_id, "pro-USD")
    for payment_id in payment_ids:
        await world.settle()
        await world.control.refund_payment(payment_id)
    await world.settle()
    recorded = sum(amount for _, amount in await world.recorded("refund"))
    assert await excesses(world) == {first: 1000 + upgrade["amount_due"] - recorded}
    assert await world.balance() == 0


async def test_a_transfer_s_refund_on_another_invoice_does_not_hide_the_card_s(world):
    first, payment_id = await world.buy(quantity=2)
    await credit_back(world.control, first, 2000)
    await world.invoice()
    part_paid = await world.invoice(quantity=2)
    await world.pay_by_transfer(part_paid)
    await world.refund_in_chargebee(part_paid, 1000)
    await world.settle()
    await world.control.refund_payment(payment_id, 1000)
    await world.settle()
    assert (await world.balance(), await excesses(world)) == (100, {first: 1000})


@pytest.mark.parametrize("paid", [1000, 600])
async def test_a_refund_from_before_the_cut_over_is_not_taken_again(control, make_world, paid):
    first = (await control.create_invoice("user-1", "topup-USD"))["id"]
    await control.create_payment(first, "user-1", paid, payment_id="old", webhook=False)
    record = {"transaction[reference_number]": "old", "transaction[amount]": paid}
    await control.chargebee("POST", f"/invoices/{first}/record_payment", BANK_TRANSFER | record)
    await credit_back(control, first, 600)
    second = (await control.create_invoice("user-1", "topup-USD"))["id"]
    await control.chargebee("POST", f"/invoices/{second}/record_payment", BANK_TRANSFER)
    await control.refund_payment("old", paid, webhook=False)
    await control.advance_clock(DAY)

    world = await make_world()
    await backfill.run(world.app)
    await repair.replay(world.app, "old", apply=True)
    await world.settle()
    assert await world.entries() == []
    if paid < 1000:
        await world.pay(first, 1000 - paid)
        await world.settle()
        assert await world.entries() == [("grant", 40)]
