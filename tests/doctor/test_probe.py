import asyncio
import json

import aiohttp
import pytest
from aiohttp import web
from aiohttp.test_utils import TestServer

from paidup.doctor import settings
from paidup.doctor.probe.service import ProbeRefused, refuse_by_settings
from tests.support.waiting import eventually

TEST_SITE, PRIMER_SANDBOX = "https://acme-test.chargebee.com/api/v2", "https://api.sandbox.primer.io"


@pytest.fixture(autouse=True)
async def a_site_that_allows_parking(control):
    await control.configure(advance_invoice_on_future="allow")


@pytest.fixture
async def payments(control):
    """Two at Primer, one of which changed a while after it was made."""
    first = await control.create_payment("1", "user-1", 1000, status="AUTHORIZED", webhook=False)
    await control.advance_clock(10)
    await control.create_payment("2", "user-1", 1000, webhook=False)
    await control.set_payment_status(first["id"], "SETTLED", webhook=False)


async def writes(control):
    return [request["path"] for request in await control.requests() if request["method"] != "GET"]


async def ids(control, name):
    page = await control.chargebee("GET", f"/{name}s", {"limit": 100})
    return {row[name]["id"] for row in page["list"]}


def assert_saw(results, expected):
    for name, (verdict, words) in expected.items():
        assert (results[name].verdict, words in results[name].saw) == (verdict, True), results[name]


@pytest.mark.parametrize(
    ("chargebee", "primer", "refused"),
    [
        (TEST_SITE, PRIMER_SANDBOX, None),
        ("https://ACME-TEST.chargebee.com/api/v2", "http://[::1]:1/primer", None),
        ("https://acme.chargebee.com/api/v2", PRIMER_SANDBOX, "Chargebee"),
        ("https://acme-test.chargebee.com.example/api/v2", PRIMER_SANDBOX, "Chargebee"),
        ("https://acme-test.chargebee.com@acme.chargebee.com/api/v2", PRIMER_SANDBOX, "Chargebee"),
        ("https://acme.chargebee.com/x-test.chargebee.com/api/v2", PRIMER_SANDBOX, "Chargebee"),
        (TEST_SITE, "https://api.primer.io", "Primer"),
        (TEST_SITE, "https://api.sandbox.primer.io.example", "Primer"),
        (TEST_SITE, "http://192.0.2.1/primer", "Primer"),
        ("http://127.0.0.1:1/api/v2", "https://api.primer.io", "Primer"),
    ],
)
def test_a_live_address_is_refused_by_its_name_alone(monkeypatch, chargebee, primer, refused):
    """No client exists here, so nothing can be sent."""
    variables = {"CHARGEBEE_URL": chargebee, "PRIMER_URL": primer, "CHARGEBEE_SITE": "unused-test"}
    for name, value in (variables | {"CHARGEBEE_API_KEY": "key", "PRIMER_API_KEY": "key"}).items():
        monkeypatch.setenv(f"PAIDUP_{name}", value)
    try:
        refuse_by_settings(settings.read())
        why = None
    except ProbeRefused as refusal:
        why = str(refusal)
    assert why is None if refused is None else f"The {refused} account may be live" in why


@pytest.mark.parametrize("variables", [{"READ_ONLY": "true"}, {"READ_ONLY": "maybe"}, {"PRIMER_URL": ""}])
async def test_a_refusal_by_the_settings_comes_before_any_request(doctor, control, variables):
    with pytest.raises(ProbeRefused):
        await doctor(probe=True, **variables)
    assert await control.requests() == []


@pytest.mark.parametrize(
    ("variable", "path"), [("CHARGEBEE_URL", "chargebee/api/v2"), ("PRIMER_URL", "primer")]
)
async def test_a_local_address_must_prove_to_be_the_sandbox(doctor, sandbox, control, variable, path):
    async def relay(request):
        """Answers just as a provider would."""
        async with session.get(sandbox.url + request.path_qs, headers=request.headers) as answer:
            return web.Response(status=answer.status, body=await answer.read())

    application = web.Application()
    application.router.add_route("*", "/{path:.*}", relay)
    async with aiohttp.ClientSession() as session, TestServer(application) as tunnel:
        with pytest.raises(ProbeRefused, match="is not paidup's sandbox"):
            await doctor(probe=True, **{variable: str(tunnel.make_url(f"/{path}"))})
    assert len(await control.requests()) == 4  # The checks' reads.


async def test_a_key_that_is_refused_stops_it(doctor, control):
    with pytest.raises(ProbeRefused, match="PAIDUP_PRIMER_API_KEY"):
        await doctor(probe=True, PRIMER_API_KEY="wrong")
    assert await writes(control) == []


