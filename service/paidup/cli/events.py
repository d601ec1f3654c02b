"""`paidup events`."""

import asyncio
import sys
from collections.abc import Awaitable, Callable, Sequence
from datetime import datetime
from typing import Annotated

import msgspec
import typer

from paidup.admin import events as event_admin
from paidup.admin.events import Change
from paidup.cli.exits import ALL_WELL, LEFT_TO_LOOK_AT, plain_errors
from paidup.cli.options import (
    PAGE_SIZE,
    Apply,
    Before,
    Json,
    Limit,
    OperatorName,
    User,
    Why,
    checked_id,
    id_or_none,
    operator_of,
    refuse_options_before_the_command,
)
from paidup.cli.output import moment, say, table
from paidup.cli.runner import load_settings, print_json, run, until_signalled, with_database
from paidup.events import deliveries, feed, receivers
from paidup.events.deliveries import Delivery, DeliveryState
from paidup.events.model import Event, EventType
from paidup.events.receivers import Receiver
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.database import Database, DatabaseUnavailable
from paidup.infra.errors import ReadOnly, describe
from paidup.infra.settings import DatabaseSettings, EventSettings

MAX_RESENT_AT_ONCE = 1000
_TAIL_EVERY_SECONDS = 0.5

events = typer.Typer()
Kind = Annotated[EventType | None, typer.Option("--type", metavar="TYPE", help="Only events of this type.")]
OneReceiver = Annotated[
    str | None,
    typer.Option("--receiver", metavar="NAME", help="Only this receiver, as `deliveries` names it."),
]


@events.callback(invoke_without_command=True)
@events.command("list")
def list_events(
    context: typer.Context,
    kind: Kind = None,
    user: User = None,
    limit: Limit = PAGE_SIZE,
    before: Before = None,
    as_json: Json = False,
) -> None:
    """List the latest events."""
    if context.invoked_subcommand:
        return refuse_options_before_the_command(context)
    user_id = id_or_none(user)

    async def read(database: Database, _: object) -> list[Event]:
        await feed.publish(database, Clock().now())
        return await feed.latest(database, limit, kind=kind, user_id=user_id, before=before)

    found = with_database(read)
    if as_json:
        print_json({"events": [_document(event) for event in found]})
    else:
        header = ("NUMBER", "TIME (UTC)", "ID", "TYPE", "DATA")
        say(table([header, *map(_cells, found)]) if found else ["No events."])


