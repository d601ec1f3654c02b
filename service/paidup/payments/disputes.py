"""Folds a payment's dispute events into what each dispute means for the money. No I/O.

Events come twice and out of order, so the result depends only on which have come.

What the saga asks of this package.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from datetime import datetime
from enum import StrEnum

from paidup.context import Context
from paidup.entitlements.model import Reversal, ReversalKind
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.payments import repository
from paidup.payments.model import Payment

DISPUTE, PREARBITRATION = "DISPUTE", "PREARBITRATION"


class Outcome(StrEnum):
    # Within one stage, a later one here beats an earlier.
    OPEN = "open"
    WON = "won"
    LOST = "lost"


# Any other status, CHALLENGED or one that we do not know, leaves it open.
_OUTCOMES = {
    "WON": Outcome.WON,
    "CANCELLED": Outcome.WON,
    "LOST": Outcome.LOST,
    "ACCEPTED": Outcome.LOST,
    "EXPIRED": Outcome.LOST,
}


@dataclass(frozen=True)
class DisputeEvent:
    dispute_id: str
    type: str
    status: str
    amount: int | None
    currency: str
    arrived_at: int

    @classmethod
    def read(cls, fields: Mapping[str, object], arrived_at: int) -> "DisputeEvent":
        """DISPUTE.OPENED has neither a type nor a status."""
        amount = str(fields.get("amount", "")).removesuffix(".0")
        return cls(
            str(fields.get("processorDisputeId", "")),
            str(fields.get("type", DISPUTE)).upper(),
            str(fields.get("status", "OPEN")).upper(),
            int(amount) if amount.isdecimal() and int(amount) else None,
            str(fields.get("currency", "")).upper(),
            arrived_at,
        )


@dataclass(frozen=True)
class Dispute:
    id: str
    stage: str
    outcome: Outcome
    amount: int
    opened_at: int

    @property
    def withheld(self) -> Reversal:
        kind = ReversalKind.CHARGEBACK if self.outcome is Outcome.LOST else ReversalKind.OPEN_DISPUTE
        return Reversal(0 if self.outcome is Outcome.WON else self.amount, self.opened_at, kind, self.id)


def fold(
    events: Iterable[DisputeEvent], settlements: Mapping[tuple[str, str], Outcome], amount: int, currency: str
) -> list[Dispute]:
    """`settlements` are operators' outcomes, by dispute and stage. Primer's own come before them."""
    by_id = defaultdict(list)
    for event in events:
        if event.type != "RETRIEVAL":  # Only a question; no money moves.
            by_id[event.dispute_id].append(event)
    return [
        _fold_one(dispute_id, its, settlements, amount, currency) for dispute_id, its in sorted(by_id.items())
    ]


def _fold_one(
    dispute_id: str,
    events: Sequence[DisputeEvent],
    settlements: Mapping[tuple[str, str], Outcome],
    amount: int,
    currency: str,
) -> Dispute:
    first = [event for event in events if event.type != PREARBITRATION]
    appeal = [event for event in events if event.type == PREARBITRATION]
    stage, outcome = (PREARBITRATION, _outcome_of(appeal)) if appeal else (DISPUTE, _outcome_of(first))
    if appeal and _outcome_of(first) is Outcome.LOST:
        # Only winning the appeal brings the money back. Dropping it does not.
        is_overturned = outcome is Outcome.WON and any(event.status == "WON" for event in appeal)
        outcome = Outcome.WON if is_overturned else Outcome.LOST
    by_operator = outcome is Outcome.OPEN and (dispute_id, stage) in settlements
    # With no amount in the payment's own currency, the whole payment is taken to be disputed.
    amounts = [event.amount for event in events if event.amount and event.currency in ("", currency)]
    return Dispute(
        dispute_id,
        stage,
        settlements[dispute_id, stage] if by_operator else outcome,
        min(amount, max(amounts, default=amount)),
        min(event.arrived_at for event in events),
    )


def _outcome_of(events: Sequence[DisputeEvent]) -> Outcome:
    outcomes = (_OUTCOMES.get(event.status, Outcome.OPEN) for event in events)
    return max(outcomes, key=list(Outcome).index, default=Outcome.OPEN)


async def disputes_of(sql: Sql, payment: Payment) -> list[Dispute]:
    stored = await repository.stored_events(sql, payment.id, "DISPUTE.")
    if not stored:
        return []
    rows = await sql.fetch("SELECT * FROM dispute_settlements WHERE payment_id = $1 ORDER BY id", payment.id)
    return fold(
        (DisputeEvent.read(fields, to_unix(arrived_at)) for _, fields, arrived_at in stored),
        {(row["dispute_id"], row["stage"]): Outcome(row["outcome"]) for row in rows},
        payment.amount,
        payment.currency,
    )


async def add_settlement(
    sql: Sql, payment_id: str, dispute: Dispute, outcome: Outcome, now: datetime
) -> None:
    await sql.execute(
        """INSERT INTO dispute_settlements (payment_id, dispute_id, stage, outcome, created_at)
           VALUES ($1, $2, $3, $4, $5)""",
        payment_id,
        dispute.id,
        dispute.stage,
        outcome,
        now,
    )


async def withheld_by(sql: Sql, payment: Payment) -> tuple[Reversal, ...]:
    return tuple(dispute.withheld for dispute in await disputes_of(sql, payment))


async def note_unknown(ctx: Context, sql: Sql, payment_id: str) -> None:
    events = [
        {"event_type": event_type, **fields}
        for prefix in ("DISPUTE.", "PAYMENT.REFUND")
        for event_type, fields, _ in await repository.stored_events(sql, payment_id, prefix)
    ]
    if events:
        kind = FindingKind.UNKNOWN_PAYMENT_REVERSED
        finding = Finding(kind, payment_id, payment_id=payment_id, evidence={"events": events[-10:]})
        await findings.report(sql, finding, ctx.clock.now())


def dispute_findings(payment: Payment) -> list[Finding]:
    """Each holds only if it has an amount."""
    still_open = [
        money for money in payment.disputes if money.kind is ReversalKind.OPEN_DISPUTE and money.amount
    ]
    final = [
        money for money in payment.refunds + payment.disputes if money.kind is not ReversalKind.OPEN_DISPUTE
    ]
    amounts: dict[FindingKind, tuple[int, dict[str, object]]] = {
        FindingKind.OPEN_DISPUTE: (sum(money.amount for money in still_open), {"disputes": still_open}),
        FindingKind.RETURNED_MORE_THAN_PAID: (
            max(0, sum(money.amount for money in final) - payment.amount),
            {"paid": payment.amount, "returns": final},
        ),
    }
    return [
        Finding(
            kind,
            payment.id,
            payment.user_id,
            payment.order_id,
            payment.id,
            amount,
            payment.currency,
            evidence,
        )
        for kind, (amount, evidence) in amounts.items()
    ]
