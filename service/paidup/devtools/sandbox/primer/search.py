"""`GET /payments`."""

import base64
import itertools
from collections import defaultdict
from datetime import UTC, datetime, timedelta
from typing import get_args

import msgspec

from paidup.devtools.sandbox.primer import views
from paidup.devtools.sandbox.primer.errors import invalid_request
from paidup.devtools.sandbox.primer.payments import Payments, Status
from paidup.devtools.sandbox.primer.times import EPOCH
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.table import END_OF_TIME, Position, Walk
from paidup.devtools.sandbox.wire import Json

MAX_PAGE_SIZE = 100
LIST_FILTERS = {"customer_id": "customerId", "status": "status", "currency_code": "currencyCode"}


def search(payments: Payments, switches: Switches, query: list[tuple[str, str]]) -> Json:
    """A cursor holds only a position, so a caller has to repeat its filters."""
    single = dict(query)
    equal_to = _wanted_values(query)
    limit = _integer(single, "limit", MAX_PAGE_SIZE)
    if not 1 <= limit <= MAX_PAGE_SIZE:
        raise invalid_request("limit", f"must be from 1 to {MAX_PAGE_SIZE}")
    least, most = _integer(single, "min_amount", 0), _integer(single, "max_amount", END_OF_TIME)
    walk = Walk(
        sort_field=switches.primer_list_date,
        descending=switches.primer_list_order == "newest_first",
        lowest=_microseconds(single, "from_date", 0),
        highest=_microseconds(single, "to_date", END_OF_TIME),
        after=_read_cursor(single.get("cursor")),
        equal_to=equal_to,
    )
    matches = (
        (position, payment)
        for position, payment in payments.table.walk(walk)
        if least <= payment["amount"] <= most
        and all(payment.get(name) in values for name, values in equal_to.items())
    )
    found = list(itertools.islice(matches, limit + 1))
    page: Json = {"data": [views.summary(payment) for _, payment in found[:limit]]}
    if len(found) > limit:
        page["nextCursor"] = base64.b64encode(msgspec.json.encode(found[limit - 1][0])).decode()
    elif switches.primer_last_cursor == "null":
        page["nextCursor"] = None
    return page


def _wanted_values(query: list[tuple[str, str]]) -> dict[str, set[str]]:
    wanted: defaultdict[str, set[str]] = defaultdict(set)
    for name, value in query:
        if name == "order_id":
            wanted["orderId"] = {value}
        elif name in LIST_FILTERS:
            wanted[LIST_FILTERS[name]].update(value.split(","))
    if not wanted.get("status", set()) <= set(get_args(Status)):
        raise invalid_request("status", "is not a payment status")
    return dict(wanted)


def _integer(query: dict[str, str], name: str, default: int) -> int:
    try:
        return int(query.get(name, default))
    except ValueError:
        raise invalid_request(name, "must be a whole number") from None


def _microseconds(query: dict[str, str], name: str, default: int) -> int:
    if name not in query:
        return default
    try:
        moment = datetime.fromisoformat(query[name])
    except ValueError:
        raise invalid_request(name, "must be an ISO 8601 time") from None
    return (moment.replace(tzinfo=moment.tzinfo or UTC) - EPOCH) // timedelta(microseconds=1)


def _read_cursor(cursor: str | None) -> Position | None:
    try:
        return msgspec.json.decode(base64.b64decode(cursor), type=Position) if cursor else None
    except (ValueError, msgspec.DecodeError):
        raise invalid_request("cursor", "is not a cursor that this account gave out") from None
