"""The upgrade from schema 0005, on a database that its last release wrote. See `old_release`."""

import json
from contextlib import AsyncExitStack
from dataclasses import replace

import asyncpg
import pytest

from paidup.admin import corrections
from paidup.admin.corrections import Merge
from paidup.app import App
from paidup.devtools.sandbox import SandboxControl
from paidup.infra import audit
from paidup.infra.migrations import migrate
from paidup.invoices import sync
from paidup.jobs.kinds import Queue
from tests.infra.old_release import saved
from tests.infra.old_release.stories import RIGHT, WRONG
from tests.support.books import assert_wallets_add_up
from tests.support.databases import every_row
from tests.support.events import Poller
from tests.support.processes import paidup
from tests.support.reconciling import ON_CALL, provider_writes
from tests.support.world import DAY, MovableClock, World, database_settings, serve_settings

SAVED = saved.read()
UNMOVED = {user_id: balance for user_id, (_, balance) in (SAVED["examples"] | RIGHT).items()}
# The right balance, and the words of the entry that leads to it.
CORRECTED = {
    "declined": (40 + 80 + 80, "credit on an unpaid upgrade stays"),
    "two-refunds": (0, "two refunds had been taken for one"),
    "one-refund": (170, "a refund had been counted twice"),
    "refund-and-note": (20, "a refund and a credit note had been taken for one"),
    "moved-payment": (60, "a payment that had been moved to it went back"),
    "merged": (0, "Moved to declined: the customers were merged"),
    "merged-deleted": (0, "Moved to declined: the customers were merged"),
    "deleted-subscription": (40, "its subscription was deleted, which is no refund"),
    "paid-late": (100, "it was paid after its period"),
    "extended": (70, "the term's end was moved"),
    "backdated": (-30, "a backdated credit note had been left out"),
}
LAST_OLD_ENTRY = SAVED["sequences"]["ledger_entries_id_seq"]


@pytest.fixture
async def old_url(empty_database_url, sandbox):
    await saved.restore_database(SAVED, empty_database_url)
    saved.restore_sandbox(SAVED, sandbox)
    return empty_database_url


@pytest.fixture
async def start(old_url, sandbox, redis_url):
    async with AsyncExitStack() as stack:
        control = await stack.enter_async_context(SandboxControl(sandbox.url))
        yield lambda **more: stack.enter_async_context(
            World.started(sandbox, control, old_url, redis_url, **more)
        )


async def new_entries(world):
    found = {}
    for user_id, *entry in await world.database.fetch(
        "SELECT user_id, credits, description FROM ledger_entries WHERE id > $1 ORDER BY id", LAST_OLD_ENTRY
    ):
        found.setdefault(user_id, []).append(tuple(entry))
    return found


async def assert_corrected(world):
    entries = await new_entries(world)
    assert entries.keys() == CORRECTED.keys()
    balances = UNMOVED | {user_id: balance for user_id, (balance, _) in CORRECTED.items()}
    assert {user_id: await world.balance(user_id) for user_id in balances} == balances
    for user_id, (_, words) in CORRECTED.items():
        assert any(text.endswith(words) for _, text in entries[user_id]), entries[user_id]
        assert all(text.startswith("Correction: ") for _, text in entries[user_id]), entries[user_id]
    assert not await world.database.fetchval("SELECT count(*) FROM invoices WHERE under_old_rules")
    await assert_wallets_add_up(world.database)
    assert await Poller(world).news(("credits", "balance", "payment", "subscription")) == []


async def payment_of(world, user_id):
    return await world.database.fetchval(
        "SELECT id FROM payments WHERE user_id = $1 ORDER BY received_at LIMIT 1", user_id
    )


