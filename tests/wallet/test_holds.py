"""What happens to held credits, and that each hold ends once."""

import asyncio
import random
from collections import Counter
from datetime import timedelta

import pytest

from paidup.infra.database import Database
from paidup.wallet import closures, holds, transfers
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from paidup.wallet.errors import (
    HoldCaptured,
    HoldExpired,
    HoldReleased,
    MoreThanSpent,
    NoSuchHold,
    Overflow,
    SpendReversed,
    TooFewCredits,
    TooManyHolds,
    WalletClosed,
)
from paidup.wallet.model import Receipt, part_of
from paidup.wallet.reversals import Part, reverse_spend
from paidup.wallet.spending import Draw
from tests.support.books import assert_wallets_add_up
from tests.support.databases import count_blocked
from tests.support.waiting import eventually
from tests.support.wallets import START, Purse, spend, spending_at
from tests.support.world import database_settings


@pytest.fixture
async def purse(database):
    yield Purse(database)
    await assert_wallets_add_up(database)


async def merge(sql, old, new, now=START):
    for user_id in sorted((old, new)):
        await wallets.lock(sql, user_id)
    await transfers.transfer(sql, old, new, now)


@pytest.mark.parametrize(
    ("start", "end", "part"),
    [(0, 0, {}), (0, 10, {7: 10}), (4, 12, {7: 6, 3: 2}), (10, 15, {3: 5}), (13, 40, {3: 2}), (15, 40, {})],
)
def test_which_lots_a_part_of_a_draw_came_from(start, end, part):
    assert part_of({7: 10, 3: 5}, start, end) == part


@pytest.mark.parametrize(
    ("captured", "left"),
    [(25, {"lasting": 5}), (22, {"lasting": 8}), (20, {"lasting": 10}), (13, {"later": 7, "lasting": 10})],
)
async def test_a_capture_spends_what_expires_first_and_the_rest_goes_back_to_its_lots(purse, captured, left):
    for source, days in (("lasting", None), ("later", 20), ("sooner", 10)):
        await purse.earn(source, 10, days)
    hold = await purse.hold(25)
    assert (await purse.balance_and_held(), await purse.remainders()) == ((5, 25), {"lasting": 5})
    with pytest.raises(TooFewCredits):
        await purse.spend(6)
    receipt = await purse.capture(hold, captured)
    assert (receipt.balance, await purse.remainders()) == (30 - captured, left)
    assert await purse.capture(hold, captured) == receipt
    await reverse_spend(purse.database, "user-1", receipt.entry_id, None, "", purse.now)
    assert await purse.remainders() == {"sooner": 10, "later": 10, "lasting": 10}


async def test_held_credits_outlive_their_lot_but_what_goes_back_expires(purse):
    await purse.earn("expiring", 100, 1)
    await purse.earn("lasting", 5)
    captured, released = await purse.hold(60), await purse.hold(30)
    purse.now += timedelta(2)
    assert await purse.balance_and_held() == (5, 90)
    assert (await purse.capture(captured, 45)).balance == 5
    assert await purse.release(released) == 5
    await purse.earn("expiring", 0)  # Only the 45 that were used are taken back.
    assert await purse.balance_and_held() == (-40, 0)


async def test_a_lot_that_was_wholly_held_still_expires_after_its_release(purse):
    await purse.earn("sooner", 10, 1)
    await purse.earn("later", 10, 3)
    await purse.spend(5)
    first, second = await purse.hold(5), await purse.hold(10)
    await purse.release(first)
    purse.now += timedelta(2)
    assert await purse.release(second) == 10
    purse.now += timedelta(2)
    assert await purse.balance() == 0


@pytest.mark.parametrize(("captured", "balance"), [(0, 30), (20, 10), (30, 0), (80, -50)])
async def test_a_refund_of_held_credits_leaves_only_what_is_captured_to_be_paid(purse, captured, balance):
    await purse.earn("refunded", 100, 5)
    await purse.earn("lasting", 30)
    hold = await purse.hold(80)
    await purse.earn("refunded", 0, 5)
    assert await purse.balance_and_held() == (-50, 80)
    await (purse.capture(hold, captured) if captured else purse.release(hold))
    purse.now += timedelta(6)  # What the refund borrowed has gone back to the lot that lasts.
    assert await purse.balance_and_held() == (balance, 0)


