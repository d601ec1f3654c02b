"""Foresees what paid checkouts will bring. There is no invoice yet to rehearse with.

Foresees what the saga will do with each payment in a scope, by the saga's own verdicts.

Works out what a repair would do, by posting its forecast in a transaction that is then undone.
"""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.database import Sql
from paidup.invoices import mirror, sync, unpriced
from paidup.invoices import repository as invoice_repository
from paidup.invoices.catalog import InvalidCreditMetadata, offer_of
from paidup.invoices.credits import SOURCE_KIND
from paidup.invoices.cutover import fix
from paidup.invoices.snapshots import SnapshotBatch
from paidup.orders import repository as orders
from paidup.orders.repository import CheckoutKind
from paidup.payments import decisions, refunds
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments.decisions import Decision, Ending, OnInvoice, ToFulfil, ToRecord, decide
from paidup.payments.disputes import dispute_findings
from paidup.payments.model import UNDER_WAY, Payment, State
from paidup.providers.chargebee.records import CatalogEntry, Invoice, Item, ItemPrice, LinkedPayment, Resource
from paidup.providers.currencies import show
from paidup.reconciliation.model import Action, Plan, Step
from paidup.reconciliation.scope import Scope
from paidup.subscriptions import activation
from paidup.wallet import ledger, transfers
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet


class Fulfilments:
    """Those of one plan, in the order in which they will be made."""

    def __init__(self, sql: Sql) -> None:
        self._sql = sql
        self._made: set[str] = set()
        self._subscriptions: dict[str, str] = {}

    async def add(self, payment: Payment, to_place: ToFulfil) -> ToFulfil | Ending:
        """An earlier payment in the plan can make this one a finding."""
        checkout = await orders.get(self._sql, to_place.checkout_id)
        # One that Chargebee has refused is not counted on.
        if checkout is None or payment.reason == FindingKind.CHECKOUT_NOT_FULFILLED:
            return to_place
        if checkout.id in self._made:
            return decisions.review(payment, FindingKind.DUPLICATE_PAYMENT, checkout_id=checkout.id)
        if checkout.kind is CheckoutKind.PLAN:
            first = self._subscriptions.setdefault(checkout.user_id, checkout.id)
            if first != checkout.id:
                kind = FindingKind.SECOND_SUBSCRIPTION
                return decisions.review(payment, kind, checkout_id=checkout.id, subscription_id=first)
        self._made.add(checkout.id)
        return to_place

    async def credits_of(self, to_place: ToFulfil) -> int:
        """By the mirror's catalog."""
        price = await mirror.get(self._sql, ItemPrice, to_place.item_price_id or "")
        item = await mirror.get(self._sql, Item, price.item_id) if price and price.item_id else None
        with suppress(InvalidCreditMetadata):
            return offer_of(price, item).credits * to_place.quantity
        return 0


@dataclass
class Forecast:
    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Each payment as it will be. The invoices that will change, likewise.
    payments: list[Payment] = field(default_factory=list)
    invoices: dict[str, Invoice] = field(default_factory=dict)
    # The payments whose record will make their invoice paid.
    completing: set[str] = field(default_factory=set)
    undone: set[str] = field(default_factory=set)

    @property
    def recorded(self) -> list[Payment]:
        return [payment for payment in self.payments if payment.is_recorded]

    def with_true_evidence(self, finding: Finding, scope: Scope) -> Finding:
        """A payment's finding that follows from a planned record shows what is, and names that record."""
        if finding.invoice_id not in self.invoices:
            return finding
        facts = decisions.evidence_of(scope.payments[finding.subject], scope.invoices[finding.invoice_id])
        planned = [
            step.id
            for step in self.steps
            if step.action is Action.RECORD_PAYMENT and scope.payments[step.id].order_id == finding.invoice_id
        ]
        return replace(finding, evidence={**finding.evidence, **facts, "after_recording": planned})


