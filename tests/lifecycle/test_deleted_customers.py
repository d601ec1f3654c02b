"""Deleting a customer closes the wallet, says so, and can be reversed."""

from datetime import timedelta

import pytest

from paidup.admin import corrections
from paidup.infra import audit
from paidup.infra.errors import PaidupError
from paidup.invoices import backfill, ownership
from paidup.wallet import service as wallet
from tests.support.client import refusal
from tests.support.customers import (
    NEW,
    OLD,
    SETTLED,
    assert_sound,
    balances,
    collect,
    delete,
    merge,
    merge_by_hand,
    reopen,
)
from tests.support.reconciling import ON_CALL, everything_stored
from tests.support.world import DAY


async def deleted(world, user_id=OLD):
    await delete(world, user_id)
    await world.settle()


async def as_schema_5_left_it(world):
    await world.database.execute("UPDATE deleted_customers SET deleted_invoice_ids = NULL")
    await world.database.execute("DELETE FROM findings WHERE kind = 'customer_deleted'")


@pytest.mark.parametrize("in_full", [False, True])
async def test_forfeited_credits_are_a_finding_and_come_back(world, in_full):
    await world.control.configure(announce_customer_deletion_in_full=in_full)
    _, payment_id = await world.buy(OLD)
    await world.subscribe(OLD)
    await world.invoice(OLD)
    expiry = world.clock.now() + timedelta(days=5)
    await wallet.grant(world.database, OLD, 50, "gift", "Sorry", expiry, world.clock.now())
    await world.spend(20, "a", OLD)
    await world.settle()
    await deleted(world)
    assert await world.balance(OLD) == 0
    await assert_sound(world, ["customer_deleted"])
    reversal = {"user_id": OLD, "idempotency_key": "a"}
    assert (await refusal(world.call("ReverseSpend", **reversal)))[0] == "FAILED_PRECONDITION"

    before = await everything_stored(world)
    assert [it.balance_after for it in await reopen(world, apply=False)] == [230]
    assert await everything_stored(world) == before
    await reopen(world)
    assert (await world.entries(OLD))[-2:] == [("closure", -230), ("reopening", 230)]
    audited = await audit.latest(world.database, 5, user_id=OLD)
    assert [it.action for it in audited] == ["reopen_wallet", "grant_credits"]
    assert list((await world.usage(OLD)).overdue) == []
    await collect(world, OLD)
    await assert_sound(world)
    with pytest.raises(PaidupError, match="is not closed"):
        await reopen(world)

    await world.call("ReverseSpend", **reversal)
    assert await world.balance(OLD) == 250
    await world.advance(6 * DAY)
    await world.control.refund_payment(payment_id, 400)
    await world.settle()
    assert await world.balance(OLD) == 160


async def test_an_empty_wallet_closes_with_no_finding_and_a_debt_comes_back(world):
    await world.buy(OLD)
    await world.spend(130, "a", OLD, allow_debt=True)
    await deleted(world)
    await assert_sound(world)
    await reopen(world)
    assert await world.balance(OLD) == -30
    await assert_sound(world)


@pytest.mark.parametrize("is_old_closure", [False, True])
async def test_what_had_gone_before_or_went_meanwhile_stays_gone(world, is_old_closure):
    _, refunded_before = await world.buy(OLD)
    _, refunded_meanwhile = await world.buy(OLD)
    deleted_singly = await world.invoice(OLD)
    await world.pay_by_transfer(deleted_singly)
    await world.settle()
    await world.control.refund_payment(refunded_before, 300)
    await world.control.patch("invoice", deleted_singly, {"deleted": True})
    await world.settle()
    assert await world.balance(OLD) == 170
    await deleted(world)
    if is_old_closure:
        await as_schema_5_left_it(world)
    await world.control.refund_payment(refunded_meanwhile, 500)
    await world.settle()
    await reopen(world)
    assert await world.balance(OLD) == 120


async def test_what_had_expired_is_not_taken_again_after_reopening(world):
    await world.control.create_price(
        "brief-USD", item_type="charge", metadata={"credits": 100, "credits_expire": 5}
    )
    payment_id = await world.pay(await world.invoice(OLD, "brief-USD"), user_id=OLD)
    await world.buy(OLD)
    await world.spend(30, "a", OLD)
    await world.advance(6 * DAY)
    await deleted(world)
    await reopen(world)
    assert await world.balance(OLD) == 100
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert await world.balance(OLD) == 70


async def test_what_the_old_system_granted_is_not_granted_by_reopening(control, make_world):
    [purchase] = await control.create_purchases("topup-USD", 1, 1)
    await control.advance_clock(3600)
    world = await make_world()
    await backfill.run(world.app)
    user_id = (await world.at_chargebee("invoice", purchase["invoice_id"]))["customer_id"]
    await wallet.grant(world.database, user_id, 40, "gift", "Sorry", None, world.clock.now())
    await deleted(world, user_id)
    await reopen(world, user_id)
    assert await world.balance(user_id) == 40


