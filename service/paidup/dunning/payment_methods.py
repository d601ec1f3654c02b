"""Which saved methods a subscription may be charged to: the one that paid for it, and any saved since.

Only its customer's own count, under their present id or one that was merged into it. So a subscription
that was moved to another customer is never charged to its former owner.
"""

from collections.abc import AsyncIterator, Sequence
from dataclasses import replace
from datetime import UTC, datetime

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.dunning.declines import Bar, decline_of
from paidup.dunning.policy import RenewalFacts, without_methods
from paidup.dunning.retry_schedule import Method
from paidup.infra.clock import as_utc
from paidup.invoices import mirror
from paidup.invoices.billing_reason import BillingReason
from paidup.payments import repository as payments
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.primer import records
from paidup.providers.primer.records import SETTLED, PaymentDetails, PaymentInstrument
from paidup.wallet import repository as wallets

# How many of a subscription's payments are looked through, newest first.
MAX_PAYMENTS = 12
_LONG_AGO = datetime.fromtimestamp(0, UTC)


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
    user_ids = [user_id, *await customer_repository.former_ids(ctx.database, user_id)]
    saved: list[PaymentInstrument] = []
    owners: dict[str, str] = {}
    for owner_id in user_ids:
        for instrument in await ctx.primer.saved_methods(owner_id, deleted_too=True):
            saved.append(instrument)
            owners[instrument.token] = owner_id
    if all(it.deleted for it in saved):
        return []
    methods = await _allowed_methods(ctx, saved, user_ids, subscription_id, had_a_trial=had_a_trial)
    # A merged id can be used again, and what is saved under it then is not the survivor's.
    merged_at = await wallets.last_emptied(ctx.database, user_ids[1:])
    return [
        replace(method, owner_id=owners[method.token])
        for method in methods
        if method.used_at or method.saved_at <= merged_at.get(owners[method.token], method.saved_at)
    ]


async def _allowed_methods(
    ctx: Context,
    saved: Sequence[PaymentInstrument],
    user_ids: Sequence[str],
    subscription_id: str,
    *,
    had_a_trial: bool,
) -> list[Method]:
    # The mirror keeps a paid invoice under the wallet that it earned for.
    wallets = {*user_ids, *await customer_repository.former_owners(ctx.database, subscription_id)}
    invoices = [
        it
        for user_id in sorted(wallets)
        for it in await mirror.of_user(ctx.database, Invoice, user_id)
        if subscription_id in it.recurring_subscription_ids
    ]
    async for payment_id, is_own in _payments_for(ctx, user_ids, invoices):
        payment = await ctx.primer.details(payment_id)
        if payment and (methods := _used_and_newer(payment, saved, is_own=is_own)) is not None:
            return methods
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    had_a_trial = had_a_trial or bool(subscription and subscription.trial_end)
    if not had_a_trial or any(it.is_paid and it.successful_payments for it in invoices):
        return []
    # A trial begins with a saved card and no payment.
    usable = sorted((it for it in saved if not it.deleted), key=lambda it: (it.default, _saved_at(it)))
    return [_method_of(it) for it in reversed(usable)]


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
        earlier.sort(key=lambda row: row.created_at or _LONG_AGO, reverse=True)
        for row in earlier[:MAX_PAYMENTS]:
            yield row.id, True


def _used_and_newer(
    payment: PaymentDetails, saved: Sequence[PaymentInstrument], *, is_own: bool
) -> list[Method] | None:
    """Return the payment's method and those saved since, or None if it used no saved method.

    A former owner's methods are not among `saved`.
    """
    used = payment.payment_method
    if used is None:
        return None
    # A first payment can show a token for a single use, while its card was saved under another.
    same = [it for it in saved if it.token == used.payment_method_token]
    same = same or [it for it in saved if used.analytics_id and it.analytics_id == used.analytics_id]
    if is_own and not same and not used.is_vaulted:
        return None
    paid_with = max(same, key=lambda it: (not it.deleted, _saved_at(it)), default=None)
    since = _saved_at(paid_with) if paid_with else payment.created_at
    newer = [it for it in saved if since and _saved_at(it) > since and not it.deleted]
    newer.sort(key=_saved_at, reverse=True)
    return [
        *(_method_of(it) for it in newer if it.default),
        *(
            [replace(_method_of(paid_with), used_at=payment.created_at)]
            if paid_with and not paid_with.deleted
            else []
        ),
        *(_method_of(it) for it in newer if not it.default),
    ]


def _method_of(instrument: PaymentInstrument) -> Method:
    return Method(instrument.token, instrument.analytics_id or instrument.token, _saved_at(instrument))


def _saved_at(instrument: PaymentInstrument) -> datetime:
    return as_utc(instrument.created_at) if instrument.created_at else _LONG_AGO
