"""Why a payment did not go through: the `statusReason` for a short description of a decline."""

from typing import Annotated, Literal

import msgspec

from paidup.devtools.sandbox.wire import Json, without_none

DeclineCode = Literal[
    "INSUFFICIENT_FUNDS",
    "DO_NOT_HONOR",
    "REFER_TO_CARD_ISSUER",
    "ISSUER_TEMPORARILY_UNAVAILABLE",
    "DECLINED",
    "EXPIRED_CARD",
    "INVALID_CARD_NUMBER",
    "LOST_OR_STOLEN_CARD",
    "SUSPECTED_FRAUD",
    "ERROR",
    "WITHDRAWAL_LIMIT_EXCEEDED",
    "AUTHENTICATION_REQUIRED",
    "UNKNOWN",
]
NetworkCode = Annotated[str, msgspec.Meta(min_length=1, max_length=10)]

# Each code's class and one of its network result codes. Primer publishes neither for the other codes.
CLASSES: dict[str | None, tuple[str, str]] = {
    "INSUFFICIENT_FUNDS": ("SOFT_DECLINE", "51"),
    "DO_NOT_HONOR": ("SOFT_DECLINE", "05"),
    "REFER_TO_CARD_ISSUER": ("SOFT_DECLINE", "01"),
    "ISSUER_TEMPORARILY_UNAVAILABLE": ("SOFT_DECLINE", "19"),
    "DECLINED": ("SOFT_DECLINE", "30"),
    "EXPIRED_CARD": ("HARD_DECLINE", "54"),
    "INVALID_CARD_NUMBER": ("HARD_DECLINE", "14"),
    "LOST_OR_STOLEN_CARD": ("HARD_DECLINE", "41"),
    "SUSPECTED_FRAUD": ("HARD_DECLINE", "59"),
    "ERROR": ("HARD_DECLINE", "12"),
}
PROCESSOR_FAILURE = {"type": "APPLICATION_ERROR", "message": "The processor could not take the payment."}


class DeclineDetails(msgspec.Struct, forbid_unknown_fields=True):
    code: DeclineCode | None = None
    type: Literal["ISSUER_DECLINED", "GATEWAY_REJECTED", "GATEWAY_TIMEOUT", "APPLICATION_ERROR"] | None = None
    decline_type: Literal["SOFT_DECLINE", "HARD_DECLINE"] | None = None
    advised_action: Literal["RETRY_LATER", "UPDATE_DATA", "DO_NOT_RETRY", "STOP_ALL_PAYMENTS"] | None = None
    result_code: NetworkCode | None = None
    advice_code: NetworkCode | None = None


Decline = DeclineCode | DeclineDetails


def status_reason(status: str, decline: Decline | None) -> Json | None:
    if decline is None and status != "DECLINED":
        return PROCESSOR_FAILURE if status == "FAILED" else None
    if not isinstance(decline, DeclineDetails):
        decline = DeclineDetails(decline or "INSUFFICIENT_FUNDS")
    kind = decline.type or "ISSUER_DECLINED"
    usual = CLASSES.get(decline.code) if kind == "ISSUER_DECLINED" else None
    usual_class, usual_result = usual or (None, None)
    return without_none(
        {
            "type": kind,
            "declineType": decline.decline_type or usual_class,
            "code": decline.code,
            "advisedAction": decline.advised_action,
            "paymentMethodResultCode": decline.result_code or usual_result,
            "paymentMethodAdviceCode": decline.advice_code,
        }
    )
