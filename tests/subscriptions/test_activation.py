"""Starting parked subscriptions, from the saga and from the watchdog."""

import pytest

from paidup.subscriptions import watchdog
from tests.support.faults import lose_locks_and_keys
from tests.support.world import DAY

EARLY_STARTS = ["keep", "redate", "replace", "second_invoice"]


async def status(world, subscription_id):
    return (await world.at_chargebee("subscription", subscription_id))["status"]


async def balances_ever_committed(world):
    """The balance at the end of each transaction that changed it."""
    rows = await world.database.fetch(
        """SELECT balance_after FROM ledger_entries
           WHERE id IN (SELECT max(id) FROM ledger_entries GROUP BY xmin::text) ORDER BY id"""
    )
    return [row[0] for row in rows]


@pytest.mark.parametrize("early_start", EARLY_STARTS)
@pytest.mark.parametrize("fault", [None, "lost_reply", "lost_request", "error_after_commit"])
async def test_the_balance_is_right_whatever_becomes_of_the_advance_invoice(world, early_start, fault):
    await world.control.configure(early_start=early_start)
    if fault:
        await world.control.add_fault("chargebee", fault, path="update_for_items")
    subscription_id, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id)
    await world.work()
    assert await world.balance() == 100, "credits do not wait for the start"
    await lose_locks_and_keys(world)
    await world.recover(20)
    await world.settle()

    assert await status(world, subscription_id) == "active"
    assert set(await balances_ever_committed(world)) == {100}
    assert await world.state_of(payment_id) == "completed"
    assert await world.recorded() == [(payment_id, 1000)]
    assert await world.findings() == (["second_first_invoice"] if early_start == "second_invoice" else [])
    assert (await world.submit(payment_id=payment_id)).already_processed


@pytest.mark.parametrize("early_start", EARLY_STARTS)
async def test_a_start_made_by_staff_changes_the_balance_in_one_step(world, early_start):
    await world.control.configure(early_start=early_start, announce_invoice_before_credits=True)
    subscription_id, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.poll()
    await world.spend(30, "some")
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", {"start_date": 0})
    await world.poll()
    assert set(await balances_ever_committed(world)) == {100, 70}
    assert await world.balance() == 70


@pytest.mark.parametrize("early_start", EARLY_STARTS)
async def test_a_free_plan_that_starts_early_earns_once(world, early_start):
    await world.control.configure(early_start=early_start)
    await world.control.configure(zero_value_invoices=True)
    await world.control.create_price("free-USD", price=0, credits=100)
    subscription_id, _ = await world.checkout(price="free-USD")
    await world.settle()
    assert await status(world, subscription_id) == "active"
    assert set(await balances_ever_committed(world)) == {100}


async def test_a_second_invoice_that_is_first_seen_hours_after_the_start_is_a_finding(world):
    await world.control.configure(early_start="second_invoice")
    await world.control.add_fault("chargebee", "lost_reply", path="update_for_items")
    await world.pay((await world.checkout())[1])
    await world.work()
    await world.recover(3 * 3600)
    await world.settle()
    assert await world.findings() == ["second_first_invoice"]


async def test_the_second_invoice_s_finding_closes_when_it_is_voided(world):
    await world.control.configure(early_start="second_invoice")
    await world.pay((await world.checkout())[1])
    await world.work()
    [second] = await world.listed("invoice", status="payment_due")
    assert await world.database.fetchval("SELECT subject FROM findings") == second["id"]
    await world.staff(f"/invoices/{second['id']}/void")
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, [])


async def test_a_refund_after_the_advance_invoice_was_replaced_falls_on_its_replacement(world):
    await world.control.configure(early_start="replace")
    payment_id = await world.pay((await world.checkout())[1])
    await world.settle()
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (0, ["return_exceeds_invoice"])


@pytest.mark.parametrize("accepts", ["zero", "now"])
async def test_either_spelling_of_now_starts_it(world, accepts):
    await world.control.configure(start_date_accepts=accepts)
    subscription_id, invoice_id = await world.checkout()
    await world.pay(invoice_id)
    await world.work()
    assert await status(world, subscription_id) == "active"


async def test_a_start_that_is_refused_is_a_finding_and_is_retried_hourly(world):
    await world.control.add_fault("chargebee", "error", path="update_for_items", status=400, times=None)
    subscription_id, invoice_id = await world.checkout()
    await world.pay(invoice_id)
    await world.settle()
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, ["activation_refused"])
    assert len([path for path in await world.requests() if "update_for_items" in path]) == 2

    await world.recover(3601)
    await world.settle()
    assert (await status(world, subscription_id), await world.findings()) == ("active", [])


async def test_the_watchdog_starts_a_subscription_that_was_paid_outside_paidup(world):
    subscription_id, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.poll()
    assert (await world.balance(), await status(world, subscription_id)) == (100, "future")
    await world.settle()
    assert (await world.usage()).subscription.status == "active"


async def unpaid(world):
    return (await world.checkout())[0]


async def starting_next_month(world):
    subscription_id, invoice_id = await world.checkout(parked=False, start_in_days=30)
    await world.pay(invoice_id)
    return subscription_id


async def written_off(world):
    subscription_id, invoice_id = await world.checkout()
    await world.staff(f"/invoices/{invoice_id}/write_off")
    return subscription_id


async def refunded_since_the_last_poll(world):
    subscription_id, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.poll()
    await world.control.configure(drop_events=True)
    await world.refund_in_chargebee(invoice_id, 1000)
    return subscription_id


async def only_a_top_up_paid(world):
    subscription_id, _ = await world.checkout()
    params = {"subscription_id": subscription_id, "item_prices[item_price_id][0]": "topup-USD"}
    top_up = await world.staff(
        "/invoices/create_for_charge_items_and_charges", params | {"auto_collection": "off"}
    )
    await world.pay(top_up["invoice"]["id"])
    return subscription_id


@pytest.mark.parametrize(
    ("arrange", "balance"),
    [
        (unpaid, 0),
        (starting_next_month, 100),
        (written_off, 0),
        (refunded_since_the_last_poll, 0),
        (only_a_top_up_paid, 100),
    ],
)
async def test_what_is_not_both_parked_and_paid_for_is_left_alone(world, arrange, balance):
    subscription_id = await arrange(world)
    await world.settle()
    await watchdog.survey(world.app)
    await world.work()
    assert (await world.balance(), await status(world, subscription_id)) == (balance, "future")


async def test_a_subscription_that_got_stuck_before_the_cut_over_is_started_without_new_credits(
    control, make_world
):
    made = await control.create_subscription("user-1", "pro-USD", parked=True)
    transfer = {"transaction[payment_method]": "bank_transfer"}
    await control.chargebee("POST", f"/invoices/{made['invoice']['id']}/record_payment", transfer)
    await control.configure(early_start="replace")
    await control.advance_clock(2 * DAY)
    world = await make_world()
    await watchdog.survey(world.app)
    await world.settle()
    usage = await world.usage()
    assert (usage.subscription.status, usage.balance) == ("active", 0)


async def test_a_free_plan_started_early_earns_every_month(world):
    await world.control.configure(zero_value_invoices=True)
    await world.control.create_price("free-USD", price=0, credits=100)
    subscription_id, _ = await world.checkout(price="free-USD")
    await world.settle()
    assert (await world.at_chargebee("subscription", subscription_id))["status"] == "active"
    for _ in range(14):
        await world.advance(31 * DAY)
        await world.settle()
    assert (await world.balance(), len(await world.listed("invoice"))) == (1500, 15)