async def test_a_dispute_that_is_won_after_a_capture_gives_the_rest_back(purse):
    await purse.earn("disputed", 100, 5)
    await purse.earn("lasting", 200)
    hold = await purse.hold(100)
    await purse.earn("disputed", 0, 5)
    assert (await purse.capture(hold, 30)).balance == 170
    assert await purse.remainders() == {"lasting": 170}
    await purse.earn("disputed", 100, 5)
    assert await purse.remainders() == {"disputed": 70, "lasting": 200}


async def test_a_release_pays_debt_first_and_a_hold_never_makes_any(purse):
    await purse.earn("a", 50)
    hold = await purse.hold(50)
    await purse.spend(20, allow_debt=True)
    with pytest.raises(TooFewCredits):
        await purse.hold(1)
    assert (await purse.release(hold), await purse.remainders()) == (30, {"a": 30})


async def test_an_expired_hold_can_be_spent_at_once_and_not_captured(purse):
    await purse.earn("a", 100)
    short, long = await purse.hold(60, days=1), await purse.hold(30, days=2)
    purse.now += timedelta(1, microseconds=-1)
    with pytest.raises(TooFewCredits):
        await purse.spend(70)
    purse.now += timedelta(microseconds=1)
    assert (await purse.spend(70)).balance == 0
    with pytest.raises(HoldExpired):
        await purse.capture(short, 1)
    purse.now += timedelta(1)
    with pytest.raises(HoldExpired):
        await purse.capture(long, 1)
    assert [await purse.release(hold) for hold in (short, long)] == [30, 30]


async def test_holds_follow_their_wallet_through_merges(purse, database):
    await purse.earn("a", 100)
    by_old, by_new, left = await purse.hold(40), await purse.hold(30), await purse.hold(20, days=1)
    second, third, stranger = (Purse(database, name) for name in ("second", "third", "stranger"))
    await third.spend(15, allow_debt=True)
    for old, new in (("user-1", "second"), ("second", "third")):
        async with database.transaction() as transaction:
            await merge(transaction, old, new)
    assert [await it.balance_and_held() for it in (purse, second, third)] == [(0, 0), (0, 0), (-5, 90)]
    with pytest.raises(NoSuchHold):
        await stranger.release(left)
    receipt = await purse.capture(by_old, 25)
    assert (receipt.balance, await second.capture(by_old, 25)) == (10, receipt)
    assert await third.release(by_new) == 40
    third.now += timedelta(1)
    assert await third.balance_and_held() == (60, 0)


async def test_a_capture_that_waits_for_a_merge_lands_in_the_survivor(purse, database):
    await purse.earn("a", 100)
    hold = await purse.hold(40)
    async with database.transaction() as transaction:
        await merge(transaction, "user-1", "new")
        capturing = asyncio.create_task(holds.capture(database, "user-1", hold, 10, START))
        await eventually(lambda: count_blocked(database))
    assert (await capturing).balance == 90
    assert [await it.balance_and_held() for it in (purse, Purse(database, "new"))] == [(0, 0), (90, 0)]


async def test_closing_a_wallet_forfeits_its_holds_and_reopening_brings_their_credits_back(purse, database):
    await purse.earn("a", 100)
    hold = await purse.hold(40)
    async with database.transaction() as transaction:
        await wallets.lock(transaction, "user-1")
        await closures.close(transaction, "user-1", "Deleted", START)
    with pytest.raises(WalletClosed):
        await purse.capture(hold, 1)
    assert (await purse.release(hold), await purse.balance_and_held()) == (0, (0, 0))
    assert (await closures.loss_of(database, "user-1")).credits == 100
    async with database.transaction() as transaction:
        await wallets.lock(transaction, "user-1")
        await closures.reopen(transaction, "user-1", "Back", START)
    assert await purse.balance_and_held() == (100, 0)


