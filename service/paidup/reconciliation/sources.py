"""Reads the providers' lists for a reconciliation, and looks up what those lists leave out."""

import sys
from collections.abc import AsyncIterator, Collection, Iterable, Sequence
from dataclasses import replace
from datetime import datetime, timedelta

from msgspec import structs

from paidup.context import Context
from paidup.customers import service as customers
from paidup.infra.clock import to_unix
from paidup.infra.errors import describe
from paidup.infra.limits import is_checkout_id, is_id
from paidup.infra.tasks import at_most
from paidup.invoices import cursor, mirror
from paidup.orders import repository as orders
from paidup.payments import facts as payment_facts
from paidup.payments import repository as payments
from paidup.payments.model import Payment, State
from paidup.providers.chargebee.client import END_OF_TIME, IDS_IN_A_FILTER, MAX_ID_LENGTH, Chargebee
from paidup.providers.chargebee.records import CatalogEntry, Customer, Document, Invoice, R, Resource
from paidup.providers.errors import Rejected, Unreadable
from paidup.providers.primer.client import Primer
from paidup.providers.primer.records import ListedPayment, read_listed
from paidup.providers.wire import name_of
from paidup.reconciliation.model import Request

_PRIMER_READS_AT_ONCE = 8
# Twice the lag of Chargebee's lists. The order and customer of an older payment are listed if they exist.
_LISTED_WITHIN = timedelta(minutes=10)


class Lists:
    """The providers' lists for one request. An unreadable row is added to `errors` and skipped."""

    def __init__(self, chargebee: Chargebee, primer: Primer, request: Request, errors: list[str]) -> None:
        self._chargebee = chargebee
        self._primer = primer
        self._request = request
        self._errors = errors
        # The ids in requests that Chargebee rejected. They may exist, although they were not listed.
        self.unanswered: set[str] = set()
        self.of_user = {"customer_id": [request.user_id]} if request.user_id else {}

    def payments(self) -> AsyncIterator[list[ListedPayment]]:
        request = self._request
        return self._payments(None, request.user_id, request.since, request.until)

    def payments_before(self, moment: datetime) -> AsyncIterator[list[ListedPayment]]:
        return self._payments(None, self._request.user_id, None, moment)

    async def payments_of_order(self, order_id: str) -> list[ListedPayment]:
        pages = self._payments(order_id, None, None, None)
        return [row async for page in pages for row in page if row.order_id == order_id]

    async def in_window(self, kind: type[R]) -> AsyncIterator[list[R]]:
        """Yield what was created in the window, then what is older and changed in it.

        A single filter on `updated_at` would hide the rows that have none.
        """
        since, until = self._request.since, to_unix(self._request.until)
        windows = [{kind.ORDER: (to_unix(since) if since else 0, until)}]
        if since:
            windows.append({kind.ORDER: (0, to_unix(since) - 1), "updated_at": (to_unix(since), until)})
        for between in [{}] if issubclass(kind, CatalogEntry) else windows:
            async for page in self._chargebee.listed(
                kind, self.of_user, between=between, include_deleted=True
            ):
                yield self._readable(page)

    async def by_ids(self, kind: type[R], ids: Collection[str]) -> list[R]:
        """List these resources. The caller has to retrieve any that lag or an unusual id leaves out."""
        wanted = sorted(each for each in ids if is_id(each) and len(each) <= MAX_ID_LENGTH)
        found = []
        for at in range(0, len(wanted), IDS_IN_A_FILTER):
            where = {"id": wanted[at : at + IDS_IN_A_FILTER]}
            try:
                async for page in self._chargebee.listed(kind, where, include_deleted=True):
                    found += self._readable(page)
            except Rejected:
                self.unanswered.update(where["id"])
        return found

    async def _payments(
        self, order_id: str | None, user_id: str | None, since: datetime | None, until: datetime | None
    ) -> AsyncIterator[list[ListedPayment]]:
        async for page in self._primer.search(
            order_id=order_id, customer_id=user_id, from_date=since, to_date=until
        ):
            rows = []
            for raw in page.rows:
                try:
                    row = read_listed(raw)
                except Unreadable as error:
                    self._errors.append(f"payment {name_of(raw)}: {describe(error)}")
                else:  # Interned, because a whole window of them is held in memory.
                    rows.append(
                        structs.replace(
                            row, status=sys.intern(row.status), currency_code=sys.intern(row.currency_code)
                        )
                    )
            yield rows

    def _readable(self, page: list[R | Unreadable]) -> list[R]:
        self._errors += [describe(row) for row in page if isinstance(row, Unreadable)]
        return [row for row in page if not isinstance(row, Unreadable)]


