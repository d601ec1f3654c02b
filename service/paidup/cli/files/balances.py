"""The file of balances that `import-balances` reads and `export-balances` writes."""

import re
from collections.abc import Iterable
from dataclasses import astuple, dataclass
from datetime import MAXYEAR, datetime, time, timedelta
from typing import TextIO

from paidup.cli.files import cells as file_cells
from paidup.cli.files.cells import DateOrder, DecimalMark
from paidup.cli.files.columns import Named, find_columns
from paidup.cli.files.csv_export import Marked, write_rows
from paidup.cli.files.tables import BadCell, Source, quoted, would_be_refused
from paidup.cutover.balances import MAX_BALANCE, BadRows, Balance, Row

HEADER = ("user_id", "credits", "expires_at")
_TOTAL_WORDS = (
    "(grand|sub)?-?(totals?|totale|totaal|totalt|sum|summe|summa|somme|suma|gesamt\\w*|insgesamt|ergebnis)"
)
# Alone, or as a word among others: "Total credits", and Excel's "u1 Total".
_TOTAL = re.compile(rf"(?!')(.*\s)?{_TOTAL_WORDS}:?(\s.*)?", re.IGNORECASE)


@dataclass(frozen=True)
class BalanceFile:
    rows: list[Row]
    # The file's name for each of `HEADER` that it has.
    columns: dict[str, str]
    ignored_columns: list[str]


def read_balances(
    source: Source,
    order: DateOrder | None = None,
    mark: DecimalMark | None = None,
    named: Named | None = None,
) -> BalanceFile:
    table, columns = find_columns(source, named or Named())
    user_at, credits_at, expiry_at = places = astuple(columns)
    rows, problems, seen = [], [], _Seen()
    for line, cells in table.rows():
        try:
            table.check_width(cells)
            if _TOTAL.fullmatch(cells[user_at]):
                raise BadCell(f"looks like a total; remove it, or for a user write '{cells[user_at]}")
            row = Row(
                line,
                source.user_id(cells[user_at]),
                file_cells.whole_number(cells[credits_at], mark),
                None if expiry_at is None else _expiry(cells[expiry_at], table.header[expiry_at], order),
            )
            seen.check(row)
            rows.append(row)
        except BadCell as problem:
            problems.append((line, str(problem)))
    if problems:
        raise BadRows(problems, len(problems))
    chosen = {ours: table.header[at] for ours, at in zip(HEADER, places, strict=True) if at is not None}
    return BalanceFile(
        rows, chosen, [name for at, name in enumerate(table.header) if name and at not in places]
    )


def _expiry(cell: str, column: str, order: DateOrder | None) -> datetime | None:
    """Credits that are valid through a day last until its end."""
    moment = file_cells.expiry(cell, order)
    is_a_day = moment and moment.time() == time.min and ":" not in cell and moment.year < MAXYEAR
    return moment + timedelta(days=1) if moment and is_a_day and "thr" in column.lower() else moment


class _Seen:
    """Refuses rows that a wallet could not hold, or that may be in the file twice by mistake."""

    def __init__(self) -> None:
        self._first: dict[str, Row] = {}
        self._later: dict[tuple[str, datetime | None], Row] = {}

    def check(self, row: Row) -> None:
        if abs(row.credits) > MAX_BALANCE:
            raise BadCell(f"{row.credits} is more than a wallet can hold")
        if row.credits < 0 and row.expires_at:
            raise BadCell("a negative balance cannot expire")
        first = self._first.setdefault(row.user_id, row)
        if first is row:
            return
        twin = first
        if first.expires_at != row.expires_at:
            twin = self._later.setdefault((row.user_id, row.expires_at), row)
        if twin is not row:
            raise BadCell(f"{quoted(row.user_id)} is also on line {twin.line}; give one row for each expiry")
        if min(first.credits, row.credits) < 0:
            raise BadCell(f"{quoted(row.user_id)} is also on line {first.line}; a debt must be its only row")


def write_balances(stream: TextIO, rows: Iterable[Balance]) -> None:
    write_rows(stream, ((_readable(user_id), *rest) for user_id, *rest in rows))


def _readable(user_id: str) -> str:
    """Marks the ids that reading would otherwise refuse as mistakes."""
    return Marked(user_id) if _TOTAL.fullmatch(user_id) or would_be_refused(user_id) else user_id
