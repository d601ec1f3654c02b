import asyncio
from contextlib import suppress

import pytest

from paidup.admin import payments as payment_admin
from paidup.findings import repository as findings
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.errors import PaidupError, RetryLater
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments import saga
from paidup.reconciliation import repair
from tests.support.books import assert_wallets_add_up
from tests.support.waiting import eventually

BY = Operator("on-call", "the customer wrote in")


def attach(world, which, invoice_id, apply=True):
    return payment_admin.attach(world.app, str(which), invoice_id, BY, apply=apply)


async def refusal(world, which, invoice_id):
    with pytest.raises(PaidupError) as refused:
        await attach(world, which, invoice_id)
    return str(refused.value)


async def test_a_payment_for_another_customer_is_previewed_attached_and_later_refunded(world):
    await world.buy("payer")
    subscription_id, invoice_id = await world.checkout("owner")
    payment_id = await world.pay("typo", user_id="payer")
    await world.settle()
    [finding] = await findings.about(world.database, [payment_id])

    preview = await attach(world, finding.number, invoice_id, apply=False)
    assert "payer paid, but invoice" in preview.warnings[0]
    assert "ANOTHER CUSTOMER, owner" in preview.warnings[0]
    assert (preview.report.user_id, preview.report.balance_after) == ("owner", 100)
    assert (await world.balance("owner"), await world.findings()) == (0, ["unknown_order"])
    assert await audit.latest(world.database, 10) == []

    assert (await attach(world, finding.number, invoice_id)).report.errors == []
    await world.control.send_webhook(payment_id)  # Primer still names the old order and customer.
    await world.settle()
    assert (await world.balance("owner"), await world.balance("payer"), await world.findings()) == (
        100,
        100,
        [],
    )
    assert (await world.at_chargebee("subscription", subscription_id))["status"] == "active"
    for user_id in ("payer", "owner"):
        entry = (await audit.latest(world.database, 10, user_id=user_id))[-1]
        assert (entry.before["order_id"], entry.after["order_id"], entry.reason) == (
            "typo",
            invoice_id,
            BY.reason,
        )

    await world.control.refund_payment(payment_id, 400)
    await world.settle()
    assert (await world.balance("owner"), await world.balance("payer"), await world.findings()) == (
        60,
        100,
        [],
    )
    assert [amount for _, amount in await world.recorded("refund")] == [400]
    assert (await repair.repair_user(world.app, "payer", apply=False)).steps == []
    await assert_wallets_add_up(world.database)


async def test_every_kind_of_loose_payment_can_be_attached(world):
    paid, _ = await world.buy("duplicate")
    voided = await world.invoice("void")
    await world.staff(f"/invoices/{voided}/void")
    mismatched = await world.invoice("mismatch")
    loose = {
        "duplicate": await world.pay(paid, user_id="duplicate"),
        "void": await world.pay(voided, user_id="void"),
        "mismatch": await world.pay(mismatched, user_id="someone"),
        "foreign": await world.pay("other shop", user_id=None),
    }
    await world.work()
    loose["unheard"] = await world.pay("lost", user_id="unheard", webhook=False)
    assert len(await world.findings()) == 3

    for user_id, payment_id in loose.items():
        before = await world.balance(user_id)
        await attach(world, payment_id, mismatched if user_id == "mismatch" else await world.invoice(user_id))
        assert (await world.state_of(payment_id), await world.balance(user_id)) == ("completed", before + 100)
    await world.settle()
    assert (await world.findings(), len(await world.recorded())) == ([], 6)


async def test_what_cannot_be_attached_is_refused_and_leaves_no_trace(world):
    await world.control.create_price("topup-EUR", currency="EUR", item_type="charge")
    paid, recorded = await world.buy()
    target, own, voided, rival = [await world.invoice() for _ in range(4)]
    in_euros = await world.invoice("user-2", "topup-EUR")
    await world.staff(f"/invoices/{voided}/void")
    loose, refunded = [await world.pay("typo", webhook=False) for _ in range(2)]
    await world.control.refund_payment(refunded, webhook=False)
    await world.pay(rival, webhook=False)

    for payment_id, invoice_id, words in [
        (recorded, target, "already recorded"),
        (await world.pay("typo", status="PENDING", webhook=False), target, "not paid"),
        (await world.pay("typo", status="DECLINED", webhook=False), target, "not paid"),
        (await world.pay(own, webhook=False), target, "fits its own invoice"),
        (refunded, target, "refunded in full"),
        ("9" * 30, target, "no finding or payment"),
        (loose, "nothing", "no invoice nothing"),
        (loose, paid, "not payable (it is paid)"),
        (loose, voided, "not payable (it is voided)"),
        (loose, in_euros, "is in EUR"),
        (loose, rival, "replay that one first"),
    ]:
        assert words in await refusal(world, payment_id, invoice_id)
    assert await audit.latest(world.database, 10) == []
    assert await world.database.fetchval("SELECT count(*) FROM payments") == len(await world.recorded()) == 1


