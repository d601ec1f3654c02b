"""A surplus goes on its own invoice, once, when other money comes off that invoice."""

from functools import partial
from pathlib import Path

import pytest

from paidup.reconciliation import repair
from tests.simulation.auditing import Journal, audit
from tests.support.faults import lose_locks_and_keys
from tests.support.reconciling import gaps, reconcile
from tests.support.world import DAY


async def overpaid(world, transfers=(400,), amount=1000, **payment):
    """An invoice of 1,000, which transfers had paid in part. Returns its id and the payment's."""
    invoice_id = await world.invoice()
    for transfer in transfers:
        await world.pay_by_transfer(invoice_id, amount=transfer)
    payment_id = await world.pay(invoice_id, amount, **payment)
    await world.settle()
    assert await world.balance() == 100
    return invoice_id, payment_id


async def records(world, payment_id):
    return [amount for reference, amount in await world.recorded() if reference == payment_id]


async def outcome(world, invoice_id):
    open_intents = await world.database.fetchval("SELECT count(*) FROM intents WHERE state = 'open'")
    assert (open_intents, await world.dead_letters()) == (0, [])
    due = (await world.at_chargebee("invoice", invoice_id))["amount_due"]
    return due, await world.balance(), await world.findings()


async def test_a_failed_payment_that_chargebee_spent_on_a_later_invoice(make_world, database_url, sandbox):
    world = await make_world(paid_status="settling")
    failing = await world.pay(await world.invoice(), status="SETTLING")
    await world.work()
    await world.control.add_fault("chargebee", "error", path="delete_offline_transaction", status=503)
    await world.control.set_payment_status(failing, "FAILED")
    await world.work()
    later = await world.invoice(quantity=3)
    good = await world.pay(later, 3000)
    await world.work()
    assert (await records(world, good), await world.findings()) == ([2000], ["overpayment"])

    await world.recover()
    await world.settle()
    assert await world.recorded() == [(good, 1000), (good, 2000)]
    assert (await outcome(world, later), await world.state_of(good)) == ((0, 300, []), "completed")
    assert (await audit(database_url, sandbox.url, Journal())).complaints == []
    [preview] = await repair.replay(world.app, later, apply=False)
    assert preview.steps == []

    await world.control.refund_payment(good, 3000)
    await world.settle()
    assert await outcome(world, later) == (0, 0, [])
    assert [amount for _, amount in await world.recorded("refund")] == [3000]
    assert (await audit(database_url, sandbox.url, Journal())).complaints == []


async def test_it_goes_on_in_parts_as_the_invoice_needs_it(world):
    invoice_id, payment_id = await overpaid(world, transfers=(100, 300))
    for recorded, findings in (([100, 600], ["overpayment"]), ([100, 300, 600], [])):
        await world.remove_payment(invoice_id)
        await world.settle()
        assert await records(world, payment_id) == recorded
        assert await outcome(world, invoice_id) == (0, 100, findings)


@pytest.mark.parametrize("fault", ["lost_reply", "lost_request", "error_after_commit", "error"])
@pytest.mark.parametrize("amount", [800, 2000])
async def test_a_failed_write_records_it_once(world, fault, amount):
    invoice_id, payment_id = await overpaid(world, amount=amount)
    await world.control.add_fault("chargebee", fault, path="record_payment")
    await world.remove_payment(invoice_id)
    await world.poll()
    await lose_locks_and_keys(world)
    await world.recover()
    await world.settle()
    assert (await records(world, payment_id), await outcome(world, invoice_id)) == {
        800: ([200, 600], (200, 0, ["underpayment"])),
        2000: ([400, 600], (0, 100, ["overpayment"])),
    }[amount]


@pytest.mark.parametrize("fault", [None, "lost_reply"])
async def test_it_is_recorded_where_a_reference_cannot_be_used_twice(world, database_url, sandbox, fault):
    await world.control.configure(unique_reference_numbers=True)
    invoice_id, payment_id = await overpaid(world)
    await world.remove_payment(invoice_id)
    if fault:  # The first try is refused, and the second is made.
        await world.control.add_fault("chargebee", "error", path="record_payment", status=400)
        await world.control.add_fault("chargebee", fault, path="record_payment")
    await world.settle()
    await world.recover()
    await world.settle()
    named = {it["amount"]: it.get("id_at_gateway") for it in await world.listed("transaction")}
    assert (named, await outcome(world, invoice_id)) == ({600: None, 400: payment_id}, (0, 100, []))

    await world.control.refund_payment(payment_id)
    await world.settle()
    assert await outcome(world, invoice_id) == (0, 0, [])
    assert [amount for _, amount in await world.recorded("refund")] == [1000]
    journal = Journal()
    journal.disturbed.add(invoice_id)
    assert (await audit(database_url, sandbox.url, journal)).complaints == []


async def test_a_lost_request_is_given_up_if_other_money_pays_the_invoice(world):
    invoice_id, payment_id = await overpaid(world)
    await world.control.add_fault("chargebee", "lost_request", path="record_payment")
    await world.remove_payment(invoice_id)
    await world.poll()
    await world.pay_by_transfer(invoice_id, amount=400)
    await world.recover()
    await world.settle()
    assert await records(world, payment_id) == [600]
    assert await outcome(world, invoice_id) == (0, 100, ["overpayment"])


