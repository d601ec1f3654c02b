"""What the old system granted is not granted again, and what it did not is."""

from datetime import UTC, datetime

import pytest

from paidup.invoices import backfill
from paidup.reconciliation import repair
from tests.support.client import status_of
from tests.support.reconciling import gaps, reconcile
from tests.support.world import BANK_TRANSFER, DAY


async def change(world, old, what):
    invoice_id = old["invoice_id"]
    if what == "deleted":
        await world.control.patch("invoice", invoice_id, {"deleted": True})
        return await world.settle()
    await world.remove_payment(invoice_id)
    if what == "seen unpaid and reentered":
        await world.settle()
    if what.endswith("reentered"):
        await world.pay_by_transfer(invoice_id, payment_method="other", reference_number=old["payment_id"])
    else:
        await world.staff(f"/invoices/{invoice_id}/void")
    await world.settle()


@pytest.fixture
async def old(control):
    [purchase] = await control.create_purchases("topup-USD", 1, 1)
    await control.advance_clock(3600)
    return purchase


@pytest.fixture
async def watching(old, make_world):
    world = await make_world(read_only=True)
    await backfill.run(world.app)
    await world.advance(60)
    return world


@pytest.mark.parametrize(
    ("what", "balance"),
    [("reentered", 0), ("seen unpaid and reentered", 0), ("voided", -100), ("deleted", -100)],
)
async def test_a_change_between_cut_over_and_restart_keeps_the_baseline(
    old, watching, make_world, what, balance
):
    cut_over = watching.clock.now()
    await watching.advance(60)
    await change(watching, old, what)
    world = await make_world(start_from=cut_over)
    await world.settle()
    assert await world.balance() == balance
    assert ("credits_differ",) not in gaps(await reconcile(world, deep=True), "kind")


@pytest.mark.parametrize("what", ["reentered", "voided", "deleted"])
async def test_a_change_before_the_cut_over_is_the_old_system_s(old, watching, make_world, what):
    await change(watching, old, what)
    await watching.advance(60)
    world = await make_world(start_from=watching.clock.now())
    await world.settle()
    assert await world.entries() == []


@pytest.fixture
async def before_the_cut_over(control, make_world):
    """One invoice that the old system recorded and granted, and one whose payment it lost."""
    recorded, lost = [(await control.create_invoice("user-1", "topup-USD"))["id"] for _ in range(2)]
    for name, invoice_id in (("old", recorded), ("lost", lost)):
        await control.create_payment(invoice_id, "user-1", 1000, payment_id=name, webhook=False)
    await control.chargebee(
        "POST",
        f"/invoices/{recorded}/record_payment",
        BANK_TRANSFER | {"transaction[reference_number]": "old"},
    )
    await control.refund_payment("old", 200, webhook=False)
    await control.advance_clock(DAY)
    return await make_world(), recorded, lost


async def test_an_old_payment_that_is_submitted_or_recovered_grants_nothing(before_the_cut_over):
    world, recorded, _ = before_the_cut_over
    for fields in ({"invoice_id": recorded}, {"payment_id": "old"}):
        answer = await world.submit(**fields)
        assert (status_of(answer), answer.already_processed) == ("COMPLETED", True)
    await repair.replay(world.app, "old", apply=True)
    assert (await world.entries(), await world.findings()) == ([], [])


async def test_a_payment_settled_before_the_cut_over_and_recorded_after_it_earns_in_full(before_the_cut_over):
    world, _, _ = before_the_cut_over
    await world.submit(payment_id="lost")
    await world.settle()
    assert await world.entries() == [("grant", 100)]


async def test_a_backdated_transfer_entered_after_the_cut_over_earns_in_full(before_the_cut_over):
    world, _, lost = before_the_cut_over
    await world.pay_by_transfer(lost, date=int(await world.control.now()) - DAY)
    await world.poll()
    assert await world.balance() == 100


async def test_a_backdated_write_off_entered_after_the_cut_over_earns(control, make_world):
    invoice_id = (await control.create_invoice("user-1", "topup-USD"))["id"]
    part = BANK_TRANSFER | {"transaction[amount]": 600}
    await control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", part)
    date = int(await control.now())
    await control.advance_clock(DAY)
    world = await make_world()
    await world.advance(DAY)
    rest = {"reference_invoice_id": invoice_id, "type": "adjustment", "total": 400, "date": date}
    note = (await world.staff("/credit_notes", rest))["credit_note"]
    # Chargebee documents the first as backdated. The others may be.
    await control.patch("credit_note", note["id"], {"generated_at": date})
    [link] = (await world.at_chargebee("invoice", invoice_id))["adjustment_credit_notes"]
    backdated = {"paid_at": date, "adjustment_credit_notes": [link | {"cn_date": date}]}
    await control.patch("invoice", invoice_id, backdated)
    await repair.repair_user(world.app, "user-1", apply=True)
    await world.settle()
    assert await world.entries() == [("grant", 60)]


async def test_only_changes_after_the_cut_over_are_posted(before_the_cut_over):
    world, recorded, _ = before_the_cut_over
    await world.refund_in_chargebee(recorded, 300)
    await world.poll()
    assert await world.entries() == [("clawback", -30)]


async def test_with_the_cut_over_still_ahead_only_paidup_s_own_records_earn(make_world, control):
    world = await make_world(start_from=datetime.fromtimestamp(await control.now() + DAY, UTC))
    await world.buy()
    by_the_old_system = await world.invoice()
    await world.pay_by_transfer(by_the_old_system)
    await world.submit(invoice_id=by_the_old_system)
    await world.settle()
    assert await world.entries() == [("grant", 100)]
