"""What the verdicts ask of a case, and the commands that they suggest. No I/O.

Puts the planner's and billing's conclusions into words, each with its next step. No I/O.

The verdict on one payment. No I/O.

The verdict on one invoice. No I/O.

The verdicts on money that has not come yet: a checkout with no payment, and a renewal. No I/O.
"""

from collections.abc import Iterator
from datetime import datetime, timedelta

from paidup.dunning.policy import Status
from paidup.entitlements.model import CreditStatus
from paidup.explain.model import Case, Fate, Kind, Outcome, Verdict, Worth, command_for
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding, FindingState, StoredFinding
from paidup.infra.clock import from_unix
from paidup.infra.errors import ErrorFamily
from paidup.invoices.model import became_paid_at
from paidup.invoices.terms import earning_lines
from paidup.jobs.kinds import RENEW_INVOICE
from paidup.payments.model import Payment, State
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.currencies import show
from paidup.reconciliation.model import Action, Step
from paidup.reports.customers import ListedCheckout
from paidup.reports.renewal_text import sentences
from paidup.reports.renewals import UNVERIFIED, UnpaidRenewal
from paidup.subscriptions.activation import is_parked

# A healthy service needs seconds. Work that has waited longer than this is stuck.
IN_FLIGHT_FOR = timedelta(minutes=2)
_REFUSALS = (FindingKind.RECORDING_REFUSED, FindingKind.CHECKOUT_NOT_FULFILLED)
_RETURN_STEPS = (Action.TAKE_BACK_CREDITS, Action.RECORD_RETURN, Action.UNDO_PAYMENT)
_OUTCOMES: dict[str, Outcome] = {
    Status.SCHEDULED: Outcome.TO_BE_CHARGED,
    Status.CHARGING: Outcome.PENDING,
    Status.UNKNOWN: Outcome.PENDING,
    Status.NEEDS_APPROVAL: Outcome.NEEDS_APPROVAL,
    UNVERIFIED: Outcome.UNVERIFIED,
}


class Facts:
    def __init__(self, case: Case) -> None:
        self.case = case
        self.reading = case.reading
        self.scope = case.reading.scope
        self.plan = case.reading.plan
        self.findings = self._standing_findings()

    def _standing_findings(self) -> list[Finding | StoredFinding]:
        """The plan knows which of the user's findings still hold, and which are about to be made."""
        scope, stored = self.scope, self.case.records.findings
        subjects = {*scope.payments, *scope.invoices, *scope.subscriptions}
        subjects |= {it.unpriced_price_id for it in self.reading.worths.values() if it.unpriced_price_id}
        standing: dict[tuple[str, str], Finding | StoredFinding] = {
            (it.kind, it.subject): it
            for it in (self.plan.findings if self.plan else ())
            if self.reading.kind is Kind.USER or it.subject in subjects or it.invoice_id in scope.invoices
        }
        for it in stored:
            # A plan takes it that Chargebee will accept a write, so it cannot foresee a refusal.
            is_beyond_it = it.user_id != scope.user_id or it.kind in _REFUSALS
            if it.state is FindingState.OPEN and (self.plan is None or is_beyond_it):
                standing.setdefault((it.kind, it.subject), it)
        return list(standing.values())

    def has_finding(self, subject: str) -> bool:
        return any(finding.subject == subject for finding in self.findings)

    def dismissed(self, subject: str) -> StoredFinding | None:
        findings = self.case.records.findings
        return next(
            (it for it in findings if (it.subject, it.state) == (subject, FindingState.DISMISSED)), None
        )

    def steps(self, any_id: str, *actions: Action) -> list[Step]:
        return [
            it for it in (self.plan.steps if self.plan else ()) if it.id == any_id and it.action in actions
        ]

    def is_in_flight(self, subject: str, not_before: datetime | None = None) -> bool:
        now = self.case.now
        return any(
            work.subject == subject
            and work.kind != RENEW_INVOICE.name
            and work.state != "dead"
            and work.error_family in (None, ErrorFamily.WAITING, ErrorFamily.BUDGET)
            and now - max(work.created_at, not_before or work.created_at) < IN_FLIGHT_FOR
            and work.run_at - now < IN_FLIGHT_FOR
            for work in self.case.records.work
        )

    def repairable(self, outcome: Outcome, any_id: str, words: str) -> Verdict:
        invoices = [
            it.id for it in self.scope.invoices.values() if any_id in (it.id, *it.plan_subscription_ids)
        ]
        payments = [it.id for it in self.scope.payments.values() if it.order_id in invoices]
        if not self.case.read_only and any(map(self.is_in_flight, (any_id, *invoices, *payments))):
            words += " paidup is working on that now. Look again in a minute."
            return Verdict(Outcome.IN_FLIGHT, any_id, words, self.explain(self.reading.id))
        return Verdict(outcome, any_id, words, self.replay(any_id))

    def replay(self, any_id: str) -> tuple[str, ...]:
        """A replay needs both providers, and a read-only paidup can only preview one."""
        if not self.case.is_complete:
            return self.explain(self.reading.id)
        return command_for("replay", any_id, *([] if self.case.read_only else ["--apply"]))

    def explain(self, any_id: str) -> tuple[str, ...]:
        return command_for("explain", any_id)


