"""A won dispute leaves the customer as well off as one who never had it, whatever they bought meanwhile."""

import random
from datetime import timedelta

import pytest

from paidup.wallet.model import Lot, Wallet, spending_order
from tests.support.wallets import START

PLAN, PLAN_DAYS = 1, 30


def earn(wallet, lot_id, credits, days):
    lot = wallet.lots.setdefault(lot_id, Lot(lot_id, days and START + timedelta(days)))
    wallet.settle(lot, credits)


def spend(wallet, credits):
    wallet.balance -= credits
    for lot in sorted(wallet.lots.values(), key=spending_order):
        drawn = min(credits, lot.remaining)
        lot.remaining -= drawn
        credits -= drawn


def left_after(seed, lives, changes, *, is_disputed):
    """Buy a plan, spend of it, and buy and refund top-ups. Returns what is left on each of several days.

    `changes` is how likely the disputed amount is to change between two top-ups.
    """
    chance, wallet = random.Random(seed), Wallet(0, [])
    earn(wallet, PLAN, 100, PLAN_DAYS)
    spend(wallet, chance.randrange(101))
    for step in range(chance.randrange(2, 12)):
        kept = chance.choice([0, 0, 50]) if step == 0 or chance.random() < changes else None
        if is_disputed and kept is not None:
            earn(wallet, PLAN, kept, PLAN_DAYS)
        earn(wallet, chance.randrange(2, 6), chance.choice([0, 20, 50, 100]), chance.choice(lives))
    earn(wallet, PLAN, 100, PLAN_DAYS)
    return [
        sum(it.remaining for it in wallet.lots.values() if not it.expires_at or it.expires_at > day)
        for day in (START + timedelta(days) for days in (0, 10, 20, 30, 40, 60))
    ]


@pytest.mark.parametrize("days", [None, 40])
def test_top_ups_that_outlast_the_plan_end_just_as_without_the_dispute(days):
    for seed in range(1000):
        disputed, never = (left_after(seed, [days], 0.2, is_disputed=it) for it in (True, False))
        assert disputed == never, seed


@pytest.mark.parametrize(("lives", "changes"), [([None, 40, 60], 0.2), ([None, 10, 20, 40, 60], 0)])
def test_no_credit_expires_sooner_than_without_the_dispute(lives, changes):
    for seed in range(1000):
        disputed, never = (left_after(seed, lives, changes, is_disputed=it) for it in (True, False))
        assert disputed[0] == never[0], seed
        assert all(one >= other for one, other in zip(disputed, never, strict=True)), seed
