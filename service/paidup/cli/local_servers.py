"""Starts the servers of `paidup serve --local`, and lets the other commands find them while it runs."""

import fcntl
import json
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from paidup.cli.exits import plain_errors


@contextmanager
def running(data_dir: Path | None) -> Iterator[Path]:
    """Run PostgreSQL and Redis, put their URLs in the environment and in a file, and yield the data folder.

    The file counts only while it is locked, so a file left by a crash is ignored.
    """
    # Imported here, because every command imports this module and the production image has no devtools.
    from paidup.devtools.servers import folders
    from paidup.devtools.servers.errors import ServerError
    from paidup.devtools.servers.local import LocalServers

    data_dir, path = data_dir or folders.default_data_dir(), urls_file()
    with plain_errors(ServerError), LocalServers(data_dir) as servers:
        urls = {"PAIDUP_DATABASE_URL": servers.database_url, "PAIDUP_REDIS_URL": servers.redis_url}
        os.environ.update(urls)
        folders.write_private(folders.own_folder(path.parent) / path.name, json.dumps(urls))
        with path.open() as file:
            fcntl.flock(file, fcntl.LOCK_EX)
            yield data_dir


def use_unless_configured() -> None:
    if any(os.environ.get(name) for name in ("PAIDUP_DATABASE_URL", "DATABASE_URL")):
        return
    with suppress(OSError), urls_file().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            os.environ.update(json.load(file))


def urls_file() -> Path:
    """The file is in devtools' `cache_dir()`, which production commands cannot import."""
    cache = Path("/var/cache" if os.geteuid() == 0 else os.environ.get("XDG_CACHE_HOME", ""))
    return (cache if cache.is_absolute() else Path.home() / ".cache") / "paidup/local-servers.json"
