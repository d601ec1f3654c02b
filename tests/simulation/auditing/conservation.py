"""What credits have to stand for: money paid in, less money returned, less money that sits unapplied.

The sum is taken over a pool: invoices between which money has passed. What passed within a pool cancels
out, so nothing here says which line holds it. Whether a refund in Chargebee was money going back, or only
the record of a refund at Primer, comes from the journal.
"""

import math
from collections import defaultdict
from dataclasses import dataclass

from tests.simulation.auditing.promises import promise_of


@dataclass(frozen=True)
class Pool:
    # More than one only if a subscription has moved.
    accounts: set[str]
    invoices: list[dict]
    paid_in: int
    returned: int
    unapplied: int
    # What the story leaves open, in the customer's favour: so much more money may be on lines.
    doubt: int
    least: int
    most: int

    @property
    def account(self):
        return min(self.accounts)

    @property
    def name(self):
        ids = [invoice["id"] for invoice in self.invoices]
        return f"invoice{'s' * (len(ids) > 1)} {', '.join(ids)}"

    def __str__(self):
        due = self.least if self.least == self.most else f"{self.least} to {self.most}"
        doubt = f", {self.doubt} in doubt" * bool(self.doubt)
        return f"{due} ({self.paid_in} paid in, {self.returned} returned, {self.unapplied} unapplied{doubt})"


def pools_of(books, stored):
    """A deleted customer has none."""
    return [
        _pool(books, stored, invoices)
        for invoices in _linked_invoices(books)
        if not books.is_deleted(invoices[0]["customer_id"])
    ]


def _linked_invoices(books):
    """Those that share a payment or a credit note."""
    group_of = {invoice_id: [invoice_id] for invoice_id in books.invoices}
    sharing = defaultdict(list)
    for invoice_id, invoice in books.invoices.items():
        for tender, _ in books.tenders_on(invoice):
            sharing[tender["id"]].append(invoice_id)
        for note in books.notes_of[invoice_id]:
            sharing[note["id"]] = [invoice_id, *(each["invoice_id"] for each in note["allocations"])]
    for first, *others in sharing.values():
        for other in others:
            if group_of[other] is not (group := group_of[first]):
                group += group_of[other]
                group_of |= dict.fromkeys(group, group)
    groups = {id(group): group for group in group_of.values()}.values()
    return [[books.invoices[invoice_id] for invoice_id in group] for group in groups]


def _pool(books, stored, invoices):
    accounts = set().union(*map(books.earners_of, invoices))
    user_ids = set().union(*map(books.journal.ids_of, accounts))
    tenders, applied = {}, defaultdict(dict)
    for invoice in invoices:
        for tender, amount in books.tenders_on(invoice):
            tenders[tender["id"]] = tender
            applied[tender["id"]][invoice["id"]] = applied[tender["id"]].get(invoice["id"], 0) + amount

    paid_in = returned = unapplied = off_cards = unplaced = 0
    missing = defaultdict(int)  # By invoice: money that Chargebee has on it, and that Primer has sent back.
    for tender_id, tender in tenders.items():
        on_invoices = sum(applied[tender_id].values())
        amount, back = on_invoices, 0
        if tender_id in books.payments:
            amount, back = tender["amount"], books.journal.returned(tender).total
            off_cards += max(back, amount - on_invoices)
        paid_in, returned = paid_in + amount, returned + back
        unapplied += max(0, amount - back - on_invoices)
        short = max(0, on_invoices - (amount - back))
        if len(applied[tender_id]) == 1:
            missing[next(iter(applied[tender_id]))] += short
        else:
            unplaced += short

    idle = unnamed = doubt = 0
    for invoice in invoices:
        refunds = books.offline_refunds_on(invoice)
        paid_out = sum(refund["amount"] for refund in refunds)
        returned += paid_out
        unnamed += sum(it["amount"] for it in refunds if not books.is_plainly_offline(it, invoice))
        if stored.has_finding_for(user_ids, "ambiguous_refund"):
            off_cards, unnamed = off_cards + paid_out, unnamed + paid_out
        left = sum(amount for _, amount in books.tenders_on(invoice))
        left -= missing[invoice["id"]] + paid_out + _spent_elsewhere(books, invoice)
        if invoice["status"] == "paid":
            fewest, most = _unspent_credit(books, invoice, missing[invoice["id"]])
            idle, doubt = idle + most, doubt + most - fewest
            unplaced += max(0, -left - invoice["credits_applied"])
        else:
            # Its unspent notes can exceed its payments. The rest is credit that other invoices gave it.
            waiting = sum(note["amount_available"] for note in books.notes_of[invoice["id"]])
            of_others = min(invoice["credits_applied"], max(0, waiting - max(0, left)))
            idle, doubt = idle + max(0, left) + of_others, doubt + of_others
            unplaced += max(0, -left)

    # A refund by hand of a card payment looks like the record of one at Primer. And no rule says whether
    # money that went back from beyond its invoice comes out of other invoices' lines or their idle money.
    doubt += min(unnamed, off_cards) + min(unplaced, idle)
    kept = paid_in - returned - unapplied - idle
    least, most = _credits_for(books, invoices, missing, max(0, kept), max(0, kept + doubt))
    least_free, most_free = _credits_for_nothing(books, invoices)
    least, most = least + least_free, most + most_free
    return Pool(accounts, invoices, paid_in, returned, unapplied + idle, doubt, least, most)


