"""Renewing an invoice: the one function that a webhook, the sweep and an operator all lead into.

    learn how our last charge ended -> work out the outlook -> if it is time, look again by id and act

A charge is decided under the payer's lock, from what the tables hold by then, and commits before it is
sent. Renewing an invoice again is always safe.

What happens when an invoice's retries have run out.

The findings about a renewal.
"""

from collections.abc import Sequence
from dataclasses import replace
from datetime import timedelta

import structlog

from paidup.context import Context
from paidup.dunning import collection, payment_methods, policy, repository
from paidup.dunning import facts as renewal_facts
from paidup.dunning.charges import Charge
from paidup.dunning.policy import Decision, RenewalFacts, Status, block_reason
from paidup.dunning.retry_schedule import Method
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import RENEW_INVOICE, SWEEP_RENEWALS, handles
from paidup.jobs.repository import REVIVE_AFTER, NoSuchSubject
from paidup.payments import collection_lock
from paidup.providers.chargebee.records import Invoice
from paidup.subscriptions import service as subscriptions

log = structlog.get_logger()

# Primer announces no saved method, so each sweep asks about this many of the invoices that wait for one.
LOOKS_FOR_A_SWEEP = 60
# A direct debit of Chargebee's own has ended by then.
COLLECT_WITHIN = timedelta(days=14)
# From the end of a checkout's hold.
CLOSE_WITHIN = timedelta(minutes=15)


async def set_switch(ctx: Context) -> None:
    """Only a replica that serves says whether renewals are on. A command may lack the variable."""
    if not ctx.settings.read_only:
        await repository.switch(ctx.database, ctx.clock.now(), on=ctx.settings.renewals)


@handles(SWEEP_RENEWALS)
async def sweep_renewals(ctx: Context) -> None:
    """Looks at the mirror, so an idle site pays nothing for it."""
    await set_switch(ctx)
    database, now = ctx.database, ctx.clock.now()
    ids = await repository.changed_or_due(database, now) + await repository.waiting_on_primer(
        database, LOOKS_FOR_A_SWEEP
    )
    unattended = await jobs.unattended(database, RENEW_INVOICE, set(ids), now - REVIVE_AFTER)
    await jobs.enqueue_if_absent(database, RENEW_INVOICE, unattended, now)


@handles(RENEW_INVOICE)
async def renew_invoice(ctx: Context, invoice_id: str) -> None:
    structlog.contextvars.bind_contextvars(invoice_id=invoice_id)
    await collection.follow(ctx, invoice_id)
    case = await _read(ctx, ctx.database, invoice_id)
    if policy.lacks_its_subscription(case):
        await renewal_facts.retrieve(ctx, case)
        case = await _read(ctx, ctx.database, invoice_id)
    if await collection.cancel_abandoned(ctx, case):
        case = await _read(ctx, ctx.database, invoice_id)
    if policy.has_outlived_its_credits(case):
        await renewal_facts.mirror_catalog(ctx, case)
        case = await _read(ctx, ctx.database, invoice_id)
    if policy.is_newly_chargeable(case):
        await renewal_facts.mirror_earlier_invoices(ctx, case)

    methods = await payment_methods.for_renewal(ctx, case)
    if policy.waits_for_a_checkout_to_close(case, methods):
        await renewal_facts.close_checkouts(ctx, case)
        case = await _read(ctx, ctx.database, invoice_id)
    if policy.calls_for_action(case, methods):
        await renewal_facts.fetch_payments(ctx, case)
        await renewal_facts.retrieve(ctx, case)
        if await renewal_facts.is_collected_through_its_customer(ctx, case):
            return await _save(ctx, case, policy.own_charge(case) or policy.COLLECTED_BY_CHARGEBEE)
        user_id, case = case.invoice.customer_id, await _read(ctx, ctx.database, invoice_id)
        if case.invoice.customer_id != user_id:  # Those methods were its former customer's.
            methods = await payment_methods.for_renewal(ctx, case)
        if charge := await _claim_if_due(ctx, invoice_id, case.invoice.customer_id, methods):
            await collection.send(ctx, charge)
            await collection.follow(ctx, invoice_id)
        case = await _read(ctx, ctx.database, invoice_id)
        methods = methods or await payment_methods.for_renewal(ctx, case)

    found = policy.decide(case, methods)
    if policy.is_newly_exhausted(case, found):
        await give_up(ctx, case, found)
    await _save(ctx, case, found)


async def _save(ctx: Context, case: RenewalFacts, found: Decision) -> None:
    async with ctx.database.transaction() as transaction:
        await repository.save(transaction, case, found)
        await update_findings(transaction, case, found)


async def _claim_if_due(
    ctx: Context, invoice_id: str, user_id: str, methods: Sequence[Method]
) -> Charge | None:
    async with ctx.database.transaction() as transaction:
        await collection_lock.lock_payer(transaction, user_id)
        case = await _read(ctx, transaction, invoice_id)
        if case.invoice.customer_id != user_id:
            return None
        if unanswered := policy.charge_to_resend(case):
            charge = await collection.claim_again(transaction, unanswered, case.now)
        elif method := policy.method_to_charge(case, methods):
            charge = await collection.claim(transaction, case, method)
        else:
            return None
        await repository.save(transaction, case, Decision(Status.CHARGING, "sent", case.now))
        return charge


