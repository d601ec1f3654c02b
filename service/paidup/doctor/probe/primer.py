"""Experiments at Primer. They need no card, and create nothing but client sessions."""

import asyncio
import uuid
from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import datetime, timedelta
from functools import partial
from urllib.parse import urlencode

import msgspec

from paidup.doctor.results import FAULT, NOTE, OK, Result
from paidup.infra.clock import as_utc
from paidup.providers.errors import KeyRefused, Rejected, Unreadable
from paidup.providers.primer.client import LineItem, NotCreated, PaymentType, Primer
from paidup.providers.primer.records import PaymentSummary, read_error, read_payment
from paidup.providers.transport import path_of
from paidup.providers.wire import decode

_UNKNOWN_ID = "paidup-probe-nothing"
_EMAIL = "probe@example.com"
_MARGIN = timedelta(seconds=2)
_UNSAFE = "The sweep and reconciliation could miss payments. Do not go live with this account."


class _Row(PaymentSummary, frozen=True, kw_only=True):
    # Unlike the service, the probe cannot do without the date.
    date: datetime
    date_updated: datetime | None = None


class _Page(msgspec.Struct, rename="camel"):
    data: list[_Row]
    next_cursor: str | msgspec.UnsetType | None = msgspec.UNSET


class _Session(msgspec.Struct):
    amount: int | None = None
    customer: dict[str, object] = {}
    order: dict[str, object] = {}


async def unknown_payment(primer: Primer) -> AsyncIterator[Result]:
    name, reply = "unknown payment", await primer.transport.send("GET", path_of("payments", _UNKNOWN_ID))
    saw = f"Primer answered {reply.status} {read_error(reply.body)[0]}".strip()
    try:
        async with asyncio.timeout(primer.transport.timeout_seconds):
            is_understood = await primer.payment(_UNKNOWN_ID) is None
    except (Rejected, Unreadable):
        is_understood = False
    if is_understood:
        yield Result(name, OK, saw, "paidup reads that as no such payment.")
    else:
        yield Result(name, FAULT, saw, "paidup would take a mistyped payment id for a failure.")


async def filters(primer: Primer) -> AsyncIterator[Result]:
    name, now = "payment filters", primer.transport.last_answered_at
    matching_nothing: dict[str, str | datetime] = {
        "order_id": _UNKNOWN_ID,
        "customer_id": _UNKNOWN_ID,
        "from_date": now + timedelta(days=2),
        "to_date": now.replace(year=2010, day=1),
    }
    problems = []
    for field, value in matching_nothing.items():
        try:
            if (await _search(primer, **{field: value})).data:
                problems.append(f"{field} is ignored")
        except Rejected as refusal:
            problems.append(f"{field}: {refusal}")
    if problems:
        yield Result(name, FAULT, "Not all are followed", _UNSAFE, tuple(problems))
    elif not (await _search(primer, limit=1)).data:
        yield _needs_payments(name, "a payment")
    else:
        yield Result(name, OK, "Order, customer and both dates are followed", "paidup uses all four.")


async def dates(primer: Primer) -> AsyncIterator[Result]:
    name, rows = "payment list's date", (await _search(primer)).data
    if not rows:
        yield _needs_payments(name, "a payment")
        return

    def changed_after(row: _Row) -> timedelta:
        return as_utc(row.date_updated or row.date) - as_utc(row.date)

    async def finds(around: datetime) -> bool:
        page = await _search(primer, from_date=around - _MARGIN, to_date=around + _MARGIN)
        return any(found.id == row.id for found in page.data)

    row = max(rows, key=changed_after)
    if not await finds(row.date):
        if row.date_updated and await finds(row.date_updated):
            advice = (
                "The sweep still finds every payment. A reconciliation of a past window lists those that "
                "last changed in it, so let its window run up to now."
            )
            yield Result(name, NOTE, "It filters on the last change, in UTC", advice)
        else:
            yield Result(name, FAULT, "A payment is not listed at its own time in UTC", _UNSAFE)
    elif changed_after(row) > _MARGIN:
        yield Result(name, OK, "It filters on creation, in UTC", "paidup assumes so.")
    else:
        advice = "To tell which, capture or refund a payment in Primer's sandbox, and probe again."
        yield Result(name, NOTE, "It filters on creation or the last change, in UTC", advice)


async def pagination(primer: Primer) -> AsyncIterator[Result]:
    name, both = "payment paging", (await _search(primer, limit=2)).data
    if len(both) < 2:
        yield _needs_payments(name, "two payments")
        return
    first = await _search(primer, limit=1)
    second = await _search(primer, limit=1, cursor=first.next_cursor) if first.next_cursor else None
    if second is None or not second.data or second.data[0].id in [row.id for row in first.data]:
        yield Result(name, FAULT, "The cursor does not lead to the next page", _UNSAFE)
        return
    order = "newest" if as_utc(both[0].date) >= as_utc(both[1].date) else "oldest"
    last = (await _search(primer, order_id=_UNKNOWN_ID)).next_cursor
    ending = "absent" if last is msgspec.UNSET else "null" if last is None else "present"
    saw = f"The cursor works, {order} first; on the last page it is {ending}"
    yield Result(name, OK, saw, "paidup takes any order, and stops at an empty page or cursor.")


