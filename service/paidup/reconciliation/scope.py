"""Reads from both providers everything that one repair is about. It changes nothing."""

from collections.abc import Awaitable, Callable, Collection
from dataclasses import dataclass, field

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.findings import repository as findings
from paidup.findings.kinds import SUBJECTS
from paidup.findings.repository import Finding
from paidup.infra.database import Sql
from paidup.infra.limits import is_checkout_id, is_id
from paidup.invoices import mirror
from paidup.orders import repository as orders
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments.model import Payment
from paidup.providers.chargebee.records import CreditNote, Customer, Invoice, R, Resource, Subscription
from paidup.providers.errors import Unreadable
from paidup.reconciliation import sources


@dataclass
class Scope:
    user_id: str
    payments: dict[str, Payment] = field(default_factory=dict)
    invoices: dict[str, Invoice] = field(default_factory=dict)
    subscriptions: dict[str, Subscription] = field(default_factory=dict)
    # Credit notes and catalog entries.
    others: list[Resource] = field(default_factory=list)
    # The resources that came from a list, and so may be minutes old.
    listed: set[Resource] = field(default_factory=set)
    # What could not be read. The rest is repaired all the same.
    problems: list[str] = field(default_factory=list)
    # Whether its repair also grants what was paid for a price that stated no credits.
    reprices: bool = False
    # Whether its plan also refreshes the `unpriced_item` findings.
    refreshes_unpriced: bool = True

    @property
    def repriced_ids(self) -> Collection[str]:
        return self.invoices.keys() if self.reprices else ()

    @property
    def paid_price_ids(self) -> set[str]:
        lines = (line for it in self.invoices.values() if it.is_paid for line in it.line_items)
        return {line.entity_id for line in lines if line.entity_id}

    def resources(self) -> list[Resource]:
        return [*self.subscriptions.values(), *self.invoices.values(), *self.others]

    async def unresolved_findings(self, sql: Sql) -> list[tuple[Finding, bool]]:
        """Return the open and dismissed findings about the scope, each with whether it is dismissed."""
        ids: dict[str, Collection[str]] = {
            "payment": self.payments,
            "invoice": self.invoices,
            "subscription": self.subscriptions,
            "item_price": self.paid_price_ids,
        }
        unresolved = await findings.unresolved(sql, set().union(*ids.values()))
        return [entry for entry in unresolved if entry[0].subject in ids.get(SUBJECTS[entry[0].kind], ())]


async def read(ctx: Context, kind: str, any_id: str) -> Scope | None:
    """Read the scope of an id of this kind, or return None if there is no such thing."""
    readers: dict[str, Callable[[Context, str], Awaitable[Scope | None]]] = {
        "user": of_user,
        "payment": of_payment,
        "invoice": of_invoice,
        "subscription": of_subscription,
        "checkout": of_checkout,
    }
    return await readers[kind](ctx, any_id)


async def of_user(ctx: Context, user_id: str) -> Scope | None:
    scope = Scope(user_id)
    where = {"customer_id": [user_id]}
    await _add_all(
        ctx, scope, Invoice, scope.invoices, where, await mirror.of_user(ctx.database, Invoice, user_id)
    )
    subscriptions = await mirror.of_user(ctx.database, Subscription, user_id)
    await _add_all(ctx, scope, Subscription, scope.subscriptions, where, subscriptions)
    for payer in (user_id, *await customer_repository.former_ids(ctx.database, user_id)):
        listed = await ctx.primer.payment_ids(customer_id=payer)
        await _add_payments(ctx, scope, [*listed, *await payments.ids_of_user(ctx.database, payer)])
    await _add_linked(ctx, scope)
    is_empty = not (scope.payments or scope.resources() or scope.problems)
    return None if is_empty and await ctx.chargebee.retrieve(Customer, user_id) is None else scope


async def of_payment(ctx: Context, payment_id: str) -> Scope | None:
    scope = Scope("")
    await _add_payments(ctx, scope, [payment_id])
    if payment := scope.payments.get(payment_id):
        scope.user_id = payment.user_id
        await _add_linked(ctx, scope, find_payments=False)
    return scope if scope.payments or scope.problems else None


async def of_invoice(ctx: Context, invoice_id: str) -> Scope | None:
    invoice = await _retrieve(ctx, Invoice, invoice_id)
    if invoice is None:
        return None
    scope = Scope(invoice.customer_id, invoices={invoice.id: invoice})
    await _add_payments_of(ctx, scope, invoice.id)
    await _add_linked(ctx, scope, find_payments=False)
    return scope


async def of_subscription(ctx: Context, subscription_id: str) -> Scope | None:
    subscription = await _retrieve(ctx, Subscription, subscription_id)
    if subscription is None:
        return None
    scope = Scope(subscription.customer_id, subscriptions={subscription.id: subscription})
    known = await mirror.of_user(ctx.database, Invoice, scope.user_id)
    invoices = [invoice for invoice in known if subscription.id in invoice.plan_subscription_ids]
    await _add_all(ctx, scope, Invoice, scope.invoices, {"subscription_id": [subscription.id]}, invoices)
    for invoice_id in list(scope.invoices):
        await _add_payments_of(ctx, scope, invoice_id)
    await _add_linked(ctx, scope, find_payments=False)
    return scope


