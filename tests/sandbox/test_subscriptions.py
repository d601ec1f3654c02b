"""Subscriptions, driven by the official SDK."""

from datetime import UTC, datetime

import pytest
from chargebee import APIError

from tests.sandbox.support import DAY, pay, read, read_all


async def paid_subscription(control, price_id="pro-USD", **options):
    created = await control.create_subscription("user-1", price_id, subscription_id="s1", **options)
    await pay(control, created["invoice"])
    return created["subscription"]


async def halfway_through_a_paid_term(control, **options):
    subscription = await paid_subscription(control, **options)
    await control.advance_clock((subscription["current_term_end"] - subscription["current_term_start"]) / 2)
    return subscription


async def change(sdk, price_id, quantity=1, **params):
    items = [{"item_price_id": price_id, "quantity": quantity}]
    return await sdk.Subscription.update_for_items("s1", {"subscription_items": items, **params})


async def test_a_checkout_is_a_future_subscription_with_one_advance_invoice(sdk, control):
    await control.configure(advance_invoice_on_future="allow")
    start = int(await control.now()) + 365 * DAY
    await sdk.Customer.create({"id": "user-1", "auto_collection": "off"})
    created = await sdk.Subscription.create_with_items(
        "user-1", {"id": "s1", "start_date": start, "subscription_items": [{"item_price_id": "pro-USD"}]}
    )
    assert (created.subscription.status, created.invoice) == ("future", None)

    charged = await sdk.Subscription.charge_future_renewals("s1", {"terms_to_charge": 3})
    line = charged.invoice.line_items[0]
    assert (charged.invoice.total, charged.invoice.has_advance_charges) == (3000, True)
    assert (line.date_from, line.date_to) == (start, charged.subscription.next_billing_at)
    with pytest.raises(APIError, match="already has"):
        await sdk.Subscription.charge_future_renewals("s1")


@pytest.mark.parametrize(("switched", "totals"), [(False, []), (True, [1000, 2000])])
async def test_a_new_future_subscription_may_be_invoiced_when_it_asks(sdk, control, switched, totals):
    await control.configure(invoice_future_on_create=switched)
    await control.create_customer("user-1")
    future = {
        "start_date": int(await control.now()) + DAY,
        "subscription_items": [{"item_price_id": "pro-USD"}],
    }
    for asking in ({}, {"invoice_immediately": True}, {"terms_to_charge": 2}):
        created = await sdk.Subscription.create_with_items("user-1", future | asking)
        assert created.subscription.status == "future"
    assert [each["total"] for each in await read_all(control, "invoice")] == totals


@pytest.mark.parametrize(("mode", "status"), [("conflict", 409), ("feature_off", 400)])
async def test_advance_invoicing_can_be_refused(sdk, control, mode, status):
    await control.configure(advance_invoice_on_future=mode)
    created = await control.create_subscription("user-1", "pro-USD", parked=True, subscription_id="s1")
    await sdk.Invoice.void_invoice(created["invoice"]["id"])
    with pytest.raises(APIError) as refusal:
        await sdk.Subscription.charge_future_renewals("s1")
    assert refusal.value.http_status_code == status


@pytest.mark.parametrize(
    ("fate", "expected"),
    [
        ("keep", [("paid", False, 0)]),
        ("redate", [("paid", True, 0)]),
        ("replace", [("paid", False, 0), ("paid", True, 1000)]),
        ("second_invoice", [("paid", False, 0), ("payment_due", True, 0)]),
    ],
)
async def test_what_an_early_start_does_to_the_advance_invoice(sdk, control, fate, expected):
    await control.configure(early_start=fate)
    await paid_subscription(control, parked=True)
    started = (await sdk.Subscription.update_for_items("s1", {"start_date": 0})).subscription
    assert (started.status, started.next_billing_at) == ("active", started.current_term_end)
    assert [
        (each["status"], each["line_items"][0]["date_from"] == started.started_at, each["credits_applied"])
        for each in await read_all(control, "invoice")
    ] == expected

    with pytest.raises(APIError, match="future"):
        await sdk.Subscription.update_for_items("s1", {"start_date": 0})
    await control.advance_clock(32 * DAY)
    assert len(await read_all(control, "invoice")) == len(expected) + 1


@pytest.mark.parametrize("accepts", ["zero", "now"])
async def test_only_one_way_of_saying_now_may_work(sdk, control, accepts):
    await control.configure(start_date_accepts=accepts, early_start_event="changed")
    await paid_subscription(control, parked=True)
    dates = {"zero": 0, "now": int(await control.now())}
    good = dates.pop(accepts)
    with pytest.raises(APIError, match="start_date"):
        await sdk.Subscription.update_for_items("s1", {"start_date": dates.popitem()[1]})
    await sdk.Subscription.update_for_items("s1", {"start_date": good})
    event = (await read_all(control, "event"))[-1]
    assert (event["event_type"], event["content"]["subscription"]["status"]) == (
        "subscription_changed",
        "active",
    )


