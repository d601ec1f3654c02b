"""Which saved methods a subscription may be charged to: the chosen default, the one that paid for it, and
any saved since.

Only its customer's own count, under their present id or one that was merged into it. So a subscription
that was moved to another customer is never charged to its former owner.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.dunning.policy import RenewalFacts, without_methods
from paidup.dunning.retry_schedule import Method
from paidup.invoices import mirror
from paidup.invoices.billing_reason import BillingReason
from paidup.orders import repository as order_repository
from paidup.payments import payment_methods
from paidup.payments import repository as payments
from paidup.payments.declines import Bar, decline_of
from paidup.payments.payment_methods import LONG_AGO, SavedMethod
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.primer import records
from paidup.providers.primer.records import SETTLED, PaymentDetails

# How many of a subscription's payments are looked through, newest first.
MAX_PAYMENTS = 12


async def for_renewal(ctx: Context, facts: RenewalFacts) -> list[Method]:
    """Return the methods to try for the invoice, or none if the decision does not depend on them."""
    if without_methods(facts):
        return []
    ends_a_trial = facts.billing_reason is BillingReason.TRIAL_END
    methods = await of_subscription(
        ctx, facts.invoice.customer_id, facts.subscription_id, had_a_trial=ends_a_trial
    )
    barred = await _cards_barred_in_checkouts(ctx, facts) if methods else set()
    return [method for method in methods if method.card not in barred]


async def _cards_barred_in_checkouts(ctx: Context, facts: RenewalFacts) -> set[str | None]:
    failed = sorted((it for it in facts.other_payments if it.has_failed), key=lambda it: it.primer_created_at)
    declined = [await ctx.primer.details(payment.id) for payment in failed[-MAX_PAYMENTS:]]
    return {
        it.payment_method.analytics_id
        for it in declined
        if it and it.payment_method and decline_of(it).bars is Bar.CARD
    }


async def of_subscription(
    ctx: Context, user_id: str, subscription_id: str, *, had_a_trial: bool = False
) -> list[Method]:
    """Return the subscription's methods, the preferred first."""
    vault = await payment_methods.vault_of(ctx, user_id)
    if all(it.instrument.deleted for it in vault):
        return []
    allowed = await _allowed_methods(ctx, vault, user_id, subscription_id, had_a_trial=had_a_trial)
    theirs = {it.token for it in vault if it.is_theirs}
    methods = {it.token: it for it in allowed if it.used_at or it.token in theirs}
    chosen = [
        replace(methods.pop(it.token, _method_of(it)), chosen_at=it.chosen_at) for it in vault if it.chosen_at
    ]
    return [*chosen, *methods.values()]


async def _allowed_methods(
    ctx: Context, vault: Sequence[SavedMethod], user_id: str, subscription_id: str, *, had_a_trial: bool
) -> list[Method]:
    user_ids = [user_id, *await customer_repository.former_ids(ctx.database, user_id)]
    invoices = await mirror.invoices_of_subscription(ctx.database, subscription_id, user_ids)
    async for payment_id, is_own in _payments_for(ctx, user_ids, invoices):
        payment = await ctx.primer.details(payment_id)
        if payment and (methods := _used_and_newer(payment, vault, is_own=is_own)) is not None:
            return methods
    cards = sorted(payment_methods.cards_in(vault), key=lambda it: not it.instrument.default)
    if not await _has_been_free(ctx, subscription_id, invoices, had_a_trial=had_a_trial):
        # It is paid some other way, so a card that was saved for something else is not for it.
        added = await payment_methods.added_ids(ctx.database, vault)
        cards = [it for it in cards if it.id in added]
    return [_method_of(it) for it in cards]


async def _has_been_free(
    ctx: Context, subscription_id: str, invoices: Sequence[Invoice], *, had_a_trial: bool
) -> bool:
    """Whether it began as a trial, a free plan or a full coupon, and nothing has been paid for it since."""
    if any(it.is_paid and it.successful_payments for it in invoices):
        return False
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    if had_a_trial or (subscription and subscription.trial_end):
        return True
    # A site can be set to raise no invoice for nothing.
    checkout = await order_repository.get(ctx.database, subscription_id)
    return (checkout is not None and not checkout.amount) or any(
        it.is_paid and not it.total for it in invoices
    )


async def _payments_for(
    ctx: Context, user_ids: Sequence[str], invoices: Sequence[Invoice]
) -> AsyncIterator[tuple[str, bool]]:
    """Yield each payment id, and whether the present owner made it. Voided invoices count too."""
    known = await payments.of_orders(ctx.database, {it.id for it in invoices if not it.is_payable})
    recorded = [it for it in known if it.is_recorded]
    recorded.sort(key=lambda payment: payment.primer_created_at, reverse=True)
    for payment in [it for it in recorded if not it.has_failed][:MAX_PAYMENTS]:
        yield payment.id, payment.user_id in user_ids
    # Payments from before the cut-over are known only to Primer.
    if unexplained := {it.id for it in invoices if it.is_paid} - {it.order_id for it in recorded}:
        rows = [
            records.read_listed(row)
            for user_id in user_ids
            async for page in ctx.primer.search(customer_id=user_id)
            for row in page.rows
        ]
        earlier = [row for row in rows if row.order_id in unexplained and row.status == SETTLED]
        earlier.sort(key=lambda row: row.created_at or LONG_AGO, reverse=True)
        for row in earlier[:MAX_PAYMENTS]:
            yield row.id, True


def _used_and_newer(
    payment: PaymentDetails, vault: Sequence[SavedMethod], *, is_own: bool
) -> list[Method] | None:
    """Return the payment's method and those saved since, or None if it used no saved method.

    A former owner's methods are not in `vault`.
    """
    same = payment_methods.used_by(payment, vault)
    if payment.payment_method is None or (is_own and not same and not payment.payment_method.is_vaulted):
        return None
    paid_with = max(same, key=lambda it: (not it.instrument.deleted, it.saved_at), default=None)
    since = paid_with.saved_at if paid_with else payment.created_at
    newer = [it for it in vault if since and it.saved_at > since and not it.instrument.deleted]
    newer.sort(key=lambda it: it.saved_at, reverse=True)
    return [
        *(_method_of(it) for it in newer if it.instrument.default),
        *(
            [replace(_method_of(paid_with), used_at=payment.created_at)]
            if paid_with and not paid_with.instrument.deleted
            else []
        ),
        *(_method_of(it) for it in newer if not it.instrument.default),
    ]


def _method_of(saved: SavedMethod) -> Method:
    return Method(saved.token, saved.card, saved.saved_at, owner_id=saved.owner_id)