async def of_checkout(ctx: Context, checkout_id: str) -> Scope | None:
    if not is_checkout_id(checkout_id):
        return None
    checkout = await orders.get(ctx.database, checkout_id)
    scope = Scope(checkout.user_id if checkout else "")
    stored = await payments.of_checkout(ctx.database, scope.user_id, checkout_id)
    await _add_payments(ctx, scope, [payment.id for payment in stored])
    await _add_payments_of(ctx, scope, checkout_id)
    scope.user_id = scope.user_id or next((payment.user_id for payment in scope.payments.values()), "")
    if checkout and checkout.invoice_id and (invoice := await _retrieve(ctx, Invoice, checkout.invoice_id)):
        scope.invoices[invoice.id] = invoice
    await _add_linked(ctx, scope)
    return scope if checkout or scope.payments or scope.problems else None


async def of_order(ctx: Context, order_id: str, payment_ids: list[str]) -> Scope:
    """Read an order by id, with its payments and, if it is an invoice, its credit notes."""
    scope = Scope("")
    await _add_payments(ctx, scope, payment_ids)
    invoice = None
    if is_id(order_id):
        await _add_payments_of(ctx, scope, order_id)
        scope.payments = {key: it for key, it in scope.payments.items() if it.order_id == order_id}
        invoice = None if is_checkout_id(order_id) else await _retrieve(ctx, Invoice, order_id)
    if invoice is None or invoice.id != order_id:
        scope.user_id = next((payment.user_id for payment in scope.payments.values()), "")
        return scope
    scope.user_id, scope.invoices[order_id] = invoice.customer_id, invoice
    for link in invoice.issued_credit_notes + invoice.adjustment_credit_notes:
        if note := await _retrieve(ctx, CreditNote, link.cn_id):
            scope.others.append(note)
    await _add_linked(ctx, scope, find_payments=False)
    return scope


async def of_resource(ctx: Context, kind: type[Resource], resource_id: str) -> Scope:
    """Read one subscription or catalog entry, without what it links to."""
    resource = await _retrieve(ctx, kind, resource_id)
    if isinstance(resource, Subscription):
        return Scope(resource.customer_id, subscriptions={resource.id: resource})
    return Scope("", others=[resource] if resource else [])


async def _add_all(
    ctx: Context,
    scope: Scope,
    kind: type[R],
    found: dict[str, R],
    where: dict[str, list[str]],
    known: list[R],
) -> None:
    """Add the listed resources. Lists lag, so one that is missing or may soon change is retrieved by id."""
    to_retrieve = {resource.id for resource in known if not resource.deleted}
    async for page in ctx.chargebee.listed(kind, where, include_deleted=True):
        for row in page:
            if isinstance(row, Unreadable):
                scope.problems.append(str(row))
            elif row.deleted or getattr(row, "status", "") in ("paid", "voided", "active", "cancelled"):
                found[row.id] = row
                scope.listed.add(row)
            else:
                to_retrieve.add(row.id)
    for resource_id in sorted(to_retrieve - found.keys()):
        if resource := await _retrieve(ctx, kind, resource_id):
            found[resource_id] = resource


async def _add_payments_of(ctx: Context, scope: Scope, invoice_id: str) -> None:
    for order_id in await sources.orders_for(ctx, invoice_id, scope.invoices.get(invoice_id)):
        known = [payment.id for payment in await payments.of_order(ctx.database, order_id)]
        await _add_payments(ctx, scope, [*known, *await ctx.primer.payment_ids(order_id=order_id)])


async def _add_payments(ctx: Context, scope: Scope, payment_ids: list[str]) -> None:
    for payment_id in sorted(set(payment_ids) - scope.payments.keys()):
        try:
            if seen := await payment_facts.look(ctx, payment_id):
                # An operator may have attached it to another invoice than the one that Primer names.
                stored = await payments.get(ctx.database, payment_id)
                scope.payments[payment_id] = await sources.with_invoice(ctx, seen.on_top_of(stored))
        except Unreadable as error:
            scope.problems.append(f"payment {payment_id}: {error}")


async def _add_linked(ctx: Context, scope: Scope, *, find_payments: bool = True) -> None:
    """Add the other end of each link: a payment's invoice, an invoice's subscription and payments."""
    for payment in list(scope.payments.values()):
        if payment.order_id not in scope.invoices and (
            invoice := await payment_facts.invoice_of(ctx, payment)
        ):
            scope.user_id = scope.user_id or invoice.customer_id
            scope.invoices[invoice.id] = invoice
    for invoice in list(scope.invoices.values()):
        # By order too, since a payment with a wrong or missing customer is not listed under the user.
        if find_payments and invoice.is_payable and invoice.customer_id == scope.user_id:
            await _add_payments_of(ctx, scope, invoice.id)
        for subscription_id in set(invoice.plan_subscription_ids) - scope.subscriptions.keys():
            if subscription := await _retrieve(ctx, Subscription, subscription_id):
                scope.subscriptions[subscription_id] = subscription


async def _retrieve(ctx: Context, kind: type[R], resource_id: str) -> R | None:
    """Retrieve the resource. If Chargebee no longer has it, return the mirror's copy as deleted."""
    if resource := await ctx.chargebee.retrieve(kind, resource_id):
        return resource
    gone = await mirror.get(ctx.database, kind, resource_id)
    return gone.as_deleted() if gone else None
