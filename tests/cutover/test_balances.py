import asyncio
import io
import json
import random
from datetime import UTC, datetime, timedelta

import pytest

from paidup.cli.files.balances import HEADER, read_balances, write_balances
from paidup.cli.files.tables import Source
from paidup.cutover import balances, imports
from paidup.cutover.balances import MAX_BALANCE, BadRows, Row
from paidup.infra import audit, migrations
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.csv_export import write_csv
from paidup.infra.errors import ReadOnly
from paidup.reports.usage import read_entries
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from tests.support.books import assert_wallets_add_up
from tests.support.databases import count_blocked
from tests.support.processes import paidup
from tests.support.wallets import batching_in, hold, spend, spending_at
from tests.support.world import database_settings

NOW = datetime.now(UTC)
PAST, SOON, LATER = (NOW + timedelta(days=days) for days in (-1, 1, 2))
BY = Operator("operator", "cut-over")


async def load(url, *rows, apply=True, **settings):
    rows = [Row(line, *row) for line, row in enumerate(rows, 2)]
    settings = database_settings(url, **settings)
    return await balances.import_balances(settings, Clock(), rows, "f.csv", apply=apply, by=BY)


async def exported(url):
    rows = []
    await balances.export_balances(database_settings(url), Clock(), rows.extend)
    return rows


async def test_a_preview_changes_nothing_and_a_repeat_adds_nothing(database, database_url):
    rows = [("a", 100, None), ("a", 20, SOON), ("a", 9, PAST), ("b", -30, None), ("c", 0, None)]
    preview = await load(database_url, *rows, apply=False, read_only=True)
    assert (preview.users, preview.credits, preview.debt, preview.expired_credits) == (3, 120, 30, 9)
    with pytest.raises(ReadOnly):
        await load(database_url, *rows, read_only=True)
    assert await exported(database_url) == []

    assert await load(database_url, *rows) == preview
    await spend(database, "a", 25, "key", NOW)
    again = await load(database_url, *reversed(rows))
    assert (again.users, again.already_imported) == (0, 3)
    assert await exported(database_url) == [("a", 95, None), ("b", -30, None), ("c", 0, None)]
    [entry] = await audit.latest(database, 10)
    assert (entry.reason, entry.before["balance"], entry.after["balance"]) == ("cut-over", 0, 90)
    entries, _ = await read_entries(database, "a", 10, None)
    assert [(each.kind, each.balance_after) for each in entries] == [
        ("spend", 95),
        ("grant", 120),
        ("grant", 20),
    ]
    await assert_wallets_add_up(database)


@pytest.mark.parametrize(
    ("row", "words"),
    [
        (("a", 6, None), "line 3: 'a' was imported on .* with 5"),
        (("a", 5, SOON), "line 3: 'a' was imported"),
        (("zero", 1, None), "line 3: 'zero' was imported"),
        (("rich", MAX_BALANCE, None), "line 3: the wallet of 'rich' would overflow"),
    ],
)
async def test_one_refused_row_stops_them_all(database, database_url, row, words):
    await wallet.grant(database, "rich", 1, "key", "gift", None, NOW)
    await load(database_url, ("a", 5, None), ("zero", 0, None))
    before = await exported(database_url)
    with pytest.raises(BadRows, match=words):
        await load(database_url, ("new", 1, None), row)
    assert await exported(database_url) == before


async def test_an_import_does_to_any_wallet_what_the_model_does(database, database_url):
    """Each user has a twin with the same history, who gets the same rows through `Wallet.settle`."""
    chance, rows = random.Random(1), []
    for number in range(40):
        gifts = [(chance.randint(1, 50), at) for at in (None, LATER, PAST, SOON) if chance.random() < 0.6]
        spent = chance.choice([1, 30, 120])
        parts = [(chance.randint(1, 60), at) for at in (SOON, LATER, None) if chance.random() < 0.6]
        parts = [(-chance.randint(1, 90), None)] if number % 2 else parts
        rows += [(f"user {number}", *part) for part in parts]
        for user_id in (f"user {number}", f"twin {number}"):
            then = PAST - timedelta(days=1)
            for key, (credits, at) in enumerate(gifts):
                await wallet.grant(database, user_id, credits, str(key), "gift", at, then)
            await spend(database, user_id, spent, "key", then, allow_debt=True)
        for key, part in enumerate(parts):
            await settle_new_lot(database, f"twin {number}", str(key), *part)
    await load(database_url, *rows)

    def books(prefix):
        return database.fetch(
            """SELECT balance, next_expiry_at,
                      ARRAY(SELECT (kind, credits, balance_after, spent_after, cardinality(moved_credits))
                            FROM ledger_entries WHERE user_id = wallets.user_id ORDER BY created_at, id),
                      ARRAY(SELECT (given, remaining, expired) FROM lots
                            WHERE user_id = wallets.user_id ORDER BY expires_at, id)
               FROM wallets WHERE starts_with(user_id, $1) ORDER BY user_id""",
            prefix,
        )

    assert await books("user") == await books("twin")
    await assert_wallets_add_up(database)


