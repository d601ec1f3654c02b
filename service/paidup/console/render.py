"""The Jinja environment, with its filters. All output is escaped."""

from datetime import datetime
from urllib.parse import urlencode

import jinja2
import msgspec

from paidup.infra.clock import as_utc
from paidup.infra.errors import printable
from paidup.infra.shell import command_line
from paidup.monitoring.health import duration
from paidup.providers.currencies import show
from paidup.reports import renewal_text

ROOT = "/console"


def url(path: str = "", **query: object) -> str:
    """Build a console URL. Ids go in the query, so that they cannot change the path."""
    given = {name: str(value) for name, value in query.items() if value not in (None, "")}
    return ROOT + (f"/{path}" if path else "") + (f"?{urlencode(given)}" if given else "")


def _as_text(value: object) -> object:
    """Spell out control characters, such as those that reverse a line."""
    if type(value) is str and not value.isprintable():
        return "\n".join(map(printable, value.split("\n")))
    return "" if value is None else value


def _moment(at: datetime | None) -> str:
    return f"{as_utc(at):%Y-%m-%d %H:%M:%S}" if at else ""


def _money(amount: int | None, currency: str | None) -> str:
    return show(amount, currency) if amount is not None and currency else ""


templates = jinja2.Environment(
    loader=jinja2.PackageLoader("paidup.console"),
    autoescape=True,
    undefined=jinja2.StrictUndefined,
    finalize=_as_text,
    trim_blocks=True,
    lstrip_blocks=True,
    auto_reload=False,
)
templates.globals["url"] = url
templates.filters.update(
    moment=_moment,
    money=_money,
    duration=duration,
    command=command_line,
    renewal_status=renewal_text.in_words,
    renewal_summary=renewal_text.summary,
    non_empty=lambda fields: {name: value for name, value in fields.items() if value},
    number="{:,}".format,
    signed="{:+,}".format,
    words=lambda name: str(name or "").replace("_", " "),
    document=lambda value: msgspec.json.format(msgspec.json.encode(value)).decode(),
)
