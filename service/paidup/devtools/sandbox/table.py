"""Rows that are read by id at once, and listed from an index that can lag behind.

A stored row is never changed, only replaced, so any reference to one is a snapshot.
"""

import heapq
import itertools
from bisect import bisect_left, bisect_right, insort
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from paidup.devtools.sandbox.wire import Json

Position = tuple[int, int, str]  # The sort value, a tie-breaker and the row's id.

# Up to this many matches are sorted for each page. With more, scanning in time order finds them fast.
MAX_SORTED_MATCHES = 1000
END_OF_TIME = 2**63


@dataclass(slots=True)
class Walk:
    """Which rows to visit. `equal_to` is only a hint: callers still check each row."""

    sort_field: str
    descending: bool
    lowest: int = -END_OF_TIME
    highest: int = END_OF_TIME
    after: Position | None = None
    equal_to: Mapping[str, Collection[str]] = field(default_factory=dict)
    ignore_lag: bool = False


class Table:
    def __init__(
        self,
        now: Callable[[], float],
        lag_seconds: Callable[[], float],
        sort_fields: Iterable[str],
        group_fields: Iterable[str] = (),
    ) -> None:
        self._now = now
        self._lag_seconds = lag_seconds
        self._sequence = itertools.count(1)
        self._rows: dict[str, Json] = {}
        self._ties: dict[str, int] = {}
        self._unlisted: list[tuple[float, int, Json]] = []
        self._listed: dict[str, Json] = {}
        self._orders: dict[str, list[Position]] = {name: [] for name in sort_fields}
        self._groups: dict[str, dict[str, set[str]]] = {name: {} for name in group_fields}

    def get(self, row_id: str) -> Json | None:
        return self._rows.get(row_id)

    def get_listed(self, row_id: str) -> Json | None:
        self._catch_up()
        return self._listed.get(row_id)

    def oldest(self, skip: int, count: int) -> list[Json]:
        return list(itertools.islice(self._rows.values(), skip, skip + count))

    def put(self, row: Json, *, delay_seconds: float = 0, tie: int | None = None) -> None:
        sequence = next(self._sequence)
        self._rows[row["id"]] = row
        self._ties.setdefault(row["id"], sequence if tie is None else tie)
        heapq.heappush(self._unlisted, (self._now() + delay_seconds, sequence, row))
        self._catch_up()

    def walk(self, walk: Walk) -> Iterator[tuple[Position, Json]]:
        self._catch_up()
        listed = self._visit(self._candidates(walk), self._listed, walk)
        if not (walk.ignore_lag and self._unlisted):
            return listed
        newer_ids = {row["id"] for _, _, row in self._unlisted}
        newer = sorted(self._position(self._rows[row_id], walk.sort_field) for row_id in newer_ids)
        return heapq.merge(
            (entry for entry in listed if entry[1]["id"] not in newer_ids),
            self._visit(newer, self._rows, walk),
            key=lambda entry: entry[0],
            reverse=walk.descending,
        )

    def _candidates(self, walk: Walk) -> list[Position]:
        for name, values in walk.equal_to.items():
            if name == "id":
                groups = [{value} for value in set(values) if value in self._listed]
            elif name in self._groups:
                groups = [self._groups[name].get(value, set()) for value in set(values)]
            else:
                continue
            if sum(map(len, groups)) <= MAX_SORTED_MATCHES:
                rows = (self._listed[row_id] for group in groups for row_id in group)
                return sorted(self._position(row, walk.sort_field) for row in rows)
        return self._orders[walk.sort_field]

    @staticmethod
    def _visit(order: list[Position], rows: dict[str, Json], walk: Walk) -> Iterator[tuple[Position, Json]]:
        start = bisect_left(order, (walk.lowest,))
        stop = bisect_left(order, (walk.highest + 1,))
        if walk.after and walk.descending:
            stop = min(stop, bisect_left(order, walk.after))
        elif walk.after:
            start = max(start, bisect_right(order, walk.after))
        indexes = range(start, stop)
        for index in reversed(indexes) if walk.descending else indexes:
            yield order[index], rows[order[index][2]]

    def _position(self, row: Json, sort_field: str) -> Position:
        value = row.get(sort_field)  # A patched row can lack it, or hold anything.
        return (value if isinstance(value, int) else 0, self._ties[row["id"]], row["id"])

    def _catch_up(self) -> None:
        horizon = self._now() - self._lag_seconds()
        while self._unlisted and self._unlisted[0][0] <= horizon:
            self._index(heapq.heappop(self._unlisted)[2])

    def _index(self, row: Json) -> None:
        old = self._listed.get(row["id"])
        self._listed[row["id"]] = row
        for name, order in self._orders.items():
            if old and old.get(name) == row.get(name):
                continue
            if old:
                del order[bisect_left(order, self._position(old, name))]
            insort(order, self._position(row, name))
        for name, groups in self._groups.items():
            if old and isinstance(old.get(name), str):
                groups[old[name]].discard(row["id"])
            if isinstance(row.get(name), str):
                groups.setdefault(row[name], set()).add(row["id"])