class PrimerLookup:
    """Retrieves payments by id, for what Primer's list does not show: customers and refunds."""

    def __init__(self, ctx: Context, lists: Lists, errors: list[str]) -> None:
        self._ctx = ctx
        self._lists = lists
        self._errors = errors

    async def by_ids(self, payment_ids: Collection[str]) -> list[Payment]:
        """Retrieve the payments. An unreadable one is added to `errors` and skipped."""

        async def look(payment_id: str) -> Payment | None:
            try:
                return await payment_facts.look(self._ctx, payment_id) if is_id(payment_id) else None
            except Unreadable as error:
                self._errors.append(f"payment {payment_id}: {describe(error)}")
                return None

        return [found for found in await at_most(_PRIMER_READS_AT_ONCE, look, payment_ids) if found]

    async def with_unknown_refunds(self, rows: list[ListedPayment]) -> list[ListedPayment]:
        paid = {row.id: row for row in rows if payment_facts.from_list(self._ctx, row).paid_at}
        found = []
        for seen in await self.by_ids(paid):
            stored = await payments.get(self._ctx.database, seen.id) if seen.refunds else None
            if seen.on_top_of(stored).refunds != (stored.refunds if stored else ()):
                found.append(paid[seen.id])
        return found

    async def orders_with_unposted_reversals(self, request: Request) -> set[str]:
        """Return the orders with a refund or dispute that paidup has heard of but not yet posted.

        That happens when it is read-only or behind. No list shows these, and they can predate the window.
        """
        unposted = await payments.with_uncounted_returns(self._ctx.database, request.user_id)
        named = await payments.named_by_return_events(self._ctx.database, request.since, request.user_id)
        for seen in await self.by_ids(named):
            stored = await payments.get(self._ctx.database, seen.id)
            payment = seen.on_top_of(stored)
            if payment != stored and request.user_id in (None, payment.user_id):
                unposted.append(payment)
        return {(await with_invoice(self._ctx, it)).order_id for it in unposted if is_id(it.order_id)}

    async def foreign_among(self, without_invoice: Iterable[Payment]) -> set[str]:
        """Return the payments whose customer is not ours either. Any in doubt is left out."""
        seen = await self.by_ids(
            [
                payment.id
                for payment in without_invoice
                if payment.paid_at and payment.state is State.RECEIVED
                if payment_facts.age_of(self._ctx, payment) > _LISTED_WITHIN
                if payment.order_id not in self._lists.unanswered
            ]
        )
        named = {payment.user_id for payment in seen if is_id(payment.user_id)}
        ours = await mirror.known_users(self._ctx.database, named) if named else set()
        ours |= {customer.id for customer in await self._lists.by_ids(Customer, named - ours)}
        ours |= named & self._lists.unanswered
        return {payment.id for payment in seen if payment.user_id not in ours}


def checkout_id_of(invoice: Invoice) -> str | None:
    """Return the checkout that the invoice names. Unlike our tables, this survives a restored backup."""
    marks = (invoice.po_number, invoice.subscription_id if invoice.first_invoice else None)
    return next(filter(is_checkout_id, marks), None)


async def with_invoice(ctx: Context, payment: Payment) -> Payment:
    """Return a paid checkout's payment with its invoice as the order. Primer names only the checkout."""
    if not (payment.paid_at and is_checkout_id(payment.order_id)) or payment.state is State.FOREIGN:
        return payment
    checkout = await orders.get(ctx.database, payment.order_id)
    invoice_id = (checkout and checkout.invoice_id) or await _recorded_on(ctx, payment)
    return replace(payment, order_id=invoice_id, checkout_id=payment.order_id) if invoice_id else payment


async def orders_for(ctx: Context, invoice_id: str, invoice: Invoice | None) -> list[str]:
    """Return the order ids that a payment for this invoice can have at Primer."""
    known = await orders.orders_for(ctx.database, invoice_id)
    marked = checkout_id_of(invoice) if invoice else None
    return [*known, marked] if marked and marked not in known else known


async def newer_than_mirror(ctx: Context, resources: Sequence[R]) -> list[R]:
    """Return the resources that the mirror lacks, apart from those that ended before paidup began."""
    # A catalog entry that the mirror lacks does not count, as it is fetched when needed.
    if resources and isinstance(resources[0], CatalogEntry):
        return await mirror.news_among(ctx.database, resources, END_OF_TIME)
    began = await cursor.read_from(ctx.database) or ctx.settings.start_from or ctx.clock.now()
    return await mirror.news_among(ctx.database, resources, to_unix(began))


async def stale_among(ctx: Context, resources: Sequence[Resource]) -> list[Resource]:
    """Return the resources that are newer than the mirror's copy in a field that paidup uses."""
    stale = []
    for resource in resources:
        # A customer's deletion is one event, which does not name their documents.
        if isinstance(resource, Document) and await customers.went_with_its_customer(ctx.database, resource):
            continue
        if await newer_than_mirror(ctx, [resource]):
            stored = await mirror.get(ctx.database, type(resource), resource.id)
            stamps = {"resource_version": resource.resource_version, "updated_at": resource.updated_at}
            if stored is None or structs.replace(stored, **stamps) != resource:
                stale.append(resource)
    return stale


async def _recorded_on(ctx: Context, payment: Payment) -> str | None:
    """Find the payment's invoice in Chargebee, as a restored backup can predate the fulfilment."""
    records = await payment_facts.records_of(ctx, payment.id)
    invoice_ids = {link.invoice_id for record in records for link in record.linked_invoices}
    return invoice_ids.pop() if len(invoice_ids) == 1 else None
