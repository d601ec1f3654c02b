"""Automatic top-up. The threshold is 50, and a purchase gives 100 credits."""

import asyncio
import uuid
from contextlib import suppress
from datetime import timedelta

import pytest

from paidup.explain import service as explain_service
from paidup.infra.errors import RetryLater
from paidup.payments import sweep
from paidup.top_ups import service as top_ups
from tests.support import customers
from tests.support.calling import code
from tests.support.cards import (
    add_card,
    card_ids,
    refused,
    remove,
    set_top_up,
    statuses,
    top_up_state,
)
from tests.support.console import ACCOUNTS, Visitor
from tests.support.renewing import CHARGE
from tests.support.world import DAY

HOUR = 3600


@pytest.fixture
async def world(make_world):
    """In the first days of a month, with 60 credits, a card and an automatic top-up."""
    world = await make_world(console_accounts=ACCOUNTS)
    await world.advance((33 - world.clock.now().day) * DAY)
    await grant(world, 60)
    await add_card(world)
    await set_top_up(world)
    await world.work()
    return world


def grant(world, credits, **fields):
    key = uuid.uuid4().hex
    return world.call(
        "GrantCredits", user_id="user-1", credits=credits, idempotency_key=key, reason="A", **fields
    )


async def use(world, credits, **fields):
    await world.spend(credits, uuid.uuid4().hex, **fields)
    await world.work()


async def wait(world, seconds):
    await world.recover(seconds)
    await top_ups.sweep_top_ups(world.app)
    await world.work()


async def test_it_buys_each_time_that_a_spend_goes_below_the_threshold(world):
    await use(world, 10)
    assert await statuses(world) == []
    await use(world, 1)
    assert await world.balance() == 149
    await use(world, 100)
    top_up = (await world.usage()).auto_top_up
    assert (await world.balance(), top_up.state, top_up.bought_this_month) == (149, "on", 2)
    assert {it["paymentMethod"]["paymentType"] for it in await world.control.payments()} == {"UNSCHEDULED"}
    await customers.assert_sound(world)


async def test_a_burst_on_several_replicas_causes_one_charge(world, make_world):
    other = await make_world()

    async def burst(replica):
        for _ in range(10):
            await use(replica, 1)
            with suppress(RetryLater):
                await top_ups.auto_top_up(replica.app, "user-1")

    await asyncio.gather(*(burst(replica) for replica in (world, other, world, other)))
    await wait(world, 60)
    assert (await statuses(world), await world.balance()) == (["SETTLED"], 120)


async def test_only_the_first_low_spend_writes_a_job_and_other_users_write_none(world):
    await world.buy("user-2")
    await world.spend(100, "all", "user-2")
    for key in "abc":
        await world.spend(15, key)
    rows = await world.database.fetch(
        "SELECT subject, revision FROM jobs WHERE kind = 'auto_top_up' AND state = 'waiting'"
    )
    assert [tuple(row) for row in rows] == [("user-1", 0)]


async def test_it_buys_when_it_is_set_below_the_threshold(world):
    assert (await set_top_up(world, threshold=200)).state == "buying"
    await world.work()
    assert (await world.balance(), await top_up_state(world)) == (260, ("on", ""))


async def test_it_buys_at_the_moment_of_an_expiry(world):
    await grant(world, 100, expires_at=world.clock.now() + timedelta(seconds=30))
    await set_top_up(world, threshold=100)
    await wait(world, 0)
    assert await statuses(world) == []
    await world.recover(31)
    assert await world.balance() == 160


async def test_the_cap_holds_for_the_month_even_if_it_is_set_again(world):
    await set_top_up(world, threshold=1000, max_per_month=2)
    await world.work()
    await set_top_up(world, item_price_id="")
    top_up = await set_top_up(world, threshold=1000, max_per_month=2)
    await use(world, 1)
    assert (await world.balance(), top_up.state, top_up.reason) == (259, "waiting", "monthly_limit")
    assert top_up.next_attempt_at.ToDatetime().day == 1
    await wait(world, top_up.next_attempt_at.seconds - world.clock.now().timestamp() + 1)
    assert await world.balance() == 459


@pytest.mark.parametrize("delay", ["unsettled", "unanswered", "not recorded"])
async def test_no_second_purchase_is_made_before_the_first_has_landed(world, delay):
    if delay == "unsettled":
        await world.control.plan_charges("user-1", [{"status": "SETTLING"}])
    elif delay == "unanswered":
        await world.control.add_fault(**CHARGE, kind="lost_request")
    else:
        await world.control.add_fault("chargebee", "error", path="record_payment", status=503, times=None)
    await use(world, 20)
    await use(world, 20)
    await set_top_up(world)
    await top_ups.auto_top_up(world.app, "user-1")
    assert (await world.balance(), await top_up_state(world)) == (20, ("buying", ""))
    if delay == "unsettled":
        await world.control.set_payment_status((await world.control.payments())[0]["id"], "SETTLED")
    for _ in range(2):
        await wait(world, 200)
    assert (await statuses(world), await world.balance(), await top_up_state(world)) == (
        ["SETTLED"],
        120,
        ("on", ""),
    )


