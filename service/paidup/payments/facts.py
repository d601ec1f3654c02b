"""Reads the facts that `decide` needs from Primer, Chargebee and our tables. It changes nothing.

Provider requests are scarce, so a fact is read only while it could still change the decision.
"""

from collections.abc import Collection
from dataclasses import replace
from datetime import datetime, timedelta
from typing import cast

from msgspec.structs import asdict

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.customers import service as customers
from paidup.entitlements.model import CreditStatus
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.database import Sql
from paidup.infra.errors import RetryLater
from paidup.infra.limits import is_checkout_id, is_id
from paidup.invoices import cutover, mirror
from paidup.invoices.repository import InvoiceStatus
from paidup.orders import repository as orders
from paidup.orders import waivers
from paidup.orders.model import Checkout, CheckoutKind
from paidup.payments import charges, decisions, disputes, existing_plans, repository
from paidup.payments import cutover as old_payments
from paidup.payments.decisions import Facts, OnInvoice, ToFulfil, ToRecord, decide
from paidup.payments.model import UNDER_WAY, Payment
from paidup.providers import currencies
from paidup.providers.chargebee.records import Customer, Invoice, Subscription, Transaction
from paidup.providers.primer.records import SETTLED, SETTLING, ListedPayment, PrimerPayment
from paidup.providers.writes import Action, History, IntentState
from paidup.subscriptions import service as subscriptions

PAID_STATUSES = {"settled": (SETTLED,), "settling": (SETTLING, SETTLED)}
# We assume that nobody records a payment by hand this soon after it settled.
NEW_FOR = timedelta(minutes=15)


async def read(ctx: Context, payment: Payment, invoice: Invoice | None, *, is_new: bool = False) -> Facts:
    """Read the facts of a payment in any state. `invoice` is its order, as Chargebee has it now.

    Unless it `is_new`, a record of it is looked for on other invoices, which takes two more requests.
    """
    facts = Facts(payment, age_of(ctx, payment), invoice)
    if payment.is_recorded:
        if invoice and decisions.may_be_rerecorded(payment, invoice):
            facts = replace(facts, record=await _find_on_invoice(ctx, payment, invoice))
        if invoice and decisions.has_surplus_for(payment, invoice) and decide(facts) is None:
            facts = replace(facts, unrecorded_surplus=await _unrecorded_surplus(ctx, payment, invoice))
        return facts
    if payment.paid_at is None:
        return await while_unpaid(ctx, payment)
    if invoice:
        return await _for_invoice(ctx, facts, invoice, is_new=is_new)
    if checkout := await checkout_of(ctx, payment):
        history = await ctx.writes.history(checkout.id)
        if checkout.invoice_id or history.in_doubt(Action.RAISE_INVOICE):
            return replace(facts, checkout=checkout, may_be_fulfilled_already=True)
        return await for_checkout(ctx, payment, checkout, await other_plans(ctx, ctx.database, checkout))
    return replace(facts, is_known_customer=await is_known_customer(ctx, payment.user_id))


async def while_unpaid(ctx: Context, payment: Payment) -> Facts:
    facts = Facts(payment, age_of(ctx, payment))
    if payment.has_failed or decide(facts) is None:
        return facts
    if invoice := await invoice_of(ctx, payment):
        return replace(facts, invoice=invoice)
    return replace(facts, is_known_customer=await is_known_customer(ctx, payment.user_id))


async def for_checkout(
    ctx: Context, payment: Payment, checkout: Checkout, plan_ids: Collection[str]
) -> Facts:
    """`plan_ids` are the buyer's other subscriptions in the mirror, which Chargebee is asked to confirm."""
    facts = await stored_for_checkout(ctx, ctx.database, payment, checkout)
    if isinstance(decide(facts), ToFulfil) and (other := await existing_plans.still_held(ctx, plan_ids)):
        return replace(facts, other_plan_id=other.id)
    return facts


async def stored_for_checkout(ctx: Context, sql: Sql, payment: Payment, checkout: Checkout) -> Facts:
    payer_id = await customer_repository.current_id(sql, payment.user_id, since=checkout.created_at)
    # A card that came with a merge is charged under the id that Primer keeps it under.
    charge = None if payer_id == checkout.user_id else await charges.of_checkout(sql, checkout.id)
    is_payers = payer_id == checkout.user_id or (charge is not None and charge.user_id == payment.user_id)
    facts = Facts(payment, age_of(ctx, payment), checkout=checkout, is_payers_checkout=is_payers)
    if payment.reason == FindingKind.SECOND_SUBSCRIPTION:
        for finding, _ in await findings.unresolved(sql, [payment.id]):
            if finding.kind is FindingKind.SECOND_SUBSCRIPTION:
                return replace(facts, other_plan_id=cast(str | None, finding.evidence.get("subscription_id")))
    return facts


