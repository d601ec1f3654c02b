"""Plans a repair: asks `decide` about each payment, then posts the result in a rolled-back transaction."""

from contextlib import suppress
from dataclasses import dataclass, field, replace

import msgspec

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.database import Sql
from paidup.infra.statements import together
from paidup.invoices import mirror, sync, unpriced
from paidup.invoices import repository as invoice_repository
from paidup.invoices.catalog import InvalidCreditMetadata, offer_of
from paidup.invoices.credits import SOURCE_KIND
from paidup.invoices.cutover import store as store_cutover
from paidup.invoices.snapshots import SnapshotBatch
from paidup.orders import repository as orders
from paidup.orders import waivers
from paidup.orders.model import Checkout, CheckoutKind, quantities
from paidup.payments import decisions, refunds
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments.decisions import Decision, Ending, Facts, OnInvoice, ToFulfil, ToRecord, decide
from paidup.payments.disputes import dispute_findings
from paidup.payments.model import UNDER_WAY, Payment, State
from paidup.providers.chargebee.records import CatalogEntry, Invoice, LinkedPayment, Resource
from paidup.providers.currencies import show
from paidup.reconciliation.model import Action, Plan, Step
from paidup.reconciliation.scope import Scope
from paidup.subscriptions import activation
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet
from paidup.wallet import transfers


@dataclass
class Forecast:
    """What the saga will do with the payments of a scope, oldest first."""

    steps: list[Step] = field(default_factory=list)
    findings: list[Finding] = field(default_factory=list)
    # Every payment, and each invoice that changes, as they will be afterwards.
    payments: list[Payment] = field(default_factory=list)
    invoices: dict[str, Invoice] = field(default_factory=dict)
    # The payments whose record will make their invoice paid.
    completing: set[str] = field(default_factory=set)
    # The payments whose record staff have deleted.
    deleted_records: set[str] = field(default_factory=set)
    # The checkouts that will be fulfilled, and the first one for a plan of each user.
    checkout_ids: set[str] = field(default_factory=set)
    plan_checkout_ids: dict[str, str] = field(default_factory=dict)

    @property
    def recorded(self) -> list[Payment]:
        return [payment for payment in self.payments if payment.is_recorded]

    def with_current_evidence(self, finding: Finding, scope: Scope) -> Finding:
        """Make a finding's evidence show the invoice as it is now, and name the planned records."""
        if finding.invoice_id not in self.invoices:
            return finding
        facts = decisions.evidence_of(scope.payments[finding.subject], scope.invoices[finding.invoice_id])
        planned = [
            step.id
            for step in self.steps
            if step.action is Action.RECORD_PAYMENT and scope.payments[step.id].order_id == finding.invoice_id
        ]
        return replace(finding, evidence={**finding.evidence, **facts, "after_recording": planned})


async def plan_repair(ctx: Context, scope: Scope) -> Plan:
    forecast = await _forecast(ctx, scope)
    stale = [resource for resource in scope.resources() if await _is_stale(ctx, resource)]
    batch = await (await gather(ctx, scope)).add(fresh=forecast.invoices.values())
    catalog = [entry for entry, _ in batch.results() if isinstance(entry, CatalogEntry)]
    plan = Plan(list(forecast.steps), catalog=catalog)
    plan.payments = [replace(scope.payments[p.id], state=p.state) for p in forecast.payments]
    async with ctx.database.transaction(commit=False) as transaction:
        credit_steps = await _post(ctx, transaction, scope, batch, forecast, plan)
        await _add_endings(ctx, transaction, scope, forecast, plan)
        plan.balance_after += sum(step.credits for step in forecast.steps)
        plan.steps += await _merge_steps(transaction, batch)
        plan.steps += credit_steps
        plan.steps += await _reversal_steps(transaction, forecast)
        for subscription_id in scope.subscriptions:
            if invoice_id := await activation.paid_invoice_if_parked(ctx, transaction, subscription_id):
                missing = f"invoice {invoice_id} is paid but the subscription is parked"
                plan.steps.append(
                    Step(Action.START_SUBSCRIPTION, subscription_id, missing, "start the subscription")
                )
        plan.findings = await findings.open_for_user(transaction, scope.user_id)
        plan.recorded_refunds = await invoice_repository.recorded_refunds(transaction, scope.invoices)
        plan.unresolved_findings = await scope.unresolved_findings(transaction)
    if stale:
        missing = f"paidup's copy lacks the latest of {len(stale)} invoice(s) and subscription(s)"
        plan.steps.append(Step(Action.REFRESH_MIRROR, scope.user_id, missing, "copy them from Chargebee"))
    return plan


