"""The findings table. It holds one row for each subject and kind, however often the problem is seen."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum
from typing import Any

import asyncpg
import msgspec
import structlog

from paidup.findings.kinds import REPAIRS, FindingKind
from paidup.infra.database import Sql, to_json
from paidup.infra.limits import MAX_NUMBER
from paidup.infra.statements import Statement

log = structlog.get_logger()

_STAYS_DISMISSED = "findings.state = 'dismissed' AND findings.amount IS NOT DISTINCT FROM excluded.amount"
# After a rollback, the table can hold a later release's kinds. Only `StoredFinding` reads those.
_KNOWN_KINDS = list(FindingKind)


@dataclass(frozen=True)
class Finding:
    kind: FindingKind
    subject: str
    user_id: str | None = None
    invoice_id: str | None = None
    payment_id: str | None = None
    amount: int | None = None
    currency: str | None = None
    evidence: Mapping[str, object] = field(default_factory=dict)
    # Stored as if an operator had dismissed it.
    is_dismissed: bool = False

    @property
    def repair(self) -> str:
        return REPAIRS[self.kind]


class FindingState(StrEnum):
    OPEN = "open"
    # Closed by paidup, because the problem has gone.
    GONE = "gone"
    RESOLVED = "resolved"
    DISMISSED = "dismissed"


# How the audit log names the closing of a finding.
AUDIT_ACTIONS = {FindingState.RESOLVED: "resolve_finding", FindingState.DISMISSED: "dismiss_finding"}


@dataclass(frozen=True)
class StoredFinding:
    number: int
    # Plain text, since a newer replica may know more kinds than this command does.
    kind: str
    state: FindingState
    subject: str
    user_id: str | None
    invoice_id: str | None
    payment_id: str | None
    amount: int | None
    currency: str | None
    evidence: dict[str, Any]
    repair: str
    first_seen_at: datetime
    last_seen_at: datetime
    closed_at: datetime | None


@dataclass(frozen=True)
class Filter:
    kind: str | None = None
    user_id: str | None = None
    state: FindingState | None = None


@dataclass(frozen=True)
class FindingsPage:
    findings: list[StoredFinding]
    # Both count everything that matches the filter, on any page.
    total: int
    open: int
    # The `before` of the next page, if there is one.
    next_before: int | None


# For the code that detects problems


async def report(sql: Sql, finding: Finding, now: datetime) -> None:
    """Open or update a finding. A dismissed one stays dismissed unless its amount has changed."""
    first_seen_at = await sql.fetchval(
        f"""INSERT INTO findings (kind, subject, user_id, invoice_id, payment_id, amount, currency, evidence,
                                 repair, first_seen_at, last_seen_at, state, closed_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $10, $11, $12)
           ON CONFLICT (subject, kind) DO UPDATE
           SET amount = excluded.amount, evidence = excluded.evidence, last_seen_at = excluded.last_seen_at,
               user_id = excluded.user_id, invoice_id = excluded.invoice_id, repair = excluded.repair,
               state = CASE WHEN {_STAYS_DISMISSED} THEN 'dismissed' ELSE excluded.state END,
               closed_at = CASE WHEN {_STAYS_DISMISSED} THEN findings.closed_at ELSE excluded.closed_at END
           RETURNING first_seen_at""",
        finding.kind,
        finding.subject,
        finding.user_id,
        finding.invoice_id,
        finding.payment_id,
        finding.amount,
        finding.currency,
        to_json(finding.evidence),
        finding.repair,
        now,
        FindingState.DISMISSED if finding.is_dismissed else FindingState.OPEN,
        now if finding.is_dismissed else None,
    )
    if first_seen_at == now and not finding.is_dismissed:
        log.warning("finding", kind=finding.kind, subject=finding.subject, user_id=finding.user_id)


async def clear(sql: Sql, subjects: Collection[str], kinds: Collection[FindingKind], now: datetime) -> None:
    if subjects:
        await clearing(subjects, kinds, now).run(sql)


def clearing(subjects: Collection[str], kinds: Collection[FindingKind], now: datetime) -> Statement[int]:
    """Close the findings whose problem has gone."""
    return Statement(
        """UPDATE findings SET state = 'gone', closed_at = $3
           WHERE subject = ANY($1) AND kind = ANY($2) AND state IN ('open', 'dismissed') RETURNING true""",
        (list(subjects), list(kinds), now),
        len,
    )


async def report_or_clear(sql: Sql, finding: Finding, holds: object, now: datetime) -> None:
    if holds:
        await report(sql, finding, now)
    else:
        await clear(sql, [finding.subject], [finding.kind], now)


async def open_for_user(sql: Sql, user_id: str) -> list[Finding]:
    rows = await sql.fetch(
        "SELECT * FROM findings WHERE user_id = $1 AND state = 'open' AND kind = ANY($2) ORDER BY id",
        user_id,
        _KNOWN_KINDS,
    )
    return [_finding_of(row) for row in rows]


async def unresolved(sql: Sql, subjects: Collection[str]) -> list[tuple[Finding, bool]]:
    """Return the open and dismissed findings, each with whether it is dismissed."""
    rows = await sql.fetch(
        """SELECT * FROM findings
           WHERE subject = ANY($1) AND state IN ('open', 'dismissed') AND kind = ANY($2) ORDER BY id""",
        list(subjects),
        _KNOWN_KINDS,
    )
    return [(_finding_of(row), row["state"] == "dismissed") for row in rows]


async def unresolved_of_kind(sql: Sql, kind: FindingKind, user_id: str | None) -> list[tuple[Finding, bool]]:
    rows = await sql.fetch(
        """SELECT * FROM findings
           WHERE state IN ('open', 'dismissed') AND kind = $1 AND user_id = coalesce($2, user_id)""",
        kind,
        user_id,
    )
    return [(_finding_of(row), row["state"] == "dismissed") for row in rows]


async def subjects_ever(sql: Sql, kind: FindingKind) -> set[str]:
    """Return the subjects of this kind's findings, closed ones too."""
    return {row[0] for row in await sql.fetch("SELECT subject FROM findings WHERE kind = $1", kind)}


