"""Stores the cut-over, and decides whether an invoice was paid by then, and so granted by the old system.

The cut-over can be set to a past time, and a snapshot does not show removed payments. So until it is set,
paidup stores the intervals in which each invoice was paid.
"""

from dataclasses import replace
from datetime import datetime

import structlog

from paidup.infra.database import Sql
from paidup.infra.statements import Statement, only_value
from paidup.invoices import cursor, repository
from paidup.invoices.model import MirroredInvoice, PaidInterval

log = structlog.get_logger()


async def start_from(sql: Sql, *, hold: bool = False) -> datetime | None:
    return await reading_start(hold=hold).run(sql)


def reading_start(*, hold: bool = False) -> Statement[datetime | None]:
    """Return the cut-over, if it is set. `hold` keeps it unchanged until the transaction ends."""
    return Statement("SELECT start_from FROM poller" + " FOR SHARE" * hold, (), only_value)


async def is_moving_in(sql: Sql) -> bool:
    return bool(await sql.fetchval("SELECT is_moving_in FROM poller"))


async def finish_moving_in(transaction: Sql) -> None:
    await transaction.execute("UPDATE poller SET is_moving_in = false")


async def store(
    transaction: Sql, configured: datetime | None, now: datetime, *, has_old_system: bool = False
) -> datetime | None:
    """Returns the cut-over if this call has set it."""
    if start_from := await _store_start(transaction, configured, now):
        await repository.unfreeze_changed_since(transaction, start_from)
        if has_old_system:
            await _note_old_system(transaction)
    return start_from


async def _store_start(transaction: Sql, configured: datetime | None, now: datetime) -> datetime | None:
    """Store the cut-over and return it, unless an earlier start has stored one."""
    wanted = (configured or now).replace(microsecond=0)
    await cursor.begin(transaction, configured, now)
    # A new term, so that a read-only leader cannot move the cursors on again from where it was.
    outcome = await transaction.execute(
        """UPDATE poller
           SET start_from = $1, read_from = least(read_from, $1), term = term + 1,
               head_cursor = CASE WHEN $1 < read_from THEN $1 ELSE head_cursor END,
               trailing_cursor = CASE WHEN $1 < read_from THEN $1 ELSE trailing_cursor END
           WHERE start_from IS NULL""",
        wanted,
    )
    if configured and (stored := await start_from(transaction)) != wanted:
        log.warning("start_from_ignored", configured=wanted, stored=stored)
    return wanted if outcome == "UPDATE 1" else None


async def _note_old_system(transaction: Sql) -> None:
    await transaction.execute("UPDATE poller SET had_an_old_system = true, is_moving_in = true")


def before_cutover(mirrored: MirroredInvoice) -> MirroredInvoice:
    """Unfreeze the invoice, as nothing has been granted yet, and update its paid intervals."""
    return replace(mirrored, terms={}, paid_before_start=None, paid_intervals=_intervals(mirrored))


def with_intervals_judged(mirrored: MirroredInvoice, cutover: int) -> MirroredInvoice:
    """Set `paid_before_start` if a paid interval covers the cut-over, whatever has happened since."""
    if mirrored.paid_before_start is not None or not mirrored.paid_intervals:
        return mirrored
    # An open interval is left to `was_paid_before`.
    was_paid = any(it.until and it.since < cutover <= it.until for it in _intervals(mirrored))
    return replace(mirrored, paid_before_start=was_paid or None, paid_intervals=())


def was_paid_before(cutover: int, mirrored: MirroredInvoice) -> bool:
    """Whether the old system granted an invoice that is seen paid for the first time."""
    if mirrored.was_credited_earlier:
        return True
    is_ours = any(tender.completes for tender in mirrored.tenders)
    was_gone = mirrored.invoice.deleted and mirrored.invoice.changed_at < cutover and not mirrored.vanished
    return mirrored.became_paid_at < cutover and not (is_ours or was_gone)


def _intervals(mirrored: MirroredInvoice) -> tuple[PaidInterval, ...]:
    """Bring the invoice's intervals up to date with its snapshot."""
    invoice, intervals = mirrored.invoice, list(mirrored.paid_intervals)
    paid_since = mirrored.became_paid_at if invoice.is_paid else None
    if intervals and intervals[-1].until is None:
        if intervals[-1].since == paid_since:
            return mirrored.paid_intervals
        intervals[-1] = PaidInterval(intervals[-1].since, paid_since or invoice.changed_at)
    return (*intervals, PaidInterval(paid_since)) if paid_since else tuple(intervals)
