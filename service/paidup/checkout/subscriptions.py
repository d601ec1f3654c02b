"""A user's subscription: whether there is one, ending it with its term, and keeping it after all."""

from collections.abc import Awaitable, Callable, Collection

import structlog

from paidup.billing.service import Billing
from paidup.checkout import lapsed, store
from paidup.checkout.errors import NotPossible, Reason
from paidup.customers import repository as customers
from paidup.entitlements.model import CreditStatus
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.clock import to_unix
from paidup.infra.database import Database, Sql
from paidup.invoices import cycles, mirror
from paidup.invoices import repository as invoice_repository
from paidup.payments import attempts
from paidup.payments import store as payments
from paidup.payments.activation import is_parked
from paidup.payments.submitting import NotFound
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Invoice, ItemPrice, Snapshots, Subscription
from paidup.providers.errors import Rejected

log = structlog.get_logger()

_ENDED = ("cancelled", "transferred")

# Whether a charge of ours for an invoice is under way.
IsBeingCharged = Callable[[Sql, str], Awaitable[bool]]


class Subscriptions:
    def __init__(
        self,
        database: Database,
        chargebee: Chargebee,
        billing: Billing,
        is_being_charged: IsBeingCharged,
        parked_after_days: int,
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._is_being_charged = is_being_charged
        self._parked_after_days = parked_after_days

    async def held_in_mirror(self, sql: Sql, user_id: str) -> set[str]:
        return {
            it.id for it in await mirror.of_user(sql, Subscription, user_id) if await self._counts(sql, it)
        }

    async def held_in_list(self, user_id: str) -> set[str]:
        """Without a backfill, the mirror lacks an old subscription until something happens to it."""
        listed = await self._chargebee.every(Subscription, {"customer_id": [user_id]})
        return {it.id for it in listed if await self._counts(self._database, it)}

    async def still_held(self, ids: Collection[str], *, lapsed_too: bool = False) -> Subscription | None:
        """Both the mirror and the list lag, and someone who has just left may be coming back."""
        for subscription_id in sorted(ids):
            subscription = await self._chargebee.retrieve(Subscription, subscription_id)
            if subscription is None or not await self._counts(self._database, subscription):
                continue
            if lapsed_too or not await self._has_lapsed(subscription):
                return subscription
        return None

    async def end_lapsed(self, ids: Collection[str]) -> Subscription | None:
        """Makes way for a plan that has been paid for. Returns a subscription that stays, if one does.

        No intent is claimed: no money moves, and a repeat reads first and asks for the same state.
        """
        for subscription_id in sorted(ids):
            subscription = await self._chargebee.retrieve(Subscription, subscription_id)
            if subscription is None or not await self._counts(self._database, subscription):
                continue
            if not await self._has_lapsed(subscription):
                return subscription
            try:
                snapshots = await self._chargebee.cancel_subscription(subscription_id, at_once=True)
            except Rejected:
                if subscription.status == "non_renewing":  # It ends without us.
                    continue
                return subscription
            await self._billing.apply(fresh=snapshots.all())
            log.info("lapsed_subscription_ended", subscription_id=subscription_id)
        return None

    async def cancel(self, user_id: str, subscription_id: str) -> None:
        with spending(Priority.CHECKOUT):
            subscription = await self._own(user_id, subscription_id)
            # In a last cycle there is nothing to tell Chargebee, but the charging has to stop.
            await cycles.note_cancel_request(self._database, subscription)
            await self._change(subscription, _is_ending, self._cancel_with_the_term, "cancelled")

    async def resume(self, user_id: str, subscription_id: str) -> None:
        with spending(Priority.CHECKOUT):
            subscription = await self._own(user_id, subscription_id)
            await self._change(subscription, _goes_on, self._remove_cancellation, "resumed")

    async def _cancel_with_the_term(self, subscription: Subscription) -> Snapshots:
        return await self._chargebee.cancel_subscription(subscription.id, at_once=False)

    async def _remove_cancellation(self, subscription: Subscription) -> Snapshots:
        """Told no count, Chargebee would begin a fixed length anew."""
        remembered = await cycles.remembered(self._database, subscription.id)
        left = subscription.remaining_billing_cycles or None
        if remembered.count:
            left = cycles.cycles_left(subscription, remembered.count)
        if left == 0 or cycles.ends_by_itself(subscription, remembered):
            raise NotPossible(
                Reason.NOT_RESUMABLE,
                "the subscription cannot be resumed: this is the last of its billing cycles",
            )
        if left is None and remembered.count is None:
            price = await self._chargebee.retrieve(ItemPrice, subscription.plan_price_id or "")
            if price and price.billing_cycles:
                raise NotPossible(
                    Reason.NOT_RESUMABLE,
                    "the subscription cannot be resumed: its remaining billing cycles are not known",
                )
        return await self._chargebee.remove_scheduled_cancellation(subscription.id, left)

    async def _change(
        self,
        subscription: Subscription,
        is_done: Callable[[Subscription], bool],
        write: Callable[[Subscription], Awaitable[Snapshots]],
        verb: str,
    ) -> None:
        """No intent is claimed: no money moves, and a repeat reads first and asks for the same state."""
        if is_done(subscription):
            return
        if subscription.status in _ENDED:
            raise NotPossible(Reason.SUBSCRIPTION_ENDED, f"the subscription cannot be {verb}: it has ended")
        try:
            snapshots = await write(subscription)
        except Rejected as rejection:
            subscription = await self._own(subscription.customer_id, subscription.id)
            if not is_done(subscription):
                why = f"it is {subscription.status}, and {rejection}"
                raise NotPossible(
                    Reason.REFUSED_BY_CHARGEBEE, f"the subscription cannot be {verb}: {why}"
                ) from None
        else:
            await self._billing.apply(fresh=snapshots.all())

    async def _own(self, user_id: str, subscription_id: str) -> Subscription:
        found = await self._chargebee.retrieve(Subscription, subscription_id)
        if found is None or found.deleted or (found.id, found.customer_id) != (subscription_id, user_id):
            raise NotFound("this user has no such subscription")
        await self._billing.apply(fresh=[found])
        return found

    async def _counts(self, sql: Sql, subscription: Subscription) -> bool:
        if subscription.deleted or subscription.status in _ENDED:
            return False
        if is_parked(subscription, self._parked_after_days):  # Abandoned, unless it has been paid for.
            return await invoice_repository.invoice_funding_subscription(sql, subscription.id) is not None
        return True

    async def _has_lapsed(self, subscription: Subscription) -> bool:
        database = self._database
        # The mirror keeps a paid invoice under the wallet that it earned for.
        wallets = {subscription.customer_id, *await customers.former_owners(database, subscription.id)}
        invoices = [it for user_id in wallets for it in await mirror.of_user(database, Invoice, user_id)]
        its_own = [it.id for it in invoices if subscription.id in it.recurring_subscription_ids]
        standing = await findings.standing(database, its_own)
        is_given_up = any(it.kind is FindingKind.DUNNING_EXHAUSTED for it, _ in standing)
        if subscription.status == "active" and not is_given_up:
            return False
        of_the_term, emptied = [], []
        for known in lapsed.invoices_of_the_term(subscription, invoices):
            invoice = await self._chargebee.retrieve(Invoice, known.id) or known.as_deleted()
            if invoice.is_payable and await self._is_being_charged(database, invoice.id):
                return False
            attempted = await payments.of_orders(database, await store.orders_for(database, invoice.id))
            if invoice.is_payable and attempts.is_being_paid(invoice, attempted):
                return False
            status = await invoice_repository.status_of(database, invoice.id)
            emptied += [invoice.id] if status and status.standing is CreditStatus.EMPTIED else []
            of_the_term.append(invoice)
        now = to_unix(self._chargebee.transport.last_answered_at)
        return lapsed.has_lapsed(subscription, of_the_term, emptied=emptied, is_given_up=is_given_up, now=now)


def _is_ending(subscription: Subscription) -> bool:
    is_last_trial = subscription.status == "in_trial" and subscription.cancelled_at is not None
    return subscription.status in ("non_renewing", *_ENDED) or is_last_trial


def _goes_on(subscription: Subscription) -> bool:
    return subscription.status in ("active", "in_trial", "future") and subscription.cancelled_at is None
