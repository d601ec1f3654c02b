"""Delivery: signed, at least once, and harmless however a receiver behaves."""

import asyncio
import re
from pathlib import Path

import pytest
from aiohttp import web
from pydantic import SecretStr
from standardwebhooks import WebhookVerificationError
from structlog.testing import capture_logs

from paidup.admin import events as event_admin
from paidup.admin.retention import delete_old_records
from paidup.devtools.servers.processes import free_port
from paidup.events import deliveries, receivers, sending
from paidup.events.dispatcher import REQUESTS_AT_ONCE
from paidup.infra.audit import Operator
from paidup.infra.tasks import running
from tests.support.calling import stop_clock
from tests.support.events import HUSH, OTHER_SECRET, SECRET, Poller, open_findings
from tests.support.waiting import eventually
from tests.support.world import DAY

BY = Operator("on-call", "The receiver is back")


async def states(world):
    return [(it.state, it.attempts) for it in await deliveries.latest(world.database, 100)]


async def fail_to_the_end(world):
    """Returns how long it took."""
    began = world.clock.now()
    while True:
        await world.app.dispatcher.deliver_due()
        due = await world.database.fetchval("SELECT max(next_at) FROM event_deliveries")
        if due is None:
            return world.clock.now() - began
        world.clock.offset += due - world.clock.now()


async def test_a_receiver_gets_what_a_poller_does_and_either_secret_verifies_it(sending_to, receiver):
    world = await sending_to(receiver, event_secret=f"{SECRET}, {OTHER_SECRET}")
    await open_findings(world, 'naïve "€" \u2028')
    for _ in range(2):
        await world.app.dispatcher.deliver_due()

    [listed], [(headers, body)] = await Poller(world).messages(), receiver.requests
    assert (headers["webhook-id"], body.decode()) == (listed.id, listed.body)
    assert headers["Content-Type"] == "application/json"
    [event] = receiver.events(OTHER_SECRET)
    assert (list(event), event["data"]["subject"]) == (["type", "timestamp", "data"], 'naïve "€" \u2028')
    with pytest.raises(WebhookVerificationError):
        receiver.events("whsec_" + "A" * 32)

    page = (Path(__file__).parents[2] / "docs" / "events.md").read_text()
    example, calls = re.findall(r"```python\n(.*?)```", page, re.DOTALL)[0], []
    names = {"secret": SECRET, "raw_body": body, "headers": headers, "handled": set()}
    for _ in range(2):
        exec(example, names | {"handle": lambda kind, _: calls.append(kind)})
    assert calls == ["finding.opened"]


async def test_three_days_of_failures_make_a_dead_letter_that_outlives_retention(sending_to, receiver):
    world, receiver.status = await sending_to(receiver), 500
    stop_clock(world)
    await open_findings(world, "a")
    with capture_logs() as logs:
        took = await fail_to_the_end(world)
    assert 2.6 < took.total_seconds() / DAY < 3.3
    assert await states(world) == [("dead", 13)]
    assert {"event_delivery_failed", "event_dead_letters"} == {line["event"] for line in logs}
    dump = (
        "SELECT (SELECT json_agg(it) FROM event_deliveries it), (SELECT json_agg(it) FROM event_receivers it)"
    )
    assert HUSH not in repr([logs, tuple(await world.database.fetchrow(dump)), world.app.settings])

    await world.advance(40 * DAY)
    await delete_old_records(world.app)
    assert await Poller(world).news() == []
    receiver.status = 204
    await event_admin.requeue(world.database, None, None, BY, world.clock.now())
    await world.app.dispatcher.deliver_due()
    assert await states(world) == [("delivered", 1)]
    assert len(receiver.requests) == 14
    assert len({(headers["webhook-id"], body) for headers, body in receiver.requests}) == 1

    await delete_old_records(world.app)
    assert await states(world) == []


async def test_a_receiver_that_hangs_delays_neither_payments_nor_other_receivers(sending_to, receiver, other):
    receiver.answer = receiver.hang
    world = await sending_to(receiver, other, run_loops=True, event_timeout_seconds=60, database_pool_size=2)
    await open_findings(world, *map(str, range(40)))
    await eventually(lambda: len(receiver.requests) == REQUESTS_AT_ONCE)

    await world.pay(await world.invoice())
    await eventually(lambda: "payment.completed" in [event["type"] for event in other.events()])
    assert (await world.balance(), len(receiver.requests)) == (100, REQUESTS_AT_ONCE)

    receiver.released.set()
    listed = {event.id for event in await Poller(world).messages()}
    await eventually(lambda: set(receiver.ids()) == set(other.ids()) == listed)


async def test_replicas_share_the_work_and_send_nothing_twice(sending_to, receiver):
    worlds = [await sending_to(receiver) for _ in range(2)]
    await open_findings(worlds[0], *map(str, range(70)))
    await asyncio.gather(*(world.app.dispatcher.deliver_due() for world in worlds))
    assert len(receiver.ids()) == len(set(receiver.ids())) == 70


