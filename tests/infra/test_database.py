import asyncio
from contextlib import AsyncExitStack, suppress

import asyncpg
import pytest

from paidup.devtools.servers.postgres import Postgres
from paidup.infra.database import Database, DatabaseUnavailable, Deadlocked, connect_options
from paidup.infra.errors import RetryLater
from paidup.infra.tasks import cancel
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import eventually
from tests.support.world import database_settings

POOL_SIZE = 2
INSERT = "INSERT INTO notes VALUES (1)"


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as private:
        yield private


@pytest.fixture
async def database(postgres):
    """Whatever a test does, it must leave a whole pool and no row."""
    settings = database_settings(postgres.url, database_pool_size=POOL_SIZE, database_timeout_seconds=0.5)
    async with Database(settings) as database:
        await eventually(lambda: pool_is_whole(database))
        await database.execute("CREATE UNLOGGED TABLE IF NOT EXISTS notes (n int); DELETE FROM notes")
        try:
            yield database
        finally:
            postgres.thaw()
            postgres.start()
        await eventually(lambda: pool_is_whole(database))
        assert await database.fetch("SELECT * FROM notes") == []


@pytest.fixture(params=["stop", "freeze"])
def outage(request, postgres):
    return getattr(postgres, request.param)


async def take_every_connection(stack, database):
    for _ in range(POOL_SIZE):
        await stack.enter_async_context(database.transaction())


async def pool_is_whole(database):
    with suppress(DatabaseUnavailable):
        async with AsyncExitStack() as stack:
            await take_every_connection(stack, database)
        return True


async def test_an_outage_is_reported_to_every_caller(database, outage):
    outage()
    for _ in range(2):  # On open connections, then on new ones.
        calls = [database.fetchval("SELECT 1") for _ in range(POOL_SIZE * 3)]
        errors = await asyncio.gather(*calls, return_exceptions=True)
        assert {type(error) for error in errors} == {DatabaseUnavailable}


@pytest.mark.parametrize("heard_first", [False, True])
async def test_an_outage_inside_a_transaction_is_reported(database, outage, heard_first):
    with pytest.raises(DatabaseUnavailable):
        async with database.transaction() as transaction:
            await transaction.execute(INSERT)
            outage()
            for _ in range(10 * heard_first):
                await asyncio.sleep(0)
            await transaction.fetchval("SELECT $1::int", 1)


async def test_a_commit_that_is_not_confirmed_is_an_outage(database, outage):
    with pytest.raises(DatabaseUnavailable):
        async with database.transaction():
            outage()


async def test_callers_can_be_cancelled_while_the_server_is_silent(database, postgres):
    frozen = asyncio.Event()

    async def write():
        async with database.transaction() as transaction:
            await transaction.execute(INSERT)
            postgres.freeze()
            frozen.set()
            await transaction.execute(INSERT)

    tasks = [asyncio.create_task(write())]
    await frozen.wait()
    tasks += [asyncio.create_task(database.fetch("SELECT")) for _ in range(POOL_SIZE * 2)]
    await asyncio.sleep(0)
    await cancel(*tasks)
    assert all(task.cancelled() for task in tasks)


async def test_cancellation_at_any_step_leaks_nothing(database):
    async def rehearse():
        async with database.transaction(commit=False) as transaction:
            await transaction.execute(INSERT)

    for steps in range(0, 120, 3):
        await eventually(lambda: pool_is_whole(database))
        task = asyncio.create_task(rehearse())
        for _ in range(steps):
            await asyncio.sleep(0)
        await cancel(task)


async def test_a_client_that_froze_while_preparing_a_statement_loses_its_locks(database_url, monkeypatch):
    monkeypatch.setattr("paidup.infra.database._FROZEN_AFTER", "1ms")
    settings = database_settings(database_url)
    frozen, working = [await asyncpg.connect(**connect_options(settings)) for _ in range(2)]
    await frozen.execute("BEGIN; INSERT INTO wallets (user_id) VALUES ('frozen')")
    await frozen.prepare("SELECT 1")
    await working.execute("BEGIN; INSERT INTO wallets (user_id) VALUES ('working')")

    async with Database(settings) as database:

        async def is_ended():
            await database.end_frozen_transactions()
            return frozen.is_closed()

        await eventually(is_ended)
        assert await working.execute("COMMIT") == "COMMIT"
        await database.execute("INSERT INTO wallets (user_id) VALUES ('frozen')")
    await working.close()


async def test_an_exhausted_pool_is_an_outage(database):
    async with AsyncExitStack() as stack:
        await take_every_connection(stack, database)
        with pytest.raises(DatabaseUnavailable):
            await database.fetchval("SELECT 1")


async def test_a_rehearsal_sees_its_work_and_keeps_none(database):
    async with database.transaction(commit=False) as transaction:
        await transaction.execute(INSERT)
        assert await transaction.fetchval("SELECT n FROM notes") == 1


@pytest.mark.parametrize("error", [TimeoutError(), FileNotFoundError(), KeyError()], ids=repr)
async def test_the_callers_own_error_rolls_back_and_is_no_outage(database, error):
    with pytest.raises(type(error)) as raised:
        async with database.transaction() as transaction:
            await transaction.execute(INSERT)
            raise error
    assert raised.value is error


@pytest.mark.parametrize("arguments", [(), ("one",), (0,)], ids=["missing", "mistyped", "zero"])
async def test_a_wrong_statement_is_no_outage(database, arguments):
    with pytest.raises((asyncpg.InterfaceError, asyncpg.DataError)):
        await database.fetchval("SELECT 1 / $1::int", *arguments)


async def test_a_swallowed_error_cannot_pass_for_a_commit(database):
    with pytest.raises(RuntimeError, match="rolled back"):
        async with database.transaction() as transaction:
            await transaction.execute(INSERT)
            with suppress(asyncpg.DivisionByZeroError):
                await transaction.execute("SELECT 1 / 0")


async def test_statements_work_behind_a_pooler(postgres):
    with PgBouncer(postgres, pool_size=2) as pooler:
        settings = database_settings(pooler.url_for("postgres"), database_pooler=True)
        async with Database(settings) as database:
            calls = (database.fetchval(f"SELECT $1::int + {n}", n) for n in range(60))
            assert await asyncio.gather(*calls) == list(range(0, 120, 2))


async def test_the_loser_of_a_deadlock_is_told_to_try_again(database):
    both_hold_one = asyncio.Barrier(2)

    async def lock(first, second):
        async with database.transaction() as transaction:
            await transaction.execute("SET LOCAL deadlock_timeout = '20ms'")
            await transaction.execute("SELECT pg_advisory_xact_lock($1)", first)
            await both_hold_one.wait()
            await transaction.execute("SELECT pg_advisory_xact_lock($1)", second)

    outcomes = await asyncio.gather(lock(1, 2), lock(2, 1), return_exceptions=True)
    [error] = filter(None, outcomes)
    assert isinstance(error, Deadlocked) and isinstance(error, RetryLater)
