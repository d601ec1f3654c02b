"""The saga: takes a Primer payment through to credits. Webhook, sweep, RPC and operator all lead here.

    1. fetch      store what Primer says of it                              received
    2. fulfil     if it is for a checkout, raise that invoice at the quoted price
    3. record     put it on its invoice, and grant the credits with that    verified, then recorded
    4. activate   start the subscription, if that is parked
    5. end        store the outcome and its findings                        completed, declined,
                                                                            needs_review or foreign

Each step reads facts, asks `decide`, and commits its result with the next state. So advancing a payment
again is always safe, wherever the last try stopped. If nothing is left to ask of Chargebee after step 3,
step 5 shares its commit.
"""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from datetime import datetime
from functools import partial

import structlog

from paidup.context import Context
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.database import Sql
from paidup.infra.errors import PaidupError, RetryLater
from paidup.infra.limits import is_checkout_id, is_id
from paidup.infra.statements import Statement, together
from paidup.infra.telemetry import CheckoutOutcome
from paidup.invoices import customer_changes, cutover, mirror, sync
from paidup.invoices import repository as invoice_repository
from paidup.invoices.repository import InvoiceStatus
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT, CLOSE_CHECKOUT, FINISH_REFUND, SETTLE_RETURNS, handles
from paidup.jobs.repository import NoSuchSubject
from paidup.orders import fulfillment, waivers
from paidup.orders import repository as orders
from paidup.orders.fulfillment import Raised
from paidup.orders.model import Checkout
from paidup.payments import collection_lock, decisions, disputes, existing_plans, repository, stuck, surplus
from paidup.payments import events as payment_events
from paidup.payments import facts as payment_facts
from paidup.payments.decisions import (
    FOLLOW_FOR,
    PAYMENT_FINDINGS,
    Decision,
    Ending,
    Facts,
    OnInvoice,
    ToFulfil,
    ToRecord,
    decide,
)
from paidup.payments.model import Payment, State
from paidup.providers import writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import Invoice, Transaction
from paidup.providers.chargebee.responses import read_wrapped
from paidup.providers.primer.records import AUTHORIZED, SETTLED, SETTLING
from paidup.providers.writes import Action, Attempt, History, IntentState
from paidup.subscriptions import activation
from paidup.wallet import service as wallet

log = structlog.get_logger()

_FOLLOW_EVERY_SECONDS = (2, 900)
# These findings are about one status at Primer, so any change of status closes them.
_ABOUT_ONE_STATUS = (FindingKind.STUCK_PAYMENT, FindingKind.CANCEL_REFUSED)


@handles(ADVANCE_PAYMENT)
async def advance_payment(ctx: Context, payment_id: str) -> None:
    """Fetch and advance a payment, and come back to it until it has settled or failed."""
    with spending(Priority.PAYMENT):
        payment = await fetch(ctx, payment_id)
        if payment is None:
            if await repository.was_announced(ctx.database, payment_id):
                await repository.mark_unknown_at_primer(ctx.database, payment_id)
                await disputes.report_unknown_payment(ctx, payment_id)
                raise PaidupError("Primer announced this payment, but says that it does not know it")
            raise NoSuchSubject("Primer has no such payment")
        if payment.has_ended:  # The news may be of a refund that paidup has sent.
            await jobs.bring_forward(ctx.database, FINISH_REFUND, payment.id, ctx.clock.now())
        await advance(ctx, payment)
        if payment.is_settled or payment.has_failed:
            return
        age = payment_facts.age_of(ctx, payment)
        if Facts(payment, age).is_overdue:  # `unsettled_payment` now replaces `stuck_payment`.
            await stuck.clear(ctx, payment)
        else:
            await stuck.check(ctx, payment)
    if age <= FOLLOW_FOR:
        # Its webhook may be lost, and the sweep lists only new payments. So poll, less often as it ages.
        soonest, latest = _FOLLOW_EVERY_SECONDS
        raise RetryLater(
            f"it is {payment.primer_status}", min(latest, max(soonest, age.total_seconds() / 10))
        )


