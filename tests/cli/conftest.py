import asyncio

import pytest
import structlog
from typer.testing import CliRunner

from paidup.cli.main import commands
from paidup.devtools.demo.replica import environment_for
from paidup.infra import logs
from tests.support.client import TOKEN


@pytest.fixture
def variables(sandbox, database_url, redis_url):
    return environment_for(sandbox, database_url, redis_url, TOKEN)


@pytest.fixture
def run(variables, monkeypatch):
    """A command inside this process, in a thread, as it brings its own event loop."""
    # The real set-up would outlive the test, and the default one logs into the output.
    monkeypatch.setattr(logs, "configure", lambda *_: None)
    structlog.configure(logger_factory=structlog.ReturnLoggerFactory())

    async def run(*arguments, env=variables):
        result = await asyncio.to_thread(
            CliRunner().invoke, commands, arguments, env=env, catch_exceptions=False
        )
        return result.exit_code, result.output

    return run
