"""Corrects invoices that were last evaluated under schema 0005's rules, and says why credits change.

A migration marks them `under_old_rules`. Any posting corrects them, but only the upgrade's own pass,
which has read all the evidence, removes the mark.
"""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from datetime import datetime
from enum import StrEnum

from paidup.entitlements.grants import Entitlement
from paidup.entitlements.model import CreditStatus, Terms
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.invoices.catalog import InvalidCreditMetadata, starting_at, terms_of
from paidup.invoices.model import MirroredInvoice, cost_of, earning_lines, price_id_of
from paidup.providers.chargebee.records import ItemPrice, Line, Subscription
from paidup.wallet import history
from paidup.wallet.history import LotHistory
from paidup.wallet.repository import Earning, Source

PREFIX = "Correction: "
# Chargebee deletes a subscription in the background, and its invoices first.
_ONE_DELETION_SECONDS = 300


class Cause(StrEnum):
    UNPAID_UPGRADE = "credit on an unpaid upgrade stays"
    COUNTED_TWICE = "a refund had been counted twice"
    TAKEN_FOR_ONE = "two refunds had been taken for one"
    TAKEN_FOR_A_NOTE = "a refund and a credit note had been taken for one"
    MOVED_PAYMENT = "a payment that had been moved to it went back"
    BACKDATED_NOTE = "a backdated credit note had been left out"
    SUBSCRIPTION_DELETED = "its subscription was deleted, which is no refund"
    PAID_LATE = "it was paid after its period"
    GRANTED_LATE = "its credits had expired before they were granted"
    TERM_MOVED = "the term's end was moved"
    OTHER = "its credits now follow each payment"


# The marks

# What the two sets of rules can disagree about. `it` is an invoice.
_MAY_CHANGE = """
    EXISTS (SELECT FROM credit_notes WHERE invoice_id = it.id)
    OR EXISTS (SELECT FROM invoice_funding WHERE invoice_id = it.id AND returns::text <> '[]')
    OR it.snapshot::text LIKE '%"deleted":true%' OR it.user_id <> it.snapshot ->> 'customer_id'
    OR (it.terms::text LIKE '%"rate":0,%' AND NOT it.paid_before_start AND it.snapshot ->> 'total' <> '0')
    OR (it.terms::text LIKE '%"ends_with_period"%' AND EXISTS (
        SELECT FROM lots WHERE source_id = it.id AND expired > 0 AND expires_at <= created_at))
    OR EXISTS (
        SELECT FROM subscriptions
        WHERE id = ANY(it.funded_subscription_ids || (it.snapshot ->> 'subscription_id'))
          AND (status = 'deleted' OR user_id <> it.user_id
               OR (it.terms::text LIKE '%"ends_with_period"%' AND EXISTS (
                   SELECT FROM json_array_elements(it.snapshot -> 'line_items') AS line
                   WHERE to_timestamp((line ->> 'date_from')::bigint) >= current_term_start
                     AND to_timestamp((line ->> 'date_to')::bigint) <> current_term_end))))"""


async def are_pending(sql: Sql) -> bool:
    return await sql.fetchval("SELECT min(user_id) FROM invoices WHERE under_old_rules") is not None


async def begin(sql: Sql, now: datetime) -> None:
    """Store when the old rules ended. Later changes are not corrections."""
    await sql.execute("INSERT INTO old_rules (ended_at) VALUES ($1) ON CONFLICT DO NOTHING", now)
    await repair_late_writes(sql)


async def repair_late_writes(sql: Sql, user_ids: Collection[str] | None = None) -> None:
    """Repeat the migrations' row updates, as the old release may have kept running after them."""
    whose, values = ("", ()) if user_ids is None else ("AND invoices.user_id = ANY($1)", (list(user_ids),))
    await sql.execute(
        f"UPDATE invoices SET standing = 'credited' WHERE standing = 'passed_on' {whose}", *values
    )
    await sql.execute(
        f"""UPDATE invoice_funding AS tender SET amount = payments.amount FROM payments, invoices
            WHERE payments.id = payment_id AND invoices.id = invoice_id
              AND tender.amount = 0 AND returns::text <> '[]' {whose}""",
        *values,
    )


async def users_after(sql: Sql, user_id: str, invoice_count: int) -> dict[str, bool]:
    """Return the next page of users with marked invoices, and whether each one's credits may change."""
    rows = await sql.fetch(
        f"""SELECT user_id, EXISTS (SELECT FROM invoices AS it
                                    WHERE it.user_id = page.user_id AND under_old_rules AND ({_MAY_CHANGE}))
            FROM (SELECT DISTINCT user_id FROM (
                      SELECT user_id FROM invoices WHERE under_old_rules AND user_id > $1
                      ORDER BY user_id LIMIT $2) AS marked) AS page
            ORDER BY user_id""",
        user_id,
        invoice_count,
    )
    return {row[0]: row[1] for row in rows}


