import asyncio
import signal
from contextlib import suppress
from datetime import timedelta

import pytest

from paidup.admin import jobs as job_admin
from paidup.devtools.servers.local import LocalServers
from paidup.explain import service as explain_service
from paidup.infra.audit import Operator
from paidup.infra.telemetry import CallOutcome
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import APPLY_EVENT, SWEEP, Queue
from paidup.monitoring import heartbeat, monitor
from paidup.monitoring.health import of_provider
from paidup.providers.errors import ProviderError
from paidup.providers.metrics import Condition
from paidup.reconciliation import repair
from tests.support.dead_letters import bury, dead_payment
from tests.support.signals import METRICS_TOKEN, ailing, health, metric
from tests.support.waiting import eventually
from tests.support.world import World


@pytest.fixture(autouse=True)
def _unshared(monkeypatch):
    monkeypatch.setattr(monitor, "SHARED_FOR_SECONDS", 0)


@pytest.fixture
async def world(make_world):
    world = await make_world(metrics_token=METRICS_TOKEN)
    await world.poll()
    await world.app.heartbeat.beat()
    assert await ailing(world) == {}
    return world


async def headline(world):
    return (await world.app.monitor.overview()).headline


async def test_every_check_is_listed_with_a_reason(world):
    checks = await health(world)
    assert list(checks) == [
        "postgres",
        "redis",
        "workers",
        "chargebee",
        "primer",
        "queue_lag",
        "poller",
        "periodic_jobs",
        "webhooks",
        "checkouts",
    ]
    assert all(check["reason"] for check in checks.values())
    assert await headline(world) == "Nobody is waiting for credits."


async def test_callers_share_one_reading(world, monkeypatch):
    monkeypatch.setattr(monitor, "SHARED_FOR_SECONDS", 60)
    readings = await asyncio.gather(*(world.app.monitor.vitals() for _ in range(20)))
    assert len(set(map(id, readings))) == 1


async def test_a_server_that_hangs_without_closing_is_unhealthy_and_recovers(sandbox, control):
    with LocalServers() as private:
        addresses = (private.database_url, private.redis_url)
        async with World.started(sandbox, control, *addresses, metrics_token=METRICS_TOKEN) as world:
            private.postgres.freeze()
            private.redis.process.send_signal(signal.SIGSTOP)
            try:
                checks, lag = await asyncio.gather(health(world), metric(world, "paidup_poller_lag_seconds"))
            finally:
                private.postgres.thaw()
                private.redis.process.send_signal(signal.SIGCONT)
            assert (checks["postgres"]["status"], checks["redis"]["status"], lag) == (
                "unhealthy",
                "unhealthy",
                None,
            )
            assert not any(secret in str(checks) for secret in ("127.0.0.1", private.postgres.password))
            assert not {"postgres", "redis"} & (await ailing(world)).keys()


async def test_a_provider_that_hangs_shows_before_its_call_times_out(make_world, monkeypatch):
    monkeypatch.setattr("paidup.monitoring.health.SLOW_CALL_SECONDS", 0.1)
    world = await make_world(provider_timeout_seconds=100)
    await world.control.add_fault("primer", "hold")
    call = asyncio.create_task(world.app.primer.payment("any"))

    async def is_silent():
        return "no answer" in (await health(world))["primer"]["reason"]

    await eventually(is_silent)
    await world.control.release_holds()
    await call
    assert "primer" not in await ailing(world)


@pytest.mark.parametrize(
    ("status", "expected", "words"),
    [(500, "degraded", "circuit is open"), (429, "degraded", "throttling"), (401, "unhealthy", "API key")],
)
async def test_a_providers_fault_shows_on_every_replica(world, make_world, status, expected, words):
    other = await make_world()
    await world.control.add_fault("primer", "error", status=status, times=None)
    for _ in range(2):
        with pytest.raises(ProviderError):
            await other.app.primer.payment("any")
    await other.app.heartbeat.beat()
    assert await ailing(world) == {"primer": expected}
    assert words in (await health(world))["primer"]["reason"]
    assert await world.http_status("/health/ready") == 200


async def test_workers_are_judged_by_their_heartbeats(world, make_world):
    other = await make_world()
    await other.app.heartbeat.beat()
    miss = "UPDATE replicas SET expected_by = now() - interval '1 second' WHERE name = $1"
    await world.database.execute(miss, other.app.telemetry.replica_name)
    assert (await ailing(world), await metric(world, "paidup_replicas")) == ({"workers": "degraded"}, 1)

    other.clock.offset += timedelta(seconds=60)
    await other.app.heartbeat.beat()
    assert "clock is" in (await health(world))["workers"]["reason"]
    await other.app.heartbeat.sign_off()
    assert await ailing(world) == {}

    world.app.workers.polled_at[Queue.PAYMENTS] -= 60
    await world.app.heartbeat.beat()
    assert await ailing(world) == {"workers": "unhealthy"}


async def test_heartbeats_are_kept_for_a_day(world):
    await world.app.heartbeat.beat()
    await world.database.execute(
        """INSERT INTO activity (minute, name, count)
           VALUES (now() - interval '25 hours', 'old', 1), (now() - interval '23 hours', 'recent', 1)"""
    )
    await heartbeat.delete_old_rows(world.database)
    assert (await heartbeat.recent_activity(world.database, 48 * 60)).keys() & {"old", "recent"} == {"recent"}
    assert len(await heartbeat.replicas(world.database)) == 1