def show_command(finding: StoredFinding) -> tuple[str, ...]:
    return ("paidup", "findings", "show", str(finding.number))


def verdicts_of(case: Case) -> list[Verdict]:
    """Those that need attention first; then the newest, as that is what a customer asks about."""
    dated = list(_dated_verdicts(Facts(case)))
    dated.sort(key=lambda it: it[0], reverse=True)
    return sorted((it for _, it in dated), key=lambda it: min(it.outcome.rank, Outcome.PENDING.rank))


def _dated_verdicts(facts: Facts) -> Iterator[tuple[datetime, Verdict]]:
    found = [(facts.case.now, verdict) for verdict in _of_loose_ends(facts)]
    for payment in facts.scope.payments.values():
        if verdict := of_payment(facts, payment):
            found.append((payment.primer_created_at, verdict))
    found += [(facts.case.now, verdict) for verdict in _of_renewals(facts)]
    spoken_for = {verdict.subject for _, verdict in found}
    for invoice in facts.scope.invoices.values():
        at = from_unix(became_paid_at(invoice))
        found += [(at, verdict) for verdict in of_invoice(facts, invoice, spoken_for)]
    for subscription in facts.scope.subscriptions.values():
        if verdict := _of_subscription(facts, subscription):
            found.append((facts.case.now, verdict))
    for checkout in facts.case.records.checkouts:
        if verdict := of_checkout(checkout, facts.case):
            found.append((min(facts.case.now, checkout.expires_at), verdict))
    yield from found or [(facts.case.now, _of_nothing(facts))]


def _of_renewals(facts: Facts) -> Iterator[Verdict]:
    """Money that has arrived for one, and is not recorded, has a verdict of its own."""
    arrived = {
        it.order_id
        for it in facts.scope.payments.values()
        if it.paid_at and not it.is_recorded and not it.full_reversal_reason
    }
    return (of_renewal(it) for it in facts.case.renewals.values() if it.invoice_id not in arrived)


def _of_subscription(facts: Facts, subscription: Subscription) -> Verdict | None:
    is_paid_for = any(subscription.id in it.funded_subscription_ids for it in facts.reading.worths.values())
    if not is_parked(subscription, facts.case.parked_after_days) or not is_paid_for:
        return None
    words = f"Subscription {subscription.id} is paid for, but still parked: it has not been started."
    return facts.repairable(Outcome.PARKED, subscription.id, words)


