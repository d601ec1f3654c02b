"""Reports a payment that has stayed unfinished for longer than it should. The saga goes on following it."""

from collections.abc import Sequence
from datetime import datetime

from paidup.context import Context
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.invoices import mirror
from paidup.payments import facts as payment_facts
from paidup.payments import repository
from paidup.payments.decisions import unfinished_finding
from paidup.payments.model import Payment, State
from paidup.providers.errors import Unreadable
from paidup.providers.primer import deadlines
from paidup.providers.primer.records import AUTHORIZED, SETTLING
from paidup.providers.primer.webhooks import CAPTURE_FAILED, WORKFLOW_FAILED

_FAILURES = {CAPTURE_FAILED: "capture_failed", WORKFLOW_FAILED: "workflow_failed"}
# Stored as the payment's reason, so that Chargebee is asked about a foreign payment only once.
_NOT_OURS = "not_ours"


def why_stuck(
    status: str,
    method_type: str | None,
    since: datetime,
    failures: Sequence[tuple[str, datetime]],
    now: datetime,
) -> str | None:
    """Return why a payment is stuck, if it is. `since` is when it took that status.

    `failures` are the types and arrival times of its failure webhooks.
    """
    for event_type, at in failures:
        # Once it is settling, an earlier failure has been overcome.
        if status != SETTLING or (event_type == CAPTURE_FAILED and at > since):
            return _FAILURES[event_type]
    if status == AUTHORIZED and now - since > deadlines.CAPTURE_WITHIN:
        return "not_captured"
    if status == SETTLING and now - since > deadlines.for_method(method_type).settling:
        return "not_settled"
    return None


async def check(ctx: Context, payment: Payment) -> None:
    """Report a payment just fetched if it is stuck. Fetching another status clears the finding."""
    status, now = payment.primer_status, ctx.primer.transport.last_answered_at
    events = await repository.stored_events(ctx.database, payment.id, "")
    failures = [(event_type, at) for event_type, _, at in events if event_type in _FAILURES]
    # First assume the shortest deadline and earliest start, which spares most payments a second request.
    if not why_stuck(status, "PAYMENT_CARD", payment.primer_created_at, failures, now):
        return
    unresolved = await findings.unresolved(ctx.database, [payment.id])
    if any(finding.kind is FindingKind.STUCK_PAYMENT for finding, _ in unresolved):
        return
    if await _is_ours(ctx, payment):
        method_type, since = await _method_and_last_change(ctx, payment)
        if why := why_stuck(status, method_type, since, failures, now):
            await _report(ctx, payment, why=why, method=method_type, since=since)


async def clear(ctx: Context, payment: Payment) -> None:
    await findings.clear(ctx.database, [payment.id], [FindingKind.STUCK_PAYMENT], ctx.clock.now())


async def _method_and_last_change(ctx: Context, payment: Payment) -> tuple[str | None, datetime]:
    try:
        details = await ctx.primer.details(payment.id)
    except Unreadable:  # Fatal, so it would end the job that is to credit the payment.
        details = None
    if details is None:
        return None, payment.primer_created_at
    return details.method_type, details.changed_at or payment.primer_created_at


async def _is_ours(ctx: Context, payment: Payment) -> bool:
    """A Primer account can be shared, and another system may capture days later."""
    if await mirror.knows_user(ctx.database, payment.user_id):
        return True
    if payment.reason == _NOT_OURS:
        return False
    if await payment_facts.invoice_of(ctx, payment) or await payment_facts.is_known_customer(
        ctx, payment.user_id
    ):
        return True
    async with ctx.database.transaction() as transaction:
        current = await repository.lock(transaction, payment.id)
        if current.state is State.RECEIVED and current.paid_at is None:
            await repository.moving(payment.id, State.RECEIVED, ctx.clock.now(), _NOT_OURS).run(transaction)
    return False


async def _report(ctx: Context, payment: Payment, **evidence: object) -> None:
    finding = unfinished_finding(payment, FindingKind.STUCK_PAYMENT, **evidence)
    async with ctx.database.transaction() as transaction:
        if (await repository.lock(transaction, payment.id)).primer_status == payment.primer_status:
            await findings.report(transaction, finding, ctx.clock.now())
