"""Talks to a replica from outside, as a frontend and as Primer do."""

import base64
import hmac
import json
from contextlib import asynccontextmanager

import aiohttp
import grpc

from paidup.v1 import billing_pb2 as api
from paidup.v1.billing_pb2_grpc import BillingServiceStub

TOKEN = "test-service-token"
AUTHORIZED = (("authorization", f"Bearer {TOKEN}"),)


def signature(body, secret):
    return base64.b64encode(hmac.digest(secret.encode(), body, "sha256")).decode()


def status_of(answer):
    return api.PaymentStatus.Name(answer.status).removeprefix("PAYMENT_STATUS_")


async def refusal(call):
    """The status code's name and the message of a call that must fail."""
    try:
        answer = await call
    except grpc.aio.AioRpcError as error:
        return error.code().name, error.details()
    raise AssertionError(f"the call succeeded: {answer}")


class Client:
    def __init__(self, channel, http, http_url, secret):
        self.channel = channel
        self.stub = BillingServiceStub(channel)
        self.http = http
        self.http_url = http_url
        self.webhook_url = f"{http_url}/webhooks/primer/payments"
        self._secret = secret

    @classmethod
    @asynccontextmanager
    async def connected(cls, grpc_address, http_url, secret):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        async with (
            grpc.aio.insecure_channel(grpc_address, options) as channel,
            aiohttp.ClientSession() as http,
        ):
            yield cls(channel, http, http_url, secret)

    def call(self, method, timeout=30, metadata=AUTHORIZED, **fields):
        request = getattr(api, f"{method}Request")(**fields)
        return getattr(self.stub, method)(request, metadata=metadata, timeout=timeout)

    async def usage(self, user_id="user-1"):
        return (await self.call("GetCurrentUsage", user_id=user_id)).usage

    async def balance(self, user_id="user-1"):
        return (await self.usage(user_id)).balance

    async def has_balance(self, balance, user_id="user-1"):
        return await self.balance(user_id) == balance

    def submit(self, user_id="user-1", **fields):
        return self.call("SubmitPaidInvoice", user_id=user_id, **fields)

    def spend(self, credits, key, user_id="user-1", **fields):
        return self.call("SpendCredits", user_id=user_id, credits=credits, idempotency_key=key, **fields)

    def hold(self, credits, key, user_id="user-1", **fields):
        return self.call("HoldCredits", user_id=user_id, credits=credits, idempotency_key=key, **fields)

    def capture(self, hold, credits, user_id="user-1"):
        return self.call("CaptureHold", user_id=user_id, hold_id=hold.hold_id, credits=credits)

    def release(self, hold, user_id="user-1"):
        return self.call("ReleaseHold", user_id=user_id, hold_id=hold.hold_id)

    async def webhook(self, body, headers=None):
        """Posts bytes or a document, signed unless headers are given, and returns the status."""
        body = body if isinstance(body, bytes) else json.dumps(body).encode()
        headers = {"X-Signature-Primary": signature(body, self._secret)} if headers is None else headers
        async with self.http.post(self.webhook_url, data=body, headers=headers) as response:
            return response.status

    async def http_status(self, path):
        async with self.http.get(self.http_url + path) as response:
            return response.status
