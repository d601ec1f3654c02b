"""A private PostgreSQL server on loopback."""

import contextlib
import os
import secrets
import shutil
import signal
import subprocess
from pathlib import Path
from typing import Self

from paidup.devtools.servers import folders
from paidup.devtools.servers.binaries import find_postgres
from paidup.devtools.servers.errors import ServerError
from paidup.devtools.servers.processes import (
    HOST,
    Guard,
    await_ready,
    children_of,
    failure,
    free_port,
    spawn,
    stop,
)

_SETTINGS = {
    "listen_addresses": HOST,
    "unix_socket_directories": "",
    "max_connections": "300",
    "timezone": "UTC",
}
# None of the caller's PG* variables, locale or secrets reach the server.
_ENVIRONMENT = {"PATH": os.defpath, "LC_ALL": "C"}


class Postgres:
    """Runs for the length of a `with` block, on data kept in `data_dir` or else thrown away."""

    user = "paidup"
    password: str
    port: int

    def __init__(self, data_dir: Path | None = None, **settings: str) -> None:
        self._data_dir = data_dir
        self._settings = _SETTINGS | settings
        self._process: subprocess.Popen[bytes] | None = None
        self._frozen: list[int] = []
        self._thaw_guard: Guard | None = None

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._folder = self._open_folder(stack)
            self._cluster = self._folder / "postgres"
            self.log = self._folder / "postgres.log"
            self.log.unlink(missing_ok=True)
            self._programs = self._find_programs()
            if not self._cluster.exists():
                self._create_cluster()
            self.password = self._read_password()
            self.port = free_port()
            stack.callback(self.stop)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        return self.url_for("postgres")

    def url_for(self, database: str) -> str:
        return f"postgresql://{self.user}:{self.password}@{HOST}:{self.port}/{database}"

    def start(self) -> None:
        """Start on the same port and data as before, unless already running."""
        if self._process and self._process.poll() is None:
            return
        settings = [f"--{name}={value}" for name, value in self._settings.items()]
        process = self._process = self._run("postgres", "-D", self._cluster, "-p", str(self.port), *settings)
        await_ready("PostgreSQL", process, lambda: self._is_ready(process.pid), self.log)

    def stop(self) -> None:
        """Drop every connection and shut down cleanly."""
        self.thaw()
        if self._process:
            stop(self._process, 30, first_signal=signal.SIGINT)  # SIGTERM would wait for the clients.
            self._process = None

    def crash(self) -> None:
        """End with no checkpoint, so that the next start has to replay the log."""
        if self._process:
            stop(self._process, 30, first_signal=signal.SIGQUIT)
            self._process = None

    def freeze(self) -> None:
        """Suspend the server and its backends: connections stay open, and nothing answers."""
        if self._process is None or self._process.poll() is not None:
            raise ServerError("PostgreSQL is not running, so it cannot be frozen.")
        if self._frozen:
            return
        # Stop the server first, and wait for that, so that it cannot fork another backend.
        self._process.send_signal(signal.SIGSTOP)
        os.waitpid(self._process.pid, os.WUNTRACED)
        backends = children_of(self._process.pid)
        # Backends leave the server's process group. Frozen, they would never notice its death.
        self._thaw_guard = Guard('kill -s CONT "$@"', *map(str, backends))
        self._frozen = [*backends, self._process.pid]
        _signal_each(backends, signal.SIGSTOP)

    def thaw(self) -> None:
        _signal_each(self._frozen, signal.SIGCONT)
        self._frozen = []
        if self._thaw_guard:
            self._thaw_guard.dismiss()

    def _open_folder(self, stack: contextlib.ExitStack) -> Path:
        if self._data_dir is None:
            folder = stack.enter_context(folders.temporary_folder())
        else:
            folder = folders.own_folder(self._data_dir)
        if not folders.reachable(folder):
            raise ServerError(
                f"PostgreSQL refuses root, so it runs as `nobody`, who cannot enter {folder}. "
                f"Choose a folder outside any private one, such as {folders.default_data_dir()}."
            )
        # The wait covers the server of a killed run, which holds the lock until it has shut down.
        busy = f"The data in {folder} is in use by another paidup. Stop that one, or choose another folder."
        self._lock = stack.enter_context(folders.locked(folder / "lock", wait_seconds=3, busy=busy))
        return folder

    def _find_programs(self) -> Path:
        if not self._cluster.exists():
            return find_postgres()
        try:
            major = int((self._cluster / "PG_VERSION").read_text())
        except (OSError, ValueError) as error:
            raise ServerError(f"{self._cluster} holds no readable PostgreSQL data: {error}") from error
        try:
            return find_postgres(major)
        except ServerError as error:
            raise ServerError(
                f"Only PostgreSQL {major} can open the data in {self._folder}. {error}"
            ) from error

    def _create_cluster(self) -> None:
        """Build it aside and rename it, so that an interrupted run leaves no half cluster."""
        draft = self._folder / "postgres.new"
        shutil.rmtree(draft, ignore_errors=True)
        draft.mkdir(mode=0o700)
        password_file = self._folder / "postgres.password"
        folders.write_private(password_file, secrets.token_hex(16))
        folders.hand_over(draft)
        folders.hand_over(password_file)
        options = [f"--username={self.user}", f"--pwfile={password_file}", "--auth=scram-sha-256"]
        if self._data_dir is None:
            options.append("--no-sync")  # Only for initdb's own files: commits stay durable.
        initdb = self._run("initdb", "-D", draft, "--encoding=UTF8", "--locale=C", *options)
        try:
            if initdb.wait() != os.EX_OK:
                raise failure("PostgreSQL could not create its data folder", self.log)
        finally:
            stop(initdb)
        draft.rename(self._cluster)

    def _read_password(self) -> str:
        try:
            return (self._folder / "postgres.password").read_text().strip()
        except OSError as error:
            raise ServerError(f"Cannot read the password of the data in {self._folder}: {error}") from error

    def _run(self, program: str, *arguments: str | Path) -> subprocess.Popen[bytes]:
        return spawn(
            [self._programs / program, *arguments],
            env=_ENVIRONMENT,
            log=self.log,
            orphan_signal=signal.SIGQUIT,  # As prompt as SIGKILL, but shared memory is given back.
            pass_fds=[self._lock],
            **folders.as_server_account(),
        )

    def _is_ready(self, pid: int) -> bool:
        """Read the status line as `pg_ctl` does. An open port alone may mean "still recovering"."""
        try:
            lines = (self._cluster / "postmaster.pid").read_text().splitlines()
        except FileNotFoundError:
            return False
        return len(lines) >= 8 and lines[0] == str(pid) and lines[7].strip() == "ready"


def _signal_each(pids: list[int], number: signal.Signals) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError):
            os.kill(pid, number)
