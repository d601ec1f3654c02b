"""The local servers, run for real."""

import asyncio
import os
import signal
import subprocess
import sys
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import asyncpg
import pytest
import redis

from paidup.devtools.servers import binaries, folders
from paidup.devtools.servers.errors import ServerError
from paidup.devtools.servers.local import LocalServers
from paidup.devtools.servers.postgres import Postgres
from paidup.devtools.servers.processes import children_of, free_port, spawn, stop
from paidup.devtools.servers.redis import Redis
from tests.support.pgbouncer import PgBouncer

SLEEPER = [sys.executable, "-c", "import time; time.sleep(120)"]

OWNER = """
import signal, sys, time
from paidup.devtools.servers.processes import spawn
from paidup.devtools.servers.local import LocalServers
signal.signal(signal.SIGINT, signal.default_int_handler)
with LocalServers() as servers:
    spawn([sys.executable, "-c", "import time; time.sleep(120)"])
    if sys.argv[1] == "frozen":
        servers.postgres.freeze()
    print(servers.postgres.log.parent, servers.redis.log.parent, flush=True)
    sys.stdin.read()
"""


def query(url: str, sql: str):
    async def ask():
        connection = await asyncpg.connect(url, timeout=10, statement_cache_size=0)
        try:
            return await connection.fetchval(sql)
        finally:
            await connection.close()

    return asyncio.run(ask())


def eventually(condition: Callable[[], bool]) -> bool:
    deadline = time.monotonic() + 15
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.02)
    return condition()


def descendants_of(pid: int) -> list[int]:
    return [found for child in children_of(pid) for found in (child, *descendants_of(child))]


def is_alive(pid: int) -> bool:
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


@pytest.fixture(scope="module")
def postgres():
    with Postgres() as server:
        yield server


@pytest.fixture
def data_dir():
    # Not tmp_path, which `nobody` cannot enter when the tests run as root.
    with folders.temporary_folder() as folder:
        yield folder / "data"


@pytest.fixture
def nothing_installed(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", "")
    monkeypatch.setattr(binaries, "POSTGRES_FOLDERS", ())
    monkeypatch.setattr(binaries, "cache_dir", lambda: tmp_path)


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("listen_addresses", "127.0.0.1"),
        ("server_encoding", "UTF8"),
        ("max_connections", "300"),
        ("fsync", "on"),
        ("synchronous_commit", "on"),
        ("is_superuser", "on"),
    ],
)
def test_postgres_is_set_up_like_production(postgres, setting, value):
    assert query(postgres.url, f"SHOW {setting}") == value


def test_postgres_needs_its_password(postgres):
    with pytest.raises(asyncpg.InvalidPasswordError):
        query(postgres.url.replace(postgres.password, "wrong"), "SELECT 1")


def test_postgres_restarts_on_the_same_port_and_data(postgres):
    url = postgres.url
    query(url, "CREATE TABLE restarted AS SELECT 7")
    postgres.stop()
    with pytest.raises(ConnectionRefusedError):
        query(url, "SELECT 1")
    postgres.start()
    assert query(url, "TABLE restarted") == 7


async def test_frozen_postgres_answers_only_after_the_thaw(postgres):
    connection = await asyncpg.connect(postgres.url)
    postgres.freeze()
    try:
        answer = asyncio.ensure_future(connection.fetchval("SELECT 1"))
        with pytest.raises(TimeoutError):
            await asyncpg.connect(postgres.url, timeout=0.5)
        assert not answer.done()
    finally:
        postgres.thaw()
    assert await answer == 1
    await connection.close()


def test_pgbouncer_lends_one_connection_to_many_clients(postgres):
    with PgBouncer(postgres, pool_size=1) as pooler:

        async def setting_seen_by_first():
            clients = [await asyncpg.connect(pooler.url_for("postgres")) for _ in range(2)]
            for number, client in enumerate(clients):
                await client.execute(f"SET paidup.last = {number}")
            seen = await clients[0].fetchval("SHOW paidup.last")
            await asyncio.gather(*(client.close() for client in clients))
            return seen

        assert asyncio.run(setting_seen_by_first()) == "1"


def test_redis_needs_its_password_and_restarts_empty():
    with Redis() as server, redis.Redis.from_url(server.url) as client:
        stranger = redis.Redis.from_url(f"redis://127.0.0.1:{server.port}")
        with pytest.raises(redis.AuthenticationError):
            stranger.get("key")
        client.set("key", "value")
        server.stop()
        server.start()
        assert client.get("key") is None


def test_kept_data_has_one_user_at_a_time_and_is_reused(data_dir):
    with LocalServers(data_dir) as first:
        query(first.database_url, "CREATE TABLE kept AS SELECT 7")
        with pytest.raises(ServerError, match="in use by another paidup"), LocalServers(data_dir):
            pass
        assert query(first.database_url, "TABLE kept") == 7
    with LocalServers(data_dir) as second:
        assert query(second.database_url, "TABLE kept") == 7


