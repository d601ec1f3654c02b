"""One Chargebee site: its resources, their versions, and the events that announce them."""

import copy
import heapq
import itertools
import math
import random
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, duplicate_entry
from paidup.devtools.sandbox.chargebee.line_paging import page_lines_within
from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.table import Table
from paidup.devtools.sandbox.wire import Json, without_none

# For each kind of resource: the times that its list sorts by, and the fields that it is indexed by.
INDEXES = {
    "customer": (("created_at", "updated_at"), ("email",)),
    "item_family": (("updated_at",), ()),
    "item": (("updated_at",), ()),
    "item_price": (("updated_at",), ("item_id",)),
    "attached_item": (("created_at",), ()),
    "coupon": (("created_at",), ()),
    "subscription": (("created_at", "updated_at"), ("customer_id", "status")),
    "invoice": (("date", "updated_at"), ("customer_id", "subscription_id", "status")),
    "transaction": (("date", "updated_at"), ("customer_id", "reference_number")),
    "credit_note": (("date",), ("customer_id", "reference_invoice_id")),
}
# A resource that is created and changed by one operation is announced once.
CREATION_EVENTS = {
    "invoice_updated": "invoice_generated",
    "credit_note_updated": "credit_note_created",
    "transaction_updated": "transaction_created",
}
# For each status that time changes: the fields that say when, besides `cancelled_at`.
NEXT_CHANGE = {
    "future": ("start_date",),
    "in_trial": ("trial_end",),
    "active": ("current_term_end", "pause_date"),
    "non_renewing": ("current_term_end", "pause_date"),
    "paused": ("resume_date",),
}

# For each kind that is looked up by the item that it belongs to: the field that names the item.
PARENT_FIELDS = {"item_price": "item_id", "attached_item": "parent_item_id"}
FIRST_DRAFT_NUMBER = 10**12  # Above any real invoice's or credit note's.

Subjects = dict[str, str | list[str] | None]


@dataclass(slots=True)
class BilledLine:
    """Subscription time that an invoice line has charged for, and that has not been credited back."""

    invoice_id: str
    line_id: str
    item_price_id: str
    quantity: int
    amount: int
    date_from: int
    date_to: int


@dataclass(slots=True)
class Discount:
    """A coupon or a manual discount, as an order or a subscription holds it."""

    id: str
    name: str
    is_coupon: bool
    amount: int | None
    percentage: float | None
    on_lines: bool  # On each line that it covers, rather than on their sum.
    constraints: list[Json] | None  # None covers every line.
    duration: str
    period: tuple[int, str] | None
    apply_till: int | None = None  # A limited period starts with its first invoice.
    applied_count: int = 0
    given_in_term: int = 0


@dataclass(slots=True)
class Extras:
    """What a request brings to a subscription besides its recurring items."""

    charges: list[Json] = field(default_factory=list)
    discounts: list[Discount] = field(default_factory=list)
    removed_ids: list[str] = field(default_factory=list)


@dataclass(frozen=True, slots=True)
class Download:
    text: str
    disposition: str
    valid_till: int


@dataclass(slots=True)
class Schedule:
    """What Chargebee knows about a subscription but does not serve."""

    anchor: int  # Terms are counted from here, so that a short month does not move later ones.
    billed: list[BilledLine] = field(default_factory=list)
    advance_invoice_id: str | None = None
    advance_terms: int = 1
    next_items: list[Json] | None = None
    next_extras: Extras = field(default_factory=Extras)  # They come with `next_items`.
    charges: list[Json] = field(default_factory=list)  # Charge items that wait for the next invoice.
    discounts: list[Discount] = field(default_factory=list)
    has_invoices: bool = False
    changed_at: int = 0  # No change can be backdated to before the last one.
    unmoved_term_end: int | None = None  # Where staff moved the end: prorations keep the usual length.


@dataclass(slots=True)
class Account:
    """A customer's resources, by kind and id, and those of them that can still pay an invoice."""

    owned: list[tuple[str, str]] = field(default_factory=list)
    open_note_ids: list[str] = field(default_factory=list)
    excess_payment_ids: list[str] = field(default_factory=list)
    has_invoices: bool = False
    tax_percent: float | None = None  # In place of the site's.


