"""Stories, and the events that they raise. `Poller` holds each to the shape of its documented example."""

import asyncio

import msgspec
import pytest

from paidup.events.model import DATA, EventType
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding, FindingState
from paidup.invoices.subscription_events import change_between
from paidup.providers.chargebee.records import Subscription, SubscriptionItem
from paidup.reports.notices import raise_notices
from tests.support.events import EXAMPLES, Poller
from tests.support.renewing import CHARGE, Subscriber
from tests.support.waiting import eventually
from tests.support.world import DAY


def test_every_type_has_an_example_of_its_shape():
    assert list(EXAMPLES) == list(EventType)
    for kind, example in EXAMPLES.items():
        assert msgspec.json.decode(msgspec.json.encode(msgspec.convert(example, DATA[kind]))) == example


# Payments


async def test_a_purchase_and_its_refund_raise_the_documented_events_once(world, control, poller):
    payment_id = await world.pay(await world.invoice(), payment_id="ZbEKXJENB")
    await world.work()
    await control.refund_payment(payment_id, 400)
    for _ in range(2):
        await control.send_webhook(payment_id)
        await world.submit(payment_id=payment_id)
        await world.settle()
    kinds = ("credits.granted", "payment.completed", "credits.revoked", "payment.refunded")
    assert await poller.news() == [(kind, EXAMPLES[kind]) for kind in kinds]

    await control.refund_payment(payment_id, 600)
    await world.work()
    assert await poller.shown("payment", "total_refunded", "balance") == [("payment.refunded", 1000, 0)]


async def test_a_dispute_is_told_at_each_turn_and_not_again_after_retention(world, control, poller):
    _, payment_id = await world.buy()
    await poller.news()
    for status in ("OPEN", "CHALLENGED", "WON", "OPEN"):
        await control.send_dispute(payment_id, status=status)
        await world.work()
    assert await poller.shown("payment", "status", "amount_disputed", "balance") == [
        ("payment.disputed", "open", 1000, 0),
        ("payment.disputed", "won", 1000, 100),
    ]
    await world.database.execute("UPDATE events SET id = 'gone ' || id")
    await world.run_saga(payment_id)
    assert await poller.news() == []


async def test_a_failed_payment_is_told_unless_it_is_another_businesss(world, poller):
    checkout = await world.open_checkout()
    payment_id = await world.pay_checkout(checkout, status="DECLINED")
    await world.pay("their-order", user_id="their-customer", status="DECLINED")
    await world.pay("their-other-order", user_id="their-customer")
    await world.work()
    assert await poller.shown("", "payment_id", "checkout_id", "invoice_id", "reason") == [
        ("payment.failed", payment_id, checkout.checkout_id, None, "declined")
    ]


@pytest.mark.parametrize(
    ("decline", "reason", "kinds"),
    [
        ("AUTHENTICATION_REQUIRED", "authentication_required", ["payment.failed", "payment.action_required"]),
        ("LOST_OR_STOLEN_CARD", "declined", ["payment.failed"]),
    ],
)
async def test_a_renewal_that_needs_the_customer(make_world, decline, reason, kinds):
    subscriber = await Subscriber.owing(world := await make_world(renewals=True))
    await (poller := Poller(world)).news()
    await subscriber.plan({"decline": decline})
    await world.collect()
    assert await poller.shown("", "invoice_id", "reason", "decline_reason") == [
        *((kind, subscriber.invoice_id, reason, None) for kind in kinds),
        ("subscription.past_due", subscriber.invoice_id, None, reason),
    ]


async def test_a_charge_that_primer_refuses_is_a_failure_with_no_payment(make_world):
    subscriber = await Subscriber.owing(world := await make_world(renewals=True))
    await (poller := Poller(world)).news()
    await world.control.add_fault(**CHARGE, kind="hold")
    collecting = asyncio.create_task(world.collect())

    async def is_sent():
        return "/payments" in await world.requests("primer", "POST")

    await eventually(is_sent)
    await world.control.delete_method(await world.database.fetchval("SELECT token FROM charges"))
    await world.control.release_holds()
    await collecting
    assert await poller.shown("payment", "payment_id", "invoice_id", "reason") == [
        ("payment.failed", None, subscriber.invoice_id, "invalid_saved_method")
    ]


async def test_a_renewal_is_past_due_once_however_often_it_is_declined(make_world):
    subscriber = await Subscriber.owing(world := await make_world(renewals=True))
    await (poller := Poller(world)).news()
    await subscriber.plan(*[{"decline": "INSUFFICIENT_FUNDS"}] * 2)
    await world.collect()
    (_, failed), (_, past_due) = await poller.news()
    assert failed["reason"] == past_due["decline_reason"] == "insufficient_funds"
    assert (
        past_due["next_attempt_at"] == (await subscriber.overdue()).next_attempt_at.ToJsonString()[:19] + "Z"
    )
    await world.collect(after=2 * DAY + 60)
    await raise_notices(world.app)
    await world.collect(after=5 * DAY + 60)
    assert await poller.types(("payment", "subscription")) == ["payment.failed", "payment.completed"]


