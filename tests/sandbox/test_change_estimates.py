"""A change's estimate says what the change will do, and does none of it."""

import pytest

from tests.sandbox.support import (
    DAY,
    act,
    advance_to,
    amounts,
    assert_as_estimated,
    items,
    paid_subscription,
    read_all,
    refusal,
)

ESTIMATE = "/estimates/update_subscription_for_items"


@pytest.fixture(autouse=True)
async def catalog(control):
    await control.create_price("month-USD", price=3000, period=30, period_unit="day")
    await control.create_price("big-USD", price=6000, period=30, period_unit="day")
    await control.create_price("free-USD", price=0, period=30, period_unit="day")
    await control.create_price("seat-USD", price=300, period=30, period_unit="day", item_type="addon")
    await control.create_price("year-USD", price=30_000, period_unit="year")
    await control.create_coupon("HALF", percent=50)


async def estimate(control, subscription, params):
    asked = params | {"subscription[id]": subscription["id"]}
    return (await control.chargebee("POST", ESTIMATE, asked))["estimate"]


async def renewal(control, subscription, **params):
    path = f"/subscriptions/{subscription['id']}/renewal_estimate"
    return (await control.chargebee("GET", path, params))["estimate"]["invoice_estimate"]


async def everything(control):
    kinds = ("customer", "subscription", "invoice", "credit_note", "transaction")
    return [await control.books(kind) for kind in kinds], await read_all(control, "event")


@pytest.mark.parametrize(
    ("change", "credited", "due"),
    [
        (items(("big-USD", 2)), [4000], 4000),
        (items(("month-USD", 3)), [], 2000),
        (items(("month-USD", 1)), [2000], None),
        (items(("seat-USD", 3), "topup-USD"), [], 1600),
        (items("topup-USD"), [], 1000),
        (items("year-USD"), [4000], 26_000),
        (items("year-USD") | {"coupon_ids[0]": "HALF"}, [4000], 11_000),
        (items("free-USD"), [4000], None),
        (items("big-USD") | {"prorate": False}, [], None),
    ],
)
async def test_a_change_with_two_thirds_of_the_term_left(control, change, credited, due):
    await control.configure(quantity_change="difference")
    subscription, _ = await paid_subscription(control, price_id="month-USD", quantity=2)
    await advance_to(control, subscription["current_term_start"] + 10 * DAY)
    before = await everything(control)

    preview = await estimate(control, subscription, change)
    assert await everything(control) == before
    made = await act(control, subscription, "update_for_items", **change)

    assert [note["total"] for note in preview["credit_note_estimates"]] == credited
    assert [note["total"] for note in made.get("credit_notes", [])] == credited
    assert (
        made.get("invoice", {}).get("amount_due")
        == preview.get("invoice_estimate", {}).get("amount_due")
        == due
    )
    if due:
        assert_as_estimated(made["invoice"], preview["invoice_estimate"])
        assert "next_invoice_estimate" not in preview


async def test_the_price_drifts_unless_the_change_is_backdated(control):
    subscription = (await control.create_subscription("a", "free-USD"))["subscription"]
    quoted_at = subscription["current_term_start"] + 15 * DAY
    await advance_to(control, quoted_at + DAY)
    assert (await estimate(control, subscription, items("month-USD")))["invoice_estimate"]["total"] == 1400

    pinned = items("month-USD") | {"change_option": "specific_date", "changes_scheduled_at": quoted_at}
    await control.configure(backdating=False)
    refused = await refusal(control, f"/subscriptions/{subscription['id']}/update_for_items", pinned)
    assert refused == (400, "configuration_incompatible", "changes_scheduled_at")
    await control.configure(backdating=True)
    assert (await act(control, subscription, "update_for_items", **pinned))["invoice"]["total"] == 1500


async def test_a_scheduled_change_brings_its_coupon_and_charge_at_the_renewal(control):
    subscription, _ = await paid_subscription(control, price_id="big-USD")
    change = items("month-USD", "topup-USD") | {"change_option": "end_of_term", "coupon_ids[0]": "HALF"}
    preview = await estimate(control, subscription, change)
    assert ("invoice_estimate" in preview, preview["next_invoice_estimate"]["total"]) == (False, 2000)

    for undo in ("remove_scheduled_changes", "update_for_items"):
        await act(control, subscription, "update_for_items", **change)
        assert (await renewal(control, subscription))["total"] == 2000
        assert (await renewal(control, subscription, ignore_scheduled_changes=True))["total"] == 6000
        assert not (await act(control, subscription, undo))["subscription"]["has_scheduled_changes"]
        assert (await renewal(control, subscription))["total"] == 6000

    await act(control, subscription, "update_for_items", **change)
    await advance_to(control, subscription["current_term_end"])
    assert_as_estimated((await control.books("invoice"))[-1], preview["next_invoice_estimate"])


async def test_the_next_invoice_can_be_estimated_beside_the_one_raised_now(control):
    await control.configure(next_invoice_estimate="always")
    subscription, _ = await paid_subscription(control, price_id="month-USD")
    preview = await estimate(control, subscription, items("big-USD", "topup-USD"))
    assert amounts(preview["invoice_estimate"]) == {"big-USD": 6000, "topup-USD": 1000}
    assert amounts(preview["next_invoice_estimate"]) == {"big-USD": 6000}


async def test_a_change_in_a_trial_is_invoiced_only_if_it_ends_the_trial(control):
    trial = (await control.create_subscription("a", "month-USD", trial_days=7))["subscription"]
    preview = await estimate(control, trial, items("big-USD"))
    assert ("invoice_estimate" in preview, preview["next_invoice_estimate"]["total"]) == (False, 6000)
    preview = await estimate(control, trial, items("big-USD") | {"subscription[trial_end]": 0})
    made = await act(control, trial, "update_for_items", **items("big-USD"), trial_end=0)
    assert (preview["subscription_estimate"]["status"], made["invoice"]["total"]) == ("active", 6000)
    assert_as_estimated(made["invoice"], preview["invoice_estimate"])


async def test_a_subscription_that_ends_has_no_renewal_to_estimate(control, chargebee):
    subscription, _ = await paid_subscription(control)
    await act(control, subscription, "cancel_for_items", cancel_option="end_of_term")
    assert (await chargebee.get(f"/subscriptions/{subscription['id']}/renewal_estimate")).status == 409
    assert (await renewal(control, subscription, ignore_scheduled_cancellation=True))["total"] == 1000
