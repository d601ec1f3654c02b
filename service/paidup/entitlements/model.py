"""The facts that decide an account's credits. Money is in minor units, and times are Unix seconds."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from enum import StrEnum
from fractions import Fraction

import msgspec
from dateutil.relativedelta import relativedelta

from paidup.entitlements.periods import DAY
from paidup.infra.clock import from_unix, to_unix

# How far a first term's line may begin from its subscription's start.
SAME_START_SECONDS = 3600


class ReversalKind(StrEnum):
    REFUND = "refund"
    CHARGEBACK = "chargeback"
    OPEN_DISPUTE = "open_dispute"
    # A payment that was credited while settling, and never arrived.
    FAILURE = "failure"


class Reversal(msgspec.Struct, frozen=True):
    """Money that went back to the payer at Primer, and when."""

    amount: int
    at: int
    kind: ReversalKind = ReversalKind.REFUND
    dispute_id: str = ""


@dataclass(frozen=True)
class Tender:
    """A Primer payment that is on an invoice, or is being put there."""

    payment_id: str
    invoice_id: str
    amount: int
    # The part that was not recorded on its invoice.
    surplus: int = 0
    reversals: tuple[Reversal, ...] = ()
    # None while the record is being made.
    transaction_id: str | None = None
    # The credit notes that paidup raised to record its reversals.
    own_note_ids: tuple[str, ...] = ()
    # paidup's record of this payment is what makes the invoice paid.
    completes: bool = False

    @property
    def reversed(self) -> int:
        return sum(reversal.amount for reversal in self.reversals)

    @property
    def reversed_from_invoice(self) -> int:
        """Reversals come first from the part that was never recorded."""
        return max(0, self.reversed - self.surplus)


@dataclass(frozen=True)
class TransactionFacts:
    """What a Chargebee payment or refund says about the source of its money."""

    method: str = ""
    # Digests of the words in its references. See `refund_matching.reference_digests`.
    reference_digests: tuple[str, ...] = ()
    refunded_transaction_id: str | None = None


@dataclass(frozen=True)
class Application:
    """Part of a transaction, put on an invoice."""

    transaction_id: str
    amount: int
    at: int = 0


@dataclass(frozen=True)
class Transfer:
    """Part of a credit note, spent on an invoice."""

    invoice_id: str
    amount: int
    at: int = 0


@dataclass(frozen=True)
class Refund:
    """Part of a credit note that Chargebee shows as paid out."""

    id: str
    amount: int
    at: int = 0


@dataclass(frozen=True)
class DroppedSeats:
    """Part of a line's quantity that was given up for the rest of its time."""

    position: int
    share_of_quantity: Fraction
    share_of_time: Fraction


@dataclass(frozen=True)
class NoteFacts:
    id: str
    total: int
    # Chargebee's: "adjustment" lowers what is due, and "refundable" can be paid out.
    type: str = "refundable"
    entered_at: int = 0
    # When it was voided or deleted.
    ended_at: int | None = None
    # What it credits on each invoice line that it names, by the line's position.
    line_values: tuple[tuple[int, Fraction], ...] = ()
    transfers: tuple[Transfer, ...] = ()
    refunds: tuple[Refund, ...] = ()
    dropped_seats: tuple[DroppedSeats, ...] = ()

    @property
    def unspent(self) -> int:
        used = sum(it.amount for it in self.transfers) + sum(it.amount for it in self.refunds)
        return max(0, self.total - used) if self.type == "refundable" else 0


class Terms(msgspec.Struct, frozen=True, omit_defaults=True):
    """What a line earns if it keeps all its value. Stored when its invoice is first seen paid."""

    rate: int
    # Quantity times periods (or months, if `is_monthly`), as an exact fraction.
    units: str
    # With `ends_with_period` or `is_monthly`, no credit expires before this.
    expires_at: int | None = None
    ends_with_period: bool = False
    # The term's end, if staff have moved it from the line's.
    term_end: int | None = None
    is_monthly: bool = False
    # The life of each monthly grant.
    lasts_days: int | None = None
    # The catalog stated no credits. It earns nothing until an operator repairs it.
    is_unstated: bool = False

    @property
    def credits(self) -> Fraction:
        return self.rate * Fraction(self.units)


@dataclass(frozen=True)
class LineFacts:
    # Its part of the invoice's total.
    value: Fraction
    # Names its lots. None for a line that cannot earn, such as a setup fee.
    key: str | None = None
    terms: Terms | None = None
    subscription_id: str | None = None
    is_plan: bool = False
    is_recurring: bool = False
    starts_at: int = 0
    ends_at: int = 0
    is_discounted: bool = False

    @property
    def is_free(self) -> bool:
        return self.is_recurring and not self.value


class InvoiceState(StrEnum):
    UNPAID = "unpaid"
    PAID = "paid"
    # Voided or deleted.
    VOID = "void"


@dataclass(frozen=True)
class InvoiceFacts:
    id: str
    state: InvoiceState
    total: int
    due: int = 0
    raised_at: int = 0
    is_first: bool = False
    lines: tuple[LineFacts, ...] = ()
    applications: tuple[Application, ...] = ()
    # Credit notes spent on it, by the note's id.
    credits_applied: tuple[Application, ...] = ()
    notes: tuple[NoteFacts, ...] = ()
    was_paid_at_cutover: bool = False
    # It was paid, and then deleted with its subscription or customer.
    vanished: bool = False
    currency: str = ""

    def holds(self, transaction_id: str | None) -> bool:
        return any(it.transaction_id == transaction_id for it in self.applications)


