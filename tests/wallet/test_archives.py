"""Archiving the ledger's table: callers, reports and operators notice nothing."""

import asyncio
import itertools
from datetime import timedelta

import asyncpg
import pytest

from paidup.admin import erasure
from paidup.infra import migrations, restores
from paidup.infra.database import Database
from paidup.infra.migrations import MigrationError, archive_ledger
from paidup.reports.usage import read_usage
from paidup.wallet import repository as wallets
from tests.support.books import assert_wallets_add_up
from tests.support.client import refusal
from tests.support.customers import NEW, assert_sound, merge
from tests.support.databases import count_blocked, every_row
from tests.support.processes import paidup
from tests.support.reconciling import ON_CALL
from tests.support.waiting import eventually
from tests.support.wallets import START, Purse, batching_in, spend
from tests.support.world import database_settings

EVERY_ENTRY = "SELECT * FROM ledger_entries ORDER BY id"
# All that the schema says about the table that is called ledger_entries.
DEFINITION = """
    SELECT pg_get_indexdef(indexrelid) FROM pg_index WHERE indrelid = to_regclass($1)
    UNION ALL SELECT pg_get_triggerdef(oid) FROM pg_trigger WHERE tgrelid = to_regclass($1)
    UNION ALL SELECT conname || pg_get_constraintdef(oid) FROM pg_constraint
              WHERE conrelid = to_regclass($1) AND contype <> 'n'
    UNION ALL SELECT concat_ws(' ', attname, atttypid, attnotnull, atthasdef, attidentity, attacl)
              FROM pg_attribute WHERE attrelid = to_regclass($1)
    UNION ALL SELECT concat_ws(' ', relowner, relacl) FROM pg_class WHERE oid = to_regclass($1)
    UNION ALL SELECT pg_get_serial_sequence($1, 'id') ORDER BY 1"""

# What an archive must share with that table, leaving out the names that differ.
SHAPE = """
    SELECT 'index ' || regexp_replace(pg_get_indexdef(indexrelid), 'INDEX .* USING', '')
    FROM pg_index WHERE indrelid = to_regclass($1)
    UNION ALL SELECT 'trigger ' || regexp_replace(pg_get_triggerdef(oid), ' ON [^ ]+', '') FROM pg_trigger
              WHERE tgrelid = to_regclass($1) AND NOT tgisinternal AND tgname <> 'ledger_archive_closed'
    UNION ALL SELECT 'constraint ' || pg_get_constraintdef(oid) FROM pg_constraint
              WHERE conrelid = to_regclass($1) OR confrelid = to_regclass($1)
    UNION ALL SELECT concat_ws(' ', 'column', attname, atttypid, attnotnull) FROM pg_attribute
              WHERE attrelid = to_regclass($1) AND NOT attisdropped"""


@pytest.fixture
def archive(database_url):
    return lambda **options: archive_ledger(database_settings(database_url), 0, **options)


@pytest.fixture
async def purse(database):
    purse = Purse(database)
    await purse.earn("invoice", 1000)
    return purse


