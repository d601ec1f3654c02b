"""Turns a sheet of an xlsx workbook into CSV."""

import csv
import io
import re
import warnings
import zipfile
from datetime import date, datetime, time
from itertools import chain

import openpyxl

from paidup.infra.errors import PaidupError, describe, printable

# A few kilobytes can unpack to gigabytes.
MAX_UNPACKED_BYTES = 500 * 2**20
# A spreadsheet keeps 15 digits of a number.
_EXACT_BELOW = 10**15
_FORMULA = re.compile(rb"<(\w+:)?f[ >]")


def sheet_as_csv(data: bytes, name: str, sheet_name: str | None) -> str:
    try:
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if "xl/workbook.xml" not in archive.namelist():
                raise PaidupError(
                    f"{name} is a zip file, or a workbook that is not xlsx; save it as xlsx or CSV"
                )
            if sum(part.file_size for part in archive.infolist()) > MAX_UNPACKED_BYTES:
                raise PaidupError(f"{name} unpacks to over {MAX_UNPACKED_BYTES // 2**20} MB; save it as CSV")
            has_formulas = any(
                _FORMULA.search(archive.read(part)) for part in archive.namelist() if "worksheets/" in part
            )
        with warnings.catch_warnings(action="ignore"):  # Of styles and extensions, which we do not read.
            if has_formulas:
                _refuse_formulas_without_values(data, name, sheet_name)
            return _read(data, name, sheet_name)
    except PaidupError:
        raise
    except Exception as error:  # openpyxl lets through whatever its parsers raise.
        raise PaidupError(f"{name} is a damaged workbook ({describe(error)}); save it as CSV") from None


def _refuse_formulas_without_values(data: bytes, name: str, sheet_name: str | None) -> None:
    """A script can write a formula that nothing has worked out. It would read as an empty cell."""
    formulas, values = (
        openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=it) for it in (False, True)
    )
    for written, sheet in zip(formulas.worksheets, values.worksheets, strict=True):
        if sheet_name is None or sheet.title.casefold() == sheet_name.casefold():
            for formula, cell in zip(chain.from_iterable(written), chain.from_iterable(sheet), strict=True):
                if formula.data_type == "f" and cell.value is None and cell.data_type == "n":
                    raise PaidupError(
                        f"{name}: the formula in {formula.coordinate} has no value; save the file again"
                    )


def _read(data: bytes, name: str, sheet_name: str | None) -> str:
    workbook = openpyxl.load_workbook(io.BytesIO(data), read_only=True, data_only=True)
    texts = {}
    for sheet in workbook.worksheets:
        if sheet_name is None or sheet.title.casefold() == sheet_name.casefold():
            sheet.reset_dimensions()  # Some programs state too few rows.
            stream = io.StringIO()
            csv.writer(stream).writerows(map(_cell, row) for row in sheet.iter_rows(values_only=True))
            if stream.getvalue().strip(',"\r\n '):
                texts[sheet.title] = stream.getvalue()
    if len(texts) > 1 or (sheet_name and not texts):
        titles = ", ".join(f"'{printable(title)}'" for title in texts or workbook.sheetnames)
        raise PaidupError(f"{name} has the sheets {titles}; name one that has rows with --sheet")
    return next(iter(texts.values()), "")


def _cell(value: object) -> str:
    if isinstance(value, datetime) and value.time() == time.min:
        value = value.date()
    if isinstance(value, date):
        return value.isoformat()
    if isinstance(value, int | float) and not isinstance(value, bool):
        if abs(value) >= _EXACT_BELOW:
            return f"{value:E}"
        # With more than three decimals, so that 1.234 cannot pass for thousands.
        return str(int(value)) if value == int(value) else f"{value:.15f}"
    return "" if value is None else str(value)
