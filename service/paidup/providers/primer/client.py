"""The calls that paidup makes to Primer. Only `charge`, `cancel` and `refund` change a payment."""

from collections.abc import AsyncIterator, Callable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum
from typing import TypeVar

import structlog
from msgspec import Raw

from paidup.infra.clock import Clock
from paidup.infra.settings import Settings
from paidup.infra.telemetry import Telemetry
from paidup.providers.budget import LocalPause
from paidup.providers.errors import CallFailed, NotSent, ProviderError, Rejected, Unreadable
from paidup.providers.primer import records
from paidup.providers.primer.records import (
    ClientSession,
    ListedPayment,
    PaymentDetails,
    PaymentInstrument,
    PrimerPayment,
)
from paidup.providers.transport import Outcome, Parameters, Transport, WriteResult, path_of
from paidup.providers.wire import Page, decode

log = structlog.get_logger()

PAGE_SIZE = 100
_MAX_TEXT = 255
_DATE_FORMAT = "%Y-%m-%dT%H:%M:%SZ"
# Primer gives up on a processor after 90 s.
CHARGE_TIMEOUT_SECONDS = 100
# The key of a charge's metadata that holds its idempotency key, by which we find its payment.
CHARGE_MARK = "paidup_charge"
_KEY_IS_KNOWN = ("IdempotencyKeyAlreadyExists", "TransactionRequestIdempotencyKeyAlreadyExists")
# Not PaymentError: "creation failed" does not say how far it got.
_NOT_CREATED = ("RequestValidationError", "InvalidPaymentInstrumentToken")
_NOT_REFUNDED = (
    "InvalidPaymentStatus",
    "PaymentAlreadyRefunded",
    "UnprocessableRefundAmount",
    "RequestValidationError",
    "PaymentNotFoundError",
    "EntityNotFound",
)
REFUND_SCOPE = "transactions:refund"
P = TypeVar("P", bound=ListedPayment)


class PaymentType(StrEnum):
    """Why a saved method is charged. The card networks treat each differently."""

    SUBSCRIPTION = "SUBSCRIPTION"
    # The customer is present, and has asked for it.
    ECOMMERCE = "ECOMMERCE"
    # The customer is away, and it follows no schedule.
    UNSCHEDULED = "UNSCHEDULED"


@dataclass(frozen=True)
class LineItem:
    item_id: str
    description: str
    # For the whole line, with its tax and less its discount.
    amount: int


@dataclass(frozen=True)
class KeyIsKnown:
    """An earlier request with this key made a payment."""


@dataclass(frozen=True)
class Created:
    payment_id: str
    # None if only an error has named it.
    details: PaymentDetails | None = None


@dataclass(frozen=True)
class NotCreated:
    code: str


@dataclass(frozen=True)
class TurnedAway:
    """Primer did not process this request."""

    error: Exception


ChargeAnswer = Created | KeyIsKnown | NotCreated | TurnedAway


