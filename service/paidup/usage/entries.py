"""A user's ledger, a page at a time."""

from dataclasses import dataclass, replace
from datetime import datetime

from paidup.infra.database import Sql
from paidup.infra.errors import PaidupError

DEFAULT_PAGE_SIZE = 50
MAX_PAGE_SIZE = 200

_SELECT = """
    SELECT entry.id, kind, credits, balance_after,
           CASE WHEN kind = 'spend' AND description = '' THEN 'Spent' ELSE description END,
           CASE WHEN source_kind = 'invoice' THEN source_id END,
           payment_id,
           entry.created_at,
           CASE WHEN kind = 'reversal' THEN idempotency_key END,
           CASE WHEN kind <> 'reversal' THEN idempotency_key END,
           user_description
    FROM ledger_entries AS entry LEFT JOIN lots ON lots.id = lot_id
    WHERE entry.user_id = $1 {} ORDER BY entry.created_at DESC, entry.id DESC LIMIT $2"""


class UnknownPosition(PaidupError):
    def __init__(self) -> None:
        super().__init__("page_token is not one that this user's ledger gave")


@dataclass(frozen=True, slots=True)
class LedgerEntry:
    id: int
    kind: str
    credits: int
    balance_after: int
    reason: str
    invoice_id: str | None
    payment_id: str | None
    created_at: datetime
    reversed_entry_id: str | None
    idempotency_key: str | None
    user_description: str | None

    def for_its_user(self) -> "LedgerEntry":
        """A goodwill grant's reason and key are staff's own words."""
        if self.kind != "grant" or self.idempotency_key is None:
            return self
        return replace(self, reason=self.user_description or "Credits granted", idempotency_key=None)


async def read_entries(
    sql: Sql, user_id: str, page_size: int, before_id: int | None
) -> tuple[list[LedgerEntry], bool]:
    """The entries older than `before_id`, newest first, and whether there are more."""
    size = min(page_size or DEFAULT_PAGE_SIZE, MAX_PAGE_SIZE)
    if before_id is None:
        rows = await sql.fetch(_SELECT.format(""), user_id, size + 1)
    else:
        posted_at = await sql.fetchval(
            "SELECT created_at FROM ledger_entries WHERE id = $1 AND user_id = $2", before_id, user_id
        )
        if posted_at is None:
            raise UnknownPosition
        older = "AND (entry.created_at, entry.id) < ($3, $4)"
        rows = await sql.fetch(_SELECT.format(older), user_id, size + 1, posted_at, before_id)
    return [LedgerEntry(*row) for row in rows[:size]], len(rows) > size
