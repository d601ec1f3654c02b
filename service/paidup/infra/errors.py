"""How work says that it could not finish. Any other exception is retried a limited number of times."""

from enum import StrEnum


class ErrorFamily(StrEnum):
    """What errors with one remedy have in common. docs/jobs.md explains each."""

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
    """A failure that we expect, with a message that is fit for an operator."""

    family = ErrorFamily.OTHER


class RetryLater(PaidupError):
    """Nothing is wrong with the work; something that it needs is busy or down. Uses no attempt."""

    family = ErrorFamily.WAITING
    # What it needs refuses this work while serving other work.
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


def family_of(error: BaseException) -> ErrorFamily:
    return error.family if isinstance(error, PaidupError) else ErrorFamily.BUG


def describe(error: BaseException) -> str:
    """One bounded line about an error, safe to store and to log."""
    text = str(error)
    if not isinstance(error, PaidupError):
        text = f"{type(error).__name__}: {text}" if text else type(error).__name__
    return printable(text[:500])


def printable(text: str) -> str:
    """Spell out control characters, so that foreign text cannot steer a terminal or upset Postgres."""
    return "".join(char if char.isprintable() else repr(char)[1:-1] for char in text)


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
    NOT_RESUMABLE = "not_resumable"
    REFUSED_BY_CHARGEBEE = "refused_by_chargebee"


class NotPossible(PaidupError):
    """The values are well formed, but the catalog or the customer's state does not allow it."""

    def __init__(self, reason: RefusalReason, message: str) -> None:
        super().__init__(message)
        self.reason = reason