@pytest.mark.parametrize(
    ("mode", "expected"),
    [
        ("started", ["subscription_started"]),
        ("changed", ["subscription_changed"]),
        ("both", ["subscription_changed", "subscription_started"]),
    ],
)
async def test_which_events_an_early_start_sends(sdk, control, mode, expected):
    await control.configure(early_start_event=mode)
    await paid_subscription(control, parked=True)
    earlier = len(await read_all(control, "event"))
    await sdk.Subscription.update_for_items("s1", {"start_date": 0})
    assert [event["event_type"] for event in (await read_all(control, "event"))[earlier:]] == expected


@pytest.mark.parametrize(("mode", "is_backdated"), [("start_now", False), ("backdate", True)])
async def test_a_start_date_in_the_past_means_now_or_then(sdk, control, mode, is_backdated):
    await control.configure(past_start_date=mode)
    await paid_subscription(control, parked=True)
    now = int(await control.now())
    started = (await sdk.Subscription.update_for_items("s1", {"start_date": now - DAY})).subscription
    assert started.status == "active"
    assert started.current_term_start == (now - DAY if is_backdated else pytest.approx(now, abs=60))


async def test_a_start_date_more_than_a_minute_ago_can_be_refused(sdk, control):
    await control.configure(past_start_date="refuse")
    await paid_subscription(control, parked=True)
    now = int(await control.now())
    with pytest.raises(APIError, match="start_date"):
        await sdk.Subscription.update_for_items("s1", {"start_date": now - 61})
    started = await sdk.Subscription.update_for_items("s1", {"start_date": now - 30})
    assert started.subscription.status == "active"


async def test_a_future_subscription_starts_and_renews_unpaid(control):
    await control.configure(early_start="replace")
    await control.create_subscription("user-1", "pro-USD", start_in_days=10, subscription_id="s1")
    await control.advance_clock(11 * DAY)
    assert (await read(control, "subscription", "s1"))["status"] == "active"
    assert len(await read_all(control, "invoice")) == 1
    await control.advance_clock(62 * DAY)
    invoices = await read_all(control, "invoice")
    assert [(each["status"], each["first_invoice"]) for each in invoices] == [
        ("payment_due", True),
        ("payment_due", False),
        ("payment_due", False),
    ]
    assert invoices[1]["date"] == invoices[0]["line_items"][0]["date_to"]


async def test_a_short_month_does_not_move_the_billing_day(control):
    year = datetime.now(UTC).year + 1
    await control.advance_clock(datetime(year, 1, 31, 12, tzinfo=UTC).timestamp() - await control.now())
    await control.create_subscription("user-1", "pro-USD")
    await control.advance_clock(65 * DAY)
    ends = [each["line_items"][0]["date_to"] for each in await read_all(control, "invoice")]
    assert [datetime.fromtimestamp(end, UTC).strftime("%m-%d") for end in ends][1:] == ["03-31", "04-30"]


async def test_terms_paid_in_advance_are_not_billed_again(sdk, control):
    await control.configure(advance_invoice_lines="per_term")
    await paid_subscription(control)
    advance = (await sdk.Subscription.charge_future_renewals("s1", {"terms_to_charge": 2})).invoice
    assert [line.amount for line in advance.line_items] == [1000, 1000]
    await control.advance_clock(70 * DAY)
    assert len(await read_all(control, "invoice")) == 2
    await control.advance_clock(30 * DAY)
    assert len(await read_all(control, "invoice")) == 3


async def test_an_upgrade_credits_the_old_plan_towards_the_new(sdk, control):
    subscription = await halfway_through_a_paid_term(control)
    result = await change(sdk, "max-USD")
    assert [(note.type, note.total, note.status) for note in result.credit_notes] == [
        ("refundable", 500, "refunded")
    ]
    assert (result.invoice.total, result.invoice.credits_applied, result.invoice.amount_due) == (
        1500,
        500,
        1000,
    )
    assert result.invoice.line_items[0].date_to == subscription["current_term_end"]


async def test_a_downgrade_leaves_credit_for_the_renewal(sdk, control):
    await halfway_through_a_paid_term(control, price_id="max-USD")
    assert (await change(sdk, "pro-USD")).invoice.status == "paid"
    await control.advance_clock(20 * DAY)
    renewal = (await read_all(control, "invoice"))[-1]
    assert (renewal["total"], renewal["credits_applied"], renewal["status"]) == (1000, 1000, "paid")


