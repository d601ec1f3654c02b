"""What a run sees at the edges of its window, and beyond them."""

from datetime import UTC, datetime, timedelta

import pytest

from tests.support.reconciling import gaps, reconcile
from tests.support.waiting import eventually
from tests.support.world import DAY


async def test_a_payment_in_the_last_second_of_a_day_is_in_that_day(world):
    invoice_id = await world.invoice()
    await world.poll()
    await world.advance(DAY)
    await eventually(lambda: 100_000 < world.clock.now().microsecond < 500_000)
    made = await world.control.create_payment(invoice_id, "user-1", 1000, webhook=False)
    await world.advance(DAY)
    # As `--until DATE` makes it.
    end = datetime.fromisoformat(made["date"]).replace(tzinfo=UTC, microsecond=999_999)
    first = await reconcile(world, since=end - timedelta(days=2), until=end)
    second = await reconcile(world, since=end + timedelta(microseconds=1))
    assert (gaps(first, "kind"), gaps(second)) == ([("not_recorded",)], [])


async def test_deep_finds_an_unheard_refund_of_an_older_payment(world):
    _, payment_id = await world.buy()
    await world.settle()
    await world.advance(31 * DAY)
    await world.control.refund_payment(payment_id, webhook=False)
    assert gaps(await reconcile(world, deep=True), "kind") == [("return_not_applied",)]


@pytest.mark.parametrize("recorded_by", ["paidup", "the old system"])
async def test_pairs_that_straddle_the_window_s_edge_are_no_gaps(world, recorded_by):
    invoice_id = await world.invoice()
    await world.advance(DAY)
    payment_id = await world.pay(invoice_id, webhook=False)
    await world.advance(DAY)
    if recorded_by == "paidup":
        await world.run_saga(payment_id)
    else:
        await world.pay_by_transfer(invoice_id, payment_method="other", reference_number=payment_id)
    await world.poll()

    now, day = world.clock.now(), timedelta(days=1)
    results = [
        await reconcile(world, since=now - (n + 0.5) * day, until=now - (n - 0.5) * day) for n in (2, 1, 0)
    ]
    assert [gaps(result) for result in results] == [[], [], []]
    assert [result.totals["USD"].settled for result in results] == [0, 1000, 0]
    assert [result.checked.invoices for result in results] == [1, 1, 1]


async def test_an_invoice_with_no_updated_at_is_not_missed(world):
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id)
    await world.control.patch("invoice", invoice_id, {"updated_at": None})
    assert gaps(await reconcile(world), "kind", "credits") == [("credits_differ", 100)]


async def test_an_old_invoice_that_changed_in_the_window_is_checked(world):
    invoice_id, _ = await world.buy()
    await world.advance(60 * DAY)
    await world.refund_in_chargebee(invoice_id, 1000)
    assert gaps(await reconcile(world), "kind", "difference", "credits") == [
        ("credits_differ", 0, -100),
        ("refunded_only_in_chargebee", 1000, 0),
    ]