async def settle_new_lot(database, user_id, key, credits, expires_at):
    async with database.transaction() as transaction:
        lot_id = await wallets.open_lot(transaction, user_id, ("twin", user_id, key), NOW, expires_at)
        await wallets.change(
            transaction,
            user_id,
            [lot_id],
            NOW,
            lambda wallet: wallet.settle(wallet.lots[lot_id], credits),
            lambda _: wallets.Memo(""),
            takes=True,
        )


async def test_imports_race_with_each_other_and_with_grants(database, database_url):
    users = [f"user {number}" for number in range(500)]
    rows = [(user_id, -10, None) for user_id in users]
    imports = asyncio.gather(load(database_url, *rows), load(database_url, *reversed(rows)))
    expected = dict.fromkeys(users, -10)
    while not imports.done():
        user_id = random.choice(users[:20])
        await wallet.grant(database, user_id, 7, str(expected[user_id]), "gift", None, NOW)
        expected[user_id] += 7
    assert sorted(summary.users for summary in await imports) == [0, 500]
    assert {user_id: credits for user_id, credits, _ in await exported(database_url)} == expected
    await assert_wallets_add_up(database)


async def test_an_import_waits_for_a_wallet_that_is_being_changed(database, database_url):
    await wallet.grant(database, "a", 10, "key", "gift", None, NOW)
    async with database.transaction() as transaction:
        await wallets.lock(transaction, "a")
        importing = asyncio.create_task(load(database_url, ("a", -8, None)))
        while not await count_blocked(database):
            assert not importing.done()
        await spend(batching_in(transaction), "a", 6, "key", NOW)
    assert (await importing).balance_before == 4
    assert await exported(database_url) == [("a", -4, None)]
    await assert_wallets_add_up(database)


async def test_an_export_imports_exactly(database_url, empty_database_url):
    ids = ["=1+1", "007", "-x", "'007", " a ", "a", 'b,"c";d', "Total", "user_id", "1.2E+15", "日本", '="7"']
    rows = [(user_id, 1200, None) for user_id in ids]
    rows += [("a\u00a0b", 1, None)]
    rows += [("a", 5, SOON), ("a", 6, LATER), ("debtor", -MAX_BALANCE, None), ("empty", 0, None)]
    await load(database_url, *rows)
    stream = io.StringIO()
    write_csv(stream, HEADER, [])
    write_balances(stream, await exported(database_url))

    await migrations.migrate(database_settings(empty_database_url))
    await load(empty_database_url, *(row[1:] for row in read_balances(Source("f", stream.getvalue())).rows))
    assert sorted(await exported(empty_database_url), key=str) == sorted(rows, key=str)


async def test_the_commands(world, database_url, tmp_path):
    variables = {"PAIDUP_DATABASE_URL": database_url}
    given, written = tmp_path / "old.csv", tmp_path / "new.csv"
    given.write_bytes(b"user_id,credits,expires_at\r\n'007,100,2999-01-31T00:00:00Z\r\nb,-5,\r\n")
    command = ("import-balances", given, "--allow-unknown-ids", "--apply", "--json")
    status, output, _ = await paidup(*command, variables=variables)
    assert (status, json.loads(output)["credits"]) == (0, 100)
    assert (await paidup("export-balances", written, variables=variables))[0] == 0
    assert written.read_bytes() == given.read_bytes()


async def test_an_export_keeps_the_permissions_of_the_file_that_it_replaces(database_url, tmp_path):
    file = tmp_path / "balances.csv"
    file.touch()
    file.chmod(0o640)
    assert (await paidup("export-balances", file, variables={"PAIDUP_DATABASE_URL": database_url}))[0] == 0
    assert (file.stat().st_mode & 0o777, file.read_text()) == (0o640, "user_id,credits,expires_at\n")


async def test_an_import_that_is_undone_and_redone_under_a_hold_is_counted_once(database, database_url):
    await load(database_url, ("a", 100, LATER), ("b", 100, LATER))
    ids = {user_id: await hold(database, user_id, 60, "job", NOW) for user_id in "ab"}
    [loaded] = await imports.listed(database)
    await imports.undo(database, loaded.number, BY, NOW, apply=True)
    assert await exported(database_url) == [("a", 0, None), ("b", 0, None)]
    await load(database_url, ("b", 90, LATER))
    spending = spending_at(database, NOW)
    assert [(await spending.capture(user_id, ids[user_id], 25)).balance for user_id in "ab"] == [-25, 65]
    await assert_wallets_add_up(database)


async def test_an_export_that_was_made_with_holds_open_is_recognised(database, database_url):
    await wallet.grant(database, "a", 100, "gift", "Gift", None, PAST)
    held = await hold(database, "a", 60, "job", PAST, seconds=7 * 86_400)
    rows = [Row(line, *row) for line, row in enumerate(await exported(database_url), 2)]
    await audit.record(database, BY, balances.EXPORT, balances.EXPORT, None, {}, {}, NOW)
    await spending_at(database, SOON).capture("a", held, 5)
    assert (await imports.review(database_settings(database_url), rows)).exported_at == NOW
