"""Holds, partial reversals and usage by day, as a backend and an operator meet them."""

from datetime import UTC, datetime, timedelta

import grpc
import pytest

from paidup.cutover.balances import export_balances
from paidup.reports.revenue import monthly_report
from paidup.v1 import billing_pb2 as api
from paidup.wallet import alerts, history, holds
from tests.support.calling import post, stop_clock
from tests.support.customers import NEW, OLD, assert_sound, delete, merge
from tests.support.world import DAY


async def refused(call):
    with pytest.raises(grpc.aio.AioRpcError) as error:
        await call
    return error.value.code().name, error.value.trailing_metadata()["paidup-reason"]


async def figures(world, user_id="user-1"):
    usage = await world.usage(user_id)
    return usage.balance, usage.held, usage.used_this_period


async def usage_history(world, **fields):
    answer = await world.call("GetUsageHistory", user_id="user-1", **fields)
    return [(it.date, it.feature, it.credits) for it in answer.usage]


async def test_a_hold_is_captured_once_and_the_ledger_shows_it(world):
    stop_clock(world)
    await world.buy()
    job = {"description": "A film", "feature": "render"}
    hold = await world.hold(60, "job", **job)
    assert (hold.balance, hold.expires_at.ToDatetime(UTC)) == (40, world.clock.now() + timedelta(hours=1))
    assert await figures(world) == (40, 60, 0)
    assert await refused(world.hold(41, "other")) == ("FAILED_PRECONDITION", "too_few_credits")
    assert await refused(world.capture(hold, 61)) == ("INVALID_ARGUMENT", "more_than_held")
    await world.buy("user-2")
    assert await refused(world.capture(hold, 1, "user-2")) == ("NOT_FOUND", "not_found")
    captured = await world.capture(hold, 45)
    await world.spend(5, "job")  # Spends have keys of their own.
    assert (captured.balance, await figures(world)) == (55, (50, 0, 50))
    assert await world.capture(hold, 45) == captured
    assert await world.hold(60, "job", **job, ttl_seconds=5) == hold
    assert await refused(world.hold(60, "job", description="A film")) == ("ALREADY_EXISTS", "key_reused")
    for call in (world.capture(hold, 44), world.release(hold)):
        assert await refused(call) == ("FAILED_PRECONDITION", "hold_captured")

    entries = (await world.call("ListLedgerEntries", user_id="user-1")).entries[1:4]
    assert [(it.kind, it.credits, it.balance_after, it.reason, it.feature) for it in entries] == [
        (api.LEDGER_ENTRY_KIND_SPEND, -45, 55, "A film", "render"),
        (api.LEDGER_ENTRY_KIND_RELEASE, 60, 100, "Hold captured", ""),
        (api.LEDGER_ENTRY_KIND_HOLD, -60, 40, "A film", "render"),
    ]
    assert ({it.hold_id for it in entries}, entries[0].id) == ({hold.hold_id}, captured.entry_id)
    await assert_sound(world)


async def test_a_hold_that_is_released_or_left_to_expire_costs_nothing(world):
    stop_clock(world)
    for user_id in ("user-1", "idle"):
        await world.buy(user_id)
    released, left = await world.hold(30, "released"), await world.hold(20, "left", ttl_seconds=60)
    await world.hold(20, "left", "idle", ttl_seconds=60)
    assert [(await world.release(released)).balance for _ in range(2)] == [80, 80]
    await world.advance(60)
    assert await figures(world) == (100, 0, 0)
    for hold, credits, key, why in ((released, 30, "released", "released"), (left, 20, "left", "expired")):
        for call in (world.capture(hold, 1), world.hold(credits, key)):
            assert await refused(call) == ("FAILED_PRECONDITION", f"hold_{why}")
    assert (await world.release(left)).balance == 100
    await holds.expire_holds(world.app)
    assert await world.entries("idle") == [("grant", 100), ("hold", -20), ("release", 20)]


