"""Staff enter a recorded payment by hand: again after taking it off, or the part that was not due."""

import pytest

from tests.support.reconciling import gaps, reconcile


async def enter(world, invoice_id, payment_id, **more):
    await world.pay_by_transfer(invoice_id, payment_method="other", reference_number=payment_id, **more)


async def replace_record(world, invoice_id, payment_id):
    await world.remove_payment(invoice_id)
    await enter(world, invoice_id, payment_id)
    await world.settle()


async def refunds(world):
    return [amount for _, amount in await world.recorded("refund")]


@pytest.mark.parametrize("parts", [[1000], [600, 400]])
async def test_its_finding_closes_and_its_refund_counts(world, parts):
    invoice_id, payment_id = await world.buy()
    await world.remove_payment(invoice_id)
    await world.settle()
    await world.run_saga(payment_id)
    assert (await world.balance(), await world.findings()) == (0, ["invoice_reopened"])

    for amount in parts:
        await enter(world, invoice_id, payment_id, amount=amount)
        await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])

    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (70, [300], [])
    assert gaps(await reconcile(world)) == []


async def test_a_refund_counts_though_it_is_heard_of_before_the_new_record(world):
    invoice_id, payment_id = await world.buy()
    await world.remove_payment(invoice_id)
    await enter(world, invoice_id, payment_id)
    await world.control.refund_payment(payment_id)
    await world.work()
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (0, [1000], [])


async def test_credits_stay_withheld_during_a_dispute(world):
    invoice_id, payment_id = await world.buy()
    await world.control.send_dispute(payment_id, status="OPEN")
    await world.settle()
    await replace_record(world, invoice_id, payment_id)
    assert (await world.balance(), await world.findings()) == (0, ["open_dispute"])


async def test_the_new_record_is_undone_if_the_payment_fails(make_world):
    world = await make_world(paid_status="settling")
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, status="SETTLING")
    await world.settle()
    await replace_record(world, invoice_id, payment_id)
    await world.control.set_payment_status(payment_id, "FAILED")
    await world.settle()
    assert (await world.balance(), await world.recorded(), await world.findings()) == (0, [], [])


async def test_reconciling_finds_and_repairs_a_refund_whose_webhook_was_lost(world):
    invoice_id, payment_id = await world.buy()
    await replace_record(world, invoice_id, payment_id)
    await world.control.refund_payment(payment_id, webhook=False)
    assert gaps(await reconcile(world, deep=True), "kind", "credits") == [("return_not_applied", -100)]
    await reconcile(world, apply=True, deep=True)
    assert (await world.balance(), await refunds(world), await world.findings()) == (0, [1000], [])


async def test_an_old_record_that_was_not_deleted_is_a_gap(world):
    invoice_id, payment_id = await world.buy()
    [old] = await world.listed("transaction")
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": old["id"]})
    await enter(world, invoice_id, payment_id)
    await world.settle()
    await world.run_saga(payment_id)
    assert gaps(await reconcile(world), "kind", "subject") == [("excess_not_settled", old["id"])]


@pytest.fixture
async def surplus_entered(world):
    """A transfer of 4.00 left that much of the payment over, until staff put it in the transfer's place."""
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id, amount=400)
    payment_id = await world.pay(invoice_id)
    await world.settle()
    assert await world.findings() == ["overpayment"]
    await world.remove_payment(invoice_id)
    await enter(world, invoice_id, payment_id, amount=400)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])
    return invoice_id, payment_id


async def test_a_surplus_that_was_entered_absorbs_no_refund(world, surplus_entered):
    await world.control.refund_payment(surplus_entered[1], 300)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (70, [300], [])


async def test_it_is_a_surplus_again_once_it_is_taken_off(world, surplus_entered):
    invoice_id, payment_id = surplus_entered
    _, added = (await world.at_chargebee("invoice", invoice_id))["linked_payments"]
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": added["txn_id"]})
    await world.staff(f"/transactions/{added['txn_id']}/delete_offline_transaction")
    await world.pay_by_transfer(invoice_id)
    await world.settle()
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (100, [], ["overpayment"])