@events.command()
def tail(
    kind: Kind = None,
    user: User = None,
    last: Annotated[int, typer.Option(min=0, max=10_000, help="Begin with this many past events.")] = 10,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print events as they happen, until it is interrupted."""
    user_id = id_or_none(user)

    def show(found: Sequence[Event]) -> None:
        for event in found:
            if as_json:
                print(msgspec.json.encode(_document(event)).decode())
            else:
                say(["  ".join(_cells(event))])
        sys.stdout.flush()

    async def follow(database: Database) -> None:
        token = await feed.token_at_head(database, Clock().now(), user_id)
        after = feed.Token.read(token, user_id).position + 1
        show((await feed.latest(database, last, kind=kind, user_id=user_id, before=after))[::-1])
        while True:
            try:
                page = await feed.read_page(database, token, 0, Clock().now(), user_id)
            except DatabaseUnavailable as error:
                print(f"paidup: {describe(error)}; trying again", file=sys.stderr)
                await asyncio.sleep(10 * _TAIL_EVERY_SECONDS)
                continue
            show([event for event in page.events if kind in (None, event.type)])
            token = page.next_token
            await asyncio.sleep(0 if page.has_more else _TAIL_EVERY_SECONDS)

    with_database(lambda database, _: until_signalled(follow(database)))


@events.command("deliveries")
def list_deliveries(
    state: Annotated[
        DeliveryState | None, typer.Option(metavar="STATE", help=f"One of {', '.join(DeliveryState)}.")
    ] = None,
    receiver: OneReceiver = None,
    event: Annotated[str | None, typer.Option(metavar="ID", help="Only this event's.")] = None,
    user: User = None,
    limit: Limit = PAGE_SIZE,
    before: Before = None,
    as_json: Json = False,
) -> None:
    """List the receivers and the latest deliveries. Exit status 1 if one is failing or has dead letters."""
    name, event_id, user_id = id_or_none(receiver), id_or_none(event), id_or_none(user)

    async def read(database: Database, _: object) -> tuple[list[Receiver], list[Delivery]]:
        return await receivers.states(database), await deliveries.latest(
            database, limit, state=state, receiver=name, user_id=user_id, event_id=event_id, before=before
        )

    known, found = with_database(read)
    if as_json:
        print_json({"receivers": known, "deliveries": found})
    else:
        say([*_receiver_lines(known), "", *_delivery_lines(found)])
    raise typer.Exit(LEFT_TO_LOOK_AT if any(it.failing_since or it.dead for it in known) else ALL_WELL)


@events.command()
def resend(
    ids: Annotated[list[str] | None, typer.Argument(metavar="[EVENT]...", help="The events' ids.")] = None,
    dead: Annotated[bool, typer.Option("--dead", help="Requeue the dead letters, in place of ids.")] = False,
    receiver: OneReceiver = None,
    to: Annotated[
        str | None, typer.Option(metavar="NAME", help="With --dead: send all that --receiver lacks here.")
    ] = None,
    reason: Why = "",
    operator: OperatorName = None,
    apply: Apply = False,
    as_json: Json = False,
) -> None:
    """Deliver events again, under the same ids."""
    if bool(ids) == dead or (to and not dead):
        raise typer.BadParameter("give either events' ids, or --dead; --to goes with --dead")
    if len(ids or ()) > MAX_RESENT_AT_ONCE:
        raise typer.BadParameter(f"give at most {MAX_RESENT_AT_ONCE:,} ids")
    event_ids, name, target = [checked_id(it) for it in ids or ()], id_or_none(receiver), id_or_none(to)

    def act(database: Database, by: Operator | None, now: datetime) -> Awaitable[list[Change]]:
        if dead:
            return event_admin.requeue(database, name, target, by, now)
        return event_admin.resend(database, event_ids, name, by, now)

    _change(act, "to send", operator_of(operator, reason) if apply else None, as_json)


@events.command()
def discard(
    receiver: Annotated[str, typer.Argument(help="The receiver's name, as `deliveries` shows it.")],
    reason: Why = "",
    operator: OperatorName = None,
    apply: Apply = False,
    as_json: Json = False,
) -> None:
    """Give up on a receiver's dead letters."""
    name, by = checked_id(receiver), operator_of(operator, reason) if apply else None
    _change(lambda database, by, now: event_admin.discard(database, name, by, now), "to discard", by, as_json)


@events.command("test")
def send_test(as_json: Json = False) -> None:
    """Send a signed `test.ping` to each receiver, and a message to the chat. Exit status 1 if one fails."""
    with plain_errors():
        trials = run(event_admin.send_tests(load_settings(EventSettings), Clock().now()))
    if as_json:
        print_json({"tests": trials})
    else:
        say(f"{it.name}: {f'FAILED: {it.error}' if it.error else 'accepted'}" for it in trials)
    raise typer.Exit(LEFT_TO_LOOK_AT if any(it.error for it in trials) else ALL_WELL)


def _change(
    act: Callable[[Database, Operator | None, datetime], Awaitable[list[Change]]],
    what: str,
    by: Operator | None,
    as_json: bool,
) -> None:
    async def change(database: Database, settings: DatabaseSettings) -> list[Change]:
        if by and settings.read_only:
            raise ReadOnly
        return await act(database, by, Clock().now())

    changes = with_database(change)
    if as_json:
        print_json({"applied": by is not None, "receivers": changes})
    else:
        say(f"{it.receiver}: {it.events:,} event{'s' * (it.events != 1)} {what}" for it in changes)
        print("Done." if by else "Nothing was changed. To do it, add --apply and --reason.")
    raise typer.Exit(LEFT_TO_LOOK_AT if not by and any(it.events for it in changes) else ALL_WELL)


def _document(event: Event) -> dict[str, object]:
    return {"number": event.position, "id": event.id, **msgspec.json.decode(event.body)}


def _cells(event: Event) -> tuple[str, ...]:
    data = msgspec.json.encode(msgspec.json.decode(event.data)).decode()
    return str(event.position), moment(event.created_at), event.id, event.type, data


def _receiver_lines(known: Sequence[Receiver]) -> list[str]:
    header = ("RECEIVER", "STATE", "WAITING", "DEAD", "LAST DELIVERY (UTC)", "ERROR")
    rows = [
        (it.name, it.state, f"{it.waiting:,}", f"{it.dead:,}", _time(it.delivered_at), it.last_error or "")
        for it in known
    ]
    return table([header, *rows]) if rows else ["No receivers: no replica has PAIDUP_EVENT_URLS."]


def _delivery_lines(found: Sequence[Delivery]) -> list[str]:
    header = ("NUMBER", "EVENT", "TYPE", "RECEIVER", "STATE", "ATTEMPTS", "NEXT (UTC)", "LAST ERROR")
    rows = [
        (
            str(it.id),
            it.event_id,
            it.type,
            it.receiver,
            it.state,
            str(it.attempts),
            _time(it.next_at),
            it.last_error or "",
        )
        for it in found
    ]
    return table([header, *rows]) if rows else ["No deliveries."]


def _time(at: datetime | None) -> str:
    return moment(at) if at else ""
