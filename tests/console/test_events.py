from tests.support.console import ACCOUNTS
from tests.support.events import HUSH, SECRET, Receiver, open_findings

HOSTILE = '<img src=x>"&/?#\u202e'


async def test_failures_are_shown_and_an_operator_can_requeue_and_resend(make_world, visitor):
    async with Receiver.started() as receiver:
        receiver.status = 500
        world = await make_world(console_accounts=ACCOUNTS, event_urls=receiver.url, event_secret=SECRET)
        operator, viewer = await visitor("on-call", world), await visitor("support", world)
        await open_findings(world, HOSTILE, user_id=HOSTILE)
        await world.app.dispatcher.deliver_due()
        await world.database.execute("UPDATE event_deliveries SET state = 'dead', next_at = NULL")

        listed = await operator.get("events", state="dead")
        shown = await operator.get(listed.html.find("a", string="finding.opened")["href"])
        for seen in (listed, shown):
            assert "HTTP 500" in seen.text
            assert (
                not seen.html.select("main img") and "\u202e" not in seen.text and HUSH not in str(seen.html)
            )
        assert "No deliveries" in (await viewer.get("events", state="delivered")).text
        assert not (await viewer.get("events")).html.select("main form[method=post]")

        name, event_id = listed.html.find("input", {"name": "receiver"})["value"], receiver.ids()[0]
        assert (await viewer.post("events/dead", receiver=name, reason="Fixed")).status == 403
        assert (await operator.post("events/dead", receiver=name)).status == 400
        receiver.status = 200
        for path, fields in (("events/dead", {"receiver": name}), ("event/resend", {"id": event_id})):
            assert (await operator.post(path, reason="Fixed", **fields)).status == 303
            await world.app.dispatcher.deliver_due()
        assert receiver.ids() == [event_id] * 3
        assert "Fixed" in (await viewer.get("event", id=event_id)).text
