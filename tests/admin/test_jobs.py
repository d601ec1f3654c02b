import asyncio
from datetime import timedelta

import pytest

from paidup.admin import jobs as job_admin
from paidup.admin.jobs import Action
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.errors import PaidupError
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import (
    ADVANCE_PAYMENT,
    APPLY_EVENT,
    COLLECT_INVOICE,
    KINDS,
    READ_WEBHOOK,
    RENEW_INVOICE,
    SETTLE_RETURNS,
    SURVEY_PARKED,
    SWEEP,
    Queue,
)
from paidup.payments import sweep
from paidup.reports import jobs as job_reports
from paidup.reports.jobs import Filter, Impact, Write
from tests.support.databases import count_blocked
from tests.support.dead_letters import bury, dead_payment
from tests.support.waiting import eventually

BY = Operator("on-call", "the cause is fixed")


def preview(world, action=Action.REQUEUE, limit=job_admin.DEFAULT_BATCH, **wanted):
    return job_admin.preview(world.database, action, Filter(**wanted), limit, world.clock.now())


def apply(world, shown, **options):
    return job_admin.apply(world.database, shown.action, shown.id, BY, world.clock.now(), **options)


async def ids_of(world, **wanted):
    return [job.id for job in await job_reports.oldest(world.database, Filter(**wanted), 2000)]


async def test_every_kind_has_a_meaning(world):
    assert KINDS.keys() == {*world.app.workers.handlers, READ_WEBHOOK.name}


async def test_each_filter_narrows_the_list(world):
    _, first = await dead_payment(world)
    await world.advance(3600)
    [second] = await bury(world, ["ev_1"], APPLY_EVENT, "fatal", "payload")
    between = world.clock.now() - timedelta(minutes=30)
    for wanted, expected in (
        ({}, [first, second]),
        ({"queue": "events"}, [second]),
        ({"kind": "advance_payment"}, [first]),
        ({"dead_reason": "fatal"}, [second]),
        ({"error_family": "provider_error"}, [first]),
        ({"user_id": "user-1"}, [first]),
        ({"user_id": "' OR true --"}, []),
        ({"since": between}, [second]),
        ({"until": between}, [first]),
    ):
        assert await ids_of(world, states=["dead"], **wanted) == expected, wanted


async def test_jobs_that_were_enqueued_by_id_alone_are_found_by_their_user(world):
    await world.pay(await world.invoice("user-2"), user_id="user-2", webhook=False)
    await world.settle()
    found = await job_reports.oldest(world.database, Filter(user_id="user-2"), 100)
    assert {job.kind for job in found} == {"advance_payment", "apply_event", "renew_invoice"}


@pytest.mark.parametrize("kind", [COLLECT_INVOICE, SETTLE_RETURNS, RENEW_INVOICE], ids=lambda it: it.name)
async def test_a_job_on_an_invoice_is_found_by_that_invoice_s_user(world, kind):
    invoice_id = await world.invoice("user-2")
    await world.poll()
    buried = await bury(world, [invoice_id], kind)
    assert await ids_of(world, states=["dead"], user_id="user-2") == buried


async def test_a_preview_values_the_jobs_and_says_what_may_have_reached_chargebee(world):
    _, done = await world.buy("user-3")
    await bury(world, [done])
    await dead_payment(world, "user-2", quantity=3)
    await world.control.add_fault("chargebee", "lost_request", path="record_payment")
    in_doubt = await world.pay(await world.invoice())
    await world.poll()
    await bury(world, [in_doubt, "never-heard-of"])
    await world.control.clear_requests()

    shown = await preview(world)
    assert shown.stakes == Impact({"USD": 5000}, 500, 400, 1, [Write("record_payment", 1, 1)])
    assert await world.control.requests() == []
    assert len(await world.dead_letters()) == shown.matching == 4


async def test_an_invoice_behind_several_jobs_counts_once(world):
    invoice = await world.at_chargebee("invoice", (await world.buy())[0])
    for later in (1, 2):  # A mere echo would get no job.
        changed = invoice | {"resource_version": invoice["resource_version"] + later}
        await world.control.add_event("invoice_updated", {"invoice": changed})
    await world.read_events()
    jobs = await job_reports.oldest(world.database, Filter(user_id="user-1"), 100)
    assert len(jobs) > 2
    at_stake = await job_reports.impact_of(world.database, jobs)
    assert (at_stake.money, at_stake.credits, at_stake.credits_not_granted) == ({"USD": 1000}, 100, 0)