async def test_soft_declines_back_off_and_end_in_a_pause(world):
    await world.control.plan_charges("user-1", [{"decline": "INSUFFICIENT_FUNDS", "times": 4}])
    await use(world, 20)
    assert await top_up_state(world) == ("waiting", "insufficient_funds")
    for tries, seconds in enumerate((HOUR, DAY, 3 * DAY), start=1):
        await wait(world, seconds - 300)
        await use(world, 1)
        assert len(await statuses(world)) == tries
        await wait(world, 301)
    await wait(world, 40 * DAY)
    assert (await statuses(world), await top_up_state(world)) == (
        ["DECLINED"] * 4,
        ("paused", "insufficient_funds"),
    )


@pytest.mark.parametrize(
    ("planned", "reason", "cure", "pays"),
    [
        ({"decline": "EXPIRED_CARD"}, "expired_card", add_card, True),
        ({"decline": "EXPIRED_CARD"}, "expired_card", set_top_up, True),
        ({"required_action": "3DS_AUTHENTICATION"}, "authentication_required", set_top_up, True),
        ({"decline": "LOST_OR_STOLEN_CARD"}, "declined", add_card, True),
        ({"decline": "LOST_OR_STOLEN_CARD"}, "declined", set_top_up, False),
    ],
)
async def test_a_hard_decline_pauses_it_until_the_user_acts(world, planned, reason, cure, pays):
    await world.control.plan_charges("user-1", [planned])
    await use(world, 20)
    await wait(world, 10 * DAY)
    await use(world, 1)
    assert (len(await statuses(world)), await top_up_state(world)) == (1, ("paused", reason))
    await cure(world)
    await world.work()
    assert await world.balance() == (139 if pays else 39)
    assert len(await statuses(world)) == 1 + pays


async def test_setting_it_again_and_again_gets_three_declines_a_day_and_blocks_no_checkout(world):
    await world.control.plan_charges("user-1", [{"decline": "DO_NOT_HONOR", "times": None}])
    for _ in range(5):
        await set_top_up(world, threshold=100)
        await world.work()
    assert (await statuses(world), await top_up_state(world)) == (
        ["DECLINED"] * 3,
        ("waiting", "too_many_declines"),
    )
    await world.subscribe()
    await world.open_checkout(price="topup-USD")


async def test_a_charge_that_primer_turns_away_is_made_later(world):
    await world.control.add_fault(**CHARGE, kind="error", status=403)
    await use(world, 20)
    assert await top_up_state(world) == ("waiting", "not_charged")
    await wait(world, 301)
    assert (await statuses(world), await world.balance()) == (["SETTLED"], 140)


@pytest.mark.parametrize("body", ["{}", '{"estimate": 7}'])
async def test_an_estimate_that_cannot_be_read_is_asked_for_again(world, body):
    await world.control.add_fault("chargebee", "garbage", path="/estimates", body=body)
    await use(world, 20)
    assert await statuses(world) == []
    await world.recover()
    assert (await statuses(world), await world.balance()) == (["SETTLED"], 140)


async def test_a_clawback_causes_no_charge_but_the_next_spend_does(world):
    _, payment_id = await world.buy()
    await use(world, 50)
    await world.control.refund_payment(payment_id)
    await world.work()
    await top_ups.auto_top_up(world.app, "user-1")
    assert (await world.balance(), await top_up_state(world)) == (10, ("on", ""))
    await use(world, 1)
    assert await world.balance() == 109


@pytest.mark.parametrize("reason", ["disputed", "refunded"])
async def test_taking_a_purchase_back_pauses_it(world, reason):
    await use(world, 20)
    [payment] = await world.control.payments()
    await (world.control.send_dispute if reason == "disputed" else world.control.refund_payment)(
        payment["id"]
    )
    await world.work()
    assert await top_up_state(world) == ("paused", reason)
    await use(world, 1)
    assert await world.balance() == 39
    await set_top_up(world)
    await world.work()
    assert await world.balance() == 139


@pytest.mark.parametrize("is_polled", [True, False])
@pytest.mark.parametrize(
    ("change", "reasons"),
    [
        ({"price": 1001}, {"price_increased"}),
        ({"status": "archived"}, {"not_for_sale", "refused_by_chargebee"}),
    ],
)
async def test_worse_terms_pause_it(world, change, reasons, is_polled):
    await world.control.update_price("topup-USD", **change)
    if is_polled:
        await world.poll()
    await use(world, 20)
    state, reason = await top_up_state(world)
    assert (await statuses(world), state, reason in reasons) == ([], "paused", True)
    await world.control.update_price("topup-USD", price=900, status="active")
    await world.poll()
    await wait(world, 7 * HOUR)
    assert ([it["amount"] for it in await world.control.payments()], await world.balance()) == ([900], 140)


