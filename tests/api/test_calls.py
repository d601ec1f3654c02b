"""GetCurrentUsage and SpendCredits, and what all calls share."""

import asyncio
import filecmp
import subprocess
from pathlib import Path

import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc

from paidup.devtools.servers.postgres import Postgres
from paidup.devtools.servers.redis import Redis
from tests.support.client import TOKEN, refusal, status_of
from tests.support.waiting import eventually
from tests.support.world import DAY

ROOT = Path(__file__).parents[2]


def test_the_generated_code_is_current(tmp_path):
    subprocess.run([ROOT / "scripts" / "generate", tmp_path], check=True)
    names = sorted(path.name for path in (tmp_path / "paidup" / "v1").iterdir())
    same, _, _ = filecmp.cmpfiles(tmp_path / "paidup/v1", ROOT / "service/paidup/v1", names, shallow=False)
    assert "billing_pb2.py" in names
    assert same == names, "run scripts/generate"


async def test_an_unknown_user_has_nothing(world):
    usage = await world.usage("nobody")
    assert (usage.balance, usage.used_this_period, usage.pending_payments) == (0, 0, 0)
    assert not usage.HasField("subscription")
    assert not usage.HasField("synced_at")
    await world.poll()
    assert (await world.usage("nobody")).HasField("synced_at")


async def test_usage_shows_the_running_subscription_and_its_term_s_spend(world):
    subscription_id, invoice_id = await world.checkout(parked=False)
    await world.pay(invoice_id)
    await world.advance(5)
    await world.checkout(price="max-USD")
    await world.settle()
    await world.spend(30, "first term")
    usage = await world.usage()
    term_end = (await world.at_chargebee("subscription", subscription_id))["current_term_end"]
    assert (usage.subscription.id, usage.subscription.item_price_id) == (subscription_id, "pro-USD")
    assert (usage.subscription.current_term_end.seconds, usage.used_this_period) == (term_end, 30)

    await world.advance(32 * DAY)
    await world.settle()
    await world.spend(5, "second term")
    usage = await world.usage()
    assert (usage.balance, usage.used_this_period) == (65, 5)


async def test_without_a_subscription_the_period_is_the_month(world):
    await world.buy()
    await world.spend(30, "this month")
    assert (await world.usage()).used_this_period == 30
    await world.advance(32 * DAY)
    assert (await world.usage()).used_this_period == 0


async def test_a_repeated_spend_gets_its_first_answer(world):
    await world.buy()
    first = await world.spend(30, "key", description="render")
    await world.spend(70, "the rest")
    assert await world.spend(30, "key", description="render") == first
    assert (first.balance, await world.balance()) == (70, 0)
    assert (await refusal(world.spend(31, "key", description="render")))[0] == "ALREADY_EXISTS"
    assert (await refusal(world.spend(30, "key", description="other")))[0] == "ALREADY_EXISTS"


async def test_too_few_credits_take_nothing_and_leave_the_key_free(world):
    assert (await refusal(world.spend(1, "key")))[0] == "FAILED_PRECONDITION"
    await world.buy()
    assert (await refusal(world.spend(101, "key")))[0] == "FAILED_PRECONDITION"
    assert (await world.spend(100, "key")).balance == 0


async def test_spends_at_once_never_overdraw_and_keys_count_once(world):
    await world.buy()
    calls = [world.spend(7, f"key-{number % 20}") for number in range(60)]
    answers = await asyncio.gather(*calls, return_exceptions=True)
    assert len({answer.entry_id for answer in answers if not isinstance(answer, Exception)}) == 14
    assert await world.balance() == 2


@pytest.mark.parametrize(
    ("method", "fields", "named"),
    [
        ("GetCurrentUsage", {"user_id": ""}, "user_id"),
        ("GetCurrentUsage", {"user_id": "  "}, "user_id"),
        ("GetCurrentUsage", {"user_id": "u" * 256}, "user_id"),
        ("GetCurrentUsage", {"user_id": "a\0b"}, "user_id"),
        ("SubmitPaidInvoice", {"payment_id": "p"}, "user_id"),
        ("SubmitPaidInvoice", {"user_id": "u"}, "payment_id and invoice_id"),
        ("SubmitPaidInvoice", {"user_id": "u", "payment_id": "p" * 256}, "payment_id"),
        ("SubmitPaidInvoice", {"user_id": "u", "invoice_id": ".."}, "invoice_id"),
        ("SpendCredits", {"user_id": "u", "credits": 0, "idempotency_key": "k"}, "credits"),
        ("SpendCredits", {"user_id": "u", "credits": -1, "idempotency_key": "k"}, "credits"),
        ("SpendCredits", {"user_id": "u", "credits": 2**63 - 1, "idempotency_key": "k"}, "credits"),
        ("SpendCredits", {"user_id": "u", "credits": 1}, "idempotency_key"),
        (
            "SpendCredits",
            {"user_id": "u", "credits": 1, "idempotency_key": "k", "description": "d" * 1001},
            "description",
        ),
        (
            "SpendCredits",
            {"user_id": "u", "credits": 1, "idempotency_key": "k", "description": "\0"},
            "description",
        ),
    ],
)
async def test_bad_input_names_its_field(world, method, fields, named):
    code, message = await refusal(world.call(method, **fields))
    assert (code, message.startswith(named)) == ("INVALID_ARGUMENT", True)


