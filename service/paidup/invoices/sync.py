"""Applies Chargebee snapshots to the mirror and the wallets. Every route to an invoice's credits leads here.

`gather` reads what is needed from Chargebee. `post` stores that and posts the difference in credits.
"""

from collections.abc import Collection, Iterable
from datetime import datetime

from paidup.context import Context
from paidup.events import outbox
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import ReadOnly, RetryLater
from paidup.infra.statements import together
from paidup.invoices import credits as invoice_credits
from paidup.invoices import customer_changes, cutover, free_credits, mirror, ownership, repository
from paidup.invoices.model import transaction_facts
from paidup.invoices.snapshots import SnapshotBatch
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import READ_SCHEDULED_CHANGE
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import CreditNote, Invoice, Resource, Subscription
from paidup.providers.errors import BudgetSpent
from paidup.wallet import repository as wallets

_INVOICES_AT_ONCE = 20


async def apply(ctx: Context, *, fresh: Iterable[Resource] = (), hints: Iterable[Resource] = ()) -> None:
    await commit(ctx, await gather(ctx, fresh=fresh, hints=hints))


async def gather(
    ctx: Context,
    *,
    fresh: Iterable[Resource] = (),
    hints: Iterable[Resource] = (),
    distrust_catalog: bool = False,
) -> SnapshotBatch:
    batch = SnapshotBatch(ctx.database, ctx.chargebee, distrust_catalog=distrust_catalog)
    return await batch.add(fresh=fresh, hints=hints)


async def commit(
    ctx: Context,
    batch: SnapshotBatch,
    *,
    also: Collection[str] = (),
    reprice: Collection[str] = (),
    happened_at: datetime | None = None,
) -> None:
    """Post a batch in a transaction of its own. Give `happened_at` if its changes may be history."""
    has_outcome = any(check.outcome for check in batch.owner_checks.values())
    if batch.results() or batch.outdated or batch.deleted_customers or has_outcome or also:
        await batch.add_missing_refund_evidence(also)
        async with ctx.database.transaction() as transaction:
            if happened_at and await outbox.is_history(transaction, happened_at):
                await outbox.silence(transaction)
            await post(ctx, transaction, batch, also=also, reprice=reprice)


async def post(
    ctx: Context,
    transaction: Sql,
    batch: SnapshotBatch,
    *,
    also: Collection[str] = (),
    payment_id: str | None = None,
    reprice: Collection[str] = (),
) -> None:
    now, read_only = ctx.clock.now(), ctx.settings.read_only
    if read_only:
        await outbox.silence(transaction)
    await post_at(
        transaction, batch, now, also=also, payment_id=payment_id, reprice=reprice, read_only=read_only
    )


async def refresh_invoice(ctx: Context, invoice_id: str) -> Invoice | None:
    """Credit an invoice as it is now, however it was paid."""
    invoice = await ctx.chargebee.retrieve(Invoice, invoice_id)
    if invoice is None:
        gone = await mirror.get(ctx.database, Invoice, invoice_id)
        await apply(ctx, hints=[gone.as_deleted()] if gone else [])
        return None
    await apply(ctx, fresh=[invoice])
    return invoice if invoice.id == invoice_id else None


async def poll_invoice(ctx: Context, invoice_id: str) -> Invoice | None:
    """Refresh an invoice. A known unpaid one gets background priority, so polling cannot starve payments."""
    known = await mirror.get(ctx.database, Invoice, invoice_id)
    if known is None or not known.is_payable:
        return await refresh_invoice(ctx, invoice_id)
    try:
        with spending(Priority.BACKGROUND):
            return await refresh_invoice(ctx, invoice_id)
    except BudgetSpent:
        return known  # The poller will see any payment.


async def cut_over(ctx: Context, configured: datetime | None, *, has_old_system: bool = False) -> None:
    """Store the cut-over if this is the first start that may write, and post what has happened since."""
    async with ctx.database.transaction() as transaction:
        now = ctx.clock.now()
        if start_from := await cutover.store(transaction, configured, now, has_old_system=has_old_system):
            begun = await mirror.subscriptions_in_a_term_since(transaction, start_from)
            await free_credits.enqueue_for(transaction, begun, start_from, now)
    while invoice_ids := await repository.unfrozen_ids(ctx.database, _INVOICES_AT_ONCE):
        await commit(ctx, await gather(ctx), also=invoice_ids)


