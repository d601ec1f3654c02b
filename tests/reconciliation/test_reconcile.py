from unittest.mock import AsyncMock

import pytest

from paidup.invoices import unpriced
from paidup.reconciliation import service as reconciliation
from tests.support.reconciling import gaps, provider_writes, reconcile
from tests.support.world import DAY


async def test_work_in_flight_is_no_gap_until_it_has_had_its_time(world):
    await world.pay(await world.invoice(), webhook=False)
    await world.pay_by_transfer(await world.invoice("user-2"))

    result = await reconcile(world, grace=300, apply=True)
    assert (gaps(result), result.checked.in_flight, result.totals["USD"].in_flight) == ([], 2, 1000)
    assert await provider_writes(world) == []

    await world.advance(302)
    result = await reconcile(world, grace=300)
    assert gaps(result) == [("credits_differ", "repairable", 0), ("not_recorded", "repairable", 1000)]


async def test_a_repair_does_not_hide_an_old_gap_on_the_same_invoice(world):
    invoice_id = await world.invoice()
    await world.pay(invoice_id, webhook=False)
    await world.pay(invoice_id, webhook=False)
    await world.advance(400)
    first, second = [await reconcile(world, grace=300, apply=True) for _ in range(2)]
    assert gaps(first) == [("duplicate_payment", "needs_a_person", 1000), ("not_recorded", "repaired", 1000)]
    assert gaps(second) == [("duplicate_payment", "needs_a_person", 1000)]


async def test_a_refund_that_is_pending_at_primer_and_entered_in_chargebee_is_in_flight(world):
    invoice_id, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 400, status="PENDING")
    await world.refund_in_chargebee(invoice_id, 400)
    await world.settle()
    result = await reconcile(world)
    assert (gaps(result), result.totals["USD"].in_flight) == ([], 400)

    await world.control.finish_refund(payment_id, "FAILED")
    assert gaps(await reconcile(world)) == [("refunded_only_in_chargebee", "needs_a_person", 400)]


async def test_lagging_lists_raise_no_false_alarm(world):
    invoice_id = await world.invoice()
    await world.poll()
    await world.advance(600)
    await world.control.configure(chargebee_list_lag_seconds=300)
    await world.pay(invoice_id)
    await world.buy("user-2")
    result = await reconcile(world)
    assert (gaps(result), result.totals["USD"].recorded) == ([], 2000)


async def test_only_deep_sees_a_refund_whose_webhook_was_lost_and_the_report_says_so(world):
    _, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, webhook=False)
    await world.control.clear_requests()
    shallow = await reconcile(world)
    assert (gaps(shallow), "--deep" in shallow.not_checked[0]) == ([], True)
    assert len(await world.requests("primer")) == 1

    deep = await reconcile(world, deep=True, apply=True)
    assert gaps(deep) == [("return_not_applied", "repaired", -1000)]
    assert not any("--deep" in line for line in deep.not_checked)
    assert (await world.balance(), len(await world.recorded("refund"))) == (0, 1)


async def test_history_from_before_the_cut_over_is_clean_without_a_backfill(control, make_world):
    await control.create_purchases("topup-USD", 120, 40)
    await control.advance_clock(3600)
    world = await make_world()
    await control.clear_requests()
    result = await reconcile(world, apply=True)
    assert (gaps(result), result.checked.clean_customers, await world.balance()) == ([], 40, 0)
    assert (result.totals["USD"].settled, result.totals["USD"].recorded) == (120_000, 120_000)
    assert len(await world.requests()) == 13  # Lists alone.


async def test_one_payment_recorded_on_two_invoices_is_a_finding_that_closes_itself(world):
    _, payment_id = await world.buy()
    other = await world.invoice()
    await world.pay_by_transfer(other, payment_method="other", reference_number=payment_id)
    await world.poll()
    for _ in range(2):
        assert gaps(await reconcile(world, apply=True)) == [("recorded_not_settled", "needs_a_person", -1000)]
    assert await world.database.fetchval("SELECT count(*) FROM findings") == 1

    await world.remove_payment(other)
    await world.poll()
    await world.advance(40 * DAY)
    assert (gaps(await reconcile(world, apply=True)), await world.findings()) == ([], [])