async def test_the_preview_changes_nothing_and_is_what_is_applied(old_url, sandbox, redis_url, start):
    await migrate(database_settings(old_url))
    clock = MovableClock()
    clock.offset = clock.now().fromtimestamp(SAVED["now"], clock.now().tzinfo) - clock.now()
    async with App(serve_settings(sandbox, old_url, redis_url), clock) as app:
        before = await every_row(app.database)
        preview = await corrections.run(app)
        assert await every_row(app.database) == before

    assert {it.user_id: (it.balance_before, it.balance_after) for it in preview.wallets} == {
        user_id: (WRONG[user_id][1], balance) for user_id, (balance, _) in CORRECTED.items()
    }
    assert set(preview.merges) == {Merge("merged", "declined", 80), Merge("merged-deleted", "declined", 80)}
    assert [(it.user_id, (it.after - it.before).days) for it in preview.expiries] == [
        ("extended-running", 10)
    ]
    assert [it.kind for it in preview.findings_raised] == [
        "customer_deleted",
        "subscription_deleted",
        "subscription_deleted",
        "unpriced_item",
    ]

    world = await start()
    applied = await corrections.run(world.app, ON_CALL)
    assert applied == replace(preview, applied=True)
    assert await provider_writes(world) == []
    assert await new_entries(world) == {
        it.user_id: [(entry.credits, entry.reason) for entry in it.entries] for it in preview.wallets
    }
    await assert_corrected(world)
    [logged] = await audit.latest(world.database, 9, user_id="two-refunds")
    assert (logged.operator, logged.before["balance"], logged.after["balance"]) == ("on-call", 50, 0)

    before = await every_row(world.database)
    for by in (None, ON_CALL):
        assert not (await corrections.run(world.app, by)).has_changes
    assert await every_row(world.database) == before


async def test_the_service_corrects_by_itself_once_and_records_what_chargebee_lacks(start):
    world = await start()
    refunds = await world.recorded("refund")
    await world.settle()
    await assert_corrected(world)
    written = [it for it in await world.recorded("refund") if it not in refunds]
    assert written == [(f"{await payment_of(world, 'two-refunds')}/refund/1", 500)]
    rows = await world.database.fetch("SELECT user_id, kind FROM findings WHERE state = 'open'")
    assert sorted(tuple(row) for row in rows if not row[0].startswith("example")) == [
        ("deleted-customer", "customer_deleted"),
        ("deleted-quietly", "subscription_deleted"),
        ("deleted-subscription", "subscription_deleted"),
        ("moved-payment", "invoice_reopened"),  # The old release raised it.
        ("one-refund", "return_over_recorded"),
        ("silent-price", "unpriced_item"),
    ]
    assert await world.dead_letters() == []

    world = await start()
    assert await world.database.fetchval("SELECT count(*) FROM jobs WHERE kind LIKE 'correct%'") == 1
    await world.advance(27 * DAY)
    assert await world.balance("paid-late") == 100
    await world.advance(5 * DAY)
    assert await world.balance("paid-late") == 0


async def test_a_user_that_cannot_be_worked_out_holds_up_nobody(start):
    world = await start()
    await world.control.add_fault(
        "chargebee", "garbage", path="/transactions/", times=None, body='{"transaction": 1}'
    )
    await world.work()
    assert await world.balance("paid-late") == 100
    assert ("correct_wallet", "two-refunds", "fatal") in await world.dead_letters()

    await world.control.clear_faults()
    world = await start()
    await world.work()
    await assert_corrected(world)


async def test_a_posting_that_comes_first_gives_the_same_balance_and_says_why(start):
    world = await start()
    await world.database.execute("UPDATE queues SET paused = true WHERE name = $1", Queue.BACKGROUND)
    for user_id in ("two-refunds", "one-refund", "deleted-subscription", "paid-late", "extended"):
        first = await world.database.fetchval("SELECT min(id) FROM invoices WHERE user_id = $1", user_id)
        await sync.commit(world.app, await sync.gather(world.app), also=[first])
        [(_, text)] = (await new_entries(world))[user_id]
        assert (await world.balance(user_id), text.split(": ")[-1]) == CORRECTED[user_id]

    await world.database.execute("UPDATE queues SET paused = false")
    await world.settle()
    await assert_corrected(world)


