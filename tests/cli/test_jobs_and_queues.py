import json
import os
import pty
import sys

from paidup.devtools.servers.processes import free_port
from tests.support.dead_letters import bury, dead_payment
from tests.support.processes import paidup


async def test_a_bulk_requeue_is_previewed_and_the_printed_command_applies_it(world, run, database_url):
    payment_id, job_id = await dead_payment(world)
    only_postgres = {"PAIDUP_DATABASE_URL": database_url}
    status, output = await run("jobs", "--user", "user-1", "--since", "1h", env=only_postgres)
    assert (status, payment_id in output, "safe" in output) == (1, True, True)
    assert "10.00 USD" in (await run("jobs", "show", str(job_id)))[1]

    status, output = await run("jobs", "requeue", "--family", "provider_error")
    assert status == 1
    assert "100, of which 100 are not granted yet" in output
    assert len(await world.dead_letters()) == 1
    status, output = await run(*output.splitlines()[-1].split()[1:])
    assert (status, output.splitlines()[0]) == (0, "Requeued 1.")
    await world.work()
    assert (await world.balance(), await run("jobs")) == (100, (0, "No dead letters.\n"))
    assert "requeue_job" in (await run("jobs", "show", str(job_id)))[1]


async def test_what_could_touch_more_than_was_meant_is_refused(world, run):
    [job_id] = await bury(world, ["a"])
    for line, words in (
        ("jobs requeue --apply --reason x", "preview it first"),
        ("jobs requeue --kind advance_payment --apply --reason x", "preview it first"),
        ("jobs requeue --preview 1 --user a --apply --reason x", "no ids"),
        ("jobs requeue --limit 1001", "1000"),
        (f"jobs requeue {job_id} --apply", "--reason"),
        (f"jobs --user a requeue {job_id}", "options go after"),
        (f"jobs purge {job_id} --apply --reason x", 'type "purge 1"'),
        ("jobs --since 1/2/27", "not a date"),
        ("jobs show 999", "no job 999"),
        ("queues set payments --reason x", "--workers"),
        ("queues set payments --workers 0 --reason x", "pause it"),
    ):
        status, output = await run(*line.split())
        assert (status, words in output) == (2, True), (line, output)
    assert len(await world.dead_letters()) == 1
    assert await run("audit") == (0, "No entries.\n")


async def test_a_purge_at_a_terminal_asks(world, variables):
    [job_id] = await bury(world, ["a"])
    ours, theirs = pty.openpty()
    os.write(ours, b"purge 1\n")
    line = f"exec {sys.executable} -m paidup jobs purge {job_id} --apply --reason x < {os.ttyname(theirs)}"
    status, output, errors = await paidup("-c", line, program=["bash"], variables=variables)
    os.close(ours), os.close(theirs)
    assert (status, "Purged 1." in output, 'Type "purge 1"' in errors) == (0, True, True)


async def test_json_is_one_document_and_foreign_text_stays_text(world, run):
    [job_id] = await bury(world, ["\x1b[2J"], reason="fatal", family="payload")
    for line in (
        "jobs",
        f"jobs show {job_id}",
        "jobs purge",
        "queues",
        "status",
        f"jobs edit {job_id} --subject a",
    ):
        assert "\x1b" not in (await run(*line.split()))[1]
        assert json.loads((await run(*line.split(), "--json"))[1])
    status, output = await run(
        "jobs", "purge", str(job_id), *["--apply", "--reason", "x", "--json", "--confirm"], "purge 1"
    )
    assert (status, json.loads(output)["applied"]["ids"]) == (0, [job_id])


async def test_a_queue_is_paused_tuned_and_resumed_with_an_audit_trail(world, run):
    assert (await run("queues"))[0] == 0
    assert "earn no credits" in (await run("queues", "pause", "payments", "--reason", "x"))[1]
    await world.buy()
    assert (await world.balance(), (await run("queues"))[0]) == (0, 1)
    await run("queues", "set", "payments", "--workers", "3", "--timeout", "9", "--reason", "x")
    [payments, *_] = json.loads((await run("queues", "resume", "payments", "--reason", "x", "--json"))[1])[
        "queues"
    ]
    assert [payments[name] for name in ("paused", "max_workers", "timeout_seconds", "due")] == [
        False,
        3,
        9,
        1,
    ]
    await world.work()
    assert await world.balance() == 100
    entries = json.loads((await run("audit", "--json"))[1])["entries"]
    assert [entry["action"] for entry in entries] == ["resume_queue", "set_queue", "pause_queue"]


async def test_status_answers_whatever_is_down(world, run, variables):
    await world.poll()
    await world.app.heartbeat.beat()
    status, output = await run("status")
    assert (status, output.splitlines()[0]) == (0, "Nobody is waiting for credits.")

    nowhere = f"127.0.0.1:{free_port()}"
    status, output = await run("status", "--json", env=variables | {"PAIDUP_REDIS_URL": f"redis://{nowhere}"})
    assert (status, json.loads(output)["checks"][1]["status"]) == (1, "unhealthy")
    status, output = await run("status", env=variables | {"PAIDUP_DATABASE_URL": f"postgresql://{nowhere}"})
    assert (status, output.splitlines()[0]) == (1, "Postgres is not answering, so nobody is getting credits.")