class DraftTable(Table):
    """Reads through to another table by id, and keeps its writes to itself."""

    def __init__(self, original: Table) -> None:
        super().__init__(lambda: 0, lambda: 0, ())
        self._original = original

    def get(self, row_id: str) -> Json | None:
        return super().get(row_id) or self._original.get(row_id)


class Site:
    def __init__(self, clock: Clock, switches: Switches) -> None:
        self.clock = clock
        self.switches = switches
        self.tables = {
            kind: Table(clock.now, lambda: switches.chargebee_list_lag_seconds, *fields)
            for kind, fields in INDEXES.items()
        }
        self.tables["event"] = Table(clock.now, lambda: 0, ("occurred_at",))
        self.accounts: defaultdict[str, Account] = defaultdict(Account)
        self.schedules: dict[str, Schedule] = {}
        self.due: list[tuple[int, str, str]] = []  # A heap of times, kinds and ids; entries can be stale.
        self.background: dict[str, Callable[[], None]] = {}  # Work that is in `due` as the kind "job".
        self.subscription_versions: list[Json] = []  # For auditing. Events can be lost.
        self.reference_numbers: set[str] = set()
        self.downloads: dict[str, Download] = {}
        self.url = ""  # Where links point.
        self._children: dict[tuple[str, str], list[str]] = {}
        self.now = int(clock.now())  # Fixed for the length of an operation.
        self.document_date = self.now  # Of the invoices and credit notes that the operation raises.
        self.backdated_events: set[str] = set()  # The operation's event types that are backdated.
        self._source = "api"
        self._announced: list[tuple[str, Subjects]] = []
        self._counters: defaultdict[str, Iterator[int]] = defaultdict(lambda: itertools.count(1))
        self._random = random.Random(0)

    @contextmanager
    def operation(self, source: str, at: int | None = None) -> Iterator[None]:
        """One synchronous change. Its events show the resources as it leaves them."""
        self._source = source
        self.now = max(self.now, int(self.clock.now()) if at is None else at)
        self.document_date, self.backdated_events = self.now, set()
        try:
            yield
        finally:
            self.publish_events()

    def draft(self, customer_id: str | None = None, subscription_id: str | None = None) -> "Site":
        """A copy to throw away, in which this customer and this subscription can be changed."""
        draft = copy.copy(self)
        draft.tables = {kind: DraftTable(table) for kind, table in self.tables.items()}
        draft.accounts, draft.schedules = defaultdict(Account), {}
        if customer_id:
            draft.accounts[customer_id] = copy.deepcopy(self.accounts[customer_id])
        if subscription_id:
            draft.schedules[subscription_id] = copy.deepcopy(self.schedules[subscription_id])
        draft.due, draft.background, draft.backdated_events, draft._announced = [], {}, set(), []
        draft.subscription_versions = []
        draft._counters = defaultdict(lambda: itertools.count(FIRST_DRAFT_NUMBER))
        return draft

    def next_number(self, series: str) -> int:
        return next(self._counters[series])

    def random_id(self, prefix: str) -> str:
        return f"{prefix}_{self._random.getrandbits(64):016x}"

    def find(self, kind: str, resource_id: str | None) -> Json | None:
        row = self.tables[kind].get(resource_id or "")
        return None if row is None or row.get("deleted") else row

    def get(self, kind: str, resource_id: str, param: str | None = None) -> Json:
        row = self.find(kind, resource_id)
        if row is None:
            raise ChargebeeError(404, f"There is no {kind} with the id {resource_id}.", param=param)
        return row

    def owned_by(self, customer_id: str) -> list[Json]:
        """The customer's resources, oldest first, without those that were deleted or moved away."""
        rows = (self.find(kind, each) for kind, each in dict.fromkeys(self.accounts[customer_id].owned))
        return [row for row in rows if row and row.get("customer_id") == customer_id]

    def children(self, kind: str, item_id: str) -> list[Json]:
        """An item's prices or attached items, oldest first."""
        rows = (self.find(kind, each) for each in dict.fromkeys(self._children.get((kind, item_id), ())))
        return [row for row in rows if row and row.get(PARENT_FIELDS[kind]) == item_id]

    def documents_of(self, subscription: Json) -> list[Json]:
        """The subscription's invoices, credit notes and transactions."""
        owned = self.owned_by(subscription["customer_id"])
        return [row for row in owned if row.get("subscription_id") == subscription["id"]]

    def run_in_background(self, work: Callable[[], None]) -> None:
        if delay := self.switches.background_delay_seconds:
            self.run_at(self.now + math.ceil(delay), work)
        else:
            work()

    def run_at(self, time: int, work: Callable[[], None]) -> None:
        job_id = f"{self.next_number('job'):012}"
        self.background[job_id] = work
        heapq.heappush(self.due, (time, "job", job_id))

    def require_unused(self, kind: str, resource_id: str, param: str = "id") -> None:
        if self.find(kind, resource_id):
            raise duplicate_entry(param, resource_id)

    def create(self, kind: str, fields: Json) -> Json:
        if "customer_id" in fields:
            self.accounts[fields["customer_id"]].owned.append((kind, fields["id"]))
        if kind in PARENT_FIELDS:
            self._children.setdefault((kind, fields[PARENT_FIELDS[kind]]), []).append(fields["id"])
        return self._store(kind, fields | {"object": kind, "deleted": False}, {})

    def update(self, kind: str, resource_id: str, /, **changes: object) -> Json:
        """Stores a new version. None removes a field."""
        return self._store(kind, self.get(kind, resource_id), changes)

    def _store(self, kind: str, row: Json, changes: Json) -> Json:
        previous = (self.tables[kind].get(row["id"]) or {}).get("resource_version")
        version = min(int(self.clock.now() * 1000), self.now * 1000 + 999)
        if isinstance(previous, int):
            version = max(version, previous + 1)
        row = without_none(row | {"updated_at": self.now, "resource_version": version} | changes)
        self.tables[kind].put(row)
        if kind == "subscription":
            self.subscription_versions.append(row)
            if (due_at := next_due_at(row)) is not None:
                heapq.heappush(self.due, (due_at, kind, row["id"]))
        return row

    def announce(self, event_type: str, **subjects: str | list[str] | None) -> None:
        """Queues an event about resources given by id; a list of ids goes under a plural name."""
        same = ((event_type, subjects), (CREATION_EVENTS.get(event_type), subjects))
        if not any(event in self._announced for event in same):
            self._announced.append((event_type, subjects))

    def snapshots(self, subjects: Subjects) -> Json:
        content: Json = {}
        for name, ids in subjects.items():
            if isinstance(ids, str):
                content[name] = self.tables[name].get(ids)
            elif ids:
                content[name] = [self.tables[name.removesuffix("s")].get(each) for each in ids]
        return content

    def publish_events(self) -> None:
        announced, self._announced = self._announced, []
        for event_type, subjects in announced:
            content = page_lines_within(self.snapshots(subjects), self.switches.line_items_page_size)
            backdated = event_type in self.backdated_events
            if not backdated or self.switches.backdating_events == "both":
                self.add_event(event_type, content)
            if backdated:
                # Chargebee spells this one type with a single L.
                self.add_event(event_type.replace("cancelled", "canceled") + "_with_backdating", content)

    def add_event(
        self, event_type: object, content: object, occurred_at: int | None = None, event_id: str | None = None
    ) -> Json:
        event = without_none(
            {
                "id": event_id or self.random_id("ev"),
                "occurred_at": self.now if occurred_at is None else occurred_at,
                "source": self._source,
                "user": "sandbox_key" if self._source == "api" else None,
                "object": "event",
                "api_version": "v2",
                "event_type": event_type,
                "webhook_status": "not_configured",
                "content": content,
            }
        )
        if not self.switches.drop_events:
            tie = self._random.getrandbits(30) if self.switches.shuffle_event_ties else None
            self.tables["event"].put(event, delay_seconds=self.switches.event_delay_seconds, tie=tie)
        return event


def next_due_at(subscription: Json) -> int | None:
    """When the passing of time next changes this subscription."""
    status = subscription.get("status")
    if subscription.get("deleted") or not isinstance(status, str) or status not in NEXT_CHANGE:
        return None
    times = (subscription.get(name) for name in (*NEXT_CHANGE[status], "cancelled_at"))
    return min((time for time in times if isinstance(time, int)), default=None)
