"""Finds the servers' programs: installed ones first, else conda-forge's, fetched once."""

import importlib.util
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path

from paidup.devtools.servers.errors import ServerError
from paidup.devtools.servers.folders import as_server_account, cache_dir, locked, own_folder
from paidup.devtools.servers.processes import failure, spawn, stop

OLDEST_POSTGRES = 15
FETCHED_POSTGRES = 17

# Debian, Red Hat and Homebrew keep the server's programs off PATH.
POSTGRES_FOLDERS = (
    "usr/lib/postgresql/*/bin",
    "usr/pgsql-*/bin",
    "opt/homebrew/opt/postgresql@*/bin",
    "usr/local/opt/postgresql@*/bin",
)
_FETCH_SECONDS = 600


def find_postgres(major: int | None = None) -> Path:
    """Return the folder with `initdb` and `postgres`, of exactly version `major` if given."""
    installed = dict(_installed_postgres())
    wanted = major or max(
        (found for found in installed if found >= OLDEST_POSTGRES), default=FETCHED_POSTGRES
    )
    return installed.get(wanted) or _fetch(f"PostgreSQL {wanted}", f"postgresql {wanted}.*")


def find_redis() -> Path:
    installed = shutil.which("valkey-server") or shutil.which("redis-server")
    return Path(installed) if installed else _fetch("Valkey", "valkey-server") / "valkey-server"


def _installed_postgres() -> Iterator[tuple[int, Path]]:
    folders = [folder for pattern in POSTGRES_FOLDERS for folder in Path("/").glob(pattern)]
    if on_path := shutil.which("initdb"):
        folders.append(Path(on_path).resolve().parent)
    for folder in folders:
        try:
            # Run as the server's account, which rules out a copy inside root's home.
            answer = subprocess.check_output(
                [folder / "postgres", "--version"], stderr=subprocess.DEVNULL, **as_server_account()
            )
        except (OSError, subprocess.CalledProcessError):
            continue
        if version := re.search(rb"\(PostgreSQL\) (\d+)", answer):
            yield int(version[1]), folder


def _fetch(name: str, spec: str) -> Path:
    """Return the `bin` folder of a conda-forge package, which is installed on first use."""
    cache = own_folder(cache_dir())
    prefix = cache / name.lower().replace(" ", "-")
    # Packages embed their own path and cannot be renamed into place, so a marker says that one is whole.
    complete = prefix / ".complete"
    if complete.exists():
        return prefix / "bin"
    if importlib.util.find_spec("rattler") is None:
        raise ServerError(
            f"{name} is not installed. Install it, or install paidup with its extra `demo`, which fetches it."
        )
    busy = f"Another process has been installing {name} into {cache} for too long."
    with locked(prefix.with_suffix(".lock"), wait_seconds=_FETCH_SECONDS, busy=busy) as lock:
        if not complete.exists():
            print(f"Fetching {name} from conda-forge into {prefix} (once)", file=sys.stderr, flush=True)
            install(name, spec, prefix, lock)
            complete.touch()
    return prefix / "bin"


def install(name: str, spec: str, prefix: Path, lock: int) -> None:
    shutil.rmtree(prefix, ignore_errors=True)  # What an interrupted install left.
    downloads = prefix / ".downloads"
    log = prefix.with_suffix(".log")
    log.unlink(missing_ok=True)
    installer = spawn(
        [sys.executable, "-P", "-m", "paidup.devtools.servers.conda_forge", spec, prefix, downloads],
        log=log,
        umask=0o022,  # `nobody` must be able to read what root installs.
        pass_fds=[lock],
    )
    try:
        if installer.wait(_FETCH_SECONDS) != os.EX_OK:
            raise failure(f"{name} is not installed, and fetching it from conda-forge failed", log)
    except subprocess.TimeoutExpired:
        raise ServerError(f"Fetching {name} from conda-forge took over {_FETCH_SECONDS} seconds.") from None
    finally:
        stop(installer)
    shutil.rmtree(downloads)
