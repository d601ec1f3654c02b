"""What happens on a later date: plan changes, pauses, resumptions and month ends."""

from datetime import UTC, datetime

import pytest

from paidup.devtools.sandbox import SandboxControl, SandboxError
from tests.sandbox.support import DAY, Json, act, advance_to, paid_subscription, pay, read, read_all

UPGRADE = {"subscription_items[item_price_id][0]": "sixty-USD"}


@pytest.fixture
async def subscription(control: SandboxControl) -> Json:
    await control.create_price("thirty-USD", price=3000, period=30, period_unit="day")
    await control.create_price("sixty-USD", price=6000, period=30, period_unit="day")
    return (await paid_subscription(control, price_id="thirty-USD"))[0]


def day(subscription: Json, number: int) -> int:
    return int(subscription["current_term_start"] + number * DAY)


async def billed(control: SandboxControl, subscription: Json) -> list[tuple[float, int]]:
    """The day on which each invoice's period starts, and its total."""
    return [
        ((invoice["line_items"][0]["date_from"] - day(subscription, 0)) / DAY, invoice["total"])
        for invoice in await read_all(control, "invoice")
    ]


async def status(control: SandboxControl, subscription: Json) -> str:
    return str((await read(control, "subscription", subscription["id"]))["status"])


@pytest.mark.parametrize(("removed", "total"), [(False, 6000), (True, 3000)])
async def test_a_change_at_the_terms_end_can_be_read_and_removed(
    control: SandboxControl, subscription: Json, removed: bool, total: int
) -> None:
    await act(control, subscription, "update_for_items", change_option="end_of_term", **UPGRADE)
    if removed:
        await act(control, subscription, "remove_scheduled_changes")

    ahead = await control.chargebee(
        "GET", f"/subscriptions/{subscription['id']}/retrieve_with_scheduled_changes"
    )
    await advance_to(control, day(subscription, 30))

    assert ahead["subscription"]["subscription_items"][0]["amount"] == total
    assert await billed(control, subscription) == [(0, 3000), (30, total)]


@pytest.mark.parametrize(
    ("on_day", "later"),
    [(10, [(10, 4000), (30, 6000)]), (30, [(30, 6000)]), (40, [(30, 3000), (40, 4000)])],
)
async def test_a_change_on_a_later_date(
    control: SandboxControl, subscription: Json, on_day: int, later: list[tuple[int, int]]
) -> None:
    when = {"change_option": "specific_date", "changes_scheduled_at": day(subscription, on_day)}
    await act(control, subscription, "update_for_items", **when, **UPGRADE)

    await advance_to(control, day(subscription, 50))

    assert await billed(control, subscription) == [(0, 3000), *later]


@pytest.mark.parametrize(("resumes", "later"), [(20, [30, 60]), (45, [45, 75])])
async def test_a_pause_between_dates_bills_nothing_for_the_gap(
    control: SandboxControl, subscription: Json, resumes: int, later: list[int]
) -> None:
    dates = {"pause_date": day(subscription, 10), "resume_date": day(subscription, resumes)}
    await act(control, subscription, "pause", pause_option="specific_date", **dates)

    await advance_to(control, day(subscription, 10))
    assert await status(control, subscription) == "paused"
    await advance_to(control, day(subscription, 80))

    assert await billed(control, subscription) == [(start, 3000) for start in (0, *later)]


async def test_a_pause_can_skip_whole_cycles(control: SandboxControl, subscription: Json) -> None:
    await act(control, subscription, "pause", pause_option="billing_cycles", skip_billing_cycles=2)

    await advance_to(control, day(subscription, 100))

    assert await billed(control, subscription) == [(0, 3000), (90, 3000)]


async def test_a_scheduled_pause_or_resumption_can_be_removed(
    control: SandboxControl, subscription: Json
) -> None:
    await act(control, subscription, "pause", pause_option="end_of_term")
    await act(control, subscription, "remove_scheduled_pause")
    await advance_to(control, day(subscription, 30))
    assert await status(control, subscription) == "active"

    await act(control, subscription, "pause")
    await act(
        control, subscription, "resume", resume_option="specific_date", resume_date=day(subscription, 40)
    )
    await act(control, subscription, "remove_scheduled_resumption")
    await advance_to(control, day(subscription, 50))
    assert await status(control, subscription) == "paused"


async def test_a_pause_keeps_a_scheduled_cancellation(control: SandboxControl, subscription: Json) -> None:
    await act(control, subscription, "cancel_for_items", end_of_term=True)
    await act(control, subscription, "pause")
    assert (await act(control, subscription, "resume"))["subscription"]["status"] == "non_renewing"

    await act(control, subscription, "pause")
    await advance_to(control, day(subscription, 30))

    assert await status(control, subscription) == "cancelled"


async def test_a_pause_credits_an_advance_invoice_back(control: SandboxControl, subscription: Json) -> None:
    await pay(control, (await act(control, subscription, "charge_future_renewals"))["invoice"])

    (note,) = (await act(control, subscription, "pause"))["credit_notes"]

    assert (note["reference_invoice_id"], note["type"], note["total"]) == ("2", "refundable", 3000)


async def test_scheduled_changes_block_a_pause(control: SandboxControl, subscription: Json) -> None:
    await act(control, subscription, "update_for_items", change_option="end_of_term", **UPGRADE)

    with pytest.raises(SandboxError, match="scheduled changes"):
        await act(control, subscription, "pause")


@pytest.mark.parametrize("moves", [False, True])
async def test_resuming_may_move_the_activation(
    control: SandboxControl, subscription: Json, moves: bool
) -> None:
    await control.configure(resuming_moves_activated_at=moves)
    await act(control, subscription, "pause", resume_date=day(subscription, 45))

    await advance_to(control, day(subscription, 45))

    resumed = await read(control, "subscription", subscription["id"])
    assert resumed["activated_at"] == day(subscription, 45 if moves else 0)


async def test_a_term_from_the_31st_returns_to_it_after_short_months(control: SandboxControl) -> None:
    year = datetime.fromtimestamp(await control.now(), UTC).year + 1
    year += year % 4 == 0
    await advance_to(control, datetime(year, 1, 31, 12, tzinfo=UTC).timestamp())
    await control.create_subscription("a", "pro-USD")

    await control.advance_clock(100 * DAY)

    ends = [invoice["line_items"][0]["date_to"] for invoice in await read_all(control, "invoice")]
    assert [f"{datetime.fromtimestamp(end, UTC):%d %b}" for end in ends] == [
        "28 Feb",
        "31 Mar",
        "30 Apr",
        "31 May",
    ]
