"""Tallies one order's money at both providers, and assigns each difference to a gap. No I/O."""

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

_FOUND_BY_TALLY = (FindingKind.RECORDED_NOT_SETTLED, FindingKind.REFUNDED_ONLY_IN_CHARGEBEE)
_CAUSES_OF_UNRECORDED = {GapKind.NOT_RECORDED, *PAYMENT_FINDINGS} - {FindingKind.UNDERPAYMENT}
_CAUSES_OF_UNREVERSED = (
    GapKind.RETURN_NOT_APPLIED,
    FindingKind.RETURN_NOT_RECORDED,
    FindingKind.RETURN_EXCEEDS_INVOICE,
    FindingKind.AMBIGUOUS_REFUND,
)


class Origin(msgspec.Struct, frozen=True, gc=False):
    """The Primer payments and the invoices that a Chargebee transaction names."""

    references: tuple[str, ...]
    names_primer: bool
    invoice_ids: tuple[str, ...]

    @classmethod
    def of(cls, transaction: Transaction) -> "Origin":
        return cls(
            tuple(transaction.references),
            transaction.names_primer,
            tuple(link.invoice_id for link in transaction.linked_invoices),
        )


@dataclass
class Tally:
    """One order's money, as Primer and Chargebee each have it."""

    # By id: each payment, and its totals as if Chargebee had recorded its reversals.
    payments: dict[str, tuple[Payment, Totals]] = field(default_factory=dict)
    # The rest is in the invoice's currency.
    currency: str = ""
    # By transaction: amounts that name Primer as their source, but match no payment of this order.
    unbacked: dict[str, int] = field(default_factory=dict)
    # How much more Chargebee has given back than Primer; or less, if negative.
    over_reversed: int = 0
    # What Primer is about to give back: pending refunds and open disputes.
    pending_reversals: int = 0

    def unrecorded(self, payment_id: str) -> int:
        """Return the amount paid but not recorded, which is negative if too much is recorded."""
        return self.payments[payment_id][1].difference

    @property
    def ties_out(self) -> bool:
        return not (self.unbacked or self.over_reversed or any(map(self.unrecorded, self.payments)))

    def totals(self, counts: Callable[[Payment], bool]) -> dict[str, Totals]:
        """Total the payments that `counts` accepts, or all of them if the order disagrees."""
        totals: dict[str, Totals] = defaultdict(Totals)
        for payment, money in self.payments.values():
            if (money.settled or money.recorded) and (counts(payment) or not self.ties_out):
                totals[payment.currency].add(money)
        if self.unbacked or self.over_reversed:
            totals[self.currency].add(
                Totals(recorded=sum(self.unbacked.values()), returned_in_chargebee=self.over_reversed)
            )
        return totals


@dataclass(frozen=True)
class OrderFacts:
    scope: Scope
    plan: Plan
    money: Tally
    origins: Mapping[str, Origin]
    stale: list[Resource]
    # Findings, and whether each is dismissed: as they are stored, and as they will be after the repair.
    stored: list[tuple[Finding, bool]]
    planned: list[tuple[Finding, bool]]
    # The service may still be working on anything that changed after this.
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
    # Every finding that still holds, whether or not it is a gap.
    findings: list[Finding] = field(default_factory=list)
    # Refunded in Chargebee, and still pending at Primer.
    awaited_from_primer: int = 0

    def add_in_flight_to(self, totals: dict[str, Totals], currency: str) -> None:
        for gap in self.in_flight:
            if gap.currency and gap.difference:
                totals[gap.currency].in_flight += gap.difference
        if self.awaited_from_primer:
            totals[currency].in_flight += self.awaited_from_primer


