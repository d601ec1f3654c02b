"""Translates Chargebee's records into the money model's facts. No I/O."""

from collections.abc import Sequence
from dataclasses import replace
from fractions import Fraction

from paidup.entitlements.model import (
    Application,
    InvoiceFacts,
    InvoiceState,
    LineFacts,
    NoteFacts,
    Refund,
    TransactionFacts,
    Transfer,
)
from paidup.entitlements.refund_matching import reference_digests
from paidup.invoices.model import MirroredInvoice, values_of
from paidup.invoices.terms import earning_lines
from paidup.providers.chargebee.records import CreditNote, Line, Transaction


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
        )
        for position, (line, value) in enumerate(zip(invoice.line_items, values_of(invoice), strict=True))
    ]
    return InvoiceFacts(
        invoice.id,
        InvoiceState.PAID if mirrored.is_paid else state,
        invoice.total or 0,
        0 if mirrored.is_paid else invoice.amount_due or 0,
        invoice.raised_at,
        invoice.first_invoice,
        tuple(lines),
        tuple(Application(it.txn_id, it.applied_amount, it.applied_at) for it in invoice.successful_payments),
        tuple(Application(it.cn_id, it.applied_amount, it.applied_at) for it in invoice.applied_credits),
        tuple(_note_facts(note, mirrored) for note in mirrored.notes),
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
    for line, value in zip(note.line_items, values_of(note), strict=True):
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
    )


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
