"""Trials, fixed numbers of cycles, and terms whose end is moved."""

import pytest
from chargebee import Chargebee

from paidup.devtools.sandbox import SandboxControl, SandboxError
from tests.sandbox.support import (
    DAY,
    Json,
    act,
    advance_to,
    events_during,
    paid_subscription,
    read,
    read_all,
    types_of,
)


async def current(control: SandboxControl, subscription: Json) -> Json:
    return await read(control, "subscription", subscription["id"])


async def test_a_trial_ends_in_an_unpaid_first_invoice(control: SandboxControl) -> None:
    await control.create_price("try-USD", trial_days=14)
    created = await control.create_subscription("a", "try-USD")
    trial = created["subscription"]
    assert "invoice" not in created
    assert (trial["status"], trial["trial_end"] - trial["trial_start"]) == ("in_trial", 14 * DAY)

    events = await events_during(control, advance_to(control, trial["trial_end"]))

    reminder, *events = events
    assert reminder["event_type"] == "subscription_trial_end_reminder"
    assert reminder["occurred_at"] == trial["trial_end"] - 6 * DAY
    assert types_of(events) == ["invoice_generated", "subscription_activated"]
    subscription, invoice = events[1]["content"]["subscription"], events[1]["content"]["invoice"]
    assert (subscription["status"], subscription["activated_at"]) == ("active", trial["trial_end"])
    assert (invoice["status"], invoice["first_invoice"]) == ("payment_due", True)
    assert invoice["line_items"][0]["date_from"] == trial["trial_end"]


async def test_a_trial_can_be_skipped_extended_or_ended_early(control: SandboxControl) -> None:
    await control.create_price("try-USD", trial_days=14)
    skipped = await control.create_subscription("a", "try-USD", trial_days=0)
    assert skipped["subscription"]["status"] == "active"
    trial = (await control.create_subscription("b", "pro-USD", trial_days=7))["subscription"]

    await act(control, trial, "change_term_end", term_ends_at=trial["trial_end"] + 5 * DAY)
    await advance_to(control, trial["trial_end"])
    assert (await current(control, trial))["status"] == "in_trial"

    ended = await act(control, trial, "update_for_items", trial_end=0)
    assert ended["subscription"]["status"] == "active"
    assert ended["subscription"]["trial_end"] == ended["invoice"]["date"]


async def test_a_trial_that_is_cancelled_bills_nothing(control: SandboxControl) -> None:
    leaves = (await control.create_subscription("a", "pro-USD", trial_days=7))["subscription"]
    stays = (await control.create_subscription("b", "pro-USD", trial_days=7))["subscription"]
    for trial in (leaves, stays):
        scheduled = (await act(control, trial, "cancel_for_items", end_of_term=True))["subscription"]
        assert (scheduled["status"], scheduled["cancelled_at"]) == ("in_trial", trial["trial_end"])
    await act(control, stays, "remove_scheduled_cancellation")

    await control.advance_clock(8 * DAY)

    assert (await current(control, leaves))["status"] == "cancelled"
    assert [invoice["customer_id"] for invoice in await read_all(control, "invoice")] == ["b"]


async def test_a_future_subscription_starts_with_its_trial(control: SandboxControl) -> None:
    future = (await control.create_subscription("a", "pro-USD", start_in_days=3, trial_days=7))[
        "subscription"
    ]

    await control.advance_clock(4 * DAY)
    assert (await current(control, future))["status"] == "in_trial"
    await control.advance_clock(7 * DAY)
    assert [invoice["date"] for invoice in await read_all(control, "invoice")] == [future["trial_end"]]


async def test_the_estimate_of_a_trial_has_nothing_due_now(control: SandboxControl, sdk: Chargebee) -> None:
    await control.create_price("try-USD", trial_days=14)

    answer = await sdk.Estimate.create_sub_item_estimate(
        {"subscription_items": [{"item_price_id": "try-USD"}]}
    )

    assert answer.estimate.invoice_estimate is None
    assert answer.estimate.subscription_estimate.status == "in_trial"
    assert answer.estimate.next_invoice_estimate.total == 1000


@pytest.mark.parametrize("scheduled", [False, True])
async def test_the_last_cycle_is_non_renewing_and_has_its_invoice(
    control: SandboxControl, scheduled: bool
) -> None:
    await control.configure(last_cycle_schedules_cancellation=scheduled)
    await control.create_price("three-USD", billing_cycles=3)
    subscription = (await control.create_subscription("a", "three-USD"))["subscription"]
    seen = []
    for _ in range(4):
        subscription = await current(control, subscription)
        count = len(await read_all(control, "invoice"))
        seen.append((subscription["status"], subscription.get("remaining_billing_cycles"), count))
        if subscription["status"] == "non_renewing":
            assert subscription["cancelled_at"] == subscription["current_term_end"]
            assert "next_billing_at" not in subscription
            assert ("cancel_schedule_created_at" in subscription) == scheduled
        if subscription["status"] != "cancelled":
            await advance_to(control, subscription["current_term_end"])

    assert seen == [("active", 2, 1), ("active", 1, 2), ("non_renewing", 0, 3), ("cancelled", None, 3)]
    assert ("subscription_cancellation_scheduled" in types_of(await read_all(control, "event"))) == scheduled


