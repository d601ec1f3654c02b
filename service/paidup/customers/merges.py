"""Tells a merge from a moved subscription, by what has become of a customer's records. No I/O.

A merge takes everything, and has no event. A move takes one subscription with its invoices, is refused
while one of those is unpaid, and shows as `subscription_changed`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import StrEnum


class Cause(StrEnum):
    UNKNOWN = "unknown"
    MOVE = "move"
    MERGE = "merge"


@dataclass(frozen=True)
class Departure:
    """A subscription left its customer between two times."""

    after: int
    by: int
    cause: Cause = Cause.UNKNOWN


@dataclass(frozen=True)
class Sighting:
    """An invoice or a subscription of the customer's, as Chargebee has it now."""

    # None if it has been deleted.
    owner: str | None
    subscription_id: str | None
    created_at: int
    # It was unpaid under the customer, and still is.
    is_due: bool = False


@dataclass(frozen=True)
class Evidence:
    user_id: str
    records: Sequence[Sighting]
    # By subscription. The cause is MOVE if an event or an earlier check has shown that.
    departures: Mapping[str, Departure] = field(default_factory=dict)
    # Any event for those departures would have appeared by now.
    is_settled: bool = True
    is_deleted: bool = False
    # The customer that it was merged into before, and when that was noticed.
    merged_before: tuple[str, int] | None = None


@dataclass(frozen=True)
class Merged:
    into: str


@dataclass(frozen=True)
class Emptied:
    """All the customer's records are under one other customer, possibly by moves."""

    into: str


@dataclass(frozen=True)
class Undecided:
    """The event of a move may yet appear."""


# None: no merge, although subscriptions may have moved.
Outcome = Merged | Emptied | Undecided | None


def judge(evidence: Evidence) -> Outcome:
    gone = [it for it in evidence.records if it.owner not in (None, evidence.user_id)]
    for record in gone:
        if record.owner and _only_a_merge_explains(record, evidence):
            return Merged(record.owner)
    if not gone:
        return None

    def cause_of(record: Sighting) -> Cause:
        departure = evidence.departures.get(record.subscription_id or "")
        return departure.cause if departure else Cause.UNKNOWN

    unexplained = [it for it in gone if cause_of(it) is not Cause.MOVE]
    # A record that was deleted with the customer may have been theirs until then.
    has_deleted_records = evidence.is_deleted and any(it.owner is None for it in evidence.records)
    if unexplained and not evidence.is_settled and (has_deleted_records or not evidence.is_deleted):
        return Undecided()
    owners = {it.owner for it in unexplained or gone}
    left_by = max((departure.by for departure in evidence.departures.values()), default=0)
    has_stayed = (has_deleted_records and not unexplained) or any(
        it.owner == evidence.user_id and it.created_at <= left_by for it in evidence.records
    )
    # After a merge nothing stays behind, so a move from before it would look like another.
    was_merged_since = evidence.merged_before is not None and left_by <= evidence.merged_before[1]
    if has_stayed or len(owners) > 1 or (was_merged_since and not unexplained):
        return None
    into = owners.pop() or ""
    return Merged(into) if unexplained else Emptied(into)


def is_certain(evidence: Evidence) -> bool:
    """Whether it was a merge, whatever the events show."""
    return any(
        it.owner not in (None, evidence.user_id) and _only_a_merge_explains(it, evidence)
        for it in evidence.records
    )


def _only_a_merge_explains(gone: Sighting, evidence: Evidence) -> bool:
    into, noticed_at = evidence.merged_before or (None, 0)
    is_late_news = gone.owner == into and gone.created_at <= noticed_at
    return gone.subscription_id is None or gone.is_due or is_late_news
