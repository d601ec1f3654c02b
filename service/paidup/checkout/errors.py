"""Why a checkout, or a change to a subscription, is refused."""

import math
from datetime import timedelta
from enum import StrEnum

from paidup.infra.errors import PaidupError


class Reason(StrEnum):
    NOT_FOR_SALE = "not_for_sale"
    NOTHING_TO_PAY = "nothing_to_pay"
    ALREADY_SUBSCRIBED = "already_subscribed"
    PAYMENT_UNDER_WAY = "payment_under_way"
    BILLING_COUNTRY_NEEDED = "billing_country_needed"
    UNSUPPORTED_CURRENCY = "unsupported_currency"
    SUBSCRIPTION_ENDED = "subscription_ended"
    NOT_RESUMABLE = "not_resumable"
    REFUSED_BY_CHARGEBEE = "refused_by_chargebee"


class BadOrder(PaidupError):
    """Other values are needed."""


class NotPossible(PaidupError):
    """The values are well formed, but the catalog or the customer's state does not allow it."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


class KeyReused(PaidupError):
    def __init__(self) -> None:
        super().__init__("this idempotency_key was used for a checkout with other values")


class TooManyCheckouts(PaidupError):
    def __init__(self, cause: str, wait: timedelta) -> None:
        self.retry_in_seconds = math.ceil(wait.total_seconds())
        super().__init__(f"this user has had too many {cause}; try again in {self.retry_in_seconds} s")
