"""Checks who owns a customer's invoices and subscriptions now, to tell a merge from a move."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from datetime import datetime

from paidup.customers import merges
from paidup.customers import repository as customer_repository
from paidup.customers.merges import Cause, Departure, Evidence, Outcome, Sighting
from paidup.infra.clock import to_unix
from paidup.infra.database import Sql
from paidup.invoices import mirror
from paidup.invoices.cursor import EVENTS_KEPT_FOR
from paidup.providers.chargebee import responses
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Event, Invoice, Subscription
from paidup.wallet import repository as wallets
from paidup.wallet import transfers
from paidup.wallet.transfers import Transfer

Owned = Invoice | Subscription
# As the mirror holds it, and as Chargebee has it now.
Pair = tuple[Owned, Owned | None]

# A move takes up to five minutes, and its event can appear five minutes late.
MOVE_SHOWS_WITHIN_SECONDS = 600
_ONE_OPERATION_SECONDS = 5
# A write's time to reach Chargebee, and the difference between its clock and ours.
_IN_FLIGHT_SECONDS = 30
_MAX_INVOICES = 40
_MAX_EVENT_PAGES = 20


@dataclass(frozen=True)
class OwnerCheck:
    user_id: str
    outcome: Outcome
    # What is now under another customer.
    gone: list[Owned] = field(default_factory=list)
    departures: dict[str, Departure] = field(default_factory=dict)
    # The latest transfer of the wallet when the check began. A later one outdates the outcome.
    last_transfer: Transfer | None = None
    is_deleted: bool = False

    @property
    def into(self) -> str | None:
        return self.outcome.into if isinstance(self.outcome, merges.Merged | merges.Emptied) else None


async def check_owner(sql: Sql, chargebee: Chargebee, user_id: str, *, is_deleted: bool) -> OwnerCheck:
    """Decide whether the customer was merged. Records are retrieved by id, because lists lag."""
    last_transfer = await transfers.latest(sql, user_id)
    known = await customer_repository.departures_from(sql, user_id)
    pairs: list[Pair] = []
    for held in await _records_of(sql, user_id, known):
        current = await chargebee.retrieve(type(held), held.id)
        pairs.append((held, None if current is None or current.deleted else current))
    pairs = await _without_inherited(sql, user_id, pairs)
    gone = [current for _, current in pairs if current and current.customer_id != user_id]
    if not gone:
        outcome = None if is_deleted else await _late_purchase(sql, user_id, pairs)
        return OwnerCheck(user_id, outcome, last_transfer=last_transfer, is_deleted=is_deleted)

    now = to_unix(chargebee.transport.last_answered_at)
    evidence = await _evidence(sql, user_id, pairs, known)
    evidence = replace(evidence, is_deleted=is_deleted)
    departures = dict(evidence.departures)
    if not merges.is_certain(evidence):
        for subscription_id, departure in departures.items():
            if departure.cause is Cause.UNKNOWN and await _may_have_been_moved(
                chargebee, subscription_id, user_id, departure
            ):
                departures[subscription_id] = replace(departure, cause=Cause.MOVE)
    waiting = [departure.by for departure in departures.values() if departure.cause is Cause.UNKNOWN]
    is_settled = now >= max(waiting, default=0) + MOVE_SHOWS_WITHIN_SECONDS
    outcome = merges.judge(replace(evidence, departures=departures, is_settled=is_settled))
    return OwnerCheck(user_id, outcome, gone, _with_causes(departures, outcome), last_transfer, is_deleted)


def was_bought_before(invoice: Invoice, moment: datetime) -> bool:
    """Whether it was paid for by then, allowing for a checkout's request that was still in flight."""
    bought_at = min(invoice.raised_at, invoice.paid_at or invoice.raised_at)
    return invoice.status == "paid" and bought_at < to_unix(moment) + _IN_FLIGHT_SECONDS


def created_at(record: Owned) -> int:
    return record.raised_at if isinstance(record, Invoice) else record.created_at or 0


async def _late_purchase(sql: Sql, user_id: str, pairs: Sequence[Pair]) -> Outcome:
    """Return a merge if the old id only has purchases from before paidup noticed its last merge."""
    emptied_at = (await wallets.last_emptied(sql, [user_id])).get(user_id)
    paid = [it for _, it in pairs if isinstance(it, Invoice) and it.status == "paid"]
    # An id that has been used again keeps its wallet.
    if not (emptied_at and paid and all(was_bought_before(it, emptied_at) for it in paid)):
        return None
    into = await customer_repository.current_id(sql, user_id)
    return merges.Merged(into) if into != user_id else None