async def test_a_payment_that_staff_have_entered_is_never_entered_twice(world):
    old, elsewhere, target = [await world.invoice() for _ in range(3)]
    mismatched, unknown = await world.pay(old, user_id="someone"), await world.pay("typo")
    await world.work()
    await world.pay_by_transfer(old, reference_number=mismatched)
    await world.pay_by_transfer(elsewhere, reference_number=unknown)
    assert f"already entered in Chargebee on invoice {old}" in await refusal(world, mismatched, target)
    assert f"already entered in Chargebee on invoice {elsewhere}" in await refusal(world, unknown, target)

    # Attached to where it stands, it is only noted, and its refund then finds the credits.
    assert "not recorded again" in (await attach(world, unknown, elsewhere)).warnings[0]
    await world.control.refund_payment(unknown)
    await world.settle()
    assert (await world.balance(), len(await world.recorded()), await world.findings()) == (100, 2, [])


async def test_a_record_that_may_still_land_blocks_the_attachment(world):
    old, target = await world.invoice(), await world.invoice()
    await world.control.add_fault("chargebee", "lost_request", path="record_payment", times=None)
    payment_id = await world.pay(old)
    await world.work()
    await world.staff(f"/invoices/{old}/void")
    assert "still in doubt" in await refusal(world, payment_id, target)

    await world.recover()
    await attach(world, payment_id, target)
    assert (await world.recorded(), await world.balance()) == ([(payment_id, 1000)], 100)


async def test_the_service_finishes_an_attachment_whose_command_died(world, monkeypatch):
    async def die(*_):
        raise SystemError

    invoice_id, payment_id = await world.invoice(), await world.pay("typo")
    await world.work()
    monkeypatch.setattr(repair, "apply_repair", die)
    with pytest.raises(SystemError):
        await attach(world, payment_id, invoice_id)
    await world.recover()
    assert (await world.balance(), await world.findings()) == (100, [])


async def test_of_two_operators_only_one_attaches(world):
    invoices = [await world.invoice(user_id) for user_id in ("user-1", "user-2")]
    payment_id = await world.pay("typo")
    await world.work()
    outcomes = await asyncio.gather(
        *(attach(world, payment_id, it) for it in invoices), return_exceptions=True
    )
    await world.settle()
    assert sum(isinstance(outcome, PaidupError) for outcome in outcomes) == 1
    assert await world.balance("user-1") + await world.balance("user-2") == 100
    assert await world.recorded() == [(payment_id, 1000)]


@pytest.mark.parametrize("old_invoice", ["becomes payable", "stays paid", "is the same"])
async def test_a_worker_that_read_the_payment_before_it_was_attached_changes_nothing(
    world, monkeypatch, old_invoice
):
    async def leave_it_to_the_job(*_):
        return None

    if old_invoice == "is the same":
        old = target = await world.invoice("owner")
    else:
        old, target = await world.invoice(), await world.invoice("owner")
        transfer = await world.pay_by_transfer(old)
    payment_id = await world.pay(old)
    await world.work()

    # The worker stalls with the old row in hand, and Redis forgets its lock.
    has_read, go_on = asyncio.Event(), asyncio.Event()
    read_invoice = payment_facts.invoice_of

    async def stall(ctx, payment):
        monkeypatch.setattr(payment_facts, "invoice_of", read_invoice)
        has_read.set()
        await go_on.wait()
        return await read_invoice(ctx, payment)

    monkeypatch.setattr(payment_facts, "invoice_of", stall)
    worker = asyncio.create_task(saga.advance(world.app, await saga.fetch(world.app, payment_id)))
    await eventually(has_read.is_set)
    await world.app.redis.flushall()
    monkeypatch.setattr(repair, "apply_repair", leave_it_to_the_job)
    await attach(world, payment_id, target)
    if old_invoice == "becomes payable":
        await world.staff(
            f"/invoices/{old}/remove_payment", {"transaction[id]": transfer["transaction"]["id"]}
        )
    go_on.set()
    with suppress(RetryLater):
        await worker
    state_it_left = (await payments.get(world.database, payment_id)).state

    await world.recover()
    assert (await world.balance("owner"), await world.findings()) == (100, [])
    assert (await world.recorded()).count((payment_id, 1000)) == 1
    assert state_it_left == "received"
