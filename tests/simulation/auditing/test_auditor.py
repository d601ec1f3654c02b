"""The auditor passes honest books, and complains of each fault that is planted in them."""

import ast
import json
from pathlib import Path

import pytest

from paidup.invoices.jobs import grant_scheduled
from tests.simulation.auditing import Journal, audit
from tests.support.world import DAY


@pytest.fixture
def journal():
    return Journal()


@pytest.fixture
def audited(database_url, sandbox, journal):
    return lambda: audit(database_url, sandbox.url, journal)


async def forge(world, statement):
    """Past the triggers that keep the ledger append-only."""
    async with world.database.transaction() as transaction:
        await transaction.execute("SET LOCAL session_replication_role = replica")
        await transaction.execute(statement)


def test_it_imports_nothing_of_the_service_but_the_sandbox_client():
    modules = {
        name
        for path in Path(__file__).parent.glob("*.py")
        if not path.name.startswith("test_")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.Import | ast.ImportFrom)
        for name in ([node.module] if isinstance(node, ast.ImportFrom) else [a.name for a in node.names])
    }
    ours = {name for name in modules if name.startswith(("paidup", "tests"))}
    assert {name for name in ours if not name.startswith("tests.simulation.auditing")} == {
        "paidup.devtools.sandbox"
    }


async def test_an_eventful_honest_history_is_clean(world, control, journal, audited):
    _, refunded = await world.buy(quantity=3)
    paid_twice, disputed = await world.buy()
    await world.pay(paid_twice)
    await world.pay("no-such-order")
    await world.pay("elsewhere", user_id="a-stranger")
    subscription_id, invoice_id = await world.checkout()
    await world.pay(invoice_id, 1500)
    await world.settle()
    assert await journal.spend(world, "user-1", 120, "a") == "spent"
    assert await journal.spend(world, "user-1", 9000, "b") == "refused"
    await journal.spend(world, "user-1", 7, "c")
    await journal.reverse(world, "user-1", "c")
    await journal.grant(world, "user-1", 11, "d")
    await control.refund_payment(refunded, 700)
    await journal.dispute(control, disputed, "d1", "LOST", amount=400)
    await world.advance(10 * DAY)
    await world.change_plan(subscription_id, "max-USD")
    await world.pay_what_is_due()

    report = await audited()
    report.check()
    assert (report.payments, report.recorded, report.wallets) == (7, 4, 1)


async def test_a_refund_passes_over_an_adjustment_to_the_invoice_that_the_credit_paid(
    world, control, audited
):
    await control.configure(cancel_unpaid_advance_invoice="adjusted", default_cancel_credit="prorate")
    subscription_id, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id, 600)
    await world.settle()
    await world.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    top_up_id = await world.invoice()
    await world.pay(top_up_id, 400)
    await world.settle()
    assert await world.balance() == 100
    await control.refund_payment(payment_id, 100)
    await world.settle()
    assert await world.balance() == 90
    [finding] = await world.database.fetch("SELECT * FROM findings WHERE state = 'open'")
    assert (finding["kind"], finding["amount"]) == ("return_exceeds_invoice", 100)
    assert json.loads(finding["evidence"]) == {"falls_on_invoices": [top_up_id]}
    (await audited()).check()


async def test_a_payment_that_the_service_never_heard_of_is_lost(world, audited):
    await world.pay(await world.invoice(), webhook=False)
    report = await audited()
    assert (report.kinds, report.lost, report.doubled) == ({"lost"}, 1, 0)
    with pytest.raises(AssertionError, match="lost: payment"):
        report.check()


async def test_a_finding_does_not_excuse_a_payment_that_fits(world, audited):
    invoice_id, _ = await world.buy()
    await world.pay(invoice_id)
    await world.settle()
    assert (await audited()).clean
    await world.remove_payment(invoice_id)
    assert any("no finding recording_refused" in each.detail for each in (await audited()).complaints)


async def test_a_paid_invoice_without_its_credits_is_lost(world, audited):
    await world.pay_by_transfer(await world.invoice())
    assert (await audited()).kinds == {"lost", "wrong_balance"}


