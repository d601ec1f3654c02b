"""What a hold and its capture cost, in spends."""

import asyncio
import uuid
from collections.abc import AsyncIterator
from functools import partial
from statistics import median

from benchmarks import traffic
from benchmarks.figures import Row, alternate, expect, with_spread
from benchmarks.load import keep_busy
from benchmarks.plan import Plan
from benchmarks.rig import Rig, Server, cpu_seconds
from benchmarks.seeding import seed
from benchmarks.traffic import TOKEN, Traffic, Users
from benchmarks.wires import OK, GrpcWire, grpc_headers
from paidup.v1 import billing_pb2 as api

TARGET = 2.2
_HOLD, _CAPTURE = grpc_headers("HoldCredits", TOKEN), grpc_headers("CaptureHold", TOKEN)


class HoldingWire(GrpcWire):
    """Holds three credits of a user's, and then captures one, so that there is a rest to give back."""

    keeps_replies = True

    def send(self, user_id: str) -> asyncio.Future[str]:
        hold = api.HoldCreditsRequest(user_id=user_id, credits=3, idempotency_key=uuid.uuid4().hex)
        held, stream, both = super().send((_HOLD, hold.SerializeToString())), self.stream, asyncio.Future()

        def capture(_: object) -> None:
            if held.result() != OK:
                return finish(stream, held)
            hold_id = api.HoldCreditsResponse.FromString(self.replies.pop(stream)).hold_id
            request = api.CaptureHoldRequest(user_id=user_id, hold_id=hold_id, credits=1)
            captured = GrpcWire.send(self, (_CAPTURE, request.SerializeToString()))
            captured.add_done_callback(partial(finish, self.stream))

        def finish(stream: int, answer: asyncio.Future[str]) -> None:
            self.replies.pop(stream, None)
            both.set_result(answer.result())

        held.add_done_callback(capture)
        return both


async def measure(rig: Rig, plan: Plan) -> AsyncIterator[Row]:
    await seed(rig.sql, plan.wallets, plan.small_ledger)
    replica = await rig.replica()
    for name, users in (
        ("many wallets", traffic.any_of(plan.wallets)),
        ("one wallet", traffic.the_busy_user),
    ):
        yield await _compare(name, rig, plan, replica, users)


async def _compare(name: str, rig: Rig, plan: Plan, replica: Server, users: Users) -> Row:
    """By CPU time, which other work on the machine disturbs less than it does a rate.

    The ratio is taken between neighbouring rounds, which meet the same noise.
    """
    turns = (
        partial(_round, rig, plan, replica, it) for it in (Traffic(HoldingWire, users), traffic.spends(users))
    )
    sides = [rounds[1:] for rounds in await alternate(4 * plan.rounds + 1, *turns)]
    pairs, spends = ([in_server + in_postgres for in_server, in_postgres, _ in rounds] for rounds in sides)
    ratio = median(pair / spend for pair, spend in zip(pairs, spends, strict=True))
    details = []
    for side, rounds in zip(("hold and capture", "spend"), sides, strict=True):
        in_server, in_postgres, rate = map(median, zip(*rounds, strict=True))
        details.append(
            f"{side}: replica {in_server:.0f} µs, Postgres {in_postgres:.0f}; {rate:,.0f} a second"
        )
    figures = (with_spread(pairs), with_spread(spends), ratio, f"≤ {TARGET}", ratio <= TARGET, details)
    return Row(f"A hold and its capture against a spend, {name}, CPU in µs", *figures)


async def _round(rig: Rig, plan: Plan, replica: Server, sent: Traffic) -> tuple[float, float, float]:
    """Return the microseconds for each in the replica and in Postgres, and how many there were a second."""
    totals = "SELECT sum(spent), sum(held) FROM wallets"
    spent, _ = await rig.sql.fetchrow(totals)
    before = cpu_seconds(replica.pid), cpu_seconds(rig.postgres_pid)
    answers = await keep_busy(replica, sent, plan.callers, plan.round_seconds / 3)
    in_server, in_postgres = cpu_seconds(replica.pid) - before[0], cpu_seconds(rig.postgres_pid) - before[1]
    count = len(answers.served)
    expect("credits spent and held", tuple(await rig.sql.fetchrow(totals)), (spent + count, 0))
    return 1e6 * in_server / count, 1e6 * in_postgres / count, answers.rate
