"""Throwaway databases on a local PostgreSQL, and what goes on in them."""

import itertools
from contextlib import asynccontextmanager

import asyncpg

from paidup.infra import migrations
from paidup.infra.settings import DatabaseSettings

_numbers = itertools.count()
_BLOCKED = "pg_stat_activity WHERE datname = current_database() AND wait_event_type = 'Lock'"


async def _administer(servers, statement):
    connection = await asyncpg.connect(servers.database_url)
    try:
        return await connection.fetchval(statement)
    finally:
        await connection.close()


async def _migrated_template(servers):
    if not await _administer(servers, "SELECT true FROM pg_database WHERE datname = 'migrated'"):
        await _administer(servers, "CREATE DATABASE migrated")
        await migrations.migrate(DatabaseSettings(PAIDUP_DATABASE_URL=servers.postgres.url_for("migrated")))
    return "migrated"


@asynccontextmanager
async def scratch_database(servers, *, migrated=True):
    """Yields its URL."""
    name = f"test_{next(_numbers)}"
    template = await _migrated_template(servers) if migrated else "template0"
    await _administer(servers, f"CREATE DATABASE {name} TEMPLATE {template}")
    try:
        yield servers.postgres.url_for(name)
    finally:
        await _administer(servers, f"DROP DATABASE {name} WITH (FORCE)")


async def count_blocked(database):
    """How many connections wait for a lock."""
    return await database.fetchval(f"SELECT count(*) FROM {_BLOCKED}")


async def terminate_blocked(database):
    """Ends the connections that wait for a lock. True if there was one."""
    return await database.fetchval(f"SELECT pg_terminate_backend(pid) FROM {_BLOCKED}")


async def every_row(database):
    """Of every table, to show that nothing was written."""
    tables = await database.fetch("SELECT tablename FROM pg_tables WHERE schemaname = 'public'")
    return {name: await database.fetch(f"SELECT t::text FROM {name} t ORDER BY 1") for [name] in tables}
