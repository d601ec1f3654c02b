"""Read-only after the cut-over, the gaps' credits add up to what each user is owed."""

import pytest

from tests.support.reconciling import reconcile
from tests.support.world import DAY


async def owed(world, **request):
    return sum(gap.credits for gap in (await reconcile(world, **request)).gaps)


async def resume(world):
    await world.app.prepare()
    await world.settle()


@pytest.mark.parametrize("paid", ["at Primer", "by transfer"])
@pytest.mark.parametrize(
    ("first", "second", "price"), [("max-USD", "pro-USD", 3000), ("pro-USD", "max-USD", 1000)]
)
async def test_a_plan_change_counts_once(world, make_world, first, second, price, paid):
    subscription_id, invoice_id = await world.checkout(price=first, parked=False)
    await world.pay(invoice_id, price)
    await world.settle()
    await world.advance_through_term(subscription_id, 0.5)
    frozen = await make_world(read_only=True)
    before = await frozen.balance()
    await frozen.change_plan(subscription_id, second)
    for invoice in await frozen.listed("invoice", status="payment_due") if paid == "by transfer" else ():
        await frozen.pay_by_transfer(invoice["id"])
    await frozen.pay_what_is_due()
    listed = await owed(frozen, deep=True)
    await resume(world)
    assert listed == await world.balance() - before != 0


@pytest.mark.parametrize("job_has_run", [True, False])
async def test_a_refund_of_a_payment_from_before_the_window_counts(world, make_world, job_has_run):
    _, payment_id = await world.buy()
    await world.settle()
    await world.advance(31 * DAY)
    frozen = await make_world(read_only=True)
    await frozen.control.refund_payment(payment_id)
    await (frozen.settle() if job_has_run else frozen.control.flush_webhooks())
    assert (await owed(frozen, deep=True), await owed(frozen), await owed(frozen, user_id="user-1")) == (
        -100,
    ) * 3


async def test_a_refund_of_one_of_the_old_system_s_payments_counts(control, make_world):
    [old] = await control.create_purchases("topup-USD", 1, 1)
    await control.advance_clock(31 * DAY)
    world = await make_world()
    await world.advance(60)
    frozen = await make_world(read_only=True)
    await control.refund_payment(old["payment_id"])
    await frozen.settle()
    assert await owed(frozen) == -100


async def test_a_dispute_that_was_won_counts(world, make_world):
    _, payment_id = await world.buy()
    await world.control.send_dispute(payment_id, dispute_id="d1", status="OPEN")
    await world.settle()
    assert await world.balance() == 0
    frozen = await make_world(read_only=True)
    await frozen.advance(60)
    await frozen.control.send_dispute(payment_id, dispute_id="d1", status="WON")
    await frozen.settle()
    listed = await owed(frozen, deep=True)
    await world.advance(60)
    await resume(world)
    assert (listed, await world.balance()) == (100, 100)
