"""Paged line items: an invoice or credit note then shows only some of its lines."""

import re

from paidup.devtools.sandbox.chargebee.errors import wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.wire import Json

LINE_OFFSET = re.compile(r'\["([0-9]{1,9})"\]')


def page_lines(document: Json, page_size: int | None, start: int = 0) -> Json:
    lines = document.get("line_items")
    if not isinstance(lines, list):
        return document
    stop = len(lines) if page_size is None else start + page_size
    if start == 0 and stop >= len(lines):
        return document
    more = {"line_items_next_offset": f'["{stop}"]'} if stop < len(lines) else {}
    return document | {"line_items": lines[start:stop]} | more


def requested_lines(document: Json, params: Params, page_size: int | None) -> Json:
    offset = LINE_OFFSET.fullmatch(params.text("line_items_offset", 1000) or '["0"]')
    if offset is None:
        raise wrong_value("line_items_offset", "is not an offset that this site gave out")
    limit = params.integer("line_items_limit", 1, 300)
    if page_size is not None and limit is not None:
        page_size = min(page_size, limit)
    return page_lines(document, page_size, int(offset[1]))


def page_lines_within(result: Json, page_size: int | None) -> Json:
    """Cuts every invoice and credit note in a response or an event to its first page."""
    if page_size is None:
        return result
    paged = dict(result)
    for name in result.keys() & {"invoice", "credit_note"}:
        paged[name] = page_lines(result[name], page_size)
    if "credit_notes" in result:
        paged["credit_notes"] = [page_lines(note, page_size) for note in result["credit_notes"]]
    if "list" in result:
        paged["list"] = [page_lines_within(entry, page_size) for entry in result["list"]]
    return paged