@pytest.mark.usefixtures("nothing_installed")
def test_kept_data_names_the_version_that_it_needs(data_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    (folders.own_folder(data_dir / "postgres") / "PG_VERSION").write_text("16\n")
    with pytest.raises(ServerError, match="Only PostgreSQL 16 can open"), Postgres(data_dir):
        pass


def test_a_failed_start_quotes_the_log(data_dir):
    with Postgres(data_dir):
        pass
    (data_dir / "postgres/postgresql.auto.conf").write_text("no_such_setting = 1\n")
    with pytest.raises(ServerError, match="no_such_setting"), Postgres(data_dir):
        pass


def test_a_folder_that_anyone_can_write_to_is_refused(data_dir):
    data_dir.mkdir()
    data_dir.chmod(0o777)
    with pytest.raises(ServerError, match="every user can write"), Postgres(data_dir / "inside"):
        pass


@pytest.mark.skipif(not folders.is_root(), reason="only root can give a folder away")
def test_another_users_folder_is_refused(data_dir):
    data_dir.mkdir()
    folders.hand_over(data_dir)
    with pytest.raises(ServerError, match="belongs to another user"), Postgres(data_dir):
        pass


@pytest.mark.skipif(not folders.is_root(), reason="only root runs PostgreSQL as another user")
def test_root_is_told_when_nobody_cannot_reach_the_data(data_dir):
    data_dir.mkdir(mode=0o700)
    with pytest.raises(ServerError, match="cannot enter"), Postgres(data_dir / "inside"):
        pass


@pytest.mark.usefixtures("nothing_installed")
@pytest.mark.parametrize("find", [binaries.find_postgres, binaries.find_redis])
def test_a_missing_extra_is_named(find, monkeypatch):
    monkeypatch.setitem(sys.modules, "rattler", None)
    with pytest.raises(ServerError, match="extra `demo`"):
        find()


@pytest.mark.usefixtures("nothing_installed")
def test_an_unfinished_install_is_redone_once_however_many_ask(tmp_path, monkeypatch):
    installs = []

    def install(name, spec, prefix, lock):
        installs.append(name)
        time.sleep(0.2)  # Long enough for the others to queue on the lock.

    monkeypatch.setattr(binaries, "install", install)
    (tmp_path / "valkey/bin").mkdir(parents=True)
    (tmp_path / "valkey/bin/valkey-server").touch()
    with ThreadPoolExecutor(3) as pool:
        found = set(pool.map(lambda _: binaries.find_redis(), range(3)))
    assert found == {tmp_path / "valkey/bin/valkey-server"}
    assert installs == ["Valkey"]


def test_a_child_outlives_the_thread_that_spawned_it():
    with ThreadPoolExecutor(1) as pool:
        child = pool.submit(spawn, SLEEPER).result()
    with pytest.raises(subprocess.TimeoutExpired):
        child.wait(0.2)
    assert stop(child) == -signal.SIGTERM


def test_stop_kills_a_child_that_ignores_the_request(tmp_path):
    before = set(children_of(os.getpid()))
    log = tmp_path / "log"
    child = spawn(["/bin/sh", "-c", "trap '' TERM; echo $WORD; sleep 120"], env={"WORD": "deaf"}, log=log)
    assert eventually(lambda: log.read_text() == "deaf\n")
    assert stop(child, timeout=0.1) == -signal.SIGKILL
    assert set(children_of(os.getpid())) <= before


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize(
    ("ending", "state"),
    [(None, "running"), ("SIGINT", "running"), ("SIGTERM", "running"), ("SIGKILL", "frozen")],
)
def test_nothing_is_left_when_the_owner_ends(ending, state):
    argv = [sys.executable, "-c", OWNER, state]
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE, process_group=0) as owner:
        temporary = [Path(name) for name in owner.stdout.readline().decode().split()]
        started = descendants_of(owner.pid)
        assert len(temporary) == 2
        assert len(started) > 3
        if ending:
            os.killpg(owner.pid, signal.Signals[ending])  # To the whole group, as a terminal does.
            owner.wait()
    assert eventually(lambda: not any(map(is_alive, started)))
    assert eventually(lambda: not any(folder.exists() for folder in temporary))


def test_a_port_that_is_not_listened_on_yet_is_not_given_to_another_process():
    port = free_port()
    asking = f"from paidup.devtools.servers.processes import free_port; free_port([{port}])"
    other = subprocess.run([sys.executable, "-c", asking], capture_output=True, text=True, check=False)
    assert "No free port was found" in other.stderr