async def payment_fields(primer: Primer) -> AsyncIterator[Result]:
    name, rows = "reading a payment", (await _search(primer, limit=1)).data
    if not rows:
        yield _needs_payments(name, "a payment")
        return
    try:
        payment = read_payment(await _read(primer, path_of("payments", rows[0].id)))
        payment.settled_refunds()
    except Unreadable as error:
        yield Result(name, FAULT, str(error), "Such a payment would become a dead letter.")
        return
    if payment.customer_id and payment.order_id:
        yield Result(name, OK, f"{payment.id} has every field that paidup needs")
    else:
        advice = "paidup needs an invoice's or a checkout's id as orderId, and the user id as customerId."
        yield Result(name, NOTE, f"{payment.id} has no orderId or no customerId", advice)


async def checkout_session(primer: Primer) -> AsyncIterator[Result]:
    name, items = (
        "a session's payer and items",
        [LineItem("a", "A plan", 900), LineItem("b", "An addon", 100)],
    )
    session = await primer.create_client_session(
        _UNKNOWN_ID, _UNKNOWN_ID, 1000, "USD", vault=True, email=_EMAIL, country="DE", items=items
    )
    held = decode(
        await _read(primer, f"/client-session?{urlencode({'clientToken': session.client_token})}"),
        _Session,
        "Primer's client session",
    )
    kept = {
        "the amount": held.amount == 1000,
        "the e-mail": held.customer.get("emailAddress") == _EMAIL,
        "the country": held.order.get("countryCode") == "DE",
        "the items": bool(held.order.get("lineItems")),
    }
    if lost := [what for what, is_kept in kept.items() if not is_kept]:
        advice = "3-D Secure, Apple Pay, Google Pay and Klarna may fail."
        yield Result(name, FAULT, f"It does not hold {' or '.join(lost)}", advice)
    else:
        yield Result(name, OK, "It holds the e-mail, the country and the items")
    if await primer.close_client_session(session.client_token):
        yield Result("closing a session", OK, "Its amount and items are cleared")
    else:
        advice = (
            "An abandoned checkout would hold up a renewal for 24 hours, and a paid one could be paid again."
        )
        yield Result("closing a session", FAULT, "It keeps its amount or its items", advice)


async def card_session(primer: Primer) -> AsyncIterator[Result]:
    name = "a session to add a card in"
    try:
        await primer.create_card_session(_UNKNOWN_ID)
    except Rejected as refusal:
        yield Result(name, FAULT, f"Refused: {refusal}", "Users could save a card only by paying with it.")
    else:
        yield Result(name, OK, "It needs no order or amount")


async def unknown_card(primer: Primer) -> AsyncIterator[Result]:
    """Every call names a token that does not exist, so nothing is changed or charged."""
    name, problems = "an unknown card", []
    changes: dict[str, Callable[[str], Awaitable[object]]] = {
        "saving": partial(primer.save_method, _UNKNOWN_ID),
        "choosing": primer.make_default,
        "deleting": primer.delete_method,
    }
    for what, change in changes.items():
        try:
            if await change(_UNKNOWN_ID):
                problems.append(f"{what} it is accepted")
        except (Rejected, KeyRefused) as refusal:
            problems.append(f"{what} it: {refusal}")
    for payment_type in PaymentType:
        key = f"paidup-probe-{uuid.uuid4()}"
        try:
            answer: object = await primer.charge(
                _UNKNOWN_ID, _UNKNOWN_ID, 1000, "USD", _UNKNOWN_ID, key, payment_type
            )
        except Rejected as refusal:
            answer = refusal
        if answer != NotCreated("InvalidPaymentInstrumentToken"):
            problems.append(f"charging it as {payment_type}: {answer}")
    if problems:
        advice = "Check the key's scopes. A charge of a deleted card could stay unknown."
        yield Result(name, FAULT, "Not every call says that the token is invalid", advice, tuple(problems))
    else:
        yield Result(name, OK, "Saving, choosing, deleting and each type of charge call its token invalid")


async def _read(primer: Primer, target: str) -> bytes:
    reply = await primer.transport.send("GET", target)
    if failure := primer.transport.failure_of(reply):
        raise failure
    return reply.body


async def _search(primer: Primer, **query: str | int | datetime) -> _Page:
    formatted = {
        name: f"{as_utc(value):%Y-%m-%dT%H:%M:%SZ}" if isinstance(value, datetime) else value
        for name, value in query.items()
    }
    return decode(await _read(primer, f"/payments?{urlencode(formatted)}"), _Page, "Primer's payment list")


def _needs_payments(name: str, what: str) -> Result:
    return Result(name, NOTE, "Not tried", f"Make {what} in Primer's sandbox, and probe again.")
