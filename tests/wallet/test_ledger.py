import random
from datetime import timedelta

import asyncpg
import pytest

from paidup.reports import lots
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from paidup.wallet import transfers
from paidup.wallet.errors import TooFewCredits
from paidup.wallet.reversals import reverse_spend
from tests.support.books import assert_wallets_add_up
from tests.support.wallets import Purse


@pytest.fixture
async def purse(database):
    yield Purse(database)
    await assert_wallets_add_up(database)


async def test_a_spend_draws_on_the_earliest_expiry_and_then_the_oldest_lot(purse):
    for source, days in (("old", None), ("new", None), ("later", 20), ("sooner", 10)):
        await purse.earn(source, 10, days)
    await purse.spend(15)
    assert await purse.remainders() == {"later": 5, "old": 10, "new": 10}
    await purse.spend(10)
    assert await purse.remainders() == {"old": 5, "new": 10}


async def test_a_clawback_takes_its_own_lot_then_others_and_undoing_it_refills_them(purse):
    await purse.earn("a", 100)
    await purse.earn("b", 30)
    await purse.spend(60)
    await purse.earn("a", 0)
    assert (await purse.balance(), await purse.remainders()) == (-30, {})
    await purse.earn("a", 100)
    assert (await purse.balance(), await purse.remainders()) == (70, {"a": 40, "b": 30})


async def test_undoing_a_clawback_does_not_refill_a_lot_that_has_been_refunded_since(purse):
    await purse.earn("a", 100, 5)
    await purse.earn("expiring", 100, 10)
    await purse.earn("lasting", 100)
    await purse.spend(100)
    await purse.earn("a", 0, 5)
    await purse.earn("expiring", 10, 10)
    await purse.earn("a", 100, 5)
    assert await purse.remainders() == {"expiring": 10, "lasting": 100}
    await purse.earn("expiring", 100, 10)
    assert await purse.remainders() == {"expiring": 100, "lasting": 100}


@pytest.mark.parametrize("lenders", [1, 4])
async def test_a_reversed_spend_goes_past_lots_that_were_refunded_in_turn(purse, lenders):
    """Each refund took the next lot's credits. Once the spend is reversed, nothing was used."""
    refunded = [f"expiring-{number}" for number in range(1 + lenders)]
    for source in refunded:
        await purse.earn(source, 100, 5)
    await purse.earn("lasting", 100)
    spent = await purse.spend(100)
    for source in refunded:
        await purse.earn(source, 0, 5)
    purse.now += timedelta(6)
    await reverse_spend(purse.database, purse.user_id, spent.entry_id, None, "", purse.now)
    assert (await purse.balance(), await purse.remainders()) == (100, {"lasting": 100})


async def test_a_grant_pays_debt_first(purse):
    await purse.earn("a", 100)
    await purse.spend(50)
    await purse.earn("a", 0)
    await purse.earn("b", 80)
    assert await purse.remainders() == {"b": 30}
    await purse.earn("a", 100)
    assert await purse.balance() == 130


@pytest.mark.parametrize(
    ("bought", "days_later", "remainders"),
    [
        ({"lasting": (100, None)}, 1, {"plan": 40, "lasting": 100}),
        ({"lasting": (100, None)}, 40, {"lasting": 100}),
        ({"small": (25, None)}, 40, {"small": 25}),
        ({"first": (25, None), "second": (100, 60)}, 40, {"first": 25, "second": 100}),
        # Its owner could not use these while they lasted, so they get the longer life of the two.
        ({"brief": (100, 2)}, 5, {"plan": 100}),
        ({"brief": (25, 2), "lasting": (100, None)}, 5, {"plan": 65, "lasting": 100}),
    ],
)
async def test_what_was_bought_during_a_dispute_does_not_expire_with_the_disputed_plan(
    purse, bought, days_later, remainders
):
    began = purse.now
    await purse.earn("plan", 100, 30)
    await purse.spend(60)
    await purse.earn("plan", 0, 30)
    for source, (credits, days) in bought.items():
        await purse.earn(source, credits, days)
    purse.now += timedelta(days_later)
    await purse.earn("plan", 100, 30 - (purse.now - began).days)
    assert (await purse.balance(), await purse.remainders()) == (sum(remainders.values()), remainders)


