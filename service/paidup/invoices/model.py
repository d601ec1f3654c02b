"""A mirrored invoice with everything that paidup holds about it, and its facts for the money model."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction

import msgspec

from paidup.entitlements.model import (
    Application,
    CreditStatus,
    DroppedSeats,
    InvoiceFacts,
    InvoiceState,
    LineFacts,
    NoteFacts,
    Refund,
    Tender,
    Terms,
    TransactionFacts,
    Transfer,
)
from paidup.entitlements.refund_matching import reference_digests
from paidup.providers.chargebee.records import (
    CreditNote,
    CreditNoteEstimate,
    Document,
    Estimate,
    Invoice,
    Line,
    Transaction,
)

_EARNING_TYPES = ("plan_item_price", "addon_item_price", "charge_item_price", "plan", "addon")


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
    # When the customer that it earns for was deleted, unless the wallet has been reopened.
    user_deleted_at: int | None = None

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
        return [
            note for note in self.notes if self.is_live(note) and note.id not in own and not note.is_waiver
        ]

    @property
    def price(self) -> int:
        """Its total, less what paidup waived to hold a quote."""
        waived = (note.total or 0 for note in self.notes if note.is_waiver and self.is_live(note))
        return (self.invoice.total or 0) - sum(waived)

    @property
    def paid_invoice_ids(self) -> list[str]:
        """The invoices that its credit notes were spent on."""
        spent = [it for note in self.live_notes for it in note.spent_outside(self.invoice.id)]
        return [it.invoice_id for it in sorted(spent, key=lambda it: it.allocated_at)]

    @property
    def split_payment_ids(self) -> list[str]:
        """The payments whose first record is on it, and is of less than was paid."""
        applied = {link.txn_id: link.applied_amount for link in self.invoice.successful_payments}
        return [
            it.payment_id for it in self.tenders if 0 < applied.get(it.transaction_id or "", 0) < it.amount
        ]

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


def earning_lines(invoice: Invoice) -> dict[str, int]:
    """Return the position of each line that can earn, by a key that survives changes to the invoice.

    Line ids are optional, so the key is the item price and a count.
    """
    seen: Counter[str] = Counter()
    positions = {}
    lines = invoice.line_items
    for position in sorted(range(len(lines)), key=lambda at: (lines[at].date_from, lines[at].id or "")):
        line = lines[position]
        if line.entity_id and line.entity_type in _EARNING_TYPES and not line.metered:
            seen[line.entity_id] += 1
            positions[f"{line.entity_id}#{seen[line.entity_id]}"] = position
    return positions


def price_id_of(key: str) -> str:
    return key.rpartition("#")[0]


def has_free_lines(invoice: Invoice) -> bool:
    return any(
        line.is_recurring and not (invoice.total and cost_of(line, invoice)) for line in invoice.line_items
    )


def cost_of(line: Line, document: Document | Estimate | CreditNoteEstimate) -> Fraction:
    quantity = 1 if line.quantity is None else line.quantity
    amount = line.unit_amount * quantity if line.amount is None else line.amount
    tax = 0 if document.price_type == "tax_inclusive" else line.tax_amount
    return Fraction(max(0, amount - line.discount_amount + tax))


def values_of(document: Document, total: int) -> list[Fraction]:
    """Divide a total among the document's lines, by what each cost."""
    costs = [cost_of(line, document) for line in document.line_items]
    total_cost = sum(costs)
    return [cost * total / total_cost if cost else cost for cost in costs]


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


# Translation into the money model's facts


def invoice_facts(mirrored: MirroredInvoice) -> InvoiceFacts:
    invoice = mirrored.invoice
    state = InvoiceState.VOID if invoice.deleted or invoice.status == "voided" else InvoiceState.UNPAID
    keys = {position: key for key, position in earning_lines(invoice).items()}
    lines = [
        LineFacts(
            value,
            keys.get(position),
            mirrored.terms.get(keys.get(position, "")),
            invoice.subscription_of(line),
            line.is_plan,
            line.is_recurring,
            line.date_from,
            line.date_to,
            bool(line.discount_amount),
        )
        for position, (line, value) in enumerate(
            zip(invoice.line_items, values_of(invoice, mirrored.price), strict=True)
        )
    ]
    return InvoiceFacts(
        invoice.id,
        InvoiceState.PAID if mirrored.is_paid else state,
        mirrored.price,
        0 if mirrored.is_paid else invoice.amount_due or 0,
        invoice.raised_at,
        invoice.first_invoice,
        tuple(lines),
        tuple(Application(it.txn_id, it.applied_amount, it.applied_at) for it in invoice.successful_payments),
        tuple(Application(it.cn_id, it.applied_amount, it.applied_at) for it in invoice.applied_credits),
        tuple(_note_facts(note, mirrored) for note in mirrored.notes if not note.is_waiver),
        bool(mirrored.paid_before_start),
        mirrored.vanished,
        invoice.currency_code,
    )


def money_facts(mirrored: MirroredInvoice) -> InvoiceFacts:
    """Return the facts of another wallet's invoice: money passes through it, but it earns nothing."""
    facts = invoice_facts(mirrored)
    return replace(facts, lines=(), notes=tuple(replace(note, line_values=()) for note in facts.notes))


def transaction_facts(transaction: Transaction) -> TransactionFacts:
    return TransactionFacts(
        transaction.payment_method, reference_digests(transaction.references), transaction.refunded_txn_id
    )


def _note_facts(note: CreditNote, mirrored: MirroredInvoice) -> NoteFacts:
    line_values: list[tuple[int, Fraction]] = []
    for line, value in zip(note.line_items, values_of(note, note.total or 0), strict=True):
        if (position := _line_named_by(line, mirrored.invoice.line_items)) is not None:
            line_values.append((position, value))
    refunds = [Refund(it.txn_id, it.applied_amount, it.applied_at) for it in note.paid_out]
    if (unlisted := note.amount_refunded - sum(refund.amount for refund in refunds)) > 0:
        refunds.append(Refund(note.id, unlisted))
    # An adjustment is allocated to the very invoice that it lowers.
    spent = () if note.type == "adjustment" else note.allocations
    return NoteFacts(
        note.id,
        note.total or 0,
        note.type,
        mirrored.entered_at(note),
        None if mirrored.is_live(note) else note.voided_at or note.updated_at or 0,
        tuple(line_values),
        tuple(Transfer(it.invoice_id, it.allocated_amount, it.allocated_at) for it in spent),
        tuple(refunds),
        tuple(_dropped_seats(note, mirrored.invoice.line_items)),
    )


def _dropped_seats(note: CreditNote, lines: Sequence[Line]) -> Iterable[DroppedSeats]:
    for credited in note.line_items if note.reason_code == "subscription_change" else ():
        if (position := _line_named_by(credited, lines)) is None:
            continue
        line, rest = lines[position], credited.date_to - credited.date_from
        seats, dropped, length = line.quantity or 1, credited.quantity or 1, line.date_to - line.date_from
        if dropped < seats and rest > 0 and length > 0:
            yield DroppedSeats(position, Fraction(dropped, seats), Fraction(min(rest, length), length))


def _line_named_by(note_line: Line, lines: Sequence[Line]) -> int | None:
    by_reference = [
        at for at, line in enumerate(lines) if line.id and line.id == note_line.reference_line_item_id
    ]
    by_price = [
        at
        for at, line in enumerate(lines)
        if line.entity_id
        and (line.entity_type, line.entity_id) == (note_line.entity_type, note_line.entity_id)
    ]
    return next((found[0] for found in (by_reference, by_price) if len(found) == 1), None)