@pytest.mark.parametrize("status", ["SETTLED", "PENDING"])
async def test_what_is_refunded_or_being_refunded_is_not_recorded(world, status):
    invoice_id, payment_id = await overpaid(world)
    await world.control.refund_payment(payment_id, 150, status=status)
    await world.remove_payment(invoice_id)
    await world.settle()
    assert await records(world, payment_id) == [250, 600]
    assert (await outcome(world, invoice_id))[:2] == (150, 0)


@pytest.mark.parametrize("is_disputed_first", [True, False])
@pytest.mark.parametrize(("result", "balance", "returned"), [("WON", 100, 0), ("LOST", 0, 1000)])
async def test_a_dispute_covers_both_records(world, is_disputed_first, result, balance, returned):
    invoice_id, payment_id = await overpaid(world)
    steps = [partial(world.control.send_dispute, payment_id), partial(world.remove_payment, invoice_id)]
    for step in steps if is_disputed_first else reversed(steps):
        await step()
        await world.settle()
    assert (await records(world, payment_id), await world.balance()) == ([400, 600], 0)
    await world.control.send_dispute(payment_id, status=result)
    await world.settle()
    assert await world.balance() == balance
    assert sum(amount for _, amount in await world.recorded("refund")) == returned


async def test_a_refund_counts_while_the_reply_is_lost(world):
    invoice_id, payment_id = await overpaid(world)
    await world.control.add_fault("chargebee", "lost_reply", path="record_payment")
    await world.remove_payment(invoice_id)
    await world.poll()
    await world.control.refund_payment(payment_id, 300)
    await world.recover()
    await world.settle()
    assert (await records(world, payment_id), await outcome(world, invoice_id)) == ([400, 600], (0, 70, []))
    assert [amount for _, amount in await world.recorded("refund")] == [300]


async def test_what_staff_have_put_on_another_invoice_is_not_recorded(world):
    invoice_id, payment_id = await overpaid(world)
    await world.pay_by_transfer(await world.invoice(), amount=300, reference_number=payment_id)
    await world.remove_payment(invoice_id)
    await world.settle()
    assert await records(world, payment_id) == [100, 300, 600]


@pytest.mark.parametrize(("place", "left"), [(0, 400), (1, 600)])
async def test_a_record_of_it_that_staff_remove_is_not_made_again(world, place, left):
    invoice_id, payment_id = await overpaid(world)
    await world.remove_payment(invoice_id)
    await world.settle()
    await world.remove_payment(invoice_id, place)
    await world.settle()
    await reconcile(world, apply=True)
    assert await records(world, payment_id) == [left]
    assert await outcome(world, invoice_id) == (1000 - left, 0, ["overpayment", "underpayment"])


@pytest.mark.parametrize(("place", "moved"), [(0, 600), (1, 400)])
async def test_a_refunded_record_that_pays_a_later_invoice_is_a_gap(world, place, moved):
    invoice_id, payment_id = await overpaid(world)
    await world.remove_payment(invoice_id)
    await world.settle()
    await world.remove_payment(invoice_id, place, delete=False)
    later = await world.invoice()
    await world.control.refund_payment(payment_id)
    await world.settle()
    found = gaps(await reconcile(world), "kind", "invoice_id", "amount")
    assert ("recorded_not_settled", later, moved) in found


async def test_it_waits_until_the_payment_has_settled(make_world):
    world = await make_world(paid_status="settling")
    invoice_id, payment_id = await overpaid(world, status="SETTLING")
    await world.remove_payment(invoice_id)
    await world.settle()
    assert await records(world, payment_id) == [600]
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.settle()
    assert (await records(world, payment_id), await outcome(world, invoice_id)) == ([400, 600], (0, 100, []))


async def test_a_repair_previews_it_and_makes_it(world):
    invoice_id, payment_id = await overpaid(world)
    await world.remove_payment(invoice_id)
    [preview] = await repair.replay(world.app, invoice_id, apply=False)
    assert "record 4.00 USD more on the invoice" in [step.remedy for step in preview.steps]
    assert preview.balance_after == 100
    await repair.replay(world.app, invoice_id, apply=True)
    assert (await records(world, payment_id), await outcome(world, invoice_id)) == ([400, 600], (0, 100, []))


@pytest.mark.parametrize("ending", [("completed", "overpayment"), ("needs_review", "underpayment")])
async def test_the_upgrade_finds_one_that_an_earlier_release_left(world, ending):
    invoice_id, payment_id = await overpaid(world)
    await world.remove_payment(invoice_id)
    await world.control.add_fault("primer", "error", status=503, times=None)
    await world.poll()
    await world.database.execute("DELETE FROM jobs WHERE subject = $1", payment_id)
    await world.database.execute("UPDATE payments SET state = $1, reason = $2", *ending)
    [migration] = (Path(__file__).parents[2] / "migrations").glob("*_surplus_for_reopened_invoices.sql")
    await world.database.execute(migration.read_text())
    await world.recover(DAY)
    await world.settle()
    assert (await records(world, payment_id), await outcome(world, invoice_id)) == ([400, 600], (0, 100, []))
