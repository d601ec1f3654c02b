"""Stores what paidup knows of an invoice besides its snapshot: terms, status, tenders and refunds."""

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple

import asyncpg
import msgspec

from paidup.customers.repository import former_owners
from paidup.entitlements.grants import Entitlement, RecordedRefunds
from paidup.entitlements.model import CreditStatus, RefundMatch, Tender, Terms, TransactionFacts
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql, to_json
from paidup.infra.statements import Rows, Statement
from paidup.invoices import mirror
from paidup.invoices.model import MirroredInvoice, PaidInterval
from paidup.providers.chargebee.records import CreditNote, Invoice, Subscription


@dataclass(frozen=True)
class InvoiceStatus:
    user_id: str
    credit_status: CreditStatus
    revision: int
    paid_before_start: bool | None


async def status_of(sql: Sql, invoice_id: str) -> InvoiceStatus | None:
    return await reading_status(invoice_id).run(sql)


def reading_status(invoice_id: str) -> Statement[InvoiceStatus | None]:
    def read(rows: Rows) -> InvoiceStatus | None:
        for user_id, standing, revision, paid_before_start in rows:
            return InvoiceStatus(user_id, CreditStatus(standing), revision, paid_before_start)
        return None

    query = "SELECT user_id, standing, revision, paid_before_start FROM invoices WHERE id = $1"
    return Statement(query, (invoice_id,), read)


async def owners(sql: Sql, invoice_ids: Collection[str]) -> set[str]:
    rows = await sql.fetch("SELECT user_id FROM invoices WHERE id = ANY($1)", list(invoice_ids))
    return {row["user_id"] for row in rows}


async def invoice_funding_subscription(sql: Sql, subscription_id: str) -> str | None:
    invoice_id: str | None = await sql.fetchval(
        "SELECT min(id) FROM invoices WHERE funded_subscription_ids @> ARRAY[$1::text]", subscription_id
    )
    return invoice_id


async def ids_affected_by(sql: Sql, subscription: Subscription) -> list[str]:
    """Return the invoices whose periods may move because this snapshot starts or moves a term."""
    rows = await sql.fetch(
        """SELECT id FROM invoices WHERE funded_subscription_ids @> ARRAY[$1::text]
               AND NOT EXISTS (SELECT FROM subscriptions WHERE id = $1 AND status <> 'future')
           UNION
           SELECT id FROM invoices WHERE terms::text LIKE '%"ends_with_period"%'
               AND (funded_subscription_ids @> ARRAY[$1::text]
                    OR (user_id = $2 AND snapshot ->> 'subscription_id' = $1))
               AND EXISTS (SELECT FROM json_array_elements(snapshot -> 'line_items') AS line
                           WHERE (line ->> 'date_to')::bigint > $3::bigint)
               AND NOT EXISTS (
                   SELECT FROM subscriptions WHERE id = $1 AND current_term_end = to_timestamp($4))""",
        subscription.id,
        subscription.customer_id,
        subscription.current_term_start,
        subscription.current_term_end,
    )
    return [row["id"] for row in rows]


async def live_ids_of(sql: Sql, subscription_id: str, user_ids: Collection[str]) -> list[str]:
    rows = await sql.fetch(
        """SELECT id FROM invoices WHERE user_id = ANY($2) AND snapshot ->> 'subscription_id' = $1
           AND snapshot ->> 'deleted' IS NULL""",
        subscription_id,
        list(user_ids),
    )
    return [row["id"] for row in rows]


async def unpriced_price_ids(sql: Sql) -> list[str]:
    rows = await sql.fetch(
        "SELECT DISTINCT unpriced_price_id FROM invoices WHERE unpriced_price_id IS NOT NULL"
    )
    return [row[0] for row in rows]


async def ids_waiting_for_price(sql: Sql, price_id: str) -> list[str]:
    return [
        row[0] for row in await sql.fetch("SELECT id FROM invoices WHERE unpriced_price_id = $1", price_id)
    ]


async def ids_with_grants_due(sql: Sql, now: datetime) -> list[str]:
    rows = await sql.fetch("SELECT invoice_id FROM scheduled_grants WHERE due_at <= $1 ORDER BY due_at", now)
    return [row["invoice_id"] for row in rows]


# The cut-over


async def unfrozen_ids(sql: Sql, limit: int) -> list[str]:
    rows = await sql.fetch(
        """SELECT id FROM invoices
           WHERE paid_before_start IS NULL
             AND (standing NOT IN ('unpaid', 'void') OR paid_spells::text <> '[]')
           LIMIT $1""",
        limit,
    )
    return [row["id"] for row in rows]


