"""Each way in which Chargebee's month differs from what was sold. Ten cents buy a credit."""

from datetime import timedelta
from zoneinfo import ZoneInfo

import pytest
from dateutil.relativedelta import relativedelta

from paidup.invoices.jobs import grant_scheduled
from tests.support.customers import NEW, OLD, delete, merge
from tests.support.months import Rows, bridge, close, end_month, go_to, next_month, report, tied
from tests.support.shopping import stock


def line(report, name):
    found = next(it for it in report.lines if it.name == name)
    return found.credits, found.money["USD"], found.tax["USD"], found.net["USD"]


async def test_an_annual_plan_with_tax_is_sold_a_month_at_a_time(world):
    first = await next_month(world)
    await world.control.configure(tax_percent=19)
    metadata = {"credits": 100, "credits_interval": "month"}
    await world.control.create_price("year-USD", price=10_000, period_unit="year", metadata=metadata)
    _, invoice_id = await world.checkout(price="year-USD", parked=False)
    payment_id = await world.pay(invoice_id, 11_900)
    await world.work()
    await world.spend(50, "half")
    second = await end_month(world)
    found = await tied(world, first)
    # A twelfth of 119.00 is 9.92, and of 19.00 is 1.58.
    assert bridge(found) == {
        "payments": 11_900,
        "invoiced": 11_900,
        "granted_in_other_months": -10_908,
        "sold": 992,
    }
    assert bridge(found, part="tax") == {"invoiced": 1900, "granted_in_other_months": -1742, "sold": 158}
    assert (line(found, "spent"), line(found, "closing")) == ((-50, -496, -79, -417), (50, 496, 79, 417))

    await world.advance(600)
    assert (await report(world, second)).problems == []  # The grant is due, and not yet posted.
    await grant_scheduled(world.app)
    await world.control.refund_payment(payment_id, 5950)
    await end_month(world)
    assert bridge(await tied(world, second)) == {
        "invoiced_in_other_months": 991,
        "sold": 991,
        "credit_notes": 5950,
        "refunds": 5950,
    }
    assert await report(world, first) == found


async def test_a_coupon_a_waiver_and_a_surplus(world):
    month = await next_month(world)
    await stock(world)
    await world.control.create_coupon("HALF", percent=50)
    await world.pay_checkout(await world.open_checkout("thrifty", "topup-USD", coupon_codes=["HALF"]))
    await world.work()
    await world.control.configure(manual_discounts=False)
    quoted = await world.open_checkout("lucky", "topup-USD", coupon_codes=["HALF"])
    await world.control.withdraw_coupon("HALF")
    await world.pay_checkout(quoted)
    await world.work()
    await world.pay(await world.invoice("generous"), 1250, "generous")
    await end_month(world)
    assert bridge(await tied(world, month)) == {
        "payments": 2000,
        "adjusted": 500,
        "invoiced": 2500,
        "waived": -500,
        "sold": 2000,
        "discounts": 500,
        "credit_notes": 500,
        "surplus": 250,
    }


async def test_what_was_paid_before_the_cut_over_was_not_sold_here(control, make_world):
    now = await control.now()
    invoice = await control.create_invoice("old", "topup-USD", 3)
    await control.chargebee(
        "POST", f"/invoices/{invoice['id']}/record_payment", {"transaction[payment_method]": "bank_transfer"}
    )
    await control.advance_clock(5)
    world = await make_world()
    await world.settle()
    month = world.clock.now().fromtimestamp(now, world.clock.now().tzinfo)
    month = month.replace(day=1, hour=0, minute=0, second=0, microsecond=0)
    await end_month(world)
    await world.refund_in_chargebee(invoice["id"], 1000)
    await world.settle()
    assert await world.balance("old") == -100
    assert bridge(await tied(world, month)) == {"payments": 3000, "invoiced": 3000, "before_cut_over": -3000}


async def test_a_downgrade_is_paid_by_its_credit_note_and_a_part_credit_is_rounding(world):
    month = await next_month(world)
    subscription_id = await world.subscribe(price="max-USD")
    await world.advance_through_term(subscription_id, 0.5)
    await world.change_plan(subscription_id, "pro-USD")
    short = await world.invoice("short")
    await world.pay_by_transfer(short, amount=605)
    await world.staff(f"/invoices/{short}/write_off")
    await world.settle()
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "end_of_term"})
    await end_month(world)
    assert bridge(await tied(world, month)) == {
        "payments": 3605,
        "credit_applied": 500,
        "adjusted": 395,
        "invoiced": 4500,
        "written_off": -395,
        "rounding": -5,
        "sold": 4100,
        "credit_notes": 1895,
    }


async def test_disputes_deletions_merges_and_currencies(world):
    month = await next_month(world)
    await world.control.create_price("topup-JPY", price=1000, credits=3, item_type="charge", currency="JPY")
    await world.control.create_price("topup-KWD", price=150, credits=7, item_type="charge", currency="KWD")
    await world.control.create_price("mug-USD", price=700, item_type="charge", metadata={})
    for price in ("topup-JPY", "topup-KWD", "mug-USD"):
        await world.pay_by_transfer(await world.invoice(price, price))
    _, disputed = await world.buy("disputed")
    await world.control.send_dispute(disputed, status="LOST")
    await world.buy("leaver", 2)
    await world.buy(OLD, 4)
    await world.settle()
    await delete(world, "leaver")
    await merge(world, events="all")
    await world.staff("/credit_notes", {"customer_id": NEW, "type": "refundable", "total": 55})
    await end_month(world)
    found, rows = await tied_but_for_dinars(world, month)
    assert bridge(found) == {
        "payments": 5700,
        "invoiced": 5700,
        "unpriced": -700,
        "deleted_invoices": 2000,
        "sold": 7000,
        "credit_notes": 1055,
        "refunds": 1000,
    }
    assert bridge(found, "JPY") == {"payments": 1000, "invoiced": 1000, "sold": 1000}
    assert bridge(found, "KWD") == {"payments": 1500, "invoiced": 1500, "sold": 1500}
    assert {(row.customer_id, row.status) for row in rows.values()} >= {("leaver", "deleted"), (NEW, "paid")}
    assert rows[None].steps["credit_notes"].total == 55


