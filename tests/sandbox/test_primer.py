"""Primer's payment API."""

import pytest

from tests.sandbox.support import ORDER


def refunds(payment):
    rows = [row for row in payment["transactions"] if row["transactionType"] == "REFUND"]
    return [(row["amount"], row["processorStatus"]) for row in rows]


async def found(primer, params=None):
    return [row["id"] for row in (await primer.get("/payments", params)).json["data"]]


@pytest.mark.parametrize(("status", "error_id"), [(400, "PaymentError"), (404, "PaymentNotFoundError")])
async def test_an_unknown_payment(primer, control, status, error_id):
    await control.configure(primer_not_found_status=status)
    answer = await primer.get("/payments/none")
    assert (answer.status, answer.json["error"]["errorId"]) == (status, error_id)


async def test_captures_add_up_and_end_the_chance_to_cancel(primer, control):
    await control.create_payment("1", "user-1", 1000, status="AUTHORIZED", payment_id="p1")
    assert (await primer.post("/payments/p1/refund")).json["error"]["errorId"] == "InvalidPaymentStatus"
    part = (await primer.post("/payments/p1/capture", json={"amount": 400, "final": False})).json
    assert (part["status"], part["processor"]["amountCaptured"]) == ("PARTIALLY_SETTLED", 400)
    assert (await primer.post("/payments/p1/capture", json={"amount": 601})).status == 422
    assert (await primer.post("/payments/p1/capture")).json["status"] == "SETTLED"
    assert (await primer.post("/payments/p1/cancel")).status == 400
    sale = (await primer.get("/payments/p1", {"expand": "transactions.events"})).json["transactions"][0]
    assert [event["amount"] for event in sale["events"]] == [1000, 400, 600]


@pytest.mark.parametrize("final", [{}, {"final": True}])
async def test_no_capture_follows_a_final_one(primer, control, final):
    await control.create_payment("1", "user-1", 1000, status="AUTHORIZED", payment_id="p1")
    assert (await primer.post("/payments/p1/capture", json={"amount": 400} | final)).status == 200
    assert (await primer.post("/payments/p1/capture", json={"amount": 100})).status == 400
    assert (await primer.get("/payments/p1")).json["processor"]["amountCaptured"] == 400


@pytest.mark.parametrize("status", ["SETTLED", "SETTLING"])
async def test_the_result_of_a_capture(primer, control, status):
    await control.configure(capture_status=status)
    await control.create_payment("1", "user-1", 1000, status="AUTHORIZED", payment_id="p1")
    assert (await primer.post("/payments/p1/capture")).json["status"] == status


async def test_a_settling_payment_can_be_cancelled(primer, control):
    await control.create_payment("1", None, 1000, status="SETTLING", payment_id="p1")
    payment = (await primer.post("/payments/p1/cancel")).json
    assert (payment["status"], payment["processor"]["amountCaptured"]) == ("CANCELLED", 0)
    assert "customerId" not in payment


async def test_a_refunded_payment_stays_settled(primer, control):
    await control.create_payment("1", "user-1", 1000, payment_id="p1")
    payment = (await primer.post("/payments/p1/refund", json={"amount": 300, "orderId": "mine"})).json
    assert payment["transactions"][-1]["orderId"] == "mine"
    assert (await primer.post("/payments/p1/refund", json={"amount": 701})).status == 422
    assert (await primer.post("/payments/p1/refund", json={"amuont": 1})).status == 422
    payment = (await primer.post("/payments/p1/refund")).json
    assert (payment["status"], refunds(payment)) == ("SETTLED", [(300, "SETTLED"), (700, "SETTLED")])
    assert (await primer.post("/payments/p1/refund")).json["error"]["errorId"] == "PaymentAlreadyRefunded"


@pytest.mark.parametrize(("status", "refunded"), [("SETTLED", 300), ("PENDING", 0), ("FAILED", 0)])
async def test_the_result_of_a_refund(primer, control, status, refunded):
    await control.configure(refund_status=status)
    await control.create_payment("1", "user-1", 1000, payment_id="p1")
    payment = (await primer.post("/payments/p1/refund", json={"amount": 300})).json
    assert (refunds(payment), payment["processor"]["amountRefunded"]) == ([(300, status)], refunded)


@pytest.mark.parametrize(("allowed", "status", "made"), [(True, 200, [(400, "SETTLED")]), (False, 400, [])])
async def test_refunding_a_partly_settled_payment(primer, control, allowed, status, made):
    await control.configure(refund_partially_settled=allowed)
    await control.create_payment("1", "a", 1000, status="PARTIALLY_SETTLED", captured=400, payment_id="p1")
    assert (await primer.post("/payments/p1/refund")).status == status
    assert refunds((await primer.get("/payments/p1")).json) == made


@pytest.mark.parametrize("moves", [True, False])
async def test_a_refund_may_leave_the_payments_date_of_change(primer, control, moves):
    await control.configure(refund_moves_date_updated=moves)
    before = await control.create_payment("1", "user-1", 1000, payment_id="p1")
    await control.advance_clock(60)
    after = (await primer.post("/payments/p1/refund")).json
    assert (after["dateUpdated"] != before["dateUpdated"]) is moves


@pytest.mark.parametrize("is_stable", [True, False])
async def test_a_pending_refund_may_get_a_new_date_when_it_ends(primer, control, is_stable):
    await control.configure(refund_date_is_stable=is_stable)
    await control.create_payment("1", "user-1", 1000, payment_id="p1")
    pending = (await control.refund_payment("p1", status="PENDING"))["transactions"][-1]
    await control.advance_clock(60)
    await control.finish_refund("p1", "SETTLED")
    ended = (await primer.get("/payments/p1")).json["transactions"][-1]
    assert (ended["processorStatus"], ended["date"] == pending["date"]) == ("SETTLED", is_stable)


