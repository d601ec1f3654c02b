"""How grants and clawbacks move credits between lots and debt. No I/O.

Always: balance = sum of entries = sum of remainders - debt, and there is debt only when no lot has a
remainder. So the debt is how far the balance is below zero.
Held credits are in neither the balance nor a lot.
"""

from collections import Counter
from collections.abc import Mapping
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
    HOLD = "hold"
    RELEASE = "release"


class HoldState(StrEnum):
    OPEN = "open"
    CAPTURED = "captured"
    RELEASED = "released"
    EXPIRED = "expired"
    CLOSED = "closed"


class ClawbackDraw(msgspec.Struct, frozen=True, omit_defaults=True):
    """Part of a clawback: taken from a lot (the lender), set against expired credits, or left as debt."""

    credits: int
    lot_id: int | None = None
    expired: bool = False
    # Debt is unpaid until another lot pays it. With neither, nobody noted what became of it.
    unpaid: bool = False
    paid_by: int | None = None

    @property
    def lender_id(self) -> int | None:
        return self.paid_by or self.lot_id


@dataclass
class Lot:
    id: int
    expires_at: datetime | None = None
    given: int = 0
    remaining: int = 0
    expired: int = 0
    draws: list[ClawbackDraw] = field(default_factory=list)


# Spending order: the earliest expiry first, no expiry last, then the oldest lot. The schema's function
# `wallet_draw` and its index `lots_spending_order` repeat it, so changing it takes a migration.
SPENDING_ORDER_SQL = "lots.expires_at, lots.id"


def spending_order(lot: Lot) -> tuple[float, int]:
    return (_life(lot), lot.id)


def _life(lot: Lot) -> float:
    return lot.expires_at.timestamp() if lot.expires_at else float("inf")


def part_of(drawn: dict[int, int], start: int, end: int) -> dict[int, int]:
    """Return where a draw's credits from `start` up to `end` came from. Past the last lot, they were debt."""
    part, position = {}, 0
    for lot_id, credits in drawn.items():
        if (overlap := min(end, position + credits) - max(start, position)) > 0:
            part[lot_id] = overlap
        position += credits
    return part


@dataclass(frozen=True)
class Entry:
    kind: EntryKind
    lot_id: int | None
    credits: int
    moves: dict[int, int]
    hold_id: int | None = None


@dataclass(frozen=True)
class Receipt:
    balance: int
    entry_id: int


def _repay_draws(lot: Lot, credits: int) -> list[ClawbackDraw]:
    """Count up to so many borrowed credits as taken from the lot itself. Returns whose they were.

    The latest go first: had the lot held these credits, they would not have been borrowed.
    """
    draws, repaid = list(lot.draws), []
    borrowed = [place for place, draw in enumerate(draws) if not draw.expired and draw.lot_id != lot.id]
    for place in reversed(borrowed):
        if part := min(credits, draws[place].credits):
            credits -= part
            repaid.append(msgspec.structs.replace(draws[place], credits=part))
            draws[place] = msgspec.structs.replace(draws[place], credits=draws[place].credits - part)
    if repaid:
        draws.insert(borrowed[0], ClawbackDraw(sum(it.credits for it in repaid), lot.id))
        lot.draws = [draw for draw in draws if draw.credits]
    return repaid


def _pay_debt(lot: Lot, credits: int, payer: Lot) -> int:
    """Make the payer the lender of up to so much of the lot's debt. Returns how many credits are left."""
    draws = []
    for draw in lot.draws:
        part = min(credits, draw.credits) if draw.unpaid else 0
        if part:
            credits -= part
            draws.append(ClawbackDraw(part, lot.id) if payer is lot else ClawbackDraw(part, paid_by=payer.id))
        if part < draw.credits:
            draws.append(msgspec.structs.replace(draw, credits=draw.credits - part))
    lot.draws = draws
    return credits