async def test_an_attempt_that_a_crash_cuts_short_is_made_again(sending_to, receiver):
    world, receiver.answer = await sending_to(receiver), receiver.hang
    stop_clock(world)
    await open_findings(world, "a")
    await Poller(world).news()
    [loop] = (run for name, run in world.app.dispatcher.loops().items() if name != "event_feed")
    async with running(loop()):
        await eventually(lambda: receiver.requests)

    receiver.answer = None
    await world.app.dispatcher.deliver_due()
    assert await states(world) == [("waiting", 0)]
    await world.advance(60)
    await world.app.dispatcher.deliver_due()
    assert (await states(world), len(set(receiver.ids()))) == ([("delivered", 1)], 1)


async def test_a_changed_url_misses_nothing_and_can_take_over_what_the_old_one_was_owed(
    sending_to, receiver, other
):
    old, receiver.status = await sending_to(receiver), 404
    await open_findings(old, "failed")
    await old.app.dispatcher.deliver_due()
    await open_findings(old, "between the two")
    await Poller(old).news()

    new = await sending_to(other)
    await new.app.dispatcher.deliver_due()
    assert [event["data"]["subject"] for event in other.events()] == ["between the two"]

    await new.advance(700)
    await new.app.dispatcher.note_receivers()
    present, removed = await receivers.states(new.database)
    assert (present.state, removed.state, removed.dead) == ("healthy", "removed", 1)
    await event_admin.requeue(new.database, removed.name, present.name, BY, new.clock.now())
    await new.app.dispatcher.deliver_due()
    assert [event["data"]["subject"] for event in other.events()] == ["between the two", "failed"]
    assert [it.name for it in await receivers.states(new.database)] == [present.name]


@pytest.mark.parametrize(("days_away", "gets"), [(2, ["meanwhile"]), (4, [])])
async def test_a_receiver_gets_no_backlog_unless_it_was_only_briefly_away(
    world, sending_to, receiver, days_away, gets
):
    await open_findings(world, "before it came")
    await Poller(world).news()
    await sending_to(receiver)
    await world.advance(days_away * DAY)
    await world.app.dispatcher.note_receivers()
    await open_findings(world, "meanwhile")
    await Poller(world).news()

    await (await sending_to(receiver)).app.dispatcher.deliver_due()
    assert [event["data"]["subject"] for event in receiver.events()] == gets


# One request


async def post(url, seconds=30):
    async with sending.new_session() as session:
        return await sending.post(session, SecretStr(url), b"{}", {}, seconds)


@pytest.mark.parametrize("status", [301, 302, 307, 308])
async def test_a_redirect_is_a_failure_and_is_not_followed(receiver, other, status):
    async def redirect(_):
        return web.Response(status=status, headers={"Location": other.url})

    receiver.answer = redirect
    assert (await post(receiver.url)).error == f"HTTP {status}, and redirects are not followed"
    assert other.requests == []


@pytest.mark.parametrize("chunk", [b"x" * 65_536, b""], ids=["endless", "stalled"])
async def test_an_answer_that_never_ends_is_cut_off_and_its_status_counts(receiver, chunk):
    async def stream(request):
        response = web.StreamResponse()
        await response.prepare(request)
        for _ in range(2000 if chunk else 0):
            await response.write(chunk)
            sent.append(len(chunk))
        await receiver.released.wait()
        return response

    receiver.answer, sent = stream, []
    assert await post(receiver.url) is None
    assert sum(sent) < 50_000_000  # Socket buffers take some.


@pytest.mark.parametrize(
    ("asked", "seconds"), [("120", 120), ("999999", 3600), ("soon", 0), ("9" * 5000, 0)], ids=range(4)
)
async def test_retry_after_is_honoured_within_bounds(receiver, asked, seconds):
    async def throttle(_):
        return web.Response(status=429, headers={"Retry-After": asked})

    receiver.answer = throttle
    wait = deliveries.wait_after(1, await post(receiver.url)).total_seconds()
    assert wait == (seconds or pytest.approx(5, abs=0.5))


async def test_each_failure_is_named_without_the_url(receiver):
    async def hang_up(request):
        request.transport.close()
        return web.Response()

    async def shout(_):
        return web.Response(headers={"X-Long": "x" * 100_000})

    assert "connection refused" in (await post(f"http://127.0.0.1:{free_port()}/{HUSH}")).error
    assert (await post(receiver.url.replace("http:", "https:"))).error == "the TLS handshake failed"
    receiver.answer = hang_up
    assert (await post(receiver.url)).error == "it closed the connection without an answer"
    receiver.answer = shout
    assert (await post(receiver.url)).error == "its answer is not valid HTTP, or has oversized headers"
    receiver.answer = receiver.hang
    assert (await post(receiver.url, 0.05)).error == "no answer in 0.05 s"
