"""The events about credits and balances."""

import asyncio
from datetime import timedelta

import pytest

from paidup.reports.notices import raise_notices
from paidup.wallet import alerts, closures, opening_balances, repository, transfers
from paidup.wallet.events import apply_low_balance
from paidup.wallet.service import expire_credits
from tests.support.client import refusal
from tests.support.events import Poller, grant
from tests.support.world import DAY

LOW, EXHAUSTED = "balance.low", "balance.exhausted"


async def test_a_fall_is_told_once_and_again_only_after_a_grant_lifts_the_wallet(world, poller):
    story = [
        (+100, []),
        (-90, []),  # At the threshold, not below it.
        (-1, [(LOW, 9)]),
        (-1, []),
        (+1, []),
        (-8, []),
        (-1, [(EXHAUSTED, 0)]),
        (+5, []),
        (-5, [(EXHAUSTED, 0)]),
        (+10, []),
        (-15, [(LOW, -5), (EXHAUSTED, -5)]),
        (-1, []),
        (+6, []),
        (-1, []),
    ]
    for step, (credits, told) in enumerate(story):
        if credits > 0:
            await grant(world, credits, str(step))
        else:
            for _ in range(2):
                await world.spend(-credits, str(step), allow_debt=True)
        events = await poller.shown("", "balance")
        assert [it[0] for it in events[: credits > 0]] == ["credits.granted"] * (credits > 0)
        assert events[credits > 0 :] == told, step


async def test_spends_that_race_on_two_replicas_cross_once(world, make_world, poller):
    await grant(world, 40, "a")
    replicas = (world, await make_world())
    await asyncio.gather(*(replicas[n % 2].spend(1, str(n)) for n in range(40)))
    assert (await refusal(world.spend(1, "one more")))[0] == "FAILED_PRECONDITION"
    assert await poller.shown("balance", "balance", "threshold") == [(LOW, 9, 10), (EXHAUSTED, 0, 1)]


async def test_a_hold_is_no_event_until_its_capture_takes_the_wallet_low(world, poller):
    def hold(credits, key):
        return world.call("HoldCredits", user_id="user-1", credits=credits, idempotency_key=key)

    await grant(world, 50, "a")
    await grant(world, 50, "b")
    await poller.news()
    await world.call("ReleaseHold", user_id="user-1", hold_id=(await hold(100, "released")).hold_id)
    large, small = await hold(95, "large"), await hold(5, "small")
    assert await poller.news() == []
    await world.call("CaptureHold", user_id="user-1", hold_id=large.hold_id, credits=95)
    assert await poller.shown("", "balance", "held") == [(LOW, 0, 5)]
    await world.call("CaptureHold", user_id="user-1", hold_id=small.hold_id, credits=5)
    assert await poller.shown("", "balance", "held") == [(EXHAUSTED, 0, 0)]


async def test_credits_are_announced_before_and_when_they_expire(world, poller):
    expiry = (world.clock.now() + timedelta(days=5)).replace(microsecond=0)
    at = expiry.isoformat().replace("+00:00", "Z")
    await grant(world, 5, "lasting")
    for key in "ab":
        await grant(world, 40, key, expires_at=expiry)
    spend = await world.spend(10, "job")
    await poller.news()

    async def after(days):
        await world.advance(days * DAY)
        await raise_notices(world.app)
        await expire_credits(world.app)
        return await poller.shown("", "credits", "balance", "expires_at")

    assert await after(1.9) == []
    assert await after(0.2) == [("credits.expiring", 70, 75, at)]
    assert await after(1) == []
    assert await after(2) == [
        ("credits.expired", 30, 45, at),
        ("credits.expired", 40, 5, at),
        (LOW, None, 5, None),
    ]
    await world.call("ReverseSpend", user_id="user-1", entry_id=spend.entry_id)
    assert await poller.shown("", "reason") == [
        ("credits.granted", "reversal"),
        ("credits.expired", "expiry"),
    ]


async def test_a_merge_and_a_deletion_move_credits_but_warn_nobody(world, poller):
    await grant(world, 50, "a")
    await world.call("HoldCredits", user_id="user-1", credits=20, idempotency_key="job")
    await poller.news()
    async with world.database.transaction() as transaction:
        await repository.lock(transaction, "user-2")
        await transfers.transfer(transaction, "user-1", "user-2", world.clock.now())
        await closures.close(transaction, "user-2", "Deleted", world.clock.now())
    await world.spend(1, "late", allow_debt=True)
    assert await poller.shown("", "user_id", "reason", "credits") == [
        ("credits.revoked", "user-1", "transfer_out", 30),
        ("credits.granted", "user-2", "transfer_in", 30),
        ("credits.revoked", "user-2", "closure", 50),
    ]


@pytest.mark.parametrize("top_up_below", [5, 20])
async def test_an_automatic_top_up_and_a_warning_each_keep_their_own_level(world, poller, top_up_below):
    await grant(world, 21, "a")
    await alerts.set_level(world.database, "user-1", top_up_below)
    for balance in (19, 9, 4):
        await world.spend(await world.balance() - balance, str(balance))
        jobs = await world.database.fetchval("SELECT count(*) FROM jobs WHERE kind = 'auto_top_up'")
        assert (jobs, await poller.types("balance")) == (balance < top_up_below, [LOW] * (balance == 9))


@pytest.mark.parametrize(("threshold", "told"), [(100, [("rich", 99)]), (0, [])])
async def test_a_new_threshold_reaches_every_wallet_and_warns_none_that_is_already_below(
    world, make_world, poller, threshold, told
):
    await grant(world, 150, "a", "rich")
    await grant(world, 50, "a", "poor")
    await apply_low_balance(world.app)
    await apply_low_balance((await make_world(low_balance=threshold)).app)
    await world.spend(51, "b", "rich")
    await world.spend(49, "b", "poor")
    assert await poller.shown("balance", "user_id", "balance") == [(LOW, *it) for it in told]


async def test_an_import_and_its_undoing_are_silent_but_imported_credits_can_run_low(world, poller):
    now = world.clock.now()
    async with world.database.transaction() as transaction:
        await transaction.execute(opening_balances.STAGE)
        await transaction.execute(
            "INSERT INTO incoming VALUES (1, 'user-1', 50), (2, 'user-2', 50), (3, 'user-3', 2)"
        )
        await opening_balances.lock(transaction)
        await opening_balances.post(transaction, now)
    async with world.database.transaction() as transaction:
        await opening_balances.undo(transaction, ["user-2"], now, now)
    assert (await world.balance("user-2"), await poller.news()) == (0, [])
    await world.spend(45, "a")
    assert await Poller(world).shown("", "user_id") == [(LOW, "user-1")]
