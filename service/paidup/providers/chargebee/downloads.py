"""Reads Chargebee's link to a PDF. Anyone who has the link can read the document, so it is never logged."""

import re
from dataclasses import dataclass, field

from yarl import URL

from paidup.providers.errors import Unreadable
from paidup.providers.wire import UnixTime, decode

# Printable ASCII without a backslash, so that a browser finds the same host in it as we do.
_PLAIN_LINK = re.compile(r"https?://[!-\[\]-~]{1,8000}")


@dataclass(frozen=True)
class Download:
    download_url: str = field(repr=False)
    valid_till: UnixTime


@dataclass(frozen=True)
class _Reply:
    download: Download


def read_download(body: bytes, base_url: str) -> Download:
    """A page will open the link, so it must be https, or at the origin that Chargebee is configured at."""
    download = decode(body, _Reply, "Chargebee's link to a PDF").download
    if not _is_safe(download.download_url, URL(base_url)):
        raise Unreadable("Chargebee's link to a PDF is not an https address")
    return download


def _is_safe(text: str, base: URL) -> bool:
    if not _PLAIN_LINK.fullmatch(text):
        return False
    try:
        link = URL(text)
        is_at_base = (link.scheme, link.host, link.port) == (base.scheme, base.host, base.port)
    except ValueError:
        return False
    return bool(link.host) and "@" not in link.raw_authority and (link.scheme == "https" or is_at_base)