def _unspent_credit(books, invoice, missing):
    """The least and the most with money behind it. It has none once that has gone back, unrecorded."""
    notes = books.notes_of[invoice["id"]]
    waiting, shown_here = sum(note["amount_available"] for note in notes), _copied_onto(books, notes)
    records = (it for tender, _ in books.tenders_on(invoice) for it in books.refund_records_of[tender["id"]])
    shown = max(shown_here, sum(record["amount"] for record in records))
    fewest, most = (max(0, waiting - max(0, missing - each)) for each in (shown_here, shown))
    return fewest, most + _paid_out_in_vain(books, invoice, missing)


def _paid_out_in_vain(books, invoice, missing):
    """Credit that a chargeback paid out before it was overturned. It is neither spendable nor gone."""
    notes = books.notes_of[invoice["id"]]
    credit = [note for note in notes if not books.is_only_a_refund(note)]
    return min(max(0, _copied_onto(books, notes) - missing), _copied_onto(books, credit))


def _copied_onto(books, notes):
    return sum(it["amount"] for note in notes for it in books.refunds_on(note) if books.payment_behind(it))


def _spent_elsewhere(books, invoice):
    """Credit that is on an unpaid invoice has not been spent yet."""
    return sum(
        each["allocated_amount"]
        for note in books.notes_of[invoice["id"]]
        for each in note["allocations"]
        if books.invoices[each["invoice_id"]]["status"] == "paid"
    )


def _room_on(books, invoice, missing):
    """The most money that its lines can hold."""
    notes = [note for note in books.notes_of[invoice["id"]] if not books.is_only_a_refund(note)]
    credited = sum(note["amount_available"] + note["amount_refunded"] for note in notes)
    credited += _spent_elsewhere(books, invoice) - _paid_out_in_vain(books, invoice, missing)
    return max(0, invoice["total"] - invoice["amount_adjusted"] - credited)


def _credits_for(books, invoices, missing, least_money, most_money):
    """With one rate, this is money times that rate, less a credit of rounding for each line but one."""
    paid = [invoice for invoice in invoices if invoice["status"] == "paid" and invoice["total"]]
    rooms = [_room_on(books, invoice, missing[invoice["id"]]) for invoice in paid]
    cheap, dear, lines, least_to_come, most_to_come = [], [], 0, 0, 0
    for invoice, room in zip(paid, rooms, strict=True):
        promises = [it for line in invoice["line_items"] if (it := promise_of(books, invoice, line)).cost]
        low, high = _rates(invoice, promises)
        cheap.append((low, room))
        dear.append((high, room))
        lines += len(promises)
        if any(promise.due for promise in promises):
            due = [promise.due or (promise.least, promise.most) for promise in promises]
            holds_least = min(room, max(0, least_money - (sum(rooms) - room)))
            least_to_come += max(0, holds_least * high - sum(most for _, most in due))
            # Money that has gone can have come off the other lines, and left the months to come whole.
            monthly = [promise for promise in promises if promise.due]
            held = min(room, most_money) * low
            in_months = min(held, sum(it.least for it in monthly)) - sum(it.due[0] for it in monthly)
            most_to_come += max(0, held - sum(least for least, _ in due), in_months)
    cents = lines - 1 if lines else 0  # Chargebee rounds a note's share of each line.
    least = _fill(sorted(cheap), least_money - cents) - most_to_come
    most = _fill(sorted(dear, reverse=True), most_money) + cents * max(dear, default=(0,))[0] - least_to_come
    return max(0, math.floor(least) - cents), math.floor(most)


def _credits_for_nothing(books, invoices):
    """Of the lines that cost nothing. Only a checkout's are surely due, as a term may be billed again."""
    least = most = 0
    for invoice in (it for it in invoices if it["status"] == "paid"):
        is_ordered = not invoice["total"] and (invoice.get("first_invoice") or "po_number" in invoice)
        is_sure = is_ordered and invoice["id"] not in books.journal.disturbed
        for line in invoice["line_items"]:
            if not (promise := promise_of(books, invoice, line)).cost:
                fewest, utmost = promise.due or (promise.least, promise.most)
                least += math.floor(fewest) if is_sure else 0
                most += math.ceil(utmost)
    return least, most


def _rates(invoice, promises):
    """Credits for a unit of money. A note can name any of the lines."""
    if invoice["issued_credit_notes"] or invoice["adjustment_credit_notes"]:
        return min(it.least / it.cost for it in promises), max(it.most / it.cost for it in promises)
    total = invoice["total"]
    return sum(it.least for it in promises) / total, sum(it.most for it in promises) / total


def _fill(rates_and_rooms, money):
    credits = 0
    for rate, room in rates_and_rooms:
        credits += rate * max(0, min(room, money))
        money -= room
    return credits
