"""Which unpaid invoices paidup collects, and until when. No I/O.

Whether an unpaid invoice may be charged, and when. No I/O.
"""

from collections.abc import Collection, Sequence
from dataclasses import dataclass
from datetime import datetime, timedelta
from enum import StrEnum

from paidup.dunning import retry_schedule
from paidup.dunning.charges import Charge, ChargeState, was_too_small
from paidup.dunning.declines import TOO_SMALL
from paidup.dunning.retry_schedule import Attempt, Method, NoMethodLeft
from paidup.infra.clock import from_unix
from paidup.invoices.billing_reason import SAME_TERM_SECONDS, BillingReason
from paidup.payments import collection_lock
from paidup.payments.model import Payment
from paidup.providers import currencies
from paidup.providers.chargebee.records import Invoice, Line, Subscription

# This long after its retries would have ended, a charge would come as a surprise.
STALE_AFTER = timedelta(days=30)


class Handling(StrEnum):
    COLLECT = "collect"
    AWAIT_CHECKOUT = "await_checkout"
    LEAVE_TO_A_PERSON = "leave_to_a_person"


# The customer has agreed to be charged for a subscription that runs, and for nothing else.
POLICY = {
    BillingReason.PURCHASE: Handling.AWAIT_CHECKOUT,
    BillingReason.SUBSCRIPTION_CREATE: Handling.AWAIT_CHECKOUT,
    BillingReason.SUBSCRIPTION_CYCLE: Handling.COLLECT,
    BillingReason.TRIAL_END: Handling.COLLECT,
    BillingReason.SUBSCRIPTION_UPDATE: Handling.COLLECT,
    BillingReason.MANUAL: Handling.LEAVE_TO_A_PERSON,
}


def credits_end_at(invoice: Invoice, subscription: Subscription, lasting: Collection[str]) -> int | None:
    """When the invoice's term ends, if credits expire with it. Those of the `lasting` prices do not."""
    lines = [line for line in invoice.line_items if line.is_recurring]
    if all(line.entity_id in lasting for line in lines):
        return None
    return max(_end_of(line, subscription) for line in lines)


def _end_of(line: Line, subscription: Subscription) -> int:
    """A line keeps its dates when staff move the end of its term."""
    start, end = subscription.current_term_start, subscription.current_term_end
    if not start or not end:
        return line.date_to
    if line.date_from >= start - SAME_TERM_SECONDS:
        return max(line.date_to, end)
    covers_the_present_term = line.date_to >= end - SAME_TERM_SECONDS
    return line.date_to if covers_the_present_term else min(line.date_to, start)


class Status(StrEnum):
    """docs/renewals.md explains each."""

    SCHEDULED = "scheduled"
    CHARGING = "charging"
    UNKNOWN = "unknown"
    HELD = "held"
    NO_METHOD = "no_method"
    EXHAUSTED = "exhausted"
    NEEDS_APPROVAL = "needs_approval"
    OFF = "off"
    STOPPED = "stopped"
    CLOSED = "closed"


@dataclass(frozen=True)
class Decision:
    status: Status
    reason: str = ""
    # When time alone will change it. For one that is scheduled, the attempt.
    at: datetime | None = None
    method: Method | None = None


COLLECTED_BY_CHARGEBEE = Decision(Status.STOPPED, "collected_by_chargebee")


@dataclass(frozen=True)
class RenewalFacts:
    """All that paidup's own tables hold about an invoice's collection."""

    now: datetime
    invoice: Invoice
    revision: int
    subscription: Subscription | None
    billing_reason: BillingReason
    # It is the second invoice of an early start.
    is_paid_in_advance: bool
    # The subscription is in the last cycle of a fixed length, and nobody has asked to cancel it.
    ends_by_itself: bool
    # The end of its term, if credits expire with that, or the catalog does not say that none do.
    credits_end_at: datetime | None
    # All of the user's, as a decline can bar a card for every invoice.
    charges: Sequence[Charge]
    # The user's ids, if the subscription may have lapsed. The card that buys its successor is not for it.
    buyers: Sequence[str]
    # For the invoice, for a checkout for it, or for that successor.
    payments: Sequence[Payment]
    checkout_holds_until: datetime | None
    # A checkout for it can be paid until then, unless it is closed.
    checkout_open_until: datetime | None
    on_since: datetime | None
    approved_at: datetime | None
    # An earlier release had decided never to charge it.
    was_passed_over: bool
    # When a dispute was opened that still stands, if the user has paid nothing since.
    disputed_at: datetime | None
    # At the last look.
    status: Status | None
    waits: Sequence[timedelta]

    @property
    def subscription_id(self) -> str:
        return min(self.invoice.recurring_subscription_ids, default="")

    @property
    def due_at(self) -> datetime:
        return from_unix(self.invoice.due_date or self.invoice.date)

    @property
    def own_charges(self) -> list[Charge]:
        return [charge for charge in self.charges if charge.invoice_id == self.invoice.id]

    @property
    def other_payments(self) -> list[Payment]:
        """Without our own failed charges, whose rows may be behind."""
        failed = {charge.payment_id for charge in self.own_charges if charge.decline}
        return [payment for payment in self.payments if payment.id not in failed]

    @property
    def live_charge(self) -> Charge | None:
        return next((charge for charge in self.own_charges if charge.is_live), None)

    @property
    def decline_reason(self) -> str:
        declines = [charge.decline for charge in self.own_charges if charge.decline]
        return declines[-1].reason if declines else ""


