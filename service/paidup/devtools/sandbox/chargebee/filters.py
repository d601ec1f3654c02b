"""List filters. One that Chargebee does not recognise is ignored, never refused."""

import operator
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from paidup.devtools.sandbox.chargebee.errors import wrong_value
from paidup.devtools.sandbox.chargebee.params import WHOLE_NUMBER, Params
from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.table import END_OF_TIME
from paidup.devtools.sandbox.wire import Json

Operators = tuple[str, ...]

TEXT: Operators = ("is", "is_not", "starts_with", "is_present")
ID: Operators = (*TEXT, "in", "not_in")
ENUM: Operators = ("is", "is_not", "in", "not_in")
FLAG: Operators = ("is",)
TIME: Operators = ("after", "before", "on", "between")
NUMBER: Operators = ("is", "is_not", "lt", "lte", "gt", "gte", "between")

FILTER_NAME = re.compile(r"([a-z_]+)\[([a-z_]+)\]")
RANGE_OPERATORS = (*TIME, "lt", "lte", "gt", "gte")


@dataclass(slots=True)
class Filters:
    equal_to: dict[str, set[str]] = field(default_factory=dict)
    ranges: dict[str, tuple[int, int]] = field(default_factory=dict)  # Both ends are included.
    others: list[tuple[str, Callable[[set[str]], bool]]] = field(default_factory=list)

    def accept(self, row: Json) -> bool:
        for name, (lowest, highest) in self.ranges.items():
            value = row.get(name)
            if not (isinstance(value, int) and lowest <= value <= highest):
                return False
        for name, wanted in self.equal_to.items():
            if wanted.isdisjoint(_texts(row, name)):
                return False
        return all(test(_texts(row, name)) for name, test in self.others)


def read_filters(params: Params, known: Mapping[str, Operators], include_boundary: bool) -> Filters:
    filters = Filters()
    for param in params.values:
        match = FILTER_NAME.fullmatch(param)
        if match is None or match[2] not in known.get(match[1], ()):
            continue
        name, comparison = match.groups()
        if comparison in RANGE_OPERATORS:
            lowest, highest = _range(params, param, comparison, include_boundary, is_time=known[name] is TIME)
            old_lowest, old_highest = filters.ranges.get(name, (lowest, highest))
            filters.ranges[name] = (max(lowest, old_lowest), min(highest, old_highest))
        elif comparison in ("is", "in"):
            text = params.values[param]
            single = text.lower() if known[name] is FLAG else text
            wanted = set(params.array(param)) if comparison == "in" else {single}
            filters.equal_to[name] = wanted & filters.equal_to.get(name, wanted)
        else:
            filters.others.append((name, _text_test(params, param, comparison)))
    return filters


def _range(
    params: Params, param: str, comparison: str, include_boundary: bool, *, is_time: bool
) -> tuple[int, int]:
    if comparison == "between":
        ends = params.array(param)
        if len(ends) != 2 or not all(map(WHOLE_NUMBER.fullmatch, ends)):
            raise wrong_value(param, "must be an array of two whole numbers")
        if is_time and any(len(end) != 10 for end in ends):
            raise wrong_value(param, "must be an array of two times of ten digits")
        return int(ends[0]), int(ends[1])
    value = params.integer(param)
    if value is None:
        raise wrong_value(param, "cannot be blank")
    if comparison == "on":
        midnight = value - value % DAY_SECONDS
        return midnight, midnight + DAY_SECONDS - 1
    inclusive = comparison in ("lte", "gte") or (include_boundary and comparison in TIME)
    step = 0 if inclusive else 1
    if comparison in ("after", "gt", "gte"):
        return value + step, END_OF_TIME
    return -END_OF_TIME, value - step


def _text_test(params: Params, param: str, comparison: str) -> Callable[[set[str]], bool]:
    text = params.values[param]
    if comparison == "starts_with":
        return lambda values: any(value.startswith(text) for value in values)
    if comparison == "is_present":
        return bool if params.flag(param) else operator.not_
    return set(params.array(param) if comparison == "not_in" else [text]).isdisjoint


def _texts(row: Json, name: str) -> set[str]:
    if name == "item_price_id":
        return {item["item_price_id"] for item in row.get("subscription_items", ())}
    value = row.get(name)
    if value is None:
        return set()
    return {str(value).lower() if isinstance(value, bool) else str(value)}