async def post_at(
    transaction: Sql,
    batch: SnapshotBatch,
    now: datetime,
    *,
    also: Collection[str] = (),
    payment_id: str | None = None,
    reprice: Collection[str] = (),
    read_only: bool = False,
    is_correction: bool = False,
) -> None:
    """Store a batch and post its credits. `also` names unchanged invoices to evaluate too.

    Before the cut-over no wallet changes. After it, with `read_only`, a change raises `ReadOnly`.
    """
    invoice_ids, users = set(also), set(batch.deleted_customers)
    for resource, _ in batch.results():
        if isinstance(resource, Invoice):
            invoice_ids.add(resource.id)
            users.add(resource.customer_id)
        elif isinstance(resource, CreditNote):
            invoice_ids.add(resource.reference_invoice_id or "")
            invoice_ids.update(spent.invoice_id for spent in resource.allocations)
            users.add(resource.customer_id)
        elif isinstance(resource, Subscription):
            invoice_ids.update(await repository.ids_affected_by(transaction, resource))
    for subscription in batch.outdated:
        invoice_ids.update(await repository.ids_affected_by(transaction, subscription))
    cut_over, owned, prices = await together(
        transaction,
        cutover.reading_start(hold=read_only),
        repository.reading_owners(invoice_ids),
        mirror.reading_catalog(batch.prices_to_read_ahead()),
    )
    owners = await repository.linked_owners(transaction, owned)
    invoice_ids.update(owners)
    users.update(owners.values())

    for check in batch.owner_checks.values():
        users |= {check.user_id, check.into or check.user_id}

    merged_at = await wallets.lock_each(transaction, users)
    await _catch_up_with_merges(transaction, batch, users, merged_at, invoice_ids, now)
    reassigned = await _store(transaction, batch, now)
    if cut_over:
        await free_credits.enqueue_for(transaction, [it for it, _ in batch.results()], cut_over, now)
    has_changed = reassigned is not None
    invoice_ids |= reassigned or set()
    has_changed |= await invoice_credits.sync_accounts(
        transaction,
        users,
        invoice_ids,
        cut_over,
        now,
        payment_id,
        reprice,
        prices,
        is_correction=is_correction,
    )
    if any(isinstance(it, CreditNote) for it, _ in batch.results()):
        await repository.keep_watching_refunds(transaction, users, now)
    if read_only and cut_over and has_changed:
        raise ReadOnly


async def _catch_up_with_merges(
    transaction: Sql,
    batch: SnapshotBatch,
    users: set[str],
    merged_at: dict[str, datetime],
    invoice_ids: set[str],
    now: datetime,
) -> None:
    """Retry, or queue an owner check, if an owner changed since the batch was gathered."""
    resources = [resource for resource, _ in batch.results()]
    doubtful = await mirror.customers_left(transaction, resources) if len(users) > 1 else set()
    if merged_at:
        if not await repository.owners(transaction, invoice_ids) <= users:
            raise RetryLater("a wallet has just moved to another customer", retry_in=0)
        invoices = [it for it in resources if isinstance(it, Invoice) and it.customer_id in merged_at]
        held = await mirror.owners_of(transaction, Invoice, [invoice.id for invoice in invoices])
        for invoice in invoices:
            user_id = invoice.customer_id
            is_from_before = invoice.id not in held and invoice.raised_at <= to_unix(merged_at[user_id])
            if is_from_before or ownership.was_bought_before(invoice, merged_at[user_id]):
                doubtful.add(user_id)
    for user_id in sorted(doubtful - batch.owner_checks.keys()):
        await customer_changes.follow_later(transaction, user_id, now)


async def _store(transaction: Sql, batch: SnapshotBatch, now: datetime) -> set[str] | None:
    """Store the batch. Returns the invoices of merged or closed wallets, or None if there were none."""
    # Merges come before closures, which would forfeit what a merge should carry over.
    results = [
        await customer_changes.merge_if_due(transaction, it, now) for it in batch.owner_checks.values()
    ]
    for user_id, deleted_at in batch.deleted_customers.items():
        results.append(await customer_changes.close(transaction, user_id, deleted_at, now))
    await mirror.store_each(transaction, batch.results(), now)
    current = [it for it, _ in batch.results() if isinstance(it, Subscription)]
    for subscription in sorted(current + batch.outdated, key=lambda it: (it.id, it.version)):
        await mirror.store_term(transaction, subscription)
    await jobs.enqueue(
        transaction, READ_SCHEDULED_CHANGE, [it.id for it in current if it.has_scheduled_changes], now
    )
    for transaction_id, found in sorted(batch.transactions.items()):
        await repository.add_transaction(transaction, transaction_id, transaction_facts(found))
    for user_id, deleted_at in batch.deleted_customers.items():
        await mirror.end_subscriptions(transaction, user_id, deleted_at, now)
    if deleted := [it for it, _ in batch.results() if isinstance(it, Invoice) and it.deleted]:
        await customer_changes.keep_moved_credits(transaction, deleted)
    changed = [invoice_ids for invoice_ids in results if invoice_ids is not None]
    return set().union(*changed) if changed else None
