"""A card that came with a merge, which Primer keeps under the emptied customer's id."""

import pytest

from tests.support import customers
from tests.support.cards import add_card, buy_with_card, set_top_up, top_up_state
from tests.support.client import status_of
from tests.support.customers import NEW, OLD


@pytest.fixture
async def merged(world):
    await world.buy(OLD)
    await add_card(world, OLD)
    await customers.merge(world)
    await customers.collect(world, OLD)
    await world.advance(60)
    return world


async def test_it_pays_the_survivors_checkout(merged):
    assert status_of(await buy_with_card(merged, user_id=NEW)) == "COMPLETED"
    assert (await merged.balance(NEW), await merged.findings()) == (200, [])


async def test_it_tops_up_again_after_a_payment_that_was_slow_to_be_recorded(merged):
    await merged.control.add_fault("chargebee", "error", path="record_payment", status=503, times=None)
    await set_top_up(merged, NEW, threshold=250)
    await merged.work()
    await merged.recover(600)
    assert (await merged.balance(NEW), await top_up_state(merged, NEW)) == (300, ("on", ""))
