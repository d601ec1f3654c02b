"""Closes a wallet, and reopens it from its own ledger. The caller holds its lock."""

from collections import Counter
from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime

import asyncpg

from paidup.infra.database import Sql
from paidup.wallet import holds, repository, transfers
from paidup.wallet.model import ClawbackDraw, EntryKind, Lot, Wallet
from paidup.wallet.repository import Memo


@dataclass(frozen=True)
class Loss:
    """What closures have forfeited and forgiven since the last reopening."""

    # By lot.
    forfeited: dict[int, int]
    forgiven: int

    @property
    def credits(self) -> int:
        return sum(self.forfeited.values())


async def close(
    transaction: Sql, user_id: str, why: str, now: datetime, but_lot_ids: Collection[int] = ()
) -> None:
    await holds.close_all(transaction, user_id, now)
    kept = await _debt_paid_by(transaction, user_id, but_lot_ids)
    lot_ids = [row[0] for row in await transaction.fetch("SELECT id FROM lots WHERE user_id = $1", user_id)]
    await repository.change(
        transaction, user_id, lot_ids, now, lambda it: it.close(kept), lambda _: Memo(why)
    )
    await _set_closed_through(transaction, user_id, await repository.next_position(transaction))


async def _debt_paid_by(sql: Sql, user_id: str, lot_ids: Collection[int]) -> dict[int, int]:
    paid = dict.fromkeys(lot_ids, 0)
    grants = "SELECT * FROM ledger_entries WHERE user_id = $1 AND kind = 'grant' AND lot_id = ANY($2)"
    for entry in await sql.fetch(grants, user_id, list(lot_ids)) if lot_ids else ():
        paid[entry["lot_id"]] += entry["credits"] - sum(entry["moved_credits"])
    return paid


async def is_closed(sql: Sql, user_id: str) -> bool:
    return bool(await position_of_closure(sql, user_id))


async def loss_of(sql: Sql, user_id: str) -> Loss:
    entries = await sql.fetch(
        """SELECT * FROM ledger_entries WHERE user_id = $1 AND kind = 'closure' AND id > (
               SELECT coalesce(max(id), 0) FROM ledger_entries WHERE user_id = $1 AND kind = 'reopening')""",
        user_id,
    )
    forfeited: Counter[int] = Counter()
    for entry in entries:
        if entry["credits"] < 0:  # Otherwise it forgave debt.
            forfeited.subtract(_moves_of(entry))
    return Loss(dict(forfeited), sum(max(0, entry["credits"]) for entry in entries))


async def reopen(
    transaction: Sql, user_id: str, why: str, now: datetime, *, is_correction: bool = False
) -> None:
    """Undo the closure. Closing reset each lot's counters, so they are rebuilt from the ledger."""
    closed_through = await position_of_closure(transaction, user_id)
    if not closed_through:
        return
    await repository.post_expiries(transaction, user_id, now)
    loss = await loss_of(transaction, user_id)
    histories = await _replay_lots(transaction, user_id, closed_through)
    lot_ids = [row[0] for row in await transaction.fetch("SELECT id FROM lots WHERE user_id = $1", user_id)]

    def act(wallet: Wallet) -> None:
        for past in histories.values():
            if lot := wallet.lots.get(past.id):
                lot.given, lot.expired, lot.draws = past.given, past.expired, past.draws
        wallet.reopen(
            {key: lost for key, lost in loss.forfeited.items() if key in wallet.lots}, loss.forgiven
        )

    memo = Memo(why, is_correction=is_correction)
    await repository.change(transaction, user_id, lot_ids, now, act, lambda _: memo)
    await _set_closed_through(transaction, user_id, 0)


async def clawback_reasons(sql: Sql, user_id: str) -> dict[str, str]:
    """Return, by source, the description of its latest posting if that was a clawback."""
    rows = await sql.fetch(
        """SELECT DISTINCT ON (source_id) source_id, kind, description
           FROM ledger_entries AS entry JOIN lots ON lots.id = lot_id
           WHERE entry.user_id = $1 AND kind IN ('grant', 'clawback', 'restore')
           ORDER BY source_id, entry.id DESC""",
        user_id,
    )
    return {row["source_id"]: row["description"] for row in rows if row["kind"] == EntryKind.CLAWBACK}


async def lot_ids_of(sql: Sql, user_id: str, source_kind: str, source_ids: list[str]) -> list[int]:
    rows = await sql.fetch(
        "SELECT id FROM lots WHERE user_id = $1 AND source_kind = $2 AND source_id = ANY($3)",
        user_id,
        source_kind,
        source_ids,
    )
    return [row[0] for row in rows]


async def emptied_lot_ids(sql: Sql, user_id: str) -> list[int]:
    """Return the lots that forfeited credits and have been given nothing since."""
    forfeited = (await loss_of(sql, user_id)).forfeited
    rows = await sql.fetch(
        "SELECT id FROM lots WHERE id = ANY($1) AND given = 0 AND takings = '[]'", list(forfeited)
    )
    return [row[0] for row in rows]


async def _replay_lots(sql: Sql, user_id: str, closed_through: int) -> dict[int, Lot]:
    """Rebuild the lots from before the closure from their entries.

    A clawback that was set against expired credits has no entry. The source's next posting repeats it.
    """
    former = [transfer.from_user_id for transfer in await transfers.inward(sql, user_id)]
    lots: dict[int, Lot] = {}
    for entry in await sql.fetch(
        "SELECT * FROM ledger_entries WHERE user_id = ANY($1) AND lot_id IS NOT NULL ORDER BY id",
        [user_id, *former],
    ):
        lot_id, credits = entry["lot_id"], entry["credits"]
        if lot_id not in lots and entry["id"] > closed_through:
            continue
        lot = lots.setdefault(lot_id, Lot(lot_id))
        if entry["kind"] == EntryKind.EXPIRY:
            lot.expired -= credits
            continue
        lot.given += credits
        if entry["kind"] == EntryKind.CLAWBACK:
            drawn = [ClawbackDraw(-moved, lender) for lender, moved in _moves_of(entry).items()]
            debt = -credits - sum(draw.credits for draw in drawn)
            lot.draws += [*drawn, ClawbackDraw(debt)] if debt else drawn
        elif entry["kind"] == EntryKind.RESTORE:
            _drop_latest(lot.draws, credits)
    return lots


def _drop_latest(draws: list[ClawbackDraw], credits: int) -> None:
    while credits > 0 and draws:
        draw = draws.pop()
        if draw.credits > credits:
            draws.append(ClawbackDraw(draw.credits - credits, draw.lot_id))
        credits -= draw.credits


def _moves_of(entry: asyncpg.Record) -> dict[int, int]:
    return dict(zip(entry["moved_lot_ids"], entry["moved_credits"], strict=True))


async def position_of_closure(sql: Sql, user_id: str) -> int:
    """Return the closure's position in the ledger, or 0 if the wallet is open."""
    return await sql.fetchval("SELECT closed_through FROM wallets WHERE user_id = $1", user_id) or 0


async def _set_closed_through(transaction: Sql, user_id: str, position: int) -> None:
    await transaction.execute("UPDATE wallets SET closed_through = $2 WHERE user_id = $1", user_id, position)
