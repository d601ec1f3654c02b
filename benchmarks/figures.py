"""A row of the report, and the statistics behind it."""

import math
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass, field
from statistics import median
from typing import TypeVar

T = TypeVar("T")


class WrongResult(Exception):
    """What was timed did not do its work, so its time means nothing."""


@dataclass(frozen=True)
class Row:
    measure: str
    paidup: str
    baseline: str = ""
    ratio: float | None = None
    target: str = ""
    # None where there is no target.
    is_met: bool | None = None
    details: list[str] = field(default_factory=list)


def expect(what: str, found: object, wanted: object) -> None:
    if found != wanted:
        raise WrongResult(f"{what}: {found}, where {wanted} was expected")


async def alternate(rounds: int, *sides: Callable[[], Awaitable[T]]) -> list[list[T]]:
    """Each side's results. They take turns to go first, so that a drift in the machine favours neither."""
    results: list[list[T]] = [[] for _ in sides]
    for number in range(rounds):
        for side, found in list(zip(sides, results, strict=True))[:: -1 if number % 2 else 1]:
            found.append(await side())
    return results


def ratio_of_neighbours(ours: Sequence[float], theirs: Sequence[float]) -> float:
    return median(one / other for one, other in zip(ours, theirs, strict=True))


def percentile(values: Sequence[float], share: float) -> float:
    return sorted(values)[math.ceil(share * len(values)) - 1]


def with_spread(values: Sequence[float], digits: int = 0) -> str:
    """The median, with the least and the greatest."""
    return f"{median(values):,.{digits}f} ({min(values):,.{digits}f} to {max(values):,.{digits}f})"


def percentiles(seconds: Sequence[float], digits: int = 1) -> str:
    p50, p99 = (1000 * percentile(seconds, share) for share in (0.5, 0.99))
    return f"p50 {p50:.{digits}f} ms, p99 {p99:.{digits}f} ms"
