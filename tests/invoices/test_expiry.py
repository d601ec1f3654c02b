import pytest

from paidup.wallet.service import expire_credits
from tests.support.books import assert_wallets_add_up
from tests.support.client import refusal
from tests.support.world import DAY


async def price(world, name, credits, expire, **more):
    await world.control.create_price(name, metadata={"credits": credits, "credits_expire": expire}, **more)


async def subscribe(world, parked=False):
    await price(world, "monthly", 50, "period_end")
    subscription_id, invoice_id = await world.checkout(price="monthly", parked=parked)
    await world.pay(invoice_id)
    await world.settle()
    return subscription_id


async def test_a_renewal_never_wipes_bought_credits(world):
    await world.control.create_price("pack", credits=25, item_type="charge")
    await world.pay(await world.invoice(price="pack"))
    await subscribe(world)
    usage = await world.usage()
    assert (usage.balance, usage.next_expiry_credits) == (75, 50)
    assert usage.next_expiry_at == usage.subscription.current_term_end

    await world.spend(10, "from the plan's first")
    await world.advance(31 * DAY + 60)
    [renewal] = await world.listed("invoice", status="payment_due")
    await world.pay(renewal["id"])
    await world.settle()
    assert await world.balance() == 75
    assert (await world.entries())[-2:] == [("expiry", -40), ("grant", 50)]


async def test_credits_that_last_some_days_are_gone_on_time_although_the_job_is_late(world):
    await price(world, "pack", 100, "30", item_type="charge")
    await world.pay(await world.invoice(price="pack"))
    await world.buy()
    await world.advance(30 * DAY - 60)
    assert await world.balance() == 200
    await world.advance(120)
    usage = await world.usage()
    assert (usage.balance, usage.HasField("next_expiry_at"), usage.next_expiry_credits) == (100, False, 0)
    assert len(await world.entries()) == 2

    await expire_credits(world.app)
    assert (await world.entries())[2:] == [("expiry", -100)]
    assert (await refusal(world.spend(101, "key")))[0] == "FAILED_PRECONDITION"


@pytest.mark.parametrize("early_start", ["keep", "redate", "replace", "second_invoice"])
async def test_after_an_early_start_they_expire_with_the_real_term(world, early_start):
    await world.control.configure(early_start=early_start)
    await subscribe(world, parked=True)
    usage = await world.usage()
    assert (usage.balance, usage.next_expiry_at) == (50, usage.subscription.current_term_end)


@pytest.mark.parametrize(("expire", "lasts_days"), [("period_end", 7), (5, 5)])
async def test_credit_from_a_parked_plans_invoice_gives_a_renewal_none_of_its_terms(
    world, expire, lasts_days
):
    await price(world, "weekly", 50, expire, period_unit="week")
    subscription_id, invoice_id = await world.checkout(price="weekly")
    await world.pay(invoice_id)
    await world.settle()
    note = {"type": "refundable", "reason_code": "waiver", "total": 200, "reference_invoice_id": invoice_id}
    await world.staff("/credit_notes", note)
    await world.control.patch("item_price", "weekly", {"metadata": {"credits": 80, "credits_expire": expire}})
    renewal_id = await world.raise_renewal(subscription_id)
    await world.advance(2 * DAY)
    await world.pay(renewal_id, 800)
    await world.settle()
    usage = await world.usage()
    left = usage.next_expiry_at.seconds - world.clock.now().timestamp()
    assert (usage.balance, round(left / DAY)) == (80, lasts_days)


async def test_a_one_off_charge_has_no_period_to_end(world):
    await price(world, "pack", 100, "period_end", item_type="charge")
    await world.pay(await world.invoice(price="pack"))
    await world.work()
    usage = await world.usage()
    assert (usage.balance, usage.HasField("next_expiry_at")) == (100, False)


@pytest.mark.parametrize("malformed", ["soon", 0, -3, 1.5, None, "30 days"])
async def test_a_malformed_expiry_names_its_price_and_fixing_it_releases_the_credits(world, malformed):
    await price(world, "pack", 100, malformed, item_type="charge")
    payment_id = await world.pay(await world.invoice(price="pack"))
    await world.settle()
    [finding] = await world.database.fetch("SELECT * FROM findings")
    assert (finding["subject"], "credits_expire" in finding["evidence"], await world.balance()) == (
        "pack",
        True,
        0,
    )

    await world.control.patch("item_price", "pack", {"metadata": {"credits": 100, "credits_expire": "Never"}})
    await world.settle()
    assert (await world.balance(), await world.findings(), await world.state_of(payment_id)) == (
        100,
        [],
        "completed",
    )


@pytest.mark.parametrize("lasting", [0, 1])
async def test_spend_all_then_refund_then_reverse_then_expire(world, lasting):
    await price(world, "pack", 100, 5, item_type="charge")
    payment_id = await world.pay(await world.invoice(price="pack"))
    await world.work()
    for _ in range(lasting):
        await world.buy()
    spend = await world.spend(100, "key")
    await world.control.refund_payment(payment_id)
    await world.settle()
    await world.call("ReverseSpend", user_id="user-1", entry_id=spend.entry_id)
    await world.advance(6 * DAY)
    assert await world.balance() == 100 * lasting
    await assert_wallets_add_up(world.database)


async def test_a_refund_skips_what_had_expired_unspent(world):
    await price(world, "pack", 100, 5, item_type="charge")
    payment_id = await world.pay(await world.invoice(price="pack"))
    await world.work()
    await world.spend(30, "key")
    await world.advance(6 * DAY)
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert await world.balance() == -30
