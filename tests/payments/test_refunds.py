"""Refunds at Primer: the credits come back at once, and Chargebee gets one record of the money."""

import asyncio

import pytest

from paidup.payments import refunds as payment_refunds
from paidup.payments import saga, sweep
from paidup.reconciliation import repair
from tests.support.client import status_of
from tests.support.faults import lose_locks_and_keys
from tests.support.waiting import eventually, request_arrived
from tests.support.world import DAY


async def refunds(world):
    return sorted(amount for _, amount in await world.recorded("refund"))


async def test_partial_and_repeated_refunds_are_each_recorded_once(world):
    await world.control.configure(webhook_mode="duplicate")
    invoice_id, payment_id = await world.buy()
    for amount, balance in ((300, 70), (300, 40), (400, 0)):
        await world.control.refund_payment(payment_id, amount)
        await world.work()
        assert await world.balance() == balance
    await world.control.clear_requests()
    await world.settle()
    assert await world.entries() == [("grant", 100), ("clawback", -30), ("clawback", -30), ("clawback", -40)]
    assert (await refunds(world), await world.findings()) == ([300, 300, 400], [])
    assert set(await world.requests()) == {"/events"}, "our own records come back, and change nothing"

    page = await world.call("ListLedgerEntries", user_id="user-1")
    assert {(entry.invoice_id, entry.payment_id) for entry in page.entries} == {(invoice_id, payment_id)}
    assert page.entries[0].reason == f"Invoice {invoice_id}: its payment was refunded"


async def test_credits_come_back_with_chargebee_down_and_the_lock_busy(world):
    _, payment_id = await world.buy(quantity=10)
    await world.spend(50, "key")
    await world.control.add_fault("chargebee", "error", status=503, times=None)
    await world.control.refund_payment(payment_id)
    async with world.app.locks.user("user-1"):
        await world.work()
    assert (await world.balance(), await refunds(world)) == (-50, [])
    await world.recover()
    assert (await world.balance(), await refunds(world)) == (-50, [10_000])


async def test_a_refund_before_the_payment_is_seen_is_recorded_and_never_spendable(world):
    payment_id = await world.pay(await world.invoice(), webhook=False)
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert (await world.entries(), await world.recorded(), await refunds(world)) == (
        [],
        [(payment_id, 1000)],
        [1000],
    )


async def test_only_a_settled_refund_counts(world):
    await world.control.configure(amount_refunded_counts="all")
    _, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 200, "FAILED")
    await world.control.refund_payment(payment_id, 300, "PENDING")
    await world.settle()
    assert (await world.balance(), await refunds(world)) == (100, [])
    await world.control.finish_refund(payment_id)
    await world.settle()
    assert (await world.balance(), await refunds(world)) == (70, [300])


@pytest.mark.parametrize(("refunded", "balance", "recorded"), [(1000, 100, []), (1300, 70, [300])])
async def test_a_surplus_goes_back_first_and_is_not_recorded(world, refunded, balance, recorded):
    payment_id = await world.pay(await world.invoice(), 2000)
    await world.work()
    await world.control.refund_payment(payment_id, refunded)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (balance, recorded, [])


async def test_a_refunded_duplicate_is_not_recorded(world):
    invoice_id, _ = await world.buy()
    await world.control.refund_payment(await world.pay(invoice_id))
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (100, [], [])


async def test_staff_recording_it_again_takes_nothing_more_and_is_a_finding(world):
    invoice_id, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    await world.refund_in_chargebee(invoice_id, 300)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (70, ["return_over_recorded"])


@pytest.mark.parametrize("heard", [True, False])
@pytest.mark.parametrize(("by_staff", "recorded"), [(300, [300]), (200, [100, 200])])
async def test_what_staff_recorded_first_is_not_recorded_again(world, heard, by_staff, recorded):
    invoice_id, payment_id = await world.buy()
    await world.control.configure(drop_events=not heard)
    await world.refund_in_chargebee(invoice_id, by_staff)
    await world.poll()
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (70, recorded, [])


@pytest.mark.parametrize(
    ("refunded", "balance", "notes"), [(500, 50, [500]), (200, 50, [500]), (800, 20, [300, 500])]
)
async def test_a_refund_pays_out_the_cancellation_s_note_before_raising_another(
    world, refunded, balance, notes
):
    subscription_id, invoice_id = await world.checkout(parked=False)
    payment_id = await world.pay(invoice_id)
    await world.work()
    await world.advance_through_term(subscription_id, 0.5)
    await world.cancel(subscription_id)
    await world.settle()
    assert await world.balance() == 50

    await world.control.refund_payment(payment_id, refunded)
    await world.settle()
    raised = await world.listed("credit_note")
    assert (sorted(note["total"] for note in raised), sum(note["amount_refunded"] for note in raised)) == (
        notes,
        refunded,
    )
    assert (await world.balance(), await world.findings()) == (balance, [])


