"""Coupons and manual discounts."""

import pytest

from tests.sandbox.support import DAY, PAYMENT, act, assert_as_estimated, items, pay, read, refusal

CREATE, ESTIMATE = (
    "/customers/a/subscription_for_items",
    "/customers/a/create_subscription_for_items_estimate",
)
ONE_OFF = "/invoices/create_for_charge_items_and_charges"
TOP_UP = items("topup-USD", prefix="item_prices")
OFF = {"coupon_ids[0]": "OFF"}


@pytest.fixture(autouse=True)
async def customer(control):
    await control.create_customer("a")


async def subscribe(control, params, *lines):
    return await control.chargebee("POST", CREATE, items("pro-USD", *lines) | params)


async def test_discounts_come_in_chargebees_order_and_before_tax(control):
    await control.set_customer_tax("a", 20)
    await control.create_price("seat-USD", price=500, item_type="addon")
    await control.create_coupon("TENTH", percent=10)
    await control.create_coupon("FLAT", amount=300)
    await control.create_coupon("SEATS", percent=50, item_price_ids=["seat-USD"])
    order = {f"coupon_ids[{row}]": name for row, name in enumerate(("TENTH", "FLAT", "SEATS"))}
    order |= items("pro-USD", ("seat-USD", 2))
    estimate = (await control.chargebee("POST", ESTIMATE, order))["estimate"]["invoice_estimate"]
    invoice = (await control.chargebee("POST", CREATE, order))["invoice"]

    assert [(each["entity_id"], each["entity_type"], each["amount"]) for each in invoice["discounts"]] == [
        ("SEATS", "item_level_coupon", 500),
        ("FLAT", "document_level_coupon", 300),
        ("TENTH", "document_level_coupon", 120),
    ]
    names = ("amount", "item_level_discount_amount", "discount_amount", "tax_amount")
    lines = [[line[name] for name in names] for line in invoice["line_items"]]
    assert lines == [[1000, 0, 280, 144], [1000, 500, 640, 72]]
    assert (invoice["sub_total"], invoice["tax"], invoice["total"]) == (1500, 216, 1296)
    assert_as_estimated(invoice, estimate)


@pytest.mark.parametrize("by_clock", [True, False])
@pytest.mark.parametrize(
    ("duration", "totals"),
    [("one_time", [700, 1000, 1000]), ("limited_period", [700, 700, 1000]), ("forever", [700, 700, 700])],
)
async def test_renewals_follow_the_duration(control, duration, totals, by_clock):
    await control.create_coupon("OFF", amount=300, duration=duration, period=45, period_unit="day")
    subscription_id = (await subscribe(control, OFF))["subscription"]["id"]
    await control.withdraw_coupon("OFF")
    for _ in range(2):
        await (control.advance_clock(32 * DAY) if by_clock else control.renew_now(subscription_id))
    assert [invoice["total"] for invoice in await control.books("invoice")] == totals
    kept = (await read(control, "subscription", subscription_id)).get("coupons", [])
    assert [(each["coupon_id"], each["applied_count"]) for each in kept] == [("OFF", 3)] * (
        duration == "forever"
    )


async def test_every_call_refuses_a_coupon_that_cannot_be_used(control):
    await control.create_price("other-USD")
    await control.create_coupon("GOOD", percent=5)
    await control.create_coupon("LATE", percent=5, valid_till=await control.now() + 100)
    await control.create_coupon("SPENT", percent=5, max_redemptions=1)
    await control.create_coupon("ARCHIVED", percent=5)
    await control.withdraw_coupon("ARCHIVED", "archived")
    await control.create_coupon("EUROS", amount=5, currency="EUR")
    await control.create_coupon("ELSEWHERE", percent=5, item_price_ids=["other-USD"])
    await control.chargebee("POST", ONE_OFF, TOP_UP | {"customer_id": "a", "coupon_ids[0]": "SPENT"})
    await subscribe(control, {"id": "s"})
    await control.advance_clock(200)
    before = await control.books("subscription"), await control.books("invoice")

    calls = {
        CREATE: items("pro-USD"),
        ESTIMATE: items("pro-USD"),
        "/estimates/create_subscription_for_items": items("pro-USD"),
        ONE_OFF: TOP_UP | {"customer_id": "a"},
        "/estimates/create_invoice_for_items": TOP_UP | {"invoice[customer_id]": "a"},
        "/subscriptions/s/update_for_items": items("max-USD"),
        "/estimates/update_subscription_for_items": items("max-USD") | {"subscription[id]": "s"},
    }
    expected = {
        "UNKNOWN": (404, "resource_not_found"),
        **dict.fromkeys(("LATE", "SPENT"), (400, "resource_limit_exhausted")),
        **dict.fromkeys(("ARCHIVED", "EUROS", "ELSEWHERE"), (400, "invalid_request")),
    }
    for path, params in calls.items():
        for coupon_id, answer in expected.items():
            coupons = {"coupon_ids[0]": "GOOD", "coupon_ids[1]": coupon_id}
            assert await refusal(control, path, params | coupons) == (*answer, "coupon_ids[1]"), path
    assert (await control.books("subscription"), await control.books("invoice")) == before
    assert (await read(control, "coupon", "GOOD"))["redemptions"] == 0