async def test_spends_go_on_while_it_is_archived_and_each_key_counts_once(make_world, archive):
    """Two replicas get each call at once, with an earlier one again. They keep their prepared statements."""
    replicas = [await make_world(), await make_world()]
    database, users = replicas[0].database, ["user-1", "user-2", "user-3"]
    for user_id in users:
        await replicas[0].call(
            "GrantCredits", user_id=user_id, credits=10**6, idempotency_key="k", reason="why"
        )
    answers, stop = {user_id: [] for user_id in users}, asyncio.Event()

    async def keep_spending(user_id):
        given = answers[user_id]
        while not stop.is_set():
            new, old = len(given), len(given) // 3
            first, second, repeat = await asyncio.gather(
                *(it.spend(1, str(new), user_id) for it in replicas),
                replicas[new % 2].spend(1, str(old), user_id),
            )
            given.append(first)
            assert (second, repeat) == (first, given[old])

    async def each_spends_ten_more():
        wanted = 10 + max(map(len, answers.values()))
        await eventually(lambda: min(map(len, answers.values())) >= wanted)

    async with asyncio.TaskGroup() as callers:
        for user_id in users:
            callers.create_task(keep_spending(user_id))
        for number in (1, 2, 3):
            await each_spends_ten_more()
            assert await archive() == f"ledger_archive_{number}"
        await each_spends_ten_more()
        stop.set()

    for user_id, given in answers.items():
        stored = await database.fetch(
            """SELECT idempotency_key, id::text, balance_after FROM ledger_entries AS entry
               WHERE user_id = $1 AND kind = 'spend' ORDER BY entry.id""",
            user_id,
        )
        assert list(map(tuple, stored)) == [
            (str(n), it.entry_id, 10**6 - n - 1) for n, it in enumerate(given)
        ]
    assert await database.fetchval("SELECT count(DISTINCT tableoid) FROM ledger_entries") == 4
    await assert_wallets_add_up(database)


async def test_a_repeat_that_waits_for_its_first_call_across_an_archiving_finds_it(database, purse, archive):
    async with asyncio.TaskGroup() as waiting, database.transaction() as transaction:
        first = await spend(batching_in(transaction), "user-1", 5, "key", START)
        repeat = waiting.create_task(spend(database, "user-1", 5, "key", START))
        await eventually(lambda: count_blocked(database))
        archiving = waiting.create_task(archive())

        async def both_wait():
            return await count_blocked(database) == 2

        await eventually(both_wait)
    assert (archiving.result(), repeat.result(), await purse.balance()) == ("ledger_archive_1", first, 995)


async def test_archived_entries_are_repeated_reversed_captured_paged_merged_and_reported(world, archive):
    await world.buy()
    calls = [
        lambda: world.spend(10, "a", description="words", feature="chat"),
        lambda: world.hold(20, "held"),
        lambda: world.call("GrantCredits", user_id="user-1", credits=7, idempotency_key="gift", reason="why"),
        lambda: world.call(
            "ReverseSpend", user_id="user-1", idempotency_key="a", credits=2, reversal_key="r"
        ),
    ]
    first = [await call() for call in calls]
    before = await world.database.fetch(EVERY_ENTRY), await world.usage()
    await archive()
    assert [await call() for call in calls] == first
    assert (await world.database.fetch(EVERY_ENTRY), await world.usage()) == before
    assert (await refusal(world.spend(11, "a")))[0] == "ALREADY_EXISTS"

    await world.capture(first[1], 15)
    await archive()
    await world.call("ReverseSpend", user_id="user-1", idempotency_key="a", credits=8, reversal_key="rest")
    paged, token = [], ""
    while not paged or token:
        page = await world.call("ListLedgerEntries", user_id="user-1", page_size=3, page_token=token)
        paged, token = [*paged, *(it.credits for it in page.entries)], page.next_page_token
    assert paged == [8, -15, 20, 2, 7, -20, -10, 100]

    await merge(world, "user-1", NEW, events="all")
    await world.settle()
    assert await world.balance(NEW) == 92
    await assert_sound(world)


async def test_erasure_clears_every_table_and_erased_keys_still_count(world, archive):
    await world.buy()
    first = []
    for key in "abc":
        await archive()
        first.append(await world.spend(1, f"secret {key}", description="secret"))
    assert (await erasure.erase(world.app, erasure.Request("user-1"), ON_CALL, None)).finished
    assert "secret" not in str(await every_row(world.database))
    assert [await world.spend(1, f"secret {key}", description="secret") for key in "abc"] == first