async def test_news_of_a_marked_invoice_is_no_correction(start):
    world = await start()
    await world.database.execute("UPDATE queues SET paused = true WHERE name = $1", Queue.BACKGROUND)
    await world.advance(60)
    await world.control.refund_payment(await payment_of(world, "plain"), 500)
    await world.work()
    [(credits, text)] = (await new_entries(world))["plain"]
    assert (credits, text.partition(": ")[2]) == (-50, "its payment was refunded")
    assert text.startswith("Invoice ")


async def test_what_the_old_release_stores_after_the_migrations_is_corrected_too(old_url, start):
    await migrate(database_settings(old_url))
    connection = await asyncpg.connect(old_url)
    await connection.execute(
        """UPDATE invoice_funding SET amount = DEFAULT; UPDATE invoices SET under_old_rules = DEFAULT;
           UPDATE invoices SET standing = 'passed_on' WHERE user_id = 'declined' AND standing = 'credited'"""
    )
    await connection.close()
    world = await start()
    await world.settle()
    await assert_corrected(world)


async def test_a_read_only_service_corrects_nothing(start):
    world = await start(read_only=True)
    await world.settle()
    assert await new_entries(world) == {}


async def test_a_fresh_install_has_nothing_to_correct(make_world):
    await (await make_world()).buy()
    world = await make_world()
    assert not await world.database.fetchval("SELECT count(*) FROM jobs WHERE kind LIKE 'correct%'")
    assert not await world.database.fetchval("SELECT count(*) FROM invoices WHERE under_old_rules")


async def test_invoices_that_cannot_change_are_passed_over_without_a_posting(start):
    world = await start()
    await world.database.execute(
        """INSERT INTO invoices (id, version, snapshot, user_id, terms, paid_before_start, standing)
           SELECT 'copy-' || n, version,
                  snapshot::jsonb || jsonb_build_object('customer_id', 'copy-' || n / 4),
                  'copy-' || n / 4, terms, false, standing
           FROM invoices, generate_series(1, 3000) AS n WHERE user_id = 'plain'"""
    )
    await world.settle()
    await assert_corrected(world)
    assert not await world.database.fetchval("SELECT count(*) FROM wallets WHERE user_id LIKE 'copy-%'")


async def test_the_command(old_url, sandbox, redis_url):
    variables = {
        "PAIDUP_DATABASE_URL": old_url,
        "PAIDUP_REDIS_URL": redis_url,
        "PAIDUP_CHARGEBEE_URL": sandbox.chargebee_url,
        "PAIDUP_CHARGEBEE_API_KEY": sandbox.chargebee_api_key,
        "PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE": "100000",
        "PAIDUP_PRIMER_URL": sandbox.primer_url,
        "PAIDUP_PRIMER_API_KEY": sandbox.primer_api_key,
    }
    status, _, errors = await paidup("corrections", variables=variables)
    assert (status, "Run `paidup migrate` first" in errors) == (2, True)
    await paidup("migrate", variables=variables)

    status, output, _ = await paidup("corrections", variables=variables)
    assert (status, "user two-refunds: balance 50 -> 0\n  -50  Correction: invoice " in output) == (1, True)
    assert (await paidup("corrections", "--apply", variables=variables))[0] == 2
    status, output, _ = await paidup("corrections", "--apply", "--reason", "r", "--json", variables=variables)
    [wallet] = [it for it in json.loads(output)["wallets"] if it["user_id"] == "deleted-subscription"]
    assert (status, wallet["balance_before"], wallet["balance_after"]) == (0, -60, 40)
    assert (await paidup("corrections", variables=variables))[:2] == (0, "Nothing to correct.\n")