async def gather(ctx: Context, scope: Scope) -> SnapshotBatch:
    """Collect the snapshots to post for a scope, with a fresh catalog."""
    documents = (*scope.subscriptions.values(), *scope.invoices.values())
    fresh = [*scope.others, *(resource for resource in documents if resource not in scope.listed)]
    batch = await sync.gather(ctx, fresh=fresh, hints=scope.listed, distrust_catalog=True)
    for invoice in scope.invoices.values():
        if invoice.status == "paid":
            await batch.add_catalog_for(invoice)
    for user_id in await customer_repository.left_for_unknown_cause(ctx.database, scope.subscriptions):
        await batch.add_customer(user_id)
    return batch


async def _forecast(ctx: Context, scope: Scope) -> Forecast:
    forecast = Forecast()
    for payment in sorted(scope.payments.values(), key=lambda payment: payment.primer_created_at):
        stored = await payments.get(ctx.database, payment.id)
        decision = await _decide(ctx, payment, scope, forecast)
        if not decision and await payment_facts.is_record_deleted(
            ctx, payment, scope.invoices.get(payment.order_id)
        ):
            forecast.deleted_records.add(payment.id)
        if step := _step_for(payment, stored, decision):
            if isinstance(decision, ToFulfil):
                step = replace(step, credits=await _credits_for(ctx.database, decision.checkout))
            forecast.steps.append(step)
        match decision:
            case ToRecord(amount):
                payment = await _record_in_forecast(ctx.database, payment, amount, scope, forecast)
            case OnInvoice(transaction_id, amount):
                payment = replace(payment, transaction_id=transaction_id, recorded_amount=amount)
            case Ending(state, _, finding):
                payment = replace(payment, state=state)
                forecast.findings += [finding] if finding else []
        forecast.payments.append(payment)
    return forecast


async def _decide(ctx: Context, payment: Payment, scope: Scope, forecast: Forecast) -> Decision | None:
    """Ask `decide`, with the facts as the plan's earlier payments will leave them."""
    facts = await payment_facts.read(ctx, payment, scope.invoices.get(payment.order_id))
    decision = decide(facts)
    if isinstance(decision, ToRecord) and payment.order_id in forecast.invoices:
        return decide(replace(facts, invoice=forecast.invoices[payment.order_id]))
    # A checkout that Chargebee has refused is expected to be refused again.
    was_refused = payment.reason == FindingKind.CHECKOUT_NOT_FULFILLED
    if isinstance(decision, ToFulfil) and facts.checkout and not was_refused:
        return _add_checkout(facts, facts.checkout, forecast)
    return decision


def _add_checkout(facts: Facts, checkout: Checkout, forecast: Forecast) -> Decision | None:
    if checkout.id in forecast.checkout_ids:
        # An earlier payment will have paid its invoice, which does not exist yet to pass to `decide`.
        return decisions.review(facts.payment, FindingKind.DUPLICATE_PAYMENT, checkout_id=checkout.id)
    if checkout.kind is CheckoutKind.PLAN:
        first = forecast.plan_checkout_ids.setdefault(checkout.user_id, checkout.id)
        if first != checkout.id:
            return decide(replace(facts, other_plan_id=first, may_be_fulfilled_already=False))
    forecast.checkout_ids.add(checkout.id)
    return decide(facts)


