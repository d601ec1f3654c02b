"""`scripts/remove-guards` is too slow for the suite, but must not fall behind the source unnoticed."""

from importlib import import_module

import asyncpg
import pytest

from paidup.wallet import repository as wallets
from tests.simulation.guards.checks import judge
from tests.simulation.guards.guards import GUARDS, Guard, remove
from tests.simulation.guards.removals import REMOVALS, Removal


@pytest.mark.parametrize("removal", REMOVALS, ids=lambda removal: "+".join(removal.guards))
async def test_each_removal_still_applies_and_its_check_exists(removal, monkeypatch, database_url):
    for name in removal.guards:
        await remove(GUARDS[name], monkeypatch, database_url)
    path, name = removal.check.partition("[")[0].split("::")
    assert callable(getattr(import_module(path.removesuffix(".py").replace("/", ".")), name))


def test_each_guard_has_a_removal_that_is_caught():
    assert {name for removal in REMOVALS if removal.complaint for name in removal.guards} == set(GUARDS)


async def test_a_guard_that_no_longer_exists_is_an_error(monkeypatch, database_url):
    with pytest.raises(asyncpg.UndefinedObjectError):
        await remove(Guard(statements=("DROP INDEX renamed",)), monkeypatch, database_url)
    with pytest.raises(AttributeError):
        await remove(Guard(patches=((wallets, "renamed", None),)), monkeypatch, database_url)


@pytest.mark.parametrize(
    ("complaint", "failures", "is_right"),
    [
        ("^lost", ["1 complaint:\nlost: invoice 1"], True),
        ("^lost", ["NameError: lost"], False),
        ("^lost", [], False),
        (None, [], True),
        (None, ["lost: invoice 1"], False),
    ],
)
def test_only_the_expected_complaint_counts_as_caught(complaint, failures, is_right):
    assert judge(Removal(("grant-key",), "a check", complaint), failures)[0] is is_right
