"""The results of checks and experiments, with secrets hidden."""

import asyncio
import base64
import os
import re
from collections.abc import Awaitable
from dataclasses import dataclass, replace
from enum import StrEnum
from urllib.parse import unquote

from paidup.infra.errors import describe

_SECRET_NAME = re.compile(r"PAIDUP_\w*(KEY|SECRET|TOKEN)")
_SECRET_URLS = ("PAIDUP_EVENT_URLS", "PAIDUP_ALERT_URL")
_URL_NAME = re.compile(r"(PAIDUP_\w+|DATABASE|REDIS)_URL")
# Not a URL parser: the URLs that get quoted are those that a parser misreads.
_PASSWORD = re.compile(r"://[^:]*:(.+)@|password=([^&]+)")
# A shorter secret is hidden only as a whole word, or it would garble ordinary text.
_LONG = 8


class Verdict(StrEnum):
    OK = "ok"
    # Worth knowing, but nothing is broken.
    NOTE = "note"
    FAULT = "fault"
    SKIPPED = "skipped"


OK, NOTE, FAULT, SKIPPED = Verdict.OK, Verdict.NOTE, Verdict.FAULT, Verdict.SKIPPED


@dataclass(frozen=True)
class Result:
    name: str
    verdict: Verdict
    saw: str
    # The fix for a fault; for an experiment, also how paidup copes.
    advice: str = ""
    details: tuple[str, ...] = ()


@dataclass(frozen=True)
class Diagnosis:
    checks: list[Result]
    probe: list[Result] | None = None


def skipped(why: str, *names: str) -> list[Result]:
    return [Result(name, SKIPPED, why) for name in names]


async def run_check(name: str, check: Awaitable[Result], seconds: float, fix: str) -> Result:
    """Any error or timeout becomes this check's fault, so that the others go on."""
    try:
        async with asyncio.timeout(seconds):
            return await check
    except Exception as error:
        return Result(name, FAULT, error_text(error), fix)


def error_text(error: Exception) -> str:
    return "No answer came in time" if isinstance(error, TimeoutError) else describe(error)


def redacted(results: list[Result]) -> list[Result]:
    """Hide secrets, which other programs' errors can quote: people paste the report into tickets."""
    patterns = [
        re.escape(secret) if len(secret) >= _LONG else rf"(?<!\w){re.escape(secret)}(?!\w)"
        for secret in sorted(_secrets(), key=len, reverse=True)
    ]

    def hide(text: str) -> str:
        return re.sub("|".join(patterns), "***", text) if patterns else text

    return [replace(each, saw=hide(each.saw), details=tuple(map(hide, each.details))) for each in results]


def _secrets() -> set[str]:
    found: set[str] = set()
    for name, value in os.environ.items():
        if _SECRET_NAME.fullmatch(name.upper()) or name.upper() in _SECRET_URLS:
            for secret in filter(None, map(str.strip, value.split(","))):
                found |= {secret, base64.b64encode(os.fsencode(f"{secret}:")).decode()}
        elif _URL_NAME.fullmatch(name.upper()):
            for match in _PASSWORD.finditer(value):
                password = match[1] or match[2]
                # An unescaped delimiter makes a part of it pass for a host, a port or a database.
                found |= {password, unquote(password), *re.split(r"[@:/?#&=,\[\]]", password)}
    return found - {""}
