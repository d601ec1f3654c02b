"""An operator's word that a renewal invoice may be charged. The service then charges it as any other."""

from collections.abc import Sequence
from dataclasses import dataclass

from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.infra.errors import PaidupError, printable
from paidup.operations.renewals.prospects import APPROVABLE, Prospect
from paidup.operations.renewals.saved_methods import SavedMethods
from paidup.operations.renewals.survey import MAX_LISTED, Survey, Wanted
from paidup.operations.renewals.wording import in_words
from paidup.payments import attempts
from paidup.renewals import store
from paidup.renewals.outlook import outlook_of

APPROVE = "approve_renewal"


class CannotApprove(PaidupError):
    def __init__(self, why: str) -> None:
        super().__init__(printable(f"{why}. Nothing was changed."))


@dataclass(frozen=True)
class Approval:
    # As they stood before.
    prospects: list[Prospect]
    # Those that changed between the look and the act, and were left alone.
    skipped: list[str]
    # How many more may match, beyond the limit.
    left: int
    is_paused: bool

    @property
    def to_charge(self) -> dict[str, int]:
        totals: dict[str, int] = {}
        for it in self.prospects:
            if it.once_approved and it.once_approved.next_attempt_at:
                totals[it.currency] = totals.get(it.currency, 0) + it.amount
        return totals


class Approver:
    def __init__(self, database: Database, survey: Survey, clock: Clock) -> None:
        self._database = database
        self._survey = survey
        self._clock = clock

    async def approve(self, which: Sequence[str] | Wanted, by: Operator, *, apply: bool) -> Approval:
        """Of invoices that are named, either all can be approved or none is."""
        on_since, is_paused = await self._survey.switch()
        if on_since is None:
            raise CannotApprove("Renewals are off. Turn them on first: `paidup renewals` shows what follows")
        if isinstance(which, Wanted):
            saved = self._survey.saved_methods(which.limit)
            statuses = [it for it in APPROVABLE if it in which.statuses or not which.statuses]
            if not statuses:
                raise CannotApprove(f"Only an invoice that is {' or '.join(APPROVABLE)} can be approved")
            wanted = Wanted(which.limit, which.user_id, statuses)
            unpaid = await self._survey.unpaid(wanted, saved)
            found, left = unpaid.prospects, unpaid.not_listed
        else:
            saved, left = self._survey.saved_methods(len(which)), 0
            found = await self._named(which, saved)
        if saved.problems:
            raise CannotApprove(saved.problems[0])
        skipped = [it.invoice_id for it in found if apply and not await self._approve(it, saved, by)]
        return Approval([it for it in found if it.invoice_id not in skipped], skipped, left, is_paused)

    async def _named(self, invoice_ids: Sequence[str], saved: SavedMethods) -> list[Prospect]:
        if len(invoice_ids) > MAX_LISTED:
            raise CannotApprove(f"At most {MAX_LISTED:,} invoices can be approved at once")
        found = {it.invoice_id: it for it in await self._survey.prospects(invoice_ids, saved)}
        for invoice_id in invoice_ids:
            if invoice_id not in found:
                raise CannotApprove(f"paidup has not heard of an invoice {invoice_id}")
            if not found[invoice_id].may_be_approved and not saved.problems:
                words = in_words(found[invoice_id].standing)
                raise CannotApprove(f"Invoice {invoice_id} does not wait for approval ({words})")
        return list(found.values())

    async def _approve(self, seen: Prospect, saved: SavedMethods, by: Operator) -> bool:
        methods = saved.known(seen.invoice_id)
        async with self._database.transaction() as transaction:
            await attempts.lock_payer(transaction, seen.user_id)
            case = await self._survey.case(transaction, seen.invoice_id)
            if case is None or (outlook := outlook_of(case, methods)).status not in APPROVABLE:
                return False
            # The sweep may not have made its row yet.
            await store.save(transaction, case, outlook)
            now = self._clock.now()
            await store.approve(transaction, seen.invoice_id, now)
            before = {"status": outlook.status, "reason": outlook.reason}
            after = {"status": "approved", "amount": case.invoice.amount_due, "currency": seen.currency}
            await audit.record(transaction, by, APPROVE, seen.invoice_id, seen.user_id, before, after, now)
        return True