def _step_for(payment: Payment, stored: Payment | None, decision: Decision | None) -> Step | None:
    def step(action: Action, missing: str, remedy: str) -> Step:
        money = show(payment.amount, payment.currency)
        return Step(action, payment.id, f"{money} for order {payment.order_id} {missing}", remedy)

    match decision:
        case ToRecord(amount) if payment.is_recorded:
            remedy = f"record {show(amount, payment.currency)} more on the invoice"
            return step(Action.RECORD_PAYMENT, "has a surplus, and its invoice owes again", remedy)
        case ToRecord(amount):
            remedy = f"record {show(amount, payment.currency)} on the invoice"
            return step(Action.RECORD_PAYMENT, "is paid but not in Chargebee", remedy)
        case ToFulfil(checkout):
            remedy = f"create what it bought ({checkout.buys}), and record it"
            return step(Action.FULFIL_CHECKOUT, "is paid, but the checkout is not fulfilled", remedy)
        case OnInvoice() if payment.checkout_id and not (stored and stored.checkout_id):
            missing = f"is on that invoice, but paidup knows only its checkout, {payment.checkout_id}"
            return step(Action.LINK_PAYMENT, missing, "link it to the invoice")
        case OnInvoice() if payment.is_recorded:
            return step(Action.ADVANCE_PAYMENT, "has been entered anew in Chargebee", "note it")
        case OnInvoice():
            return step(Action.ADVANCE_PAYMENT, "is in Chargebee but not in paidup", "note it")
        case Ending(finding=None) if stored is None:
            return None  # It is declined or foreign, so nothing is missing.
        case Ending(state, reason, finding) if stored is None or (state, reason) != (
            stored.state,
            stored.reason,
        ):
            if finding:
                return step(
                    Action.FLAG_PAYMENT, f"does not fit: {reason.replace('_', ' ')}", "store a finding"
                )
            return step(Action.ADVANCE_PAYMENT, f"has ended: {reason or state}", "note it")
    change = _unstored_change(payment, stored)
    return step(Action.ADVANCE_PAYMENT, *change) if change else None


def _unstored_change(payment: Payment, stored: Payment | None) -> tuple[str, str] | None:
    """Return what the payment's stored row lacks, and the remedy."""
    if stored is None or payment.primer_status != stored.primer_status:
        return f"is {payment.primer_status}", "follow it"
    if payment.order_id != stored.order_id:
        return f"is still held under order {stored.order_id}", "note it"
    if payment != stored and payment.state is not State.FOREIGN:
        had = f"had {stored.reversals_in_words}, and " if stored.reversals_in_words else ""
        return (
            f"{had}now has {payment.reversals_in_words or 'nothing refunded or disputed'}",
            "note the change",
        )
    if payment.is_recorded and payment.state in UNDER_WAY:
        return "is half done", "finish it"
    return None


async def _credits_for(sql: Sql, checkout: Checkout) -> int:
    """Return a purchase's credits, as it has no invoice to post yet. Only its invoice tells a change's."""
    if checkout.quote.credits is not None or checkout.quote.change:
        return checkout.quote.credits or 0
    [(price_id, quantity)] = quantities(checkout.quote.items).items()
    with suppress(InvalidCreditMetadata):
        return offer_of(*await mirror.catalog_entry(sql, price_id)).credits * quantity
    return 0


async def _record_in_forecast(
    sql: Sql, payment: Payment, amount: int, scope: Scope, forecast: Forecast
) -> Payment:
    invoice = forecast.invoices.get(payment.order_id) or scope.invoices[payment.order_id]
    checkout = await orders.get(sql, payment.checkout_id) if payment.checkout_id else None
    waived = waivers.amount_to_waive(checkout, invoice, amount) if checkout else 0
    due = (invoice.amount_due or 0) - amount - waived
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
    recorded = (payment.recorded_amount or 0) + amount
    return replace(payment, transaction_id=payment.transaction_id or link.txn_id, recorded_amount=recorded)


