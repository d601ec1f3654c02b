"""The checks before a cut-over is fixed, and the decisions on payments that the old system left half done.

A site without history needs none of this: its first start fixes the cut-over.
"""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime, timedelta

from paidup.billing import cursor
from paidup.billing.service import Billing
from paidup.cutover import stages
from paidup.cutover.credits import credits_if_paid
from paidup.cutover.stages import NEXT_STEP, Stage, WrongStage
from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock, to_unix
from paidup.infra.database import Database
from paidup.infra.errors import PaidupError, printable
from paidup.infra.setting_values import TimeWithoutOffset
from paidup.infra.tasks import at_most
from paidup.invoices import mirror
from paidup.invoices import repository as invoice_repository
from paidup.invoices.model import became_paid_at
from paidup.jobs import store as jobs
from paidup.payments import old_payments
from paidup.payments import store as payments
from paidup.payments.fetching import Fetcher
from paidup.payments.kinds import ADVANCE_PAYMENT
from paidup.payments.payment import Payment
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import END_OF_TIME, Chargebee
from paidup.providers.chargebee.records import Invoice
from paidup.providers.primer.client import Primer
from paidup.providers.primer.records import WITHOUT_MONEY, read_summary
from paidup.wallet import store as wallets

# An older payment becomes the finding `undecided_payment` if a reconciliation ever comes to record it.
LOOK_BACK = timedelta(days=90)
# Between this machine's clock and whichever the operator read.
_CLOCK_SLACK = timedelta(seconds=30)
_BUDGET_PATIENCE_SECONDS = 65
_PRIMER_READS_AT_ONCE = 8


@dataclass(frozen=True)
class OldPayment:
    """Its invoice was not paid at the cut-over, so paidup grants for it, unless the old system has."""

    payment_id: str
    invoice_id: str
    user_id: str
    amount: int
    currency: str
    made_at: datetime
    credits: int
    # None until an operator has decided.
    was_credited: bool | None


