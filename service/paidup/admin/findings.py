"""Lets an operator resolve or dismiss findings. This moves no money and changes no balance."""

from collections.abc import Collection
from dataclasses import dataclass
from datetime import datetime
from typing import Literal

from paidup.findings import repository as findings
from paidup.findings.repository import FindingState, StoredFinding
from paidup.infra import audit
from paidup.infra.audit import AuditEntry, Operator
from paidup.infra.database import Database, Sql
from paidup.infra.errors import PaidupError

Closing = Literal[FindingState.RESOLVED, FindingState.DISMISSED]


class NoSuchFinding(PaidupError):
    def __init__(self, numbers: Collection[int]) -> None:
        super().__init__(f"There is no finding {', '.join(map(str, sorted(numbers)))}. Nothing was changed.")
        self.numbers = numbers


@dataclass(frozen=True)
class Change:
    number: int
    kind: str
    before: FindingState
    after: FindingState


async def close(
    database: Database, numbers: Collection[int], state: Closing, by: Operator, now: datetime
) -> list[Change]:
    """Close all the findings or none.

    One that closed itself is left alone, as dismissing it would hide the problem if it came back.
    """
    async with database.transaction() as transaction:
        found = await findings.lock(transaction, numbers)
        if missing := set(numbers) - {finding.number for finding in found}:
            raise NoSuchFinding(missing)
        changes = []
        for finding in found:
            after = finding.state if finding.state is FindingState.GONE else state
            changes.append(Change(finding.number, finding.kind, finding.state, after))
            if after is not finding.state:
                await findings.close(transaction, finding.number, after, now)
                await audit.record(
                    transaction,
                    by,
                    findings.AUDIT_ACTIONS[after],
                    str(finding.number),
                    finding.user_id,
                    _audit_fields(finding, finding.state),
                    _audit_fields(finding, after),
                    now,
                )
        return changes


async def with_history(sql: Sql, number: int) -> tuple[StoredFinding, list[AuditEntry]]:
    """Return the finding, and what operators have done to it or to its payment, oldest first."""
    finding = await findings.get(sql, number)
    if finding is None:
        raise PaidupError(f"There is no finding {number}.")
    entries = await audit.history(sql, str(number), findings.AUDIT_ACTIONS.values())
    if finding.payment_id:
        entries += await audit.history(sql, finding.payment_id)
    return finding, sorted(entries, key=lambda entry: entry.id)


def _audit_fields(finding: StoredFinding, state: FindingState) -> dict[str, object]:
    """Include the amount, because the finding's own is overwritten each time it is seen again."""
    return {
        "state": state,
        "kind": finding.kind,
        "subject": finding.subject,
        "amount": finding.amount,
        "currency": finding.currency,
    }
