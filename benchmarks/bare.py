"""The baseline: paidup's libraries and event loop, one statement for each call, and nothing else.

It has no authentication, checks, timeouts, logs or metrics, and skips asyncpg's pool and aiohttp's router.
"""

import asyncio
import base64
import gc
import hmac
import sys
from typing import Any

import asyncpg
import grpc
import msgspec
import uvloop
from aiohttp import web

from paidup.v1 import billing_pb2 as api

SCHEMA = """
    CREATE TABLE bare_wallets (user_id text PRIMARY KEY, balance bigint NOT NULL) WITH (fillfactor = 70);
    INSERT INTO bare_wallets SELECT user_id, balance FROM wallets;
    CREATE TABLE bare_entries (
        id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, user_id text, credits bigint, key text);
    CREATE TABLE bare_webhooks (id bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, body bytea);
    ANALYZE bare_wallets"""
_READ = "SELECT balance FROM bare_wallets WHERE user_id = $1"
_SPEND = """
    WITH debited AS (UPDATE bare_wallets SET balance = balance - $2 WHERE user_id = $1 RETURNING balance)
    INSERT INTO bare_entries (user_id, credits, key) VALUES ($1, $2, $3)
    RETURNING id, (SELECT balance FROM debited)"""
_STORE = "INSERT INTO bare_webhooks (body) VALUES ($1)"


class Bare:
    def __init__(self, secret: bytes) -> None:
        self.connections: asyncio.Queue[dict[str, Any]] = asyncio.Queue()
        self._secret = secret

    async def _run(self, statement: str, *arguments: object) -> Any:
        prepared = await self.connections.get()
        try:
            return await prepared[statement].fetchrow(*arguments)
        finally:
            self.connections.put_nowait(prepared)

    async def read(self, body: bytes, _: object) -> bytes:
        [balance] = await self._run(_READ, api.GetCurrentUsageRequest.FromString(body).user_id)
        response = api.GetCurrentUsageResponse()
        response.usage.balance = balance
        return response.SerializeToString()

    async def spend(self, body: bytes, _: object) -> bytes:
        wanted = api.SpendCreditsRequest.FromString(body)
        entry_id, balance = await self._run(_SPEND, wanted.user_id, wanted.credits, wanted.idempotency_key)
        return api.SpendCreditsResponse(balance=balance, entry_id=str(entry_id)).SerializeToString()

    async def take_post(self, request: web.BaseRequest) -> web.Response:
        body = await request.read()
        if "X-Signature-Primary" not in request.headers:
            [balance] = await self._run(_READ, msgspec.json.decode(body)["userId"])
            return web.Response(body=b'{"usage":{"balance":"%d"}}' % balance)
        expected = base64.b64encode(hmac.digest(self._secret, body, "sha256"))
        if not hmac.compare_digest(expected, request.headers["X-Signature-Primary"].encode()):
            return web.Response(status=401)
        await self._run(_STORE, body)
        return web.Response()


async def serve(database_url: str, pool_size: str, secret: str, grpc_port: str, http_port: str) -> None:
    bare = Bare(secret.encode())
    for _ in range(int(pool_size)):
        connection = await asyncpg.connect(database_url)
        bare.connections.put_nowait({it: await connection.prepare(it) for it in (_READ, _SPEND, _STORE)})
    handlers = {
        "GetCurrentUsage": grpc.unary_unary_rpc_method_handler(bare.read),
        "SpendCredits": grpc.unary_unary_rpc_method_handler(bare.spend),
    }
    server = grpc.aio.server()
    server.add_generic_rpc_handlers(
        [grpc.method_handlers_generic_handler("paidup.v1.BillingService", handlers)]
    )
    server.add_insecure_port(f"127.0.0.1:{grpc_port}")
    await server.start()
    gc.freeze()
    gc.set_threshold(50_000)
    listener = web.Server(bare.take_post, access_log=None)
    await asyncio.get_running_loop().create_server(listener, "127.0.0.1", int(http_port), backlog=1024)
    await asyncio.Event().wait()


if __name__ == "__main__":
    uvloop.run(serve(*sys.argv[1:]))
