"""Payments, and what captures, cancellations and refunds do to them."""

import heapq
import random
import string
import uuid
from typing import Literal

from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.primer.declines import Decline, DeclineDetails, status_reason
from paidup.devtools.sandbox.primer.errors import PrimerError
from paidup.devtools.sandbox.primer.outcomes import RequiredAction
from paidup.devtools.sandbox.primer.times import timestamp
from paidup.devtools.sandbox.primer.vault import Vault, card_of, has_expired, new_card
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.table import Table
from paidup.devtools.sandbox.wire import Json, without_none

Status = Literal[
    "PENDING", "AUTHORIZED", "SETTLING", "PARTIALLY_SETTLED", "SETTLED", "DECLINED", "FAILED", "CANCELLED"
]
RefundStatus = Literal["PENDING", "SETTLING", "SETTLED", "FAILED"]

PROCESSOR = {"name": "ADYEN", "processorMerchantId": "sandbox-merchant"}
SUCCESSFUL = ("AUTHORIZED", "SETTLING", "PARTIALLY_SETTLED", "SETTLED")
CANCELLABLE = ("PENDING", "AUTHORIZED", "SETTLING")
UNFINISHED_REFUND = ("PENDING", "SETTLING")
COUNTED_REFUNDS = {
    "settled": ("SETTLED",),
    "settled_and_pending": ("SETTLED", *UNFINISHED_REFUND),
    "all": ("SETTLED", "FAILED", *UNFINISHED_REFUND),
}
EVENT_TYPES = {
    "AUTHORIZED": "AUTHORIZATION_SUCCEEDED",
    "PARTIALLY_SETTLED": "CAPTURE_SUCCEEDED",
    "SETTLED": "CAPTURE_SUCCEEDED",
    "CANCELLED": "CANCELLATION_SUCCEEDED",
}