async def unfreeze_changed_since(transaction: Sql, cut_over: datetime) -> None:
    """Have invoices changed since the cut-over judged again. Before it, all were the old system's."""
    await transaction.execute(
        """UPDATE invoices SET paid_before_start = NULL, terms = '{}'
           WHERE paid_before_start IS NOT NULL AND (
               version >= $1
               OR id IN (SELECT invoice_id FROM credit_notes WHERE version >= $1)
               OR id IN (SELECT invoice_id FROM invoice_funding WHERE returns::text <> '[]'))""",
        to_unix(cut_over) * 1000,
    )


async def set_credited_earlier(transaction: Sql, invoice_id: str, was_credited: bool) -> None:
    await transaction.execute(
        "UPDATE invoices SET was_credited_earlier = $2 WHERE id = $1", invoice_id, was_credited
    )


async def unpaid_or_changed_since(sql: Sql, moment: datetime) -> list[str]:
    rows = await sql.fetch(
        "SELECT id FROM invoices WHERE standing = 'unpaid' OR version >= $1", to_unix(moment) * 1000
    )
    return [row["id"] for row in rows]


async def changed_since_by_user(sql: Sql, moment: datetime) -> dict[str, list[str]]:
    """Return the invoices that changed, or whose credits a note, refund or monthly grant may have."""
    rows = await sql.fetch(
        """SELECT user_id, array_agg(id) FROM invoices
           WHERE version >= $1 OR terms::text LIKE '%"is_monthly"%'
              OR id IN (SELECT invoice_id FROM credit_notes WHERE version >= $1)
              OR id IN (SELECT invoice_id FROM invoice_funding WHERE returns::text <> '[]')
           GROUP BY 1 ORDER BY 1""",
        to_unix(moment) * 1000,
    )
    return {row[0]: row[1] for row in rows}


# Loading and saving

_SELECT = """
    SELECT *, EXISTS (SELECT FROM credit_notes WHERE invoice_id = invoices.id) AS has_notes,
           (SELECT deleted_at FROM deleted_customers
            WHERE user_id = invoices.user_id AND voids_invoices) AS user_deleted_at,
           (SELECT json_agg(it ORDER BY payment_id) FROM invoice_funding AS it
            WHERE invoice_id = invoices.id) AS tenders
    FROM invoices"""


async def load(sql: Sql, user_id: str, invoice_ids: Collection[str]) -> list[MirroredInvoice]:
    return (await load_by_user(sql, [user_id], invoice_ids))[user_id]


async def load_by_user(
    sql: Sql, user_ids: Collection[str], invoice_ids: Collection[str]
) -> dict[str, list[MirroredInvoice]]:
    """Load these invoices of each user's, and any others of theirs that can affect what they earn."""
    loaded: dict[str, list[MirroredInvoice]] = {user_id: [] for user_id in user_ids}

    async def add(condition: str, *arguments: list[str]) -> None:
        rows = await sql.fetch(f"{_SELECT} WHERE {condition}", *arguments)
        rows = [row for row in rows if row["user_id"] in loaded]
        for row, mirrored in zip(rows, await _from_rows(sql, rows), strict=True):
            loaded[row["user_id"]].append(mirrored)

    async def add_others(condition: str, calls_for_them: Callable[[MirroredInvoice], bool]) -> None:
        if wanting := [user_id for user_id, own in loaded.items() if any(map(calls_for_them, own))]:
            known = [it.invoice.id for user_id in wanting for it in loaded[user_id]]
            await add(f"user_id = ANY($1) AND {condition} AND id <> ALL($2)", wanting, known)

    if user_ids and invoice_ids:
        await add("id = ANY($1)", list(invoice_ids))
    await add_others("(entangled OR under_old_rules)", _may_be_linked)
    await add_others("NOT entangled", _may_have_money_elsewhere)
    return loaded


def _may_be_linked(it: MirroredInvoice) -> bool:
    # A payment that is not the invoice's own may have been moved to it from a linked one.
    # The old rules stored fewer links, so every invoice under them counts as linked.
    return bool(it.has_linked_invoices or it.needs_linking or it.other_transaction_ids or it.under_old_rules)


def _may_have_money_elsewhere(it: MirroredInvoice) -> bool:
    """If a reversed payment is not all on its own invoice, the rest may be on any other."""
    return any(
        tender.reversals and (tender.surplus or tender not in it.live_tenders) for tender in it.tenders
    )


async def load_each(sql: Sql, invoice_ids: Collection[str]) -> list[tuple[str, MirroredInvoice]]:
    rows = await sql.fetch(f"{_SELECT} WHERE id = ANY($1)", list(invoice_ids))
    return [(row["user_id"], it) for row, it in zip(rows, await _from_rows(sql, rows), strict=True)]


