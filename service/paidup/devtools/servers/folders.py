"""Where the local servers keep binaries and data, and which account runs them."""

import contextlib
import fcntl
import os
import pwd
import shutil
import stat
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from paidup.devtools.servers.errors import ServerError
from paidup.devtools.servers.processes import Guard


def is_root() -> bool:
    return os.geteuid() == 0


def as_server_account() -> dict[str, Any]:
    """`subprocess` options for a server that refuses to run as root."""
    if not is_root():
        return {}
    nobody = _nobody()
    return {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": [], "cwd": "/"}


def hand_over(path: Path) -> None:
    """Give a file or folder to the account that runs the servers."""
    if is_root():
        nobody = _nobody()
        os.chown(path, nobody.pw_uid, nobody.pw_gid)


def reachable(path: Path) -> bool:
    """Whether the account that runs the servers can enter this folder or run this file."""
    probe = ["/bin/sh", "-c", 'test -x "$0"', str(path)]
    return subprocess.run(probe, check=False, **as_server_account()).returncode == 0


def default_data_dir() -> Path:
    """Where kept data goes. Root's is outside its home, which `nobody` cannot enter."""
    return Path("/var/lib/paidup") if is_root() else _user_folder("XDG_DATA_HOME", ".local/share")


def cache_dir() -> Path:
    return Path("/var/cache/paidup") if is_root() else _user_folder("XDG_CACHE_HOME", ".cache")


def own_folder(path: Path) -> Path:
    """Create the folder if need be, and refuse one whose content another user could have planted."""
    try:
        path = path.resolve()
        for folder in [*reversed(path.parents), path]:
            if not folder.is_dir():
                folder.mkdir(exist_ok=True)
                folder.chmod(_folder_mode())
            _check_trusted(folder, is_parent=folder != path)
    except OSError as error:
        raise ServerError(f"Cannot use the folder {path}: {error.strerror}.") from error
    return path


@contextlib.contextmanager
def temporary_folder() -> Iterator[Path]:
    """A folder that the servers' account can enter, removed even if this process is killed."""
    base = Path(tempfile.gettempdir())
    folder = Path(tempfile.mkdtemp(prefix="paidup-", dir=base if reachable(base) else "/tmp"))
    folder.chmod(_folder_mode())
    # The second try is for files that a dying server wrote during the first.
    guard = Guard('rm -rf -- "$1" || { sleep 3; rm -rf -- "$1"; }', str(folder))
    try:
        yield folder
    finally:
        shutil.rmtree(folder, ignore_errors=True)
        guard.dismiss()


@contextlib.contextmanager
def locked(path: Path, *, wait_seconds: float, busy: str) -> Iterator[int]:
    """Hold a lock file, or raise `busy`. A child given the descriptor holds the lock while it lives."""
    descriptor = os.open(path, os.O_RDONLY | os.O_CREAT, 0o600)
    try:
        deadline = time.monotonic() + wait_seconds
        while not _try_lock(descriptor):
            if time.monotonic() > deadline:
                raise ServerError(busy)
            time.sleep(0.05)
        yield descriptor
    finally:
        os.close(descriptor)


def write_private(path: Path, text: str) -> None:
    path.unlink(missing_ok=True)
    path.touch(mode=0o600, exist_ok=False)
    path.write_text(text)


def _try_lock(descriptor: int) -> bool:
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


def _check_trusted(folder: Path, *, is_parent: bool) -> None:
    info = folder.stat()
    if info.st_uid != os.geteuid() and not (is_parent and info.st_uid == 0):
        raise ServerError(f"Will not keep files under {folder}: it belongs to another user.")
    # In a sticky folder such as /tmp, others can add entries but cannot replace ours.
    if info.st_mode & stat.S_IWOTH and not (is_parent and info.st_mode & stat.S_ISVTX):
        raise ServerError(f"Will not keep files under {folder}: every user can write to it.")


def _folder_mode() -> int:
    return 0o711 if is_root() else 0o700


def _user_folder(variable: str, under_home: str) -> Path:
    configured = Path(os.environ.get(variable, ""))
    return (configured if configured.is_absolute() else Path.home() / under_home) / "paidup"


def _nobody() -> pwd.struct_passwd:
    try:
        return pwd.getpwnam("nobody")
    except KeyError:
        raise ServerError(
            "PostgreSQL refuses to run as root, and there is no user `nobody`. Run this as another user."
        ) from None
