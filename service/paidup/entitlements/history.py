"""Rewinds an account to the cut-over. The old system granted what it had earned by then."""

from dataclasses import replace

from paidup.entitlements.model import (
    AccountFacts,
    InvoiceFacts,
    InvoiceState,
    NoteFacts,
    ReversalKind,
    Tender,
)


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
