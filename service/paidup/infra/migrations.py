"""Applies the numbered SQL files, forward only, and once even if several replicas start together."""

import asyncio
import hashlib
import re
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass
from pathlib import Path

import asyncpg
import structlog
import tenacity

from paidup.infra.database import OUTAGES, DatabaseUnavailable, Sql, connect_options
from paidup.infra.errors import PaidupError, describe
from paidup.infra.settings import DatabaseSettings

log = structlog.get_logger()

# A file with this first line holds one statement, such as CREATE INDEX CONCURRENTLY, and must be
# safe to repeat: it cannot commit together with the record that it ran.
NO_TRANSACTION = "-- paidup: no-transaction"
_INDEX_NAME = re.compile(r"INDEX\s+CONCURRENTLY\s+IF\s+NOT\s+EXISTS\s+(\w+)", re.IGNORECASE)
_LOCK_KEY = int.from_bytes(b"paidup")
_ARCHIVE_PATIENCE_SECONDS = 60


class MigrationError(PaidupError):
    pass


@dataclass(frozen=True)
class Migration:
    name: str
    sql: str

    @property
    def checksum(self) -> str:
        return hashlib.sha256(self.sql.encode()).hexdigest()


def read(folder: Path) -> list[Migration]:
    return [Migration(path.name, path.read_text("utf-8")) for path in sorted(folder.glob("*.sql"))]


def shipped() -> list[Migration]:
    """Return this release's migrations: inside the package in a wheel, or at the top of a checkout."""
    package = Path(__file__).parents[1]
    return read(package / "migrations") or read(package.parents[1] / "migrations")


async def pending(sql: Sql, migrations: list[Migration]) -> list[Migration]:
    """Return the unapplied migrations. A later release's are ignored, so that a rollback can start."""
    if await sql.fetchval("SELECT to_regclass('schema_migrations') IS NULL"):
        return migrations
    applied = {row["name"]: row["checksum"] for row in await sql.fetch("SELECT * FROM schema_migrations")}
    for migration in migrations:
        if applied.get(migration.name, migration.checksum) != migration.checksum:
            raise MigrationError(f"{migration.name} was edited after it was applied; restore the original")
    return [migration for migration in migrations if migration.name not in applied]


async def migrate(settings: DatabaseSettings, migrations: list[Migration] | None = None) -> list[str]:
    """Bring the schema up to date, and return the names of the files that this call applied."""
    migrations = shipped() if migrations is None else migrations
    async with _connect(settings) as connection:
        if not await pending(connection, migrations):
            return []
        async with _connect(settings) as lock_connection:
            await _take_lock(lock_connection)
            await connection.execute(
                """CREATE TABLE IF NOT EXISTS schema_migrations (
                       name text PRIMARY KEY,
                       checksum text NOT NULL,
                       applied_at timestamptz NOT NULL DEFAULT now())"""
            )
            todo = await pending(connection, migrations)
            for migration in todo:
                await _apply(connection, migration)
                log.info("migration_applied", name=migration.name)
            await lock_connection.execute("COMMIT")
            return [migration.name for migration in todo]


async def archive_ledger(
    settings: DatabaseSettings, above_bytes: int, patience_seconds: float = _ARCHIVE_PATIENCE_SECONDS
) -> str | None:
    """Start a new table for the ledger if the present one is larger, and return the old one's new name."""
    is_in_use = (asyncpg.LockNotAvailableError, asyncpg.DeadlockDetectedError)
    # Each attempt can hold spends up briefly, so they get time to catch up.
    attempts = tenacity.AsyncRetrying(
        retry=tenacity.retry_if_exception_type(is_in_use),
        stop=tenacity.stop_after_delay(patience_seconds),
        wait=tenacity.wait_fixed(1),
        reraise=True,
    )
    async with _connect(settings) as connection:
        try:
            name: str | None = await attempts(connection.fetchval, "SELECT ledger_archive($1)", above_bytes)
        except is_in_use as error:
            raise MigrationError(
                "The ledger was not archived: a long transaction, such as a report, a backup or a vacuum, "
                "is using it. Run this again later."
            ) from error
        except asyncpg.RaiseError as error:
            raise MigrationError(f"The ledger was not archived: {error}") from error
    return name


async def _take_lock(lock_connection: Sql) -> None:
    # A transaction-level lock cannot leak behind a pooler. It is polled, because a blocked waiter holds a
    # snapshot, which CREATE INDEX CONCURRENTLY would wait for: a deadlock.
    while True:
        await lock_connection.execute("BEGIN; SET LOCAL idle_in_transaction_session_timeout = 0")
        if await lock_connection.fetchval("SELECT pg_try_advisory_xact_lock($1)", _LOCK_KEY):
            await lock_connection.execute("SELECT")  # A simple query releases the previous query's snapshot.
            return
        await lock_connection.execute("ROLLBACK")
        await asyncio.sleep(0.1)


async def _apply(connection: Sql, migration: Migration) -> None:
    try:
        if migration.sql.startswith(NO_TRANSACTION):
            await _drop_unfinished_index(connection, migration)
            await connection.execute(migration.sql)
            await connection.execute("BEGIN")
        else:
            await connection.execute("BEGIN")
            await connection.execute(migration.sql)
    except OUTAGES:
        raise  # Not the migration's fault.
    except asyncpg.PostgresError as error:
        raise MigrationError(f"{migration.name} failed: {describe(error)}") from error
    await connection.execute(
        "INSERT INTO schema_migrations (name, checksum) VALUES ($1, $2)", migration.name, migration.checksum
    )
    await connection.execute("COMMIT")


async def _drop_unfinished_index(connection: Sql, migration: Migration) -> None:
    """Drop the invalid index that a failed concurrent build leaves, which IF NOT EXISTS would accept."""
    for name in _INDEX_NAME.findall(migration.sql):
        if await connection.fetchval(
            "SELECT NOT indisvalid FROM pg_index WHERE indexrelid = to_regclass($1)", name
        ):
            await connection.execute(f"DROP INDEX CONCURRENTLY {name}")


@asynccontextmanager
async def _connect(settings: DatabaseSettings) -> AsyncIterator[Sql]:
    try:
        connection = await asyncpg.connect(**connect_options(settings))
        try:
            yield connection
        finally:
            connection.terminate()
    except OUTAGES as error:
        raise DatabaseUnavailable(error) from error
    except asyncpg.PostgresError as error:
        raise MigrationError(f"The schema could not be brought up to date: {describe(error)}") from error
