"""Applying Chargebee snapshots: the one function that every route to a wallet leads into.

Stores gathered snapshots, and posts the difference between what invoices earn and have been given.
"""

from collections.abc import Collection, Iterable
from datetime import datetime

from paidup.context import Context
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import ReadOnly, RetryLater
from paidup.invoices import credits as invoice_credits
from paidup.invoices import customer_changes, cutover, mirror, ownership, repository, subscription_terms
from paidup.invoices.cutover import fix
from paidup.invoices.facts import transaction_facts
from paidup.invoices.snapshots import SnapshotBatch
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.records import CreditNote, Invoice, Resource, Subscription
from paidup.providers.errors import BudgetSpent
from paidup.wallet import repository as wallets
from paidup.wallet import transfers

_INVOICES_AT_ONCE = 20


async def gather(
    ctx: Context,
    *,
    fresh: Iterable[Resource] = (),
    hints: Iterable[Resource] = (),
    distrust_catalog: bool = False,
) -> SnapshotBatch:
    """The first half, which may call Chargebee."""
    batch = SnapshotBatch(ctx.database, ctx.chargebee, distrust_catalog=distrust_catalog)
    return await batch.add(fresh=fresh, hints=hints)


async def post(
    ctx: Context,
    transaction: Sql,
    batch: SnapshotBatch,
    *,
    also: Collection[str] = (),
    payment_id: str | None = None,
    reprice: Collection[str] = (),
) -> None:
    """The second half, in the caller's transaction."""
    now = ctx.clock.now()
    await post_at(
        transaction,
        batch,
        now,
        also=also,
        payment_id=payment_id,
        reprice=reprice,
        read_only=ctx.settings.read_only,
    )


async def cut_over(ctx: Context, configured: datetime | None, *, has_old_system: bool = False) -> None:
    """Fix the cut-over if this is the first start that may write, and post what has happened since."""
    async with ctx.database.transaction() as transaction:
        await fix(transaction, configured, ctx.clock.now(), has_old_system=has_old_system)
    while invoice_ids := await repository.unfrozen(ctx.database, _INVOICES_AT_ONCE):
        await commit(ctx, await gather(ctx), also=invoice_ids)


async def apply(ctx: Context, *, fresh: Iterable[Resource] = (), hints: Iterable[Resource] = ()) -> None:
    await commit(ctx, await gather(ctx, fresh=fresh, hints=hints))


async def commit(
    ctx: Context, batch: SnapshotBatch, *, also: Collection[str] = (), reprice: Collection[str] = ()
) -> None:
    has_verdict = any(survey.verdict for survey in batch.surveys.values())
    if batch.results() or batch.outdated or batch.deleted_customers or has_verdict or also:
        await batch.add_old_evidence(also)
        async with ctx.database.transaction() as transaction:
            await post(ctx, transaction, batch, also=also, reprice=reprice)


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
    """For a caller who may keep asking about an unpaid invoice, and must not starve payments."""
    known = await mirror.get(ctx.database, Invoice, invoice_id)
    if known is None or not known.is_payable:
        return await refresh_invoice(ctx, invoice_id)
    try:
        with spending(Priority.BACKGROUND):
            return await refresh_invoice(ctx, invoice_id)
    except BudgetSpent:
        return known  # The poller will hear if it is paid.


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
    """`also` names invoices to work out again although their snapshots have not changed.

    Before the cut-over no wallet changes. After it, a `read_only` posting that would change one raises.
    """
    cut_over = await cutover.start_from(transaction, hold=read_only)
    invoice_ids, users = set(also), set(batch.deleted_customers)
    for resource, _ in batch.results():
        if isinstance(resource, Invoice):
            invoice_ids.add(resource.id)
            users.add(resource.customer_id)
        elif isinstance(resource, CreditNote):
            invoice_ids |= {
                resource.reference_invoice_id or "",
                *(s.invoice_id for s in resource.allocations),
            }
            users.add(resource.customer_id)
        elif isinstance(resource, Subscription) and resource.status != "future":
            invoice_ids.update(await repository.affected_by(transaction, resource))
    for subscription in batch.outdated:
        invoice_ids.update(await repository.affected_by(transaction, subscription))
    if invoice_ids:
        owners = await repository.linked_owners(transaction, invoice_ids)
        invoice_ids.update(owners)
        users.update(owners.values())

    for found in batch.surveys.values():
        users |= {found.user_id, found.into or found.user_id}

    for user_id in sorted(users):
        await wallets.lock(transaction, user_id)
    await _catch_up_with_merges(transaction, batch, users, invoice_ids, now)
    reassigned = await _store(transaction, batch, now)
    has_changed = reassigned is not None
    invoice_ids |= reassigned or set()
    for user_id in sorted(users):
        has_changed |= await invoice_credits.sync_account(
            transaction, user_id, invoice_ids, cut_over, now, payment_id, reprice, is_correction=is_correction
        )
    if read_only and cut_over and has_changed:
        raise ReadOnly


async def _store(transaction: Sql, batch: SnapshotBatch, now: datetime) -> set[str] | None:
    """Returns the invoices of the wallets that were merged or closed, or None if no wallet was."""
    # Merges come before closures, which would forfeit what a merge should carry over.
    outcomes = [await customer_changes.follow(transaction, found, now) for found in batch.surveys.values()]
    for user_id, deleted_at in batch.deleted_customers.items():
        outcomes.append(await customer_changes.close(transaction, user_id, deleted_at, now))
    for resource, is_fresh in batch.results():
        await mirror.store(transaction, resource, is_fresh=is_fresh)
    current = [it for it, _ in batch.results() if isinstance(it, Subscription)]
    for subscription in sorted(current + batch.outdated, key=lambda it: (it.id, it.version)):
        await subscription_terms.note(transaction, subscription)
    for transaction_id, found in sorted(batch.transactions.items()):
        await repository.add_transaction(transaction, transaction_id, transaction_facts(found))
    for user_id, deleted_at in batch.deleted_customers.items():
        await mirror.end_subscriptions(transaction, user_id, deleted_at)
    deleted = [it for it, _ in batch.results() if isinstance(it, Invoice) and it.deleted]
    await customer_changes.spare_those_of_others(transaction, deleted)
    changed = [invoice_ids for invoice_ids in outcomes if invoice_ids is not None]
    return set().union(*changed) if changed else None


async def _catch_up_with_merges(
    transaction: Sql, batch: SnapshotBatch, users: set[str], invoice_ids: set[str], now: datetime
) -> None:
    """Another posting can have moved a wallet, or stored an older owner, since the batch."""
    resources = [resource for resource, _ in batch.results()]
    doubtful = await ownership.customers_left(transaction, resources) if len(users) > 1 else set()
    if merged_at := await transfers.last_emptied(transaction, users):
        if not await repository.owners(transaction, invoice_ids) <= users:
            raise RetryLater("a wallet has just moved to another customer", retry_in=0)
        invoices = [it for it in resources if isinstance(it, Invoice) and it.customer_id in merged_at]
        held = await mirror.owners_of(transaction, Invoice, [invoice.id for invoice in invoices])
        for invoice in invoices:
            user_id = invoice.customer_id
            is_unheard = invoice.id not in held and invoice.raised_at <= to_unix(merged_at[user_id])
            if is_unheard or ownership.was_bought_before(invoice, merged_at[user_id]):
                doubtful.add(user_id)
    for user_id in sorted(doubtful - batch.surveys.keys()):
        await customer_changes.follow_later(transaction, user_id, now)
