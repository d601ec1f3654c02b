"""One Primer payment, and how far it has come."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field, replace
from datetime import datetime
from enum import StrEnum

import msgspec

from paidup.entitlements.model import Reversal, ReversalKind, Tender
from paidup.infra.clock import to_unix
from paidup.providers.currencies import show
from paidup.providers.primer.records import PARTIALLY_SETTLED, SETTLED, SETTLING, WITHOUT_MONEY, PrimerPayment


class State(StrEnum):
    RECEIVED = "received"
    VERIFIED = "verified"
    RECORDED = "recorded"
    COMPLETED = "completed"
    DECLINED = "declined"
    NEEDS_REVIEW = "needs_review"
    # Neither its order nor its customer is ours: a Primer account can be shared.
    FOREIGN = "foreign"


UNDER_WAY = (State.RECEIVED, State.VERIFIED, State.RECORDED)
_REVERSALS = {
    ReversalKind.REFUND: "refunded",
    ReversalKind.CHARGEBACK: "charged back",
    ReversalKind.OPEN_DISPUTE: "disputed",
}
_PROGRESS = {SETTLING: 1, PARTIALLY_SETTLED: 2, SETTLED: 3, **dict.fromkeys(WITHOUT_MONEY, 3)}


@dataclass(frozen=True)
class Payment:
    """A payment as Primer's API reports it. Nothing here comes from a caller or a webhook's body."""

    id: str
    primer_status: str
    user_id: str
    order_id: str
    amount: int
    currency: str
    refunds: tuple[Reversal, ...]
    primer_created_at: datetime
    # When it first counted as paid. It can still fail after that, if that was while settling.
    paid_at: datetime | None
    # One for each dispute; a dispute that was won stays, with no amount.
    disputes: tuple[Reversal, ...] = ()
    state: State = State.RECEIVED
    reason: str = ""
    transaction_id: str | None = None
    recorded_amount: int | None = None
    invoice_revision: int | None = None
    # The order that Primer names, once `order_id` has become that checkout's invoice.
    checkout_id: str | None = None
    # The sum of pending refunds. It takes no credits back, and is not stored.
    refunding: int = field(default=0, compare=False)
    # Primer's code for why it failed. It is only shown.
    decline_reason: str = field(default="", compare=False)
    # The row's refunds and disputes as text, by which a guarded update sees that they have not changed.
    stored_reversals: str = field(default="", compare=False, repr=False)

    @classmethod
    def from_primer(cls, seen: PrimerPayment, now: datetime, paid_statuses: Collection[str]) -> "Payment":
        # Primer gives no settlement time, so use the last change when it is first seen paid.
        changed_at = seen.changed_at or now
        return cls(
            seen.id,
            seen.status,
            seen.customer_id or "",
            seen.order_id or "",
            seen.amount,
            seen.currency_code.upper(),
            tuple(
                Reversal(refund.amount, to_unix(refund.at or changed_at)) for refund in seen.settled_refunds()
            ),
            seen.created_at or now,
            changed_at if seen.status in paid_statuses else None,
            refunding=seen.refunding(),
            decline_reason=seen.decline_reason,
        )

    def updated_by(self, newer: "Payment") -> "Payment":
        """Apply a newer reading. Once paid, status and refunds only advance, so a stale read is safe."""
        if self.paid_at is None:
            is_news = newer.primer_status != self.primer_status or newer.paid_at is not None
            same = replace(self, disputes=newer.disputes, decline_reason=newer.decline_reason)
            return newer if is_news else same
        has_progressed = _PROGRESS.get(newer.primer_status, 0) > _PROGRESS.get(self.primer_status, 0)
        return replace(
            self,
            primer_status=newer.primer_status if has_progressed else self.primer_status,
            refunds=newer.refunds if _sum(newer.refunds) > _sum(self.refunds) else self.refunds,
            disputes=newer.disputes,
            refunding=newer.refunding,
            decline_reason=newer.decline_reason or self.decline_reason,
        )

    def on_top_of(self, stored: "Payment | None") -> "Payment":
        """Apply this reading to the stored payment, if there is one."""
        return stored.updated_by(self) if stored else self

    @property
    def is_settled(self) -> bool:
        return self.primer_status == SETTLED

    @property
    def is_pending(self) -> bool:
        """Whether no money is held yet. The payer may have left, say at a 3-D Secure page."""
        return self.primer_status == "PENDING"

    @property
    def has_failed(self) -> bool:
        return self.primer_status in WITHOUT_MONEY

    @property
    def has_ended(self) -> bool:
        return self.state not in UNDER_WAY

    @property
    def is_recorded(self) -> bool:
        return self.recorded_amount is not None

    @property
    def has_reversals(self) -> bool:
        return bool(self.refunds or self.disputes or self.has_failed)

    @property
    def reversals(self) -> tuple[Reversal, ...]:
        """Refunds and disputes, final ones first, capped at the amount that was paid."""
        if self.has_failed:
            return (Reversal(self.amount, 0, ReversalKind.FAILURE),)
        left, reversals = self.amount, []
        for reversal in sorted(
            self.refunds + self.disputes, key=lambda reversal: list(ReversalKind).index(reversal.kind)
        ):
            reversals.append(msgspec.structs.replace(reversal, amount=min(left, reversal.amount)))
            left -= reversals[-1].amount
        return tuple(reversals)

    def reversed_by(self, kind: ReversalKind) -> int:
        return _sum(reversal for reversal in self.reversals if reversal.kind is kind)

    @property
    def reversals_in_words(self) -> str:
        """Such as "4.00 USD refunded, 3.00 USD disputed". Empty if there are none."""
        amounts = ((self.reversed_by(kind), name) for kind, name in _REVERSALS.items())
        return ", ".join(f"{show(amount, self.currency)} {name}" for amount, name in amounts if amount)

    @property
    def finally_reversed(self) -> int:
        return _sum(reversal for reversal in self.reversals if reversal.kind is not ReversalKind.OPEN_DISPUTE)

    @property
    def full_reversal_reason(self) -> str | None:
        if self.has_failed:
            return self.primer_status.lower()
        if not 0 < self.amount <= self.finally_reversed:
            return None
        return "refunded" if _sum(self.refunds) >= self.amount else "charged_back"

    @property
    def surplus(self) -> int:
        """The amount that is neither on the invoice nor back with the payer."""
        return max(0, self.amount - (self.recorded_amount or 0) - self.finally_reversed)

    @property
    def surplus_subject(self) -> str:
        """Names the intent to record more of it. Each amount that is on the invoice is added to only once."""
        return f"{self.id}+{self.recorded_amount}"

    def tender(self, recorded_amount: int | None = None, *, completes: bool = False) -> Tender:
        if recorded_amount is None:
            recorded_amount = self.recorded_amount or 0
        surplus = max(0, self.amount - recorded_amount)
        return Tender(
            self.id,
            self.order_id,
            self.amount,
            surplus,
            self.reversals,
            self.transaction_id,
            completes=completes,
        )


@dataclass(frozen=True)
class RefundRecord:
    """A refund, chargeback or failed settlement that paidup has entered in Chargebee."""

    reference: str
    payment_id: str
    kind: ReversalKind
    amount: int
    note_id: str | None = None
    # Whether the write raised the credit note, rather than paying out one that existed.
    own_note: bool = False


def _sum(reversals: Iterable[Reversal]) -> int:
    return sum(reversal.amount for reversal in reversals)