def _of_loose_ends(facts: Facts) -> Iterator[Verdict]:
    records = facts.case.records
    yield from (_of_finding(facts, it) for it in facts.findings)
    for payment_id in facts.reading.unfetched:
        why = "Primer's API does not know it" if facts.case.is_complete else "it could not be checked"
        words = f"Primer has announced payment {payment_id}, but {why}. Only its API's word grants credits."
        yield Verdict(Outcome.UNVERIFIED, payment_id, words, facts.explain(payment_id))
    for work in records.work:
        # One that a later run has made good is only history.
        if work.state == "dead" and facts.steps(work.subject, Action.ADVANCE_PAYMENT):
            words = f"The job {work.kind} {work.subject} is a dead letter: {work.last_error}."
            yield Verdict(Outcome.DEAD_LETTER, work.subject, words, facts.replay(work.subject))
    user_id = facts.scope.user_id
    for step in facts.plan.steps if facts.plan else ():
        if step.action is Action.MERGE_WALLET:
            words = f"Customer {step.id} {step.missing}, but its wallet has not followed."
            collect = command_for("wallet-recovery-collect", step.id, "--apply")
            yield Verdict(Outcome.MERGE_NOT_APPLIED, step.id, words, collect)
    if records.current_id != user_id:
        words = f"Customer {user_id} was merged into {records.current_id}, who has its credits."
        yield Verdict(Outcome.MERGED, user_id, words, facts.explain(records.current_id))
    if records.balance < 0:
        words = f"The wallet is {-records.balance:,} credits in debt. New credits pay that off first."
        yield Verdict(Outcome.IN_DEBT, facts.scope.user_id, words)


def _of_finding(facts: Facts, finding: Finding | StoredFinding) -> Verdict:
    payment = facts.scope.payments.get(finding.subject)
    noun = "Payment " if payment else "Invoice " if finding.subject in facts.scope.invoices else ""
    money = f", {show(finding.amount, finding.currency)}" if finding.amount and finding.currency else ""
    words = f"{noun}{finding.subject}: {finding.kind}{money}."
    if finding.kind == FindingKind.RECORDED_ELSEWHERE:
        words += " The money arrived, and is in Chargebee, but not on the invoice that it was for."
    elif payment and payment.paid_at and not payment.is_recorded:
        words += " The money arrived, but is not recorded in Chargebee and has earned no credits."
        worth = facts.reading.worths.get(payment.order_id)
        if finding.kind == FindingKind.DUPLICATE_PAYMENT and worth and worth.paid_before_start:
            words += " Check first whether the old system recorded this very payment, without its id."
    if finding.kind == FindingKind.SECOND_SUBSCRIPTION:
        words += " Nothing was created, as the user has another subscription."
    words += f" {finding.repair}"
    stored = {(it.kind, it.subject): it for it in facts.case.records.findings}
    known = stored.get((finding.kind, finding.subject))
    if known and known.state is not FindingState.GONE:
        return Verdict(Outcome.NEEDS_A_PERSON, finding.subject, words, show_command(known))
    words += " The command below stores the finding."
    about = finding.payment_id or finding.invoice_id or finding.subject
    return Verdict(Outcome.NEEDS_A_PERSON, finding.subject, words, facts.replay(about))


def _of_nothing(facts: Facts) -> Verdict:
    name = f"{facts.reading.kind.capitalize()} {facts.reading.id}"
    if not facts.case.is_complete or facts.scope.payments or facts.scope.invoices:
        words = f"{name}: too little could be read to say what it has earned."
        return Verdict(Outcome.UNVERIFIED, facts.reading.id, words, facts.explain(facts.reading.id))
    words = f"{name} has no invoice and no payment. Ask for the payment's id: it may name another customer."
    return Verdict(Outcome.NOT_PAID, facts.reading.id, words)


def of_payment(facts: Facts, payment: Payment) -> Verdict | None:
    """None where its invoice or its finding says all that there is to say."""
    name = f"Payment {payment.id} ({show(payment.amount, payment.currency)})"
    if facts.has_finding(payment.id) and not payment.is_recorded:
        return None
    worth = facts.reading.worths.get(payment.order_id)
    owner = worth.user_id if worth else payment.user_id
    if facts.reading.kind is Kind.USER and owner != facts.reading.id and payment.is_recorded:
        return _for_another(facts, payment, name, owner)
    if payment.has_failed and payment.order_id in facts.case.renewals and payment.id != facts.reading.id:
        return None
    if payment.has_failed:
        words = f"{name} is {payment.primer_status} at Primer: no money arrived, so no credits are due."
        return Verdict(Outcome.DECLINED, payment.id, words)
    if payment.paid_at is None:
        words = f"{name} is still {payment.primer_status} at Primer. Credits follow when it settles."
        return Verdict(Outcome.PENDING, payment.id, words)
    return None if payment.is_recorded else _of_unrecorded(facts, payment, name)


