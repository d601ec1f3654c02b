"""Makes the lots of many wallets match what their sources earn, inside the caller's transaction.

Most postings only grant new lots. Those share three statements, however many wallets they are for.
"""

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from datetime import datetime
from typing import NamedTuple

import asyncpg

from paidup.infra.database import Sql
from paidup.infra.limits import MAX_NUMBER
from paidup.infra.statements import Statement
from paidup.wallet import events, repository
from paidup.wallet.errors import Overflow
from paidup.wallet.repository import Earning, Source

_GRANT = """
    WITH granted AS MATERIALIZED (
        SELECT * FROM unnest($3::text[], $4::text[], $5::text[], $6::bigint[], $7::bigint[], $8::bigint[],
                             $9::text[], $10::timestamptz[], $11::text[], $12::text[])
            WITH ORDINALITY AS granted (user_id, source_id, source_part, credits, balance_after, paid_amount,
                                        paid_currency, expires_at, payment_id, why, place)),
    lot AS (
        INSERT INTO lots (user_id, source_kind, source_id, source_part, given, remaining, paid_amount,
                          paid_currency, expires_at, created_at)
        SELECT user_id, $1, source_id, source_part, credits, credits, paid_amount, paid_currency,
               expires_at, $2
        FROM granted ORDER BY place RETURNING id, source_id, source_part),
    wallet AS (
        UPDATE wallets
        SET balance = balance + total.credits, last_entry_at = greatest(last_entry_at, $2),
            next_expiry_at = least(next_expiry_at, total.expires_at)
        FROM (SELECT user_id, sum(credits) AS credits, min(expires_at) AS expires_at
              FROM granted GROUP BY user_id) AS total
        WHERE wallets.user_id = total.user_id AND wallets.user_id = ANY($3)
        -- Overflows now if releasing the holds would.
        RETURNING wallets.user_id, spent, last_entry_at, balance + held)
    INSERT INTO ledger_entries (user_id, kind, credits, balance_after, spent_after, created_at, lot_id,
                                moved_lot_ids, moved_credits, description, payment_id)
    SELECT user_id, 'grant', credits, balance_after, spent, last_entry_at, lot.id,
           ARRAY[lot.id], ARRAY[credits], why, payment_id
    FROM granted JOIN lot USING (source_id, source_part) JOIN wallet USING (user_id)
    ORDER BY place RETURNING id"""


class _Grant(NamedTuple):
    user_id: str
    source_id: str
    source_part: str
    credits: int
    balance_after: int
    paid_amount: int
    paid_currency: str | None
    expires_at: datetime | None
    payment_id: str | None
    why: str


class Holding(NamedTuple):
    """A wallet, with one of its lots if it has any."""

    user_id: str
    balance: int
    has_expiries_due: bool | None
    source_id: str
    source_part: str
    given: int
    expires_at: datetime | None


def reading_holdings(
    source_kind: str, source_ids: Mapping[str, Collection[str]], now: datetime
) -> Statement[list[Holding]]:
    """Return each user's wallet, with the lots of these sources. The caller holds their locks."""
    return Statement(
        """WITH held AS MATERIALIZED (SELECT * FROM lots WHERE source_id = ANY($2) AND source_kind = $3)
           SELECT user_id, balance, next_expiry_at <= $4, source_id, source_part, given, expires_at
           FROM wallets LEFT JOIN held USING (user_id) WHERE wallets.user_id = ANY($1)""",
        (list(source_ids), [key for ids in source_ids.values() for key in ids], source_kind, now),
        lambda rows: [Holding(*row) for row in rows],
    )


async def settle_each(
    transaction: Sql,
    source_kind: str,
    source_ids: Mapping[str, Collection[str]],
    holdings: Sequence[Holding],
    earnings: Mapping[str, Mapping[Source, Earning]],
    now: datetime,
) -> bool:
    """Do what `repository.settle` does, for each user in `earnings`. The caller holds their locks."""
    wallets = {it.user_id: it for it in holdings}
    held: dict[str, dict[Source, Holding]] = defaultdict(dict)
    for holding in holdings:
        if holding.source_id in source_ids.get(holding.user_id, ()):
            held[holding.user_id][holding.source_id, holding.source_part] = holding

    grants, has_changed = [], False
    for user_id, earned in earnings.items():
        wallet, lots = wallets[user_id], held[user_id]
        new = {source: it for source, it in earned.items() if it.credits and source not in lots}
        is_settled = all(_matches(lot, earned.get(source)) for source, lot in lots.items())
        if is_settled and not new:
            continue
        only_adds = is_settled and wallet.balance >= 0 and not wallet.has_expiries_due
        if only_adds and all(_is_grant(it, now) for it in new.values()):
            grants += _grants_of(user_id, wallet.balance, new)
        else:
            ids = source_ids.get(user_id, ())
            has_changed |= await repository.settle(transaction, user_id, source_kind, ids, earned, now)
    if grants:
        try:
            entries = await transaction.fetch(_GRANT, source_kind, now, *zip(*grants, strict=True))
        except asyncpg.NumericValueOutOfRangeError:
            raise Overflow from None
        user_ids = {grant.user_id for grant in grants}
        await events.announce_grants(transaction, [row["id"] for row in entries], user_ids, now)
    return has_changed or bool(grants)


def _matches(lot: Holding, earning: Earning | None) -> bool:
    if earning is None:
        return not lot.given
    return (lot.given, lot.expires_at) == (earning.credits, earning.expires_at)


def _is_grant(earning: Earning, now: datetime) -> bool:
    """Whether a new lot for it takes one entry, which raises an event."""
    is_expired = earning.expires_at is not None and earning.expires_at <= now
    return earning.credits > 0 and not is_expired and not earning.correction


def _grants_of(user_id: str, balance: int, new: Mapping[Source, Earning]) -> list[_Grant]:
    grants = []
    for source, it in sorted(new.items()):
        balance += it.credits
        if balance > MAX_NUMBER:
            raise Overflow
        paid = (it.paid_amount, it.paid_currency)
        grants.append(
            _Grant(user_id, *source, it.credits, balance, *paid, it.expires_at, it.payment_id, it.why_granted)
        )
    return grants
