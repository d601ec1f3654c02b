"""Cards, and the tokens under which customers have saved them."""

import uuid
from collections import defaultdict
from datetime import UTC, datetime
from typing import Literal

from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.primer.errors import PrimerError
from paidup.devtools.sandbox.primer.times import timestamp
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Json

MethodType = Literal["PAYMENT_CARD", "APPLE_PAY", "GOOGLE_PAY", "PAYPAL", "BANK_ACCOUNT"]

# The methods with no card behind them, and the field that identifies each.
AGREEMENT_FIELDS = {"PAYPAL": "paypalBillingAgreementId", "BANK_ACCOUNT": "gocardlessMandateId"}
CARD_FIELDS = ("analyticsId", "paymentMethodType", "paymentMethodData")


def new_card(
    customer_id: str | None,
    network: str,
    label: str | None = None,
    method_type: MethodType = "PAYMENT_CARD",
    expires_at: float | None = None,
) -> Json:
    """The same label for the same customer gives the same card, and no label a new one."""
    identity = uuid.uuid4() if label is None else uuid.uuid5(uuid.NAMESPACE_OID, ascii((customer_id, label)))
    year, month = ("2099", "03") if expires_at is None else _year_and_month(expires_at)
    data = {
        "last4Digits": f"{identity.int % 10_000:04}",
        "expirationMonth": month,
        "expirationYear": year,
        "network": network,
    }
    if method_type in AGREEMENT_FIELDS:
        data = {AGREEMENT_FIELDS[method_type]: identity.hex[:12].upper()}
    return {"analyticsId": identity.hex, "paymentMethodType": method_type, "paymentMethodData": data}


def has_expired(card: Json, now: float) -> bool:
    """A card works until the end of its month."""
    data = card["paymentMethodData"]
    return "expirationYear" in data and (data["expirationYear"], data["expirationMonth"]) < _year_and_month(
        now
    )


def _year_and_month(time: float) -> tuple[str, str]:
    date = datetime.fromtimestamp(time, UTC)
    return f"{date.year:04}", f"{date.month:02}"


def card_of(method: Json) -> Json:
    return {name: method[name] for name in CARD_FIELDS}


class Vault:
    def __init__(self, clock: Clock, switches: Switches) -> None:
        self._clock = clock
        self._switches = switches
        self._instruments: dict[str, Json] = {}
        self._tokens: defaultdict[str, list[str]] = defaultdict(list)  # By customer, oldest first.
        # What the SDK has tokenized, and the saved token that each has become.
        self._single_use: dict[str, Json] = {}
        self._vaulted_as: dict[str, str] = {}

    def instruments(self, customer_id: str) -> list[Json]:
        """Deleted ones too."""
        return [self._instruments[token] for token in self._tokens.get(customer_id, ())]

    def get(self, token: str) -> Json:
        instrument = self._instruments.get(token)
        if instrument is None or instrument["deleted"]:
            raise invalid_token("is unknown or deleted")
        return instrument

    def save(self, customer_id: str, card: Json) -> Json:
        saved = [each for each in self.instruments(customer_id) if not each["deleted"]]
        same = [each for each in saved if each["analyticsId"] == card["analyticsId"]]
        if same and self._switches.card_saved_again == "same_token":
            return same[0]
        token = uuid.uuid4().hex
        self._tokens[customer_id].append(token)
        self._instruments[token] = card | {
            "token": token,
            "tokenType": "MULTI_USE",
            "customerId": customer_id,
            "default": not any(each["default"] for each in saved),
            "deleted": False,
            "createdAt": timestamp(self._clock.microseconds()),
        }
        return self._instruments[token]

    def tokenize(self, card: Json) -> Json:
        token = uuid.uuid4().hex
        self._single_use[token] = card
        return card | {"token": token, "tokenType": "SINGLE_USE"}

    def vault(self, token: str, customer_id: str) -> Json:
        """A token that is already saved gives the saved one, whoever asks."""
        if token in self._single_use:
            self._vaulted_as[token] = self.save(customer_id, self._single_use.pop(token))["token"]
        return self.get(self._vaulted_as.get(token, token))

    def make_default(self, token: str) -> Json:
        for each in self.instruments(self.get(token)["customerId"]):
            self._instruments[each["token"]] = each | {"default": each["token"] == token}
        return self._instruments[token]

    def replace(self, token: str, keep_token: bool) -> Json:
        """Puts a new card in the old one's place: behind its token, or under a new one."""
        old = self.get(token)
        network = old["paymentMethodData"].get("network", "VISA")
        card = new_card(old["customerId"], network, method_type=old["paymentMethodType"])
        if keep_token:
            self._instruments[token] = old | {"paymentMethodData": card["paymentMethodData"]}
            return self._instruments[token]
        self.delete(token)
        return self.save(old["customerId"], card)

    def delete(self, token: str) -> Json:
        changes = {"deleted": True, "deletedAt": timestamp(self._clock.microseconds()), "default": False}
        self._instruments[token] = self.get(token) | changes
        return self._instruments[token]


def invalid_token(problem: str) -> PrimerError:
    return PrimerError(400, "InvalidPaymentInstrumentToken", f"The payment method token {problem}.")