async def test_a_wallet_takes_only_so_many_holds_and_all_of_them_expire(purse, database):
    await purse.earn("a", 1000)
    spending = spending_at(database, START)
    await asyncio.gather(*(spending.hold(Draw("user-1", 1, f"k{n}", "", hold_seconds=1)) for n in range(250)))
    await database.execute("UPDATE wallets SET open_holds = open_holds + 9750")
    with pytest.raises(TooManyHolds):
        await purse.hold(1)
    assert (await purse.spend(1)).balance == 749
    await database.execute("UPDATE wallets SET open_holds = open_holds - 9750")
    purse.now += timedelta(seconds=1)
    assert (await purse.spend(999)).balance == 0


async def test_a_grant_leaves_room_for_what_is_held(purse):
    await purse.earn("a", 2**63 - 1)
    hold = await purse.hold(10)
    with pytest.raises(Overflow):
        await wallet.grant(purse.database, "user-1", 1, "more", "why", None, START)
    assert await purse.release(hold) == 2**63 - 1


async def test_replicas_that_race_to_end_each_hold_agree_on_its_one_outcome(purse, database_url):
    await purse.earn("a", 1000)
    ids = [await purse.hold(10, days=1 + number % 2) for number in range(24)]
    chance = random.Random(0)
    async with Database(database_settings(database_url)) as other:
        # The clock of the third is a day ahead, so for it every other hold has expired.
        replicas = [spending_at(purse.database, START), spending_at(other, START)]
        late = spending_at(other, START + timedelta(1))

        async def race(hold, with_late):
            one, two = chance.sample(replicas, 2)
            calls = {
                "7": one.capture("user-1", hold, 7),
                "7 again": two.capture("user-1", hold, 7),
                "3": holds.capture(other, "user-1", hold, 3, START),
                "release": (late if with_late else two).release("user-1", hold),
            }
            names = chance.sample(sorted(calls), len(calls))
            answers = await asyncio.gather(*(calls[name] for name in names), return_exceptions=True)
            return dict(zip(names, answers, strict=True))

        races = await asyncio.gather(*(race(hold, False) for hold in ids[:12]))
        races += await asyncio.gather(*(race(hold, True) for hold in ids[12:]))
    spent = 0
    for answers in races:
        told = {name: type(answer) for name, answer in answers.items()}
        lost = dict.fromkeys(told, HoldCaptured)
        assert told in (
            lost | {"7": Receipt, "7 again": Receipt},
            lost | {"3": Receipt},
            dict.fromkeys(told, HoldReleased) | {"release": int},
            dict.fromkeys(told, HoldExpired) | {"release": int},
        )
        assert told["7"] is not Receipt or answers["7"] == answers["7 again"]
        spent += 7 * (told["7"] is Receipt) + 3 * (told["3"] is Receipt)
    assert await purse.balance_and_held() == (1000 - spent, 0)


async def test_a_spend_is_reversed_in_parts_from_its_end(purse, database):
    await purse.earn("expiring", 10, 5)
    await purse.earn("lasting", 10)
    await purse.spend(24, allow_debt=True)

    async def reverse(*part):
        return await reverse_spend(database, "user-1", None, "1", "", START, Part(*part) if part else None)

    first = await reverse(7, "a")
    assert (first.balance, await purse.remainders()) == (3, {"lasting": 3})
    assert await reverse(7, "a") == first
    assert ((await reverse(9, "b")).balance, await purse.remainders()) == (12, {"expiring": 2, "lasting": 10})
    with pytest.raises(MoreThanSpent, match="the 8 "):
        await reverse(9, "c")
    assert (await spend(database, "user-1", 24, "1", START, allow_debt=True)).balance == -4  # A repeat.
    rest = await reverse()
    assert (rest.balance, await reverse(), (await reverse(7, "a")).entry_id) == (20, rest, first.entry_id)
    with pytest.raises(MoreThanSpent):
        await reverse(1, "c")
    with pytest.raises(SpendReversed):
        await spend(database, "user-1", 24, "1", START, allow_debt=True)