async def advance(ctx: Context, payment: Payment, *, is_repair: bool = False) -> bool:
    """Take a payment that has just been fetched as far as it goes. Returns whether this call recorded it."""
    with structlog.contextvars.bound_contextvars(
        payment_id=payment.id, user_id=payment.user_id, invoice_id=payment.order_id
    ):
        if payment.paid_at is None:
            if isinstance(ending := decide(await payment_facts.while_unpaid(ctx, payment)), Ending):
                await _end_unrecorded(ctx, payment, ending)
            return False
        if payment.is_recorded and payment.has_reversals:
            await _take_back_credits(ctx, payment)

        async with ctx.locks.user(payment.user_id):
            stored, history, cut_over = await together(
                ctx.database,
                repository.reading(payment.id),
                ctx.writes.reading_history(payment.order_id),
                cutover.reading_start(),
            )
            payment = replace(stored, refunding=payment.refunding) if stored else payment
            new_invoice, decision = None, None
            if is_checkout_id(payment.order_id):
                fulfilled = await ctx.writes.execute(
                    payment.order_id, partial(_fulfil, ctx, payment), history
                )
                if isinstance(fulfilled, Ending):
                    await _end_unrecorded(ctx, payment, fulfilled)
                    return False
                payment, new_invoice = fulfilled

            if payment.is_recorded:
                payment = await _adopt_staff_record(ctx, payment)
            else:
                new_invoice = await _hold_quoted_price(ctx, payment, new_invoice)
                decision, has_ended = await _record(
                    ctx, payment, new_invoice, history, cut_over, is_repair=is_repair
                )
                if has_ended:
                    return isinstance(decision, ToRecord)

            invoice = await mirror.get(ctx.database, Invoice, payment.order_id)
            if invoice and surplus.may_need_recording(payment, invoice):
                await surplus.record(ctx, payment, invoice, partial(_commit_record, ctx))
                invoice = await mirror.get(ctx.database, Invoice, payment.order_id)
            for subscription_id in invoice.plan_subscription_ids if invoice else ():
                await activation.activate(ctx, subscription_id)
            await _end_recorded(ctx, payment, invoice)
            return isinstance(decision, ToRecord)


# 1. Fetch


async def fetch(ctx: Context, payment_id: str) -> Payment | None:
    """Store what Primer says, and return the payment. A caller's or a webhook's word is never trusted."""
    seen = await payment_facts.ask_primer(ctx, payment_id)
    return seen and await store_reading(ctx, seen)


async def fetch_unheard(ctx: Context, user_ids: Iterable[str], order_ids: Iterable[str]) -> None:
    """Fetch the payments that Primer has announced for these users, or lists for these orders, if new."""
    ids: set[str] = set()
    for user_id in user_ids:
        ids.update(await repository.unfetched_of_user(ctx.database, user_id))
    for order_id in order_ids:
        ids.update(await ctx.primer.payment_ids(order_id=order_id))
    unread = sorted(ids - (await repository.orders_of(ctx.database, ids)).keys())
    await jobs.enqueue_if_absent(ctx.database, ADVANCE_PAYMENT, unread, ctx.clock.now())
    for payment_id in unread:
        await fetch(ctx, payment_id)


async def store_reading(ctx: Context, seen: Payment) -> Payment:
    now = ctx.clock.now()
    # A first reading replaces nothing, so it needs no transaction unless a job goes with it.
    if not _has_just_paid_a_checkout(seen, None) and await repository.save_if_first(ctx.database, seen, now):
        return seen
    async with ctx.database.transaction() as transaction:
        held = await repository.lock_or_add(transaction, seen.id, now)
        # Under the row's lock, so that an older reading of the disputes never replaces a newer one.
        seen = await payment_facts.with_disputes(transaction, seen)
        payment = seen.on_top_of(held)
        if payment != held:
            await repository.save_facts(transaction, payment, now)
        if held and held.primer_status != payment.primer_status:
            await findings.clear(transaction, [payment.id], _ABOUT_ONE_STATUS, now)
        if _has_just_paid_a_checkout(seen, held):  # Close its session, or it could be paid again.
            await jobs.enqueue(transaction, CLOSE_CHECKOUT, [seen.order_id], now, user_id=seen.user_id)
        return payment


