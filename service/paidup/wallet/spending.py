"""Spends, holds and the usual ends of holds. Each is one call of a function in the schema.

Calls that arrive together share a statement, and each is answered after the commit.
"""

from collections.abc import Sequence
from datetime import datetime
from functools import partial
from typing import Any, NamedTuple

import asyncpg

from paidup.infra.batcher import Batcher
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.wallet import holds
from paidup.wallet.errors import KeyReused, Overflow, SpendReversed, TooFewCredits, TooManyHolds, hold_ended
from paidup.wallet.model import HoldState, Receipt

# So that a wallet which stays locked takes few of the pool's connections.
_ONE_WALLET_PATIENCE_SECONDS = 2
# A draw on more would hold up the other wallets of its batch.
_MAX_LOTS_IN_A_SHARED_BATCH = 50
# $1 is the time, and $2 the users. MATERIALIZED, so that the function is called only for the rows that pass.
_BATCH = """
    WITH wanted AS MATERIALIZED (
        SELECT * FROM unnest({arrays}) WITH ORDINALITY AS wanted ({columns}, place) WHERE {condition})
    SELECT place, result.* FROM wanted, {call} AS result"""
# Skips locked wallets, so one wallet cannot delay the others or cause a deadlock.
# Also skips wallets with expiries due, as there may be any number to post.
_IS_FREE = """user_id = ANY(ARRAY(
    SELECT user_id FROM wallets
    WHERE user_id = ANY((SELECT $2::text[])::text[]) AND coalesce(next_expiry_at > $1, true)
    FOR NO KEY UPDATE SKIP LOCKED))"""
_DRAW_COLUMNS = {
    "user_id": "text",
    "credits": "bigint",
    "key": "text",
    "description": "text",
    "allow_debt": "boolean",
    "feature": "text",
    "hold_seconds": "bigint",
}
_END_COLUMNS = {"user_id": "text", "hold_id": "bigint", "credits": "bigint"}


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
        draw = f"wallet_draw({', '.join(_DRAW_COLUMNS)}, $1, {{max_lots}})"
        self._draws = _Batches(database, clock, _DRAW_COLUMNS, draw)
        self._ends = _Batches(database, clock, _END_COLUMNS, "wallet_end_hold(user_id, hold_id, credits, $1)")
        self._expiries = Batcher(self._expire_once, _ONE_WALLET_PATIENCE_SECONDS)

    async def spend(self, wanted: Draw) -> Receipt:
        row = await self._draw(wanted)
        return Receipt(row["new_balance"], row["entry_id"])

    async def hold(self, wanted: Draw) -> HoldReceipt:
        row = await self._draw(wanted)
        return HoldReceipt(row["entry_id"], row["new_balance"], row["held_until"])

    async def capture(self, user_id: str, hold_id: int, credits: int) -> Receipt:
        row = await self._ends.call((user_id, hold_id, credits))
        if row["entry_id"] is None:
            return await holds.capture(self._database, user_id, hold_id, credits, self._clock.now())
        return Receipt(row["new_balance"], row["entry_id"])

    async def release(self, user_id: str, hold_id: int) -> int:
        """Returns the balance."""
        balance: int | None = (await self._ends.call((user_id, hold_id, 0)))["new_balance"]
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
        while (row := await self._draws.call(wanted))["outcome"] == "holds_due":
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


class _Batches:
    """Calls one of the schema's functions. Each call's first argument is the user."""

    def __init__(self, sql: Sql, clock: Clock, columns: dict[str, str], call: str) -> None:
        self._sql = sql
        self._clock = clock
        # Each array is in a subquery, which hides its length, or each small batch would be planned afresh.
        arrays = ", ".join(f"(SELECT ${n}::{kind}[])" for n, kind in enumerate(columns.values(), 2))
        statement = partial(_BATCH.format, arrays=arrays, columns=", ".join(columns))
        shared = statement(condition=_IS_FREE, call=call.format(max_lots=_MAX_LOTS_IN_A_SHARED_BATCH))
        self._waiting = statement(condition="true", call=call.format(max_lots="NULL"))
        self._free_wallets = Batcher(partial(self._run, shared))
        self._one_wallet = Batcher(partial(self._run, self._waiting), _ONE_WALLET_PATIENCE_SECONDS)

    async def call(self, arguments: Sequence[Any]) -> asyncpg.Record:
        try:
            row = await self._free_wallets.submit(arguments)
            # A call that the shared batch skips goes in a batch for its wallet, which may wait.
            row = row or await self._one_wallet.submit(arguments, arguments[0])
        except asyncpg.PostgresError:  # The whole batch was rolled back, perhaps for another call's fault.
            try:
                [row] = await self._run(self._waiting, [arguments])
            except asyncpg.NumericValueOutOfRangeError:
                raise Overflow from None
        assert row is not None
        return row

    async def _run(self, statement: str, batch: list[Sequence[Any]]) -> list[asyncpg.Record | None]:
        rows = await self._sql.fetch(statement, self._clock.now(), *zip(*batch, strict=True))
        by_place = {row["place"]: row for row in rows if row.get("outcome") != "too_large"}
        return [by_place.get(place) for place in range(1, len(batch) + 1)]