@pytest.mark.parametrize(
    ("counting", "total"), [("settled", 100), ("settled_and_pending", 500), ("all", 700)]
)
async def test_what_the_refunded_total_counts(control, counting, total):
    await control.configure(amount_refunded_counts=counting)
    await control.create_payment("1", "user-1", 1000, payment_id="p1")
    await control.refund_payment("p1", 100)
    await control.refund_payment("p1", 200, status="PENDING")
    await control.refund_payment("p1", 400, status="PENDING")
    payment = await control.finish_refund("p1", "FAILED")
    assert refunds(payment) == [(100, "SETTLED"), (200, "FAILED"), (400, "PENDING")]
    assert payment["processor"]["amountRefunded"] == total


async def test_a_used_key_is_an_error_and_a_refused_request_uses_none(primer, control):
    async def refund(amount):
        return await primer.post(
            "/payments/p1/refund", json={"amount": amount}, headers={"X-Idempotency-Key": "k"}
        )

    await control.create_payment("1", "user-1", 1000, payment_id="p1")
    assert [(await refund(amount)).status for amount in (2000, 100)] == [422, 200]
    repeat = await refund(100)
    assert (repeat.status, repeat.json["error"]["paymentId"]) == (409, "p1")
    await control.configure(primer_key_lifetime_seconds=3600)
    await control.advance_clock(3600)
    assert len(refunds((await refund(100)).json)) == 2


@pytest.mark.parametrize(
    ("status", "error_id"),
    [(409, "IdempotencyKeyAlreadyExists"), (400, "TransactionRequestIdempotencyKeyAlreadyExists")],
)
async def test_the_answer_to_a_used_key_on_a_refund_and_on_a_charge(primer, control, status, error_id):
    await control.configure(primer_reused_key_status=status)
    await control.create_payment("1", "a", 1000, payment_id="p1")
    charge = ORDER | {"paymentMethodToken": (await control.save_method("a"))["token"]}
    for path, body in (("/payments/p1/refund", {"amount": 100}), ("/payments", charge)):
        first, repeat = [
            await primer.post(path, json=body, headers={"X-Idempotency-Key": path}) for _ in range(2)
        ]
        assert (first.status, repeat.status, repeat.json["error"]["errorId"]) == (200, status, error_id)


async def test_search_filters_and_pages(primer, control):
    first = await control.create_payment("1", "a", 100, payment_id="p1")
    second = await control.create_payment("1", "b", 200, status="DECLINED", payment_id="p2")
    await control.create_payment("2", "b", 300, payment_id="p3")
    assert await found(primer, {"order_id": "1"}) == ["p2", "p1"]
    assert await found(primer, {"customer_id": "b", "status": "SETTLED,SETTLING"}) == ["p3"]
    assert await found(primer, {"from_date": first["date"], "to_date": second["date"] + "Z"}) == ["p2", "p1"]
    assert await found(primer, {"min_amount": 200, "max_amount": 200}) == ["p2"]

    page = (await primer.get("/payments", {"limit": 2})).json
    assert not {"customerId", "transactions"} & page["data"][0].keys()
    assert await found(primer, {"cursor": page["nextCursor"]}) == ["p1"]
    for bad in ({"limit": 101}, {"cursor": "x"}, {"from_date": "today"}, {"status": "PAID"}):
        assert (await primer.get("/payments", bad)).status == 422


@pytest.mark.parametrize(("order", "ids"), [("newest_first", ["p2", "p1"]), ("oldest_first", ["p1", "p2"])])
async def test_the_order_of_a_search_holds_across_pages(primer, control, order, ids):
    await control.configure(primer_list_order=order)
    for payment_id in ("p1", "p2"):
        await control.create_payment("1", "a", 100, payment_id=payment_id)
    assert await found(primer) == ids
    cursor = (await primer.get("/payments", {"limit": 1})).json["nextCursor"]
    assert await found(primer, {"cursor": cursor}) == ids[1:]


@pytest.mark.parametrize(
    ("date", "everything", "recent"),
    [("created", ["p2", "p1"], ["p2"]), ("updated", ["p1", "p2"], ["p1", "p2"])],
)
async def test_the_date_that_a_search_sorts_and_filters_by(primer, control, date, everything, recent):
    await control.configure(primer_list_date=date)
    await control.create_payment("1", "a", 100, status="PENDING", payment_id="p1")
    second = await control.create_payment("2", "a", 100, payment_id="p2")
    await control.set_payment_status("p1", "SETTLED")
    assert await found(primer) == everything
    assert await found(primer, {"from_date": second["date"]}) == recent


@pytest.mark.parametrize(("mode", "cursor"), [("absent", "no such field"), ("null", None)])
async def test_the_last_pages_cursor(primer, control, mode, cursor):
    await control.configure(primer_last_cursor=mode)
    await control.create_payment("1", "a", 100)
    assert (await primer.get("/payments", {"limit": 1})).json.get("nextCursor", "no such field") == cursor


async def test_search_lags(primer, control):
    await control.configure(primer_list_lag_seconds=60)
    await control.create_payment("1", "a", 100, payment_id="p1")
    assert (await found(primer), (await primer.get("/payments/p1")).status) == ([], 200)
    await control.advance_clock(60)
    assert await found(primer) == ["p1"]
