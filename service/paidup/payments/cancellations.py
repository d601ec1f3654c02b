"""Cancels a payment that stays PENDING at Primer.

A request is committed before it is sent. Its answer is not trusted: the payment counts as cancelled only
once it is read as such. Repeating a request is harmless, so each has a new idempotency key.
"""

import uuid
from datetime import datetime, timedelta

import structlog

from paidup.context import Context
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.database import Sql
from paidup.infra.errors import describe
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT
from paidup.payments import repository, saga
from paidup.payments.decisions import unfinished_finding
from paidup.payments.declines import Reason
from paidup.payments.model import Payment
from paidup.providers.errors import KeyRefused, ProviderError, Rejected

log = structlog.get_logger()

# A payment still pending this long after the first request is a finding, whatever Primer answered.
CONFIRM_WITHIN = timedelta(minutes=15)
# Primer takes no more requests for a payment after 100 have failed, not even an operator's.
_MAX_REQUESTS = 30


async def reason_for(sql: Sql, payment_id: str) -> Reason | None:
    """Return why paidup asked to cancel the payment, or None if it has not."""
    reason = await sql.fetchval("SELECT reason FROM cancellations WHERE payment_id = $1", payment_id)
    return Reason(reason) if reason else None


async def cancel(ctx: Context, payment_id: str, reason: Reason) -> None:
    """Ask Primer to cancel a payment just read as PENDING. Call it again while the payment stays so."""
    if ctx.settings.read_only:
        return
    failure = None
    if await _claim(ctx.database, payment_id, reason, ctx.clock.now()):
        log.info("cancelling_payment", payment_id=payment_id, reason=reason)
        try:
            await ctx.primer.cancel(payment_id, reason, f"paidup-{uuid.uuid4()}")
        except ProviderError as error:
            log.warning("cancellation_failed", payment_id=payment_id, cause=describe(error))
            failure = error
    if (payment := await read_again(ctx, payment_id)) and payment.is_pending:
        await _report_if_overdue(ctx, payment, failure)


async def read_again(ctx: Context, payment_id: str) -> Payment | None:
    """Fetch the payment, and enqueue the saga if it is no longer pending."""
    payment = await saga.fetch(ctx, payment_id)
    if payment and not payment.is_pending:
        now = ctx.clock.now()
        await jobs.enqueue(ctx.database, ADVANCE_PAYMENT, [payment_id], now, user_id=payment.user_id)
    return payment


async def _claim(sql: Sql, payment_id: str, reason: Reason, now: datetime) -> bool:
    """Count a request, or return False if it is too soon. The pause doubles from two minutes to a day."""
    claimed = await sql.fetchval(
        """INSERT INTO cancellations AS held (payment_id, reason, first_sent_at, sent_at)
           VALUES ($1, $2, $3, $3)
           ON CONFLICT (payment_id) DO UPDATE SET sent_at = $3, requests = held.requests + 1
           WHERE held.requests < $4
             AND held.sent_at + interval '1 minute' * least(2 ^ held.requests, 1440) <= $3
           RETURNING true""",
        payment_id,
        reason,
        now,
        _MAX_REQUESTS,
    )
    return bool(claimed)


async def _report_if_overdue(ctx: Context, payment: Payment, failure: ProviderError | None) -> None:
    now = ctx.clock.now()
    async with ctx.database.transaction() as transaction:
        if not (await repository.lock(transaction, payment.id)).is_pending:
            return
        [asked] = await transaction.fetch(
            """UPDATE cancellations SET last_error = coalesce($2, last_error) WHERE payment_id = $1
               RETURNING reason, requests, first_sent_at, last_error""",
            payment.id,
            failure and describe(failure),
        )
        if isinstance(failure, Rejected | KeyRefused) or now >= asked["first_sent_at"] + CONFIRM_WITHIN:
            finding = unfinished_finding(payment, FindingKind.CANCEL_REFUSED, **asked)
            await findings.report(transaction, finding, now)