async def test_a_trial_uses_no_cycle(control: SandboxControl) -> None:
    await control.create_subscription("a", "pro-USD", trial_days=7, billing_cycles=1)

    await control.advance_clock(100 * DAY)

    assert len(await read_all(control, "invoice")) == 1


@pytest.mark.parametrize(("cycles", "invoices"), [(None, 5), (1, 3)])
async def test_undoing_a_cancellation_applies_the_full_count_unless_told(
    control: SandboxControl, cycles: int | None, invoices: int
) -> None:
    await control.create_price("three-USD", billing_cycles=3)
    subscription = (await control.create_subscription("a", "three-USD"))["subscription"]
    await advance_to(control, subscription["current_term_end"])
    cancelled = await act(control, subscription, "cancel_for_items", end_of_term=True)
    assert cancelled["subscription"]["remaining_billing_cycles"] == 0

    await act(control, subscription, "remove_scheduled_cancellation", billing_cycles=cycles)
    await control.advance_clock(365 * DAY)

    assert len(await read_all(control, "invoice")) == invoices


async def test_a_new_plan_brings_its_own_count(control: SandboxControl) -> None:
    await control.create_price("three-USD", billing_cycles=3)
    subscription, _ = await paid_subscription(control)
    counts = []
    for price_id in ("three-USD", "max-USD"):
        changed = await act(
            control, subscription, "update_for_items", **{"subscription_items[item_price_id][0]": price_id}
        )
        counts.append(changed["subscription"].get("remaining_billing_cycles"))

    assert counts == [2, None]


@pytest.fixture
async def thirty_days(control: SandboxControl) -> Json:
    await control.create_price("thirty-USD", price=3000, period=30, period_unit="day")
    return (await paid_subscription(control, price_id="thirty-USD"))[0]


@pytest.mark.parametrize(
    ("days", "prorate", "charged", "credited"),
    [(10, False, [], []), (-10, False, [], []), (10, True, [1000], []), (-10, True, [], [1000])],
)
async def test_moving_a_terms_end_moves_later_terms(
    control: SandboxControl,
    sdk: Chargebee,
    thirty_days: Json,
    days: int,
    prorate: bool,
    charged: list[int],
    credited: list[int],
) -> None:
    end = thirty_days["current_term_end"] + days * DAY

    answer = await sdk.Subscription.change_term_end(
        thirty_days["id"], {"term_ends_at": end, "prorate": prorate}
    )

    assert (answer.subscription.current_term_end, answer.subscription.next_billing_at) == (end, end)
    assert [invoice["total"] for invoice in await read_all(control, "invoice")] == [3000, *charged]
    assert [note["total"] for note in await read_all(control, "credit_note")] == credited
    await advance_to(control, end)
    line = (await read_all(control, "invoice"))[-1]["line_items"][0]
    assert (line["date_from"], line["date_to"], line["amount"]) == (end, end + 30 * DAY, 3000)


async def test_a_scheduled_cancellation_follows_the_terms_end(
    control: SandboxControl, thirty_days: Json
) -> None:
    await act(control, thirty_days, "cancel_for_items", end_of_term=True)
    end = thirty_days["current_term_end"] + 10 * DAY

    moved = (await act(control, thirty_days, "change_term_end", term_ends_at=end))["subscription"]
    await advance_to(control, end)

    assert (moved["status"], moved["cancelled_at"]) == ("non_renewing", end)
    with pytest.raises(SandboxError, match="cancelled"):
        await act(control, thirty_days, "change_term_end", term_ends_at=end + DAY)


async def test_moving_a_terms_end_credits_an_advance_invoice_back(
    control: SandboxControl, thirty_days: Json
) -> None:
    advance = (await act(control, thirty_days, "charge_future_renewals"))["invoice"]

    moved = await act(
        control, thirty_days, "change_term_end", term_ends_at=thirty_days["current_term_end"] + DAY
    )

    assert [(note["reference_invoice_id"], note["total"]) for note in moved["credit_notes"]] == [
        (advance["id"], 3000)
    ]


async def test_a_plan_change_credits_both_a_term_and_its_extension(
    control: SandboxControl, thirty_days: Json
) -> None:
    await control.create_price("better-USD", price=6000, period=30, period_unit="day")
    end = thirty_days["current_term_end"] + 10 * DAY
    await act(control, thirty_days, "change_term_end", term_ends_at=end, prorate=True)

    changed = await act(
        control, thirty_days, "update_for_items", **{"subscription_items[item_price_id][0]": "better-USD"}
    )

    assert sorted(note["total"] for note in changed["credit_notes"]) == [1000, 3000]
    assert changed["invoice"]["total"] == 8000


async def test_a_term_cannot_end_in_the_past(control: SandboxControl, thirty_days: Json) -> None:
    with pytest.raises(SandboxError, match="term_ends_at"):
        await act(control, thirty_days, "change_term_end", term_ends_at=thirty_days["current_term_start"])
