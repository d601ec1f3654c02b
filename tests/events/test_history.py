"""Moving in mails no customer, and what happens afterwards does."""

from datetime import timedelta

from paidup.infra.clock import from_unix
from paidup.invoices import backfill
from paidup.reports.notices import raise_notices
from tests.support.events import Poller, open_findings
from tests.support.world import BANK_TRANSFER, DAY


async def make_history(control):
    """Payments that the old system recorded, a decline, and subscriptions in several states."""
    for user_id in ("user-1", "user-2"):
        made = await control.create_subscription(user_id, "pro-USD")
        invoice_id = made["invoice"]["id"]
        await control.create_payment(invoice_id, user_id, 1000, status="DECLINED", webhook=False)
        payment = await control.create_payment(invoice_id, user_id, 1000, webhook=False)
        record = {"transaction[payment_method]": "other", "transaction[reference_number]": payment["id"]}
        await control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", record)
    path = f"/subscriptions/{made['subscription']['id']}/cancel_for_items"
    await control.chargebee("POST", path, {"cancel_option": "immediately"})
    await control.advance_clock(3600)


async def test_a_backfill_tells_only_of_what_is_new(control, make_world):
    began = from_unix(await control.now()) - timedelta(days=1)
    await make_history(control)
    world = await make_world(start_from=began)
    await world.advance(5)
    made = await control.create_subscription("user-3", "pro-USD")
    await world.staff(f"/invoices/{made['invoice']['id']}/record_payment", BANK_TRANSFER)

    await backfill.run(world.app)

    assert await world.balance("user-1") == 100
    assert await Poller(world).shown("", "user_id") == [
        ("subscription.started", "user-3"),
        ("credits.granted", "user-3"),
    ]


async def test_the_poller_and_the_sweep_replay_the_past_in_silence(control, make_world):
    began = from_unix(await control.now()) - timedelta(days=1)
    await make_history(control)
    world = await make_world(start_from=began)
    poller = Poller(world)

    await world.settle()

    assert await world.database.fetchval("SELECT count(*) FROM payments WHERE state <> 'received'") == 4
    assert (await world.balance("user-1"), await poller.news()) == (100, [])
    [_, paid] = await control.payments(customer_id="user-1")
    await control.refund_payment(paid["id"], 100)
    await world.work()
    assert await poller.types() == ["credits.revoked", "payment.refunded"]


async def test_a_read_only_trial_raises_and_sends_nothing(control, sending_to, receiver):
    trial = await sending_to(receiver, read_only=True)
    await make_history(control)
    await control.create_subscription("user-3", "pro-USD", trial_days=2)
    await trial.advance(DAY)
    await trial.settle()
    await backfill.run(trial.app)
    await open_findings(trial, "p1")
    await raise_notices(trial.app)
    assert trial.app.dispatcher.loops() == {}
    assert await trial.database.fetchval("SELECT count(*) FROM subscriptions") == 3

    world = await sending_to(receiver)
    await world.settle()
    await world.app.dispatcher.deliver_due()
    assert (await Poller(world).news(), receiver.requests) == ([], [])
