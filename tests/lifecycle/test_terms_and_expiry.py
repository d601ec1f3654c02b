"""Upgrades that are not paid, terms that move, late payments, monthly grants and deleted subscriptions."""

import random
from datetime import UTC, datetime

import pytest

from paidup.invoices import backfill
from paidup.invoices import jobs as invoice_jobs
from paidup.reconciliation import repair
from tests.support import months
from tests.support.books import assert_wallets_add_up
from tests.support.reconciling import reconcile
from tests.support.world import DAY

EXPIRING = {"credits": 100, "credits_expire": "period_end"}


async def subscribed(world, metadata=EXPIRING, price=1000, **more):
    await world.control.create_price("plan", price=price, metadata=metadata, **more)
    subscription_id, invoice_id = await world.checkout(price="plan", parked=False)
    payment_id = await world.pay(invoice_id, price)
    await world.settle()
    return subscription_id, payment_id


async def balance_after(world, days):
    await world.advance(days * DAY)
    await world.settle()
    await invoice_jobs.grant_scheduled(world.app)
    return await world.balance()


async def move_term_end(world, subscription_id, days):
    end = (await world.at_chargebee("subscription", subscription_id))["current_term_end"] + days * DAY
    await world.staff(f"/subscriptions/{subscription_id}/change_term_end", {"term_ends_at": end})
    return end


@pytest.mark.parametrize("ending", ["paid", "written off", "refunded"])
async def test_an_unpaid_upgrade_changes_nothing(world, ending):
    subscription_id, payment_id = await subscribed(world, {"credits": 100})
    await world.spend(60, "spend")
    await world.advance_through_term(subscription_id, 0.105)
    upgrade = (await world.change_plan(subscription_id, "max-USD"))["invoice"]
    await world.pay(upgrade["id"], upgrade["amount_due"], status="DECLINED")
    await world.settle()
    assert await world.entries() == [("grant", 100), ("spend", -60)]
    assert (await reconcile(world)).gaps == []

    if ending == "refunded":
        await world.control.refund_payment(payment_id)
        await world.settle()
        assert await world.balance() == -60
        return
    await (
        world.pay_what_is_due() if ending == "paid" else world.staff(f"/invoices/{upgrade['id']}/write_off")
    )
    await world.settle()
    assert await world.balance() == {"paid": 10 + 268 - 60, "written off": 10 + 89 - 60}[ending]
    lowest = await world.database.fetchval("SELECT min(balance_after) FROM ledger_entries")
    assert lowest >= min(40, await world.balance())


async def test_credits_last_until_the_end_of_an_extended_term(world):
    subscription_id, _ = await subscribed(world)
    end = await move_term_end(world, subscription_id, 10)
    assert await balance_after(world, 0) == 100
    assert (await world.usage()).next_expiry_at.seconds == end
    assert (await balance_after(world, 35), await balance_after(world, 10)) == (100, 0)


async def test_an_extension_that_is_heard_late_brings_expired_credits_back(world):
    subscription_id, _ = await subscribed(world)
    await world.spend(30, "spend")
    await move_term_end(world, subscription_id, 10)
    await world.advance(33 * DAY)
    assert await world.balance() == 0
    assert await balance_after(world, 0) == 70
    await assert_wallets_add_up(world.database)


async def test_the_last_month_s_credits_last_as_long_as_an_extended_term(world):
    subscription_id, _ = await subscribed(world, EXPIRING | {"credits_interval": "month"}, period=2)
    await move_term_end(world, subscription_id, 10)
    assert [await balance_after(world, days) for days in (0, 35, 30, 10)] == [100, 100, 100, 0]


async def test_a_shortened_term_ends_its_credits_as_the_next_begins(world):
    subscription_id, _ = await subscribed(world)
    await move_term_end(world, subscription_id, -10)
    await world.settle()
    await world.advance(22 * DAY)
    await world.pay_what_is_due()
    assert await world.balance() == 100


@pytest.mark.parametrize("days_late", [20, 45])
async def test_credits_that_are_paid_for_late_live_a_full_period(world, days_late):
    await world.control.create_price("plan", metadata=EXPIRING)
    _, invoice_id = await world.checkout(price="plan", parked=False)
    await world.advance(days_late * DAY)
    await world.pay(invoice_id)
    assert [await balance_after(world, days) for days in (0, 27, 5)] == [100, 100, 0]


async def test_so_do_those_of_an_invoice_that_is_reopened_and_paid_again(world):
    await subscribed(world)
    await world.remove_payment("1")
    assert await balance_after(world, 45) == 0
    await world.pay("1")
    assert await balance_after(world, 0) == 100


