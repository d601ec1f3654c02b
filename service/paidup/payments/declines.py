"""Which retries a decline forbids, by Primer's advice and the card networks' codes. No I/O."""

import re
from dataclasses import dataclass
from enum import StrEnum

from paidup.providers.primer.records import PaymentDetails, StatusReason

TOO_SMALL = "amount_too_small"
# Users see these as `declined`, so that a card thief is not warned.
_HIDDEN = ("lost_or_stolen_card", "suspected_fraud")

# Lost, stolen or to be picked up, on every network.
_NEVER_RESULTS = ("04", "07", "41", "43")
# The rest of Visa's category 1: the issuer will never approve. Other networks mean other things by them.
_NEVER_AT_VISA = ("12", "14", "15", "46", "57", "R0", "R1", "R3")
_AUTHENTICATE_RESULT = "1A"
# Mastercard's merchant advice codes.
_NEVER_ADVICE = ("03", "21")
_NEW_DETAILS_ADVICE = "01"
_ADVISED_WAIT_HOURS = {"24": 1, "25": 24, "26": 48, "27": 96, "28": 144, "29": 192, "30": 240}
# In minor units, a little above what processors commonly ask at least. Primer publishes no minimum.
_SMALL_BELOW = 100
_SMALL_BELOW_BY_CURRENCY = {
    **dict.fromkeys(("AED", "DKK", "HKD", "MYR", "NOK", "PLN", "RON", "SEK"), 500),
    **dict.fromkeys(("CZK", "MXN", "THB"), 2000),
    "HUF": 20_000,
}
# Codes that name no fault of the card or its account.
_VAGUE_CODES = (None, "ERROR", "UNKNOWN", "DECLINED")


class Reason(StrEnum):
    """Why paidup cancels a pending payment."""

    AUTHENTICATION_REQUIRED = "authentication_required"
    TIMED_OUT = "timed_out"
    ABANDONED = "abandoned"


class Bar(StrEnum):
    """What may not be charged again, from the narrowest to the widest."""

    NOTHING = "nothing"
    # The method, for this invoice.
    INVOICE = "invoice"
    # The method, for any invoice, until the customer saves it or pays with it again.
    METHOD = "method"
    # The card under any token, for good.
    CARD = "card"


@dataclass(frozen=True)
class Decline:
    reason: str
    bars: Bar = Bar.NOTHING
    wait_hours: int = 0


def for_its_user(reason: str) -> str:
    return "declined" if reason in _HIDDEN else reason


def is_small(amount: int, currency: str) -> bool:
    """Whether a processor may refuse the amount as too small."""
    return amount < _SMALL_BELOW_BY_CURRENCY.get(currency.upper(), _SMALL_BELOW)


def decline_of(payment: PaymentDetails, cancelled_for: Reason | None = None) -> Decline:
    """Classify a failed payment. It and its last transaction each give a reason; the stricter counts."""
    reasons = payment.reasons
    bars = [_bar_of(reason, payment.network) for reason in reasons]
    is_unexplained = not cancelled_for and payment.status != "CANCELLED" and all(map(_is_vague, reasons))
    if is_unexplained and is_small(payment.amount, payment.currency_code):
        return Decline(TOO_SMALL)
    if cancelled_for is Reason.AUTHENTICATION_REQUIRED:
        bars.append(Bar.INVOICE)
    # The bank can ask for 3-D Secure by a result code alone, under any other name.
    wants_the_payer = cancelled_for is Reason.AUTHENTICATION_REQUIRED or any(
        map(_asks_to_authenticate, reasons)
    )
    named = Reason.AUTHENTICATION_REQUIRED if wants_the_payer and Bar.CARD not in bars else None
    codes, types = [reason.code for reason in reasons], [reason.type for reason in reasons]
    return Decline(
        _as_code(next(filter(None, [named, *codes, cancelled_for, *types, payment.status]), "")),
        max(bars, key=list(Bar).index, default=Bar.NOTHING),
        max(
            (_ADVISED_WAIT_HOURS.get(_two_digits(it.payment_method_advice_code), 0) for it in reasons),
            default=0,
        ),
    )


def refusal_of(error_id: str, amount: int, currency: str) -> Decline:
    """Classify a request that Primer refused without creating a payment."""
    if error_id == "InvalidPaymentInstrumentToken":
        return Decline("invalid_saved_method", Bar.METHOD)
    return Decline(TOO_SMALL if is_small(amount, currency) else "refused_by_primer")


def _is_vague(reason: StatusReason) -> bool:
    return (
        reason.code in _VAGUE_CODES
        and reason.type != "GATEWAY_TIMEOUT"
        and reason.advised_action != "STOP_ALL_PAYMENTS"
        and _two_digits(reason.payment_method_advice_code) not in _NEVER_ADVICE
        and _two_digits(reason.payment_method_result_code) not in _NEVER_RESULTS
    )


def _bar_of(reason: StatusReason, network: str) -> Bar:
    advice = _two_digits(reason.payment_method_advice_code)
    result = _two_digits(reason.payment_method_result_code)
    # A card whose network is not shown may be Visa's.
    goes_by_visa = network in ("VISA", "") and reason.advised_action not in ("RETRY_LATER", "UPDATE_DATA")
    if (
        reason.advised_action == "STOP_ALL_PAYMENTS"
        or advice in _NEVER_ADVICE
        or result in _NEVER_RESULTS
        or (goes_by_visa and result in _NEVER_AT_VISA)
    ):
        return Bar.CARD
    if (
        reason.decline_type == "HARD_DECLINE"
        or reason.advised_action == "UPDATE_DATA"
        or advice == _NEW_DETAILS_ADVICE
    ):
        return Bar.METHOD
    is_final = _asks_to_authenticate(reason) or reason.advised_action == "DO_NOT_RETRY"
    return Bar.INVOICE if is_final else Bar.NOTHING


def _asks_to_authenticate(reason: StatusReason) -> bool:
    result = _two_digits(reason.payment_method_result_code)
    return reason.code == "AUTHENTICATION_REQUIRED" or result == _AUTHENTICATE_RESULT


def _two_digits(code: str | int | None) -> str:
    return "" if code is None else str(code).strip().upper().zfill(2)


def _as_code(name: str) -> str:
    return re.sub(r"[^a-z0-9]+", "_", name.lower())[:64] or "declined"