class Payments:
    """Stores flat records with times in microseconds; `views` gives them Primer's shapes."""

    def __init__(self, clock: Clock, switches: Switches, vault: Vault) -> None:
        self._vault = vault
        self._clock = clock
        self._switches = switches
        self._debits: list[tuple[float, str]] = []  # A heap of bank debits, by when each will settle.
        self.table = Table(
            clock.now,
            lambda: switches.primer_list_lag_seconds,
            ("created", "updated"),
            ("orderId", "customerId", "status"),
        )

    def get(self, payment_id: str) -> Json:
        payment = self.table.get(payment_id)
        if payment is None:
            status = self._switches.primer_not_found_status
            error_id = "PaymentError" if status == 400 else "PaymentNotFoundError"
            raise PrimerError(status, error_id, f"The payment {payment_id} was not found.")
        return payment

    def certain_decline(self, fields: Json) -> tuple[Status, Decline] | None:
        """How a charge ends whatever was planned: it is too small, or its card has expired."""
        if fields["amount"] < self._switches.minimum_charge:
            if self._switches.too_small_charge == "refused":
                raise PrimerError(400, description="The amount is below the processor's minimum.")
            return "FAILED", DeclineDetails(type="GATEWAY_REJECTED")
        return (
            ("DECLINED", "EXPIRED_CARD") if has_expired(fields["paymentMethod"], self._clock.now()) else None
        )

    def create(
        self,
        fields: Json,
        status: Status | None,
        captured: int | None = None,
        decline: Decline | None = None,
        required_action: RequiredAction | None = None,
    ) -> Json:
        """`fields` needs `orderId`, `amount` and `currencyCode`, and may choose the `id` and the card.

        With no status, decline or action it succeeds, as fast as its method does.
        """
        payment_id = "".join(random.choices(string.ascii_letters + string.digits, k=9))
        empty: Json = {"id": payment_id, "created": self._now(), "captured": 0, "refunds": [], "events": []}
        payment = empty | without_none(fields)
        if self.table.get(payment["id"]):
            raise PrimerError(400, description=f"The payment {payment['id']} already exists.")
        # Primer's examples spell a network both as `Visa` and as `VISA`.
        card = payment.get("paymentMethod") or new_card(payment.get("customerId"), "Visa")
        single_use = {"paymentMethodToken": f"token_{payment['id']}", "isVaulted": False}
        payment["paymentMethod"] = without_none(single_use | card)
        if required_action:
            status = "PENDING"
            payment["requiredAction"] = {
                "name": required_action,
                "description": "The customer must act before the payment can go on.",
                "clientToken": uuid.uuid4().hex,
            }
        elif status is None and decline is None and card["paymentMethodType"] == "BANK_ACCOUNT":
            status = "SETTLING"
            settles_at = self._clock.now() + self._switches.bank_settlement_seconds
            heapq.heappush(self._debits, (settles_at, payment["id"]))
        status = status or ("SETTLED" if decline is None else "DECLINED")
        return self.set_status(payment, status, captured, decline)

    def settle_due_debits(self) -> list[Json]:
        settled = []
        while self._debits and self._debits[0][0] <= self._clock.now():
            payment = self.get(heapq.heappop(self._debits)[1])
            if payment["status"] == "SETTLING":
                settled.append(self.set_status(payment, "SETTLED"))
        return settled

    def set_status(
        self, payment: Json, status: Status, captured: int | None = None, decline: Decline | None = None
    ) -> Json:
        """Allows any transition, because Primer's full table is not published."""
        if captured is None:
            partly = (
                payment["captured"] if 0 < payment["captured"] < payment["amount"] else payment["amount"] // 2
            )
            usual = {"SETTLED": payment["amount"], "SETTLING": payment["amount"], "PARTIALLY_SETTLED": partly}
            captured = usual.get(status, 0)
        if captured > payment["amount"]:
            raise PrimerError(422, description="More cannot be captured than was authorized.")
        events = payment["events"]
        if status in EVENT_TYPES:
            event = {"id": str(uuid.uuid4()), "date": timestamp(self._now()), "type": EVENT_TYPES[status]}
            events = [
                *events,
                event | {"amount": max(captured - payment["captured"], 0) or payment["amount"]},
            ]
        if status in SUCCESSFUL and payment.get("vaultOnSuccess"):
            payment = self._with_vaulted_card(payment)
        if status != "PENDING":
            payment = payment | {"requiredAction": None}
        reason = status_reason(status, decline)
        return self._save(
            payment, status=status, reason=reason, captured=captured, events=events, updated=self._now()
        )

    def capture(self, payment: Json, amount: int | None, final: bool) -> Json:
        _require_status(payment, "AUTHORIZED", "PARTIALLY_SETTLED")
        if payment.get("had_final_capture"):
            raise PrimerError(400, "InvalidPaymentStatus", "No capture is possible after a final one.")
        payment = payment | {"had_final_capture": final}
        captured = payment["amount"] if amount is None else payment["captured"] + amount
        if captured < payment["amount"] and not (final and self._switches.capture_status == "SETTLING"):
            return self.set_status(payment, "PARTIALLY_SETTLED", captured)
        return self.set_status(payment, self._switches.capture_status, captured)

    def cancel(self, payment: Json) -> Json:
        _require_status(payment, *CANCELLABLE)
        return self.set_status(payment, "CANCELLED")

    def refund(
        self,
        payment: Json,
        amount: int | None,
        status: RefundStatus,
        order_id: str | None = None,
        reason: str | None = None,
    ) -> Json:
        partly = ("PARTIALLY_SETTLED",) if self._switches.refund_partially_settled else ()
        _require_status(payment, "SETTLED", *partly)
        remaining = payment["captured"] - refunded_amount(payment, "settled_and_pending")
        if remaining <= 0:
            raise PrimerError(409, "PaymentAlreadyRefunded", "Nothing is left to refund.")
        if amount is not None and amount > remaining:
            raise PrimerError(422, "UnprocessableRefundAmount", f"Only {remaining} is left to refund.")
        refund = {
            "date": timestamp(self._now()),
            "amount": amount or remaining,
            "orderId": order_id or payment["orderId"],
            "processorStatus": status,
            "reason": reason,
        }
        return self._save_refunds(payment, [*payment["refunds"], without_none(refund)])

    def finish_refund(self, payment: Json, status: RefundStatus) -> Json:
        """Ends the oldest refund that is still under way."""
        refunds = list(payment["refunds"])
        for index, refund in enumerate(refunds):
            if refund["processorStatus"] in UNFINISHED_REFUND:
                date = refund["date"] if self._switches.refund_date_is_stable else timestamp(self._now())
                refunds[index] = refund | {"processorStatus": status, "date": date}
                return self._save_refunds(payment, refunds)
        raise PrimerError(400, description="The payment has no refund under way.")

    def _with_vaulted_card(self, payment: Json) -> Json:
        method = payment["paymentMethod"]
        instrument = self._vault.save(payment["customerId"], card_of(method))
        if self._switches.first_payment_token == "vaulted":
            method = method | {"paymentMethodToken": instrument["token"], "isVaulted": True}
        return payment | {"paymentMethod": method, "vaultOnSuccess": False}

    def _save_refunds(self, payment: Json, refunds: list[Json]) -> Json:
        updated = self._now() if self._switches.refund_moves_date_updated else payment["updated"]
        return self._save(payment, refunds=refunds, updated=updated)

    def _save(self, payment: Json, **changes: object) -> Json:
        payment = payment | changes
        self.table.put(payment)
        return payment

    def _now(self) -> int:
        return self._clock.microseconds()


def refunded_amount(payment: Json, counting: str) -> int:
    statuses = COUNTED_REFUNDS[counting]
    return sum(refund["amount"] for refund in payment["refunds"] if refund["processorStatus"] in statuses)


def _require_status(payment: Json, *allowed: str) -> None:
    if payment["status"] not in allowed:
        raise PrimerError(
            400,
            "InvalidPaymentStatus",
            f"This is not possible for a payment that is {payment['status']}.",
            paymentId=payment["id"],
            paymentStatus=payment["status"],
        )