@pytest.mark.parametrize("was_paid_before", [False, True])
async def test_so_do_those_of_an_advance_invoice_whose_subscription_started_early(world, was_paid_before):
    await world.control.create_price("plan", metadata=EXPIRING)
    subscription_id, invoice_id = await world.checkout(price="plan", parked=True)
    if was_paid_before:
        await world.pay(invoice_id)
        await world.settle()
        await world.remove_payment(invoice_id)
    else:
        await world.staff(f"/subscriptions/{subscription_id}/update_for_items", {"start_date": 0})
    assert await balance_after(world, 45) == 0
    await world.pay(invoice_id)
    assert [await balance_after(world, days) for days in (0, 27, 5)] == [100, 100, 0]


async def test_an_annual_price_grants_each_month_and_a_refund_cuts_the_future_first(world):
    monthly = {"credits": 100, "credits_interval": "month"}
    _, payment_id = await subscribed(world, monthly, 12_000, period_unit="year")
    assert [await balance_after(world, days) for days in (0, 20, 12, 31)] == [100, 100, 200, 300]
    await world.control.refund_payment(payment_id, 7500)
    assert [await balance_after(world, days) for days in (0, 31, 31, 62)] == [300, 400, 450, 450]
    assert (await reconcile(world)).gaps == []
    await world.control.refund_payment(payment_id, 2500)
    assert await balance_after(world, 0) == 200


@pytest.mark.parametrize("heard", ["its event", "every event", "nothing"])
async def test_deleting_a_subscription_takes_nothing_and_is_a_finding(world, heard):
    subscription_id, payment_id = await subscribed(world, {"credits": 100})
    await world.refund_in_chargebee("1", 200)
    await world.settle()
    await world.spend(60, "spend")
    await world.control.configure(
        announce_subscription_deletion_in_full=heard == "every event", drop_events=heard == "nothing"
    )
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    await world.settle()
    if heard == "nothing":
        await repair.repair_user(world.app, "user-1", apply=True)
    assert await world.entries() == [("grant", 100), ("clawback", -20), ("spend", -60)]
    assert (await world.findings(), await world.state_of(payment_id)) == (
        ["subscription_deleted"],
        "completed",
    )

    await world.control.refund_payment(payment_id)
    await world.settle()
    assert (await world.balance(), await world.dead_letters()) == (-60, [])


async def test_a_trial_is_no_early_start_and_takes_nothing_off_the_first_term(world, control):
    await control.create_price("plan", metadata=EXPIRING, period_unit="week")
    await control.create_subscription("user-1", "plan", trial_days=14)
    await world.advance(14 * DAY + 60)
    await world.pay_what_is_due()
    assert [await balance_after(world, days) for days in (0, 6, 2)] == [100, 100, 0]


async def test_a_first_invoice_long_after_a_cancelled_trial_gives_a_whole_term(world, control):
    await control.create_price("plan", metadata=EXPIRING, period_unit="week")
    subscription_id = (await control.create_subscription("user-1", "plan", trial_days=3))["subscription"][
        "id"
    ]
    await world.cancel(subscription_id)
    await world.advance(20 * DAY)
    await world.staff(f"/subscriptions/{subscription_id}/reactivate")
    await world.pay_what_is_due()
    assert [await balance_after(world, days) for days in (0, 6, 2)] == [100, 100, 0]


async def test_a_month_paid_ahead_does_not_last_for_the_unpaid_year_that_replaces_it(world, control):
    await control.create_price("yearly", price=12_000, credits=1200, period_unit="year")
    subscription_id, _ = await subscribed(world)
    change = {"subscription_items[item_price_id][0]": "yearly", "replace_items_list": "true"}
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", change | {"end_of_term": "true"})
    await world.staff(f"/subscriptions/{subscription_id}/charge_future_renewals", {"terms_to_charge": 1})
    await world.pay_what_is_due()
    assert [await balance_after(world, days) for days in (0, 35, 30)] == [200, 100, 0]


@pytest.mark.parametrize("month", [1, 3])
async def test_an_upgrade_in_a_term_that_began_on_the_31st_gives_what_it_cost(world, month):
    start = datetime(world.clock.now().year + 1, month, 31, 12, tzinfo=UTC)
    await world.advance(start.timestamp() - await world.control.now())
    subscription_id, _ = await subscribed(world, {"credits": 100})
    await world.advance_through_term(subscription_id, 0.405)
    await world.change_plan(subscription_id, "max-USD")
    await world.poll()
    await world.pay_what_is_due()
    assert await world.balance() == 40 + 178


async def test_seats_that_are_added_to_an_extended_term_last_when_it_is_extended_again(world):
    subscription_id, _ = await subscribed(world)
    await move_term_end(world, subscription_id, 10)
    await balance_after(world, 2)
    await world.change_plan(subscription_id, "plan", 3)
    await world.pay_what_is_due()
    bought = await world.balance()
    await move_term_end(world, subscription_id, 10)
    assert [await balance_after(world, days) for days in (0, 45, 5)] == [bought, bought, 0]


