"""Works out the credits that each of an account's invoices has earned, when, and for how long. No I/O."""

import math
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from fractions import Fraction
from itertools import pairwise

import msgspec

from paidup.entitlements.allocation import Allocation, allocate, recorded_on_other_invoices
from paidup.entitlements.free_lines import unclaimed_shares
from paidup.entitlements.model import (
    AccountFacts,
    CreditStatus,
    DroppedSeats,
    Grant,
    InvoiceFacts,
    InvoiceState,
    LineFacts,
    Terms,
    account_at,
    period_of,
)
from paidup.entitlements.periods import DAY, add_periods, periods_covered
from paidup.entitlements.refund_matching import Match, match_refunds


class RecordedRefunds(msgspec.Struct, frozen=True, omit_defaults=True):
    """What Chargebee shows of the reversals of one invoice's payments, besides paidup's own notes."""

    # On any invoice.
    by_payment: dict[str, int] = {}
    # The payments that an ambiguous refund may belong to.
    in_doubt: tuple[str, ...] = ()
    # Refunds of its payments that are on other invoices, and refunds on it of no payment of its own.
    on_other_invoices: int = 0
    of_other_money: int = 0


@dataclass(frozen=True)
class Entitlement:
    # The due grants, less what the old system granted. Negative if value was lost since the cut-over.
    grants: list[Grant]
    status: CreditStatus
    # The subscriptions whose plan it has paid for, with some of that value kept.
    funded_subscription_ids: list[str]
    next_grant_at: int | None = None
    # See `Allocation.unrecordable`.
    unrecordable: int = 0
    recorded_refunds: RecordedRefunds = field(default_factory=RecordedRefunds)
    # The payment that each refund on its credit notes was matched to.
    matches: Sequence[Match] = ()
    # Its lines that keep some value, and whose price stated no credits.
    unstated_keys: Sequence[str] = ()

    @property
    def credits(self) -> dict[str, int]:
        return {grant.key: grant.credits for grant in self.grants if grant.credits}


def entitlements(account: AccountFacts, as_of: int, cutover: int = 0) -> dict[str, Entitlement]:
    """Return each invoice's entitlement, less what it had earned by the `cutover`."""
    matches = match_refunds(account) if account.refund_ids() else []
    allocations = allocate(account, matches)
    grants = _grants(account, allocations)
    old = account_at(cutover, account)
    old_grants = _grants(old, allocate(old, match_refunds(old) if old.refund_ids() else []))
    statuses = _statuses(account, allocations)
    recorded = _recorded_refunds(account, matches)

    found = {}
    for invoice in account.invoices:
        allocation = allocations[invoice.id]
        granted = {it.key: it.credits for it in old_grants.get(invoice.id, ()) if _is_due(it, cutover)}
        kept = [line for line, share in zip(invoice.lines, allocation.line_shares, strict=True) if share]
        funded = {line.subscription_id for line in kept if line.is_plan}
        waiting = [it.starts_at for it in grants[invoice.id] if it.credits and not _is_due(it, as_of)]
        found[invoice.id] = Entitlement(
            [
                replace(it, credits=it.credits - granted.get(it.key, 0))
                for it in grants[invoice.id]
                if _is_due(it, as_of)
            ],
            statuses[invoice.id],
            sorted(filter(None, funded)),
            min(filter(None, waiting), default=None),
            allocation.unrecordable,
            recorded[invoice.id],
            [match for match in matches if match.invoice_id == invoice.id],
            [line.key for line in kept if line.key and line.terms and line.terms.is_unstated],
        )
    return found


def _is_due(grant: Grant, moment: int) -> bool:
    return grant.starts_at is None or grant.starts_at <= moment


def _grants(account: AccountFacts, allocations: Mapping[str, Allocation]) -> dict[str, list[Grant]]:
    paid = [invoice for invoice in account.invoices if allocations[invoice.id].share]
    has_free_lines = any(line.is_free for invoice in paid for line in invoice.lines)
    unclaimed = unclaimed_shares(paid, account.started_at) if has_free_lines else {}
    grants: dict[str, list[Grant]] = {invoice.id: [] for invoice in account.invoices}
    notes = account.live_notes()
    for invoice in account.invoices:
        for position, line in enumerate(invoice.lines):
            if line.key and line.terms:
                share = allocations[invoice.id].line_shares[position] * unclaimed.get(
                    (invoice.id, position), 1
                )
                period = period_of(line, invoice, account.started_at.get(line.subscription_id or ""))
                dropped = [
                    it for note in notes[invoice.id] for it in note.dropped_seats if it.position == position
                ]
                grants[invoice.id] += _schedule(line.key, line, line.terms, period, share, dropped)
    return grants


