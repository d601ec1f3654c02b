"""The calls, declared once for both clients."""

import uuid
from collections.abc import Callable, Coroutine
from dataclasses import dataclass
from datetime import UTC, date, datetime
from functools import wraps
from typing import Any, Generic, ParamSpec, overload

from google.protobuf.message import Message

from paidup.client.transport import AsyncTransport, Response, SyncTransport
from paidup.v1 import billing_pb2 as api

Arguments = ParamSpec("Arguments")
# The longest that a failed block waits for its hold's release, which expiry would make anyway.
RELEASE_SECONDS = 5
# A user's own token may submit 20 times a minute.
SUBMIT_EVERY_SECONDS = 3
UNFINISHED = (api.PAYMENT_STATUS_PENDING, api.PAYMENT_STATUS_PROCESSING)


class _Rpc(Generic[Arguments, Response]):
    """A method that takes the arguments of `build`. On the async client it returns a coroutine."""

    def __init__(self, build: Callable[Arguments, Message], response_type: type[Response]) -> None:
        self._build = build
        self._response_type = response_type

    @overload
    def __get__(self, client: SyncTransport, owner: type) -> Callable[Arguments, Response]: ...
    @overload
    def __get__(
        self, client: AsyncTransport, owner: type
    ) -> Callable[Arguments, Coroutine[Any, Any, Response]]: ...
    @overload
    def __get__(self, client: None, owner: type) -> Callable[..., Any]: ...
    def __get__(self, client: Any, owner: type) -> Any:
        @wraps(self._build, updated=())
        def call(*args: Any, **kwargs: Any) -> Any:
            return client._send(self._request(*args, **kwargs), self._response_type)

        @wraps(self._build, updated=())
        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        return call_async if issubclass(owner, AsyncTransport) else call

    def _request(self, *args: Any, **kwargs: Any) -> Message:
        """Build the request, with a new key unless one is given. An empty one is left to be refused."""
        request: Any = self._build(*args, **kwargs)
        key_field = "idempotency_key"
        if isinstance(request, api.ReverseSpendRequest):  # Its idempotency_key is the spend's.
            key_field = "reversal_key" if request.HasField("credits") else ""
        if key_field in request.DESCRIPTOR.fields_by_name and kwargs.get(key_field) is None:
            setattr(request, key_field, uuid.uuid4().hex)
        built: Message = request
        return built


def _get_current_usage(user_id: str) -> Message:
    """Read a user's balance, what is held, and their subscription."""
    return api.GetCurrentUsageRequest(user_id=user_id)


def _spend_credits(
    user_id: str,
    credits: int,
    *,
    idempotency_key: str | None = None,
    description: str = "",
    feature: str = "",
    allow_debt: bool = False,
) -> Message:
    """Take credits, all or nothing. Raises `TooFewCredits`."""
    return api.SpendCreditsRequest(
        user_id=user_id,
        credits=credits,
        idempotency_key=idempotency_key or "",
        description=description,
        feature=feature,
        allow_debt=allow_debt,
    )


def _reverse_spend(
    user_id: str,
    *,
    entry_id: str = "",
    idempotency_key: str = "",
    credits: int | None = None,
    reversal_key: str | None = None,
    reason: str = "",
) -> Message:
    """Give back `credits` of the spend with this entry or key, or all that is left of it."""
    return api.ReverseSpendRequest(
        user_id=user_id,
        entry_id=entry_id,
        idempotency_key=idempotency_key,
        credits=credits,
        reversal_key=reversal_key or "",
        reason=reason,
    )


def _grant_credits(
    user_id: str,
    credits: int,
    *,
    reason: str,
    idempotency_key: str | None = None,
    expires_at: datetime | None = None,
    description: str = "",
    operator: str = "",
) -> Message:
    """Give credits that nobody paid for. Only staff can read `reason`; the user reads `description`."""
    request = api.GrantCreditsRequest(
        user_id=user_id,
        credits=credits,
        reason=reason,
        idempotency_key=idempotency_key or "",
        description=description,
        operator=operator,
    )
    if expires_at is not None:
        if expires_at.utcoffset() is None:
            raise ValueError("expires_at has no time zone")
        request.expires_at.FromDatetime(expires_at)
    return request


def _hold_credits(
    user_id: str,
    credits: int,
    *,
    idempotency_key: str | None = None,
    description: str = "",
    feature: str = "",
    ttl_seconds: int = 0,
) -> Message:
    """Set credits aside, for work that another process will end. Otherwise use `hold`."""
    return api.HoldCreditsRequest(
        user_id=user_id,
        credits=credits,
        idempotency_key=idempotency_key or "",
        description=description,
        feature=feature,
        ttl_seconds=ttl_seconds,
    )