async def marked_ids(sql: Sql, user_ids: Collection[str]) -> list[str]:
    rows = await sql.fetch(
        "SELECT id FROM invoices WHERE under_old_rules AND user_id = ANY($1) ORDER BY id", list(user_ids)
    )
    return [row[0] for row in rows]


async def unmark(sql: Sql, user_ids: Collection[str]) -> set[str]:
    """Remove the marks. Returns the users with an invoice that was skipped because it is locked."""
    await sql.execute(
        """UPDATE invoices SET under_old_rules = false WHERE id = ANY(ARRAY(
               SELECT id FROM invoices WHERE under_old_rules AND user_id = ANY($1)
               FOR NO KEY UPDATE SKIP LOCKED))""",
        list(user_ids),
    )
    rows = await sql.fetch(
        "SELECT DISTINCT user_id FROM invoices WHERE under_old_rules AND user_id = ANY($1)", list(user_ids)
    )
    return {row[0] for row in rows}


async def notes_dated_before(sql: Sql, cut_over: datetime) -> dict[str, int]:
    """Return the notes dated before the cut-over but changed since, with the time of that change."""
    rows = await sql.fetch(
        """SELECT note.id, note.version / 1000
           FROM credit_notes AS note JOIN invoices ON invoices.id = note.invoice_id
           WHERE under_old_rules AND note.version / 1000 >= $1 AND (note.snapshot ->> 'date')::bigint < $1""",
        to_unix(cut_over),
    )
    return {row[0]: row[1] for row in rows}


# Facts that the old rules did not store


async def fill_in(
    transaction: Sql, loaded: list[MirroredInvoice], source_kind: str, start_from: int, now: datetime
) -> list[MirroredInvoice]:
    """Give the marked invoices the facts that today's rules would have stored. Safe to repeat."""
    marked = [it.invoice.id for it in loaded if it.under_old_rules]
    lots = await history.lots_of_sources(transaction, source_kind, marked)
    done = []
    for mirrored in loaded:
        if mirrored.under_old_rules:
            own = lots.get(mirrored.invoice.id, {})
            if await _went_with_its_subscription(transaction, mirrored, own, loaded, start_from):
                # So that the posting sees the deletion as new, and judges it again.
                mirrored = replace(mirrored, credit_status=CreditStatus.CREDITED)
            terms = {
                key: await _filled_in_terms(transaction, mirrored, key, own.get(key), now)
                for key in mirrored.terms
            }
            mirrored = replace(mirrored, terms=terms)
        done.append(mirrored)
    return done


async def _went_with_its_subscription(
    sql: Sql,
    mirrored: MirroredInvoice,
    lots: Mapping[str, LotHistory],
    others: Sequence[MirroredInvoice],
    start_from: int,
) -> bool:
    """False if it was deleted by itself, which puts its money back on the customer's balance."""
    invoice = mirrored.invoice
    if not (invoice.deleted and invoice.status == "paid" and mirrored.credit_status is CreditStatus.VOID):
        return False
    if mirrored.vanished or not (lots or mirrored.became_paid_at >= start_from):
        return False
    subscription = await mirror.get(sql, Subscription, invoice.subscription_id or "")
    if subscription is None or not subscription.deleted:
        return False
    live = [it.invoice for it in others if not it.invoice.deleted]
    if any(it.holds(link.txn_id) for it in live for link in invoice.successful_payments):
        return False
    # A snapshot that was found missing keeps the time of its last known change.
    deleted_by = max(
        [invoice.changed_at, *(to_unix(it.clawed_back_at) for it in lots.values() if it.clawed_back_at)]
    )
    return deleted_by >= subscription.changed_at - _ONE_DELETION_SECONDS


async def _filled_in_terms(
    sql: Sql, mirrored: MirroredInvoice, key: str, lot: LotHistory | None, now: datetime
) -> Terms:
    invoice, terms = mirrored.invoice, mirrored.terms[key]
    position = earning_lines(invoice).get(key)
    if position is None or invoice.status != "paid" or mirrored.paid_before_start is not False:
        return terms
    line = invoice.line_items[position]
    if terms.ends_with_period and terms.expires_at is None and lot and lot.was_granted_expired:
        return starting_at(to_unix(now), terms, line, await mirror.get(sql, ItemPrice, price_id_of(key)))
    if terms == Terms(0, "0") and invoice.total and cost_of(line, invoice):
        return terms if await _is_zero_meant(sql, line) else Terms(0, "0", is_unstated=True)
    return terms


