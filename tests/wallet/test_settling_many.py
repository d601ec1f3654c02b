"""Granting to many wallets at once leaves each exactly as settling it alone would."""

from datetime import timedelta

import pytest

from paidup.events import outbox
from paidup.wallet import earnings
from paidup.wallet import repository as wallets
from paidup.wallet.errors import Overflow
from paidup.wallet.repository import Earning
from tests.support.wallets import START, Purse

DAY = timedelta(days=1)
NOW = START + 2 * DAY
# What the lot "old" is given, for how many days, what is spent and held, and what it then keeps.
PASTS = {
    "new": None,
    "in credit": (50, 30, 10, 5, 50),
    "in a small debt": (50, None, 30, 0, 0),
    "in a large debt": (500, None, 500, 0, 0),
    "with an expiry due": (50, 1, 10, 0, 50),
}
EARNINGS = {
    "two grants": {"b": Earning(100, 5, "USD", NOW + DAY, "pay", "why"), "a": Earning(20), "c": Earning(0)},
    "expired": {"a": Earning(100, expires_at=NOW)},
    "a correction": {"a": Earning(100, correction="Correction")},
    "a clawback": {"a": Earning(-10), "b": Earning(100)},
}


async def prepare(database, user_id, past):
    if past:
        given, days, spent, held, kept = past
        purse = Purse(database, user_id)
        await purse.earn("old", given, days)
        await purse.spend(spent)
        if held:
            await purse.hold(held)
        await purse.earn("old", kept, days)


async def books_of(database, user_id):
    """Every column, with each lot's place in the wallet instead of its id."""
    lots = await database.fetch("SELECT * FROM lots WHERE user_id = $1 ORDER BY id", user_id)
    places = {lot["id"]: place for place, lot in enumerate(lots)}
    entries = await database.fetch("SELECT * FROM ledger_entries WHERE user_id = $1 ORDER BY id", user_id)
    wallet = await database.fetchrow("SELECT * FROM wallets WHERE user_id = $1", user_id)
    raised = await database.fetch(
        "SELECT type, data ->> 'balance' FROM outbox WHERE user_id = $1 ORDER BY 1, 2", user_id
    )
    own = dict.fromkeys(("id", "user_id", "source_id", "hold_id", "takings"))
    return (
        dict(wallet) | own,
        [dict(lot) | own for lot in lots],
        [
            dict(it)
            | own
            | {"lot_id": places.get(it["lot_id"]), "moved_lot_ids": [*map(places.get, it["moved_lot_ids"])]}
            for it in entries
        ],
        [tuple(row) for row in raised],
    )


@pytest.mark.parametrize("earned", EARNINGS.values(), ids=EARNINGS)
async def test_together_is_the_same_as_alone(database, earned):
    await outbox.go_live(database, START)
    together, alone = ([f"{how} {name}" for name in PASTS] for how in ("together", "alone"))
    for user_id, past in zip(together + alone, 2 * list(PASTS.values()), strict=True):
        await prepare(database, user_id, past)
    wanted = {it: {(it, part): earning for part, earning in earned.items()} for it in together + alone}

    for is_news in (True, False):
        async with database.transaction() as transaction:
            await wallets.lock_each(transaction, together + alone)
            ids, theirs = {it: [it] for it in together}, {it: wanted[it] for it in together}
            held = await earnings.reading_holdings("invoice", ids, NOW).run(transaction)
            assert await earnings.settle_each(transaction, "invoice", ids, held, theirs, NOW) is is_news
            for it in alone:
                assert await wallets.settle(transaction, it, "invoice", [it], wanted[it], NOW) is is_news
        for one, other in zip(together, alone, strict=True):
            assert await books_of(database, one) == await books_of(database, other), one


@pytest.mark.parametrize("held", [0, 100])
async def test_a_grant_that_would_overflow_is_refused_also_if_the_credits_are_held(database, held):
    purse = Purse(database)
    await purse.earn("old", 2**63 - 10)
    if held:
        await purse.hold(held)
    with pytest.raises(Overflow):
        async with database.transaction() as transaction:
            await wallets.lock(transaction, "user-1")
            ids, earned = {"user-1": ["new"]}, {"user-1": {("new", ""): Earning(10)}}
            holdings = await earnings.reading_holdings("invoice", ids, START).run(transaction)
            await earnings.settle_each(transaction, "invoice", ids, holdings, earned, START)
