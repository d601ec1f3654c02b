"""Which of the money that went back at Primer Chargebee has yet to hear of, and where it goes. No I/O.

Brings one invoice in Chargebee into line with the money that went back at Primer.

Enters refunds and chargebacks in Chargebee, once each. The caller holds the user's lock.

This package's tables, and reading a position or a payment's disputes out of the others.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime, timedelta
from functools import partial

import msgspec
import structlog

from paidup.context import Context
from paidup.entitlements.grants import RecordedRefunds
from paidup.entitlements.model import ReversalKind, Tender
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror, sync
from paidup.invoices import repository as invoice_repository
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT, SETTLE_RETURNS, WATCH_RETURNS, handles
from paidup.payments import failed_settlement, repository
from paidup.payments.decisions import may_be_rerecorded
from paidup.payments.model import Payment
from paidup.providers import currencies, writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import CreditNote, Invoice, Resource, Subscription, Transaction
from paidup.providers.chargebee.responses import read_snapshots, read_transactions
from paidup.providers.errors import CallFailed
from paidup.providers.writes import Action, Attempt, History, InDoubt, Intent, IntentState, ReadAgain

log = structlog.get_logger()

# An invoice with returns is compared again whenever it changes, until it has been quiet this long.
WATCH_FOR = timedelta(days=90)
_MAX_AT_ONCE = 1000
_REFERENCE, _AMOUNT = "transaction[reference_number]", "transaction[amount]"


@dataclass(frozen=True)
class RefundRecord:
    """Something that paidup has entered in Chargebee."""

    reference: str
    payment_id: str
    kind: ReversalKind
    amount: int
    note_id: str | None = None
    own_note: bool = False


@dataclass(frozen=True)
class RefundDue:
    payment_id: str
    kind: ReversalKind
    amount: int
    at: int


@dataclass(frozen=True)
class InvoiceRefunds:
    """One invoice, as both sides see it."""

    invoice: Invoice
    notes: Sequence[CreditNote]
    payments: Sequence[Payment]
    tenders: Sequence[Tender]
    records: Sequence[RefundRecord]
    matched: RecordedRefunds

    def due(self) -> list[RefundDue]:
        """Refunds and chargebacks of money that is on the invoice, oldest first."""
        due = []
        for tender in self.tenders:
            if self.invoice.deleted or not self.invoice.holds(tender.transaction_id or ""):
                continue
            surplus = tender.surplus
            for kind in (ReversalKind.REFUND, ReversalKind.CHARGEBACK):
                reversals = [it for it in tender.reversals if it.kind is kind]
                amount = sum(it.amount for it in reversals)
                if amount > surplus:
                    due.append(
                        RefundDue(tender.payment_id, kind, amount - surplus, max(it.at for it in reversals))
                    )
                surplus = max(0, surplus - amount)
        return sorted(due, key=lambda owed: owed.at)

    def recorded(self) -> Counter[str]:
        """For each payment, what Chargebee shows as given back, whoever entered it and wherever."""
        on_own_notes, on_others = Counter[str](), Counter[str]()
        for record in self._refund_records:
            (on_own_notes if record.own_note else on_others)[record.payment_id] += record.amount
        # The matches include what paidup paid out of other notes.
        return on_own_notes + (on_others | Counter(self.matched.by_payment))

    def missing(self) -> list[RefundDue]:
        due, ours = self.due(), Counter[tuple[str, ReversalKind]]()
        for record in self._refund_records:
            ours[record.payment_id, record.kind] += record.amount
        # What is left once our records have covered their own kind covers the payment's other reversals.
        spare = self.recorded()
        for owed in due:
            spare[owed.payment_id] -= min(owed.amount, ours[owed.payment_id, owed.kind])
        unit, missing = currencies.chargebee_unit(self.invoice.currency_code), []
        for owed in due:
            gap = max(0, owed.amount - ours[owed.payment_id, owed.kind])
            covered = min(gap, spare[owed.payment_id])
            spare[owed.payment_id] -= covered
            if gap - covered >= unit and owed.payment_id not in self.matched.in_doubt:
                missing.append(replace(owed, amount=(gap - covered) // unit * unit))
        return missing

    def next_write(self) -> tuple[RefundDue, Invoice | CreditNote, int] | None:
        """What to record next, on which document, and how much of it that one can take."""
        missing = self.missing()
        place = self._place_for(missing[0]) if missing else None
        return (missing[0], *place) if place else None

    def _place_for(self, owed: RefundDue) -> tuple[Invoice | CreditNote, int] | None:
        """A credit note that is waiting to be paid out comes first, so that no second one is raised."""
        refundable = [note for note in self.notes if note.is_live and note.type == "refundable"]
        for note in refundable:
            if note.unspent > 0:
                return note, min(owed.amount, note.unspent)
        paid = sum(link.applied_amount for link in self.invoice.successful_payments)
        paid += sum(link.applied_amount for link in self.invoice.applied_credits)
        room = paid - sum(note.total or 0 for note in refundable)
        return (self.invoice, min(owed.amount, room)) if room > 0 else None

    def over_recorded(self) -> int:
        """How much more Chargebee gives back than Primer did, of payments that paidup has recorded."""
        if self.invoice.deleted:
            return 0
        beyond = self.recorded()
        for owed in self.due():
            beyond[owed.payment_id] -= owed.amount
        live = {note.id for note in self.notes if note.is_live}
        ours = {record.payment_id for record in self._refund_records if record.note_id in live}
        return sum(max(0, beyond[payment_id]) for payment_id in ours.difference(self.matched.in_doubt))

    def paid_out_by_others(self, note: CreditNote) -> int:
        ours = sum(record.amount for record in self.records if record.note_id == note.id)
        return max(0, note.amount_refunded - ours) if note.is_live else 0

    def failed_and_not_undone(self) -> list[Payment]:
        undone = {record.payment_id for record in self.records if record.kind is ReversalKind.FAILURE}
        return [p for p in self.payments if p.has_failed and p.transaction_id and p.id not in undone]

    @property
    def _refund_records(self) -> list[RefundRecord]:
        return [record for record in self.records if record.kind is not ReversalKind.FAILURE]


async def settle(ctx: Context, invoice_id: str) -> None:
    position = await of_invoice(ctx.database, invoice_id)
    if position is None:
        return
    user_id = position.invoice.customer_id
    with structlog.contextvars.bound_contextvars(invoice_id=invoice_id, user_id=user_id):
        async with ctx.locks.user(user_id):
            undo_refusals = [await _undo(ctx, payment) for payment in position.failed_and_not_undone()]
            refusal = await record_all(ctx, invoice_id)
            await _report(ctx, invoice_id, refusal, next(filter(None, undo_refusals), None))


async def _undo(ctx: Context, payment: Payment) -> str | None:
    """Take a failed payment out of Chargebee. Returns Chargebee's refusal, if it stands."""
    if refusal := await failed_settlement.undo(ctx, payment, payment.transaction_id or ""):
        return refusal
    kind = ReversalKind.FAILURE
    record = RefundRecord(f"{payment.id}/{kind}", payment.id, kind, payment.recorded_amount or 0)
    await add_record(ctx.database, payment.order_id, record, ctx.clock.now())
    log.info("payment_undone", payment_id=payment.id)
    return None


