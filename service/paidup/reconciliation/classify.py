"""One order's money, as both providers see it. No I/O.

Turns one order's rehearsed repair and its tally into gaps, one for each cause. No I/O.

Every difference in the tally is given to the gap that causes it. What none accounts for is a gap too.
"""

from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from datetime import datetime

import msgspec

from paidup.entitlements.grants import RecordedRefunds
from paidup.entitlements.model import ReversalKind
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import to_unix
from paidup.payments.cutover import match_unnamed
from paidup.payments.decisions import PAYMENT_FINDINGS
from paidup.payments.model import Payment, State
from paidup.providers import currencies
from paidup.providers.chargebee.records import CreditNote, Invoice, Resource, Transaction
from paidup.reconciliation.model import (
    NOT_GAPS,
    RECORDING,
    REFUSALS,
    Action,
    Gap,
    GapKind,
    GapState,
    Plan,
    Step,
    Totals,
)
from paidup.reconciliation.scope import Scope

_OURS_TO_JUDGE = (FindingKind.RECORDED_NOT_SETTLED, FindingKind.REFUNDED_ONLY_IN_CHARGEBEE)
_WHY_UNRECORDED = {GapKind.NOT_RECORDED, *PAYMENT_FINDINGS} - {FindingKind.UNDERPAYMENT}
_WHY_NOT_RETURNED = (
    GapKind.RETURN_NOT_APPLIED,
    FindingKind.RETURN_NOT_RECORDED,
    FindingKind.RETURN_EXCEEDS_INVOICE,
    FindingKind.AMBIGUOUS_REFUND,
)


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
        settled, returned = (payment.amount, payment.finally_reversed) if is_ours else (0, 0)
        # Returned money comes first from the part that was never recorded.
        from_invoice = max(0, returned - max(0, settled - recorded[payment.id]))
        result.payments[payment.id] = (payment, Totals(settled, returned, recorded[payment.id], from_invoice))
        due += from_invoice
        withheld = sum(money.amount for money in payment.reversals if money.kind is ReversalKind.OPEN_DISPUTE)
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


@dataclass(frozen=True)
class OrderFacts:
    scope: Scope
    plan: Plan
    money: Tally
    claims: Mapping[str, Claim]
    stale: list[Resource]
    # Findings, and whether each is dismissed: as they are stored, and as they will be after the repair.
    stored: list[tuple[Finding, bool]]
    foreseen: list[tuple[Finding, bool]]
    # Whatever changed after this may still be on its way through the service.
    recent_after: float

    @property
    def invoice_id(self) -> str | None:
        return next(iter(self.scope.invoices), None)

    def steps(self, *actions: Action) -> list[Step]:
        return [step for step in self.plan.steps if step.action in actions]


@dataclass
class Classified:
    gaps: list[Gap] = field(default_factory=list)
    in_flight: list[Gap] = field(default_factory=list)
    # Every finding that holds, be it a gap or not.
    holding: list[Finding] = field(default_factory=list)
    # Given back in Chargebee while Primer is still at it.
    awaited_from_primer: int = 0

    def add_in_flight_to(self, totals: dict[str, Totals], currency: str) -> None:
        for gap in self.in_flight:
            if gap.currency and gap.difference:
                totals[gap.currency].in_flight += gap.difference
        if self.awaited_from_primer:
            totals[currency].in_flight += self.awaited_from_primer


