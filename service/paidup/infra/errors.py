"""Shared errors. The class decides whether a job waits, retries or is dead."""

from enum import StrEnum


class ErrorFamily(StrEnum):
    """Groups errors that have the same remedy."""

    WAITING = "waiting"
    DATABASE = "database"
    REDIS = "redis"
    READ_ONLY = "read_only"
    BUDGET = "budget"
    THROTTLED = "throttled"
    AUTHENTICATION = "authentication"
    PROVIDER_DOWN = "provider_down"
    PROVIDER_ERROR = "provider_error"
    REJECTED = "rejected"
    PAYLOAD = "payload"
    UNKNOWN_KIND = "unknown_kind"
    TIMEOUT = "timeout"
    WORKER_LOST = "worker_lost"
    OPERATOR = "operator"
    BUG = "bug"
    OTHER = "other"


class PaidupError(Exception):
    """An expected failure, with a message for an operator. A job retries it a limited number of times."""

    family = ErrorFamily.OTHER


class RetryLater(PaidupError):
    """Something that the work needs is busy or down. Waiting uses none of a job's attempts."""

    family = ErrorFamily.WAITING
    # The provider refuses this work while it serves other work.
    is_singled_out = False

    def __init__(self, message: str, retry_in: float = 1.0) -> None:
        super().__init__(message)
        self.retry_in = retry_in


class Fatal(PaidupError):
    """Trying again cannot help. The work becomes a dead letter."""


class RedisUnavailable(RetryLater):
    family = ErrorFamily.REDIS

    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"Redis is unavailable ({describe(cause)})")


class ReadOnly(RetryLater):
    family = ErrorFamily.READ_ONLY
    MESSAGE = "paidup is read-only (PAIDUP_READ_ONLY), so it changes no balance and writes to no provider"

    def __init__(self) -> None:
        super().__init__(self.MESSAGE, retry_in=3600)


class NotFound(PaidupError):
    pass


class RefusalReason(StrEnum):
    NOT_FOR_SALE = "not_for_sale"
    NOTHING_TO_PAY = "nothing_to_pay"
    ALREADY_SUBSCRIBED = "already_subscribed"
    PAYMENT_UNDER_WAY = "payment_under_way"
    BILLING_COUNTRY_NEEDED = "billing_country_needed"
    UNSUPPORTED_CURRENCY = "unsupported_currency"
    SUBSCRIPTION_ENDED = "subscription_ended"
    NO_PAYMENT_METHOD = "no_payment_method"
    PAYMENT_METHOD_BLOCKED = "payment_method_blocked"
    NOT_A_TOP_UP = "not_a_top_up"
    NOT_RESUMABLE = "not_resumable"
    CURRENCY_MISMATCH = "currency_mismatch"
    INCOMPATIBLE_ITEMS = "incompatible_items"
    QUANTITY_NOT_ALLOWED = "quantity_not_allowed"
    COUPON_EXPIRED = "coupon_expired"
    COUPON_NOT_APPLICABLE = "coupon_not_applicable"
    COUPON_USED = "coupon_used"
    PRICE_CHANGED = "price_changed"
    NO_TRIAL = "no_trial"
    TRIAL_USED = "trial_used"
    PAST_DUE = "past_due"
    CHANGE_UNDER_WAY = "change_under_way"
    NOT_CHANGEABLE = "not_changeable"
    SUBSCRIPTION_ENDING = "subscription_ending"
    REFUSED_BY_CHARGEBEE = "refused_by_chargebee"


class NotPossible(PaidupError):
    """The values are well formed, but the catalog or the customer's state does not allow it."""

    def __init__(self, reason: RefusalReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def family_of(error: BaseException) -> ErrorFamily:
    return error.family if isinstance(error, PaidupError) else ErrorFamily.BUG


def describe(error: BaseException) -> str:
    """Return one bounded line about an error, safe to store and to log."""
    text = str(error)
    if not isinstance(error, PaidupError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return printable(text[:500])


def printable(text: str) -> str:
    """Spell out control characters, so that untrusted text cannot steer a terminal or break a query."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)
