"""Corrects the wallets that the rules of schema 0005 left wrong. A preview does the same, rolled back."""

from collections import defaultdict
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import structlog

from paidup.context import Context
from paidup.customers import repository as customer_repository
from paidup.customers import service as customers
from paidup.events import outbox
from paidup.findings import repository as findings
from paidup.findings.repository import Finding
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import from_unix, to_unix
from paidup.infra.database import Sql
from paidup.infra.errors import PaidupError, ReadOnly, describe
from paidup.invoices import corrections, cursor, cutover, mirror, sync, unpriced
from paidup.invoices import repository as invoice_repository
from paidup.invoices.events import backdated_notes
from paidup.invoices.snapshots import SnapshotBatch
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import CORRECT_WALLET, CORRECT_WALLETS, SETTLE_RETURNS, handles
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee import responses
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Invoice, Subscription
from paidup.providers.errors import Unreadable
from paidup.providers.retry import with_retries
from paidup.wallet import history, transfers
from paidup.wallet import repository as wallets

log = structlog.get_logger()

ACTION = "correct_wallet"
UPGRADE = Operator("paidup", "The upgrade from schema 0005")
_INVOICES_AT_ONCE = 1000
_BUDGET_WAIT_SECONDS = 900
# When each note was really entered, by its invoice and its id.
Backdatings = dict[str, dict[str, datetime]]


@dataclass(frozen=True)
class Correction:
    invoice_id: str | None
    line: str | None
    credits: int
    reason: str


@dataclass
class CorrectedWallet:
    user_id: str
    balance_before: int
    balance_after: int
    entries: list[Correction] = field(default_factory=list)


@dataclass(frozen=True)
class Merge:
    user_id: str
    into: str
    credits: int


@dataclass(frozen=True)
class MovedExpiry:
    user_id: str
    invoice_id: str
    before: datetime
    after: datetime


@dataclass(frozen=True)
class NamedFinding:
    kind: str
    subject: str


@dataclass
class Report:
    applied: bool
    # Only the wallets that get a ledger entry.
    wallets: list[CorrectedWallet] = field(default_factory=list)
    merges: list[Merge] = field(default_factory=list)
    expiries: list[MovedExpiry] = field(default_factory=list)
    findings_raised: list[NamedFinding] = field(default_factory=list)
    findings_closed: list[NamedFinding] = field(default_factory=list)
    # By user: why the wallet could not be corrected.
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def has_changes(self) -> bool:
        return any((self.wallets, self.merges, self.expiries, self.findings_raised, self.findings_closed))


@dataclass(frozen=True)
class Evidence:
    """What schema 0005 did not store, read again from Chargebee."""

    # The user, and any customer that it turns out to have been merged into.
    user_ids: list[str]
    batch: SnapshotBatch
    # Those whose wallets the old release closed without a finding.
    closed_ids: list[str]


@dataclass(frozen=True)
class _Before:
    position: int
    balances: dict[str, int]
    expiries: dict[tuple[str, str, str], datetime]
    findings: set[NamedFinding]


async def schedule(ctx: Context) -> None:
    """Queue the correction if any wallet needs it. Every start that may write calls this."""
    database, now = ctx.database, ctx.clock.now()
    if await corrections.are_pending(database) or await customer_repository.closed_unreported(database):
        await corrections.begin(database, now)
        await jobs.enqueue_if_absent(database, CORRECT_WALLETS, ["all"], now)


async def run(ctx: Context, by: Operator | None = None) -> Report:
    """Correct the wallets, or preview that if `by` is None. Each user is one transaction."""
    if by and ctx.settings.read_only:
        raise ReadOnly
    parts, errors = [], {}
    with spending(Priority.BACKGROUND, _BUDGET_WAIT_SECONDS):
        backdatings = await with_retries(partial(_read_backdatings, ctx))
        async for user_id in _users_to_correct(ctx, unmark_the_rest=by is not None):
            try:
                part = await with_retries(partial(_correct, ctx, user_id, backdatings, by))
            except PaidupError as error:
                errors[user_id] = describe(error)
            else:
                parts += [part] if part.has_changes else []
    if by and parts:
        await unpriced.update_findings(ctx.database, ctx.clock.now())
    return _merge_reports(parts, Report(by is not None, errors=errors))


