"""A receiver of events, and a poller that holds each event to its documented shape."""

import asyncio
import base64
import json
import re
from contextlib import asynccontextmanager
from pathlib import Path

import msgspec
from aiohttp import web
from standardwebhooks import Webhook

from paidup.events.model import DATA

SECRET, OTHER_SECRET = ("whsec_" + base64.b64encode(bytes([n]) * 32).decode() for n in (1, 2))
# Every receiver's URL holds it, in its path and its query.
HUSH = "hush-hush"
_PAGE = (Path(__file__).parents[2] / "docs" / "event-types.md").read_text()
EXAMPLES = {
    kind: json.loads(text) for kind, text in re.findall(r"### `(\S+)`.*?```json\n(.*?)```", _PAGE, re.DOTALL)
}


class Receiver:
    """Answers `status`, or whatever `answer` does. It notes every request."""

    def __init__(self):
        self.status, self.answer, self.requests = 200, None, []
        self.released = asyncio.Event()

    @classmethod
    @asynccontextmanager
    async def started(cls):
        receiver = cls()
        runner = web.ServerRunner(web.Server(receiver._handle, access_log=None), shutdown_timeout=0.1)
        await runner.setup()
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        receiver.url = f"http://127.0.0.1:{runner.addresses[0][1]}/hooks/{HUSH}?key={HUSH}"
        try:
            yield receiver
        finally:
            receiver.released.set()
            await runner.cleanup()

    async def _handle(self, request):
        self.requests.append((dict(request.headers), await request.read()))
        if self.answer:
            return await self.answer(request)
        return web.Response(status=self.status, text=f"About {request.url}")

    async def hang(self, _):
        await self.released.wait()
        return web.Response()

    def events(self, secret=SECRET):
        return [Webhook(secret).verify(body, headers) for headers, body in self.requests]

    def ids(self):
        return [headers["webhook-id"] for headers, _ in self.requests]

    def texts(self):
        return [json.loads(body)["text"] for _, body in self.requests]


class Poller:
    def __init__(self, world, **fields):
        self.world, self.fields, self.token = world, fields, ""

    async def messages(self):
        found = []
        while True:
            page = await self.world.call("ListEvents", page_token=self.token, **self.fields)
            found += page.events
            self.token = page.next_page_token
            if not page.has_more:
                return found

    async def news(self, prefix=""):
        """The type and data of the events since the last call, of the types that start so."""
        events = [json.loads(message.body) for message in await self.messages()]
        for event in events:
            msgspec.convert(event["data"], DATA[event["type"]])
            assert event["data"].keys() == EXAMPLES[event["type"]].keys()
        return [(event["type"], event["data"]) for event in events if event["type"].startswith(prefix)]

    async def types(self, prefix=""):
        return [kind for kind, _ in await self.news(prefix)]

    async def shown(self, prefix, *names):
        return [(kind, *(data.get(name) for name in names)) for kind, data in await self.news(prefix)]


def grant(world, credits, key, user_id="user-1", **fields):
    return world.call(
        "GrantCredits", user_id=user_id, credits=credits, idempotency_key=key, reason="Goodwill", **fields
    )


async def open_findings(world, *subjects, kind="unknown_order", user_id="user-1"):
    """The quickest way to one event each."""
    await world.database.execute(
        """INSERT INTO findings (kind, subject, user_id, evidence, repair, first_seen_at, last_seen_at)
           SELECT $1, unnest($2::text[]), $3, '{}', '', $4, $4""",
        kind,
        subjects,
        user_id,
        world.clock.now(),
    )