async def _forecast(ctx: Context, scope: Scope) -> Forecast:
    forecast, fulfilments = Forecast(), Fulfilments(ctx.database)
    for payment in sorted(scope.payments.values(), key=lambda payment: payment.primer_created_at):
        held = await payments.get(ctx.database, payment.id)
        decision = await _decide(ctx, payment, scope, forecast)
        if not decision and await payment_facts.is_record_deleted(
            ctx, payment, scope.invoices.get(payment.order_id)
        ):
            forecast.undone.add(payment.id)
        if isinstance(decision, ToFulfil):
            decision = await fulfilments.add(payment, decision)
        if step := _step_for(payment, held, decision):
            if isinstance(decision, ToFulfil):
                step = replace(step, credits=await fulfilments.credits_of(decision))
            forecast.steps.append(step)
        match decision:
            case ToRecord(amount):
                payment = _put_on_invoice(payment, amount, scope, forecast)
            case OnInvoice(transaction_id, amount):
                payment = replace(payment, transaction_id=transaction_id, recorded_amount=amount)
            case Ending(state, _, finding):
                payment = replace(payment, state=state)
                forecast.findings += [finding] if finding else []
        forecast.payments.append(payment)
    return forecast


async def _decide(ctx: Context, payment: Payment, scope: Scope, forecast: Forecast) -> Decision | None:
    facts = await payment_facts.read(ctx, payment, scope.invoices.get(payment.order_id))
    if isinstance(decide(facts), ToRecord) and payment.order_id in forecast.invoices:
        # An earlier payment in this plan leaves less to pay, or nothing.
        facts = replace(facts, invoice=forecast.invoices[payment.order_id])
    return decide(facts)


def _step_for(payment: Payment, held: Payment | None, decision: Decision | None) -> Step | None:
    def step(action: Action, missing: str, remedy: str) -> Step:
        money = show(payment.amount, payment.currency)
        return Step(action, payment.id, f"{money} for order {payment.order_id} {missing}", remedy)

    match decision:
        case ToRecord(amount):
            remedy = f"record {show(amount, payment.currency)} on the invoice"
            return step(Action.RECORD_PAYMENT, "is paid but not in Chargebee", remedy)
        case ToFulfil(_, price_id, quantity):
            remedy = f"create what it bought ({quantity:,} of {price_id}), and record it"
            return step(Action.FULFIL_CHECKOUT, "is paid, but the checkout is not fulfilled", remedy)
        case OnInvoice() if payment.checkout_id and not (held and held.checkout_id):
            missing = f"is on that invoice, but paidup knows only its checkout, {payment.checkout_id}"
            return step(Action.LINK_PAYMENT, missing, "link it to the invoice")
        case OnInvoice() if payment.is_recorded:
            return step(Action.ADVANCE_PAYMENT, "has been entered anew in Chargebee", "note it")
        case OnInvoice():
            return step(Action.ADVANCE_PAYMENT, "is in Chargebee but not in paidup", "note it")
        case Ending(finding=None) if held is None:
            return None  # Declined, or someone else's: nothing is missing.
        case Ending(state, reason, finding) if held is None or (state, reason) != (held.state, held.reason):
            if finding:
                return step(Action.FLAG_PAYMENT, f"does not fit: {reason}", "store a finding")
            return step(Action.ADVANCE_PAYMENT, f"has ended: {reason or state}", "note it")
    news = _news_of(payment, held)
    return step(Action.ADVANCE_PAYMENT, *news) if news else None


def _news_of(payment: Payment, held: Payment | None) -> tuple[str, str] | None:
    """What its row lacks, and the remedy."""
    if held is None or payment.primer_status != held.primer_status:
        return f"is {payment.primer_status}", "follow it"
    if payment.order_id != held.order_id:
        return f"is still held under order {held.order_id}", "note it"
    if payment != held and payment.state is not State.FOREIGN:
        return "has news of a refund or a dispute", "count it"
    if payment.is_recorded and payment.state in UNDER_WAY:
        return "is half done", "finish it"
    return None


