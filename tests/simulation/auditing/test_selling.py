"""The auditor passes honest checkouts and renewals, and complains of each fault that is planted in them."""

import uuid

import pytest

from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.reconciliation import repair
from tests.simulation.auditing import Journal, audit
from tests.support.renewing import Subscriber


@pytest.fixture
async def world(make_world):
    return await make_world(renewals=True)


@pytest.fixture
def journal():
    return Journal()


@pytest.fixture
def complaints(database_url, sandbox, journal):
    async def audited(kind=None):
        found = (await audit(database_url, sandbox.url, journal)).complaints
        return "\n".join(str(each) for each in found if kind in (None, each.kind))

    return audited


@pytest.fixture
def check_out(world, journal):
    return lambda **fields: journal.checkout(world, "user-1", uuid.uuid4().hex, **fields)


async def raise_top_up(world, checkout, quantity=1):
    item = {"item_prices[item_price_id][0]": "topup-USD", "item_prices[quantity][0]": quantity}
    params = {"customer_id": "user-1", "po_number": checkout.checkout_id, "currency_code": "USD"} | item
    await world.staff("/invoices/create_for_charge_items_and_charges", params)


async def charge(world, invoice_id, amount=1000):
    """As the service would, but behind its back."""
    [method] = await world.app.primer.saved_methods("user-1")
    await world.app.primer.charge(invoice_id, "user-1", amount, "USD", method.token, uuid.uuid4().hex)


async def test_honest_checkouts_and_renewals_are_clean(world, check_out, complaints):
    await world.control.configure(session_updates="ignore")
    await check_out(item_price_id="topup-USD")
    top_up = await check_out(item_price_id="topup-USD", quantity=2)
    plans = [await check_out(item_price_id=price) for price in ("pro-USD", "max-USD")]
    for checkout in (top_up, top_up, *plans, await check_out(invoice_id=await world.invoice())):
        await world.pay_checkout(checkout)
        await world.work()
    await world.raise_renewal(plans[0].checkout_id)
    await world.settle()
    assert (await world.balance(), await world.findings()) == (
        500,
        ["duplicate_payment", "second_subscription"],
    )
    assert await complaints() == ""


async def test_a_paid_checkout_that_made_nothing_is_lost_whatever_the_finding(world, check_out, complaints):
    payment_id = await world.pay_checkout(await check_out(item_price_id="pro-USD"), webhook=False)
    for kind in (FindingKind.SECOND_SUBSCRIPTION, FindingKind.CHECKOUT_NOT_FULFILLED):
        await findings.report(world.database, Finding(kind, payment_id), world.clock.now())
    assert payment_id in await complaints("lost")


async def test_a_checkout_with_two_invoices_is_doubled(world, check_out, complaints):
    checkout = await check_out(item_price_id="topup-USD")
    await world.pay_checkout(checkout)
    await world.work()
    await raise_top_up(world, checkout)
    assert "raised invoices" in await complaints("doubled")


async def test_an_invoice_that_was_not_paid_for_or_not_ordered_is_noticed(world, check_out, complaints):
    await raise_top_up(world, await check_out(item_price_id="topup-USD"), quantity=2)
    found = await complaints("wrong_order")
    assert "nobody paid" in found
    assert "but made [('user-1', 'topup-USD', 2)]" in found


async def test_a_second_subscription_is_doubled(world, complaints):
    first = await world.subscribe()
    await world.control.create_subscription("user-1", "pro-USD", subscription_id="chk_second")
    assert f"while {first} was running" in await complaints("doubled")


@pytest.mark.parametrize("first", ["SETTLED", "PENDING"])
async def test_no_finding_excuses_a_second_charge(world, complaints, first):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"status": first})
    await world.collect()
    await charge(world, subscriber.invoice_id)
    await world.work()
    assert "which had not failed" in await complaints("charged_twice")


async def test_a_charge_for_what_the_customer_has_paid_is_noticed(world, complaints):
    subscriber = await Subscriber.owing(world)
    await world.pay(subscriber.invoice_id)
    await world.advance(400)
    await charge(world, subscriber.invoice_id)
    await world.work()
    assert await world.findings() == ["duplicate_payment"]
    assert "the customer had paid it" in await complaints("charged_twice")


async def test_a_retry_after_a_hard_decline_or_a_charge_of_too_much_is_noticed(world, complaints):
    subscriber = await Subscriber.owing(world)
    await subscriber.plan({"decline": "EXPIRED_CARD"})
    await world.collect()
    await charge(world, subscriber.invoice_id, amount=1001)
    found = await complaints("wrong_charge")
    assert "a hard decline" in found
    assert "does not fit" in found


async def test_a_record_that_has_left_its_invoice_in_silence_is_lost(world, complaints):
    invoice_id, _ = await world.buy()
    [link] = (await world.at_chargebee("invoice", invoice_id))["linked_payments"]
    await world.staff(f"/invoices/{invoice_id}/remove_payment", {"transaction[id]": link["txn_id"]})
    await world.poll()
    assert f"but 0 on invoice {invoice_id}" in await complaints("lost")
    await repair.replay(world.app, invoice_id, apply=True)
    assert await complaints() == ""


async def test_a_checkout_that_was_partly_refunded_first_may_end_in_a_finding(world, check_out, complaints):
    payment_id = await world.pay_checkout(await check_out(item_price_id="topup-USD"), webhook=False)
    await world.control.refund_payment(payment_id, 300, webhook=False)
    assert payment_id in await complaints("lost")
    await world.settle()
    assert (await world.findings(), await complaints()) == (["checkout_not_fulfilled"], "")
