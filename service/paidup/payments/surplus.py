"""Records a settled payment's surplus on its own invoice, if that comes to owe again.

An invoice reopens when other money is taken off it, such as a payment that failed to settle. Whoever had paid
it in full then owes nothing. The surplus becomes a further transaction, which names the same payment.
The caller holds the user's lock.
"""

from collections.abc import Awaitable, Callable
from dataclasses import replace
from functools import partial

import structlog

from paidup.context import Context
from paidup.findings import repository as findings
from paidup.invoices import sync
from paidup.payments import decisions, repository
from paidup.payments import facts as payment_facts
from paidup.payments.decisions import OnInvoice, ToRecord, decide
from paidup.payments.model import Payment
from paidup.providers import writes
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import Invoice, Transaction
from paidup.providers.chargebee.responses import read_wrapped
from paidup.providers.writes import Action, Attempt, History, Intent, IntentState, ReadAgain

log = structlog.get_logger()


def may_need_recording(payment: Payment, invoice: Invoice) -> bool:
    """Also if the invoice is paid, as an earlier try may have left an intent to close."""
    is_partly_recorded = 0 < (payment.recorded_amount or 0) < payment.amount
    return is_partly_recorded or bool(invoice.amount_due)


async def record(
    ctx: Context,
    fetched: Payment,
    mirrored: Invoice,
    commit: Callable[[Payment, Invoice, OnInvoice], Awaitable[object]],
) -> None:
    """Record what the invoice needs of the surplus. `commit` stores what the invoice then shows of it."""

    async def step(attempt: Attempt) -> None:
        payment = replace(
            await repository.get(ctx.database, fetched.id) or fetched, refunding=fetched.refunding
        )
        in_doubt = _in_doubt(attempt.history, payment)
        if not (in_doubt or decisions.has_surplus_for(payment, mirrored)):
            return
        invoice = await payment_facts.invoice_of(ctx, payment)
        decision = decide(await payment_facts.read(ctx, payment, invoice))
        if invoice and isinstance(decision, OnInvoice):
            await commit(payment, invoice, decision)
            attempt.forget_failures()
            raise ReadAgain
        if invoice and isinstance(decision, ToRecord):
            if not (refusal := attempt.final_refusal()):
                await _send(ctx, payment, invoice, decision.amount, attempt)
                raise ReadAgain
            log.warning("surplus_refused", answer=refusal)
        for intent in in_doubt:
            attempt.history.wait_for_any_write()
            await writes.give_up(ctx.database, intent)
        await sync.apply(ctx, fresh=[invoice] if invoice else [])

    await ctx.writes.execute(mirrored.id, step)


def _in_doubt(history: History, payment: Payment) -> list[Intent]:
    return [it for it in history.in_doubt(Action.RECORD_PAYMENT) if it.subject.startswith(f"{payment.id}+")]


async def _send(ctx: Context, payment: Payment, invoice: Invoice, amount: int, attempt: Attempt) -> None:
    subject = payment.surplus_subject
    if attempt.refusals:  # Chargebee may refuse the date, or a reference that the first record has too.
        parameters = forms.payment_without_reference(payment.id, amount, payment.currency)
    else:
        date = payment.paid_at and min(payment.paid_at, ctx.chargebee.transport.last_answered_at)
        parameters = forms.payment(payment.id, amount, payment.currency, date)
    earlier = attempt.history.unanswered(Action.RECORD_PAYMENT, subject)
    if earlier and earlier.parameters["transaction[amount]"] != parameters["transaction[amount]"]:
        earlier = None
    async with ctx.database.transaction() as transaction:
        if await repository.lock(transaction, payment.id) != payment:
            raise repository.MovedOn
        intent = await ctx.writes.claim(
            transaction, attempt.history, Action.RECORD_PAYMENT, subject, parameters, earlier
        )
    made = await ctx.writes.send(
        intent,
        partial(ctx.chargebee.record_payment, invoice.id),
        lambda reply: read_wrapped(reply, Transaction),
    )
    async with ctx.database.transaction() as transaction:
        await writes.finish(transaction, invoice.id, Action.RECORD_PAYMENT, subject, IntentState.DONE)
        if made.amount_unused:  # Someone else paid a part in between.
            found = OnInvoice(made.id, made.amount - made.amount_unused, made.amount_unused)
            await findings.report(transaction, decisions.excess(payment, invoice, found), ctx.clock.now())
    log.info("surplus_recorded", transaction_id=made.id, amount=amount)
