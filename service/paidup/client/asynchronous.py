"""The client for asyncio."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

from paidup.client.calls import RELEASE_SECONDS, SUBMIT_EVERY_SECONDS, UNFINISHED, Calls, Hold
from paidup.client.errors import CallError
from paidup.client.transport import AsyncTransport
from paidup.v1 import billing_pb2 as api


class AsyncClient(Calls, AsyncTransport):
    """Make one for an event loop."""

    @asynccontextmanager
    async def hold(
        self,
        user_id: str,
        credits: int,
        *,
        idempotency_key: str | None = None,
        description: str = "",
        feature: str = "",
        ttl_seconds: int = 0,
    ) -> AsyncIterator[Hold]:
        """Hold credits for a block. Its end captures `Hold.cost`, and an exception releases them all."""
        answer = await self.hold_credits(
            user_id,
            credits,
            idempotency_key=idempotency_key,
            description=description,
            feature=feature,
            ttl_seconds=ttl_seconds,
        )
        hold = Hold.of(answer, credits)
        try:
            yield hold
        except BaseException as failure:
            try:
                briefly = self.with_timeout(min(self._timeout, RELEASE_SECONDS))
                hold.balance = (await briefly.release_hold(user_id, hold.id)).balance
            except CallError as cause:
                hold.note_not_released(failure, cause)
            raise
        if hold.cost == 0:
            hold.balance = (await self.release_hold(user_id, hold.id)).balance
        else:
            captured = await self.capture_hold(user_id, hold.id, hold.cost)
            hold.balance, hold.entry_id = captured.balance, captured.entry_id

    async def ledger_entries(self, user_id: str, page_size: int = 200) -> AsyncIterator[api.LedgerEntry]:
        """Go through a user's whole ledger, newest first."""
        token: str | None = ""
        while token is not None:
            page = await self.list_ledger_entries(user_id=user_id, page_size=page_size, page_token=token)
            for entry in page.entries:
                yield entry
            token = page.next_page_token or None

    async def wait_for_payment(
        self, user_id: str, *, payment_id: str = "", invoice_id: str = "", seconds: float = 60
    ) -> api.SubmitPaidInvoiceResponse:
        """Submit a payment until it has ended or `seconds` have passed, and return the last answer."""
        until = time.monotonic() + seconds
        while True:
            answer = await self.submit_paid_invoice(
                user_id=user_id, payment_id=payment_id, invoice_id=invoice_id
            )
            if answer.status not in UNFINISHED or time.monotonic() + SUBMIT_EVERY_SECONDS > until:
                return answer
            await asyncio.sleep(SUBMIT_EVERY_SECONDS)

    async def follow_events(
        self, page_token: str = "", *, user_id: str = "", poll_seconds: float = 1
    ) -> AsyncIterator[api.ListEventsResponse]:
        """Give the pages of events after the token, and then wait for more, without end.

        Store a page's `next_page_token` once its events are handled. A page may have only a newer token.
        """
        while True:
            page = await self.list_events(user_id=user_id, page_token=page_token)
            if page.next_page_token != page_token:
                page_token = page.next_page_token
                yield page
            if not page.has_more:
                await asyncio.sleep(poll_seconds)
