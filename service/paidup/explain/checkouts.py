"""Verdicts on checkouts that no payment explains, and on what a user has set up for later. No I/O."""

from collections.abc import Iterator

from paidup.explain.model import Case, Kind, Outcome, Verdict, command_for
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding, FindingState, StoredFinding
from paidup.infra.clock import from_unix
from paidup.orders.model import in_words
from paidup.payments.charges import ChargeState
from paidup.providers.currencies import show
from paidup.reports.customers import ListedCheckout


def verdict_of(checkout: ListedCheckout, case: Case) -> Verdict | None:
    """Return None if the verdict on one of its payments, or on its invoice, covers it."""
    payments = [
        it for it in case.reading.scope.payments.values() if checkout.id in (it.order_id, it.checkout_id)
    ]
    name = f"Checkout {checkout.id} ({show(checkout.amount, checkout.currency)} for {checkout.buys})"
    if not checkout.amount:
        return _of_free(checkout, name)
    if checkout.charge_state:
        return None if payments else _of_charge(checkout, name, case)
    if checkout.state not in ("open", "abandoned") or any(it.paid_at or not it.has_failed for it in payments):
        return None
    seen = "Primer lists no payment" if case.is_complete else "paidup has heard of no payment"
    seen += " but those that failed" if payments else ""
    when = f"{checkout.expires_at:%Y-%m-%d %H:%M} UTC"
    if checkout.state == "open":
        return Verdict(Outcome.CHECKOUT_OPEN, checkout.id, f"{name} is open until {when}, and {seen}.")
    return Verdict(Outcome.ABANDONED, checkout.id, f"{name} expired at {when}, and {seen}.")


def _of_free(checkout: ListedCheckout, name: str) -> Verdict | None:
    if checkout.refusal:
        return Verdict(
            Outcome.DECLINED, checkout.id, f"{name} was given up: {checkout.refusal}. Nothing was paid."
        )
    if checkout.state == "pending":
        text = f"{name} needs no payment, and waits for Chargebee. Look again in a minute."
        return Verdict(Outcome.IN_FLIGHT, checkout.id, text, command_for("explain", checkout.id))
    return Verdict(Outcome.FULFILLED_FREE, checkout.id, f"{name} needed no payment, and is fulfilled.")


def _of_charge(checkout: ListedCheckout, name: str, case: Case) -> Verdict:
    if checkout.charge_state in (ChargeState.REFUSED, ChargeState.VOID, ChargeState.DECLINED):
        return Verdict(Outcome.DECLINED, checkout.id, f"{name} was not paid: the saved card was not charged.")
    text = f"{name} was charged to a saved card, and Primer has not said how that went."
    if any(
        it.subject == checkout.id and is_covered(it, case)
        for it in case.records.findings
        if it.state is FindingState.OPEN
    ):
        text += f" {FindingKind.CHARGE_UNKNOWN.repair}"
        return Verdict(
            Outcome.CHARGE_UNKNOWN, checkout.id, text, ("paidup", "renewals", "release", checkout.id)
        )
    return Verdict(Outcome.PENDING, checkout.id, text)


def is_covered(finding: Finding | StoredFinding, case: Case) -> bool:
    """Whether a checkout's verdict says what this finding does."""
    is_listed = any(it.id == finding.subject for it in case.records.checkouts)
    return is_listed and finding.kind == FindingKind.CHARGE_UNKNOWN


def what_lies_ahead(case: Case) -> Iterator[Verdict]:
    usage, user_id = case.records.usage, case.reading.scope.user_id
    subscription = usage.subscription
    if subscription and (case.reading.kind is Kind.USER or case.reading.id == subscription.id):
        name = f"Subscription {subscription.id}"
        ends_at = from_unix(subscription.changes_scheduled_at or subscription.renews_at or 0)
        when = f"{ends_at:%Y-%m-%d %H:%M} UTC"
        if subscription.status == "in_trial":
            yield Verdict(Outcome.SUBSCRIPTION, subscription.id, f"{name} is in its trial until {when}.")
        if items := usage.scheduled_items(subscription):
            yield Verdict(
                Outcome.SUBSCRIPTION, subscription.id, f"{name} changes to {in_words(items)} at {when}."
            )
    if case.reading.kind is Kind.USER and (top_up := usage.auto_top_up):
        yield Verdict(Outcome.AUTO_TOP_UP, user_id, top_up.words)
