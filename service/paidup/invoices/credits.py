"""Brings wallets into line with their users' mirrored invoices, and checks that they are."""

from collections.abc import AsyncIterator, Collection, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import groupby

from msgspec import structs

from paidup.entitlements.grants import Entitlement, entitlements
from paidup.entitlements.model import AccountFacts, CreditStatus, Terms, age_order, period_of
from paidup.entitlements.periods import DAY
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql
from paidup.infra.statements import together
from paidup.invoices import corrections, cutover, descriptions, mirror, repository, unpriced
from paidup.invoices.catalog import (
    InvalidCreditMetadata,
    starting_at,
    terms_of,
    terms_paid_in_advance,
    with_term_end,
)
from paidup.invoices.mirror import SubscriptionTerms, Term
from paidup.invoices.model import (
    MirroredInvoice,
    cost_of,
    earning_lines,
    has_free_lines,
    invoice_facts,
    money_facts,
    price_id_of,
)
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT
from paidup.providers.chargebee.records import Invoice, Line
from paidup.wallet import earnings as wallet_earnings
from paidup.wallet import repository as wallets
from paidup.wallet.repository import Earning, Source

SOURCE_KIND = "invoice"
_NEVER = 2**62

Subscriptions = Mapping[str, SubscriptionTerms]


@dataclass(frozen=True)
class _Posting:
    """What the accounts of one posting share."""

    transaction: Sql
    cut_over: datetime | None
    now: datetime
    payment_id: str | None
    reprice: Collection[str]
    is_correction: bool
    catalog: mirror.Catalog

    @property
    def start_from(self) -> int:
        return to_unix(self.cut_over) if self.cut_over else _NEVER


@dataclass(frozen=True)
class _Account:
    """One user's invoices, with what they earn now."""

    invoices: list[MirroredInvoice]
    earned: dict[str, Entitlement]
    # The item price that an invoice waits for.
    unreadable: dict[str, str]
    had_unstated: set[str]
    was_under_old_rules: bool


async def sync_accounts(
    transaction: Sql,
    user_ids: Collection[str],
    invoice_ids: Collection[str],
    cut_over: datetime | None,
    now: datetime,
    payment_id: str | None,
    reprice: Collection[str] = (),
    prices: Mapping[str, mirror.CatalogEntry] | None = None,
    *,
    is_correction: bool = False,
) -> bool:
    """Freeze newly paid terms, compute entitlements and post the difference. The caller holds the locks.

    Returns whether a wallet changed, which it never does before the cut-over. `reprice` names invoices
    whose unstated credits an operator asked to repair. With `is_correction`, every difference is put down
    to the change of rules. `prices` have been read already.
    """
    catalog = mirror.Catalog(transaction, prices or {})
    posting = _Posting(transaction, cut_over, now, payment_id, reprice, is_correction, catalog)
    loaded = await repository.load_by_user(transaction, sorted(user_ids), invoice_ids)
    has_changed = False
    # An account with links reads other wallets' invoices, so what comes before it is stored first.
    for has_links, run in groupby(loaded.items(), lambda it: any(map(_has_links, it[1]))):
        for accounts in [[it] for it in run] if has_links else [list(run)]:
            has_changed |= await _sync_together(posting, dict(accounts))
    return has_changed


def _has_links(it: MirroredInvoice) -> bool:
    return it.has_linked_invoices or it.needs_linking or it.under_old_rules


async def _sync_together(posting: _Posting, loaded: Mapping[str, list[MirroredInvoice]]) -> bool:
    transaction = posting.transaction
    subscriptions = await _subscriptions_of(
        transaction, [it.invoice for own in loaded.values() for it in own]
    )
    accounts = {
        user_id: await _evaluate(posting, user_id, own, subscriptions)
        for user_id, own in loaded.items()
        if own
    }
    if not accounts:
        return False
    invoice_ids = {user_id: account.earned.keys() for user_id, account in accounts.items()}
    saving = repository.saving(
        [account.invoices for account in accounts.values()],
        {key: earned for account in accounts.values() for key, earned in account.earned.items()},
        {key: price_id for account in accounts.values() for key, price_id in account.unreadable.items()},
    )
    _, holdings = await together(
        transaction, saving, wallet_earnings.reading_holdings(SOURCE_KIND, invoice_ids, posting.now)
    )
    earnings = {user_id: await _conclude(posting, user_id, account) for user_id, account in accounts.items()}
    return posting.cut_over is not None and await wallet_earnings.settle_each(
        transaction, SOURCE_KIND, invoice_ids, holdings, earnings, posting.now
    )