def _of_unrecorded(facts: Facts, payment: Payment, name: str) -> Verdict | None:
    invoice = facts.scope.invoices.get(payment.order_id)
    if reason := payment.full_reversal_reason:
        words = f"{name} was {reason.replace('_', ' ')} in full, so no credits are due."
        return Verdict(Outcome.TAKEN_BACK, payment.id, words)
    if flagged := facts.steps(payment.id, Action.FLAG_PAYMENT):
        words = f"Payment {payment.id}: {flagged[0].missing}. The command below stores its finding."
        return Verdict(Outcome.NEEDS_A_PERSON, payment.id, words, facts.replay(payment.id))
    if dismissed := facts.dismissed(payment.id):
        words = f"{name} is not recorded ({dismissed.kind}), and an operator dismissed that finding."
        return Verdict(Outcome.DISMISSED, payment.id, words, show_command(dismissed))
    if facts.steps(payment.id, Action.RECORD_PAYMENT):
        return _not_recorded(facts, payment, f"{name} is paid at Primer, but not recorded in Chargebee.")
    if steps := facts.steps(payment.id, Action.FULFIL_CHECKOUT):
        words = f"{name} is paid, but checkout {payment.order_id} is not fulfilled: there is no invoice yet."
        if steps[0].credits:
            words += f" Fulfilling it grants {steps[0].credits:,} credits."
        return _not_recorded(facts, payment, words, Outcome.NOT_FULFILLED)
    if invoice is None and (facts.plan or payment.state is State.FOREIGN):
        words = (
            f"{name} is paid, but Chargebee knows neither its order ({payment.order_id or 'none'}) "
            f"nor its customer ({payment.user_id or 'none'}). If it was meant for one of our invoices, "
            "use `paidup findings attach`."
        )
        return Verdict(Outcome.NOT_OURS, payment.id, words)
    if facts.plan is None:
        return _unchecked(facts, payment, name, invoice)
    # Someone else has put it on its invoice.
    if invoice and invoice.customer_id != facts.scope.user_id:
        return _for_another(facts, payment, name, invoice.customer_id)
    return None


def _unchecked(facts: Facts, payment: Payment, name: str, invoice: Invoice | None) -> Verdict:
    words = f"{name} is paid at Primer, and paidup has not recorded it."
    is_old = facts.case.cut_over is None or payment.primer_created_at < facts.case.cut_over
    if is_old or (invoice and invoice.is_paid):
        words += " Someone else may have, but Chargebee could not be checked."
        return Verdict(Outcome.UNVERIFIED, payment.id, words, facts.explain(facts.reading.id))
    return _not_recorded(facts, payment, f"{words} Chargebee could not be checked.")


def _for_another(facts: Facts, payment: Payment, name: str, owner: str) -> Verdict:
    words = f"{name} is on invoice {payment.order_id}, so its credits are {owner}'s."
    return Verdict(Outcome.PAID_FOR_ANOTHER, payment.id, words, facts.explain(payment.order_id))


def _not_recorded(
    facts: Facts, payment: Payment, words: str, outcome: Outcome = Outcome.NOT_RECORDED
) -> Verdict:
    is_next = facts.plan and not facts.case.read_only and payment.paid_at
    if is_next and facts.is_in_flight(payment.id, payment.paid_at):
        words = f"Payment {payment.id} is paid, and paidup is recording it. Look again in a minute."
        return Verdict(Outcome.IN_FLIGHT, payment.id, words, facts.explain(facts.reading.id))
    if credits := sum(step.credits for step in facts.steps(payment.order_id, Action.GRANT_CREDITS)):
        words += f" Recording it on invoice {payment.order_id} grants {credits:,} credits."
    words += _why_stuck(facts, payment.id)
    return Verdict(outcome, payment.id, words, facts.replay(payment.id))


