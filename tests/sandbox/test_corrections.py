"""What staff do after the fact: backdating, reactivating, regenerating, and taking credit or money back."""

import pytest
from chargebee import Chargebee

from paidup.devtools.sandbox import SandboxControl, SandboxError
from tests.sandbox.support import (
    DAY,
    Http,
    Json,
    act,
    events_during,
    paid_subscription,
    pay,
    read,
    read_all,
    types_of,
)

PLAN = "subscription_items[item_price_id][0]"
TOPUP = {"customer_id": "a", "item_prices[item_price_id][0]": "topup-USD"}


@pytest.fixture
async def twenty_days_in(control: SandboxControl) -> Json:
    """A paid subscription of 30.00 for thirty days."""
    await control.create_price("thirty-USD", price=3000, period=30, period_unit="day")
    await control.create_price("sixty-USD", price=6000, period=30, period_unit="day")
    subscription, _ = await paid_subscription(control, price_id="thirty-USD")
    await control.advance_clock(20 * DAY)
    return subscription


async def post(control: SandboxControl, path: str, params: Json | None = None) -> Json:
    return await control.chargebee("POST", path, params)


async def test_a_backdated_subscription_and_its_invoice_have_their_own_events(
    control: SandboxControl,
) -> None:
    await control.create_customer("a")
    start = int(await control.now()) - 10 * DAY
    params = {PLAN: "pro-USD", "start_date": start, "invoice_date": start}

    events = await events_during(control, post(control, "/customers/a/subscription_for_items", params))

    assert types_of(events) == ["invoice_generated_with_backdating", "subscription_created_with_backdating"]
    content = events[1]["content"]
    assert content["subscription"]["current_term_start"] == content["invoice"]["date"] == start
    assert content["invoice"]["updated_at"] == events[1]["occurred_at"] >= start + 10 * DAY
    with pytest.raises(SandboxError, match="start_date"):
        await post(control, "/customers/a/subscription_for_items", params | {"start_date": start - 30 * DAY})


async def test_a_backdated_trial_that_is_over_activates_at_once(control: SandboxControl) -> None:
    await control.create_customer("a")
    now = int(await control.now())
    params = {PLAN: "pro-USD", "start_date": now - 10 * DAY, "trial_end": now - DAY}

    created = await post(control, "/customers/a/subscription_for_items", params)

    assert created["invoice"]["line_items"][0]["date_from"] == now - DAY
    assert "subscription_activated_with_backdating" in types_of(await read_all(control, "event"))


async def test_a_backdated_change_is_prorated_from_its_date(
    control: SandboxControl, twenty_days_in: Json
) -> None:
    at = twenty_days_in["current_term_start"] + 10 * DAY
    change = {PLAN: "sixty-USD", "change_option": "specific_date", "changes_scheduled_at": at}

    changed = await act(control, twenty_days_in, "update_for_items", **change)

    assert (changed["credit_notes"][0]["total"], changed["invoice"]["total"]) == (2000, 4000)
    assert types_of(await read_all(control, "event"))[-1] == "subscription_changed_with_backdating"
    with pytest.raises(SandboxError, match="changes_scheduled_at"):
        await act(control, twenty_days_in, "update_for_items", **change | {"changes_scheduled_at": at - 1})


async def test_a_cancellation_and_a_reactivation_can_be_backdated(
    control: SandboxControl, twenty_days_in: Json
) -> None:
    at = twenty_days_in["current_term_start"] + 10 * DAY
    cancel = {"cancel_option": "specific_date", "credit_option_for_current_term_charges": "prorate"}
    with pytest.raises(SandboxError, match="cancel_at"):
        await act(control, twenty_days_in, "cancel_for_items", cancel_at=at - 11 * DAY, **cancel)

    cancelled = await act(control, twenty_days_in, "cancel_for_items", cancel_at=at, **cancel)
    with pytest.raises(SandboxError, match="reactivate_from"):
        await act(control, twenty_days_in, "reactivate", reactivate_from=at - 1)
    back = await act(control, twenty_days_in, "reactivate", reactivate_from=at + DAY)

    assert (cancelled["subscription"]["cancelled_at"], cancelled["credit_notes"][0]["total"]) == (at, 2000)
    assert (back["subscription"]["current_term_start"], back["invoice"]["amount_due"]) == (at + DAY, 1000)
    sent = set(types_of(await read_all(control, "event")))
    assert {"subscription_canceled_with_backdating", "subscription_reactivated_with_backdating"} <= sent


