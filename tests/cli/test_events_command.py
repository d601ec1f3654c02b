import asyncio
import json
import sys

import pytest

from paidup.devtools.demo.replica import only
from paidup.devtools.servers.processes import spawn, stop
from paidup.infra import audit
from tests.support.events import HUSH, SECRET, Receiver, open_findings
from tests.support.waiting import eventually

APPLY = ("--apply", "--reason", "It is back")


@pytest.fixture
async def receiver():
    async with Receiver.started() as running:
        yield running


async def test_events_are_listed_resent_requeued_and_discarded(make_world, receiver, run):
    world, receiver.status = await make_world(event_urls=receiver.url, event_secret=SECRET), 500
    await open_findings(world, "a\x1b[2J", "b")
    await open_findings(world, "c", user_id="user-2")
    status, text = await run("events", "--user", "user-1", "--type", "finding.opened")
    assert (status, text.count("finding.opened"), "\x1b" in text) == (0, 2, False)
    [newest] = json.loads((await run("events", "list", "--limit", "1", "--json"))[1])["events"]
    assert newest["data"]["subject"] == "c"

    async def fail_for_good():
        await world.app.dispatcher.deliver_due()
        await world.database.execute("UPDATE event_deliveries SET attempts = 12")
        await world.advance(10)
        await world.app.dispatcher.deliver_due()

    await fail_for_good()
    status, text = await run("events", "deliveries", "--state", "dead")
    assert (status, text.count("HTTP 500"), HUSH in text) == (1, 4, False)
    [known] = json.loads((await run("events", "deliveries", "--json"))[1])["receivers"]

    status, text = await run("events", "resend", "--dead")
    assert (status, "3 events to send" in text, "Nothing was changed" in text) == (1, True, True)
    assert (await run("events", "resend", "--dead", *APPLY))[0] == 0
    await fail_for_good()
    assert "3 events to discard" in (await run("events", "discard", known["name"], *APPLY))[1]

    receiver.status, receiver.requests = 200, []
    assert (await run("events", "resend", newest["id"], *APPLY))[0] == 0
    await world.app.dispatcher.deliver_due()
    assert receiver.ids() == [newest["id"]]
    assert (await run("events", "deliveries"))[0] == 0
    actions = [entry.action for entry in await audit.latest(world.database, 10)]
    assert actions == ["resend_event", "discard_events", "requeue_events"]

    for arguments, words in (
        (("resend", "evt_unknown"), "There is no event evt_unknown"),
        (("resend",), "give either"),
        (("resend", "--dead", "--apply"), "--reason"),
        (("resend", "--dead", "--to", known["name"]), "name the receiver that they come from"),
        (("discard", "nobody"), "There is no receiver nobody"),
    ):
        status, text = await run("events", *arguments)
        assert (status, words in text) == (2, True), text


async def test_a_test_goes_to_each_receiver_and_the_chat(receiver, run, variables):
    assert "Neither PAIDUP_EVENT_URLS nor" in (await run("events", "test"))[1]
    async with Receiver.started() as chat:
        chat.status = 404
        urls = {"PAIDUP_EVENT_URLS": receiver.url, "PAIDUP_ALERT_URL": chat.url}
        status, text = await run("events", "test", env=variables | urls | {"PAIDUP_EVENT_SECRET": SECRET})
    assert [line.split(": ", 1)[1] for line in text.splitlines()] == ["accepted", "FAILED: HTTP 404"]
    assert (status, HUSH in text) == (1, False)
    assert [event["type"] for event in receiver.events()] == ["test.ping"]
    assert "a test of paidup's alerts" in chat.texts()[0]


@pytest.mark.long
async def test_tail_prints_the_last_events_and_then_follows(world, variables, tmp_path):
    await open_findings(world, "too old", "recent")
    log, arguments = tmp_path / "tail", ("events", "tail", "--last", "1", "--json", "--user", "user-1")
    process = spawn([sys.executable, "-m", "paidup", *arguments], env=only(variables), log=log)
    try:
        await eventually(lambda: "recent" in log.read_text(), 60)
        await open_findings(world, "another user's", user_id="user-2")
        await open_findings(world, "new")
        await eventually(lambda: '"new"' in log.read_text())
    finally:
        assert await asyncio.to_thread(stop, process) == 0
    assert [json.loads(line)["data"]["subject"] for line in log.read_text().splitlines()] == ["recent", "new"]