async def test_removing_the_last_card_pauses_it(world):
    await remove(world, (await card_ids(world))[0])
    await use(world, 20)
    assert await top_up_state(world) == ("paused", "no_payment_method")
    await add_card(world)
    await world.work()
    assert await world.balance() == 140


@pytest.mark.parametrize("is_noticed", [True, False])
@pytest.mark.parametrize("fate", ["merged", "deleted"])
async def test_a_customer_who_is_gone_is_not_charged(world, fate, is_noticed):
    await world.buy()
    await (customers.merge if fate == "merged" else customers.delete)(world, "user-1")
    if is_noticed:
        await world.settle()
        await customers.collect(world, "user-1")
    await use(world, 150, allow_debt=True)
    if fate == "merged" and not is_noticed:
        # The customer still exists, and so does the wallet. What is bought follows the merge.
        await customers.collect(world, "user-1")
        assert await world.balance(customers.NEW) == 110
    else:
        assert (await statuses(world), await top_up_state(world)) == (
            ["SETTLED"],
            ("paused", f"customer_{fate}"),
        )
    assert not (await world.usage(customers.NEW)).HasField("auto_top_up")


async def test_nor_is_one_who_was_deleted_unnoticed_before_any_invoice(world):
    await world.open_checkout()
    await customers.delete(world, "user-1")
    await use(world, 20)
    assert (await statuses(world), await top_up_state(world)) == ([], ("paused", "customer_deleted"))
    assert await world.listed("customer") == []


async def test_a_read_only_replica_buys_nothing(world, make_world):
    await world.spend(20, "key")
    reader = await make_world(read_only=True)
    await reader.work()
    assert await refused(set_top_up(reader)) == ("FAILED_PRECONDITION", "read_only")
    assert await statuses(world) == []
    await sweep.release_read_only_jobs(world.app)
    await world.work()
    assert await world.balance() == 140


async def test_a_job_that_died_is_taken_up_again(world):
    await world.control.add_fault("primer", "error", path="/payment-instruments", status=400)
    await use(world, 20)
    assert await world.dead_letters() == [("auto_top_up", "user-1", "fatal")]
    await world.database.execute("UPDATE jobs SET dead_reason = 'max_retries_exceeded' WHERE state = 'dead'")
    await wait(world, HOUR)
    assert await world.balance() == 140


async def test_switching_it_off_outlasts_a_late_repeat(world):
    await set_top_up(world, idempotency_key="on")
    await set_top_up(world, item_price_id="")
    await set_top_up(world, idempotency_key="on")
    assert await refused(set_top_up(world, idempotency_key="on", threshold=1)) == (
        "ALREADY_EXISTS",
        "key_reused",
    )
    await use(world, 60)
    assert ((await world.usage()).HasField("auto_top_up"), await statuses(world)) == (False, [])


async def test_bad_input_changes_nothing(world):
    before = (await world.usage()).auto_top_up
    for fields, reason in [
        ({"threshold": 0}, "invalid_argument"),
        ({"threshold": 10**15 + 1}, "invalid_argument"),
        ({"max_per_month": 0}, "invalid_argument"),
        ({"max_per_month": 101}, "invalid_argument"),
        ({"user_id": "x" * 51}, "invalid_argument"),
        ({"item_price_id": "unknown"}, "not_found"),
        ({"item_price_id": "pro-USD"}, "not_a_top_up"),
        ({"user_id": "user-2"}, "no_payment_method"),
    ]:
        assert (await refused(set_top_up(world, **fields)))[1] == reason, fields
    assert (await world.usage()).auto_top_up == before


async def test_an_end_user_sets_only_their_own(make_world, issuer):
    world = await make_world(**issuer.settings)
    assert [await code(world, issuer.token(), "SetAutoTopUp", it) for it in ("user-1", "user-2")] == [
        "OK",
        "PERMISSION_DENIED",
    ]


async def test_operators_see_it(world):
    await world.control.plan_charges("user-1", [{"decline": "EXPIRED_CARD"}])
    await use(world, 20)
    [explanation] = (await explain_service.explain(world.app, "user-1")).explanations
    words = "Buys topup-USD below 50 credits; 0 of 5 this month. Paused: expired_card."
    assert [it.words for it in explanation.verdicts if it.outcome == "auto_top_up"] == [words]
    assert any("automatic top-up" in event.text for event in explanation.timeline)
    async with Visitor.at(world.http_url) as operator:
        await operator.sign_in("on-call")
        assert words in (await operator.get("wallet", user="user-1")).text


async def test_a_hold_buys_nothing_until_it_is_captured(world):
    hold = await world.hold(55, "job")
    await set_top_up(world)  # Which decides again.
    await world.work()
    assert await world.balance() == 5
    await world.capture(hold, 11)
    await world.work()
    assert await world.balance() == 149


async def test_a_lost_charge_is_not_sent_again_once_the_top_up_is_switched_off(world):
    await world.control.add_fault(**CHARGE, kind="lost_request")
    await use(world, 20)
    await set_top_up(world, item_price_id="")
    for _ in range(3):
        await wait(world, 600)
    assert await statuses(world) == []
