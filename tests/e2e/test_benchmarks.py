"""The benchmarks still run, and get right answers. Their figures are not judged here."""

import json
import sys
from pathlib import Path

import pytest

from benchmarks import conditions
from benchmarks.figures import WrongResult, alternate, percentile
from tests.support.processes import paidup

ROOT = Path(__file__).parents[2]


@pytest.mark.parametrize(
    "parts",
    [
        ("throughput", "workers", "holds", "memory", "overload"),
        ("ledger", "wallets", "lots", "backlog"),
        ("crediting", "requests", "idling", "poller", "events", "payment", "applying"),
    ],
    ids=["serving", "sizes", "working"],
)
async def test_every_part_runs(parts, monkeypatch):
    monkeypatch.chdir(ROOT)
    status, output, errors = await paidup(
        "--smoke", "--json", *parts, program=[sys.executable, "-m", "benchmarks"]
    )
    assert status == 0, errors
    assert {json.loads(line)["part"] for line in output.splitlines()} == set(parts)


async def test_the_reconciliation_benchmark_runs(monkeypatch):
    monkeypatch.chdir(ROOT)
    sizes = ("--invoices", "10", "--customers", "3", "--gaps", "2")
    status, output, errors = await paidup(*sizes, program=[sys.executable, "-m", "benchmarks.reconcile"])
    assert status == 0, output + errors


def test_a_sender_that_is_flat_out_spoils_the_result():
    conditions.load_had_time_to_spare(0.5, 1)
    with pytest.raises(WrongResult, match="95% of a core"):
        conditions.load_had_time_to_spare(0.95, 1)


async def test_the_sides_take_turns_to_go_first():
    turns = iter(range(6))

    async def side():
        return next(turns)

    assert await alternate(3, side, side) == [[0, 3, 4], [1, 2, 5]]


def test_percentiles_are_by_nearest_rank():
    assert [percentile(range(200, 0, -1), share) for share in (0.5, 0.99)] == [100, 198]
