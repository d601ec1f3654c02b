"""A wallet with thousands of lots, and calls that repeat."""

import asyncio
from datetime import UTC, datetime, timedelta

import pytest

from paidup.infra import audit
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from paidup.wallet.errors import SpendReversed
from paidup.wallet.repository import Earning
from paidup.wallet.reversals import reverse_spend
from paidup.wallet.spending import Draw, Spending
from tests.support.books import assert_wallets_add_up
from tests.support.calling import post
from tests.support.customers import NEW, OLD, merge
from tests.support.databases import count_blocked
from tests.support.waiting import eventually
from tests.support.wallets import spend
from tests.support.world import MovableClock

NOW = datetime.now(UTC)
LAST_MOMENT = datetime.max.replace(tzinfo=UTC)


async def give_lots(database, user_id, count):
    """Ten credits each. The later a lot is made, the sooner it expires."""
    await database.execute(
        """WITH wallet AS (INSERT INTO wallets (user_id, balance) VALUES ($1, 10 * $2::int)),
                made AS (
                    INSERT INTO lots (user_id, source_kind, source_id, source_part, given, remaining,
                                      paid_amount, expires_at, created_at)
                    SELECT $1, 'goodwill', $1, n, 10, 10, 0, now() + interval '1 day' * (99999 - n), now()
                    FROM generate_series(1, $2) AS n RETURNING id)
           INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, lot_id,
                                       moved_lot_ids, moved_credits, created_at)
           SELECT $1, 'grant', 10, 10 * row_number() OVER (ORDER BY id), 0, id, ARRAY[id], '{10}', $3
           FROM made ORDER BY id""",
        user_id,
        count,
        NOW,
    )


async def claw_back(transaction, refunds):
    """Refunds of invoices that have no lot of their own left to take from."""
    earnings = {(f"invoice-{number}", "line"): Earning(-credits) for number, credits in enumerate(refunds)}
    await wallets.lock(transaction, "many")
    await wallets.settle(transaction, "many", "invoice", [source for source, _ in earnings], earnings, NOW)


async def test_a_spend_across_thousands_of_lots_draws_in_order_and_can_be_reversed(database):
    await give_lots(database, "many", 3000)
    assert (await spend(database, "many", 29_985, "big", NOW)).balance == 15
    left = await database.fetch("SELECT source_part, remaining FROM lots WHERE has_credits ORDER BY id")
    assert list(map(tuple, left)) == [("1", 10), ("2", 5)]
    assert (await reverse_spend(database, "many", None, "big", "", NOW)).balance == 30_000
    await assert_wallets_add_up(database)


@pytest.mark.parametrize("refunds", [[5], [160], [161], [150, 150], [2561], [29_995], [30_007]])
async def test_clawbacks_take_from_as_many_lots_as_they_need_in_spending_order(database, refunds):
    await give_lots(database, "many", 3000)
    async with database.transaction() as transaction:
        await claw_back(transaction, refunds)
    whole, part = divmod(max(0, 30_000 - sum(refunds)), 10)
    left = await database.fetch("SELECT source_part::int, remaining FROM lots WHERE has_credits ORDER BY id")
    assert list(map(tuple, left)) == [(n + 1, 10) for n in range(whole)] + [(whole + 1, part)] * bool(part)
    await assert_wallets_add_up(database)


async def test_a_small_clawback_reads_few_of_thousands_of_lots(database):
    await give_lots(database, "many", 3000)
    # Most wallets have one lot, and plans are made for those.
    await database.execute(
        """WITH others AS (INSERT INTO wallets (user_id) SELECT generate_series(1, 10000) RETURNING user_id)
           INSERT INTO lots (user_id, source_kind, source_id, source_part, remaining, paid_amount, created_at)
           SELECT user_id, 'invoice', user_id, 'line', 1, 0, now() FROM others; ANALYZE lots"""
    )
    read = "SELECT seq_tup_read + idx_tup_fetch FROM pg_stat_xact_user_tables WHERE relname = 'lots'"
    async with database.transaction() as transaction:
        before = await transaction.fetchval(read)
        await claw_back(transaction, [25])
        assert await transaction.fetchval(read) - before < 100


async def test_a_large_spend_that_is_held_up_takes_no_other_wallet_s_along(database):
    await give_lots(database, "many", 200)
    for number in range(10):
        await give_lots(database, f"user-{number}", 1)
    spends = Spending(database, MovableClock())
    async with database.transaction() as blocker:
        await blocker.execute("SELECT FROM lots WHERE user_id = 'many' AND source_part = '1' FOR UPDATE")
        large = asyncio.create_task(spends.spend(Draw("many", 2000, "k", "", False)))
        others = await asyncio.gather(
            *(spends.spend(Draw(f"user-{n}", 1, "k", "", False)) for n in range(10))
        )
        await eventually(lambda: count_blocked(database))
        assert ([it.balance for it in others], large.done()) == ([9] * 10, False)
    assert (await large).balance == 0


async def test_a_spend_that_was_reversed_is_refused_when_it_is_repeated(world):
    await world.buy()
    spend = {"userId": "user-1", "credits": 5, "idempotencyKey": "job"}
    await post(world, "SpendCredits", spend)
    await world.call("ReverseSpend", user_id="user-1", idempotency_key="job")
    again = await post(world, "SpendCredits", spend)
    assert (again.status, again.body["reason"], await world.balance()) == (400, "spend_reversed", 100)


async def test_also_when_it_was_reversed_after_a_merge(world):
    await world.buy(OLD)
    await world.spend(5, "job", OLD)
    await merge(world, events="all")
    await world.settle()
    await world.call("ReverseSpend", user_id=NEW, entry_id=(await world.spend(5, "job", OLD)).entry_id)
    with pytest.raises(SpendReversed):
        await spend(world.database, OLD, 5, "job", NOW)


async def test_a_grant_that_lasts_until_the_last_moment_can_be_repeated_and_spent(database):
    first = await wallet.grant(database, "a", 10, "for ever", "why", LAST_MOMENT, NOW)
    assert await wallet.grant(database, "a", 10, "for ever", "why", LAST_MOMENT, NOW) == first
    await wallet.grant(database, "a", 10, "soon", "why", NOW + timedelta(days=1), NOW)
    await spend(database, "a", 15, "job", NOW)
    assert (await reverse_spend(database, "a", None, "job", "", NOW)).balance == 20
    assert [entry.subject for entry in await audit.latest(database, 10)] == ["soon", "for ever"]