async def test_every_table_is_append_only_and_an_archive_takes_no_entry(database, purse, archive):
    for _ in range(2):
        await archive()
        await purse.spend(1)
    for table, change in itertools.product(
        ["ledger_entries", "ONLY ledger_entries", "ledger_archive_1", "ledger_archive_2"],
        ["UPDATE {} SET credits = 5", "UPDATE {} SET description = 'new'", "DELETE FROM {}", "TRUNCATE {}"],
    ):
        with pytest.raises(asyncpg.RaiseError, match="append-only"):
            await database.execute(change.format(table))
    with pytest.raises(asyncpg.RaiseError, match="takes no new entries"):
        await database.execute("INSERT INTO ledger_archive_1 SELECT * FROM ledger_archive_2")


async def test_the_new_table_has_the_old_one_s_definition_and_grants(database, purse, archive):
    await database.execute(
        """GRANT SELECT ON ledger_entries TO pg_monitor; GRANT SELECT (credits) ON ledger_entries TO PUBLIC;
           CREATE INDEX ledger_entries_of_a_later_release ON ledger_entries (hold_id)"""
    )
    before = await database.fetch(DEFINITION, "ledger_entries")
    for _ in range(2):
        await purse.spend(1)
        assert await archive()
        assert await database.fetch(DEFINITION, "ledger_entries") == before


@pytest.mark.parametrize("for_new_objects", ["", "GRANT ALL ON TABLES", "GRANT ALL ON SEQUENCES"])
async def test_other_roles_may_do_what_they_could_before_and_no_more(
    database, purse, archive, for_new_objects
):
    """Built-in roles stand in for a service that does not own the schema, a backup, and an analyst."""
    service, backup, analyst = "pg_signal_backend", "pg_read_all_stats", "pg_read_all_settings"
    await database.execute(
        f"""GRANT ALL ON ALL TABLES IN SCHEMA public TO {service};
            GRANT ALL ON ALL SEQUENCES IN SCHEMA public TO {service};
            REVOKE ALL ON FUNCTION erased(ledger_entries) FROM PUBLIC;
            GRANT ALL ON FUNCTION erased(ledger_entries) TO {service};
            GRANT SELECT ON ledger_entries, ledger_entries_id_seq TO {backup} WITH GRANT OPTION;
            GRANT SELECT (credits) ON ledger_entries TO {analyst}"""
    )
    if for_new_objects:
        await database.execute(f"ALTER DEFAULT PRIVILEGES {for_new_objects} TO {analyst}")

    async def as_role(role, query):
        async with database.transaction() as transaction:
            await transaction.execute(f"SET LOCAL ROLE {role}")
            return await query(transaction) if callable(query) else await transaction.fetchval(query)

    await archive()
    assert await as_role(service, wallets.next_position) > 1
    assert await as_role(service, "SELECT (erased(ledger_entries)).credits FROM ledger_entries") == 1000
    assert await as_role(backup, "SELECT last_value FROM ledger_entries_id_seq") > 1
    assert await as_role(backup, "SELECT has_table_privilege('ledger_entries', 'SELECT WITH GRANT OPTION')")
    assert await as_role(analyst, "SELECT sum(credits) FROM ledger_entries") == 1000
    for query in (
        "SELECT description FROM ledger_entries",
        "SELECT setval('ledger_entries_id_seq', 5)",
        "SELECT erased(NULL::ledger_entries)",
    ):
        with pytest.raises(asyncpg.InsufficientPrivilegeError):
            await as_role(analyst, query)


async def unlike_in_an_archive(url, *more):
    """Archive as early as a release could, migrate on, and return what only one of the two tables has."""
    settings, shipped = database_settings(url), migrations.shipped()
    await migrations.migrate(settings, [it for it in shipped if it.name < "0046"])
    async with Database(settings) as database:
        await database.execute(
            """INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, moved_lot_ids,
                                           moved_credits, description, created_at)
               VALUES ('user-1', 'grant', 0, 0, 0, '{}', '{}', '', now())"""
        )
        archive = await archive_ledger(settings, 0)
        await migrations.migrate(settings, [*shipped, *(migrations.Migration("9999.sql", it) for it in more)])
        new, old = [{row[0] for row in await database.fetch(SHAPE, it)} for it in ("ledger_entries", archive)]
    return new ^ old


