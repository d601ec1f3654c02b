"""Lets an operator settle a dispute, as some processors never report the outcome."""

from dataclasses import dataclass, replace

from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock, from_unix
from paidup.infra.database import Database
from paidup.infra.errors import PaidupError
from paidup.jobs import store as jobs
from paidup.operations.recovery import HEAD_START, Recovery, Report
from paidup.payments import store as payments
from paidup.payments.kinds import ADVANCE_PAYMENT
from paidup.reconcile.scope import Scope, Scopes
from paidup.reversals import store
from paidup.reversals.disputes import Dispute, Outcome


@dataclass(frozen=True)
class OpenDispute:
    payment_id: str
    dispute_id: str
    stage: str
    user_id: str
    invoice_id: str
    amount: int
    currency: str
    opened_at: str


class Disputes:
    def __init__(self, database: Database, scopes: Scopes, recovery: Recovery, clock: Clock) -> None:
        self._database = database
        self._scopes = scopes
        self._recovery = recovery
        self._clock = clock

    async def still_open(self) -> list[OpenDispute]:
        found = []
        for payment_id in await findings.open_subjects(self._database, FindingKind.OPEN_DISPUTE):
            if payment := await payments.get(self._database, payment_id):
                found += [
                    OpenDispute(
                        payment.id,
                        dispute.id,
                        dispute.stage,
                        payment.user_id,
                        payment.order_id,
                        dispute.amount,
                        payment.currency,
                        from_unix(dispute.opened_at).isoformat(),
                    )
                    for dispute in await store.disputes_of(self._database, payment)
                    if dispute.outcome is Outcome.OPEN
                ]
        return sorted(found, key=lambda dispute: (dispute.opened_at, dispute.payment_id))

    async def settle(
        self,
        payment_id: str,
        dispute_id: str | None,
        outcome: Outcome,
        by: Operator,
        *,
        apply: bool,
    ) -> Report:
        dispute = await self._the_open_one(payment_id, dispute_id)

        async def as_if_settled(payment_id: str) -> Scope | None:
            scope = await self._scopes.of_payment(payment_id)
            if scope is None or payment_id not in scope.payments:
                return scope
            payment, settled = scope.payments[payment_id], replace(dispute, outcome=outcome).withheld
            disputes = tuple(
                settled if money.dispute_id == dispute.id else money for money in payment.disputes
            )
            scope.payments[payment_id] = replace(payment, disputes=disputes)
            if apply:
                now = self._clock.now()
                async with self._database.transaction() as transaction:
                    await store.add_settlement(transaction, payment_id, dispute, outcome, now)
                    before, after = ({"dispute": dispute.id, "outcome": it} for it in (Outcome.OPEN, outcome))
                    await audit.record(
                        transaction, by, "settle_dispute", payment_id, scope.user_id, before, after, now
                    )
                    await jobs.enqueue(
                        transaction, ADVANCE_PAYMENT, [payment_id], now, run_at=now + HEAD_START
                    )
            return scope

        return await self._recovery.repair("payment", payment_id, as_if_settled, apply, by)

    async def _the_open_one(self, payment_id: str, dispute_id: str | None) -> Dispute:
        payment = await payments.get(self._database, payment_id)
        disputes = await store.disputes_of(self._database, payment) if payment else []
        still_open = [d for d in disputes if d.outcome is Outcome.OPEN and dispute_id in (None, d.id)]
        if len(still_open) > 1:
            raise PaidupError(f"Say which with --dispute: {', '.join(repr(d.id) for d in still_open)}")
        if not still_open:
            known = ", ".join(f"{d.id!r} is {d.outcome}" for d in disputes) or "paidup knows of none"
            raise PaidupError(f"Payment {payment_id} has no such open dispute: {known}.")
        return still_open[0]
