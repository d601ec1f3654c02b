"""Takes a payment that was recorded while settling, and then failed, back out of Chargebee.

Removing it from its invoice makes it an excess payment, which would settle later invoices. So it is
removed from every invoice that it is on, and then deleted. The caller holds the user's lock.
"""

from functools import partial

import structlog

from paidup.context import Context
from paidup.invoices import sync
from paidup.payments.model import Payment
from paidup.providers import writes
from paidup.providers.chargebee.records import Invoice, Transaction
from paidup.providers.chargebee.responses import read_snapshots
from paidup.providers.writes import Action, Attempt, History, IntentState, ReadAgain, Refused

log = structlog.get_logger()


async def undo(ctx: Context, payment: Payment, transaction_id: str) -> str | None:
    """Remove the transaction from each invoice and delete it. Returns Chargebee's final refusal, if any."""
    last_subject = None

    async def step(attempt: Attempt) -> str | None:
        nonlocal last_subject
        found = await ctx.chargebee.retrieve(Transaction, transaction_id)
        is_gone = found is None or found.deleted
        on = min((link.invoice_id for link in found.linked_invoices), default="") if found else ""
        subject = None if is_gone else f"{transaction_id}@{on}"
        if await _catch_up(ctx, attempt.history, transaction_id, subject):
            raise ReadAgain
        if subject is None:
            await _refresh(ctx, payment.order_id)
            return None
        if subject != last_subject:
            last_subject = subject
            attempt.forget_failures()
        if refusal := attempt.final_refusal():
            return refusal
        await _write(ctx, attempt.history, subject, transaction_id, on)
        # This counts only if the next reading asks for the same write.
        raise Refused("Chargebee accepted the request, and changed nothing")

    return await ctx.writes.execute(payment.order_id, step)


async def _catch_up(ctx: Context, history: History, transaction_id: str, next_subject: str | None) -> bool:
    """Finish intents whose reply was lost but whose write evidently happened. Returns whether any did."""
    passed = [
        intent
        for intent in history.in_doubt(Action.UNDO_PAYMENT)
        if intent.subject.startswith(f"{transaction_id}@") and intent.subject != next_subject
    ]
    for intent in passed:
        await _refresh(ctx, intent.subject.removeprefix(f"{transaction_id}@"))
        await writes.finish(ctx.database, intent.resource_id, intent.action, intent.subject, IntentState.DONE)
    return bool(passed)


async def _write(ctx: Context, history: History, subject: str, transaction_id: str, invoice_id: str) -> None:
    # A new key each time is safe: neither write can happen twice.
    parameters = {"transaction[id]": transaction_id} if invoice_id else {"comment": "It failed at Primer."}
    async with ctx.database.transaction() as transaction:
        intent = await ctx.writes.claim(transaction, history, Action.UNDO_PAYMENT, subject, parameters)
    remove = partial(ctx.chargebee.remove_payment, invoice_id)
    delete = partial(ctx.chargebee.delete_transaction, transaction_id)
    snapshots = await ctx.writes.send(intent, remove if invoice_id else delete, read_snapshots)
    await sync.apply(ctx, fresh=snapshots.all())
    await writes.finish(ctx.database, intent.resource_id, intent.action, subject, IntentState.DONE)


async def _refresh(ctx: Context, invoice_id: str) -> None:
    if invoice_id and (invoice := await ctx.chargebee.retrieve(Invoice, invoice_id)):
        await sync.apply(ctx, fresh=[invoice])