def period_of(line: LineFacts, invoice: InvoiceFacts, started_at: int | None) -> tuple[int, int]:
    """Return the time that a line pays for. If the start has moved, its invoice may keep the old dates."""
    billed_from = min(other.starts_at for other in invoice.lines if other.is_recurring or other is line)
    # The first invoice after a trial is later than the start too, but was not raised in advance.
    is_advance = invoice.is_first and billed_from > invoice.raised_at + DAY
    if not (is_advance and started_at) or -SAME_START_SECONDS <= billed_from - started_at <= DAY:
        return line.starts_at, line.ends_at
    start, end = (
        to_unix(from_unix(started_at) + relativedelta(from_unix(moment), from_unix(billed_from)))
        for moment in (line.starts_at, line.ends_at)
    )
    return start, end


def age_order(at: int, invoice_id: str) -> tuple[int, int, str]:
    """Sort key, oldest first. Within one second the ids decide: they count up, so "9" comes before "10"."""
    return (at, len(invoice_id), invoice_id)


def oldest_first(invoices: Iterable[InvoiceFacts]) -> list[InvoiceFacts]:
    return sorted(invoices, key=lambda it: age_order(it.raised_at, it.id))


@dataclass(frozen=True)
class RefundMatch:
    """Part of a Chargebee refund, and its payment."""

    refund_id: str
    # A Primer payment's id, or an offline payment's transaction id.
    tender_id: str
    amount: int
    matched_by: str


@dataclass(frozen=True)
class AccountFacts:
    """One customer's invoices: a single one, or all the linked ones."""

    invoices: tuple[InvoiceFacts, ...]
    tenders: tuple[Tender, ...] = ()
    transactions: Mapping[str, TransactionFacts] = field(default_factory=dict)
    matches: tuple[RefundMatch, ...] = ()
    # When each subscription started, or is due to.
    started_at: Mapping[str, int] = field(default_factory=dict)

    def live_notes(self) -> dict[str, list[NoteFacts]]:
        """Return the live notes by invoice, without paidup's own, which only repeat the reversals."""
        own = {note_id for tender in self.tenders for note_id in tender.own_note_ids}
        return {
            invoice.id: [note for note in invoice.notes if note.ended_at is None and note.id not in own]
            for invoice in self.invoices
        }

    def refund_ids(self) -> set[str]:
        return {it.id for notes in self.live_notes().values() for note in notes for it in note.refunds}


@dataclass(frozen=True)
class Grant:
    """One lot's worth of a line's credits."""

    key: str
    credits: int
    # What its credits cost, if all are kept.
    value: int = 0
    # None if it is due as soon as its invoice is paid.
    starts_at: int | None = None
    expires_at: int | None = None


class CreditStatus(StrEnum):
    UNPAID = "unpaid"
    VOID = "void"
    # Paid, but the catalog does not say what one of its lines earns.
    UNPRICED = "unpriced"
    # Paid, and its credits are in the wallet: its own, or those of an invoice that replaced it.
    CREDITED = "credited"
    # Paid, but refunded, written off or otherwise left with no value.
    EMPTIED = "emptied"


# An account as it was at the cut-over. The old system granted what it had earned by then.


def account_at(cutover: int, account: AccountFacts) -> AccountFacts:
    invoices = {
        invoice.id: _invoice_at(cutover, invoice)
        for invoice in account.invoices
        if invoice.was_paid_at_cutover
        or invoice.raised_at < cutover
        or any(note.entered_at < cutover for note in invoice.notes)
    }
    tenders = [
        _tender_at(cutover, tender, invoice)
        for tender in account.tenders
        if (invoice := invoices.get(tender.invoice_id))
        and (invoice.was_paid_at_cutover or invoice.holds(tender.transaction_id))
    ]
    return replace(account, invoices=tuple(invoices.values()), tenders=tuple(tenders))


def _invoice_at(moment: int, invoice: InvoiceFacts) -> InvoiceFacts:
    notes = tuple(_note_at(moment, note) for note in invoice.notes if note.entered_at < moment)
    if invoice.was_paid_at_cutover:
        return replace(invoice, state=InvoiceState.PAID, due=0, notes=notes)
    later = [it.amount for it in invoice.applications + invoice.credits_applied if it.at >= moment]
    later += [
        note.total
        for note in invoice.notes
        if note.type == "adjustment" and note.ended_at is None and note.entered_at >= moment
    ]
    return replace(
        invoice,
        state=InvoiceState.UNPAID,
        due=invoice.due + sum(later),
        applications=tuple(it for it in invoice.applications if it.at < moment),
        notes=notes,
    )


def _note_at(moment: int, note: NoteFacts) -> NoteFacts:
    return replace(
        note,
        ended_at=note.ended_at if note.ended_at is not None and note.ended_at < moment else None,
        transfers=tuple(it for it in note.transfers if it.at < moment),
        refunds=tuple(it for it in note.refunds if it.at < moment or it.at <= note.entered_at),
    )


def _tender_at(moment: int, tender: Tender, invoice: InvoiceFacts) -> Tender:
    """Keep only the earlier refunds: the old system is assumed to have ignored disputes."""
    earlier = (it for it in tender.reversals if it.at < moment and it.kind is ReversalKind.REFUND)
    # A payment whose record was removed since still counts on the invoice that it had paid.
    transaction_id = tender.transaction_id if invoice.holds(tender.transaction_id) else None
    return replace(tender, reversals=tuple(earlier), transaction_id=transaction_id)
