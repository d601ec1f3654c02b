"""Refunds that totals per invoice cannot tell apart. The auditor knows which payment each one returned."""

import pytest

from tests.simulation.auditing import Journal, audit
from tests.support import refunding
from tests.support.refunding import preview


@pytest.fixture
def journal():
    return Journal()


async def test_two_refunds_are_not_taken_for_one(world, control, journal, database_url, sandbox):
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id, amount=500)
    payment_id = await world.pay(invoice_id, 500)
    await world.settle()
    assert await world.balance() == 100

    await journal.record_refund(control, invoice_id, 500, "bank_transfer")
    await control.refund_payment(payment_id)
    await world.settle()

    (await audit(database_url, sandbox.url, journal)).check()
    assert await world.balance() == 0
    assert [amount for _, amount in await world.recorded("refund")] == [500, 500]


@pytest.mark.parametrize("has_reference", [False, True])
async def test_one_refund_is_not_taken_for_two(world, control, journal, database_url, sandbox, has_reference):
    subscription_id, invoice_id = await world.checkout(parked=False)
    payment_id = await world.pay(invoice_id)
    await world.settle()
    await world.advance_through_term(subscription_id, 0.5)
    upgrade_id = (await world.change_plan(subscription_id, "max-USD"))["invoice"]["id"]
    await world.pay_what_is_due()
    before = await world.balance()

    await control.refund_payment(payment_id, 300, webhook=False)
    reference = payment_id if has_reference else None
    await journal.record_refund(control, upgrade_id, 300, "other", copy_of=payment_id, reference=reference)
    await world.poll()
    await control.send_webhook(payment_id, "PAYMENT.REFUND")
    await world.settle()

    (await audit(database_url, sandbox.url, journal)).check()
    assert await world.balance() == pytest.approx(before - 30, abs=1)
    assert [amount for _, amount in await world.recorded("refund")] == [300]


async def test_returning_more_than_was_paid_needs_one_finding(world, control, journal, database_url, sandbox):
    _, payment_id = await world.buy()
    other_id, _ = await world.buy()
    await journal.dispute(control, payment_id, "d1", "LOST", amount=500)
    await world.settle()
    await control.refund_payment(payment_id, 900, webhook=False)
    await journal.record_refund(control, other_id, 900, "other", copy_of=payment_id, reference=payment_id)
    await world.poll()
    await control.send_webhook(payment_id, "PAYMENT.REFUND")
    await world.settle()
    for kind, complaints in (("return_over_recorded", set()), ("returned_more_than_paid", {"wrong_return"})):
        await world.database.execute("DELETE FROM findings WHERE kind = $1", kind)
        assert (await audit(database_url, sandbox.url, journal)).kinds == complaints


async def test_an_operators_refund_that_is_doubled_or_lost_is_noticed(
    world, control, journal, database_url, sandbox
):
    async def complaints():
        return (await audit(database_url, sandbox.url, journal)).kinds

    _, payment_id = await world.buy()
    shown = await preview(world, payment_id, "4")
    await journal.refund(shown, refunding.apply(world, shown, "4"))
    assert await complaints() == {"wrong_return"}, "it has not been sent yet"
    await world.settle()
    assert await complaints() == set()

    reference = await world.database.fetchval("SELECT reference FROM refund_requests")
    await world.app.primer.refund(payment_id, {"amount": 400, "orderId": reference}, "another key")
    await world.settle()
    assert await complaints() == {"doubled"}