def _has_just_paid_a_checkout(seen: Payment, held: Payment | None) -> bool:
    statuses = (AUTHORIZED, SETTLING, SETTLED)
    is_news = held is None or held.primer_status not in statuses
    return is_checkout_id(seen.order_id) and seen.primer_status in statuses and is_news


# 2. Fulfil. Afterwards it is a payment for an invoice like any other, so a second one is a duplicate.


async def _fulfil(
    ctx: Context, payment: Payment, attempt: Attempt
) -> tuple[Payment, Invoice | None] | Ending:
    """Raise the checkout's invoice if needed, and point the payment at it. Returns an invoice just raised."""
    history, checkout = attempt.history, await payment_facts.checkout_of(ctx, payment)
    if checkout is None:
        return payment, None
    if checkout.invoice_id:
        async with ctx.database.transaction() as transaction:
            return await _set_order(ctx, transaction, payment, checkout.invoice_id), None
    raised = await fulfillment.find_raised(ctx, checkout, history, payment.paid_at)
    if raised.invoice:
        return await _commit_fulfilment(ctx, payment, checkout, raised, is_fresh=False), None

    refusal = fulfillment.refusal_of(checkout, raised, attempt)
    plan_ids = await payment_facts.other_plans(ctx, ctx.database, checkout)
    facts = replace(await payment_facts.for_checkout(ctx, payment, checkout, plan_ids), refusal=refusal)
    if isinstance(decide(facts), ToFulfil) and (other := await existing_plans.end_lapsed(ctx, plan_ids)):
        facts = replace(facts, other_plan_id=other.id)
    decision = decide(facts)
    repeating = None if isinstance(decision, Ending) else await fulfillment.repeatable(ctx, checkout, history)
    if repeating is None:
        fulfillment.wait_while_it_may_exist(checkout, history, raised)
        if raised.subscription:
            why = "the subscription is as it was ordered, but there is no invoice for this payment"
            decision = decisions.not_fulfilled(payment, checkout, why)
    if isinstance(decision, Ending):
        if history.intents:
            await writes.give_up(ctx.database, history.intents[0])
        return decision

    form = await fulfillment.form_for(ctx, checkout, attempt)
    async with ctx.database.transaction() as transaction:
        await _check_still_to_fulfil(ctx, transaction, payment.id, checkout)
        await payment_facts.check_no_rival_came_first(ctx, transaction, checkout, history, plan_ids)
        intent = await fulfillment.claim(ctx, transaction, checkout, history, form, repeating)
    raised = await fulfillment.send(ctx, checkout, intent)
    # The answer to a repeat is a replay, which may be out of date.
    payment = await _commit_fulfilment(ctx, payment, checkout, raised, is_fresh=not intent.is_repeat)
    return payment, None if intent.is_repeat else raised.invoice


async def _check_still_to_fulfil(ctx: Context, transaction: Sql, payment_id: str, checkout: Checkout) -> None:
    """Take the locks, and raise if the payment has changed."""
    await collection_lock.lock_payer(transaction, checkout.user_id)
    payment = await repository.lock(transaction, payment_id)
    facts = await payment_facts.stored_for_checkout(ctx, transaction, payment, checkout)
    if payment.order_id != checkout.id or not isinstance(decide(facts), ToFulfil):
        raise repository.MovedOn


async def _commit_fulfilment(
    ctx: Context, payment: Payment, checkout: Checkout, raised: Raised, *, is_fresh: bool
) -> Payment:
    assert raised.invoice is not None
    batch = await fulfillment.gather(ctx, raised, is_fresh=is_fresh)
    async with ctx.database.transaction() as transaction:
        payment = await _set_order(ctx, transaction, payment, raised.invoice.id)
        await fulfillment.commit(ctx, transaction, checkout, raised, batch)
    ctx.telemetry.checkout(CheckoutOutcome.FULFILLED)
    log.info("checkout_fulfilled", checkout_id=checkout.id, invoice_id=raised.invoice.id)
    return payment


async def _set_order(ctx: Context, transaction: Sql, payment: Payment, invoice_id: str) -> Payment:
    """Point the payment at the invoice, unless an operator has attached it to another meanwhile."""
    await repository.place(transaction, payment.id, payment.order_id, invoice_id, ctx.clock.now())
    return await repository.lock(transaction, payment.id)


