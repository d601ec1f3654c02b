"""Reads a suspect by id, and rehearses its repair. Only what still disagrees then is a gap."""

from dataclasses import dataclass, field

from paidup.billing import cursor
from paidup.findings.kinds import FindingKind
from paidup.findings.store import Finding
from paidup.infra.clock import to_unix
from paidup.infra.database import Database
from paidup.infra.limits import is_id
from paidup.payments import store
from paidup.payments.fetching import Fetcher
from paidup.payments.payment import Payment
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import CreditNote, Invoice, Transaction
from paidup.reconcile.explaining import Case, Explained, explain
from paidup.reconcile.linked import LinkedOrders
from paidup.reconcile.planning import Planner
from paidup.reconcile.scope import Scope
from paidup.reconcile.staleness import Staleness
from paidup.reconcile.steps import Plan
from paidup.reconcile.tally import Claim, Tally, payment_behind, tally


@dataclass
class Confirmed:
    scope: Scope
    # What is worth trying. A refusal is tried again by `replay`, once a person has removed its cause.
    plan: Plan
    money: Tally
    explained: Explained
    # Stored findings whose gap has gone.
    gone: list[Finding] = field(default_factory=list)


class Confirmer:
    def __init__(
        self,
        database: Database,
        chargebee: Chargebee,
        fetcher: Fetcher,
        planner: Planner,
        staleness: Staleness,
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._fetcher = fetcher
        self._planner = planner
        self._staleness = staleness

    async def confirm(
        self, scope: Scope, grace_seconds: float, linked: LinkedOrders | None = None
    ) -> Confirmed:
        """The scope holds one order at most. `linked` is for a run that leaves its gaps unrepaired."""
        invoice = next(iter(scope.invoices.values()), None)
        stored = await scope.standing_findings(self._database)
        plan = await self._planner.plan(scope)
        if linked:
            plan = await linked.net_of_listed(self._planner, scope, plan)
        payments = plan.payments
        claims = await self._claims_of(invoice, payments) if invoice else {}
        notes = [note for note in scope.others if isinstance(note, CreditNote)]
        money = tally(
            invoice,
            payments,
            claims,
            notes,
            plan.recorded_refunds.get(invoice.id if invoice else ""),
            await cursor.start_from(self._database),
        )
        # By Chargebee's clock, as the times that it is compared with are the providers'.
        now = to_unix(self._chargebee.transport.last_answered_at)
        case = Case(
            scope,
            plan,
            money,
            claims,
            stale=await self._staleness.really_stale(scope.resources()),
            stored=stored,
            foreseen=[
                entry for entry in plan.standing if not await self._has_been_put_right(entry[0], scope)
            ],
            recent_after=now - grace_seconds if grace_seconds else float("inf"),
        )
        explained = explain(case)
        if linked and any(gap.credits for gap in explained.gaps):
            linked.note_listed(scope, plan)
        holding = {(found.kind, found.subject) for found in explained.holding}
        gone = [found for found, _ in stored if (found.kind, found.subject) not in holding]
        return Confirmed(scope, plan.without_refused(found for found, _ in stored), money, explained, gone)

    async def _claims_of(self, invoice: Invoice, payments: list[Payment]) -> dict[str, Claim]:
        claims = {}
        for link in invoice.successful_payments:
            if not payment_behind(link.txn_id, None, payments):
                transaction = await self._chargebee.retrieve(Transaction, link.txn_id)
                if transaction and not await self._is_surplus_from_elsewhere(transaction, invoice):
                    claims[link.txn_id] = Claim.of(transaction)
        return claims

    async def _is_surplus_from_elsewhere(self, transaction: Transaction, invoice: Invoice) -> bool:
        """Chargebee spends what is left of a payment on the customer's next invoice."""
        others = {link.invoice_id for link in transaction.linked_invoices} - {invoice.id}
        for reference in filter(is_id, transaction.references) if others else ():
            payment = await store.get(self._database, reference) or await self._fetcher.look(reference)
            if payment and payment.order_id in others:
                return True
        return False

    async def _has_been_put_right(self, finding: Finding, scope: Scope) -> bool:
        """No event on an invoice says when an excess has gone."""
        if finding.kind is not FindingKind.EXCESS_IN_CHARGEBEE:
            return False
        transaction = await self._chargebee.retrieve(Transaction, str(finding.evidence["transaction_id"]))
        if transaction is None:
            return True
        was_spent = sum(link.applied_amount for link in transaction.linked_invoices)
        payment = scope.payments[finding.subject]
        return not transaction.amount_unused and was_spent <= payment.amount - payment.gone_for_good