async def invoices_with(sql: Sql, kinds: Collection[FindingKind], user_id: str | None) -> list[str]:
    rows = await sql.fetch(
        """SELECT DISTINCT invoice_id FROM findings
           WHERE state = 'open' AND kind = ANY($1) AND user_id = coalesce($2, user_id)""",
        list(kinds),
        user_id,
    )
    return [row["invoice_id"] for row in rows]


async def open_subjects(sql: Sql, kind: FindingKind, seen_since: datetime | None = None) -> set[str]:
    rows = await sql.fetch(
        """SELECT subject FROM findings
           WHERE state = 'open' AND kind = $1 AND last_seen_at >= coalesce($2, last_seen_at)""",
        kind,
        seen_since,
    )
    return {row["subject"] for row in rows}


# For operators


async def get(sql: Sql, number: int) -> StoredFinding | None:
    row = await sql.fetchrow("SELECT * FROM findings WHERE id = $1", number)
    return None if row is None else _stored_finding_of(row)


async def page(sql: Sql, wanted: Filter, limit: int, before: int | None = None) -> FindingsPage:
    """Newest first."""
    columns = {"kind": wanted.kind, "user_id": wanted.user_id, "state": wanted.state}
    given = {name: value for name, value in columns.items() if value is not None}
    matching = "FROM findings WHERE true" + "".join(
        f" AND {name} = ${at}" for at, name in enumerate(given, 1)
    )
    rows = await sql.fetch(
        f"SELECT * {matching} AND id < ${len(given) + 1} ORDER BY id DESC LIMIT ${len(given) + 2}",
        *given.values(),
        before or MAX_NUMBER,
        limit + 1,
    )
    [(total, still_open)] = await sql.fetch(
        f"SELECT count(*), count(*) FILTER (WHERE state = 'open') {matching}", *given.values()
    )
    found = [_stored_finding_of(row) for row in rows[:limit]]
    return FindingsPage(found, total, still_open, found[-1].number if len(rows) > limit else None)


async def about(
    sql: Sql, subjects: Collection[str], user_id: str | None = None, invoice_ids: Collection[str] = ()
) -> list[StoredFinding]:
    """In any state, oldest first."""
    rows = await sql.fetch(
        "SELECT * FROM findings WHERE subject = ANY($1) OR user_id = $2 OR invoice_id = ANY($3) ORDER BY id",
        list(subjects),
        user_id,
        list(invoice_ids),
    )
    return [_stored_finding_of(row) for row in rows]


async def lock(transaction: Sql, numbers: Collection[int]) -> list[StoredFinding]:
    rows = await transaction.fetch(
        "SELECT * FROM findings WHERE id = ANY($1) ORDER BY id FOR UPDATE", list(numbers)
    )
    return [_stored_finding_of(row) for row in rows]


async def close(transaction: Sql, number: int, state: FindingState, now: datetime) -> None:
    """The caller holds the row's lock."""
    await transaction.execute(
        "UPDATE findings SET state = $2, closed_at = $3 WHERE id = $1", number, state, now
    )


async def reopen(sql: Sql, number: int, now: datetime) -> None:
    await sql.execute(
        """UPDATE findings SET state = 'open', closed_at = NULL, last_seen_at = $2
           WHERE id = $1 AND state = 'resolved'""",
        number,
        now,
    )


def _finding_of(row: asyncpg.Record) -> Finding:
    return msgspec.convert({**row, "evidence": msgspec.json.decode(row["evidence"])}, Finding)


def _stored_finding_of(row: asyncpg.Record) -> StoredFinding:
    fields = {**row, "number": row["id"], "evidence": msgspec.json.decode(row["evidence"])}
    return msgspec.convert(fields, StoredFinding)
