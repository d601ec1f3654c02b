"""Starts child processes that do not outlive this one, even when it is killed, and waits for them.

Each child has a guard: a small shell that blocks on a pipe which only this process holds, and acts when
the pipe closes. Linux's parent-death signal would not do. It fires when the spawning *thread* ends, and
setting it means running Python between fork and exec, which gRPC's threads make unsafe.
"""

import contextlib
import os
import random
import signal
import socket
import subprocess
import threading
import time
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from paidup.devtools.servers.errors import ServerError

_AWAIT_CLOSE = "trap '' HUP INT QUIT TERM; read -r note; read -r _; "
# The guard leads the child's process group, so "kill 0" never reaches a process that has reused an id.
# $note is the child's id. The child has three seconds to act on the first signal.
_END_GROUP = """
kill -s "$1" 0; kill -s CONT 0; tries=30
while [ $((tries -= 1)) -gt 0 ] && kill -s 0 "$note"; do sleep 0.1; done
kill -s KILL 0
"""
HOST = "127.0.0.1"
# Below the ephemeral range, or an outgoing connection could take the port before the server listens.
_PORTS = range(12_000, 32_000)
_START_SECONDS = 60
_MAX_RESERVATIONS = 100
_reservations: deque[socket.socket] = deque()


class Guard:
    """Runs a shell script when this process ends, however it ends."""

    def __init__(self, script: str, *arguments: str) -> None:
        read_end, self._write_end = os.pipe()
        try:
            self._shell = subprocess.Popen(
                ["/bin/sh", "-c", _AWAIT_CLOSE + script, "paidup-guard", *arguments],
                stdin=read_end,
                stdout=subprocess.DEVNULL,
                stderr=subprocess.DEVNULL,
                env={"PATH": os.defpath},
                process_group=0,
            )
        finally:
            os.close(read_end)
        self.process_group = self._shell.pid
        self._lock = threading.Lock()

    def tell(self, note: str) -> None:
        """Set the script's `$note`, once."""
        os.write(self._write_end, f"{note}\n".encode())

    def dismiss(self) -> None:
        """End the guard and all else in its process group, without running the script."""
        with self._lock:
            if self._shell.returncode is not None:
                return
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self.process_group, signal.SIGKILL)
            self._shell.wait()
            os.close(self._write_end)


class _Guarded(subprocess.Popen[bytes]):
    """Dismisses its guard as soon as it is seen to have ended."""

    def __init__(self, argv: Sequence[str | Path], orphan_signal: signal.Signals, **options: Any) -> None:
        self._guard = Guard(_END_GROUP, orphan_signal.name.removeprefix("SIG"))
        try:
            super().__init__(argv, process_group=self._guard.process_group, **options)
            self._guard.tell(str(self.pid))
        except BaseException:
            self._guard.dismiss()
            raise

    def poll(self) -> int | None:
        status = super().poll()
        if status is not None:
            self._guard.dismiss()
        return status

    def wait(self, timeout: float | None = None) -> int:
        status = super().wait(timeout)
        self._guard.dismiss()
        return status


def spawn(
    argv: Sequence[str | Path],
    *,
    env: Mapping[str, str] | None = None,
    log: Path | None = None,
    orphan_signal: signal.Signals = signal.SIGKILL,
    **options: Any,
) -> subprocess.Popen[bytes]:
    """Start a child that gets `orphan_signal`, then SIGKILL, if this process ends first.

    `env` replaces the environment. Output is appended to `log`, or shared with this process. The child is
    in a process group of its own, so Ctrl-C reaches only us and we choose the order of shutdown. Further
    options go to `subprocess.Popen`.
    """
    with log.open("ab") if log else contextlib.nullcontext() as output:
        return _Guarded(
            argv, orphan_signal, env=env, stdin=subprocess.DEVNULL, stdout=output, stderr=output, **options
        )


def stop(
    process: subprocess.Popen[bytes], timeout: float = 10, *, first_signal: signal.Signals = signal.SIGTERM
) -> int:
    """Ask a child to end, kill it after `timeout` seconds, and return its exit status."""
    process.send_signal(first_signal)
    process.send_signal(signal.SIGCONT)  # A frozen process would never see the request.
    try:
        return process.wait(timeout)
    except subprocess.TimeoutExpired:
        process.kill()
        return process.wait()


def children_of(pid: int) -> list[int]:
    if not Path("/proc/self/stat").exists():
        listed = subprocess.run(["pgrep", "-P", str(pid)], capture_output=True, check=False)
        return [int(child) for child in listed.stdout.split()]
    children = []
    for entry in Path("/proc").iterdir():
        with contextlib.suppress(OSError, IndexError):  # Processes come and go while we look.
            if (
                entry.name.isdigit()
                and int((entry / "stat").read_bytes().rpartition(b")")[2].split()[1]) == pid
            ):
                children.append(int(entry.name))
    return children


def free_port(among: Sequence[int] = _PORTS) -> int:
    """Return a TCP port that nothing listens on, and that no other caller gets, in any process.

    Time passes before the caller listens. Holding the UDP port of the same number reserves it meanwhile.
    """
    for port in random.SystemRandom().sample(among, min(100, len(among))):
        reservation = socket.socket(type=socket.SOCK_DGRAM)
        try:
            reservation.bind((HOST, port))
            with socket.socket() as probe:
                probe.bind((HOST, port))
        except OSError:
            reservation.close()
            continue
        _reservations.append(reservation)
        if len(_reservations) > _MAX_RESERVATIONS:
            _reservations.popleft().close()
        return port
    raise ServerError("No free port was found")


def await_ready(name: str, process: subprocess.Popen[bytes], is_ready: Callable[[], bool], log: Path) -> None:
    """Return once the server is ready. Otherwise stop it and raise with the end of its log."""
    deadline = time.monotonic() + _START_SECONDS
    try:
        while not is_ready():
            if process.poll() is not None:
                raise failure(f"{name} exited with status {process.returncode} while starting", log)
            if time.monotonic() > deadline:
                raise failure(f"{name} was not ready after {_START_SECONDS} seconds", log)
            time.sleep(0.02)
    except BaseException:
        stop(process)
        raise


def failure(summary: str, log: Path) -> ServerError:
    """Return an error that quotes the log, as a temporary folder is gone by the time anyone reads it."""
    last_lines = log.read_text(errors="replace").splitlines()[-12:]
    return ServerError("\n  ".join([f"{summary}:", *last_lines]))
