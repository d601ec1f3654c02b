"""The provider requests that docs/cards.md gives for each flow."""

import re
from pathlib import Path

from tests.support.cards import add_card, buy_with_card, cards, choose, remove, set_top_up


async def test_each_flow_costs_what_the_manual_says(world):
    manual = (Path(__file__).parents[2] / "docs" / "cards.md").read_text()
    stated = [(int(a), int(b)) for a, b in re.findall(r"\| (\d+) \| (\d+) \|$", manual, re.MULTILINE)]

    async def cost(flow):
        await world.control.clear_requests()
        await flow
        await world.work()
        await world.recover(10)
        return len(await world.requests()), len(await world.requests("primer"))

    first, second = await add_card(world), await add_card(world)
    await buy_with_card(world, "mirrors the catalog")
    await world.recover(10)
    choosing, removing = await cost(choose(world, second.id)), await cost(remove(world, first.id))
    assert choosing == removing
    assert stated == [
        await cost(cards(world)),
        await cost(add_card(world)),
        choosing,
        await cost(buy_with_card(world)),
        await cost(set_top_up(world)),
        await cost(world.spend(160, "key")),
    ]
    assert await world.balance() == 140
