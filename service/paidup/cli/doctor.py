"""`paidup doctor`."""

import sys
from collections import Counter
from typing import Annotated

import typer

from paidup.cli import local_servers
from paidup.cli.exits import ALL_WELL, COULD_NOT_RUN, LEFT_TO_LOOK_AT, plain_errors
from paidup.cli.options import Json
from paidup.cli.runner import print_json, run, until_signalled
from paidup.doctor.probe.fixtures import PREFIX
from paidup.doctor.results import Diagnosis, Result, Verdict
from paidup.doctor.service import examine
from paidup.infra import logs
from paidup.infra.clock import Clock
from paidup.infra.errors import PaidupError, printable

MAX_DETAILS = 20
_INDENT = " " * 9

Probe = Annotated[
    bool,
    typer.Option("--probe", help="Also try unverified provider behaviour. Writes to a Chargebee test site."),
]


def doctor(probe: Probe = False, as_json: Json = False) -> None:
    logs.configure("critical", sys.stderr)  # Only the report is printed, because it hides secrets.
    local_servers.use_unless_configured()
    with plain_errors():
        diagnosis = run(until_signalled(examine(Clock(), with_probe=probe)))
        if diagnosis is None:
            left = f" Anything that the probe left in Chargebee is named {PREFIX}-*." if probe else ""
            raise PaidupError(f"Interrupted.{left}")
    if as_json:
        print_json(diagnosis)
    else:
        print(as_text(diagnosis))
    raise typer.Exit(exit_status(diagnosis))


def _counts(diagnosis: Diagnosis) -> Counter[Verdict]:
    return Counter(result.verdict for result in diagnosis.checks + (diagnosis.probe or []))


def exit_status(diagnosis: Diagnosis) -> int:
    counts = _counts(diagnosis)
    if counts[Verdict.FAULT]:
        return LEFT_TO_LOOK_AT
    return COULD_NOT_RUN if counts[Verdict.SKIPPED] else ALL_WELL


def as_text(diagnosis: Diagnosis) -> str:
    lines = [line for result in diagnosis.checks for line in _lines(result)]
    if diagnosis.probe is not None:
        lines += ["", "Probe", *(line for result in diagnosis.probe for line in _lines(result))]
    counts = _counts(diagnosis)
    summary = f"Faults: {counts[Verdict.FAULT]}. Not checked: {counts[Verdict.SKIPPED]}."
    return "\n".join(map(printable, [*lines, "", summary if exit_status(diagnosis) else "All is well."]))


def _lines(result: Result) -> list[str]:
    is_fault = result.verdict is Verdict.FAULT
    lines = [f"{'FAULT' if is_fault else result.verdict:{len(_INDENT)}}{result.name}: {result.saw}"]
    lines += [f"{_INDENT}  {detail}" for detail in result.details[:MAX_DETAILS]]
    if len(result.details) > MAX_DETAILS:
        lines.append(f"{_INDENT}  and {len(result.details) - MAX_DETAILS} more, which --json lists")
    if result.advice:
        lines.append(f"{_INDENT}{'Fix: ' if is_fault else ''}{result.advice}")
    return lines
