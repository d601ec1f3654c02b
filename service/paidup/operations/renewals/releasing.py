"""Ends a charge that stays unknown, or that Primer will not cancel, on an operator's word."""

from dataclasses import dataclass, replace
from datetime import datetime

from paidup.findings import store as findings
from paidup.findings.kinds import FindingKind
from paidup.infra import audit
from paidup.infra.audit import Operator
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.infra.errors import PaidupError, printable
from paidup.operations.renewals.prospects import Standing, standing_of
from paidup.operations.renewals.survey import Survey
from paidup.payments import attempts
from paidup.providers.primer.records import PENDING
from paidup.renewals import charges, store
from paidup.renewals.charges import RESEND_AFTER, RESEND_WITHIN, Charge, ChargeState
from paidup.renewals.charging import Charger
from paidup.renewals.outlook import Case

RELEASE, FOLLOW = "release_charge", "follow_charge"


class CannotRelease(PaidupError):
    def __init__(self, invoice_id: str, why: str) -> None:
        super().__init__(printable(f"Invoice {invoice_id} cannot be released: {why}. Nothing was changed."))


@dataclass(frozen=True)
class Release:
    invoice_id: str
    user_id: str
    amount: int
    currency: str
    # What to look for in the metadata of Primer's payments.
    idempotency_key: str
    first_sent_at: datetime
    was_received: bool
    # If Primer turns out to have its payment, that is followed, and nothing is released.
    payment_id: str | None = None
    payment_status: str | None = None
    once_released: Standing | None = None


class Releaser:
    def __init__(self, database: Database, survey: Survey, charger: Charger, clock: Clock) -> None:
        self._database = database
        self._survey = survey
        self._charger = charger
        self._clock = clock

    async def release(
        self, invoice_id: str, by: Operator, *, apply: bool, even_if_received: bool = False
    ) -> Release:
        case = await self._survey.case(self._database, invoice_id)
        if case is None:
            raise CannotRelease(invoice_id, "paidup has not heard of it")
        charge = _stuck_charge(case, is_uncancellable=await self._is_uncancellable(case.live_charge))
        release = Release(
            *(invoice_id, charge.user_id, charge.amount, charge.currency),
            *(charge.idempotency_key, charge.created_at, charge.was_received),
        )
        payment = await self._charger.payment_of(charge)
        if payment and not (charge.state is ChargeState.PENDING and payment.status == PENDING):
            if apply:
                await self._follow(charge, payment.id, by)
            return replace(release, payment_id=payment.id, payment_status=payment.status)
        if apply:
            await self._void(charge, by, even_if_received=even_if_received)
        others = [it for it in case.charges if it != charge]
        standing = await standing_of(replace(case, charges=others), self._survey.saved_methods())
        return replace(release, once_released=standing)

    async def _is_uncancellable(self, charge: Charge | None) -> bool:
        if charge is None or charge.state is not ChargeState.PENDING or charge.payment_id is None:
            return False
        standing = await findings.standing(self._database, [charge.payment_id])
        return any(finding.kind is FindingKind.CANCEL_REFUSED for finding, _ in standing)

    async def _follow(self, charge: Charge, payment_id: str, by: Operator) -> None:
        await self._charger.follow(charge.invoice_id)
        now, before, after = self._clock.now(), _for_the_log(charge), {"payment_id": payment_id}
        async with self._database.transaction() as transaction:
            await store.look_again(transaction, charge.invoice_id, now)
            await audit.record(transaction, by, FOLLOW, charge.invoice_id, charge.user_id, before, after, now)

    async def _void(self, seen: Charge, by: Operator, *, even_if_received: bool) -> None:
        invoice_id, now = seen.invoice_id, self._clock.now()
        async with self._database.transaction() as transaction:
            await attempts.lock_payer(transaction, seen.user_id)
            charge = await charges.unfinished(transaction, invoice_id)
            if charge and charge.state is ChargeState.PENDING and not even_if_received:
                raise CannotRelease(
                    invoice_id,
                    f"its payment {charge.payment_id} is still pending, and may yet take money. Only if "
                    "the processor confirms that it will not, add --even-if-received",
                )
            if charge and charge.was_received and not even_if_received:
                raise CannotRelease(
                    invoice_id,
                    "Primer has said that it knows this charge's key, so it should have a payment. Find "
                    "that and replay it. Only if Primer confirms that no money moved, add --even-if-received",
                )
            if charge != seen or not await charges.void_if_unchanged(transaction, seen, now):
                raise CannotRelease(invoice_id, "its charge has just changed; look again")
            await findings.clear(transaction, [invoice_id], [FindingKind.CHARGE_UNKNOWN], now)
            await store.look_again(transaction, invoice_id, now)
            before, after = _for_the_log(seen), _for_the_log(replace(seen, state=ChargeState.VOID))
            await audit.record(transaction, by, RELEASE, invoice_id, seen.user_id, before, after, now)


def _stuck_charge(case: Case, *, is_uncancellable: bool) -> Charge:
    invoice_id, charge = case.invoice.id, case.live_charge
    if charge is None:
        raise CannotRelease(invoice_id, "it has no charge whose outcome is unknown")
    if is_uncancellable:
        return charge
    if charge.state is not ChargeState.UNKNOWN:
        raise CannotRelease(invoice_id, f"its charge is {charge.state}, as payment {charge.payment_id}")
    if not charge.stays_unknown(case.now):
        until = charge.created_at + RESEND_WITHIN + RESEND_AFTER
        raise CannotRelease(invoice_id, f"a request may be on its way until {until:%Y-%m-%d %H:%M:%S} UTC")
    return charge


def _for_the_log(charge: Charge) -> dict[str, object]:
    return {
        "state": charge.state,
        "idempotency_key": charge.idempotency_key,
        "was_received": charge.was_received,
    }