async def test_a_requeue_credits_once_and_is_audited(world):
    payment_id, job_id = await dead_payment(world)
    assert (await apply(world, await preview(world))).ids == [job_id]
    await world.work()
    assert (await world.entries(), await world.recorded()) == ([("grant", 100)], [(payment_id, 1000)])
    [entry] = await job_admin.history_of(world.database, job_id)
    assert (entry.operator, entry.action, entry.user_id) == ("on-call", "requeue_job", "user-1")
    assert (entry.before["dead_reason"], entry.after["state"]) == ("max_retries_exceeded", "waiting")


async def test_applying_touches_exactly_the_previewed_rows_and_releases_them_gradually(world):
    ids = await bury(world, [f"p{n:03}" for n in range(120)])
    shown = await preview(world)
    assert (shown.matching, [job.id for job in shown.jobs]) == (120, ids[:100])

    newer = await bury(world, ["p000-newer"])
    await apply(world, await preview(world, ids=ids[:2]))
    await world.advance(1)
    assert await bury(world, ["p000"]) == ids[:1]
    applied = await apply(world, shown, per_second=4)
    assert (applied.ids, applied.skipped) == (ids[2:100], ids[:2])
    assert await ids_of(world, states=["dead"]) == [ids[0], *ids[100:], *newer]
    due = [job.run_at for job in await job_reports.oldest(world.database, Filter(applied.ids), 100)]
    assert [(at - due[0]).total_seconds() for at in due] == [place / 4 for place in range(98)]


async def test_a_batch_has_at_most_a_thousand(world):
    await bury(world, [f"p{n}" for n in range(1001)])
    with pytest.raises(PaidupError, match="1 to 1,000"):
        await preview(world, limit=1001)
    assert len((await apply(world, await preview(world, limit=1000))).ids) == 1000
    assert len(await world.dead_letters()) == 1


async def test_a_preview_is_for_one_use_one_action_and_one_hour(world):
    await bury(world, ["a"])
    stale = await preview(world)
    await world.advance(3601)
    with pytest.raises(PaidupError, match="Preview it again"):
        await apply(world, stale)
    shown = await preview(world)
    with pytest.raises(PaidupError, match="no purge preview"):
        await job_admin.apply(
            world.database, Action.PURGE, shown.id, BY, world.clock.now(), confirmation="purge 1"
        )
    results = await asyncio.gather(*(apply(world, shown) for _ in range(4)), return_exceptions=True)
    assert sum("applied already" in str(result) for result in results) == 3


async def test_a_purge_needs_its_confirmation_and_the_audit_log_keeps_the_job(world):
    await bury(world, ["a", "b"])
    await jobs.enqueue(world.database, ADVANCE_PAYMENT, ["alive"], world.clock.now())
    shown = await preview(world, Action.PURGE)
    for typed in ("", "yes", "purge 1", "purge"):
        with pytest.raises(PaidupError, match='type "purge 2"'):
            await apply(world, shown, confirmation=typed)
    assert len(await world.dead_letters()) == 2
    await apply(world, shown, confirmation=" Purge  2 ")
    assert [job.subject for job in await job_reports.oldest(world.database, Filter(), 10)] == ["alive"]
    assert [entry.before["subject"] for entry in await audit.latest(world.database, 10)] == ["b", "a"]


async def test_what_cannot_run_or_may_kill_a_worker_is_left_out_of_a_requeue(world):
    for kind, subject in ((READ_WEBHOOK, "x"), (SURVEY_PARKED, "a row"), (APPLY_EVENT, "sha256:00")):
        await jobs.dead_letter(world.database, kind, subject, "unreadable", world.clock.now())
    zombie = await bury(world, ["z"], reason="zombie", family="worker_lost")
    fatal = await bury(world, ["f"], reason="fatal", family="payload")
    shown = await preview(world)
    assert ([job.id for job in shown.jobs], sorted(shown.left_out.values())) == (fatal, [1, 3])
    assert list(shown.warnings.values()) == [1]
    assert [job.id for job in (await preview(world, ids=zombie)).jobs] == zombie


