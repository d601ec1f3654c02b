"""Estimates, tax, payment terms, and the pauses and cancellations that stop a renewal."""

import pytest

from paidup.devtools.sandbox import SandboxError
from tests.sandbox.support import DAY, PAYMENT, pay, read, read_all

PLAN = {"subscription_items[item_price_id][0]": "pro-USD"}
TOP_UP = {"item_prices[item_price_id][0]": "topup-USD"}
SALES = {
    "plan": ("/customers/a/subscription_for_items", PLAN),
    "top-up": ("/invoices/create_for_charge_items_and_charges", TOP_UP | {"customer_id": "a"}),
}
ESTIMATES = {
    "plan": ("/customers/a/create_subscription_for_items_estimate", PLAN),
    "top-up": ("/estimates/create_invoice_for_items", TOP_UP | {"invoice[customer_id]": "a"}),
}
AMOUNTS = ("sub_total", "total", "credits_applied", "amount_paid", "amount_due")
each_kind = pytest.mark.parametrize("kind", SALES)


@pytest.fixture(autouse=True)
async def customer(control):
    await control.create_customer("a")
    await control.chargebee("POST", "/customers/a/update_billing_info", {"billing_address[country]": "DE"})


async def sell(control, kind, **more):
    path, params = SALES[kind]
    return (await control.chargebee("POST", path, params | more))["invoice"]


async def estimate(control, kind):
    return (await control.chargebee("POST", *ESTIMATES[kind]))["estimate"]["invoice_estimate"]


async def change(control, action, **params):
    return await control.chargebee("POST", f"/subscriptions/s/{action}", params)


async def refusal(call):
    with pytest.raises(SandboxError) as raised:
        await call
    return raised.value.status, raised.value.provider_error["api_error_code"]


@each_kind
async def test_an_estimate_changes_nothing_and_foretells_the_invoice(control, kind):
    await control.configure(tax_percent=8.875)
    await pay(control, await sell(control, "top-up"), 1089 + 50)
    await control.chargebee("POST", "/credit_notes", {"customer_id": "a", "type": "refundable", "total": 200})
    events = await read_all(control, "event")

    foretold = await estimate(control, kind)
    await control.configure(estimates_apply_credits=False)
    assert (await estimate(control, kind))["amount_due"] == 1089
    assert await read_all(control, "event") == events

    invoice = await sell(control, kind, po_number="order-1")
    assert [foretold[name] for name in AMOUNTS] == [invoice[name] for name in AMOUNTS]
    assert [invoice[name] for name in AMOUNTS] == [1000, 1089, 200, 50, 839]
    assert (invoice["tax"], invoice["line_items"][0]["tax_amount"]) == (89, 89)
    assert invoice["po_number"] == "order-1"


async def test_the_sdk_gets_estimates_without_a_customer(control, sdk):
    await control.configure(tax_percent=10)
    items = {"subscription_items": [{"item_price_id": "pro-USD", "quantity": 3}]}
    now = (await sdk.Estimate.create_sub_item_estimate(items)).estimate
    assert (now.invoice_estimate.amount_due, now.subscription_estimate.status) == (
        3000,
        "active",
    )  # No country, no tax.
    start = {"subscription": {"start_date": int(await control.now()) + DAY}}
    later = (await sdk.Estimate.create_sub_item_estimate(items | start)).estimate
    assert (later.invoice_estimate, later.next_invoice_estimate.total) == (None, 3000)


@each_kind
async def test_an_estimate_needs_its_customer(control, kind):
    await control.chargebee("POST", "/customers/a/delete")
    assert await refusal(estimate(control, kind)) == (404, "resource_not_found")


async def test_a_customers_tax_replaces_the_sites(control):
    await control.configure(tax_percent=20)
    for percent, total in ((5, 1050), (0, 1000), (None, 1200)):
        await control.set_customer_tax("a", percent)
        assert (await sell(control, "top-up"))["total"] == total


async def test_credit_notes_give_tax_back_at_the_invoices_rate(control):
    await control.configure(tax_percent=20)
    invoice = await sell(control, "plan", id="s")
    await pay(control, invoice)
    await control.configure(tax_percent=5)
    refund = PAYMENT | {"transaction[date]": int(await control.now()), "transaction[amount]": 300}
    await control.chargebee("POST", f"/invoices/{invoice['id']}/record_refund", refund)
    line = {
        "line_items[reference_line_item_id][0]": invoice["line_items"][0]["id"],
        "line_items[amount][0]": 100,
    }
    await control.chargebee(
        "POST", "/credit_notes", {"reference_invoice_id": invoice["id"], "type": "refundable"} | line
    )
    await change(control, "cancel_for_items", credit_option_for_current_term_charges="full")
    notes = await control.books("credit_note")
    amounts = [(it["total"], it["sub_total"], it["line_items"][0]["tax_amount"]) for it in notes]
    assert amounts == [(300, 250, 50), (120, 100, 20), (780, 650, 130)]


async def test_a_subscription_id_is_taken_once(control):
    await sell(control, "plan", id="s")
    assert await refusal(sell(control, "plan", id="s")) == (400, "duplicate_entry")
    assert len(await read_all(control, "invoice")) == 1