def decide(case: RenewalFacts, methods: Sequence[Method]) -> Decision:
    return without_methods(case) or with_methods(case, methods)


def without_methods(case: RenewalFacts) -> Decision | None:
    """None if it depends on the saved methods, which only Primer knows."""
    return own_charge(case) or block_reason(case) or permission(case)


def own_charge(case: RenewalFacts) -> Decision | None:
    """Before all else: an outcome has to be learnt even once the invoice no longer needs it."""
    charge = case.live_charge
    if charge is None:
        return None
    if charge.state is ChargeState.UNKNOWN:
        return Decision(Status.UNKNOWN, at=None if charge.stays_unknown(case.now) else case.now)
    if charge.state is ChargeState.PENDING:
        return Decision(Status.CHARGING, "pending")
    if not case.invoice.is_payable:
        return None
    if any(payment.id == charge.payment_id and payment.has_ended for payment in case.payments):
        return Decision(Status.HELD, "already_charged")
    return Decision(Status.CHARGING, "recording")


def block_reason(case: RenewalFacts) -> Decision | None:
    """What speaks against taking this invoice's money now, whoever allows it."""
    invoice, subscription = case.invoice, case.subscription
    if not invoice.is_payable or not invoice.amount_due:
        return Decision(Status.CLOSED, "deleted" if invoice.deleted else invoice.status)
    if case.is_paid_in_advance:
        return Decision(Status.CLOSED, "paid_in_advance")
    if collection_lock.is_being_paid(invoice, case.other_payments):
        return Decision(Status.HELD, "other_payment")
    if POLICY[case.billing_reason] is not Handling.COLLECT:
        is_first = case.billing_reason is BillingReason.SUBSCRIPTION_CREATE
        return Decision(Status.STOPPED, "first_invoice" if is_first else case.billing_reason.value)
    if subscription and subscription.deleted:
        return Decision(Status.STOPPED, "deleted")
    if subscription and subscription.status != "active" and not case.ends_by_itself:
        return Decision(Status.STOPPED, subscription.status)
    if subscription and subscription.auto_collection == "on":
        return COLLECTED_BY_CHARGEBEE
    if len(invoice.recurring_subscription_ids) > 1:
        return Decision(Status.STOPPED, "consolidated")
    if not currencies.is_supported(invoice.currency_code):
        return Decision(Status.STOPPED, "unsupported_currency")
    if collection_lock.not_shown_on(invoice, case.other_payments):
        return Decision(Status.HELD, "pending_payment")
    if case.checkout_holds_until and case.checkout_holds_until > case.now:
        return Decision(Status.HELD, "open_checkout", case.checkout_holds_until)
    return None


def permission(case: RenewalFacts) -> Decision | None:
    if case.on_since is None:
        return Decision(Status.OFF)
    if case.subscription is None:
        return Decision(Status.STOPPED, "unknown_subscription")
    doubts = {"was_cancelled": _revived_at(case.invoice, case.subscription), "disputed": case.disputed_at}
    for reason, since in doubts.items():
        if since and (case.approved_at is None or case.approved_at < since):
            return Decision(Status.NEEDS_APPROVAL, reason)
    if case.approved_at is None and from_unix(case.invoice.raised_at) < case.on_since:
        return Decision(Status.NEEDS_APPROVAL, "before_renewals")
    if case.approved_at is None and case.was_passed_over:
        return Decision(Status.NEEDS_APPROVAL, "before_upgrade")
    ended_at = case.credits_end_at
    if ended_at and ended_at <= case.now and (case.approved_at is None or case.approved_at < ended_at):
        return Decision(Status.EXHAUSTED if case.decline_reason else Status.NEEDS_APPROVAL, "term_ended")
    if case.now > _since(case) + sum(case.waits, STALE_AFTER):
        return Decision(Status.EXHAUSTED if case.decline_reason else Status.NEEDS_APPROVAL, "too_old")
    return None


