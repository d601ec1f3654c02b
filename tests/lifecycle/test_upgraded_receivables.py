"""Invoices that schema 0005's release passed over are looked at again, and charged only once approved."""

import pytest

from paidup.dunning import repository as renewal_repository
from paidup.infra.migrations import shipped
from tests.support.renewing import Subscriber
from tests.support.world import DAY


async def trial_end(world):
    await world.control.save_method("user-1")
    await world.control.create_subscription("user-1", "pro-USD", parked=False, trial_days=14)
    await world.advance(14 * DAY + 5)


async def first_day_upgrade(world):
    await world.change_plan(await world.subscribe(), "max-USD")
    return "closed", "not_a_renewal"


async def last_cycle(world):
    await world.control.create_price("two-USD", price=1000, credits=100, billing_cycles=2)
    await world.raise_renewal(await world.subscribe(price="two-USD"))
    return "stopped", "non_renewing"


async def upgrade(database, invoice_id, standing):
    """Puts the tables as that release left them, and runs the migration's statements that change rows."""
    await database.execute(
        """UPDATE subscriptions SET cycles = NULL, snapshot = (snapshot::jsonb
               - 'trial_end' - 'remaining_billing_cycles' - 'cancel_schedule_created_at')::json"""
    )
    if standing:
        await database.execute(
            """INSERT INTO renewals (invoice_id, user_id, subscription_id, status, reason, amount, currency,
                   due_at, decline_reason, invoice_revision, subscription_version, looked_at)
               SELECT invoices.id, invoices.user_id, subscriptions.id, $2, $3, 1000, 'USD',
                   now(), '', revision, subscriptions.version, now() + interval '1 year'
               FROM invoices, subscriptions WHERE invoices.id = $1""",
            invoice_id,
            *standing,
        )
    [migration] = [it for it in shipped() if it.name.removesuffix(".sql").endswith("_receivables")]
    await database.execute(migration.sql[migration.sql.index("UPDATE renewals") :])


@pytest.mark.parametrize("story", [trial_end, first_day_upgrade, last_cycle])
async def test_it_is_overdue_and_waits_for_approval(make_world, story):
    world = await make_world(renewals=True)
    await world.collect(after=2)
    await world.advance(2)
    standing = await story(world)
    await world.poll()
    [invoice] = await world.listed("invoice", status="payment_due")
    await upgrade(world.database, invoice["id"], standing)
    subscriber = Subscriber(world, invoice["subscription_id"], invoice["id"])
    await world.collect(after=60)
    assert (await subscriber.standing(), await subscriber.charges()) == (
        ("needs_approval", "before_upgrade"),
        [],
    )
    assert (await subscriber.overdue()).amount == invoice["amount_due"]
    await renewal_repository.approve(world.database, invoice["id"], world.clock.now())
    await world.work()
    assert await subscriber.charges() == ["SETTLED"]
