"""Charges that wait, cannot be cancelled or cannot succeed, and cards that expire or are replaced."""

import pytest

from paidup.devtools.sandbox import SandboxControl, SandboxError
from tests.sandbox.support import DAY, ORDER, Answer, Http, Json, Receiver


async def charge(primer: Http, method: Json, amount: int = 1000) -> Answer:
    return await primer.post(
        "/payments", json=ORDER | {"paymentMethodToken": method["token"], "amount": amount}
    )


async def statuses(control: SandboxControl) -> list[str]:
    return [payment["status"] for payment in await control.payments()]


async def test_a_charge_waits_for_3ds_until_it_is_cancelled(
    control: SandboxControl, primer: Http, receiver: Receiver
) -> None:
    await control.plan_charges("a", [{"required_action": "3DS_AUTHENTICATION"}])

    waiting = (await charge(primer, await control.save_method("a"))).json
    cancelled = (await primer.post(f"/payments/{waiting['id']}/cancel")).json
    await control.flush_webhooks()

    assert (waiting["status"], waiting["requiredAction"]["name"]) == ("PENDING", "3DS_AUTHENTICATION")
    assert (cancelled["status"], "requiredAction" in cancelled) == ("CANCELLED", False)
    assert ["requiredAction" in body["payment"] for body in receiver.bodies] == [False, False]


async def test_only_a_pending_payment_can_require_an_action(control: SandboxControl) -> None:
    with pytest.raises(SandboxError, match="cannot require an action"):
        await control.create_payment("1", "a", 1000, status="SETTLED", required_action="PROCESSOR_3DS")


@pytest.mark.parametrize(
    ("result", "http_status", "status", "webhooks"),
    [
        ("cancelled", 200, "CANCELLED", ["PAYMENT.STATUS"]),
        ("settles_first", 400, "SETTLED", ["PAYMENT.STATUS"]),
        ("refused", 400, "PENDING", ["PAYMENT.CANCELLATION.FAILED"]),
        ("unchanged", 200, "PENDING", []),
    ],
)
async def test_a_switch_chooses_how_a_cancellation_goes(
    control: SandboxControl,
    primer: Http,
    receiver: Receiver,
    result: str,
    http_status: int,
    status: str,
    webhooks: list[str],
) -> None:
    await control.configure(cancel_result=result)
    payment = await control.create_payment("1", "a", 1000, status="PENDING", webhook=False)

    answer = await primer.post(f"/payments/{payment['id']}/cancel")
    await control.flush_webhooks()

    assert (answer.status, await statuses(control)) == (http_status, [status])
    assert [body["eventType"] for body in receiver.bodies] == webhooks


async def test_a_bank_debit_settles_days_later_unless_it_is_told_to_stick(
    control: SandboxControl, primer: Http, receiver: Receiver
) -> None:
    debit = (await charge(primer, await control.save_method("a", method_type="BANK_ACCOUNT"))).json
    await control.create_payment("2", "a", 1000, status="SETTLING", method_type="BANK_ACCOUNT", webhook=False)
    assert debit["paymentMethod"]["paymentMethodType"] == "BANK_ACCOUNT"

    await control.advance_clock(2 * DAY)
    assert await statuses(control) == ["SETTLING", "SETTLING"]
    await control.advance_clock(2 * DAY)
    await control.flush_webhooks()

    assert await statuses(control) == ["SETTLED", "SETTLING"]
    assert [body["payment"]["status"] for body in receiver.bodies] == ["SETTLING", "SETTLED"]


@pytest.mark.parametrize("keep_token", [False, True])
async def test_a_card_expires_after_its_month_and_works_once_replaced(
    control: SandboxControl, primer: Http, keep_token: bool
) -> None:
    card = await control.save_method("a", expires_in_days=1)
    assert (await charge(primer, card)).json["status"] == "SETTLED"

    await control.advance_clock(33 * DAY)
    reason = (await charge(primer, card)).json["statusReason"]
    assert (reason["code"], reason["declineType"]) == ("EXPIRED_CARD", "HARD_DECLINE")

    replacement = await control.replace_method(card["token"], keep_token)
    assert (replacement["token"] == card["token"], replacement["default"]) == (keep_token, True)
    assert (await charge(primer, replacement)).json["status"] == "SETTLED"
    assert (await charge(primer, card)).status == (200 if keep_token else 400)


@pytest.mark.parametrize(
    ("switch", "http_status", "left"), [("failed", 200, ["FAILED"]), ("refused", 400, [])]
)
async def test_an_amount_can_be_too_small(
    control: SandboxControl, primer: Http, switch: str, http_status: int, left: list[str]
) -> None:
    await control.configure(minimum_charge=50, too_small_charge=switch)
    card = await control.save_method("a")

    assert (await charge(primer, card, 49)).status == http_status
    await charge(primer, card, 50)

    assert await statuses(control) == [*left, "SETTLED"]