def _put_on_invoice(payment: Payment, amount: int, scope: Scope, forecast: Forecast) -> Payment:
    invoice = forecast.invoices.get(payment.order_id) or scope.invoices[payment.order_id]
    due = (invoice.amount_due or 0) - amount
    link = LinkedPayment(txn_id=f"planned-{len(invoice.linked_payments)}", applied_amount=amount)
    forecast.invoices[invoice.id] = msgspec.structs.replace(
        invoice,
        amount_due=due,
        status=invoice.status if due else "paid",
        resource_version=invoice.version + 1,
        linked_payments=(*invoice.linked_payments, link),
    )
    if not due:
        forecast.completing.add(payment.id)
    return replace(payment, transaction_id=link.txn_id, recorded_amount=amount)


async def gather(ctx: Context, scope: Scope) -> SnapshotBatch:
    mixed = (*scope.subscriptions.values(), *scope.invoices.values())
    fresh = [*scope.others, *(resource for resource in mixed if resource not in scope.listed)]
    batch = await sync.gather(ctx, fresh=fresh, hints=scope.listed, distrust_catalog=True)
    for invoice in scope.invoices.values():
        if invoice.status == "paid":
            await batch.add_catalog_for(invoice)
    for user_id in await customer_repository.left_for_unknown_cause(ctx.database, scope.subscriptions):
        await batch.add_customer(user_id)
    return batch


async def plan_repair(ctx: Context, scope: Scope) -> Plan:
    forecast = await _forecast(ctx, scope)
    stale = [resource for resource in scope.resources() if await _is_stale(ctx, resource)]
    batch = await (await gather(ctx, scope)).add(fresh=forecast.invoices.values())
    catalog = [entry for entry, _ in batch.results() if isinstance(entry, CatalogEntry)]
    plan = Plan(list(forecast.steps), catalog=catalog)
    plan.payments = [replace(scope.payments[p.id], state=p.state) for p in forecast.payments]
    async with ctx.database.transaction(commit=False) as transaction:
        credit_steps = await _post(ctx, transaction, scope, batch, forecast, plan)
        await _foresee_endings(ctx, transaction, scope, forecast, plan)
        plan.balance_after += sum(step.credits for step in forecast.steps)
        plan.steps += await _merge_steps(transaction, batch)
        plan.steps += credit_steps
        plan.steps += await _return_steps(transaction, forecast)
        for subscription_id in scope.subscriptions:
            if invoice_id := await activation.paid_invoice_if_parked(ctx, transaction, subscription_id):
                missing = f"invoice {invoice_id} is paid but the subscription is parked"
                plan.steps.append(
                    Step(Action.START_SUBSCRIPTION, subscription_id, missing, "start the subscription")
                )
        plan.findings = await findings.open_for_user(transaction, scope.user_id)
        plan.recorded_refunds = await invoice_repository.recorded_refunds(transaction, scope.invoices)
        plan.standing = await scope.unresolved_findings(transaction)
    if stale:
        missing = f"paidup's copy lacks the latest of {len(stale)} invoice(s) and subscription(s)"
        plan.steps.append(Step(Action.REFRESH_MIRROR, scope.user_id, missing, "copy them from Chargebee"))
    return plan


async def _is_stale(ctx: Context, resource: Resource) -> bool:
    held = await mirror.get(ctx.database, type(resource), resource.id)
    return held is None or (held.version, held.deleted) < (resource.version, resource.deleted)


