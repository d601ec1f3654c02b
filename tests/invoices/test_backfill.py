import asyncio

import pytest

from paidup.invoices import backfill
from paidup.providers.errors import ProviderError
from paidup.reconciliation import repair
from tests.support.world import DAY


async def mirrored(world, table="invoices"):
    return await world.database.fetchval(f"SELECT count(*) FROM {table}")


async def test_an_interrupted_backfill_carries_on_and_misses_no_row(control, make_world):
    for count in (150, 200):
        purchases = await control.create_purchases("topup-USD", count, 50)
        await control.advance_clock(60)
    for purchase in purchases[:3]:
        await control.patch("invoice", purchase["invoice_id"], {"updated_at": None})
    world = await make_world()

    def kill_after_two_pages(name, rows):
        if (name, rows) == ("invoices", 200):
            raise asyncio.CancelledError

    with pytest.raises(asyncio.CancelledError):
        await backfill.run(world.app, kill_after_two_pages)
    assert [state.state for state in await backfill.states(world.app)] == [
        *["copied"] * 3,
        "begun",
        "waiting",
    ]

    copied = await backfill.run(world.app)
    assert (copied.counts["invoices"], "items" in copied.counts, await mirrored(world)) == (200, False, 350)
    assert await mirrored(world, "ledger_entries") == 0


async def test_it_grants_only_what_the_old_system_did_not(control, make_world):
    old, reentered = await control.create_purchases("topup-USD", 2, 1)
    await control.advance_clock(3600)
    world = await make_world()
    await world.advance(60)
    await world.pay_by_transfer(await world.invoice())
    for _ in range(2):
        await backfill.run(world.app)
        assert await world.balance() == 100

    await world.remove_payment(reentered["invoice_id"])
    await world.pay_by_transfer(reentered["invoice_id"])
    await control.refund_payment(old["payment_id"], 300)
    await world.settle()
    assert await world.balance() == 70


async def test_an_invoice_that_was_deleted_before_the_cut_over_takes_nothing_back(control, make_world):
    [old] = await control.create_purchases("topup-USD", 1, 1)
    await control.patch("invoice", old["invoice_id"], {"deleted": True})
    await control.advance_clock(3600)
    world = await make_world()
    await backfill.run(world.app)
    await repair.repair_user(world.app, "user-1", apply=True)
    assert await world.entries() == []


async def test_a_bad_row_is_named_and_the_rest_is_copied(world):
    bad, _ = await world.invoice(), await world.invoice()
    await world.control.patch("invoice", bad, {"total": None})
    [problem] = (await backfill.run(world.app)).problems
    assert (bad in problem, await mirrored(world)) == (True, 1)


async def test_it_keeps_within_half_of_the_budget(control, make_world, monkeypatch):
    monkeypatch.setattr("paidup.invoices.backfill._BUDGET_PATIENCE_SECONDS", 0)
    await control.create_purchases("topup-USD", 800, 10, recorded=False)
    world = await make_world(chargebee_requests_per_minute=20)
    with pytest.raises(ProviderError, match="budget"):
        await backfill.run(world.app)
    assert len(await world.requests()) == 10


async def test_a_cursor_behind_chargebee_s_events_recovers_from_the_lists(world):
    refunded, _ = await world.buy()
    await world.poll()
    await world.advance(60)
    await world.pay_by_transfer(await world.invoice(quantity=2))
    await world.refund_in_chargebee(refunded, 500)
    await world.advance(100 * DAY)

    await world.read_events()
    assert (await world.findings(), await world.balance()) == (["events_expired"], 100)
    await world.work()
    await world.poll()
    assert (await world.findings(), await world.balance()) == ([], 250)


async def test_a_resumed_backfill_still_names_what_it_left_out(control, make_world):
    purchases = await control.create_purchases("topup-USD", 3, 1)
    await control.patch("invoice", purchases[0]["invoice_id"], {"total": None})
    await control.advance_clock(3600)
    world = await make_world()

    for stop_at in ("invoices", "credit_notes"):

        def stop(name, rows, stop_at=stop_at):
            if name == stop_at:
                raise asyncio.CancelledError

        with pytest.raises(asyncio.CancelledError):
            await backfill.run(world.app, stop)
    [problem] = (await backfill.run(world.app)).problems
    assert purchases[0]["invoice_id"] in problem


async def test_expired_events_stay_a_finding_while_a_row_is_left_out(world):
    invoice_id = await world.invoice()
    await world.poll()
    await world.control.patch("invoice", invoice_id, {"total": None}, event=False)
    await world.advance(100 * DAY)
    await world.poll()
    assert await world.findings() == ["events_expired"]

    await world.control.patch("invoice", invoice_id, {"total": 1000})
    assert ((await backfill.run(world.app)).problems, await world.findings()) == ([], [])
