"""What Chargebee holds as a customer's excess is compared with Primer too."""

import pytest

from paidup.invoices import backfill
from tests.support.reconciling import gaps, reconcile
from tests.support.world import DAY


async def enter(control, invoice_id, reference, amount=1000, method="other"):
    fields = {"payment_method": method, "reference_number": reference, "amount": amount}
    params = {f"transaction[{name}]": value for name, value in fields.items()}
    return (await control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", params))["transaction"]


async def test_a_second_record_held_as_excess_is_a_finding_that_closes_itself(world):
    await world.control.configure(paying_paid_invoice="excess")
    invoice_id, payment_id = await world.buy()
    second = await enter(world.control, invoice_id, payment_id)
    await world.settle()
    assert await world.recorded() == [(payment_id, 1000), (payment_id, 1000)]
    recent = await reconcile(world, grace=300)
    assert (gaps(recent), recent.checked.in_flight) == ([], 1)
    assert gaps(await reconcile(world, deep=True)) == [("excess_not_settled", "needs_a_person", -1000)]
    assert await world.findings() == []

    await reconcile(world, apply=True)
    await world.advance(40 * DAY)
    assert gaps(await reconcile(world, apply=True), "subject") == [(second["id"],)]
    await world.database.execute("UPDATE findings SET state = 'dismissed', closed_at = now()")
    assert gaps(await reconcile(world, apply=True)) == [("excess_not_settled", "dismissed", -1000)]

    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": second["id"]})
    await world.staff(f"/transactions/{second['id']}/delete_offline_transaction")
    await world.poll()
    assert gaps(await reconcile(world, apply=True)) == []
    assert await world.database.fetchval("SELECT state FROM findings") == "gone"


@pytest.mark.parametrize("spent", [0, 1, 2])
async def test_a_record_larger_than_its_payment_is_a_gap(control, make_world, spent):
    invoice_id = (await control.create_invoice("user-1", "topup-USD"))["id"]
    payment_id = (await control.create_payment(invoice_id, "user-1", 1000, webhook=False))["id"]
    await enter(control, invoice_id, payment_id, 3000)
    await control.advance_clock(3600)
    world = await make_world()
    await backfill.run(world.app)
    await world.advance(60)
    if spent:
        await world.invoice(quantity=spent)
    await world.settle()
    assert gaps(await reconcile(world, deep=True)) == [("excess_not_settled", "needs_a_person", -2000)]


async def test_an_excess_is_a_gap_once_primer_has_given_it_back(world):
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, 1500, webhook=False)
    await enter(world.control, invoice_id, payment_id, 1500)
    await world.settle()
    assert ("excess_not_settled",) not in gaps(await reconcile(world), "kind")
    await world.control.refund_payment(payment_id, 500)
    await world.settle()
    assert ("excess_not_settled", "needs_a_person", -500) in gaps(await reconcile(world))


async def test_an_excess_that_names_no_payment_is_a_gap_unless_it_came_another_way(world):
    await enter(world.control, await world.invoice("user-1"), "no-such-payment", 1500)
    await enter(world.control, await world.invoice("user-2"), "bank-reference", 1500, "bank_transfer")
    await world.settle()
    assert gaps(await reconcile(world), "kind", "user_id", "difference") == [
        ("excess_not_settled", "user-1", -500),
        ("recorded_not_settled", "user-1", -1000),
    ]


async def test_an_excess_finding_closes_once_the_excess_has_paid_the_next_invoice(world):
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, 1500, webhook=False)
    await world.pay_by_transfer(invoice_id, payment_method="other", reference_number=payment_id, amount=1500)
    await world.run_saga(payment_id)
    assert await world.findings() == ["excess_in_chargebee", "overpayment"]
    await world.pay_by_transfer(await world.invoice())
    await world.poll()
    assert gaps(await reconcile(world, apply=True)) == [("overpayment", "needs_a_person", 500)]
    assert await world.findings() == ["overpayment"]
