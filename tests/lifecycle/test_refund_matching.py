"""Refunds that show at Primer, in Chargebee or in both. A price of 1,000 buys 100 credits."""

import pytest

from tests.support.books import assert_wallets_add_up
from tests.support.customers import NEW, OLD, THIRD, balances, merge, merge_by_hand, move
from tests.support.reconciling import reconcile
from tests.support.world import DAY


async def staff_refund(world, invoice_id, amount, method="bank_transfer", **more):
    fields = {"amount": amount, "date": int(await world.control.now()), "payment_method": method} | more
    params = {f"transaction[{name}]": value for name, value in fields.items()}
    await world.staff(f"/invoices/{invoice_id}/record_refund", params)


async def refunded(world):
    return sorted(amount for _, amount in await world.recorded("refund"))


async def half_by_transfer(world):
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id, amount=500)
    payment_id = await world.pay(invoice_id, 500)
    await world.settle()
    assert await world.balance() == 100
    return invoice_id, payment_id


async def upgraded(world):
    """At half the term: 50 credits stay on the first invoice, and the second gives 150."""
    subscription_id, first = await world.checkout(parked=False)
    payment_id = await world.pay(first)
    await world.settle()
    await world.advance_through_term(subscription_id, 0.495)
    second = (await world.change_plan(subscription_id, "max-USD"))["invoice"]["id"]
    await world.pay_what_is_due()
    return payment_id, second, await world.balance()


@pytest.mark.parametrize("order", ["transfer, card", "card, transfer", "at once"])
async def test_an_invoice_paid_in_two_parts_and_both_refunded(world, order):
    invoice_id, payment_id = await half_by_transfer(world)
    steps = [staff_refund(world, invoice_id, 500), world.control.refund_payment(payment_id)]
    for step in reversed(steps) if order == "card, transfer" else steps:
        await step
        if order != "at once":
            await world.settle()
    await world.settle()
    assert (await world.balance(), await refunded(world), await world.findings()) == (0, [500, 500], [])
    assert (await reconcile(world)).gaps == []


@pytest.mark.parametrize("heard", ["staff first", "staff first, but not polled"])
async def test_a_refund_that_staff_record_on_the_upgrade_s_invoice_counts_once(world, heard):
    payment_id, second, before = await upgraded(world)
    await staff_refund(world, second, 300)
    if heard == "staff first":
        await world.settle()
    await world.control.refund_payment(payment_id, 300)
    await world.work()
    await world.settle()
    assert (await world.balance(), await refunded(world), await world.findings()) == (before - 30, [300], [])
    assert (await reconcile(world)).gaps == []


@pytest.mark.parametrize("days_later", [0, 100])
async def test_a_second_record_on_another_invoice_is_a_finding_however_late(world, days_later):
    _, payment_id = await world.buy()
    other_id, _ = await world.buy()
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    await world.advance(days_later * DAY + 1)
    await staff_refund(world, other_id, 300, "other", reference_number=f"Refund of {payment_id}")
    await world.settle()
    assert (await world.balance(), await world.findings()) == (170, ["return_over_recorded"])


async def test_a_second_record_on_the_upgrade_s_invoice_takes_nothing_and_is_a_finding(world):
    payment_id, second, before = await upgraded(world)
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    await staff_refund(world, second, 300)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (before - 30, ["return_over_recorded"])


async def test_a_match_stands_when_the_other_payment_is_refunded_as_much(world):
    payment_id, second, before = await upgraded(world)
    await staff_refund(world, second, 300)
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    [other] = await world.control.payments(order_id=second)
    await world.control.refund_payment(other["id"], 300)
    await world.settle()
    assert abs(await world.balance() - (before - 60)) <= 1
    written = [reference for reference, _ in await world.recorded("refund") if reference]
    assert (written, await world.findings()) == ([f"{other['id']}/refund/1"], [])


async def test_a_reference_finds_its_payment_on_any_of_the_customer_s_invoices(world):
    (_, payment_id), (other, _) = await world.buy(), await world.buy()
    await staff_refund(world, other, 300, reference_number=f"Ms Example, card refund {payment_id}")
    await world.settle()
    await world.advance(10 * DAY)
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    assert (await world.balance(), await refunded(world), await world.findings()) == (170, [300], [])
    assert "Example" not in str(await world.database.fetch("SELECT * FROM chargebee_transactions"))


