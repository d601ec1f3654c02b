import asyncio

import pytest

from paidup.infra.errors import Fatal, RetryLater
from paidup.infra.tasks import running
from paidup.jobs import claims, queues
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import JobKind, Queue
from paidup.jobs.repository import DeadReason
from paidup.jobs.retry import MAX_ATTEMPTS, MAX_BACKOFF_SECONDS, MAX_OVERRUNS, Attempts, Retry
from tests.support.queue import KIND, LEASE, PERIODIC
from tests.support.waiting import eventually

FATAL = Retry(Attempts(1), 0, "late", dead_reason=DeadReason.FATAL)


async def test_a_job_exists_only_if_the_callers_transaction_commits(bench, database):
    for subject, commit in (("lost", False), ("kept", True)):
        async with database.transaction(commit=commit) as transaction:
            await jobs.enqueue(transaction, KIND, [subject], bench.clock.now())
            assert await bench.rows() == []
    assert await bench.rows("subject") == [("kept",)]


async def test_asking_again_only_brings_a_waiting_job_forward(bench):
    await bench.enqueue("a", "a", run_at=bench.after(100))
    await bench.work()
    assert bench.ran == []
    await asyncio.gather(*(bench.enqueue("a") for _ in range(5)))
    await bench.enqueue("a", run_at=bench.after(100))
    await bench.work()
    assert await bench.rows() == [("done", 0)]


async def test_a_job_asked_for_while_it_runs_runs_once_more(bench, database):
    await bench.enqueue("a")
    await database.execute("UPDATE jobs SET attempts = 5")
    [job] = await bench.claim()
    await bench.enqueue("a")
    await bench.enqueue("a")
    assert await bench.claim() == []
    await claims.finish_if_claimed(database, job, bench.clock.now())
    assert await bench.rows() == [("waiting", 0)]
    await bench.work()
    assert await bench.rows() == [("done", 0)]


@pytest.mark.parametrize(
    ("asked_in", "is_due"), [([100], False), ([100, 200], False), ([0, 100], True), ([100, 0], True)]
)
async def test_a_running_job_runs_once_more_at_the_first_time_asked_for(bench, database, asked_in, is_due):
    await bench.enqueue("a")
    await database.execute("UPDATE jobs SET attempts = 5")
    [job] = await bench.claim()
    for seconds in asked_in:
        await bench.enqueue("a", run_at=bench.after(seconds) if seconds else None)
    await claims.finish_if_claimed(database, job, bench.clock.now())
    await bench.work()
    assert bench.ran == ["a"] * is_due
    bench.advance(101)
    await bench.work()
    assert bench.ran == ["a"]


async def test_a_request_for_later_neither_delays_nor_withdraws_a_run_that_did_not_finish(bench, database):
    await bench.enqueue("a")
    [job] = await bench.claim()
    await bench.enqueue("a", run_at=(later := bench.after(100)))
    await claims.reschedule_if_claimed(database, job, Retry(job.used, 0), bench.clock.now())
    await jobs.withdraw_if_untouched(database, KIND, "a", later)
    await bench.work()
    assert bench.ran == ["a"]


async def test_a_request_made_while_a_job_runs_outlives_its_death(bench, database):
    await bench.enqueue("a", user_id="user-1")
    [job] = await bench.claim()
    await bench.enqueue("a")
    assert await claims.bury_if_claimed(database, job, FATAL, bench.clock.now())
    assert await bench.rows("state, user_id") == [("dead", "user-1"), ("waiting", "user-1")]
    await bench.work()
    assert await bench.rows("state, user_id") == [("done", "user-1")]


async def test_concurrent_claimers_never_share_a_job(bench):
    subjects = [f"{n:03}" for n in range(200)]
    await bench.tune(max_workers=200)
    await bench.enqueue(*subjects)

    async def claim_all():
        mine = []
        while jobs := await bench.claim(3):
            mine += [job.subject for job in jobs]
        return mine

    claimed = await asyncio.gather(*(claim_all() for _ in range(8)))
    assert sorted(subject for mine in claimed for subject in mine) == subjects


async def test_a_stale_worker_changes_nothing(bench, database):
    await bench.enqueue("a")
    [stale] = await bench.claim()
    bench.advance(LEASE + 1)
    await bench.workers.rescue()
    bench.advance(MAX_BACKOFF_SECONDS)
    assert len(await bench.claim()) == 1
    before, now = await bench.rows("*"), bench.clock.now()
    assert not await claims.renew_if_claimed(database, stale, now)
    assert not await claims.finish_if_claimed(database, stale, now)
    assert not await claims.reschedule_if_claimed(database, stale, Retry(Attempts(9), 0, "late"), now)
    assert not await claims.bury_if_claimed(database, stale, FATAL, now)
    assert await bench.rows("*") == before