async def _records_of(sql: Sql, user_id: str, known: dict[str, Departure]) -> list[Owned]:
    """Return the records to check. Payable invoices come first, then those that no move can take."""
    invoices = [it for it in await mirror.of_user(sql, Invoice, user_id) if not it.deleted]
    invoices.sort(key=lambda it: (not it.is_payable, _subscription_of(it) is not None, -it.raised_at))
    subscriptions = await mirror.of_user(sql, Subscription, user_id)
    left = {key for key, departure in known.items() if departure.cause is not Cause.MERGE}
    subscriptions += await mirror.get_each(sql, Subscription, left - {it.id for it in subscriptions})
    return [*(it for it in subscriptions if not it.deleted), *invoices[:_MAX_INVOICES]]


async def _without_inherited(sql: Sql, user_id: str, pairs: list[Pair]) -> list[Pair]:
    """Drop the invoices that came with a merged wallet, but that Chargebee has under another customer."""
    former_ids = await customer_repository.former_ids(sql, user_id)
    moved = {
        subscription_id
        for former_id in former_ids
        for subscription_id, departure in (await customer_repository.departures_from(sql, former_id)).items()
        if departure.cause is Cause.MOVE
    }

    def is_inherited(held: Owned, current: Owned | None) -> bool:
        if not isinstance(held, Invoice) or held.customer_id == user_id:
            return False
        has_stayed = current is not None and current.customer_id == held.customer_id
        return (has_stayed and held.customer_id in former_ids) or _subscription_of(held) in moved

    return [pair for pair in pairs if not is_inherited(*pair)]


async def _evidence(sql: Sql, user_id: str, pairs: Sequence[Pair], known: dict[str, Departure]) -> Evidence:
    records, by_subscription = [], defaultdict(list)
    for held, current in pairs:
        subscription_id = _subscription_of(held)
        is_due = held.customer_id == user_id and _is_due(held) and _is_due(current)
        owner = current.customer_id if current else None
        records.append(Sighting(owner, subscription_id, created_at(held), is_due))
        if subscription_id and current and owner != user_id:
            by_subscription[subscription_id].append((held, current))
    departures = {key: _departure(user_id, moved, known.get(key)) for key, moved in by_subscription.items()}
    emptied_at = (await wallets.last_emptied(sql, [user_id])).get(user_id)
    merged_before = (
        (await customer_repository.current_id(sql, user_id), to_unix(emptied_at)) if emptied_at else None
    )
    return Evidence(user_id, records, departures, merged_before=merged_before)


def _departure(user_id: str, moved: list[tuple[Owned, Owned]], known: Departure | None) -> Departure:
    seen_there = [(held, current) for held, current in moved if held.customer_id == user_id]
    has_been_back = any(isinstance(held, Subscription) for held, _ in seen_there)
    if known and known.cause is not Cause.MERGE and not has_been_back:
        return known
    latest = max(current.changed_at for _, current in moved)
    if not seen_there:
        paid = [created_at(held) for held, _ in moved if isinstance(held, Invoice)]
        return Departure(min(paid, default=0), latest)
    # Each record that changed with the departure dates it, unless it has changed again since.
    changed = [current.changed_at for held, current in seen_there if current.version > held.version]
    after = max(held.changed_at for held, _ in seen_there)
    return Departure(after, min((at for at in changed if at >= after), default=latest))


async def _may_have_been_moved(
    chargebee: Chargebee, subscription_id: str, user_id: str, departure: Departure
) -> bool:
    """Whether an event shows that the subscription was moved, or the events cannot tell."""
    pages = 0
    async for page in chargebee.events_of_type(
        "subscription_changed", departure.after, departure.by + MOVE_SHOWS_WITHIN_SECONDS
    ):
        for row in page.rows:
            if _could_announce_a_move(responses.read_event(row), subscription_id, user_id):
                return True
        pages += 1
        if pages == _MAX_EVENT_PAGES:
            return True
    return departure.by < to_unix(chargebee.transport.last_answered_at - EVENTS_KEPT_FOR)


def _could_announce_a_move(event: Event, subscription_id: str, user_id: str) -> bool:
    """A change of plan has the same type of event, but raises an invoice or a note. A move does not."""
    if event.event_type != "subscription_changed":
        return False
    shown = responses.read_snapshots(event.content)
    has_left = any(it.id == subscription_id and it.customer_id != user_id for it in shown.subscriptions)
    raised = (it.raised_at for it in shown.invoices + shown.credit_notes)
    return has_left and all(event.occurred_at - at > _ONE_OPERATION_SECONDS for at in raised)


def _with_causes(departures: dict[str, Departure], outcome: Outcome) -> dict[str, Departure]:
    if isinstance(outcome, merges.Undecided):
        return departures
    cause = Cause.MERGE if isinstance(outcome, merges.Merged) else Cause.MOVE
    return {
        key: replace(it, cause=cause) if it.cause is Cause.UNKNOWN else it for key, it in departures.items()
    }


def _subscription_of(record: Owned) -> str | None:
    if isinstance(record, Subscription):
        return record.id
    return record.subscription_id or next(
        filter(None, (it.subscription_id for it in record.line_items)), None
    )


def _is_due(record: Owned | None) -> bool:
    return isinstance(record, Invoice) and record.status in ("payment_due", "posted", "pending")