async def test_bad_requests_name_their_field(world):
    await world.buy()
    entry_id = (await world.spend(5, "job")).entry_id
    new = {"credits": 1, "idempotency_key": "k"}
    for method, fields, named in [
        ("HoldCredits", new | {"credits": 0}, "credits"),
        ("HoldCredits", new | {"idempotency_key": ""}, "idempotency_key"),
        ("HoldCredits", new | {"ttl_seconds": -1}, "ttl_seconds"),
        ("HoldCredits", new | {"ttl_seconds": 7 * DAY + 1}, "ttl_seconds"),
        ("HoldCredits", new | {"feature": "x" * 65}, "feature"),
        ("SpendCredits", new | {"feature": "a\0b"}, "feature"),
        ("CaptureHold", {"hold_id": "1"}, "credits"),
        ("ReleaseHold", {}, "hold_id"),
        ("ReverseSpend", {"entry_id": entry_id, "credits": 0, "reversal_key": "k"}, "credits"),
        ("ReverseSpend", {"entry_id": entry_id, "credits": 0}, "credits"),
        ("ReverseSpend", {"entry_id": entry_id, "reversal_key": "k"}, "credits"),
        ("ReverseSpend", {"entry_id": entry_id, "credits": 1}, "reversal_key"),
        ("GetUsageHistory", {"start_date": "2027-02-30"}, "start_date"),
        ("GetUsageHistory", {"end_date": "0001-01-01"}, "end_date"),
        ("GetUsageHistory", {"start_date": "2027-01-02", "end_date": "2027-01-01"}, "start_date"),
        ("GetUsageHistory", {"start_date": "2026-01-01", "end_date": "2027-01-02"}, "start_date"),
    ]:
        reply = await post(world, method, fields | {"user_id": "user-1"})
        assert (reply.code, reply.body["message"].split()[0]) == ("INVALID_ARGUMENT", named), fields
    for hold_id in (entry_id, "nonsense", "9" * 30):
        assert (await post(world, "ReleaseHold", {"user_id": "user-1", "hold_id": hold_id})).status == 404
    assert await figures(world) == (95, 0, 5)


async def test_usage_is_counted_by_day_and_feature(world):
    stop_clock(world)
    await world.buy(quantity=5)
    first, second = (str((world.clock.now() + timedelta(days)).date()) for days in (0, 2))
    await world.spend(7, "a", feature="chat")
    await world.spend(7, "a", feature="chat")
    await world.spend(3, "b", feature="chat")
    await world.spend(2, "c")
    await world.release(await world.hold(90, "d", feature="render"))
    hold = await world.hold(50, "e", feature="render", ttl_seconds=3 * DAY)
    await world.advance(2 * DAY)
    await world.capture(hold, 40)
    part = {"user_id": "user-1", "idempotency_key": "a", "reversal_key": "late"}
    await world.call("ReverseSpend", **part, credits=4)
    assert await refused(world.call("ReverseSpend", **part, credits=3)) == ("ALREADY_EXISTS", "key_reused")
    reversal, *_, spent, _ = (await world.call("ListLedgerEntries", user_id="user-1")).entries
    assert reversal.reversed_entry_id == spent.id

    days = [(first, "", 2), (first, "chat", 10), (second, "chat", -4), (second, "render", 40)]
    assert await usage_history(world) == days
    assert await usage_history(world, end_date=first) == days[:2]
    assert await usage_history(world, start_date=second) == days[2:]


async def test_features_past_a_day_s_fiftieth_count_as_none(world):
    stop_clock(world)
    await world.buy()
    for number in range(53):
        await world.spend(1, str(number), feature=f"job-{number}")
    await world.spend(9, "again", feature="job-0")
    counted = {feature: credits for _, feature, credits in await usage_history(world)}
    assert (len(counted), counted[""], counted["job-0"], sum(counted.values())) == (51, 3, 10, 62)


