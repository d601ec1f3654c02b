import json
from datetime import UTC, datetime, timedelta

import pytest

from paidup.infra.errors import RetryLater
from paidup.providers.chargebee import forms, responses
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.errors import Unreadable

INVOICE = {"id": "1", "customer_id": "user-1", "status": "paid", "currency_code": "USD", "total": 5}
LINES = [{"id": str(number), "entity_type": "adhoc"} for number in range(5)]


async def listed(chargebee, where):
    return [row async for page in chargebee.listed(Invoice, where) for row in page]


async def answer(control, provider, body, times=1):
    await control.add_fault(provider, "garbage", body=json.dumps(body), times=times)


@pytest.mark.parametrize("last_cursor", ["absent", "null"])
async def test_lists_are_read_to_their_ends(chargebee, primer, control, last_cursor):
    await control.configure(primer_last_cursor=last_cursor)
    await control.create_purchases("topup-USD", 201, customers=2, recorded=False)
    invoices = await listed(chargebee, {"status": ["payment_due", "posted"]})
    assert len({invoice.id for invoice in invoices}) == len(invoices) == 201

    pages = [page async for page in chargebee.events(0, None)]
    events = [responses.read_event(row) for page in pages for row in page.rows]
    assert len({event.id for event in events if event.event_type == "invoice_generated"}) == 201
    assert [page.is_last for page in pages] == [False] * (len(pages) - 1) + [True]

    now = datetime.now(UTC)
    search = primer.search(from_date=now - timedelta(hours=1), to_date=now + timedelta(hours=1))
    assert [(len(page.rows), page.is_last) async for page in search] == [
        (100, False),
        (100, False),
        (1, True),
    ]
    found = [await primer.payment_ids(customer_id=user) for user in {row.customer_id for row in invoices}]
    assert sorted(len(set(ids)) for ids in found) == [100, 101]


async def test_a_list_that_repeats_a_page_is_not_followed_for_ever(chargebee, primer, control):
    await answer(control, "chargebee", {"list": [], "next_offset": "same"}, times=2)
    await answer(control, "primer", {"data": [{}], "nextCursor": "same"}, times=2)
    for pages in (chargebee.events(0, None), primer.search()):
        with pytest.raises(Unreadable, match="repeats a page"):
            [page async for page in pages]


async def test_an_invoice_comes_with_all_its_lines(chargebee, control):
    invoice = await control.create_invoice("user-1", "topup-USD")
    await control.patch("invoice", invoice["id"], {"line_items": LINES})
    await control.configure(line_items_page_size=2)
    whole = await chargebee.retrieve(Invoice, invoice["id"])
    assert ([line.id for line in whole.line_items], whole.line_items_next_offset) == (list("01234"), None)


async def test_lines_of_two_versions_are_not_joined(chargebee, control):
    for more in ({"resource_version": 1, "line_items_next_offset": "2"}, {"resource_version": 2}):
        await answer(control, "chargebee", {"invoice": INVOICE | more})
    with pytest.raises(RetryLater, match="changed while"):
        await chargebee.retrieve(Invoice, "1")


@pytest.mark.parametrize("name", ["tax customer test", "a/../b", "客户-é", "a?b=c&d#e", "100%2F+", 'a"[b]'])
async def test_odd_ids_name_what_they_should(chargebee, primer, control, name):
    made = await control.create_subscription(name, "pro-USD", subscription_id=name)
    await control.create_payment(name, name, 1000, payment_id=name)
    assert (await chargebee.retrieve(Subscription, name)).id == name
    for users in ([name], [name, "other"]):
        assert [row.id for row in await listed(chargebee, {"customer_id": users})] == [made["invoice"]["id"]]
    assert (await primer.payment(name)).order_id == name
    assert await primer.payment_ids(order_id=name) == [name]


async def test_rows_are_checked_against_a_filter_that_the_server_ignored(chargebee, primer, control):
    rows = [INVOICE | {"customer_id": "user-2"}, {"id": "2"}, INVOICE | {"id": "3"}]
    await answer(control, "chargebee", {"list": [{"invoice": row} for row in rows]})
    unreadable, ours = await listed(chargebee, {"customer_id": ["user-1"]})
    assert (type(unreadable), ours.id) == (Unreadable, "3")
    payments = [{"id": name, "status": "SETTLED", "orderId": name} for name in "ab"]
    await answer(control, "primer", {"data": payments})
    assert await primer.payment_ids(order_id="b") == ["b"]


@pytest.mark.parametrize("status", [400, 404])
async def test_what_does_not_exist_is_none(chargebee, primer, control, status):
    await control.configure(primer_not_found_status=status)
    for name in ("absent", "é" * 255):
        assert await primer.payment(name) is None
        assert await chargebee.retrieve(Invoice, name) is None


async def test_a_payment_is_known_by_one_spelling_only(primer, control):
    await answer(control, "primer", {"id": "Ab", "status": "SETTLED", "amount": 1, "currencyCode": "USD"}, 2)
    assert [bool(await primer.payment(name)) for name in ("Ab", "ab")] == [True, False]


@pytest.mark.parametrize(("currency", "minor_units"), [("USD", 5), ("JPY", 5), ("KWD", 50)])
def test_money_is_converted_both_ways(currency, minor_units):
    body = json.dumps(INVOICE | {"currency_code": currency, "line_items": [LINES[0] | {"amount": 5}]})
    invoice = responses.read_resource(body.encode(), Invoice)
    assert (invoice.total, invoice.line_items[0].amount) == (minor_units, minor_units)
    assert forms.payment("a", minor_units, currency, None)["transaction[amount]"] == 5