async def _read(ctx: Context, sql: Sql, invoice_id: str) -> RenewalFacts:
    if (case := await renewal_facts.read(ctx, sql, invoice_id)) is None:
        raise NoSuchSubject("paidup has not heard of this invoice")
    return case if ctx.settings.renewals and not ctx.settings.read_only else replace(case, on_since=None)


async def give_up(ctx: Context, case: RenewalFacts, outlook: Decision) -> None:
    """The finding comes first: once the subscription has ended, nothing would lead here again."""
    await _report_exhausted(ctx, case, outlook)
    if (
        ctx.settings.dunning_cancels
        and outlook.reason not in ("too_old", "term_ended")
        and await _may_cancel_for_debt(ctx, case)
    ):
        if refusal := await subscriptions.cancel_at_once(ctx, case.subscription_id):
            return await _report_exhausted(ctx, case, outlook, not_cancelled=refusal.answer)
        log.info("subscription_cancelled_for_debt", subscription_id=case.subscription_id)


async def _may_cancel_for_debt(ctx: Context, case: RenewalFacts) -> bool:
    """The bank said no, and the customer has paid for no later or present term, and is not paying."""
    if not case.own_charges or not case.own_charges[-1].was_declined_by_the_bank:
        return False
    invoices = await mirror.of_user(ctx.database, Invoice, case.invoice.customer_id)
    for invoice in (it for it in invoices if it.is_paid):
        for line in invoice.line_items:
            is_newer = invoice.raised_at > case.invoice.raised_at or line.date_to > to_unix(case.now)
            if is_newer and line.is_recurring and invoice.subscription_of(line) == case.subscription_id:
                return False
    latest = await renewal_facts.read(ctx, ctx.database, case.invoice.id)
    return latest is not None and block_reason(latest) is None


async def _report_exhausted(ctx: Context, case: RenewalFacts, outlook: Decision, **more: str) -> None:
    finding = finding_about(
        case,
        FindingKind.DUNNING_EXHAUSTED,
        case.invoice.amount_due,
        subscription_id=case.subscription_id,
        why=outlook.reason,
        attempts=len(case.own_charges),
        last_decline=case.decline_reason,
        **more,
    )
    await findings.report(ctx.database, finding, case.now)


def finding_about(
    case: RenewalFacts, kind: FindingKind, amount: int | None, /, **evidence: object
) -> Finding:
    invoice = case.invoice
    return Finding(
        kind,
        invoice.id,
        invoice.customer_id,
        invoice.id,
        amount=amount,
        currency=invoice.currency_code,
        evidence=evidence,
    )


async def update_findings(transaction: Sql, case: RenewalFacts, outlook: Decision) -> None:
    gone = []
    if (charge := case.live_charge) and charge.stays_unknown(case.now):
        unknown = finding_about(
            case,
            FindingKind.CHARGE_UNKNOWN,
            charge.amount,
            idempotency_key=charge.idempotency_key,
            first_sent_at=charge.created_at,
            primer_knows_the_key=charge.was_received,
        )
        await findings.report(transaction, unknown, case.now)
    else:
        gone.append(FindingKind.CHARGE_UNKNOWN)
    if case.invoice.is_being_collected and case.now > case.due_at + COLLECT_WITHIN:
        stuck = finding_about(case, FindingKind.STUCK_COLLECTION, case.invoice.amount_due, due_at=case.due_at)
        await findings.report(transaction, stuck, case.now)
    else:
        gone.append(FindingKind.STUCK_COLLECTION)
    held_until = case.checkout_holds_until or case.now
    if outlook.reason == "closing_checkout" and case.now >= held_until + CLOSE_WITHIN:
        unclosed = finding_about(
            case, FindingKind.CHECKOUT_NOT_CLOSED, case.invoice.amount_due, expires_at=outlook.at
        )
        await findings.report(transaction, unclosed, case.now)
    else:
        gone.append(FindingKind.CHECKOUT_NOT_CLOSED)
    if outlook.reason == "paid_in_advance":
        await _report_second_invoice(transaction, case)
    # It outlasts the subscription's end, as the invoice is still owed.
    if outlook.status in (Status.CLOSED, Status.SCHEDULED, Status.CHARGING):
        gone.append(FindingKind.DUNNING_EXHAUSTED)
    await findings.clear(transaction, [case.invoice.id], gone, case.now)


async def _report_second_invoice(transaction: Sql, case: RenewalFacts) -> None:
    """The watchdog looks for it only in the hour after a start, which an outage can outlast."""
    kind = FindingKind.SECOND_FIRST_INVOICE
    if all(it.kind is not kind for it, _ in await findings.unresolved(transaction, [case.invoice.id])):
        second = finding_about(case, kind, case.invoice.amount_due, subscription_id=case.subscription_id)
        await findings.report(transaction, second, case.now)