def _capture_hold(user_id: str, hold_id: str, credits: int) -> Message:
    """Spend all or part of a hold. Raises `HoldExpired`, `HoldReleased` or `MoreThanHeld`."""
    return api.CaptureHoldRequest(user_id=user_id, hold_id=hold_id, credits=credits)


def _release_hold(user_id: str, hold_id: str) -> Message:
    """Give a whole hold back. Raises `HoldCaptured`."""
    return api.ReleaseHoldRequest(user_id=user_id, hold_id=hold_id)


def _get_usage_history(user_id: str, start_date: date | None = None, end_date: date | None = None) -> Message:
    """Read the credits spent by UTC day and feature; by default in the last 30 days."""
    return api.GetUsageHistoryRequest(
        user_id=user_id, start_date=str(start_date or ""), end_date=str(end_date or "")
    )


class Calls:
    get_current_usage = _Rpc(_get_current_usage, api.GetCurrentUsageResponse)
    spend_credits = _Rpc(_spend_credits, api.SpendCreditsResponse)
    reverse_spend = _Rpc(_reverse_spend, api.ReverseSpendResponse)
    grant_credits = _Rpc(_grant_credits, api.GrantCreditsResponse)
    hold_credits = _Rpc(_hold_credits, api.HoldCreditsResponse)
    capture_hold = _Rpc(_capture_hold, api.CaptureHoldResponse)
    release_hold = _Rpc(_release_hold, api.ReleaseHoldResponse)
    get_usage_history = _Rpc(_get_usage_history, api.GetUsageHistoryResponse)

    # These take their request's fields as keywords.
    submit_paid_invoice = _Rpc(api.SubmitPaidInvoiceRequest, api.SubmitPaidInvoiceResponse)
    list_ledger_entries = _Rpc(api.ListLedgerEntriesRequest, api.ListLedgerEntriesResponse)
    list_events = _Rpc(api.ListEventsRequest, api.ListEventsResponse)
    list_products = _Rpc(api.ListProductsRequest, api.ListProductsResponse)
    get_quote = _Rpc(api.GetQuoteRequest, api.GetQuoteResponse)
    create_checkout = _Rpc(api.CreateCheckoutRequest, api.CreateCheckoutResponse)
    change_subscription = _Rpc(api.ChangeSubscriptionRequest, api.ChangeSubscriptionResponse)
    cancel_subscription = _Rpc(api.CancelSubscriptionRequest, api.CancelSubscriptionResponse)
    resume_subscription = _Rpc(api.ResumeSubscriptionRequest, api.ResumeSubscriptionResponse)
    update_billing_details = _Rpc(api.UpdateBillingDetailsRequest, api.UpdateBillingDetailsResponse)
    list_invoices = _Rpc(api.ListInvoicesRequest, api.ListInvoicesResponse)
    get_invoice_pdf = _Rpc(api.GetInvoicePdfRequest, api.GetInvoicePdfResponse)
    list_payment_methods = _Rpc(api.ListPaymentMethodsRequest, api.ListPaymentMethodsResponse)
    set_up_payment_method = _Rpc(api.SetUpPaymentMethodRequest, api.SetUpPaymentMethodResponse)
    set_default_payment_method = _Rpc(api.SetDefaultPaymentMethodRequest, api.SetDefaultPaymentMethodResponse)
    remove_payment_method = _Rpc(api.RemovePaymentMethodRequest, api.RemovePaymentMethodResponse)
    set_auto_top_up = _Rpc(api.SetAutoTopUpRequest, api.SetAutoTopUpResponse)


# With slots, so that a misspelt `cost` is an error and not a charge for the whole hold.
@dataclass(slots=True)
class Hold:
    """Credits that are set aside while a `with` block runs."""

    id: str
    credits: int
    expires_at: datetime
    # What is captured when the block ends. At first it is all that is held. Zero releases the hold.
    cost: int
    # The wallet's, after the hold and then after its end.
    balance: int
    # The capture's spend, for `reverse_spend`.
    entry_id: str | None = None

    @classmethod
    def of(cls, answer: api.HoldCreditsResponse, credits: int) -> "Hold":
        return cls(answer.hold_id, credits, answer.expires_at.ToDatetime(UTC), credits, answer.balance)

    def note_not_released(self, failure: BaseException, cause: Exception) -> None:
        failure.add_note(
            f"Hold {self.id} was not released ({cause}). If open, it expires at {self.expires_at}."
        )