async def test_a_payment_that_is_recorded_twice_is_doubled(world, audited):
    _, payment_id = await world.buy()
    await world.pay_by_transfer(await world.invoice(), reference_number=payment_id)
    await world.settle()
    report = await audited()
    assert (report.kinds, report.lost, report.doubled) == ({"doubled", "wrong_balance"}, 0, 2)


async def test_a_second_record_is_doubled_unless_the_invoice_was_reopened(world, audited, journal):
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, webhook=False)
    for amount in (600, 400):
        await world.pay_by_transfer(invoice_id, amount=amount, reference_number=payment_id)
    await world.settle()
    assert "doubled" in (await audited()).kinds
    journal.disturbed.add(invoice_id)
    (await audited()).check()


async def test_a_surplus_is_lost_while_its_invoice_owes(world, audited, journal):
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id, amount=400)
    await world.pay(invoice_id)
    await world.settle()
    await world.remove_payment(invoice_id)
    journal.disturbed.add(invoice_id)
    assert any("though its invoice owes more" in each.detail for each in (await audited()).complaints)
    await world.settle()
    (await audited()).check()


async def test_a_recorded_payment_that_was_declined_is_doubled(world, audited):
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id, reference_number=await world.pay(invoice_id, status="DECLINED"))
    assert "doubled" in (await audited()).kinds


async def test_credits_that_are_granted_twice_are_doubled_even_if_the_wallet_adds_up(world, audited):
    await world.buy()
    await forge(world, "UPDATE wallets SET balance = 200; UPDATE lots SET given = 200, remaining = 200")
    await forge(
        world, "UPDATE ledger_entries SET credits = 200, balance_after = 200, moved_credits = '{200}'"
    )
    assert (await audited()).kinds == {"doubled", "wrong_balance", "wrong_event"}


async def test_credits_in_another_users_wallet_are_noticed(world, audited):
    await world.buy()
    for table in ("wallets", "lots", "ledger_entries"):
        await forge(world, f"UPDATE {table} SET user_id = 'user-2'")
    assert (await audited()).kinds == {"lost", "doubled", "wrong_balance", "wrong_event"}


async def test_lasting_credits_that_expire_are_lost(world, audited):
    await world.buy()
    await forge(world, "UPDATE lots SET expires_at = now(); UPDATE wallets SET next_expiry_at = now()")
    await world.database.execute("SELECT wallet_lock('user-1', now())")
    assert (await audited()).kinds == {"lost"}


@pytest.mark.parametrize("returning", ["refund", "dispute"])
async def test_money_that_went_back_unheard_is_noticed(world, control, journal, audited, returning):
    _, payment_id = await world.buy()
    await control.configure(webhook_mode="drop")
    if returning == "refund":
        await control.refund_payment(payment_id, 10)
    else:
        await journal.dispute(control, payment_id, "d1", "LOST")
    assert (await audited()).kinds == {"doubled", "wrong_balance", "wrong_return"}


async def test_a_refund_that_is_recorded_twice_is_noticed(world, control, audited):
    invoice_id, payment_id = await world.buy()
    await control.refund_payment(payment_id, 300)
    await world.settle()
    [refund] = await world.listed("transaction", type="refund")
    again = {f"transaction[{name}]": refund[name] for name in ("amount", "date", "reference_number")}
    await world.staff(
        f"/invoices/{invoice_id}/record_refund", again | {"transaction[payment_method]": "other"}
    )
    assert (await audited()).kinds == {"doubled", "wrong_return"}


async def test_an_invoice_that_took_two_payments_in_silence_is_charged_twice(world, audited):
    invoice_id, _ = await world.buy()
    await world.pay(invoice_id, webhook=False)
    assert (await audited()).kinds == {"charged_twice", "lost"}


async def test_a_paid_subscription_that_has_not_started_is_left_parked(world, audited):
    _, invoice_id = await world.checkout()
    await world.pay_by_transfer(invoice_id)
    await world.poll()
    assert (await audited()).kinds == {"left_parked"}


async def test_spends_must_match_what_the_caller_was_told(world, journal, audited):
    await world.buy()
    await world.spend(5, "untold")
    assert (await audited()).kinds == {"wrong_spend", "wrong_balance"}
    await journal.spend(world, "user-1", 5, "untold")
    assert (await audited()).clean
    await forge(world, "DELETE FROM ledger_entries WHERE kind = 'spend'")
    await forge(world, "UPDATE wallets SET balance = 100; UPDATE lots SET remaining = 100")
    assert (await audited()).kinds == {"wrong_spend", "wrong_balance"}


