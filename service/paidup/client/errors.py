"""What a call can raise: a class for each status, and below those for the reasons that a backend acts on."""

from grpc import StatusCode


class CallError(Exception):
    """`reason` is paidup's stable code. It is empty if the error came from gRPC itself."""

    def __init__(
        self,
        message: str,
        code: StatusCode = StatusCode.UNKNOWN,
        reason: str = "",
        retry_after: float | None = None,
        key: str = "",
    ) -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason
        # Seconds, if the server knows how long to wait.
        self.retry_after = retry_after
        # The call's idempotency_key, or a partial reversal's reversal_key. Send it again to repeat the call.
        self.key = key


class OutcomeUnknown(CallError):
    """The call may have taken effect. Repeating it with the same key is safe, and tells."""


class Unavailable(OutcomeUnknown):
    """No attempt was answered before the deadline."""


class InternalError(OutcomeUnknown):
    pass


class InvalidArgument(CallError):
    pass


class Unauthenticated(CallError):
    pass


class PermissionDenied(CallError):
    pass


class NotFound(CallError):
    pass


class KeyReused(CallError):
    pass


class LimitReached(CallError):
    pass


class Unimplemented(CallError):
    """The server is older than this client."""


class FailedPrecondition(CallError):
    pass


class MoreThanHeld(InvalidArgument):
    pass


class TooFewCredits(FailedPrecondition):
    pass


class SpendReversed(FailedPrecondition):
    pass


class MoreThanSpent(FailedPrecondition):
    pass


class WalletClosed(FailedPrecondition):
    pass


class HoldCaptured(FailedPrecondition):
    pass


class HoldReleased(FailedPrecondition):
    pass


class HoldExpired(FailedPrecondition):
    pass


class PageTokenExpired(FailedPrecondition):
    """Events after the token are no longer kept."""


class FeedRestored(FailedPrecondition):
    """The database has been restored to before the token."""


BY_CODE: dict[StatusCode, type[CallError]] = {
    StatusCode.INVALID_ARGUMENT: InvalidArgument,
    StatusCode.UNAUTHENTICATED: Unauthenticated,
    StatusCode.PERMISSION_DENIED: PermissionDenied,
    StatusCode.NOT_FOUND: NotFound,
    StatusCode.ALREADY_EXISTS: KeyReused,
    StatusCode.RESOURCE_EXHAUSTED: LimitReached,
    StatusCode.UNIMPLEMENTED: Unimplemented,
    StatusCode.FAILED_PRECONDITION: FailedPrecondition,
    StatusCode.UNAVAILABLE: Unavailable,
    StatusCode.DEADLINE_EXCEEDED: Unavailable,
    # What gRPC answers when a replica's queue is full, or it shuts down.
    StatusCode.CANCELLED: Unavailable,
}
BY_REASON: dict[str, type[CallError]] = {
    "overloaded": Unavailable,
    "more_than_held": MoreThanHeld,
    "too_few_credits": TooFewCredits,
    "spend_reversed": SpendReversed,
    "more_than_spent": MoreThanSpent,
    "wallet_closed": WalletClosed,
    "hold_captured": HoldCaptured,
    "hold_released": HoldReleased,
    "hold_expired": HoldExpired,
    "page_token_expired": PageTokenExpired,
    "feed_restored": FeedRestored,
}
