"""The ways in which a call is refused, and the status that each error has on either transport."""

import math
from dataclasses import dataclass

import structlog
from grpc import StatusCode

from paidup.checkout import errors as checkout
from paidup.infra.errors import ErrorFamily, Later, PaidupError, ReadOnly, describe
from paidup.payments.submitting import NotFound
from paidup.providers.errors import ProviderError
from paidup.usage.entries import UnknownPosition
from paidup.wallet import errors as wallet

log = structlog.get_logger()


class InvalidArgument(PaidupError):
    pass


class Unauthenticated(PaidupError):
    pass


class PermissionDenied(PaidupError):
    pass


class Unimplemented(PaidupError):
    pass


class TooLarge(PaidupError):
    pass


class Overloaded(PaidupError):
    pass


class DeadlineExceeded(PaidupError):
    pass


class KeysUnavailable(PaidupError):
    def __init__(self) -> None:
        super().__init__("the keys of the token's issuer cannot be fetched; try again")


class TooManyCalls(PaidupError):
    def __init__(self, retry_in_seconds: int) -> None:
        super().__init__(
            f"this user has made too many calls that reach a provider; try again in {retry_in_seconds} s"
        )
        self.retry_in_seconds = retry_in_seconds


@dataclass(frozen=True)
class Refusal:
    code: StatusCode
    # For programs, as `message` is for people. docs/api.md lists them.
    reason: str
    message: str
    retry_in_seconds: int | None = None

    @property
    def metadata(self) -> dict[str, str]:
        """gRPC's trailers, or HTTP's headers."""
        retry = {} if self.retry_in_seconds is None else {"retry-after": str(self.retry_in_seconds)}
        return {"paidup-reason": self.reason, **retry}


REFUSALS: dict[type[Exception], tuple[StatusCode, str]] = {
    InvalidArgument: (StatusCode.INVALID_ARGUMENT, "invalid_argument"),
    Unauthenticated: (StatusCode.UNAUTHENTICATED, "unauthenticated"),
    PermissionDenied: (StatusCode.PERMISSION_DENIED, "permission_denied"),
    Unimplemented: (StatusCode.UNIMPLEMENTED, "unimplemented"),
    TooLarge: (StatusCode.RESOURCE_EXHAUSTED, "request_too_large"),
    Overloaded: (StatusCode.RESOURCE_EXHAUSTED, "overloaded"),
    DeadlineExceeded: (StatusCode.DEADLINE_EXCEEDED, "deadline_exceeded"),
    KeysUnavailable: (StatusCode.UNAVAILABLE, "issuer_unavailable"),
    TooManyCalls: (StatusCode.RESOURCE_EXHAUSTED, "too_many_calls"),
    ReadOnly: (StatusCode.FAILED_PRECONDITION, "read_only"),
    NotFound: (StatusCode.NOT_FOUND, "not_found"),
    UnknownPosition: (StatusCode.INVALID_ARGUMENT, "unknown_page_token"),
    checkout.BadOrder: (StatusCode.INVALID_ARGUMENT, "invalid_argument"),
    checkout.KeyReused: (StatusCode.ALREADY_EXISTS, "key_reused"),
    checkout.TooManyCheckouts: (StatusCode.RESOURCE_EXHAUSTED, "too_many_checkouts"),
    wallet.AlreadyExpired: (StatusCode.INVALID_ARGUMENT, "already_expired"),
    wallet.KeyReused: (StatusCode.ALREADY_EXISTS, "key_reused"),
    wallet.NoSuchSpend: (StatusCode.NOT_FOUND, "not_found"),
    wallet.Overflow: (StatusCode.INVALID_ARGUMENT, "wallet_overflow"),
    wallet.SpendReversed: (StatusCode.FAILED_PRECONDITION, "spend_reversed"),
    wallet.TooFewCredits: (StatusCode.FAILED_PRECONDITION, "too_few_credits"),
    wallet.WalletClosed: (StatusCode.FAILED_PRECONDITION, "wallet_closed"),
}
_OUTAGES = {
    ErrorFamily.DATABASE: ("database_unavailable", "the database is not answering"),
    ErrorFamily.REDIS: ("redis_unavailable", "Redis is not answering"),
    ErrorFamily.BUDGET: ("request_budget_spent", "a provider's request budget is spent"),
    ErrorFamily.WAITING: ("busy", "other work for this user is under way"),
}
_PROVIDER_OUTAGE = ("provider_unavailable", "a provider is busy or not answering as it should")


def report(error: Exception) -> Refusal:
    """What to tell the caller. What is not the caller's business goes to the log instead."""
    if isinstance(error, checkout.NotPossible):
        return Refusal(StatusCode.FAILED_PRECONDITION, error.reason, str(error))
    if known := REFUSALS.get(type(error)):
        return Refusal(*known, str(error), getattr(error, "retry_in_seconds", None))
    if isinstance(error, ProviderError | Later):
        log.warning("call_unavailable", cause=describe(error))
        reason, words = _OUTAGES.get(error.family, _PROVIDER_OUTAGE)
        if error.family in (ErrorFamily.BUDGET, ErrorFamily.THROTTLED) and isinstance(error, Later):
            seconds = math.ceil(error.retry_in)
            return Refusal(StatusCode.UNAVAILABLE, reason, f"{words}; try again in {seconds} s", seconds)
        return Refusal(StatusCode.UNAVAILABLE, reason, f"{words}; try again")
    log.error("call_failed", exc_info=error)
    return Refusal(StatusCode.INTERNAL, "internal", "internal error")
