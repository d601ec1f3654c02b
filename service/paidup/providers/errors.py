"""The errors of a call to a provider."""

from paidup.infra.errors import ErrorFamily, Fatal, PaidupError, RetryLater


class ProviderError(PaidupError):
    pass


class NotSent(RetryLater, ProviderError):
    """The request never left: an open circuit, a spent budget, or no connection."""

    family = ErrorFamily.PROVIDER_DOWN


class BudgetSpent(NotSent):
    family = ErrorFamily.BUDGET


class BudgetUnknown(NotSent):
    family = ErrorFamily.REDIS


class Unavailable(RetryLater, ProviderError):
    """The provider is down or throttling, or does not accept our key. No fault of this request."""

    family = ErrorFamily.PROVIDER_DOWN


class Throttled(Unavailable):
    family = ErrorFamily.THROTTLED

    def __init__(self, message: str, retry_in: float, *, is_singled_out: bool) -> None:
        super().__init__(message, retry_in)
        self.is_singled_out = is_singled_out


class KeyRefused(Unavailable):
    family = ErrorFamily.AUTHENTICATION


class CallFailed(ProviderError):
    """This request timed out or got a server error while the provider seems otherwise healthy."""

    family = ErrorFamily.PROVIDER_ERROR


class Unconfirmed(CallFailed):
    """The answer to a write cannot be read, so it is not known what the provider did."""


class Rejected(Fatal, ProviderError):
    """The provider understood the request and said no."""

    family = ErrorFamily.REJECTED

    def __init__(self, provider: str, status: int, code: str, parameter: str = "") -> None:
        super().__init__(f"{provider} answered {status} {code} {parameter}".strip())
        self.status = status
        self.code = code
        self.parameter = parameter


class Unreadable(Fatal, ProviderError):
    """A payload lacks something that we need, or holds it in a form that we do not know."""

    family = ErrorFamily.PAYLOAD