async def test_racing_parts_never_give_back_more_than_was_spent(purse, database):
    await purse.earn("a", 10)
    await purse.spend(10)
    parts = (reverse_spend(database, "user-1", None, "1", "", START, Part(3, key)) for key in "abcdef")
    answers = await asyncio.gather(*parts, return_exceptions=True)
    assert (Counter(map(type, answers)), await purse.balance()) == ({Receipt: 3, MoreThanSpent: 3}, 9)


async def play(purse, seed, end, days):
    """Returns what the story says that the user has, before any expiry of credits."""
    chance, earned, used, open_holds = random.Random(seed), {}, 0, {}
    for _ in range(30):
        purse.now += timedelta(hours=chance.randrange(1, 12))
        open_holds = {hold: it for hold, it in open_holds.items() if it[1] > purse.now}
        action, credits = (
            chance.choice(["earn", "hold", "hold", "end", "end", "spend"]),
            chance.randint(1, 70),
        )
        balance, held = await purse.balance_and_held()
        assert held == sum(credits for credits, _ in open_holds.values())
        if action == "end" and open_holds:
            hold = chance.choice(list(open_holds))
            most, _ = open_holds.pop(hold)
            captured = chance.choice([0, most, chance.randint(1, most)])
            await end(purse, hold, captured)
            used += captured
        elif action == "hold" and credits <= balance:
            hold = await purse.hold(credits, days=2, feature=chance.choice([None, "render"]))
            open_holds[hold] = (credits, purse.now + timedelta(2))
        elif action == "spend":
            await purse.spend(credits, allow_debt=True)
            used += credits
        else:
            source = chance.choice("abcd")
            earned[source] = chance.choice([0, 60, 150, 150, 150])
            await purse.earn(source, earned[source], chance.choice(days))
    return sum(earned.values()) - used


async def end_as_usual(purse, hold, captured):
    await (purse.capture(hold, captured) if captured else purse.release(hold))


async def end_in_python(purse, hold, captured):
    if captured:
        await holds.capture(purse.database, purse.user_id, hold, captured, purse.now)
    else:
        await holds.release(purse.database, purse.user_id, hold, purse.now)


async def test_no_credit_is_made_or_lost_in_any_history(database):
    for seed in range(8):
        purse = Purse(database, f"user-{seed}")
        assert await play(purse, seed, end_as_usual, [None]) == sum(await purse.balance_and_held()), seed
    await assert_wallets_add_up(database)


async def test_the_schema_s_short_cut_ends_a_hold_just_as_the_general_code_does(database):
    async def books(user_id):
        entries = await database.fetch(
            """SELECT kind, credits, balance_after, spent_after, description, feature, hold_id IS NULL, ARRAY(
                      SELECT (split_part(source_id, '/', 2), moved)::text
                      FROM unnest(moved_lot_ids, moved_credits) AS move (id, moved) JOIN lots USING (id)
                      ORDER BY id)
               FROM ledger_entries WHERE user_id = $1 ORDER BY id""",
            user_id,
        )
        usage = "SELECT day, feature, credits FROM feature_usage WHERE user_id = $1 ORDER BY day"
        return [tuple(row) for row in (*entries, *await database.fetch(usage, user_id))]

    for seed in range(8):
        await play(Purse(database, f"short-{seed}"), seed, end_as_usual, [None, 1, 3])
        await play(Purse(database, f"general-{seed}"), seed, end_in_python, [None, 1, 3])
        assert await books(f"short-{seed}") == await books(f"general-{seed}"), seed
    await assert_wallets_add_up(database)


async def test_the_previous_release_s_spend_works_and_fails_rather_than_skip_an_expired_hold(purse, database):
    await purse.earn("a", 100)
    await purse.hold(10, days=1)
    call = "SELECT outcome, new_balance FROM wallet_spend('user-1', $1, $2, '', false, $3)"
    assert tuple(await database.fetchrow(call, 91, "a", START)) == ("too_few", 90)
    assert (await database.fetchrow(call, 5, "a", START))["new_balance"] == 85
    with pytest.raises(Exception, match="holds that have expired"):
        await database.fetchrow(call, 5, "b", START + timedelta(1))