@pytest.mark.parametrize("plans", [{"a": [10, 120]}, {"a": [60], "b": [60]}], ids=["in parts", "two plans"])
async def test_a_lot_gets_back_no_more_than_the_debt_that_it_paid(purse, plans):
    for source, steps in plans.items():
        await purse.earn(source, steps[-1], 30)
    await purse.spend(120)
    for source in plans:
        await purse.earn(source, 0, 30)
    await purse.earn("brief", 80, 20)
    await purse.earn("lasting", 100)
    await purse.spend(60)
    for source, steps in plans.items():
        for credits in steps:
            await purse.earn(source, credits, 30)
    assert (await purse.balance(), (await purse.remainders())["lasting"]) == (120, 40)


async def test_a_lot_that_paid_an_earlier_debt_gets_nothing_back(purse):
    await purse.earn("plan", 100, 30)
    await purse.spend(200, allow_debt=True)
    await purse.earn("lasting", 100)
    await purse.earn("plan", 0, 30)
    await purse.earn("brief", 100, 20)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 100}


async def merge_into(purse, user_id):
    async with purse.database.transaction() as transaction:
        await wallets.lock_each(transaction, [purse.user_id, user_id])
        await transfers.transfer(transaction, purse.user_id, user_id, purse.now)
    purse.user_id = user_id


async def dispute_a_plan(purse):
    """It leaves a debt of 60."""
    await purse.earn("plan", 100, 30)
    await purse.spend(60)
    await purse.earn("plan", 0, 30)


@pytest.mark.parametrize("survivors", ["b", "bc"])
async def test_a_lot_that_paid_debt_before_a_merge_gets_it_back(purse, survivors):
    await dispute_a_plan(purse)
    await purse.earn("lasting", 100)
    for survivor in survivors:
        await merge_into(purse, survivor)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 40, "lasting": 100}


@pytest.mark.parametrize("debtor_survives", [False, True])
async def test_a_lot_that_paid_debt_in_a_merge_gets_it_back(purse, debtor_survives):
    other = Purse(purse.database, "other")
    await dispute_a_plan(purse)
    await other.earn("lasting", 100)
    await (merge_into(other, purse.user_id) if debtor_survives else merge_into(purse, other.user_id))
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 40, "lasting": 100}


async def test_a_lot_that_paid_a_later_debt_gets_nothing_back(purse):
    await dispute_a_plan(purse)
    await purse.earn("brief", 60, 20)
    await purse.spend(100, allow_debt=True)
    await purse.earn("lasting", 100)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 100}


async def test_a_lot_that_paid_debt_gets_it_back_although_another_dispute_came_between(purse):
    await dispute_a_plan(purse)
    await purse.earn("lasting", 100)
    await purse.earn("brief", 40, 10)
    await purse.spend(40)
    for credits in (0, 40):
        await purse.earn("brief", credits, 10)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 40, "lasting": 100}


@pytest.mark.parametrize("days", [None, 10])
async def test_if_the_lot_that_paid_debt_was_refunded_the_one_that_paid_for_it_gets_it_back(purse, days):
    await dispute_a_plan(purse)
    for credits in (100, 0):
        await purse.earn("refunded", credits, days)
    await purse.earn("lasting", 100, 60)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 40, "lasting": 100}


@pytest.mark.parametrize("was_held", [False, True])
async def test_credits_that_came_back_and_paid_debt_get_it_back(purse, was_held):
    await purse.earn("lasting", 100)
    taken = await (purse.hold if was_held else purse.spend)(100)
    await dispute_a_plan(purse)
    if was_held:
        await purse.release(taken)
    else:
        await reverse_spend(purse.database, purse.user_id, taken.entry_id, None, "", purse.now)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"plan": 40, "lasting": 100}


async def test_a_reversed_spend_that_only_paid_debt_gets_it_back(purse):
    spent = await purse.spend(60, allow_debt=True)
    await purse.earn("lasting", 60)
    await dispute_a_plan(purse)
    await reverse_spend(purse.database, purse.user_id, spent.entry_id, None, "", purse.now)
    await purse.earn("plan", 100, 30)
    purse.now += timedelta(31)
    assert await purse.balance() == 60


