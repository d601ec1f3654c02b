"""The bodies of Primer's webhooks."""

import uuid
from datetime import UTC, datetime, timedelta
from typing import Literal

from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.primer import views
from paidup.devtools.sandbox.primer.payments import PROCESSOR, UNFINISHED_REFUND
from paidup.devtools.sandbox.primer.times import timestamp
from paidup.devtools.sandbox.primer.webhooks import Webhook, Webhooks
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Json, without_none

PaymentEventType = Literal[
    "PAYMENT.STATUS",
    "PAYMENT.REFUND",
    "PAYMENT.CAPTURE.FAILED",
    "PAYMENT.REFUND.FAILED",
    "PAYMENT.CANCELLATION.FAILED",
    "PAYMENT.AUTHORIZATION_ADJUSTMENT.FAILED",
]
DisputeType = Literal["RETRIEVAL", "DISPUTE", "PREARBITRATION"]
DisputeStatus = Literal["OPEN", "ACCEPTED", "CHALLENGED", "EXPIRED", "CANCELLED", "WON", "LOST"]

API_VERSION = "2.4"
ACCOUNT_ID = "00000000-0000-4000-8000-000000000001"
NOTIFICATION_CONFIG = {"id": "00000000-0000-4000-8000-000000000002", "description": "Sandbox webhook"}


class Notifications:
    def __init__(self, clock: Clock, switches: Switches, webhooks: Webhooks) -> None:
        self._clock = clock
        self._switches = switches
        self._webhooks = webhooks

    def send(self, event_type: PaymentEventType, payment: Json) -> None:
        body: Json = {
            "eventType": event_type,
            "date": timestamp(self._clock.microseconds()),
            "notificationConfig": NOTIFICATION_CONFIG,
            "version": API_VERSION,
        }
        if event_type.endswith(".FAILED"):
            body["payment"] = {name: payment[name] for name in ("id", "amount", "currencyCode", "orderId")}
            body |= {"requestAmount": payment["amount"], "transactionEvent": {"id": str(uuid.uuid4())}}
        else:
            body["payment"] = views.detail(payment, self._switches)
            body["payment"].pop("requiredAction", None)
        if event_type == "PAYMENT.REFUND":
            del body["payment"]["dateUpdated"]
        self._webhooks.send(Webhook(body, payment["id"]))

    def refund_changed(self, payment: Json, status: str) -> None:
        """Primer reports a refund when it ends, whether it succeeded or failed."""
        if status not in UNFINISHED_REFUND:
            self.send("PAYMENT.REFUND", payment)

    def dispute(
        self, payment: Json, dispute_id: str, kind: DisputeType, status: DisputeStatus, amount: int | None
    ) -> None:
        shared = {
            "version": API_VERSION,
            "primerAccountId": ACCOUNT_ID,
            "paymentId": payment["id"],
            "orderId": payment["orderId"],
            "transactionId": str(uuid.uuid5(uuid.NAMESPACE_OID, payment["id"])),
            "processorDisputeId": dispute_id,
        }
        now = datetime.fromtimestamp(int(self._clock.now()), UTC)
        opened = {"eventType": "DISPUTE.OPENED", "processorId": PROCESSOR["name"]}
        changed = {
            "eventType": "DISPUTE.STATUS",
            "type": kind,
            "status": status,
            "processor": PROCESSOR["name"],
            "merchantId": PROCESSOR["processorMerchantId"],
            "receivedAt": now.isoformat(),
            "challengeRequiredBy": (now + timedelta(days=30)).isoformat(),
            "reason": "Card absent fraud",
            "reasonCode": "10.4",
            "amount": amount,
            "currency": payment["currencyCode"],
            "paymentMethod": {"paymentMethodType": "PAYMENT_CARD", "paymentMethodData": {"network": "VISA"}},
        }
        choices: dict[str, list[Json]] = {"status": [changed], "opened": [opened], "both": [opened, changed]}
        is_opening = (kind, status) == ("DISPUTE", "OPEN")
        for body in choices[self._switches.dispute_opening_events if is_opening else "status"]:
            timed = self._switches.sign_disputes_with_time
            self._webhooks.send(Webhook(without_none(body | shared), payment["id"], carries_time=timed))

    def test_ping(self) -> None:
        body = {"message": "Testing your webhook connection"}
        self._webhooks.send(Webhook(body, None, carries_time=False, signed=self._switches.sign_test_ping))
