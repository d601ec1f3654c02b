"""Locks a wallet, loads its lots and posts what changed, inside the caller's transaction."""

import math
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass, replace
from datetime import datetime

import asyncpg
import msgspec

from paidup.infra.clock import as_utc
from paidup.infra.database import Sql, to_json
from paidup.wallet import events
from paidup.wallet.errors import Overflow
from paidup.wallet.model import SPENDING_ORDER_SQL, ClawbackDraw, Entry, EntryKind, Lot, Receipt, Wallet

# The kind of thing that earned a lot, its id, and which part of it.
LotName = tuple[str, str, str]
# What earns credits, and which part of it, such as an invoice's id and a line's key.
Source = tuple[str, str]
_LOTS_AT_ONCE = 1000
# How many lots a clawback looks at first.
_FIRST_LOTS = 16
# As `takes`, it loads every lot that has a remainder.
EVERYTHING = math.inf


@dataclass(frozen=True)
class Memo:
    description: str
    payment_id: str | None = None
    idempotency_key: str | None = None
    # Shown to the wallet's user instead of `description`.
    user_description: str | None = None
    feature: str | None = None
    # It only puts right what an earlier release posted, so it raises no event.
    is_correction: bool = False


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


async def lock(transaction: Sql, user_id: str) -> None:
    """Lock the wallet's row until the transaction ends. Call it before reading what decides a posting."""
    await lock_each(transaction, [user_id])


async def lock_each(transaction: Sql, user_ids: Collection[str]) -> dict[str, datetime]:
    """Lock them in sorted order, so that two postings cannot deadlock. Returns what `last_emptied` does."""
    if not user_ids:
        return {}
    rows = await transaction.fetch("SELECT * FROM wallets_lock_and_read_moves($1)", sorted(set(user_ids)))
    return {row[0]: row[1] for row in rows}


async def exists(sql: Sql, user_id: str) -> bool:
    return bool(await sql.fetchval("SELECT true FROM wallets WHERE user_id = $1", user_id))


async def last_emptied(sql: Sql, user_ids: Collection[str]) -> dict[str, datetime]:
    """Return when each of these wallets last moved to another, if it ever did."""
    if not user_ids:
        return {}
    rows = await sql.fetch(
        "SELECT from_user_id, max(created_at) FROM wallet_transfers WHERE from_user_id = ANY($1) GROUP BY 1",
        list(user_ids),
    )
    return {row[0]: row[1] for row in rows}


async def post_expiries(sql: Sql, user_id: str, now: datetime) -> int:
    """Returns the balance afterwards."""
    balance: int = await sql.fetchval("SELECT balance FROM wallet_lock($1, $2)", user_id, now)
    return balance


async def next_position(transaction: Sql) -> int:
    """Return a number between the ids of a locked wallet's past and future entries."""
    # Naming the table locks it, so that archiving cannot replace the sequence meanwhile.
    position: int = await transaction.fetchval(
        """SELECT nextval(pg_get_serial_sequence('ledger_entries', 'id'))
           WHERE NOT EXISTS (SELECT FROM ledger_entries LIMIT 0)"""
    )
    return position


async def open_lot(
    transaction: Sql,
    user_id: str,
    name: LotName,
    now: datetime,
    expires_at: datetime | None = None,
    paid: tuple[int, str | None] = (0, None),
) -> int:
    lot_id: int = await transaction.fetchval(
        """INSERT INTO lots (user_id, source_kind, source_id, source_part, paid_amount, paid_currency,
                             expires_at, created_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8) RETURNING id""",
        user_id,
        *name,
        *paid,
        expires_at,
        now,
    )
    return lot_id


def drawn_by(entry: asyncpg.Record) -> dict[int, int]:
    """Return what a spend or a hold took from each lot, in spending order."""
    return {lot: -moved for lot, moved in zip(entry["moved_lot_ids"], entry["moved_credits"], strict=True)}


