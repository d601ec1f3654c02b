"""Merges, closes and reopens customers' wallets, inside the caller's transaction.

The caller holds the wallets' locks. Returned ids are the invoices to evaluate again.
"""

from datetime import datetime, timedelta

from paidup.customers import merges
from paidup.customers import repository as customer_repository
from paidup.customers import service as customers
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql
from paidup.invoices import corrections, mirror
from paidup.invoices.credits import SOURCE_KIND
from paidup.invoices.ownership import MOVE_SHOWS_WITHIN_SECONDS, OwnerCheck, created_at
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import FOLLOW_CUSTOMER
from paidup.providers.chargebee.records import Invoice
from paidup.wallet import closures, holds, transfers
from paidup.wallet import repository as wallets
from paidup.wallet import service as wallet


async def follow_later(transaction: Sql, user_id: str, now: datetime, at: datetime | None = None) -> None:
    await jobs.enqueue(transaction, FOLLOW_CUSTOMER, [user_id], now, run_at=at, user_id=user_id)


async def merge_if_due(transaction: Sql, check: OwnerCheck, now: datetime) -> set[str] | None:
    """Returns None unless the check led to a merge."""
    user_id, is_deleted = check.user_id, check.is_deleted
    if not (check.gone or check.outcome):
        return None
    if check.last_transfer != await transfers.latest(transaction, user_id):
        await follow_later(transaction, user_id, now)
        return None
    for subscription_id, departure in check.departures.items():
        await customer_repository.put_departure(transaction, subscription_id, user_id, departure, now)

    match check.outcome:
        case None:
            return None
        case merges.Undecided():
            left_by = max((departure.by for departure in check.departures.values()), default=to_unix(now))
            settles_at = from_unix(left_by + MOVE_SHOWS_WITHIN_SECONDS)
            # Chargebee's clock decides, and ours may be ahead of it.
            await follow_later(transaction, user_id, now, max(settles_at, now + timedelta(seconds=5)))
            return None
        case merges.Emptied(into):
            balance = await wallet.balance(transaction, user_id, now) + await holds.held(transaction, user_id)
            # Assume a merge only for a deleted customer without debt: then nobody can lose credits.
            has_debt = balance < 0 or (await closures.loss_of(transaction, user_id)).forgiven > 0
            if not is_deleted or has_debt or await customers.was_only_moved(transaction, user_id):
                # Also for an empty wallet: saved cards and months not yet granted follow only a merge.
                if not is_deleted:
                    await customers.report_emptied(transaction, user_id, into, balance, now)
                return None
        case merges.Merged(into):
            pass
    deleted_at = await customers.deleted_at(transaction, user_id)
    outlived = deleted_at is not None and any(created_at(it) <= deleted_at for it in check.gone)
    return await merge(transaction, user_id, into, now, reopen_first=outlived)


async def merge(
    transaction: Sql, user_id: str, into: str, now: datetime, *, reopen_first: bool = False
) -> set[str]:
    """Move the wallet and invoices. Without `reopen_first`, what a closure took stays with the old id."""
    # The release with schema 0005 ignored merges, so this one is a correction.
    prefix = corrections.PREFIX if await corrections.marked_ids(transaction, [user_id]) else ""
    if reopen_first:
        await _undo_closure(transaction, user_id, now, prefix)
    invoices = await mirror.of_user(transaction, Invoice, user_id)
    deleted_at = await customers.deleted_at(transaction, user_id) or -1
    void = [invoice.id for invoice in invoices if invoice.raised_at <= deleted_at]
    moving = {invoice.id for invoice in invoices}.difference(void)

    await _let_older_invoices_earn(transaction, into)
    closed_lot_ids = await closures.lot_ids_of(transaction, user_id, SOURCE_KIND, void)
    if deleted_at >= 0:
        closed_lot_ids += await closures.emptied_lot_ids(transaction, user_id)
    await transfers.transfer(transaction, user_id, into, now, but_lot_ids=closed_lot_ids, prefix=prefix)
    await mirror.reassign(transaction, moving, into)
    await findings.clear(transaction, [user_id], [FindingKind.CUSTOMER_EMPTIED], now)
    return moving


