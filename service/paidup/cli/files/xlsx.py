"""Turns a sheet of an xlsx workbook into CSV."""

import csv
import io
import re
import warnings
from datetime import datetime, time
from itertools import chain
from typing import Any

from openpyxl import load_workbook
from openpyxl.reader.excel import ExcelReader
from openpyxl.worksheet.cell_range import CellRange

from paidup.infra.errors import PaidupError, describe, printable

# A few kilobytes can unpack to gigabytes.
MAX_UNPACKED_BYTES = 500 * 2**20
# A spreadsheet keeps 15 digits of a number.
_EXACT_BELOW = 10**15
_FORMULA = re.compile(rb"<(\w+:)?f[ >]")
# openpyxl's streaming mode does not report merged cells, and its other mode needs far more memory.
_MERGED = re.compile(rb"""<(?:\w+:)?mergeCell\s+ref=["']([A-Z\d:]+)""")


def sheet_as_csv(data: bytes, name: str, sheet_name: str | None) -> str:
    try:
        with warnings.catch_warnings(action="ignore"):  # About styles and extensions, which are not read.
            texts = _sheets(data, sheet_name)
    except PaidupError as error:
        raise PaidupError(f"{name}: {error}") from None
    except Exception as error:  # openpyxl lets through whatever its parsers raise.
        raise PaidupError(f"{name} is not a readable xlsx ({describe(error)}); save it as CSV") from None
    with_rows = [title for title, text in texts.items() if text.strip(',"\r\n ')]
    if len(with_rows) > 1 or (sheet_name and not with_rows):
        titles = ", ".join(f"'{printable(title)}'" for title in with_rows or texts)
        raise PaidupError(f"{name} has the sheets {titles}; name one that has rows with --sheet")
    return texts[with_rows[0]] if with_rows else ""


def _sheets(data: bytes, wanted: str | None) -> dict[str, str]:
    """Return each sheet's CSV by its title. It is empty for a sheet that is not wanted."""
    reader = ExcelReader(io.BytesIO(data), read_only=True, data_only=True)
    if sum(part.file_size for part in reader.archive.infolist()) > MAX_UNPACKED_BYTES:
        raise PaidupError(f"it unpacks to over {MAX_UNPACKED_BYTES // 2**20} MB; save it as CSV")
    reader.read()
    paths = {sheet.name: link.target for sheet, link in reader.parser.find_sheets()}
    texts = dict.fromkeys(reader.wb.sheetnames, "")
    for sheet in reader.wb.worksheets:
        if wanted is None or sheet.title.casefold() == wanted.casefold():
            xml, stream = reader.archive.read(paths[sheet.title]), io.StringIO()
            if _FORMULA.search(xml):
                _check_formulas(load_workbook(io.BytesIO(data), read_only=True)[sheet.title], sheet)
            csv.writer(stream).writerows(_rows(sheet, xml))
            texts[sheet.title] = stream.getvalue()
    return texts


def _check_formulas(formulas: Any, values: Any) -> None:
    """Refuse a formula that was never calculated, as scripts write them. It would read as an empty cell."""
    for formula, cell in zip(chain.from_iterable(formulas), chain.from_iterable(values), strict=True):
        if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
            raise PaidupError(f"the formula in {formula.coordinate} has no value; save the file again")


def _rows(sheet: Any, xml: bytes) -> list[list[str]]:
    """Return the sheet's rows. Text or a date that is merged over several rows is given to each."""
    sheet.reset_dimensions()  # Some programs state too few rows.
    rows = [[_text(value) for value in row] for row in sheet.iter_rows(values_only=True)]
    for merged in (CellRange(found.decode()) for found in _MERGED.findall(xml)):
        at, covered = merged.min_col - 1, rows[merged.min_row - 1 : merged.max_row]
        if len(covered) > 1 and (text := "".join(covered[0][at : at + 1])):
            if not re.search(r"[^\W\d]|\d[-/.]\d+[-/.]\d", text):  # Repeating credits would multiply them.
                raise PaidupError(f"the number in {merged} is merged over several rows; give each its own")
            for row in covered[1:]:
                row += [""] * (at + 1 - len(row))
                row[at] = text
    return rows


def _text(value: object) -> str:
    if isinstance(value, datetime):
        return (value.date() if value.time() == time.min else value).isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if abs(value) >= _EXACT_BELOW:
            return f"{value:E}"
        # More than three decimals, so that 1.234 cannot be taken for thousands.
        return str(int(value)) if value == int(value) else f"{value:.15f}"
    return "" if value is None else str(value)
