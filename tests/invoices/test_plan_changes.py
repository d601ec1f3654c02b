"""Changes made in Chargebee in mid-term."""

from datetime import UTC, datetime

import pytest

from paidup.reconciliation import repair
from paidup.reports import jobs as job_reports
from tests.support.books import assert_wallets_add_up
from tests.support.client import refusal
from tests.support.world import DAY


async def subscribed(world, price="pro-USD", **more):
    subscription_id, _ = await world.checkout(price=price, parked=False, **more)
    await world.pay_what_is_due()
    return subscription_id


async def test_a_downgrade_s_left_over_credit_pays_the_renewal(world):
    subscription_id = await subscribed(world, "max-USD")
    await world.advance_through_term(subscription_id, 0.255)
    await world.change_plan(subscription_id, "pro-USD")
    await world.settle()
    assert await world.balance() == 76 + 74
    await world.advance(30 * DAY)
    await world.settle()
    assert (await world.balance(), len(await world.recorded())) == (250, 1)


async def test_an_upgrade_earns_when_its_invoice_is_paid(world):
    subscription_id = await subscribed(world)
    await world.advance_through_term(subscription_id, 0.255)
    await world.change_plan(subscription_id, "max-USD")
    await world.settle()
    assert await world.balance() == 100
    await world.pay_what_is_due()
    assert await world.balance() == 25 + 223


async def test_a_preview_prorates_a_term_from_31_january_as_the_grant_does(world):
    now = await world.control.now()
    year = datetime.fromtimestamp(now, UTC).year + 1
    await world.advance(datetime(year, 1, 31, 12, tzinfo=UTC).timestamp() - now)
    subscription_id = await subscribed(world)
    await world.advance_through_term(subscription_id, 0.495)
    invoice = (await world.change_plan(subscription_id, "max-USD"))["invoice"]
    await world.settle()
    await world.pay(invoice["id"], invoice["amount_due"])
    await world.work()
    assert await world.balance() == 49 + 151

    paying = await job_reports.page(world.database, job_reports.Filter(kind="advance_payment"), 1)
    assert (await job_reports.impact_of(world.database, paying.jobs)).credits == 151


@pytest.mark.parametrize(("billing", "balance"), [("replace", 51 + 372), ("difference", 200 + 223)])
async def test_more_units_in_mid_term(world, billing, balance):
    await world.control.configure(quantity_change=billing)
    subscription_id = await subscribed(world, quantity=2)
    await world.advance_through_term(subscription_id, 0.255)
    await world.change_plan(subscription_id, "pro-USD", 5)
    await world.pay_what_is_due()
    assert await world.balance() == balance


@pytest.mark.parametrize("references", [True, False])
async def test_dropping_an_addon_takes_only_the_addon_s_credits(world, references):
    await world.control.configure(credit_note_line_references=references)
    await world.control.create_price("extra-USD", price=1000, credits=1000, item_type="addon")
    subscription_id = await subscribed(world)
    await world.staff(
        f"/subscriptions/{subscription_id}/update_for_items",
        {"subscription_items[item_price_id][0]": "extra-USD"},
    )
    await world.advance(31 * DAY + 60)
    await world.pay_what_is_due()
    assert await world.balance() == 2200
    await world.advance_through_term(subscription_id, 0.25)
    await world.change_plan(subscription_id, "pro-USD")
    await world.settle()
    assert await world.balance() == 1100 + 100 + 250


async def test_an_annual_plan_earns_once_and_a_cancellation_takes_the_rest(world):
    await world.control.create_price("yearly", price=12_000, credits=1200, period_unit="year")
    subscription_id = await subscribed(world, "yearly")
    assert await world.balance() == 1200
    await world.advance_through_term(subscription_id, 0.25)
    await world.cancel(subscription_id)
    await world.settle()
    assert (await world.balance(), (await world.usage()).subscription.status) == (300, "cancelled")


@pytest.mark.parametrize("lines", ["one_line", "per_term"])
async def test_terms_paid_in_advance_earn_now_and_not_again(world, lines):
    await world.control.configure(advance_invoice_lines=lines)
    subscription_id = await subscribed(world)
    await world.staff(f"/subscriptions/{subscription_id}/charge_future_renewals", {"terms_to_charge": 3})
    await world.pay_what_is_due()
    assert await world.balance() == 400
    await world.advance(100 * DAY)
    await world.pay_what_is_due()
    assert await world.balance() == 400


@pytest.mark.parametrize("heard", ["the customer's event", "every event", "nothing"])
async def test_deleting_a_customer_closes_the_wallet_and_the_id_can_start_afresh(world, heard):
    await subscribed(world)
    await world.call("GrantCredits", user_id="user-1", credits=5, idempotency_key="gift", reason="sorry")
    spend = await world.spend(30, "key")
    await world.settle()
    await world.control.configure(
        announce_customer_deletion_in_full=heard == "every event", drop_events=heard == "nothing"
    )
    await world.staff("/customers/user-1/delete")
    if heard == "nothing":
        await repair.repair_user(world.app, "user-1", apply=True)
    await world.settle()

    assert (await world.entries())[3:] == [("closure", -75)]
    assert not (await world.usage()).HasField("subscription")
    reversal = world.call("ReverseSpend", user_id="user-1", entry_id=spend.entry_id)
    assert (await refusal(reversal))[0] == "FAILED_PRECONDITION"

    await world.advance(60)
    await world.buy()
    await world.settle()
    assert (await world.balance(), await world.findings()) == (100, ["customer_deleted"])
    await assert_wallets_add_up(world.database)


async def test_a_deletion_that_is_heard_late_spares_the_new_customer_s_credits(world):
    await world.buy()
    await world.staff("/customers/user-1/delete")
    await world.advance(60)
    await world.buy()
    await world.settle()
    assert await world.balance() == 100
