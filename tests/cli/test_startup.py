"""What the command imports, and how it works in the production image, which has no devtools."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import paidup
from paidup.cli.main import COMMANDS, DEVTOOLS_COMMANDS

HEAVY = {"aiohttp", "asyncpg", "google", "grpc", "jinja2", "openpyxl", "opentelemetry", "pydantic", "redis"}
HELP_OF_EACH = """
import sys
from typer.testing import CliRunner
from paidup.cli.main import commands
import paidup.serving
print(*(name for name in sys.argv[1:] if CliRunner().invoke(commands, [name, "--help"]).exit_code == 0))
"""


def python(*arguments, **options):
    return subprocess.run([sys.executable, *arguments], capture_output=True, text=True, **options)


@pytest.fixture(scope="module")
def without_devtools(tmp_path_factory):
    folder = tmp_path_factory.mktemp("production")
    shutil.copytree(
        Path(paidup.__file__).parent, folder / "paidup", ignore=shutil.ignore_patterns("devtools")
    )
    return os.environ | {"PYTHONPATH": str(folder)}


def test_help_imports_nothing_heavy():
    result = python("-X", "importtime", "-m", "paidup", "--help")
    imported = {line.rpartition("|")[2].strip() for line in result.stderr.splitlines()}
    assert (result.returncode, "paidup.cli.main" in imported, "<bool>" in result.stdout) == (0, True, False)
    assert imported & (HEAVY | {"paidup.app", "paidup.devtools"}) == set()
    assert [name for name in COMMANDS if name not in result.stdout] == []


def test_production_commands_load_without_devtools(without_devtools):
    result = python("-c", HELP_OF_EACH, *COMMANDS, env=without_devtools)
    assert result.stdout.split() == [it for it in COMMANDS if it not in DEVTOOLS_COMMANDS], result.stderr


@pytest.mark.parametrize("command", ["demo", "sandbox", "serve --local"])
def test_commands_that_need_devtools_say_so(without_devtools, command):
    result = python("-m", "paidup", *command.split(), env=without_devtools)
    assert result.returncode == 2
    assert result.stderr.startswith(f"paidup: `paidup {command}` needs the development tools")
