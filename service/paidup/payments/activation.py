"""The saga's third step: starts a parked subscription whose invoice has been paid."""

from functools import partial

import structlog

from paidup.billing.service import Billing
from paidup.entitlements.periods import DAY
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.store import Finding
from paidup.infra.clock import Clock, to_unix
from paidup.infra.database import Database, Sql
from paidup.invoices import mirror
from paidup.invoices import repository as invoice_repository
from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.payments import intents
from paidup.payments.intents import Action, History, InDoubt, Intent, Intents, IntentState, Refused
from paidup.payments.rounds import Rounds
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.reading import read_snapshots
from paidup.providers.chargebee.records import Invoice, Resource, Subscription
from paidup.providers.errors import CallFailed

log = structlog.get_logger()

# Less a day, as its date is worked out before it is created.
_A_YEAR_AHEAD = 364 * DAY


def is_parked(subscription: Subscription, parked_after_days: int) -> bool:
    """The convention for an unpaid checkout. One that is meant to start next month is not parked."""
    if subscription.status != "future" or subscription.deleted:
        return False
    if subscription.start_date is None or subscription.created_at is None:
        return False
    return subscription.start_date - subscription.created_at >= parked_after_days * DAY


async def may_be_meant_for_later(sql: Sql, parked: Subscription, invoice_id: str) -> bool:
    """Whoever pays outside Primer for a start within the year may mean that date."""
    is_due_within_a_year = (parked.start_date or 0) - (parked.created_at or 0) < _A_YEAR_AHEAD
    return is_due_within_a_year and not await invoice_repository.tenders_of(sql, [invoice_id])


class Activator:
    """The caller holds the user's lock."""

    def __init__(
        self,
        database: Database,
        chargebee: Chargebee,
        billing: Billing,
        claims: Intents,
        clock: Clock,
        parked_after_days: int,
    ) -> None:
        self.parked_after_days = parked_after_days
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._intents = claims
        self._clock = clock

    async def stuck_on(self, sql: Sql, subscription_id: str) -> str | None:
        """The paid invoice of a subscription that, as far as the mirror knows, may still be parked."""
        known = await mirror.get(sql, Subscription, subscription_id)
        if known is not None and not is_parked(known, self.parked_after_days):
            return None
        invoice_id = await invoice_repository.invoice_funding_subscription(sql, subscription_id)
        return (
            None
            if known and invoice_id and await may_be_meant_for_later(sql, known, invoice_id)
            else invoice_id
        )

    async def activate(self, subscription_id: str) -> None:
        rounds = Rounds()
        while True:
            invoice_id = await self.stuck_on(self._database, subscription_id)
            unsettled = await intents.last_start(self._database, subscription_id)
            if unsettled and not unsettled.is_in_doubt:
                unsettled = None
            if invoice_id is None and unsettled is None:
                return None
            history = await self._intents.history(invoice_id) if invoice_id else None
            subscription = await self._chargebee.retrieve(Subscription, subscription_id)
            if history is None or subscription is None or not is_parked(subscription, self.parked_after_days):
                return await self._catch_up(subscription_id, subscription, unsettled)
            if await may_be_meant_for_later(self._database, subscription, history.invoice_id):
                return await self._catch_up(subscription_id, subscription, unsettled)
            if refusal := rounds.refusal_that_stands():
                return await self._report_refusal(subscription, history.invoice_id, refusal)
            try:
                return await self._start(subscription, history, as_zero=bool(rounds.refusals))
            except (Refused, InDoubt) as setback:
                rounds.note(setback)

    async def _start(self, subscription: Subscription, history: History, *, as_zero: bool) -> None:
        # Which spelling of "now" Chargebee takes is not verified, so the other follows a refusal.
        # A new key each time is safe: only a future subscription takes a start date.
        parameters = {"start_date": 0 if as_zero else to_unix(self._chargebee.transport.last_answered_at)}
        async with self._database.transaction() as transaction:
            intent = await self._intents.claim(
                transaction, history, Action.START_SUBSCRIPTION, subscription.id, parameters
            )
        write = partial(self._chargebee.update_subscription, subscription.id)
        snapshots = await self._intents.send(intent, write, read_snapshots)
        if not snapshots.subscriptions:
            raise InDoubt(CallFailed("Chargebee's answer holds no subscription"))
        await self._commit(list(snapshots.all()), intent, IntentState.DONE)
        log.info("subscription_started", subscription_id=subscription.id)

    async def _catch_up(
        self, subscription_id: str, subscription: Subscription | None, start: Intent | None
    ) -> None:
        """There is nothing to start. If that is our doing, fetch what the lost reply would have brought."""
        if subscription is None and (
            known := await mirror.get(self._database, Subscription, subscription_id)
        ):
            subscription = known.as_deleted()
        fresh: list[Resource] = [subscription] if subscription else []
        if start is None:
            return await self._billing.apply(fresh=fresh)
        if invoice := await self._chargebee.retrieve(Invoice, start.invoice_id):
            fresh.append(invoice)
        has_started = subscription is not None and subscription.status != "future"
        await self._commit(fresh, start, IntentState.DONE if has_started else IntentState.REFUSED)

    async def _commit(self, fresh: list[Resource], start: Intent, outcome: IntentState) -> None:
        gathering = await self._billing.gather(fresh=fresh)
        async with self._database.transaction() as transaction:
            await intents.finish(transaction, start.invoice_id, start.action, start.subject, outcome)
            await self._billing.post(transaction, gathering)
            if outcome is IntentState.DONE:
                await findings.clear(
                    transaction, [start.subject], [FindingKind.ACTIVATION_REFUSED], self._clock.now()
                )
                await self.report_second_invoices(transaction, start)

    async def _report_refusal(self, subscription: Subscription, invoice_id: str, refusal: str) -> None:
        await self._billing.apply(fresh=[subscription])
        finding = Finding(
            FindingKind.ACTIVATION_REFUSED,
            subscription.id,
            subscription.customer_id,
            invoice_id,
            evidence={"answer": refusal},
        )
        await findings.report(self._database, finding, self._clock.now())

    async def report_second_invoices(self, sql: Sql, start: Intent) -> None:
        """Starting early can raise another invoice for the term that was paid in advance."""
        subscription = await mirror.get(sql, Subscription, start.subject)
        advance = await mirror.get(sql, Invoice, start.invoice_id)
        if subscription is None or advance is None:
            return
        started_at = subscription.started_at or subscription.current_term_start or to_unix(start.created_at)
        plans = {line.entity_id for line in advance.line_items if line.is_plan}
        for invoice in await mirror.unpaid_invoices_of(sql, subscription.customer_id):
            if invoice.id != advance.id and any(
                line.entity_id in plans
                and invoice.subscription_of(line) == subscription.id
                and abs(line.date_from - started_at) <= SAME_TERM_SECONDS
                for line in invoice.line_items
            ):
                finding = Finding(
                    FindingKind.SECOND_FIRST_INVOICE,
                    invoice.id,
                    invoice.customer_id,
                    invoice.id,
                    amount=invoice.amount_due,
                    currency=invoice.currency_code,
                    evidence={"subscription_id": subscription.id, "advance_invoice_id": advance.id},
                )
                await findings.report(sql, finding, self._clock.now())