def classify(case: OrderFacts) -> Classified:
    money = case.money
    result = Classified(awaited_from_primer=min(max(0, money.over_returned), money.returning))
    standing = [entry for entry in case.foreseen if entry[0].kind not in _OURS_TO_JUDGE]
    # A rehearsal takes it that Chargebee will accept the record.
    to_record = {step.id for step in case.steps(*RECORDING)}
    standing += [
        (found, dismissed)
        for found, dismissed in case.stored
        if REFUSALS.get(found.kind) is GapKind.NOT_RECORDED and found.subject in to_record
    ]
    # What Chargebee has refused needs a person, and its finding stands for the gap.
    refused = {(REFUSALS.get(found.kind), found.subject) for found, _ in standing}
    gaps = [gap for gap in _repairable(case) if gap.key not in refused] + [
        Gap.of_finding(found, is_dismissed=dismissed)
        for found, dismissed in standing
        if found.kind not in NOT_GAPS
    ]

    recorded_too_much = sum(money.unbacked.values())
    for payment, _ in money.payments.values():
        unrecorded = money.unrecorded(payment.id)
        if unrecorded > 0:
            _give_unrecorded(case, gaps, payment, unrecorded)
        elif not (
            payment.has_failed
            and _give(gaps, (GapKind.RETURN_NOT_APPLIED, FindingKind.UNDO_REFUSED), unrecorded)
        ):
            recorded_too_much -= unrecorded
    ours = []
    if recorded_too_much:
        ours.append((_recorded_not_settled(case, recorded_too_much), -recorded_too_much))
    over_returned = money.over_returned - result.awaited_from_primer
    if over_returned > 0 and not _give(gaps, [FindingKind.RETURN_OVER_RECORDED], over_returned):
        ours.append((_refunded_only_in_chargebee(case, over_returned), over_returned))
    if over_returned < 0 and not _give(gaps, _WHY_NOT_RETURNED, over_returned):
        gaps.append(_unexplained(case, case.invoice_id or "", over_returned, money.currency))
    for found, difference in ours:
        dismissed = any(
            was and (old.kind, old.amount) == (found.kind, found.amount) for old, was in case.stored
        )
        gaps.append(Gap.of_finding(found, is_dismissed=dismissed))
        gaps[-1].difference = difference

    result.holding = [found for found, _ in (*standing, *ours)]
    for gap in gaps:
        (result.in_flight if _is_in_flight(case, gap) else result.gaps).append(gap)
    return result


def _repairable(case: OrderFacts) -> list[Gap]:
    """One fault takes several steps to repair. The first link that is missing names the gap."""
    credits = sum(step.credits for step in case.plan.steps)
    returns = case.steps(Action.RECORD_RETURN, Action.UNDO_PAYMENT)
    postings = case.steps(Action.GRANT_CREDITS, Action.TAKE_BACK_CREDITS)
    starts = case.steps(Action.START_SUBSCRIPTION)
    gaps = [_gap(case, GapKind.NOT_LINKED, step.id, [step]) for step in case.steps(Action.LINK_PAYMENT)]
    if records := case.steps(*RECORDING):
        gaps += [_gap(case, GapKind.NOT_RECORDED, step.id, [step]) for step in records[:-1]]
        steps = [records[-1], *postings, *returns, *starts]
        return [*gaps, _gap(case, GapKind.NOT_RECORDED, records[-1].id, steps, credits)]

    has_news_of_returns = any(
        case.scope.payments[step.id].has_reversals for step in case.steps(Action.ADVANCE_PAYMENT)
    )
    if returns or (postings and has_news_of_returns):
        gaps.append(
            _gap(case, GapKind.RETURN_NOT_APPLIED, (returns + postings)[0].id, postings + returns, credits)
        )
    elif postings:
        gaps.append(_gap(case, GapKind.CREDITS_DIFFER, case.invoice_id or postings[0].id, postings, credits))
    gaps += [_gap(case, GapKind.STILL_PARKED, step.id, [step]) for step in starts]
    if case.stale and not gaps:
        names = ", ".join(f"{resource.NAME} {resource.id}" for resource in case.stale)
        step = Step(
            Action.REFRESH_MIRROR, "", f"paidup's copy of {names} is behind", "copy it from Chargebee"
        )
        gaps.append(_gap(case, GapKind.STALE_MIRROR, case.invoice_id or case.stale[0].id, [step]))
    return gaps


def _gap(case: OrderFacts, kind: GapKind, subject: str, steps: list[Step], credits: int = 0) -> Gap:
    is_a_payment_s = kind in (GapKind.NOT_RECORDED, GapKind.NOT_LINKED)
    payment = case.scope.payments.get(subject) if is_a_payment_s else None
    if kind is GapKind.RETURN_NOT_APPLIED:
        payment = next((p for p in case.scope.payments.values() if p.has_reversals), None)
    invoice = case.scope.invoices.get(case.invoice_id or "")
    amount = invoice.total if invoice else None
    if payment:
        amount = payment.amount if is_a_payment_s else sum(money.amount for money in payment.reversals)
    remedies = "; ".join(step.remedy for step in steps)
    return Gap(
        kind,
        GapState.REPAIRABLE,
        subject,
        case.scope.user_id or None,
        case.invoice_id,
        payment.id if payment else None,
        amount,
        invoice.currency_code if invoice else payment.currency if payment else None,
        credits=credits,
        evidence={"missing": [step.missing for step in steps], **_sides(case)},
        repair=f"{remedies[0].upper()}{remedies[1:]}.",
    )


