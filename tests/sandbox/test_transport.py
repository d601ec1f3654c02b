"""Authentication, idempotency, rate limits and injected faults."""

import asyncio
import time
from email.utils import parsedate_to_datetime

import aiohttp
import pytest

from paidup.devtools.sandbox import Sandbox, SandboxControl
from tests.sandbox.support import DAY, PAYMENT, Http, read, wait_for_count

PART_PAYMENT = PAYMENT | {"transaction[amount]": "100"}
KEY = {"chargebee-idempotency-key": "key-1"}
REPLAYED = "chargebee-idempotency-replayed"


@pytest.fixture
async def pay_part(chargebee, control):
    await control.create_invoice("user-1", "topup-USD")
    return lambda data=PART_PAYMENT, headers=KEY: chargebee.post(
        "/invoices/1/record_payment", data, headers=headers
    )


async def payments_made(control):
    return (await read(control, "invoice", "1"))["linked_payments"]


async def test_both_providers_need_their_key(chargebee, primer):
    for credentials in ("", "Basic d3Jvbmc6", "Basic ???x", "Bearer sandbox-chargebee-key"):
        assert (await chargebee.get("/invoices", headers={"Authorization": credentials})).status == 401
    assert (await primer.get("/payments", headers={"X-Api-Key": "wrong"})).status == 401
    assert (await primer.get("/payments", headers={"X-Api-Version": "2.1"})).status == 400


async def test_wrong_paths_methods_and_bodies(chargebee):
    assert (await chargebee.get("/coupons")).status == 404
    assert (await chargebee.get("/invoices/1/void")).status == 405
    assert (await chargebee.post("/customers", json={"id": "a"})).status == 400
    assert (await chargebee.post("/customers", {"id": "a" * 2**20})).status == 413


async def test_ids_are_percent_encoded(chargebee, control):
    await control.create_customer("a b/c%2Fé")
    assert (await chargebee.get("/customers/a%20b%2Fc%252F%C3%A9")).json["customer"]["id"] == "a b/c%2Fé"


async def test_the_date_header_follows_the_clock(chargebee, primer, control):
    await control.advance_clock(10 * DAY)
    for answer in (await chargebee.get("/invoices"), await primer.get("/payments/none")):
        date = parsedate_to_datetime(answer.headers["Date"]).timestamp()
        assert date == pytest.approx(time.time() + 10 * DAY, abs=10)


async def test_a_key_replays_for_thirty_minutes(pay_part, control):
    first = await pay_part()
    await control.advance_clock(29 * 60)
    replay = await pay_part()
    assert (replay.text, replay.headers[REPLAYED]) == (first.text, "true")
    assert REPLAYED not in first.headers
    assert (await pay_part(PAYMENT)).status == 422
    await control.advance_clock(60)
    await pay_part()
    await control.forget_idempotency_keys()
    await pay_part()
    assert len(await payments_made(control)) == 3


async def test_the_sdk_sees_a_replay(sdk):
    answers = [await sdk.Customer.create({"id": "a"}, dict(KEY)) for _ in range(2)]
    assert [bool(answer.is_idempotency_replayed) for answer in answers] == [False, True]


@pytest.mark.parametrize(
    ("replay_errors", "failure", "retry"), [(False, 500, 200), (True, 500, 500), (True, 429, 200)]
)
async def test_errors_are_replayed_only_when_switched(pay_part, control, replay_errors, failure, retry):
    await control.configure(replay_errors=replay_errors)
    await control.add_fault("chargebee", "error", status=failure)
    assert [(await pay_part()).status for _ in range(2)] == [failure, retry]


@pytest.mark.parametrize(
    ("mode", "status", "payments"), [("conflict", 409, 1), ("wait", 200, 1), ("execute", 200, 2)]
)
async def test_a_duplicate_of_a_request_in_flight(pay_part, control, mode, status, payments):
    await control.configure(duplicate_in_flight=mode)
    await control.add_fault("chargebee", "hold")
    first = asyncio.create_task(pay_part())
    await wait_for_count(control.requests, 1)
    second = asyncio.create_task(pay_part())
    await wait_for_count(control.requests, 2)
    await control.release_holds()
    assert ((await first).status, (await second).status) == (200, status)
    assert len(await payments_made(control)) == payments


async def test_a_breach_of_the_rate_limit_lasts_a_minute(chargebee, control):
    await control.configure(chargebee_requests_per_minute=2)
    assert [(await chargebee.get("/items")).status for _ in range(2)] == [200, 200]
    await control.advance_clock(45)
    refused = await chargebee.get("/items")
    assert (refused.json["api_error_code"], refused.headers["Retry-After"]) == (
        "api_request_limit_exceeded",
        "60",
    )
    assert await control.chargebee("GET", "/items")
    await control.advance_clock(30)
    assert (await chargebee.get("/items")).status == 429
    await control.advance_clock(30)
    assert (await chargebee.get("/items")).status == 200