@handles(SETTLE_RETURNS)
async def settle_returns(ctx: Context, invoice_id: str) -> None:
    with spending(Priority.EVENTS):
        await settle(ctx, invoice_id)


@handles(WATCH_RETURNS)
async def watch_returns(ctx: Context) -> None:
    """Staff can record the same refund again, or put right what stopped us. Looks at the mirror only."""
    now = ctx.clock.now()
    changed = await changed_since_checked(ctx.database, now - WATCH_FOR, _MAX_AT_ONCE)
    await jobs.enqueue(ctx.database, SETTLE_RETURNS, changed, now)
    for subscription_id in await findings.open_subjects(ctx.database, FindingKind.STARTED_UNPAID):
        if not await _runs_unpaid(ctx, subscription_id):
            await findings.clear(ctx.database, [subscription_id], [FindingKind.STARTED_UNPAID], now)


async def _report(ctx: Context, invoice_id: str, refusal: str | None, undo_refusal: str | None) -> None:
    # The revision first: if the invoice changes while we look, it is looked at again.
    status = await invoice_repository.status_of(ctx.database, invoice_id)
    position = await of_invoice(ctx.database, invoice_id)
    if status is None or position is None:
        return
    now = ctx.clock.now()
    for finding in findings_of(position, refusal, undo_refusal):
        await findings.report_or_clear(ctx.database, finding, finding.amount, now)
    if any(payment.has_failed for payment in position.payments):
        for subscription_id in position.invoice.plan_subscription_ids:
            if await _runs_unpaid(ctx, subscription_id):
                finding = Finding(FindingKind.STARTED_UNPAID, subscription_id, status.user_id, invoice_id)
                await findings.report(ctx.database, finding, now)
    # What has gone back counts only against a record that the saga knows of.
    in_doubt = [
        payment.id
        for payment in position.payments
        if payment.invoice_revision != status.revision and may_be_rerecorded(payment, position.invoice)
    ]
    await jobs.enqueue(ctx.database, ADVANCE_PAYMENT, in_doubt, now, user_id=status.user_id)
    await mark_checked(ctx.database, invoice_id, status.revision, now)


