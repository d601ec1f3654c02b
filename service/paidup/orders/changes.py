"""Tells from a subscription whether a quoted change has been applied, or still can be. No I/O."""

from collections.abc import Iterable

from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.orders.model import Change, Checkout, Timing, quantities
from paidup.providers.chargebee.records import Invoice, Subscription


def shows(subscription: Subscription, checkout: Checkout, change: Change, *, was_sent: bool) -> bool:
    """Whether it holds the new items. `was_sent` says that we may have asked for them."""
    held, wanted = quantities(subscription.recurring_items), quantities(checkout.quote.items)
    if change.timing is Timing.UNDO:
        return held == wanted and not subscription.has_scheduled_changes
    if was_sent and change.timing is Timing.NOW:  # A mandatory addon joins by itself.
        return held != quantities(change.before) and wanted.items() <= held.items()
    return held == wanted


def obstacle(subscription: Subscription | None, change: Change) -> str | None:
    """Return why a change that has not been applied no longer can be. A new owner takes it along."""
    if subscription is None or subscription.deleted:
        return "the subscription has been deleted"
    if subscription.status not in (("in_trial",) if change.is_in_trial else ("active", "non_renewing")):
        return f"the subscription is {subscription.status} now"
    if quantities(subscription.recurring_items) != quantities(change.before):
        return "the subscription has been changed since the quote"
    return None


def invoices_of(
    checkout: Checkout, change: Change, invoices: Iterable[Invoice], *, was_sent: bool
) -> list[Invoice]:
    """Return the invoices that may be the change's, oldest first. Chargebee lets us put no mark on it."""
    before = quantities(change.before)
    bought = {key for key, count in quantities(checkout.quote.items).items() if count != before.get(key)}

    def is_candidate(invoice: Invoice) -> bool:
        lines = [
            line
            for line in invoice.line_items
            if line.is_recurring and invoice.subscription_of(line) == checkout.subscription_id
        ]
        is_renewal = {line.entity_id: line.quantity or 1 for line in lines} == before and all(
            line.date_from >= change.term_end - SAME_TERM_SECONDS for line in lines
        )
        is_new = invoice.raised_at >= change.quoted_at and (was_sent or invoice.raised_at < change.term_end)
        return is_new and not is_renewal and any(line.entity_id in bought for line in lines)

    return sorted(filter(is_candidate, invoices), key=lambda it: (it.raised_at, len(it.id), it.id))
