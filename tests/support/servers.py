"""PostgreSQL and Redis for tests that never crash them, set up to cost little."""

import asyncio
import base64
import hashlib
import hmac
import os
import shutil
import tempfile
from contextlib import ExitStack, contextmanager
from unittest import mock

import asyncpg

from paidup.devtools.servers.local import LocalServers
from tests.support.databases import execute_each

_MEMORY = "/dev/shm"
_ROOM_NEEDED = 4 * 2**30
_SETTINGS = {
    "fsync": "off",
    "full_page_writes": "off",
    "max_wal_size": "128MB",
    # Or each statement is planned anew for its first five runs, and few get that far in one test.
    "plan_cache_mode": "force_generic_plan",
}
_FIRST_OWN_OID = 16384


@contextmanager
def quick_servers():
    with ExitStack() as stack:
        with mock.patch.object(tempfile, "tempdir", _folder_in_memory() or tempfile.tempdir):
            servers = stack.enter_context(LocalServers())
        postgres = servers.postgres
        statements = [
            *(f"ALTER SYSTEM SET {name} = '{value}'" for name, value in _SETTINGS.items()),
            f"ALTER ROLE {postgres.user} PASSWORD '{_one_round_verifier(postgres.password)}'",
            "SELECT pg_reload_conf()",
        ]
        with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:  # Leaves the current loop alone.
            runner.run(execute_each(postgres.url, *statements))
        stack.enter_context(_built_in_types_remembered())
        yield servers


def _built_in_types_remembered():
    """asyncpg asks about `text[]` and the like on each new connection, with a query that is slow to plan."""
    ask, known = asyncpg.Connection._introspect_types, {}

    async def recall(connection, oids, timeout):
        if max(oids) >= _FIRST_OWN_OID:
            return await ask(connection, oids, timeout)
        key = frozenset(oids)
        if key not in known:
            known[key] = await ask(connection, oids, timeout)
        return known[key]

    return mock.patch.object(asyncpg.Connection, "_introspect_types", recall)


def _folder_in_memory():
    has_room = os.access(_MEMORY, os.W_OK) and shutil.disk_usage(_MEMORY).free > _ROOM_NEEDED
    return _MEMORY if has_room else None


def _one_round_verifier(password):
    """SCRAM's usual 4,096 rounds are paid on each connection, and add nothing to 128 random bits."""
    salt = os.urandom(16)
    salted = hashlib.pbkdf2_hmac("sha256", password.encode(), salt, 1)
    stored_key = hashlib.sha256(hmac.digest(salted, b"Client Key", "sha256")).digest()
    server_key = hmac.digest(salted, b"Server Key", "sha256")
    parts = (base64.b64encode(part).decode() for part in (salt, stored_key, server_key))
    return "SCRAM-SHA-256$1:{}${}:{}".format(*parts)
