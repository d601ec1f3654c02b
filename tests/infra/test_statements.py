import asyncio

import pytest

from paidup.infra.statements import Statement, only_value, together
from tests.support.databases import count_blocked
from tests.support.waiting import eventually


class Stale(Exception):
    pass


def adding(user_id, otherwise=None):
    query = "INSERT INTO wallets (user_id) VALUES ($1) ON CONFLICT DO NOTHING RETURNING user_id"
    return Statement(query, (user_id,), only_value, otherwise)


def locking(user_id):
    return Statement("UPDATE wallets SET spent = spent WHERE user_id = $1 RETURNING true", (user_id,), len)


async def users(database):
    return {row[0] for row in await database.fetch("SELECT user_id FROM wallets")}


async def test_each_statement_gets_its_own_arguments_and_the_rows_that_it_would_get_alone(database):
    places = ", ".join(f"${number}::bigint" for number in range(1, 12))
    statements = [
        Statement(query, arguments, lambda rows: [tuple(row) for row in rows])
        for query, arguments in [
            (f"SELECT {places}", tuple(range(11))),
            ("SELECT WHERE false", ()),
            (
                "SELECT n, $2::json, NULL::text FROM generate_series(1, $1) AS n ORDER BY n DESC",
                (3, '["$1"]'),
            ),
            ("SELECT to_timestamp($1), true", (1.5,)),
        ]
    ]
    assert list(await together(database, *statements)) == [await it.run(database) for it in statements]


@pytest.mark.parametrize("others", [[], ["before"], ["before", "after"]])
async def test_a_guarded_write_that_changes_no_row_raises_its_own_error_and_undoes_the_rest(database, others):
    await adding("taken").run(database)
    statements = [adding(it, RuntimeError()) for it in others]
    statements.insert(1, adding("taken", Stale()))
    with pytest.raises(Stale):
        await together(database, *statements)
    assert await users(database) == {"taken"}


@pytest.mark.parametrize("order", ["abc", "cba", "bca"])
async def test_locks_are_taken_in_the_order_given(database, order):
    await together(database, *map(adding, "abc"))
    async with database.transaction() as other:
        await locking(order[1]).run(other)
        waiting = asyncio.create_task(together(database, *map(locking, order)))
        await eventually(lambda: count_blocked(database))
        free = await other.fetch("SELECT user_id FROM wallets FOR UPDATE SKIP LOCKED")
        assert {row[0] for row in free} == set(order[1:])
    assert await waiting == (1, 1, 1)