async def test_every_later_migration_changes_the_archives_as_it_does_the_ledger(empty_database_url):
    unlike = await unlike_in_an_archive(empty_database_url)
    assert not unlike, "Repeat the change for each archive: see 'A migration' in docs/contributing.md"


async def test_a_migration_that_forgets_the_archives_is_noticed(empty_database_url):
    forgetful = """
        ALTER TABLE ledger_entries
            ADD inherited text, DROP user_description, ADD FOREIGN KEY (lot_id) REFERENCES lots;
        CREATE INDEX by_hold ON ledger_entries (hold_id);
        DROP TRIGGER ledger_entries_only_erased ON ledger_entries"""
    unlike = await unlike_in_an_archive(empty_database_url, forgetful)
    assert sorted(it.split()[0] for it in unlike) == ["column", "constraint", "index", "trigger"]


async def test_ids_go_on_from_the_last_and_a_restore_still_skips_lost_ones(database, purse, archive):
    position = await wallets.next_position(database)
    await archive()
    entry_id = (await purse.spend(1)).entry_id
    assert position < entry_id < position + 10
    async with database.transaction() as transaction:
        lost = restores.Restore(None, restores.Cause.RESTORED, START, None, START + timedelta(seconds=1))
        await restores.add(transaction, lost)
    assert (await purse.spend(1)).entry_id > entry_id + 100_000


@pytest.mark.parametrize("meanwhile", ["SELECT", "VACUUM ledger_entries"])
async def test_plans_made_while_the_new_table_is_empty_do_not_read_all_of_it(
    database, purse, archive, meanwhile
):
    await archive()
    await database.execute(meanwhile)
    async with database.transaction() as transaction:
        for key in range(50):
            await spend(batching_in(transaction), "user-1", 1, str(key), START)
            await read_usage(transaction, "user-1", START)
        scanned = "SELECT seq_tup_read FROM pg_stat_xact_user_tables WHERE relname = 'ledger_entries'"
        assert await transaction.fetchval(scanned) == 0


async def test_it_gives_way_to_a_long_reader_and_changes_nothing(database, purse, archive):
    async with database.transaction() as report:
        await report.execute("SET LOCAL idle_in_transaction_session_timeout = 0; TABLE ledger_entries")
        with pytest.raises(MigrationError, match="Run this again later"):
            await archive(patience_seconds=0)
        archiving = asyncio.create_task(archive())
        await eventually(lambda: count_blocked(database))
        await purse.spend(1)
    assert await archiving == "ledger_archive_1"


@pytest.mark.parametrize(
    "dependant",
    [
        "CREATE VIEW theirs AS SELECT id FROM ledger_entries",
        "CREATE TABLE theirs (id bigint REFERENCES ledger_entries)",
        "CREATE PUBLICATION theirs FOR TABLE ledger_entries",
        "CREATE POLICY theirs ON ledger_entries USING (true)",
    ],
)
async def test_it_refuses_if_something_would_stay_with_the_old_table(database, purse, archive, dependant):
    await database.execute(dependant)
    with pytest.raises(MigrationError, match="theirs"):
        await archive()


async def test_the_command_archives_only_when_asked_and_above_the_size(database_url, purse):
    async def migrate(*options):
        status, output, _ = await paidup("migrate", *options, variables={"PAIDUP_DATABASE_URL": database_url})
        assert status == 0
        return output

    assert await migrate() == "The schema is up to date.\n"
    assert "not archived" in await migrate("--archive-ledger-above", "1")
    assert "ledger_archive_1" in await migrate("--archive-ledger-above", "0")
    assert "not archived" in await migrate("--archive-ledger-above", "0")
    assert await purse.balance() == 1000
