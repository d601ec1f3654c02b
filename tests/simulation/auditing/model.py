"""What each invoice should have earned, by the rules of docs/credits.md, from the books as they are now.

It takes the catalog's present rates, and the cut-over to precede everything in the books.
"""

import math
from collections import Counter, defaultdict
from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction

from dateutil.relativedelta import relativedelta

DAY = 86_400
FAILED = ("DECLINED", "FAILED", "CANCELLED")


@dataclass(frozen=True)
class Earning:
    """`least` and `most` differ only where the rules leave a doubt; see `_periods` and `_earning`."""

    least: int = 0
    most: int = 0
    keeps_value: bool = False


@dataclass(frozen=True)
class Returned:
    gone: int
    withheld: int


@dataclass(frozen=True)
class Sums:
    """Of one invoice. Its `value` is what was paid of it and not credited back."""

    value: int
    at_primer: int
    in_cash: int
    paid_for: list[tuple[str, int]]
    has_notes: bool


def returned(payment, dispute_events):
    """What has gone back for good and what a bank is holding, together never more than was paid."""
    whole = payment["amount"]
    if payment["status"] in FAILED:
        return Returned(whole, 0)
    gone = sum(
        each["amount"]
        for each in payment["transactions"]
        if each["transactionType"] == "REFUND" and each["processorStatus"] == "SETTLED"
    )
    withheld = 0
    disputes = defaultdict(list)
    for dispute_id, stage, status, amount in dispute_events:
        if stage != "RETRIEVAL":
            disputes[dispute_id].append((stage, status, amount))
    for events in disputes.values():
        amount = max((amount for _, _, amount in events if amount), default=whole)
        outcome = _outcome(events)
        gone += amount * (outcome == "lost")
        withheld += amount * (outcome == "open")
    return Returned(min(whole, gone), min(max(0, whole - gone), withheld))


def _outcome(events):
    first = {status for stage, status, _ in events if stage == "DISPUTE"}
    appeal = {status for stage, status, _ in events if stage == "PREARBITRATION"}
    losses = {"LOST", "ACCEPTED", "EXPIRED"}
    last = appeal or first
    if last & losses or (first & losses and "WON" not in appeal):
        return "lost"
    return "won" if last & {"WON", "CANCELLED"} else "open"


def earnings(books, disputes):
    """By invoice. Oldest first, since money returned beyond an invoice's value falls on later ones."""
    earned, inherited = {}, Counter()
    sums = {it["id"]: _sums(books, it, disputes) for it in books.invoices.values() if not it["deleted"]}

    def already_shown(invoice_id):
        """Refunds that Chargebee has there, or further on, and that no money at Primer accounts for yet."""
        if (its := sums.get(invoice_id)) is None:
            return 0
        further = 0
        if its.value <= max(0, its.at_primer - its.in_cash):  # It keeps nothing, whatever it inherits.
            further = its.value + sum(min(amount, already_shown(paid)) for paid, amount in its.paid_for)
        return max(0, its.in_cash + further - its.at_primer - inherited[invoice_id])

    for invoice in books.invoices.values():
        earned[invoice["id"]] = Earning()
        if (its := sums.get(invoice["id"])) is None:
            continue
        kept = its.value - max(0, inherited[invoice["id"]] + its.at_primer - its.in_cash)
        if invoice["status"] == "paid":
            earned[invoice["id"]] = _earning(books, invoice, max(0, kept), is_pro_rata=not its.has_notes)
        rests = []
        for paid, amount in its.paid_for:
            matched = min(max(0, -kept), amount, already_shown(paid))
            inherited[paid] += matched
            kept += matched
            rests.append((paid, amount - matched))
        for paid, amount in rests:
            inherited[paid] += min(max(0, -kept), amount)
            kept += min(max(0, -kept), amount)
    return earned


