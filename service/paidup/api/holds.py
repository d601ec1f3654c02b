"""The RPCs for holds, and for usage by day."""

import re
from datetime import UTC, date, timedelta

from paidup.api import fields
from paidup.api.errors import InvalidArgument
from paidup.api.service import Call, Service
from paidup.v1 import billing_pb2 as api
from paidup.wallet import daily_usage, holds
from paidup.wallet.errors import NoSuchHold
from paidup.wallet.spending import Draw


async def hold_credits(service: Service, request: api.HoldCreditsRequest, _: Call) -> api.HoldCreditsResponse:
    if not 0 <= request.ttl_seconds <= holds.MAX_SECONDS:
        raise InvalidArgument(f"ttl_seconds must be from 1 to {holds.MAX_SECONDS}")
    wanted = Draw(
        fields.id_of("user_id", request.user_id),
        fields.credits(request.credits),
        fields.id_of("idempotency_key", request.idempotency_key),
        fields.text("description", request.description),
        feature=fields.feature(request.feature),
        hold_seconds=request.ttl_seconds or holds.DEFAULT_SECONDS,
    )
    receipt = await service.spending.hold(wanted)
    response = api.HoldCreditsResponse(hold_id=str(receipt.hold_id), balance=receipt.balance)
    response.expires_at.FromDatetime(receipt.expires_at)
    return response


async def capture_hold(service: Service, request: api.CaptureHoldRequest, _: Call) -> api.CaptureHoldResponse:
    user_id, credits = fields.id_of("user_id", request.user_id), fields.credits(request.credits)
    receipt = await service.spending.capture(user_id, _hold_number(request.hold_id), credits)
    return api.CaptureHoldResponse(balance=receipt.balance, entry_id=str(receipt.entry_id))


async def release_hold(service: Service, request: api.ReleaseHoldRequest, _: Call) -> api.ReleaseHoldResponse:
    user_id = fields.id_of("user_id", request.user_id)
    balance = await service.spending.release(user_id, _hold_number(request.hold_id))
    return api.ReleaseHoldResponse(balance=balance)


async def get_usage_history(
    service: Service, request: api.GetUsageHistoryRequest, _: Call
) -> api.GetUsageHistoryResponse:
    user_id, today = fields.id_of("user_id", request.user_id), service.ctx.clock.now().astimezone(UTC).date()
    last = _day("end_date", request.end_date) or today
    first = _day("start_date", request.start_date) or last - timedelta(daily_usage.DEFAULT_DAYS - 1)
    if first > last:
        raise InvalidArgument(f"start_date is after the last day, {last}")
    if (last - first).days >= daily_usage.MAX_DAYS:
        raise InvalidArgument(f"start_date to end_date is more than {daily_usage.MAX_DAYS} days")
    rows = await daily_usage.read(service.ctx.database, user_id, first, last)
    return api.GetUsageHistoryResponse(
        usage=[api.DailyUsage(date=str(it.day), feature=it.feature, credits=it.credits) for it in rows],
        start_date=str(first),
        end_date=str(last),
    )


def _hold_number(hold_id: str) -> int:
    return fields.entry_number(fields.id_of("hold_id", hold_id), NoSuchHold)


def _day(field: str, value: str) -> date | None:
    if not value:
        return None
    try:
        if re.fullmatch(r"2[0-9]{3}-[0-9]{2}-[0-9]{2}", value):
            return date.fromisoformat(value)
    except ValueError:
        pass
    raise InvalidArgument(f"{field} must be a date such as 2027-01-31, in the years 2000 to 2999")