async def test_the_rescuer_leaves_a_job_that_finishes_meanwhile(bench, database):
    await bench.enqueue("a")
    [job] = await bench.claim()
    await bench.workers.rescue()
    bench.advance(LEASE + 1)
    async with database.transaction() as transaction:
        assert await claims.finish_if_claimed(transaction, job, bench.clock.now())
        await bench.workers.rescue()
    await bench.workers.rescue()
    assert await bench.rows() == [("done", 0)]


async def test_waiting_uses_no_attempt(bench):
    bench.script["a"] = RetryLater("busy", retry_in=100)
    await bench.enqueue("a")
    for _ in range(MAX_ATTEMPTS + 1):
        await bench.work()
        await bench.work()
        bench.advance(126)
    assert len(bench.ran) == MAX_ATTEMPTS + 1
    assert await bench.rows("state, attempts, last_error") == [("waiting", 0, "busy")]


async def test_dead_letters_say_why_and_block_nothing(bench):
    bench.script = {"fatal": Fatal("no\x00"), "buggy": KeyError("x")}
    await bench.enqueue("zombie")
    for _ in range(MAX_OVERRUNS):
        assert await bench.claim()
        bench.advance(LEASE + 1)
        await bench.workers.rescue()
        bench.advance(3 * LEASE * MAX_OVERRUNS)
    await bench.enqueue("unknown", kind=JobKind("from_a_later_release", KIND.queue))
    await bench.enqueue("buggy", "fatal", "fine")
    for _ in range(MAX_ATTEMPTS):
        await bench.work()
        bench.advance(MAX_BACKOFF_SECONDS)
    assert await bench.rows("subject, state, dead_reason, attempts") == [
        ("zombie", "dead", "zombie", MAX_OVERRUNS),
        ("unknown", "dead", "fatal", 1),
        ("buggy", "dead", "max_retries_exceeded", MAX_ATTEMPTS),
        ("fatal", "dead", "fatal", 1),
        ("fine", "done", None, 0),
    ]
    bench.script = {}
    await bench.enqueue("zombie", "buggy", "fatal")
    await bench.work()
    assert await bench.has("state = 'done'") == 4


async def test_the_same_work_has_one_dead_letter(bench, database):
    for cause in ("first", "second"):
        await jobs.dead_letter(database, KIND, "a", cause, bench.clock.now())
    assert await bench.rows("last_error") == [("first",)]
    bench.script["a"] = Fatal("third")
    await bench.enqueue("a")
    await bench.work()
    assert await bench.rows("state, last_error") == [("dead", "third")]


async def test_a_periodic_job_has_one_row_and_survives_failure(bench, database):
    bench.workers.register_periodic(PERIODIC, bench.handle, 100)
    ensure = (jobs.ensure_periodic(database, PERIODIC, bench.clock.now(), bench.after(100)) for _ in range(3))
    await asyncio.gather(*ensure)
    for step in [Fatal("no"), *[KeyError()] * MAX_ATTEMPTS, None]:
        bench.advance(100)
        bench.script[""] = step
        await bench.work(PERIODIC.queue)
    await bench.work(PERIODIC.queue)
    assert len(bench.ran) == MAX_ATTEMPTS + 2
    assert await bench.rows("state, attempts, last_error") == [("waiting", 0, None)]


async def test_a_periodic_job_that_an_older_release_buries_comes_back(bench):
    newer = bench.replica(lease=0.03)
    newer.register_periodic(PERIODIC, bench.handle, 100)
    async with running(newer.maintain()):
        await eventually(bench.rows)
        await bench.work(PERIODIC.queue)
        await eventually(lambda: bench.has("state = 'waiting' AND id > 1"))
    assert await bench.rows("state") == [("waiting",)]


async def test_the_queue_of_a_later_release_is_left_out(bench, database):
    await database.execute("INSERT INTO queues (name, max_workers, timeout_seconds) VALUES ('later', 1, 1)")
    assert [state.name for state in await queues.states(database, bench.clock.now())] == list(Queue)