async def test_a_paused_queue_and_a_silent_poller_worsen_with_time(world):
    await job_admin.change_queue(
        world.database, Queue.PAYMENTS, Operator("a", "b"), world.clock.now(), paused=True
    )
    await world.pay(await world.invoice())
    await world.work()
    assert await ailing(world) == {"queue_lag": "degraded"}
    await world.advance(60)
    assert await ailing(world) == {"queue_lag": "degraded", "poller": "degraded"}
    await world.advance(600)
    assert await ailing(world) == {"queue_lag": "unhealthy", "poller": "unhealthy"}
    assert await headline(world) == "1 payment is waiting for credits, the oldest for 11 min."


async def test_a_strangers_rubbish_among_good_webhooks_is_not_a_fault(world):
    assert await world.webhook({"eventType": "X"}, {"X-Signature-Primary": "wrong"}) == 401
    await world.app.heartbeat.beat()
    assert await ailing(world) == {"webhooks": "degraded"}
    for _ in range(10):
        await world.webhook({"eventType": "X"})
    await world.app.heartbeat.beat()
    assert await ailing(world) == {}


async def test_only_those_who_paid_count_as_waiting(world):
    invoice_id, _ = await world.buy()
    await world.pay(invoice_id)
    await world.pay(await world.invoice(), status="DECLINED")
    pending = await world.pay(await world.invoice(), status="PENDING")
    await world.work()
    assert await metric(world, "paidup_uncredited_payments") == 0
    assert await headline(world) == "Nobody is waiting for credits."

    await world.pay("no-such-order")
    await world.work()
    assert await headline(world) == "1 purchase has no credits until a person acts."
    await dead_payment(world)
    await world.control.set_payment_status(pending, "SETTLED")
    await world.control.flush_webhooks()
    await world.advance(100)
    assert await metric(world, "paidup_uncredited_payments") == 2
    assert await metric(world, "paidup_oldest_uncredited_seconds") == pytest.approx(115, abs=16)


async def test_an_invoice_paid_by_transfer_is_waiting_until_its_event_is_applied(world):
    await world.buy()
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id)
    await world.read_events()
    await bury(world, await jobs.live_subjects(world.database, APPLY_EVENT), APPLY_EVENT)
    await world.advance(20)
    assert (await headline(world)).startswith("1 payment is waiting")
    assert (await world.app.monitor.overview()).backlog.uncredited.oldest_id == invoice_id

    await repair.replay(world.app, invoice_id, apply=True)
    await world.poll()
    assert await headline(world) == "Nobody is known to be waiting for credits, but there are dead letters."


async def test_a_sweep_that_keeps_failing_is_not_all_well(world):
    await world.control.add_fault("primer", "garbage", body="<html>", times=None)
    await jobs.ensure_periodic(world.database, SWEEP, world.clock.now(), world.clock.now())
    for expected in ({}, {}, {"periodic_jobs": "degraded"}):
        await world.poll()
        assert await ailing(world) == expected
        await world.advance(100)
    assert "sweep has failed" in (await health(world))["periodic_jobs"]["reason"]
    await world.control.clear_faults()
    await world.poll()
    assert await ailing(world) == {}


@pytest.mark.parametrize(
    "fault",
    [{"status": 403, "method": "POST"}, {"status": 404, "body": '{"api_error_code": "site_not_found"}'}],
    ids=["a key that may only read", "another site's name"],
)
async def test_a_key_or_address_that_cannot_record_is_unhealthy(world, fault):
    await world.control.add_fault("chargebee", "error", times=None, **fault)
    await world.buy()
    with suppress(ProviderError):
        await world.read_events()
    assert await ailing(world) == {"chargebee": "unhealthy"}
    assert not (await explain_service.explain(world.app, "user-1")).is_well


async def test_a_quiet_site_stays_degraded_until_a_webhook_is_stored(world):
    await world.database.execute(
        "INSERT INTO activity VALUES (now() - interval '20 min', 'webhook.clock', 1)"
    )
    assert await ailing(world) == {"webhooks": "degraded"}
    await world.webhook({"eventType": "X"})
    await world.app.heartbeat.beat()
    assert await ailing(world) == {}


async def test_a_backlog_that_cannot_be_read_is_not_called_an_outage_or_all_well(world):
    async with world.database.transaction() as transaction:
        await transaction.execute("SET LOCAL idle_in_transaction_session_timeout = 0; LOCK subscriptions")
        overview = await world.app.monitor.overview()
    assert (overview.is_well, "too slow to say" in overview.headline) == (False, True)


@pytest.mark.parametrize(
    ("idle", "others", "status"), [(30, 1, "healthy"), (3, 1, "degraded"), (30, 40, "degraded")]
)
def test_an_idle_replicas_open_circuit_gives_way_to_a_later_success(idle, others, status):
    conditions = [Condition(True, CallOutcome.ERROR, 0, idle), Condition(False, CallOutcome.OK, 0, others)]
    assert of_provider("chargebee", conditions).status == status