@handles(CORRECT_WALLETS)
async def correct_wallets(ctx: Context, _: str) -> None:
    report = await run(ctx, UPGRADE)
    await jobs.enqueue_if_absent(ctx.database, CORRECT_WALLET, report.errors, ctx.clock.now())
    log.info("wallets_corrected", wallets=len(report.wallets), put_off=len(report.errors))


@handles(CORRECT_WALLET)
async def correct_wallet(ctx: Context, user_id: str) -> None:
    if ctx.settings.read_only:
        raise ReadOnly
    with spending(Priority.BACKGROUND, _BUDGET_WAIT_SECONDS):
        await _correct(ctx, user_id, await _read_backdatings(ctx), UPGRADE)


async def _read_backdatings(ctx: Context) -> Backdatings:
    """Find the backdated credit notes. Only their first event shows it, and that is kept for 90 days."""
    cut_over = await cutover.start_from(ctx.database)
    changed_at = await corrections.notes_dated_before(ctx.database, cut_over) if cut_over else {}
    if not (cut_over and changed_at):
        return {}
    first = to_unix(max(cut_over, ctx.clock.now() - cursor.EVENTS_KEPT_FOR))
    last = max(changed_at.values()) + 60
    found: Backdatings = defaultdict(dict)
    for event_type in ("credit_note_created", "credit_note_created_with_backdating") if first <= last else ():
        async for page in ctx.chargebee.events_of_type(event_type, first, last):
            for row in page.rows:
                try:
                    event = responses.read_event(row)
                    snapshots = responses.read_snapshots(event.content, event.event_type)
                except Unreadable:
                    continue  # The poller has made a dead letter of it.
                occurred_at = from_unix(event.occurred_at)
                for note in backdated_notes(event.event_type, snapshots, occurred_at):
                    if note.id in changed_at:
                        found[note.reference_invoice_id or ""][note.id] = occurred_at
    return dict(found)


async def _users_to_correct(ctx: Context, *, unmark_the_rest: bool) -> AsyncIterator[str]:
    """Yield the users whose credits may change."""
    closed = await customer_repository.closed_unreported(ctx.database)
    for user_id in closed:
        yield user_id
    done, last = set(closed), ""
    while page := await corrections.users_after(ctx.database, last, _INVOICES_AT_ONCE):
        rest = [user_id for user_id, may_change in page.items() if not (may_change or user_id in done)]
        busy = await corrections.unmark(ctx.database, rest) if unmark_the_rest else set()
        for last, may_change in page.items():
            if (may_change or last in busy) and last not in done:
                yield last


async def _correct(ctx: Context, user_id: str, backdatings: Backdatings, by: Operator | None) -> Report:
    evidence = await _gather_evidence(ctx.database, ctx.chargebee, user_id)
    user_ids = evidence.user_ids
    async with ctx.database.transaction(commit=by is not None) as transaction:
        now, balances = ctx.clock.now(), {}
        for each in user_ids:
            await wallets.lock(transaction, each)
            balances[each] = await wallets.post_expiries(transaction, each, now)
        await outbox.silence(transaction)
        before = _Before(
            await wallets.next_position(transaction),
            balances,
            await history.expiries(transaction, user_ids),
            await _open_findings(transaction, user_ids),
        )
        invoice_ids = await _post_again(transaction, evidence, backdatings, now)
        report = await _changes_since(transaction, before, now)
        if by:
            await _follow_up(transaction, report, invoice_ids, by, now)
    return report


async def _gather_evidence(sql: Sql, chargebee: Chargebee, user_id: str) -> Evidence:
    batch = SnapshotBatch(sql, chargebee)
    closed_ids = await customer_repository.closed_unreported(sql, user_id)
    if closed_ids or await mirror.has_invoices_elsewhere(sql, user_id):
        await batch.add_customer(user_id)
    user_ids = {user_id}
    for found in batch.owner_checks.values():
        user_ids |= {found.user_id, found.into or found.user_id}
    marked = await corrections.marked_ids(sql, user_ids)
    for invoice in await mirror.get_each(sql, Invoice, marked):
        if invoice.subscription_id and not await customers.went_with_its_customer(sql, invoice):
            known = await batch.best(Subscription, invoice.subscription_id)
            # Deleting either one can delete the other without an event.
            if invoice.deleted != (known is not None and known.deleted):
                await batch.add_anew(known if invoice.deleted and known else invoice)
    await batch.add_missing_refund_evidence(marked)
    return Evidence(sorted(user_ids), batch, closed_ids)