async def linked_invoices(sql: Sql, invoices: Sequence[MirroredInvoice]) -> list[tuple[str, MirroredInvoice]]:
    """Load the invoices that credit joins these to, directly or not, each with its user."""
    found: list[tuple[str, MirroredInvoice]] = []
    seen_ids = {it.invoice.id for it in invoices}
    seen_note_ids: set[str] = set()
    while invoices:
        seen_note_ids |= {note.id for it in invoices for note in it.notes}
        applied = {link.cn_id for it in invoices for link in it.invoice.applied_credits} - seen_note_ids
        ids = {note.reference_invoice_id or "" for note in await mirror.get_each(sql, CreditNote, applied)}
        ids |= await _joined_by_a_move(sql, {it.invoice.customer_id for it in invoices if it.has_refunds})
        ids = ids.union(*(it.paid_invoice_ids for it in invoices)) - seen_ids
        seen_ids |= ids
        owned = await load_each(sql, ids) if ids else []
        found += owned
        invoices = [mirrored for _, mirrored in owned]
    return found


class Owned(NamedTuple):
    invoice_id: str
    user_id: str
    customer_id: str
    has_linked_invoices: bool
    has_reversals: bool


def reading_owners(invoice_ids: Collection[str]) -> Statement[list[Owned]]:
    return Statement(
        """SELECT id, user_id, snapshot ->> 'customer_id', entangled,
                  EXISTS (SELECT FROM invoice_funding
                          WHERE invoice_id = invoices.id AND returns::text <> '[]')
           FROM invoices WHERE id = ANY($1)""",
        (list(invoice_ids),),
        lambda rows: [Owned(*row) for row in rows],
    )


async def linked_owners(sql: Sql, invoices: Sequence[Owned]) -> dict[str, str]:
    """Return the user of each of these invoices, and of each that credit or a refund has joined them to."""
    owners = {it.invoice_id: it.user_id for it in invoices}
    # An invoice is not marked as linked until its first refund has been posted.
    customer_ids = {it.customer_id for it in invoices if it.has_reversals or it.customer_id != it.user_id}
    linked_ids = await _joined_by_a_move(sql, customer_ids)
    linked_ids |= {it.invoice_id for it in invoices if it.has_linked_invoices}
    if linked_ids:
        linked = await load_each(sql, linked_ids)
        linked += await linked_invoices(sql, [mirrored for _, mirrored in linked])
        owners |= {mirrored.invoice.id: user_id for user_id, mirrored in linked}
    return owners


async def _joined_by_a_move(sql: Sql, customer_ids: Collection[str]) -> set[str]:
    """Return the linked invoices, in any wallet, of those customers who took over a subscription.

    Its paid invoices earn for the former owner, yet staff can enter the new owner's refund on one.
    """
    if not customer_ids:
        return set()
    moved = await sql.fetch(
        """SELECT DISTINCT id, user_id FROM subscriptions JOIN subscription_moves ON subscription_id = id
           WHERE user_id = ANY($1)""",
        list(customer_ids),
    )
    if not moved:
        return set()
    receivers = {row["user_id"] for row in moved}
    rows = await sql.fetch(
        """SELECT id FROM invoices
           WHERE user_id = ANY($1) AND entangled AND snapshot ->> 'customer_id' = ANY($2)""",
        [*receivers, *await former_owners(sql, [row["id"] for row in moved])],
        list(receivers),
    )
    return {row[0] for row in rows}


async def _from_rows(sql: Sql, rows: list[asyncpg.Record]) -> list[MirroredInvoice]:
    if not rows:
        return []
    notes, entered_at = defaultdict(list), {}
    if with_notes := [row["id"] for row in rows if row["has_notes"]]:
        for row in await sql.fetch(
            """SELECT id, invoice_id, snapshot, entered_at
               FROM credit_notes LEFT JOIN backdated_notes ON note_id = id
               WHERE invoice_id = ANY($1) ORDER BY id""",
            with_notes,
        ):
            notes[row["invoice_id"]].append(msgspec.json.decode(row["snapshot"], type=CreditNote))
            if row["entered_at"]:
                entered_at[row["id"]] = to_unix(row["entered_at"])
    return [
        MirroredInvoice(
            msgspec.json.decode(row["snapshot"], type=Invoice),
            msgspec.json.decode(row["terms"], type=dict[str, Terms]),
            tuple(notes[row["id"]]),
            tuple(_tender_of(it, it["returns"]) for it in msgspec.json.decode(row["tenders"] or "[]")),
            row["paid_before_start"],
            msgspec.json.decode(row["paid_spells"], type=tuple[PaidInterval, ...]),
            CreditStatus(row["standing"]),
            row["entangled"],
            row["vanished"],
            entered_at,
            row["under_old_rules"],
            row["was_credited_earlier"],
            row["user_deleted_at"] and to_unix(row["user_deleted_at"]),
        )
        for row in rows
    ]


