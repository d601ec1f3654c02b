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
Text = Annotated[str, Meta(max_length=255)]
Email = Annotated[str, Meta(pattern=r"\A[^@\s]+@[^@\s]+\.[^@\s]+\Z")]

# ISO 3166-1's officially assigned codes, so not XI or XK.
_COUNTRIES = """
    AD AE AF AG AI AL AM AO AQ AR AS AT AU AW AX AZ BA BB BD BE BF BG BH BI BJ BL BM BN BO BQ BR BS BT BV
    BW BY BZ CA CC CD CF CG CH CI CK CL CM CN CO CR CU CV CW CX CY CZ DE DJ DK DM DO DZ EC EE EG EH ER ES
    ET FI FJ FK FM FO FR GA GB GD GE GF GG GH GI GL GM GN GP GQ GR GS GT GU GW GY HK HM HN HR HT HU ID IE
    IL IM IN IO IQ IR IS IT JE JM JO JP KE KG KH KI KM KN KP KR KW KY KZ LA LB LC LI LK LR LS LT LU LV LY
    MA MC MD ME MF MG MH MK ML MM MN MO MP MQ MR MS MT MU MV MW MX MY MZ NA NC NE NF NG NI NL NO NP NR NU
    NZ OM PA PE PF PG PH PK PL PM PN PR PS PT PW PY QA RE RO RS RU RW SA SB SC SD SE SG SH SI SJ SK SL SM
    SN SO SR SS ST SV SX SY SZ TC TD TF TG TH TJ TK TL TM TN TO TR TT TV TW TZ UA UG UM US UY UZ VA VC VE
    VG VI VN VU WF WS YE YT ZA ZM ZW
"""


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


class LineItem(Body, forbid_unknown_fields=False):
    amount: Amount
    item_id: Reference | None = None
    name: Text | None = None
    description: Text | None = None
    quantity: int | None = None
    discount_amount: Amount = 0
    tax_amount: Amount = 0

    @property
    def total(self) -> int:
        quantity = 1 if self.quantity is None else self.quantity
        return self.amount * quantity - self.discount_amount + self.tax_amount


class Order(Body, forbid_unknown_fields=False):
    line_items: list[LineItem] | None = None
    country_code: str | None = None

    def __post_init__(self) -> None:
        if self.country_code is not None and self.country_code not in _COUNTRIES.split():
            raise ValueError("countryCode is not an ISO 3166-1 code")


class Customer(Body, forbid_unknown_fields=False):
    email_address: Email | None = None


class VaultRequest(Body):
    customer_id: Reference


class Charge(Operation):
    """A saved token brings no session with it, so the order's fields are all required."""

    payment_method_token: str
    order_id: Reference
    customer_id: Reference
    amount: Amount
    currency_code: Currency
    order: Order | None = None
    customer: Customer | None = None
    metadata: Json | None = None
    payment_method: MethodOptions | None = None


class ClientSession(Body):
    order_id: Reference | None = None
    customer_id: Reference | None = None
    amount: Amount | None = None
    currency_code: Currency | None = None
    order: Order | None = None
    customer: Customer | None = None
    metadata: Json | None = None
    payment_method: MethodOptions | None = None

    def priced(self) -> "ClientSession":
        """An `amount` overrides the line items. Without one, their total is what is paid."""
        if self.amount is not None or not (self.order and self.order.line_items):
            return self
        return msgspec.structs.replace(self, amount=sum(item.total for item in self.order.line_items))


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