async def _for_invoice(ctx: Context, facts: Facts, invoice: Invoice, *, is_new: bool) -> Facts:
    payment = facts.payment
    if decisions.currency_problem(payment, invoice):
        return facts
    if record := await _find_on_invoice(ctx, payment, invoice):
        return replace(facts, record=record)
    facts = replace(facts, is_payers_invoice=await _is_payers_invoice(ctx.database, payment.user_id, invoice))
    if payment.full_reversal_reason and isinstance(decide(facts), ToRecord):
        others = await _other_payments(ctx, invoice.id, but=payment.id)
        facts = replace(facts, has_other_live_payment=any(not it.full_reversal_reason for it in others))
    if is_new or not isinstance(decide(facts), ToRecord):
        return facts
    records = [record for record in await records_of(ctx, payment.id) if not invoice.holds(record.id)]
    if any(link.invoice_id == invoice.id for record in records for link in record.linked_invoices):
        raise RetryLater(f"payment {payment.id} was put on invoice {invoice.id} just now", 1)
    is_undecided = await old_payments.needs_a_decision(ctx.database, payment)
    return replace(facts, records_elsewhere=records, awaits_cutover_decision=is_undecided)


async def once_recorded(
    ctx: Context,
    sql: Sql,
    payment: Payment,
    invoice: Invoice | None,
    status: InvoiceStatus | None,
    *,
    is_record_deleted: bool = False,
) -> Facts:
    """Read the facts of a recorded payment, given its invoice as the mirror has it."""
    facts = Facts(payment, age_of(ctx, payment), invoice, is_record_deleted=is_record_deleted)
    if status is None or invoice is None:
        return facts
    is_wallet_closed = status.credit_status is CreditStatus.VOID and (
        await customers.went_with_its_customer(sql, invoice)
        # After a move, the wallet that it earned for can be closed while the invoice stands.
        or invoice.raised_at <= (await customers.deleted_at(sql, status.user_id) or -1)
    )
    checkout = await orders.get(sql, payment.checkout_id) if payment.checkout_id and payment.surplus else None
    return replace(
        facts,
        credit_status=status.credit_status,
        is_wallet_closed=is_wallet_closed,
        expected_surplus=waivers.expected_surplus(checkout) if checkout else 0,
    )


# Primer


async def look(ctx: Context, payment_id: str) -> Payment | None:
    """Return the payment as Primer has it now, with its stored disputes."""
    seen = await ask_primer(ctx, payment_id)
    return seen and await with_disputes(ctx.database, seen)


async def _other_payments(ctx: Context, order_id: str, *, but: str) -> list[Payment]:
    """Return the order's other payments, as Primer has them now."""
    known = [payment.id for payment in await repository.of_order(ctx.database, order_id)]
    ids = {*known, *await ctx.primer.payment_ids(order_id=order_id)} - {but}
    return [payment for payment_id in sorted(ids) if (payment := await look(ctx, payment_id))]


async def ask_primer(ctx: Context, payment_id: str) -> Payment | None:
    seen = await ctx.primer.payment(payment_id)
    return (
        Payment.from_primer(seen, ctx.clock.now(), PAID_STATUSES[ctx.settings.paid_status]) if seen else None
    )


async def with_disputes(sql: Sql, payment: Payment) -> Payment:
    if not await repository.stored_events(sql, payment.id, "DISPUTE."):
        return payment
    return replace(payment, disputes=tuple(it.withheld for it in await disputes.disputes_of(sql, payment)))


def from_list(ctx: Context, row: ListedPayment) -> Payment:
    """Return a payment with no customer and no refunds, as Primer's list shows neither."""
    return Payment.from_primer(
        PrimerPayment(**asdict(row)), ctx.clock.now(), PAID_STATUSES[ctx.settings.paid_status]
    )


def age_of(ctx: Context, payment: Payment) -> timedelta:
    return _time_since(ctx, payment.primer_created_at)


def _time_since(ctx: Context, moment: datetime) -> timedelta:
    """By Primer's clock."""
    return ctx.primer.transport.last_answered_at - moment


