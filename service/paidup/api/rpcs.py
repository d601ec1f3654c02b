"""The RPCs that are served, and who may call each. An RPC that is not listed here is closed to everyone."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from paidup.api import cards, checkout, events, fields, holds, invoices, top_ups
from paidup.api.auth import Authenticator, Caller
from paidup.api.errors import InvalidArgument, PermissionDenied
from paidup.api.service import Call, Service
from paidup.infra.database import Deadlocked, SchemaChanged
from paidup.infra.errors import ReadOnly
from paidup.v1 import billing_pb2 as api

_DESCRIPTOR = api.DESCRIPTOR.services_by_name["BillingService"]
SERVICE: str = _DESCRIPTOR.full_name
REQUEST_TYPES: dict[str, type[Message]] = {
    method.name: GetMessageClass(method.input_type) for method in _DESCRIPTOR.methods
}
# No user has an empty id.
_ANONYMOUS = Caller("")


@dataclass(frozen=True, slots=True)
class Rpc:
    handler: Callable[[Service, Any, Call], Awaitable[Message]]
    # An end user may call it only with their own user_id.
    open_to_end_users: bool = False
    only_reads: bool = False
    # It takes no user_id, and needs no token.
    is_public: bool = False

    async def run(
        self, service: Service, request: Any, caller: Caller, seconds_left: float | None
    ) -> Message:
        if (
            caller.user_id is not None
            and not self.is_public
            and fields.id_of("user_id", request.user_id) != caller.user_id
        ):
            raise PermissionDenied("user_id is not the token's own user")
        if service.read_only and not self.only_reads:
            raise ReadOnly
        call = Call(caller, seconds_left)
        try:
            return await self.handler(service, request, call)
        except (SchemaChanged, Deadlocked):  # Every call is safe to repeat.
            return await self.handler(service, request, call)


RPCS = {
    "GetCurrentUsage": Rpc(Service.get_current_usage, open_to_end_users=True, only_reads=True),
    "ListLedgerEntries": Rpc(Service.list_ledger_entries, open_to_end_users=True, only_reads=True),
    "SubmitPaidInvoice": Rpc(Service.submit_paid_invoice, open_to_end_users=True),
    "ListProducts": Rpc(checkout.list_products, open_to_end_users=True, only_reads=True, is_public=True),
    "GetQuote": Rpc(checkout.get_quote, open_to_end_users=True),
    "CreateCheckout": Rpc(checkout.create_checkout, open_to_end_users=True),
    "ChangeSubscription": Rpc(checkout.change_subscription, open_to_end_users=True),
    "UpdateBillingDetails": Rpc(checkout.update_billing_details, open_to_end_users=True),
    "SetAutoTopUp": Rpc(top_ups.set_auto_top_up, open_to_end_users=True),
    "CancelSubscription": Rpc(Service.cancel_subscription, open_to_end_users=True),
    "ResumeSubscription": Rpc(Service.resume_subscription, open_to_end_users=True),
    "ListInvoices": Rpc(invoices.list_invoices, open_to_end_users=True, only_reads=True),
    # It changes nothing, but it is a POST, and a read-only paidup promises to send only GET.
    "GetInvoicePdf": Rpc(invoices.get_invoice_pdf, open_to_end_users=True),
    "ListPaymentMethods": Rpc(cards.list_payment_methods, open_to_end_users=True, only_reads=True),
    "SetUpPaymentMethod": Rpc(cards.set_up_payment_method, open_to_end_users=True),
    "SetDefaultPaymentMethod": Rpc(cards.set_default_payment_method, open_to_end_users=True),
    "RemovePaymentMethod": Rpc(cards.remove_payment_method, open_to_end_users=True),
    "SpendCredits": Rpc(Service.spend_credits),
    "ReverseSpend": Rpc(Service.reverse_spend),
    "GrantCredits": Rpc(Service.grant_credits),
    "HoldCredits": Rpc(holds.hold_credits),
    "CaptureHold": Rpc(holds.capture_hold),
    "ReleaseHold": Rpc(holds.release_hold),
    "GetUsageHistory": Rpc(holds.get_usage_history, open_to_end_users=True, only_reads=True),
    "ListEvents": Rpc(events.list_events, only_reads=True),
}


def read_binary(body: bytes, kind: type[Message]) -> Message:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidArgument(f"the request is not a valid {kind.__name__}") from None


async def caller_of(auth: Authenticator, method: str, authorization: str) -> Caller:
    """A token that is sent is checked, even where none is needed."""
    if not authorization and method in RPCS and RPCS[method].is_public:
        return _ANONYMOUS
    return await auth.identify(authorization)


def permitted(method: str, caller: Caller) -> Rpc:
    rpc = RPCS.get(method)
    if rpc is None:
        raise PermissionDenied(f"{method} is closed")
    if caller.user_id is not None and not rpc.open_to_end_users:
        raise PermissionDenied(f"{method} needs the service token")
    return rpc
