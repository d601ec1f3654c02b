"""Requests and replies as the simulated providers see them, apart from any HTTP server."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any
from urllib.parse import unquote

import msgspec

Json = dict[str, Any]

MAX_BODY_BYTES = 1024 * 1024


@dataclass(frozen=True, slots=True)
class Call:
    method: str
    raw_path: str  # Still percent-encoded, and without the provider's prefix.
    query: list[tuple[str, str]]
    headers: Mapping[str, str]  # Names are in lower case.
    body: bytes


@dataclass(frozen=True, slots=True)
class Reply:
    status: int
    body: bytes
    headers: Mapping[str, str] = field(default_factory=dict)
    content_type: str = "application/json"


def json_reply(status: int, document: Json) -> Reply:
    return Reply(status, msgspec.json.encode(document))


def path_segments(raw_path: str) -> list[str]:
    """Splits before decoding, because an id may hold an encoded slash."""
    return [unquote(segment) for segment in raw_path.strip("/").split("/")]


def without_none(document: Json) -> Json:
    """Both providers leave unset fields out rather than send null."""
    return {name: value for name, value in document.items() if value is not None}
