"""The second route into the saga: SubmitPaidInvoice, by which a frontend says that its user has paid.

The work is stored as a job first. It is then tried at once, in a task that outlives the call. The answer
is read from the database when that task ends or time runs out.
"""

import asyncio
from collections.abc import Awaitable, Callable
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

import structlog

from paidup.context import Context
from paidup.customers import repository as customers
from paidup.entitlements.model import CreditStatus
from paidup.infra.call_limit import CallLimit
from paidup.infra.errors import NotFound, PaidupError, describe
from paidup.infra.limits import is_checkout_id
from paidup.infra.tasks import drain
from paidup.invoices import mirror, sync
from paidup.invoices import repository as invoice_repository
from paidup.invoices.repository import InvoiceStatus
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT, COLLECT_INVOICE, JobKind, handles
from paidup.orders import repository as order_repository
from paidup.orders.model import Checkout
from paidup.payments import charges, charging, checkout_charges, decisions, free_orders, repository, saga
from paidup.payments import facts as payment_facts
from paidup.payments.charges import Charge
from paidup.payments.decisions import Answer, Facts, Status
from paidup.payments.model import UNDER_WAY, Payment, State
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import Invoice
from paidup.subscriptions import activation

log = structlog.get_logger()

# Beyond this, calls only store their work.
MAX_ATTEMPTS_AT_ONCE = 200
# The stored job waits this long, so that the immediate attempt can finish and withdraw it.
_HEAD_START = timedelta(seconds=1)


@dataclass
class _Progress:
    """What an attempt has found so far. The attempt may still be running when this is read."""

    job_runs_at: datetime | None = None
    not_found: bool = False
    did_the_work: bool = False
    asked_primer: bool = False
    asked_chargebee: bool = False
    ended: bool = False


