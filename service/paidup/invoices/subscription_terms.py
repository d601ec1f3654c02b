"""Stores each term of a subscription with its latest end, which staff can move."""

from collections import defaultdict
from collections.abc import Collection
from dataclasses import dataclass

from paidup.infra.database import Sql
from paidup.providers.chargebee.records import Resource, Subscription


@dataclass(frozen=True)
class Term:
    starts_at: int
    ends_at: int
    # Of the snapshot that showed it.
    version: int


async def store(transaction: Sql, subscription: Subscription) -> None:
    if term := _running_term(subscription):
        await transaction.execute(
            """INSERT INTO subscription_terms AS known (subscription_id, starts_at, ends_at, version)
               VALUES ($1, $2, $3, $4) ON CONFLICT (subscription_id, starts_at)
               DO UPDATE SET ends_at = $3, version = $4 WHERE known.version < $4""",
            subscription.id,
            term.starts_at,
            term.ends_at,
            term.version,
        )


async def load(sql: Sql, subscriptions: Collection[Subscription]) -> dict[str, list[Term]]:
    """Return the terms by subscription, in version order."""
    found: dict[str, list[Term]] = defaultdict(list)
    if subscriptions:
        for subscription_id, *term in await sql.fetch(
            """SELECT subscription_id, starts_at, ends_at, version FROM subscription_terms
               WHERE subscription_id = ANY($1) ORDER BY version""",
            [it.id for it in subscriptions],
        ):
            found[subscription_id].append(Term(*term))
    for subscription in subscriptions:  # An earlier release's copy has no row.
        found[subscription.id] += filter(None, [_running_term(subscription)])
    return found


def shows_an_earlier_term(hint: Subscription, known: Resource | None) -> bool:
    """Whether an outdated snapshot shows a term that the newer one does not."""
    if not isinstance(known, Subscription) or hint.version >= known.version:
        return False
    term, now = _running_term(hint), _running_term(known)
    return term is not None and (now is None or now.starts_at != term.starts_at)


def _running_term(subscription: Subscription) -> Term | None:
    start, end = subscription.current_term_start, subscription.current_term_end
    is_running = subscription.status in ("active", "non_renewing") and not subscription.deleted
    return Term(start, end, subscription.version) if is_running and start and end else None
