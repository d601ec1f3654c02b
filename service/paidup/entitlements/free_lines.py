"""Lines that cost nothing earn once for any part of a subscription's time. No I/O.

A paid plan is credited back when it is left. A free one is not, so switching would mint credits.
"""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from fractions import Fraction

from paidup.entitlements.model import SAME_START_SECONDS, InvoiceFacts, oldest_first, period_of
from paidup.entitlements.periods import DAY

_Interval = tuple[int, int]


@dataclass(frozen=True)
class _FreeLine:
    invoice_id: str
    position: int
    start: int
    end: int
    # The start on the invoice, which an early start does not always update.
    billed_from: int


def unclaimed_shares(
    invoices: Sequence[InvoiceFacts], started_at: Mapping[str, int]
) -> dict[tuple[str, int], Fraction]:
    """Return the share of each free line's time that no earlier line covered, by invoice and position.

    Plans count against plans, and addons against addons. A free plan does not count against one that a
    coupon made free, so an upgrade with a full coupon earns.
    """
    shares: dict[tuple[str, int], Fraction] = {}
    for (subscription_id, *_), group in _grouped(invoices, started_at).items():
        replaced = _replaced_by_an_early_start(group, started_at.get(subscription_id))
        shares |= {(line.invoice_id, line.position): Fraction(0) for line in replaced}
        claimed: list[_Interval] = []
        for lines in group:
            live = [line for line in lines if line not in replaced]
            for line in live:
                overlap = sum(max(0, min(line.end, end) - max(line.start, start)) for start, end in claimed)
                shares[line.invoice_id, line.position] = 1 - Fraction(overlap, line.end - line.start)
            claimed = _merged(claimed + [(line.start, line.end) for line in live])
    return shares


def _grouped(
    invoices: Sequence[InvoiceFacts], started_at: Mapping[str, int]
) -> dict[tuple[str, bool, bool], list[list[_FreeLine]]]:
    """Group by subscription and kind of line, then by invoice, oldest first."""
    groups: dict[tuple[str, bool, bool], dict[str, list[_FreeLine]]] = defaultdict(lambda: defaultdict(list))
    for invoice in oldest_first(invoices):
        for position, line in enumerate(invoice.lines):
            subscription_id = line.subscription_id
            if subscription_id and line.is_free and line.ends_at > line.starts_at:
                start, end = period_of(line, invoice, started_at.get(subscription_id))
                free_line = _FreeLine(invoice.id, position, start, max(end, start + 1), line.starts_at)
                groups[subscription_id, line.is_plan, line.is_discounted][invoice.id].append(free_line)
    return {group: list(lines.values()) for group, lines in groups.items()}


def _replaced_by_an_early_start(invoices: list[list[_FreeLine]], started_at: int | None) -> set[_FreeLine]:
    """Return the advance lines that an early start billed again. No credit note shows this."""
    if started_at is not None:
        for count, lines in enumerate(invoices):
            if any(abs(line.billed_from - started_at) <= SAME_START_SECONDS for line in lines):
                return {
                    line
                    for earlier in invoices[:count]
                    for line in earlier
                    if line.billed_from > started_at + DAY
                }
    return set()


def _merged(intervals: list[_Interval]) -> list[_Interval]:
    merged: list[_Interval] = []
    for start, end in sorted(intervals):
        if merged and start <= merged[-1][1]:
            merged[-1] = (merged[-1][0], max(end, merged[-1][1]))
        else:
            merged.append((start, end))
    return merged
