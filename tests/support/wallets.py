"""Works a wallet without the API, at times that the test chooses."""

from datetime import UTC, datetime, timedelta
from types import SimpleNamespace

from paidup.infra.clock import Clock
from paidup.wallet import holds
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from paidup.wallet.repository import Earning
from paidup.wallet.spending import Draw, Spending

START = datetime(2027, 1, 1, tzinfo=UTC)


class StoppedClock(Clock):
    def __init__(self, at):
        self.at = at

    def now(self):
        return self.at


def batching_in(transaction):
    """Stands in for the pool, so that batches run inside this transaction."""
    return SimpleNamespace(fetch_batch=transaction.fetch)


def spending_at(sql, now):
    return Spending(sql, StoppedClock(now))


async def spend(sql, user_id, credits, key, now, **more):
    return await spending_at(sql, now).spend(Draw(user_id, credits, key, "", **more))


async def hold(sql, user_id, credits, key, now, seconds=3600, **more):
    wanted = Draw(user_id, credits, key, "", hold_seconds=seconds, **more)
    return (await spending_at(sql, now).hold(wanted)).hold_id


class Purse:
    def __init__(self, database, user_id="user-1"):
        self.database, self.user_id, self.now, self.keys = database, user_id, START, 0
        self.buyer = user_id  # Its sources keep their names after a merge.

    async def earn(self, source, credits, expires_in_days=None):
        expires_at = expires_in_days and self.now + timedelta(expires_in_days)
        source = f"{self.buyer}/{source}"
        async with self.database.transaction() as transaction:
            await wallets.lock(transaction, self.user_id)
            earnings = {(source, "line"): Earning(credits, expires_at=expires_at)}
            await wallets.settle(transaction, self.user_id, "invoice", [source], earnings, self.now)

    async def spend(self, credits, **more):
        self.keys += 1
        return await spend(self.database, self.user_id, credits, str(self.keys), self.now, **more)

    async def hold(self, credits, days=7, **more):
        self.keys += 1
        return await hold(
            self.database, self.user_id, credits, str(self.keys), self.now, days * 86_400, **more
        )

    async def capture(self, hold_id, credits):
        return await spending_at(self.database, self.now).capture(self.user_id, hold_id, credits)

    async def release(self, hold_id):
        return await spending_at(self.database, self.now).release(self.user_id, hold_id)

    async def balance(self):
        return await wallet.balance(self.database, self.user_id, self.now)

    async def balance_and_held(self):
        await holds.expire(self.database, self.user_id, self.now)
        return await self.balance(), await holds.held(self.database, self.user_id)

    async def remainders(self):
        rows = await self.database.fetch(
            "SELECT * FROM lots WHERE user_id = $1 AND has_credits", self.user_id
        )
        return {row["source_id"].partition("/")[2]: row["remaining"] for row in rows}