async def test_balance_and_held_must_add_up_to_what_the_callers_were_told(world, journal, audited):
    await world.buy()
    for key in ("captured", "released", "open"):
        await journal.hold(world, "user-1", 30, key, DAY)
    await journal.capture(world, "user-1", "captured", 10)
    await journal.release(world, "user-1", "released")
    assert await journal.capture(world, "user-1", "released", 10) == "refused"
    assert (await audited()).clean
    await forge(world, "UPDATE wallets SET held = 29")
    assert (await audited()).kinds == {"wrong_hold", "wrong_balance"}
    await forge(world, "UPDATE wallets SET held = 30")
    await world.advance(2 * DAY)  # With no sweep.
    assert (await audited()).kinds == {"wrong_hold"}
    await world.usage()
    assert (await audited()).clean
    await forge(world, "UPDATE holds SET state = 'released' WHERE state = 'captured'")
    await journal.release(world, "user-1", "captured")
    assert [it.detail for it in (await audited()).complaints] == ["was both captured and released"]


@pytest.mark.parametrize(
    "forgery",
    [
        "UPDATE lots SET remaining = 99",
        "UPDATE ledger_entries SET credits = 99, balance_after = 99",
        "UPDATE ledger_entries SET balance_after = 99",
        "UPDATE ledger_entries SET moved_credits = '{99}'",
    ],
)
async def test_a_wallet_that_does_not_add_up_is_noticed(world, audited, forgery):
    await world.buy()
    await forge(world, forgery)
    events_differ = {"wrong_event"} if "balance_after" in forgery else set()
    assert (await audited()).kinds == {"broken_identity", *events_differ}


async def test_work_that_was_given_up_on_is_unfinished(world, control, audited):
    await control.add_event("invoice_updated", {"invoice": "nonsense"})
    await world.settle()
    assert (await audited()).kinds == {"unfinished"}


@pytest.mark.parametrize(
    "fault",
    [
        "DELETE FROM outbox WHERE type = 'credits.granted'",
        "DELETE FROM outbox WHERE type = 'payment.completed'",
        "DELETE FROM outbox WHERE type = 'balance.exhausted'",
        "UPDATE outbox SET type = 'credits.revoked' WHERE type = 'credits.granted'",
        "SELECT event_raise(type, user_id, data, now()) FROM outbox WHERE type = 'credits.granted'",
        "SELECT event_raise(type, user_id, data, now()) FROM outbox WHERE type = 'balance.exhausted'",
        "SELECT wallet_announce(array_agg(id), now()) FROM ledger_entries WHERE kind = 'spend'",
    ],
)
async def test_an_event_that_is_missing_wrong_doubled_or_for_a_spend(world, journal, audited, fault):
    await world.buy()
    await journal.spend(world, "user-1", 100, "a")
    (await audited()).check()
    await world.database.execute(fault)
    assert (await audited()).kinds == {"wrong_event"}


async def test_a_refund_can_fall_on_an_addon_as_well_as_on_the_months_to_come(world, audited):
    monthly = {"credits": 100, "credits_interval": "month"}
    await world.control.create_price("months-USD", price=12000, period_unit="year", metadata=monthly)
    await world.control.create_price("more-USD", 12000, 1200, "addon", period_unit="year")
    await world.control.create_customer("user-1")
    items = {
        f"subscription_items[item_price_id][{at}]": it for at, it in enumerate(["months-USD", "more-USD"])
    }
    made = await world.staff("/customers/user-1/subscription_for_items", items | {"auto_collection": "off"})
    payment_id = await world.pay(made["invoice"]["id"], 24000)
    await world.settle()
    assert (await world.balance(), (await audited()).complaints) == (1300, [])

    await world.control.refund_payment(payment_id, 6000)
    await world.settle()
    assert (await world.balance(), (await audited()).complaints) == (1000, [])
    for _ in range(11):
        await world.advance(31 * DAY)
        await grant_scheduled(world.app)
    await world.settle()
    assert (await world.balance(), (await audited()).complaints) == (1800, [])
