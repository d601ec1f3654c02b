"""Primer names a checkout as the order, and paidup the invoice that came of it."""

import pytest

from paidup.admin import payments as payment_admin
from paidup.admin.payments import CannotAttach
from paidup.infra.errors import PaidupError
from paidup.reconciliation import repair
from tests.support.books import assert_wallets_add_up
from tests.support.reconciling import ON_CALL, everything_stored, gaps, provider_writes, reconcile
from tests.support.renewing import Subscriber, stuck_charge
from tests.support.world import DAY

PRICES = ["pro-USD", "topup-USD"]


async def unheard(world, user_id="user-1", price="topup-USD", **fields):
    return await world.pay_checkout(await world.open_checkout(user_id, price, **fields), webhook=False)


async def assert_at_rest(world, *expected):
    """A second run finds only this, and writes nothing."""
    writes = await provider_writes(world)
    assert gaps(await reconcile(world, apply=True)) == sorted(expected)
    assert await provider_writes(world) == writes
    await assert_wallets_add_up(world.database)


@pytest.mark.parametrize("user_id", [None, "user-1"])
@pytest.mark.parametrize("buys", [*PRICES, "an invoice"])
async def test_a_paid_checkout_that_was_never_heard_of_is_fulfilled(world, buys, user_id):
    order = {"price": buys} if buys in PRICES else {"invoice_id": await world.invoice()}
    await world.poll()
    payment_id = await unheard(world, **order)
    result = await reconcile(world, grace=300, user_id=user_id)
    assert (gaps(result), result.totals["USD"].in_flight) == ([], 1000)

    await world.advance(3600)
    before = await everything_stored(world)
    result = await reconcile(world, user_id=user_id)
    assert gaps(result, "kind", "subject", "user_id", "currency", "difference", "credits") == [
        ("not_recorded", payment_id, "user-1", "USD", 1000, 100)
    ]
    assert (result.totals["USD"].settled, await everything_stored(world)) == (1000, before)
    assert gaps(await reconcile(world, apply=True, user_id=user_id)) == [("not_recorded", "repaired", 1000)]
    assert (await world.balance(), await world.recorded()) == (100, [(payment_id, 1000)])
    await assert_at_rest(world)


@pytest.mark.parametrize("by", ["user", "payment", "checkout", "invoice"])
async def test_the_repair_commands_foresee_its_credits_and_fulfil_it(world, by):
    order = {"invoice_id": await world.invoice(quantity=2)} if by == "invoice" else {"quantity": 2}
    checkout = await world.open_checkout(price="topup-USD", **order)
    ids = {
        "payment": await world.pay_checkout(checkout, webhook=False),
        "checkout": checkout.checkout_id,
        "invoice": order.get("invoice_id"),
    }
    for apply, balance in ((False, 0), (True, 200)):
        if by == "user":
            report = await repair.repair_user(world.app, "user-1", apply=apply)
        else:
            [report] = await repair.replay(world.app, ids[by], apply=apply)
        assert (report.kind, report.errors, report.balance_after) == (by, [], 200)
        assert await world.balance() == balance
    await world.poll()
    assert (await repair.repair_user(world.app, "user-1", apply=False)).steps == []


async def second_payment(world):
    checkout = await world.open_checkout()
    for _ in range(2):
        await world.pay_checkout(checkout)


async def second_plan(world):
    await world.control.configure(session_updates="ignore")
    for checkout in [await world.open_checkout(), await world.open_checkout()]:
        await world.pay_checkout(checkout)


def price_changed(**fields):
    async def plant(world):
        checkout = await world.open_checkout()
        await world.control.patch("item_price", "pro-USD", fields)
        await world.pay_checkout(checkout)

    return plant


def only_named(**payment):
    async def plant(world):
        await world.control.create_customer("user-2")
        await world.pay((await world.open_checkout()).checkout_id, **payment)

    return plant