async def _hold_quoted_price(ctx: Context, payment: Payment, new_invoice: Invoice | None) -> Invoice | None:
    """Waive what the invoice asks beyond the quote. Returns `new_invoice` unless that may have changed."""
    if not payment.checkout_id or (new_invoice and (new_invoice.amount_due or 0) <= payment.amount):
        return new_invoice
    checkout = await orders.get(ctx.database, payment.checkout_id)
    if checkout is None or not checkout.price_can_drift or any(it.amount for it in payment.reversals):
        return new_invoice
    await waivers.waive(ctx, checkout, payment.order_id, payment.amount)
    return None


# 3. Record


async def _record(
    ctx: Context,
    payment: Payment,
    new_invoice: Invoice | None,
    history: History,
    cut_over: datetime | None,
    *,
    is_repair: bool,
) -> tuple[Decision | None, bool]:
    """Put the payment on its invoice, unless it does not belong there. Also returns whether it has ended."""
    # An invoice that has just been raised needs no reading: nothing was written to it before.
    unread = [new_invoice] if new_invoice and new_invoice.id == payment.order_id else []

    async def step(attempt: Attempt) -> tuple[Decision | None, bool]:
        invoice = unread.pop() if unread else await payment_facts.invoice_of(ctx, payment)
        is_new = not is_repair and payment_facts.is_new(ctx, payment, attempt.history, cut_over)
        facts = await payment_facts.read(ctx, payment, invoice, is_new=is_new)
        if isinstance(decide(facts), ToRecord):
            facts = replace(facts, refusal=attempt.final_refusal())
        match decision := decide(facts):
            case ToRecord(amount) if invoice:
                return decision, await _send_record(ctx, payment, invoice, amount, attempt)
            case OnInvoice() if invoice:
                return decision, await _commit_record(ctx, payment, invoice, decision)
            case Ending():
                if payment.has_failed:
                    attempt.history.wait_for_any_write()  # A write in flight may still record it.
                await _end_unrecorded(ctx, payment, decision, invoice)
        return decision, isinstance(decision, Ending)

    if unread:
        return await ctx.writes.execute(
            payment.order_id, step, History(payment.order_id, ctx.clock.now(), [])
        )
    # Holding a checkout's price may have written to the invoice since `history` was read.
    return await ctx.writes.execute(payment.order_id, step, None if payment.checkout_id else history)


async def _send_record(
    ctx: Context, payment: Payment, invoice: Invoice, amount: int, attempt: Attempt
) -> bool:
    date = None
    # Chargebee may refuse the date, so omit it after a refusal.
    if payment.paid_at and not attempt.refusals:
        date = min(payment.paid_at, ctx.chargebee.transport.last_answered_at)
    parameters = forms.payment(payment.id, amount, payment.currency, date)
    earlier = attempt.history.unanswered(Action.RECORD_PAYMENT, payment.id)
    if earlier and earlier.parameters["transaction[amount]"] != parameters["transaction[amount]"]:
        earlier = None

    # The tender comes before the write: the poller may see the paid invoice first, and must know of refunds.
    tender = payment.tender(amount, completes=amount == invoice.amount_due)
    intent = await ctx.writes.claim(
        ctx.database,
        attempt.history,
        Action.RECORD_PAYMENT,
        payment.id,
        parameters,
        earlier,
        first=[repository.verifying_if_unchanged(payment, ctx.clock.now())],
        then=[invoice_repository.putting_tender(tender)],
    )
    invoice, transaction_id = await ctx.writes.send(
        intent,
        partial(ctx.chargebee.record_payment, invoice.id),
        lambda reply: (read_wrapped(reply, Invoice), read_wrapped(reply, Transaction).id),
    )
    # Less than was sent, if someone else paid a part in between.
    applied = {link.txn_id: link.applied_amount for link in invoice.linked_payments}.get(
        transaction_id, amount
    )
    return await _commit_record(ctx, payment, invoice, OnInvoice(transaction_id, applied, amount - applied))


