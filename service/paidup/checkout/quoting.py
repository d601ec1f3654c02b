"""What an order costs. The price comes from Chargebee, never from the caller."""

from collections.abc import Collection
from dataclasses import dataclass

from paidup.billing import backfill
from paidup.checkout.catalog import Catalog
from paidup.checkout.errors import BadOrder, NotPossible, Reason
from paidup.checkout.estimates import Estimates
from paidup.checkout.store import Kind
from paidup.checkout.subscriptions import Subscriptions
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.database import Database
from paidup.infra.limits import MAX_CREDITS
from paidup.invoices import mirror
from paidup.invoices.billing_reason import BillingReason, billing_reason, repeats_a_paid_term
from paidup.payments.submitting import NotFound
from paidup.providers import currencies
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.errors import Rejected


@dataclass(frozen=True)
class Quote:
    kind: Kind
    amount: int
    currency: str
    saves_the_card: bool
    invoice: Invoice | None = None
    aligns_later: bool = False


class Quoter:
    def __init__(
        self,
        database: Database,
        chargebee: Chargebee,
        catalog: Catalog,
        estimates: Estimates,
        subscriptions: Subscriptions,
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._catalog = catalog
        self._estimates = estimates
        self._subscriptions = subscriptions

    async def for_price(self, user_id: str, price_id: str, quantity: int) -> Quote:
        product = await self._catalog.product(price_id)
        if product.credits * quantity > MAX_CREDITS:
            raise BadOrder(f"quantity would give more than {MAX_CREDITS} credits")
        try:
            price = await self._estimates.price(user_id, product, quantity)
        except Rejected as rejection:
            raise NotPossible(
                Reason.REFUSED_BY_CHARGEBEE, f"this user cannot buy item price {price_id}: {rejection}"
            ) from None
        if product.is_plan:
            await self._check_not_subscribed(user_id)
        estimate = price.estimate
        if estimate is None or estimate.amount_due <= 0:
            raise NotPossible(
                Reason.NOTHING_TO_PAY,
                "there is nothing to pay: credit or a discount in Chargebee covers the price",
            )
        kind = Kind.PLAN if product.is_plan else Kind.TOP_UP
        return Quote(
            kind,
            estimate.amount_due,
            estimate.currency_code,
            product.is_plan,
            aligns_later=price.aligns_later,
        )

    async def for_invoice(self, user_id: str, invoice_id: str) -> Quote:
        invoice = await self._chargebee.retrieve(Invoice, invoice_id)
        if invoice is None or invoice.deleted or (invoice.id, invoice.customer_id) != (invoice_id, user_id):
            raise NotFound("this user has no such invoice")
        if not invoice.is_payable or not invoice.amount_due:
            raise NotPossible(
                Reason.NOTHING_TO_PAY, f"there is nothing to pay: the invoice is {invoice.status}"
            )
        if not currencies.is_supported(invoice.currency_code):
            raise NotPossible(Reason.UNSUPPORTED_CURRENCY, f"paidup cannot record {invoice.currency_code}")
        standing = await findings.standing(self._database, [invoice.id])
        subscription_id = min(invoice.recurring_subscription_ids, default="")
        subscription = await mirror.get(self._database, Subscription, subscription_id)
        invoices = await mirror.of_user(self._database, Invoice, user_id)
        is_second = any(finding.kind is FindingKind.SECOND_FIRST_INVOICE for finding, _ in standing)
        if is_second or repeats_a_paid_term(invoice, subscription, invoices):
            raise NotPossible(
                Reason.NOTHING_TO_PAY, "there is nothing to pay: the invoice's term was paid in advance"
            )
        is_first = billing_reason(invoice, subscription, invoices) is BillingReason.SUBSCRIPTION_CREATE
        if is_first and (subscription is None or subscription.status == "future"):
            # Paying it may start a parked one, and that would not end one that has lapsed.
            await self._check_not_subscribed(user_id, but=invoice.plan_subscription_ids, lapsed_too=True)
        renews = bool(invoice.recurring_subscription_ids)
        return Quote(Kind.INVOICE, invoice.amount_due, invoice.currency_code, renews, invoice)

    async def _check_not_subscribed(
        self, user_id: str, but: Collection[str] = (), *, lapsed_too: bool = False
    ) -> None:
        subscriptions = self._subscriptions
        known = await subscriptions.held_in_mirror(self._database, user_id)
        held = await subscriptions.still_held(known.difference(but), lapsed_too=lapsed_too)
        if held is None and not await backfill.is_mirror_whole(self._database):
            listed = await subscriptions.held_in_list(user_id)
            held = await subscriptions.still_held(listed.difference(but), lapsed_too=lapsed_too)
        if held:
            raise NotPossible(
                Reason.ALREADY_SUBSCRIBED,
                f"this user has a subscription already: {held.id}, which is {held.status}",
            )
