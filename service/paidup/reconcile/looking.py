"""Questions about payments that Primer's list cannot answer."""

from collections.abc import Collection, Iterable
from datetime import timedelta

from paidup.infra.database import Database
from paidup.infra.errors import describe
from paidup.infra.limits import is_id
from paidup.infra.tasks import at_most
from paidup.invoices import mirror
from paidup.payments import store
from paidup.payments.fetching import Fetcher
from paidup.payments.payment import Payment, State
from paidup.providers.chargebee.records import Customer
from paidup.providers.errors import Unreadable
from paidup.providers.primer.records import ListedPayment
from paidup.reconcile.gaps import Request
from paidup.reconcile.lists import Lists
from paidup.reconcile.placing import Placer

_PRIMER_READS_AT_ONCE = 8
# Twice the lag of Chargebee's lists. What a payment this old names is listed, if it exists.
_LISTED_WITHIN = timedelta(minutes=10)


class Looking:
    def __init__(
        self, database: Database, fetcher: Fetcher, placer: Placer, lists: Lists, errors: list[str]
    ) -> None:
        self._database = database
        self._fetcher = fetcher
        self._placer = placer
        self._lists = lists
        self._errors = errors

    async def by_ids(self, payment_ids: Collection[str]) -> list[Payment]:
        """One that cannot be read is noted, and the rest go on."""

        async def look(payment_id: str) -> Payment | None:
            try:
                return await self._fetcher.look(payment_id) if is_id(payment_id) else None
            except Unreadable as error:
                self._errors.append(f"payment {payment_id}: {describe(error)}")
                return None

        return [found for found in await at_most(_PRIMER_READS_AT_ONCE, look, payment_ids) if found]

    async def with_unknown_refunds(self, rows: list[ListedPayment]) -> list[ListedPayment]:
        paid = {row.id: row for row in rows if self._fetcher.from_list(row).paid_at}
        found = []
        for seen in await self.by_ids(paid):
            held = await store.get(self._database, seen.id) if seen.refunds else None
            if seen.on_top_of(held).refunds != (held.refunds if held else ()):
                found.append(paid[seen.id])
        return found

    async def orders_with_unposted_returns(self, request: Request) -> set[str]:
        """paidup has heard of a refund or a dispute, and has not acted: it is read-only, or behind.

        No list shows these, and the payment can be older than the window.
        """
        unposted = await store.with_uncounted_returns(self._database, request.user_id)
        named = await store.named_by_return_events(self._database, request.since, request.user_id)
        for seen in await self.by_ids(named):
            held = await store.get(self._database, seen.id)
            payment = seen.on_top_of(held)
            if payment != held and request.user_id in (None, payment.user_id):
                unposted.append(payment)
        return {(await self._placer.placed(it)).order_id for it in unposted if is_id(it.order_id)}

    async def foreign_among(self, without_invoice: Iterable[Payment]) -> set[str]:
        """Those whose customer is not ours either. One that lists cannot settle is left to be confirmed."""
        seen = await self.by_ids(
            [
                payment.id
                for payment in without_invoice
                if payment.paid_at and payment.state is State.RECEIVED
                if self._fetcher.age_of(payment) > _LISTED_WITHIN
                if payment.order_id not in self._lists.unanswered
            ]
        )
        named = {payment.user_id for payment in seen if is_id(payment.user_id)}
        ours = await mirror.known_users(self._database, named) if named else set()
        ours |= {customer.id for customer in await self._lists.by_ids(Customer, named - ours)}
        ours |= named & self._lists.unanswered
        return {payment.id for payment in seen if payment.user_id not in ours}
