"""Group commit: spends that arrive together share one statement, and each is answered after its commit."""

from functools import partial
from typing import NamedTuple

import asyncpg

from paidup.infra.batching import Batcher
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.wallet import spending
from paidup.wallet.model import Receipt

# So that a wallet which stays locked takes few of the pool's connections.
_ONE_WALLET_PATIENCE_SECONDS = 2
# A spend that draws on more would hold up the other wallets of its batch.
_MAX_LOTS_IN_A_SHARED_BATCH = 50

# MATERIALIZED, so that the function is called only for the rows that pass the condition.
_SPEND = """
    WITH wanted AS MATERIALIZED (
        SELECT * FROM unnest((SELECT $1::text[]), (SELECT $2::bigint[]), (SELECT $3::text[]),
                             (SELECT $4::text[]), (SELECT $5::boolean[]))
            WITH ORDINALITY AS wanted (user_id, credits, key, description, allow_debt, place)
        WHERE {condition})
    SELECT place, outcome, new_balance, entry_id
    FROM wanted, wallet_spend(user_id, credits, key, description, allow_debt, $6, {max_lots})"""
# It waits for no lock, so one wallet cannot hold up the others, and it cannot be part of a deadlock.
# Nor does it post expiries, of which any number may be due.
_SPEND_FROM_FREE_WALLETS = _SPEND.format(
    condition="""user_id = ANY(ARRAY(
           SELECT user_id FROM wallets
           WHERE user_id = ANY((SELECT $1::text[])::text[]) AND coalesce(next_expiry_at > $6, true)
           FOR NO KEY UPDATE SKIP LOCKED))""",
    max_lots=_MAX_LOTS_IN_A_SHARED_BATCH,
)
_SPEND_FROM_ONE_WALLET = _SPEND.format(condition="true", max_lots="NULL")


class Spend(NamedTuple):
    user_id: str
    credits: int
    key: str
    description: str
    allow_debt: bool


class GroupedSpends:
    def __init__(self, database: Database, clock: Clock) -> None:
        self._database = database
        self._clock = clock
        self._free_wallets = Batcher(partial(self._run, _SPEND_FROM_FREE_WALLETS))
        self._one_wallet = Batcher(partial(self._run, _SPEND_FROM_ONE_WALLET), _ONE_WALLET_PATIENCE_SECONDS)

    async def spend(self, wanted: Spend) -> Receipt:
        user_id, credits, key, description, allow_debt = wanted
        try:
            # What a shared batch leaves gets a batch of its wallet's own, which may wait.
            row = await self._free_wallets.submit(wanted) or await self._one_wallet.submit(wanted, user_id)
        except asyncpg.PostgresError:
            # The whole batch was rolled back, perhaps for another spend's fault.
            return await spending.spend(
                self._database, user_id, credits, key, description, self._clock.now(), allow_debt=allow_debt
            )
        assert row is not None
        return spending.receipt_of(row, credits)

    async def _run(self, statement: str, batch: list[Spend]) -> list[asyncpg.Record | None]:
        rows = await self._database.fetch(statement, *zip(*batch, strict=True), self._clock.now())
        by_place = {row["place"]: row for row in rows if row["outcome"] != "too_large"}
        return [by_place.get(place) for place in range(1, len(batch) + 1)]