async def _is_zero_meant(sql: Sql, line: Line) -> bool:
    price, item = await mirror.catalog_entry(sql, line.entity_id or "")
    try:
        return terms_of(line, price, item, 0) == Terms(0, "0")
    except InvalidCreditMetadata:
        is_setup_fee = price is not None and not line.is_recurring and price.item_type in ("plan", "addon")
        return is_setup_fee or (item is not None and item.metered)


# Ledger descriptions


async def label(
    transaction: Sql,
    invoices: Sequence[MirroredInvoice],
    earned: Mapping[str, Entitlement],
    earnings: dict[Source, Earning],
    source_kind: str,
    now: datetime,
    *,
    has_news: bool,
) -> dict[Source, Earning]:
    """Describe each difference on a marked invoice as a correction, unless new facts may explain it."""
    marked = {it.invoice.id: it for it in invoices if it.under_old_rules}
    lots = await history.lots_of_sources(transaction, source_kind, marked)
    ended_at = to_unix(await transaction.fetchval("SELECT ended_at FROM old_rules") or now)
    found = dict(earnings)
    for (invoice_id, key), earning in earnings.items():
        if mirrored := marked.get(invoice_id):
            lot = lots.get(invoice_id, {}).get(key)
            difference = earning.credits - (lot.given if lot else 0)
            if difference > 0:
                cause = _cause_of_more(mirrored, invoices, earned, ended_at)
            elif difference < 0:
                cause = _cause_of_less(mirrored, invoices, ended_at)
            else:
                cause = _cause_of_later_expiry(mirrored, key, lot)
            if cause or not has_news:
                words = f"{PREFIX}invoice {invoice_id}: {cause or Cause.OTHER}"
                found[invoice_id, key] = replace(earning, correction=words)
    return found


def _cause_of_more(
    mirrored: MirroredInvoice,
    invoices: Sequence[MirroredInvoice],
    earned: Mapping[str, Entitlement],
    ended_at: int,
) -> Cause | None:
    if mirrored.vanished:
        return Cause.SUBSCRIPTION_DELETED
    by_id, reached = {it.invoice.id: it for it in invoices}, [mirrored.invoice.id]
    for invoice_id in reached:
        reached += set(by_id[invoice_id].paid_invoice_ids).intersection(by_id).difference(reached)
    if any(by_id[it].under_old_rules and earned[it].status is CreditStatus.UNPAID for it in reached):
        return Cause.UNPAID_UPGRADE
    is_shown_twice = any(it.recorded_refunds.on_other_invoices for it in earned.values())
    return Cause.COUNTED_TWICE if is_shown_twice and _reversed_ids(invoices, ended_at) else None


def _cause_of_less(
    mirrored: MirroredInvoice, invoices: Sequence[MirroredInvoice], ended_at: int
) -> Cause | None:
    notes = [note for note in mirrored.live_notes if mirrored.entered_at(note) <= ended_at]
    if mirrored.paid_before_start and any(note.id in mirrored.notes_entered_at for note in notes):
        return Cause.BACKDATED_NOTE
    reversed_ids = _reversed_ids(invoices, ended_at)
    if reversed_ids & mirrored.other_transaction_ids:
        return Cause.MOVED_PAYMENT
    payers = [it for it in invoices if mirrored.invoice.id in it.paid_invoice_ids]
    if not _reversed_ids([mirrored, *payers], ended_at):
        return None
    if any(link.applied_at <= ended_at for note in notes for link in note.paid_out):
        return Cause.TAKEN_FOR_ONE
    return Cause.TAKEN_FOR_A_NOTE if any(note.unspent for note in notes) else None


def _cause_of_later_expiry(mirrored: MirroredInvoice, key: str, lot: LotHistory | None) -> Cause | None:
    if lot and lot.expires_at and lot.was_granted_expired:
        return Cause.PAID_LATE if mirrored.became_paid_at >= to_unix(lot.expires_at) else Cause.GRANTED_LATE
    return Cause.TERM_MOVED if key in mirrored.terms and mirrored.terms[key].term_end else None


def _reversed_ids(invoices: Sequence[MirroredInvoice], by: int) -> set[str]:
    """Return the transactions that had a reversal by then."""
    return {
        tender.transaction_id or tender.payment_id
        for it in invoices
        for tender in it.tenders
        if any(reversal.amount and reversal.at <= by for reversal in tender.reversals)
    }
