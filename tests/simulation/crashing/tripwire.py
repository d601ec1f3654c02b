"""Finds a replica's provider calls and commits as they happen, and stops it at one.

It knows no list of them: every request and every statement passes through one of two methods, and Postgres
says which transactions wrote.
"""

import inspect
from collections import Counter
from contextlib import contextmanager
from dataclasses import dataclass
from unittest.mock import patch

from paidup.infra.database import Connection, DatabaseUnavailable, drop
from paidup.providers.transport import Transport

BEFORE, AFTER = "before", "after"
COMMIT, READ, WRITE = "commit", "read", "write"
_PLUMBING = ("paidup.infra.database", "paidup.infra.statements", "paidup.providers.")


@dataclass(frozen=True)
class Point:
    kind: str
    # The function that made the call, and how many such calls it had made.
    place: str
    count: int

    def __str__(self):
        return f"{self.kind} {self.count} in {self.place}"


def _place():
    frame = inspect.currentframe()
    while frame := frame.f_back:
        module = frame.f_globals["__name__"]
        if module.startswith("paidup.") and not module.startswith(_PLUMBING):
            return f"{module.removeprefix('paidup.')}.{frame.f_code.co_qualname.split('.<')[0]}"
    return "the replica"


class Tripwire:
    """Once it has tripped, nothing leaves the replica and its open transactions are rolled back.

    To Postgres and the providers that is a killed process, and it takes no second to start another.
    """

    def __init__(self, side=None, point=None):
        self._stop = (side, point)
        self._counts = Counter()
        self.passed = []
        self.has_tripped = False

    @contextmanager
    def laid(self):
        run, exchange = Connection.run, Transport.exchange

        async def run_statement(connection, method, query, arguments):
            try:
                return await self._run(
                    connection.pooled, query, lambda: run(connection, method, query, arguments)
                )
            finally:
                if self.has_tripped:
                    drop(connection.pooled)

        async def call_provider(transport, method, *request):
            kind = READ if method == "GET" else WRITE
            return await self._pass(kind, lambda: exchange(transport, method, *request))

        with (
            patch.object(Connection, "run", run_statement),
            patch.object(Transport, "exchange", call_provider),
        ):
            yield self

    async def _run(self, connection, query, run):
        self._stop_if_tripped()
        if query == "COMMIT":
            return await self._commit(connection, run)
        if connection.is_in_transaction() or query.startswith("BEGIN"):
            return await run()
        # A lone statement gets a transaction, so that it can be stopped once it is known to write.
        await connection.execute("BEGIN")
        try:
            result = await run()
        except Exception:
            await connection.execute("ROLLBACK")
            raise
        await self._commit(connection, lambda: connection.execute("COMMIT"))
        return result

    async def _commit(self, connection, commit):
        has_written = await connection.fetchval("SELECT pg_current_xact_id_if_assigned() IS NOT NULL")
        return await self._pass(COMMIT, commit) if has_written else await commit()

    async def _pass(self, kind, step):
        place = _place()
        self._counts[kind, place] += 1
        point = Point(kind, place, self._counts[kind, place])
        self.has_tripped |= self._stop == (BEFORE, point)
        self._stop_if_tripped()
        result = await step()
        self.passed.append(point)
        self.has_tripped |= self._stop == (AFTER, point)
        self._stop_if_tripped()
        return result

    def _stop_if_tripped(self):
        if self.has_tripped:
            raise DatabaseUnavailable(ConnectionError("the replica has been stopped"))
