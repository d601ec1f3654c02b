"""Enters refunds and chargebacks in Chargebee, once each. The caller holds the user's lock."""

from collections.abc import Sequence
from functools import partial

import structlog

from paidup.billing.service import Billing
from paidup.entitlements.model import ReversalKind
from paidup.infra.clock import Clock, to_unix
from paidup.infra.database import Database
from paidup.invoices import repository as invoice_repository
from paidup.payments import intents
from paidup.payments.intents import Action, History, InDoubt, Intent, Intents, IntentState, Refused
from paidup.payments.rounds import Rounds
from paidup.providers import currencies
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.reading import read_snapshots, read_transactions
from paidup.providers.chargebee.records import CreditNote, Invoice, Resource, Transaction
from paidup.providers.errors import CallFailed
from paidup.reversals import store
from paidup.reversals.owed import Owed, Position, ReturnRecord

log = structlog.get_logger()

_REFERENCE, _AMOUNT = "transaction[reference_number]", "transaction[amount]"


class ReturnRecorder:
    def __init__(
        self,
        database: Database,
        chargebee: Chargebee,
        billing: Billing,
        claims: Intents,
        clock: Clock,
        reason_code: str | None,
        payout_reason_code: str | None,
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._intents = claims
        self._clock = clock
        self._reason_code = reason_code
        self._payout_reason_code = payout_reason_code

    async def record_all(self, invoice_id: str) -> str | None:
        """Returns Chargebee's refusal, if one stands."""
        rounds = Rounds()
        while True:
            history = await self._intents.history(invoice_id)
            position = await store.position_of(self._database, invoice_id)
            doubts = history.in_doubt(Action.RECORD_RETURN)
            if position is None or not (doubts or position.next_write()):
                return None
            position = await self._read_afresh(position)
            if await self._adopt(position, doubts):
                rounds = Rounds()
                continue
            write = position.next_write()
            if write is None:
                await self._give_up_on(history, doubts)
                return None
            if refusal := rounds.refusal_that_stands():
                return refusal
            try:
                await self._record(position, history, *write, refusals=rounds.refusals)
                rounds = Rounds()
            except (Refused, InDoubt) as setback:
                rounds.note(setback)

    async def _read_afresh(self, position: Position) -> Position:
        """Also the invoices that its credit paid, as staff may have recorded the refund there.

        The notes too: paying one out need not show on its invoice.
        """
        fresh: list[Resource] = []
        reached = [position.invoice.id]
        for invoice_id in reached:
            invoice = await self._chargebee.retrieve(Invoice, invoice_id)
            if invoice is None:
                continue
            fresh.append(invoice)
            for link in invoice.issued_credit_notes:
                if note := await self._chargebee.retrieve(CreditNote, link.cn_id):
                    fresh.append(note)
                    reached += {spent.invoice_id for spent in note.allocations}.difference(reached)
        await self._billing.apply(fresh=fresh or [position.invoice.as_deleted()])
        return await store.position_of(self._database, position.invoice.id) or position

    async def _adopt(self, position: Position, doubts: list[Intent]) -> bool:
        """Look for a write whose reply was lost, among the refunds that seem to be someone else's."""
        known = {record.reference for record in position.records}
        for note in position.notes if doubts else ():
            for link in note.linked_refunds if position.paid_out_by_others(note) else ():
                transaction = await self._chargebee.retrieve(Transaction, link.txn_id)
                reference = transaction.reference_number if transaction else None
                sent = {
                    intent.subject: intent for intent in doubts if intent.parameters[_REFERENCE] == reference
                }
                intent = sent.get(f"{reference}@{note.id}") or sent.get(f"{reference}@")
                if intent and reference not in known:
                    await self._commit(position.invoice, intent, note.id, ())
                    return True
        return False

    async def _give_up_on(self, history: History, doubts: list[Intent]) -> None:
        """They are not in Chargebee, and no longer needed."""
        if doubts:
            history.wait_for_any_write()
        for intent in doubts:
            await intents.finish(
                self._database, intent.invoice_id, intent.action, intent.subject, IntentState.REFUSED
            )

    async def _record(
        self,
        position: Position,
        history: History,
        owed: Owed,
        on: Invoice | CreditNote,
        amount: int,
        *,
        refusals: Sequence[str],
    ) -> None:
        # A refund has no id at Primer, so the reference counts the payment's records.
        number = 1 + sum(record.payment_id == owed.payment_id for record in position.records)
        reference = f"{owed.payment_id}/{owed.kind}/{number}"
        subject = f"{reference}@{on.id if isinstance(on, CreditNote) else ''}"
        # Chargebee takes dates from the document's own until now.
        now = to_unix(self._chargebee.transport.last_answered_at)
        date = now if refusals else min(now, max(on.date, owed.at))
        reason = self._reason_code if isinstance(on, Invoice) else self._payout_reason_code
        if reason is None and any("reason_code" in refusal for refusal in refusals):
            reason = forms.FALLBACK_REASON
        parameters = forms.refund(on, reference, amount, date, owed.kind is ReversalKind.CHARGEBACK, reason)
        earlier = history.unanswered(Action.RECORD_RETURN, subject)
        async with self._database.transaction() as transaction:
            # Repeated as it was, even if more is owed by now: its reference must name one amount.
            is_repeatable = earlier is not None and int(earlier.parameters[_AMOUNT]) <= int(
                parameters[_AMOUNT]
            )
            intent = await self._intents.claim(
                transaction,
                history,
                Action.RECORD_RETURN,
                subject,
                parameters,
                earlier if is_repeatable else None,
            )
        snapshots, refund = await self._intents.send(
            intent,
            partial(self._chargebee.record_refund, on),
            lambda reply: (read_snapshots(reply), read_transactions(reply)),
        )
        if not snapshots.credit_notes:
            raise InDoubt(CallFailed("Chargebee's answer holds no credit note"))
        await self._commit(position.invoice, intent, snapshots.credit_notes[0].id, snapshots.all() + refund)

    async def _commit(
        self, invoice: Invoice, intent: Intent, note_id: str, fresh: Sequence[Resource]
    ) -> None:
        reference = str(intent.parameters[_REFERENCE])
        payment_id, kind, _ = reference.rsplit("/", 2)
        amount = int(intent.parameters[_AMOUNT]) * currencies.chargebee_unit(invoice.currency_code)
        record = ReturnRecord(
            reference, payment_id, ReversalKind(kind), amount, note_id, intent.subject == f"{reference}@"
        )
        gathering = await self._billing.gather(fresh=fresh)
        async with self._database.transaction() as transaction:
            await intents.finish(transaction, invoice.id, intent.action, intent.subject, IntentState.DONE)
            if await store.add_record(transaction, invoice.id, record, self._clock.now()) and record.own_note:
                await invoice_repository.add_own_note(transaction, payment_id, note_id)
            await self._billing.post(transaction, gathering, also=[invoice.id])
        log.info("return_recorded", payment_id=payment_id, kind=kind, amount=amount, credit_note_id=note_id)
