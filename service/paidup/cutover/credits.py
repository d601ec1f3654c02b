"""What paidup grants for a given cut-over. It changes nothing."""

from collections import Counter
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import datetime

from paidup.entitlements.grants import entitlements
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import cutover, repository, sync
from paidup.invoices.catalog import InvalidCreditMetadata
from paidup.invoices.model import MirroredInvoice
from paidup.invoices.terms import earning_lines, terms_of
from paidup.providers.chargebee.records import Invoice


@dataclass
class UserCredits:
    user_id: str
    # Granted, less what is taken back.
    credits: int = 0
    # By currency: the totals of the invoices that became paid.
    paid: dict[str, int] = field(default_factory=dict)


async def credits_since(sql: Sql, since: datetime, now: datetime) -> list[UserCredits]:
    """For the time before the cut-over is fixed. Reads only the mirror."""
    found = []
    for user_id, invoice_ids in (await repository.changed_since_by_user(sql, since)).items():
        invoices = [
            _as_judged_at(to_unix(since), it) for it in await repository.load(sql, user_id, invoice_ids)
        ]
        facts = await sync.account_facts(sql, invoices, await sync.subscriptions_of(sql, invoices))
        earned = entitlements(facts, to_unix(now), to_unix(since))
        paid: Counter[str] = Counter()
        for it in invoices:
            if it.is_paid and not it.paid_before_start:
                paid[it.invoice.currency_code] += it.invoice.total or 0
        credits = sum(sum(earned[it.invoice.id].credits.values()) for it in invoices)
        if credits or paid:
            found.append(UserCredits(user_id, credits, dict(paid)))
    return found


async def credits_if_paid(sql: Sql, invoice: Invoice) -> int:
    credits = 0
    for position in earning_lines(invoice).values():
        line = invoice.line_items[position]
        with suppress(InvalidCreditMetadata):
            terms = terms_of(line, *await sync.catalog_entry(sql, line.entity_id or ""), invoice.raised_at)
            credits += int(terms.credits)
    return credits


def _as_judged_at(moment: int, mirrored: MirroredInvoice) -> MirroredInvoice:
    """Until the cut-over, all that is paid is stored as the old system's."""
    mirrored = cutover.with_intervals_judged(replace(mirrored, paid_before_start=None), moment)
    if mirrored.paid_before_start is None and mirrored.is_paid:
        return replace(mirrored, paid_before_start=cutover.was_paid_before(moment, mirrored))
    return mirrored