async def test_requeuing_work_that_is_already_queued_leaves_one_job(world):
    payment_id, _ = await dead_payment(world)
    shown = await preview(world)
    await world.control.send_webhook(payment_id)
    await world.control.flush_webhooks()
    await apply(world, shown)
    assert len(await ids_of(world, kind="advance_payment")) == 1
    await world.work()
    assert await world.balance() == 100


async def test_cancelling_in_the_middle_of_a_write_loses_and_doubles_nothing(make_world):
    world = await make_world(lease_seconds=0.6)
    await world.control.add_fault("chargebee", "hold_reply", path="record_payment")
    payment_id = await world.pay(await world.invoice())
    await world.control.flush_webhooks()
    await jobs.ensure_periodic(world.database, SWEEP, *[world.clock.now() + timedelta(days=1)] * 2)
    [running] = await world.app.workers.start_due(Queue.PAYMENTS)
    await eventually(world.recorded)

    shown = await preview(world, Action.CANCEL)
    assert (shown.matching, len(shown.jobs), shown.stakes.writes) == (2, 1, [Write("record_payment", 0, 1)])
    await apply(world, shown)
    await running
    await world.recover(3600)
    await sweep.run_watchdog(world.app)
    await world.work()
    assert await world.dead_letters() == [("advance_payment", payment_id, "cancelled")]

    await apply(world, await preview(world))
    await world.work()
    assert (await world.entries(), await world.recorded()) == ([("grant", 100)], [(payment_id, 1000)])


async def test_an_edit_requeues_in_one_step_and_keeps_the_first_payload(world):
    payment_id = await world.pay(await world.invoice(), webhook=False)
    await world.webhook({"eventType": "PAYMENT.STATUS", "signedAt": world.clock.now().timestamp()})
    [letter] = await job_reports.oldest(world.database, Filter(), 10)

    def edit(kind, subject, by=BY):
        return job_admin.edit_and_requeue(world.database, letter.id, kind, subject, by, world.clock.now())

    for kind, subject, problem in (
        (None, "a", "what kind"),
        ("sweep", "a", "what kind"),
        ("apply_event", "", "empty"),
        ("apply_event", "ev_1", "must be advance_payment"),
        ("collect_invoice", "mistyped", "has no invoice"),
    ):
        with pytest.raises(PaidupError, match=problem):
            await edit(kind, subject)
    await edit("advance_payment", payment_id, by=None)
    assert await job_reports.get(world.database, letter.id) == letter

    await edit("advance_payment", "mistyped")
    with pytest.raises(PaidupError, match="Only a dead letter"):
        await edit("advance_payment", payment_id)
    await world.work()
    await edit("advance_payment", payment_id)
    await world.work()
    job = await job_reports.get(world.database, letter.id)
    assert (job.state, job.queue, await world.balance()) == ("done", "payments", 100)
    assert (job.original_kind, job.original_subject) == ("read_webhook", letter.subject)
    assert [entry.after["subject"] for entry in await job_admin.history_of(world.database, job.id)] == [
        "mistyped",
        payment_id,
    ]


async def test_a_dispute_that_named_no_payment_counts_once_it_is_given_one(world):
    invoice_id, payment_id = await world.buy()
    _, another = await world.buy()
    dispute = {"type": "DISPUTE", "status": "LOST", "processorDisputeId": "d1", "orderId": invoice_id}
    await world.webhook({"eventType": "DISPUTE.STATUS", **dispute})
    [letter] = await job_reports.oldest(world.database, Filter(states=["dead"]), 10)
    assert f'"orderId":"{invoice_id}"' in letter.last_error

    def edit(subject, by=BY):
        return job_admin.edit_and_requeue(
            world.database, letter.id, "advance_payment", subject, by, world.clock.now()
        )

    with pytest.raises(PaidupError, match="is for order"):
        await edit(another)
    await edit(payment_id, by=None)
    await world.run_saga(payment_id)
    assert await world.balance() == 200
    await edit(payment_id)
    await world.settle()
    assert (await world.balance(), await world.dead_letters()) == (100, [])