async def _evaluate(
    posting: _Posting, user_id: str, loaded: list[MirroredInvoice], subscriptions: Subscriptions
) -> _Account:
    transaction, start_from, now = posting.transaction, posting.start_from, posting.now
    invoices: list[MirroredInvoice] = []
    unreadable: dict[str, str] = {}
    if under_old_rules := any(it.under_old_rules for it in loaded):
        loaded = await corrections.fill_in(transaction, loaded, SOURCE_KIND, start_from, now)
    had_unstated = {it.invoice.id for it in loaded if any(terms.is_unstated for terms in it.terms.values())}
    for mirrored in sorted(loaded, key=lambda it: age_order(it.invoice.raised_at, it.invoice.id)):
        if posting.cut_over is None:
            mirrored = cutover.before_cutover(mirrored)
        else:
            mirrored = cutover.with_intervals_judged(mirrored, start_from)
        mirrored = await _mark_if_vanished(
            transaction, _after_deletion(mirrored), subscriptions, user_id, start_from, now
        )
        mirrored, price_id = await _freeze(posting, mirrored, invoices, subscriptions)
        invoices.append(await _reprice(posting, mirrored, subscriptions))
        if price_id:
            unreadable[mirrored.invoice.id] = price_id

    subscriptions = {key: subscriptions[key] for key in _dated_by(invoices) if key in subscriptions}
    invoices = [_with_term_ends(mirrored, subscriptions) for mirrored in invoices]
    earned = entitlements(await account_facts(transaction, invoices, subscriptions), to_unix(now), start_from)
    earned = {it.invoice.id: earned[it.invoice.id] for it in invoices}
    return _Account(invoices, earned, unreadable, had_unstated, under_old_rules)


async def _conclude(posting: _Posting, user_id: str, account: _Account) -> dict[Source, Earning]:
    """Store a saved account's next grants, refund matches and findings. Returns what its lots should hold."""
    transaction, now = posting.transaction, posting.now
    earnings: dict[Source, Earning] = {}
    for mirrored in account.invoices:
        entitlement = account.earned[mirrored.invoice.id]
        if any(terms.is_monthly for terms in mirrored.terms.values()):
            await repository.schedule_grant(transaction, mirrored.invoice.id, entitlement.next_grant_at)
        await repository.add_refund_matches(
            transaction, (it.match for it in entitlement.matches if it.is_final), now
        )
        await _report_refund_findings(transaction, user_id, mirrored, entitlement, now)
        if mirrored.invoice.id in account.had_unstated or entitlement.unstated_keys:
            await unpriced.store_lines(transaction, mirrored, entitlement.unstated_keys, now)
        if entitlement.status is CreditStatus.UNPAID and mirrored.credit_status is not CreditStatus.UNPAID:
            # It has reopened, so a surplus can now go on it, or has come off it.
            await jobs.enqueue(transaction, ADVANCE_PAYMENT, mirrored.split_payment_ids, now, user_id=user_id)
        earnings |= _earnings_of(mirrored, entitlement, posting.payment_id)
    if not account.was_under_old_rules:
        return earnings
    has_news = not posting.is_correction
    return await corrections.label(
        transaction, account.invoices, account.earned, earnings, SOURCE_KIND, now, has_news=has_news
    )


async def wrongly_credited(sql: Sql, invoice_ids: Collection[str], now: datetime) -> set[str]:
    """Return the invoices whose lots differ from what they earn.

    It takes no lock, so a concurrent posting can make one look wrong. Confirm each under its lock.
    """
    cut_over = await cutover.start_from(sql)
    if cut_over is None:
        return set()
    given = await wallets.given_by_part(sql, SOURCE_KIND, invoice_ids)
    wrong = set()
    async for group, account in accounts_of(sql, invoice_ids):
        by_invoice = entitlements(account, to_unix(now), to_unix(cut_over))
        for invoice_id in (mirrored.invoice.id for mirrored in group):
            earned = by_invoice[invoice_id]
            is_waiting = earned.status is CreditStatus.UNPRICED and not earned.unstated_keys
            if is_waiting or earned.credits != given.get(invoice_id, {}):
                wrong.add(invoice_id)
    return wrong.intersection(invoice_ids)


