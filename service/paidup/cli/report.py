"""`paidup report`."""

import sys
from datetime import UTC, datetime
from decimal import Decimal
from typing import Annotated

import typer

from paidup.cli.exits import ALL_WELL, LEFT_TO_LOOK_AT
from paidup.cli.files.csv_export import write_csv
from paidup.cli.options import Json
from paidup.cli.runner import print_json, with_database
from paidup.infra.clock import Clock
from paidup.providers.currencies import DECIMALS
from paidup.reports.revenue import CLOSING, Line, MonthlyReport, monthly_report

_SPELLINGS = ("%Y-%m", "%Y/%m", "%m/%Y", "%m-%Y", "%m.%Y", "%b %Y", "%B %Y")


def report(
    month: Annotated[str, typer.Option("--month", metavar="YYYY-MM", help="A calendar month, in UTC.")],
    as_json: Json = False,
    as_csv: Annotated[bool, typer.Option("--csv", help="Print CSV, for a spreadsheet.")] = False,
) -> None:
    if as_json and as_csv:
        raise typer.BadParameter("give --json or --csv, not both")
    start = start_of(month)
    figures = with_database(lambda _, settings: monthly_report(settings, Clock(), start))
    if as_json:
        print_json(figures)
    elif as_csv:
        print_csv(figures)
    else:
        print(as_text(figures))
    raise typer.Exit(LEFT_TO_LOOK_AT if figures.problems else ALL_WELL)


def start_of(month: str) -> datetime:
    for spelling in _SPELLINGS:
        try:
            start = datetime.strptime(month.strip(), spelling).replace(tzinfo=UTC)
        except ValueError:
            continue
        if start.year >= 1970:
            return start
    raise typer.BadParameter("give a year and a month, such as 2026-11", param_hint="--month")


def print_csv(figures: MonthlyReport) -> None:
    rows = ([figures.month, line.name, line.credits, *_money(line)] for line in figures.lines)
    write_csv(sys.stdout, ["month", "line", "credits", *map(_heading, figures.currencies)], rows)
    if figures.problems or not figures.closed:
        print("\n".join(_verdict(figures)), file=sys.stderr)


def as_text(figures: MonthlyReport) -> str:
    rows = [["", "Credits", *map(_heading, figures.currencies)]]
    for line in figures.lines:
        label = "Closing (outstanding)" if line.name == CLOSING else line.name.replace("_", " ").capitalize()
        rows.append([label, f"{line.credits:,}", *(f"{amount:,f}" for amount in _money(line))])
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    head, opening, *movements, closing = (
        "   ".join([label.ljust(first), *map(str.rjust, cells, widths)]) for label, *cells in rows
    )
    rule = "-" * len(head)
    split = f"Outstanding is {figures.closing_held:,} credits held, less {figures.closing_debt:,} of debt."
    table = [head, rule, opening, rule, *movements, rule, closing]
    return "\n".join([f"Credits in {figures.month} (UTC)", "", *table, "", split, *_verdict(figures)])


def _verdict(figures: MonthlyReport) -> list[str]:
    lines = [f"DOES NOT ADD UP. {problem}." for problem in figures.problems]
    still_open = [] if figures.closed else ["The month is not closed yet, so these figures can change."]
    return (lines or ["Opening plus movements equals closing."]) + still_open


def _heading(currency: str) -> str:
    return currency if currency in DECIMALS else f"{currency} (minor units)"


def _money(line: Line) -> list[Decimal]:
    return [Decimal(amount).scaleb(-DECIMALS.get(currency, 0)) for currency, amount in line.money.items()]