async def close(transaction: Sql, user_id: str, deleted_at: datetime, now: datetime) -> set[str]:
    """Close the wallet. Call it before storing the deleted snapshots, to see which were deleted earlier."""
    invoices = await mirror.of_user(transaction, Invoice, user_id)
    earlier = await customer_repository.deletion_of(transaction, user_id)
    since = earlier.at if earlier else -1
    vanished = await mirror.vanished_ids_of(transaction, user_id)
    deleted_singly = [
        it.id for it in invoices if it.deleted and it.raised_at > since and it.id not in vanished
    ]
    if not await customer_repository.put_deletion(transaction, user_id, deleted_at, deleted_singly):
        return set()
    # The id can be used again before its deletion is heard.
    later = [invoice.id for invoice in invoices if invoice.raised_at > to_unix(deleted_at)]
    bought_since = await closures.lot_ids_of(transaction, user_id, SOURCE_KIND, later)
    await closures.close(transaction, user_id, "The customer was deleted", now, bought_since)
    await findings.clear(transaction, [user_id], [FindingKind.CUSTOMER_EMPTIED], now)
    await customers.report_forfeit(transaction, user_id, now)
    return {invoice.id for invoice in invoices}


async def reopen(transaction: Sql, user_id: str, now: datetime) -> set[str]:
    """Reopen the wallet. The invoices that were deleted with the customer earn again."""
    deletion = await customer_repository.deletion_of(transaction, user_id)
    if deletion is None:
        return set()
    deleted_singly = deletion.deleted_invoice_ids
    if deleted_singly is None:
        reasons = await closures.clawback_reasons(transaction, user_id)
        deleted_singly = [key for key, why in reasons.items() if why == f"Invoice {key} was deleted"]
    voided = await _mark_deleted(transaction, user_id, deletion.at)
    paid = [it.id for it in voided if it.status == "paid" and it.id not in deleted_singly]
    await mirror.mark_vanished(transaction, paid)
    return await _undo_closure(transaction, user_id, now)


async def keep_moved_credits(transaction: Sql, deleted: list[Invoice]) -> None:
    """Keep the former owner's credits when moved invoices are deleted with their new customer."""
    owners = await mirror.owners_of(transaction, Invoice, [invoice.id for invoice in deleted])
    for invoice in deleted:
        is_moved = invoice.id in owners and owners[invoice.id][0] != invoice.customer_id
        if is_moved and await customers.went_with_its_customer(transaction, invoice):
            await mirror.mark_vanished(transaction, [invoice.id])


async def _undo_closure(transaction: Sql, user_id: str, now: datetime, prefix: str = "") -> set[str]:
    deletion = await customer_repository.deletion_of(transaction, user_id)
    if deletion is None:
        return set()
    why = f"{prefix}The customer's deletion was reversed"
    await closures.reopen(transaction, user_id, why, now, is_correction=bool(prefix))
    await customer_repository.stop_voiding(transaction, user_id)
    await findings.clear(transaction, [user_id], [FindingKind.CUSTOMER_DELETED], now)
    invoices = await mirror.of_user(transaction, Invoice, user_id)
    old = {invoice.id for invoice in invoices if invoice.raised_at <= deletion.at}
    # Closing set `paid_before_start` to false, which would repeat the old system's grants.
    given = await wallets.given_by_part(transaction, SOURCE_KIND, old)
    await mirror.clear_paid_before_start(
        transaction, [key for key in old if sum(given.get(key, {}).values()) <= 0]
    )
    return {invoice.id for invoice in invoices}


async def _let_older_invoices_earn(transaction: Sql, user_id: str) -> None:
    """A deleted id that is used again can receive older invoices in a merge."""
    if (deleted_at := await customers.deleted_at(transaction, user_id)) is not None:
        await _mark_deleted(transaction, user_id, deleted_at)
        await customer_repository.stop_voiding(transaction, user_id)


async def _mark_deleted(transaction: Sql, user_id: str, deleted_at: int) -> list[Invoice]:
    """Mark and return the invoices that went with the customer. The event does not name them."""
    invoices = await mirror.of_user(transaction, Invoice, user_id)
    voided = await mirror.void_ids_of(transaction, user_id)
    # A moved subscription's invoices still exist, under its new customer.
    deleted = [
        it
        for it in invoices
        if it.raised_at <= deleted_at and it.id in voided and (it.deleted or it.customer_id == user_id)
    ]
    for invoice in deleted:
        await mirror.store(transaction, invoice.as_deleted(), is_fresh=True)
    return deleted