async def test_a_second_record_on_an_unrelated_invoice_is_ambiguous(world):
    (_, payment_id), (other, _) = await world.buy(), await world.buy()
    await world.control.refund_payment(payment_id, 300)
    await world.settle()
    await staff_refund(world, other, 300, "other")
    await world.settle()
    assert (await world.balance(), await world.findings()) == (170, ["ambiguous_refund"])


async def test_a_refund_by_transfer_does_not_take_the_place_of_a_card_refund_s_record(world):
    await world.control.configure(offline_refund_names_payment=True)
    (first, payment_id), (other, _) = await world.buy(), await world.buy()
    await staff_refund(world, first, 400)
    await world.settle()
    await world.control.refund_payment(payment_id, 300)
    await staff_refund(world, other, 300, "other")
    await world.settle()
    given = dict(await world.database.fetch("SELECT source_id, given FROM lots"))
    assert (given, await world.findings()) == ({first: 30, other: 100}, ["ambiguous_refund"])


@pytest.mark.parametrize(("own_refund", "days_later"), [(100, 0), (100, 16), (500, 16)])
async def test_a_second_record_on_another_invoice_is_not_taken_for_that_invoice_s_own_refund(
    world, own_refund, days_later
):
    await world.control.configure(offline_refund_names_payment=True)
    (first, first_payment), (second, second_payment) = await world.buy(), await world.buy()
    await world.control.refund_payment(first_payment, 300)
    await world.settle()
    await staff_refund(world, second, 300, "other")
    await world.settle()
    await world.advance(days_later * DAY)
    await world.control.refund_payment(second_payment, own_refund)
    await world.settle()
    given = dict(await world.database.fetch("SELECT source_id, given FROM lots"))
    assert given == {first: 70, second: 100 - own_refund // 10}
    assert await world.findings() == ["ambiguous_refund"]


async def test_an_ambiguous_refund_takes_the_less_and_writes_nothing_until_a_person_says(world):
    invoice_id, payment_id = await half_by_transfer(world)
    await staff_refund(world, invoice_id, 500, "check")
    await world.control.refund_payment(payment_id)
    await world.settle()
    assert (await world.balance(), await refunded(world)) == (50, [500])
    assert (
        [gap.kind for gap in (await reconcile(world)).gaps] == await world.findings() == ["ambiguous_refund"]
    )

    await staff_refund(world, invoice_id, 500, "other", reference_number=payment_id)
    await world.settle()
    assert (await world.balance(), await refunded(world), await world.findings()) == (0, [500, 500], [])


async def test_a_refund_and_a_later_cancellation_are_different_money(world):
    subscription_id, invoice_id = await world.checkout(parked=False)
    await world.control.refund_payment(await world.pay(invoice_id), 300)
    await world.settle()
    await world.advance_through_term(subscription_id, 0.505)
    await world.cancel(subscription_id)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (20, [])


@pytest.mark.parametrize("refunded_first", [False, True])
async def test_a_refund_follows_a_payment_that_staff_moved_to_another_invoice(world, refunded_first):
    invoice_id, payment_id = await world.buy()
    await world.staff(f"/invoices/{invoice_id}/delete")
    await world.settle()
    if refunded_first:
        await world.control.refund_payment(payment_id, 400)
        await world.settle()
    await world.invoice()
    await world.settle()
    if not refunded_first:
        assert await world.balance() == 100
        await world.control.refund_payment(payment_id, 400)
        await world.settle()
    assert await world.balance() == 60
    await assert_wallets_add_up(world.database)


@pytest.mark.parametrize("kind", ["note", "refund"])
async def test_a_note_that_is_backdated_to_before_the_cut_over_counts(control, make_world, kind):
    invoice = await control.create_invoice("user-1", "topup-USD")
    path = f"/invoices/{invoice['id']}"
    await control.chargebee("POST", f"{path}/record_payment", {"transaction[payment_method]": "cash"})
    await control.advance_clock(5 * DAY)
    world = await make_world()
    await world.advance(DAY)
    date = invoice["date"] + DAY
    if kind == "note":
        note = {"reference_invoice_id": invoice["id"], "type": "refundable", "total": 300, "date": date}
        await world.staff("/credit_notes", note)
    else:
        await staff_refund(world, invoice["id"], 300, "cash", date=date)
    await world.settle()
    assert await world.entries() == [("clawback", -30)]


async def test_a_refunded_surplus_that_staff_enter_on_another_invoice_takes_nothing_there(world, control):
    payment_id = await world.pay(await world.invoice(), 1300)
    other_id, _ = await world.buy()
    await control.refund_payment(payment_id, 300)
    record = {"amount": 300, "date": int(await control.now()), "payment_method": "other"}
    params = {f"transaction[{name}]": it for name, it in (record | {"reference_number": payment_id}).items()}
    await world.staff(f"/invoices/{other_id}/record_refund", params)
    await world.settle()
    assert await world.balance() == 200


@pytest.mark.parametrize("is_named", [False, True])
@pytest.mark.parametrize("on_its_own", [False, True])
async def test_a_refund_that_paid_out_a_note_and_that_staff_enter_too_is_taken_once(
    world, control, on_its_own, is_named
):
    invoice_id, payment_id = await world.buy()
    other_id, _ = await world.buy()
    await world.staff(
        "/credit_notes", {"type": "refundable", "reference_invoice_id": invoice_id, "total": 500}
    )
    await world.settle()
    await control.refund_payment(payment_id, 300)
    await world.settle()
    record = {"amount": 300, "date": int(await control.now()), "payment_method": "other"}
    record["reference_number"] = f"Refund of {payment_id}" if is_named else None
    params = {f"transaction[{name}]": it for name, it in record.items()}
    await world.staff(f"/invoices/{invoice_id if on_its_own else other_id}/record_refund", params)
    await world.settle()
    assert await world.balance() == 150
    assert await world.findings() == [
        "return_over_recorded" if on_its_own or is_named else "ambiguous_refund"
    ]


@pytest.mark.parametrize("holder", [OLD, THIRD], ids=["former owner", "merged since"])
@pytest.mark.parametrize("first", ["paidup", "staff"])
async def test_a_refund_that_staff_record_on_a_moved_subscription_s_invoice_counts_once(world, first, holder):
    subscription_id, moved = await world.checkout(OLD, parked=False)
    await world.pay(moved, user_id=OLD)
    _, payment_id = await world.buy(NEW)
    await world.settle()
    await move(world, subscription_id)
    await world.settle()
    if holder == THIRD:
        await merge(world, OLD, THIRD)
        await merge_by_hand(world, OLD, THIRD)
    steps = [
        world.control.refund_payment(payment_id, 300),
        staff_refund(world, moved, 300, "other", reference_number=f"Primer refund of {payment_id}"),
    ]
    for step in steps if first == "paidup" else reversed(steps):
        await step
        await world.settle()
    findings = [it for it in await world.findings() if it != "customer_emptied"]
    assert await balances(world, holder, NEW) == (100, 70)
    assert findings == ["return_over_recorded"] * (first == "paidup")
    assert await refunded(world) == [300] * (2 if first == "paidup" else 1)


async def outcome(world, *invoice_ids):
    """Each invoice's credits and its refunds in Chargebee, and the findings."""
    given = dict(await world.database.fetch("SELECT source_id, given FROM lots"))
    notes = await world.listed("credit_note")
    refunded = [
        sum(note["amount_refunded"] for note in notes if note["reference_invoice_id"] == it)
        for it in invoice_ids
    ]
    return [given[it] for it in invoice_ids], refunded, await world.findings()


async def one_refunded_a_while_ago(world, amount):
    await world.control.configure(offline_refund_names_payment=True)
    (first, first_payment), (second, second_payment) = await world.buy(), await world.buy()
    await world.control.refund_payment(first_payment, amount)
    await world.settle()
    await world.advance(20 * DAY)
    return first, second, second_payment


@pytest.mark.parametrize("parts", [(200, 300), (490,)], ids=["two_parts", "less_a_fee"])
async def test_a_record_on_the_right_invoice_is_not_written_again(world, parts):
    first, second, payment_id = await one_refunded_a_while_ago(world, 500)
    await staff_refund(world, second, 500, "other")
    await world.settle()
    for amount in parts:
        await world.control.refund_payment(payment_id, amount)
        await world.settle()
    got = await outcome(world, first, second)
    assert got[:2] == ([50, 50], [500, 500])


async def test_an_old_small_refund_does_not_confirm_a_far_later_one(world):
    await world.control.configure(offline_refund_names_payment=True)
    (first, first_payment), (second, second_payment) = await world.buy(), await world.buy()
    await world.control.refund_payment(first_payment, 300)
    await world.control.refund_payment(second_payment, 100)
    await world.settle()
    await staff_refund(world, second, 300, "other")
    await world.settle()
    await world.advance(16 * DAY)
    await world.control.refund_payment(second_payment, 500)
    await world.settle()
    got = await outcome(world, first, second)
    assert (got[0], got[2]) == ([70, 40], ["ambiguous_refund"])