async def _is_stale(ctx: Context, resource: Resource) -> bool:
    stored = await mirror.get(ctx.database, type(resource), resource.id)
    return stored is None or (stored.version, stored.deleted) < (resource.version, resource.deleted)


async def _post(
    ctx: Context, transaction: Sql, scope: Scope, batch: SnapshotBatch, forecast: Forecast, plan: Plan
) -> list[Step]:
    """Post the forecast to the wallet, and return a step for each invoice whose credits change."""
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
        if not payment.is_recorded:  # The saga may have added a tender that it will not record.
            await invoice_repository.remove_tender(transaction, payment.id)
    # Lock the cut-over after the tenders, in the same order as a read-only saga.
    await store_cutover(transaction, ctx.settings.start_from, now)
    await wallets.lock(transaction, user_id)
    plan.balance_before = await wallet.balance(transaction, user_id, now)
    before = await wallets.given_by_part(transaction, SOURCE_KIND, invoice_ids)
    await sync.post_at(transaction, batch, now, also=scope.invoices.keys(), reprice=scope.repriced_ids)
    if scope.refreshes_unpriced:
        await unpriced.update_findings(transaction, now)
    plan.balance_after = await wallet.balance(transaction, user_id, now)
    after = await wallets.given_by_part(transaction, SOURCE_KIND, invoice_ids)
    differences = {
        invoice_id: sum(after.get(invoice_id, {}).values()) - sum(before.get(invoice_id, {}).values())
        for invoice_id in sorted(invoice_ids)
    }
    return [Step.of_credits(invoice_id, credits) for invoice_id, credits in differences.items() if credits]


async def _add_endings(ctx: Context, transaction: Sql, scope: Scope, forecast: Forecast, plan: Plan) -> None:
    """Decide how each recorded payment ends once its invoice is posted, and store the findings."""
    now, planned = ctx.clock.now(), {step.id for step in plan.steps}
    expected: list[Finding] = list(forecast.findings)
    for payment in forecast.recorded:
        mirrored = await together(
            transaction,
            mirror.reading(Invoice, payment.order_id),
            invoice_repository.reading_status(payment.order_id),
        )
        is_deleted = payment.id in forecast.deleted_records
        ending = decide(
            await payment_facts.once_recorded(
                ctx, transaction, payment, *mirrored, is_record_deleted=is_deleted
            )
        )
        if not isinstance(ending, Ending):
            continue
        expected += ending.findings
        if payment.id not in planned and (ending.state, ending.reason) != (payment.state, payment.reason):
            remedy = f"mark it {ending.state} {ending.reason}".strip()
            plan.steps.append(Step(Action.ADVANCE_PAYMENT, payment.id, "its invoice has changed", remedy))

    for payment in forecast.payments:
        if payment.paid_at or payment.has_failed:
            kinds = {finding.kind for finding in expected if finding.subject == payment.id}
            await findings.clear(transaction, [payment.id], decisions.PAYMENT_FINDINGS - kinds, now)
    for finding in expected:
        await findings.report(transaction, forecast.with_current_evidence(finding, scope), now)
    for payment in forecast.payments:
        for finding in dispute_findings(payment) if payment.state is not State.FOREIGN else ():
            await findings.report_or_clear(transaction, finding, finding.amount, now)


async def _merge_steps(transaction: Sql, batch: SnapshotBatch) -> list[Step]:
    steps = []
    for found in batch.owner_checks.values():
        made = await transfers.latest(transaction, found.user_id) if found.into else None
        if made and made != found.last_transfer and made.from_user_id == found.user_id:
            remedy = f"move its wallet, with a balance of {made.credits}"
            steps.append(Step(Action.MERGE_WALLET, found.user_id, f"was merged into {found.into}", remedy))
    return steps


async def _reversal_steps(transaction: Sql, forecast: Forecast) -> list[Step]:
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