@pytest.mark.parametrize("days", [10, 40])
async def test_the_credits_of_a_paid_extension_last_when_the_term_is_extended_again(world, days):
    subscription_id, _ = await subscribed(world)
    end = (await world.at_chargebee("subscription", subscription_id))["current_term_end"]
    params = {"term_ends_at": end + days * DAY, "prorate": "true"}
    await world.staff(f"/subscriptions/{subscription_id}/change_term_end", params)
    await world.pay_what_is_due()
    bought = await world.balance()
    await move_term_end(world, subscription_id, 10)
    assert bought > 100
    assert [await balance_after(world, it) for it in (0, 36 + days, 8)] == [bought, bought, 0]


@pytest.mark.parametrize(("days", "more"), [(-5, {}), (5, {}), (5, {"credits_interval": "month"})])
async def test_an_extension_follows_a_term_that_moves_again_before_it_is_paid(world, days, more):
    subscription_id, _ = await subscribed(world, EXPIRING | more)
    end = (await world.at_chargebee("subscription", subscription_id))["current_term_end"]
    params = {"term_ends_at": end + 15 * DAY, "prorate": "true"}
    await world.staff(f"/subscriptions/{subscription_id}/change_term_end", params)
    end = await move_term_end(world, subscription_id, days)
    await world.settle()
    await world.pay_what_is_due()
    usage = await world.usage()
    assert usage.balance > 100
    assert (usage.next_expiry_at.seconds, usage.next_expiry_credits) == (end, usage.balance)


async def test_an_upgrade_minutes_into_a_term_gives_the_whole_plan_s_credits(world):
    subscription_id, _ = await subscribed(world, {"credits": 100})
    await world.advance(200)
    await world.change_plan(subscription_id, "plan", 3)
    await world.pay_what_is_due()
    assert await world.balance() == 300


@pytest.mark.parametrize("more", [{}, {"credits_interval": "month"}])
async def test_credits_that_are_paid_for_ahead_follow_a_postponed_start(world, more):
    await world.control.create_price("plan", metadata=EXPIRING | more, period=2)
    subscription_id, invoice_id = await world.checkout(price="plan", parked=False, start_in_days=5)
    await world.pay(invoice_id)
    await world.settle()
    start = int(await world.control.now()) + 70 * DAY
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", {"start_date": start})
    assert [await balance_after(world, days) for days in (0, 68, 58, 8)] == [100, 100, 100, 0]
    assert "clawback" not in dict(await world.entries())


@pytest.mark.parametrize("credited", ["difference", "replace"])
async def test_the_seats_that_are_left_of_a_year_earn_in_each_of_its_months(world, credited):
    await world.control.configure(quantity_change=credited)
    monthly = EXPIRING | {"credits_interval": "month"}
    await world.control.create_price("plan", price=12_000, metadata=monthly, period_unit="year")
    subscription_id, _ = await world.checkout(price="plan", parked=False, quantity=3)
    await world.pay_what_is_due()
    assert await balance_after(world, 100) == 300
    await world.change_plan(subscription_id, "plan", 1)
    assert [await balance_after(world, days) for days in (31, 92, 92)] == [100, 100, 100]
    assert 99 <= await balance_after(world, 31) <= 101
    assert (await reconcile(world)).gaps == []


@pytest.mark.parametrize("prorate", ["true", "false"])
async def test_an_extension_does_not_last_for_the_year_that_replaces_it(world, prorate):
    await world.control.create_price("yearly", price=12_000, credits=1200, period_unit="year")
    subscription_id, _ = await subscribed(world)
    end = (await world.at_chargebee("subscription", subscription_id))["current_term_end"]
    params = {"term_ends_at": end + 15 * DAY, "prorate": "true"}
    extension = (await world.staff(f"/subscriptions/{subscription_id}/change_term_end", params))["invoice"]
    await world.settle()
    await world.advance(2 * DAY)
    change = {"subscription_items[item_price_id][0]": "yearly", "replace_items_list": "true"}
    await world.staff(f"/subscriptions/{subscription_id}/update_for_items", change | {"prorate": prorate})
    await world.settle()
    if due := (await world.at_chargebee("invoice", extension["id"]))["amount_due"]:
        await world.pay(extension["id"], due)
    await world.settle()
    lots = await world.database.fetch(
        "SELECT given, expires_at FROM lots WHERE source_id = $1", extension["id"]
    )
    days_late = [(it["expires_at"].timestamp() - end) / DAY for it in lots if it["given"]]
    # A prorated change credits the whole extension back.
    assert days_late == ([] if prorate == "true" else [15])