def _why_stuck(facts: Facts, payment_id: str) -> str:
    if facts.case.read_only:
        return " paidup is read-only, so it records nothing."
    for work in facts.case.records.work:
        if work.subject == payment_id and work.state == "dead":
            return f" Its job became a dead letter: {work.last_error}."
        if work.subject == payment_id:
            return f" Its job is waiting: {work.last_error or 'check that the service is running'}."
    was_heard = any(webhook.payment_id == payment_id for webhook in facts.case.records.webhooks)
    return "" if was_heard else " No webhook for it has arrived."


def of_invoice(facts: Facts, invoice: Invoice, spoken_for: set[str]) -> Iterator[Verdict]:
    its_payments = [it for it in facts.scope.payments.values() if it.order_id == invoice.id]
    worth = facts.reading.worths.get(invoice.id)
    owner = worth.user_id if worth else invoice.customer_id
    if facts.reading.kind in (Kind.USER, Kind.PAYMENT) and owner != facts.scope.user_id:
        if invoice.is_paid and invoice.customer_id == facts.scope.user_id:
            words = (
                f"Invoice {invoice.id} was paid before it came to this customer. Its credits are {owner}'s."
            )
            yield Verdict(Outcome.PAID_FOR_ANOTHER, invoice.id, words, facts.explain(owner))
        return
    if steps := facts.steps(invoice.id, *_RETURN_STEPS):
        missing = "; ".join(step.missing for step in steps)
        yield facts.repairable(Outcome.RETURN_NOT_APPLIED, invoice.id, f"Invoice {invoice.id}: {missing}.")
    elif invoice.is_paid and (steps := facts.steps(invoice.id, Action.GRANT_CREDITS)):
        words = f"Invoice {invoice.id} is paid in Chargebee, but {steps[0].missing} from the wallet."
        yield facts.repairable(Outcome.CREDITS_MISSING, invoice.id, words)
    elif invoice.is_paid and worth:
        if verdict := _of_paid(facts, invoice, worth):
            yield verdict
    elif (fate := facts.case.records.fates.get(invoice.id)) and fate.taken_back:
        words = f"Invoice {invoice.id} is no longer paid. {_fate_words(fate)}"
        yield Verdict(Outcome.TAKEN_BACK, invoice.id, words)
    elif invoice.is_paid:
        words = f"Invoice {invoice.id} is paid in Chargebee. What it earns could not be worked out."
        yield Verdict(Outcome.UNVERIFIED, invoice.id, words, facts.explain(facts.reading.id))
    elif invoice.id not in facts.case.renewals and not any(
        it.id in spoken_for or facts.has_finding(it.id) for it in its_payments
    ):
        yield _of_unpaid(facts, invoice)


def _of_unpaid(facts: Facts, invoice: Invoice) -> Verdict:
    if not invoice.is_payable:
        status = "deleted" if invoice.deleted else invoice.status
        return Verdict(Outcome.NOT_PAID, invoice.id, f"Invoice {invoice.id} is {status}, and earns nothing.")
    due = show(invoice.amount_due or 0, invoice.currency_code)
    words = f"Invoice {invoice.id} is not paid: {due} is due"
    if not facts.case.is_complete:
        return Verdict(Outcome.NOT_PAID, invoice.id, f"{words}, as far as could be seen.")
    words += ", and Primer lists no payment for that (its list can be a minute behind)."
    return Verdict(Outcome.NOT_PAID, invoice.id, words)


def _of_paid(facts: Facts, invoice: Invoice, worth: Worth) -> Verdict | None:
    name, fate = f"Invoice {invoice.id}", facts.case.records.fates.get(invoice.id)
    if worth.standing is CreditStatus.UNPRICED:
        if facts.has_finding(worth.unpriced_price_id or ""):
            return None
        words = f"{name} is paid, but the credits of item price {worth.unpriced_price_id} cannot be read."
        return Verdict(Outcome.NEEDS_A_PERSON, invoice.id, words)
    if worth.paid_before_start:
        when = f"({facts.case.cut_over:%Y-%m-%d %H:%M} UTC)" if facts.case.cut_over else "(still to come)"
        words = f"{name} was paid before the cut-over {when}, so its credits were the old system's to grant."
        if fate and fate.taken_back:
            words += f" paidup has since taken back {fate.taken_back:,}, as it lost value."
        return Verdict(Outcome.BEFORE_CUT_OVER, invoice.id, words)
    if fate and fate.granted:
        is_all_gone = fate.taken_back >= fate.granted or worth.standing is CreditStatus.EMPTIED
        reasons = [
            it for it in facts.case.records.postings if (it.invoice_id, it.kind) == (invoice.id, "clawback")
        ]
        why = f" ({reasons[-1].description}.)" if reasons and fate.taken_back else ""
        words = f"{name} is paid. {_fate_words(fate)}{why}"
        return Verdict(Outcome.TAKEN_BACK if is_all_gone else Outcome.CREDITED, invoice.id, words)
    return _of_paid_without_credits(facts, invoice, worth)


