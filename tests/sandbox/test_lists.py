"""Paging, filters and lag."""

import time

import pytest

from paidup.devtools.sandbox.table import Table, Walk
from tests.sandbox.support import DAY, pay, read_all


async def listed_ids(chargebee, kind, params=None):
    return [entry[kind]["id"] for entry in (await chargebee.get(f"/{kind}s", params)).json["list"]]


@pytest.mark.parametrize("direction", ["asc", "desc"])
async def test_paging_visits_each_event_of_one_second_once(sdk, control, direction):
    await control.configure(shuffle_event_ties=True)
    second = int(await control.now()) - 100
    made = [(await control.add_event("invoice_updated", {}, occurred_at=second))["id"] for _ in range(25)]
    params = {
        "limit": 10,
        "sort_by": {direction: "occurred_at"},
        "occurred_at": {"between": [second, second]},
    }
    page = await sdk.Event.list(params)
    seen = [entry.event.id for entry in page.list]
    while page.next_offset:
        page = await sdk.Event.list(params | {"offset": page.next_offset})
        seen += [entry.event.id for entry in page.list]
    assert sorted(seen) == sorted(made)
    assert seen not in (made, made[::-1])


@pytest.mark.parametrize(
    ("params", "expected"),
    [
        ({}, ["3", "2", "1"]),
        ({"status[in]": '["paid","voided"]'}, ["1"]),
        ({"status[in]": "['paid', 'voided']"}, ["1"]),
        ({"status[not_in]": "[paid,voided]"}, ["3", "2"]),
        ({"status[in][0]": "paid", "colour[is]": "red"}, ["3", "2", "1"]),
        ({"customer_id[is]": "b", "recurring[is]": "false"}, ["2"]),
        ({"amount_due[gt]": "1000"}, ["2"]),
        ({"subscription_id[is_present]": "true"}, ["3"]),
        ({"id[in]": '["1","3","9"]', "sort_by[asc]": "date"}, ["1", "3"]),
        ({"sort_by[desc]": "updated_at", "limit": "1"}, ["1"]),
    ],
)
async def test_invoice_filters(chargebee, control, params, expected):
    first = await control.create_invoice("a", "topup-USD")
    await control.create_invoice("b", "topup-USD", quantity=2)
    await control.create_subscription("b", "pro-USD")
    await control.advance_clock(5)
    await pay(control, first)
    assert await listed_ids(chargebee, "invoice", params) == expected


@pytest.mark.parametrize(
    "params", [{"limit": "101"}, {"offset": "10"}, {"sort_by[asc]": "total"}, {"date[between]": "[1]"}]
)
async def test_bad_list_parameters_are_named(chargebee, params):
    answer = await chargebee.get("/invoices", params)
    assert (answer.status, answer.json["param"]) == (400, next(iter(params)))


async def test_time_filters_exclude_their_boundary_unless_switched(chargebee, control):
    invoice = await control.create_invoice("a", "topup-USD")
    assert await listed_ids(chargebee, "invoice", {"date[after]": invoice["date"]}) == []
    await control.configure(time_filters_include_boundary=True)
    assert await listed_ids(chargebee, "invoice", {"date[after]": invoice["date"]}) == ["1"]


async def test_a_record_without_updated_at_escapes_that_filter(chargebee, control):
    await control.create_invoice("a", "topup-USD")
    await control.patch("invoice", "1", {"updated_at": None})
    assert await listed_ids(chargebee, "invoice", {"updated_at[after]": 0}) == []
    assert await listed_ids(chargebee, "invoice", {"sort_by[asc]": "updated_at"}) == ["1"]


async def test_the_catalog_pages_by_id(sdk, control):
    first = await sdk.ItemPrice.list({"sort_by": {"asc": "id"}, "limit": 2})
    second = await sdk.ItemPrice.list({"sort_by": {"asc": "id"}, "limit": 2, "offset": first.next_offset})
    assert [entry.item_price.id for entry in first.list + second.list] == ["max-USD", "pro-USD", "topup-USD"]


async def test_lists_lag_but_retrieval_and_staff_do_not(chargebee, control):
    invoice = await control.create_invoice("a", "topup-USD")
    await control.configure(chargebee_list_lag_seconds=300)
    await pay(control, invoice)
    await control.create_invoice("a", "topup-USD")

    assert await listed_ids(chargebee, "invoice", {"status[is]": "payment_due"}) == ["1"]
    assert (await chargebee.get("/invoices/1/payments")).json["list"] == []
    assert (await chargebee.get("/invoices/1")).json["invoice"]["status"] == "paid"
    assert [each["status"] for each in await read_all(control, "invoice")] == ["paid", "payment_due"]
    await control.advance_clock(300)
    assert await listed_ids(chargebee, "invoice", {"status[is]": "payment_due"}) == ["2"]
    assert len((await chargebee.get("/invoices/1/payments")).json["list"]) == 1


@pytest.mark.parametrize(("lags", "listed"), [(True, 0), (False, 1)])
async def test_an_invoices_payments_may_escape_the_lag(chargebee, control, lags, listed):
    invoice = await control.create_invoice("a", "topup-USD")
    await control.configure(chargebee_list_lag_seconds=300, invoice_payments_lag=lags)
    await pay(control, invoice)
    assert await listed_ids(chargebee, "transaction") == []
    assert len((await chargebee.get("/invoices/1/payments")).json["list"]) == listed


async def test_events_can_be_late_lost_or_expired(chargebee, control):
    async def visible():
        return await listed_ids(chargebee, "event", {"event_type[is]": "customer_changed"})

    await control.configure(event_delay_seconds=120)
    late = await control.add_event("customer_changed", {}, event_id="late")
    await control.configure(event_delay_seconds=0, drop_events=True)
    await control.add_event("customer_changed", {}, event_id="lost")
    await control.configure(drop_events=False)
    await control.add_event("customer_changed", "malformed", event_id="prompt")
    assert await visible() == ["prompt"]
    await control.advance_clock(120)
    assert await visible() == ["prompt", "late"]
    assert (await chargebee.get("/events/late")).json["event"] == late
    await control.advance_clock(91 * DAY)
    assert await visible() == []


@pytest.mark.parametrize(("days", "ages"), [(90, ["1", "89"]), (7, ["1"]), (None, ["1", "89", "91"])])
async def test_how_far_back_the_event_list_goes(chargebee, control, days, ages):
    await control.configure(event_retention_days=days)
    now = int(await control.now())
    for age in (91, 89, 1):
        await control.add_event("customer_changed", {}, occurred_at=now - age * DAY, event_id=str(age))
    assert await listed_ids(chargebee, "event", {"event_type[is]": "customer_changed"}) == ages


def test_a_page_of_a_large_table_reads_only_its_own_rows():
    class CountingRow(dict):
        reads = 0

        def get(self, *arguments):
            CountingRow.reads += 1
            return super().get(*arguments)

    table = Table(time.time, lambda: 0, ["date"], ["customer_id"])
    for number in range(20_000):
        table.put(CountingRow(id=str(number), date=number, customer_id=f"user-{number % 2000}"))
    CountingRow.reads = 0

    assert next(table.walk(Walk("date", descending=False, lowest=15_000)))[1]["id"] == "15000"
    assert len(list(table.walk(Walk("date", descending=True, equal_to={"customer_id": ["user-7"]})))) == 10
    assert CountingRow.reads <= 10
