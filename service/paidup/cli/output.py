"""Tables, times and progress bars for a terminal."""

from collections.abc import Iterable, Sequence
from datetime import datetime
from typing import Self

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TaskID, TimeElapsedColumn

from paidup.infra.clock import as_utc
from paidup.infra.errors import printable


def say(lines: Iterable[str]) -> None:
    print("\n".join(map(printable, lines)))


def moment(at: datetime) -> str:
    return f"{as_utc(at):%Y-%m-%d %H:%M:%S}"


def table(rows: Sequence[Sequence[str]]) -> list[str]:
    cells = [[printable(cell) for cell in row] for row in rows]
    # One long id must not push every other row off the screen.
    widths = [min(40, max(map(len, column))) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]


class Bars:
    """Progress bars on standard error, shown only on a terminal."""

    def __init__(self) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._progress = Progress(
            "{task.description}",
            BarColumn(),
            MofNCompleteColumn(),
            TimeElapsedColumn(),
            console=self._console,
            transient=True,
            disable=not self._console.is_terminal,
        )
        self._stages: dict[str, TaskID] = {}

    def __enter__(self) -> Self:
        self._progress.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._progress.stop()

    def say(self, text: str) -> None:
        self._console.print(text)

    def advance(self, stage: str, done: int, total: int | None = None) -> None:
        if stage not in self._stages:
            for task in self._progress.tasks:  # Earlier stages are complete, whatever was estimated.
                self._progress.update(task.id, total=task.completed, completed=task.completed)
            self._stages[stage] = self._progress.add_task(stage, total=total)
        self._progress.update(self._stages[stage], completed=done, total=total)