# The order


async def invoice_of(ctx: Context, payment: Payment) -> Invoice | None:
    if not is_id(payment.order_id) or is_checkout_id(payment.order_id):
        return None
    invoice = await ctx.chargebee.retrieve(Invoice, payment.order_id)
    # Another spelling of the id must not count, or one invoice would have two series of intents.
    return invoice if invoice and invoice.id == payment.order_id else None


async def checkout_of(ctx: Context, payment: Payment) -> Checkout | None:
    """An order that costs nothing has no session, so a payment that names it is not for it."""
    checkout = await current_checkout(ctx, payment.order_id) if is_checkout_id(payment.order_id) else None
    return None if checkout is None or checkout.is_free else checkout


async def current_checkout(ctx: Context, checkout_id: str) -> Checkout | None:
    """Return the checkout, as the surviving customer's if there was a merge since."""
    checkout = await orders.get(ctx.database, checkout_id)
    if checkout is None:
        return None
    user_id = await customer_repository.current_id(ctx.database, checkout.user_id, since=checkout.created_at)
    return replace(checkout, user_id=user_id)


async def other_plans(ctx: Context, sql: Sql, checkout: Checkout) -> set[str]:
    if checkout.kind is not CheckoutKind.PLAN:
        return set()
    return await subscriptions.held_in_mirror(ctx, sql, checkout.user_id) - {checkout.id}


async def check_no_rival_came_first(
    ctx: Context, transaction: Sql, checkout: Checkout, history: History, plan_ids: set[str]
) -> None:
    """Raise if another plan or change may have outdated the reading. The caller holds the payer's lock."""
    if checkout.kind is CheckoutKind.TOP_UP:
        return
    # Intents first: one commit ends an intent and stores its subscription, so the reverse could miss both.
    if await orders.is_a_rival_being_fulfilled(transaction, checkout):
        raise RetryLater("another subscription is being made or changed for this user", retry_in=2)
    if checkout.kind is CheckoutKind.CHANGE:
        if await orders.was_fulfilled_since(transaction, checkout.user_id, checkout.kind, history.read_at):
            raise RetryLater("the subscription has just been changed", retry_in=0)
    elif await other_plans(ctx, transaction, checkout) - plan_ids:
        raise RetryLater("the user has just got a subscription", retry_in=0)


async def _is_payers_invoice(sql: Sql, payer_id: str, invoice: Invoice) -> bool:
    """Primer keeps a payment under the id that it was made with, also after a merge or a move."""
    customer_id = invoice.customer_id
    if payer_id == customer_id or payer_id in await customer_repository.former_ids(sql, customer_id):
        return True
    # The invoice or its subscription was the payer's, by a change that may not have been posted yet.
    earlier = set((await mirror.owners_of(sql, Invoice, [invoice.id])).get(invoice.id, ()))
    for subscription_id in invoice.recurring_subscription_ids:
        earlier.update(
            (await mirror.owners_of(sql, Subscription, [subscription_id])).get(subscription_id, ())
        )
    earlier.update(await customer_repository.former_owners(sql, invoice.recurring_subscription_ids))
    return payer_id in earlier


async def is_known_customer(ctx: Context, user_id: str) -> bool:
    return is_id(user_id) and (
        await mirror.knows_user(ctx.database, user_id)
        or await customer_repository.current_id(ctx.database, user_id) != user_id
        or await ctx.chargebee.retrieve(Customer, user_id) is not None
    )


# Its records in Chargebee


def is_new(ctx: Context, payment: Payment, history: History, cut_over: datetime | None) -> bool:
    """Whether the payment is too new for paidup, staff or an older system to have recorded it."""
    if payment.state not in UNDER_WAY or history.unanswered(Action.RECORD_PAYMENT, payment.id):
        return False
    # `paid_at` is its last change when first seen, so a refund makes an old payment look new.
    if payment.has_reversals or payment.paid_at is None:
        return False
    is_before_cut_over = cut_over is not None and payment.primer_created_at < cut_over
    return not is_before_cut_over and _time_since(ctx, payment.paid_at) < NEW_FOR