async def _runs_unpaid(ctx: Context, subscription_id: str) -> bool:
    """We started it, which cannot be undone. Cancelling it would stop the customer from paying again."""
    start = await writes.last_start(ctx.database, subscription_id)
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    if start is None or start.state is not IntentState.DONE or subscription is None:
        return False
    is_funded = (
        await invoice_repository.invoice_funding_subscription(ctx.database, subscription_id) is not None
    )
    return not (is_funded or subscription.deleted or subscription.status == "cancelled")


def findings_of(position: InvoiceRefunds, refusal: str | None, undo_refusal: str | None) -> list[Finding]:
    """Each holds only if it has an amount."""
    invoice = position.invoice
    # Where the invoice's credit went on to pay others, `return_exceeds_invoice` says so already.
    paid_others = any(note.spent_outside(invoice.id) for note in position.notes if note.is_live)
    is_explained = refusal is None and paid_others
    amounts: dict[FindingKind, tuple[int, dict[str, object]]] = {
        FindingKind.RETURN_NOT_RECORDED: (
            0 if is_explained else sum(owed.amount for owed in position.missing()),
            {"missing": position.missing(), "answer": refusal or "the invoice has nothing left to refund"},
        ),
        FindingKind.RETURN_OVER_RECORDED: (
            position.over_recorded(),
            {
                "at_primer": position.due(),
                "credit_notes": {it.id: it.amount_refunded for it in position.notes if it.is_live},
                "in_chargebee": dict(position.recorded()),
            },
        ),
        FindingKind.UNDO_REFUSED: (
            sum(payment.recorded_amount or 0 for payment in position.failed_and_not_undone()),
            {
                "payments": [payment.id for payment in position.failed_and_not_undone()],
                "answer": undo_refusal,
            },
        ),
    }
    return [
        Finding(
            kind, invoice.id, invoice.customer_id, invoice.id, None, amount, invoice.currency_code, evidence
        )
        for kind, (amount, evidence) in amounts.items()
    ]


async def record_all(ctx: Context, invoice_id: str) -> str | None:
    """Record each missing refund and chargeback in turn. Returns Chargebee's refusal, if it stands."""

    async def step(attempt: Attempt) -> str | None:
        history = attempt.history
        position = await of_invoice(ctx.database, invoice_id)
        doubts = history.in_doubt(Action.RECORD_RETURN)
        if position is None or not (doubts or position.next_write()):
            return None
        position = await _read_afresh(ctx, position)
        if not await _adopt(ctx, position, doubts):
            write = position.next_write()
            if write is None:
                await _give_up_on(ctx, history, doubts)
                return None
            if refusal := attempt.final_refusal():
                return refusal
            await _record(ctx, position, history, *write, refusals=attempt.refusals)
        attempt.forget_failures()
        raise ReadAgain

    return await ctx.writes.execute(invoice_id, step)