async def tied_but_for_dinars(world, month):
    """Chargebee counts hundredths of a dinar, and paidup thousandths."""
    rows = Rows()
    found = await report(world, month, rows)
    assert (found.problems, found.tie) == ([], "ties_to_mirror")
    return found, rows.by_invoice


async def test_a_sale_near_midnight_falls_in_the_month_of_the_time_zone(world):
    first = await next_month(world)
    second = first + relativedelta(months=1)
    await go_to(world, second - timedelta(minutes=30))
    await world.buy("early")
    await world.pay_by_transfer(await world.invoice("straddling", quantity=2))
    await go_to(world, second + timedelta(minutes=30))
    await world.settle()  # Only now is the transfer granted.
    await end_month(world)
    assert bridge(await tied(world, first)) == {
        "payments": 3000,
        "invoiced": 3000,
        "granted_in_other_months": -2000,
        "sold": 1000,
    }
    assert bridge(await tied(world, second)) == {"invoiced_in_other_months": 2000, "sold": 2000}
    first, second = (it.replace(tzinfo=ZoneInfo("Africa/Lagos")) for it in (first, second))
    assert bridge(await tied(world, first)) == {}
    assert bridge(await tied(world, second)) == {"payments": 3000, "invoiced": 3000, "sold": 3000}


async def test_a_payment_that_staff_enter_again_moves_the_cash_and_not_the_sale(world):
    first = await next_month(world)
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id)
    second = await end_month(world)
    await close(world, first)
    await world.remove_payment(invoice_id)
    await world.settle()
    await world.pay_by_transfer(invoice_id)
    await end_month(world)
    found = await tied(world, first)
    assert bridge(found) == {"not_collected": 1000, "invoiced": 1000, "sold": 1000}
    assert "`payments` was 10.00 USD, and is 0.00 USD" in found.close.changes
    assert bridge(await tied(world, second)) == {"payments": 1000, "payments_of_other_months": -1000}


async def test_tax_that_is_included_in_the_price_is_shown_apart_too(world):
    month = await next_month(world)
    invoice_id = await world.invoice()
    [sold] = (await world.at_chargebee("invoice", invoice_id))["line_items"]
    inclusive = {"price_type": "tax_inclusive", "tax": 160, "line_items": [sold | {"tax_amount": 160}]}
    await world.control.patch("invoice", invoice_id, inclusive)
    await world.pay(invoice_id)
    await end_month(world)
    found = await tied(world, month)
    assert (bridge(found, part="net"), line(found, "sold")) == (
        {"invoiced": 840, "sold": 840},
        (100, 1000, 160, 840),
    )


async def test_an_annual_plan_refunded_in_its_first_month_leaves_nothing_for_later(world):
    month = await next_month(world)
    metadata = {"credits": 100, "credits_interval": "month"}
    await world.control.create_price("year-USD", price=12_000, period_unit="year", metadata=metadata)
    payment_id = await world.pay((await world.checkout(price="year-USD", parked=False))[1], 12_000)
    await world.work()
    await world.control.refund_payment(payment_id)
    await end_month(world)
    found = await tied(world, month)
    assert {
        name: bridge(found).get(name) for name in ("returned_before_grant", "granted_in_other_months")
    } == {
        "returned_before_grant": -11_000,
        "granted_in_other_months": None,
    }
    assert (line(found, "sold")[1], line(found, "taken_back")[1]) == (1000, -1000)


@pytest.mark.parametrize("is_paid_up", [False, True])
@pytest.mark.parametrize("undoing", ["removed", "voided"])
async def test_a_waiver_that_staff_undo_leaves_the_sale_at_its_price(world, undoing, is_paid_up):
    month = await next_month(world)
    await stock(world)
    await world.control.configure(manual_discounts=False, tax_percent=19)
    await world.control.create_coupon("HALF", percent=50)
    quoted = await world.open_checkout(
        "lucky", "topup-USD", coupon_codes=["HALF"], billing_details={"country": "DE"}
    )
    await world.control.withdraw_coupon("HALF")
    await world.pay_checkout(quoted)
    await end_month(world)
    [waiver] = await world.listed("credit_note")
    invoice_id = waiver["reference_invoice_id"]

    if undoing == "removed":
        await world.staff(f"/invoices/{invoice_id}/remove_credit_note", {"credit_note[id]": waiver["id"]})
    else:
        await world.staff(f"/credit_notes/{waiver['id']}/void")
    await world.settle()
    if is_paid_up:
        await world.pay(invoice_id, 595, "lucky")
    await end_month(world)
    found = await tied(world, month)
    steps = ("invoiced", "waived", "sold")
    assert [bridge(found).get(step) for step in steps] == [1190, -595, 595]
    assert [bridge(found, part="tax").get(step) for step in steps] == [190, -95, 95]