def _sums(books, invoice, disputes):
    notes = [note for note in books.notes_of[invoice["id"]] if not _only_repeats_primer(books, note)]
    spent = sorted(
        (it["allocated_at"], int(it["invoice_id"]), it["allocated_amount"])
        for note in notes
        for it in note["allocations"]
        if it["invoice_id"] != invoice["id"]  # An adjustment pays the invoice that it is for.
    )
    return Sums(
        value=max(0, invoice["total"] - invoice["amount_due"] - sum(note["total"] for note in notes)),
        at_primer=_returned_from(books, invoice, disputes),
        in_cash=sum(note["amount_refunded"] + note["amount_available"] for note in notes),
        paid_for=[(str(paid), amount) for _, paid, amount in spent],
        has_notes=bool(notes),
    )


def _returned_from(books, invoice, disputes):
    """Returned money comes first from the part of a payment that is not on the invoice.

    A record that has strayed from another invoice keeps its credits, and has to be a finding.
    """
    total = 0
    for link in invoice["linked_payments"]:
        payment = books.payment_named_by(books.transactions[link["txn_id"]])
        if payment and link["txn_status"] == "success" and books.invoice_for(payment) is invoice:
            back = returned(payment, disputes.get(payment["id"], ()))
            total += max(0, back.gone + back.withheld - (payment["amount"] - link["applied_amount"]))
    return total


def _only_repeats_primer(books, note):
    """Whether the note was raised just to record a refund or chargeback."""
    refunds = [books.transactions[link["txn_id"]] for link in note["linked_refunds"]]
    return note["reason_code"] in ("other", "chargeback") and any(
        books.payment_named_by(refund) and (refund["amount"], refund["date"]) == (note["total"], note["date"])
        for refund in refunds
    )


def _earning(books, invoice, kept, is_pro_rata):
    lines = [(line["amount"], *_full_credits(books, line)) for line in invoice["line_items"]]
    share = Fraction(kept, invoice["total"]) if invoice["total"] else 1
    if is_pro_rata or len(lines) == 1 or not share:
        least = sum(math.floor(least * share) for _, least, _ in lines)
        return Earning(least, sum(math.floor(most * share) for _, _, most in lines), share > 0)
    # Which of several lines a note falls on is not followed, so the cheapest and dearest credits bound it.
    cost = sum(amount for amount, _, _ in lines) * share
    least = min(least / amount for amount, least, _ in lines if amount) * cost
    most = max(most / amount for amount, _, most in lines if amount) * cost
    return Earning(max(0, math.floor(least) - len(lines) + 1), math.floor(most), True)


def _full_credits(books, line):
    if "entity_id" not in line:
        return Fraction(0), Fraction(0)
    price = books.prices[line["entity_id"]]
    credits = Fraction(books.setting_of(price["id"], "credits") or 0) * line["quantity"]
    if price["item_type"] == "charge":
        return credits, credits
    least, most = _periods(line["date_from"], line["date_to"], price)
    return credits * least, credits * most


def _periods(start, end, price):
    """A part period that is whole in some time zone, or for some anchor day, may count as whole."""
    period = relativedelta(**{f"{price['period_unit']}s": price["period"]})
    first, last = (datetime.fromtimestamp(moment, UTC) for moment in (start, end))
    count = 1
    while first + period * count < last and last - period * count > first:
        count += 1
    if first + period * count == last or last - period * count == first:
        return count, count
    part_end, part_start = last - period * (count - 1), last - period * count
    length = int((part_end - part_start).total_seconds())
    seconds = int((part_end - first).total_seconds())
    share = count - 1 + min(1, Fraction(seconds, length))
    doubt = 3601 + (3 * DAY if price["period_unit"] in ("month", "year") else 0)
    is_whole_days = abs(seconds - round(seconds / DAY) * DAY) <= 3601
    return share, count if is_whole_days and seconds >= length - doubt else share


def may_have_expired(books, invoice):
    """Whether any of its credits can expire, and the earliest that they could has come."""
    for line in invoice["line_items"]:
        rule = books.setting_of(line["entity_id"], "credits_expire") if "entity_id" in line else None
        if rule == "period_end" and line["date_to"] > line["date_from"]:
            # An early start moves the period, but not to before the invoice was raised.
            end = min(line["date_to"], invoice["date"] + line["date_to"] - line["date_from"] - 3 * DAY)
            if end <= books.now:
                return True
        elif isinstance(rule, int) and invoice["date"] + rule * DAY <= books.now:
            return True
    return False
