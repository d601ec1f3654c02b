"""An invoice that other money may pay is neither charged nor offered in a checkout."""

import pytest

from tests.support.client import refusal
from tests.support.reconciling import reconcile
from tests.support.renewing import Subscriber
from tests.support.world import DAY


async def test_no_checkout_for_an_invoice_whose_charge_settled_but_is_unrecorded(subscriber):
    world = subscriber.world
    await world.control.add_fault("chargebee", "error", path="record_payment", status=400, times=None)
    await world.collect()
    await world.collect(after=60)
    assert (await subscriber.charges(), await world.findings()) == (["SETTLED"], ["recording_refused"])
    overdue = await subscriber.overdue()
    code, _ = await refusal(world.open_checkout(invoice_id=subscriber.invoice_id))
    assert (code, overdue.is_being_charged) == ("FAILED_PRECONDITION", True)


@pytest.mark.parametrize("status", ["SETTLING", "AUTHORIZED"])
async def test_no_checkout_for_an_invoice_whose_payment_is_settling(subscriber, status):
    world = subscriber.world
    await world.pay_checkout(await world.open_checkout(invoice_id=subscriber.invoice_id), status=status)
    await world.work()
    await world.collect(after=2 * DAY)
    overdue = await subscriber.overdue()
    code, _ = await refusal(world.open_checkout(invoice_id=subscriber.invoice_id))
    assert (code, overdue.is_being_charged) == ("FAILED_PRECONDITION", True)


async def test_no_checkout_while_chargebee_is_collecting_the_invoice(subscriber):
    world = subscriber.world
    link = {"txn_id": "txn_debit", "applied_amount": 1000, "txn_status": "in_progress", "txn_amount": 1000}
    await world.control.patch("invoice", subscriber.invoice_id, {"linked_payments": [link]})
    await world.poll()
    await world.collect()
    assert await subscriber.standing() == ("held", "other_payment")
    assert (await refusal(world.open_checkout(invoice_id=subscriber.invoice_id)))[0] == "FAILED_PRECONDITION"


async def test_a_payment_error_is_not_followed_at_once_by_another_card(subscriber):
    world = subscriber.world
    body = '{"error": {"errorId": "PaymentError", "description": "Creation failed"}}'
    await world.control.configure(webhook_mode="drop", primer_list_lag_seconds=60)
    await world.control.save_method("user-1")
    await world.control.add_fault(
        "primer", "error_after_commit", method="POST", path="/payments", status=400, body=body
    )
    await world.collect()
    await world.collect(after=30)
    assert await subscriber.charges() == ["SETTLED"]


async def test_auto_collection_inherited_from_the_customer_stops_charges(subscriber):
    world = subscriber.world
    await world.staff("/customers/user-1", {"auto_collection": "on"})
    await world.control.patch("subscription", subscriber.subscription_id, {"auto_collection": None})
    await world.control.patch("invoice", subscriber.invoice_id, {"dunning_status": "in_progress"})
    await world.poll()
    await world.collect()
    assert (await subscriber.charges(), await subscriber.standing()) == (
        [],
        ("stopped", "collected_by_chargebee"),
    )


async def overpay(subscriber, amount=1000, **payment):
    """Pay the renewal of 1,000 by card, after a transfer of 400."""
    world = subscriber.world
    await world.pay_by_transfer(subscriber.invoice_id, amount=400)
    payment_id = await world.pay(subscriber.invoice_id, amount, **payment)
    await world.work()
    return payment_id


async def charged(subscriber):
    return [it["amount"] for it in await subscriber.world.control.payments(order_id=subscriber.invoice_id)]


async def test_a_reopened_invoice_is_not_charged_while_a_surplus_can_pay_it(subscriber):
    world, invoice_id = subscriber.world, subscriber.invoice_id
    await overpay(subscriber)
    await world.control.add_fault("chargebee", "error", path="record_payment", status=503, times=None)
    await world.remove_payment(invoice_id)
    await world.poll()
    await world.collect()
    assert await subscriber.standing() == ("held", "other_payment")
    assert (await refusal(world.open_checkout(invoice_id=invoice_id)))[0] == "FAILED_PRECONDITION"
    await world.recover()
    await world.settle()
    assert (await world.at_chargebee("invoice", invoice_id))["status"] == "paid"
    assert await subscriber.charges() == ["SETTLED"]


async def test_nor_while_a_surplus_that_has_just_settled_waits_for_chargebee(make_world):
    subscriber = await Subscriber.owing(world := await make_world(renewals=True, paid_status="settling"))
    payment_id = await overpay(subscriber, status="SETTLING")
    await world.remove_payment(subscriber.invoice_id)
    await world.settle()
    await world.control.add_fault("chargebee", "error", path="record_payment", status=503, times=None)
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.settle()
    await world.recover()
    await world.settle()
    assert (await charged(subscriber), await world.findings()) == ([1000], [])


async def test_a_surplus_that_chargebee_refuses_holds_up_the_charge_until_it_is_refunded(subscriber):
    world = subscriber.world
    payment_id = await overpay(subscriber)
    await world.control.add_fault("chargebee", "error", path="record_payment", status=400, times=None)
    await world.remove_payment(subscriber.invoice_id)
    await world.settle()
    assert (await charged(subscriber), await world.findings()) == ([1000], ["overpayment", "underpayment"])
    await world.control.clear_faults()
    await world.control.refund_payment(payment_id, 400)
    await world.settle()
    await world.settle()
    assert (sorted(await charged(subscriber)), await world.findings()) == ([400, 1000], [])


@pytest.mark.parametrize("place", [0, 1])
async def test_a_payer_is_not_charged_again_for_a_record_that_staff_remove(subscriber, place):
    world = subscriber.world
    await overpay(subscriber)
    await world.remove_payment(subscriber.invoice_id)
    await world.settle()
    await world.remove_payment(subscriber.invoice_id, place, delete=False)
    await world.settle()
    await reconcile(world, apply=True)
    await world.settle()
    assert (await charged(subscriber), await subscriber.standing()) == ([1000], ("held", "other_payment"))
    assert await world.findings() == ["overpayment", "underpayment"]


async def test_nor_before_the_payment_has_been_looked_at_again(subscriber):
    world = subscriber.world
    await overpay(subscriber)
    await world.remove_payment(subscriber.invoice_id)
    await world.settle()
    await world.control.add_fault("chargebee", "garbage", path="/transactions/", body="{}", times=None)
    await world.remove_payment(subscriber.invoice_id, 1, delete=False)
    await world.pay_by_transfer(subscriber.invoice_id, amount=100)
    await world.poll()
    await world.collect()
    assert (await charged(subscriber), await subscriber.standing()) == ([1000], ("held", "other_payment"))


async def test_what_a_surplus_does_not_cover_is_charged(subscriber):
    world = subscriber.world
    await overpay(subscriber, amount=800)
    await world.remove_payment(subscriber.invoice_id)
    await world.settle()
    await world.settle()
    assert (sorted(await charged(subscriber)), await world.findings()) == ([200, 800], [])
