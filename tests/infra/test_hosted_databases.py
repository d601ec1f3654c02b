"""PostgreSQL as hosts offer it, and as a later release leaves it."""

import asyncio
import io
import json
from urllib.parse import urlsplit

import asyncpg
import pytest
import structlog

from paidup.api import servers
from paidup.infra import audit, logs
from paidup.infra.database import Database, DatabaseUnavailable, for_asyncpg
from tests.support.customers import NEW, merge
from tests.support.pgbouncer import PgBouncer
from tests.support.reconciling import reconcile
from tests.support.waiting import eventually
from tests.support.world import database_settings

SLEEPING = "SELECT count(*) FROM pg_stat_activity WHERE query LIKE 'SELECT pg_sleep%' AND state = 'active'"


async def test_a_url_with_other_clients_options_connects(database_url):
    url = f"{database_url}?connect_timeout=10&channel_binding=prefer&pgbouncer=true&sslmode=disable"
    async with Database(database_settings(url)) as database:
        assert await database.fetchval("SELECT 1") == 1


def test_channel_binding_keeps_its_encryption():
    assert for_asyncpg("postgresql://h/d?channel_binding=require") == "postgresql://h/d?sslmode=require"
    assert for_asyncpg("postgresql://h/d?channel_binding=require&sslmode=verify-full").endswith("verify-full")


async def test_a_pooler_is_noticed_without_being_named(servers):
    with PgBouncer(servers.postgres, pool_size=2) as pooler:
        async with Database(database_settings(pooler.url_for("postgres"))) as database:
            calls = (database.fetchval(f"SELECT $1::int + {n}", n) for n in range(60))
            assert (await asyncio.gather(*calls), database.is_pooled) == (list(range(0, 120, 2)), True)


async def test_the_server_has_the_client_s_timeout(database):
    assert (await database.fetchval("SHOW statement_timeout"), database.is_pooled) == ("4s", False)


async def test_behind_a_pooler_a_statement_that_was_given_up_on_is_ended(database_url, database):
    hasty = database_settings(database_url, database_pooler=True, database_timeout_seconds=1)
    async with Database(hasty) as other:
        sleeping = asyncio.create_task(other.fetchval("SELECT pg_sleep(60)"))
        await eventually(lambda: database.fetchval(SLEEPING))
        with pytest.raises(DatabaseUnavailable):
            await sleeping

    async def has_ended():
        await database.end_frozen_transactions()
        return not await database.fetchval(SLEEPING)

    await eventually(has_ended)


async def test_a_running_replica_goes_on_when_every_table_gains_a_column(world):
    async def do_business(key):
        await world.call("GrantCredits", user_id="user-1", credits=5, idempotency_key=key, reason="Sorry")
        await world.spend(1, key)
        await world.call("ReverseSpend", user_id="user-1", idempotency_key=key)
        await world.pay_checkout(await world.open_checkout(price="topup-USD"))
        await world.control.refund_payment((await world.buy())[1])
        await world.settle()

    await do_business("before")
    for [table] in await world.database.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'"):
        await world.database.execute(f"ALTER TABLE {table} ADD COLUMN of_a_later_release json")
    await do_business("after")
    await merge(world, "user-1", NEW, events="all")
    await world.settle()

    assert (await world.balance(NEW), await world.dead_letters()) == (210, [])
    assert len(await audit.latest(world.database, 10)) == 2
    assert (await world.app.monitor.overview()).backlog
    assert (await reconcile(world)).gaps == []


async def test_a_connection_that_never_finishes_its_headers_is_closed(make_world, monkeypatch):
    monkeypatch.setattr(servers, "IDLE_SECONDS", 0.2)
    world = await make_world()
    reader, writer = await asyncio.open_connection("127.0.0.1", world.app.settings.http_port)
    writer.write(b"GET /health/live HTTP/1.1\r\nHost: x\r\n")
    assert await asyncio.wait_for(reader.read(), 30) == b""
    writer.close()


def test_a_burst_of_info_lines_leaves_room_for_an_error(monkeypatch):
    monkeypatch.setattr(logs.time, "monotonic", lambda: 7.0)
    monkeypatch.setattr(logs.logging, "basicConfig", lambda **_: None)
    stream = io.StringIO()
    logs.configure("info", stream)
    for _ in range(1000):
        structlog.get_logger().info("webhook_stored")
    structlog.get_logger().error("call_failed")
    lines = [json.loads(line) for line in stream.getvalue().splitlines()]
    assert (len(lines), lines[-1]["message"], lines[-1]["info_lines_dropped"]) == (401, "call_failed", 600)


async def test_behind_a_pooler_the_driver_looks_types_up_only_in_a_transaction(
    servers, database_url, make_world, monkeypatch
):
    """It turns JIT off for that, in a statement of its own. On another server connection it takes seconds."""
    look_up, in_a_transaction = asyncpg.Connection._introspect_types, []

    async def watched(connection, *arguments):
        in_a_transaction.append(connection.is_in_transaction())
        return await look_up(connection, *arguments)

    monkeypatch.setattr(asyncpg.Connection, "_introspect_types", watched)
    with PgBouncer(servers.postgres) as pooler:
        world = await make_world(database_url=pooler.url_for(urlsplit(database_url).path[1:]))
        await world.subscribe()
        await world.buy()
        await world.capture(await world.hold(20, "held"), 15)
        await world.spend(10, "key")
        await world.settle()
        assert await world.balance() == 175
    assert set(in_a_transaction) == {True}
