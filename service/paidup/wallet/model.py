"""How grants and clawbacks move credits between lots and debt. No I/O.

Always: balance = sum of entries = sum of remainders - debt, and there is debt only when no lot has a
remainder. So the debt is simply how far the balance is below zero.
"""

from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

import msgspec


class EntryKind(StrEnum):
    GRANT = "grant"
    CLAWBACK = "clawback"
    RESTORE = "restore"
    SPEND = "spend"
    REVERSAL = "reversal"
    EXPIRY = "expiry"
    CLOSURE = "closure"
    REOPENING = "reopening"
    TRANSFER_OUT = "transfer_out"
    TRANSFER_IN = "transfer_in"


class ClawbackDraw(msgspec.Struct, frozen=True, omit_defaults=True):
    """Part of a clawback: from a lot, or set against credits that had expired, or else left as debt."""

    credits: int
    lot_id: int | None = None
    expired: bool = False


@dataclass
class Lot:
    id: int
    expires_at: datetime | None = None
    given: int = 0
    remaining: int = 0
    expired: int = 0
    takings: list[ClawbackDraw] = field(default_factory=list)


@dataclass(frozen=True)
class Entry:
    kind: EntryKind
    lot_id: int | None
    credits: int
    moves: dict[int, int]


@dataclass(frozen=True)
class Receipt:
    balance: int
    entry_id: int


