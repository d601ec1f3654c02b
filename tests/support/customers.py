"""What staff do to customers in Chargebee, and what must hold afterwards."""

from datetime import UTC, datetime

from paidup.admin import customers as customer_admin
from paidup.reconciliation import repair
from paidup.reports.revenue import monthly_report
from paidup.wallet import history
from tests.support.reconciling import ON_CALL, gaps, reconcile

OLD, NEW, THIRD = "old", "new", "third"
# After this, the event of a move can no longer appear.
SETTLED = 660


async def merge(world, old=OLD, new=NEW, events="none"):
    await world.app.chargebee.create_customer_if_absent(new)
    await world.control.configure(merge_events=events)
    await world.advance(2)
    await world.staff("/customers/merge", {"from_customer_id": old, "to_customer_id": new})
    await world.advance(2)


async def move(world, subscription_id, new=NEW):
    await world.app.chargebee.create_customer_if_absent(new)
    await world.advance(2)
    await world.staff(f"/subscriptions/{subscription_id}/move", {"to_customer_id": new})
    await world.advance(2)


async def delete(world, user_id=OLD):
    await world.advance(2)
    await world.staff(f"/customers/{user_id}/delete")
    await world.advance(2)


async def collect(world, user_id, apply=True):
    report = await repair.repair_user(world.app, user_id, apply=apply, by=ON_CALL)
    assert report.errors == []
    return report


async def reopen(world, user_id=OLD, apply=True):
    return await customer_admin.reopen(world.database, world.clock, user_id, ON_CALL, apply=apply)


async def merge_by_hand(world, old=OLD, new=NEW):
    return await customer_admin.merge(
        world.database, world.app.chargebee, world.clock, old, new, ON_CALL, apply=True
    )


async def balances(world, *user_ids):
    return tuple([await world.balance(user_id) for user_id in user_ids or (OLD, NEW)])


async def assert_sound(world, findings=()):
    """The wallets add up, the month's report ties out, and a reconciliation finds nothing new."""
    assert [sums for sums in await history.sums_after(world.database, "", 100) if not sums.agree] == []
    now = world.clock.now()
    month = await monthly_report(
        world.app.settings, world.clock, datetime(now.year, now.month, 1, tzinfo=UTC)
    )
    assert month.problems == []
    assert [gap for gap in gaps(await reconcile(world)) if gap[0] not in findings] == []
    assert await world.findings() == list(findings)
    assert await world.dead_letters() == []
