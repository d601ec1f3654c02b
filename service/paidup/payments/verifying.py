"""The saga's first step: compares a payment with what Chargebee says now. It changes nothing."""

from dataclasses import replace
from datetime import timedelta

from paidup.billing import cursor
from paidup.customers import repository as customers
from paidup.findings.kinds import FindingKind
from paidup.infra.database import Database
from paidup.infra.errors import Later
from paidup.infra.limits import is_checkout_id, is_id
from paidup.invoices import mirror
from paidup.payments import old_payments, situations, store
from paidup.payments.fetching import Fetcher
from paidup.payments.hooks import Checkouts
from paidup.payments.intents import Action, History
from paidup.payments.payment import UNDER_WAY, Payment, State
from paidup.payments.situations import Ending, OnInvoice, ToRecord, Verdict
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Customer, Invoice, Subscription, Transaction

# Sooner than this after it settled, nobody is taken to have entered a payment by hand.
FRESH_FOR = timedelta(minutes=15)


class Verifier:
    def __init__(
        self, database: Database, chargebee: Chargebee, fetcher: Fetcher, checkouts: Checkouts
    ) -> None:
        self._checkouts = checkouts
        self._fetcher = fetcher
        self._database = database
        self._chargebee = chargebee

    async def invoice_of(self, payment: Payment) -> Invoice | None:
        if not is_id(payment.order_id) or is_checkout_id(payment.order_id):
            return None
        invoice = await self._chargebee.retrieve(Invoice, payment.order_id)
        # Another spelling of the id must not count, or one invoice would have two series of intents.
        return invoice if invoice and invoice.id == payment.order_id else None

    async def is_fresh(self, payment: Payment, history: History) -> bool:
        """Whether no one, paidup or an older system included, has had occasion to record it yet."""
        if payment.state not in UNDER_WAY or history.unanswered(Action.RECORD_PAYMENT, payment.id):
            return False
        # `paid_at` is its last change when first seen, so a refund makes an old payment look new.
        if payment.has_reversals or payment.paid_at is None:
            return False
        cut_over = await cursor.start_from(self._database)
        was_the_old_system_s = cut_over is not None and payment.primer_created_at < cut_over
        return not was_the_old_system_s and self._fetcher.time_since(payment.paid_at) < FRESH_FOR

    async def verdict(
        self, payment: Payment, invoice: Invoice | None, *, look_elsewhere: bool = True
    ) -> Verdict:
        """To `look_elsewhere` for a record of it, before one is made, takes two more requests."""
        if invoice is None:
            foreseen = await self._checkouts.foresee(payment)
            return foreseen or await self.review_if_ours(payment, FindingKind.UNKNOWN_ORDER, None)
        # Whoever put it on the invoice has decided whose it is, so the customer is compared only after.
        verdict = (
            situations.currency_mismatch(payment, invoice)
            or await self._find_on_invoice(payment, invoice)
            or await self._customer_mismatch(payment, invoice)
            or situations.judge(payment, invoice)
        )
        if isinstance(verdict, ToRecord) and (reason := payment.why_nothing_is_left):
            # Recording it would turn a payment that stands into a duplicate.
            others = await self._fetcher.look_at_order(invoice.id, but=payment.id)
            if any(not other.why_nothing_is_left for other in others):
                return Ending(State.DECLINED, reason)
        if isinstance(verdict, ToRecord) and look_elsewhere:
            if elsewhere := await self._find_elsewhere(payment, invoice):
                return elsewhere
            if await old_payments.needs_a_decision(self._database, payment):
                return situations.review(payment, FindingKind.UNDECIDED_PAYMENT, invoice)
        return verdict

    async def records_of(self, payment_id: str) -> list[Transaction]:
        """On any invoice, or none. From a list, so what was entered in the last minutes can be missing."""
        listed = {
            row.id
            for field in ("reference_number", "id_at_gateway")
            for row in await self._chargebee.every(Transaction, {field: [payment_id]})
            if payment_id in row.references
        }
        # By id, as the list also goes on showing one that staff have just deleted.
        current = [await self._chargebee.retrieve(Transaction, each) for each in sorted(listed)]
        return [record for record in current if record and record.is_live_payment]

    async def entered_anew(self, payment: Payment, invoice: Invoice | None) -> OnInvoice | None:
        """What the invoice holds of a recorded payment, if that is no longer what paidup noted."""
        if invoice is None or not situations.may_be_entered_anew(payment, invoice):
            return None
        found = await self._find_on_invoice(payment, invoice)
        noted = (payment.transaction_id, payment.recorded_amount)
        return found if found and (found.transaction_id, found.amount) != noted else None

    async def is_undone(self, payment: Payment, invoice: Invoice | None) -> bool:
        """Whether a recorded payment has all gone back, and staff have deleted its record."""
        if not (payment.why_nothing_is_left and payment.transaction_id and invoice):
            return False
        if payment.has_failed or (invoice.holds(payment.transaction_id) and not invoice.deleted):
            return False
        return await self._chargebee.retrieve(Transaction, payment.transaction_id) is None

    async def review_if_ours(self, payment: Payment, kind: FindingKind, invoice: Invoice | None) -> Ending:
        if invoice is None and not await self._is_customer(payment.user_id):
            return Ending(State.FOREIGN)
        return situations.review(payment, kind, invoice)

    async def _customer_mismatch(self, payment: Payment, invoice: Invoice) -> Ending | None:
        """Primer keeps a payment under the id that it was made with, also after a merge or a move."""
        sql, payer = self._database, payment.user_id
        if payer == invoice.customer_id or payer in await customers.former_ids(sql, invoice.customer_id):
            return None
        # The invoice or its subscription was the payer's, by a change that may not have been posted yet.
        earlier = set((await mirror.owners_of(sql, Invoice, [invoice.id])).get(invoice.id, ()))
        for subscription_id in invoice.recurring_subscription_ids:
            earlier.update(
                (await mirror.owners_of(sql, Subscription, [subscription_id])).get(subscription_id, ())
            )
            earlier.update(await customers.former_owners(sql, subscription_id))
        return (
            None if payer in earlier else situations.review(payment, FindingKind.CUSTOMER_MISMATCH, invoice)
        )

    async def _is_customer(self, user_id: str) -> bool:
        return is_id(user_id) and (
            await mirror.knows_user(self._database, user_id)
            or await customers.current_id(self._database, user_id) != user_id
            or await self._chargebee.retrieve(Customer, user_id) is not None
        )

    async def _find_elsewhere(self, payment: Payment, invoice: Invoice) -> Ending | None:
        records = [record for record in await self.records_of(payment.id) if not invoice.holds(record.id)]
        if any(link.invoice_id == invoice.id for record in records for link in record.linked_invoices):
            raise Later(f"payment {payment.id} was put on invoice {invoice.id} just now", 1)
        return situations.recorded_elsewhere(payment, invoice, records) if records else None

    async def _find_on_invoice(self, payment: Payment, invoice: Invoice) -> OnInvoice | None:
        """An invoice does not show its payments' references, and the transaction list lags."""
        if not invoice.successful_payments:
            return None
        others = await store.of_order(self._database, invoice.id)
        taken = {other.transaction_id for other in others if other.id != payment.id}
        found: OnInvoice | None = None
        unnamed: dict[str, int] = {}
        named = {other.id for other in others if other.transaction_id and other.id != payment.id}
        for link in sorted(invoice.successful_payments, key=lambda it: it.txn_id != payment.transaction_id):
            if link.txn_id in taken or (found and found.amount >= payment.amount):
                continue
            transaction = await self._chargebee.retrieve(Transaction, link.txn_id)
            if transaction is None:
                raise Later(f"transaction {link.txn_id} was removed from invoice {invoice.id} just now", 5)
            if not transaction.references:
                unnamed[link.txn_id] = link.applied_amount
            named.update(transaction.references)
            if payment.id not in transaction.references:
                continue
            if found:  # It was entered in parts.
                found = replace(found, amount=min(payment.amount, found.amount + link.applied_amount))
            else:
                found = OnInvoice(link.txn_id, link.applied_amount, transaction.amount_unused)
        return found or await self._find_unnamed(payment, invoice, unnamed, named)

    async def _find_unnamed(
        self, payment: Payment, invoice: Invoice, records: dict[str, int], named: set[str]
    ) -> OnInvoice | None:
        cut_over = await cursor.start_from(self._database) if records else None
        if not old_payments.match_unnamed(records, [payment], cut_over):
            return None
        rivals = [
            it for it in await self._fetcher.look_at_order(invoice.id, but=payment.id) if it.id not in named
        ]
        matched = old_payments.match_unnamed(records, [payment, *rivals], cut_over)
        return next(
            (OnInvoice(each, records[each]) for each, it in matched.items() if it.id == payment.id), None
        )
