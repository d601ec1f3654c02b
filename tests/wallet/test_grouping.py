"""Spends that share a commit behave as they would one after another."""

import asyncio
import random
from collections import Counter

import pytest

from paidup.infra.clock import Clock
from paidup.infra.database import Database, DatabaseUnavailable
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from paidup.wallet.errors import KeyReused, Overflow, TooFewCredits
from paidup.wallet.model import Receipt
from paidup.wallet.spending import Draw, Spending
from tests.support.books import assert_wallets_add_up
from tests.support.databases import count_blocked, terminate_blocked
from tests.support.waiting import eventually
from tests.support.world import database_settings

CLOCK = Clock()


async def fund(database, credits, *user_ids):
    for user_id in user_ids:
        await wallet.grant(database, user_id, credits, "gift", "Gift", None, CLOCK.now())


def start(spends, user_id, credits, key, allow_debt=False):
    return asyncio.create_task(spends.spend(Draw(user_id, credits, key, "", allow_debt)))


async def outcomes(*tasks):
    answers = await asyncio.gather(*tasks, return_exceptions=True)
    return [it.balance if isinstance(it, Receipt) else type(it) for it in answers]


async def test_spends_that_arrive_together_share_a_commit_and_are_judged_one_by_one(database):
    await fund(database, 10, "a", "b")
    spends = Spending(database, CLOCK)
    wanted = [("a", 6, "1"), ("b", 1, "1"), ("a", 6, "2"), ("a", 6, "1"), ("a", 5, "1"), ("a", 4, "3")]
    tasks = [start(spends, *it) for it in wanted]
    assert await outcomes(*tasks) == [4, 9, TooFewCredits, 4, KeyReused, 0]
    assert tasks[0].result() == tasks[3].result()
    [commits] = await database.fetch(
        "SELECT count(*), count(DISTINCT xmin::text) FROM ledger_entries WHERE kind = 'spend'"
    )
    assert tuple(commits) == (3, 1)


async def test_a_wallet_that_does_not_exist_has_nothing_but_may_go_into_debt(database):
    spends = Spending(database, CLOCK)
    tasks = [start(spends, "a", 1, "1"), start(spends, "b", 2, "1", True), start(spends, "b", 3, "2", True)]
    assert await outcomes(*tasks) == [TooFewCredits, -2, -5]


async def test_one_spend_s_error_fails_no_other(database):
    await fund(database, 10, "a", "full", "b")
    await database.execute("UPDATE wallets SET spent = $1 WHERE user_id = 'full'", 2**63 - 1)
    spends = Spending(database, CLOCK)
    assert await outcomes(*(start(spends, user, 1, "1") for user in ("a", "full", "b"))) == [9, Overflow, 9]
    await assert_wallets_add_up(database)


async def test_a_locked_wallet_holds_up_only_its_own_spends_and_one_connection(database):
    await fund(database, 100, "locked", "free")
    spends = Spending(database, CLOCK)
    async with database.transaction() as transaction:
        await wallets.lock(transaction, "locked")
        held = [start(spends, "locked", 1, str(key)) for key in range(50)]
        assert await outcomes(start(spends, "free", 1, "1")) == [99]
        assert await eventually(lambda: count_blocked(database)) == 1
        assert not any(task.done() for task in held)
        held.pop().cancel()
    assert await outcomes(*held) == list(range(99, 50, -1))
    assert await outcomes(start(spends, "locked", 1, "49")) == [50]  # The cancelled one, repeated.


async def test_no_spend_is_acknowledged_if_its_batch_does_not_commit(database):
    await fund(database, 10, "a", "b")
    spends = Spending(database, CLOCK)
    async with database.transaction() as transaction:
        await transaction.execute("SELECT FROM lots WHERE user_id = 'b' FOR UPDATE")  # After a's is done.
        tasks = [start(spends, user, 1, "1") for user in "ab"]
        await eventually(lambda: terminate_blocked(database))
        assert await outcomes(*tasks) == [DatabaseUnavailable] * 2
    assert await database.fetchval("SELECT sum(balance) FROM wallets") == 20
    assert await outcomes(*(start(spends, user, 1, "1") for user in "ab")) == [9, 9]


@pytest.mark.parametrize("seed", range(2))
async def test_replicas_that_race_with_repeats_and_cancellations_never_overspend(
    database, database_url, seed
):
    chance, users = random.Random(seed), ["a", "b", "c"]
    await fund(database, 60, *users)
    acknowledged = {}

    async def keep_spending(spends):
        for _ in range(25):
            user_id, key = chance.choice(users), str(chance.randrange(100))
            task = start(spends, user_id, 1, key)
            if chance.random() < 0.2:
                asyncio.get_running_loop().call_later(chance.random() / 500, task.cancel)
            [outcome] = await outcomes(task)
            if outcome not in (TooFewCredits, asyncio.CancelledError):
                assert acknowledged.setdefault((user_id, key), task.result()) == task.result()

    async with Database(database_settings(database_url)) as other:
        replicas = [Spending(database, CLOCK), Spending(other, CLOCK)]
        await asyncio.gather(*(keep_spending(spends) for spends in replicas * 20))
    rows = await database.fetch("SELECT * FROM ledger_entries WHERE kind = 'spend'")
    posted = {(it["user_id"], it["idempotency_key"]): Receipt(it["balance_after"], it["id"]) for it in rows}
    assert acknowledged.items() <= posted.items()
    assert Counter(user_id for user_id, _ in posted) == dict.fromkeys(users, 60)
    assert [await wallet.balance(database, user_id, CLOCK.now()) for user_id in users] == [0] * 3
    await assert_wallets_add_up(database)


async def test_spends_that_wait_leave_connections_for_other_work(database_url):
    settings = database_settings(database_url, database_pool_size=6, database_timeout_seconds=30)
    users = [f"user-{number}" for number in range(20)]
    async with Database(settings) as database:
        await fund(database, 10, *users)
        spends = Spending(database, CLOCK)
        async with database.transaction() as transaction:
            await transaction.execute("SELECT FROM wallets FOR UPDATE")
            held = [start(spends, user, 1, "1") for user in users]

            async def all_that_may_are_waiting():
                return await count_blocked(database) >= 4

            await eventually(all_that_may_are_waiting)
            assert await count_blocked(database) == 4
        assert await outcomes(*held) == [9] * 20