class Submissions:
    def __init__(self, ctx: Context) -> None:
        self._ctx = ctx
        self._database = ctx.database
        self._attempts: set[asyncio.Task[None]] = set()

    async def submit_payment(
        self, user_id: str, payment_id: str, invoice_id: str | None, seconds: float, limit: CallLimit
    ) -> Answer:
        orders = await order_repository.orders_for(self._database, invoice_id) if invoice_id else []
        theirs = await customers.all_ids(self._database, user_id)

        def is_theirs(payment: Payment) -> bool:
            is_for_the_order = not orders or payment.order_id in orders or payment.checkout_id in orders
            return payment.user_id in theirs and is_for_the_order

        async def attempt(progress: _Progress) -> None:
            payment = await saga.fetch(self._ctx, payment_id)
            if payment is None or not is_theirs(payment):
                progress.not_found = True
            else:
                progress.did_the_work = await self._advance(payment, progress.job_runs_at)
                # Advancing it can reveal a merge.
                theirs.update(await customers.all_ids(self._database, user_id))

        payment = await repository.get(self._database, payment_id)
        progress = _Progress(ended=True)
        if payment is None or not is_theirs(payment) or not await self._is_finished(payment):
            await limit.admit(user_id)
            progress = await self._store_and_try(ADVANCE_PAYMENT, payment_id, user_id, attempt, seconds)
            payment = await repository.get(self._database, payment_id)
        if progress.not_found or (payment and is_theirs(payment) and payment.state is State.FOREIGN):
            raise NotFound("this user has no such payment" + (" for that invoice" if invoice_id else ""))
        if payment is None or not is_theirs(payment):
            return Answer(Status.PENDING, "primer_unavailable")
        answer = await self._answer_for_payment(payment)
        return _with_already_processed(answer, progress.ended and not progress.did_the_work)

    async def submit_invoice(self, user_id: str, invoice_id: str, seconds: float, limit: CallLimit) -> Answer:
        if is_checkout_id(invoice_id):
            return await self._submit_checkout(user_id, invoice_id, seconds, limit)

        async def attempt(progress: _Progress) -> None:
            try:
                await self._advance_payments_of(user_id, invoice_id, progress)
            except PaidupError as error:  # The invoice may have been paid some other way.
                log.info("submission_waiting", cause=describe(error))
            if await self._is_at_rest(user_id, invoice_id):
                return
            invoice = await sync.poll_invoice(self._ctx, invoice_id)
            progress.asked_chargebee = True
            if invoice is None or invoice.customer_id not in await customers.all_ids(self._database, user_id):
                progress.not_found = True
            else:
                await activation.start_subscriptions_of(self._ctx, invoice)
            if progress.asked_primer:
                await self._withdraw(COLLECT_INVOICE, invoice_id, progress.job_runs_at)

        before = await invoice_repository.status_of(self._database, invoice_id)
        progress = _Progress()
        if not await self._is_at_rest(user_id, invoice_id):
            await limit.admit(user_id)
            progress = await self._store_and_try(COLLECT_INVOICE, invoice_id, user_id, attempt, seconds)
        if progress.not_found:
            raise NotFound("this user has no such invoice")
        was_credited = before is not None and before.credit_status is CreditStatus.CREDITED
        return await self._answer_for_invoice(user_id, invoice_id, progress, was_credited)

    async def _submit_checkout(
        self, user_id: str, checkout_id: str, seconds: float, limit: CallLimit
    ) -> Answer:
        async def attempt(progress: _Progress) -> None:
            await self._advance_payments_of(user_id, checkout_id, progress)
            await self._withdraw(COLLECT_INVOICE, checkout_id, progress.job_runs_at)

        best_answer = partial(self._answer_for_checkout, user_id, checkout_id)
        theirs = await customers.all_ids(self._database, user_id)
        checkout = await order_repository.get(self._database, checkout_id)
        if checkout is None or checkout.user_id not in theirs:
            raise NotFound("this user has no such checkout")
        if checkout.is_free:
            if checkout.has_ended:
                return _with_already_processed(await free_orders.answer_for(self._database, checkout), True)
            await limit.admit(user_id)
            return await self.fulfil_free(checkout, seconds)
        if (answer := await best_answer()) and answer.status is Status.COMPLETED:
            return _with_already_processed(answer, already_processed=True)
        if charge := await charges.of_checkout(self._database, checkout_id):
            if not charge.is_live and not charge.payment_id:
                return checkout_charges.answer_for(charge, answer)
            await limit.admit(user_id)
            return await self._follow_charge(user_id, charge, seconds, is_unsent=False)
        await limit.admit(user_id)
        progress = await self._store_and_try(COLLECT_INVOICE, checkout_id, user_id, attempt, seconds)
        return await best_answer() or _nothing_found(progress)

    async def fulfil_free(self, checkout: Checkout, seconds: float) -> Answer:
        """Take an order that costs nothing as far as time allows. Its job was stored with it."""

        async def attempt(_: _Progress) -> None:
            await free_orders.fulfil_free_order(self._ctx, checkout.id)

        await self._try(attempt, _Progress(), asyncio.get_running_loop().time() + seconds)
        checkout = await order_repository.get(self._database, checkout.id) or checkout
        return await free_orders.answer_for(self._database, checkout)

    async def send_charge(self, user_id: str, charge: Charge, seconds: float) -> Answer:
        """Send a checkout's charge that has just been claimed, and take its payment as far as time allows."""
        return await self._follow_charge(user_id, charge, seconds, is_unsent=True)

    async def _follow_charge(
        self, user_id: str, charge: Charge, seconds: float, *, is_unsent: bool
    ) -> Answer:
        checkout_id = charge.invoice_id

        async def attempt(_: _Progress) -> None:
            if is_unsent:
                await checkout_charges.send(self._ctx, charge)
            else:
                await charging.check_outcome(self._ctx, checkout_id)
            sent = await charges.of_checkout(self._database, checkout_id)
            if sent and sent.payment_id and (payment := await saga.fetch(self._ctx, sent.payment_id)):
                await saga.advance(self._ctx, payment)

        # Its job was stored with the claim.
        await self._try(attempt, _Progress(), asyncio.get_running_loop().time() + seconds)
        answer = await self._answer_for_checkout(user_id, checkout_id)
        return checkout_charges.answer_for(
            await charges.of_checkout(self._database, checkout_id) or charge, answer
        )

    async def _answer_for_checkout(self, user_id: str, checkout_id: str) -> Answer | None:
        payments = [
            payment
            for each in sorted(await customers.all_ids(self._database, user_id))
            for payment in await repository.of_checkout(self._database, each, checkout_id)
        ]
        return decisions.best_answer([await self._answer_for_payment(payment) for payment in payments])

    async def _answer_for_payment(self, payment: Payment) -> Answer:
        status = await invoice_repository.status_of(self._database, payment.order_id)
        return await self._answer_given(payment, status)

    async def _answer_given(self, payment: Payment, status: InvoiceStatus | None) -> Answer:
        credit_status = status.credit_status if status else None
        # Only an invoice that has no credits needs explaining.
        needs_invoice = payment.is_recorded and credit_status in (CreditStatus.UNPAID, CreditStatus.VOID)
        invoice = await mirror.get(self._database, Invoice, payment.order_id) if needs_invoice else None
        age = payment_facts.age_of(self._ctx, payment)
        return decisions.answer_for_payment(Facts(payment, age, invoice, credit_status=credit_status))

    async def _is_at_rest(self, user_id: str, invoice_id: str) -> bool:
        """Whether nothing that a provider could say about the invoice would change the answer."""
        status = await invoice_repository.status_of(self._database, invoice_id)
        if status is None or status.credit_status is CreditStatus.UNPAID:
            return False
        if status.user_id != user_id and status.user_id not in await customers.all_ids(
            self._database, user_id
        ):
            return False
        return not await activation.has_parked_subscription(self._ctx, invoice_id)

    async def _advance(self, payment: Payment, job_runs_at: datetime | None) -> bool:
        recorded_here = await saga.advance(self._ctx, payment)
        if payment.is_settled or payment.has_failed:
            await self._withdraw(ADVANCE_PAYMENT, payment.id, job_runs_at)
        return recorded_here

    async def _withdraw(self, kind: JobKind, subject: str, job_runs_at: datetime | None) -> None:
        if job_runs_at and self._ctx.clock.now() < job_runs_at:
            await jobs.withdraw_if_untouched(self._database, kind, subject, job_runs_at)

    async def _advance_payments_of(self, user_id: str, invoice_id: str, progress: _Progress) -> None:
        orders = await order_repository.orders_for(self._database, invoice_id)
        known = await repository.of_orders(self._database, orders)
        theirs = await customers.all_ids(self._database, user_id)
        listed = [
            payment_id
            for order_id in orders
            for payer in sorted(theirs)
            for payment_id in await self._ctx.primer.payment_ids(order_id=order_id, customer_id=payer)
        ]
        finished = {payment.id for payment in known if await self._is_finished(payment)}
        ids = sorted({*listed, *(payment.id for payment in known if payment.user_id in theirs)} - finished)
        job_runs_at = await self._store(ADVANCE_PAYMENT, ids, user_id)
        fetched = [await saga.fetch(self._ctx, payment_id) for payment_id in ids]
        progress.asked_primer = True
        # Oldest first, so that of two payments the later one is the duplicate.
        for payment in sorted(filter(None, fetched), key=lambda payment: payment.primer_created_at):
            await self._advance(payment, job_runs_at)

    async def _answer_for_invoice(
        self, user_id: str, invoice_id: str, progress: _Progress, was_credited: bool
    ) -> Answer:
        orders = await order_repository.orders_for(self._database, invoice_id)
        theirs = await customers.all_ids(self._database, user_id)
        payments = [p for p in await repository.of_orders(self._database, orders) if p.user_id in theirs]
        status = await invoice_repository.status_of(self._database, invoice_id)
        if status is not None and status.user_id not in theirs:
            status = None
        answers = [await self._answer_given(payment, status) for payment in payments]
        if answer := decisions.answer_for_invoice(status.credit_status if status else None, answers):
            return _with_already_processed(answer, was_credited or bool(status and status.paid_before_start))
        if not progress.asked_chargebee and progress.asked_primer:
            return Answer(Status.PROCESSING, "chargebee_unavailable")
        return _nothing_found(progress)

    async def _is_finished(self, payment: Payment) -> bool:
        """Whether the payment needs no provider call until its invoice changes."""
        if payment.state in UNDER_WAY or payment.reason == "unsettled_payment":
            return False
        status = await invoice_repository.status_of(self._database, payment.order_id)
        if status is None or payment.paid_at is None:
            return True
        is_final = payment.state is State.COMPLETED and status.credit_status in (
            CreditStatus.CREDITED,
            CreditStatus.EMPTIED,
        )
        return is_final or payment.state is State.DECLINED or status.revision == payment.invoice_revision

    async def _store(self, kind: JobKind, subjects: list[str], user_id: str) -> datetime:
        now = self._ctx.clock.now()
        await jobs.enqueue(self._database, kind, subjects, now, run_at=now + _HEAD_START, user_id=user_id)
        return now + _HEAD_START

    async def _store_and_try(
        self,
        kind: JobKind,
        subject: str,
        user_id: str,
        attempt: Callable[[_Progress], Awaitable[None]],
        seconds: float,
    ) -> _Progress:
        deadline = asyncio.get_running_loop().time() + seconds
        progress = _Progress(await self._store(kind, [subject], user_id))
        await self._try(attempt, progress, deadline)
        return progress

    async def _try(
        self, attempt: Callable[[_Progress], Awaitable[None]], progress: _Progress, deadline: float
    ) -> None:
        async def run() -> None:
            try:
                with spending(Priority.PAYMENT):
                    await attempt(progress)
            except PaidupError as error:
                log.info("submission_waiting", cause=describe(error))
            except Exception:
                log.exception("submission_failed")  # The stored job will hit the same error, and record it.
            else:
                progress.ended = True

        if len(self._attempts) < MAX_ATTEMPTS_AT_ONCE:
            task = asyncio.create_task(run())
            self._attempts.add(task)
            task.add_done_callback(self._attempts.discard)
            await asyncio.wait([task], timeout=max(0, deadline - asyncio.get_running_loop().time()))

    async def drain(self, seconds: float) -> None:
        await drain(self._attempts, seconds)