async def test_a_renewal_that_paidup_does_not_charge_is_past_due_after_a_day(world, poller):
    subscriber = await Subscriber.owing(world)
    await world.collect()
    await raise_notices(world.app)
    assert await poller.types("subscription.past_due") == []
    await world.advance(DAY)
    for _ in range(2):
        await raise_notices(world.app)
    assert await poller.shown("subscription", "invoice_id") == [
        ("subscription.past_due", subscriber.invoice_id)
    ]


# Subscriptions


async def test_a_subscription_is_followed_whoever_changes_it(world, poller):
    async def told():
        await world.settle()
        return [
            (kind, data["status"], sorted(data.get("previous", ())))
            for kind, data in await poller.news("subscription")
        ]

    subscription_id, invoice_id = await world.checkout()
    assert await told() == []
    await world.pay(invoice_id)
    assert await told() == [("subscription.started", "active", [])]
    await world.change_plan(subscription_id, "max-USD")
    assert await told() == [("subscription.changed", "active", ["item_price_id", "items"])]
    await world.change_plan(subscription_id, "max-USD", quantity=2)
    assert await told() == [("subscription.changed", "active", ["items"])]
    await world.call("CancelSubscription", user_id="user-1", subscription_id=subscription_id)
    assert await told() == [("subscription.changed", "non_renewing", ["cancel_at", "status"])]
    await world.advance(32 * DAY)
    assert await told() == [("subscription.canceled", "cancelled", [])]


async def test_deleting_a_customer_cancels_once_and_does_not_call_the_wallet_exhausted(world, poller):
    await world.subscribe()
    await world.settle()
    await poller.news()
    await world.staff("/customers/user-1/delete")
    await world.settle()
    assert sorted(await poller.shown(("subscription", "credits", "balance"), "status", "reason")) == [
        ("credits.revoked", None, "closure"),
        ("subscription.canceled", "deleted", None),
    ]


async def test_a_trial_is_announced_three_days_before_its_end(world, control, poller):
    await control.create_subscription("user-1", "pro-USD", trial_days=14)
    await world.poll()
    for days, kinds in ((10.5, ["subscription.started"]), (1, ["trial.ending"]), (1, [])):
        await world.advance(days * DAY)
        await raise_notices(world.app)
        assert await poller.shown("", "status") == [(kind, "in_trial") for kind in kinds]


def snapshot(status, quantity=1, **fields):
    items = (SubscriptionItem(item_price_id="pro-USD", item_type="plan", quantity=quantity),)
    usual = {"id": "sub-1", "customer_id": "user-1", "created_at": 5, "subscription_items": items}
    return Subscription(status=status, **usual | fields)


@pytest.mark.parametrize(
    ("before", "after", "kind", "happened_at"),
    [
        (None, snapshot("future"), None, None),
        (None, snapshot("active", started_at=7, activated_at=9), "started", 9),
        (None, snapshot("cancelled", started_at=7, cancelled_at=9), "canceled", 9),
        (None, snapshot("active", deleted=True), None, None),
        (snapshot("future"), snapshot("cancelled", cancelled_at=9), None, None),
        (snapshot("future"), snapshot("cancelled", started_at=7, cancelled_at=9), "canceled", 9),
        (snapshot("cancelled"), snapshot("active"), "started", None),
        (snapshot("cancelled", started_at=7), snapshot("cancelled", started_at=7, deleted=True), None, None),
        (snapshot("in_trial"), snapshot("active"), "changed", None),
        (snapshot("active"), snapshot("paused"), "changed", None),
        (snapshot("active"), snapshot("active", customer_id="user-2"), "changed", None),
        (snapshot("active"), snapshot("active", auto_collection="on"), None, None),
        (snapshot("active", quantity=None), snapshot("active", quantity=3), None, None),
        (snapshot("active", deleted=True), snapshot("active"), None, None),
        (snapshot("active", deleted=True), snapshot("active", created_at=8), "started", 8),
    ],
)
def test_what_a_new_snapshot_means(before, after, kind, happened_at):
    change = change_between(before, after)
    assert (change and (change.kind, change.happened_at)) == (kind and (f"subscription.{kind}", happened_at))


# Findings


async def test_a_finding_is_told_when_it_opens_or_reopens(world, poller):
    async def seen(amount=1000):
        finding = Finding(FindingKind.UNKNOWN_ORDER, "p1", amount=amount)
        await findings.report(world.database, finding, world.clock.now())
        return await poller.shown("finding.opened", "amount")

    assert [await seen(), await seen()] == [[("finding.opened", 1000)], []]
    await findings.close(world.database, 1, FindingState.DISMISSED, world.clock.now())
    assert [await seen(), await seen(900)] == [[], [("finding.opened", 900)]]