class Wallet:
    """Needs the lots that it is asked about and those that their takings name.

    To take credits back or to close, it also needs every lot that has a remainder.
    """

    def __init__(self, balance: int, lots: list[Lot]) -> None:
        self.balance = balance
        self.lots = {lot.id: lot for lot in lots}
        self.entries: list[Entry] = []
        self._moves: Counter[int] = Counter()

    def settle(self, lot: Lot, earned: int) -> None:
        """Post the difference between what a lot's source has earned and what it has been given."""
        difference = earned - lot.given
        lot.given = earned
        if difference < 0:
            self._claw_back(lot, -difference)
            return
        restored = min(difference, sum(taking.credits for taking in lot.takings))
        if restored:
            self._restore(lot, restored)
        if difference > restored:
            self._add(lot, difference - restored)
            self._post(EntryKind.GRANT, lot.id, difference - restored)

    def revive(self, lot: Lot) -> None:
        """Give back what expired from a lot whose expiry has moved to later."""
        credits, lot.expired = lot.expired, 0
        if credits:
            self._add(lot, credits)
            self._post(EntryKind.RESTORE, lot.id, credits)

    def reverse_spend(self, credits: int, drawn: dict[int, int], spare: Lot) -> None:
        """Refill the lots that a spend drew on. `spare` takes what has no lot to go back to."""
        for lot_id, from_lot in drawn.items():
            self._refill(self.lots[lot_id], from_lot, spare)
        self._add(spare, credits - sum(drawn.values()))
        self._post(EntryKind.REVERSAL, None, credits)

    def repay_lenders(self, undone: Lot, successors: list[Lot]) -> None:
        """Move to a successor what was spent of a lot that was undone, if it would have been spent first.

        Otherwise undoing an import and loading it again would turn lasting credits into ones that expire.
        """
        for taking in undone.takings:
            if taking.lot_id is None or taking.lot_id == undone.id:
                continue
            lender, owed = self.lots[taking.lot_id], taking.credits
            for lot in sorted(successors, key=_spending_order):
                if _spending_order(lot)[0] < _spending_order(lender)[0]:
                    moved = min(owed, lot.remaining)
                    self._move(lot, -moved)
                    self._move(lender, moved)
                    owed -= moved
        undone.takings = []
        if any(self._moves.values()):
            self._post(EntryKind.RESTORE, undone.id, 0)

    def close(self) -> None:
        """Forfeit what is left and forgive any debt. Every source starts again from nothing."""
        for lot in self.lots.values():
            self._move(lot, -lot.remaining)
            lot.given, lot.expired, lot.takings = 0, 0, []
        credits, self.balance = -self.balance, 0
        if credits:
            self._post(EntryKind.CLOSURE, None, credits)

    def reopen(self, forfeited: dict[int, int], forgiven: int) -> None:
        """Undo closures: each lot gets back what it forfeited, and the debt that was forgiven is owed."""
        self._take_in(EntryKind.REOPENING, forfeited, forgiven)

    def transfer_out(self) -> None:
        """Empty the wallet. Its lots keep their history, for the wallet that takes them in."""
        for lot in self.lots.values():
            self._move(lot, -lot.remaining)
        credits, self.balance = -self.balance, 0
        if credits:
            self._post(EntryKind.TRANSFER_OUT, None, credits)

    def transfer_in(self, remainders: dict[int, int], debt: int) -> None:
        """Take in what another wallet's lots held, or its debt."""
        self._take_in(EntryKind.TRANSFER_IN, remainders, debt)

    def _take_in(self, kind: EntryKind, remainders: dict[int, int], debt: int) -> None:
        """Debt on either side is paid from the credits that would be spent first."""
        for lot_id, credits in remainders.items():
            self._move(self.lots[lot_id], credits)
        owed = debt + max(0, -self.balance)
        for lot in sorted(self.lots.values(), key=_spending_order):
            paid = min(owed, lot.remaining)
            self._move(lot, -paid)
            owed -= paid
        credits = sum(remainders.values()) - debt
        self.balance += credits
        if credits or any(self._moves.values()):
            self._post(kind, None, credits)

    def _refill(self, lot: Lot, credits: int, spare: Lot) -> None:
        """If the lot was clawed back while empty, first repay whatever was taken in its place.

        Otherwise credits that were borrowed from a lasting lot would come back as ones that expire.
        """
        takings = []
        for taking in lot.takings:
            repaid = 0 if taking.expired or taking.lot_id == lot.id else min(credits, taking.credits)
            if repaid:
                credits -= repaid
                self._add(self.lots[taking.lot_id] if taking.lot_id else spare, repaid)
                takings.append(ClawbackDraw(repaid, lot.id))
            if repaid < taking.credits:
                takings.append(msgspec.structs.replace(taking, credits=taking.credits - repaid))
        lot.takings = takings
        self._add(lot, credits)

    def _claw_back(self, lot: Lot, credits: int) -> None:
        if skipped := min(credits, lot.expired):
            lot.expired -= skipped
            lot.takings.append(ClawbackDraw(skipped, expired=True))
        wanted = taken = credits - skipped
        others = sorted(self.lots.values(), key=_spending_order)
        for source in (lot, *others):
            if drawn := min(wanted, source.remaining):
                self._move(source, -drawn)
                lot.takings.append(ClawbackDraw(drawn, source.id))
                wanted -= drawn
        if wanted:
            lot.takings.append(ClawbackDraw(wanted))
        self.balance -= taken
        if taken:
            self._post(EntryKind.CLAWBACK, lot.id, -taken)

    def _restore(self, lot: Lot, credits: int) -> None:
        """Undo the lot's clawbacks, the latest first."""
        before = self.balance
        while credits:
            taking = lot.takings.pop()
            undone = min(credits, taking.credits)
            credits -= undone
            if undone < taking.credits:
                lot.takings.append(msgspec.structs.replace(taking, credits=taking.credits - undone))
            if taking.expired:
                lot.expired += undone
            else:
                # Debt that a later grant has paid off comes back to the lot that caused it.
                self._add(self.lots[taking.lot_id or lot.id], undone)
        if self.balance != before:
            self._post(EntryKind.RESTORE, lot.id, self.balance - before)

    def _add(self, lot: Lot, credits: int) -> None:
        debt = max(0, -self.balance)
        self._move(lot, max(0, credits - debt))
        self.balance += credits

    def _move(self, lot: Lot, credits: int) -> None:
        lot.remaining += credits
        self._moves[lot.id] += credits

    def _post(self, kind: EntryKind, lot_id: int | None, credits: int) -> None:
        moves = {lot_id: moved for lot_id, moved in self._moves.items() if moved}
        self.entries.append(Entry(kind, lot_id, credits, moves))
        self._moves.clear()


def _spending_order(lot: Lot) -> tuple[float, int]:
    return (lot.expires_at.timestamp() if lot.expires_at else float("inf"), lot.id)
