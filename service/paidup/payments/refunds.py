"""Records in Chargebee, once each, the refunds and chargebacks that were made at Primer.

The saga has already taken the credits back. Refunds that staff entered in Chargebee are matched to payments
in entitlements/refund_matching.py, and are not recorded again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from functools import partial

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
from paidup.payments.model import Payment, RefundRecord
from paidup.providers import currencies, writes
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import CreditNote, Invoice, Resource, Subscription, Transaction
from paidup.providers.chargebee.responses import read_snapshots, read_transactions
from paidup.providers.errors import CallFailed
from paidup.providers.writes import Action, Attempt, History, InDoubt, Intent, IntentState, ReadAgain

log = structlog.get_logger()

# An invoice with reversals is compared again whenever it changes, until it has been quiet this long.
WATCH_FOR = timedelta(days=90)
_MAX_AT_ONCE = 1000
_REFERENCE, _AMOUNT = "transaction[reference_number]", "transaction[amount]"


@dataclass(frozen=True)
class RefundDue:
    payment_id: str
    kind: ReversalKind
    amount: int
    at: int


@dataclass(frozen=True)
class InvoiceRefunds:
    """One invoice's refunds at Primer and in Chargebee, and the difference between them. No I/O."""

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
        return sorted(due, key=lambda refund: refund.at)

    def recorded(self) -> Counter[str]:
        """What Chargebee shows as refunded for each payment, whoever entered it and on any invoice."""
        on_own_notes, on_others = Counter[str](), Counter[str]()
        for record in self._refund_records:
            (on_own_notes if record.own_note else on_others)[record.payment_id] += record.amount
        # The matches include what paidup paid out of other notes.
        return on_own_notes + (on_others | Counter(self.matched.by_payment))

    def missing(self) -> list[RefundDue]:
        """The refunds that are due, less what Chargebee shows."""
        due, ours = self.due(), Counter[tuple[str, ReversalKind]]()
        for record in self._refund_records:
            ours[record.payment_id, record.kind] += record.amount
        # Our records count against their own kind first. The rest covers the payment's other reversals.
        spare = self.recorded()
        for refund in due:
            spare[refund.payment_id] -= min(refund.amount, ours[refund.payment_id, refund.kind])
        unit, missing = currencies.chargebee_unit(self.invoice.currency_code), []
        for refund in due:
            gap = max(0, refund.amount - ours[refund.payment_id, refund.kind])
            covered = min(gap, spare[refund.payment_id])
            spare[refund.payment_id] -= covered
            if gap - covered >= unit and refund.payment_id not in self.matched.in_doubt:
                missing.append(replace(refund, amount=(gap - covered) // unit * unit))
        return missing

    def next_write(self) -> tuple[RefundDue, Invoice | CreditNote, int] | None:
        """The next refund to record, the document to record it on, and the amount that fits there."""
        missing = self.missing()
        place = self._place_for(missing[0]) if missing else None
        return (missing[0], *place) if place else None

    def _place_for(self, refund: RefundDue) -> tuple[Invoice | CreditNote, int] | None:
        """Prefer a credit note that awaits its payout, so that no second note is raised."""
        refundable = [note for note in self.notes if note.is_live and note.type == "refundable"]
        for note in refundable:
            if note.unspent > 0:
                return note, min(refund.amount, note.unspent)
        paid = sum(link.applied_amount for link in self.invoice.successful_payments)
        paid += sum(link.applied_amount for link in self.invoice.applied_credits)
        room = paid - sum(note.total or 0 for note in refundable)
        return (self.invoice, min(refund.amount, room)) if room > 0 else None

    def over_recorded(self) -> int:
        """How much more Chargebee refunds than Primer did, for payments whose refunds paidup recorded."""
        if self.invoice.deleted:
            return 0
        beyond = self.recorded()
        for refund in self.due():
            beyond[refund.payment_id] -= refund.amount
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


async def of_invoice(
    sql: Sql, invoice_id: str, recorded: Sequence[Payment] | None = None
) -> InvoiceRefunds | None:
    """Read an invoice's refunds from our tables. A preview passes its own `recorded` payments."""
    invoice = await mirror.get(sql, Invoice, invoice_id)
    if invoice is None:
        return None
    if recorded is None:
        recorded = [payment for payment in await repository.of_order(sql, invoice_id) if payment.is_recorded]
    # In this order, whatever commits in between makes more seem recorded, never less.
    tenders = await invoice_repository.tenders_of(sql, [invoice_id])
    notes = await mirror.notes_of(sql, [invoice_id])
    records = await repository.refund_records(sql, invoice_id)
    matches = await invoice_repository.recorded_refunds(sql, [invoice_id])
    matched = matches.get(invoice_id, RecordedRefunds())
    return InvoiceRefunds(invoice, notes, recorded, tenders, records, matched)


# Jobs


@handles(SETTLE_RETURNS)
async def settle_returns(ctx: Context, invoice_id: str) -> None:
    with spending(Priority.EVENTS):
        await settle(ctx, invoice_id)


@handles(WATCH_RETURNS)
async def watch_returns(ctx: Context) -> None:
    """Check invoices again that changed in the mirror: staff may have repeated a refund, or fixed one."""
    now = ctx.clock.now()
    changed = await repository.changed_since_refunds_checked(ctx.database, now - WATCH_FOR, _MAX_AT_ONCE)
    await jobs.enqueue(ctx.database, SETTLE_RETURNS, changed, now)
    for subscription_id in await findings.open_subjects(ctx.database, FindingKind.STARTED_UNPAID):
        if not await _runs_unpaid(ctx, subscription_id):
            await findings.clear(ctx.database, [subscription_id], [FindingKind.STARTED_UNPAID], now)


async def settle(ctx: Context, invoice_id: str) -> None:
    """Undo the invoice's failed payments, record its missing refunds, and report what still differs."""
    refunds = await of_invoice(ctx.database, invoice_id)
    if refunds is None:
        return
    user_id = refunds.invoice.customer_id
    with structlog.contextvars.bound_contextvars(invoice_id=invoice_id, user_id=user_id):
        async with ctx.locks.user(user_id):
            undo_refusals = [await _undo(ctx, payment) for payment in refunds.failed_and_not_undone()]
            refusal = await _record_missing(ctx, invoice_id)
            await _report(ctx, invoice_id, refusal, next(filter(None, undo_refusals), None))


# Writing to Chargebee. The caller holds the user's lock.


async def _undo(ctx: Context, payment: Payment) -> str | None:
    """Take a failed payment out of Chargebee. Returns Chargebee's final refusal, if any."""
    if refusal := await failed_settlement.undo(ctx, payment, payment.transaction_id or ""):
        return refusal
    kind = ReversalKind.FAILURE
    record = RefundRecord(f"{payment.id}/{kind}", payment.id, kind, payment.recorded_amount or 0)
    await repository.add_refund_record(ctx.database, payment.order_id, record, ctx.clock.now())
    log.info("payment_undone", payment_id=payment.id)
    return None


async def _record_missing(ctx: Context, invoice_id: str) -> str | None:
    """Record each missing refund and chargeback in turn. Returns Chargebee's final refusal, if any."""

    async def step(attempt: Attempt) -> str | None:
        history = attempt.history
        refunds = await of_invoice(ctx.database, invoice_id)
        in_doubt = history.in_doubt(Action.RECORD_RETURN)
        if refunds is None or not (in_doubt or refunds.next_write()):
            return None
        refunds = await _read_afresh(ctx, refunds)
        if not await _find_lost_write(ctx, refunds, in_doubt):
            write = refunds.next_write()
            if write is None:
                await _close_unneeded(ctx, history, in_doubt)
                return None
            if refusal := attempt.final_refusal():
                return refusal
            await _record(ctx, refunds, history, *write, refusals=attempt.refusals)
        attempt.forget_failures()
        raise ReadAgain

    return await ctx.writes.execute(invoice_id, step)


async def _read_afresh(ctx: Context, refunds: InvoiceRefunds) -> InvoiceRefunds:
    """Refresh the invoice, its credit notes, and the invoices that those notes paid.

    Staff may have recorded the refund on one of those, and a note's payout need not show on its invoice.
    """
    fresh: list[Resource] = []
    reached = [refunds.invoice.id]
    for invoice_id in reached:
        invoice = await ctx.chargebee.retrieve(Invoice, invoice_id)
        if invoice is None:
            continue
        fresh.append(invoice)
        for link in invoice.issued_credit_notes:
            if note := await ctx.chargebee.retrieve(CreditNote, link.cn_id):
                fresh.append(note)
                reached += {spent.invoice_id for spent in note.allocations}.difference(reached)
    await sync.apply(ctx, fresh=fresh or [refunds.invoice.as_deleted()])
    return await of_invoice(ctx.database, refunds.invoice.id) or refunds


async def _find_lost_write(ctx: Context, refunds: InvoiceRefunds, in_doubt: list[Intent]) -> bool:
    """Commit a write whose reply was lost, if it is among the refunds that seem to be someone else's."""
    known = {record.reference for record in refunds.records}
    for note in refunds.notes if in_doubt else ():
        for link in note.linked_refunds if refunds.paid_out_by_others(note) else ():
            transaction = await ctx.chargebee.retrieve(Transaction, link.txn_id)
            reference = transaction.reference_number if transaction else None
            sent = {
                intent.subject: intent for intent in in_doubt if intent.parameters[_REFERENCE] == reference
            }
            intent = sent.get(f"{reference}@{note.id}") or sent.get(f"{reference}@")
            if intent and reference not in known:
                await _commit(ctx, refunds.invoice, intent, note.id, ())
                return True
    return False


async def _close_unneeded(ctx: Context, history: History, in_doubt: list[Intent]) -> None:
    """Close intents that never reached Chargebee and are no longer needed."""
    if in_doubt:
        history.wait_for_any_write()
    for intent in in_doubt:
        await writes.finish(
            ctx.database, intent.resource_id, intent.action, intent.subject, IntentState.REFUSED
        )


async def _record(
    ctx: Context,
    refunds: InvoiceRefunds,
    history: History,
    refund: RefundDue,
    on: Invoice | CreditNote,
    amount: int,
    *,
    refusals: Sequence[str],
) -> None:
    # A refund has no id at Primer, so the reference counts the payment's records.
    number = 1 + sum(record.payment_id == refund.payment_id for record in refunds.records)
    reference = f"{refund.payment_id}/{refund.kind}/{number}"
    subject = f"{reference}@{on.id if isinstance(on, CreditNote) else ''}"
    # Chargebee takes a date between the document's own and now.
    now = to_unix(ctx.chargebee.transport.last_answered_at)
    date = now if refusals else min(now, max(on.date, refund.at))
    reason = (
        ctx.settings.chargebee_refund_reason
        if isinstance(on, Invoice)
        else ctx.settings.chargebee_payout_reason
    )
    if reason is None and any("reason_code" in refusal for refusal in refusals):
        reason = forms.FALLBACK_REASON
    parameters = forms.refund(on, reference, amount, date, refund.kind is ReversalKind.CHARGEBACK, reason)
    earlier = history.unanswered(Action.RECORD_RETURN, subject)
    # An unanswered write is repeated unchanged even if more is due now: one reference names one amount.
    if earlier and int(earlier.parameters[_AMOUNT]) > int(parameters[_AMOUNT]):
        earlier = None
    async with ctx.database.transaction() as transaction:
        intent = await ctx.writes.claim(
            transaction, history, Action.RECORD_RETURN, subject, parameters, earlier
        )
    snapshots, transactions = await ctx.writes.send(
        intent,
        partial(ctx.chargebee.record_refund, on),
        lambda reply: (read_snapshots(reply), read_transactions(reply)),
    )
    if not snapshots.credit_notes:
        raise InDoubt(CallFailed("Chargebee's answer holds no credit note"))
    await _commit(ctx, refunds.invoice, intent, snapshots.credit_notes[0].id, snapshots.all() + transactions)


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
        is_new = await repository.add_refund_record(transaction, invoice.id, record, ctx.clock.now())
        if is_new and record.own_note:
            await invoice_repository.add_own_note(transaction, payment_id, note_id)
        await sync.post(ctx, transaction, batch, also=[invoice.id])
    log.info("return_recorded", payment_id=payment_id, kind=kind, amount=amount, credit_note_id=note_id)


# Findings


async def _report(ctx: Context, invoice_id: str, refusal: str | None, undo_refusal: str | None) -> None:
    # The revision first: if the invoice changes while we look, it is looked at again.
    status = await invoice_repository.status_of(ctx.database, invoice_id)
    refunds = await of_invoice(ctx.database, invoice_id)
    if status is None or refunds is None:
        return
    now = ctx.clock.now()
    for finding in _findings_of(refunds, refusal, undo_refusal):
        await findings.report_or_clear(ctx.database, finding, finding.amount, now)
    if any(payment.has_failed for payment in refunds.payments):
        for subscription_id in refunds.invoice.plan_subscription_ids:
            if await _runs_unpaid(ctx, subscription_id):
                finding = Finding(FindingKind.STARTED_UNPAID, subscription_id, status.user_id, invoice_id)
                await findings.report(ctx.database, finding, now)
    # A refund counts only against a record that the saga knows, so have it look for a new one.
    rerecorded = [
        payment.id
        for payment in refunds.payments
        if payment.invoice_revision != status.revision and may_be_rerecorded(payment, refunds.invoice)
    ]
    await jobs.enqueue(ctx.database, ADVANCE_PAYMENT, rerecorded, now, user_id=status.user_id)
    await repository.mark_refunds_checked(ctx.database, invoice_id, status.revision, now)


def _findings_of(refunds: InvoiceRefunds, refusal: str | None, undo_refusal: str | None) -> list[Finding]:
    """Return every possible finding. One whose amount is 0 is to be cleared."""
    invoice = refunds.invoice
    # Where the invoice's credit went on to pay others, `return_exceeds_invoice` says so already.
    paid_others = any(note.spent_outside(invoice.id) for note in refunds.notes if note.is_live)
    is_explained = refusal is None and paid_others
    amounts: dict[FindingKind, tuple[int, dict[str, object]]] = {
        FindingKind.RETURN_NOT_RECORDED: (
            0 if is_explained else sum(refund.amount for refund in refunds.missing()),
            {"missing": refunds.missing(), "answer": refusal or "the invoice has nothing left to refund"},
        ),
        FindingKind.RETURN_OVER_RECORDED: (
            refunds.over_recorded(),
            {
                "at_primer": refunds.due(),
                "credit_notes": {it.id: it.amount_refunded for it in refunds.notes if it.is_live},
                "in_chargebee": dict(refunds.recorded()),
            },
        ),
        FindingKind.UNDO_REFUSED: (
            sum(payment.recorded_amount or 0 for payment in refunds.failed_and_not_undone()),
            {"payments": [payment.id for payment in refunds.failed_and_not_undone()], "answer": undo_refusal},
        ),
    }
    return [
        Finding(
            kind, invoice.id, invoice.customer_id, invoice.id, None, amount, invoice.currency_code, evidence
        )
        for kind, (amount, evidence) in amounts.items()
    ]


async def _runs_unpaid(ctx: Context, subscription_id: str) -> bool:
    """Whether paidup started it and its payment then failed. It is not cancelled, so it can be paid again."""
    start = await writes.last_start(ctx.database, subscription_id)
    subscription = await mirror.get(ctx.database, Subscription, subscription_id)
    if start is None or start.state is not IntentState.DONE or subscription is None:
        return False
    is_funded = (
        await invoice_repository.invoice_funding_subscription(ctx.database, subscription_id) is not None
    )
    return not (is_funded or subscription.deleted or subscription.status == "cancelled")
