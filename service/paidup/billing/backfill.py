"""Copies Chargebee's lists into the mirror: for history, or where its events have expired.

It posts as any other route does, so what was paid before the cut-over is not granted again.
"""

from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import datetime

import structlog

from paidup.billing.service import Billing
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.store import Finding
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.infra.errors import ReadOnly, describe, printable
from paidup.invoices import mirror
from paidup.jobs import store as jobs
from paidup.jobs.store import Kind, Queue
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import END_OF_TIME, Chargebee
from paidup.providers.chargebee.records import CreditNote, Invoice, Item, ItemPrice, Resource, Subscription
from paidup.providers.errors import Unreadable
from paidup.providers.patience import patiently

log = structlog.get_logger()

BACKFILL = Kind("backfill", Queue.BACKGROUND)
# What an invoice needs comes before it, or each would be retrieved by itself.
LISTS: tuple[type[Resource], ...] = (Item, ItemPrice, Subscription, Invoice, CreditNote)
# Their wallets are locked together, and a spend may be waiting.
_ROWS_AT_ONCE = 20
_BUDGET_PATIENCE_SECONDS = 900
_EVENTS = "chargebee"


@dataclass
class Copied:
    # The rows that this run read, by list.
    counts: dict[str, int] = field(default_factory=dict)
    # What was left out, also by an interrupted run that this one carried on. All the rest was copied.
    problems: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class ListState:
    name: str
    mirrored: int
    # "waiting", "begun" or "copied".
    state: str


async def is_mirror_whole(sql: Sql) -> bool:
    """Whether every list has been copied, with nothing left out."""
    whole = await sql.fetchval(
        "SELECT count(*) FROM backfill WHERE finished_at IS NOT NULL AND left_out = '{}'"
    )
    return bool(whole == len(LISTS))


async def has_finished(sql: Sql) -> bool:
    return bool(await sql.fetchval("SELECT count(finished_at) FROM backfill") == len(LISTS))


async def schedule_unless_finished(sql: Sql, now: datetime) -> None:
    """An old invoice that paidup has never seen would be granted again if its payment were entered anew."""
    if not await has_finished(sql):
        await jobs.enqueue_if_absent(sql, BACKFILL, [_EVENTS], now)


async def stand_in_for_events(transaction: Sql, unread_since: datetime, now: datetime) -> None:
    await transaction.execute("DELETE FROM backfill")
    finding = Finding(FindingKind.EVENTS_EXPIRED, _EVENTS, evidence={"unread_since": unread_since})
    await findings.report(transaction, finding, now)
    await jobs.enqueue(transaction, BACKFILL, [_EVENTS], now)
    log.error("events_expired", unread_since=unread_since, remedy="copying Chargebee's lists instead")


class Backfill:
    def __init__(self, database: Database, chargebee: Chargebee, billing: Billing, clock: Clock) -> None:
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._clock = clock

    async def states(self) -> list[ListState]:
        rows = await self._database.fetch("SELECT collection, finished_at FROM backfill")
        states = {name: "copied" if finished_at else "begun" for name, finished_at in rows}
        return [
            ListState(
                kind.COLLECTION,
                await mirror.count(self._database, kind),
                states.get(kind.COLLECTION, "waiting"),
            )
            for kind in LISTS
        ]

    async def left_out(self) -> list[str]:
        rows = await self._database.fetch("SELECT unnest(left_out) FROM backfill ORDER BY collection")
        return [row[0] for row in rows]

    async def run(self, on_page: Callable[[str, int], None] = lambda *_: None) -> Copied:
        """Carries on where an interrupted run stopped. After a whole one, it starts again."""
        await self._database.execute(
            "DELETE FROM backfill WHERE (SELECT count(finished_at) FROM backfill) = $1", len(LISTS)
        )
        copied = Copied()
        with spending(Priority.BACKGROUND, _BUDGET_PATIENCE_SECONDS):
            for kind in LISTS:
                await self._copy(kind, copied, on_page)
        copied.problems = await self.left_out()
        if not copied.problems:
            await findings.clear(self._database, [_EVENTS], [FindingKind.EVENTS_EXPIRED], self._clock.now())
        return copied

    async def run_job(self, _: str) -> None:
        copied = await self.run()
        for problem in copied.problems:
            await jobs.dead_letter(self._database, BACKFILL, problem, problem, self._clock.now())
        log.info("backfilled", **copied.counts)

    async def _copy(self, kind: type[Resource], copied: Copied, on_page: Callable[[str, int], None]) -> None:
        name = kind.COLLECTION
        held = await self._database.fetchrow("SELECT * FROM backfill WHERE collection = $1", name)
        if held and held["finished_at"]:
            return
        # An offset does not last, and a filter on updated_at hides the old rows that have none.
        reached, left_out = (held["reached"], held["left_out"]) if held else (0, [])
        rest = {kind.ORDER: (reached, END_OF_TIME)} if reached else None
        async for page in self._chargebee.listed(kind, {}, between=rest, include_deleted=True):
            left_out += [describe(row) for row in page if isinstance(row, Unreadable)]
            rows = [row for row in page if not isinstance(row, Unreadable)]
            news = await mirror.news_among(self._database, rows)
            for at in range(0, len(news), _ROWS_AT_ONCE):
                await self._apply(news[at : at + _ROWS_AT_ONCE], left_out)
            if rows and isinstance(time := getattr(rows[-1], kind.ORDER), int):
                reached = time
            await self._save(name, reached, left_out, None)
            copied.counts[name] = copied.counts.get(name, 0) + len(page)
            on_page(name, copied.counts[name])
        await self._save(name, reached, left_out, self._clock.now())

    async def _apply(self, rows: list[Resource], left_out: list[str]) -> None:
        try:
            await patiently(lambda: self._billing.apply(hints=rows))
        except (Unreadable, ReadOnly) as error:
            if len(rows) == 1:
                left_out.append(f"{rows[0].NAME} {rows[0].id}: {describe(error)}")
            for row in rows if len(rows) > 1 else ():
                await self._apply([row], left_out)

    async def _save(self, name: str, reached: int, left_out: list[str], finished_at: datetime | None) -> None:
        once_each = list(dict.fromkeys(map(printable, left_out)))  # Carrying on rereads some rows.
        await self._database.execute(
            """INSERT INTO backfill (collection, reached, left_out, finished_at) VALUES ($1, $2, $3, $4)
               ON CONFLICT (collection) DO UPDATE SET reached = $2, left_out = $3, finished_at = $4""",
            *(name, reached, once_each, finished_at),
        )