async def settle(
    transaction: Sql,
    user_id: str,
    source_kind: str,
    source_ids: Collection[str],
    earnings: Mapping[Source, Earning],
    now: datetime,
) -> bool:
    """Make these sources' lots match their earnings. Returns whether any lot changed.

    A part that is missing from `earnings` earns nothing. The caller holds the wallet's lock.
    """
    # MATERIALIZED, or a plan made for the usual wallet would read all of this one's lots.
    rows = await transaction.fetch(
        """WITH earned AS MATERIALIZED (SELECT * FROM lots WHERE source_id = ANY($1) AND source_kind = $2)
           SELECT * FROM earned WHERE user_id = $3""",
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
            lot_id = await open_lot(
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
        description = earning.correction or words.get(entry.kind, f"Given back: {restored}")
        return Memo(description, earning.payment_id, is_correction=bool(earning.correction))

    takes = sum(-difference for difference, _ in changes.values() if difference < 0)
    await change(transaction, user_id, changes, now, act, memo_of, takes=takes)
    return True


async def debtor_ids(sql: Sql, user_id: str) -> list[int]:
    """Return the lots whose clawbacks left debt that no lot has paid."""
    rows = await sql.fetch("SELECT * FROM lots WHERE user_id = $1 AND takings <> '[]'", user_id)
    return [row["id"] for row in rows if any(draw.unpaid for draw in _lot_of(row).draws)]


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


async def change(
    transaction: Sql,
    user_id: str,
    lot_ids: Collection[int],
    now: datetime,
    act: Callable[[Wallet], None],
    memo_of: Callable[[Entry], Memo],
    *,
    takes: float = 0,
    spare_id: int | None = None,
) -> list[Receipt]:
    """Load the wallet with these lots, call `act` on it, and post the resulting entries.

    `takes` is the most that it may take from other lots. Only enough are loaded for that, so it costs the
    same however many there are. `spare_id` is a new lot for returning credits that have none to go back to.
    It is dropped if it is not needed.
    """
    balance = await post_expiries(transaction, user_id, now)
    if balance < 0:
        lot_ids = {*lot_ids, *await debtor_ids(transaction, user_id)}
    before = await load_lots(transaction, user_id, lot_ids, takes)
    wallet = Wallet(balance, [replace(lot, draws=list(lot.draws)) for lot in before])
    act(wallet)

    changed = [wallet.lots[lot.id] for lot in before if wallet.lots[lot.id] != lot]
    await _save(transaction, changed)
    if spare_id and wallet.is_unused(wallet.lots[spare_id]):
        await transaction.execute("DELETE FROM lots WHERE id = $1", spare_id)
    receipts, news = [], {}
    for entry in wallet.entries:
        memo = memo_of(entry)
        receipts.append(await _post(transaction, user_id, entry, memo, now))
        if not memo.is_correction:
            news[receipts[-1].entry_id] = entry
    await events.announce(transaction, news, now)
    if expiries := [lot.expires_at for lot in changed if lot.expires_at and lot.remaining]:
        await transaction.execute(
            "UPDATE wallets SET next_expiry_at = least(next_expiry_at, $2) WHERE user_id = $1",
            user_id,
            min(expiries),
        )
        await post_expiries(transaction, user_id, now)  # Credits can go back to an expired lot.
    await events.warn(transaction, user_id, news.values(), now)
    return receipts


async def load_lots(sql: Sql, user_id: str, lot_ids: Collection[int], takes: float) -> list[Lot]:
    """Load these lots, enough of the wallet's next in spending order to hold `takes`, and their lenders."""
    rows = await sql.fetch("SELECT * FROM lots WHERE id = ANY($1)", list(lot_ids))
    if takes:
        rows += await _next_to_spend(sql, user_id, takes, but=lot_ids)
    lots = [_lot_of(row) for row in rows]
    latest, loaded = lots, {None, *(lot.id for lot in lots)}
    # A lender that is refilled first repays its own.
    while lenders := {draw.lender_id for lot in latest for draw in lot.draws} - loaded:
        latest = [
            _lot_of(it) for it in await sql.fetch("SELECT * FROM lots WHERE id = ANY($1)", list(lenders))
        ]
        lots += latest
        loaded |= lenders
    return lots


async def _next_to_spend(
    sql: Sql, user_id: str, credits: float, but: Collection[int]
) -> list[asyncpg.Record]:
    limit = _FIRST_LOTS
    while True:
        rows = await sql.fetch(
            f"""SELECT * FROM lots WHERE user_id = $1 AND has_credits AND id <> ALL($2)
                ORDER BY {SPENDING_ORDER_SQL} LIMIT $3""",
            user_id,
            list(but),
            limit,
        )
        if len(rows) < limit or sum(row["remaining"] for row in rows) >= credits:
            return rows
        limit *= _FIRST_LOTS


async def _save(transaction: Sql, lots: list[Lot]) -> None:
    rows = [(it.id, it.given, it.remaining, it.expired, to_json(it.draws), it.expires_at) for it in lots]
    for first in range(0, len(rows), _LOTS_AT_ONCE):
        await transaction.execute(
            """UPDATE lots SET given = new.given, remaining = new.remaining, expired = new.expired,
                               takings = new.takings, expires_at = new.expires_at
               FROM unnest($1::bigint[], $2::bigint[], $3::bigint[], $4::bigint[], $5::jsonb[],
                           $6::timestamptz[]) AS new (id, given, remaining, expired, takings, expires_at)
               WHERE lots.id = new.id AND lots.id = ANY($1)""",
            *zip(*rows[first : first + _LOTS_AT_ONCE], strict=True),
        )


def _lot_of(row: asyncpg.Record) -> Lot:
    draws = msgspec.json.decode(row["takings"], type=list[ClawbackDraw])
    # asyncpg stores the last microsecond of 9999 as infinity, and reads that back without a zone.
    expires_at = row["expires_at"] and as_utc(row["expires_at"])
    return Lot(row["id"], expires_at, row["given"], row["remaining"], row["expired"], draws)


async def _post(transaction: Sql, user_id: str, entry: Entry, memo: Memo, now: datetime) -> Receipt:
    unspent = entry.credits if entry.kind in (EntryKind.SPEND, EntryKind.REVERSAL) else 0
    released = entry.credits if entry.kind is EntryKind.RELEASE else 0
    try:
        [row] = await transaction.fetch(
            """WITH wallet AS (
                   UPDATE wallets
                   SET balance = balance + $3, spent = spent - $4, held = held - $13,
                       last_entry_at = greatest(last_entry_at, $5)
                   WHERE user_id = $1 RETURNING *)
               INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, created_at,
                                           lot_id, moved_lot_ids, moved_credits, description, payment_id,
                                           idempotency_key, user_description, feature, hold_id)
               SELECT user_id, $2, $3, balance, spent, last_entry_at, $6, $7, $8, $9, $10, $11, $12, $14, $15
               FROM wallet
               RETURNING balance_after, id, created_at,
                         -- Overflows now if releasing the holds would.
                         balance_after + (SELECT held FROM wallet)""",
            user_id,
            entry.kind,
            entry.credits,
            unspent,
            now,
            entry.lot_id,
            list(entry.moves),
            list(entry.moves.values()),
            memo.description,
            memo.payment_id,
            memo.idempotency_key,
            memo.user_description,
            released,
            memo.feature,
            entry.hold_id,
        )
        if memo.feature:
            await transaction.execute(
                "SELECT wallet_count_usage($1, $2, $3, $4)",
                user_id,
                row["created_at"],
                memo.feature,
                -unspent,
            )
    except asyncpg.NumericValueOutOfRangeError:
        raise Overflow from None
    return Receipt(row["balance_after"], row["id"])