async def test_retry_after_is_seconds_or_a_date_or_absent(chargebee, control):
    async def retry_after(form):
        await control.configure(retry_after_format=form)
        refused = await chargebee.get("/items")
        assert refused.status == 429
        return refused.headers.get("Retry-After")

    await control.advance_clock(DAY)  # The date is by the sandbox's clock.
    await control.configure(chargebee_requests_per_minute=1)
    await chargebee.get("/items")
    assert await retry_after("seconds") == "60"
    assert await retry_after("absent") is None
    wait = parsedate_to_datetime(await retry_after("date")).timestamp() - await control.now()
    assert wait == pytest.approx(60, abs=10)
    await control.advance_clock(wait)
    assert (await chargebee.get("/items")).status == 200


@pytest.mark.parametrize(("limit", "third"), [(None, 200), (2, 429)])
async def test_primer_can_have_a_rate_limit_of_its_own(primer, chargebee, control, limit, third):
    await control.configure(primer_requests_per_minute=limit)
    assert [(await primer.get("/payments")).status for _ in range(3)] == [200, 200, third]
    assert (await chargebee.get("/items")).status == 200
    await control.advance_clock(60)
    assert (await primer.get("/payments")).status == 200


@pytest.mark.parametrize(("kind", "payments"), [("lost_request", 0), ("lost_reply", 1)])
async def test_a_dropped_connection(pay_part, control, kind, payments):
    await control.add_fault("chargebee", kind)
    with pytest.raises(aiohttp.ClientConnectionError):
        await pay_part()
    assert len(await payments_made(control)) == payments
    assert (await pay_part()).status == 200
    assert len(await payments_made(control)) == 1
    assert [entry["status"] for entry in await control.requests()] == [None, 200]


@pytest.mark.parametrize(
    ("fault", "status", "text", "payments"),
    [
        ({"kind": "error", "status": 503}, 503, "internal_temporary_error", 0),
        ({"kind": "error", "status": 502}, 502, "<html>", 0),
        ({"kind": "error_after_commit"}, 500, "internal_error", 1),
        ({"kind": "garbage", "body": "{oops"}, 200, "{oops", 0),
    ],
)
async def test_a_wrong_answer(pay_part, control, fault, status, text, payments):
    await control.add_fault("chargebee", **fault)
    answer = await pay_part()
    assert answer.status == status
    assert text in answer.text
    assert len(await payments_made(control)) == payments


@pytest.mark.parametrize(("kind", "made_while_held"), [("hold", 0), ("hold_reply", 1), ("latency", 0)])
async def test_a_delayed_request_commits_after_its_client_has_gone(pay_part, control, kind, made_while_held):
    await control.add_fault("chargebee", kind, seconds=1)
    request = asyncio.create_task(pay_part())
    await wait_for_count(control.requests, 1)
    assert len(await payments_made(control)) == made_while_held
    request.cancel()
    await asyncio.wait([request])
    await control.clear_faults()
    assert len(await wait_for_count(lambda: payments_made(control), 1)) == 1


async def test_a_fault_strikes_only_what_it_names(chargebee, primer, control):
    await control.add_fault(
        "primer", "error", path="/payments", method="GET", times=2, status=429, retry_after=7
    )
    await control.add_fault("chargebee", "error", path="invoices", times=None)
    assert (await primer.get("/payments")).headers["Retry-After"] == "7"
    await primer.post("/payments/x/cancel")
    for _ in range(2):
        await primer.get("/payments")
        await chargebee.get("/invoices")
    await chargebee.get("/items")
    assert [entry["status"] for entry in await control.requests("primer")] == [429, 400, 429, 200]
    assert [(entry["path"], entry["status"]) for entry in await control.requests("chargebee")] == [
        ("/invoices", 500),
        ("/invoices", 500),
        ("/items", 200),
    ]
    await control.clear_requests()
    assert await control.requests() == []


async def test_stopping_does_not_wait_for_delayed_requests(session):
    async with asyncio.timeout(10), Sandbox() as sandbox, SandboxControl(sandbox.url) as control:
        await control.add_fault("primer", "hold")
        await control.add_fault("primer", "latency", seconds=600)
        primer = Http(
            session, sandbox.primer_url, {"X-Api-Key": sandbox.primer_api_key, "X-Api-Version": "2.4"}
        )
        requests = asyncio.gather(primer.get("/payments"), primer.get("/payments"))
        await wait_for_count(control.requests, 2)
    assert [answer.status for answer in await requests] == [200, 200]
