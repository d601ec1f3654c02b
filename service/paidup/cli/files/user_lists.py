"""Finds the user ids in a pasted list, or in a CSV from Chargebee, Primer or a spreadsheet."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from paidup.cli.files.tables import (
    HEADER_WITHIN_ROWS,
    USER_COLUMN,
    VAGUE_USER_COLUMN,
    BadCell,
    Source,
    Table,
    find_table,
    key_of,
    quoted,
)
from paidup.cutover.balances import BadRows
from paidup.infra.errors import PaidupError

MAX_USERS = 100_000
_ID = re.compile("ids?")
# A column called just "Id" is the customer's only beside the first kind, and never beside the second.
_OF_A_CUSTOMER = re.compile(r"(first|last|full)?name|email(address)?|company|phone|autocollection")
_OF_ANOTHER_RECORD = re.compile(
    r"(invoice|subscription|transaction|creditnote|order|payment|plan|itemprice)s?(id|number|date|status)"
    r"|amount(due|paid)?|total|status|currency(code)?|date|processor|paymentmethod|customer(name|email)"
)


@dataclass(frozen=True)
class UserList:
    ids: list[str]
    # What was passed over, so that no user is left out in silence.
    notes: list[str]


def read_users(source: Source, column: str | None = None) -> UserList:
    table = _table_in(source, column)
    ids: dict[str, None] = {}
    empty_lines, problems = [], []
    place = _user_column(table, column) if table else 0
    for line, cells in table.rows() if table else _pasted(source):
        try:
            if table:
                table.check_width(cells)
            if cells[place]:
                ids[source.user_id(cells[place])] = None
            else:
                empty_lines.append(line)
        except BadCell as problem:
            problems.append((line, str(problem)))
        if len(ids) > MAX_USERS:
            raise PaidupError(f"{source.name} names more than {MAX_USERS:,} users; split it")
    if problems:
        raise BadRows(problems, len(problems))
    if not ids:
        raise PaidupError(f"{source.name} names no user")
    return UserList(list(ids), _notes(table, empty_lines) if table else [])


def _notes(table: Table, empty_lines: list[int]) -> list[str]:
    notes = []
    if table.header_line > 1:
        notes.append(f"line {table.header_line} is taken for the header, and nothing above it is read")
    if empty_lines:
        notes.append(f"rows that name no user: {len(empty_lines)}, the first on line {empty_lines[0]}")
    return notes


def _table_in(source: Source, column: str | None) -> Table | None:
    if column is not None:
        if table := find_table(source, lambda keys: key_of(column) in keys):
            return table
        raise PaidupError(f"{source.name} has no column {quoted(column)}")
    # The surest sign first, so that a title such as "Customers" is not taken for the header.
    return (
        find_table(source, lambda keys: _count(keys, USER_COLUMN) > 0)
        or find_table(source, _names_several_columns)
        or find_table(source, lambda keys: _count(keys, VAGUE_USER_COLUMN, _ID, _OF_ANOTHER_RECORD) > 0)
    )


def _names_several_columns(keys: list[str]) -> bool:
    known = _count(keys, VAGUE_USER_COLUMN, _ID, _OF_A_CUSTOMER, _OF_ANOTHER_RECORD)
    return known > 0 and sum(map(bool, keys)) > 1


def _count(keys: list[str], *patterns: re.Pattern[str]) -> int:
    return sum(any(pattern.fullmatch(key) for pattern in patterns) for key in keys)


def _user_column(table: Table, column: str | None) -> int:
    keys = [key_of(name) for name in table.header if name]
    if column is not None:
        patterns = [re.compile(re.escape(key_of(column)))]
    elif len(keys) == 1 or (_count(keys, _OF_A_CUSTOMER) and not _count(keys, _OF_ANOTHER_RECORD)):
        patterns = [re.compile("customers?id"), USER_COLUMN, _ID, VAGUE_USER_COLUMN]
    else:
        patterns = [re.compile("customers?id"), USER_COLUMN, VAGUE_USER_COLUMN]
    place = table.column(*patterns)
    if place is None:
        names = ", ".join(quoted(name) for name in table.header[:20] if name)
        why = "; 'Id' may be an invoice's or a payment's" if "id" in keys else ""
        raise PaidupError(
            f"{table.source.name}: line {table.header_line} is a header with no customer id ({names}){why}. "
            "Export it with 'Customer Id', or name the column with --column."
        )
    return place


def _pasted(source: Source) -> Iterator[tuple[int, list[str]]]:
    """One id at a time. A space never separates, because ids may hold one."""
    for separator in "\t;":
        head = islice(source.records(separator, strict=False), HEADER_WITHIN_ROWS)
        if sum(sum(map(bool, cells)) > 1 for _, cells in head) > 1:
            raise PaidupError(
                f"{source.name} has several columns, and none is headed 'Customer Id'. "
                "Add that header, name the column with --column, or give only the ids."
            )
    text = re.sub(r'("[^"]*")|[;\t]', lambda found: found[1] or ",", source.text)
    for line, cells in replace(source, text=text).records(","):
        yield from ((line, [cell]) for cell in cells if cell)