async def accounts_of(
    sql: Sql, invoice_ids: Collection[str]
) -> AsyncIterator[tuple[list[MirroredInvoice], AccountFacts]]:
    """Yield these invoices in groups, with the others that bear on their credits, and each group's facts."""
    linked: dict[str, list[str]] = {}
    groups = []
    for user_id, mirrored in await repository.load_each(sql, invoice_ids):
        if mirrored.has_linked_invoices or mirrored.needs_linking:
            linked.setdefault(user_id, []).append(mirrored.invoice.id)
        else:
            groups.append([mirrored])
    groups += [await repository.load(sql, user_id, ids) for user_id, ids in linked.items()]
    for group in groups:
        yield group, await account_facts(sql, [_after_deletion(mirrored) for mirrored in group])


async def account_facts(
    sql: Sql, invoices: Sequence[MirroredInvoice], subscriptions: Subscriptions | None = None
) -> AccountFacts:
    """Return the facts of these invoices, and of linked ones in other wallets."""
    if subscriptions is None:
        subscriptions = await mirror.subscriptions_with_terms(sql, _dated_by(invoices))
    others = [mirrored for _, mirrored in await repository.linked_invoices(sql, invoices)]
    facts = (*map(invoice_facts, invoices), *map(money_facts, others))
    invoices = [*invoices, *others]
    account = AccountFacts(
        facts,
        tuple(tender for it in invoices for tender in it.tenders),
        started_at={key: at for key, it in subscriptions.items() if (at := it.subscription.starts_at)},
    )
    if not (refund_ids := account.refund_ids()):
        return account
    payment_ids = {transaction_id for it in invoices for transaction_id in it.other_transaction_ids}
    return replace(
        account,
        transactions=await repository.known_transactions(sql, refund_ids | payment_ids),
        matches=await repository.refund_matches_of(sql, refund_ids),
    )


async def credits_by_catalog(sql: Sql, invoice: Invoice) -> list[int | None]:
    """Return what each line would earn if paid now, or None for one whose price is unreadable."""
    subscriptions = await _subscriptions_of(sql, [invoice])
    credits: list[int | None] = []
    for line in (invoice.line_items[position] for position in earning_lines(invoice).values()):
        price, item = await mirror.catalog_entry(sql, line.entity_id or "")
        known_terms = _known_terms(invoice, line, subscriptions)
        try:
            credits.append(int(terms_of(line, price, item, invoice.raised_at, None, known_terms).credits))
        except InvalidCreditMetadata:
            credits.append(None)
    return credits


async def _subscriptions_of(sql: Sql, invoices: Sequence[Invoice]) -> Subscriptions:
    ids = {it.subscription_id for it in invoices}
    ids |= {line.subscription_id for it in invoices for line in it.line_items}
    return await mirror.subscriptions_with_terms(sql, list(filter(None, ids)))


def _dated_by(invoices: Sequence[MirroredInvoice]) -> set[str]:
    """Return the subscriptions whose dates affect what the invoices earn."""
    return {
        subscription_id
        for it in invoices
        if has_free_lines(it.invoice) or any(t.ends_with_period or t.is_monthly for t in it.terms.values())
        for subscription_id in it.invoice.recurring_subscription_ids
    }


def _after_deletion(mirrored: MirroredInvoice) -> MirroredInvoice:
    """Void an invoice from before its customer's deletion, without clawing back the old system's grant."""
    if mirrored.user_deleted_at is None or mirrored.invoice.raised_at > mirrored.user_deleted_at:
        return mirrored
    return replace(
        mirrored,
        invoice=mirrored.invoice.as_deleted(),
        paid_before_start=False,
        credit_status=CreditStatus.VOID,
        vanished=False,
    )