class Wallet:
    """A balance, with the lots being changed, their lenders, and so on.

    A clawback also needs enough of the next lots in spending order, and a closure all that have a remainder.
    Paying debt needs the lots whose clawbacks left it.
    """

    def __init__(self, balance: int, lots: list[Lot]) -> None:
        self.balance = balance
        self.lots = {lot.id: lot for lot in lots}
        self.entries: list[Entry] = []
        self._moves: Counter[int] = Counter()

    def is_unused(self, spare: Lot) -> bool:
        is_lender = any(draw.lender_id == spare.id for lot in self.lots.values() for draw in lot.draws)
        return not (spare.remaining or is_lender)

    def settle(self, lot: Lot, earned: int) -> None:
        """Post the difference between what a lot's source has earned and what it has been given."""
        difference = earned - lot.given
        lot.given = earned
        if difference < 0:
            self._claw_back(lot, -difference)
            return
        restored = min(difference, sum(draw.credits for draw in lot.draws))
        if restored:
            self._restore(lot, restored)
        if difference > restored:
            self._add(lot, difference - restored)
            self._post(EntryKind.GRANT, lot.id, difference - restored)

    def revive(self, lot: Lot) -> None:
        """Restore what expired from a lot whose expiry has been extended."""
        credits, lot.expired = lot.expired, 0
        if credits:
            self._add(lot, credits)
            self._post(EntryKind.RESTORE, lot.id, credits)

    def reverse_spend(self, credits: int, drawn: dict[int, int], spare: Lot) -> None:
        """Refill the lots that a spend drew on. `spare` takes what has no lot to go back to."""
        # First, or credits of a lot that expires would pay the spend's own debt, and leave lasting ones.
        self._add(spare, credits - sum(drawn.values()))
        for lot_id, from_lot in drawn.items():
            self._refill(self.lots[lot_id], from_lot, spare)
        self._post(EntryKind.REVERSAL, None, credits)

    def end_hold(self, hold_id: int, drawn: dict[int, int], captured: int, spare: Lot) -> None:
        """Release a hold, and spend what is captured from the lots that it drew on first.

        The rest goes back as a reversed spend does. What is captured pays no debt, and cannot expire.
        """
        credits, kept = sum(drawn.values()), part_of(drawn, 0, captured)
        for lot_id, rest in part_of(drawn, captured, credits).items():
            self._refill(self.lots[lot_id], rest, spare)
        self._moves.update(kept)
        self._post(EntryKind.RELEASE, None, credits, hold_id)
        if captured:
            self._moves.subtract(kept)
            self._post(EntryKind.SPEND, None, -captured, hold_id)

    def repay_lenders(self, undone: Lot, successors: list[Lot]) -> None:
        """Repay an undone lot's lenders from the successors that expire sooner than the lender.

        Otherwise undoing an import and loading it again would turn lasting credits into expiring ones.
        """
        for draw in undone.draws:
            if draw.lot_id is None or draw.lot_id == undone.id:
                continue
            lender, owed = self.lots[draw.lot_id], draw.credits
            for lot in sorted(successors, key=spending_order):
                if spending_order(lot)[0] < spending_order(lender)[0]:
                    moved = min(owed, lot.remaining)
                    self._move(lot, -moved)
                    self._move(lender, moved)
                    owed -= moved
        undone.draws = []
        if any(self._moves.values()):
            self._post(EntryKind.RESTORE, undone.id, 0)

    def close(self, kept: Mapping[int, int]) -> None:
        """Forfeit what is left and forgive any debt. Every source starts again from nothing.

        `kept` are lots that stay, with the debt that each has paid. They get that back, and what they lent.
        """
        owed = Counter(kept)
        for lot in self.lots.values():
            if lot.id not in kept:
                for draw in lot.draws:
                    owed[draw.lot_id or 0] += draw.credits
                self._move(lot, -lot.remaining)
                lot.given, lot.expired, lot.draws = 0, 0, []
        left = sum(lot.remaining for lot in self.lots.values())
        credits, self.balance = left - self.balance, left
        if credits:
            self._post(EntryKind.CLOSURE, None, credits)
        for lot in (self.lots[it] for it in kept):
            self._add(lot, max(0, min(owed[lot.id], lot.given - lot.remaining - lot.expired)))
        if self.balance != left:
            self._post(EntryKind.CLOSURE, None, self.balance - left)

    def reopen(self, forfeited: dict[int, int], forgiven: int) -> None:
        """Undo closures: restore what each lot forfeited, and the forgiven debt."""
        self._take_in(EntryKind.REOPENING, forfeited, forgiven)

    def transfer_out(self) -> None:
        """Empty the wallet. The lots keep their history, for the receiving wallet."""
        for lot in self.lots.values():
            self._move(lot, -lot.remaining)
        credits, self.balance = -self.balance, 0
        if credits:
            self._post(EntryKind.TRANSFER_OUT, None, credits)

    def transfer_in(self, remainders: dict[int, int], debt: int) -> None:
        self._take_in(EntryKind.TRANSFER_IN, remainders, debt)

    def _take_in(self, kind: EntryKind, remainders: dict[int, int], debt: int) -> None:
        """Add remainders and debt, then pay off all debt in spending order."""
        for lot_id, credits in remainders.items():
            self._move(self.lots[lot_id], credits)
        owed = debt + max(0, -self.balance)
        for lot in sorted(self.lots.values(), key=spending_order):
            paid = min(owed, lot.remaining)
            self._move(lot, -paid)
            owed -= paid
            self._note_payer(lot, paid, owed)
        credits = sum(remainders.values()) - debt
        self.balance += credits
        if credits or any(self._moves.values()):
            self._post(kind, None, credits)

    def _refill(self, lot: Lot, credits: int, spare: Lot, *, was_debt: bool = False) -> None:
        """Put credits back in a lot, first repaying the debt and lenders of its clawbacks.

        Otherwise credits borrowed from a lasting lot would come back as expiring ones. A lender that has
        been clawed back since passes them on in turn. Credits that paid debt could never be spent, so they
        go to `spare` unless their own lot lasts longer.
        """
        waiting = [(lot, credits, was_debt, True)]
        while waiting:
            lot, credits, was_debt, may_owe = waiting.pop()
            if may_owe and (repaid := _repay_draws(lot, credits)):
                self._add(spare, sum(it.credits for it in repaid if it.lender_id is None))
                waiting.append((lot, credits - sum(it.credits for it in repaid), was_debt, False))
                for draw in reversed(repaid):
                    if draw.lender_id is not None:
                        lender = self.lots[draw.lender_id]
                        waiting.append((lender, draw.credits, was_debt or bool(draw.paid_by), True))
            else:
                self._add(max(spare, lot, key=_life) if was_debt else lot, credits)

    def _claw_back(self, lot: Lot, credits: int) -> None:
        if skipped := min(credits, lot.expired):
            lot.expired -= skipped
            lot.draws.append(ClawbackDraw(skipped, expired=True))
        wanted = taken = credits - skipped
        others = sorted(self.lots.values(), key=spending_order)
        for source in (lot, *others):
            if drawn := min(wanted, source.remaining):
                self._move(source, -drawn)
                lot.draws.append(ClawbackDraw(drawn, source.id))
                wanted -= drawn
        if wanted:
            lot.draws.append(ClawbackDraw(wanted, unpaid=True))
        self.balance -= taken
        if taken:
            self._post(EntryKind.CLAWBACK, lot.id, -taken)

    def _restore(self, lot: Lot, credits: int) -> None:
        """Undo the lot's clawbacks, the latest first."""
        before = self.balance
        while credits:
            draw = lot.draws.pop()
            undone = min(credits, draw.credits)
            credits -= undone
            if undone < draw.credits:
                lot.draws.append(msgspec.structs.replace(draw, credits=draw.credits - undone))
            if draw.expired:
                lot.expired += undone
            elif draw.lender_id is None or draw.lender_id == lot.id:
                self._add(lot, undone)
            else:
                self._refill(self.lots[draw.lender_id], undone, lot, was_debt=bool(draw.paid_by))
        if self.balance != before:
            self._post(EntryKind.RESTORE, lot.id, self.balance - before)

    def _add(self, lot: Lot, credits: int) -> None:
        debt = max(0, -self.balance)
        self._move(lot, max(0, credits - debt))
        self.balance += credits
        self._note_payer(lot, min(credits, debt), max(0, -self.balance))

    def _note_payer(self, payer: Lot, paid: int, still_owed: int) -> None:
        """A lot that pays a clawback's debt becomes its lender. Any other debt is paid first."""
        if not paid:
            return
        of_clawbacks = sum(draw.credits for lot in self.lots.values() for draw in lot.draws if draw.unpaid)
        credits = max(0, min(paid, of_clawbacks - still_owed))
        # The newest first: an older lot's debt may have been paid by an import, which notes nothing.
        for lot_id in sorted(self.lots, reverse=True):
            credits = _pay_debt(self.lots[lot_id], credits, payer)

    def _move(self, lot: Lot, credits: int) -> None:
        lot.remaining += credits
        self._moves[lot.id] += credits

    def _post(self, kind: EntryKind, lot_id: int | None, credits: int, hold_id: int | None = None) -> None:
        moves = {lot_id: moved for lot_id, moved in self._moves.items() if moved}
        self.entries.append(Entry(kind, lot_id, credits, moves, hold_id))
        self._moves.clear()
