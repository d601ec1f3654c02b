"""One invoice's part in a month: from what Chargebee recorded to what the ledger sold. No I/O.

Each step comes from Chargebee's records or from the ledger, and what they leave over is unexplained.
The steps describe the month's end, so a later payment, refund or grant changes none of them.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from datetime import datetime
from enum import StrEnum

import msgspec

from paidup.infra.clock import from_unix
from paidup.invoices.model import MirroredInvoice, earning_lines, values_of
from paidup.providers.chargebee.records import CreditNote, Document
from paidup.reports.months import Month
from paidup.reports.prices import Money, Price, line_prices, lot_prices


class Step(StrEnum):
    """The bridge's lines, in order. The three TOTALS are each the sum of the total and the lines above."""

    PAYMENTS = "payments"
    PAYMENTS_OF_OTHER_MONTHS = "payments_of_other_months"
    CREDIT_APPLIED = "credit_applied"
    ADJUSTED = "adjusted"
    NOT_COLLECTED = "not_collected"
    PAYMENTS_UNEXPLAINED = "payments_unexplained"
    INVOICED = "invoiced"
    VOIDED = "voided"
    UNPAID = "unpaid"
    WAIVED = "waived"
    WRITTEN_OFF = "written_off"
    NO_CREDITS = "no_credits"
    UNPRICED = "unpriced"
    BEFORE_CUT_OVER = "before_cut_over"
    RETURNED_BEFORE_GRANT = "returned_before_grant"
    GRANTED_IN_OTHER_MONTHS = "granted_in_other_months"
    INVOICED_IN_OTHER_MONTHS = "invoiced_in_other_months"
    DELETED_INVOICES = "deleted_invoices"
    ROUNDING = "rounding"
    UNEXPLAINED = "unexplained"
    SOLD = "sold"
    # These stand beside the bridge.
    DISCOUNTS = "discounts"
    CREDIT_NOTES = "credit_notes"
    REFUNDS = "refunds"
    SURPLUS = "surplus"


_STEPS = list(Step)
TOTALS = (Step.PAYMENTS, Step.INVOICED, Step.SOLD)
UNEXPLAINED = (Step.PAYMENTS_UNEXPLAINED, Step.UNEXPLAINED)
TO_INVOICED = _STEPS[: _STEPS.index(Step.INVOICED)]
TO_SOLD = _STEPS[_STEPS.index(Step.INVOICED) : _STEPS.index(Step.SOLD)]
BESIDE = _STEPS[_STEPS.index(Step.SOLD) + 1 :]
# Chargebee does not divide a payment, a refund or a discount into tax and the rest.
WITH_TAX = (*TO_SOLD, Step.SOLD, Step.CREDIT_NOTES)

Steps = defaultdict[Step, Money]


class StoredLot(msgspec.Struct, frozen=True, array_like=True):
    """A lot as the wallet has it, with the ledger's grants before, in and after the month."""

    paid_amount: int = 0
    given: int = 0
    before: int = 0
    inside: int = 0
    after: int = 0
    # What it held as the month began, if it was granted more in the month.
    opening: int = 0

    def sold(self, price: Price) -> Money:
        return price.money_of(self.opening + self.inside) - price.money_of(self.opening)


@dataclass(frozen=True)
class InvoiceRecords:
    """What is known of an invoice. Each mapping is by lot."""

    mirrored: MirroredInvoice
    # Chargebee no longer lists it.
    is_deleted: bool = False
    lots: Mapping[str, StoredLot] = field(default_factory=dict)
    # By the credit rules: what paidup should have given by now, and what the old system gave.
    earned: Mapping[str, int] = field(default_factory=dict)
    old_system: Mapping[str, int] = field(default_factory=dict)
    # The monthly lots that were not yet due, with their credits as they stood at the month's end.
    not_due: Mapping[str, int] = field(default_factory=dict)


class Row(msgspec.Struct, frozen=True):
    # None for a credit note that is on no invoice.
    invoice_id: str | None
    customer_id: str
    date: datetime
    # Chargebee's, when the report was worked out, or "deleted".
    status: str
    currency: str
    # The credit notes that are dated in the month.
    credit_note_ids: list[str]
    # Without the steps that are zero.
    steps: dict[Step, Money]


