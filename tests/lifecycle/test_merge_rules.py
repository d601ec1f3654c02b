"""Telling a merge from a move, and moving a wallet's credits, as tables."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paidup.customers.merges import Cause, Departure, Emptied, Evidence, Merged, Sighting, Undecided, judge
from paidup.wallet.model import Lot, Wallet

PLAN_GONE, PLAN_STAYED = Sighting("b", "plan", 1), Sighting("a", "plan", 1)
TOP_UP_GONE, TOP_UP_STAYED, TOP_UP_DELETED = (Sighting(owner, None, 1) for owner in ("b", "a", None))
SILENT, ANNOUNCED = ({"plan": Departure(5, 10, cause)} for cause in (Cause.UNKNOWN, Cause.MOVE))
YOUNG, DELETED = {"is_settled": False}, {"is_deleted": True}


@pytest.mark.parametrize(
    ("sightings", "departures", "more", "verdict"),
    [
        ([PLAN_STAYED, TOP_UP_STAYED], {}, {}, None),
        ([TOP_UP_DELETED], {}, DELETED, None),
        ([TOP_UP_GONE], {}, YOUNG, Merged("b")),
        ([TOP_UP_GONE, PLAN_STAYED], {}, YOUNG, Merged("b")),  # Chargebee is half way through.
        ([Sighting("c", None, 1), PLAN_GONE], ANNOUNCED, {}, Merged("c")),
        ([Sighting("b", "plan", 1, is_due=True)], ANNOUNCED, YOUNG, Merged("b")),
        ([PLAN_GONE], SILENT, {}, Merged("b")),
        ([PLAN_GONE], SILENT, YOUNG, Undecided()),
        ([PLAN_GONE], SILENT, YOUNG | DELETED, Merged("b")),
        ([PLAN_GONE], SILENT, YOUNG | {"merged_before": ("b", 20)}, Merged("b")),
        ([PLAN_GONE], ANNOUNCED, {}, Emptied("b")),
        ([PLAN_GONE], ANNOUNCED, {"merged_before": ("c", 20)}, None),  # The merge emptied it.
        ([PLAN_GONE], ANNOUNCED, {"merged_before": ("c", 3)}, Emptied("b")),  # The id was used again.
        ([PLAN_GONE, TOP_UP_STAYED], SILENT, {}, None),
        ([PLAN_GONE, TOP_UP_STAYED], ANNOUNCED, YOUNG, None),
        ([PLAN_GONE, Sighting("a", None, 11)], SILENT, {}, Merged("b")),  # Bought after the merge.
        ([PLAN_GONE, Sighting("c", "other", 1)], SILENT, {}, None),
        ([PLAN_GONE, Sighting("c", "other", 1)], ANNOUNCED, {}, Merged("c")),
        ([PLAN_GONE, TOP_UP_DELETED], ANNOUNCED, DELETED, None),
        ([PLAN_GONE, TOP_UP_DELETED], SILENT, YOUNG | DELETED, Undecided()),
        ([PLAN_GONE, TOP_UP_DELETED], SILENT, DELETED, Merged("b")),
    ],
)
def test_the_verdict(sightings, departures, more, verdict):
    assert judge(Evidence("a", sightings, departures, **more)) == verdict


_HOLDINGS = st.one_of(st.integers(-500, 0), st.lists(st.integers(1, 200), max_size=4))


def wallet_of(holding, first_id):
    if isinstance(holding, int):
        return Wallet(holding, [])
    return Wallet(sum(holding), [Lot(first_id + n, remaining=left) for n, left in enumerate(holding)])


@given(_HOLDINGS, _HOLDINGS)
def test_a_transfer_makes_and_loses_nothing(of_old, of_new):
    old, new = wallet_of(of_old, 1), wallet_of(of_new, 10)
    total, debt = old.balance + new.balance, max(0, -old.balance)
    remainders = {lot.id: lot.remaining for lot in old.lots.values()}
    old.transfer_out()
    new.lots |= old.lots
    new.transfer_in(remainders, debt)
    assert (old.balance, new.balance) == (0, total)
    assert sum(lot.remaining for lot in new.lots.values()) == max(0, total)
    assert sum(entry.credits for entry in old.entries + new.entries) == 0
