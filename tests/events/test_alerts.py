"""Alerts in a chat."""

import json
import re

import pytest

from paidup.events import chat
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.errors import PaidupError
from paidup.monitoring.alerts import send_alerts
from tests.support.calling import stop_clock
from tests.support.console import ACCOUNTS, Visitor
from tests.support.dead_letters import bury
from tests.support.events import HUSH, open_findings

CONSOLE = "https://paidup.example.com"


@pytest.fixture
async def world(sending_to, receiver, other):
    """`receiver` is the chat, and `other` receives events."""
    world = await sending_to(other, alert_url=receiver.url, console_url=CONSOLE, console_accounts=ACCOUNTS)
    stop_clock(world)
    return world


async def wait(world, minutes):
    """Run the job now, and after that long."""
    await send_alerts(world.app)
    await world.advance(minutes * 60)
    await send_alerts(world.app)


async def test_an_outage_is_one_message_whose_links_work(world, receiver):
    await bury(world, [f"early-{n}" for n in range(200)])
    await wait(world, 0.5)
    await bury(world, [f"late-{n}" for n in range(100)])
    await open_findings(world, "p1")
    assert receiver.texts() == []
    await wait(world, 0.5)
    for minute in range(5):
        await bury(world, [f"straggler-{minute}"])
        await wait(world, 10)

    [text] = receiver.texts()
    assert "300 new dead letters of `provider_error`, such as `advance_payment: it failed`" in text
    assert "1 new finding of `unknown_order`, such as `p1`" in text
    async with Visitor.at(world.http_url) as viewer:
        await viewer.sign_in("support")
        pages = [await viewer.get(link) for link in re.findall(f"<{CONSOLE}(.*?)\\|", text)]
    assert [re.search(r"Matching: (\d+)", page.text)[1] for page in pages] == ["1", "305"]

    await wait(world, 10)
    await wait(world, 120)
    [_, reminder] = receiver.texts()
    assert "5 new dead letters" in reminder and "finding" not in reminder


async def test_another_cause_is_not_held_back_and_what_has_passed_is_not_told(world, receiver):
    await open_findings(world, "p1")
    await wait(world, 1)
    await open_findings(world, "p2", kind="duplicate_payment")
    await open_findings(world, "p3", kind="stuck_payment")
    await bury(world, ["p4"], reason="cancelled")
    await send_alerts(world.app)
    await findings.clear(world.database, ["p3"], [FindingKind.STUCK_PAYMENT], world.clock.now())
    await wait(world, 1)
    assert [re.findall(r"`(\w+)`", text) for text in receiver.texts()] == [
        ["unknown_order", "p1"],
        ["duplicate_payment", "p2"],
    ]


async def test_a_chat_that_is_down_is_told_later_and_its_url_stays_secret(world, receiver):
    receiver.status = 503
    await open_findings(world, "p1")
    with pytest.raises(PaidupError, match="was not told: HTTP 503") as failure:
        await wait(world, 1)
    assert HUSH not in str(failure.value)
    receiver.status = 200
    await wait(world, 1)
    first, second = receiver.texts()
    assert first == second


async def test_a_failing_receiver_is_told_of_long_before_its_dead_letters(world, receiver, other):
    other.status = 502
    await open_findings(world, "p1")
    await world.database.execute("DELETE FROM findings")
    await world.app.dispatcher.deliver_due()
    await wait(world, 9)
    assert receiver.texts() == []
    await wait(world, 2)
    await world.database.execute("UPDATE event_deliveries SET attempts = 12")
    await wait(world, 1)
    assert (await world.app.monitor.vitals()).checks[-1].reason == "1 of 1 failing; 0 dead letters"
    await world.app.dispatcher.deliver_due()
    await wait(world, 1)

    failing, dead = receiver.texts()
    assert "is failing, with `HTTP 502`" in failing
    assert "1 new dead letter among the events to" in dead
    assert HUSH not in failing + dead


async def test_many_causes_fit_one_message(world, receiver):
    for kind in list(FindingKind)[:20]:
        await open_findings(world, "x" * 255, kind=kind)
    await wait(world, 1)
    await wait(world, 1)
    [text] = receiver.texts()
    assert len(text) < 2000 and "14 more" in text


@pytest.mark.parametrize(
    "text",
    [
        "<!channel>",
        "<https://a.example|pay>",
        "` *bold* `",
        "@everyone",
        "[x](https://a.example)",
        "a\n• b",
        "www.a.example",
    ],
)
def test_foreign_text_stays_text(text):
    sent = json.loads(chat.message([chat.quote(text)]))["text"]
    assert re.fullmatch(r"`[^`<>\n]+`", sent)
    assert not re.search(r"@\w|://|www\.", sent)
