"""The RPC for automatic top-up."""

import structlog

from paidup.api import fields
from paidup.api.service import Call, Service
from paidup.top_ups import service as top_ups
from paidup.v1 import billing_pb2 as api


async def set_auto_top_up(
    service: Service, request: api.SetAutoTopUpRequest, call: Call
) -> api.SetAutoTopUpResponse:
    user_id = fields.id_of("user_id", request.user_id)
    key = fields.optional_id("idempotency_key", request.idempotency_key)
    item_price_id = fields.optional_id("item_price_id", request.item_price_id)
    wanted = top_ups.Request(item_price_id, request.threshold, request.max_per_month)
    await service.limit_of(call).admit(user_id)
    with structlog.contextvars.bound_contextvars(user_id=user_id):
        await top_ups.set_auto_top_up(service.ctx, user_id, key, wanted)
    return api.SetAutoTopUpResponse(usage=await service.usage(user_id))
