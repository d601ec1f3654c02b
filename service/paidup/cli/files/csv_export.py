"""CSV in which text stays text when a spreadsheet opens it, and the way back from that."""

import csv
import re
from collections.abc import Iterable, Sequence
from datetime import UTC, datetime
from decimal import Decimal
from typing import TextIO

_MONTH = r"(?:jan|feb|mar|apr|may|jun|jul|aug|sep|oct|nov|dec)[a-z]{0,6}"
# What a spreadsheet would run, or turn into a number, a date or a truth value. Our own mark is among
# them, so that reading can take exactly one off.
_NOT_LEFT_ALONE = re.compile(
    rf"""[\s'=+\-@\uff1d\uff0b\uff0d\uff20]
       | (?:true|false)\Z
       | (?=\D*\d)(?:[\d\s.,:/()%$€£¥+\-]|(?<=\d)[etz]|[ap]m|{_MONTH})+\Z""",
    re.IGNORECASE | re.VERBOSE,
)
# Readers trim a cell, so a space at the end is closed in by a mark too.
_OPEN_END = re.compile(r"\s'*\Z")
_CLOSED_END = re.compile(r"\s'+\Z")
_QUOTED_FORMULA = re.compile(r'="([^"]*)"')


class Marked(str):
    """Text that gets the mark whatever it looks like."""


def write_csv(stream: TextIO, header: Sequence[str], rows: Iterable[Sequence[object]]) -> None:
    """Numbers stay numbers, None is empty, and a datetime is ISO 8601 in UTC. All else is text."""
    write_rows(stream, [header])
    write_rows(stream, rows)


def write_rows(stream: TextIO, rows: Iterable[Sequence[object]]) -> None:
    csv.writer(stream).writerows([_cell(value) for value in row] for row in rows)


def _cell(value: object) -> str:
    if value is None:
        return ""
    if isinstance(value, Decimal):
        return f"{value:f}"
    if isinstance(value, int | float):
        return str(value)
    if isinstance(value, datetime):
        return value.astimezone(UTC).isoformat().replace("+00:00", "Z")
    text = str(value)
    start = "'" if isinstance(value, Marked) or _NOT_LEFT_ALONE.match(text) else ""
    return start + text + ("'" if _OPEN_END.search(text) else "")


def unmarked(cell: str) -> str:
    """The text that a trimmed cell stands for. Other programs write ="007" where we write '007."""
    if formula := _QUOTED_FORMULA.fullmatch(cell):
        return formula[1]
    text = cell.removeprefix("'")
    return text[:-1] if _CLOSED_END.search(text) else text
