"""Infers why an invoice was raised from its lines and earlier invoices. Chargebee does not say. No I/O."""

from collections.abc import Iterable, Sequence
from enum import StrEnum

from paidup.providers.chargebee.records import Invoice, Line, Subscription

# Two moments this close are the same boundary of a term.
SAME_TERM_SECONDS = 60


class BillingReason(StrEnum):
    # One-off charges from the catalog, such as a top-up.
    PURCHASE = "purchase"
    # A subscription's first term, also when it is invoiced ahead of the start or again by an early one.
    SUBSCRIPTION_CREATE = "subscription_create"
    # A later term, also one that a reactivation or a resumption opens.
    SUBSCRIPTION_CYCLE = "subscription_cycle"
    # The first term after a trial.
    TRIAL_END = "trial_end"
    # A term that was invoiced before: a change of plan, quantity or addon, or a regenerated invoice.
    SUBSCRIPTION_UPDATE = "subscription_update"
    # Anything else, such as a charge that staff typed in.
    MANUAL = "manual"


def billing_reason(
    invoice: Invoice, subscription: Subscription | None, invoices: Iterable[Invoice]
) -> BillingReason:
    """`invoices` are all its customer's, including voided and deleted ones."""
    if not invoice.recurring_subscription_ids:
        is_listed = any(line.entity_type == "charge_item_price" for line in invoice.line_items)
        return BillingReason.PURCHASE if is_listed else BillingReason.MANUAL
    if subscription is None:
        return (
            BillingReason.SUBSCRIPTION_CREATE if invoice.first_invoice else BillingReason.SUBSCRIPTION_CYCLE
        )
    if subscription.status == "future":
        return BillingReason.SUBSCRIPTION_CREATE
    earlier = _earlier(invoice, subscription, invoices)
    plan = _plan_line(invoice, subscription)
    is_billed_again = plan is not None and any(_replaces(plan, it, subscription) for it in earlier)
    if plan and not is_billed_again and _follows_the_trial(plan, invoice, subscription):
        return BillingReason.TRIAL_END
    if invoice.first_invoice and not _follows_free_time(plan, invoice, subscription):
        is_regenerated = any(map(_is_withdrawn, earlier))
        return BillingReason.SUBSCRIPTION_UPDATE if is_regenerated else BillingReason.SUBSCRIPTION_CREATE
    if plan is None:
        return BillingReason.SUBSCRIPTION_UPDATE
    if _is_from_the_start(plan, subscription):
        # With no earlier invoice to go by, it may be the second one of an early start.
        is_change = earlier and all(
            _was_superseded(it, invoice) for it in _advance_invoices(plan, subscription, earlier)
        )
        return BillingReason.SUBSCRIPTION_UPDATE if is_change else BillingReason.SUBSCRIPTION_CREATE
    is_change = is_billed_again or _begins_within_the_term(plan, subscription)
    return BillingReason.SUBSCRIPTION_UPDATE if is_change else BillingReason.SUBSCRIPTION_CYCLE


def repeats_a_paid_term(
    invoice: Invoice, subscription: Subscription | None, invoices: Iterable[Invoice]
) -> bool:
    """Whether a moved start raised it for the term that an advance invoice has paid, and still pays."""
    plan = subscription and _plan_line(invoice, subscription)
    if not subscription or not plan or not _is_from_the_start(plan, subscription):
        return False
    advances = _advance_invoices(plan, subscription, _earlier(invoice, subscription, invoices))
    return any(it.is_paid and not it.issued_credit_notes + it.adjustment_credit_notes for it in advances)


def _earlier(invoice: Invoice, subscription: Subscription, invoices: Iterable[Invoice]) -> list[Invoice]:
    return [
        it
        for it in invoices
        if it.id != invoice.id
        and it.raised_at <= invoice.raised_at
        and subscription.id in it.recurring_subscription_ids
    ]


def _plan_line(invoice: Invoice, subscription: Subscription) -> Line | None:
    plans = (it for it in invoice.line_items if it.is_plan and invoice.subscription_of(it) == subscription.id)
    return min(plans, key=lambda line: line.date_from, default=None)


def _follows_the_trial(plan: Line, invoice: Invoice, subscription: Subscription) -> bool:
    if subscription.trial_end:
        # After a cancelled trial, the first term begins when it is reactivated.
        is_reactivated = invoice.first_invoice and plan.date_from > subscription.trial_end
        return is_reactivated or abs(plan.date_from - subscription.trial_end) <= SAME_TERM_SECONDS
    # The snapshot was stored without `trial_end`. Activation after the start then implies a trial.
    is_at_activation = abs(plan.date_from - (subscription.activated_at or 0)) <= SAME_TERM_SECONDS
    return invoice.first_invoice and is_at_activation and not _is_from_the_start(plan, subscription)


def _follows_free_time(plan: Line | None, invoice: Invoice, subscription: Subscription) -> bool:
    """Whether the subscription ran before its first invoice. A site can raise none for a free term."""
    if not subscription.started_at or invoice.raised_at <= subscription.started_at + SAME_TERM_SECONDS:
        return False
    return plan is None or not _is_from_the_start(plan, subscription)


def _is_from_the_start(plan: Line, subscription: Subscription) -> bool:
    return plan.date_from <= (subscription.started_at or 0) + SAME_TERM_SECONDS


def _begins_within_the_term(plan: Line, subscription: Subscription) -> bool:
    start, end = subscription.current_term_start or 0, subscription.current_term_end or 0
    return start + SAME_TERM_SECONDS < plan.date_from < end - SAME_TERM_SECONDS


def _replaces(plan: Line, earlier: Invoice, subscription: Subscription) -> bool:
    """Whether `earlier` billed the same time. An overlap is not enough: the term may have been cut short."""
    before = _plan_line(earlier, subscription)
    if before is None or not before.date_from <= plan.date_from < before.date_to - SAME_TERM_SECONDS:
        return False
    is_rest_of_it = before.date_to == plan.date_to and plan.date_from > before.date_from + SAME_TERM_SECONDS
    is_credited = bool(earlier.issued_credit_notes or earlier.adjustment_credit_notes)
    return is_rest_of_it or is_credited or _is_withdrawn(earlier)


def _is_withdrawn(invoice: Invoice) -> bool:
    return invoice.deleted or invoice.status == "voided"


def _was_superseded(advance: Invoice, invoice: Invoice) -> bool:
    """Whether staff withdrew the advance invoice or changed what it sold, so that this one is no repeat."""
    before, after = (
        {(line.entity_id, line.quantity) for line in it.line_items if line.is_recurring}
        for it in (advance, invoice)
    )
    was_changed = before != after and bool(advance.issued_credit_notes)
    return was_changed or (_is_withdrawn(advance) and advance.changed_at <= invoice.raised_at)


def _advance_invoices(plan: Line, subscription: Subscription, earlier: Sequence[Invoice]) -> list[Invoice]:
    """Return the first invoices for the same plan that were raised ahead, for another start."""
    return [
        it
        for it in earlier
        if it.first_invoice
        and (line := _plan_line(it, subscription))
        and line.entity_id == plan.entity_id
        and (not _is_from_the_start(line, subscription) or _was_postponed(line, it, subscription))
    ]


def _was_postponed(plan: Line, invoice: Invoice, subscription: Subscription) -> bool:
    started_at = subscription.started_at or 0
    return invoice.raised_at + SAME_TERM_SECONDS < plan.date_from < started_at - SAME_TERM_SECONDS