async def _read_afresh(ctx: Context, position: InvoiceRefunds) -> InvoiceRefunds:
    """Also the invoices that its credit paid, as staff may have recorded the refund there.

    The notes too: paying one out need not show on its invoice.
    """
    fresh: list[Resource] = []
    reached = [position.invoice.id]
    for invoice_id in reached:
        invoice = await ctx.chargebee.retrieve(Invoice, invoice_id)
        if invoice is None:
            continue
        fresh.append(invoice)
        for link in invoice.issued_credit_notes:
            if note := await ctx.chargebee.retrieve(CreditNote, link.cn_id):
                fresh.append(note)
                reached += {spent.invoice_id for spent in note.allocations}.difference(reached)
    await sync.apply(ctx, fresh=fresh or [position.invoice.as_deleted()])
    return await of_invoice(ctx.database, position.invoice.id) or position


async def _adopt(ctx: Context, position: InvoiceRefunds, doubts: list[Intent]) -> bool:
    """Look for a write whose reply was lost, among the refunds that seem to be someone else's."""
    known = {record.reference for record in position.records}
    for note in position.notes if doubts else ():
        for link in note.linked_refunds if position.paid_out_by_others(note) else ():
            transaction = await ctx.chargebee.retrieve(Transaction, link.txn_id)
            reference = transaction.reference_number if transaction else None
            sent = {intent.subject: intent for intent in doubts if intent.parameters[_REFERENCE] == reference}
            intent = sent.get(f"{reference}@{note.id}") or sent.get(f"{reference}@")
            if intent and reference not in known:
                await _commit(ctx, position.invoice, intent, note.id, ())
                return True
    return False


async def _give_up_on(ctx: Context, history: History, doubts: list[Intent]) -> None:
    """They are not in Chargebee, and no longer needed."""
    if doubts:
        history.wait_for_any_write()
    for intent in doubts:
        await writes.finish(
            ctx.database, intent.resource_id, intent.action, intent.subject, IntentState.REFUSED
        )


async def _record(
    ctx: Context,
    position: InvoiceRefunds,
    history: History,
    owed: RefundDue,
    on: Invoice | CreditNote,
    amount: int,
    *,
    refusals: Sequence[str],
) -> None:
    # A refund has no id at Primer, so the reference counts the payment's records.
    number = 1 + sum(record.payment_id == owed.payment_id for record in position.records)
    reference = f"{owed.payment_id}/{owed.kind}/{number}"
    subject = f"{reference}@{on.id if isinstance(on, CreditNote) else ''}"
    # Chargebee takes dates from the document's own until now.
    now = to_unix(ctx.chargebee.transport.last_answered_at)
    date = now if refusals else min(now, max(on.date, owed.at))
    reason = (
        ctx.settings.chargebee_refund_reason
        if isinstance(on, Invoice)
        else ctx.settings.chargebee_payout_reason
    )
    if reason is None and any("reason_code" in refusal for refusal in refusals):
        reason = forms.FALLBACK_REASON
    parameters = forms.refund(on, reference, amount, date, owed.kind is ReversalKind.CHARGEBACK, reason)
    earlier = history.unanswered(Action.RECORD_RETURN, subject)
    async with ctx.database.transaction() as transaction:
        # Repeated as it was, even if more is owed by now: its reference must name one amount.
        is_repeatable = earlier is not None and int(earlier.parameters[_AMOUNT]) <= int(parameters[_AMOUNT])
        intent = await ctx.writes.claim(
            transaction,
            history,
            Action.RECORD_RETURN,
            subject,
            parameters,
            earlier if is_repeatable else None,
        )
    snapshots, refund = await ctx.writes.send(
        intent,
        partial(ctx.chargebee.record_refund, on),
        lambda reply: (read_snapshots(reply), read_transactions(reply)),
    )
    if not snapshots.credit_notes:
        raise InDoubt(CallFailed("Chargebee's answer holds no credit note"))
    await _commit(ctx, position.invoice, intent, snapshots.credit_notes[0].id, snapshots.all() + refund)


