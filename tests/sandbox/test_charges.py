"""Primer's client sessions, saved cards and charges of them."""

from datetime import UTC, datetime

import aiohttp
import pytest

from paidup.devtools.sandbox import SandboxError
from tests.sandbox.support import DAY, ORDER, VAULTING


async def open_session(primer, **fields):
    return (await primer.post("/client-session", json=ORDER | VAULTING | fields)).json["clientToken"]


async def saved(primer, customer_id="a"):
    return (await primer.get("/payment-instruments", {"customer_id": customer_id})).json["data"]


async def charge(primer, token, key=None, **fields):
    body = ORDER | {"paymentMethodToken": token} | fields
    return await primer.post("/payments", json=body, headers={"X-Idempotency-Key": key} if key else None)


def refusal(answer):
    return answer.status, answer.json["error"]["errorId"]


@pytest.fixture
async def token(control):
    return (await control.save_method("a"))["token"]


async def test_paying_a_session_takes_its_order_and_saves_the_card(primer, control):
    client_token = await open_session(primer, metadata={"plan": "pro"})
    declined = await control.pay_client_session(client_token, decline="EXPIRED_CARD")
    assert (declined["status"], declined["paymentMethod"]["isVaulted"]) == ("DECLINED", False)
    assert await saved(primer) == []

    payment = await control.pay_client_session(client_token, network="MASTERCARD")
    assert (ORDER | {"metadata": {"plan": "pro"}, "status": "SETTLED"}).items() <= payment.items()
    (card,), method = await saved(primer), payment["paymentMethod"]
    assert (card["token"], card["analyticsId"]) == (method["paymentMethodToken"], method["analyticsId"])
    assert (method["isVaulted"], method["paymentType"]) == (True, "FIRST_PAYMENT")
    assert (card["default"], card["paymentMethodData"]["network"]) == (True, "MASTERCARD")
    assert await control.payments(order_id="1") == [declined, payment]


async def test_a_card_is_saved_once_and_only_when_asked_for_and_successful(primer, control):
    await control.pay_client_session(await open_session(primer, paymentMethod={}))
    await control.create_payment("2", "a", 100)
    pending = await control.pay_client_session(await open_session(primer), "PENDING")
    assert await saved(primer) == []
    for status in ("AUTHORIZED", "SETTLED"):
        await control.set_payment_status(pending["id"], status)
        assert len(await saved(primer)) == 1
    await control.create_payment("3", "a", 100, vault=True)
    assert [card["default"] for card in await saved(primer)] == [True, False]


async def test_a_first_payment_may_show_only_its_single_use_token(primer, control):
    await control.configure(first_payment_token="single_use")
    method = (await control.pay_client_session(await open_session(primer)))["paymentMethod"]
    assert (method["isVaulted"], method["analyticsId"]) == (False, (await saved(primer))[0]["analyticsId"])
    assert (await charge(primer, method["paymentMethodToken"])).status == 400


@pytest.mark.parametrize(("again", "tokens"), [("new_token", 4), ("same_token", 3)])
async def test_a_label_names_one_card(primer, control, again, tokens):
    await control.configure(card_saved_again=again)
    for label in ("blue", None, None):
        await control.save_method("a", card=label)
    await control.pay_client_session(await open_session(primer), card="blue")
    cards = await saved(primer)
    assert (len(cards), len({card["analyticsId"] for card in cards})) == (tokens, 3)


async def test_a_session_lasts_a_day(primer, control):
    session = (await primer.post("/client-session", json=ORDER)).json
    expiry = datetime.fromisoformat(session["clientTokenExpirationDate"]).replace(tzinfo=UTC).timestamp()
    assert expiry - await control.now() == pytest.approx(DAY, abs=60)
    await control.advance_clock(DAY - 60)
    await control.pay_client_session(session["clientToken"])
    await control.advance_clock(60)
    incomplete = (await primer.post("/client-session")).json["clientToken"]
    for client_token, complaint in (
        (session["clientToken"], "expired"),
        ("x", "unknown"),
        (incomplete, "amount"),
    ):
        with pytest.raises(SandboxError, match=complaint) as refused:
            await control.pay_client_session(client_token)
        assert refused.value.provider_error["error"]["errorId"] == "ClientSessionValidationError"


async def test_bad_sessions_and_lookups(primer):
    for body in (VAULTING, {"amount": -1}, {"order_id": "1"}, {"paymentMethod": {"paymentType": "ONCE"}}):
        assert refusal(await primer.post("/client-session", json=body)) == (422, "RequestValidationError")
    assert (await primer.get("/payment-instruments")).status == 422


