"""wallet-recovery-collect and replay. Events are lost throughout, as they are when the service is down."""

import pytest

from paidup.providers.errors import CallFailed
from paidup.reconciliation import repair
from tests.support.books import assert_wallets_add_up
from tests.support.databases import every_row


@pytest.fixture(autouse=True)
async def _nothing_is_heard(control):
    await control.configure(drop_events=True, webhook_mode="drop")


def actions(report):
    return [step.action for step in report.steps if step.action != "refresh_mirror"]


async def lost_payment(world):
    await world.pay((await world.checkout())[1])


async def lost_event(world):
    await world.pay_by_transfer(await world.invoice())


async def paid_twice(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id)
    await world.pay(invoice_id)


async def paid_in_parts(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id, 400)
    await world.pay(invoice_id, 700)


async def partly_refunded(world):
    await world.control.refund_payment(await world.pay(await world.invoice()), 300)


async def refunded_in_chargebee(world):
    invoice_id = await world.invoice()
    await world.submit(payment_id=await world.pay(invoice_id))
    await world.refund_in_chargebee(invoice_id, 1000)


async def paid_without_a_customer(world):
    await world.pay(await world.invoice(), user_id=None)


async def catalog_fixed(world):
    await world.control.patch("item_price", "topup-USD", {"metadata": {"credits": "lots"}})
    await world.submit(payment_id=await world.pay(await world.invoice()))
    await world.control.patch("item_price", "topup-USD", {"metadata": {"credits": 100}})


async def not_settled(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id, status="DECLINED")
    await world.pay(invoice_id, status="AUTHORIZED")


@pytest.mark.parametrize(
    ("arrange", "steps", "balances", "findings"),
    [
        (lost_payment, ["record_payment", "grant_credits", "start_subscription"], (0, 100), []),
        (lost_event, ["grant_credits"], (0, 100), []),
        (paid_twice, ["record_payment", "flag_payment", "grant_credits"], (0, 100), ["duplicate_payment"]),
        (paid_in_parts, ["record_payment", "record_payment", "grant_credits"], (0, 100), ["overpayment"]),
        (partly_refunded, ["record_payment", "grant_credits", "record_return"], (0, 70), []),
        (refunded_in_chargebee, ["take_back_credits"], (100, 0), []),
        (paid_without_a_customer, ["flag_payment"], (0, 0), ["customer_mismatch"]),
        (catalog_fixed, ["advance_payment", "grant_credits"], (0, 100), []),
        (not_settled, ["advance_payment"], (0, 0), []),
    ],
)
async def test_the_preview_changes_nothing_and_apply_does_what_it_said_once(
    world, arrange, steps, balances, findings
):
    await arrange(world)
    await world.control.clear_requests()
    before = await every_row(world.database)
    preview = await repair.repair_user(world.app, "user-1", apply=False)
    assert await every_row(world.database) == before
    assert await world.requests(method="POST") == []

    applied = await repair.repair_user(world.app, "user-1", apply=True)
    for report in (preview, applied):
        assert (actions(report), report.errors) == (steps, [])
        assert (report.balance_before, report.balance_after) == balances
        assert [finding.kind for finding in report.findings] == findings
    assert await world.balance() == balances[1]
    assert await world.requests("primer", "POST") == []
    await assert_wallets_add_up(world.database)

    await world.control.clear_requests()
    repaired = await every_row(world.database)
    again = await repair.repair_user(world.app, "user-1", apply=True)
    assert (again.steps, [finding.kind for finding in again.findings]) == ([], findings)
    assert await every_row(world.database) == repaired
    assert await world.requests(method="POST") == []


async def test_a_payment_is_recovered_although_chargebee_s_lists_lag(world):
    await world.control.configure(chargebee_list_lag_seconds=300)
    await lost_payment(world)
    await repair.repair_user(world.app, "user-1", apply=True)
    usage = await world.usage()
    assert (usage.balance, usage.subscription.status) == (100, "active")


