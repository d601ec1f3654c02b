"""Makes a wallet's lots match what each invoice line has earned. The caller holds its lock."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from datetime import datetime

import asyncpg

from paidup.infra.database import Sql
from paidup.wallet import repository
from paidup.wallet.model import Entry, EntryKind, Wallet
from paidup.wallet.repository import Memo

# What earns credits, and which part of it, such as an invoice's id and a line's key.
Source = tuple[str, str]


@dataclass(frozen=True)
class Earning:
    credits: int
    paid_amount: int = 0
    paid_currency: str | None = None
    expires_at: datetime | None = None
    payment_id: str | None = None
    why_granted: str = ""
    why_taken: str = "No longer earned"
    # Replaces both descriptions if the difference only corrects an earlier posting.
    correction: str = ""


async def settle(
    transaction: Sql,
    user_id: str,
    source_kind: str,
    source_ids: Collection[str],
    earnings: Mapping[Source, Earning],
    now: datetime,
) -> bool:
    """Make these sources' lots match their earnings. Returns whether any lot changed.

    A part that is missing from `earnings` earns nothing.
    """
    rows = await transaction.fetch(
        "SELECT * FROM lots WHERE source_id = ANY($1) AND source_kind = $2 AND user_id = $3",
        list(source_ids),
        source_kind,
        user_id,
    )
    held: dict[Source, asyncpg.Record] = {(row["source_id"], row["source_part"]): row for row in rows}
    changes: dict[int, tuple[int, Earning]] = {}
    for source in sorted(held.keys() | earnings.keys()):
        row = held.get(source)
        earning = earnings.get(source) or Earning(0, expires_at=held[source]["expires_at"])
        if row is None and earning.credits:
            paid = (earning.paid_amount, earning.paid_currency)
            lot_id = await repository.open_lot(
                transaction, user_id, (source_kind, *source), now, earning.expires_at, paid
            )
            changes[lot_id] = (earning.credits, earning)
        elif row is not None and (row["given"], row["expires_at"]) != (earning.credits, earning.expires_at):
            changes[row["id"]] = (earning.credits - row["given"], earning)
    if not changes:
        return False

    def act(wallet: Wallet) -> None:
        # Grants go first, so that replacing one invoice by another never passes through debt.
        for lot_id, (_, earning) in sorted(changes.items(), key=lambda change: change[1][0] < 0):
            lot = wallet.lots[lot_id]
            lot.expires_at = earning.expires_at
            wallet.settle(lot, earning.credits)
            if lot.expires_at and lot.expires_at > now:
                wallet.revive(lot)

    def memo_of(entry: Entry) -> Memo:
        difference, earning = changes[entry.lot_id or 0]
        restored = "what took them no longer stands" if difference > 0 else "they expire later now"
        words = {EntryKind.GRANT: earning.why_granted, EntryKind.CLAWBACK: earning.why_taken}
        return Memo(
            earning.correction or words.get(entry.kind, f"Given back: {restored}"), earning.payment_id
        )

    takes = any(difference < 0 for difference, _ in changes.values())
    await repository.change(transaction, user_id, changes, now, act, memo_of, takes=takes)
    return True


async def given_by_part(sql: Sql, source_kind: str, source_ids: Collection[str]) -> dict[str, dict[str, int]]:
    given: dict[str, dict[str, int]] = {}
    for source_id, part, credits in await sql.fetch(
        """SELECT source_id, source_part, given FROM lots
           WHERE source_id = ANY($1) AND source_kind = $2 AND given <> 0""",
        list(source_ids),
        source_kind,
    ):
        given.setdefault(source_id, {})[part] = credits
    return given
