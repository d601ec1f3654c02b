"""PAIDUP_PAID_STATUS=settling: granting before the money has arrived, and undoing it if it never does."""

import asyncio

import pytest

from paidup.payments import saga
from paidup.reconciliation import repair
from tests.support.client import status_of
from tests.support.faults import lose_locks_and_keys
from tests.support.waiting import eventually
from tests.support.world import DAY


@pytest.fixture
async def world(make_world):
    return await make_world(paid_status="settling")


async def assert_undone(world, invoice_id):
    assert (await world.balance(), await world.recorded(), await world.dead_letters()) == (0, [], [])
    assert (await world.at_chargebee("invoice", invoice_id))["amount_due"] == 1000
    assert (await world.at_chargebee("customer", "user-1"))["excess_payments"] == 0


async def settling(world, invoice_id):
    payment_id = await world.pay(invoice_id, status="SETTLING")
    await world.work()
    assert await world.balance() == 100
    return payment_id


async def test_by_default_settling_grants_nothing(make_world):
    world = await make_world()
    answer = await world.submit(payment_id=await world.pay(await world.invoice(), status="SETTLING"))
    assert (status_of(answer), answer.usage.balance) == ("PENDING", 0)


async def test_settling_grants_and_settled_adds_nothing(world):
    payment_id = await settling(world, await world.invoice())
    assert status_of(await world.submit(payment_id=payment_id)) == "COMPLETED"
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.settle()
    assert (await world.entries(), await world.recorded()) == ([("grant", 100)], [(payment_id, 1000)])


@pytest.mark.parametrize("status", ["FAILED", "DECLINED", "CANCELLED"])
async def test_a_failure_undoes_it_even_with_no_webhook_and_the_invoice_can_be_paid_again(world, status):
    invoice_id = await world.invoice()
    payment_id = await settling(world, invoice_id)
    await world.control.set_payment_status(payment_id, status, webhook=False)
    await world.advance(60)
    await world.settle()
    await assert_undone(world, invoice_id)
    answer = await world.submit(payment_id=payment_id)
    assert (status_of(answer), answer.reason, await world.findings()) == ("DECLINED", status.lower(), [])

    second = await settling(world, invoice_id)
    await world.control.send_webhook(payment_id)
    await world.settle()
    assert (await world.balance(), await world.recorded()) == (100, [(second, 1000)])


@pytest.mark.parametrize("path", ["remove_payment", "delete_offline_transaction"])
@pytest.mark.parametrize("fault", ["lost_reply", "lost_request", "error_after_commit", "error"])
async def test_a_failed_write_still_leaves_no_excess_payment(world, path, fault):
    invoice_id = await world.invoice()
    payment_id = await settling(world, invoice_id)
    await world.control.add_fault("chargebee", fault, path=path)
    await world.control.set_payment_status(payment_id, "FAILED")
    await world.work()
    assert await world.balance() == 0
    await lose_locks_and_keys(world)
    await world.recover()
    await world.settle()
    await assert_undone(world, invoice_id)
    assert await world.findings() == []


async def test_an_invoice_that_the_excess_settles_meanwhile_is_reopened_too(world):
    invoice_id = await world.invoice()
    payment_id = await settling(world, invoice_id)
    await world.control.add_fault("chargebee", "error", path="delete_offline_transaction", status=503)
    await world.control.set_payment_status(payment_id, "FAILED")
    await world.work()
    later = await world.invoice()
    assert (await world.at_chargebee("invoice", later))["status"] == "paid"
    await world.recover()
    await world.settle()
    await assert_undone(world, later)


async def test_a_failure_while_our_record_is_on_its_way_is_undone_once_that_lands(world):
    await world.control.add_fault("chargebee", "hold", path="record_payment")
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, status="SETTLING", webhook=False)
    worker = asyncio.create_task(saga.advance(world.app, await saga.fetch(world.app, payment_id)))
    await eventually(lambda: world.requests(method="POST"))
    worker.cancel()
    await asyncio.wait([worker])
    await world.control.set_payment_status(payment_id, "FAILED")
    await world.work()
    await world.control.release_holds()
    await eventually(world.recorded)
    await world.recover()
    await world.settle()
    await assert_undone(world, invoice_id)


async def test_a_subscription_that_was_started_is_a_finding_until_it_is_paid(world):
    _, invoice_id = await world.checkout()
    await world.control.set_payment_status(await settling(world, invoice_id), "FAILED")
    await world.settle()
    await assert_undone(world, invoice_id)
    assert await world.findings() == ["started_unpaid"]
    await settling(world, invoice_id)
    await world.settle()
    assert await world.findings() == []


async def test_where_chargebee_will_not_let_go_the_credits_still_come_back(world):
    await world.control.configure(early_start="replace")
    await world.control.set_payment_status(await settling(world, (await world.checkout())[1]), "FAILED")
    await world.settle()
    assert await world.balance() == 0
    assert "undo_refused" in await world.findings()


async def test_one_that_is_still_settling_after_14_days_is_a_finding(world):
    payment_id = await settling(world, await world.invoice())
    await world.advance(14 * DAY + 60)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, ["unsettled_payment"])
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.settle()
    assert await world.findings() == []


async def test_recovery_undoes_it_while_the_service_is_down(world):
    invoice_id = await world.invoice()
    await world.control.set_payment_status(await settling(world, invoice_id), "FAILED", webhook=False)
    report = await repair.repair_user(world.app, "user-1", apply=True)
    assert [step.action for step in report.steps] == ["advance_payment", "take_back_credits", "undo_payment"]
    await assert_undone(world, invoice_id)
    assert (await repair.repair_user(world.app, "user-1", apply=True)).steps == []