async def test_the_longest_ids_are_stored(world):
    user_id, key = "\U0001f600" * 255, "".join(chr(0x20000 + number * 37) for number in range(255))
    assert (await refusal(world.spend(1, key, user_id)))[0] == "FAILED_PRECONDITION"
    await world.buy()
    assert (await world.spend(1, key, description="'; DROP TABLE lots; --")).balance == 99


async def test_every_call_needs_one_of_the_tokens(make_world):
    world = await make_world(service_token=f"next-token, {TOKEN}")
    for method in ("GetCurrentUsage", "SubmitPaidInvoice", "SpendCredits"):
        for header in (
            None,
            "",
            "Bearer",
            "Bearer ",
            "Bearer wrong",
            TOKEN,
            f"Basic {TOKEN}",
            f"Bearer {TOKEN}x",
        ):
            metadata = () if header is None else (("authorization", header),)
            assert (await refusal(world.call(method, metadata=metadata, user_id="u")))[0] == "UNAUTHENTICATED"
    answer = await world.call(
        "GetCurrentUsage", metadata=(("authorization", "bearer next-token"),), user_id="u"
    )
    assert answer.HasField("usage")


async def is_serving(world, service=""):
    answer = await health_pb2_grpc.HealthStub(world.channel).Check(
        health_pb2.HealthCheckRequest(service=service)
    )
    return answer.status == answer.SERVING


async def test_health_and_reflection_are_open(world):
    assert await is_serving(world, "paidup.v1.BillingService")
    request = reflection_pb2.ServerReflectionRequest(list_services="")
    [answer] = [
        a
        async for a in reflection_pb2_grpc.ServerReflectionStub(world.channel).ServerReflectionInfo([request])
    ]
    names = {service.name for service in answer.list_services_response.service}
    assert {"paidup.v1.BillingService", "grpc.health.v1.Health"} <= names


async def test_reads_spends_and_intake_go_on_without_redis_or_the_providers(make_world):
    with Redis() as redis:
        world = await make_world(redis_url=redis.url)
        await world.buy()
        redis.stop()
        for provider in ("chargebee", "primer"):
            await world.control.add_fault(provider, "error", status=503, times=None)
        payment_id = await world.pay(await world.invoice())
        await world.work()
        assert {delivery["status"] for delivery in await world.control.webhook_deliveries()} == {200}
        assert (await world.spend(30, "key")).balance == 70
        assert (await world.balance(), await world.http_status("/health/ready")) == (70, 200)

        await world.recover()
        assert status_of(await world.submit(payment_id=payment_id)) == "PROCESSING"
        redis.start()
        await world.recover()
        assert (await world.balance(), await world.dead_letters()) == (170, [])


@pytest.mark.parametrize(("break_it", "mend_it"), [("stop", "start"), ("freeze", "thaw")])
async def test_without_postgres_nothing_is_acknowledged_and_nothing_is_lost(make_world, break_it, mend_it):
    with Postgres() as postgres:
        world = await make_world(database_url=postgres.url, database_timeout_seconds=1)
        await world.buy()
        getattr(postgres, break_it)()
        payment_id = await world.pay(await world.invoice())
        for call in (world.usage(), world.spend(1, "key"), world.submit(payment_id=payment_id)):
            assert (await refusal(call))[0] == "UNAVAILABLE"
        assert (await world.http_status("/health/ready"), await world.http_status("/health/live")) == (
            503,
            200,
        )

        async def is_reported():
            return not await is_serving(world) and len(await world.control.webhook_deliveries()) == 2

        await eventually(is_reported)
        assert (await world.control.webhook_deliveries())[-1]["status"] == 503

        getattr(postgres, mend_it)()
        await eventually(lambda: is_serving(world))
        await world.work()
        await world.spend(1, "key")
        assert sorted(await world.entries()) == [("grant", 100), ("grant", 100), ("spend", -1)]