def _nothing_found(progress: _Progress) -> Answer:
    return Answer(Status.PENDING, "no_payment_found" if progress.asked_primer else "primer_unavailable")


def _with_already_processed(answer: Answer, already_processed: bool) -> Answer:
    return replace(answer, already_processed=already_processed and answer.status is Status.COMPLETED)


@handles(COLLECT_INVOICE)
async def collect_invoice(ctx: Context, invoice_id: str) -> None:
    """Finish a submission that named an invoice or a checkout, but no payment."""
    structlog.contextvars.bind_contextvars(invoice_id=invoice_id)
    if is_checkout_id(invoice_id):
        return await _enqueue_payments_of(ctx, invoice_id)
    with spending(Priority.PAYMENT):
        status = await invoice_repository.status_of(ctx.database, invoice_id)
        if status and status.credit_status is CreditStatus.CREDITED:
            invoice = await mirror.get(ctx.database, Invoice, invoice_id)
        elif (invoice := await sync.poll_invoice(ctx, invoice_id)) and not invoice.is_paid:
            await _enqueue_payments_of(ctx, invoice_id)
        if invoice is not None:
            await activation.start_subscriptions_of(ctx, invoice)


async def _enqueue_payments_of(ctx: Context, invoice_id: str) -> None:
    for order_id in await order_repository.orders_for(ctx.database, invoice_id):
        payment_ids = await ctx.primer.payment_ids(order_id=order_id)
        await jobs.enqueue(ctx.database, ADVANCE_PAYMENT, payment_ids, ctx.clock.now())
