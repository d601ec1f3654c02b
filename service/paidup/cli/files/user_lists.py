"""Finds the user ids in a pasted list, or in a CSV from Chargebee, Primer or a spreadsheet."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import islice

from paidup.cli.files.cells import read_id
from paidup.cli.files.columns import USER_ID
from paidup.cli.files.tables import (
    HEADER_WITHIN_ROWS,
    BadCell,
    Record,
    Source,
    Table,
    find_table,
    key_of,
    quoted,
)
from paidup.cutover.balances import BadRows
from paidup.infra.errors import PaidupError

MAX_USERS = 100_000
_USERS = "(customer|user)s?"
# A column called just "Id" is the customer's only beside the first kind, and never beside the second.
_OF_A_CUSTOMER = r"(first|last|full)?name|email(address)?|company|phone|autocollection"
_OF_ANOTHER_RECORD = (
    r"(invoice|subscription|transaction|creditnote|order|payment|plan|itemprice)s?(id|number|date|status)"
    r"|amount(due|paid)?|total|status|currency(code)?|date|processor|paymentmethod|customer(name|email)"
)


@dataclass(frozen=True)
class UserList:
    ids: list[str]
    # What was skipped, so that no user is left out in silence.
    notes: list[str]


def read_users(source: Source, column: str | None = None) -> UserList:
    table = _table_in(source, column)
    at, notes = 0, []
    if table:
        at = _user_column(table) if column is None else table.column_named(column)
        table.refuse_rows_above_header(lambda cells: _is_data(table, cells, at))
        if table.header_line > 1:
            notes.append(f"line {table.header_line} is taken for the header, and nothing above it is read")
    ids: dict[str, None] = {}
    empty_lines, problems = [], []
    for line, cells in table.rows() if table else _pasted(source):
        try:
            if table:
                table.check_width(cells)
            if cells[at]:
                ids[read_id(cells[at], source.is_unicode)] = None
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
    if empty_lines:
        notes.append(f"rows that name no user: {len(empty_lines)}, the first on line {empty_lines[0]}")
    return UserList(list(ids), notes)


def _table_in(source: Source, column: str | None) -> Table | None:
    def with_header(pattern: str, width: int = 1) -> Table | None:
        fits = re.compile(pattern).fullmatch
        return find_table(source, lambda keys: any(map(fits, keys)) and sum(map(bool, keys)) >= width)

    if column is None:
        # The surest sign first, so that a title such as "Customers" is not taken for the header.
        vague = f"{_USERS}|ids?|{_OF_ANOTHER_RECORD}"
        return with_header(USER_ID) or with_header(f"{vague}|{_OF_A_CUSTOMER}", 2) or with_header(vague)
    if table := with_header(re.escape(key_of(column))):
        return table
    raise PaidupError(f"{source.name} has no column {quoted(column)}")


def _user_column(table: Table) -> int:
    like, ids = table.columns_like, table.columns_like("ids?")
    is_of_customers = len(like(".+")) == 1 or (like(_OF_A_CUSTOMER) and not like(_OF_ANOTHER_RECORD))
    found = like("customers?id") or like(USER_ID) or (is_of_customers and ids) or like(_USERS)
    if len(found) == 1:
        return found[0]
    doubt = f"the columns {table.names(found)} mean the same"
    if not found:
        doubt = f"line {table.header_line} is a header with no customer id ({table.names()})"
        doubt += "; 'Id' may be an invoice's or a payment's" if ids else ""
    raise PaidupError(
        f"{table.source.name}: {doubt}. Keep one 'Customer Id', or name a column with --column."
    )


def _is_data(table: Table, cells: list[str], at: int) -> bool:
    """Whether a row is as full as the header, and has an id where a title would have words."""
    is_full = sum(map(bool, cells)) >= sum(map(bool, table.header))
    return bool(is_full and re.fullmatch(rf"(?i)(?!{_USERS}$)[\w@.+'-]+", cells[at]))


def _pasted(source: Source) -> Iterator[Record]:
    """Yield each id of a list with no header. A space never separates, because an id may hold one."""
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
