"""Applying Chargebee snapshots: the one function that every route to a wallet leads into."""

from collections.abc import Collection, Iterable
from contextlib import suppress
from datetime import datetime

from paidup.billing import cursor, posting
from paidup.billing.gathering import Gathering
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.invoices import mirror, sync, unpriced
from paidup.invoices import repository as invoice_repository
from paidup.invoices.catalog import InvalidCreditMetadata, offer_of
from paidup.jobs.store import Kind, Queue
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Invoice, Item, Resource

GRANT_SCHEDULED = Kind("grant_scheduled", Queue.BACKGROUND)
_INVOICES_AT_ONCE = 20


async def fix_cut_over(
    transaction: Sql, configured: datetime | None, now: datetime, *, has_old_system: bool = False
) -> None:
    if start_from := await cursor.fix_start(transaction, configured, now):
        await invoice_repository.thaw_changed_since(transaction, start_from)
        if has_old_system:
            await cursor.note_old_system(transaction)


class Billing:
    def __init__(self, database: Database, chargebee: Chargebee, clock: Clock, *, read_only: bool) -> None:
        self._read_only = read_only
        self._database = database
        self._chargebee = chargebee
        self._clock = clock

    async def gather(
        self,
        *,
        fresh: Iterable[Resource] = (),
        hints: Iterable[Resource] = (),
        distrust_catalog: bool = False,
    ) -> Gathering:
        """The first half, which may call Chargebee."""
        gathering = Gathering(self._database, self._chargebee, distrust_catalog=distrust_catalog)
        return await gathering.add(fresh=fresh, hints=hints)

    async def post(
        self,
        transaction: Sql,
        gathering: Gathering,
        *,
        also: Collection[str] = (),
        payment_id: str | None = None,
        reprice: Collection[str] = (),
    ) -> None:
        """The second half, in the caller's transaction."""
        now = self._clock.now()
        await posting.post(
            transaction,
            gathering,
            now,
            also=also,
            payment_id=payment_id,
            reprice=reprice,
            read_only=self._read_only,
        )

    async def cut_over(self, configured: datetime | None, *, has_old_system: bool = False) -> None:
        """Fix the cut-over if this is the first start that may write, and post what has happened since."""
        async with self._database.transaction() as transaction:
            await fix_cut_over(transaction, configured, self._clock.now(), has_old_system=has_old_system)
        while invoice_ids := await invoice_repository.thawed(self._database, _INVOICES_AT_ONCE):
            await self.commit(await self.gather(), also=invoice_ids)

    async def apply(self, *, fresh: Iterable[Resource] = (), hints: Iterable[Resource] = ()) -> None:
        await self.commit(await self.gather(fresh=fresh, hints=hints))

    async def commit(
        self, gathering: Gathering, *, also: Collection[str] = (), reprice: Collection[str] = ()
    ) -> None:
        has_verdict = any(survey.verdict for survey in gathering.surveys.values())
        if gathering.results() or gathering.outdated or gathering.deleted_customers or has_verdict or also:
            await gathering.add_old_evidence(also)
            async with self._database.transaction() as transaction:
                await self.post(transaction, gathering, also=also, reprice=reprice)

    async def follow_customer(self, user_id: str) -> None:
        """Move the wallet, if Chargebee shows that its customer has been merged into another."""
        with spending(Priority.EVENTS):
            gathering = await self.gather()
            await gathering.add_customer(user_id)
            await self.commit(gathering)

    async def grant_scheduled(self) -> None:
        """Grant the monthly credits that have come due."""
        for invoice_id in await invoice_repository.with_grants_due(self._database, self._clock.now()):
            await self.commit(await self.gather(), also=[invoice_id])

    async def release_repriced(self) -> None:
        """Grant the credits that waited for an item price whose metadata can now be read."""
        for price_id in await invoice_repository.unpriced_price_ids(self._database):
            price, item = await sync.catalog_entry(self._database, price_id)
            if price and price.item_id and item is None:
                item = await self._chargebee.retrieve(Item, price.item_id)
            try:
                offer_of(price, item)
            except InvalidCreditMetadata:
                continue
            for invoice_id in await invoice_repository.waiting_for_price(self._database, price_id):
                gathering = await self.gather()
                if invoice := await mirror.get(self._database, Invoice, invoice_id):
                    await gathering.add_catalog_for(invoice)
                await self.commit(gathering, also=[invoice_id])
        for price_id in await unpriced.price_ids(self._database):
            with suppress(InvalidCreditMetadata):
                offer = offer_of(*await sync.catalog_entry(self._database, price_id))
                if offer.is_stated and not offer.credits:
                    for invoice_id in await unpriced.invoice_ids(self._database, price_id):
                        await self.commit(await self.gather(), also=[invoice_id])
        await self.update_price_findings(self._database)

    async def update_price_findings(self, sql: Sql) -> None:
        unstated = await unpriced.price_ids(sql)
        for price_id in unstated:
            await unpriced.report(sql, price_id, self._clock.now())
        reported = await findings.open_subjects(sql, FindingKind.UNPRICED_ITEM)
        waiting = {*unstated, *await invoice_repository.unpriced_price_ids(sql)}
        await findings.clear(sql, reported - waiting, [FindingKind.UNPRICED_ITEM], self._clock.now())
