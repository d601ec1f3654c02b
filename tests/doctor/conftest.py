import pytest

from paidup.devtools.demo.replica import environment_for
from paidup.doctor.service import examine
from paidup.infra.clock import Clock
from tests.support.client import TOKEN


@pytest.fixture
def providers_only(sandbox, control):
    """Both providers' settings, and no database or Redis: most tests need neither."""
    return environment_for(sandbox, "", "", TOKEN)


@pytest.fixture
def doctor(providers_only, monkeypatch):
    """Examines in this process. Upper-case arguments are variables; the results come by name."""

    async def run(clock=None, seconds=5, probe=False, **variables):
        with monkeypatch.context() as patch:
            for name, value in (providers_only | {f"PAIDUP_{n}": v for n, v in variables.items()}).items():
                patch.setenv(name, value)
            run.last = await examine(clock or Clock(), with_probe=probe, seconds=seconds)
        return {result.name: result for result in (run.last.probe if probe else run.last.checks)}

    return run