def _revived_at(invoice: Invoice, subscription: Subscription) -> datetime | None:
    """When the subscription became active again, if the invoice is from before that."""
    activated_at = subscription.activated_at or 0
    began = max((line.date_from for line in invoice.line_items if line.is_recurring), default=activated_at)
    is_for_an_earlier_term = began < min(activated_at, subscription.current_term_start or 0)
    left_its_trial = abs(activated_at - (subscription.trial_end or 0)) <= SAME_TERM_SECONDS
    was_raised_earlier = activated_at > invoice.raised_at + SAME_TERM_SECONDS and not left_its_trial
    return from_unix(activated_at) if is_for_an_earlier_term or was_raised_earlier else None


def with_methods(case: RenewalFacts, methods: Sequence[Method]) -> Decision:
    if was_too_small(case.own_charges, case.invoice.amount_due, case.approved_at):
        return Decision(Status.EXHAUSTED, TOO_SMALL)
    failures = retry_schedule.failures_among(case.charges)
    match retry_schedule.next_step(
        case.invoice.id, case.due_at, case.approved_at, methods, failures, case.waits
    ):
        case Attempt(at) if at <= case.now and any(it.awaits_its_answer(case.now) for it in case.charges):
            # For another of the user's invoices. Its answer may bar the card.
            return Decision(Status.HELD, "other_charge", case.now)
        case Attempt(at) if at <= case.now and case.checkout_open_until:
            # It could still be paid there. The service closes it, and charges once that is certain.
            return Decision(Status.HELD, "closing_checkout", case.checkout_open_until)
        case Attempt(at, method):
            return Decision(Status.SCHEDULED, "", at, method)
        case NoMethodLeft(until) if until > case.now:
            return Decision(Status.NO_METHOD, "declined_for_good" if methods else "none_saved", until)
        case NoMethodLeft():
            return Decision(Status.EXHAUSTED, "no_method_left")
    return Decision(Status.EXHAUSTED, "retries_used")


def lacks_its_subscription(case: RenewalFacts) -> bool:
    """Only that shows whether a first invoice ends a trial. An earlier release's copy lacks its cycles."""
    found = without_methods(case)
    if found is None or not case.subscription_id or case.on_since is None:
        return False
    if case.subscription:
        return found.reason == "non_renewing" and case.subscription.remaining_billing_cycles is None
    return found.reason in ("unknown_subscription", "first_invoice")


def has_outlived_its_credits(case: RenewalFacts) -> bool:
    found = without_methods(case)
    return found is not None and found.reason == "term_ended"


def waits_for_a_checkout_to_close(case: RenewalFacts, methods: Sequence[Method]) -> bool:
    return decide(case, methods).reason == "closing_checkout"


def is_newly_chargeable(case: RenewalFacts) -> bool:
    was_chargeable = case.status in (Status.SCHEDULED, Status.NO_METHOD, Status.EXHAUSTED)
    return not was_chargeable and without_methods(case) is None


def calls_for_action(case: RenewalFacts, methods: Sequence[Method]) -> bool:
    return bool(
        charge_to_resend(case)
        or method_to_charge(case, methods)
        or is_newly_exhausted(case, decide(case, methods))
    )


def method_to_charge(case: RenewalFacts, methods: Sequence[Method]) -> Method | None:
    outlook = decide(case, methods)
    return outlook.method if outlook.at and outlook.at <= case.now else None


def charge_to_resend(case: RenewalFacts) -> Charge | None:
    """A request that may never have arrived is sent again under its key, if a first could be sent now."""
    charge = case.live_charge
    if charge is None or not charge.may_be_resent(case.now) or charge.amount != case.invoice.amount_due:
        return None
    return None if block_reason(case) or permission(case) or case.checkout_open_until else charge


def is_newly_exhausted(case: RenewalFacts, outlook: Decision) -> bool:
    return outlook.status is Status.EXHAUSTED and case.status is not Status.EXHAUSTED


def _since(case: RenewalFacts) -> datetime:
    return max(case.due_at, case.approved_at or case.due_at)