class Primer:
    def __init__(self, settings: Settings, clock: Clock, telemetry: Telemetry | None = None) -> None:
        self.transport = Transport(
            "Primer",
            settings.primer_url,
            {"X-Api-Key": settings.primer_api_key.get_secret_value(), "X-Api-Version": "2.4"},
            records.read_error,
            LocalPause(),
            clock,
            settings.provider_timeout_seconds,
            telemetry or Telemetry(),
            read_only=settings.read_only,
        )

    async def payment(self, payment_id: str) -> PrimerPayment | None:
        return await self._payment(payment_id, records.read_payment)

    async def details(self, payment_id: str) -> PaymentDetails | None:
        return await self._payment(payment_id, records.read_details)

    async def _payment(self, payment_id: str, read: Callable[[bytes], P]) -> P | None:
        try:
            reply = await self.transport.get(path_of("payments", payment_id))
        except Rejected as rejection:
            # Primer documents an unknown id as a 400 here, and as a 404 elsewhere.
            if rejection.status == 404 or rejection.code in ("PaymentError", "RequestValidationError"):
                return None
            raise
        payment = read(reply.body)
        # One payment must never be known by two ids, should Primer take another spelling of it.
        return payment if payment.id == payment_id else None

    async def search(
        self,
        *,
        order_id: str | None = None,
        customer_id: str | None = None,
        from_date: datetime | None = None,
        to_date: datetime | None = None,
    ) -> AsyncIterator[Page[Raw]]:
        """Yield pages in no stated order, up to a minute behind. Rows stay undecoded, as one may be bad."""
        # Whole seconds are sent, and a payment's time is finer, so the end rounds up.
        to_date = to_date and to_date + timedelta(microseconds=999_999)
        filters = {
            "order_id": order_id,
            "customer_id": customer_id,
            "from_date": from_date.strftime(_DATE_FORMAT) if from_date else None,
            "to_date": to_date.strftime(_DATE_FORMAT) if to_date else None,
        }
        query = {name: value for name, value in filters.items() if value is not None}
        while True:
            reply = await self.transport.get("/payments", {**query, "limit": PAGE_SIZE})
            listing = decode(reply.body, records.Listing, "Primer's payment list")
            is_last = not listing.next_cursor or not listing.data
            yield Page(listing.data, is_last, reply.served_at)
            if is_last or not listing.next_cursor:
                return
            if listing.next_cursor == query.get("cursor"):
                raise Unreadable("Primer's payment list repeats a page")
            query["cursor"] = listing.next_cursor

    async def payment_ids(self, *, order_id: str | None = None, customer_id: str | None = None) -> list[str]:
        rows = [
            records.read_summary(row)
            async for page in self.search(order_id=order_id, customer_id=customer_id)
            for row in page.rows
        ]
        return [row.id for row in rows if order_id in (None, row.order_id)]

    async def saved_methods(self, customer_id: str, *, deleted_too: bool = False) -> list[PaymentInstrument]:
        reply = await self.transport.get("/payment-instruments", {"customer_id": customer_id})
        instruments = records.read_instruments(reply.body)
        return [
            each
            for each in instruments
            if each.token_type == "MULTI_USE" and (deleted_too or not each.deleted)
        ]

    async def save_method(self, customer_id: str, single_use_token: str) -> str | None:
        """Return the saved token, or None if Primer refuses. A repeat gives the same token."""
        path = path_of("payment-instruments", single_use_token, "vault")
        try:
            saved = await self.transport.ask(
                "POST", path, records.read_instrument, json={"customerId": customer_id}
            )
        except Rejected:
            return None
        return saved.token

    async def make_default(self, token: str) -> bool:
        """Returns False if the method is gone. Primer does not ask whose it is."""
        return await self._change_method("POST", path_of("payment-instruments", token, "default"))

    async def delete_method(self, token: str) -> bool:
        """Returns False if the method was already gone. Primer does not ask whose it is."""
        return await self._change_method("DELETE", path_of("payment-instruments", token))

    async def _change_method(self, verb: str, path: str) -> bool:
        try:
            await self.transport.ask(verb, path, records.read_instrument)
        except Rejected as rejection:
            if rejection.code == "InvalidPaymentInstrumentToken":
                return False
            raise
        return True

    async def create_client_session(
        self,
        order_id: str,
        customer_id: str,
        amount: int,
        currency: str,
        *,
        vault: bool,
        email: str = "",
        country: str = "",
        items: Sequence[LineItem] = (),
    ) -> ClientSession:
        """3-D Secure needs the e-mail. Apple Pay, Google Pay and Klarna need the country and the items."""
        if items and (sum(it.amount for it in items) != amount or min(it.amount for it in items) < 0):
            raise ValueError("Line items must not be negative, and must add up to the amount")
        body = _order(order_id, customer_id, amount, currency)
        if vault:
            body["paymentMethod"] = {
                "vaultOnSuccess": True,
                "paymentType": "FIRST_PAYMENT",
                "firstPaymentReason": "Recurring",
            }
        order: dict[str, object] = {"lineItems": [_line_item(it) for it in items]} if items else {}
        if order:
            body["order"] = order
        payer: dict[str, object] = {"customer": {"emailAddress": email}} if email else {}
        if country:
            payer["order"] = order | {"countryCode": country.upper()}
        try:
            return await self._open_session(body | payer)
        except Rejected as rejection:
            if not payer or rejection.status != 422:
                raise
        # Chargebee takes some that Primer does not, such as the country XK. A card can still pay.
        log.warning("payer_details_refused", order_id=order_id)
        return await self._open_session(body)

    async def create_card_session(self, customer_id: str) -> ClientSession:
        """Open a session in which a card can be entered, and nothing can be paid."""
        return await self._open_session({"customerId": customer_id})

    async def _open_session(self, body: Mapping[str, object]) -> ClientSession:
        return await self.transport.ask("POST", "/client-session", records.read_client_session, json=body)

    async def close_client_session(self, client_token: str) -> bool:
        """Clear the session's amount and items, so that it cannot be paid. True if Primer confirms that."""
        body = {"clientToken": client_token, "amount": None, "order": None}
        try:
            return not await self.transport.ask("PATCH", "/client-session", records.has_a_price, json=body)
        except Rejected:
            return False

    async def charge(
        self,
        order_id: str,
        customer_id: str,
        amount: int,
        currency: str,
        token: str,
        key: str,
        payment_type: PaymentType = PaymentType.SUBSCRIPTION,
    ) -> ChargeAnswer:
        """Charge a saved method, sending once. If this raises, money may have moved."""
        body = _order(order_id, customer_id, amount, currency) | {
            "paymentMethodToken": token,
            "paymentMethod": {"paymentType": payment_type},
            "metadata": {CHARGE_MARK: key},
        }
        try:
            reply = await self.transport.send(
                "POST",
                "/payments",
                None,
                {"X-Idempotency-Key": key},
                json=body,
                timeout_seconds=CHARGE_TIMEOUT_SECONDS,
            )
        except NotSent as error:
            return TurnedAway(error)
        failure = self.transport.failure_of(reply)
        if failure is None:
            details = records.read_details(reply.body)
            return Created(details.id, details)
        if reply.status in (401, 403, 429):
            return TurnedAway(failure)
        if isinstance(failure, Rejected):
            if payment_id := records.payment_named_by_error(reply.body):
                return Created(payment_id)
            if failure.code in _KEY_IS_KNOWN:
                return KeyIsKnown()
            if failure.code in _NOT_CREATED and reply.status in (400, 422):
                return NotCreated(failure.code)
        raise failure

    async def cancel(self, payment_id: str, reason: str, key: str) -> None:
        """Ask once. Only reading the payment tells whether it is cancelled."""
        reply = await self.transport.send(
            "POST",
            path_of("payments", payment_id, "cancel"),
            headers={"X-Idempotency-Key": key},
            json={"reason": f"paidup: {reason}"},
        )
        if failure := self.transport.failure_of(reply):
            raise failure

    async def refund(self, payment_id: str, body: Parameters, key: str) -> WriteResult:
        """Send once, for an intent. Only a refusal that Primer documents counts as having moved nothing."""
        try:
            reply = await self.transport.send(
                "POST",
                path_of("payments", payment_id, "refund"),
                headers={"X-Idempotency-Key": key},
                json=dict(body),
                timeout_seconds=CHARGE_TIMEOUT_SECONDS,
            )
        except NotSent as error:
            return WriteResult(Outcome.NOT_SENT, error=error)
        except ProviderError as error:
            return WriteResult(Outcome.UNKNOWN, error=error)
        if reply.status in (401, 403):  # The same key has just read the payment.
            why = f"(its API key needs the scope {REFUND_SCOPE})"
            return WriteResult(Outcome.FAILED, error=Rejected("Primer", reply.status, why))
        failure = self.transport.failure_of(reply)
        if failure is None:
            return WriteResult(Outcome.DONE, reply.body)
        if reply.status == 429:
            return WriteResult(Outcome.NOT_SENT, error=failure)
        if isinstance(failure, Rejected) and failure.code in _NOT_REFUNDED:
            return WriteResult(Outcome.FAILED, error=failure)
        return WriteResult(Outcome.UNKNOWN, error=CallFailed(str(failure)))


def _line_item(item: LineItem) -> dict[str, object]:
    return {
        "itemId": item.item_id[:_MAX_TEXT],
        "description": item.description[:_MAX_TEXT],
        "amount": item.amount,
        "quantity": 1,
    }


def _order(order_id: str, customer_id: str, amount: int, currency: str) -> dict[str, object]:
    return {"orderId": order_id, "customerId": customer_id, "amount": amount, "currencyCode": currency}
