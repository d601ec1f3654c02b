"""Lets the other commands find the servers of a `paidup serve --local` that is running."""

import fcntl
import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import msgspec

from paidup.devtools.servers import folders
from paidup.devtools.servers.errors import ServerError
from paidup.devtools.servers.local import LocalServers


def _path() -> Path:
    return folders.cache_dir() / "local-servers.json"


@contextmanager
def announced(servers: LocalServers) -> Iterator[None]:
    """The file counts only while it is locked, so one that a crash leaves behind misleads nobody."""
    path = folders.own_folder(_path().parent) / _path().name
    urls = {"PAIDUP_DATABASE_URL": servers.database_url, "PAIDUP_REDIS_URL": servers.redis_url}
    folders.write_private(path, msgspec.json.encode(urls).decode())
    with path.open() as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def use_unless_configured() -> None:
    if any(os.environ.get(name) for name in ("PAIDUP_DATABASE_URL", "DATABASE_URL")):
        return
    with suppress(OSError, ServerError), _path().open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            os.environ.update(msgspec.json.decode(file.read(), type=dict[str, str]))