async def _commit_record(ctx: Context, payment: Payment, invoice: Invoice, record: OnInvoice) -> bool:
    """Mark the payment recorded, and grant the credits, in one commit. Returns whether that has ended it."""
    batch = await sync.gather(ctx, fresh=[invoice])
    async with ctx.database.transaction() as transaction:
        now, as_read = ctx.clock.now(), payment
        payment = await repository.mark_recorded_if_unchanged(
            transaction, as_read, invoice, record.transaction_id, record.amount, now
        )
        if as_read.recorded_amount and record.amount > as_read.recorded_amount:
            subject = as_read.surplus_subject
            await writes.finish(transaction, invoice.id, Action.RECORD_PAYMENT, subject, IntentState.DONE)
        if payment.order_id != invoice.id:
            raise RetryLater("the payment has been attached to another invoice", retry_in=0)
        if record.excess:
            await findings.report(transaction, decisions.excess(payment, invoice, record), now)
        is_our_record, _ = await together(
            transaction,
            writes.finishing(invoice.id, Action.RECORD_PAYMENT, payment.id, IntentState.DONE),
            invoice_repository.putting_tender(payment.tender()),
        )
        if not is_our_record:
            await payment_events.silence_if_history(transaction, payment, invoice)
        await sync.post(ctx, transaction, batch, also=[invoice.id], payment_id=payment.id)

        balance, mirrored, status = await together(
            transaction,
            wallet.reading_balance(payment.user_id, now),
            mirror.reading(Invoice, invoice.id),
            invoice_repository.reading_status(invoice.id),
        )
        event = payment_events.announcing_recorded(payment, balance, now, by_us=is_our_record)
        # Another's record may be history, which would silence the events of the ending too.
        if can_end := is_our_record and not _needs_chargebee_again(payment, mirrored):
            facts = await payment_facts.once_recorded(ctx, transaction, payment, mirrored, status)
            await _end_as_decided(ctx, transaction, facts, status, first=event)
        else:
            await together(transaction, *event)
    if is_our_record and invoice.is_paid and payment.paid_at:
        ctx.telemetry.credited((ctx.clock.now() - payment.paid_at).total_seconds())
    log.info("payment_recorded", transaction_id=record.transaction_id, amount=record.amount)
    return can_end


def _needs_chargebee_again(payment: Payment, invoice: Invoice | None) -> bool:
    """For a surplus, an activation, or to see whether the record of a reversed payment is still there."""
    if invoice is None or payment.full_reversal_reason:
        return True
    return surplus.may_need_recording(payment, invoice) or bool(invoice.plan_subscription_ids)


async def _adopt_staff_record(ctx: Context, payment: Payment) -> Payment:
    """Note it if staff have recorded the payment again by hand."""
    mirrored = await mirror.get(ctx.database, Invoice, payment.order_id)
    if mirrored and decisions.may_be_rerecorded(payment, mirrored):
        invoice = await payment_facts.invoice_of(ctx, payment)
        decision = decide(await payment_facts.read(ctx, payment, invoice))
        if invoice and isinstance(decision, OnInvoice):
            await _commit_record(ctx, payment, invoice, decision)
            return await repository.get(ctx.database, payment.id) or payment
    return payment


async def _take_back_credits(ctx: Context, payment: Payment) -> None:
    """Count a recorded payment's refunds and disputes. It takes no user lock, so the credits go at once."""
    batch = await sync.gather(ctx)
    await batch.add_missing_refund_evidence([payment.order_id])
    async with ctx.database.transaction() as transaction:
        payment = await repository.lock(transaction, payment.id)
        await invoice_repository.put_tender(transaction, payment.tender())
        await sync.post(ctx, transaction, batch, also=[payment.order_id], payment_id=payment.id)


# 5. End. Step 4 is `subscriptions/activation.py`.


async def _end_recorded(ctx: Context, payment: Payment, invoice: Invoice | None) -> None:
    is_record_deleted = await payment_facts.is_record_deleted(ctx, payment, invoice)
    async with ctx.database.transaction() as transaction:
        payment = await repository.lock(transaction, payment.id)
        invoice, status = await together(
            transaction,
            mirror.reading(Invoice, payment.order_id),
            invoice_repository.reading_status(payment.order_id),
        )
        facts = await payment_facts.once_recorded(
            ctx, transaction, payment, invoice, status, is_record_deleted=is_record_deleted
        )
        await _end_as_decided(ctx, transaction, facts, status)