async def test_the_usual_behaviours_and_nothing_left(doctor, control, payments):
    await control.create_subscription("user-1", "pro-USD")
    kinds = ("customer", "subscription", "invoice", "transaction", "credit_note", "item", "item_price")
    before = [await ids(control, kind) for kind in kinds]
    results = await doctor(probe=True)
    assert {result.verdict for result in results.values()} == {"ok"}
    expected = {
        "early start": "as a timestamp. The paid advance invoice is kept as it was",
        "paying a paid invoice": "409 invalid_state_for_request",
        "reference numbers": "recorded again",
        "payment dates": "accepted",
        "repeated key": "replayed",
        "key after an error": "afresh",
        "time filters": "`after` excludes it, `before` excludes it, `between` includes it",
        "selling a plan": "for the amount of its estimate",
        "repeated subscription id": "duplicate_entry",
        "undoing a cancellation": "active again",
        "an order with several lines": "the lines and the amount of its estimate",
        "an invoice's PDF": "lasts 60 minutes",
        "due invoices": "counts them",
        "a waiver": "keeps its text",
        "a change's estimate": "the lines and the amount of its estimate",
        "a change at the term's end": "scheduled, read and removed",
        "a refused coupon": "names coupon_ids",
        "a manual discount": "the same total",
        "a trial": "in_trial, with no invoice",
        "a free plan": "active, with no invoice",
        "billing details": "erases",
        "unknown payment": "400",
        "payment list's date": "on creation, in UTC",
        "payment paging": "newest first; on the last page it is absent",
    }
    assert_saw(results, {name: ("ok", words) for name, words in expected.items()})
    assert [await ids(control, kind) for kind in kinds] == before
    assert len(await control.payments()) == 2
    assert len(await control.requests("chargebee")) <= 125  # A test site allows 150 in a minute.


# Switches that do not meet share a run.
@pytest.mark.parametrize(
    ("switches", "variables", "expected"),
    [
        (
            {"advance_invoice_on_future": "conflict", "paying_paid_invoice": "bad_request"},
            {},
            {
                "advance invoice": ("note", "409"),
                "paying a paid invoice": ("ok", "400"),
            },
        ),
        (
            {"advance_invoice_on_future": "feature_off", "paying_paid_invoice": "excess"},
            {},
            {
                "advance invoice": ("note", "configuration_incompatible"),
                "paying a paid invoice": ("note", "Accepted"),
            },
        ),
        (
            {"early_start": "redate", "unique_reference_numbers": True, "limit_payment_dates": True},
            {},
            {
                "early start": ("ok", "with new dates"),
                "reference numbers": ("ok", "refused"),
                "payment dates": ("ok", "refused"),
                "recording a refund": ("ok", "Accepted"),
            },
        ),
        (
            {"early_start": "replace", "chargebee_list_lag_seconds": 300, "replay_errors": True},
            {},
            {"early start": ("ok", "credited back and replaced"), "key after an error": ("ok", "spent")},
        ),
        (
            {
                "early_start": "second_invoice",
                "require_refund_reason": True,
                "undo_payment": "refuse_removal",
            },
            {},
            {
                "early start": ("fault", "a second invoice"),
                "recording a refund": ("ok", "Accepted"),
                "undoing a payment": ("note", "cannot be removed"),
            },
        ),
        (
            {"start_date_accepts": "zero", "require_refund_reason": True, "undo_payment": "refuse_deletion"},
            {"CHARGEBEE_REFUND_REASON": "Other", "PAID_STATUS": "settling"},
            {
                "early start": ("ok", "start_date as 0"),
                "recording a refund": ("ok", "Accepted"),
                "undoing a payment": ("fault", "cannot be deleted"),
            },
        ),
        (
            {
                "time_filters_include_boundary": True,
                "primer_not_found_status": 404,
                "primer_list_order": "oldest_first",
                "primer_last_cursor": "null",
            },
            {},
            {
                "time filters": ("ok", "`after` includes it, `before` includes it"),
                "unknown payment": ("ok", "404"),
                "payment paging": ("ok", "oldest first; on the last page it is null"),
            },
        ),
        (
            {
                "primer_list_date": "updated",
                "manual_discounts": False,
                "zero_value_invoices": True,
                "billing_info_update": "merge",
            },
            {},
            {
                "payment list's date": ("note", "on the last change"),
                "a manual discount": ("note", "configuration_incompatible"),
                "a free plan": ("ok", "an invoice for 0"),
                "billing details": ("note", "keeps"),
            },
        ),
    ],
)
async def test_it_tells_the_behaviours_apart(doctor, control, payments, switches, variables, expected):
    await control.configure(**switches)
    assert_saw(await doctor(probe=True, **variables), expected | {"clean-up": ("ok", "Deleted all")})


