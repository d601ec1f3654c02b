"""Writes messages for a Slack-compatible webhook. No I/O."""

from collections.abc import Sequence
from urllib.parse import urlencode

import msgspec

from paidup.infra.errors import printable

MAX_QUOTE_LENGTH = 80
# Some chats act on "@all" and on addresses even in code, unless a zero-width space splits them.
_DEFUSED = {"`": "'", "@": "@\u200b", "://": ":\u200b//", "www.": "www\u200b."}


def message(lines: Sequence[str]) -> bytes:
    return msgspec.json.encode({"text": "\n".join(lines), "unfurl_links": False, "unfurl_media": False})


def quote(text: str) -> str:
    """Quote text so that it cannot format the message, mention anyone or become a link."""
    text = printable(text)
    if len(text) > MAX_QUOTE_LENGTH:
        text = text[: MAX_QUOTE_LENGTH - 1] + "…"
    for live, defused in _DEFUSED.items():
        text = text.replace(live, defused)
    return f"`{_escaped(text)}`"


def where(console_url: str | None, page: str, command: str, **query: str) -> str:
    """Return a link to the console's page, or else the command that shows the same."""
    if console_url is None:
        return f"`paidup {command}`"
    link = f"{console_url}{page}" + (f"?{urlencode(query)}" if query else "")
    return f"<{_escaped(link)}|open the console>"


def _escaped(text: str) -> str:
    return text.replace("&", "&amp;").replace("<", "&lt;").replace(">", "&gt;")
