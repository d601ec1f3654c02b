"""Past its capacity a replica refuses at once, does nothing of what it refused, and then serves again."""

import asyncio
import threading

import grpc
import pytest

from paidup.api import grpc_server, webhooks
from paidup.v1 import billing_pb2 as api
from paidup.v1.billing_pb2_grpc import BillingServiceStub
from tests.support.client import AUTHORIZED
from tests.support.waiting import eventually


async def test_grpc_calls_do_not_pile_up_behind_a_busy_processor(make_world, monkeypatch):
    monkeypatch.setattr(grpc_server, "MAX_CALLS_AT_ONCE", 5)
    world = await make_world()
    await world.buy()
    address, answered = f"127.0.0.1:{world.app.settings.grpc_port}", threading.Semaphore(0)
    with grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]) as channel:
        spend = BillingServiceStub(channel).SpendCredits
        requests = [
            api.SpendCreditsRequest(user_id="user-1", credits=1, idempotency_key=f"key-{number}")
            for number in range(40)
        ]
        calls = [spend.future(request, metadata=AUTHORIZED) for request in requests]
        for call in calls:
            call.add_done_callback(lambda _: answered.release())
        # This blocks the replica's event loop, so whatever is answered meanwhile was turned away.
        assert all(answered.acquire(timeout=20) for _ in range(30))
        assert {call.code() for call in calls if call.done()} == {grpc.StatusCode.CANCELLED}
        await eventually(lambda: all(call.done() for call in calls))
        served = sum(call.code() is grpc.StatusCode.OK for call in calls)
    assert served >= 5
    assert await world.balance() == 100 - served


async def test_a_grpc_call_beyond_the_limit_is_told_when_to_try_again(world, monkeypatch):
    monkeypatch.setattr(grpc_server, "MAX_CALLS_AT_ONCE", 1)
    payment_id = await world.pay(await world.invoice(), webhook=False)
    await world.control.add_fault("primer", "hold")
    held = world.submit(payment_id=payment_id)
    await eventually(lambda: world.requests("primer"))
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await world.usage()
    assert refused.value.code() is grpc.StatusCode.RESOURCE_EXHAUSTED
    assert dict(refused.value.trailing_metadata()) == {"paidup-reason": "overloaded", "retry-after": "1"}
    await world.control.release_holds()
    await held
    await eventually(lambda: world.has_balance(100))


async def test_webhooks_do_not_pile_up_behind_a_slow_database(world, monkeypatch):
    monkeypatch.setattr(webhooks, "MAX_AWAITING_COMMIT", 2)

    def post(payment_id):
        signed_at = str(int(world.clock.now().timestamp()))
        return world.webhook(
            {"eventType": "PAYMENT.STATUS", "signedAt": signed_at, "payment": {"id": payment_id}}
        )

    async with world.database.transaction() as transaction:
        await transaction.execute("LOCK webhook_events")
        posts = [asyncio.create_task(post(f"p{number}")) for number in range(5)]
        await eventually(lambda: sum(it.done() for it in posts) >= 3)
    assert sorted(await asyncio.gather(*posts)) == [200, 200, 429, 429, 429]
    assert await post("later") == 200
    assert await world.database.fetchval("SELECT count(*) FROM webhook_events") == 3
    assert world.app.telemetry.activity["webhook.not_stored"] == 3
