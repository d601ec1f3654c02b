"""The RPC that lists events."""

import msgspec

from paidup.api import fields
from paidup.api.service import Call, Service
from paidup.events import feed
from paidup.events.model import Event
from paidup.v1 import billing_pb2 as api


async def list_events(service: Service, request: api.ListEventsRequest, _: Call) -> api.ListEventsResponse:
    user_id, ctx = fields.optional_id("user_id", request.user_id), service.ctx
    size = fields.page_size(request.page_size)
    page = await feed.read_page(ctx.database, request.page_token, size, ctx.clock.now(), user_id)
    return api.ListEventsResponse(
        events=map(_of_event, page.events), next_page_token=page.next_token, has_more=page.has_more
    )


def _of_event(event: Event) -> api.Event:
    message = api.Event(id=event.id, type=event.type, user_id=event.user_id or "", body=event.body.decode())
    message.timestamp.FromDatetime(event.created_at)
    message.data.update(msgspec.json.decode(event.data))
    return message
