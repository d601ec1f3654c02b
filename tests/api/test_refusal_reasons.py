"""What a program, and what an end user, can tell from an answer."""

import re
from pathlib import Path

import grpc
import pytest

from paidup.api import errors
from paidup.infra import audit
from paidup.infra.errors import RedisUnavailable, RefusalReason
from paidup.providers.errors import BudgetUnknown
from paidup.v1 import billing_pb2 as api
from tests.support.calling import SERVICE, post
from tests.support.client import TOKEN

SPEND = {"user_id": "user-1", "credits": 5, "idempotency_key": "job"}


@pytest.mark.parametrize(("read_only", "reason"), [(False, "too_few_credits"), (True, "read_only")])
async def test_a_refusal_has_the_same_reason_on_both_transports(make_world, read_only, reason):
    world = await make_world(read_only=read_only)
    with pytest.raises(grpc.aio.AioRpcError) as refused:
        await world.call("SpendCredits", **SPEND)
    reply = await post(world, "SpendCredits", SPEND)
    assert refused.value.trailing_metadata()["paidup-reason"] == reason
    assert (reply.body["reason"], reply.headers["Paidup-Reason"]) == (reason, reason)


def test_the_manual_lists_every_reason():
    listed = set(re.findall(r"`([a-z_]+)`", (Path(__file__).parents[2] / "docs" / "api.md").read_text()))
    outages = [*errors._OUTAGES.values(), errors._PROVIDER_OUTAGE]
    assert {*RefusalReason, *(it[1] for it in errors.REFUSALS.values()), *(it[0] for it in outages)} <= listed


@pytest.mark.parametrize("error", [RedisUnavailable(TimeoutError()), BudgetUnknown("silent")], ids=repr)
def test_a_stalled_redis_is_not_blamed_on_a_provider(error):
    refusal = errors.report(error)
    assert (refusal.reason, refusal.message) == ("redis_unavailable", "Redis is not answering; try again")


async def test_staff_s_reason_for_a_grant_is_audited_and_kept_from_its_user(make_world, issuer):
    world = await make_world(**issuer.settings)
    grant = {"user_id": "user-1", "credits": 10, "reason": "Threatens to sue"}
    await world.call("GrantCredits", **grant, idempotency_key="ticket-7", operator="support")
    await world.call("GrantCredits", **grant, idempotency_key="ticket-8", description="With our apologies")
    await world.call("SpendCredits", **SPEND)

    async def read(token):
        entries = (await post(world, "ListLedgerEntries", {"user_id": "user-1"}, token)).body["entries"]
        return [(entry["reason"], entry["idempotencyKey"]) for entry in entries]

    assert await read(issuer.token()) == [
        ("Spent", "job"),
        ("With our apologies", ""),
        ("Credits granted", ""),
    ]
    assert (await read(TOKEN))[1:] == [("Threatens to sue", "ticket-8"), ("Threatens to sue", "ticket-7")]
    assert [
        (it.operator, it.reason, it.after["balance"]) for it in await audit.latest(world.database, 5)
    ] == [
        ("service token", "Threatens to sue", 20),
        ("support", "Threatens to sue", 10),
    ]


async def test_connect_takes_binary_bodies(world):
    await world.buy()
    headers = {"Authorization": f"Bearer {TOKEN}", "Content-Type": "application/proto"}
    body = api.SpendCreditsRequest(**SPEND).SerializeToString()
    async with world.http.post(
        f"{world.http_url}/{SERVICE}/SpendCredits", data=body, headers=headers
    ) as reply:
        assert reply.content_type == "application/proto"
        assert api.SpendCreditsResponse.FromString(await reply.read()).balance == 95


async def test_a_newer_client_s_field_is_skipped_and_a_misspelling_is_not(world):
    body = {"userId": "user-1", "ofNextYear": 1}
    assert (await post(world, "GetCurrentUsage", body)).status == 400
    assert (
        await post(world, "GetCurrentUsage", body, headers={"Connect-Protocol-Version": "1"})
    ).status == 200
