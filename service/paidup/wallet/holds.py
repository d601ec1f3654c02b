"""Ends holds: by capture, release or expiry, or with their wallet.

A hold is posted like a spend, by `wallet_draw` in the schema. Every ending posts a release of the whole,
and a capture then spends its part from the same lots. A hold changes only under its wallet's lock.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime

import asyncpg

from paidup.context import Context
from paidup.infra.database import Database, Sql
from paidup.jobs.kinds import EXPIRE_HOLDS, handles
from paidup.wallet import alerts, repository
from paidup.wallet.errors import MoreThanHeld, NoSuchHold, hold_ended
from paidup.wallet.model import Entry, EntryKind, HoldState, Lot, Receipt, Wallet, spending_order
from paidup.wallet.repository import Memo

DEFAULT_SECONDS = 3600
MAX_SECONDS = 7 * 86_400
# So that the wallet's spends do not wait long for its lock.
_EXPIRED_AT_ONCE = 200
_HOLDS = """
    SELECT id, holds.user_id, former_user_ids, state, expires_at, credits, moved_lot_ids, moved_credits,
           description, feature, created_at
    FROM holds JOIN ledger_entries USING (id)"""
_OPEN = f"{_HOLDS} WHERE holds.user_id = $1 AND state = 'open'"
# `wallet_end_hold` in the schema repeats the first two.
_WHY_RELEASED = {
    HoldState.CAPTURED: "Hold captured",
    HoldState.RELEASED: "Hold released",
    HoldState.EXPIRED: "Hold expired",
    HoldState.CLOSED: "Hold released: the customer was deleted",
}


@dataclass(frozen=True)
class Hold:
    id: int
    user_id: str
    former_user_ids: list[str]
    state: HoldState
    credits: int
    # By lot, in the order in which they were drawn on.
    drawn: dict[int, int]
    description: str
    feature: str | None
    created_at: datetime
    expires_at: datetime


async def capture(database: Database, user_id: str, hold_id: int, credits: int, now: datetime) -> Receipt:
    """Spend part or all of a hold. A repeat gets the first receipt."""
    hold = await _end_if_open(database, user_id, hold_id, credits, now)
    spend = await database.fetchrow(
        """SELECT final_balance, spend_id FROM holds JOIN ledger_entries AS entry ON entry.id = spend_id
           WHERE holds.id = $1 AND credits = $2""",
        hold_id,
        -credits,
    )
    if spend is None:
        raise hold_ended(hold.state)
    return Receipt(*spend)


async def release(database: Database, user_id: str, hold_id: int, now: datetime) -> int:
    """Give a hold back, unless that has happened. Returns the balance of the wallet that it was in."""
    hold = await _end_if_open(database, user_id, hold_id, 0, now)
    if hold.state is HoldState.CAPTURED:
        raise hold_ended(hold.state)
    return await repository.post_expiries(database, hold.user_id, now)


async def _end_if_open(database: Database, user_id: str, hold_id: int, captured: int, now: datetime) -> Hold:
    """Return the hold once it has ended, by this call or in any other way."""
    while (hold := await _find(database, user_id, hold_id)).state is HoldState.OPEN:
        if captured > hold.credits:
            raise MoreThanHeld(hold.credits)
        await expire(database, hold.user_id, now)
        async with database.transaction() as transaction:
            await repository.lock(transaction, hold.user_id)
            # It may have ended, or moved with its wallet, while we waited for the lock.
            if hold == await _find(transaction, user_id, hold_id):
                state = HoldState.CAPTURED if captured else HoldState.RELEASED
                await _end(transaction, hold.user_id, [hold], state, now, captured)
    return hold


@handles(EXPIRE_HOLDS)
async def expire_holds(ctx: Context) -> None:
    """End the expired holds of idle wallets. Any call about a wallet's balance ends its own first."""
    database, now = ctx.database, ctx.clock.now()
    due = "SELECT DISTINCT user_id FROM holds WHERE state = 'open' AND expires_at <= $1"
    for row in await database.fetch(due, now):
        await expire(database, row["user_id"], now)


async def expire(database: Database, user_id: str, now: datetime) -> None:
    """End the wallet's holds that have expired."""
    is_due = "SELECT next_hold_expiry_at <= $2 FROM wallets WHERE user_id = $1"
    while await database.fetchval(is_due, user_id, now):
        async with database.transaction() as transaction:
            await repository.lock(transaction, user_id)
            rows = await transaction.fetch(
                f"{_OPEN} AND expires_at <= $2 ORDER BY expires_at LIMIT {_EXPIRED_AT_ONCE}", user_id, now
            )
            await _end(transaction, user_id, [_hold_of(row) for row in rows], HoldState.EXPIRED, now)


async def close_all(transaction: Sql, user_id: str, now: datetime) -> None:
    """Give every hold back to a wallet that is about to close. The caller holds its lock."""
    await _end(transaction, user_id, await open_of(transaction, user_id), HoldState.CLOSED, now)