MISFITS = {
    "duplicate_payment": (second_payment, 1000, 100),
    "second_subscription": (second_plan, 1000, 100),
    "underpayment": (price_changed(price=1200), 0, 0),
    "overpayment": (price_changed(price=800), 200, 100),
    "checkout_not_fulfilled": (price_changed(status="archived"), 1000, 0),
    "currency_mismatch": (only_named(currency="EUR"), 1000, 0),
    "customer_mismatch": (only_named(user_id="user-2"), 1000, 0),
}


@pytest.mark.parametrize("was_heard", [True, False])
@pytest.mark.parametrize("kind", MISFITS)
async def test_each_finding_is_one_gap_and_explains_the_totals(world, kind, was_heard):
    plant, difference, balance = MISFITS[kind]
    await world.control.configure(webhook_mode="deliver" if was_heard else "drop")
    await plant(world)
    await world.work()
    await world.advance(3600)
    await world.poll()
    if not was_heard:
        assert (kind, "needs_a_person") in gaps(await reconcile(world, apply=True), "kind", "state")
    assert (await world.findings(), await world.balance()) == ([kind], balance)
    await world.poll()
    await assert_at_rest(world, (kind, "needs_a_person", difference))


@pytest.mark.parametrize("kind", ["duplicate_payment", "second_subscription"])
async def test_a_preview_counts_the_credits_of_two_rival_payments_once(world, kind):
    await world.control.configure(webhook_mode="drop")
    await MISFITS[kind][0](world)
    for apply in (False, True):
        report = await repair.repair_user(world.app, "user-1", apply=apply)
        assert (report.errors, report.balance_after, [it.kind for it in report.findings]) == ([], 100, [kind])


async def test_a_second_payment_that_was_never_heard_of_is_a_duplicate(world):
    await world.control.configure(session_updates="ignore")
    checkout = await world.open_checkout()
    await world.pay_checkout(checkout, decline="INSUFFICIENT_FUNDS")
    await world.pay_checkout(checkout)
    await world.settle()
    await world.pay_checkout(checkout, webhook=False)
    result = await reconcile(world, apply=True)
    assert gaps(result) == [("duplicate_payment", "needs_a_person", 1000)]
    assert (result.totals["USD"].settled, await world.findings()) == (2000, ["duplicate_payment"])


@pytest.mark.parametrize(
    ("was_fulfilled", "refund", "balance", "left"),
    [
        (True, 400, 60, []),
        (True, 1000, 0, []),
        (False, 400, 0, [("checkout_not_fulfilled", "needs_a_person", 600)]),
        (False, 1000, 0, []),
    ],
)
async def test_a_refund_that_was_never_heard_of(world, was_fulfilled, refund, balance, left):
    payment_id = await unheard(world)
    if was_fulfilled:
        await world.settle()
    await world.control.refund_payment(payment_id, refund, webhook=False)
    preview = await reconcile(world, deep=True)
    assert await world.balance() + sum(gap.credits for gap in preview.gaps) == balance
    result = await reconcile(world, apply=True, deep=True)
    assert [gap for gap in gaps(result) if gap[1] != "repaired"] == left
    assert (await world.balance(), result.totals["USD"].returned) == (balance, refund)
    await world.settle()
    await assert_at_rest(world, *left)


@pytest.mark.parametrize(("outcome", "balance"), [("WON", 100), ("LOST", 0)])
async def test_a_dispute_ties_out_while_open_and_once_decided(world, outcome, balance):
    payment_id = await unheard(world, price="pro-USD")
    await world.settle()
    await world.control.send_dispute(payment_id)
    await world.settle()
    assert (await world.balance(), gaps(await reconcile(world))) == (0, [])
    await world.control.send_dispute(payment_id, status=outcome)
    await world.settle()
    assert await world.balance() == balance
    await assert_at_rest(world)