@each_kind
async def test_an_archived_price_is_neither_estimated_nor_sold(control, kind):
    for price_id in ("pro-USD", "topup-USD"):
        await control.update_price(price_id, status="archived")
    assert await refusal(estimate(control, kind)) == (400, "param_wrong_value")
    assert await refusal(sell(control, kind)) == (400, "param_wrong_value")


async def test_a_site_with_several_currencies_must_be_told_a_one_off_invoices(control):
    await control.configure(multicurrency=True)
    assert await refusal(estimate(control, "top-up")) == (400, "param_wrong_value")
    assert await refusal(sell(control, "top-up")) == (400, "param_wrong_value")
    assert (await sell(control, "top-up", currency_code="USD"))["total"] == 1000
    assert (await control.create_invoice("a", "topup-USD"))["total"] == 1000


async def test_a_flat_fee_takes_no_quantity(control):
    await control.create_price("flat-USD", pricing_model="flat_fee")
    await control.create_price("once-USD", pricing_model="flat_fee", item_type="charge")
    assert await refusal(control.create_subscription("a", "flat-USD", 2)) == (400, "param_wrong_value")
    assert await refusal(control.create_invoice("a", "once-USD", 2)) == (400, "param_wrong_value")


async def test_a_new_price_is_for_new_subscribers(control):
    await sell(control, "plan")
    await control.update_price("pro-USD", price=1500)
    assert (await estimate(control, "plan"))["total"] == 1500
    await control.update_price("pro-USD", status="archived")
    await control.advance_clock(32 * DAY)
    assert [invoice["total"] for invoice in await read_all(control, "invoice")] == [1000, 1000]


@each_kind
async def test_automatic_collection_finds_no_card_unless_the_sale_turns_it_off(control, kind):
    await control.chargebee("POST", "/customers/a", {"auto_collection": "on"})
    assert await refusal(sell(control, kind)) == (400, "payment_method_not_present")
    assert await control.books("subscription") == await control.books("invoice") == []
    assert (await sell(control, kind, auto_collection="off"))["status"] == "payment_due"


async def test_an_invoice_is_posted_until_its_payment_term_ends(control):
    await control.chargebee("POST", "/customers/a", {"net_term_days": 10})
    unpaid, paid = await sell(control, "top-up"), await sell(control, "top-up")
    longer = await sell(control, "plan", net_term_days=20)
    assert (unpaid["status"], unpaid["due_date"] - unpaid["date"]) == ("posted", 10 * DAY)
    await pay(control, paid)
    await control.advance_clock(11 * DAY)
    statuses = [(await read(control, "invoice", it["id"]))["status"] for it in (unpaid, paid, longer)]
    assert statuses == ["payment_due", "paid", "posted"]
    last = (await read_all(control, "event"))[-1]
    assert (last["event_type"], last["occurred_at"]) == ("invoice_updated", unpaid["due_date"])


async def test_a_cancellation_that_is_removed_lets_the_subscription_renew(control):
    await sell(control, "plan", id="s")
    assert await refusal(change(control, "remove_scheduled_cancellation")) == (
        409,
        "invalid_state_for_request",
    )
    await change(control, "cancel_for_items", cancel_option="end_of_term")
    kept = (await change(control, "remove_scheduled_cancellation"))["subscription"]
    assert (kept["status"], kept["next_billing_at"]) == ("active", kept["current_term_end"])
    assert "cancelled_at" not in kept
    await control.advance_clock(32 * DAY)
    await change(control, "cancel_for_items", cancel_option="end_of_term")
    await control.advance_clock(32 * DAY)
    assert len(await read_all(control, "invoice")) == 2
    assert await refusal(change(control, "remove_scheduled_cancellation")) == (
        409,
        "invalid_state_for_request",
    )


@pytest.mark.parametrize(("option", "at_first"), [("immediately", "paused"), ("end_of_term", "active")])
async def test_a_paused_subscription_is_billed_again_only_when_it_resumes(control, option, at_first):
    await sell(control, "plan", id="s")
    assert (await change(control, "pause", pause_option=option))["subscription"]["status"] == at_first
    await control.advance_clock(100 * DAY)
    assert len(await read_all(control, "invoice")) == 1
    assert await refusal(change(control, "pause")) == (409, "invalid_state_for_request")
    resumed = await change(control, "resume")
    assert resumed["subscription"]["current_term_start"] == resumed["invoice"]["date"]
    assert (resumed["invoice"]["total"], resumed["invoice"]["first_invoice"]) == (1000, False)


async def test_resuming_within_the_term_bills_nothing(control):
    await sell(control, "plan", id="s")
    await change(control, "pause")
    assert "invoice" not in await change(control, "resume")
    assert await refusal(change(control, "resume")) == (409, "invalid_state_for_request")
    await control.advance_clock(32 * DAY)
    assert len(await read_all(control, "invoice")) == 2


async def test_a_renewal_can_be_had_without_moving_the_clock(control):
    first = await sell(control, "plan", id="s")
    renewed = await control.renew_now("s")
    invoice, subscription = renewed["invoice"], renewed["subscription"]
    assert first["date"] <= invoice["due_date"] == subscription["current_term_start"] <= await control.now()
    assert subscription["started_at"] < first["date"] - 27 * DAY
    await control.advance_clock(32 * DAY)
    assert len(await read_all(control, "invoice")) == 3
    await change(control, "pause")
    with pytest.raises(SandboxError, match="paused does not renew"):
        await control.renew_now("s")