async def test_a_dismissed_gap_still_explains_its_money_and_a_resolved_one_comes_back(world):
    invoice_id, _ = await world.buy()
    await world.pay(invoice_id)
    await world.refund_in_chargebee(invoice_id, 100)
    await world.settle()
    await reconcile(world, apply=True)

    for state, seen, still_open in (("dismissed", "dismissed", 0), ("resolved", "needs_a_person", 2)):
        await world.database.execute("UPDATE findings SET state = $1, closed_at = now()", state)
        result = await reconcile(world, apply=True)
        assert gaps(result) == [("duplicate_payment", seen, 1000), ("refunded_only_in_chargebee", seen, 100)]
        assert len(await world.findings()) == still_open


async def test_a_catalog_change_that_was_never_heard_releases_the_credits(world):
    await world.control.patch("item_price", "topup-USD", {"metadata": {"credits": "many"}})
    await world.buy()
    assert gaps(await reconcile(world)) == [("unpriced_item", "needs_a_person", 0)]
    await world.control.patch("item_price", "topup-USD", {"metadata": {"credits": 70}}, event=False)
    assert not any(gap.remains for gap in (await reconcile(world, apply=True)).gaps)
    assert (await world.balance(), await world.findings()) == (70, [])


async def test_one_user_s_run_reads_and_repairs_only_theirs(world):
    for user in ("user-1", "user-2"):
        await world.pay(await world.invoice(user), user_id=user, webhook=False)
    await world.pay(await world.invoice("user-1"), user_id=None, webhook=False)
    result = await reconcile(world, user_id="user-1", apply=True)
    assert {("not_recorded", "user-1"), ("customer_mismatch", "user-1")} <= set(
        gaps(result, "kind", "user_id")
    )
    assert (await world.balance("user-1"), await world.balance("user-2")) == (100, 0)
    assert (await reconcile(world, user_id="usr-1", complete=False)).errors == [
        "neither provider has a user usr-1"
    ]


@pytest.mark.parametrize(("provider", "path"), [("primer", "payments"), ("chargebee", "invoices")])
async def test_an_outage_makes_the_run_incomplete(world, provider, path):
    await world.buy()
    await world.control.add_fault(provider, "error", path=path, times=None)
    result = await reconcile(world, complete=False)
    assert (len(result.errors), result.checked.clean_customers) == (1, 0)


async def test_an_unreadable_row_makes_it_incomplete_and_the_rest_is_repaired(world):
    await world.control.patch("invoice", await world.invoice("user-2"), {"total": "plenty"})
    await world.pay(await world.invoice(), webhook=False)
    result = await reconcile(world, apply=True, complete=False)
    assert (len(result.errors), await world.balance()) == (1, 100)


async def test_being_throttled_is_only_a_pause(world):
    await world.buy()
    await world.control.add_fault("chargebee", "error", path="invoices", status=429, retry_after=0)
    assert (await reconcile(world)).checked.invoices == 1


async def test_the_daily_run_repairs_and_keeps_findings(world):
    invoice_id = await world.invoice()
    for _ in range(2):
        await world.pay(invoice_id, webhook=False)
    await world.advance(3600)
    await reconciliation.run_daily(world.app)
    assert (await world.balance(), await world.findings()) == (100, ["duplicate_payment"])
    assert await world.database.fetchval("SELECT operator FROM audit_log") == "paidup"