async def test_checkouts_that_agree_cost_no_request_of_their_own(world):
    await world.buy("someone")
    await world.settle()

    async def requests():
        await world.control.clear_requests()
        assert gaps(await reconcile(world)) == []
        return await world.requests(), await world.requests("primer")

    without = await requests()
    for number, price in enumerate(PRICES * 2):
        checkout = await world.open_checkout(f"user-{number}", price)
        await world.pay_checkout(checkout, decline="INSUFFICIENT_FUNDS")
        await world.pay_checkout(checkout)
        await world.pay_checkout(await world.open_checkout(f"other-{number}"), status="PENDING")
    await world.pay_checkout(await world.open_checkout(invoice_id=await world.invoice()))
    await world.settle()
    assert await requests() == without
    assert (await reconcile(world)).totals["USD"].recorded == 6000


@pytest.mark.parametrize("kind", ["duplicate_payment", "second_subscription", "checkout_not_fulfilled"])
async def test_such_a_payment_can_be_attached_to_another_invoice(world, kind):
    plant, _, balance = MISFITS[kind]
    await plant(world)
    await world.settle()
    await world.recover()
    invoice_id = await world.invoice()
    done = await payment_admin.attach(world.app, "1", invoice_id, ON_CALL, apply=True)
    await world.settle()
    assert (done.report.errors, await world.balance(), await world.findings()) == ([], balance + 100, [])
    [payment] = [it for it in await world.control.payments() if it["id"] == done.payment_id]
    [report] = await repair.replay(world.app, payment["orderId"], apply=False)
    assert report.steps == []
    await assert_at_rest(world)


async def test_a_payment_that_fits_its_checkout_or_is_in_doubt_is_not_attached(world):
    payment_id, invoice_id = await unheard(world), await world.invoice()
    with pytest.raises(CannotAttach, match="fits its own checkout"):
        await payment_admin.attach(world.app, payment_id, invoice_id, ON_CALL, apply=True)
    await world.control.configure(chargebee_list_lag_seconds=300, event_delay_seconds=300)
    await world.control.add_fault("chargebee", "lost_reply", path="create_for_charge_items_and_charges")
    await world.settle()
    with pytest.raises(CannotAttach, match="still in doubt"):
        await payment_admin.attach(world.app, payment_id, invoice_id, ON_CALL, apply=True)


async def test_exhausted_dunning_is_no_gap(make_world):
    world = await make_world(renewals=True, dunning_waits_days="1")
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "INSUFFICIENT_FUNDS", "times": 2})
    await world.collect()
    await world.collect(after=DAY + 60)
    await assert_at_rest(world)
    assert await world.findings() == ["dunning_exhausted"]


async def test_an_unknown_charge_is_a_gap_until_its_payment_is_found(make_world):
    world = await make_world(renewals=True)
    subscriber = await Subscriber.owing(world)
    await world.control.configure(webhook_mode="drop", primer_list_lag_seconds=DAY)
    await stuck_charge(subscriber, "lost_reply")
    await assert_at_rest(world, ("charge_unknown", "needs_a_person", 0))
    await world.advance(DAY)
    assert ("not_recorded", "repaired", 1000) in gaps(await reconcile(world, apply=True))
    await world.work()
    assert (await subscriber.charges(), await world.balance(), await world.findings()) == (
        ["SETTLED"],
        200,
        [],
    )
    await assert_at_rest(world)


@pytest.mark.parametrize("fault", ["lost_reply", "lost_request"])
async def test_a_preview_promises_one_plan_while_a_second_is_in_doubt(world, control, fault):
    await control.configure(session_updates="ignore", webhook_mode="drop")
    first, second = await world.open_checkout(), await world.open_checkout()
    await world.pay_checkout(first, webhook=False)
    await world.advance(5)
    in_doubt = await world.pay_checkout(second, webhook=False)
    await control.configure(chargebee_list_lag_seconds=300, event_delay_seconds=300)
    await control.add_fault("chargebee", fault, path="subscription_for_items", method="POST")
    with pytest.raises(PaidupError):
        await world.run_saga(in_doubt)
    await world.advance(30)
    preview = await repair.repair_user(world.app, "user-1", apply=False)
    assert (preview.balance_after, [it.kind for it in preview.findings]) == (100, ["second_subscription"])
