import pytest

from paidup.reconciliation import repair
from tests.support.faults import refuse
from tests.support.reconciling import everything_stored, gaps, provider_writes, reconcile


async def unrecorded(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id, webhook=False)
    return invoice_id


async def unrecorded_twice(world):
    invoice_id = await unrecorded(world)
    await world.pay(invoice_id, webhook=False)
    return invoice_id


async def parked(world):
    subscription_id, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.read_events()
    return subscription_id


async def refunded(world):
    invoice_id, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, webhook=False)
    return invoice_id


async def test_a_refused_start_is_not_called_repaired(world):
    subscription_id = await parked(world)
    await refuse(world, "update_for_items")
    result = await reconcile(world, apply=True)
    assert (await world.at_chargebee("subscription", subscription_id))["status"] == "future"
    assert [state for kind, state in gaps(result, "kind", "state") if kind == "still_parked"] == [
        "needs_a_person"
    ]


@pytest.mark.parametrize(
    ("plant", "path"),
    [
        (unrecorded, "record_payment"),
        (unrecorded_twice, "record_payment"),
        (parked, "update_for_items"),
        (refunded, "record_refund"),
    ],
)
async def test_only_a_replay_tries_a_refusal_again(world, plant, path):
    its_id = await plant(world)
    await refuse(world, path)
    await reconcile(world, deep=True, apply=True)
    await world.control.clear_requests()
    before = await everything_stored(world)
    assert any(gap.remains for gap in (await reconcile(world, deep=True, apply=True)).gaps)
    assert (await everything_stored(world), await provider_writes(world)) == (before, [])

    await world.control.clear_faults()
    await repair.replay(world.app, its_id, apply=True)
    assert set(await world.findings()) <= {"duplicate_payment"}


async def test_a_repair_that_chargebee_refuses_is_not_called_repaired(world):
    await world.pay(await world.invoice(), webhook=False)
    await refuse(world, "record_payment")
    assert gaps(await reconcile(world, apply=True)) == [
        ("not_recorded", "needs_a_person", 1000),
        ("recording_refused", "needs_a_person", 0),
    ]