def _give(gaps: list[Gap], kinds: Collection[str], difference: int) -> bool:
    cause = next((gap for gap in gaps if gap.kind in kinds), None)
    if cause:
        cause.difference += difference
    return cause is not None


def _give_unrecorded(case: OrderFacts, gaps: list[Gap], payment: Payment, unrecorded: int) -> None:
    causes = [gap for gap in gaps if gap.subject == payment.id and gap.kind in _WHY_UNRECORDED]
    # An overpayment accounts for its surplus and no more, so it goes first.
    for gap in sorted(causes, key=lambda gap: gap.kind is not FindingKind.OVERPAYMENT):
        gap.difference = min(unrecorded, gap.amount or 0)
        unrecorded -= gap.difference
    if unrecorded:
        gaps.append(_unexplained(case, payment.id, unrecorded, payment.currency))


def _recorded_not_settled(case: OrderFacts, amount: int) -> Finding:
    unbacked = {each: list(case.claims[each].references) for each in case.money.unbacked}
    return _finding(case, FindingKind.RECORDED_NOT_SETTLED, amount, references_of_no_such_payment=unbacked)


def _refunded_only_in_chargebee(case: OrderFacts, amount: int) -> Finding:
    notes = {note.id: getattr(note, "amount_refunded", 0) for note in case.scope.others}
    return _finding(case, FindingKind.REFUNDED_ONLY_IN_CHARGEBEE, amount, refunded_on_credit_notes=notes)


def _finding(case: OrderFacts, kind: FindingKind, amount: int, **evidence: object) -> Finding:
    invoice_id, money = case.invoice_id or "", case.money
    on_invoice = [payment.id for payment, totals in money.payments.values() if totals.recorded]
    payment_id = on_invoice[0] if len(on_invoice) == 1 else None
    evidence |= _sides(case)
    return Finding(
        kind, invoice_id, case.scope.user_id, invoice_id, payment_id, amount, money.currency, evidence
    )


def _unexplained(case: OrderFacts, subject: str, difference: int, currency: str) -> Gap:
    return Gap(
        GapKind.UNEXPLAINED,
        GapState.NEEDS_A_PERSON,
        subject,
        case.scope.user_id or None,
        case.invoice_id,
        subject if subject in case.scope.payments else None,
        abs(difference),
        currency,
        difference,
        evidence=_sides(case),
        repair="The providers disagree for no known reason. Start with `paidup explain`.",
    )


def _sides(case: OrderFacts) -> dict[str, object]:
    return {
        "at_primer": [
            {
                "id": p.id,
                "status": p.primer_status,
                "amount": p.amount,
                "returned": money.returned,
                "recorded": money.recorded,
            }
            for p, money in case.money.payments.values()
        ],
        "in_chargebee": [
            {
                "id": invoice.id,
                "status": invoice.status,
                "total": invoice.total,
                "amount_due": invoice.amount_due,
            }
            for invoice in case.scope.invoices.values()
        ],
    }


def _is_in_flight(case: OrderFacts, gap: Gap) -> bool:
    if any((found.kind, found.subject) == gap.key for found, _ in case.stored):
        return False
    # A payment's gap is as old as the payment, whatever has happened to its invoice since.
    is_a_payment_s = gap.subject == gap.payment_id
    payments = [p for p in case.scope.payments.values() if p.id == gap.subject or not is_a_payment_s]
    times = [to_unix(payment.paid_at or payment.primer_created_at) for payment in payments]
    if not is_a_payment_s:
        times += [money.at for payment in payments for money in payment.reversals]
        times += [resource.changed_at for resource in case.scope.resources()]
    return max(times, default=0) > case.recent_after
