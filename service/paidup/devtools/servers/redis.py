"""A private Valkey or Redis server on loopback."""

import contextlib
import secrets
import socket
import subprocess
from typing import Self

from paidup.devtools.servers import folders
from paidup.devtools.servers.binaries import find_redis
from paidup.devtools.servers.processes import HOST, await_ready, free_port, spawn, stop


class Redis:
    """Runs for the length of a `with` block. It persists nothing, so every start is empty."""

    port: int

    def __init__(self) -> None:
        self._password = secrets.token_hex(16)
        self.process: subprocess.Popen[bytes] | None = None

    def __enter__(self) -> Self:
        self._program = find_redis()
        with contextlib.ExitStack() as stack:
            self._folder = stack.enter_context(folders.temporary_folder())
            self.log = self._folder / "redis.log"
            self.port = free_port()
            stack.callback(self.stop)
            self.start()
            self._cleanup = stack.pop_all()
        return self

    def __exit__(self, *_: object) -> None:
        self._cleanup.close()

    @property
    def url(self) -> str:
        return f"redis://:{self._password}@{HOST}:{self.port}/0"

    def start(self) -> None:
        """Start on the same port as before, unless already running."""
        if self.process and self.process.poll() is None:
            return
        # In a file, because every user can read a command line.
        config = self._folder / "redis.conf"
        folders.write_private(
            config, f'bind {HOST}\nport {self.port}\nrequirepass {self._password}\nsave ""\nappendonly no\n'
        )
        self.process = spawn([self._program, config], env={"LC_ALL": "C"}, log=self.log, cwd=self._folder)
        await_ready(self._program.name, self.process, self._is_ready, self.log)

    def stop(self) -> None:
        if self.process:
            stop(self.process)
            self.process = None

    def crash(self) -> None:
        if self.process:
            self.process.kill()
        self.stop()

    def _is_ready(self) -> bool:
        try:
            with socket.create_connection((HOST, self.port), timeout=1) as connection:
                connection.sendall(f"AUTH {self._password}\r\n".encode())
                return connection.recv(16).startswith(b"+OK")
        except OSError:
            return False
