"""The requests that are sent. paidup and the baseline get the same ones."""

import base64
import hmac
import json
import random
import time
import uuid
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from benchmarks.wires import GrpcWire, HttpWire, grpc_headers
from paidup.api.webhooks import PATH
from paidup.devtools.sandbox.switches import DEFAULT_WEBHOOK_SECRET
from paidup.v1 import billing_pb2 as api

TOKEN = "the-benchmark-s-service-token-0123456789abcdef"
BUSY_USER = "user-1"

_PAYMENT = {
    "id": "%(id)s",
    "date": "2027-01-05T10:00:00.000000",
    "dateUpdated": "2027-01-05T10:00:02.000000",
    "status": "SETTLED",
    "orderId": "order-%(id)s",
    "customerId": "%(user)s",
    "amount": 1000,
    "currencyCode": "USD",
    "paymentMethod": {
        "paymentMethodType": "PAYMENT_CARD",
        "isVaulted": False,
        "paymentMethodData": {"last4Digits": "1111", "expirationYear": "2030", "network": "Visa"},
    },
    "processor": {"name": "STRIPE", "amountCaptured": 1000, "amountRefunded": 0},
    "transactions": [{"transactionType": "SALE", "processorStatus": "SETTLED", "amount": 1000}],
}
_EVENT = json.dumps({"eventType": "PAYMENT.STATUS", "signedAt": "%(now)d", "payment": _PAYMENT}).encode()
_POST = (
    f"POST {PATH} HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\n"
    "Content-Length: %d\r\nX-Signature-Primary: %s\r\n\r\n%s"
).encode()

Users = Callable[[], str]


@dataclass(frozen=True)
class Traffic:
    wire: type[GrpcWire] | type[HttpWire]
    next_request: Callable[[], Any]


def any_of(wallets: int) -> Users:
    chance = random.Random(0)
    return lambda: f"user-{int(chance.random() * wallets) + 1}"


def the_busy_user() -> str:
    return BUSY_USER


def reads(user: Users, token: str = TOKEN) -> Traffic:
    headers = grpc_headers("GetCurrentUsage", token)
    return Traffic(
        GrpcWire, lambda: (headers, api.GetCurrentUsageRequest(user_id=user()).SerializeToString())
    )


def spends(user: Users) -> Traffic:
    headers = grpc_headers("SpendCredits", TOKEN)

    def request() -> tuple[bytes, bytes]:
        spend = api.SpendCreditsRequest(user_id=user(), credits=1, idempotency_key=uuid.uuid4().hex)
        return headers, spend.SerializeToString()

    return Traffic(GrpcWire, request)


def connect_reads(user: Users) -> Traffic:
    return _by_connect("GetCurrentUsage", lambda: f'{{"userId":"{user()}"}}')


def connect_spends(user: Users) -> Traffic:
    return _by_connect(
        "SpendCredits", lambda: f'{{"userId":"{user()}","credits":"1","idempotencyKey":"{uuid.uuid4().hex}"}}'
    )


def _by_connect(method: str, next_body: Callable[[], str]) -> Traffic:
    head = (
        f"POST /paidup.v1.BillingService/{method} HTTP/1.1\r\nHost: localhost\r\n"
        f"Authorization: Bearer {TOKEN}\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%s"
    )

    def request() -> bytes:
        body = next_body()
        return (head % (len(body), body)).encode()

    return Traffic(HttpWire, request)


def webhooks(user: Users, secret: str = DEFAULT_WEBHOOK_SECRET) -> Traffic:
    """Each is about a new payment, which is the most work to store."""

    def request() -> bytes:
        body = _EVENT % {b"id": uuid.uuid4().hex.encode(), b"user": user().encode(), b"now": time.time()}
        signature = base64.b64encode(hmac.digest(secret.encode(), body, "sha256"))
        return _POST % (len(body), signature, body)

    return Traffic(HttpWire, request)