async def records_of(ctx: Context, payment_id: str) -> list[Transaction]:
    """Return the payment's transactions, on any invoice or none. Lists lag, so a new one can be missing."""
    listed = {
        row.id
        for field in ("reference_number", "id_at_gateway")
        for row in await ctx.chargebee.every(Transaction, {field: [payment_id]})
        if payment_id in row.references
    }
    # By id, as the list also goes on showing one that staff have just deleted.
    current = [await ctx.chargebee.retrieve(Transaction, each) for each in sorted(listed)]
    return [record for record in current if record and record.is_live_payment]


async def _unrecorded_surplus(ctx: Context, payment: Payment, invoice: Invoice) -> int:
    """Return the surplus, less what is an excess payment or on another invoice."""
    if _most_recorded(payment, await ctx.writes.history(invoice.id)) > (payment.recorded_amount or 0):
        return 0  # Staff have removed one of its records, so the rest is left to them.
    if await old_payments.needs_a_decision(ctx.database, payment):
        return 0
    records = {it.id: it for it in await records_of(ctx, payment.id)}
    # Lists lag, and an older system's record may have no reference.
    for link in invoice.successful_payments:
        record = records.get(link.txn_id) or await ctx.chargebee.retrieve(Transaction, link.txn_id)
        if record and (record.id == payment.transaction_id or payment.id in record.references):
            records[record.id] = record
    in_chargebee = sum(it.amount for it in records.values())
    entered = max(payment.recorded_amount or 0, in_chargebee)
    return max(0, payment.amount - payment.finally_reversed - entered)


def _most_recorded(payment: Payment, history: History) -> int:
    """Return the highest total that one of paidup's writes has brought the payment's records to."""
    most, unit = 0, currencies.chargebee_unit(payment.currency)
    for it in history.intents:
        is_its_own = it.subject == payment.id or it.subject.startswith(f"{payment.id}+")
        if is_its_own and it.action is Action.RECORD_PAYMENT and it.state is IntentState.DONE:
            before = int(it.subject.removeprefix(payment.id) or 0)  # See `surplus_subject`.
            most = max(most, before + int(it.parameters["transaction[amount]"]) * unit)
    return most


async def is_record_deleted(ctx: Context, payment: Payment, invoice: Invoice | None) -> bool:
    """Whether a recorded payment has all gone back, and staff have deleted its record."""
    if not (payment.full_reversal_reason and payment.transaction_id and invoice):
        return False
    if payment.has_failed or (invoice.holds(payment.transaction_id) and not invoice.deleted):
        return False
    return await ctx.chargebee.retrieve(Transaction, payment.transaction_id) is None


async def _find_on_invoice(ctx: Context, payment: Payment, invoice: Invoice) -> OnInvoice | None:
    """Find the payment's record on the invoice, by retrieving each transaction to see its reference."""
    if not invoice.successful_payments:
        return None
    others = await repository.of_order(ctx.database, invoice.id)
    taken = {other.transaction_id for other in others if other.id != payment.id}
    found: OnInvoice | None = None
    unnamed: dict[str, int] = {}
    named = {other.id for other in others if other.transaction_id and other.id != payment.id}
    for link in sorted(invoice.successful_payments, key=lambda it: it.txn_id != payment.transaction_id):
        if link.txn_id in taken or (found and found.amount >= payment.amount):
            continue
        transaction = await ctx.chargebee.retrieve(Transaction, link.txn_id)
        if transaction is None:
            raise RetryLater(f"transaction {link.txn_id} was removed from invoice {invoice.id} just now", 5)
        if not transaction.references:
            unnamed[link.txn_id] = link.applied_amount
        named.update(transaction.references)
        if payment.id not in transaction.references:
            continue
        if found:  # It was entered in parts.
            found = replace(found, amount=min(payment.amount, found.amount + link.applied_amount))
        else:
            found = OnInvoice(link.txn_id, link.applied_amount, transaction.amount_unused)
    return found or await _find_unnamed(ctx, payment, invoice, unnamed, named)


async def _find_unnamed(
    ctx: Context, payment: Payment, invoice: Invoice, records: dict[str, int], named: set[str]
) -> OnInvoice | None:
    """Match the payment by amount to a record that the old system entered without a reference."""
    cut_over = await cutover.start_from(ctx.database) if records else None
    if not old_payments.match_unnamed(records, [payment], cut_over):
        return None
    rivals = [it for it in await _other_payments(ctx, invoice.id, but=payment.id) if it.id not in named]
    matched = old_payments.match_unnamed(records, [payment, *rivals], cut_over)
    return next((OnInvoice(each, records[each]) for each, it in matched.items() if it.id == payment.id), None)
