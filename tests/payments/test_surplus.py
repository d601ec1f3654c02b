"""The part of a payment that was never recorded stays a finding until it has gone back."""

import pytest

from tests.support.reconciling import gaps, reconcile


async def test_it_stays_a_finding_when_the_payment_is_taken_off_its_invoice(world):
    expected = {"overpayment": 400, "invoice_reopened": 600}

    async def amounts():
        return dict(await world.database.fetch("SELECT kind, amount FROM findings WHERE state = 'open'"))

    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id, amount=400)
    payment_id = await world.pay(invoice_id)
    await world.settle()
    assert await amounts() == {"overpayment": 400}

    transaction_id = (await world.at_chargebee("invoice", invoice_id))["linked_payments"][1]["txn_id"]
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": transaction_id})
    await world.staff(f"/transactions/{transaction_id}/delete_offline_transaction")
    await world.settle()
    await world.run_saga(payment_id)
    assert await amounts() == expected
    assert sorted(gaps(await reconcile(world), "kind", "amount")) == sorted(expected.items())

    await world.control.refund_payment(payment_id, 400)
    await world.settle()
    assert (await amounts()).keys() == expected.keys() - {"overpayment"}


@pytest.mark.parametrize("refunded", [0, 100])
async def test_it_stays_a_finding_when_its_customer_is_deleted(world, refunded):
    payment_id = await world.pay(await world.invoice(), 1400)
    await world.settle()
    await world.staff("/customers/user-1/delete")
    await world.settle()
    if refunded:
        await world.control.refund_payment(payment_id, refunded)
    await world.run_saga(payment_id)
    assert gaps(await reconcile(world, apply=True), "kind", "amount") == [("overpayment", 400 - refunded)]
    assert await world.findings() == ["customer_deleted", "overpayment"]