async def test_a_claim_is_renewed_while_its_job_runs(bench, database):
    release = asyncio.Event()
    bench.script["a"] = release.wait
    await bench.enqueue("a")
    [task] = await bench.replica(lease=0.3).start_due(KIND.queue)
    for _ in range(2):
        bench.advance(LEASE)
        await eventually(lambda: bench.has(f"claimed_until > '{bench.after(-LEASE / 2)}'"))
    release.set()
    await task
    assert await bench.rows() == [("done", 0)]


async def test_a_full_queue_delays_no_other_and_draining_puts_its_jobs_back(bench):
    slow, limit = JobKind("slow", Queue.BACKGROUND), 8
    bench.workers.register(slow, lambda _: asyncio.Future())
    bench.script["stuck"] = asyncio.Future
    await bench.enqueue(*map(str, range(limit + 1)), kind=slow)
    async with running(bench.workers.work(slow.queue)), running(bench.workers.work(KIND.queue)):
        await bench.enqueue("quick", "stuck")
        await eventually(lambda: bench.has("state = 'done'"))
        await eventually(lambda: bench.has("state = 'running' AND kind = 'slow'"))
        assert await bench.workers.start_due(slow.queue) == []
        assert await bench.has("state = 'running'") == limit + 1
    await bench.workers.drain(0.05)
    assert sorted(await bench.rows()) == [("done", 0)] + [("waiting", 0)] * (limit + 2)


async def test_draining_waits_for_a_job_that_can_finish(bench, database):
    bench.script["a"] = lambda: database.execute("SELECT pg_sleep(0.1)")
    await bench.enqueue("a")
    await bench.workers.start_due(KIND.queue)
    await bench.workers.drain(20)
    assert await bench.rows() == [("done", 0)]


async def test_a_job_that_overruns_is_stopped_and_uses_an_attempt(bench, database):
    await bench.tune(timeout_seconds=1)
    bench.script["a"] = lambda: database.execute("SELECT pg_sleep(3)")
    await bench.enqueue("a")
    await bench.work()
    assert await bench.rows("state, attempts, error_family") == [("waiting", 1, "timeout")]

    await database.execute("UPDATE jobs SET overruns = $1", MAX_OVERRUNS - 1)
    bench.advance(MAX_BACKOFF_SECONDS)
    await bench.work()
    assert await bench.rows("dead_reason, attempts") == [("timeout", 2)]


async def test_a_timeout_inside_a_job_is_not_the_queues(bench):
    bench.script["a"] = TimeoutError()
    await bench.enqueue("a")
    await bench.work()
    assert await bench.rows("overruns, error_family") == [(0, "bug")]


async def test_claimed_work_that_never_started_goes_back_at_no_cost(bench, database):
    await bench.enqueue("a")
    for _ in range(MAX_ATTEMPTS + 1):
        [stale] = await bench.claim()
        await database.execute("UPDATE jobs SET started_at = NULL")  # As a job that is taken along has it.
        bench.advance(LEASE + 1)
        await bench.workers.rescue()
        assert await bench.rows("state, attempts, overruns") == [("waiting", 0, 0)]
    assert not await claims.renew_if_claimed(database, stale, bench.clock.now())


async def test_a_claim_starts_its_job_so_a_lost_worker_costs_one_attempt(bench):
    await bench.enqueue("a")
    [job] = await bench.claim()
    bench.advance(LEASE + 1)
    await bench.workers.rescue()
    assert (job.has_started, await bench.rows("state, attempts")) == (True, [("waiting", 1)])


async def test_a_worker_that_has_lost_its_job_stops_and_counts_a_conflict(bench, database):
    bench.script["a"] = asyncio.Future
    await bench.enqueue("a")
    [task] = await bench.replica(lease=0.1).start_due(KIND.queue)
    await database.execute("UPDATE jobs SET claim_token = gen_random_uuid()")
    before = await bench.rows("*")
    await task
    assert await bench.rows("*") == before
    assert bench.telemetry.activity == {"conflict": 1}


async def test_an_unreadable_payload_is_fatal_and_blocks_nothing(bench):
    await bench.enqueue("", "a\nb", "fine", "x" * 256)
    await bench.work()
    assert bench.ran == ["fine"]
    assert await bench.has("dead_reason = 'fatal' AND error_family = 'payload'") == 3


async def test_a_shutdown_at_any_step_of_claiming_leaves_no_job_claimed(bench):
    bench.script["a"] = asyncio.Future
    await bench.enqueue("a")
    for steps in range(0, 200, 5):
        async with running(bench.workers.work(KIND.queue)):
            for _ in range(steps):
                await asyncio.sleep(0)
        await bench.workers.drain(0)
        assert await bench.rows() == [("waiting", 0)]
    assert bench.ran
