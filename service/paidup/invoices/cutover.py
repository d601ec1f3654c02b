"""Whether an invoice was paid at the cut-over, and so granted by the old system. No I/O.

The cut-over can be fixed at a time that has passed, and a snapshot shows no payment that was removed.
So until then, paidup notes when each invoice was paid.
"""

from dataclasses import replace

from paidup.invoices.model import MirroredInvoice, PaidInterval


def before_cutover(mirrored: MirroredInvoice) -> MirroredInvoice:
    """Nothing has been granted yet, so nothing needs to stay frozen."""
    return replace(mirrored, terms={}, paid_before_start=None, paid_intervals=_intervals(mirrored))


def with_intervals_judged(mirrored: MirroredInvoice, cutover: int) -> MirroredInvoice:
    """The old system granted what was paid at the cut-over, whatever has become of the invoice since."""
    if mirrored.paid_before_start is not None or not mirrored.paid_intervals:
        return mirrored
    # For an interval that has not ended, the snapshot tells.
    was_paid = any(it.until and it.since < cutover <= it.until for it in _intervals(mirrored))
    return replace(mirrored, paid_before_start=was_paid or None, paid_intervals=())


def was_paid_before(cutover: int, mirrored: MirroredInvoice) -> bool:
    """For an invoice that is seen paid for the first time."""
    if mirrored.was_credited_earlier:
        return True
    is_ours = any(tender.completes for tender in mirrored.tenders)
    was_gone = mirrored.invoice.deleted and mirrored.invoice.changed_at < cutover and not mirrored.vanished
    return mirrored.became_paid_at < cutover and not (is_ours or was_gone)


def _intervals(mirrored: MirroredInvoice) -> tuple[PaidInterval, ...]:
    """Bring the invoice's intervals up to date with its snapshot."""
    invoice, intervals = mirrored.invoice, list(mirrored.paid_intervals)
    paid_since = mirrored.became_paid_at if invoice.is_paid else None
    if intervals and intervals[-1].until is None:
        if intervals[-1].since == paid_since:
            return mirrored.paid_intervals
        intervals[-1] = PaidInterval(intervals[-1].since, paid_since or invoice.changed_at)
    return (*intervals, PaidInterval(paid_since)) if paid_since else tuple(intervals)
