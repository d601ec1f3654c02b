"""Reads a table from CSV or xlsx, with any usual separator, a title above the header, and empty rows."""

import csv
import io
import re
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile
from pathlib import Path

from charset_normalizer import from_bytes

from paidup.infra.errors import PaidupError, printable

MAX_BYTES = 200 * 2**20
# As many as a spreadsheet has.
MAX_LINES = 2**20
SEPARATORS = ",;\t|"
HEADER_WITHIN_ROWS = 50
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252", "latin_1"]
# The rules, fences and row count that psql, mysql and Markdown put around a table.
_FRAME = re.compile(r"[-+=:|\s]*--[-+=:|\s]*|\(\d+ \w+\)|\d+ rows? in set.*|```\w*")

# A line number, and the cells of the row that starts on it.
Record = tuple[int, list[str]]


class BadCell(ValueError):
    pass


@dataclass(frozen=True)
class Source:
    name: str
    text: str
    # If not, the encoding is a guess, which is safe only for ASCII.
    is_unicode: bool = True

    def records(self, separator: str, *, strict: bool = True) -> Iterator[Record]:
        """Yield the rows that are not empty, with their cells trimmed."""
        lines = io.StringIO(self.text, newline="")
        reader, line = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict), 1
        try:
            for row in reader:
                if any(cells := [cell.strip() for cell in row]):
                    yield line, cells
                line = reader.line_num + 1
        except csv.Error as error:
            if strict:
                cause = "has a quotation mark out of place, or a cell that is too long"
                raise PaidupError(f"{self.name}: line {line} {cause} ({error})") from None


@dataclass(frozen=True)
class Table:
    source: Source
    separator: str
    header_line: int
    header: list[str]

    def rows(self) -> Iterator[Record]:
        """Yield the rows below the header, padded to its width. Repeats of the header are skipped."""
        for line, cells in self.source.records(self.separator):
            is_frame = _FRAME.fullmatch("|".join(filter(None, cells)))
            if line > self.header_line and cells != self.header and not is_frame:
                yield line, self._padded(cells)

    def refuse_rows_above_header(self, is_data: Callable[[list[str]], object]) -> None:
        records = self.source.records(self.separator)
        for line, cells in takewhile(lambda record: record[0] < self.header_line, records):
            if is_data(self._padded(cells)):
                raise PaidupError(
                    f"{self.source.name}: line {line} looks like data, but is above the header on line "
                    f"{self.header_line}, as after sorting a sheet with its header. Move the header to the "
                    "top, or delete the line if it is a title."
                )

    def check_width(self, cells: list[str]) -> None:
        if any(cells[len(self.header) :]):
            raise BadCell(f"has more cells than the header; quote a value that holds {self.separator!r}")

    def columns_like(self, pattern: str) -> list[int]:
        return [at for at, name in enumerate(self.header) if re.fullmatch(pattern, key_of(name))]

    def column_named(self, name: str) -> int:
        exact = [at for at, header in enumerate(self.header) if header.casefold() == name.strip().casefold()]
        found = exact or self.columns_like(re.escape(key_of(name)))
        if len(found) != 1:
            how_many = "more than one" if found else "no"
            raise PaidupError(f"{self.source.name} has {how_many} column {quoted(name)}")
        return found[0]

    def names(self, columns: list[int] | None = None) -> str:
        names = self.header if columns is None else [self.header[at] for at in columns]
        return ", ".join(map(quoted, names[:20]))

    def _padded(self, cells: list[str]) -> list[str]:
        return cells + [""] * (len(self.header) - len(cells))


def read_source(path: str, sheet: str | None = None) -> Source:
    """Read a text file or a workbook. `-` is standard input."""
    name = "standard input" if path == "-" else printable(path)
    data = _read_bytes(path, name)
    if data.startswith(b"PK\x03\x04"):
        from paidup.cli.files.xlsx import sheet_as_csv  # Slow to import.

        data = sheet_as_csv(data, name, sheet).encode()
    if not data.strip():
        raise PaidupError(f"{name} is empty")
    # With no sample to score, the first encoding that fits every byte wins. Scoring misreads short files.
    decoded = from_bytes(
        data, steps=1, chunk_size=0, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    ).best()
    if decoded is None or "\0" in (text := str(decoded)):
        raise PaidupError(f"{name} is not text; save it as CSV in UTF-8, or as xlsx with no password")
    if max(text.count("\n"), text.count("\r")) > MAX_LINES:
        raise PaidupError(f"{name} has more than {MAX_LINES:,} lines; split it")
    return Source(name, text, decoded.encoding.startswith("utf"))


def find_table(source: Source, is_header: Callable[[list[str]], object]) -> Table | None:
    """Take the first row whose keys pass as the header, with the separator that gives it most columns."""
    found = [
        Table(source, separator, line, cells)
        for separator in SEPARATORS
        for line, cells in islice(source.records(separator, strict=False), HEADER_WITHIN_ROWS)
        if is_header([key_of(cell) for cell in cells])
    ]
    return min(found, key=lambda table: (table.header_line, -len(table.header)), default=None)


def key_of(name: str) -> str:
    """Return a column's name without its case, spaces and punctuation. Name patterns match these keys."""
    return re.sub(r"[^\w,;\t|]|_", "", name.casefold())


def quoted(text: str) -> str:
    return f"'{printable(text[:60])}{'...' if len(text) > 60 else ''}'"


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
    return data
