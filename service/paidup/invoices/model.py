"""A mirrored invoice, with everything that paidup holds about it."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from fractions import Fraction

import msgspec

from paidup.entitlements.model import CreditStatus, Tender, Terms
from paidup.providers.chargebee.records import CreditNote, Document, Invoice, Line


class PaidInterval(msgspec.Struct, frozen=True, array_like=True):
    since: int
    until: int | None = None


@dataclass(frozen=True)
class MirroredInvoice:
    invoice: Invoice
    terms: dict[str, Terms] = field(default_factory=dict)
    notes: tuple[CreditNote, ...] = ()
    tenders: tuple[Tender, ...] = ()
    paid_before_start: bool | None = None
    paid_intervals: tuple[PaidInterval, ...] = ()
    # These two as last stored, in the columns `standing` and `entangled`.
    credit_status: CreditStatus = CreditStatus.UNPAID
    has_linked_invoices: bool = False
    # It was paid, and then deleted with its subscription or customer.
    vanished: bool = False
    # When its backdated notes were really entered.
    notes_entered_at: Mapping[str, int] = field(default_factory=dict)
    # Last evaluated under schema 0005's rules. See `corrections`.
    under_old_rules: bool = False
    # An operator says that the old system credited it, although it was not paid at the cut-over.
    was_credited_earlier: bool = False

    @property
    def is_paid(self) -> bool:
        return self.invoice.status == "paid" and (self.vanished or not self.invoice.deleted)

    def is_live(self, note: CreditNote) -> bool:
        is_unapplied = note.type == "adjustment" and not note.allocations
        if is_unapplied and all(link.cn_id != note.id for link in self.invoice.note_links):
            return False  # Staff removed it from the invoice, which does not void it.
        if note.is_live or not self.vanished:
            return note.is_live
        # A note that was deleted by itself is missing from the invoice's later snapshots.
        invoice = self.invoice
        is_later = invoice.version >= note.version or invoice.changed_at > self.entered_at(note)
        is_missing = is_later and all(link.cn_id != note.id for link in invoice.note_links)
        return note.status != "voided" and not is_missing

    def entered_at(self, note: CreditNote) -> int:
        return max(note.entered_at, self.notes_entered_at.get(note.id, 0))

    @property
    def live_notes(self) -> list[CreditNote]:
        """Without the notes that paidup raised."""
        own = {note_id for tender in self.tenders for note_id in tender.own_note_ids}
        return [note for note in self.notes if self.is_live(note) and note.id not in own]

    @property
    def paid_invoice_ids(self) -> list[str]:
        """The invoices that its credit notes were spent on."""
        spent = [it for note in self.live_notes for it in note.spent_outside(self.invoice.id)]
        return [it.invoice_id for it in sorted(spent, key=lambda it: it.allocated_at)]

    @property
    def live_tenders(self) -> list[Tender]:
        """Without payments that have been taken off the invoice."""
        return [
            it for it in self.tenders if it.transaction_id is None or self.invoice.holds(it.transaction_id)
        ]

    @property
    def other_transaction_ids(self) -> set[str]:
        """Its transactions that are not the records of its tenders."""
        own = {tender.transaction_id for tender in self.tenders}
        return {link.txn_id for link in self.invoice.successful_payments if link.txn_id not in own}

    @property
    def needs_linking(self) -> bool:
        """Whether other invoices can change what it earns, or the other way round."""
        return bool(
            has_free_lines(self.invoice)
            or self.invoice.applied_credits
            or any(note.allocations for note in self.notes)
            or self.has_refunds
        )

    @property
    def has_refunds(self) -> bool:
        """Whether money has gone back, at Primer or on one of its credit notes."""
        return any(note.amount_refunded for note in self.notes) or any(it.reversals for it in self.tenders)

    @property
    def became_paid_at(self) -> int:
        return became_paid_at(self.invoice, self.notes)


def has_free_lines(invoice: Invoice) -> bool:
    return any(
        line.is_recurring and not (invoice.total and cost_of(line, invoice)) for line in invoice.line_items
    )


def cost_of(line: Line, document: Document) -> Fraction:
    quantity = 1 if line.quantity is None else line.quantity
    amount = line.unit_amount * quantity if line.amount is None else line.amount
    tax = 0 if document.price_type == "tax_inclusive" else line.tax_amount
    return Fraction(max(0, amount - line.discount_amount + tax))


def values_of(document: Document) -> list[Fraction]:
    """Divide the document's total among its lines, by what each cost."""
    costs = [cost_of(line, document) for line in document.line_items]
    total_cost = sum(costs)
    return [cost * (document.total or 0) / total_cost if cost else cost for cost in costs]


def became_paid_at(invoice: Invoice, notes: Iterable[CreditNote] = ()) -> int:
    """Return when the invoice was really settled. `paid_at` follows a backdated payment."""
    return max(
        invoice.raised_at,
        invoice.paid_at,
        *(link.applied_at for link in invoice.successful_payments),
        *(link.applied_at for link in invoice.applied_credits),
        *(link.cn_date for link in invoice.adjustment_credit_notes),
        *(note.entered_at for note in notes if note.is_live and note.type == "adjustment"),
    )