async def _mark_if_vanished(
    transaction: Sql,
    mirrored: MirroredInvoice,
    subscriptions: Subscriptions,
    user_id: str,
    start_from: int,
    now: datetime,
) -> MirroredInvoice:
    """Keep the credits of a paid invoice that was deleted with its subscription, which is no refund."""
    invoice = mirrored.invoice
    if mirrored.vanished or not (invoice.deleted and invoice.status == "paid" and invoice.subscription_id):
        return mirrored
    was_void = mirrored.credit_status is CreditStatus.VOID
    # Its deletion can be heard of before the event that shows it paid.
    if was_void and (mirrored.terms or mirrored.paid_before_start is not None):
        return mirrored
    if (was_void or mirrored.credit_status is CreditStatus.UNPAID) and invoice.changed_at < start_from:
        return mirrored  # It was deleted before the cut-over.
    known = subscriptions.get(invoice.subscription_id)
    # One that was created later only has the same id.
    if (
        known
        and not known.subscription.deleted
        and (known.subscription.created_at or 0) <= invoice.changed_at
    ):
        return mirrored
    if invoice.total:
        finding = Finding(FindingKind.SUBSCRIPTION_DELETED, invoice.subscription_id, user_id, invoice.id)
        await findings.report(transaction, finding, now)
    return replace(mirrored, vanished=True)


async def _freeze(
    posting: _Posting, mirrored: MirroredInvoice, older: list[MirroredInvoice], subscriptions: Subscriptions
) -> tuple[MirroredInvoice, str | None]:
    """Freeze the terms of a paid invoice's lines. Also returns an item price that could not be read."""
    invoice, now = mirrored.invoice, posting.now
    # A deleted invoice keeps its status. Clawing back the old system's grant needs its terms.
    is_paid = mirrored.is_paid or (invoice.status == "paid" and mirrored.paid_before_start is None)
    if not (is_paid or mirrored.paid_before_start):
        return mirrored, None
    if mirrored.paid_before_start is None:
        mirrored = replace(mirrored, paid_before_start=cutover.was_paid_before(posting.start_from, mirrored))
    is_paid_again = is_paid and mirrored.credit_status is CreditStatus.UNPAID
    # Credits that waited for the catalog start their life now.
    starts_at = to_unix(now) if mirrored.credit_status is CreditStatus.UNPRICED else mirrored.became_paid_at

    terms, unreadable = dict(mirrored.terms), None
    for key, position in earning_lines(invoice).items():
        line = invoice.line_items[position]
        if key in terms and not is_paid_again:
            continue
        price, item = await posting.catalog.entry(line.entity_id or "")
        served = _as_served(mirrored, position, subscriptions)
        if key in terms:
            renewed = starting_at(_paid_again_at(mirrored, posting.payment_id), terms[key], served, price)
            terms[key] = max(terms[key], renewed, key=lambda it: it.expires_at or 0)
            continue
        known = subscriptions.get(invoice.subscription_of(line) or "")
        promised = terms_paid_in_advance(invoice, line, older, known)
        known_terms = _known_terms(invoice, line, subscriptions)
        try:
            terms[key] = terms_of(line, price, item, starts_at, promised, known_terms)
        except InvalidCreditMetadata as problem:
            unreadable = line.entity_id or ""
            evidence = {"item_price_id": unreadable, "problem": str(problem)}
            finding = Finding(
                FindingKind.UNPRICED_ITEM, unreadable, invoice.customer_id, invoice.id, evidence=evidence
            )
            await findings.report(posting.transaction, finding, now)
            continue
        if served is not line and not promised:
            terms[key] = starting_at(starts_at, terms[key], served, price)
        if terms[key].is_unstated and (
            mirrored.paid_before_start or not (invoice.total and cost_of(line, invoice))
        ):
            terms[key] = Terms(0, "0")  # Free, or the old system's: nothing to repair.
    return replace(mirrored, terms=terms), unreadable


def _known_terms(invoice: Invoice, line: Line, subscriptions: Subscriptions) -> list[Term]:
    known = subscriptions.get(invoice.subscription_of(line) or "")
    return known.terms if known and line.is_recurring else []