async def test_a_wallet_s_finding_is_not_that_of_an_invoice_with_the_same_id(world):
    invoice_id, _ = await world.buy("someone")
    await world.buy(user_id=invoice_id)
    await world.settle()
    await world.database.execute("UPDATE wallets SET balance = balance + 5 WHERE user_id = $1", invoice_id)
    await reconcile(world, apply=True)
    assert gaps(await reconcile(world), "kind", "user_id") == [("wallet_mismatch", invoice_id)]
    await world.database.execute("UPDATE wallets SET balance = balance - 5 WHERE user_id = $1", invoice_id)
    assert gaps(await reconcile(world)) == []


@pytest.mark.parametrize(("amounts", "kind"), [([1000, 1000], "duplicate_payment"), ([1500], "overpayment")])
async def test_a_preview_s_evidence_is_what_is_and_not_what_is_planned(world, amounts, kind):
    invoice_id = await world.invoice()
    payment_ids = [await world.pay(invoice_id, amount, webhook=False) for amount in amounts]
    [evidence] = [gap.evidence for gap in (await reconcile(world)).gaps if gap.kind == kind]
    assert (evidence["invoice"]["status"], evidence["invoice"]["transactions"]) == ("payment_due", [])
    assert (evidence["payment"]["recorded"], evidence["after_recording"]) == (0, payment_ids[:1])


async def test_a_lost_dispute_whose_job_has_not_run_is_a_gap(world):
    _, payment_id = await world.buy()
    await world.settle()
    await world.control.send_dispute(payment_id, dispute_id="d1", status="LOST")
    await world.control.flush_webhooks()
    await world.advance(3600)
    assert gaps(await reconcile(world), "kind") == [("return_not_applied",)]


async def test_returns_that_have_been_dealt_with_are_not_read_again(world):
    (_, refunded), (_, disputed) = await world.buy(), await world.buy()
    await world.control.refund_payment(refunded, 300)
    await world.control.send_dispute(disputed, status="LOST")
    await world.settle()
    await world.control.clear_requests()
    assert gaps(await reconcile(world)) == []
    assert [path for path in await world.requests() if path.count("/") > 1] == []
    assert f"/payments/{refunded}" not in await world.requests("primer")


async def test_one_user_s_run_sees_a_second_payment_that_names_no_customer(world):
    invoice_id, _ = await world.buy()
    await world.pay(invoice_id, user_id=None, webhook=False)
    for whose in ({}, {"user_id": "user-1"}, {"user_id": "user-1", "deep": True}):
        assert gaps(await reconcile(world, **whose), "kind", "user_id") == [("customer_mismatch", "user-1")]


async def test_another_business_s_payments_are_checked_in_batches(control, make_world):
    for number in range(40):
        await control.create_payment(f"shop-{number}", f"other-{number}", 500, webhook=False)
    await control.advance_clock(3600)
    world = await make_world()
    for _ in range(2):
        await control.clear_requests()
        assert gaps(await reconcile(world, apply=True)) == []
        assert len(await world.requests()) < 20


async def test_a_customer_s_unknown_order_is_not_taken_for_another_business_s(control, make_world):
    await control.create_invoice("user-1", "topup-USD")
    for user_id in ("user-1", "other"):
        await control.create_payment("shop-1", user_id, 500, webhook=False)
    await control.advance_clock(3600)
    world = await make_world()
    assert gaps(await reconcile(world), "kind", "user_id") == [("unknown_order", "user-1")]


async def test_an_unpriced_item_is_summed_once_however_many_paid_for_it(world, monkeypatch):
    await world.control.create_price("pack", item_type="charge", credits=None)
    for user_id in ("ann", "bob", "cy"):
        await world.pay(await world.invoice(user_id, "pack"), user_id=user_id)
    await world.settle()
    update_findings = AsyncMock(wraps=unpriced.update_findings)
    monkeypatch.setattr(unpriced, "update_findings", update_findings)

    assert gaps(await reconcile(world), "kind", "amount") == [("unpriced_item", 3000)]
    assert update_findings.await_count == 1