def row_of(month: Month, records: InvoiceRecords) -> Row | None:
    """Return None if the invoice has no part in the month."""
    mirrored, invoice = records.mirrored, records.mirrored.invoice
    steps: Steps = defaultdict(Money)
    prices = _prices(records)
    for part, lot in records.lots.items():
        if lot.inside and lot.paid_amount > 0 and part in prices and prices[part].credits:
            steps[Step.SOLD] += lot.sold(prices[part])

    is_dated_in_month = invoice.date in month.seconds
    notes = [] if records.is_deleted else _dated_in(month, mirrored.notes)
    if not records.is_deleted:
        _add_payments(steps, month, mirrored)
        _add_notes(steps, month, mirrored.notes)
    if is_dated_in_month and not records.is_deleted:
        _add_invoice(steps, month, records, prices)
    else:
        step = Step.DELETED_INVOICES if records.is_deleted else Step.INVOICED_IN_OTHER_MONTHS
        for part, price in prices.items():
            if price.credits and (lot := records.lots.get(part, StoredLot())).inside:
                steps[step] += _due_in_month(records, part, price)

    steps[Step.PAYMENTS_UNEXPLAINED] = Money((steps[Step.INVOICED] - _sum(steps, TO_INVOICED)).total)
    steps[Step.UNEXPLAINED] = steps[Step.SOLD] - _sum(steps, TO_SOLD)
    if not (is_dated_in_month or any(steps.values())):
        return None
    return _row(invoice.id, invoice, "deleted" if records.is_deleted else invoice.status, notes, steps)


def row_of_note(month: Month, note: CreditNote) -> Row | None:
    steps: Steps = defaultdict(Money)
    _add_notes(steps, month, [note])
    return _row(None, note, note.status, [note], steps) if any(steps.values()) else None


def money_of(document: Document) -> Money:
    return Money(document.total or 0, sum(line.tax_amount for line in document.line_items))


def _row(invoice_id: str | None, of: Document, status: str, notes: list[CreditNote], steps: Steps) -> Row:
    figures = {step: steps[step] for step in Step if steps.get(step)}
    note_ids = [note.id for note in notes]
    return Row(invoice_id, of.customer_id, from_unix(of.date), status, of.currency_code, note_ids, figures)


def _sum(steps: Steps, wanted: Iterable[Step]) -> Money:
    return sum((steps[step] for step in wanted if step in steps), Money())


def _dated_in(month: Month, notes: Iterable[CreditNote]) -> list[CreditNote]:
    return [note for note in notes if note.is_live and note.date in month.seconds]


def _add_notes(steps: Steps, month: Month, notes: Iterable[CreditNote]) -> None:
    for note in notes:
        if note.is_live:
            paid_out = sum(it.applied_amount for it in note.paid_out if it.applied_at in month.seconds)
            steps[Step.REFUNDS] += Money(paid_out)
            steps[Step.CREDIT_NOTES] += money_of(note) if note.date in month.seconds else Money()


def _adjustments(mirrored: MirroredInvoice) -> list[CreditNote]:
    return [note for note in mirrored.notes if note.type == "adjustment" and mirrored.is_live(note)]


