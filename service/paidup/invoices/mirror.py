"""Our copy of Chargebee's resources. The higher version wins."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from itertools import groupby

import msgspec

from paidup.customers.repository import former_owners
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql, to_json
from paidup.infra.errors import RetryLater
from paidup.infra.statements import Statement
from paidup.invoices import cycles, subscription_events
from paidup.providers.chargebee.records import CreditNote, Invoice, Item, ItemPrice, R, Resource, Subscription

RUNNING_SQL = "('active', 'non_renewing', 'in_trial')"
CatalogEntry = tuple[ItemPrice | None, Item | None]
_NEXT_REVISION = "invoices.revision + 1"
# Granted credits stay when a subscription is moved. Only a merge reassigns a paid invoice.
_INVOICE_S_USER = (
    "CASE WHEN invoices.paid_before_start IS NULL THEN excluded.user_id ELSE invoices.user_id END"
)


async def get(sql: Sql, kind: type[R], resource_id: str) -> R | None:
    return await reading(kind, resource_id).run(sql)


def reading(kind: type[R], resource_id: str) -> Statement[R | None]:
    return Statement(
        f"SELECT snapshot FROM {kind.COLLECTION} WHERE id = $1",
        (resource_id,),
        lambda rows: msgspec.json.decode(rows[0][0], type=kind) if rows else None,
    )


async def get_each(sql: Sql, kind: type[R], ids: Collection[str]) -> list[R]:
    if not ids:
        return []
    rows = await sql.fetch(f"SELECT snapshot FROM {kind.COLLECTION} WHERE id = ANY($1)", list(ids))
    return [msgspec.json.decode(row["snapshot"], type=kind) for row in rows]


async def catalog_entry(sql: Sql, price_id: str) -> CatalogEntry:
    return (await catalog_entries(sql, [price_id])).get(price_id, (None, None))


async def catalog_entries(sql: Sql, price_ids: Collection[str]) -> dict[str, CatalogEntry]:
    return await reading_catalog(price_ids).run(sql) if price_ids else {}


def reading_catalog(price_ids: Collection[str]) -> Statement[dict[str, CatalogEntry]]:
    """Return each price that is mirrored, with its item."""
    return Statement(
        """SELECT id, snapshot, (SELECT snapshot FROM items WHERE id = item_prices.snapshot ->> 'item_id')
           FROM item_prices WHERE id = ANY($1)""",
        (list(price_ids),),
        lambda rows: {
            key: (msgspec.json.decode(price, type=ItemPrice), item and msgspec.json.decode(item, type=Item))
            for key, price, item in rows
        },
    )


class Catalog:
    """Reads each entry once, for one posting."""

    def __init__(self, sql: Sql, read_ahead: Mapping[str, CatalogEntry]) -> None:
        self._sql = sql
        self._entries = dict(read_ahead)

    async def entry(self, price_id: str) -> CatalogEntry:
        if price_id not in self._entries:
            self._entries[price_id] = await catalog_entry(self._sql, price_id)
        return self._entries[price_id]


async def count(sql: Sql, kind: type[Resource], changed_since: int = 0, changed_until: int = 10**11) -> int:
    rows: int = await sql.fetchval(
        f"SELECT count(*) FROM {kind.COLLECTION} WHERE version / 1000 BETWEEN $1::bigint AND $2::bigint",
        changed_since,
        changed_until,
    )
    return rows


async def news_among(sql: Sql, resources: Sequence[R], unheld_since: int = 0) -> list[R]:
    """Return the resources, all of one kind, that are newer than our copy.

    One that is not mirrored counts only if it still exists, and has changed since `unheld_since`.
    """
    if not resources:
        return []
    rows = await sql.fetch(
        f"""SELECT id, version, snapshot ->> 'deleted' IS NOT NULL FROM {resources[0].COLLECTION}
            WHERE id = ANY($1)""",
        [resource.id for resource in resources],
    )
    held = {row[0]: (row[1], row[2]) for row in rows}
    return [
        resource
        for resource in resources
        if (
            held[resource.id] < (resource.version, resource.deleted)
            if resource.id in held
            else resource.changed_at >= unheld_since and not resource.deleted
        )
    ]


async def of_user(sql: Sql, kind: type[R], user_id: str) -> list[R]:
    rows = await sql.fetch(f"SELECT snapshot FROM {kind.COLLECTION} WHERE user_id = $1 ORDER BY id", user_id)
    return [msgspec.json.decode(row["snapshot"], type=kind) for row in rows]


async def invoices_of_subscription(
    sql: Sql, subscription_id: str, user_ids: Collection[str]
) -> list[Invoice]:
    """Return those that bill its plan or addons. Its former owners keep the ones that earned for them."""
    owners = {*user_ids, *await former_owners(sql, [subscription_id])}
    known = [it for owner in sorted(owners) for it in await of_user(sql, Invoice, owner)]
    return [it for it in known if subscription_id in it.recurring_subscription_ids]


async def unpaid_invoices_of(sql: Sql, user_id: str) -> list[Invoice]:
    rows = await sql.fetch(
        "SELECT snapshot FROM invoices WHERE user_id = $1 AND standing = 'unpaid'", user_id
    )
    return [msgspec.json.decode(row["snapshot"], type=Invoice) for row in rows]


async def notes_of(sql: Sql, invoice_ids: list[str]) -> list[CreditNote]:
    return await reading_notes(invoice_ids).run(sql)


def reading_notes(invoice_ids: list[str]) -> Statement[list[CreditNote]]:
    return Statement(
        "SELECT snapshot FROM credit_notes WHERE invoice_id = ANY($1) ORDER BY id",
        (invoice_ids,),
        lambda rows: [msgspec.json.decode(snapshot, type=CreditNote) for (snapshot,) in rows],
    )


async def knows_user(sql: Sql, user_id: str) -> bool:
    return bool(await known_users(sql, [user_id]))


async def known_users(sql: Sql, user_ids: Collection[str]) -> set[str]:
    rows = await sql.fetch(
        """SELECT named FROM unnest($1::text[]) AS named
           WHERE EXISTS (SELECT FROM invoices WHERE user_id = named)
              OR EXISTS (SELECT FROM subscriptions WHERE user_id = named)""",
        list(user_ids),
    )
    return {row["named"] for row in rows}


async def had_trial(sql: Sql, user_ids: Collection[str]) -> bool:
    query = "SELECT true FROM subscriptions WHERE user_id = ANY($1) AND had_trial LIMIT 1"
    return bool(await sql.fetchval(query, list(user_ids)))


def current_subscription_sql(user_id: str) -> str:
    """Select a running subscription before a paused, a future or an ended one, and of those the newest."""
    return f"""SELECT * FROM subscriptions WHERE user_id = {user_id} AND status <> 'deleted'
               ORDER BY status IN {RUNNING_SQL} DESC, status = 'paused' DESC, status = 'future' DESC,
                        created_at DESC NULLS LAST, id
               LIMIT 1"""


async def current_subscription_id(sql: Sql, user_id: str) -> str | None:
    found: str | None = await sql.fetchval(
        f"SELECT id FROM ({current_subscription_sql('$1')}) AS it", user_id
    )
    return found


async def subscriptions_in_a_term_since(sql: Sql, moment: datetime) -> list[Subscription]:
    rows = await sql.fetch(
        "SELECT snapshot FROM subscriptions WHERE current_term_start >= $1 OR status = 'in_trial'", moment
    )
    return [msgspec.json.decode(row[0], type=Subscription) for row in rows]


async def store(transaction: Sql, resource: Resource, *, is_fresh: bool) -> bool:
    """Store a snapshot unless ours is newer. It is fresh if retrieved by id or returned by our write."""
    is_newer = await _upsert(transaction, resource, "<")
    return is_newer or await _store_if_tied(transaction, resource, is_fresh=is_fresh)


async def store_each(transaction: Sql, resources: Sequence[tuple[Resource, bool]], now: datetime) -> None:
    """Store them in this order, given whether each is fresh. Invoices in a row share one statement."""
    for kind, run in groupby(resources, lambda it: type(it[0])):
        if kind is Invoice:
            await _store_invoices(
                transaction, [(it, is_fresh) for it, is_fresh in run if isinstance(it, Invoice)]
            )
            continue
        for resource, is_fresh in run:
            if isinstance(resource, Subscription):
                await store_subscription(transaction, resource, now, is_fresh=is_fresh)
            else:
                await store(transaction, resource, is_fresh=is_fresh)


async def _store_invoices(transaction: Sql, invoices: Sequence[tuple[Invoice, bool]]) -> None:
    rows = await transaction.fetch(
        f"""INSERT INTO invoices (id, version, snapshot, user_id, under_old_rules)
            SELECT *, false FROM unnest($1::text[], $2::bigint[], $3::json[], $4::text[])
            ON CONFLICT (id) DO UPDATE
            SET version = excluded.version, snapshot = excluded.snapshot, revision = {_NEXT_REVISION},
                user_id = {_INVOICE_S_USER}
            WHERE invoices.version < excluded.version RETURNING id""",
        *zip(*((it.id, it.version, to_json(it), it.customer_id) for it, _ in invoices), strict=True),
    )
    stored = {row["id"] for row in rows}
    for invoice, is_fresh in invoices:
        if invoice.id not in stored:
            await _store_if_tied(transaction, invoice, is_fresh=is_fresh)


async def _store_if_tied(transaction: Sql, resource: Resource, *, is_fresh: bool) -> bool:
    """For a snapshot that is no newer than ours. Trying to store it has locked the row."""
    held = await get(transaction, type(resource), resource.id)
    if held is None or held == resource or held.deleted:
        return False
    if held.version > resource.version:
        if is_fresh and resource.deleted:
            # A missing record has the version last seen. Dropping it would store half of a deletion.
            raise RetryLater(f"{resource.NAME} {resource.id} changed just before it was deleted", retry_in=0)
        return False
    if not (is_fresh or resource.deleted):
        raise RetryLater(f"two snapshots of {resource.NAME} {resource.id} share a version", retry_in=0)
    return await _upsert(transaction, resource, "=")


async def store_subscription(transaction: Sql, new: Subscription, now: datetime, *, is_fresh: bool) -> None:
    """Store it as `store` does, and raise the event of what has changed."""
    query = "SELECT snapshot, status FROM subscriptions WHERE id = $1 FOR NO KEY UPDATE"
    while (row := await transaction.fetchrow(query, new.id)) is None:
        if await _upsert(transaction, new, None):
            return await subscription_events.announce(transaction, None, new, now)
    if await store(transaction, new, is_fresh=is_fresh):
        old = msgspec.json.decode(row["snapshot"], type=Subscription)
        old = old.as_deleted() if row["status"] == "deleted" else old
        await subscription_events.announce(transaction, old, new, now)


async def _upsert(transaction: Sql, resource: Resource, comparison: str | None) -> bool:
    """Insert it, or replace a copy whose version compares so with it. With None, replace no copy."""
    table = resource.COLLECTION
    columns = {
        "id": resource.id,
        "version": resource.version,
        "snapshot": to_json(resource),
        **_columns(resource),
    }
    updates = {name: f"excluded.{name}" for name in columns}
    if isinstance(resource, Invoice):
        columns["under_old_rules"] = False  # Only for a new row.
        updates |= {"revision": _NEXT_REVISION, "user_id": _INVOICE_S_USER}
    if isinstance(resource, Subscription):
        updates["cycles"] = "coalesce(excluded.cycles, subscriptions.cycles)"
        updates["had_trial"] = "excluded.had_trial OR subscriptions.had_trial"

    places = ", ".join(f"${number + 1}" for number in range(len(columns)))
    assignments = ", ".join(f"{name} = {value}" for name, value in updates.items())
    condition = f"{table}.version {comparison} excluded.version" if comparison else "false"
    outcome = await transaction.execute(
        f"""INSERT INTO {table} ({", ".join(columns)}) VALUES ({places})
            ON CONFLICT (id) DO UPDATE SET {assignments} WHERE {condition}""",
        *columns.values(),
    )
    return outcome == "INSERT 0 1"


def _columns(resource: Resource) -> dict[str, object]:
    match resource:
        case Invoice():
            return {"user_id": resource.customer_id}
        case CreditNote():
            return {"invoice_id": resource.reference_invoice_id}
        case Subscription():
            return {
                "user_id": resource.customer_id,
                "status": "deleted" if resource.deleted else resource.status,
                "item_price_id": resource.plan_price_id,
                "created_at": _moment(resource.created_at),
                "start_date": _moment(resource.start_date),
                "current_term_start": _moment(resource.current_term_start),
                "current_term_end": _moment(resource.current_term_end),
                "cycles": to_json(count) if (count := cycles.count_of(resource)) else None,
                "had_trial": resource.had_a_trial,
            }
    return {}


def _moment(seconds: int | None) -> datetime | None:
    return None if seconds is None else from_unix(seconds)


# Owners. An invoice's `user_id` is the wallet that it earns for; its snapshot has Chargebee's customer.


async def owners_of(sql: Sql, kind: type[Resource], ids: Collection[str]) -> dict[str, tuple[str, str]]:
    """Return the user and the customer of each."""
    if not ids:
        return {}
    rows = await sql.fetch(
        f"SELECT id, user_id, snapshot ->> 'customer_id' FROM {kind.COLLECTION} WHERE id = ANY($1)", list(ids)
    )
    return {row[0]: (row[1], row[2]) for row in rows}


async def customers_left(sql: Sql, resources: Sequence[Resource]) -> set[str]:
    """Return the customers who have lost a mirrored record to another."""
    left = set()
    for kind in (Invoice, Subscription):
        shown = {it.id: it.customer_id for it in resources if isinstance(it, kind) and not it.deleted}
        for key, (user_id, customer_id) in (await owners_of(sql, kind, shown)).items():
            if shown[key] not in (customer_id, user_id):
                left.add(customer_id)
    return left


async def has_invoices_elsewhere(sql: Sql, user_id: str) -> bool:
    """Whether one of the user's invoices is another customer's, or its subscription is."""
    found = await sql.fetchval(
        """SELECT true
           FROM invoices LEFT JOIN subscriptions ON subscriptions.id = invoices.snapshot ->> 'subscription_id'
           WHERE invoices.user_id = $1
             AND ($1 <> invoices.snapshot ->> 'customer_id' OR $1 <> subscriptions.user_id) LIMIT 1""",
        user_id,
    )
    return bool(found)


async def reassign(transaction: Sql, invoice_ids: Collection[str], user_id: str) -> None:
    """Give invoices to the user. Their unpaid ones get a new revision too, so waiting work is retried."""
    await transaction.execute(
        """UPDATE invoices SET user_id = $2, revision = revision + 1
           WHERE id = ANY($1) OR (user_id = $2 AND standing = 'unpaid')""",
        list(invoice_ids),
        user_id,
    )


async def end_subscriptions(transaction: Sql, user_id: str, created_by: datetime, now: datetime) -> None:
    rows = await transaction.fetch(
        """UPDATE subscriptions SET status = 'deleted'
           WHERE user_id = $1 AND created_at <= $2 AND status <> 'deleted' RETURNING snapshot""",
        user_id,
        created_by,
    )
    for old in (msgspec.json.decode(row["snapshot"], type=Subscription) for row in rows):
        await subscription_events.announce(transaction, old, old.as_deleted(), now)


async def void_ids_of(sql: Sql, user_id: str) -> set[str]:
    rows = await sql.fetch("SELECT id FROM invoices WHERE user_id = $1 AND standing = 'void'", user_id)
    return {row[0] for row in rows}


async def vanished_ids_of(sql: Sql, user_id: str) -> set[str]:
    return {
        row[0] for row in await sql.fetch("SELECT id FROM invoices WHERE user_id = $1 AND vanished", user_id)
    }


async def mark_vanished(transaction: Sql, invoice_ids: Collection[str]) -> None:
    """A vanished invoice earns what it did before its deletion."""
    await transaction.execute("UPDATE invoices SET vanished = true WHERE id = ANY($1)", list(invoice_ids))


async def clear_paid_before_start(transaction: Sql, invoice_ids: Collection[str]) -> None:
    """Have the next posting judge again whether these were paid before the cut-over."""
    await transaction.execute(
        "UPDATE invoices SET paid_before_start = NULL WHERE id = ANY($1)", list(invoice_ids)
    )


# Each term of a subscription, with its latest end, which staff can move


@dataclass(frozen=True)
class Term:
    starts_at: int
    ends_at: int
    # Of the snapshot that showed it.
    version: int


@dataclass(frozen=True)
class SubscriptionTerms:
    subscription: Subscription
    # In version order.
    terms: list[Term]


async def store_term(transaction: Sql, subscription: Subscription) -> None:
    if term := _running_term(subscription):
        await transaction.execute(
            """INSERT INTO subscription_terms AS known (subscription_id, starts_at, ends_at, version)
               VALUES ($1, $2, $3, $4) ON CONFLICT (subscription_id, starts_at)
               DO UPDATE SET ends_at = $3, version = $4 WHERE known.version < $4""",
            subscription.id,
            term.starts_at,
            term.ends_at,
            term.version,
        )


async def subscriptions_with_terms(sql: Sql, ids: Collection[str]) -> dict[str, SubscriptionTerms]:
    if not ids:
        return {}
    found = {}
    for snapshot, stored in await sql.fetch(
        """SELECT snapshot, ARRAY(SELECT ARRAY[starts_at, ends_at, version] FROM subscription_terms
                                  WHERE subscription_id = subscriptions.id ORDER BY version)
           FROM subscriptions WHERE id = ANY($1)""",
        list(ids),
    ):
        subscription = msgspec.json.decode(snapshot, type=Subscription)
        running = filter(None, [_running_term(subscription)])  # An earlier release's copy has no row.
        found[subscription.id] = SubscriptionTerms(subscription, [*(Term(*it) for it in stored), *running])
    return found


def shows_an_earlier_term(hint: Subscription, known: Resource | None) -> bool:
    """Whether an outdated snapshot shows a term that the newer one does not."""
    if not isinstance(known, Subscription) or hint.version >= known.version:
        return False
    term, now = _running_term(hint), _running_term(known)
    return term is not None and (now is None or now.starts_at != term.starts_at)


def _running_term(subscription: Subscription) -> Term | None:
    start, end = subscription.current_term_start, subscription.current_term_end
    is_running = subscription.status in ("active", "non_renewing") and not subscription.deleted
    return Term(start, end, subscription.version) if is_running and start and end else None
