import sys
from contextlib import nullcontext
from types import SimpleNamespace

import pytest

from tests.simulation.auditing.report import Complaint, Report
from tests.simulation.simulating import __main__ as command
from tests.simulation.simulating.results import Result, Results


def test_a_result_counts_only_for_the_same_code_and_size(tmp_path):
    (tmp_path / "service").mkdir()
    (source := tmp_path / "service" / "saga.py").write_text("one")
    Results(tmp_path / "kept", 100, tmp_path).keep(2, Result(payments=104, lost=1))
    assert Results(tmp_path / "kept", 100, tmp_path).of(range(5)) == {2: Result(payments=104, lost=1)}
    assert Results(tmp_path / "kept", 200, tmp_path).of(range(5)) == {}
    source.write_text("two")
    assert Results(tmp_path / "kept", 100, tmp_path).of(range(5)) == {}
    assert Results(tmp_path / "kept", 100, tmp_path).count_left_out() == 1


@pytest.fixture
def run(monkeypatch, tmp_path, capsys):
    """The command, with seeds that take a minute each. The first crashes, and the second has complaints."""
    ran = []

    async def simulate(servers, seed, payments, history):
        ran.append(seed)
        if seed == 1:
            raise RuntimeError("it broke")
        kinds = ["lost", "charged_twice", "wrong_charge", "wrong_price", "wrong_event"] if seed == 2 else []
        report = Report([Complaint(kind, None, "", "") for kind in kinds], payments, payments - 1, 1)
        return Result.of(report), "its story" if kinds else ""

    def run(minutes):
        options = f"simulate --seeds 4 --payments 10 --minutes {minutes} --results".split()
        monkeypatch.setattr(sys, "argv", [*options, str(tmp_path)])
        return command.main(), list(ran), capsys.readouterr().out.splitlines()[-1]

    monkeypatch.setattr(command, "simulate", simulate)
    monkeypatch.setattr(command, "own_servers", lambda *_: nullcontext())
    monkeypatch.setattr(command, "forget_own_variables", lambda: None)
    monkeypatch.setattr(command, "time", SimpleNamespace(monotonic=lambda: 60 * len(ran)))
    return run


def test_a_long_run_passes_failed_seeds_stops_on_time_and_resumes(run, tmp_path):
    faults = "1 lost, 1 doubled, 2 wrongly charged, 5 complaints; 2 seeds failed 1 2"
    assert run(minutes=2.5) == (True, [1, 2, 3], f"20 payments, 18 recorded, {faults}")
    assert run(minutes=0) == (True, [1, 2, 3], f"20 payments, 18 recorded, {faults}")
    assert run(minutes=60) == (True, [1, 2, 3, 4], f"30 payments, 27 recorded, {faults}")
    crash, story = (it.read_text() for it in sorted(tmp_path.rglob("*.txt")))
    assert ("it broke" in crash, story) == (True, "its story")
