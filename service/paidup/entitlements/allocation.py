"""Follows each payment's money to the lines that it pays for.

    1. An invoice holds what was paid of it, less its credit notes.
    2. A reversal takes its own payment's money, wherever that has gone.
    3. Credit that is spent on an unpaid invoice still counts for the line that it came from.

Always: paid in = on lines + unapplied + reversed.
"""

from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fractions import Fraction
from graphlib import CycleError, TopologicalSorter
from itertools import pairwise

from paidup.entitlements.model import (
    AccountFacts,
    InvoiceFacts,
    InvoiceState,
    NoteFacts,
    Tender,
    age_order,
    oldest_first,
)
from paidup.entitlements.refund_matching import BY_REFERENCE, BY_REMAINDER, Match

NOTHING, EVERYTHING = Fraction(0), Fraction(1)


@dataclass(frozen=True)
class Allocation:
    """What one invoice keeps."""

    share: Fraction
    # By the lines' positions.
    line_shares: list[Fraction]
    # Reversals of its payments that are not in Chargebee, and exceed what the invoice holds.
    unrecordable: int = 0


@dataclass
class _Flow:
    """Credit that went from a note to another invoice."""

    note_id: str
    source: "_Balance"
    target_id: str
    amount: int


@dataclass
class _Balance:
    invoice: InvoiceFacts
    notes: list[NoteFacts]
    held: int
    # Credit on its notes that is not yet spent or paid out.
    unspent: int
    flows: list[_Flow] = field(default_factory=list)
    # Reversed money that it no longer held. It is taken from the invoices that its credit paid.
    shortfall: int = 0
    # Of its own payments' reversals: what it no longer held, and what Chargebee does not show.
    lacking: int = 0
    unrecorded: int = 0
    # By note: the part that does not reduce the lines after all.
    given_back: Counter[str] = field(default_factory=Counter)

    def give_back(self, note_id: str, amount: int) -> None:
        self.held += amount
        self.given_back[note_id] += amount

    def take(self, amount: int, *, from_unspent: int) -> int:
        """Take reversed money, at most `from_unspent` of it from unspent credit. Returns the shortfall."""
        from_unspent = min(from_unspent, amount, self.unspent)
        from_lines = min(amount - from_unspent, max(0, self.held))
        self.unspent -= from_unspent
        self.held -= from_lines
        self.shortfall += (lacking := amount - from_unspent - from_lines)
        return lacking


def allocate(account: AccountFacts, matches: Sequence[Match]) -> dict[str, Allocation]:
    balances = _balances_of(account)
    payers_first = _payers_first(balances)
    applied = _reversals_by_invoice(account)
    for match, amount in recorded_on_other_invoices(account, matches):
        balances[match.invoice_id].give_back(match.note_id, amount)
    for tender in account.tenders:
        _give_back_duplicates(tender, balances[tender.invoice_id], matches)
        _take_reversals(tender, applied[tender.payment_id], balances, matches)
    for balance in payers_first:
        _pass_on_shortfall(balance, balances)
    _leave_value_at_its_source(payers_first)
    return {invoice_id: _allocation_of(balance) for invoice_id, balance in balances.items()}


def recorded_on_other_invoices(account: AccountFacts, matches: Sequence[Match]) -> list[tuple[Match, int]]:
    """Return the staff records of reversals that are not on their payment's invoice, with amounts."""
    return [
        (match, amount)
        for tender in account.tenders
        for match, amount in _staff_records_of(tender, matches)
        if match.invoice_id != tender.invoice_id
    ]


def _balances_of(account: AccountFacts) -> dict[str, _Balance]:
    balances, notes_of = {}, account.live_notes()
    for invoice in oldest_first(account.invoices):
        notes = notes_of[invoice.id]
        held = invoice.total - invoice.due - sum(note.total for note in notes)
        balance = balances[invoice.id] = _Balance(invoice, notes, held, sum(note.unspent for note in notes))
        spent = [(transfer, note.id) for note in notes for transfer in note.transfers]
        spent.sort(key=lambda it: age_order(it[0].at, it[0].invoice_id))
        balance.flows = [_Flow(note_id, balance, it.invoice_id, it.amount) for it, note_id in spent]
    return balances