def tally(
    invoice: Invoice | None,
    payments: Sequence[Payment],
    origins: Mapping[str, Origin],
    notes: Sequence[CreditNote],
    matched: RecordedRefunds | None,
    cut_over: datetime | None,
) -> Tally:
    result = Tally(currency=invoice.currency_code if invoice else "")
    recorded: Counter[str] = Counter()
    links = invoice.successful_payments if invoice else []
    payment_of = {link.txn_id: payment_for(link.txn_id, origins.get(link.txn_id), payments) for link in links}
    unnamed = {
        link.txn_id: link.applied_amount
        for link in links
        if payment_of[link.txn_id] is None and link.txn_id in origins and not origins[link.txn_id].references
    }
    payment_of |= match_unnamed(unnamed, (it for it in payments if it not in payment_of.values()), cut_over)
    for link in links:
        origin, payment = origins.get(link.txn_id), payment_of[link.txn_id]
        if payment and payment.currency == result.currency and currencies.is_supported(payment.currency):
            recorded[payment.id] += link.applied_amount
        elif payment is None and origin and origin.names_primer:
            result.unbacked[link.txn_id] = link.applied_amount

    due = 0
    for payment in payments:
        is_ours = payment.paid_at and not payment.has_failed and payment.state is not State.FOREIGN
        settled, returned = (payment.amount, payment.finally_reversed) if is_ours else (0, 0)
        # A reversal comes first out of the part that was never recorded.
        from_invoice = max(0, returned - max(0, settled - recorded[payment.id]))
        result.payments[payment.id] = (payment, Totals(settled, returned, recorded[payment.id], from_invoice))
        due += from_invoice
        withheld = sum(money.amount for money in payment.reversals if money.kind is ReversalKind.OPEN_DISPUTE)
        result.pending_reversals += payment.refunding + withheld

    paid_out = sum(note.amount_refunded for note in notes if note.is_live or (invoice and invoice.deleted))
    if matched:
        paid_out += matched.on_other_invoices - matched.of_other_money
    over = paid_out - due
    if invoice and invoice.deleted:  # Nothing more can be recorded on it.
        over = max(0, over)
    # Chargebee cannot count a currency's third decimal.
    result.over_reversed = over if abs(over) >= currencies.chargebee_unit(result.currency) else 0
    return result


def payment_for(transaction_id: str, origin: Origin | None, payments: Sequence[Payment]) -> Payment | None:
    for payment in payments:
        if payment.transaction_id == transaction_id or (origin and payment.id in origin.references):
            return payment
    return None


def classify(facts: OrderFacts) -> Classified:
    """Turn an order's plan and tally into gaps, one per cause. A difference with no cause is a gap too."""
    money = facts.money
    result = Classified(awaited_from_primer=min(max(0, money.over_reversed), money.pending_reversals))
    expected = [entry for entry in facts.planned if entry[0].kind not in _FOUND_BY_TALLY]
    # The plan assumes that Chargebee accepts every record, so stored refusals are added back.
    to_record = {step.id for step in facts.steps(*RECORDING)}
    expected += [
        (found, dismissed)
        for found, dismissed in facts.stored
        if REFUSALS.get(found.kind) is GapKind.NOT_RECORDED and found.subject in to_record
    ]
    # A repair that Chargebee has refused needs a person, so its finding replaces the gap.
    refused = {(REFUSALS.get(found.kind), found.subject) for found, _ in expected}
    gaps = [gap for gap in _repairable_gaps(facts) if gap.key not in refused] + [
        Gap.of_finding(found, is_dismissed=dismissed)
        for found, dismissed in expected
        if found.kind not in NOT_GAPS
    ]

    recorded_too_much = sum(money.unbacked.values())
    for payment, _ in money.payments.values():
        unrecorded = money.unrecorded(payment.id)
        if unrecorded > 0:
            _assign_unrecorded(facts, gaps, payment, unrecorded)
        elif not (
            payment.has_failed
            and _assign(gaps, (GapKind.RETURN_NOT_APPLIED, FindingKind.UNDO_REFUSED), unrecorded)
        ):
            recorded_too_much -= unrecorded
    from_tally = []
    if recorded_too_much:
        from_tally.append((_recorded_not_settled(facts, recorded_too_much), -recorded_too_much))
    over_reversed = money.over_reversed - result.awaited_from_primer
    if over_reversed > 0 and not _assign(gaps, [FindingKind.RETURN_OVER_RECORDED], over_reversed):
        from_tally.append((_refunded_only_in_chargebee(facts, over_reversed), over_reversed))
    if over_reversed < 0 and not _assign(gaps, _CAUSES_OF_UNREVERSED, over_reversed):
        gaps.append(_unexplained(facts, facts.invoice_id or "", over_reversed, money.currency))
    for found, difference in from_tally:
        dismissed = any(
            was and (old.kind, old.amount) == (found.kind, found.amount) for old, was in facts.stored
        )
        gaps.append(Gap.of_finding(found, is_dismissed=dismissed))
        gaps[-1].difference = difference

    result.findings = [found for found, _ in (*expected, *from_tally)]
    for gap in gaps:
        (result.in_flight if _is_in_flight(facts, gap) else result.gaps).append(gap)
    return result


