"""The findings about a renewal."""

from datetime import timedelta

from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.store import Finding
from paidup.infra.database import Sql
from paidup.renewals.outlook import Case, Outlook, Status

# A direct debit of Chargebee's own has ended by then.
COLLECT_WITHIN = timedelta(days=14)
# From the end of a checkout's hold.
CLOSE_WITHIN = timedelta(minutes=15)


def finding_about(case: Case, kind: FindingKind, amount: int | None, /, **evidence: object) -> Finding:
    invoice = case.invoice
    return Finding(
        *(kind, invoice.id, invoice.customer_id, invoice.id),
        amount=amount,
        currency=invoice.currency_code,
        evidence=evidence,
    )


async def update_findings(transaction: Sql, case: Case, outlook: Outlook) -> None:
    gone = []
    if (charge := case.live_charge) and charge.stays_unknown(case.now):
        unknown = finding_about(
            *(case, FindingKind.CHARGE_UNKNOWN, charge.amount),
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


async def _report_second_invoice(transaction: Sql, case: Case) -> None:
    """The watchdog looks for it only in the hour after a start, which an outage can outlast."""
    kind = FindingKind.SECOND_FIRST_INVOICE
    if all(it.kind is not kind for it, _ in await findings.standing(transaction, [case.invoice.id])):
        second = finding_about(case, kind, case.invoice.amount_due, subscription_id=case.subscription_id)
        await findings.report(transaction, second, case.now)