@pytest.mark.parametrize("on_a_note", [False, True])
@pytest.mark.parametrize("fault", ["lost_reply", "lost_request", "error_after_commit", "error", "garbage"])
async def test_a_failed_write_ends_in_one_record(world, fault, on_a_note):
    invoice_id, payment_id = await world.buy()
    if on_a_note:
        await world.staff(
            "/credit_notes", {"reference_invoice_id": invoice_id, "type": "refundable", "total": 300}
        )
    await world.control.configure(chargebee_list_lag_seconds=300)
    await world.control.add_fault(
        "chargebee", fault, path="record_refund", body="?" if fault == "garbage" else None
    )
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    await lose_locks_and_keys(world)
    await world.recover()
    await world.settle()
    assert await world.recorded("refund") == [(f"{payment_id}/refund/1", 300)]
    assert await world.entries() == [("grant", 100), ("clawback", -30)]
    assert (await world.findings(), await world.dead_letters()) == ([], [])
    assert await world.database.fetchval("SELECT sum(amount) FROM return_records") == 300


@pytest.mark.parametrize("moment", ["hold", "hold_reply"])
async def test_a_worker_that_dies_around_its_write_leaves_one_record(world, moment):
    invoice_id, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 300, webhook=False)
    await saga.advance(world.app, await saga.fetch(world.app, payment_id))
    await world.control.add_fault("chargebee", moment, path="record_refund")
    worker = asyncio.create_task(payment_refunds.settle(world.app, invoice_id))
    await request_arrived(world, "record_refund")
    worker.cancel()
    await asyncio.wait([worker])
    await world.app.redis.flushall()
    await world.settle()
    await world.control.release_holds()
    await eventually(lambda: refunds(world))
    await world.control.forget_idempotency_keys()
    await world.control.refund_payment(payment_id, 100)
    await world.recover()
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (60, [100, 300], [])


async def test_a_site_that_demands_a_reason_code_is_given_one(world):
    await world.control.configure(require_refund_reason=True)
    await world.control.refund_payment((await world.buy())[1], 300)
    await world.settle()
    assert (await world.balance(), await world.findings(), await refunds(world)) == (70, [], [300])


async def test_a_refund_that_the_site_refuses_is_recorded_once_a_reason_is_set(make_world):
    world = await make_world()
    await world.control.configure(require_refund_reason=True)
    await world.control.add_fault("chargebee", "error", path="record_refund", status=400, times=None)
    invoice_id, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (70, ["return_not_recorded"])

    await world.control.clear_faults()
    configured = await make_world(chargebee_refund_reason="Other")
    [report] = await repair.replay(configured.app, invoice_id, apply=True)
    assert (report.findings, await refunds(world)) == ([], [300])


async def test_a_refund_of_an_underpayment_counts_once_the_invoice_is_paid(world):
    invoice_id = await world.invoice()
    await world.control.refund_payment(await world.pay(invoice_id, 600), 200)
    await world.settle()
    await world.pay(invoice_id, 400)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (80, [200], [])


async def test_the_refund_of_a_removed_payment_takes_nothing_from_the_one_that_replaced_it(world):
    invoice_id, removed = await world.buy()
    [transaction] = await world.listed("transaction")
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": transaction["id"]})
    await world.pay(invoice_id)
    await world.control.refund_payment(removed)
    await world.settle()
    assert (await world.balance(), await refunds(world), await world.findings()) == (
        100,
        [],
        ["invoice_reopened"],
    )


@pytest.mark.parametrize(
    ("currency", "price", "paid", "refunded", "recorded"),
    [("JPY", 500, 500, 150, 150), ("KWD", 100, 1000, 305, 30)],
)
async def test_refunds_in_other_exponents(world, currency, price, paid, refunded, recorded):
    await world.control.create_price(
        "abroad", price=price, credits=1000, item_type="charge", currency=currency
    )
    payment_id = await world.pay(await world.invoice(price="abroad"), paid, currency=currency)
    await world.control.refund_payment(payment_id, refunded)
    await world.settle()
    assert await world.balance() == 1000 - 1000 * refunded // paid
    assert (await refunds(world), await world.findings()) == ([recorded], [])


async def test_each_payment_is_rechecked_once_a_day_for_thirty_days(world):
    _, payment_id = await world.buy()
    await world.control.clear_requests()
    for _ in range(40):
        await world.advance(DAY)
        for _ in range(2):
            await sweep.recheck_payments(world.app)
    assert await world.requests("primer") == [f"/payments/{payment_id}"] * 30


async def test_the_recheck_finds_a_refund_whose_webhook_was_lost(world):
    _, unreadable = await world.buy()
    _, payment_id = await world.buy()
    await world.control.add_fault("primer", "garbage", path=unreadable, body="{}", times=None)
    await world.control.refund_payment(payment_id, 300, webhook=False)
    await world.advance(DAY + 60)
    await world.settle()
    assert await world.balance() == 200
    await sweep.recheck_payments(world.app)
    await world.work()
    assert (await world.balance(), await refunds(world)) == (170, [300])
    assert status_of(await world.submit(payment_id=payment_id)) == "COMPLETED"


async def test_refunding_the_payment_of_a_deleted_invoice_leaves_its_excess_in_review(world):
    invoice_id, payment_id = await world.buy()
    [record] = await world.listed("transaction")
    await world.staff(f"/invoices/{invoice_id}/delete")
    await world.poll()
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert (await world.at_chargebee("customer", "user-1"))["excess_payments"] == 1000
    assert (await world.balance(), await world.findings()) == (0, ["invoice_reopened"])

    await world.staff(f"/transactions/{record['id']}/delete_offline_transaction")
    await world.run_saga(payment_id)
    assert (await world.state_of(payment_id), await world.findings()) == ("declined", [])