async def _post(
    ctx: Context, transaction: Sql, scope: Scope, batch: SnapshotBatch, forecast: Forecast, plan: Plan
) -> list[Step]:
    now, user_id = ctx.clock.now(), scope.user_id
    gathered = {resource.id for resource, _ in batch.results() if isinstance(resource, Invoice)}
    # A posting also moves the credits of invoices that are linked to these.
    mirrored = {invoice.id for invoice in await mirror.of_user(transaction, Invoice, user_id)}
    invoice_ids = gathered | scope.invoices.keys() | mirrored
    for payment in forecast.recorded:
        await invoice_repository.put_tender(
            transaction, payment.tender(completes=payment.id in forecast.completing)
        )
    for payment in forecast.payments:
        if not payment.is_recorded:  # A record that was claimed, and will not be made.
            await invoice_repository.remove_tender(transaction, payment.id)
    # After the funding, which is the order in which a read-only saga locks the two.
    await fix(transaction, ctx.settings.start_from, now)
    await wallets.lock(transaction, user_id)
    plan.balance_before = await wallet.balance(transaction, user_id, now)
    before = await ledger.given_by_part(transaction, SOURCE_KIND, invoice_ids)
    await sync.post_at(transaction, batch, now, also=scope.invoices.keys(), reprice=scope.repriced_ids)
    await unpriced.update_findings(transaction, now)
    plan.balance_after = await wallet.balance(transaction, user_id, now)
    after = await ledger.given_by_part(transaction, SOURCE_KIND, invoice_ids)
    differences = {
        invoice_id: sum(after.get(invoice_id, {}).values()) - sum(before.get(invoice_id, {}).values())
        for invoice_id in sorted(invoice_ids)
    }
    return [Step.of_credits(invoice_id, credits) for invoice_id, credits in differences.items() if credits]


async def _foresee_endings(
    ctx: Context, transaction: Sql, scope: Scope, forecast: Forecast, plan: Plan
) -> None:
    """How a recorded payment ends can have changed with its invoice."""
    now, planned = ctx.clock.now(), {step.id for step in plan.steps}
    foreseen: list[Finding] = list(forecast.findings)
    for payment in forecast.recorded:
        status = await invoice_repository.status_of(transaction, payment.order_id)
        is_deleted = payment.id in forecast.undone
        ending = decide(
            await payment_facts.once_recorded(ctx, transaction, payment, status, is_record_deleted=is_deleted)
        )
        if not isinstance(ending, Ending):
            continue
        foreseen += ending.findings
        if payment.id not in planned and (ending.state, ending.reason) != (payment.state, payment.reason):
            remedy = f"mark it {ending.state} {ending.reason}".strip()
            plan.steps.append(Step(Action.ADVANCE_PAYMENT, payment.id, "its invoice has changed", remedy))

    for payment in forecast.payments:
        if payment.paid_at or payment.has_failed:
            standing = {finding.kind for finding in foreseen if finding.subject == payment.id}
            await findings.clear(transaction, [payment.id], decisions.PAYMENT_FINDINGS - standing, now)
    for finding in foreseen:
        await findings.report(transaction, forecast.with_true_evidence(finding, scope), now)
    for payment in forecast.payments:
        for finding in dispute_findings(payment) if payment.state is not State.FOREIGN else ():
            await findings.report_or_clear(transaction, finding, finding.amount, now)


async def _merge_steps(transaction: Sql, batch: SnapshotBatch) -> list[Step]:
    steps = []
    for found in batch.surveys.values():
        made = await transfers.latest(transaction, found.user_id) if found.into else None
        if made and made != found.last_transfer and made.from_user_id == found.user_id:
            remedy = f"move its wallet, with a balance of {made.credits}"
            steps.append(Step(Action.MERGE_WALLET, found.user_id, f"was merged into {found.into}", remedy))
    return steps


async def _return_steps(transaction: Sql, forecast: Forecast) -> list[Step]:
    steps = []
    for invoice_id in sorted({payment.order_id for payment in forecast.recorded if payment.has_reversals}):
        recorded: dict[str, Payment] = {
            payment.id: payment
            for payment in (*await payments.of_order(transaction, invoice_id), *forecast.recorded)
            if payment.is_recorded and payment.order_id == invoice_id
        }
        position = await refunds.of_invoice(transaction, invoice_id, list(recorded.values()))
        if position is None:
            continue
        for payment in position.failed_and_not_undone():
            missing = f"payment {payment.id} has failed but is still on it"
            steps.append(Step(Action.UNDO_PAYMENT, invoice_id, missing, "remove the payment and delete it"))
        for owed in position.missing() if position.next_write() else ():
            money = show(owed.amount, position.invoice.currency_code)
            missing = f"a {owed.kind} of {money} on payment {owed.payment_id} is not in Chargebee"
            steps.append(Step(Action.RECORD_RETURN, invoice_id, missing, f"record the {owed.kind}"))
    return steps
