"""What was stored under the first schema opens whole."""

from datetime import UTC, datetime
from pathlib import Path

import asyncpg
import pytest

from paidup.admin import renewals as renewal_admin
from paidup.checkout import catalog
from paidup.infra.migrations import migrate, shipped
from paidup.invoices import mirror
from paidup.payments import repository as payments
from paidup.providers.chargebee.records import CreditNote, Invoice, ItemPrice, Subscription
from paidup.reports import renewals as renewal_reports
from paidup.reports.renewals import RenewalFilter
from tests.support.books import assert_wallets_add_up
from tests.support.reconciling import ON_CALL, gaps, reconcile
from tests.support.renewing import Subscriber
from tests.support.world import DAY, database_settings

DATA = Path(__file__).with_name("first_schema_data.sql").read_text()
# The fields that the mirror has kept only since then.
LATER_FIELDS = {
    "invoices": ["due_date", "po_number"],
    "subscriptions": ["cancelled_at", "auto_collection"],
    "item_prices": ["name", "external_name", "currency_code", "price"],
}


@pytest.fixture
async def old(empty_database_url):
    await migrate(database_settings(empty_database_url), shipped()[:1])
    connection = await asyncpg.connect(empty_database_url)
    await connection.execute(DATA)
    yield connection
    await connection.close()


async def test_migrating_keeps_every_value(old, empty_database_url):
    tables = await old.fetch(
        """SELECT table_name, string_agg(column_name, ', ') FROM information_schema.columns
           WHERE table_schema = 'public' GROUP BY 1"""
    )

    async def rows():
        return {
            (table, row[0])
            for table, columns in tables
            for row in await old.fetch(f"SELECT ROW({columns})::text FROM {table}")
        }

    before = await rows()
    assert await migrate(database_settings(empty_database_url)) == [file.name for file in shipped()[1:]]
    assert {table for table, _ in before} >= {"ledger_entries", "payments", "invoices", "intents"}
    assert before <= await rows()
    assert {table for table, _ in await rows() - before} == {"queues", "schema_migrations"}


async def test_the_service_starts_on_it_and_reads_all_of_it(old, empty_database_url, make_world):
    world = await make_world(database_url=empty_database_url)
    database = world.database
    assert [await world.balance(user) for user in ("refunded", "disputed", "subscriber")] == [65, 0, 30]
    assert await world.findings() == ["open_dispute", "unknown_order"]
    stored = await payments.of_orders(database, ["1", "2", "3", "no-such-order"])
    assert sorted((it.order_id, it.state, len(it.reversals), it.checkout_id) for it in stored) == [
        ("1", "completed", 1, None),
        ("2", "completed", 1, None),
        ("3", "completed", 0, None),
        ("no-such-order", "needs_review", 0, None),
    ]
    [subscription] = await mirror.of_user(database, Subscription, "subscriber")
    assert (subscription.status, subscription.plan_price_id) == ("active", "month-USD")
    assert (await mirror.get(database, CreditNote, "cn-1")).amount_refunded == 400
    assert (await mirror.get(database, ItemPrice, "pro-USD")).price is None
    assert [it.amount_due for it in await mirror.of_user(database, Invoice, "subscriber")] == [0, 1000]

    [renewal] = (await renewal_reports.unpaid(world.app, RenewalFilter(9))).prospects
    assert (renewal.invoice_id, renewal.standing.status) == ("4", "off")
    assert renewal.due_at == datetime(2027, 1, 26, 7, 40, 47, tzinfo=UTC)
    for key, balance in (("first", 30), ("second", 10)):
        await world.call("SpendCredits", user_id="subscriber", credits=20, idempotency_key=key)
        assert await world.balance("subscriber") == balance
    await assert_wallets_add_up(database)


@pytest.mark.parametrize(
    ("change", "standing"),
    [({}, "closed"), ({"auto_collection": "on"}, "stopped"), ({"net_term_days": 10}, "scheduled")],
    ids=["due", "collected by Chargebee", "not due yet"],
)
async def test_snapshots_with_fewer_fields_are_completed_before_anything_is_sold_or_charged(
    make_world, change, standing
):
    world = await make_world()
    subscription_id = await world.subscribe()
    if "net_term_days" in change:
        await world.staff(f"/subscriptions/{subscription_id}/update_for_items", change)
    subscriber = Subscriber(world, subscription_id, await world.raise_renewal(subscription_id))
    if "auto_collection" in change:
        await world.control.patch("subscription", subscription_id, change)
    await world.poll()
    await catalog.copy_catalog(world.app)
    for table, fields in LATER_FIELDS.items():
        await world.database.execute(
            f"UPDATE {table} SET snapshot = (snapshot::jsonb - $1::text[])::json", fields
        )

    world = await make_world(renewals=True)
    await catalog.copy_catalog(world.app)
    assert len((await world.call("ListProducts")).products) == 3
    await world.collect(after=60)
    await renewal_admin.approve(world.app, [subscriber.invoice_id], ON_CALL, apply=True)
    await world.collect(after=DAY)
    assert ((await subscriber.standing())[0], len(await subscriber.charges())) == (
        standing,
        standing == "closed",
    )
    await world.poll()
    assert (gaps(await reconcile(world)), await world.dead_letters()) == ([], [])