@pytest.mark.parametrize("mishap", ["nothing", "purged", "mistyped", "settled later"])
async def test_a_payment_whose_job_died_before_it_was_paid_for_is_not_forgotten(world, mishap):
    payment_id = await world.pay(await world.invoice(), status="PENDING" if "later" in mishap else "SETTLED")
    await (world.work() if "later" in mishap else world.control.flush_webhooks())
    [job_id] = await bury(world, [payment_id])
    if mishap == "purged":
        await apply(world, await preview(world, Action.PURGE), confirmation="purge 1")
    elif mishap == "mistyped":
        await job_admin.edit_and_requeue(world.database, job_id, None, "mistyped", BY, world.clock.now())
    elif mishap == "settled later":
        await world.control.set_payment_status(payment_id, "SETTLED", webhook=False)
    await world.advance(3600)
    await sweep.run_watchdog(world.app)
    await world.work()
    assert await world.balance() == 100
    assert await world.dead_letters() == [("advance_payment", "mistyped", "fatal")] * (mishap == "mistyped")


async def test_purging_ends_a_payment_that_primer_does_not_know(world):
    event = {"eventType": "PAYMENT.STATUS", "payment": {"id": "ghost", "status": "SETTLED"}}
    await world.webhook(event | {"signedAt": world.clock.now().timestamp()})
    await world.work()
    await bury(world, ["ghost"])
    await world.advance(3600)
    assert (await world.app.monitor.overview()).backlog.uncredited.oldest_id == "ghost"
    await apply(world, await preview(world, Action.PURGE), confirmation="purge 1")
    await sweep.run_watchdog(world.app)
    assert ((await world.app.monitor.overview()).backlog.uncredited.payments, await ids_of(world)) == (0, [])


async def test_a_cancel_skips_jobs_that_stand_for_other_work_by_then(world):
    settling = await world.pay(await world.invoice(), status="PENDING")
    await world.work()
    await jobs.enqueue(world.database, ADVANCE_PAYMENT, ["wrong"], world.clock.now())
    shown = await preview(world, Action.CANCEL)

    await world.control.set_payment_status(settling, "SETTLED")
    await world.control.flush_webhooks()
    [job_id] = await bury(world, ["wrong"])
    right = await world.pay(await world.invoice(), webhook=False)
    await job_admin.edit_and_requeue(world.database, job_id, None, right, BY, world.clock.now())
    assert len((await apply(world, shown)).skipped) == 2
    await world.work()
    assert await world.balance() == 200


async def test_a_cancel_leaves_an_earlier_dead_letter(world):
    await bury(world, ["a"], reason="zombie", family="worker_lost")
    await jobs.enqueue(world.database, ADVANCE_PAYMENT, ["a"], world.clock.now())
    await apply(world, await preview(world, Action.CANCEL))
    assert [reason for *_, reason in await world.dead_letters()] == ["zombie", "cancelled"]


async def test_a_cancel_and_the_sweep_lock_jobs_in_one_order(world):
    database, now = world.database, world.clock.now()
    for subject in "cbaC":
        await jobs.enqueue(database, ADVANCE_PAYMENT, [subject], now)
    shown = await preview(world, Action.CANCEL)

    async def are_blocked(count):
        return await count_blocked(database) == count

    async with database.transaction() as transaction:
        await transaction.execute("SELECT FROM jobs WHERE subject = 'b' FOR UPDATE")
        cancelling = asyncio.create_task(apply(world, shown))
        await eventually(lambda: are_blocked(1))
        sweeping = asyncio.create_task(jobs.enqueue(database, ADVANCE_PAYMENT, list("abcC"), now))
        await eventually(lambda: are_blocked(2))
    await sweeping
    assert len((await cancelling).ids) == 4


async def test_a_requeue_into_a_paused_queue_is_warned_of(world):
    await bury(world, ["a", "b"])
    await job_admin.change_queue(world.database, Queue.PAYMENTS, BY, world.clock.now(), paused=True)
    [(words, count)] = (await preview(world)).warnings.items()
    assert ("paused" in words, count) == (True, 2)


async def test_a_refunds_job_is_worth_what_chargebee_has_not_been_told(world):
    _, payment_id = await world.buy(quantity=100)
    await world.control.refund_payment(payment_id, 300)
    await world.work()
    await world.control.add_fault("chargebee", "error", method="POST", times=None)
    await world.control.refund_payment(payment_id, 500)
    await world.work()
    assert (await preview(world, Action.CANCEL, kind="settle_returns")).stakes.money == {"USD": 500}
