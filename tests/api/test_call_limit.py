"""Each user's limit on calls that reach a provider."""

import asyncio

from paidup.devtools.servers.redis import Redis
from tests.support.calling import code, grpc_code, post, stop_clock
from tests.support.client import TOKEN

LIMITED = "RESOURCE_EXHAUSTED"


def submit(world, token, payment_id, user_id="user-1"):
    return post(world, "SubmitPaidInvoice", {"userId": user_id, "paymentId": payment_id}, token)


async def unsettled(world, user_id="user-1"):
    return await world.pay(await world.invoice(user_id), 1000, user_id, status="AUTHORIZED", webhook=False)


async def test_a_user_over_the_limit_reaches_no_provider_until_a_turn_is_a_minute_old(make_world, issuer):
    world, token = await make_world(**issuer.settings, user_calls_per_minute=2), issuer.token()
    payment_id = await unsettled(world)
    stop_clock(world)
    assert (await submit(world, token, payment_id)).code == "OK"
    await world.advance(20)
    assert (await submit(world, token, "no-such-payment")).code == "NOT_FOUND"

    await world.control.clear_requests()
    jobs = await world.database.fetchval("SELECT count(*) FROM jobs")
    refused = await submit(world, token, payment_id)
    assert (refused.status, refused.code, refused.headers["Retry-After"]) == (429, LIMITED, "40")
    assert await code(world, token, "SubmitPaidInvoice", invoice_id="another") == LIMITED
    assert [await code(world, token, read) for read in ("GetCurrentUsage", "ListLedgerEntries")] == ["OK"] * 2
    assert await world.control.requests() == []
    assert await world.database.fetchval("SELECT count(*) FROM jobs") == jobs

    await world.advance(40)
    assert [(await submit(world, token, payment_id)).code for _ in range(2)] == ["OK", LIMITED]


async def test_users_and_the_service_are_counted_apart_and_replicas_together(make_world, issuer):
    settings = issuer.settings | {"user_calls_per_minute": 3, "service_calls_per_user_per_minute": 1}
    world, replica, token = await make_world(**settings), await make_world(**settings), issuer.token()
    mine, theirs = await unsettled(world), await unsettled(world, "user-2")
    calls = [
        grpc_code(either, "SubmitPaidInvoice", token, user_id="user-1", payment_id=mine)
        for either in (world, replica) * 5
    ]
    assert sorted(await asyncio.gather(*calls)) == ["OK"] * 3 + [LIMITED] * 7
    assert (await submit(world, issuer.token(sub="user-2"), theirs, "user-2")).code == "OK"
    assert [(await submit(world, TOKEN, mine)).code for _ in range(2)] == ["OK", LIMITED]
    assert (await submit(world, TOKEN, theirs, "user-2")).code == "OK"


async def test_polling_what_is_finished_costs_no_provider_call_and_no_turn(make_world, issuer):
    world, token = await make_world(**issuer.settings, user_calls_per_minute=1), issuer.token()
    invoice_id, completed = await world.buy()
    declined = await world.pay(await world.invoice(), status="DECLINED")
    underpaid = await world.pay(await world.invoice(), 1)
    await world.work()

    async def poll():
        await world.control.clear_requests()
        for fields, status in [
            ({"paymentId": completed}, "COMPLETED"),
            ({"invoiceId": invoice_id}, "COMPLETED"),
            ({"paymentId": declined}, "DECLINED"),
            ({"paymentId": underpaid}, "NEEDS_REVIEW"),
        ]:
            reply = await post(world, "SubmitPaidInvoice", {"userId": "user-1"} | fields, token)
            assert reply.body.get("status") == f"PAYMENT_STATUS_{status}"
        assert await world.control.requests() == []

    await poll()
    payment_id = await unsettled(world)
    assert [(await submit(world, token, payment_id)).code for _ in range(2)] == ["OK", LIMITED]
    await poll()


async def test_without_redis_each_replica_keeps_its_own_count(make_world, issuer):
    with Redis() as redis:
        world = await make_world(**issuer.settings, redis_url=redis.url, user_calls_per_minute=2)
        payment_id, token = await unsettled(world), issuer.token()
        redis.stop()
        assert [(await submit(world, token, payment_id)).code for _ in range(3)] == ["OK", "OK", LIMITED]
        await world.advance(60)
        assert (await submit(world, token, payment_id)).code == "OK"
