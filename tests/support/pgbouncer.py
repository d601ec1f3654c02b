"""A real PgBouncer in transaction mode, in front of a local PostgreSQL."""

import contextlib
import shutil
import socket
from pathlib import Path
from typing import Self

import pytest

from paidup.devtools.servers import folders
from paidup.devtools.servers.postgres import Postgres
from paidup.devtools.servers.processes import HOST, await_ready, free_port, spawn, stop

# The small pool makes clients share server connections, which is what exposes session state.
CONFIG = """
[databases]
* = host={host} port={postgres_port}

[pgbouncer]
listen_addr = {host}
listen_port = {port}
unix_socket_dir =
auth_type = scram-sha-256
auth_file = {users}
pool_mode = transaction
default_pool_size = {pool_size}
max_client_conn = 300
server_round_robin = 1
"""


def find_pgbouncer() -> Path | None:
    """The installed program. Debian's is off an ordinary user's PATH, and conda-forge has none."""
    found = shutil.which("pgbouncer") or shutil.which("pgbouncer", path="/usr/sbin")
    return Path(found) if found else None


class PgBouncer:
    """Runs for the length of a `with` block. Skips the test where PgBouncer is not installed."""

    def __init__(self, postgres: Postgres, pool_size: int = 5) -> None:
        self._postgres = postgres
        self._pool_size = pool_size

    def __enter__(self) -> Self:
        program = find_pgbouncer()
        if program is None:
            pytest.skip("PgBouncer is not installed (Debian's package is pgbouncer)")
        with contextlib.ExitStack() as stack:
            folder = stack.enter_context(folders.temporary_folder())
            self.port = free_port()
            log = folder / "pgbouncer.log"
            process = spawn([program, self._configure(folder)], log=log, **folders.as_server_account())
            stack.callback(stop, process, 1)  # Newer versions wait for their clients on SIGTERM.
            await_ready("PgBouncer", process, self._is_listening, log)
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    def url_for(self, database: str) -> str:
        return f"postgresql://{self._postgres.user}:{self._postgres.password}@{HOST}:{self.port}/{database}"

    def _configure(self, folder: Path) -> Path:
        users, config = folder / "users.txt", folder / "pgbouncer.ini"
        folders.write_private(users, f'"{self._postgres.user}" "{self._postgres.password}"\n')
        folders.write_private(
            config,
            CONFIG.format(
                host=HOST,
                port=self.port,
                postgres_port=self._postgres.port,
                users=users,
                pool_size=self._pool_size,
            ),
        )
        folders.hand_over(users)
        folders.hand_over(config)
        return config

    def _is_listening(self) -> bool:
        with socket.socket() as probe:
            return probe.connect_ex((HOST, self.port)) == 0