@pytest.mark.parametrize(
    ("switch", "expected"),
    [
        ("conflict", ("ok", "one is refused: 409")),
        ("wait", ("ok", "recorded once")),
        ("execute", ("note", "both are recorded")),
    ],
)
async def test_it_tells_what_a_key_in_flight_does(doctor, control, switch, expected):
    await control.configure(duplicate_in_flight=switch)
    path = "/invoices/7/record_payment"  # The last experiment's invoice.
    await control.add_fault("chargebee", "hold", path=path)

    async def both_have_arrived():
        return (await writes(control)).count(path) == 2

    probing = asyncio.create_task(doctor(probe=True))
    await eventually(both_have_arrived)
    await control.release_holds()
    assert_saw(await probing, {"key in flight": expected})


async def test_answers_that_paidup_cannot_cope_with(doctor, control, payments):
    await control.add_fault("chargebee", "error", path="update_for_items", status=400, times=2)
    await control.add_fault(
        "primer",
        "error",
        path="/payments/paidup-probe",
        status=422,
        times=2,
        body=json.dumps({"error": {"errorId": "Odd"}}),
    )
    await control.add_fault("chargebee", "error", path="record_refund", status=400, times=2)
    # Lists that give the same row whatever they are asked.
    event = {"event": {"id": "e", "event_type": "x", "occurred_at": 5}}
    await control.add_fault(
        "chargebee", "garbage", path="/events", body=json.dumps({"list": [event]}), times=None
    )
    row = {"id": "p", "status": "SETTLED", "date": "2026-01-01T00:00:00"}
    await control.add_fault("primer", "garbage", body=json.dumps({"data": [row, row]}), times=None)
    expected = {
        "early start": "Refused",
        "recording a refund": "Refused",
        "time filters": "does not follow",
        "unknown payment": "422 Odd",
        "payment filters": "Not all",
        "payment paging": "does not lead",
        "reading a payment": "cannot be read",
    }
    assert_saw(await doctor(probe=True), {name: ("fault", words) for name, words in expected.items()})


async def test_an_account_on_which_sessions_and_cards_do_not_work(doctor, control):
    await control.configure(session_updates="ignore")
    await control.add_fault(
        "primer", "garbage", path="/client-session", method="GET", body='{"amount": 1000}'
    )
    odd = json.dumps({"error": {"errorId": "Odd"}})
    await control.add_fault("primer", "latency", path="/client-session", method="POST")
    await control.add_fault("primer", "error", path="/client-session", method="POST", status=422, body=odd)
    await control.add_fault("primer", "error", path="/default", status=403)
    await control.add_fault("primer", "error", path="/payments", method="POST", status=422)
    expected = {
        "a session's payer and items": "the e-mail or the country or the items",
        "closing a session": "keeps",
        "a session to add a card in": "422 Odd",
        "an unknown card": "Not every",
    }
    results = await doctor(probe=True)
    assert_saw(results, {name: ("fault", words) for name, words in expected.items()})
    assert [it.split()[0] for it in results["an unknown card"].details] == ["choosing", "charging"]


async def test_a_site_on_which_checkout_cannot_work(doctor, control):
    estimate = {"estimate": {"invoice_estimate": {"currency_code": "USD", "amount_due": 900, "total": 900}}}
    await control.add_fault("chargebee", "garbage", path="_estimate", body=json.dumps(estimate))
    await control.add_fault("chargebee", "error", path="remove_scheduled", status=409)
    expected = {
        "selling a plan": ("fault", "The estimate is 900, but the invoice is for 1000"),
        "undoing a cancellation": ("fault", "remove_scheduled_cancellation is refused"),
    }
    assert_saw(await doctor(probe=True), expected)

    await control.add_fault("chargebee", "garbage", path="-sale/subscription_for", body="{}", times=2)
    expected = {"selling a plan": ("fault", "No invoice"), "repeated subscription id": ("fault", "Accepted")}
    assert_saw(await doctor(probe=True), expected)

    await control.add_fault("chargebee", "error", path="-sale/subscription_for", status=400)
    expected = {"selling a plan": ("fault", "Refused"), "undoing a cancellation": ("skipped", "Needs")}
    assert_saw(await doctor(probe=True), expected | {"clean-up": ("ok", "Deleted all")})


def estimate_of(amount, **line):
    document = {"total": amount, "amount_due": amount, "line_items": [line]}
    return {"estimate": {"invoice_estimate": document}}