@pytest.mark.parametrize(("switch", "ordinary"), [("instead", []), ("both", ["credit_note_created"])])
async def test_a_backdated_credit_note(
    control: SandboxControl, twenty_days_in: Json, switch: str, ordinary: list[str]
) -> None:
    await control.configure(backdating_events=switch)
    date = twenty_days_in["current_term_start"] + DAY
    params = {"reference_invoice_id": "1", "type": "refundable", "total": 500, "date": date}

    events = await events_during(control, post(control, "/credit_notes", params))

    assert types_of(events) == [*ordinary, "credit_note_created_with_backdating", "invoice_updated"]
    assert events[0]["content"]["credit_note"]["date"] == date


async def test_an_invoice_can_be_backdated_by_a_month_at_most(control: SandboxControl) -> None:
    await control.create_customer("a")
    path, now = "/invoices/create_for_charge_items_and_charges", int(await control.now())

    invoice = (await post(control, path, TOPUP | {"invoice_date": now - 9 * DAY, "net_term_days": 5}))[
        "invoice"
    ]

    assert (invoice["date"], invoice["due_date"], invoice["status"]) == (
        now - 9 * DAY,
        now - 4 * DAY,
        "payment_due",
    )
    with pytest.raises(SandboxError, match="invoice_date"):
        await post(control, path, TOPUP | {"invoice_date": now - 32 * DAY})
    assert (await control.create_invoice("a", "topup-USD"))["date"] >= now


async def test_reactivating_starts_a_new_term_or_a_trial(
    control: SandboxControl, sdk: Chargebee, twenty_days_in: Json
) -> None:
    with pytest.raises(SandboxError, match="active cannot be reactivated"):
        await act(control, twenty_days_in, "reactivate")
    await act(control, twenty_days_in, "cancel_for_items")

    back = await sdk.Subscription.reactivate(twenty_days_in["id"], {"billing_cycles": 2})
    assert (back.subscription.status, back.subscription.remaining_billing_cycles) == ("active", 1)
    assert (back.invoice.amount_due, back.invoice.date) == (3000, back.subscription.activated_at)

    await act(control, twenty_days_in, "cancel_for_items")
    trial = await act(control, twenty_days_in, "reactivate", trial_end=int(await control.now()) + DAY)
    assert (trial["subscription"]["status"], "invoice" in trial) == ("in_trial", False)


async def test_a_deleted_invoice_is_regenerated_and_takes_its_payment_back(
    control: SandboxControl, sdk: Chargebee, twenty_days_in: Json
) -> None:
    with pytest.raises(SandboxError, match="not voided"):
        await act(control, twenty_days_in, "regenerate_invoice")
    await post(control, "/invoices/1/delete")

    invoice = (await sdk.Subscription.regenerate_invoice(twenty_days_in["id"])).invoice

    assert (invoice.id, invoice.status, invoice.amount_paid) == ("2", "paid", 3000)
    assert invoice.line_items[0].date_from == twenty_days_in["current_term_start"]


async def test_part_of_a_term_can_be_regenerated(control: SandboxControl, twenty_days_in: Json) -> None:
    await post(control, "/invoices/1/delete")
    date_from = twenty_days_in["current_term_start"] + 10 * DAY

    again = await act(control, twenty_days_in, "regenerate_invoice", date_from=date_from, prorate=True)

    assert again["invoice"]["total"] == 2000


