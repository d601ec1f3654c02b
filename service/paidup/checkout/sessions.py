"""Closes Primer sessions: once paid, once replaced, and before a saved card is charged for an invoice.

An invoice's are its own, and those in which its `buyers` can buy a plan in place of its subscription.
"""

from collections.abc import Collection
from datetime import datetime, timedelta

import structlog

from paidup.checkout import store
from paidup.checkout.store import Checkout
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.providers.primer.client import Primer

log = structlog.get_logger()

# Long enough to fetch a card and pass 3-D Secure.
HOLD = timedelta(minutes=30)
# A payment made in a session's last moment has shown up in Primer's search by then.
SEARCH_LAG = timedelta(minutes=5)


async def _checkouts(sql: Sql, invoice_id: str, buyers: Collection[str]) -> list[Checkout]:
    plans = await store.unfulfilled_plans(sql, buyers) if buyers else []
    return await store.for_invoice(sql, invoice_id) + plans


class Sessions:
    def __init__(self, database: Database, primer: Primer, clock: Clock) -> None:
        self._database = database
        self._primer = primer
        self._clock = clock

    async def plan_orders(self, sql: Sql, buyers: Collection[str]) -> list[str]:
        return [it.id for it in await store.unfulfilled_plans(sql, buyers)] if buyers else []

    async def hold_on(
        self, sql: Sql, invoice_id: str, buyers: Collection[str]
    ) -> tuple[datetime | None, datetime | None]:
        """Until when its checkouts put off a charge, and until when one of them can still be paid."""
        now, checkouts = self._clock.now(), await _checkouts(sql, invoice_id, buyers)
        holds = (
            it.created_at + HOLD if it.expires_at > now else it.expires_at + SEARCH_LAG for it in checkouts
        )
        still_open = (it.expires_at for it in checkouts if it.expires_at > now)
        return max(holds, default=None), max(still_open, default=None)

    async def close(self, invoice_id: str, buyers: Collection[str]) -> None:
        """Closes those whose hold is over. No intent is claimed: no money moves, and a repeat is harmless."""
        for checkout in await _checkouts(self._database, invoice_id, buyers):
            if checkout.created_at + HOLD <= self._clock.now():
                await self._close(checkout)

    async def close_one(self, checkout_id: str) -> None:
        if checkout := await store.get(self._database, checkout_id):
            await self._close(checkout)

    async def _close(self, checkout: Checkout) -> None:
        if checkout.expires_at <= self._clock.now():
            return
        if await self._primer.close_client_session(checkout.client_token):
            await store.expire(self._database, checkout.id, self._clock.now())
            log.info("checkout_closed", checkout_id=checkout.id)
        else:
            log.warning("checkout_not_closed", checkout_id=checkout.id)
