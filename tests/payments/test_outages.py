"""Long faults and impatient callers: nothing is given up on, and the budget is not eaten."""

import pytest

from paidup.payments import sweep
from tests.support.client import status_of
from tests.support.faults import refuse


async def test_a_short_write_fault_with_a_polling_frontend_still_ends_in_credits(world):
    await world.control.add_fault("chargebee", "error", path="record_payment", status=500, times=None)
    payment_id = await world.pay(await world.invoice())
    await world.work()
    for _ in range(25):
        await world.submit(payment_id=payment_id)
        await world.advance(1.5)
        await world.work()
    assert await world.dead_letters() == []
    await world.recover()
    assert await world.balance() == 100


async def test_a_long_write_outage_drains_by_itself(world):
    await world.control.add_fault("chargebee", "error", path="record_payment", status=500, times=None)
    payment_id = await world.pay(await world.invoice())
    for _ in range(21):
        await world.work()
        await world.advance(301)
    assert await world.dead_letters() == [("advance_payment", payment_id, "max_retries_exceeded")]
    await world.recover(3600)
    await world.settle()
    assert (await world.balance(), await world.dead_letters()) == (100, [])


async def test_read_only_maintenance_does_not_eat_the_budget(world):
    body = '{"api_error_code": "site_read_only_mode", "message": "maintenance"}'
    await world.control.add_fault("chargebee", "error", method="POST", status=503, body=body, times=None)
    await world.pay(await world.invoice())
    for _ in range(120):
        await world.work()
        await world.advance(0.5)
    assert await world.requests(method="POST")
    assert len(await world.requests()) <= 20
    await world.recover()
    assert await world.balance() == 100


async def test_polling_an_unpaid_invoice_costs_one_request_a_call(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id, status="PENDING")
    for _ in range(5):
        assert status_of(await world.submit(invoice_id=invoice_id)) == "PENDING"
        await world.advance(2)
        await world.work()
    assert len(await world.requests()) == 5


async def test_pollers_do_not_starve_a_settled_payment(make_world):
    world = await make_world(chargebee_requests_per_minute=30)
    invoices = [await world.invoice(f"waiting-{n}") for n in range(3)]
    for _ in range(10):
        for n, invoice_id in enumerate(invoices):
            assert status_of(await world.submit(f"waiting-{n}", invoice_id=invoice_id)) == "PENDING"
        await world.advance(2)
        await world.work()
    await world.buy()
    assert await world.balance() == 100


async def test_a_refusal_after_a_lost_request_becomes_a_finding(world):
    await world.control.add_fault("chargebee", "lost_request", path="record_payment")
    await refuse(world, "record_payment")
    await world.pay(await world.invoice())
    for _ in range(22):
        await world.work()
        await world.advance(301)
    assert await world.findings() == ["recording_refused"]


async def test_a_missing_item_costs_the_watchdog_one_request_for_all_its_invoices(world):
    await world.control.patch("item_price", "topup-USD", {"metadata": None, "item_id": "gone"})
    for _ in range(5):
        await world.buy()
    await world.settle()
    await world.control.clear_requests()
    await sweep.run_watchdog(world.app)
    await world.work()
    assert await world.requests() == ["/items/gone"]


async def test_a_start_that_keeps_failing_backs_off(world):
    await world.control.add_fault("chargebee", "error", path="update_for_items", status=500, times=None)
    _, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.settle()
    await world.control.clear_requests()
    for _ in range(30):
        await world.advance(61)
        await sweep.run_watchdog(world.app)
        await world.work()
    assert 0 < len(await world.requests(method="POST")) <= 16


@pytest.mark.parametrize("provider", ["chargebee", "primer"])
@pytest.mark.parametrize("body", ["", "<html>", '{"invoice": {"id": "1", "sta'])
async def test_a_spell_of_answers_that_are_not_json_needs_no_operator(world, provider, body):
    await world.control.add_fault(provider, "garbage", body=body, times=None)
    await world.buy()
    assert (await world.balance(), await world.dead_letters()) == (0, [])
    await world.recover()
    assert await world.balance() == 100


@pytest.mark.parametrize("provider", ["chargebee", "primer"])
@pytest.mark.parametrize("status", [500, 503, 401])
async def test_a_long_outage_makes_no_dead_letter_and_the_backlog_drains(world, provider, status):
    await world.control.add_fault(provider, "error", status=status, times=None)
    for _ in range(3):
        await world.pay(await world.invoice())
    for _ in range(25):
        await world.advance(400)
        await world.work()
    usage = await world.usage()
    assert (usage.balance, usage.pending_payments) == (0, 3)

    await world.recover(400)
    assert (await world.balance(), await world.dead_letters()) == (300, [])
