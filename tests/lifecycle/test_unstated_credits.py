"""Money that is paid for a price whose metadata states no credits."""

import json

import pytest

from paidup.admin import findings as finding_admin
from paidup.reconciliation import repair
from paidup.reconciliation import service as reconciliation
from tests.support.reconciling import ON_CALL, gaps, reconcile
from tests.support.world import DAY


async def sell(world, metadata, users=("ann", "bob")):
    await world.control.create_price("pack", item_type="charge", credits=None, metadata=metadata)
    paid = [await world.pay(await world.invoice(user, "pack"), user_id=user) for user in users]
    await world.settle()
    return paid


async def fix(world, metadata):
    await world.staff("/item_prices/pack", {"metadata": json.dumps(metadata)})
    await world.settle()


async def balances(world):
    return [await world.balance(user) for user in ("ann", "bob")]


@pytest.mark.parametrize("metadata", [{"credit": 150}, None])
async def test_it_is_one_finding_that_lists_the_customers(world, metadata):
    await sell(world, metadata)
    [row] = await world.database.fetch("SELECT * FROM findings WHERE state = 'open'")
    assert (row["kind"], row["subject"], row["amount"]) == ("unpriced_item", "pack", 2000)
    assert json.loads(row["evidence"])["customers"] == ["ann", "bob"]
    assert gaps(await reconcile(world), "kind", "state") == [("unpriced_item", "needs_a_person")]


async def test_zero_can_be_meant_from_the_start(world):
    await sell(world, {"credits": 0})
    assert (await world.findings(), (await reconcile(world)).gaps) == ([], [])


async def test_saying_zero_later_closes_the_finding(world):
    paid = await sell(world, None)
    await fix(world, {"credits": 0})
    await world.settle()
    assert (await world.findings(), await world.state_of(paid[0])) == ([], "completed")


async def test_a_fixed_catalog_grants_nothing_unasked(world):
    paid = await sell(world, {"credit": 150})
    await fix(world, {"credits": 150})
    await world.advance(3600)
    await world.control.refund_payment(paid[0], 100)
    await world.settle()
    await reconciliation.run_daily(world.app)
    assert (await balances(world), await world.findings()) == ([0, 0], ["unpriced_item"])


async def test_a_previewed_repair_grants_lots_that_a_refund_takes_back(world):
    paid = await sell(world, {"credit": 150})
    await world.advance(60 * DAY)
    await fix(world, {"credits": 150, "credits_expire": 30})
    preview = await repair.repair_user(world.app, "ann", apply=False)
    assert (preview.balance_after, await balances(world)) == (150, [0, 0])
    await repair.repair_user(world.app, "ann", apply=True)
    assert (await balances(world), await world.findings()) == ([150, 0], ["unpriced_item"])

    assert gaps(await reconcile(world), "kind", "credits") == [("credits_differ", 150)]
    assert not any(gap.remains for gap in (await reconcile(world, apply=True)).gaps)
    await world.control.refund_payment(paid[1], 400)
    await world.settle()
    assert (await balances(world), await world.findings()) == ([150, 90], [])


async def test_one_run_repairs_everyone(world):
    await sell(world, None)
    await fix(world, {"credits": 150})
    assert not any(gap.remains for gap in (await reconcile(world, apply=True)).gaps)
    assert await balances(world) == [150, 150]


async def test_dismissing_the_finding_says_that_they_were_made_good_by_hand(world):
    await sell(world, None)
    await fix(world, {"credits": 150})
    finding_id = await world.database.fetchval("SELECT id FROM findings")
    await finding_admin.close(world.database, [finding_id], "dismissed", ON_CALL, world.clock.now())
    await reconcile(world, apply=True)
    assert (await balances(world), await world.findings()) == ([0, 0], [])