def saving(
    accounts: Iterable[Sequence[MirroredInvoice]],
    earned: Mapping[str, Entitlement],
    unpriced: Mapping[str, str],
) -> Statement[int]:
    """Store each invoice's frozen terms and status, and the item price that it waits for."""
    invoices: list[MirroredInvoice] = []
    entangled = set()
    for account in accounts:
        moved = {tender.transaction_id for it in account for tender in it.tenders}
        entangled |= {it.invoice.id for it in account if it.needs_linking or it.other_transaction_ids & moved}
        invoices += account
    rows = [
        {
            "id": it.invoice.id,
            "terms": to_json(it.terms),
            "paid_before_start": it.paid_before_start,
            "paid_spells": to_json(it.paid_intervals),
            "entangled": it.invoice.id in entangled,
            "vanished": it.vanished,
            "standing": earned[it.invoice.id].status,
            "funded": earned[it.invoice.id].funded_subscription_ids,
            "refunds": to_json(earned[it.invoice.id].recorded_refunds),
            "unpriced": unpriced.get(it.invoice.id),
        }
        for it in invoices
    ]
    return Statement(
        """UPDATE invoices AS old
           SET terms = new.terms::json, paid_before_start = new.paid_before_start, entangled = new.entangled,
               standing = new.standing, funded_subscription_ids = new.funded, vanished = new.vanished,
               unpriced_price_id = new.unpriced, paid_spells = new.paid_spells::json,
               recorded_refunds = new.refunds::json,
               revision = old.revision
                          + ((old.standing, old.recorded_refunds::text) <> (new.standing, new.refunds))::int
           FROM json_to_recordset($1) AS new (id text, terms text, paid_before_start boolean,
                                              entangled boolean, standing text, funded text[], unpriced text,
                                              paid_spells text, vanished boolean, refunds text)
           WHERE old.id = ANY($2) AND old.id = new.id
             AND (old.terms::text, old.paid_before_start, old.entangled, old.standing, old.vanished,
                  old.funded_subscription_ids, old.unpriced_price_id, old.paid_spells::text,
                  old.recorded_refunds::text)
                 IS DISTINCT FROM
                 (new.terms, new.paid_before_start, new.entangled, new.standing, new.vanished, new.funded,
                  new.unpriced, new.paid_spells, new.refunds)
           RETURNING true""",
        (to_json(rows), [row["id"] for row in rows]),
        len,
    )


async def keep_watching_refunds(transaction: Sql, user_ids: Collection[str], now: datetime) -> None:
    """A credit note can repeat or correct the record of a refund, however old."""
    await transaction.execute(
        """UPDATE return_checks SET checked_at = $2
           WHERE invoice_id IN (SELECT id FROM invoices WHERE user_id = ANY($1))""",
        list(user_ids),
        now,
    )


async def schedule_grant(transaction: Sql, invoice_id: str, due_at: int | None) -> None:
    await transaction.execute("DELETE FROM scheduled_grants WHERE invoice_id = $1", invoice_id)
    if due_at:
        await transaction.execute(
            "INSERT INTO scheduled_grants SELECT id, $2, user_id FROM invoices WHERE id = $1",
            invoice_id,
            from_unix(due_at),
        )


# Tenders and refunds


async def tenders_of(sql: Sql, invoice_ids: Collection[str]) -> list[Tender]:
    rows = await sql.fetch(
        "SELECT * FROM invoice_funding WHERE invoice_id = ANY($1) ORDER BY payment_id", list(invoice_ids)
    )
    return [_tender_of(dict(row), msgspec.json.decode(row["returns"])) for row in rows]


def _tender_of(row: dict[str, object], reversals: object) -> Tender:
    return msgspec.convert(row | {"reversals": reversals}, Tender)


async def has_scheduled_grant(sql: Sql, invoice_id: str) -> bool:
    return bool(await sql.fetchval("SELECT true FROM scheduled_grants WHERE invoice_id = $1", invoice_id))


async def put_tender(transaction: Sql, tender: Tender) -> None:
    await putting_tender(tender).run(transaction)