def _as_served(mirrored: MirroredInvoice, position: int, subscriptions: Subscriptions) -> Line:
    """Return the line with its real dates. If the start has moved, an advance invoice may keep old ones."""
    invoice, line = mirrored.invoice, mirrored.invoice.line_items[position]
    if not (invoice.first_invoice and line.date_from > invoice.raised_at + DAY):
        return line
    known = subscriptions.get(invoice.subscription_of(line) or "")
    facts = invoice_facts(mirrored)
    start, end = period_of(facts.lines[position], facts, known.subscription.starts_at if known else None)
    return structs.replace(line, date_from=start, date_to=end)


def _paid_again_at(mirrored: MirroredInvoice, payment_id: str | None) -> int:
    """Use the payment's own date unless paidup is recording it, so re-entering one extends no expiry."""
    is_being_recorded = any(
        it.completes and (it.transaction_id is None or it.payment_id == payment_id)
        for it in mirrored.live_tenders
    )
    return mirrored.became_paid_at if is_being_recorded else mirrored.invoice.paid_at


async def _reprice(
    posting: _Posting, mirrored: MirroredInvoice, subscriptions: Subscriptions
) -> MirroredInvoice:
    """Give lines with no stated credits what the catalog says now.

    Unless an operator asks, only a zero is accepted: support may have compensated customers by hand.
    """
    terms, is_asked = dict(mirrored.terms), mirrored.invoice.id in posting.reprice
    for key in (key for key, frozen in mirrored.terms.items() if frozen.is_unstated):
        line = mirrored.invoice.line_items[earning_lines(mirrored.invoice)[key]]
        with suppress(InvalidCreditMetadata):
            price, item = await posting.catalog.entry(price_id_of(key))
            known_terms = _known_terms(mirrored.invoice, line, subscriptions)
            stated = terms_of(line, price, item, to_unix(posting.now), subscription_terms=known_terms)
            if not stated.rate or (
                is_asked and not await unpriced.is_dismissed(posting.transaction, price_id_of(key))
            ):
                terms[key] = stated
    return replace(mirrored, terms=terms)


def _with_term_ends(mirrored: MirroredInvoice, subscriptions: Subscriptions) -> MirroredInvoice:
    if not any(terms.ends_with_period for terms in mirrored.terms.values()):
        return mirrored
    facts, terms = invoice_facts(mirrored), dict(mirrored.terms)
    for line, record in zip(facts.lines, mirrored.invoice.line_items, strict=True):
        if line.key and line.terms and (known := subscriptions.get(line.subscription_id or "")):
            period = period_of(line, facts, known.subscription.starts_at)
            terms[line.key] = with_term_end(line.terms, record, period, mirrored, known)
    return replace(mirrored, terms=terms)


async def _report_refund_findings(
    transaction: Sql, user_id: str, mirrored: MirroredInvoice, entitlement: Entitlement, now: datetime
) -> None:
    invoice = mirrored.invoice

    async def report(kind: FindingKind, amount: int, **evidence: object) -> None:
        finding = Finding(
            kind, invoice.id, user_id, invoice.id, None, amount, invoice.currency_code, evidence
        )
        await findings.report_or_clear(transaction, finding, amount, now)

    if any(tender.reversals for tender in mirrored.tenders):
        paid = mirrored.paid_invoice_ids
        await report(FindingKind.RETURN_EXCEEDS_INVOICE, entitlement.unrecordable, falls_on_invoices=paid)
    if any(note.amount_refunded for note in mirrored.notes):
        in_doubt = [it.match for it in entitlement.matches if it.is_ambiguous]
        amount = sum(match.amount for match in in_doubt)
        await report(FindingKind.AMBIGUOUS_REFUND, amount, taken_to_return=in_doubt)


def _earnings_of(
    mirrored: MirroredInvoice, entitlement: Entitlement, payment_id: str | None
) -> dict[Source, Earning]:
    payment_ids = [tender.payment_id for tender in mirrored.live_tenders]
    if payment_id not in payment_ids:
        payment_id = next(iter(payment_ids), None)
    return {
        (mirrored.invoice.id, grant.key): Earning(
            grant.credits,
            grant.value,
            mirrored.invoice.currency_code,
            None if grant.expires_at is None else from_unix(grant.expires_at),
            payment_id,
            descriptions.why_granted(mirrored, grant.key),
            descriptions.why_taken(mirrored),
        )
        for grant in entitlement.grants
    }