class Cutover:
    def __init__(
        self, database: Database, chargebee: Chargebee, primer: Primer, fetcher: Fetcher, clock: Clock
    ) -> None:
        self._database = database
        self._chargebee = chargebee
        self._primer = primer
        self._fetcher = fetcher
        self._clock = clock
        # Read-only, so that no posting of ours can cross another replica's fixing of the cut-over.
        self._billing = Billing(database, chargebee, clock, read_only=True)

    def check_time(self, at: datetime) -> None:
        if isinstance(at, TimeWithoutOffset):
            raise PaidupError(
                f"The cut-over's time needs an offset: {at:%Y-%m-%dT%H:%M:%S}Z for UTC, or such as +02:00."
            )
        if (ahead := at - self._clock.now()) > _CLOCK_SLACK:
            raise PaidupError(
                f"The cut-over's time is {round(ahead.total_seconds() / 60)} minutes in the future, and "
                "what is paid until then would earn nothing. Give the time at which the old system stopped."
            )

    async def check_start(self, configured: datetime | None, *, may_write: bool) -> bool:
        """Raises unless this start is in order. True if it is to fix a cut-over from an old system."""
        if await cursor.start_from(self._database):
            return False
        try:
            return await self._check_first_start(configured, may_write=may_write)
        except PaidupError:
            if await cursor.start_from(self._database):  # Another replica has passed, and is at work.
                return False
            raise

    async def _check_first_start(self, configured: datetime | None, *, may_write: bool) -> bool:
        if configured:
            self.check_time(configured)
        if not may_write or not await self._has_history():
            return False
        stage = await stages.stage_of(self._database)
        refusal = (
            "Customers have paid on this site before, so paidup has to move in first (docs/adopting.md)."
        )
        if stage is Stage.NEW:
            raise WrongStage(f"{refusal} Start it with PAIDUP_READ_ONLY=true, then run `paidup cutover`.")
        if stage is Stage.WATCHING:
            raise WrongStage(f"{refusal} Keep PAIDUP_READ_ONLY=true. Next: {NEXT_STEP[stage]}")
        if configured is None:
            raise WrongStage(f"{refusal} Set PAIDUP_START_FROM to the time at which the old system stopped.")
        if undecided := [it for it in await self.old_payments(configured) if it.was_credited is None]:
            ids = ", ".join(printable(it.payment_id) for it in undecided[:10]) + ", ..." * (
                len(undecided) > 10
            )
            raise WrongStage(
                f"The old system may have credited {len(undecided):,} payment(s) that paidup would credit "
                f"again: {ids}. `paidup cutover` lists them; decide each with `paidup cutover decide`."
            )
        return True

    async def _has_history(self) -> bool:
        """Whether an invoice is paid, or a payment that may be for one was made."""
        with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
            if not await anext(self._chargebee.listed(Invoice, {})):
                return False
            if await anext(self._chargebee.listed(Invoice, {"status": ["paid"]})):
                return True
        async for page in self._primer.search():
            if any(read_summary(row).status not in WITHOUT_MONEY for row in page.rows):
                return True
        return False

    async def old_payments(self, at: datetime) -> list[OldPayment]:
        """For the time before the cut-over is fixed, at `at`.

        They were made before it and not recorded in time; or after it, and recorded by something else.
        """
        await self._catch_up()
        ids = await invoice_repository.unpaid_or_changed_since(self._database, at)
        invoices = {
            it.id: it
            for it in await mirror.get_each(self._database, Invoice, ids)
            if it.is_payable or (it.is_paid and became_paid_at(it) >= to_unix(at))
        }
        if not invoices:
            return []
        # Primer's list lags, and the webhooks that came while paidup watched do not.
        payment_ids = {it.id for it in await payments.of_orders(self._database, list(invoices))}
        async for page in self._primer.search(from_date=at - LOOK_BACK):
            payment_ids |= {row.id for row in map(read_summary, page.rows) if row.order_id in invoices}
        found = []
        for seen in filter(None, await at_most(_PRIMER_READS_AT_ONCE, self._fetcher.look, payment_ids)):
            payment = seen.on_top_of(await payments.get(self._database, seen.id))
            invoice = invoices.get(payment.order_id)
            # An old system may credit what is only authorized, or still settling.
            has_money = not (payment.is_pending or payment.has_failed or payment.why_nothing_is_left)
            if invoice and has_money and (invoice.is_paid or payment.primer_created_at < at):
                found.append(await self._described(payment, invoice))
        return sorted(found, key=lambda it: (it.made_at, it.payment_id))

    async def _catch_up(self) -> None:
        """The poller may be behind, or not running."""
        since = to_unix((await cursor.position(self._database)).trailing)
        with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
            invoices = await self._chargebee.every(Invoice, {}, between={"updated_at": (since, END_OF_TIME)})
            for invoice in await mirror.news_among(self._database, invoices):
                await self._billing.apply(hints=[invoice])

    async def undecided_since(self) -> list[OldPayment]:
        """Those that have turned up after the cut-over."""
        found = []
        for payment_id in sorted(await findings.open_subjects(self._database, FindingKind.UNDECIDED_PAYMENT)):
            payment = await payments.get(self._database, payment_id)
            if payment and (invoice := await mirror.get(self._database, Invoice, payment.order_id)):
                found.append(await self._described(payment, invoice))
        return found

    async def _described(self, payment: Payment, invoice: Invoice) -> OldPayment:
        return OldPayment(
            payment.id,
            invoice.id,
            invoice.customer_id,
            payment.amount,
            payment.currency,
            payment.primer_created_at,
            await credits_if_paid(self._database, invoice),
            (await old_payments.decisions(self._database, [payment.id])).get(payment.id),
        )

    async def decide(self, wanted: Collection[OldPayment], was_credited: bool, by: Operator) -> None:
        """All or none. Each is then recorded in Chargebee, as soon as paidup may write."""
        now = self._clock.now()
        async with self._database.transaction() as transaction:
            is_fixed = await cursor.start_from(transaction, hold=True) is not None
            for user_id in sorted({it.user_id for it in wanted}):
                await wallets.lock(transaction, user_id)
            for it in wanted:
                status = await invoice_repository.status_of(transaction, it.invoice_id)
                if is_fixed and status and status.paid_before_start is not None:
                    raise WrongStage(
                        f"Invoice {it.invoice_id} has been paid and posted. Nothing was changed."
                    )
                await old_payments.decide(transaction, it.payment_id, it.invoice_id, was_credited, now)
                before, after = {"was_credited": it.was_credited}, {"was_credited": was_credited}
                await audit.record(
                    transaction, by, "decide_payment", it.payment_id, it.user_id, before, after, now
                )
            await jobs.enqueue(transaction, ADVANCE_PAYMENT, [it.payment_id for it in wanted], now)
