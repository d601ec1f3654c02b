"""Deleted and emptied customers, and their findings.

A deleted customer's wallet is closed, not clawed back into debt. The id can be used again.
"""

from datetime import datetime

from paidup.customers import repository
from paidup.findings import repository as findings
from paidup.findings.kinds import FindingKind
from paidup.findings.repository import Finding
from paidup.infra.clock import from_unix
from paidup.infra.database import Sql
from paidup.providers.chargebee.records import Document
from paidup.wallet import closures


async def deleted_at(sql: Sql, user_id: str) -> int | None:
    """Return when the customer was deleted, unless reopened. Invoices raised up to then earn nothing."""
    deletion = await repository.deletion_of(sql, user_id)
    return deletion.at if deletion and deletion.voids_invoices else None


async def went_with_its_customer(sql: Sql, document: Document) -> bool:
    deletion = await repository.deletion_of(sql, document.customer_id)
    return deletion is not None and document.raised_at <= deletion.at


async def report_forfeit(sql: Sql, user_id: str, now: datetime) -> Finding | None:
    """Raise `customer_deleted` if closing the wallet took credits, and return it."""
    deletion, loss = await repository.deletion_of(sql, user_id), await closures.loss_of(sql, user_id)
    if deletion is None or not loss.credits:
        return None
    evidence = {"forfeited_credits": loss.credits, "deleted_at": from_unix(deletion.at).isoformat()}
    finding = Finding(FindingKind.CUSTOMER_DELETED, user_id, user_id, evidence=evidence)
    await findings.report(sql, finding, now)
    return finding


async def report_emptied(sql: Sql, user_id: str, into: str, balance: int, now: datetime) -> None:
    evidence = {"now_under": into, "balance": balance}
    await findings.report(
        sql, Finding(FindingKind.CUSTOMER_EMPTIED, user_id, user_id, evidence=evidence), now
    )


async def may_be_merged(sql: Sql, user_id: str) -> bool:
    """Whether `customer_emptied` still waits for an operator."""
    unresolved = await findings.unresolved_of_kind(sql, FindingKind.CUSTOMER_EMPTIED, user_id)
    return any(not is_dismissed for _, is_dismissed in unresolved)


async def was_only_moved(sql: Sql, user_id: str) -> bool:
    """Whether an operator has said, by dismissing `customer_emptied`, that there was no merge."""
    unresolved = await findings.unresolved_of_kind(sql, FindingKind.CUSTOMER_EMPTIED, user_id)
    return any(is_dismissed for _, is_dismissed in unresolved)
