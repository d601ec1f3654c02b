"""ListEvents: a kept token misses nothing, or says that it would."""

import asyncio
import json
import re
from pathlib import Path

import asyncpg

from paidup.admin.retention import delete_old_records
from paidup.client import Client
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from tests.support.calling import post
from tests.support.client import TOKEN
from tests.support.events import Poller, open_findings
from tests.support.world import DAY


async def subjects(poller):
    return [data["subject"] for _, data in await poller.news()]


async def refused(world, **fields):
    reply = await post(world, "ListEvents", fields)
    return reply.code, reply.headers.get("paidup-reason")


def report(world, sql, subject):
    return findings.report(sql, Finding(FindingKind.UNKNOWN_ORDER, subject), world.clock.now())


async def test_an_event_that_commits_late_holds_up_no_other_and_is_not_missed(world, poller, database_url):
    slow = await asyncpg.connect(database_url)
    try:
        async with slow.transaction():
            await report(world, slow, "raised first")
            await open_findings(world, "raised second")
            assert await subjects(poller) == ["raised second"]
        assert await subjects(poller) == ["raised first"]
        assert await subjects(poller) == []
    finally:
        await slow.close()


async def test_a_change_that_is_rolled_back_raises_nothing(world, poller):
    async with world.database.transaction(commit=False) as transaction:
        await report(world, transaction, "a preview")
    assert await poller.news() == []


async def test_pollers_that_race_with_writers_all_see_one_order(world):
    async def write(name):
        for number in range(15):
            async with world.database.transaction() as transaction:
                await report(world, transaction, f"{name}-{number}")

    async def poll(size):
        poller, seen = Poller(world, page_size=size), []
        while not writers.done():
            seen += await subjects(poller)
        return seen + await subjects(poller)

    writers = asyncio.gather(*map(write, "abcd"))
    first, *others = await asyncio.gather(*map(poll, (1, 7, 0)))
    assert sorted(first) == sorted(f"{name}-{number}" for name in "abcd" for number in range(15))
    assert others == [first, first]


async def test_a_backlog_comes_in_bounded_pages(world):
    await open_findings(world, *map(str, range(600)))
    page = await world.call("ListEvents", page_size=10_000)
    rest = await world.call("ListEvents", page_token=page.next_page_token)
    assert [(len(it.events), it.has_more) for it in (page, rest)] == [(500, True), (100, False)]


async def test_a_token_belongs_to_its_filter_and_bad_input_is_refused(world):
    await open_findings(world, "a", "b")
    await open_findings(world, "c", user_id="user-2")
    poller = Poller(world, user_id="user-1", page_size=1)
    assert await subjects(poller) == ["a", "b"]

    unknown = ("INVALID_ARGUMENT", "unknown_page_token")
    assert await refused(world, page_token=poller.token) == unknown
    for token in ("1", "\x00", "f" * 5000, poller.token + "\n", "9" + poller.token):
        assert await refused(world, page_token=token, user_id="user-1") == unknown
    for fields in ({"page_size": -1}, {"user_id": "\x00"}):
        assert await refused(world, **fields) == ("INVALID_ARGUMENT", "invalid_argument")


async def test_a_token_expires_only_if_events_after_it_have(make_world):
    world = await make_world(retention_days=1)
    idle, behind, current = Poller(world), Poller(world), Poller(world, user_id="user-2")
    await idle.news()
    await open_findings(world, "a")
    await behind.news()
    await open_findings(world, "b")
    await current.news()

    await world.advance(6 * DAY)
    await delete_old_records(world.app)
    assert await subjects(Poller(world)) == ["a", "b"]
    await world.advance(2 * DAY)
    await delete_old_records(world.app)

    assert await world.database.fetchval("SELECT count(*) FROM events") == 0
    for poller in (idle, behind):
        assert await refused(world, page_token=poller.token) == ("FAILED_PRECONDITION", "page_token_expired")
    assert await subjects(current) == []
    await open_findings(world, "c", user_id="user-2")
    assert await subjects(current) == await subjects(Poller(world)) == ["c"]


async def test_a_token_from_after_a_backup_is_refused_even_once_its_position_is_used_again(world):
    before, after = Poller(world), Poller(world)
    await open_findings(world, "in the backup")
    await before.news()
    await open_findings(world, "lost")
    await after.news()
    await world.database.execute("DELETE FROM events WHERE position > 1; UPDATE event_feed SET head = 1")

    restored = ("FAILED_PRECONDITION", "feed_restored")
    assert await refused(world, page_token=after.token) == restored
    await open_findings(world, "new", "newer")
    assert await refused(world, page_token=after.token) == restored
    assert await subjects(before) == ["new", "newer"]


async def test_json_callers_get_the_data_as_an_object_and_end_users_get_nothing(make_world, issuer):
    world = await make_world(**issuer.settings)
    await open_findings(world, "a")
    [event] = (await post(world, "ListEvents", {})).body["events"]
    assert event["data"] == json.loads(event["body"])["data"]
    assert type(event["data"]["number"]) is int
    assert (event["type"], event["userId"], event["data"]["subject"]) == ("finding.opened", "user-1", "a")
    reply = await post(world, "ListEvents", {"user_id": "user-1"}, issuer.token())
    assert reply.code == "PERMISSION_DENIED"


async def test_the_polling_example_runs(world):
    await open_findings(world, *map(str, range(101)))
    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text()
    example, handled = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[1], []
    with Client(f"127.0.0.1:{world.app.settings.grpc_port}", TOKEN) as client:
        names = {
            "client": client,
            "json": json,
            "token": "",
            "handle": lambda _, data: handled.append(data["subject"]),
        }
        await asyncio.to_thread(exec, example, names)
    assert handled == list(map(str, range(101)))
