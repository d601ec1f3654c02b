"""What a frontend does to a customer's wallet."""

import asyncio

from tests.simulation.auditing.journal import HOLD
from tests.support.world import DAY


async def spend(customer):
    key, credits = f"key-{len(customer.history)}", customer.chance.choice([1, 30, 100, 250, 700])
    allow_debt = customer.chance.random() < 0.2
    customer.spend_keys.append(key)
    for _ in range(customer.chance.choice([1, 1, 2])):
        outcome = await customer.site.journal.spend(
            customer.site.frontend, customer.user_id, credits, key, allow_debt
        )
        customer.note(f"spends {credits} as {key}, allow_debt={allow_debt}: {outcome}")


async def reverse_a_spend(customer):
    if customer.spend_keys:
        key = customer.chance.choice(customer.spend_keys)
        outcome = await customer.site.journal.reverse(customer.site.frontend, customer.user_id, key)
        customer.note(f"reverses {key}: {outcome}")


async def get_part_of_a_spend_back(customer):
    journal, key = customer.site.journal, f"key-{len(customer.history)}"
    parts = [customer.chance.randint(1, 40) for _ in range(customer.chance.randint(1, 2))]
    await journal.spend(customer.site.frontend, customer.user_id, 90, key, customer.chance.random() < 0.3)
    for number, credits in [*enumerate(parts), (0, parts[0])]:
        outcome = await journal.reverse_part(
            customer.site.frontend, customer.user_id, key, credits, str(number)
        )
        customer.note(f"reverses {credits} of {key}, a spend of 90: {outcome}")


async def hold(customer):
    """The work ends at once, or rounds later, or never. Sometimes a capture and a release race."""
    site, chance, user_id, key = (
        customer.site,
        customer.chance,
        customer.user_id,
        f"key-{len(customer.history)}",
    )
    credits, seconds = chance.choice([1, 30, 100, 250]), chance.choice([60, 3600, 2 * DAY, 7 * DAY, 7 * DAY])
    cost, wait = chance.choice([credits, chance.randint(1, credits)]), chance.choice([0, 1, 600, DAY])
    ends = chance.choice([[], *[["capture"]] * 3, ["release"], ["capture"] * 2, ["capture", "release"]])
    chance.shuffle(ends)
    for _ in range(chance.choice([1, 1, 2])):
        outcome = await site.journal.hold(site.frontend, user_id, credits, key, seconds)
        customer.note(f"holds {credits} for {seconds} s as {key}: {outcome}")

    async def end(how):
        if how == "capture":
            outcome = await site.journal.capture(site.frontend, user_id, key, cost)
        else:
            outcome = await site.journal.release(site.frontend, user_id, key)
        customer.note(f"asks to {how} {key}, which cost {cost}: {outcome}")

    async def finish():
        if site.journal.requests[user_id, HOLD, key].entry_id:
            await asyncio.gather(*map(end, ends))

    if wait:
        customer.later(wait, finish)
    else:
        await finish()


async def get_goodwill(customer):
    key, credits = f"key-{len(customer.history)}", customer.chance.randint(1, 50)
    outcome = await customer.site.journal.grant(customer.site.frontend, customer.user_id, credits, key)
    customer.note(f"is granted {credits} as {key}: {outcome}")


DEEDS = {
    spend: 7,
    hold: 4.5,
    get_part_of_a_spend_back: 0.5,
    reverse_a_spend: 1.5,
    get_goodwill: 0.7,
}