async def test_removed_credit_is_available_again(control: SandboxControl, sdk: Chargebee) -> None:
    _, first = await paid_subscription(control)
    await post(
        control, "/credit_notes", {"reference_invoice_id": first["id"], "type": "refundable", "total": 1000}
    )
    second = await control.create_invoice("a", "topup-USD")
    with pytest.raises(SandboxError, match="not applied"):
        await post(control, f"/invoices/{first['id']}/remove_credit_note", {"credit_note[id]": "cn-1"})
    with pytest.raises(SandboxError, match="cannot be deleted"):
        await post(control, "/credit_notes/cn-1/delete")

    answer = await sdk.Invoice.remove_credit_note(second["id"], {"credit_note": {"id": "cn-1"}})

    assert (answer.invoice.status, answer.invoice.amount_due) == ("not_paid", 1000)
    assert (answer.credit_note.status, answer.credit_note.amount_available) == ("refund_due", 1000)
    await post(control, "/credit_notes/cn-1/delete")
    assert (await read(control, "customer", "a"))["refundable_credits"] == 0
    assert (await read(control, "invoice", first["id"]))["issued_credit_notes"] == []


async def test_a_removed_write_off_is_due_again_and_is_no_credit(control: SandboxControl) -> None:
    await control.create_invoice("a", "topup-USD")
    await post(control, "/invoices/1/write_off")

    await post(control, "/invoices/1/remove_credit_note", {"credit_note[id]": "cn-1"})
    assert (await control.create_invoice("a", "topup-USD"))["amount_due"] == 1000
    await post(control, "/credit_notes/cn-1/void")

    invoice = await read(control, "invoice", "1")
    assert (invoice["amount_due"], invoice["amount_adjusted"], invoice["write_off_amount"]) == (1000, 0, 0)


@pytest.mark.parametrize("named", [False, True])
async def test_a_refund_keeps_its_method_and_reference(control: SandboxControl, named: bool) -> None:
    await control.configure(offline_refund_names_payment=named)
    payment = (await pay(control, await control.create_invoice("a", "topup-USD")))["transaction"]
    fields = {"payment_method": "bank_transfer", "reference_number": "R-7", "date": payment["date"]}

    refunded = await post(
        control,
        "/invoices/1/record_refund",
        {f"transaction[{name}]": value for name, value in fields.items()},
    )

    refund = await read(control, "transaction", refunded["transaction"]["id"])
    assert fields.items() <= refund.items()
    assert refund.get("refunded_txn_id") == (payment["id"] if named else None)


async def test_an_excess_payment_is_refunded_without_a_note(control: SandboxControl) -> None:
    payment = (await pay(control, await control.create_invoice("a", "topup-USD"), 1300))["transaction"]
    path, params = (
        f"/transactions/{payment['id']}/record_refund",
        {"payment_method": "other", "date": payment["date"]},
    )
    with pytest.raises(SandboxError, match="300"):
        await post(control, path, params | {"amount": 301})

    refund = (await post(control, path, params))["transaction"]

    assert (refund["amount"], refund["refunded_txn_id"]) == (300, payment["id"])
    assert (await read(control, "customer", "a"))["excess_payments"] == 0
    assert await read_all(control, "credit_note") == []


@pytest.mark.parametrize(("found", "status"), [(True, 200), (False, 404)])
async def test_ids_may_have_slashes(
    control: SandboxControl, sdk: Chargebee, chargebee: Http, found: bool, status: int
) -> None:
    await control.configure(
        invoice_number_prefix="INV/2027/", credit_note_number_prefix="CN/", finds_escaped_slashes=found
    )
    await control.create_subscription("team/a", "pro-USD", subscription_id="team/a/pro")

    paid = await sdk.Invoice.record_payment("INV/2027/1", {"transaction": {"payment_method": "other"}})
    note = await post(
        control, "/credit_notes", {"reference_invoice_id": "INV/2027/1", "type": "refundable", "total": 1}
    )

    assert (paid.invoice.status, note["credit_note"]["id"]) == ("paid", "CN/1")
    assert (await sdk.Subscription.retrieve("team/a/pro")).customer.id == "team/a"
    assert (await chargebee.get("/invoices/INV%2F2027%2F1")).status == status
    assert (await chargebee.post("/invoices/INV/2027/1/no_such_action")).status == 404


async def test_a_customer_made_by_hand_has_automatic_collection(control: SandboxControl) -> None:
    assert (await post(control, "/customers", {"id": "a"}))["customer"]["auto_collection"] == "on"
    assert (await control.create_customer("b"))["auto_collection"] == "off"