async def _end_as_decided(
    ctx: Context,
    transaction: Sql,
    facts: Facts,
    status: InvoiceStatus | None,
    first: Sequence[Statement[object]] = (),
) -> None:
    if status is None or not isinstance(ending := decide(facts), Ending):
        raise RuntimeError(f"payment {facts.payment.id} is recorded, but its invoice is not mirrored")
    await _end(ctx, transaction, facts.payment, ending, status.revision, first)


async def _end_unrecorded(
    ctx: Context, payment: Payment, ending: Ending, invoice: Invoice | None = None
) -> None:
    # An invoice that something else has paid still earns its credits.
    batch = await sync.gather(ctx, fresh=[invoice] if invoice else [])
    async with ctx.database.transaction() as transaction:
        current = await repository.lock(transaction, payment.id)
        if current.is_recorded or _basis(current) != _basis(payment):
            raise repository.MovedOn
        was_claimed = current.state is State.VERIFIED
        if was_claimed:
            await writes.finish(
                transaction, payment.order_id, Action.RECORD_PAYMENT, payment.id, IntentState.REFUSED
            )
            await invoice_repository.remove_tender(transaction, payment.id)
        await sync.post(ctx, transaction, batch, also=[payment.order_id] if was_claimed else [])
        status = await invoice_repository.status_of(transaction, payment.order_id)
        await _end(ctx, transaction, current, ending, status.revision if status else None)


async def _end(
    ctx: Context,
    transaction: Sql,
    payment: Payment,
    ending: Ending,
    revision: int | None,
    first: Sequence[Statement[object]] = (),
) -> None:
    """Store the ending and its findings, and enqueue the work that follows from it."""
    now, checkout_id = ctx.clock.now(), payment.checkout_id or payment.order_id
    raised = {finding.kind for finding in ending.findings}
    unsent = [
        *first,
        repository.moving(payment.id, ending.state, now, ending.reason, revision),
        findings.clearing([payment.id], PAYMENT_FINDINGS - raised, now),
    ]
    if ending.findings or payment.has_reversals:
        await together(transaction, *unsent)
        unsent = []
        await _report(ctx, transaction, payment, ending, now)
    if (payment.state, payment.reason) == (ending.state, ending.reason):
        await together(transaction, *unsent)
        return
    await together(transaction, *unsent, repository.waking_dunning(payment.order_id, now))
    if payment.checkout_id or is_checkout_id(payment.order_id):
        await repository.wake_auto_top_up(transaction, payment.user_id, now, checkout_id)
    if ending.reason == FindingKind.CUSTOMER_MISMATCH and is_id(payment.user_id):
        await customer_changes.follow_later(transaction, payment.user_id, now)  # It may have been merged.
    log.info("payment_ended", state=ending.state, reason=ending.reason)


async def _report(ctx: Context, transaction: Sql, payment: Payment, ending: Ending, now: datetime) -> None:
    """Store the ending's findings, and pass on the payment's refunds, disputes or failure."""
    checkout_id = payment.checkout_id or payment.order_id
    for finding in ending.findings:
        await findings.report(transaction, finding, now)
    if payment.has_reversals and ending.state is not State.FOREIGN:
        await repository.wake_auto_top_up(transaction, payment.user_id, now, checkout_id)
        for finding in disputes.dispute_findings(payment) if payment.disputes else ():
            await findings.report_or_clear(transaction, finding, finding.amount, now)
        if not ctx.settings.read_only:
            await payment_events.announce_reversals(transaction, payment, now)
        if payment.is_recorded:
            await jobs.enqueue(transaction, SETTLE_RETURNS, [payment.order_id], now, user_id=payment.user_id)


def _basis(payment: Payment) -> tuple[str, str, str]:
    """Return what a decision rests on. Primer can change the first, and an operator the others."""
    return (payment.primer_status, payment.order_id, payment.user_id)