def _add_payments(steps: Steps, month: Month, mirrored: MirroredInvoice) -> None:
    """Go from the payments that were applied in the month to the invoice's total."""
    invoice, end = mirrored.invoice, month.seconds.stop
    in_month = [it for it in invoice.successful_payments if it.applied_at in month.seconds]
    steps[Step.PAYMENTS] = Money(sum(it.applied_amount for it in in_month))
    recorded = {it.txn_id for it in in_month}
    steps[Step.SURPLUS] = Money(sum(it.surplus for it in mirrored.tenders if it.transaction_id in recorded))
    if invoice.date not in month.seconds:
        steps[Step.PAYMENTS_OF_OTHER_MONTHS] = -steps[Step.PAYMENTS]
        return
    if invoice.status in ("voided", "pending"):
        steps[Step.NOT_COLLECTED] = Money(invoice.total or 0)
        return

    steps[Step.NOT_COLLECTED] = Money(invoice.amount_due or 0)
    for link in invoice.successful_payments:
        if link.applied_at not in month.seconds:
            step = Step.NOT_COLLECTED if link.applied_at >= end else Step.PAYMENTS_OF_OTHER_MONTHS
            steps[step] += Money(link.applied_amount)
    for credit in invoice.applied_credits:
        if credit.cn_status != "voided":
            step = Step.NOT_COLLECTED if credit.applied_at >= end else Step.CREDIT_APPLIED
            steps[step] += Money(credit.applied_amount)
    for note in _adjustments(mirrored):
        step = Step.NOT_COLLECTED if mirrored.entered_at(note) >= end else Step.ADJUSTED
        steps[step] += Money(note.total or 0)


def _prices(records: InvoiceRecords) -> dict[str, Price]:
    """Return each lot's price after any waiver. A lot that exists keeps the price that it was opened at."""
    mirrored = records.mirrored
    amounts = _amounts_at(mirrored, mirrored.price) if mirrored.price != mirrored.invoice.total else {}
    amounts |= {part: lot.paid_amount for part, lot in records.lots.items()}
    prices = lot_prices(mirrored.invoice, mirrored.terms)
    return {part: price.costing(amounts.get(part, price.amount)) for part, price in prices.items()}


def _amounts_at(mirrored: MirroredInvoice, total: int) -> dict[str, int]:
    """Return what each lot costs if waivers bring the invoice down to this total."""
    invoice, amounts = mirrored.invoice, {}
    values = values_of(invoice, total)
    for key, at in earning_lines(invoice).items():
        if terms := mirrored.terms.get(key):
            for part, price in line_prices(key, invoice.line_items[at], values[at], terms).items():
                amounts[part] = price.amount
    return amounts


def _waivers_since_opening(records: InvoiceRecords, prices: Mapping[str, Price]) -> Money:
    """Return what lots cost beyond today's price, as a waiver was undone or raised after they were opened.

    A price that none of the invoice's waivers accounts for is left to be unexplained.
    """
    mirrored = records.mirrored
    totals = {mirrored.invoice.total or 0}
    for note in mirrored.notes:
        if note.is_waiver:
            totals |= {total - (note.total or 0) for total in totals}
    if len(totals) == 1:
        return Money()
    today = _prices(InvoiceRecords(mirrored))
    possible = [_amounts_at(mirrored, total) for total in totals]
    difference = Money()
    for part, price in prices.items():
        if any(amounts[part] == price.amount for amounts in possible):
            difference += Money(price.amount - today[part].amount, price.tax - today[part].tax)
    return difference


def _add_invoice(steps: Steps, month: Month, records: InvoiceRecords, prices: Mapping[str, Price]) -> None:
    """Go from the total of an invoice of this month to what the month sold of it."""
    mirrored, invoice, end = records.mirrored, records.mirrored.invoice, month.seconds.stop
    whole = steps[Step.INVOICED] = money_of(invoice)
    steps[Step.DISCOUNTS] = Money(sum(line.discount_amount for line in invoice.line_items))
    was_granted = any(lot.before or lot.inside for lot in records.lots.values())
    was_paid = invoice.is_paid and mirrored.became_paid_at < end
    if not (was_granted or was_paid):
        was_voided = invoice.status == "voided" and invoice.changed_at < end
        steps[Step.VOIDED if was_voided else Step.UNPAID] = -whole
        return
    price = whole.resized(mirrored.price) + _waivers_since_opening(records, prices)
    steps[Step.WAIVED] = price - whole
    # Before there is a cut-over, nothing is frozen, and all is the old system's.
    is_old = mirrored.paid_before_start is not False

    keys = {position: key for key, position in earning_lines(invoice).items()}
    values = zip(values_of(invoice, invoice.total or 0), values_of(invoice, mirrored.price), strict=True)
    parts: list[Money] = []
    for position, (full, value) in enumerate(values):
        key = keys.get(position)
        terms = mirrored.terms.get(key or "")
        if terms is None:
            parts.append(Money(round(full), invoice.line_items[position].tax_amount).resized(round(value)))
            step = Step.NO_CREDITS if key is None else Step.BEFORE_CUT_OVER if is_old else Step.UNPRICED
            steps[step] -= parts[-1]
    lost = Money()
    for part, lot_price in prices.items():
        parts.append(Money(lot_price.amount, lot_price.tax))
        if lot_price.credits:
            lost += _add_lot(steps, records, part, lot_price)
        else:
            is_unstated = part in mirrored.terms and mirrored.terms[part].is_unstated
            step = Step.BEFORE_CUT_OVER if is_old else Step.UNPRICED if is_unstated else Step.NO_CREDITS
            steps[step] -= parts[-1]

    rounding = sum(parts, Money()) - price
    if not any(parts):  # Its lines cost nothing, or Chargebee gave none.
        steps[Step.NO_CREDITS] += rounding
    elif max(abs(rounding.total), abs(rounding.tax)) <= len(parts):
        steps[Step.ROUNDING] += rounding
    _add_losses(steps, mirrored, end, lost, prices.values())