def _repairable_gaps(facts: OrderFacts) -> list[Gap]:
    """Group the plan's steps into gaps. A fault that takes several steps is named after the first."""
    credits = sum(step.credits for step in facts.plan.steps)
    reversals = facts.steps(Action.RECORD_RETURN, Action.UNDO_PAYMENT)
    postings = facts.steps(Action.GRANT_CREDITS, Action.TAKE_BACK_CREDITS)
    starts = facts.steps(Action.START_SUBSCRIPTION)
    gaps = [_gap(facts, GapKind.NOT_LINKED, step.id, [step]) for step in facts.steps(Action.LINK_PAYMENT)]
    if records := facts.steps(*RECORDING):
        gaps += [_gap(facts, GapKind.NOT_RECORDED, step.id, [step]) for step in records[:-1]]
        steps = [records[-1], *postings, *reversals, *starts]
        return [*gaps, _gap(facts, GapKind.NOT_RECORDED, records[-1].id, steps, credits)]

    has_new_reversals = any(
        facts.scope.payments[step.id].has_reversals for step in facts.steps(Action.ADVANCE_PAYMENT)
    )
    if reversals or (postings and has_new_reversals):
        gaps.append(
            _gap(
                facts, GapKind.RETURN_NOT_APPLIED, (reversals + postings)[0].id, postings + reversals, credits
            )
        )
    elif postings:
        gaps.append(
            _gap(facts, GapKind.CREDITS_DIFFER, facts.invoice_id or postings[0].id, postings, credits)
        )
    gaps += [_gap(facts, GapKind.STILL_PARKED, step.id, [step]) for step in starts]
    if facts.stale and not gaps:
        names = ", ".join(f"{resource.NAME} {resource.id}" for resource in facts.stale)
        step = Step(
            Action.REFRESH_MIRROR, "", f"paidup's copy of {names} is behind", "copy it from Chargebee"
        )
        gaps.append(_gap(facts, GapKind.STALE_MIRROR, facts.invoice_id or facts.stale[0].id, [step]))
    return gaps


def _gap(facts: OrderFacts, kind: GapKind, subject: str, steps: list[Step], credits: int = 0) -> Gap:
    is_about_payment = kind in (GapKind.NOT_RECORDED, GapKind.NOT_LINKED)
    payment = facts.scope.payments.get(subject) if is_about_payment else None
    if kind is GapKind.RETURN_NOT_APPLIED:
        payment = next((p for p in facts.scope.payments.values() if p.has_reversals), None)
    invoice = facts.scope.invoices.get(facts.invoice_id or "")
    amount = invoice.total if invoice else None
    if payment:
        amount = payment.amount if is_about_payment else sum(money.amount for money in payment.reversals)
    remedies = "; ".join(step.remedy for step in steps)
    return Gap(
        kind,
        GapState.REPAIRABLE,
        subject,
        facts.scope.user_id or None,
        facts.invoice_id,
        payment.id if payment else None,
        amount,
        invoice.currency_code if invoice else payment.currency if payment else None,
        credits=credits,
        evidence={"missing": [step.missing for step in steps], **_provider_evidence(facts)},
        repair=f"{remedies[0].upper()}{remedies[1:]}.",
    )