# Each path gets its reply, or for a number that error.
@pytest.mark.parametrize(
    ("replies", "expected"),
    [
        (
            {
                "-order/create_subscription": estimate_of(900),
                "/pdf": {"download": {"download_url": "https://example.com/a", "valid_till": 5}},
                "/estimates/update_": estimate_of(1),
                "retrieve_with_scheduled": {"subscription": {"subscription_items": [{"item_price_id": "x"}]}},
                "-reduced/create_subscription": estimate_of(700, discount_amount=100),
                "update_billing_info": {},
            },
            {
                "an order with several lines": "The estimate is 900, but 4000 is due",
                "an invoice's PDF": "expired",
                "a change's estimate": "The estimate is 1, but 7000 is due",
                "a change at the term's end": "cannot be read",
                "a refused coupon": "accepted",
                "a manual discount": "700 with a coupon, but 900",
                "billing details": "not saved",
            },
        ),
        (
            {
                "-order/create_subscription": estimate_of(4000),
                "/pdf": 400,
                "remove_scheduled_changes": {"subscription": {"has_scheduled_changes": True}},
                "-reduced/create_subscription": 400,
                "-reduced/subscription_for": {"subscription": {"status": "active"}, "invoice": {"total": 5}},
            },
            {
                "an order with several lines": "other lines",
                "an invoice's PDF": "Refused",
                "a change at the term's end": "still scheduled",
                "a refused coupon": "does not name",
                "a trial": "an invoice for 5",
                "a free plan": "an invoice for 5",
            },
        ),
        (
            {"-order/update_for_items": {}, "-reduced/create_subscription": estimate_of(1000)},
            {
                "a change's estimate": "No invoice is raised",
                "a change at the term's end": "not scheduled",
                "a manual discount": "no discount",
            },
        ),
        ({"/credit_notes": 400}, {"a waiver": "Refused"}),
        ({"-order/subscription_for": 400}, {"an order with several lines": "Refused"}),
    ],
)
async def test_a_site_on_which_orders_and_changes_cannot_work(doctor, control, replies, expected):
    for path, reply in replies.items():
        fault = {"status": reply} if isinstance(reply, int) else {"body": json.dumps(reply)}
        await control.add_fault(
            "chargebee", "error" if "status" in fault else "garbage", path, times=None, **fault
        )
    faults = {name: ("fault", words) for name, words in expected.items()}
    assert_saw(await doctor(probe=True), faults | {"clean-up": ("ok", "Deleted all")})


async def test_an_estimate_that_cannot_be_read_does_not_stop_the_other_experiments(doctor, control):
    await control.add_fault("chargebee", "garbage", path="_estimate", body="{}")
    results = await doctor(probe=True)
    assert [name for name, it in results.items() if "holds no estimate" in it.saw] == ["plan checkout"]
    assert [name for name, it in results.items() if it.saw == "Not tried after that"] == []


async def test_without_payments_at_primer_it_says_what_it_could_not_try(doctor):
    results = await doctor(probe=True)
    untried = {name for name, result in results.items() if result.saw == "Not tried"}
    assert untried == {"payment filters", "payment list's date", "payment paging", "reading a payment"}


async def test_after_a_lost_reply_it_stops_writing_and_still_clears_up(doctor, control):
    await control.add_fault("chargebee", "lost_reply", path="/customers", method="POST")
    results = await doctor(probe=True)
    assert_saw(
        results,
        {
            "parked checkout": ("skipped", "did not answer"),
            "undoing a payment": ("skipped", "Not tried"),
            "unknown payment": ("ok", "400"),
            "clean-up": ("ok", "Deleted all"),
        },
    )
    assert await ids(control, "customer") == set()


async def test_it_names_what_it_leaves_and_none_of_that_gives_credits(doctor, control):
    await control.add_fault("chargebee", "error", path="-checkout/delete", status=409)
    left = (await doctor(probe=True))["clean-up"]
    assert [detail.partition("/paidup-probe-")[0] for detail in left.details] == [
        "customers",
        "item_prices",
        "items",
        "item_families",
    ]
    result = (await doctor())["credit metadata"]
    assert (result.verdict, result.saw) == ("ok", "Item prices: 3 with credits, 1 without, 0 malformed")


async def test_an_interrupted_probe_clears_up(doctor, control):
    await control.add_fault("chargebee", "hold", path="record_refund")

    async def is_held():
        return any("record_refund" in path for path in await writes(control))

    probing = asyncio.create_task(doctor(probe=True))
    await eventually(is_held)
    probing.cancel()
    await asyncio.wait([probing])
    assert (await ids(control, "customer"), await ids(control, "item")) == (set(), {"pro", "max", "topup"})
