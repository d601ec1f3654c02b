"""Completes snapshots with the other records that decide what their invoices earn.

Both ends of a credit note are gathered with it, so that an invoice which is credited back and replaced
changes the balance in one step.
"""

from collections import deque
from collections.abc import Collection, Iterable
from datetime import datetime

from msgspec.structs import replace

from paidup.customers import service as customers
from paidup.customers.repository import former_owners
from paidup.infra.database import Sql
from paidup.infra.statements import together
from paidup.invoices import mirror, ownership, repository
from paidup.invoices.mirror import shows_an_earlier_term
from paidup.invoices.model import earning_lines, has_free_lines
from paidup.invoices.ownership import OwnerCheck
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import (
    CreditNote,
    Customer,
    Document,
    Invoice,
    Item,
    ItemPrice,
    R,
    Resource,
    Subscription,
    Transaction,
)
from paidup.wallet import repository as wallets

Key = tuple[str, str]


class NeedsChargebee(Exception):
    """The mirror cannot complete the snapshots of a batch that may make no request."""


class SnapshotBatch:
    """What has been gathered for one transaction. Holds no lock, and writes nothing."""

    def __init__(self, sql: Sql, chargebee: Chargebee | None, *, distrust_catalog: bool = False) -> None:
        self._sql = sql
        self._client = chargebee
        # Read ahead from the mirror by `add`, and kept until it ends or makes a request.
        self._held: dict[Key, Resource | None] = {}
        self._held_notes: dict[str, list[CreditNote]] = {}
        # Invoices that need no look for a former customer, or for old refunds.
        self._plain_ids: set[str] = set()
        # The mirror's catalog is only as recent as the poller, which may be down.
        self._distrust_catalog = distrust_catalog
        self._found: dict[Key, Resource] = {}
        self._fresh: set[Key] = set()
        # Keys that need no second read: deleted, or read since the last deletion was found.
        self._read: set[Key] = set()
        self._gone: set[Key] = set()
        # The customers who turned out to be deleted, and by when.
        self.deleted_customers: dict[str, datetime] = {}
        # For the customers that were deleted, or have lost a record to another.
        self.owner_checks: dict[str, OwnerCheck] = {}
        # Refunds that staff recorded, and the payments that they may belong to.
        self.transactions: dict[str, Transaction] = {}
        # Snapshots older than the mirror's that show how an earlier term ended.
        self.outdated: list[Subscription] = []
        self._unfollowed: deque[Resource] = deque()

    def results(self) -> list[tuple[Resource, bool]]:
        """Return each resource and whether it is fresh, in row-locking order."""
        return [(self._found[key], key in self._fresh) for key in sorted(self._found)]

    async def best(self, kind: type[R], resource_id: str) -> R | None:
        key = (kind.COLLECTION, resource_id)
        if key not in self._found and key not in self._held:
            return await mirror.get(self._sql, kind, resource_id)
        known = self._found[key] if key in self._found else self._held[key]
        return known if isinstance(known, kind) else None

    async def add(self, *, fresh: Iterable[Resource] = (), hints: Iterable[Resource] = ()) -> "SnapshotBatch":
        """Fresh snapshots were retrieved by id or answer our own write. Hints come from events or lists."""
        for resource in fresh:
            if isinstance(resource, Transaction):
                self.transactions[resource.id] = resource
            elif isinstance(resource, Document) and resource.line_items_next_offset:
                await self._retrieve(type(resource), resource.id, resource)
            else:
                self._keep_fresh(resource)
        hints = list(hints)
        for kind in (Invoice, Subscription):
            await self._read_ahead(kind, {it.id for it in hints if isinstance(it, kind)})
        for resource in hints:
            await self._add_hint(resource)
        await self._read_ahead_for([it for it in self._unfollowed if isinstance(it, Invoice)])
        await self._follow_all()
        await self._follow_customers()
        found = self._not_plain()
        await self.add_missing_refund_evidence(
            [it.id for it in found if isinstance(it, Invoice)]
            + [it.reference_invoice_id or "" for it in found if isinstance(it, CreditNote)]
        )
        self._forget_held()
        return self

    def prices_to_read_ahead(self) -> set[str]:
        """Return the prices that posting it may freeze, unless it changes the catalog itself."""
        found = self._found.values()
        return set() if any(isinstance(it, ItemPrice | Item) for it in found) else _prices_paid_in(found)

    async def add_anew(self, held: Invoice | Subscription) -> None:
        """Retrieve a mirrored record, to see whether it still exists."""
        await self._retrieve(type(held), held.id, held)
        await self._follow_all()
        await self._follow_customers()

    async def add_customer(self, user_id: str) -> None:
        """Check whether the customer was merged, although no snapshot suggests it."""
        is_deleted = (
            await customers.deleted_at(self._sql, user_id) is not None
            and await self._chargebee.retrieve(Customer, user_id) is None
        )
        await self._check_owner(user_id, is_deleted=is_deleted)
        await self._follow_customers()

    async def add_deleted_customer(self, user_id: str, deleted_at: datetime) -> None:
        self.deleted_customers.setdefault(user_id, deleted_at)
        await self._follow_customers()

    async def add_catalog_for(self, invoice: Invoice) -> None:
        for price_id in sorted(_price_ids_of(invoice)):
            price = await self._catalog_entry(ItemPrice, price_id)
            if price and price.item_id:
                await self._catalog_entry(Item, price.item_id)

    async def add_missing_refund_evidence(self, invoice_ids: Collection[str]) -> None:
        """Read the refund evidence that a posting of these invoices needs, and schema 0005 lacked."""
        for note in await repository.refunded_notes_near(self._sql, invoice_ids):
            if note.paid_out:
                await self.add_refund_evidence(note)

    async def add_refund_evidence(self, note: CreditNote) -> None:
        """Read the note's refunds, and the other payments behind its invoice. Each is read only once."""
        wanted, reached = {link.txn_id for link in note.paid_out}, [note.reference_invoice_id or ""]
        for invoice_id in reached:
            if invoice := await self.best(Invoice, invoice_id):
                wanted |= {link.txn_id for link in invoice.successful_payments}
                applied = [await self.best(CreditNote, link.cn_id) for link in invoice.applied_credits]
                reached += {it.reference_invoice_id or "" for it in applied if it} - set(reached)
        tenders = await repository.tenders_of(self._sql, reached)
        if any(note.id in tender.own_note_ids for tender in tenders):
            return
        wanted -= {*self.transactions, *(tender.transaction_id for tender in tenders)}
        for transaction_id in sorted(
            wanted - (await repository.known_transactions(self._sql, wanted)).keys()
        ):
            if transaction := await self._chargebee.retrieve(Transaction, transaction_id):
                self.transactions[transaction_id] = transaction

    @property
    def _chargebee(self) -> Chargebee:
        if self._client is None:
            raise NeedsChargebee
        self._forget_held()  # A request can take long.
        return self._client

    def _forget_held(self) -> None:
        self._held, self._held_notes, self._plain_ids = {}, {}, set()

    def _not_plain(self) -> list[Resource]:
        found = self._found.values()
        return [it for it in found if not (isinstance(it, Invoice) and it.id in self._plain_ids)]

    async def _read_ahead(self, kind: type[Resource], ids: Collection[str]) -> None:
        held = {it.id: it for it in await mirror.get_each(self._sql, kind, ids)}
        self._held |= {(kind.COLLECTION, key): held.get(key) for key in ids}

    async def _read_ahead_for(self, invoices: list[Invoice]) -> None:
        """Read at once what following each of these invoices will ask the mirror for."""
        if not invoices:
            return
        self._held_notes = {invoice.id: [] for invoice in invoices}
        notes, catalog, self._plain_ids = await together(
            self._sql,
            mirror.reading_notes(list(self._held_notes)),
            mirror.reading_catalog(_prices_paid_in(invoices)),
            repository.finding_plain(invoices),
        )
        for note in notes:
            self._held_notes[note.reference_invoice_id or ""].append(note)
        self._held |= {(it.COLLECTION, it.id): it for entry in catalog.values() for it in entry if it}
        hinted = [it for it in invoices if (Invoice.COLLECTION, it.id) not in self._fresh]
        wanted = {key for it in invoices if it.status == "paid" for key in it.plan_subscription_ids}
        wanted |= {it.subscription_id for it in hinted if it.subscription_id}
        await self._read_ahead(
            Subscription, [it for it in wanted if (Subscription.COLLECTION, it) not in self._held]
        )

    async def _add_hint(self, hint: Resource) -> None:
        known = await self.best(type(hint), hint.id)
        if isinstance(hint, Subscription) and shows_an_earlier_term(hint, known):
            self.outdated.append(hint)
        if known is not None and (hint.version < known.version or _says_the_same(hint, known)):
            return
        is_tie = known is not None and hint.version == known.version and not hint.deleted
        is_truncated = isinstance(hint, Document) and hint.line_items_next_offset is not None
        # A note's first event can show it before it was spent, in the same operation, on an invoice.
        if is_tie or is_truncated or isinstance(hint, CreditNote):
            # If the note is deleted, its allocations are unknown. Drop the hint rather than claw back.
            is_unproven = known is None and _is_unspent_change_note(hint)
            await self._retrieve(type(hint), hint.id, None if is_unproven else hint)
        else:
            self._keep(hint)

    async def _follow_all(self) -> None:
        while self._unfollowed:
            match self._unfollowed.popleft():
                case Invoice() as invoice:
                    await self._follow_invoice(invoice)
                case CreditNote() as note:
                    await self._follow_note(note)
                case Subscription(deleted=True) as subscription:
                    await self._follow_deleted_subscription(subscription)
        for resource, _ in self.results():
            if isinstance(resource, CreditNote) and resource.paid_out and not resource.deleted:
                await self.add_refund_evidence(resource)

    async def _follow_invoice(self, invoice: Invoice) -> None:
        if invoice.deleted and await self._went_with_its_customer(invoice):
            return
        if invoice.deleted and invoice.subscription_id:  # Whether it went with its subscription.
            known = await self.best(Subscription, invoice.subscription_id)
            await self._retrieve(Subscription, invoice.subscription_id, known)
        elif invoice.subscription_id and (Invoice.COLLECTION, invoice.id) not in self._fresh:
            known = await self.best(Subscription, invoice.subscription_id)
            if known and known.deleted:  # The deletion was heard first, when this invoice was unknown.
                await self._retrieve(Invoice, invoice.id, invoice)
        for link in invoice.note_links:
            note = await self.best(CreditNote, link.cn_id)
            if (
                note is None
                or note.status != link.cn_status
                # Deleting an invoice hands its credit back, unless the note goes too.
                or (link in invoice.applied_credits and _is_spent_on(note, invoice.id) == invoice.deleted)
            ):
                await self._retrieve(CreditNote, link.cn_id, note)
                note = await self.best(CreditNote, link.cn_id)
            if note is None and invoice.deleted:
                await self._find_deleted_note(invoice.id, link.cn_id)
            if (note is None or note.deleted) and not invoice.deleted:
                # The invoice may have been deleted with the note, which then still counts.
                await self._retrieve(Invoice, invoice.id, invoice)
        linked = {link.cn_id for link in invoice.note_links}
        held = self._held_notes.get(invoice.id)
        for note in await mirror.notes_of(self._sql, [invoice.id]) if held is None else held:
            if note.id not in linked and note.is_live:
                await self._retrieve(CreditNote, note.id, note)
        if invoice.status == "paid":
            await self.add_catalog_for(invoice)
            await self._follow_subscriptions(invoice)

    async def _find_deleted_note(self, invoice_id: str, note_id: str) -> None:
        """Its event was lost, and only a list still shows it. It counts if the invoice had it to the end."""
        last_seen = await self._chargebee.every(Invoice, {"id": [invoice_id]}, include_deleted=True)
        if any(link.cn_id == note_id for invoice in last_seen for link in invoice.note_links):
            for note in await self._chargebee.every(CreditNote, {"id": [note_id]}, include_deleted=True):
                # The invoice that it was spent on may be unknown, or unpaid. Rather than claw back, leave it.
                if not note.allocations:
                    self._keep(note.as_deleted())

    async def _went_with_its_customer(self, invoice: Invoice) -> bool:
        user_id = invoice.customer_id
        if await customers.went_with_its_customer(self._sql, invoice):
            return True
        if (key := (Customer.COLLECTION, user_id)) not in self._read:
            self._read.add(key)
            customer = await self._chargebee.retrieve(Customer, user_id)
            if customer is None or customer.deleted:
                self._gone.add(key)
                self.deleted_customers[user_id] = self._chargebee.transport.last_answered_at
        return user_id in self.deleted_customers

    async def _follow_subscriptions(self, invoice: Invoice) -> None:
        for subscription_id in invoice.plan_subscription_ids:
            known = await self.best(Subscription, subscription_id)
            # The watchdog needs it. A caller with a fresh invoice reads it later, to activate it.
            is_missing = known is None and (Invoice.COLLECTION, invoice.id) not in self._fresh
            # What a free line earns depends on when its subscription started.
            may_have_started = has_free_lines(invoice) and (known is None or known.status == "future")
            if is_missing or may_have_started:
                await self._retrieve(Subscription, subscription_id, known)

    async def _follow_deleted_subscription(self, subscription: Subscription) -> None:
        """Reread its invoices and notes, which are deleted with it but not named in its event."""
        deleted_at = await customers.deleted_at(self._sql, subscription.customer_id)
        owners = {subscription.customer_id, *await former_owners(self._sql, [subscription.id])}
        if held := await mirror.get(self._sql, Subscription, subscription.id):
            owners.add(held.customer_id)
        for invoice_id in await repository.live_ids_of(self._sql, subscription.id, owners):
            known = await self.best(Invoice, invoice_id)
            if known and known.raised_at > (deleted_at or -1):
                await self._retrieve(Invoice, invoice_id, known)
                for note in await mirror.notes_of(self._sql, [invoice_id]):
                    await self._retrieve(CreditNote, note.id, note)

    async def _follow_note(self, note: CreditNote) -> None:
        if note.reference_invoice_id:
            origin = await self.best(Invoice, note.reference_invoice_id)
            # An adjustment can change whether its invoice is paid; other notes cannot.
            is_behind = origin and note.type == "adjustment" and not _shows_adjustment(origin, note)
            # A deleted note may have gone with its invoice, and then still counts.
            if origin is None or is_behind or (note.deleted and not origin.deleted):
                await self._retrieve(Invoice, note.reference_invoice_id, origin)
        for spent in note.allocations:
            paid = await self.best(Invoice, spent.invoice_id)
            if paid is None or all(link.cn_id != note.id for link in paid.note_links):
                await self._retrieve(Invoice, spent.invoice_id, paid)

    async def _follow_customers(self) -> None:
        await self._reread_hints_of_merged()
        while True:
            left = await mirror.customers_left(self._sql, self._not_plain())
            unchecked = {user_id for user_id in left if user_id not in self.owner_checks} | {
                user_id
                for user_id in self.deleted_customers
                if user_id not in self.owner_checks or not self.owner_checks[user_id].is_deleted
            }
            if not unchecked:
                return
            for user_id in sorted(unchecked):
                await self._check_owner(user_id, is_deleted=user_id in self.deleted_customers)

    async def _reread_hints_of_merged(self) -> None:
        """A hint that names a merged customer may predate the merge."""
        hints = [
            resource
            for key, resource in self._found.items()
            if key not in self._fresh
            and isinstance(resource, Invoice | Subscription)
            and not resource.deleted
        ]
        merged = await wallets.last_emptied(self._sql, {hint.customer_id for hint in hints})
        for hint in hints:
            if hint.customer_id in merged:
                await self._retrieve(type(hint), hint.id, hint)
        await self._follow_all()

    async def _check_owner(self, user_id: str, *, is_deleted: bool) -> None:
        check = await ownership.check_owner(self._sql, self._chargebee, user_id, is_deleted=is_deleted)
        self.owner_checks[user_id] = check
        for resource in check.gone:
            known = self._found.get((resource.COLLECTION, resource.id))
            if known is None or known.version <= resource.version:
                self._keep_fresh(resource)
        await self._follow_all()

    async def _catalog_entry(self, kind: type[R], entry_id: str) -> R | None:
        known = await self.best(kind, entry_id)
        if known is None or self._distrust_catalog:
            await self._retrieve(kind, entry_id, None)
            return await self.best(kind, entry_id)
        return known

    async def _retrieve(self, kind: type[R], resource_id: str, last_seen: R | None) -> None:
        """Read a resource once, and again after each deletion found, which may have taken it too."""
        key = (kind.COLLECTION, resource_id)
        if key in self._read:
            return
        self._read.add(key)
        self._fresh.add(key)
        resource = await self._chargebee.retrieve(kind, resource_id)
        if resource is None or resource.deleted:
            self._gone.add(key)
            self._read = set(self._gone)
        if resource is not None:
            self._keep(resource)
        elif last_seen is not None:
            self._keep(_with_known_lines(last_seen, await self.best(kind, resource_id)).as_deleted())

    def _keep_fresh(self, resource: Resource) -> None:
        self._read.add((resource.COLLECTION, resource.id))
        self._fresh.add((resource.COLLECTION, resource.id))
        self._keep(resource)

    def _keep(self, resource: Resource) -> None:
        self._found[resource.COLLECTION, resource.id] = resource
        self._unfollowed.append(resource)


