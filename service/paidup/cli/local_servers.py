"""Runs the servers of `paidup serve --local`, and lets the other commands use the same data."""

import atexit
import fcntl
import hashlib
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from paidup.cli.exits import plain_errors, require_devtools
from paidup.infra.errors import PaidupError

DATA_DIR = "PAIDUP_LOCAL_DATA_DIR"
# In the data folder. It counts only while it is locked, so one left by a crash is ignored.
_URLS = "urls.json"


@contextmanager
def serving(data_dir: Path | None) -> Iterator[Path]:
    """Run PostgreSQL and Redis, tell this process and other commands their URLs, and yield the folder."""
    from paidup.devtools.servers import folders

    data_dir = Path(data_dir or os.environ.get(DATA_DIR) or folders.default_data_dir()).resolve()
    with _started(data_dir) as urls:
        _remember(data_dir)
        folders.write_private(data_dir / _URLS, json.dumps(urls))
        with (data_dir / _URLS).open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield data_dir


@plain_errors()
def use_unless_configured() -> None:
    """Without a database URL, use the data of a running `serve --local`, or of a stopped one that is named.

    An empty URL, or one for Redis alone, shows that other servers were meant.
    """
    if {name.upper().removeprefix("PAIDUP_") for name in os.environ} & {"DATABASE_URL", "REDIS_URL"}:
        return
    if (data_dir := _only_data_dir()) is None:
        return
    notice = f"paidup: DATABASE_URL is not set, so this uses the local data in {data_dir}"
    with suppress(OSError), (data_dir / _URLS).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            print(notice, file=sys.stderr)
            return os.environ.update(json.load(file))
    if not os.environ.get(DATA_DIR):  # It may be a forgotten trial's.
        raise PaidupError(
            f"DATABASE_URL is not set. To use the data of `paidup serve --local`, set {DATA_DIR}={data_dir}"
        )
    print(notice, file=sys.stderr)
    require_devtools("serve --local")
    stack = ExitStack()
    atexit.register(stack.close)
    stack.enter_context(_started(data_dir))


@contextmanager
def _started(data_dir: Path) -> Iterator[dict[str, str]]:
    # Imported here, because every command imports this module and the production image has no devtools.
    from paidup.devtools.servers.errors import ServerError
    from paidup.devtools.servers.local import LocalServers

    with plain_errors(ServerError), LocalServers(data_dir) as servers:
        urls = {"PAIDUP_DATABASE_URL": servers.database_url, "PAIDUP_REDIS_URL": servers.redis_url}
        os.environ.update(urls)
        yield urls


def _only_data_dir() -> Path | None:
    if named := os.environ.get(DATA_DIR):
        if not _has_data(Path(named)):
            raise PaidupError(f"{DATA_DIR} names {named}, where `paidup serve --local` has kept no data.")
        return Path(named).resolve()
    found = []
    with suppress(OSError, RuntimeError):  # An account may have no home.
        found = sorted(link.resolve() for link in _links().iterdir() if _has_data(link))
    if len(found) > 1:
        choices = "".join(f"\n  {DATA_DIR}={folder}" for folder in found)
        raise PaidupError(
            f"`paidup serve --local` has data in several folders. Set DATABASE_URL, or one of:{choices}"
        )
    return found[0] if found else None


def _remember(data_dir: Path) -> None:
    try:
        _links().mkdir(parents=True, exist_ok=True)
        with suppress(FileExistsError):
            (_links() / hashlib.sha256(bytes(data_dir)).hexdigest()[:16]).symlink_to(data_dir)
    except (OSError, RuntimeError) as error:
        print(f"paidup: for other commands, set {DATA_DIR}={data_dir} ({error})", file=sys.stderr)


def _links() -> Path:
    """Return the folder that holds a link to each data folder that `serve --local` has used."""
    return Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "paidup/data-dirs"


def _has_data(data_dir: Path) -> bool:
    return os.access(data_dir / "postgres", os.F_OK)
