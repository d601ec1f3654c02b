"""Says what became of each lot's credits, in figures that add up to what it was given."""

from collections import Counter
from collections.abc import Collection, Iterable
from dataclasses import astuple, dataclass
from datetime import datetime

import asyncpg
import msgspec

from paidup.infra.database import Sql
from paidup.invoices.credits import SOURCE_KIND
from paidup.wallet import adjustments, holds
from paidup.wallet.model import SPENDING_ORDER_SQL, ClawbackDraw

MAX_LOTS = 100
# A lot's first grant is as old as the lot. What that entry did not put in the lot paid off a debt.
_COLUMNS = """lots.*, (
    SELECT coalesce(sum(credits - (SELECT coalesce(sum(moved), 0) FROM unnest(moved_credits) AS moved)), 0)
    FROM ledger_entries AS entry
    WHERE (entry.user_id, entry.created_at) = (lots.user_id, lots.created_at)
      AND lot_id = lots.id AND kind = 'grant')::bigint AS paid_debt"""
_SPENDABLE = "FROM lots WHERE user_id = $1 AND has_credits AND coalesce(expires_at > $2, true)"


@dataclass(frozen=True)
class CreditUsage:
    """Always: granted = spent + held + expired + taken_back + covered + removed + left."""

    granted: int = 0
    spent: int = 0
    held: int = 0
    expired: int = 0
    taken_back: int = 0
    # Paid off a debt, or made up for another lot's credits that were taken back after being spent.
    covered: int = 0
    left: int = 0
    # Taken back after they had gone, so from other lots or as debt. Not a part of the sum.
    owed: int = 0
    # By an adjustment.
    removed: int = 0

    def __add__(self, other: "CreditUsage") -> "CreditUsage":
        return CreditUsage(*map(sum, zip(astuple(self), astuple(other), strict=True)))

    @property
    def clawed_back(self) -> int:
        """What the balance lost."""
        return self.taken_back + self.owed

    @property
    def uses(self) -> list[tuple[int, str]]:
        """Where the credits went that were neither taken back nor left."""
        parts = (
            (self.covered, "paid off a debt"),
            (self.spent, "spent"),
            (self.held, "on hold"),
            (self.expired, "expired"),
            (self.removed, "removed by support"),
        )
        return [(credits, what) for credits, what in parts if credits]

    @property
    def words(self) -> str:
        since = [*self.uses, *([(self.taken_back, "taken back")] if self.taken_back else [])]
        if not since:
            text = f"{self.granted:,} credits were granted, and all are still there."
        else:
            parts = ", ".join(f"{credits:,} {what}" for credits, what in since)
            text = f"{self.granted:,} credits were granted. Since then: {parts}; {self.left:,} left."
        if self.owed:
            text += f" {self.owed:,} that had already gone were taken from other credits, or became a debt."
        return text


@dataclass(frozen=True)
class ListedLot:
    source_kind: str
    source_id: str
    created_at: datetime
    expires_at: datetime | None
    usage: CreditUsage


@dataclass(frozen=True)
class SpendableLots:
    # In the order in which they will be spent.
    lots: list[ListedLot]
    # The lots beyond `MAX_LOTS`, and what is left in them.
    not_listed: int
    credits_not_listed: int


async def spendable(sql: Sql, user_id: str, now: datetime) -> SpendableLots:
    rows = await sql.fetch(
        f"""SELECT {_COLUMNS} FROM (
                SELECT *, count(*) OVER () AS lots_in_all, sum(remaining) OVER ()::bigint AS left_in_all
                {_SPENDABLE} ORDER BY {SPENDING_ORDER_SQL} LIMIT $3) AS lots
            ORDER BY {SPENDING_ORDER_SQL}""",
        user_id,
        now,
        MAX_LOTS,
    )
    if not rows:
        return SpendableLots([], 0, 0)
    listed = sum(row["remaining"] for row in rows)
    return SpendableLots(
        await _listed(sql, rows, now), rows[0]["lots_in_all"] - len(rows), rows[0]["left_in_all"] - listed
    )


