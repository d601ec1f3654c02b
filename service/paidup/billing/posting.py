"""Stores gathered snapshots, and posts the difference between what invoices earn and have been given."""

from collections.abc import Collection
from datetime import datetime

from paidup.billing import accounts, cursor, survey
from paidup.billing.gathering import Gathering
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import Later, ReadOnly
from paidup.invoices import links, mirror, refund_matches, subscription_terms, sync
from paidup.invoices import repository as invoice_repository
from paidup.invoices.facts import transaction_facts
from paidup.providers.chargebee.records import CreditNote, Invoice, Subscription
from paidup.wallet import store as wallets
from paidup.wallet import transfers


async def post(
    transaction: Sql,
    gathering: Gathering,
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
    cut_over = await cursor.start_from(transaction, hold=read_only)
    invoice_ids, users = set(also), set(gathering.deleted_customers)
    for resource, _ in gathering.results():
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
            invoice_ids.update(await invoice_repository.affected_by(transaction, resource))
    for subscription in gathering.outdated:
        invoice_ids.update(await invoice_repository.affected_by(transaction, subscription))
    if invoice_ids:
        owners = await links.owners(transaction, invoice_ids)
        invoice_ids.update(owners)
        users.update(owners.values())

    for found in gathering.surveys.values():
        users |= {found.user_id, found.into or found.user_id}

    for user_id in sorted(users):
        await wallets.lock(transaction, user_id)
    await _catch_up_with_merges(transaction, gathering, users, invoice_ids, now)
    reassigned = await _store(transaction, gathering, now)
    has_changed = reassigned is not None
    invoice_ids |= reassigned or set()
    for user_id in sorted(users):
        has_changed |= await sync.sync_account(
            transaction, user_id, invoice_ids, cut_over, now, payment_id, reprice, is_correction=is_correction
        )
    if read_only and cut_over and has_changed:
        raise ReadOnly


async def _store(transaction: Sql, gathering: Gathering, now: datetime) -> set[str] | None:
    """Returns the invoices of the wallets that were merged or closed, or None if no wallet was."""
    # Merges come before closures, which would forfeit what a merge should carry over.
    outcomes = [await accounts.follow(transaction, found, now) for found in gathering.surveys.values()]
    for user_id, deleted_at in gathering.deleted_customers.items():
        outcomes.append(await accounts.close(transaction, user_id, deleted_at, now))
    for resource, is_fresh in gathering.results():
        await mirror.store(transaction, resource, is_fresh=is_fresh)
    current = [it for it, _ in gathering.results() if isinstance(it, Subscription)]
    for subscription in sorted(current + gathering.outdated, key=lambda it: (it.id, it.version)):
        await subscription_terms.note(transaction, subscription)
    for transaction_id, found in sorted(gathering.transactions.items()):
        await refund_matches.add_transaction(transaction, transaction_id, transaction_facts(found))
    for user_id, deleted_at in gathering.deleted_customers.items():
        await mirror.end_subscriptions(transaction, user_id, deleted_at)
    deleted = [it for it, _ in gathering.results() if isinstance(it, Invoice) and it.deleted]
    await accounts.spare_those_of_others(transaction, deleted)
    changed = [invoice_ids for invoice_ids in outcomes if invoice_ids is not None]
    return set().union(*changed) if changed else None


async def _catch_up_with_merges(
    transaction: Sql, gathering: Gathering, users: set[str], invoice_ids: set[str], now: datetime
) -> None:
    """Another posting can have moved a wallet, or stored an older owner, since the gathering."""
    resources = [resource for resource, _ in gathering.results()]
    doubtful = await survey.customers_left(transaction, resources) if len(users) > 1 else set()
    if merged_at := await transfers.last_emptied(transaction, users):
        if not await invoice_repository.owners(transaction, invoice_ids) <= users:
            raise Later("a wallet has just moved to another customer", retry_in=0)
        invoices = [it for it in resources if isinstance(it, Invoice) and it.customer_id in merged_at]
        held = await mirror.owners_of(transaction, Invoice, [invoice.id for invoice in invoices])
        for invoice in invoices:
            user_id = invoice.customer_id
            is_unheard = invoice.id not in held and invoice.raised_at <= to_unix(merged_at[user_id])
            if is_unheard or survey.was_bought_before(invoice, merged_at[user_id]):
                doubtful.add(user_id)
    for user_id in sorted(doubtful - gathering.surveys.keys()):
        await accounts.follow_later(transaction, user_id, now)