def _schedule(
    key: str,
    line: LineFacts,
    terms: Terms,
    period: tuple[int, int],
    share: Fraction,
    dropped: Sequence[DroppedSeats] = (),
) -> list[Grant]:
    """Return the grants for this share of a line, rounded down once."""
    credits = math.floor(terms.credits * share)
    if terms.is_monthly and line.ends_at > line.starts_at:
        return _monthly(key, line, terms, period, credits, dropped)
    expires_at = terms.expires_at
    if terms.ends_with_period:
        # A one-off charge has no period, and must not expire as it is bought.
        has_period = line.ends_at > line.starts_at
        expires_at = max(terms.term_end or period[1], expires_at or 0) if has_period else None
    return [Grant(key, credits, round(line.value), None, expires_at)]


def _monthly(
    key: str,
    line: LineFacts,
    terms: Terms,
    period: tuple[int, int],
    credits: int,
    dropped: Sequence[DroppedSeats],
) -> list[Grant]:
    """Fill the earliest months first, so that a refund cuts what has not been granted yet."""
    months = periods_covered(line.starts_at, line.ends_at, 1, "month")
    count, (start, end) = math.ceil(months), period
    if months == count:
        starts = [add_periods(start, month, "month") for month in range(count)]
    else:  # A prorated line ends where its term does, and its first month is the short one.
        starts = [start, *(add_periods(end, month - count, "month") for month in range(1, count))]

    grants, granted, valued = [], 0, 0
    for number, (starts_at, ends_at) in enumerate(pairwise([*starts, terms.term_end or end]), 1):
        so_far = 1 - (count - number) / months
        # Seats that were given up make each later month smaller. The last month takes whatever is left.
        lost = sum(it.share_of_quantity * max(Fraction(0), so_far + it.share_of_time - 1) for it in dropped)
        most = credits if number == count else max(granted, math.floor(terms.credits * (so_far - lost)))
        due, value = min(credits, most), round(line.value * so_far)
        own_expiry = ends_at if terms.ends_with_period else None
        if terms.lasts_days:
            own_expiry = starts_at + terms.lasts_days * DAY
        grants.append(
            Grant(
                key if number == 1 else f"{key}/{number}",
                due - granted,
                value - valued,
                None if number == 1 else starts_at,
                own_expiry and max(own_expiry, terms.expires_at or 0),
            )
        )
        granted, valued = due, value
    return grants


def _statuses(account: AccountFacts, allocations: Mapping[str, Allocation]) -> dict[str, CreditStatus]:
    """An emptied invoice takes the best status of the invoices that its credit paid."""
    own = {invoice.id: _own_status(invoice, allocations[invoice.id]) for invoice in account.invoices}
    notes, statuses = account.live_notes(), dict(own)
    for invoice_id in (it for it, status in own.items() if status is CreditStatus.EMPTIED):
        reached = [invoice_id]
        for each in reached:
            if own.get(each) is CreditStatus.EMPTIED:
                reached += {it.invoice_id for note in notes[each] for it in note.transfers} - set(reached)
        found = {own.get(each) for each in reached}
        best = (it for it in (CreditStatus.CREDITED, CreditStatus.UNPRICED) if it in found)
        statuses[invoice_id] = next(best, CreditStatus.EMPTIED)
    return statuses


def _own_status(invoice: InvoiceFacts, allocation: Allocation) -> CreditStatus:
    if invoice.state is not InvoiceState.PAID:
        return CreditStatus.VOID if invoice.state is InvoiceState.VOID else CreditStatus.UNPAID
    if not allocation.share:
        return CreditStatus.EMPTIED
    terms = [line.terms for line in invoice.lines if line.key]
    known = [it for it in terms if it]
    gives_nothing = any(it.is_unstated for it in known) and not any(it.rate for it in known)
    return CreditStatus.UNPRICED if len(known) < len(terms) or gives_nothing else CreditStatus.CREDITED


def _recorded_refunds(account: AccountFacts, matches: Sequence[Match]) -> dict[str, RecordedRefunds]:
    invoice_of = {tender.payment_id: tender.invoice_id for tender in account.tenders}
    by_payment: dict[str, Counter[str]] = {invoice.id: Counter() for invoice in account.invoices}
    elsewhere: Counter[str] = Counter()
    of_other_money: Counter[str] = Counter()
    for found in matches:
        if invoice_id := invoice_of.get(found.match.tender_id):
            by_payment[invoice_id][found.match.tender_id] += found.match.amount
        else:
            of_other_money[found.invoice_id] += found.match.amount
    for found, amount in recorded_on_other_invoices(account, matches):
        elsewhere[invoice_of[found.match.tender_id]] += amount
        of_other_money[found.invoice_id] += amount
    in_doubt = {found.match.tender_id for found in matches if found.is_ambiguous}
    return {
        invoice_id: RecordedRefunds(
            dict(sorted(amounts.items())),
            tuple(sorted(in_doubt & amounts.keys())),
            elsewhere[invoice_id],
            of_other_money[invoice_id],
        )
        for invoice_id, amounts in by_payment.items()
    }