async def of_invoices(sql: Sql, invoice_ids: Collection[str], now: datetime) -> dict[int, ListedLot]:
    """Return the invoices' lots by their ids, also those with nothing left."""
    rows = await sql.fetch(
        f"SELECT {_COLUMNS} FROM lots WHERE source_id = ANY($1) AND source_kind = $2",
        list(invoice_ids),
        SOURCE_KIND,
    )
    return dict(zip((row["id"] for row in rows), await _listed(sql, rows, now), strict=True))


def usage_by_source(lots: Iterable[ListedLot]) -> dict[str, CreditUsage]:
    totals: dict[str, CreditUsage] = {}
    for lot in lots:
        totals[lot.source_id] = totals.get(lot.source_id, CreditUsage()) + lot.usage
    return totals


async def _listed(sql: Sql, rows: list[asyncpg.Record], now: datetime) -> list[ListedLot]:
    held: Counter[int] = Counter()
    lent: Counter[int] = Counter()
    removed: Counter[int] = Counter()
    paid_debt = Counter({row["id"]: row["paid_debt"] for row in rows})
    paid_for_others: Counter[int] = Counter()
    for user_id in {row["user_id"] for row in rows}:
        for hold in await holds.open_of(sql, user_id):
            held.update(hold.drawn)
        if payers := [row for row in rows if row["user_id"] == user_id and row["paid_debt"]]:
            paid_debt -= await _restored_by_others(sql, user_id, min(row["created_at"] for row in payers))
        borrowers = "SELECT id, takings, source_kind FROM lots WHERE user_id = $1 AND takings <> '[]'"
        for borrower in await sql.fetch(borrowers, user_id):
            taken = removed if borrower["source_kind"] == adjustments.SOURCE_KIND else lent
            for draw in _draws(borrower):
                if draw.lot_id not in (None, borrower["id"]):
                    taken[draw.lot_id or 0] += draw.credits
                elif draw.paid_by:
                    paid_for_others[draw.paid_by] += draw.credits
    lent += paid_debt | paid_for_others  # They overlap, so the larger counts.
    return [
        ListedLot(
            row["source_kind"],
            row["source_id"],
            row["created_at"],
            row["expires_at"],
            _usage_of(row, held[row["id"]], lent[row["id"]], removed[row["id"]], now),
        )
        for row in rows
    ]


async def _restored_by_others(sql: Sql, user_id: str, since: datetime) -> Counter[int]:
    """Return what each lot got back when other lots' clawbacks were undone."""
    rows = await sql.fetch(
        """SELECT moved.id, sum(moved.credits)::bigint
           FROM ledger_entries, unnest(moved_lot_ids, moved_credits) AS moved (id, credits)
           WHERE user_id = $1 AND created_at >= $2 AND kind = 'restore' AND moved.id <> lot_id
             AND moved.credits > 0 GROUP BY 1""",
        user_id,
        since,
    )
    return Counter({row[0]: row[1] for row in rows})


def _usage_of(lot: asyncpg.Record, held: int, lent: int, removed: int, now: datetime) -> CreditUsage:
    draws = _draws(lot)
    granted = lot["given"] + sum(draw.credits for draw in draws)
    # An expiry can be due and not yet posted.
    left = 0 if lot["expires_at"] and lot["expires_at"] <= now else lot["remaining"]
    expired = lot["expired"] + lot["remaining"] - left + sum(draw.credits for draw in draws if draw.expired)
    taken_back = sum(draw.credits for draw in draws if draw.lot_id == lot["id"])
    owed = sum(draw.credits for draw in draws if not draw.expired) - taken_back
    # Credits can come back to a lot that never gave them, as when a spend made in debt is reversed.
    granted = max(granted, left + held + expired + taken_back)
    gone = granted - left - held - expired - taken_back
    removed = min(gone, removed)
    gone -= removed
    covered = min(gone, lent)
    return CreditUsage(granted, gone - covered, held, expired, taken_back, covered, left, owed, removed)


def _draws(lot: asyncpg.Record) -> list[ClawbackDraw]:
    return msgspec.json.decode(lot["takings"], type=list[ClawbackDraw])