async def test_an_estimate_reserves_nothing_and_a_full_discount_is_a_paid_invoice(control):
    await control.create_coupon("OFF", percent=100, max_redemptions=1)
    for _ in range(2):
        await control.chargebee("POST", ESTIMATE, items("pro-USD") | OFF)
    invoice = (await subscribe(control, OFF))["invoice"]
    assert (invoice["status"], invoice["sub_total"], invoice["total"]) == ("paid", 1000, 0)
    coupon = await read(control, "coupon", "OFF")
    assert (coupon["status"], coupon["redemptions"]) == ("expired", 1)


async def test_a_site_may_take_only_one_time_coupons_on_a_one_off_invoice(control):
    await control.configure(one_off_coupons="one_time")
    await control.create_coupon("OFF", percent=10)
    refused = await refusal(control, ONE_OFF, TOP_UP | OFF | {"customer_id": "a"})
    assert refused == (400, "invalid_request", "coupon_ids[0]")


async def test_only_what_was_paid_is_credited_back(control):
    await control.set_customer_tax("a", 20)
    await control.create_coupon("OFF", percent=25)
    made = await subscribe(control, OFF)
    paid = await pay(control, made["invoice"])
    refund = PAYMENT | {"transaction[amount]": 450, "transaction[date]": paid["transaction"]["date"]}
    note = (await control.chargebee("POST", "/invoices/1/record_refund", refund))["credit_note"]
    [line] = note["line_items"]
    assert (note["total"], line["amount"], line["discount_amount"], line["tax_amount"]) == (450, 500, 125, 75)

    made = await subscribe(control, OFF)
    await pay(control, made["invoice"])
    credit = {"credit_option_for_current_term_charges": "full"}
    [note] = (await act(control, made["subscription"], "cancel_for_items", **credit))["credit_notes"]
    assert note["total"] == 900


async def test_a_fixed_amount_is_given_once_in_a_term(control):
    await control.create_coupon("OFF", amount=1200)
    made = await subscribe(control, OFF)
    changed = await act(control, made["subscription"], "update_for_items", **items("max-USD"), **OFF)
    renewed = await control.renew_now(made["subscription"]["id"])
    assert [each["invoice"]["discounts"][0]["amount"] for each in (made, changed, renewed)] == [
        1000,
        200,
        1200,
    ]
    assert (await read(control, "coupon", "OFF"))["redemptions"] == 1

    await act(control, made["subscription"], "update_for_items", replace_coupon_list=True)
    assert (await control.renew_now(made["subscription"]["id"]))["invoice"]["total"] == 3000


async def test_a_manual_discount_needs_the_fields_of_its_call(control):
    amount, scope = {"discounts[amount][0]": 250}, {"discounts[apply_on][0]": "invoice_amount"}
    forever, add = {"discounts[duration_type][0]": "forever"}, {"discounts[operation_type][0]": "add"}
    await subscribe(control, {"id": "s"})
    for path, params, needed, total in (
        (ONE_OFF, TOP_UP | {"customer_id": "a"}, scope, 750),
        (CREATE, items("pro-USD") | scope, forever, 750),
        ("/subscriptions/s/update_for_items", items("max-USD") | scope | forever, add, 2750),
    ):
        assert await refusal(control, path, params | amount) == (400, "param_wrong_value", *needed)
        await control.configure(manual_discounts=False)
        assert (await refusal(control, path, params | amount | needed))[1] == "configuration_incompatible"
        await control.configure(manual_discounts=True)
        invoice = (await control.chargebee("POST", path, params | amount | needed))["invoice"]
        assert (invoice["total"], invoice["discounts"][0]["entity_type"]) == (
            total,
            "document_level_discount",
        )

    assert (await control.renew_now("s"))["invoice"]["total"] == 2750
    removal = {
        "discounts[operation_type][0]": "remove",
        "discounts[id][0]": invoice["discounts"][0]["entity_id"],
    }
    await control.chargebee("POST", "/subscriptions/s/update_for_items", removal)
    assert (await control.renew_now("s"))["invoice"]["total"] == 3000


async def test_the_sdk_reads_a_manual_discount_on_one_line(control, sdk):
    discount = {"apply_on": "specific_item_price", "item_price_id": "topup-USD", "percentage": 12.5}
    lines = [{"item_price_id": "pro-USD"}, {"item_price_id": "topup-USD"}]
    order = {"subscription_items": lines, "discounts": [discount | {"duration_type": "one_time"}]}
    invoice = (await sdk.Subscription.create_with_items("a", order)).invoice
    assert ([line.discount_amount for line in invoice.line_items], invoice.sub_total) == ([0, 125], 1875)
