"""The RPCs that are served, and who may call each. One that is not listed here is closed to everyone."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from google.protobuf.message import DecodeError, Message
from google.protobuf.message_factory import GetMessageClass

from paidup.api import fields
from paidup.api.auth import Caller
from paidup.api.errors import InvalidArgument, PermissionDenied
from paidup.api.service import Call, Calls
from paidup.infra.database import SchemaChanged
from paidup.infra.errors import ReadOnly
from paidup.v1 import billing_pb2 as api

_DESCRIPTOR = api.DESCRIPTOR.services_by_name["BillingService"]
SERVICE: str = _DESCRIPTOR.full_name
REQUEST_TYPES: dict[str, type[Message]] = {
    method.name: GetMessageClass(method.input_type) for method in _DESCRIPTOR.methods
}
# For each transport.
MAX_CALLS_AT_ONCE = 2000


@dataclass(frozen=True, slots=True)
class Rpc:
    handler: Callable[[Calls, Any, Call], Awaitable[Message]]
    # And then only for their own user_id.
    open_to_end_users: bool = False
    only_reads: bool = False
    names_a_user: bool = True

    async def run(self, calls: Calls, request: Any, caller: Caller, seconds_left: float | None) -> Message:
        if (
            caller.user_id is not None
            and self.names_a_user
            and fields.id_of("user_id", request.user_id) != caller.user_id
        ):
            raise PermissionDenied("user_id is not the token's own user")
        if calls.read_only and not self.only_reads:
            raise ReadOnly
        call = Call(caller, seconds_left)
        try:
            return await self.handler(calls, request, call)
        except SchemaChanged:  # Every call is safe to repeat.
            return await self.handler(calls, request, call)


RPCS = {
    "GetCurrentUsage": Rpc(Calls.get_current_usage, open_to_end_users=True, only_reads=True),
    "ListLedgerEntries": Rpc(Calls.list_ledger_entries, open_to_end_users=True, only_reads=True),
    "SubmitPaidInvoice": Rpc(Calls.submit_paid_invoice, open_to_end_users=True),
    "ListProducts": Rpc(Calls.list_products, open_to_end_users=True, only_reads=True, names_a_user=False),
    "CreateCheckout": Rpc(Calls.create_checkout, open_to_end_users=True),
    "CancelSubscription": Rpc(Calls.cancel_subscription, open_to_end_users=True),
    "ResumeSubscription": Rpc(Calls.resume_subscription, open_to_end_users=True),
    "SpendCredits": Rpc(Calls.spend_credits),
    "ReverseSpend": Rpc(Calls.reverse_spend),
    "GrantCredits": Rpc(Calls.grant_credits),
}


def read_binary(body: bytes, kind: type[Message]) -> Message:
    try:
        return kind.FromString(body)
    except DecodeError:
        raise InvalidArgument(f"the request is not a valid {kind.__name__}") from None


def permitted(method: str, caller: Caller) -> Rpc:
    rpc = RPCS.get(method)
    if rpc is None:
        raise PermissionDenied(f"{method} is closed")
    if caller.user_id is not None and not rpc.open_to_end_users:
        raise PermissionDenied(f"{method} needs the service token")
    return rpc