async def test_a_refused_charge_uses_neither_its_key_nor_an_outcome(primer, control, token):
    deleted = (await control.delete_method((await control.save_method("a"))["token"]))["token"]
    assert [card["deleted"] for card in await saved(primer)] == [False, True]
    await control.plan_charges("a", [{"status": "PENDING"}])
    for bad in ("none", deleted, (await control.save_method("b"))["token"]):
        assert refusal(await charge(primer, bad, "k")) == (400, "InvalidPaymentInstrumentToken")
    for fields in ({"amount": "1"}, {"customerId": None}, {"currencyCode": "usd"}, {"extra": 1}):
        assert refusal(await charge(primer, token, "k", **fields)) == (422, "RequestValidationError")
    assert refusal(await charge(primer, token, "k", metadata={"": 1})) == (400, "MetadataContainsEmptyKey")
    assert await control.payments() == []
    assert (await charge(primer, token, "k")).json["status"] == "PENDING"


@pytest.mark.parametrize(
    ("status", "error_id", "named"),
    [
        (409, "IdempotencyKeyAlreadyExists", True),
        (400, "TransactionRequestIdempotencyKeyAlreadyExists", False),
    ],
)
async def test_a_decline_uses_up_its_key(primer, control, token, status, error_id, named):
    await control.configure(primer_repeated_key_status=status, primer_repeated_key_names_payment=named)
    await control.plan_charges("a", [{"status": "DECLINED"}])
    first = (await charge(primer, token, "k")).json
    repeat = await charge(primer, token, "k")
    assert refusal(repeat) == (status, error_id)
    shown = [repeat.json["error"].get(name) for name in ("paymentId", "paymentStatus")]
    assert shown == ([first["id"], "DECLINED"] if named else [None, None])
    await control.forget_idempotency_keys()
    assert (await charge(primer, token, "k")).json["status"] == "SETTLED"


@pytest.mark.parametrize(("first", "status"), [("key", 409), ("token", 400)])
async def test_a_repeat_after_the_card_is_deleted(primer, control, token, first, status):
    await control.configure(primer_checks_first=first)
    await charge(primer, token, "k")
    await control.delete_method(token)
    assert (await charge(primer, token, "k")).status == status


async def test_outcomes_are_taken_in_turn_and_the_tokens_first(primer, control, receiver, token):
    async def statuses(card, count):
        return [(await charge(primer, card)).json["status"] for _ in range(count)]

    other = (await control.save_method("a"))["token"]
    await control.plan_charges("a", [{"status": "AUTHORIZED"}])
    await control.plan_charges("a", [{"decline": "DO_NOT_HONOR", "times": 2}, {"status": "PENDING"}])
    await control.plan_charges("a", [{"status": "FAILED"}], token=token)
    await control.plan_charges("a", [{"status": "SETTLING", "times": None, "webhook": False}], token=other)
    assert await statuses(other, 3) == ["SETTLING"] * 3
    expected = ["FAILED", "DECLINED", "DECLINED", "PENDING", "SETTLED"]
    assert await statuses(token, 5) == expected
    await control.flush_webhooks()
    assert sorted(body["payment"]["status"] for body in receiver.bodies) == sorted(expected)


@pytest.mark.parametrize(
    ("decline", "reason"),
    [
        (
            "EXPIRED_CARD",
            {"code": "EXPIRED_CARD", "declineType": "HARD_DECLINE", "paymentMethodResultCode": "54"},
        ),
        ("UNKNOWN", {"code": "UNKNOWN"}),
        ({"type": "GATEWAY_REJECTED", "code": "ERROR"}, {"type": "GATEWAY_REJECTED", "code": "ERROR"}),
        (
            {
                "code": "DO_NOT_HONOR",
                "advised_action": "DO_NOT_RETRY",
                "result_code": "R0",
                "advice_code": "21",
            },
            {
                "code": "DO_NOT_HONOR",
                "declineType": "SOFT_DECLINE",
                "advisedAction": "DO_NOT_RETRY",
                "paymentMethodResultCode": "R0",
                "paymentMethodAdviceCode": "21",
            },
        ),
    ],
)
async def test_a_declines_reason(control, decline, reason):
    await control.create_payment("1", "a", 100, status="PENDING", payment_id="p1")
    payment = await control.set_payment_status("p1", "DECLINED", decline=decline)
    assert payment["statusReason"] == {"type": "ISSUER_DECLINED"} | reason
    assert payment["transactions"][0]["processorStatusReason"] == payment["statusReason"]
    assert "statusReason" not in await control.set_payment_status("p1", "SETTLED")


async def test_a_charge_whose_reply_is_lost_exists_before_the_search_shows_it(primer, control, token):
    await control.configure(primer_list_lag_seconds=60)
    await control.add_fault("primer", "error", path="/payments", method="POST", status=503)
    await control.add_fault("primer", "lost_reply", path="/payments", method="POST")
    assert (await charge(primer, token, "k")).status == 503
    with pytest.raises(aiohttp.ClientError):
        await charge(primer, token, "k")
    (payment,) = await control.payments(customer_id="a")
    assert (await primer.get("/payments", {"order_id": "1"})).json["data"] == []
    assert (await charge(primer, token, "k")).json["error"]["paymentId"] == payment["id"]
    assert await control.payments(order_id="1", customer_id="b") == []