async def test_a_lost_reply_during_a_repair_is_seen_through(world):
    await lost_payment(world)
    await world.control.add_fault("chargebee", "lost_reply", method="POST", times=2)
    report = await repair.repair_user(world.app, "user-1", apply=True)
    assert (report.errors, report.balance_after, len(await world.recorded())) == ([], 100, 1)


async def test_a_provider_s_outage_is_an_error_and_no_clean_report(world):
    await lost_payment(world)
    await world.control.add_fault("primer", "error", status=503, times=None)
    report = await repair.repair_user(world.app, "user-1", apply=True)
    assert "Primer" in report.errors[0]
    assert (report.balance_after, await world.balance()) == (None, 0)


async def test_unknown_ids_are_said_to_be_unknown(world):
    await world.control.create_customer("idle")
    assert (await repair.repair_user(world.app, "idle", apply=True)).found
    assert not (await repair.repair_user(world.app, "nobody", apply=True)).found
    assert [report.found for report in await repair.replay(world.app, "nothing", apply=True)] == [False]


@pytest.mark.parametrize("kind", ["payment", "invoice", "subscription"])
async def test_replay_takes_any_id_and_touches_only_what_it_names(world, kind):
    subscription_id, invoice_id = await world.checkout()
    ids = {"payment": await world.pay(invoice_id), "invoice": invoice_id, "subscription": subscription_id}
    await world.pay(await world.invoice())
    [report] = await repair.replay(world.app, ids[kind], apply=True)
    assert (report.kind, actions(report)) == (kind, ["record_payment", "grant_credits", "start_subscription"])
    usage = await world.usage()
    assert (usage.balance, usage.subscription.status) == (100, "active")


async def test_replay_stuck_starts_what_the_watchdog_would(world):
    stuck, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.checkout("unpaid")
    await world.staff(f"/invoices/{(await world.checkout('written-off'))[1]}/write_off")
    await world.pay_by_transfer((await world.checkout("next-month", parked=False, start_in_days=30))[1])

    for apply in (False, True):
        assert [report.id for report in await repair.replay_stuck(world.app, apply=apply)] == [stuck]
        assert [row["id"] for row in await world.listed("subscription", status="active")] == [stuck] * apply
    assert await repair.replay_stuck(world.app, apply=True) == []


@pytest.mark.parametrize(("first_was_credited", "balance"), [(True, 400), (False, 600)])
async def test_preview_matches_apply_after_a_catalog_change(world, first_was_credited, balance):
    first = await world.pay(await world.invoice())
    if first_was_credited:
        await world.submit(payment_id=first)
    await world.control.patch("item_price", "topup-USD", {"metadata": {"credits": 300}})
    await world.pay(await world.invoice(), webhook=False)
    preview = await repair.repair_user(world.app, "user-1", apply=False)
    done = await repair.repair_user(world.app, "user-1", apply=True)
    await world.settle()
    assert preview.balance_after == done.balance_after == await world.balance() == balance


async def test_preview_matches_apply_after_a_failed_claim(world):
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, webhook=False)
    await world.control.refund_payment(payment_id, 300, webhook=False)
    await world.control.add_fault("chargebee", "error", path="record_payment", status=500)
    with pytest.raises(CallFailed):
        await world.run_saga(payment_id)
    await world.pay_by_transfer(invoice_id)
    preview = await repair.repair_user(world.app, "user-1", apply=False)
    done = await repair.repair_user(world.app, "user-1", apply=True)
    assert preview.balance_after == done.balance_after == await world.balance() == 100


async def test_recovery_of_one_user_leaves_the_payment_of_the_invoice_s_owner_alone(world):
    theirs = await world.invoice("user-2")
    await world.control.create_customer("user-1")
    await world.pay(theirs, user_id="user-1", webhook=False)
    await world.pay(theirs, user_id="user-2", webhook=False)
    preview = await repair.repair_user(world.app, "user-1", apply=False)
    done = await repair.repair_user(world.app, "user-1", apply=True)
    assert actions(preview) == actions(done) == ["flag_payment"]
    assert await world.balance("user-2") == sum(step.credits for step in preview.steps) == 0
    assert (await world.recorded(), await world.findings()) == ([], ["customer_mismatch"])