async def test_an_id_that_was_used_again_keeps_both_lives(world):
    await world.buy(OLD)
    await deleted(world)
    await world.buy(OLD, quantity=2)
    await reopen(world)
    assert await world.balance(OLD) == 300
    await assert_sound(world)
    await deleted(world)
    await assert_sound(world, ["customer_deleted"])
    await reopen(world)
    assert await world.balance(OLD) == 300
    await assert_sound(world)


@pytest.mark.parametrize("had_bought", [False, True])
async def test_a_deletion_that_is_heard_late_leaves_what_was_bought_since(world, had_bought):
    await world.app.chargebee.create_customer_if_absent(OLD)
    if had_bought:
        await world.buy(OLD)
        await world.spend(100, "old", OLD)
    await wallet.grant(world.database, OLD, 50, "gift", "Welcome", None, world.clock.now())
    await world.settle()
    await delete(world)
    await world.buy(OLD, quantity=2)
    await world.spend(80, "new", OLD)
    await world.settle()
    assert await world.balance(OLD) == 170
    await assert_sound(world)
    await reopen(world)
    assert await world.balance(OLD) == 170
    await assert_sound(world)


@pytest.mark.parametrize("owed_for", ["a spend", "a refund", "a refund since", "its deleted invoice"])
async def test_what_was_bought_since_a_deletion_pays_no_earlier_debt(world, owed_for):
    await world.control.configure(announce_customer_deletion_in_full=owed_for == "its deleted invoice")
    _, payment_id = await world.buy(OLD)
    await world.spend(130 if owed_for == "a spend" else 100, "old", OLD, allow_debt=True)
    if owed_for == "a refund":
        await world.control.refund_payment(payment_id)
    await world.settle()
    await delete(world)
    await world.buy(OLD, quantity=2)
    if owed_for == "a refund since":
        await world.control.refund_payment(payment_id)
        await world.work()
    if owed_for == "its deleted invoice":
        await world.hear(*[it for it in await world.listed("event") if it["event_type"] == "invoice_deleted"])
    owed = 30 if owed_for == "a spend" else 100
    assert await world.balance(OLD) == 200 - owed
    await world.settle()
    assert await world.balance(OLD) == 200
    await assert_sound(world)
    await reopen(world)
    assert await world.balance(OLD) == 200 - owed


async def test_merging_a_reused_id_leaves_its_forfeit_behind(world):
    await world.buy(OLD)
    await deleted(world)
    await world.buy(OLD, quantity=2)
    await merge(world, events="all")
    await world.settle()
    assert await balances(world) == (0, 200)
    await reopen(world)
    assert await balances(world) == (100, 200)
    await assert_sound(world)


async def test_goodwill_alone_shows_no_merge_so_an_operator_moves_it(world):
    await world.app.chargebee.create_customer_if_absent(OLD)
    await wallet.grant(world.database, OLD, 50, "gift", "Welcome", None, world.clock.now())
    await merge(world)
    await deleted(world)
    assert await world.findings() == ["customer_deleted"]
    await merge_by_hand(world)
    assert await balances(world) == (0, 50)
    await assert_sound(world)
    with pytest.raises(PaidupError, match="already been merged"):
        await merge_by_hand(world)
    with pytest.raises(PaidupError, match="no customer nobody"):
        await merge_by_hand(world, new="nobody")


async def test_the_upgrade_reports_old_closures(world):
    await world.buy(OLD)
    await world.buy(NEW)
    await world.spend(100, "a", NEW)
    await deleted(world)
    await deleted(world, NEW)
    await as_schema_5_left_it(world)
    for by, found in ((None, []), (ON_CALL, ["customer_deleted"])):
        await corrections.run(world.app, by)
        assert await world.findings() == found
    await assert_sound(world, ["customer_deleted"])


@pytest.mark.parametrize("events", ["all", "none"])
@pytest.mark.parametrize("bought", ["plan", "top-up"])
@pytest.mark.parametrize("is_closed", [False, True])
async def test_the_upgrade_carries_out_merges_that_were_ignored(
    world, monkeypatch, events, bought, is_closed
):
    await (world.subscribe(OLD) if bought == "plan" else world.buy(OLD))
    await world.spend(30, "a", OLD)
    await world.settle()

    async def see_nothing(_sql, _chargebee, user_id, *, is_deleted):
        return ownership.OwnerCheck(user_id, None, is_deleted=is_deleted)

    with monkeypatch.context() as schema_5:
        schema_5.setattr(ownership, "check_owner", see_nothing)
        await merge(world, events=events)
        await (collect(world, NEW) if events == "none" and not is_closed else world.settle())
        if is_closed:
            await deleted(world)
            await as_schema_5_left_it(world)
    assert await balances(world) == (0 if is_closed else 70, 0)

    await world.database.execute("UPDATE invoices SET under_old_rules = true")  # As the migration does.
    await world.advance(SETTLED)
    for by in (None, ON_CALL, ON_CALL):
        await corrections.run(world.app, by)
    if (events, bought, is_closed) == ("all", "plan", False):  # Its event makes it look like a move.
        assert (await balances(world), await world.findings()) == ((70, 0), ["customer_emptied"])
    else:
        assert await balances(world) == (0, 70)
        await assert_sound(world)
