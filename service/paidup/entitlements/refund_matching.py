"""Matches each refund that is recorded in Chargebee to the payment that it refunds. No I/O.

A reversal at Primer already belongs to its payment. A Chargebee refund may be a record of that reversal,
which must not take credits twice, or a refund of other money. A "card" is a Primer payment; any other
payment is "offline". The evidence, strongest first:

    1. reference          its reference contains a Primer payment's id
    2. stored match       an earlier run matched the refund for good
    3. refunded offline   its `refunded_txn_id` is an offline payment
    4. method             it went back by the method of an offline payment behind its invoice
    5. refunded card      its `refunded_txn_id` is a card, its method fits, and Primer shows a reversal
    6. amount             it equals a reversal of a card behind its invoice
    7. amount elsewhere   it equals a recent reversal of any of the account's cards
    8. remainder          cards with unmatched reversals, then offline payments, then the only card

Each rule sees every refund before the next rule runs, and may match part of one. A match that could as
well be another payment's takes the smaller clawback, and becomes the finding `ambiguous_refund`.
"""

import hashlib
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field

from paidup.entitlements.model import (
    AccountFacts,
    Refund,
    RefundMatch,
    ReversalKind,
    Tender,
    TransactionFacts,
)
from paidup.entitlements.periods import DAY

# How long before or after a reversal rule 7 accepts a refund. Staff catch up at a month's end.
_BEFORE_SECONDS, _AFTER_SECONDS = 3 * DAY, 45 * DAY
# Chargebee has no "card" among its offline methods, so a card payment's refund is entered as one of these.
_CARD_METHODS = ("other", "chargeback")
_RECORDED_KINDS = (ReversalKind.REFUND, ReversalKind.CHARGEBACK)
BY_REFERENCE, BY_REMAINDER = "reference", "payment"
_UNREAD = TransactionFacts()


@dataclass(frozen=True)
class Match:
    invoice_id: str
    note_id: str
    match: RefundMatch
    # No later fact could disprove it, so it is stored.
    is_final: bool = False
    is_ambiguous: bool = False
    # paidup entered the refund, on an unspent note.
    is_own: bool = False


@dataclass
class _Unmatched:
    invoice_id: str
    note_id: str
    refund: Refund
    facts: TransactionFacts
    rest: int
    # The payments whose money has reached its invoice, the nearest first.
    cards: list[Tender] = field(default_factory=list)
    offline_ids: list[str] = field(default_factory=list)


def match_refunds(account: AccountFacts) -> list[Match]:
    """Return the matches. What stays unmatched is a refund of card money that Primer does not show."""
    rules = _Rules(account)
    for rule in (
        rules.by_reference,
        rules.by_stored_match,
        rules.by_refunded_offline,
        rules.by_method,
        rules.by_refunded_card,
        rules.by_amount,
        rules.by_amount_elsewhere,
        rules.by_remainder,
    ):
        for refund in rules.refunds:
            if refund.rest:
                rule(refund)
    return rules.matches