def _add_lot(steps: Steps, records: InvoiceRecords, part: str, price: Price) -> Money:
    """Account for a lot's credits. Returns the worth of those that nobody was ever to be granted."""
    lot, worth = records.lots.get(part, StoredLot()), price.money_of
    if part in records.not_due and not (lot.before or lot.inside):
        steps[Step.GRANTED_IN_OTHER_MONTHS] -= worth(records.not_due[part])
        return worth(price.credits) - worth(records.not_due[part])
    old = records.old_system.get(part, 0)
    elsewhere, kept = worth(lot.before) + worth(lot.after), worth(old + _ever_due(records, part, price))
    steps[Step.BEFORE_CUT_OVER] -= worth(old)
    steps[Step.GRANTED_IN_OTHER_MONTHS] -= elsewhere
    # Valuing a lot's credits in several portions can differ by a cent from valuing them together.
    steps[Step.ROUNDING] += worth(old) + elsewhere + _due_in_month(records, part, price) - kept
    return worth(price.credits) - kept


def _ever_due(records: InvoiceRecords, part: str, price: Price) -> int:
    """Return what the lot should have been granted in all: what it earns now, and what was taken back."""
    lot, earned = records.lots.get(part, StoredLot()), records.earned.get(part, 0)
    taken_back = max(0, lot.before + lot.inside + lot.after - lot.given)
    return min(earned + taken_back, max(earned, price.credits - records.old_system.get(part, 0)))


def _due_in_month(records: InvoiceRecords, part: str, price: Price) -> Money:
    lot = records.lots.get(part, StoredLot())
    due = _ever_due(records, part, price) - lot.before - lot.after
    return price.money_of(lot.opening + due) - price.money_of(lot.opening)


def _add_losses(
    steps: Steps, mirrored: MirroredInvoice, end: int, lost: Money, prices: Iterable[Price]
) -> None:
    """Name the causes of credits that were never granted. A part credit is not granted either."""
    if not lost:
        return
    adjusted = sum(note.total or 0 for note in _adjustments(mirrored) if not note.is_waiver)
    notes = (note for note in mirrored.live_notes if note.type != "adjustment")
    returned = sum(note.total or 0 for note in notes if mirrored.entered_at(note) < end)
    for tender in mirrored.tenders:
        returned += max(0, sum(it.amount for it in tender.reversals if it.at < end) - tender.surplus)
    for step, most in ((Step.WRITTEN_OFF, adjusted), (Step.RETURNED_BEFORE_GRANT, returned)):
        share = lost.resized(max(0, min(lost.total, most)))
        steps[step] -= share
        lost -= share
    # More than that went back on another invoice, whose credit had paid this one, or after the month's end.
    a_credit_each = sum(price.amount // price.credits + 1 for price in prices if price.credits)
    steps[Step.ROUNDING if abs(lost.total) < a_credit_each else Step.RETURNED_BEFORE_GRANT] -= lost
