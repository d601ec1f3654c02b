"""Orders with several lines, free plans and trials, each beside its estimate."""

import pytest

from tests.sandbox.support import DAY, advance_to, amounts, assert_as_estimated, items, read_all, refusal

CREATE, ESTIMATE = (
    "/customers/a/subscription_for_items",
    "/customers/a/create_subscription_for_items_estimate",
)


@pytest.fixture(autouse=True)
async def catalog(control):
    await control.create_customer("a")
    await control.create_price("seat-USD", price=200, item_type="addon")
    await control.create_price("support-USD", price=500, item_type="addon", pricing_model="flat_fee")


async def test_a_charge_is_on_the_first_invoice_only(control):
    await control.set_customer_tax("a", 20)
    order = items("topup-USD", ("seat-USD", 3), "pro-USD", "support-USD")
    estimate = (await control.chargebee("POST", ESTIMATE, order))["estimate"]
    made = await control.chargebee("POST", CREATE, order)

    recurring = {"pro-USD": 1000, "seat-USD": 600, "support-USD": 500}
    assert (amounts(made["invoice"]), made["invoice"]["total"]) == (recurring | {"topup-USD": 1000}, 3720)
    assert_as_estimated(made["invoice"], estimate["invoice_estimate"])
    assert "next_invoice_estimate" not in estimate
    assert [item["item_price_id"] for item in made["subscription"]["subscription_items"]] == list(recurring)
    assert amounts((await control.renew_now(made["subscription"]["id"]))["invoice"]) == recurring


@pytest.mark.parametrize("path", [CREATE, ESTIMATE])
async def test_lines_that_do_not_go_together(control, path):
    await control.create_price("seat-EUR", item_type="addon", currency="EUR")
    await control.create_price("topup-EUR", item_type="charge", currency="EUR")
    await control.create_price("yearly-USD", item_type="addon", period_unit="year")
    await control.create_price("weekly-USD", item_type="addon", period_unit="week")
    for price_id in ("seat-EUR", "topup-EUR", "yearly-USD", "weekly-USD", "pro-USD"):
        status, _, param = await refusal(control, path, items("pro-USD", price_id))
        assert (status, param) == (400, "subscription_items[item_price_id][1]")
    flat = await refusal(control, path, items("pro-USD", ("support-USD", 2)))
    assert flat == (400, "param_wrong_value", "subscription_items[quantity][1]")
    assert await control.books("subscription") == []


async def test_a_monthly_addon_on_a_yearly_plan_is_charged_for_the_year(control):
    await control.create_price("year-USD", price=9000, period_unit="year")
    made = await control.chargebee("POST", CREATE, items("year-USD", ("seat-USD", 2)))
    assert amounts(made["invoice"]) == {"year-USD": 9000, "seat-USD": 4800}


async def test_a_mandatory_addon_joins_unless_it_is_named_or_removed(control):
    await control.attach_addon("pro-USD", "seat-USD", quantity=2)
    await control.attach_addon("pro-USD", "support-USD", type="recommended")
    for order, seats in (
        (items("pro-USD"), {"seat-USD": 400}),
        (items("pro-USD", ("seat-USD", 5)), {"seat-USD": 1000}),
        (items("pro-USD") | {"mandatory_items_to_remove[0]": "seat"}, {}),
    ):
        assert (
            amounts((await control.chargebee("POST", CREATE, order))["invoice"]) == {"pro-USD": 1000} | seats
        )
    listed = await control.chargebee("GET", "/items/pro/attached_items", {"type[is]": "mandatory"})
    assert [row["attached_item"]["item_id"] for row in listed["list"]] == ["seat"]


async def test_a_one_off_invoice_with_several_lines(control):
    await control.create_price("pack-USD", price=300, item_type="charge")
    order = items(("topup-USD", 2), "pack-USD", prefix="item_prices")
    asked = order | {"invoice[customer_id]": "a"}
    estimate = (await control.chargebee("POST", "/estimates/create_invoice_for_items", asked))["estimate"]
    path = "/invoices/create_for_charge_items_and_charges"
    invoice = (await control.chargebee("POST", path, order | {"customer_id": "a"}))["invoice"]
    assert (invoice["id"], amounts(invoice)) == ("1", {"topup-USD": 2000, "pack-USD": 300})
    assert_as_estimated(invoice, estimate["invoice_estimate"])


@pytest.mark.parametrize("invoiced", [False, True])
async def test_a_free_plan(control, invoiced):
    await control.configure(zero_value_invoices=invoiced)
    await control.create_price("free-USD", price=0)
    estimate = (await control.chargebee("POST", ESTIMATE, items("free-USD")))["estimate"]
    made = await control.chargebee("POST", CREATE, items("free-USD"))
    assert made["subscription"]["status"] == estimate["subscription_estimate"]["status"] == "active"
    assert ("invoice" in made, "invoice_estimate" in estimate) == (invoiced, invoiced)

    await advance_to(control, made["subscription"]["current_term_end"])

    assert [(row["status"], row["total"]) for row in await control.books("invoice")] == [
        ("paid", 0)
    ] * 2 * invoiced
    assert (await read_all(control, "event"))[-1]["event_type"] == "subscription_renewed"


async def test_a_trial_keeps_its_coupon_and_its_charge_for_the_first_invoice(control):
    await control.create_price("try-USD", trial_days=14)
    await control.create_coupon("ONCE", amount=300, duration="one_time")
    order = items("try-USD", "topup-USD") | {"coupon_ids[0]": "ONCE"}
    estimate = (await control.chargebee("POST", ESTIMATE, order))["estimate"]
    made = await control.chargebee("POST", CREATE, order)
    assert (estimate["subscription_estimate"]["status"], made["subscription"]["status"]) == ("in_trial",) * 2
    assert ("invoice" in made, "invoice_estimate" in estimate) == (False, False)

    await control.withdraw_coupon("ONCE")
    await control.advance_clock(15 * DAY)

    [invoice] = await control.books("invoice")
    assert (invoice["total"], invoice["first_invoice"]) == (1700, True)
    assert_as_estimated(invoice, estimate["next_invoice_estimate"])


async def test_an_estimate_has_its_own_spelling_of_the_trials_end(control):
    await control.create_price("try-USD", trial_days=14)
    for param, status in (("trial_end", "in_trial"), ("subscription[trial_end]", "active")):
        estimate = (await control.chargebee("POST", ESTIMATE, items("try-USD") | {param: 0}))["estimate"]
        assert estimate["subscription_estimate"]["status"] == status
    past = items("try-USD") | {"subscription[trial_end]": 5}
    assert await refusal(control, ESTIMATE, past) == (400, "param_wrong_value", "subscription[trial_end]")