async def test_changing_an_unpaid_plan_adjusts_its_invoice(sdk, control):
    created = await control.create_subscription("user-1", "pro-USD", subscription_id="s1")
    result = await change(sdk, "max-USD")
    assert [(note.type, note.total) for note in result.credit_notes] == [("adjustment", 1000)]
    assert (await read(control, "invoice", created["invoice"]["id"]))["amount_due"] == 0


@pytest.mark.parametrize(
    ("mode", "quantity", "credited", "charged"),
    [("replace", 5, 1000, 2500), ("difference", 5, 0, 1500), ("difference", 1, 500, 0)],
)
async def test_quantity_changes(sdk, control, mode, quantity, credited, charged):
    await control.configure(quantity_change=mode)
    await halfway_through_a_paid_term(control, quantity=2)
    result = await change(sdk, "pro-USD", quantity)
    assert sum(note.total for note in result.credit_notes or []) == credited
    assert (result.invoice.total if result.invoice else 0) == charged


async def test_an_addon_is_charged_without_touching_the_plan(sdk, control):
    await control.create_price("extra-USD", price=400, item_type="addon")
    await halfway_through_a_paid_term(control)
    result = await change(sdk, "extra-USD")
    assert (result.invoice.total, result.invoice.line_items[0].entity_type) == (200, "addon_item_price")
    assert not result.credit_notes
    assert [item.item_price_id for item in result.subscription.subscription_items] == ["pro-USD", "extra-USD"]


async def test_a_new_billing_period_starts_a_new_term(sdk, control):
    await control.create_price("yearly-USD", price=10_000, period_unit="year")
    await halfway_through_a_paid_term(control)
    result = await change(sdk, "yearly-USD")
    assert result.invoice.amount_due == 9500
    assert result.subscription.current_term_end - result.invoice.date in (365 * DAY, 366 * DAY)


async def test_a_change_can_wait_for_the_renewal(sdk, control):
    await paid_subscription(control)
    assert (await change(sdk, "max-USD", change_option="end_of_term")).subscription.has_scheduled_changes
    await control.advance_clock(32 * DAY)
    assert [each["total"] for each in await read_all(control, "invoice")] == [1000, 3000]


@pytest.mark.parametrize(("option", "credited"), [("none", 0), ("prorate", 500), ("full", 1000)])
async def test_cancelling_credits_what_is_asked(sdk, control, option, credited):
    await halfway_through_a_paid_term(control)
    result = await sdk.Subscription.cancel_for_items("s1", {"credit_option_for_current_term_charges": option})
    assert (result.subscription.status, result.customer.refundable_credits) == ("cancelled", credited)
    with pytest.raises(APIError, match="already cancelled"):
        await sdk.Subscription.cancel_for_items("s1")
    assert (await change(sdk, "pro-USD")).subscription.status == "active"


@pytest.mark.parametrize(
    ("default", "params", "credited"),
    [
        ("none", {}, 0),
        ("prorate", {}, 500),
        ("full", {}, 1000),
        ("full", {"credit_option_for_current_term_charges": "none"}, 0),
    ],
)
async def test_cancelling_credits_the_sites_default_unless_asked(sdk, control, default, params, credited):
    await control.configure(default_cancel_credit=default)
    await halfway_through_a_paid_term(control)
    assert (await sdk.Subscription.cancel_for_items("s1", params)).customer.refundable_credits == credited


async def test_cancelling_at_the_end_of_the_term_stops_the_renewal(sdk, control):
    await paid_subscription(control)
    result = await sdk.Subscription.cancel_for_items("s1", {"cancel_option": "end_of_term"})
    assert result.subscription.status == "non_renewing"
    await control.advance_clock(70 * DAY)
    assert (await read(control, "subscription", "s1"))["status"] == "cancelled"
    assert len(await read_all(control, "invoice")) == 1


@pytest.mark.parametrize(
    ("switches", "expected"),
    [
        ({}, ("payment_due", 0)),
        ({"cancel_unpaid_advance_invoice": "adjusted"}, ("paid", 0)),
        ({"default_cancel_receivables": "write_off"}, ("paid", 1000)),
    ],
)
async def test_cancelling_an_unpaid_checkout(sdk, control, switches, expected):
    await control.configure(**switches)
    created = await control.create_subscription("user-1", "pro-USD", parked=True, subscription_id="s1")
    await sdk.Subscription.cancel_for_items("s1")
    invoice = await read(control, "invoice", created["invoice"]["id"])
    assert (invoice["status"], invoice["write_off_amount"]) == expected
