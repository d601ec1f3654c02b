"""Primer's webhooks: signing, retries and misdelivery."""

import time

import pytest

from paidup.devtools.sandbox.primer.webhooks import signature
from tests.sandbox.support import DAY, wait_for_count


def test_the_signature_is_base64_hmac_of_the_body():
    body = b'{"eventType":"PAYMENT.STATUS","signedAt":"1689221338"}'
    assert signature("example-secret", body) == "IqKXZnmsiPCyN8GYcqrfCQVXU4bVyyWxw8+dPskpXsM="


async def test_a_webhook_is_signed_in_real_time_with_both_secrets(sandbox, control, receiver):
    await control.advance_clock(30 * DAY)
    await control.configure(previous_webhook_secret="old", webhook_clock_skew_seconds=-600)
    payment = await control.create_payment("1", "user-1", 1000)
    assert await wait_for_count(control.webhook_deliveries, 1) == [
        {"event_type": "PAYMENT.STATUS", "payment_id": payment["id"], "attempt": 1, "status": 200}
    ]
    headers, body = receiver.received[0]
    assert headers["X-Signature-Primary"] == signature(sandbox.webhook_secret, body)
    assert headers["X-Signature-Secondary"] == signature("old", body)
    assert receiver.bodies[0]["payment"] == payment
    assert int(receiver.bodies[0]["signedAt"]) == pytest.approx(time.time() - 600, abs=10)


@pytest.mark.parametrize(("switched", "secrets"), [(False, ["new", "old"]), (True, ["old", "new"])])
async def test_which_secret_signs_which_header(control, receiver, switched, secrets):
    await control.configure(
        webhook_secret="new", previous_webhook_secret="old", previous_secret_signs_primary=switched
    )
    await control.create_payment("1", "user-1", 1000)
    await control.flush_webhooks()
    [(headers, body)] = receiver.received
    signatures = [headers["X-Signature-Primary"], headers["X-Signature-Secondary"]]
    assert signatures == [signature(secret, body) for secret in secrets]


async def test_five_retries_follow_the_clock_and_then_stop(control, receiver):
    receiver.status = 503
    await control.create_payment("1", "user-1", 1000)
    await wait_for_count(control.webhook_deliveries, 1)
    for attempt, delay in enumerate((10, 60, 300, 600, 900), start=2):
        await control.configure(webhook_clock_skew_seconds=100 * attempt)
        await control.advance_clock(delay - 5)
        assert len(await control.webhook_deliveries()) == attempt - 1
        await control.advance_clock(5)
        await wait_for_count(control.webhook_deliveries, attempt)
    await control.flush_webhooks()
    assert [each["attempt"] for each in await control.webhook_deliveries()] == [1, 2, 3, 4, 5, 6]
    assert len({headers["X-Signature-Primary"] for headers, _ in receiver.received}) == 6


@pytest.mark.parametrize("afresh", [True, False])
async def test_a_retry_may_keep_the_first_attempts_time(control, receiver, afresh):
    await control.configure(sign_retries_afresh=afresh)
    receiver.status = 503
    await control.create_payment("1", "user-1", 1000)
    await wait_for_count(control.webhook_deliveries, 1)
    await control.configure(webhook_clock_skew_seconds=600)
    await control.flush_webhooks()
    first, retry = (int(body["signedAt"]) for body in receiver.bodies)
    assert retry - first == (pytest.approx(600, abs=10) if afresh else 0)


async def test_a_retry_comes_due_as_real_time_passes(control, receiver):
    receiver.status = 401
    await control.create_payment("1", "user-1", 1000)
    await wait_for_count(control.webhook_deliveries, 1)
    receiver.status = 204
    await control.advance_clock(9.8)
    assert [each["status"] for each in await wait_for_count(control.webhook_deliveries, 2)] == [401, 204]


@pytest.mark.parametrize(("mode", "count"), [("deliver", 1), ("duplicate", 2), ("drop", 0)])
async def test_delivery_modes(control, receiver, mode, count):
    await control.configure(webhook_mode=mode)
    await control.create_payment("1", "user-1", 1000)
    await control.create_payment("2", "user-1", 1000, webhook=False)
    await control.flush_webhooks()
    assert len(receiver.received) == count


async def test_held_webhooks_keep_their_moment_and_can_be_reversed(control, receiver):
    await control.configure(webhook_mode="hold")
    await control.create_payment("1", "user-1", 1000, status="PENDING", payment_id="p1")
    await control.set_payment_status("p1", "SETTLED")
    assert receiver.received == []
    await control.flush_webhooks(reverse=True)
    assert [body["payment"]["status"] for body in receiver.bodies] == ["SETTLED", "PENDING"]


async def test_a_refund_is_reported_when_it_ends(control, receiver):
    await control.create_payment("1", "user-1", 1000, payment_id="p1", webhook=False)
    await control.refund_payment("p1", status="PENDING")
    await control.finish_refund("p1", "FAILED")
    await control.flush_webhooks()
    [body] = receiver.bodies
    assert (body["eventType"], body["payment"]["transactions"][-1]["processorStatus"]) == (
        "PAYMENT.REFUND",
        "FAILED",
    )


async def test_disputes_carry_a_time_and_an_amount_only_when_asked(control, receiver):
    await control.create_payment("1", "user-1", 1000, payment_id="p1", webhook=False)
    await control.configure(webhook_mode="hold", dispute_opening_events="both")
    await control.send_dispute("p1")
    await control.configure(sign_disputes_with_time=True)
    await control.send_dispute("p1", status="WON", amount=400)
    await control.flush_webhooks()
    assert [(body["eventType"], body.get("amount"), "signedAt" in body) for body in receiver.bodies] == [
        ("DISPUTE.OPENED", None, False),
        ("DISPUTE.STATUS", None, False),
        ("DISPUTE.STATUS", 400, True),
    ]


async def test_the_test_ping_is_unsigned(control, receiver):
    await control.send_test_ping()
    await control.flush_webhooks()
    assert receiver.bodies == [{"message": "Testing your webhook connection"}]
    assert "X-Signature-Primary" not in receiver.received[0][0]


async def test_the_test_ping_can_be_signed(sandbox, control, receiver):
    await control.configure(sign_test_ping=True)
    await control.send_test_ping()
    await control.flush_webhooks()
    [(headers, body)] = receiver.received
    assert headers["X-Signature-Primary"] == signature(sandbox.webhook_secret, body)