async def _commit(
    ctx: Context, invoice: Invoice, intent: Intent, note_id: str, fresh: Sequence[Resource]
) -> None:
    reference = str(intent.parameters[_REFERENCE])
    payment_id, kind, _ = reference.rsplit("/", 2)
    amount = int(intent.parameters[_AMOUNT]) * currencies.chargebee_unit(invoice.currency_code)
    record = RefundRecord(
        reference, payment_id, ReversalKind(kind), amount, note_id, intent.subject == f"{reference}@"
    )
    batch = await sync.gather(ctx, fresh=fresh)
    async with ctx.database.transaction() as transaction:
        await writes.finish(transaction, invoice.id, intent.action, intent.subject, IntentState.DONE)
        if await add_record(transaction, invoice.id, record, ctx.clock.now()) and record.own_note:
            await invoice_repository.add_own_note(transaction, payment_id, note_id)
        await sync.post(ctx, transaction, batch, also=[invoice.id])
    log.info("return_recorded", payment_id=payment_id, kind=kind, amount=amount, credit_note_id=note_id)


async def of_invoice(
    sql: Sql, invoice_id: str, recorded: Sequence[Payment] | None = None
) -> InvoiceRefunds | None:
    """As the mirror has it. A rehearsal gives the payments itself."""
    invoice = await mirror.get(sql, Invoice, invoice_id)
    if invoice is None:
        return None
    if recorded is None:
        recorded = [payment for payment in await repository.of_order(sql, invoice_id) if payment.is_recorded]
    # In this order, whatever commits in between makes more seem recorded, never less.
    tenders = await invoice_repository.tenders_of(sql, [invoice_id])
    notes = await mirror.notes_of(sql, [invoice_id])
    rows = await sql.fetch("SELECT * FROM return_records WHERE invoice_id = $1", invoice_id)
    records = [msgspec.convert(dict(row), RefundRecord) for row in rows]
    matched = (await invoice_repository.recorded_refunds(sql, [invoice_id])).get(
        invoice_id, RecordedRefunds()
    )
    return InvoiceRefunds(invoice, notes, recorded, tenders, records, matched)


async def add_record(transaction: Sql, invoice_id: str, record: RefundRecord, now: datetime) -> bool:
    outcome = await transaction.execute(
        """INSERT INTO return_records (reference, invoice_id, payment_id, kind, amount, note_id, own_note,
                                       created_at)
           VALUES ($1, $2, $3, $4, $5, $6, $7, $8) ON CONFLICT DO NOTHING""",
        record.reference,
        invoice_id,
        record.payment_id,
        record.kind,
        record.amount,
        record.note_id,
        record.own_note,
        now,
    )
    return outcome == "INSERT 0 1"


async def mark_checked(sql: Sql, invoice_id: str, revision: int, now: datetime) -> None:
    await sql.execute(
        """INSERT INTO return_checks (invoice_id, revision, checked_at) VALUES ($1, $2, $3)
           ON CONFLICT (invoice_id) DO UPDATE SET revision = $2, checked_at = $3""",
        invoice_id,
        revision,
        now,
    )


async def changed_since_checked(sql: Sql, checked_since: datetime, limit: int) -> list[str]:
    rows = await sql.fetch(
        """SELECT invoice_id FROM return_checks JOIN invoice_view ON invoice_view.id = invoice_id
           WHERE checked_at >= $1 AND invoice_view.revision <> return_checks.revision LIMIT $2""",
        checked_since,
        limit,
    )
    return [row["invoice_id"] for row in rows]