def _price_ids_of(invoice: Invoice) -> set[str]:
    return {invoice.line_items[at].entity_id or "" for at in earning_lines(invoice).values()}


def _prices_paid_in(resources: Iterable[Resource]) -> set[str]:
    paid = [it for it in resources if isinstance(it, Invoice) and it.status == "paid"]
    return set().union(*map(_price_ids_of, paid))


def _says_the_same(hint: Resource, known: Resource) -> bool:
    if isinstance(hint, Document) and isinstance(known, Document) and hint.line_items_next_offset:
        known = replace(known, line_items=known.line_items[: len(hint.line_items)])
        hint = replace(hint, line_items_next_offset=None)
    return hint == known


def _with_known_lines(last_seen: Resource, known: Resource | None) -> Resource:
    """A record that has gone cannot be read in full, and a line that was left out would lose its credits."""
    if isinstance(last_seen, Document) and isinstance(known, Document) and last_seen.line_items_next_offset:
        rest = known.line_items[len(last_seen.line_items) :]
        return replace(last_seen, line_items=(*last_seen.line_items, *rest), line_items_next_offset=None)
    return last_seen


def _is_unspent_change_note(hint: Resource) -> bool:
    return (
        isinstance(hint, CreditNote)
        and hint.reason_code == "subscription_change"
        and hint.unspent == hint.total
        and not hint.deleted
    )


def _is_spent_on(note: CreditNote, invoice_id: str) -> bool:
    return any(spent.invoice_id == invoice_id for spent in note.allocations)


def _shows_adjustment(invoice: Invoice, note: CreditNote) -> bool:
    shown = {link.cn_id: link.cn_status for link in invoice.adjustment_credit_notes}
    return shown.get(note.id) == (None if note.deleted else note.status)
