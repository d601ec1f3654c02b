"""The Postgres pool. Every call either answers or raises `DatabaseUnavailable` within a fixed time."""

import asyncio
import math
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, nullcontext, suppress
from typing import Any, Protocol
from urllib.parse import parse_qsl, urlencode

import asyncpg
import msgspec
import structlog

from paidup.infra.errors import ErrorFamily, RetryLater, describe
from paidup.infra.settings import DatabaseSettings

log = structlog.get_logger()

# URL options of libpq and ORMs. asyncpg would send them to Postgres as settings, which it refuses.
_OTHER_CLIENTS_OPTIONS = frozenset(
    [
        "channel_binding",
        "connect_timeout",
        "fallback_application_name",
        "gssdelegation",
        "gssencmode",
        "hostaddr",
        "keepalives",
        "keepalives_count",
        "keepalives_idle",
        "keepalives_interval",
        "load_balance_hosts",
        "require_auth",
        "sslcertmode",
        "sslcompression",
        "sslsni",
        "tcp_user_timeout",
        "connection_limit",
        "pgbouncer",
        "pool_timeout",
        "schema",
        "socket_timeout",
        "sslaccept",
        "statement_cache_size",
        "supa",
    ]
)
# A replica that freezes inside a transaction must not hold its row locks for longer than this.
_FROZEN_AFTER = "5s"
_BEGIN = f"BEGIN; SET LOCAL idle_in_transaction_session_timeout = '{_FROZEN_AFTER}'"
TRANSACTION_SECONDS = 30
_CACHED_STATEMENTS = 200
_ARRAY_TYPES = ("bigint", "boolean", "date", "int", "json", "jsonb", "record", "tid", "timestamptz", "uuid")
OUTAGES = (
    OSError,
    TimeoutError,
    asyncpg.InterfaceError,
    asyncpg.InternalClientError,
    asyncpg.PostgresConnectionError,
    asyncpg.OperatorInterventionError,
    asyncpg.InsufficientResourcesError,
    asyncpg.IdleInTransactionSessionTimeoutError,
    asyncpg.ReadOnlySQLTransactionError,
    asyncpg.InvalidAuthorizationSpecificationError,
    asyncpg.InvalidCatalogNameError,
)


class DatabaseUnavailable(RetryLater):
    family = ErrorFamily.DATABASE

    def __init__(self, cause: BaseException) -> None:
        super().__init__(f"Postgres is unavailable ({describe(cause)})")


class SchemaChanged(RetryLater):
    """A migration has outdated a prepared statement. asyncpg has now dropped them all."""

    family = ErrorFamily.DATABASE

    def __init__(self) -> None:
        super().__init__("a table has just changed", retry_in=0)


class Deadlocked(RetryLater):
    """Wallets are locked in order, but a merge can add one to a transaction that already holds others."""

    def __init__(self) -> None:
        super().__init__("other work needed the same rows, so this was rolled back; try again", retry_in=0)


class Sql(Protocol):
    """Somewhere to run a statement: the pool, or a transaction."""

    async def fetch(self, query: str, /, *args: Any) -> list[asyncpg.Record]: ...
    async def fetchrow(self, query: str, /, *args: Any) -> asyncpg.Record | None: ...
    async def fetchval(self, query: str, /, *args: Any) -> Any: ...
    async def execute(self, query: str, /, *args: Any) -> str: ...