def _provider_evidence(facts: OrderFacts) -> dict[str, object]:
    return {
        "at_primer": [
            {
                "id": p.id,
                "status": p.primer_status,
                "amount": p.amount,
                "returned": money.returned,
                "recorded": money.recorded,
            }
            for p, money in facts.money.payments.values()
        ],
        "in_chargebee": [
            {
                "id": invoice.id,
                "status": invoice.status,
                "total": invoice.total,
                "amount_due": invoice.amount_due,
            }
            for invoice in facts.scope.invoices.values()
        ],
    }


def _assign_unrecorded(facts: OrderFacts, gaps: list[Gap], payment: Payment, unrecorded: int) -> None:
    causes = [gap for gap in gaps if gap.subject == payment.id and gap.kind in _CAUSES_OF_UNRECORDED]
    # An overpayment explains only its surplus, so it takes its share first.
    for gap in sorted(causes, key=lambda gap: gap.kind is not FindingKind.OVERPAYMENT):
        gap.difference = min(unrecorded, gap.amount or 0)
        unrecorded -= gap.difference
    if unrecorded:
        gaps.append(_unexplained(facts, payment.id, unrecorded, payment.currency))


def _unexplained(facts: OrderFacts, subject: str, difference: int, currency: str) -> Gap:
    return Gap(
        GapKind.UNEXPLAINED,
        GapState.NEEDS_A_PERSON,
        subject,
        facts.scope.user_id or None,
        facts.invoice_id,
        subject if subject in facts.scope.payments else None,
        abs(difference),
        currency,
        difference,
        evidence=_provider_evidence(facts),
        repair="The providers disagree for no known reason. Start with `paidup explain`.",
    )


def _assign(gaps: list[Gap], kinds: Collection[str], difference: int) -> bool:
    """Add the difference to the first gap of one of these kinds. Return whether there was one."""
    cause = next((gap for gap in gaps if gap.kind in kinds), None)
    if cause:
        cause.difference += difference
    return cause is not None


def _recorded_not_settled(facts: OrderFacts, amount: int) -> Finding:
    unbacked = {each: list(facts.origins[each].references) for each in facts.money.unbacked}
    return _finding(facts, FindingKind.RECORDED_NOT_SETTLED, amount, references_of_no_such_payment=unbacked)


def _finding(facts: OrderFacts, kind: FindingKind, amount: int, **evidence: object) -> Finding:
    invoice_id, money = facts.invoice_id or "", facts.money
    on_invoice = [payment.id for payment, totals in money.payments.values() if totals.recorded]
    payment_id = on_invoice[0] if len(on_invoice) == 1 else None
    evidence |= _provider_evidence(facts)
    return Finding(
        kind, invoice_id, facts.scope.user_id, invoice_id, payment_id, amount, money.currency, evidence
    )


def _refunded_only_in_chargebee(facts: OrderFacts, amount: int) -> Finding:
    notes = {note.id: getattr(note, "amount_refunded", 0) for note in facts.scope.others}
    return _finding(facts, FindingKind.REFUNDED_ONLY_IN_CHARGEBEE, amount, refunded_on_credit_notes=notes)


def _is_in_flight(facts: OrderFacts, gap: Gap) -> bool:
    if any((found.kind, found.subject) == gap.key for found, _ in facts.stored):
        return False
    # A payment's gap is as old as the payment, whatever has happened to its invoice since.
    is_about_payment = gap.subject == gap.payment_id
    payments = [p for p in facts.scope.payments.values() if p.id == gap.subject or not is_about_payment]
    times = [to_unix(payment.paid_at or payment.primer_created_at) for payment in payments]
    if not is_about_payment:
        times += [money.at for payment in payments for money in payment.reversals]
        times += [resource.changed_at for resource in facts.scope.resources()]
    return max(times, default=0) > facts.recent_after