def _payers_first(balances: Mapping[str, _Balance]) -> list[_Balance]:
    """Order each invoice after those whose credit paid it."""
    while True:
        order = TopologicalSorter[str]()
        for invoice_id, balance in balances.items():
            order.add(invoice_id)
            for flow in balance.flows:
                if flow.amount > 0:
                    order.add(flow.target_id, invoice_id)
        try:
            return [balances[it] for it in order.static_order() if it in balances]
        except CycleError as error:
            # Credit that went round a cycle paid for nothing, so cancel it out.
            cycle = [
                next(it for it in balances[payer].flows if it.target_id == paid and it.amount > 0)
                for payer, paid in pairwise(error.args[1])
            ]
            came_back = min(flow.amount for flow in cycle)
            for flow in cycle:
                flow.amount -= came_back


def _reversals_by_invoice(account: AccountFacts) -> dict[str, list[tuple[str, int]]]:
    """Split each payment's reversals among the invoices that the payment is on.

    They fall first on money that is on no invoice, and last on the payment's own invoice. There can be
    several: staff can move a record, and Chargebee spends a payment's excess on later invoices.
    """
    places: dict[str | None, list[tuple[str, int]]] = defaultdict(list)
    for invoice in reversed(oldest_first(account.invoices)):
        for application in invoice.applications:
            places[application.transaction_id].append((invoice.id, application.amount))
    found = {}
    for tender in account.tenders:
        on = places[tender.transaction_id]
        parts = [(invoice_id, amount) for invoice_id, amount in on if invoice_id != tender.invoice_id]
        if tender.transaction_id is None or len(parts) < len(on):
            parts.append((tender.invoice_id, tender.amount - tender.surplus))
        # The money that was not reversed fills the payment's own invoice first.
        whole, stays, taken = tender.amount, tender.amount - tender.reversed, []
        for invoice_id, applied in reversed(parts):
            amount = max(0, min(applied, whole))
            taken.append((invoice_id, amount - max(0, min(amount, stays))))
            whole, stays = whole - amount, stays - amount
        found[tender.payment_id] = [(invoice_id, amount) for invoice_id, amount in taken if amount]
    return found


def _staff_records_of(tender: Tender, matches: Sequence[Match]) -> list[tuple[Match, int]]:
    """Return staff's refunds of a payment, each with the part that is a reversal at Primer."""
    found, left = [], tender.reversed
    records = [it for it in matches if it.match.tender_id == tender.payment_id and not it.is_own]
    rank = {BY_REFERENCE: -1, BY_REMAINDER: 1}  # The best evidence first.
    records.sort(key=lambda it: (rank.get(it.match.matched_by, 0), it.invoice_id != tender.invoice_id))
    for record in records:
        if amount := min(left, record.match.amount):
            found.append((record, amount))
            left -= amount
    return found


def _shown_on_its_invoice(tender: Tender, matches: Sequence[Match]) -> tuple[int, list[tuple[Match, int]]]:
    """Return what paidup paid out of unspent notes on the payment's invoice, and staff's records there."""
    here = (tender.payment_id, tender.invoice_id)
    paid_out = sum(
        it.match.amount for it in matches if it.is_own and (it.match.tender_id, it.invoice_id) == here
    )
    return paid_out, [
        it for it in _staff_records_of(tender, matches) if it[0].invoice_id == tender.invoice_id
    ]


def _give_back_duplicates(tender: Tender, balance: _Balance, matches: Sequence[Match]) -> None:
    """Count a reversal once if staff entered it after paidup had paid it out of an unspent note."""
    paid_out, by_staff = _shown_on_its_invoice(tender, matches)
    shown = paid_out + sum(amount for _, amount in by_staff)
    duplicated = min(tender.reversed, paid_out, shown - tender.reversed_from_invoice)
    for record, most in by_staff:
        amount = max(0, min(duplicated, most))
        balance.give_back(record.note_id, amount)
        duplicated -= amount