async def move_all(transaction: Sql, from_user_id: str, to_user_id: str) -> None:
    """Have the open holds follow their lots to another wallet. The caller holds both locks."""
    await transaction.execute(
        """WITH moved AS (
               UPDATE holds SET user_id = $2, former_user_ids = former_user_ids || user_id
               WHERE user_id = $1 AND state = 'open'),
           source AS (SELECT held, open_holds, next_hold_expiry_at FROM wallets WHERE user_id = $1),
           emptied AS (
               UPDATE wallets SET held = 0, open_holds = 0, next_hold_expiry_at = NULL WHERE user_id = $1)
           UPDATE wallets
           SET held = wallets.held + source.held, open_holds = wallets.open_holds + source.open_holds,
               next_hold_expiry_at = least(wallets.next_hold_expiry_at, source.next_hold_expiry_at)
           FROM source WHERE user_id = $2""",
        from_user_id,
        to_user_id,
    )


async def open_of(sql: Sql, user_id: str, limit: int | None = None) -> list[Hold]:
    """List the wallet's open holds, the first to expire first."""
    rows = await sql.fetch(f"{_OPEN} ORDER BY expires_at, id LIMIT $2", user_id, limit)
    return [_hold_of(row) for row in rows]


async def held(sql: Sql, user_id: str) -> int:
    return await sql.fetchval("SELECT held FROM wallets WHERE user_id = $1", user_id) or 0


def held_at_sql(moment: str) -> str:
    """SQL for the user and credits of each hold that was open at a moment. It reads every hold.

    After a merge, a slow clock can date a release before its hold. In between, the hold counts negatively.
    """
    return f"""SELECT entry.user_id, CASE WHEN created_at < {moment} THEN -credits ELSE credits END AS credits
        FROM holds JOIN ledger_entries AS entry USING (id)
        WHERE (created_at < {moment}) <> coalesce(ended_at < {moment}, false)"""


async def credits_if_released(snapshot: Sql, user_id: str, now: datetime) -> dict[datetime | None, int]:
    """Return the wallet's credits by their expiry, or else its debt, if every hold were released now."""
    holds = await open_of(snapshot, user_id)
    balance = await snapshot.fetchval("SELECT balance FROM wallets WHERE user_id = $1", user_id)
    spare = Lot(0)
    lots = await repository.load_lots(snapshot, user_id, _lot_ids(holds), repository.EVERYTHING)
    wallet = Wallet(balance, [*lots, spare])
    for hold in holds:
        wallet.end_hold(hold.id, hold.drawn, 0, spare)
    credits: Counter[datetime | None] = Counter()
    for lot in sorted(wallet.lots.values(), key=spending_order):
        if lot.expires_at is None or lot.expires_at > now:
            credits[lot.expires_at] += lot.remaining
    return dict(+credits) or {None: min(wallet.balance, 0)}


async def _find(sql: Sql, user_id: str, hold_id: int) -> Hold:
    row = await sql.fetchrow(f"{_HOLDS} WHERE id = $1", hold_id)
    if row is None or user_id not in (row["user_id"], *row["former_user_ids"]):
        raise NoSuchHold
    return _hold_of(row)


async def _end(
    transaction: Sql, user_id: str, holds: Sequence[Hold], state: HoldState, now: datetime, captured: int = 0
) -> None:
    """End open holds of a locked wallet, and work out when its next one expires."""
    if holds:
        await _post_endings(transaction, user_id, holds, state, now, captured)
    await transaction.execute(
        """UPDATE wallets
           SET open_holds = open_holds - $2,
               next_hold_expiry_at = (SELECT min(expires_at) FROM holds WHERE user_id = $1 AND state = 'open')
           WHERE user_id = $1""",
        user_id,
        len(holds),
    )
    if captured:
        await alerts.fire_if_low(transaction, user_id, now)


async def _post_endings(
    transaction: Sql, user_id: str, holds: Sequence[Hold], state: HoldState, now: datetime, captured: int
) -> None:
    def act(wallet: Wallet) -> None:
        for hold in holds:
            wallet.end_hold(hold.id, hold.drawn, captured, wallet.lots[spare_id])

    def memo_of(entry: Entry) -> Memo:
        if entry.kind is EntryKind.SPEND:
            return Memo(holds[0].description, feature=holds[0].feature)
        return Memo(_WHY_RELEASED[state])

    spare_id = await repository.open_lot(transaction, user_id, ("release", user_id, str(holds[0].id)), now)
    receipts = await repository.change(
        transaction, user_id, [*_lot_ids(holds), spare_id], now, act, memo_of, spare_id=spare_id
    )
    await transaction.execute(
        """UPDATE holds
           SET state = $2, spend_id = $3, ended_at = (SELECT created_at FROM ledger_entries WHERE id = $4),
               final_balance = (SELECT balance FROM wallets WHERE user_id = holds.user_id)
           WHERE id = ANY($1)""",
        [hold.id for hold in holds],
        state,
        receipts[-1].entry_id if captured else None,
        receipts[0].entry_id,
    )


def _lot_ids(holds: Sequence[Hold]) -> set[int]:
    return {lot_id for hold in holds for lot_id in hold.drawn}


def _hold_of(row: asyncpg.Record) -> Hold:
    return Hold(
        row["id"],
        row["user_id"],
        row["former_user_ids"],
        HoldState(row["state"]),
        -row["credits"],
        repository.drawn_by(row),
        row["description"],
        row["feature"],
        row["created_at"],
        row["expires_at"],
    )
