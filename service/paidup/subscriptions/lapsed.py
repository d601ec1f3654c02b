"""Whether a subscription has lapsed, so that its customer may buy another. No I/O."""

from collections.abc import Collection, Iterable

from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.providers.chargebee.records import Invoice, Subscription


def invoices_of_the_term(subscription: Subscription, invoices: Iterable[Invoice]) -> list[Invoice]:
    """Return the invoices that bill its plan for the present term, or a later one."""
    start = (subscription.current_term_start or 0) + SAME_TERM_SECONDS
    return [
        invoice
        for invoice in invoices
        if any(
            line.is_plan and invoice.subscription_of(line) == subscription.id and line.date_to > start
            for line in invoice.line_items
        )
    ]


def has_lapsed(
    subscription: Subscription,
    of_the_term: Collection[Invoice],
    *,
    emptied: Collection[str],
    is_given_up: bool,
    now: int,
) -> bool:
    """Whether it is ending, paused or out of retries, and has no paid time left.

    `emptied` are the invoices that were paid, and then refunded or written off.
    """
    if subscription.status not in ("non_renewing", "paused", *(["active"] if is_given_up else [])):
        return False
    running = [it for it in of_the_term if _end_of(it) > now]
    if subscription.status == "paused" and (subscription.current_term_end or now + 1) <= now:
        return all(_pays_for_no_more_time(it, emptied, now) for it in running)
    # A term that staff have extended outlasts its invoice. One that a change of plan opened has its own.
    invoices = running if _any_opens_the_term(running, subscription) else of_the_term
    # Without the invoice that opened the term, an unpaid upgrade would hide a year that was paid.
    return _any_opens_the_term(invoices, subscription) and all(
        _pays_for_no_more_time(it, emptied, now) for it in invoices
    )


def _any_opens_the_term(invoices: Iterable[Invoice], subscription: Subscription) -> bool:
    start = (subscription.current_term_start or 0) + SAME_TERM_SECONDS
    return any(_start_of(it) <= start for it in invoices)


def _pays_for_no_more_time(invoice: Invoice, emptied: Collection[str], now: int) -> bool:
    if invoice.deleted or invoice.status == "voided":
        return True
    if invoice.is_paid:
        return bool(invoice.total) and invoice.id in emptied
    # A part payment pays for that share of the invoice's time.
    paid = sum(it.applied_amount for it in invoice.successful_payments)
    paid += sum(it.applied_amount for it in invoice.applied_credits)
    start, end = _start_of(invoice), _end_of(invoice)
    return not paid or paid * (end - start) <= (invoice.total or 0) * (now - start)


def _start_of(invoice: Invoice) -> int:
    return min(line.date_from for line in invoice.line_items if line.is_plan)


def _end_of(invoice: Invoice) -> int:
    return max(line.date_to for line in invoice.line_items if line.is_plan)