def _of_paid_without_credits(facts: Facts, invoice: Invoice, worth: Worth) -> Verdict:
    name = f"Invoice {invoice.id}"
    if worth.standing is not CreditStatus.CREDITED:
        words = f"{name} was paid, but has been refunded, disputed or written off, so it earns nothing."
        return Verdict(Outcome.TAKEN_BACK, invoice.id, words)
    if worth.offers_credits or not invoice.total:
        words = (
            f"{name} is paid, and earns nothing of its own: it was free, or another invoice has "
            "replaced it or covers the same time."
        )
        return Verdict(Outcome.NOTHING_EARNED, invoice.id, words)
    price_ids = sorted({invoice.line_items[at].entity_id or "" for at in earning_lines(invoice).values()})
    if not price_ids:
        words = f"{name} is paid, but has only ad hoc or metered lines, which give no credits."
    else:
        words = (
            f"{name} is paid, but item price {', '.join(price_ids)} gives zero credits. If that is "
            'wrong, set its metadata (such as {"credits": 300}) for later invoices, and make up for this '
            "one with GrantCredits: a rate freezes once an invoice is paid."
        )
    return Verdict(Outcome.ZERO_CREDITS, invoice.id, words)


def _fate_words(fate: Fate) -> str:
    parts = {"spent": fate.used, "expired": fate.expired, "taken back": fate.taken_back}
    since = [f"{credits:,} {what}" for what, credits in parts.items() if credits]
    if not since:
        return f"{fate.granted:,} credits were granted, and all are still there."
    return f"{fate.granted:,} credits were granted. Since then: {', '.join(since)}; {fate.left:,} left."


def of_checkout(checkout: ListedCheckout, case: Case) -> Verdict | None:
    """None where a payment of it says all that there is to say."""
    its_own = [
        it for it in case.reading.scope.payments.values() if checkout.id in (it.order_id, it.checkout_id)
    ]
    if checkout.state not in ("open", "abandoned") or any(it.paid_at or not it.has_failed for it in its_own):
        return None
    name = f"Checkout {checkout.id} ({show(checkout.amount, checkout.currency)} for {checkout.buys})"
    seen = "Primer lists no payment" if case.is_complete else "paidup has heard of no payment"
    seen += " but those that failed" if its_own else ""
    when = f"{checkout.expires_at:%Y-%m-%d %H:%M} UTC"
    if checkout.state == "open":
        return Verdict(Outcome.CHECKOUT_OPEN, checkout.id, f"{name} is open until {when}, and {seen}.")
    return Verdict(Outcome.ABANDONED, checkout.id, f"{name} expired at {when}, and {seen}.")


def of_renewal(renewal: UnpaidRenewal) -> Verdict:
    """Its command only previews, as acting would lead to a charge."""
    invoice_id = renewal.invoice_id
    words = f"Renewal invoice {invoice_id} ({show(renewal.amount, renewal.currency)}). {sentences(renewal)}"
    if renewal.stays_unknown:
        return Verdict(Outcome.CHARGE_UNKNOWN, invoice_id, words, _renewals("release", invoice_id))
    command = _renewals("approve", invoice_id) if renewal.may_be_approved else ()
    return Verdict(_OUTCOMES.get(renewal.standing.status, Outcome.NOT_PAID), invoice_id, words, command)


def _renewals(action: str, invoice_id: str) -> tuple[str, ...]:
    program, *rest = command_for(action, invoice_id)
    return (program, "renewals", *rest)