async def test_a_debt_that_an_earlier_release_left_does_not_take_the_payer_of_a_new_one(purse):
    for source in ("plan", "refunded"):
        await purse.earn(source, 100, 30)
    await purse.spend(200)
    await purse.earn("refunded", 0, 30)
    await purse.earn("paid for it", 100)
    await purse.database.execute("""UPDATE lots SET takings = '[{"credits": 100}]' WHERE takings <> '[]'""")
    await purse.earn("plan", 0, 30)
    await purse.earn("lasting", 100)
    await purse.earn("plan", 100, 30)
    assert await purse.remainders() == {"lasting": 100}


async def test_to_an_earlier_release_debt_that_is_paid_is_still_debt(purse):
    """It would refill a lot that `lot_id` named, even an expired one."""
    await dispute_a_plan(purse)
    await purse.earn("brief", 60, 2)
    debt = "SELECT takings -> 1 ->> 'credits', takings -> 1 ->> 'lot_id' FROM lots WHERE takings <> '[]'"
    assert tuple(await purse.database.fetchrow(debt)) == ("60", None)


@pytest.mark.parametrize(
    ("is_won", "words"), [(False, "60 paid off a debt, 30 spent; 10"), (True, "30 spent; 70")]
)
async def test_a_lot_shows_as_having_paid_debt_only_until_it_gets_that_back(purse, is_won, words):
    await dispute_a_plan(purse)
    await purse.earn("lasting", 100)
    await purse.spend(30)
    if is_won:
        await purse.earn("plan", 100, 30)
    listed = (await lots.spendable(purse.database, purse.user_id, purse.now)).lots[-1]
    assert listed.usage.words == f"100 credits were granted. Since then: {words} left."


async def test_expired_credits_cannot_be_spent_and_are_not_taken_back_again(purse):
    await purse.earn("expiring", 100, expires_in_days=1)
    await purse.earn("lasting", 50)
    await purse.spend(30)
    purse.now += timedelta(1)
    assert await purse.balance() == 50
    with pytest.raises(TooFewCredits):
        await purse.spend(51)
    await purse.earn("expiring", 0)
    assert await purse.balance() == 20
    await purse.earn("expiring", 100)
    assert await purse.balance() == 50


@pytest.mark.parametrize(
    "statement",
    ["UPDATE ledger_entries SET credits = 1", "DELETE FROM ledger_entries", "TRUNCATE ledger_entries"],
)
async def test_the_ledger_is_append_only(purse, statement):
    await purse.earn("a", 100)
    with pytest.raises(asyncpg.RaiseError, match="append-only"):
        await purse.database.execute(statement)


async def random_step(chance, purse, earned, spends, days):
    """Returns the goodwill that it gave."""
    action, credits = (
        chance.choice(["earn", "earn", "spend", "spend", "reverse", "give"]),
        chance.randrange(1, 80),
    )
    database, user_id, now = purse.database, purse.user_id, purse.now
    if action == "earn":
        source = chance.choice("abcd")
        earned[source] = chance.choice([0, 100, chance.randrange(-20, 100)])
        await purse.earn(source, earned[source], days)
    elif action == "give":
        await wallet.grant(database, user_id, credits, str(now), "why", days and now + timedelta(days), now)
        return credits
    elif action == "reverse" and spends:
        entry_id = chance.choice(list(spends))
        await reverse_spend(database, user_id, entry_id, None, "", now)
        spends[entry_id] = 0
    elif (allow_debt := chance.random() < 0.3) or credits <= await purse.balance():
        spends[(await purse.spend(credits, allow_debt=allow_debt)).entry_id] = credits
    else:
        with pytest.raises(TooFewCredits):
            await purse.spend(credits)
    return 0


@pytest.mark.parametrize("expiring", [False, True])
async def test_the_wallet_adds_up_after_any_history(database, expiring):
    for seed in range(15):
        chance, purse, earned, spends, given = random.Random(seed), Purse(database, f"user-{seed}"), {}, {}, 0
        for _ in range(40):
            purse.now += timedelta(hours=chance.randrange(1, 30))
            given += await random_step(
                chance, purse, earned, spends, chance.choice([None, 2, 5]) if expiring else None
            )
            await assert_wallets_add_up(database)
        without_expiry = sum(earned.values()) + given - sum(spends.values())
        assert (
            await purse.balance() <= without_expiry if expiring else await purse.balance() == without_expiry
        ), seed