class _Rules:
    def __init__(self, account: AccountFacts) -> None:
        self.matches: list[Match] = []
        self._account = account
        self._invoices = {invoice.id: invoice for invoice in account.invoices}
        self._cards = {tender.payment_id: tender for tender in account.tenders}
        self._matched: Counter[str] = Counter()
        self._applied: Counter[str] = Counter()
        self._paid_by: dict[str, list[str]] = defaultdict(list)
        for invoice in account.invoices:
            for application in invoice.applications:
                self._applied[application.transaction_id] += application.amount
        self.refunds = []
        for invoice_id, notes in sorted(account.live_notes().items()):
            for note in notes:
                for transfer in note.transfers:
                    self._paid_by[transfer.invoice_id].append(invoice_id)
                self.refunds += [
                    _Unmatched(invoice_id, note.id, it, account.transactions.get(it.id, _UNREAD), it.amount)
                    for it in note.refunds
                ]
        self.refunds.sort(key=lambda it: (it.refund.at, it.refund.id))
        for refund in self.refunds:
            self._find_payments(refund)

    def by_reference(self, refund: _Unmatched) -> None:
        """Outranks a stored match, which may predate the link to the named payment's invoice."""
        if card := self._card_named_by(refund.facts):
            self._add_match(refund, card.payment_id, BY_REFERENCE, is_final=True)

    def by_stored_match(self, refund: _Unmatched) -> None:
        for stored in self._account.matches:
            if stored.refund_id == refund.refund.id and (tender_id := self._tender_id(stored.tender_id)):
                self._add_match(refund, tender_id, stored.matched_by, stored.amount)

    def by_refunded_offline(self, refund: _Unmatched) -> None:
        refunded_id = self._tender_id(refund.facts.refunded_transaction_id)
        if refunded_id and refunded_id not in self._cards:
            self._add_match(
                refund, refunded_id, "refunded_transaction", self._unrefunded(refunded_id), is_final=True
            )

    def by_method(self, refund: _Unmatched) -> None:
        method = refund.facts.method
        for offline_id in refund.offline_ids if method and method not in _CARD_METHODS else ():
            if self._account.transactions.get(offline_id, _UNREAD).method == method:
                self._add_match(refund, offline_id, "method", self._unrefunded(offline_id), is_final=True)

    def by_refunded_card(self, refund: _Unmatched) -> None:
        """Chargebee fills in `refunded_txn_id` by itself, so Primer has to confirm it."""
        if refund.facts.method and refund.facts.method not in _CARD_METHODS:
            return  # A transfer is weaker evidence than another refund's exact amount, so it waits.
        if card := self._cards.get(self._tender_id(refund.facts.refunded_transaction_id) or ""):
            if self._fits_another_better(refund, card):
                return
            self._add_match(
                refund, card.payment_id, "refunded_transaction", self._unexplained(card), is_final=True
            )

    def by_amount(self, refund: _Unmatched) -> None:
        same = [card for card in refund.cards if self._has_reversal_of(card, refund.rest)]
        if card := min(same, key=lambda it: bool(it.own_note_ids), default=None):
            could_be_offline = refund.facts.method != "chargeback" and any(
                self._unrefunded(offline_id) >= refund.rest for offline_id in refund.offline_ids
            )
            # paidup may have recorded this card's reversal itself, and another card's may yet come.
            is_final = not (could_be_offline or card.own_note_ids)
            self._add_match(
                refund, card.payment_id, "amount", is_final=is_final, is_ambiguous=could_be_offline
            )

    def by_amount_elsewhere(self, refund: _Unmatched) -> None:
        """Staff may have picked the wrong invoice."""
        for card in self._cards_reversed_alike(refund):
            self._add_match(refund, card.payment_id, "amount", is_ambiguous=True)

    def by_remainder(self, refund: _Unmatched) -> None:
        has_choice = len(refund.cards) + sum(self._unrefunded(it) > 0 for it in refund.offline_ids) > 1
        for card in refund.cards:
            self._add_match(
                refund, card.payment_id, BY_REMAINDER, self._unexplained(card), is_ambiguous=has_choice
            )
        for offline_id in refund.offline_ids:
            self._add_match(refund, offline_id, BY_REMAINDER, self._unrefunded(offline_id))
        if len(refund.cards) == 1:
            self._add_match(refund, refund.cards[0].payment_id, BY_REMAINDER)
        elif not refund.cards:  # Such as credit that no payment is behind.
            self._add_match(refund, "", BY_REMAINDER)

    def _add_match(
        self,
        refund: _Unmatched,
        tender_id: str,
        matched_by: str,
        most: int | None = None,
        *,
        is_final: bool = False,
        is_ambiguous: bool = False,
    ) -> None:
        amount = refund.rest if most is None else min(refund.rest, most)
        if amount > 0:
            refund.rest -= amount
            is_own = self._is_own_record(refund, tender_id)
            self._matched[tender_id] += 0 if is_own else amount
            match = RefundMatch(refund.refund.id, tender_id, amount, matched_by)
            self.matches.append(
                Match(refund.invoice_id, refund.note_id, match, is_final, is_ambiguous, is_own)
            )

    def _fits_another_better(self, refund: _Unmatched, named: Tender) -> bool:
        """Whether the named card's reversals are too small or too late, and another's is exact."""

        def is_near(card: Tender) -> bool:
            return any(abs(it.at - refund.refund.at) <= _BEFORE_SECONDS for it in card.reversals)

        in_time = sum(it.amount for it in named.reversals if it.at <= refund.refund.at + _BEFORE_SECONDS)
        if refund.rest <= min(in_time, self._unexplained(named)):
            return False
        others = (it for it in self._cards_reversed_alike(refund) if it is not named)
        return any(is_near(it) or not is_near(named) for it in others)

    def _cards_reversed_alike(self, refund: _Unmatched) -> Iterator[Tender]:
        """Yield the account's cards that have a recent reversal of the refund's amount."""
        currency = self._invoices[refund.invoice_id].currency
        for card in self._account.tenders:
            delays = (refund.refund.at - it.at for it in card.reversals)
            is_recent = any(-_BEFORE_SECONDS <= delay <= _AFTER_SECONDS for delay in delays)
            is_alike = self._invoices[card.invoice_id].currency == currency
            if is_recent and is_alike and self._has_reversal_of(card, refund.rest):
                yield card

    def _is_own_record(self, refund: _Unmatched, tender_id: str) -> bool:
        """paidup's reference is `payment/kind/number`, and counts the payment's records."""
        if (card := self._cards.get(tender_id)) is None:
            return False
        numbers = range(1, len(self.refunds) + len(card.own_note_ids) + 1)
        references = (f"{tender_id}/{kind}/{number}" for kind in _RECORDED_KINDS for number in numbers)
        return any(_digest(it) in refund.facts.reference_digests for it in references)

    def _find_payments(self, refund: _Unmatched) -> None:
        """Collect the payments on the refund's invoice, and on each invoice whose credit paid it."""
        reached = [refund.invoice_id]
        for invoice_id in reached:
            reached += [it for it in dict.fromkeys(self._paid_by[invoice_id]) if it not in reached]
            being_recorded = [
                card.payment_id
                for card in self._account.tenders
                if card.invoice_id == invoice_id and card.transaction_id is None
            ]
            applied = [self._tender_id(it.transaction_id) for it in self._invoices[invoice_id].applications]
            for tender_id in filter(None, applied + being_recorded):
                if (card := self._cards.get(tender_id)) and card not in refund.cards:
                    refund.cards.append(card)
                elif not card and tender_id not in refund.offline_ids:
                    refund.offline_ids.append(tender_id)

    def _tender_id(self, any_id: str | None) -> str | None:
        """Resolve an id to a card or an offline payment. A transaction may be a card's record."""
        if any_id is None or any_id in self._cards:
            return any_id
        card = next((it for it in self._account.tenders if it.transaction_id == any_id), None)
        if card := card or self._card_named_by(self._account.transactions.get(any_id, _UNREAD)):
            return card.payment_id
        return any_id if any_id in self._applied else None

    def _card_named_by(self, facts: TransactionFacts) -> Tender | None:
        named = (it for it in self._account.tenders if _digest(it.payment_id) in facts.reference_digests)
        return next(named, None) if facts.reference_digests else None

    def _unrefunded(self, offline_id: str) -> int:
        return self._applied[offline_id] - self._matched[offline_id]

    def _unexplained(self, card: Tender) -> int:
        """Return the card's reversals beyond its surplus that no staff record matches yet."""
        return card.reversed_from_invoice - self._matched[card.payment_id]

    def _has_reversal_of(self, card: Tender, amount: int) -> bool:
        unexplained = self._unexplained(card)
        return 0 < amount <= unexplained and amount in (unexplained, *(it.amount for it in card.reversals))


def reference_digests(references: Iterable[str]) -> tuple[str, ...]:
    """Digest each reference and its words. A reference is free text, and may hold a name."""
    words = {
        word for text in references for word in (text, text.rsplit("/", 2)[0], *re.findall(r"[\w-]+", text))
    }
    return tuple(sorted(map(_digest, words)))


def _digest(word: str) -> str:
    return hashlib.sha256(word.encode()).hexdigest()[:16]
