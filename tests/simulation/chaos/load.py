"""Steady business of every kind."""

import asyncio
import itertools
import random
import time
from contextlib import suppress

import grpc

from tests.simulation.auditing import Journal
from tests.support.client import status_of
from tests.support.world import BANK_TRANSFER

USERS = 200
_RETRY_SECONDS = 0.5
# Such as too few credits: an answer, not a failure.
_REFUSED = grpc.StatusCode.FAILED_PRECONDITION


class Load:
    def __init__(self, cluster, watch, pace, seed):
        self.journal = Journal()
        self.calls = 0
        self._cluster = cluster
        self._control = cluster.control
        self._watch = watch
        self._pace = pace
        self._random = random.Random(seed)
        self._numbers = itertools.count()
        self._reversible = []
        self._renewable = []
        self._is_stopping = False

    async def run(self):
        """Until `stop`, and then until all are answered and credited. A slow service slows no arrival."""
        # How often each happens, for one payment.
        business = {
            self._top_up: 0.25,
            self._plan: 0.15,
            self._submitted_top_up: 0.15,
            self._bank_transfer: 0.15,
            self._plan_checkout: 0.15,
            self._top_up_checkout: 0.1 * self._pace.has_unhurried_business,
            self._renewal: 0.05 * self._pace.has_unhurried_business,
            self._refund: 0.1,
            self._dispute: 0.05,
            self._spend: 1.5,
            self._hold: 0.5,
            self._read: 2,
        }
        interval, next_at = 1 / self._pace.payments_per_second / sum(business.values()), time.monotonic()
        async with asyncio.TaskGroup() as tasks:
            while not self._is_stopping:
                [act] = self._random.choices(list(business), list(business.values()))
                tasks.create_task(act(f"user-{self._random.randrange(USERS)}"))
                next_at += interval
                await asyncio.sleep(next_at - time.monotonic())

    def stop(self):
        self._is_stopping = True

    async def call(self, method, **fields):
        self.calls += 1
        try:
            return await self._cluster.call(method, **fields)
        except grpc.aio.AioRpcError as error:
            if error.code() is not _REFUSED:
                self._watch.failures.append(time.monotonic())
            raise

    # Paying invoices

    async def _pay(self, invoice, **more):
        order = (invoice["id"], invoice["customer_id"], invoice["amount_due"])
        return (await self._control.create_payment(*order, **more))["id"]

    async def _see_credits(self, name, payment_id):
        await self._watch.credited(name, self._pace.prompt_seconds)
        self._reversible.append(payment_id)

    async def _top_up(self, user_id):
        invoice = await self._control.create_invoice(user_id, "topup-USD")
        await self._see_credits(invoice["id"], await self._pay(invoice))

    async def _plan(self, user_id):
        invoice = (await self._control.create_subscription(user_id, "pro-USD", parked=True))["invoice"]
        await self._see_credits(invoice["id"], await self._pay(invoice))

    async def _submitted_top_up(self, user_id):
        invoice = await self._control.create_invoice(user_id, "topup-USD")
        payment_id = await self._pay(invoice, webhook=self._random.random() < 0.5)
        await asyncio.gather(self._submit(user_id, payment_id), self._see_credits(invoice["id"], payment_id))

    async def _submit(self, user_id, payment_id):
        while True:
            with suppress(grpc.aio.AioRpcError):
                answer = await self.call("SubmitPaidInvoice", user_id=user_id, payment_id=payment_id)
                if status_of(answer) not in ("PENDING", "PROCESSING"):
                    return
            await asyncio.sleep(2 * _RETRY_SECONDS)

    async def _bank_transfer(self, user_id):
        invoice = await self._control.create_invoice(user_id, "topup-USD")
        await self._control.chargebee("POST", f"/invoices/{invoice['id']}/record_payment", BANK_TRANSFER)
        await self._watch.credited(
            invoice["id"], self._pace.prompt_seconds + self._pace.poll_interval_seconds
        )

    # Checkouts and renewals

    async def _check_out(self, price_id):
        """As a new user, who has no plan yet and is far from the limits."""
        user_id = f"buyer-{next(self._numbers)}"
        while True:
            try:
                checkout = await self.journal.checkout(self, user_id, "key", item_price_id=price_id)
                break
            except grpc.aio.AioRpcError as error:
                assert error.code() is not _REFUSED, f"{user_id} was refused a checkout: {error.details()}"
                await asyncio.sleep(_RETRY_SECONDS)
        payment = await self._control.pay_client_session(checkout.client_token)
        return user_id, checkout.checkout_id, payment["id"]

    async def _plan_checkout(self, _):
        user_id, subscription_id, payment_id = await self._check_out("pro-USD")
        await self._watch.credited(user_id, self._pace.prompt_seconds)
        # Never both: after a dispute, a renewal waits for an operator.
        if self._random.random() < 0.5:
            self._renewable.append(subscription_id)
        else:
            self._reversible.append(payment_id)

    async def _top_up_checkout(self, _):
        user_id, _, _ = await self._check_out("topup-USD")
        await self._watch.credited_some_time(user_id, "top-up checkouts")

    async def _renewal(self, _):
        if self._renewable:
            renewed = await self._control.renew_now(self._renewable.pop())
            await self._watch.credited_some_time(renewed["invoice"]["id"], "renewals")

    # Money going back, and using credits

    async def _refund(self, _):
        if self._reversible:
            await self._control.refund_payment(self._reversible.pop(), self._random.choice([400, 1000]))

    async def _dispute(self, _):
        if self._reversible:
            payment_id = self._reversible.pop()
            for status in ("OPEN", self._random.choice(["WON", "LOST"])):
                await self.journal.dispute(self._control, payment_id, f"d-{payment_id}", status)
                await asyncio.sleep(1)

    async def _spend(self, user_id):
        credits, key = self._random.randint(1, 20), f"key-{next(self._numbers)}"
        while await self.journal.spend(self, user_id, credits, key) == "unknown":  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_SECONDS)

    async def _hold(self, user_id):
        credits, key = self._random.randint(1, 20), f"key-{next(self._numbers)}"
        while (outcome := await self.journal.hold(self, user_id, credits + 5, key, 3600)) == "unknown":  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_SECONDS)
        while outcome != "refused" and await self.journal.capture(self, user_id, key, credits) == "unknown":  # noqa: ASYNC110
            await asyncio.sleep(_RETRY_SECONDS)

    async def _read(self, user_id):
        with suppress(grpc.aio.AioRpcError):
            await self.call("GetCurrentUsage", user_id=user_id)
