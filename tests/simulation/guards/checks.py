"""Runs checks in a process of their own, with some guards switched off."""

import os
import re
import subprocess
import sys
import tempfile
from pathlib import Path
from xml.etree import ElementTree

ROOT = Path(__file__).parents[3]
_LIMIT_SECONDS = 900


class CouldNotRun(Exception):
    pass


def failures_of(checks, without_guards=()):
    """The message of each check that failed."""
    options = [
        "-p",
        "tests.simulation.guards.guards",
        *(f"--without-guard={name}" for name in without_guards),
    ]
    with tempfile.NamedTemporaryFile(prefix="paidup-guards-", suffix=".xml") as file:
        run = subprocess.run(
            [
                sys.executable,
                "-m",
                "pytest",
                "-q",
                "--show-capture=no",
                f"--junitxml={file.name}",
                *options,
                *checks,
            ],
            cwd=ROOT,
            env=os.environ | {"PYTEST_ADDOPTS": ""},
            capture_output=True,
            text=True,
            timeout=_LIMIT_SECONDS,
            check=False,
        )
        report = ElementTree.parse(file.name) if run.returncode in (0, 1) else None
    if report is None or report.findall(".//error") or report.findall(".//skipped"):
        raise CouldNotRun(f"pytest could not run the check:\n{run.stdout[-3000:]}{run.stderr[-1000:]}")
    return [failure.get("message") for failure in report.findall(".//failure")]


def judge(removal, failures):
    """Whether it went as it has to, and how it went."""
    if not failures:
        is_covered = removal.complaint is None
        return is_covered, "covered: the audit stays clean" if is_covered else "NOT CAUGHT"
    for line in "\n".join(failures).splitlines():
        if removal.complaint and re.search(removal.complaint, line):
            return True, f"caught: {line}"
    return False, f"FAILED IN ANOTHER WAY: {failures[0]}"