async def _open_findings(sql: Sql, user_ids: list[str]) -> set[NamedFinding]:
    found: list[Finding] = [it for user_id in user_ids for it in await findings.open_for_user(sql, user_id)]
    return {NamedFinding(it.kind.value, it.subject) for it in found}


async def _post_again(
    transaction: Sql, evidence: Evidence, backdatings: Backdatings, now: datetime
) -> list[str]:
    """Post the marked invoices again, and return their ids. The caller holds the wallets' locks."""
    user_ids = evidence.user_ids
    marked = await corrections.marked_ids(transaction, user_ids)
    await corrections.repair_late_writes(transaction, user_ids)
    for invoice_id in marked:
        for note_id, entered_at in backdatings.get(invoice_id, {}).items():
            await invoice_repository.note_backdating(transaction, note_id, entered_at)
    await sync.post_at(transaction, evidence.batch, now, also=marked, is_correction=True)
    for user_id in evidence.closed_ids:
        await customers.report_forfeit(transaction, user_id, now)
        await customer_repository.mark_checked(transaction, user_id)
    await corrections.unmark(transaction, user_ids)
    return marked


async def _changes_since(transaction: Sql, before: _Before, now: datetime) -> Report:
    report, user_ids = Report(False), list(before.balances)
    posted = await history.entries_after(transaction, user_ids, before.position, now)
    for user_id, balance in before.balances.items():
        entries = [
            Correction(it.source_id, it.source_part, it.credits, it.description)
            for it in posted
            if it.user_id == user_id
        ]
        if entries:
            after = balance + sum(it.credits for it in entries)
            report.wallets.append(CorrectedWallet(user_id, balance, after, entries))
        for it in (await transfers.onward(transaction, user_id, before.position))[:1]:
            report.merges.append(Merge(user_id, it.to_user_id, it.credits))
    for key, expiry in sorted((await history.expiries(transaction, user_ids)).items()):
        if before.expiries.get(key, expiry) != expiry:
            report.expiries.append(MovedExpiry(key[0], key[1], before.expiries[key], expiry))
    open_now = await _open_findings(transaction, user_ids)
    report.findings_raised += open_now - before.findings
    report.findings_closed += before.findings - open_now
    return report


async def _follow_up(
    transaction: Sql, report: Report, invoice_ids: list[str], by: Operator, now: datetime
) -> None:
    for wallet in report.wallets:
        before = {"balance": wallet.balance_before}
        after = {"balance": wallet.balance_after, "entries": wallet.entries}
        await audit.record(transaction, by, ACTION, wallet.user_id, wallet.user_id, before, after, now)
    for moved in report.expiries:
        expiries = {"expires_at": moved.before}, {"expires_at": moved.after}
        await audit.record(transaction, by, ACTION, moved.invoice_id, moved.user_id, *expiries, now)
    # This job records the refunds that Chargebee lacks, and closes the findings that no longer hold.
    tenders = await invoice_repository.tenders_of(transaction, invoice_ids)
    await jobs.enqueue(transaction, SETTLE_RETURNS, [it.invoice_id for it in tenders if it.reversals], now)


def _merge_reports(parts: list[Report], whole: Report) -> Report:
    """Merge the users' reports. A preview can report a merge's survivor twice, so repeats are dropped."""
    found: dict[str, CorrectedWallet] = {}
    for wallet in (wallet for part in parts for wallet in part.wallets):
        known = found.setdefault(wallet.user_id, wallet)
        if known is not wallet:
            more = [it for it in wallet.entries if it not in known.entries]
            known.entries += more
            known.balance_after += sum(it.credits for it in more)
    whole.wallets = [found[user_id] for user_id in sorted(found)]
    whole.merges = list(dict.fromkeys(it for part in parts for it in part.merges))
    whole.expiries = list(dict.fromkeys(it for part in parts for it in part.expiries))
    whole.findings_raised = sorted({it for part in parts for it in part.findings_raised}, key=str)
    whole.findings_closed = sorted({it for part in parts for it in part.findings_closed}, key=str)
    return whole
