"""Webhooks that share a commit."""

import asyncio

from paidup.infra.clock import Clock
from paidup.infra.database import DatabaseUnavailable
from paidup.payments.intake import Intake
from paidup.providers.primer.webhooks import WebhookEvent
from tests.support.databases import count_blocked, terminate_blocked
from tests.support.waiting import eventually


def start(intake, payment_id, event_type="PAYMENT.STATUS", user_id=None):
    return asyncio.create_task(intake.store(WebhookEvent(event_type, payment_id, user_id, {})))


async def rows(database, query):
    return [tuple(row) for row in await database.fetch(query)]


async def test_each_event_is_stored_in_order_and_each_payment_gets_one_job(database):
    intake = Intake(database, Clock())
    events = [
        ("p2", "PAYMENT.STATUS", "user-2"),
        ("p1", "PAYMENT.STATUS", "user-1"),
        ("p3", "SOMETHING.NEW", None),
        ("p2", "DISPUTE.STATUS", None),
        (None, "SOMETHING.NEW", None),
    ]
    await asyncio.gather(*(start(intake, *event) for event in events))
    stored = await rows(database, "SELECT payment_id, event_type, xmin::text FROM webhook_events ORDER BY id")
    assert stored == [(payment_id, event_type, stored[0][2]) for payment_id, event_type, _ in events]
    owners = [("p1", "user-1"), ("p2", "user-2")]
    assert await rows(database, "SELECT id, user_id FROM payments ORDER BY 1") == owners
    assert await rows(database, "SELECT subject, user_id FROM jobs ORDER BY 1") == owners
    assert await database.fetchval("SHOW lock_timeout") == "0"


async def test_a_locked_payment_holds_up_only_its_own_webhook(database):
    intake = Intake(database, Clock())
    await start(intake, "locked")
    async with database.transaction() as transaction:
        await transaction.execute("UPDATE payments SET reason = 'busy'")
        held, free = start(intake, "locked"), start(intake, "free")
        await free
        await eventually(lambda: count_blocked(database))
        assert not held.done()
    await held
    stored = await rows(database, "SELECT payment_id FROM webhook_events ORDER BY id")
    assert stored == [("locked",), ("free",), ("locked",)]


async def test_no_webhook_is_acknowledged_if_its_batch_does_not_commit(database, monkeypatch):
    monkeypatch.setattr("paidup.payments.intake._BATCH_LOCK_TIMEOUT", "1min")
    intake = Intake(database, Clock())
    await start(intake, "p2")
    async with database.transaction() as transaction:
        await transaction.execute("SELECT FROM jobs FOR UPDATE")
        tasks = [start(intake, "p1"), start(intake, "p2")]
        await eventually(lambda: terminate_blocked(database))
        errors = await asyncio.gather(*tasks, return_exceptions=True)
    assert [type(error) for error in errors] == [DatabaseUnavailable] * 2
    assert await rows(database, "SELECT payment_id FROM webhook_events") == [("p2",)]


async def test_replicas_that_hear_of_the_same_payments_in_any_order_lose_none(database):
    ids = [f"p{number}" for number in range(40)]
    replicas = [(Intake(database, Clock()), order) for order in (ids, ids[::-1], ids[1::2] + ids[::2])]
    await asyncio.gather(*(start(intake, it) for intake, order in replicas for it in order))
    counts = """SELECT (SELECT count(*) FROM webhook_events), (SELECT count(*) FROM payments),
                       (SELECT count(*) FROM jobs)"""
    assert await rows(database, counts) == [(120, 40, 40)]
