"""Sends several statements to Postgres in one round trip. Each package still writes its own SQL."""

import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from typing import Any, Generic, TypeVar, overload

import asyncpg

from paidup.infra.database import Sql

# Records when a statement runs alone, and tuples when it runs with others.
Rows = Sequence[Any]
T = TypeVar("T", covariant=True)
A = TypeVar("A")
B = TypeVar("B")
C = TypeVar("C")


@dataclass(frozen=True)
class Statement(Generic[T]):
    """A SELECT, or a write with RETURNING. `read` takes its columns by position, and none may be an array."""

    query: str
    arguments: tuple[Any, ...]
    read: Callable[[Rows], T]
    # Raised if it returns no row. Nothing that was sent with it then takes effect.
    otherwise: Exception | None = None

    async def run(self, sql: Sql) -> T:
        rows = await sql.fetch(self.query, *self.arguments)
        if self.otherwise and not rows:
            raise self.otherwise
        return self.read(rows)


@overload
async def together(sql: Sql, a: Statement[A], b: Statement[B], /) -> tuple[A, B]: ...
@overload
async def together(sql: Sql, a: Statement[A], b: Statement[B], c: Statement[C], /) -> tuple[A, B, C]: ...
@overload
async def together(sql: Sql, /, *statements: Statement[object]) -> tuple[object, ...]: ...
async def together(sql: Sql, /, *statements: Statement[object]) -> tuple[object, ...]:
    """Run them as one statement, so all or none take effect. They run, and take their locks, in this order.

    They share a snapshot from before any lock. So none sees what another writes, and a read that needs a
    lock has to come in a later round trip than that lock.
    """
    if len(statements) < 2:
        return tuple([await it.run(sql) for it in statements])
    query = _joined(tuple((it.query, len(it.arguments), it.otherwise is not None) for it in statements))
    try:
        [results] = await sql.fetch(query, *(argument for it in statements for argument in it.arguments))
    except asyncpg.NoDataFoundError as error:
        raise statements[int(error.detail or "")].otherwise or error from None
    return tuple(it.read(rows) for it, rows in zip(statements, results, strict=True))


@cache
def _joined(statements: tuple[tuple[str, int, bool], ...]) -> str:
    parts, columns, earlier = [], [], 0
    for place, (query, arguments, needs_a_row) in enumerate(statements):
        parts.append(f"part_{place} AS ({_renumbered(query, earlier)})")
        rows = f"ARRAY(SELECT part_{place} FROM part_{place})"
        if needs_a_row:
            rows = f"CASE WHEN require_a_row(EXISTS (SELECT FROM part_{place}), {place}) THEN {rows} END"
        columns.append(rows)
        earlier += arguments
    return f"WITH {', '.join(parts)} SELECT {', '.join(columns)}"


def _renumbered(query: str, earlier: int) -> str:
    return re.sub(r"\$(\d+)", lambda found: f"${int(found[1]) + earlier}", query)


def only_value(rows: Rows) -> Any:
    """A `read` for at most one row, of one column."""
    return rows[0][0] if rows else None