async def test_the_monthly_report_counts_held_credits_as_outstanding(world):
    async def month(at):
        start = datetime(at.year, at.month, 1, tzinfo=UTC)
        report = await monthly_report(world.app.settings, world.clock, start)
        assert report.problems == []
        lines = {line.name: (line.credits, line.money["USD"]) for line in report.lines}
        return {name: line for name, line in lines.items() if any(line)}

    now = world.clock.now()
    await world.advance(((now.replace(day=28) + timedelta(35)).replace(day=1) - now).total_seconds() - DAY)
    earlier = world.clock.now()
    await world.buy()
    _, payment_id = await world.buy("refunded")
    hold = await world.hold(60, "job", ttl_seconds=7 * DAY)
    refunded = await world.hold(100, "job", "refunded", ttl_seconds=7 * DAY)
    await world.hold(10, "open", ttl_seconds=7 * DAY)
    first = {"sold": (200, 2000), "closing": (200, 2000)}
    assert await month(earlier) == first

    await world.advance(2 * DAY)
    await world.capture(hold, 45)
    await world.control.refund_payment(payment_id)
    await world.work()
    assert await figures(world, "refunded") == (-100, 100, 0)
    await month(world.clock.now())
    await world.release(refunded, "refunded")
    assert await month(earlier) == first
    assert await month(world.clock.now()) == {
        "opening": (200, 2000),
        "spent": (-45, -450),
        "taken_back": (-100, 0),
        "debt_repaid": (0, -1000),
        "closing": (55, 550),
    }


async def test_an_export_has_each_wallet_as_if_its_holds_were_released(world):
    expiry = (world.clock.now() + timedelta(5)).replace(microsecond=0)
    gift = {"credits": 30, "idempotency_key": "gift", "reason": "Gift", "expires_at": expiry}
    for user_id, debt in (("a", 0), ("b", 50), ("c", 200)):
        await world.buy(user_id)
        await world.call("GrantCredits", user_id=user_id, **gift)
        await world.hold(130 if debt else 50, "job", user_id)
        if debt:
            await world.spend(debt, "more", user_id, allow_debt=True)
    rows = []
    await export_balances(world.app.settings, world.clock, rows.extend)
    assert rows == [("a", 30, expiry), ("a", 100, None), ("b", 80, None), ("c", -70, None)]


async def test_a_merge_and_a_deletion_in_chargebee_with_holds_open(world):
    await world.buy(OLD)
    captured, _ = await world.hold(60, "a", OLD), await world.hold(40, "b", OLD)
    await merge(world, events="all")
    await world.settle()
    assert (await figures(world, OLD), await figures(world, NEW)) == ((0, 0, 0), (0, 100, 0))
    await assert_sound(world)
    assert (await world.capture(captured, 25, OLD)).balance == 35
    await delete(world, NEW)
    await world.settle()
    assert (await figures(world, NEW))[:2] == (0, 0)
    assert (await world.entries(NEW))[-2:] == [("release", 40), ("closure", -75)]
    await assert_sound(world, ["customer_deleted"])


async def test_verification_notices_a_wallet_whose_held_credits_are_wrong(world):
    await world.buy()
    await world.hold(60, "job")
    await assert_sound(world)
    await world.database.execute("UPDATE wallets SET held = 59")
    assert [sums.agree for sums in await history.sums_of(world.database, "user-1")] == [False]


@pytest.mark.parametrize("is_usual", [True, False], ids=["short cut", "general"])
async def test_only_what_is_captured_can_start_an_automatic_top_up(world, is_usual):
    async def alerted():
        return await world.database.fetchval("SELECT count(*) FROM jobs WHERE kind = 'auto_top_up'")

    async def capture(hold, credits):
        if is_usual:
            await world.capture(hold, credits)
        else:
            await holds.capture(world.database, "user-1", int(hold.hold_id), credits, world.clock.now())

    await world.buy()
    await alerts.set_level(world.database, "user-1", 50)
    await world.release(await world.hold(100, "released"))
    first, second = await world.hold(45, "first"), await world.hold(45, "second")
    await world.spend(10, "beside")
    await capture(first, 40)
    assert (await alerts.level_of(world.database, "user-1", world.clock.now()), await alerted()) == (50, 0)
    assert not await alerts.was_last_lowered_by_others(
        world.database, "user-1", datetime(2000, 1, 1, tzinfo=UTC)
    )
    await capture(second, 1)
    assert await alerted() == 1