@pytest.mark.parametrize("is_announced_unpaid", [False, True])
@pytest.mark.parametrize("seed", range(4))
async def test_a_change_that_is_heard_only_after_its_subscription_s_deletion_keeps_its_credits(
    world, seed, is_announced_unpaid
):
    await world.control.configure(announce_invoice_before_credits=is_announced_unpaid)
    subscription_id, invoice_id = await world.checkout(price="max-USD", parked=False)
    await world.pay(invoice_id, 3000)
    await world.settle()
    heard = await world.listed("event")
    await world.change_plan(subscription_id, "pro-USD")
    await world.advance(DAY)
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    events = [event for event in await world.listed("event") if event not in heard]
    for event in random.Random(seed).sample(events, len(events)) if seed else events:
        await world.hear(event)
    assert await world.balance() == 100


@pytest.mark.parametrize("is_paid", [False, True])
@pytest.mark.parametrize("seed", range(3))
async def test_an_invoice_that_is_heard_only_after_its_subscription_s_deletion_is_deleted_too(
    world, seed, is_paid
):
    subscription_id, _ = await subscribed(world, {"credits": 100})
    heard = await world.listed("event")
    await world.advance(32 * DAY)
    if is_paid:
        await world.pay_by_transfer("2")
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    events = [event for event in await world.listed("event") if event not in heard]
    events.sort(key=lambda it: it["event_type"] != "subscription_deleted")
    for event in random.Random(seed).sample(events, len(events)) if seed else events:
        await world.hear(event)
    now = world.clock.now()
    usage = await world.usage()
    assert (usage.balance, list(usage.overdue)) == (200 if is_paid else 100, [])
    month = await months.report(world, datetime(now.year, now.month, 1, tzinfo=UTC))
    assert (month.problems, months.reported_figures(month)) == ([], {})


async def test_it_keeps_its_credits_although_another_subscription_has_taken_the_id(world):
    subscription_id, _ = await subscribed(world, {"credits": 100})
    await world.advance(32 * DAY)
    await world.pay_by_transfer("2")
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    await world.hear(
        *[it for it in await world.listed("event") if it["event_type"] == "subscription_deleted"]
    )
    await world.advance(5)
    anew = {"id": subscription_id, "subscription_items[item_price_id][0]": "plan", "auto_collection": "off"}
    await world.staff("/customers/user-1/subscription_for_items", anew)
    await world.settle()
    assert await world.balance() == 200
    await backfill.run(world.app)
    assert await world.balance() == 200


@pytest.mark.parametrize("is_lost", [False, True])
async def test_a_backfill_finds_a_lost_credit_note_that_went_with_its_subscription(world, is_lost):
    subscription_id, _ = await subscribed(world)
    await world.control.configure(drop_events=is_lost)
    params = {"cancel_option": "immediately", "credit_option_for_current_term_charges": "full"}
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", params)
    await world.control.configure(drop_events=False)
    await world.advance(DAY)
    await world.settle()
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    await world.settle()
    await backfill.run(world.app)
    await world.settle()
    assert await world.balance() == 0


async def test_a_stale_link_does_not_revive_a_note_that_was_deleted_alone(world):
    subscription_id, _ = await subscribed(world)
    [invoice] = await world.listed("invoice")
    await world.control.configure(drop_events=True)
    fields = {"reference_invoice_id": invoice["id"], "type": "refundable", "total": 300}
    note = (await world.staff("/credit_notes", fields))["credit_note"]
    late = {"content": {"invoice": await world.at_chargebee("invoice", invoice["id"])}}
    await world.advance(60)
    await world.staff(f"/credit_notes/{note['id']}/delete")
    await world.control.configure(drop_events=False)
    await world.advance(60)
    await world.staff(f"/subscriptions/{subscription_id}/delete")
    await world.advance(60)
    await world.hear(late)
    await world.settle()
    assert await world.balance() == 100


@pytest.mark.parametrize(("expire", "later", "least", "most"), [("never", 40, 132, 136), (5, 100, 0, 0)])
async def test_a_term_that_was_paid_ahead_and_begins_early_keeps_its_terms(world, expire, later, least, most):
    subscription_id, _ = await subscribed(world, {"credits": 100, "credits_expire": expire})
    path = f"/subscriptions/{subscription_id}"
    ahead = await world.staff(f"{path}/charge_future_renewals", {"terms_to_charge": 1})
    await world.pay(ahead["invoice"]["id"])
    await world.settle()
    await world.control.patch(
        "item_price", "plan", {"metadata": {"credits": later, "credits_expire": expire}}
    )
    await world.advance(10 * DAY)
    await world.settle()
    await world.staff(f"{path}/update_for_items", {"force_term_reset": "true", "prorate": "true"})
    await world.settle()
    assert least <= await world.balance() <= most, "ten days of a month of 28 to 31, and the term"