def putting_tender(tender: Tender) -> Statement[int]:
    return Statement(
        """INSERT INTO invoice_funding (payment_id, invoice_id, amount, surplus, returns, completes,
                                        transaction_id)
           VALUES ($1, $2, $3, $4, $5, $6, $7)
           ON CONFLICT (payment_id) DO UPDATE
           SET amount = excluded.amount, surplus = excluded.surplus, returns = excluded.returns,
               transaction_id = excluded.transaction_id,
               completes = invoice_funding.completes OR excluded.completes
           RETURNING true""",
        (
            tender.payment_id,
            tender.invoice_id,
            tender.amount,
            tender.surplus,
            to_json(tender.reversals),
            tender.completes,
            tender.transaction_id,
        ),
        len,
    )


async def remove_tender(transaction: Sql, payment_id: str) -> None:
    await transaction.execute("DELETE FROM invoice_funding WHERE payment_id = $1", payment_id)


async def add_own_note(transaction: Sql, payment_id: str, note_id: str) -> None:
    await transaction.execute(
        "UPDATE invoice_funding SET own_note_ids = own_note_ids || $2::text WHERE payment_id = $1",
        payment_id,
        note_id,
    )


async def note_backdating(sql: Sql, note_id: str, entered_at: datetime) -> None:
    await sql.execute(
        "INSERT INTO backdated_notes VALUES ($1, $2) ON CONFLICT DO NOTHING", note_id, entered_at
    )


async def recorded_refunds(sql: Sql, invoice_ids: Collection[str]) -> dict[str, RecordedRefunds]:
    rows = await sql.fetch(
        "SELECT id, recorded_refunds FROM invoices WHERE id = ANY($1) AND recorded_refunds::text <> '{}'",
        list(invoice_ids),
    )
    return {row[0]: msgspec.json.decode(row[1], type=RecordedRefunds) for row in rows}


async def refunded_notes_near(sql: Sql, invoice_ids: Collection[str]) -> list[CreditNote]:
    """Return the refunded notes `under_old_rules` that a posting of these invoices would load."""
    if not invoice_ids:
        return []
    rows = await sql.fetch(
        """SELECT note.snapshot FROM invoices JOIN credit_notes AS note ON note.invoice_id = invoices.id
           WHERE under_old_rules AND note.snapshot ->> 'linked_refunds' IS NOT NULL AND user_id IN (
               SELECT user_id FROM invoices WHERE id = ANY($1) AND (under_old_rules OR entangled))
           ORDER BY note.id""",
        list(invoice_ids),
    )
    return [msgspec.json.decode(row[0], type=CreditNote) for row in rows]


def finding_plain(invoices: Sequence[Invoice]) -> Statement[set[str]]:
    """Return those that have not changed customer, and for which `refunded_notes_near` finds nothing."""
    return Statement(
        """SELECT id, snapshot ->> 'customer_id', under_old_rules OR entangled FROM invoices
           WHERE id = ANY($1)""",
        ([it.id for it in invoices],),
        lambda rows: _plain_among(invoices, rows),
    )


def _plain_among(invoices: Sequence[Invoice], rows: Rows) -> set[str]:
    shown = {it.id: it.customer_id for it in invoices}
    return shown.keys() - {
        key for key, customer_id, has_links in rows if has_links or customer_id != shown[key]
    }


async def known_transactions(sql: Sql, ids: Collection[str]) -> dict[str, TransactionFacts]:
    rows = await sql.fetch("SELECT * FROM chargebee_transactions WHERE id = ANY($1)", list(ids))
    return {row["id"]: msgspec.convert(dict(row), TransactionFacts) for row in rows}


async def add_transaction(sql: Sql, transaction_id: str, facts: TransactionFacts) -> None:
    await sql.execute(
        "INSERT INTO chargebee_transactions VALUES ($1, $2, $3, $4) ON CONFLICT DO NOTHING",
        transaction_id,
        facts.method,
        facts.reference_digests,
        facts.refunded_transaction_id,
    )


async def refund_matches_of(sql: Sql, refund_ids: Collection[str]) -> tuple[RefundMatch, ...]:
    rows = await sql.fetch(
        "SELECT * FROM refund_matches WHERE refund_id = ANY($1) ORDER BY created_at, tender_id",
        list(refund_ids),
    )
    return tuple(msgspec.convert(dict(row), RefundMatch) for row in rows)


async def add_refund_matches(transaction: Sql, matches: Iterable[RefundMatch], now: datetime) -> None:
    for match in matches:
        await transaction.execute(
            "INSERT INTO refund_matches VALUES ($1, $2, $3, $4, $5) ON CONFLICT DO NOTHING",
            match.refund_id,
            match.tender_id,
            match.amount,
            match.matched_by,
            now,
        )