def _take_reversals(
    tender: Tender, parts: list[tuple[str, int]], balances: Mapping[str, _Balance], matches: Sequence[Match]
) -> None:
    """Take each reversal at Primer once, however often Chargebee shows it."""
    if not parts:
        return
    records = [it for it in matches if it.match.tender_id == tender.payment_id]
    # These are credit notes, so they have been deducted already.
    paid_out, by_staff = _shown_on_its_invoice(tender, matches)
    on_its_invoice = paid_out + sum(amount for _, amount in by_staff)
    own_notes = (it for it in balances[tender.invoice_id].invoice.notes if it.id in tender.own_note_ids)
    recorded = sum(it.match.amount for it in records) + sum(it.total for it in own_notes if not it.ended_at)
    unrecorded = max(0, sum(amount for _, amount in parts) - recorded)
    for invoice_id, amount in parts:
        shown = min(amount, on_its_invoice)
        on_its_invoice -= shown
        balance = balances[invoice_id]
        # Only a reversal that is not yet recorded can use up unspent credit.
        unspent = balance.unspent
        lacking = balance.take(amount - shown, from_unspent=unrecorded)
        unrecorded -= unspent - balance.unspent
        state = balance.invoice.state
        is_deleted = state is InvoiceState.VOID or balance.invoice.vanished
        if (
            invoice_id == tender.invoice_id
            and not is_deleted
            and (balance.flows or state is InvoiceState.PAID)
        ):
            balance.lacking += lacking
            balance.unrecorded += unrecorded


def _pass_on_shortfall(balance: _Balance, balances: Mapping[str, _Balance]) -> None:
    for flow in balance.flows:
        amount = min(balance.shortfall, flow.amount)
        balance.shortfall -= amount
        flow.amount -= amount
        if target := balances.get(flow.target_id):
            target.take(amount, from_unspent=amount)


def _leave_value_at_its_source(payers_first: list[_Balance]) -> None:
    """Hand the credit on each unpaid invoice back to the notes that it came from."""
    arriving: dict[str, list[_Flow]] = defaultdict(list)
    known = {balance.invoice.id for balance in payers_first}
    for balance in payers_first:
        for flow in balance.flows:
            arriving[flow.target_id].append(flow)
            # An invoice that was deleted before it could be read is not known to have been paid.
            if balance.invoice.vanished and flow.target_id not in known:
                balance.give_back(flow.note_id, flow.amount)
    for balance in reversed(payers_first):
        invoice = balance.invoice
        # A note still shows its credit on an invoice that was deleted with its subscription or customer.
        is_unpaid = invoice.state is InvoiceState.UNPAID or invoice.due > 0
        for flow in arriving[invoice.id] if is_unpaid else ():
            amount = max(0, min(flow.amount, balance.held))
            balance.held -= amount
            flow.source.give_back(flow.note_id, amount)


def _allocation_of(balance: _Balance) -> Allocation:
    invoice, held = balance.invoice, max(0, balance.held)
    refundable = invoice.total - invoice.due - sum(it.total for it in invoice.notes if it.ended_at is None)
    unrecordable = min(balance.lacking, max(0, balance.unrecorded - max(0, refundable)))
    if invoice.state is not InvoiceState.PAID:
        return Allocation(NOTHING, [NOTHING] * len(invoice.lines), unrecordable)
    if invoice.total <= 0:
        return Allocation(EVERYTHING, [EVERYTHING] * len(invoice.lines))

    left = [line.value for line in invoice.lines]
    for note in balance.notes:
        counts = 1 - Fraction(balance.given_back[note.id], note.total or 1)
        for position, value in note.line_values:
            left[position] = max(NOTHING, left[position] - value * counts)
    # Reductions that name no line are spread pro rata over what is left.
    scale = held / sum(left, NOTHING) if any(left) else NOTHING
    share = Fraction(held, invoice.total)
    line_shares = [
        min(EVERYTHING, rest * scale / line.value) if line.value else share
        for rest, line in zip(left, invoice.lines, strict=True)
    ]
    return Allocation(share, line_shares, unrecordable)
