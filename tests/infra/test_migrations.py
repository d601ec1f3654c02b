import asyncio

import asyncpg
import pytest

from paidup.devtools.servers.processes import free_port
from paidup.infra.database import DatabaseUnavailable
from paidup.infra.migrations import NO_TRANSACTION, Migration, MigrationError, migrate, shipped
from tests.support.pgbouncer import PgBouncer
from tests.support.waiting import eventually
from tests.support.world import database_settings

TABLE = Migration("0001.sql", "CREATE TABLE runs (n int); INSERT INTO runs VALUES (1)")
ROW = Migration("0002.sql", "INSERT INTO runs VALUES (2)")
INDEX = Migration(
    "0003.sql", f"{NO_TRANSACTION}\nCREATE UNIQUE INDEX CONCURRENTLY IF NOT EXISTS once ON runs (n)"
)
INDEX_IS_VALID = "SELECT indisvalid FROM pg_index WHERE indexrelid = to_regclass('once')"
OURS = "FROM pg_stat_activity WHERE datname = current_database() AND application_name = 'paidup'"


@pytest.fixture
def settings(empty_database_url):
    return database_settings(empty_database_url)


@pytest.fixture
async def sql(empty_database_url):
    connection = await asyncpg.connect(empty_database_url)
    yield connection
    await connection.close()


async def together(settings, files):
    """What three runners applied between them."""
    applied = await asyncio.gather(*(migrate(settings, files) for _ in range(3)))
    return sorted(name for names in applied for name in names)


async def test_replicas_that_start_together_migrate_once(settings):
    assert await together(settings, None) == [file.name for file in shipped()] != []
    assert await together(settings, None) == []


async def test_an_edited_file_is_refused_before_anything_runs(settings, sql):
    await migrate(settings, [TABLE])
    with pytest.raises(MigrationError, match=r"0001\.sql was edited"):
        await migrate(settings, [Migration(TABLE.name, TABLE.sql + ";"), ROW])
    assert await sql.fetchval("SELECT count(*) FROM runs") == 1


async def test_a_failed_file_leaves_nothing_and_can_be_corrected(settings, sql):
    with pytest.raises(MigrationError, match=r"0002\.sql failed.*division by zero"):
        await migrate(settings, [TABLE, Migration(ROW.name, ROW.sql + "; SELECT 1 / 0")])
    assert await migrate(settings, [TABLE, ROW]) == [ROW.name]
    assert await sql.fetchval("SELECT array_agg(n ORDER BY n) FROM runs") == [1, 2]


async def test_files_of_a_later_release_are_ignored(settings):
    await migrate(settings, [TABLE, ROW])
    assert await migrate(settings, [TABLE]) == []


async def test_an_index_is_built_concurrently_while_rivals_wait(settings, sql, empty_database_url):
    await migrate(settings, [TABLE])
    writer = await asyncpg.connect(empty_database_url)
    try:
        await writer.execute("BEGIN; INSERT INTO runs VALUES (5)")  # Holds the build up.
        runners = asyncio.create_task(together(settings, [TABLE, INDEX]))
        await eventually(lambda: sql.fetchval(f"SELECT count(*) = 2 {OURS} AND query = 'ROLLBACK'"))
        await eventually(lambda: sql.fetchval(f"SELECT count(*) {OURS} AND wait_event_type = 'Lock'"))
        await writer.execute("COMMIT")
    finally:
        await writer.close()
    assert await asyncio.wait_for(runners, 20) == [INDEX.name]
    assert await sql.fetchval(INDEX_IS_VALID)


async def test_the_remains_of_a_failed_build_do_not_pass_for_the_index(settings, sql):
    await migrate(settings, [TABLE])
    await sql.execute("INSERT INTO runs VALUES (1)")
    for _ in range(2):
        with pytest.raises(MigrationError, match=r"0003\.sql failed"):
            await migrate(settings, [TABLE, INDEX])
    await sql.execute("DELETE FROM runs")
    assert await migrate(settings, [TABLE, INDEX]) == [INDEX.name]
    assert await sql.fetchval(INDEX_IS_VALID)


async def test_runners_behind_a_pooler_migrate_once_and_leave_no_lock(servers, sql):
    with PgBouncer(servers.postgres) as pooler:
        url = pooler.url_for(await sql.fetchval("SELECT current_database()"))
        settings = database_settings(url, database_pooler=True)
        for files, expected in (([TABLE], [TABLE.name]), ([TABLE, ROW, INDEX], [ROW.name, INDEX.name])):
            assert await together(settings, files) == expected
            assert await together(settings, files) == []
            assert await sql.fetchval("SELECT count(*) FROM pg_locks WHERE locktype = 'advisory'") == 0
    assert await sql.fetchval("SELECT array_agg(n ORDER BY n) FROM runs") == [1, 2]


async def test_an_outage_is_not_blamed_on_a_file(settings):
    with pytest.raises(DatabaseUnavailable):
        await migrate(
            settings, [Migration("0001.sql", "SELECT pg_cancel_backend(pg_backend_pid()), pg_sleep(5)")]
        )
    with pytest.raises(DatabaseUnavailable) as outage:
        await migrate(database_settings(f"postgresql://paidup:hush@127.0.0.1:{free_port()}/paidup"))
    assert "hush" not in str(outage.value)
