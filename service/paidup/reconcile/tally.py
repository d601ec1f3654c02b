"""One order's money, as both providers see it. No I/O."""

from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from paidup.entitlements.grants import RecordedRefunds
from paidup.entitlements.model import ReversalKind
from paidup.payments.old_payments import match_unnamed
from paidup.payments.payment import Payment, State
from paidup.providers import currencies
from paidup.providers.chargebee.records import CreditNote, Invoice, Transaction
from paidup.reconcile.gaps import Totals


class Claim(msgspec.Struct, frozen=True, gc=False):
    """What a payment in Chargebee says of where it came from."""

    references: tuple[str, ...]
    names_primer: bool
    invoice_ids: tuple[str, ...]

    @classmethod
    def of(cls, transaction: Transaction) -> "Claim":
        return cls(
            tuple(transaction.references),
            transaction.names_primer,
            tuple(link.invoice_id for link in transaction.linked_invoices),
        )


@dataclass
class Tally:
    # By id: each payment, and its money as if Chargebee had recorded its returns.
    payments: dict[str, tuple[Payment, Totals]] = field(default_factory=dict)
    # The rest is in the invoice's currency.
    currency: str = ""
    # By transaction: what is on the invoice in Primer's name, with no payment of this order behind it.
    unbacked: dict[str, int] = field(default_factory=dict)
    # How much more Chargebee has given back than Primer; or less, if negative.
    over_returned: int = 0
    # What Primer is about to give back: pending refunds and open disputes.
    returning: int = 0

    def unrecorded(self, payment_id: str) -> int:
        """Negative if more is recorded than was paid."""
        return self.payments[payment_id][1].difference

    @property
    def ties_out(self) -> bool:
        return not (self.unbacked or self.over_returned or any(map(self.unrecorded, self.payments)))

    def totals(self, counts: Callable[[Payment], bool]) -> dict[str, Totals]:
        """A payment that disagrees always counts, so that the gaps explain the totals."""
        totals: dict[str, Totals] = defaultdict(Totals)
        for payment, money in self.payments.values():
            if (money.settled or money.recorded) and (counts(payment) or not self.ties_out):
                totals[payment.currency].add(money)
        if self.unbacked or self.over_returned:
            totals[self.currency].add(
                Totals(recorded=sum(self.unbacked.values()), returned_in_chargebee=self.over_returned)
            )
        return totals


def tally(
    invoice: Invoice | None,
    payments: Sequence[Payment],
    claims: Mapping[str, Claim],
    notes: Sequence[CreditNote],
    matched: RecordedRefunds | None,
    cut_over: datetime | None,
) -> Tally:
    result = Tally(currency=invoice.currency_code if invoice else "")
    recorded: Counter[str] = Counter()
    links = invoice.successful_payments if invoice else []
    behind = {link.txn_id: payment_behind(link.txn_id, claims.get(link.txn_id), payments) for link in links}
    unnamed = {
        link.txn_id: link.applied_amount
        for link in links
        if behind[link.txn_id] is None and link.txn_id in claims and not claims[link.txn_id].references
    }
    behind |= match_unnamed(unnamed, (it for it in payments if it not in behind.values()), cut_over)
    for link in links:
        claim, payment = claims.get(link.txn_id), behind[link.txn_id]
        if payment and payment.currency == result.currency and currencies.is_supported(payment.currency):
            recorded[payment.id] += link.applied_amount
        elif payment is None and claim and claim.names_primer:
            result.unbacked[link.txn_id] = link.applied_amount

    due = 0
    for payment in payments:
        is_ours = payment.paid_at and not payment.has_failed and payment.state is not State.FOREIGN
        settled, returned = (payment.amount, payment.gone_for_good) if is_ours else (0, 0)
        # Returned money comes first from the part that was never recorded.
        from_invoice = max(0, returned - max(0, settled - recorded[payment.id]))
        result.payments[payment.id] = (payment, Totals(settled, returned, recorded[payment.id], from_invoice))
        due += from_invoice
        withheld = sum(money.amount for money in payment.returns if money.kind is ReversalKind.OPEN_DISPUTE)
        result.returning += payment.refunding + withheld

    paid_out = sum(note.amount_refunded for note in notes if note.is_live or (invoice and invoice.deleted))
    if matched:
        paid_out += matched.on_other_invoices - matched.of_other_money
    over = paid_out - due
    if invoice and invoice.deleted:  # Nothing more can be recorded on it.
        over = max(0, over)
    # Chargebee cannot count a currency's third decimal.
    result.over_returned = over if abs(over) >= currencies.chargebee_unit(result.currency) else 0
    return result


def payment_behind(transaction_id: str, claim: Claim | None, payments: Sequence[Payment]) -> Payment | None:
    for payment in payments:
        if payment.transaction_id == transaction_id or (claim and payment.id in claim.references):
            return payment
    return None
