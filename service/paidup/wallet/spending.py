"""Spends, holds and the usual ends of holds. Each is one call of a function in the schema.

Calls that arrive together share a statement, and each is answered after the commit.
"""

from collections.abc import Awaitable
from datetime import datetime
from functools import partial
from typing import NamedTuple

import asyncpg

from paidup.infra.batcher import Batcher
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Deadlocked
from paidup.wallet import holds
from paidup.wallet.errors import KeyReused, Overflow, SpendReversed, TooFewCredits, TooManyHolds, hold_ended
from paidup.wallet.model import HoldState, Receipt

# So that a wallet which stays locked takes few of the pool's connections.
_ONE_WALLET_PATIENCE_SECONDS = 2
# A draw on more would hold up the other wallets of its batch.
_MAX_LOTS_IN_A_SHARED_BATCH = 50
# A row with a hold_id ends that hold, and any other is a Draw. Each array is in a subquery, which hides its
# length, or each small batch would be planned afresh. MATERIALIZED, so that the condition is judged once.
_BATCH = """
    WITH wanted AS MATERIALIZED (
        SELECT * FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::text[]),
                             (SELECT $4::text[]), (SELECT $5::boolean[]), (SELECT $6::text[]),
                             (SELECT $7::bigint[]), (SELECT $8::bigint[]))
            WITH ORDINALITY AS wanted (user_id, credits, key, description, allow_debt, feature, hold_seconds,
                                       hold_id, place)
        WHERE {condition})
    SELECT place, NULL AS outcome, new_balance, entry_id, NULL AS held_until
    FROM wanted, wallet_end_hold(user_id, hold_id, credits, $9) WHERE hold_id IS NOT NULL
    UNION ALL
    SELECT place, outcome, new_balance, entry_id, held_until
    FROM wanted, wallet_draw(user_id, credits, key, description, allow_debt, feature, hold_seconds, $9,
                             {max_lots})
    WHERE hold_id IS NULL"""
# Skips locked wallets, so one wallet cannot delay the others or cause a deadlock.
# Also skips wallets with expiries due, as there may be any number to post.
_IN_FREE_WALLETS = _BATCH.format(
    condition="""user_id = ANY(ARRAY(
           SELECT user_id FROM wallets
           WHERE user_id = ANY((SELECT $1::text[])::text[]) AND coalesce(next_expiry_at > $9, true)
           FOR NO KEY UPDATE SKIP LOCKED))""",
    max_lots=_MAX_LOTS_IN_A_SHARED_BATCH,
)
_IN_ONE_WALLET = _BATCH.format(condition="true", max_lots="NULL")
# A row of the batch.
_Call = tuple[str, int, str | None, str | None, bool | None, str | None, int | None, int | None]


class Draw(NamedTuple):
    """A spend, or with `hold_seconds` a hold."""

    user_id: str
    credits: int
    key: str
    description: str
    allow_debt: bool = False
    feature: str | None = None
    hold_seconds: int | None = None


class HoldReceipt(NamedTuple):
    hold_id: int
    balance: int
    expires_at: datetime


class Spending:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._free_wallets = Batcher(partial(self._run, _IN_FREE_WALLETS))
        self._one_wallet = Batcher(partial(self._run, _IN_ONE_WALLET), _ONE_WALLET_PATIENCE_SECONDS)
        self._expiries = Batcher(self._expire_once, _ONE_WALLET_PATIENCE_SECONDS)

    async def spend(self, wanted: Draw) -> Receipt:
        row = await self._draw(wanted)
        return Receipt(row["new_balance"], row["entry_id"])

    async def hold(self, wanted: Draw) -> HoldReceipt:
        row = await self._draw(wanted)
        return HoldReceipt(row["entry_id"], row["new_balance"], row["held_until"])

    async def capture(self, user_id: str, hold_id: int, credits: int) -> Receipt:
        row = await self._end(user_id, hold_id, credits)
        if row["entry_id"] is None:
            return await holds.capture(self._database, user_id, hold_id, credits, self._clock.now())
        return Receipt(row["new_balance"], row["entry_id"])

    async def release(self, user_id: str, hold_id: int) -> int:
        """Returns the balance."""
        balance: int | None = (await self._end(user_id, hold_id, 0))["new_balance"]
        if balance is None:
            return await holds.release(self._database, user_id, hold_id, self._clock.now())
        return balance

    async def expire_holds(self, user_id: str) -> None:
        """End the wallet's expired holds. Callers that meet them together share one transaction."""
        await self._expiries.submit(user_id, user_id)

    async def _expire_once(self, user_ids: list[str]) -> list[None]:
        await holds.expire(self._database, user_ids[0], self._clock.now())
        return [None] * len(user_ids)

    async def _draw(self, wanted: Draw) -> asyncpg.Record:
        while (row := await self._submit((*wanted, None)))["outcome"] == "holds_due":
            await self.expire_holds(wanted.user_id)
        match row["outcome"]:
            case "drawn" | "repeated":
                return row
            case "too_few":
                raise TooFewCredits(row["new_balance"], wanted.credits)
            case "key_reused":
                raise KeyReused
            case "reversed":
                raise SpendReversed
            case "too_many_holds":
                raise TooManyHolds
            case state:
                raise hold_ended(HoldState(state))

    def _end(self, user_id: str, hold_id: int, captured: int) -> Awaitable[asyncpg.Record]:
        return self._submit((user_id, captured, None, None, None, None, None, hold_id))

    async def _submit(self, call: _Call) -> asyncpg.Record:
        try:
            # A call that the shared batch skips goes in a batch for its wallet, which may wait.
            row = await self._free_wallets.submit(call) or await self._one_wallet.submit(call, call[0])
        except (asyncpg.PostgresError, Deadlocked):
            # The whole batch was rolled back, perhaps for another call's fault.
            try:
                [row] = await self._run(_IN_ONE_WALLET, [call])
            except asyncpg.NumericValueOutOfRangeError:
                raise Overflow from None
        assert row is not None
        return row

    async def _run(self, statement: str, batch: list[_Call]) -> list[asyncpg.Record | None]:
        rows = await self._database.fetch_batch(statement, *zip(*batch, strict=True), self._clock.now())
        by_place = {row["place"]: row for row in rows if row["outcome"] != "too_large"}
        return [by_place.get(place) for place in range(1, len(batch) + 1)]
