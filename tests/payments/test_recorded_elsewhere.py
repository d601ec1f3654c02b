"""A payment that a transaction in Chargebee already names is never recorded again, wherever that is."""

import pytest

from paidup.admin import payments as payment_admin
from paidup.invoices import backfill
from paidup.reconciliation import repair
from paidup.reconciliation import service as reconciliation
from tests.support.reconciling import ON_CALL, gaps, reconcile


async def enter(control, invoice_id, payment_id, field="reference_number"):
    params = {"transaction[payment_method]": "other", f"transaction[{field}]": payment_id}
    return (await control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", params))["transaction"]


async def misfile(control, field="reference_number"):
    """Returns the invoice that was paid, the one that its payment was entered on, and the payment."""
    meant, other = [(await control.create_invoice("user-1", "topup-USD"))["id"] for _ in range(2)]
    payment_id = (await control.create_payment(meant, "user-1", 1000, webhook=False))["id"]
    await enter(control, other, payment_id, field)
    return meant, other, payment_id


async def test_the_daily_run_leaves_one_that_is_on_another_invoice(control, make_world):
    _, _, payment_id = await misfile(control)
    await control.advance_clock(3600)
    world = await make_world()
    await backfill.run(world.app)
    await reconciliation.run_daily(world.app)
    await world.recover()
    assert (await world.recorded(), await world.balance()) == ([(payment_id, 1000)], 0)
    assert "recorded_elsewhere" in await world.findings()


async def test_a_repair_leaves_one_that_staff_took_off_its_invoice_until_they_delete_it(control, make_world):
    invoice_id = (await control.create_invoice("user-1", "topup-USD"))["id"]
    payment_id = (await control.create_payment(invoice_id, "user-1", 1000, webhook=False))["id"]
    transaction_id = (await enter(control, invoice_id, payment_id))["id"]
    await control.advance_clock(3600)
    world = await make_world()
    await backfill.run(world.app)
    await world.advance(60)
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": transaction_id})
    await world.advance(600)
    await world.settle()
    assert gaps(await reconcile(world, apply=True)) == [("recorded_elsewhere", "needs_a_person", 1000)]
    assert (await world.recorded(), await world.balance()) == ([(payment_id, 1000)], -100)

    await control.configure(chargebee_list_lag_seconds=300)
    await world.staff(f"/transactions/{transaction_id}/delete_offline_transaction")
    await repair.replay(world.app, payment_id, apply=True)
    assert (await world.balance(), await world.findings()) == (0, [])


@pytest.mark.parametrize("field", ["reference_number", "id_at_gateway"])
@pytest.mark.parametrize("why", ["made before the cut-over", "old", "refunded", "repaired"])
async def test_the_saga_looks_unless_the_payment_is_fresh(control, make_world, why, field):
    world = None if why == "made before the cut-over" else await make_world()
    _, _, payment_id = await misfile(control, field)
    await control.advance_clock(0 if world else 5)
    world = world or await make_world()
    if why == "old":
        await world.advance(3600)
    if why == "refunded":
        await control.refund_payment(payment_id, 100, webhook=False)
    if why == "repaired":
        await repair.replay(world.app, payment_id, apply=True)
    await world.run_saga(payment_id)
    assert (len(await world.recorded()), await world.findings()) == (1, ["recorded_elsewhere"])


async def test_attaching_it_to_the_invoice_that_it_is_on_only_notes_it(world):
    _, other, payment_id = await misfile(world.control)
    await reconcile(world, apply=True)
    await payment_admin.attach(world.app, payment_id, other, ON_CALL, apply=True)
    assert gaps(await reconcile(world, apply=True)) == []
    assert (len(await world.recorded()), await world.balance(), await world.findings()) == (1, 100, [])