class Database:
    def __init__(self, settings: DatabaseSettings) -> None:
        self._timeout = settings.database_timeout_seconds
        # None until the first connection detects it.
        self.is_pooled = settings.database_pooler
        self._pool = asyncpg.create_pool(
            **connect_options(settings),
            connect=self._connect,
            min_size=0,
            max_size=settings.database_pool_size,
            command_timeout=self._timeout,
            reset=_skip_reset,
            connection_class=_DatedConnection,
        )
        # When a connection last hung. Older connections probably hang too, so `_acquire` drops them.
        self._last_hang_at = 0.0
        self._batches = asyncio.Semaphore(settings.database_pool_size - settings.database_pool_size // 3)

    async def _connect(self, dsn: str | None = None, **options: Any) -> Any:
        """Connect with a server-side timeout, or a statement that we abandoned would keep its locks."""
        limit_ms = math.ceil(self._timeout * 1000)
        if self.is_pooled:  # A pooler drops SET, so `end_frozen_transactions` reads the limit here.
            options["server_settings"] = {"application_name": f"paidup {limit_ms}ms"}
            return await _with_types_known(await asyncpg.connect(dsn, **options))
        caching: dict[str, Any] = options | {"statement_cache_size": _CACHED_STATEMENTS}
        connection = await asyncpg.connect(dsn, **caching)
        try:
            if self.is_pooled is None:
                self.is_pooled = await is_behind_a_pooler(connection)
            if not self.is_pooled:
                await connection.execute(f"SET statement_timeout = {limit_ms}")
                return connection
        except BaseException:
            connection.terminate()
            raise
        connection.terminate()
        return await self._connect(dsn, **options)

    async def __aenter__(self) -> "Database":
        await self._pool
        return self

    async def __aexit__(self, *_: object) -> None:
        self._pool.terminate()

    @asynccontextmanager
    async def _connection(self, seconds: float, share: asyncio.Semaphore | None = None) -> AsyncIterator[Sql]:
        deadline = asyncio.timeout(self._timeout)
        try:
            async with deadline, share or nullcontext():
                try:
                    pooled = await self._acquire()
                except OUTAGES as error:
                    raise DatabaseUnavailable(error) from error
                taken_at = time.monotonic()
                try:
                    deadline.reschedule((deadline.when() or 0) + seconds - self._timeout)
                    yield Connection(pooled)
                except asyncio.CancelledError:
                    # Waiting for a hung server to confirm a cancellation would hang too.
                    drop(pooled)
                    self._note_if_hung(taken_at)
                    raise
                except DatabaseUnavailable:
                    self._note_if_hung(taken_at)
                    raise
                finally:
                    with suppress(*OUTAGES):  # The pool discards a connection that it cannot take back.
                        await self._pool.release(pooled)
        except TimeoutError as error:
            if deadline.expired():
                raise DatabaseUnavailable(error) from error
            raise

    async def _acquire(self) -> Any:
        while True:
            pooled: Any = await self._pool.acquire()
            if pooled.opened_at >= self._last_hang_at:
                return pooled
            drop(pooled)

    def _note_if_hung(self, taken_at: float) -> None:
        """Time spent waiting for the pool does not count, or overload would cause endless reconnects."""
        now = time.monotonic()
        if taken_at > self._last_hang_at and now - taken_at > self._timeout / 2:
            self._last_hang_at = now

    @asynccontextmanager
    async def transaction(self, *, commit: bool = True) -> AsyncIterator[Sql]:
        """Never call a provider inside one. With `commit=False` it is a dry run, and is rolled back."""
        async with self._connection(TRANSACTION_SECONDS) as connection:
            await connection.execute(_BEGIN)
            try:
                yield connection
            except Exception:
                with suppress(DatabaseUnavailable):  # Losing the connection rolls back too.
                    await connection.execute("ROLLBACK")
                raise
            outcome = await connection.execute("COMMIT" if commit else "ROLLBACK")
            if commit and outcome != "COMMIT":
                raise RuntimeError("the transaction had failed, and was rolled back")

    async def fetch(self, query: str, /, *args: Any) -> list[asyncpg.Record]:
        async with self._connection(self._timeout) as connection:
            return await connection.fetch(query, *args)

    async def fetch_batch(self, query: str, /, *args: Any) -> list[asyncpg.Record]:
        """Run a batch of calls. Batches leave a third of the pool, so that a flood cannot delay payments."""
        async with self._connection(self._timeout, self._batches) as connection:
            return await connection.fetch(query, *args)

    async def fetchrow(self, query: str, /, *args: Any) -> asyncpg.Record | None:
        async with self._connection(self._timeout) as connection:
            return await connection.fetchrow(query, *args)

    async def fetchval(self, query: str, /, *args: Any) -> Any:
        async with self._connection(self._timeout) as connection:
            return await connection.fetchval(query, *args)

    async def execute(self, query: str, /, *args: Any) -> str:
        async with self._connection(self._timeout) as connection:
            return await connection.execute(query, *args)

    async def end_frozen_transactions(self) -> None:
        """End the two kinds of work that Postgres's own timeouts miss.

        A client that has begun to prepare a statement does not count as idle. And behind a pooler,
        a statement has no timeout.
        """
        await self.execute(
            f"""SELECT pg_terminate_backend(pid) FROM pg_stat_activity
                WHERE application_name ~ '^paidup( [0-9]+ms)?$' AND state = 'active'
                  AND datname = current_database() AND usename = current_user AND pid <> pg_backend_pid()
                  AND (wait_event = 'ClientRead' AND backend_xid IS NOT NULL
                           AND state_change < now() - interval '{_FROZEN_AFTER}'
                       OR query_start < now() - substring(application_name FROM ' ([0-9]+ms)$')::interval)"""
        )


def to_json(value: object) -> str:
    return msgspec.json.encode(value).decode()


def for_asyncpg(url: str) -> str:
    """Adapt a URL that a host printed for libpq or an ORM."""
    base, _, query = url.partition("?")
    given = dict(parse_qsl(query))
    kept = {name: value for name, value in given.items() if name not in _OTHER_CLIENTS_OPTIONS}
    # asyncpg cannot bind to the channel, but can keep the encryption which that implies.
    if given.get("channel_binding") == "require" and kept.get("sslmode", "prefer") in ("allow", "prefer"):
        kept["sslmode"] = "require"
    return f"{base}?{urlencode(kept)}" if kept else base


def connect_options(settings: DatabaseSettings) -> dict[str, Any]:
    """These are safe behind a pooler."""
    return {
        "dsn": for_asyncpg(settings.database_url),
        "timeout": settings.database_timeout_seconds,
        "statement_cache_size": 0,
        "server_settings": {"application_name": "paidup"},
    }


async def is_behind_a_pooler(connection: Any) -> bool:
    """Detect a pooler, which gives its clients process ids that are not the backend's."""
    outcome: str = await connection.execute(f"SELECT WHERE pg_backend_pid() = {connection.get_server_pid()}")
    return outcome == "SELECT 0"


class _DatedConnection(asyncpg.Connection):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.opened_at = time.monotonic()


class Connection:
    """Translates errors for each statement, so that a caller's own error is not taken for an outage."""

    def __init__(self, pooled: Any) -> None:
        self.pooled = pooled

    async def fetch(self, query: str, /, *args: Any) -> list[asyncpg.Record]:
        rows: list[asyncpg.Record] = await self.run("fetch", query, args)
        return rows

    async def fetchrow(self, query: str, /, *args: Any) -> asyncpg.Record | None:
        row: asyncpg.Record | None = await self.run("fetchrow", query, args)
        return row

    async def fetchval(self, query: str, /, *args: Any) -> Any:
        return await self.run("fetchval", query, args)

    async def execute(self, query: str, /, *args: Any) -> str:
        outcome: str = await self.run("execute", query, args)
        return outcome

    async def run(self, method: str, query: str, args: tuple[Any, ...]) -> Any:
        """Run one statement. All of the pool's pass through here."""
        try:
            return await getattr(self.pooled, method)(query, *args)
        except asyncpg.InvalidCachedStatementError as error:  # Outside a transaction, asyncpg retries.
            raise SchemaChanged from error
        except asyncpg.DeadlockDetectedError as error:
            log.warning("deadlock")
            raise Deadlocked from error
        except OUTAGES as error:
            if isinstance(error, asyncpg.InterfaceError) and _is_open(self.pooled):
                raise  # Misuse, such as a missing argument, is a bug that retrying cannot cure.
            drop(self.pooled)
            raise DatabaseUnavailable(error) from error


async def _with_types_known(connection: Any) -> Any:
    """Have asyncpg look the array types up now, in a transaction, which a pooler keeps on one connection.

    It turns JIT off for that in a statement of its own. Where that has no effect, a lookup takes seconds.
    """
    try:
        async with connection.transaction():
            await connection.fetch(f"SELECT {', '.join(f'NULL::{name}[]' for name in _ARRAY_TYPES)}")
    except BaseException:
        connection.terminate()
        raise
    return connection


async def _skip_reset(_: Any) -> None:
    """Skip asyncpg's reset query: we leave no session state behind, and it costs a round trip."""


def _is_open(connection: Any) -> bool:
    try:
        return not connection.is_closed()
    except asyncpg.InterfaceError:
        return False


def drop(connection: Any) -> None:
    try:
        connection.terminate()
    except asyncpg.InterfaceError:
        return  # Already closed, and back in the pool.
