"""Why a checkout is refused."""

import math
from datetime import timedelta

from paidup.infra.errors import PaidupError


class BadOrder(PaidupError):
    """The request's values are invalid."""


class KeyReused(PaidupError):
    def __init__(self) -> None:
        super().__init__("this idempotency_key was used for a checkout with other values")


class TooManyCheckouts(PaidupError):
    def __init__(self, cause: str, wait: timedelta) -> None:
        self.retry_in_seconds = math.ceil(wait.total_seconds())
        super().__init__(f"this user has had too many {cause}; try again in {self.retry_in_seconds} s")


class UnknownCoupon(PaidupError):
    def __init__(self) -> None:
        super().__init__("one of coupon_codes names no coupon")


class InvalidBillingDetails(PaidupError):
    """Its message names the field, and never quotes the value."""

    def __init__(self, field: str, problem: str) -> None:
        super().__init__(f"billing_details.{field} {problem}")
