"""The deployment files, checked as far as is possible without a Docker engine or Railway."""

import asyncio
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import asyncpg
import pytest
import yaml
from yarl import URL

from paidup.devtools.servers.postgres import Postgres
from paidup.infra.settings import ServeSettings, load
from paidup.serving import DRAIN_SECONDS

ROOT = Path(__file__).parents[1]
RAILWAY_JSON = json.loads((ROOT / "railway.json").read_text())
STOP_SECONDS = DRAIN_SECONDS + 5  # Connections are closed after the drain.

Stage = list[tuple[str, str]]


def run(*argv: str | Path, **options) -> subprocess.CompletedProcess[str]:
    return subprocess.run(argv, capture_output=True, text=True, check=False, **options)


def output_of(*argv: str | Path, **options) -> str:
    result = run(*argv, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


def read_stages() -> list[Stage]:
    stages: list[Stage] = []
    text = (ROOT / "Dockerfile").read_text().replace("\\\n", " ")
    for instruction, arguments in re.findall(r"^([A-Z]+) (.*)$", text, re.MULTILINE):
        if instruction == "FROM":
            stages.append([])
        stages[-1].append((instruction, arguments))
    return stages


BUILD, RUNTIME = read_stages()


def copy_into(workdir: Path, arguments: str) -> None:
    *sources, target = arguments.split()
    for source in sources:
        if (ROOT / source).is_dir():
            shutil.copytree(ROOT / source, workdir / target, ignore=shutil.ignore_patterns("__pycache__"))
        else:
            (workdir / target).mkdir(exist_ok=True)
            shutil.copy(ROOT / source, workdir / target)


@pytest.fixture(scope="module")
def image(tmp_path_factory) -> Path:
    """The image's /app, made by the Dockerfile's own COPY and uv steps on this machine's Python."""
    uv = shutil.which("uv") or next(ROOT.glob(".tools/uv-*/uv"), None)
    if uv is None:
        pytest.skip("uv is not installed; scripts/test installs it")
    app = tmp_path_factory.mktemp("app")
    env = os.environ | {"UV_PYTHON": sys.executable, "UV_PROJECT_ENVIRONMENT": str(app / ".venv")}
    for instruction, arguments in BUILD:
        if instruction == "ENV":
            env |= dict(pair.split("=") for pair in arguments.split())
        elif instruction == "COPY":
            copy_into(app, arguments)
        elif instruction == "RUN" and arguments.startswith("uv "):
            output_of(uv, *arguments.split()[1:], cwd=app, env=env)
        elif instruction == "RUN" and arguments.startswith("rm "):
            output_of(*arguments.split(), cwd=app)
    for entry in app.iterdir():  # The second stage takes the environment alone.
        if entry.name != ".venv":
            shutil.rmtree(entry) if entry.is_dir() else entry.unlink()
    for instruction, arguments in RUNTIME:
        if instruction == "COPY" and not arguments.startswith("--from"):
            copy_into(app, arguments)
    return app


def inside(image: Path) -> dict:
    return {"cwd": image, "env": {"PATH": f"{image}/.venv/bin:{os.defpath}"}}


@pytest.fixture(scope="module")
def railway_folder(tmp_path_factory) -> Path:
    """A copy of .railway with Railway's package installed."""
    if not (shutil.which("node") and shutil.which("npm")):
        pytest.skip("Node.js and npm are not installed")
    folder = tmp_path_factory.mktemp("railway")
    shutil.copytree(
        ROOT / ".railway", folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("node_modules")
    )
    output_of("npm", "install", "--ignore-scripts", "--no-audit", "--prefer-offline", cwd=folder)
    return folder


@pytest.fixture(scope="module")
def railway_service(railway_folder) -> dict:
    """The service that railway.ts declares, evaluated by Railway's package."""
    output_of("node_modules/.bin/tsc", "--noEmit", "false", "--outDir", "out", cwd=railway_folder)
    evaluate = """
        import { createRailwayContext, project } from "railway/iac";
        import program from "./out/railway.js";
        console.log(JSON.stringify(await program(createRailwayContext(), project)));
    """
    declared = json.loads(output_of("node", "--input-type=module", "-e", evaluate, cwd=railway_folder))
    return next(resource for resource in declared["resources"] if resource["name"] == "paidup")


def test_the_image_does_not_run_as_root():
    assert dict(RUNTIME)["USER"].split(":")[0] not in ("0", "root")


def test_the_build_context_is_exactly_what_is_copied():
    copied = {
        source
        for instruction, arguments in BUILD + RUNTIME
        if instruction == "COPY" and not arguments.startswith("--from")
        for source in arguments.split()[:-1]
    }
    rules = (ROOT / ".dockerignore").read_text().splitlines()
    assert "*" in rules
    assert {rule[1:] for rule in rules if rule.startswith("!")} == copied


def test_the_image_and_the_scripts_pin_the_same_uv():
    [version] = re.findall(r"^uv_version=(\S+)", (ROOT / "scripts/bootstrap.sh").read_text(), re.MULTILINE)
    assert re.findall(r"uv==(\S+)", (ROOT / "Dockerfile").read_text()) == [version]


def test_the_image_holds_the_migrations_and_no_tools(image):
    [packages] = image.glob(".venv/lib/*/site-packages")
    shipped = {path.name for path in packages.glob("paidup/migrations/*.sql")}
    assert shipped == {path.name for path in ROOT.glob("migrations/*.sql")}
    assert [tool for tool in ("pytest", "mypy", "grpc_tools", "rattler") if (packages / tool).exists()] == []
    assert not (packages / "paidup/devtools").exists()


def test_the_default_command_names_its_missing_settings(image):
    result = run(*json.loads(dict(RUNTIME)["CMD"]), **inside(image))
    assert result.returncode == 2
    assert "PAIDUP_SERVICE_TOKEN" in result.stdout + result.stderr
    assert "Traceback" not in result.stderr


def test_the_recovery_script_works_in_the_image(image):
    assert "apply" in output_of("scripts/wallet-recovery-collect", "--help", **inside(image))


def test_the_pre_deploy_command_migrates_an_empty_database(image):
    [command] = RAILWAY_JSON["deploy"]["preDeployCommand"]
    options = inside(image)
    with Postgres() as postgres:
        options["env"]["DATABASE_URL"] = postgres.url
        output_of(*command.split(), **options)
        assert asyncio.run(count_migrations(postgres.url)) == len(list(ROOT.glob("migrations/*.sql")))


async def count_migrations(url: str) -> int:
    connection = await asyncpg.connect(url)
    try:
        return await connection.fetchval("SELECT count(*) FROM schema_migrations")
    finally:
        await connection.close()


def test_railway_waits_longer_than_the_service_drains():
    assert RAILWAY_JSON["deploy"]["drainingSeconds"] > STOP_SECONDS


def test_railway_ts_fits_railways_types(railway_folder):
    result = run("node_modules/.bin/tsc", "--noEmit", cwd=railway_folder)
    assert result.returncode == 0, result.stdout


def test_both_railway_files_say_the_same(railway_service):
    assert {section: railway_service[section] for section in ("build", "deploy")} == RAILWAY_JSON


def test_railway_ts_declares_every_required_setting(railway_service, monkeypatch):
    examples = {
        "PORT": "8080",
        "DATABASE_URL": "postgresql://localhost/paidup",
        "REDIS_URL": "redis://localhost",
        "PAIDUP_PRIMER_URL": "https://primer.invalid",
    }
    for name in railway_service["variables"]:
        monkeypatch.setenv(name, examples.get(name, "example"))
    settings = load(ServeSettings)
    assert dict(RUNTIME)["EXPOSE"].split() == [str(settings.http_port), str(settings.grpc_port)]


def test_compose_completes_the_documented_variables_and_publishes_only_on_loopback(monkeypatch):
    services = yaml.safe_load((ROOT / "compose.yaml").read_text())["services"]
    required = (ROOT / "docs/deploying.md").read_text().split("## Required variables")[1].split("\n## ")[0]
    given = {
        name: "https://x" if name.endswith("URL") else "x" for name in re.findall(r"`([A-Z_]+)`", required)
    }
    for name, value in (given | services["paidup"]["environment"]).items():
        monkeypatch.setenv(name, re.sub(r"\$\{.*?\}", "secret", value))
    settings = load(ServeSettings)
    assert {URL(settings.database_url).host, URL(settings.redis_url).host} == services["paidup"][
        "depends_on"
    ].keys()
    assert [port for service in services.values() for port in service.get("ports", ())] == [
        f"127.0.0.1:{port}:{port}" for port in (settings.http_port, settings.grpc_port)
    ]
    assert int(services["paidup"]["stop_grace_period"].removesuffix("s")) > STOP_SECONDS


def test_the_image_has_the_consoles_files(image):
    ours = {path.name for path in (ROOT / "service/paidup/console").glob("[st]*/*")}
    assert "console.css" in ours
    assert {path.name for path in image.glob(".venv/lib/*/site-packages/paidup/console/[st]*/*")} == ours
