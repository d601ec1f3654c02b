"""The bodies that Primer accepts."""

from typing import Annotated, Literal, TypeVar

import msgspec
from msgspec import Meta

from paidup.devtools.sandbox.primer.errors import PrimerError, invalid_request
from paidup.devtools.sandbox.wire import Json

Amount = Annotated[int, Meta(ge=0, le=2**63 - 1)]
PositiveAmount = Annotated[int, Meta(ge=1)]
Reference = Annotated[str, Meta(min_length=1, max_length=255)]
Currency = Annotated[str, Meta(pattern=r"\A[A-Z]{3}\Z")]


class Body(msgspec.Struct, forbid_unknown_fields=True, rename="camel", omit_defaults=True, kw_only=True):
    pass


class Operation(Body, kw_only=True):
    expand: list[Literal["transactions.events"]] | None = None


class Capture(Operation):
    amount: PositiveAmount | None = None
    final: bool = True
    metadata: Json | None = None


class Cancel(Operation):
    reason: str | None = None


class Refund(Operation):
    amount: PositiveAmount | None = None
    order_id: Annotated[str, Meta(max_length=255)] | None = None
    reason: str | None = None
    transaction_event_id: str | None = None


class MethodOptions(Body, forbid_unknown_fields=False):
    vault_on_success: bool | None = None
    payment_type: Literal["FIRST_PAYMENT", "ECOMMERCE", "SUBSCRIPTION", "UNSCHEDULED"] | None = None
    first_payment_reason: Literal["CardOnFile", "Recurring", "Unscheduled"] | None = None


class Charge(Operation):
    """A saved token brings no session with it, so the order's fields are all required."""

    payment_method_token: str
    order_id: Reference
    customer_id: Reference
    amount: Amount
    currency_code: Currency
    order: Json | None = None
    customer: Json | None = None
    metadata: Json | None = None
    payment_method: MethodOptions | None = None


class ClientSession(Body):
    order_id: Reference | None = None
    customer_id: Reference | None = None
    amount: Amount | None = None
    currency_code: Currency | None = None
    order: Json | None = None
    customer: Json | None = None
    metadata: Json | None = None
    payment_method: MethodOptions | None = None


class SessionUpdate(ClientSession, kw_only=True):
    client_token: str


Shape = TypeVar("Shape", bound=Body)


def read_body(body: bytes, shape: type[Shape]) -> Shape:
    try:
        request = msgspec.json.decode(body or b"{}", type=shape)
    except (msgspec.DecodeError, UnicodeDecodeError, RecursionError) as error:
        raise invalid_request("$", str(error)) from None
    if "" in (getattr(request, "metadata", None) or ()):
        raise PrimerError(400, "MetadataContainsEmptyKey", "The metadata has an empty key.")
    return request


def payment_fields(request: Charge | ClientSession, method: Json) -> Json:
    """What a payment made with `method` takes over from the request."""
    options = request.payment_method or MethodOptions()
    return {
        "orderId": request.order_id,
        "customerId": request.customer_id,
        "amount": request.amount,
        "currencyCode": request.currency_code,
        "metadata": request.metadata,
        "paymentMethod": method | {"paymentType": options.payment_type},
        "vaultOnSuccess": options.vault_on_success and not method.get("isVaulted"),
    }
