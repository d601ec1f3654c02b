"""Reads a table as people save it: any usual separator, a title above the header, empty rows."""

import csv
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from charset_normalizer import from_bytes

from paidup.cli.files.csv_export import unmarked
from paidup.infra.errors import PaidupError, printable
from paidup.infra.limits import id_problem

MAX_BYTES = 200 * 2**20
# As many as a spreadsheet has.
MAX_LINES = 2**20
SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 50
# Spelled as `key_of` leaves them: "Customer Id", customerId, customer[id], customers.id, and so on.
USER_COLUMN = re.compile(r"(chargebee|primer|subscriptions?|invoices?|transactions?)?(customer|user)s?id")
VAGUE_USER_COLUMN = re.compile(r"(customer|user)s?")
_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ROUNDED_ID = re.compile(r"\d[.,]\d+E\+\d+")
# What programs put where an id is missing, or make of one that is a number.
_NO_ID = re.compile(
    r"#[A-Z][A-Z/0-9_ ]*[!?]?|null|none|nil|nan|n/?a|undefined|\(?blank\)?|\\N|-+", re.IGNORECASE
)
_ID_WITH_DECIMALS = re.compile(r"\d+[.,]0+")
# The rules and the row count that psql, mysql and Markdown put around a table.
_FRAME = re.compile(r"[-+=:|\s]*--[-+=:|\s]*|\(\d+ \w+\)|\d+ rows? in set.*")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
_ZIP = b"PK\x03\x04"
_OTHER_FORMATS = {
    b"\xd0\xcf\x11\xe0": "an xls workbook, or has a password",
    b"\x1f\x8b": "compressed",
    b"%PDF": "a PDF",
}

Record = tuple[int, list[str]]


class BadCell(ValueError):
    pass


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    # Otherwise the encoding is a guess, which is safe only for ASCII.
    is_unicode: bool = True

    def records(self, separator: str, *, strict: bool = True) -> Iterator[Record]:
        """Each row that is not empty, with the line on which it starts."""
        lines = (match[0] for match in _LINE.finditer(self.text))
        reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
        line = 1
        try:
            for row in reader:
                cells = [cell.strip() for cell in row]
                if any(cells):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                cause = "has a quotation mark out of place, or a cell that is too long"
                raise PaidupError(f"{self.name}: line {line} {cause} ({error})") from None

    def user_id(self, cell: str) -> str:
        user_id = unmarked(cell)
        if problem := id_problem(user_id):
            raise BadCell(f"the id {quoted(user_id)} {problem}")
        if _ROUNDED_ID.fullmatch(cell):
            raise BadCell(f"a spreadsheet has rounded the id {quoted(cell)}; format the column as text")
        if _NO_ID.fullmatch(cell):
            raise BadCell(f"{quoted(cell)} stands for a missing id; if it is a real one, write '{cell}")
        if _ID_WITH_DECIMALS.fullmatch(cell):
            raise BadCell(f"the id {quoted(cell)} has been given decimals; format the column as text")
        if not user_id.isprintable() and not cell.startswith("'"):
            raise BadCell(f"the id {quoted(user_id)} holds an invisible character; type it again")
        if "\ufffd" in user_id or not (self.is_unicode or user_id.isascii()):
            raise BadCell(f"the letters of the id {quoted(user_id)} are uncertain; save the file as UTF-8")
        return user_id


@dataclass(frozen=True)
class Table:
    source: Source
    separator: str
    header_line: int
    header: list[str]

    def rows(self) -> Iterator[Record]:
        """At least as wide as the header. A header that is repeated, as in joined files, is left out."""
        for line, cells in self.source.records(self.separator):
            if line > self.header_line and cells != self.header and not _is_frame(cells):
                yield line, cells + [""] * (len(self.header) - len(cells))

    def column(self, *patterns: re.Pattern[str]) -> int | None:
        """The place of the column that fits the earliest of these patterns."""
        for pattern in patterns:
            places = [place for place, name in enumerate(self.header) if pattern.fullmatch(key_of(name))]
            if len(places) > 1:
                names = " and ".join(quoted(self.header[place]) for place in places)
                raise PaidupError(f"{self.source.name}: the columns {names} mean the same; keep only one")
            if places:
                return places[0]
        return None

    def check_width(self, cells: list[str]) -> None:
        if any(cells[len(self.header) :]):
            raise BadCell(f"has more cells than the header; quote a value that holds {self.separator!r}")


def _is_frame(cells: list[str]) -> bool:
    return bool(_FRAME.fullmatch("|".join(filter(None, cells))))


def would_be_refused(user_id: str) -> bool:
    """Whether reading takes this id for a mistake, unless it is marked."""
    return not user_id.isprintable() or any(it.fullmatch(user_id) for it in (_NO_ID, _ID_WITH_DECIMALS))


def _read_bytes(path: str, name: str) -> bytes:
    try:
        if path == "-":
            data = sys.stdin.buffer.read(MAX_BYTES + 1) if sys.stdin else b""
        else:
            with Path(path).open("rb") as file:
                data = file.read(MAX_BYTES + 1)
    except OSError as error:
        raise PaidupError(f"{name} cannot be read: {error.strerror}") from None
    if len(data) > MAX_BYTES:
        raise PaidupError(f"{name} is larger than {MAX_BYTES // 2**20} MB; split it")
    for signature, what in _OTHER_FORMATS.items():
        if data.startswith(signature):
            raise PaidupError(f"{name} is {what}; unpack it, or save it as CSV")
    return data


def read_source(path: str, sheet: str | None = None) -> Source:
    """`-` is standard input."""
    name = "standard input" if path == "-" else printable(path)
    data = _read_bytes(path, name)
    if not data:
        raise PaidupError(f"{name} is empty")
    if data.startswith(_ZIP):
        from paidup.cli.files.xlsx import sheet_as_csv

        data = sheet_as_csv(data, name, sheet).encode() or b" "
    # No sample is scored, so the first encoding that fits every byte wins. Scoring misreads short files.
    decoded = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise PaidupError(f"{name} is not text; save it as CSV in UTF-8")
    if not text.strip():
        raise PaidupError(f"{name} is empty")
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise PaidupError(f"{name} has more than {MAX_LINES:,} lines; split it")
    return Source(name, text, decoded.encoding.startswith("utf"))


def find_table(source: Source, is_header: Callable[[list[str]], bool]) -> Table | None:
    """The header is the first row whose keys pass, under whichever separator gives it most columns."""
    found = [
        Table(source, separator, line, cells)
        for separator in SEPARATORS
        for line, cells in islice(source.records(separator, strict=False), HEADER_WITHIN_ROWS)
        if is_header([key_of(cell) for cell in cells])
    ]
    return min(found, key=lambda table: (table.header_line, -len(table.header)), default=None)


def key_of(name: str) -> str:
    """A column's name without its case, spaces and punctuation."""
    return re.sub(r"[^\w,;\t|]|_", "", name.casefold())


def quoted(text: str) -> str:
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"
