"""Corrects the wallets that schema 0005's rules left wrong. A preview is the same work, undone."""

from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from datetime import datetime
from functools import partial

import structlog

from paidup.billing import upgrade
from paidup.billing.service import Billing
from paidup.customers import repository as customers
from paidup.findings import store as findings
from paidup.findings.store import Finding
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.database import Database, Sql
from paidup.infra.errors import PaidupError, ReadOnly, describe
from paidup.invoices import corrections
from paidup.invoices import repository as invoice_repository
from paidup.jobs import store as jobs
from paidup.jobs.store import Kind, Queue
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.patience import patiently
from paidup.reversals.kinds import SETTLE_RETURNS
from paidup.wallet import history, transfers
from paidup.wallet import store as wallets

log = structlog.get_logger()

CORRECT_WALLETS = Kind("correct_wallets", Queue.BACKGROUND)
# For a user whom the pass over all of them could not correct.
CORRECT_WALLET = Kind("correct_wallet", Queue.BACKGROUND)
ACTION = "correct_wallet"
BY_ITSELF = Operator("paidup", "The upgrade from schema 0005")
_INVOICES_AT_ONCE = 1000
_BUDGET_PATIENCE_SECONDS = 900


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
    # Only those that get an entry.
    wallets: list[CorrectedWallet] = field(default_factory=list)
    merges: list[Merge] = field(default_factory=list)
    expiries: list[MovedExpiry] = field(default_factory=list)
    findings_raised: list[NamedFinding] = field(default_factory=list)
    findings_closed: list[NamedFinding] = field(default_factory=list)
    # Why each of these users could not be worked out.
    errors: dict[str, str] = field(default_factory=dict)

    @property
    def has_changes(self) -> bool:
        return any((self.wallets, self.merges, self.expiries, self.findings_raised, self.findings_closed))


class Corrections:
    def __init__(
        self, database: Database, chargebee: Chargebee, billing: Billing, clock: Clock, *, read_only: bool
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._billing = billing
        self._clock = clock
        self._read_only = read_only

    async def schedule(self) -> None:
        """At each start that may write. It finds nothing to do on a fresh install, or once all is done."""
        database, now = self._database, self._clock.now()
        if await corrections.are_pending(database) or await customers.closed_unreported(database):
            await corrections.begin(database, now)
            await jobs.enqueue_if_absent(database, CORRECT_WALLETS, ["all"], now)

    async def run(self, by: Operator | None = None) -> Report:
        """Previews, unless `by` is given. One transaction for each user, so it can stop at any point."""
        if by and self._read_only:
            raise ReadOnly
        parts, errors = [], {}
        with spending(Priority.BACKGROUND, _BUDGET_PATIENCE_SECONDS):
            backdatings = await patiently(self._read_backdatings)
            async for user_id in self._users(unmark_the_rest=by is not None):
                try:
                    part = await patiently(partial(self._correct, user_id, backdatings, by))
                except PaidupError as error:
                    errors[user_id] = describe(error)
                else:
                    parts += [part] if part.has_changes else []
        if by and parts:
            await self._billing.update_price_findings(self._database)
        return _joined(parts, Report(by is not None, errors=errors))

    async def run_job(self, _: str) -> None:
        report = await self.run(BY_ITSELF)
        await jobs.enqueue_if_absent(self._database, CORRECT_WALLET, report.errors, self._clock.now())
        log.info("wallets_corrected", wallets=len(report.wallets), put_off=len(report.errors))

    async def run_user_job(self, user_id: str) -> None:
        if self._read_only:
            raise ReadOnly
        with spending(Priority.BACKGROUND, _BUDGET_PATIENCE_SECONDS):
            await self._correct(user_id, await self._read_backdatings(), BY_ITSELF)

    async def _read_backdatings(self) -> upgrade.Backdatings:
        return await upgrade.read_backdatings(self._database, self._chargebee, self._clock.now())

    async def _users(self, *, unmark_the_rest: bool) -> AsyncIterator[str]:
        """Those whose credits may change."""
        closed = await customers.closed_unreported(self._database)
        for user_id in closed:
            yield user_id
        done, last = set(closed), ""
        while page := await corrections.users_after(self._database, last, _INVOICES_AT_ONCE):
            rest = [user_id for user_id, may_change in page.items() if not (may_change or user_id in done)]
            busy = await corrections.unmark(self._database, rest) if unmark_the_rest else set()
            for last, may_change in page.items():
                if (may_change or last in busy) and last not in done:
                    yield last

    async def _correct(self, user_id: str, backdatings: upgrade.Backdatings, by: Operator | None) -> Report:
        evidence = await upgrade.gather(self._database, self._chargebee, user_id)
        user_ids = evidence.user_ids
        async with self._database.transaction(commit=by is not None) as transaction:
            now, balances = self._clock.now(), {}
            for each in user_ids:
                await wallets.lock(transaction, each)
                balances[each] = await wallets.post_expiries(transaction, each, now)
            before = _Before(
                await wallets.next_position(transaction),
                balances,
                await history.expiries(transaction, user_ids),
                await _open_findings(transaction, user_ids),
            )
            invoice_ids = await upgrade.correct(transaction, evidence, backdatings, now)
            report = await _changes_since(transaction, before, now)
            if by:
                await _follow_up(transaction, report, invoice_ids, by, now)
        return report


@dataclass(frozen=True)
class _Before:
    position: int
    balances: dict[str, int]
    expiries: dict[tuple[str, str, str], datetime]
    findings: set[NamedFinding]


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


async def _open_findings(sql: Sql, user_ids: list[str]) -> set[NamedFinding]:
    found: list[Finding] = [it for user_id in user_ids for it in await findings.open_for_user(sql, user_id)]
    return {NamedFinding(it.kind.value, it.subject) for it in found}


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
    # It records the refunds that Chargebee still lacks, and closes the findings that no longer hold.
    tenders = await invoice_repository.tenders_of(transaction, invoice_ids)
    await jobs.enqueue(transaction, SETTLE_RETURNS, [it.invoice_id for it in tenders if it.reversals], now)


def _joined(parts: list[Report], whole: Report) -> Report:
    """A preview undoes each part, so it meets the survivor of a merge again as it was."""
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
