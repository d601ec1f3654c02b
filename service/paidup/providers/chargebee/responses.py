"""Turns Chargebee's JSON into records."""

from difflib import get_close_matches
from typing import Any, TypeVar

import msgspec
from msgspec import Raw
from msgspec.structs import replace

from paidup.infra.limits import is_checkout_id
from paidup.providers import currencies
from paidup.providers.chargebee.records import (
    WAIVER_NOTE,
    CatalogEntry,
    CreditNote,
    Customer,
    Document,
    Estimates,
    Event,
    Invoice,
    Item,
    ItemPrice,
    R,
    Record,
    Snapshots,
    Subscription,
    Transaction,
)
from paidup.providers.errors import Unreadable
from paidup.providers.wire import MAX_AMOUNT, Word, decode

METADATA_KEYS = (
    "credits",
    "credits_expire",
    "credits_interval",
    "for_sale",
    "trial_credits",
    "trial_needs_card",
)
T = TypeVar("T", bound=Record)
_Parts = dict[str, Raw]
_NULL = Raw(b"null")


class Listing(msgspec.Struct):
    list: list[Raw]
    next_offset: str | None = None


class _WrappedEvent(msgspec.Struct):
    event: Event


class _Error(msgspec.Struct):
    api_error_code: Word = ""
    param: Word = ""


def read_error(body: bytes) -> tuple[str, str]:
    try:
        error = decode(body, _Error, "Chargebee's error")
    except Unreadable:
        return "", ""
    return error.api_error_code, error.param


def read_resource(payload: bytes | Raw, kind: type[R]) -> R:
    resource = decode(payload, kind, f"Chargebee's {kind.NAME}")
    if isinstance(resource, CatalogEntry):
        resource = replace(resource, metadata=_our_metadata(resource.metadata))
    if isinstance(resource, Invoice) and not is_checkout_id(resource.po_number):
        resource = replace(resource, po_number=None)
    if isinstance(resource, CreditNote) and resource.customer_notes != WAIVER_NOTE:
        resource = replace(resource, customer_notes=None)
    if not isinstance(resource, Document | Transaction | ItemPrice):
        return resource
    # The schema calls these optional, but reading their absence as zero would misplace money.
    if isinstance(resource, Document) and resource.total is None and resource.status != "pending":
        raise Unreadable(f"Chargebee's {kind.NAME} {resource.id} has no total")
    if isinstance(resource, Invoice) and resource.is_payable and resource.amount_due is None:
        raise Unreadable(f"Chargebee's invoice {resource.id} has no amount_due")
    unit = currencies.chargebee_unit(resource.currency_code)
    return resource if unit == 1 else _in_minor_units(resource, unit)


def read_wrapped(payload: bytes | Raw, kind: type[R]) -> R:
    """Read a reply or a list's row, which holds the resource under its name."""
    return read_resource(_unwrap(payload, kind.NAME), kind)


def read_event(payload: bytes | Raw) -> Event:
    return decode(payload, _WrappedEvent, "Chargebee's event").event


def read_estimates(payload: bytes) -> Estimates:
    def converted(it: Any) -> Any:
        return it and _in_minor_units(it, currencies.chargebee_unit(it.currency_code))

    found = decode(_unwrap(payload, "estimate"), Estimates, "Chargebee's estimate")
    return replace(
        found,
        invoice_estimate=converted(found.invoice_estimate),
        next_invoice_estimate=converted(found.next_invoice_estimate),
        credit_note_estimates=tuple(map(converted, found.credit_note_estimates)),
    )


def read_snapshots(payload: bytes | Raw, event_type: str = "") -> Snapshots:
    """Read whatever we mirror out of a write's reply or an event's content."""
    content = decode(payload, _Parts, "Chargebee's content")
    return Snapshots(
        invoices=_all_of(Invoice, content, event_type),
        credit_notes=_all_of(CreditNote, content, event_type),
        subscriptions=_all_of(Subscription, content, event_type),
        item_prices=_all_of(ItemPrice, content, event_type),
        items=_all_of(Item, content, event_type),
        deleted_customers=_all_of(Customer, content, event_type) if event_type == "customer_deleted" else (),
    )


def read_transactions(payload: bytes | Raw) -> tuple[Transaction, ...]:
    return _all_of(Transaction, decode(payload, _Parts, "Chargebee's content"), "")


def _all_of(kind: type[R], content: _Parts, event_type: str) -> tuple[R, ...]:
    if kind.NAME not in content and kind.COLLECTION not in content:
        return ()
    found = [content[kind.NAME]] if kind.NAME in content else []
    if kind.COLLECTION in content:
        found += decode(content[kind.COLLECTION], list[Raw] | None, kind.COLLECTION) or []  # type: ignore[arg-type]
    resources = [read_resource(raw, kind) for raw in found if raw != _NULL]
    if event_type in (f"{kind.NAME}_deleted", "customer_deleted"):
        return tuple(resource.as_deleted() for resource in resources)
    return tuple(resources)


def _unwrap(payload: bytes | Raw, name: str) -> Raw:
    content = decode(payload, _Parts, f"Chargebee's {name}")
    if name not in content:
        raise Unreadable(f"Chargebee's answer holds no {name}")
    return content[name]


def key_meant_by(key: str) -> str | None:
    """Return the metadata key of ours that this one is, or nearly is."""
    return next(iter(get_close_matches(key.strip().lower()[:64], METADATA_KEYS, n=1, cutoff=0.8)), None)


def _our_metadata(metadata: Any) -> Any:
    if metadata is None:
        return None
    if not isinstance(metadata, dict):
        return "not a JSON object"
    ours = {key: value for key, value in metadata.items() if key.strip().lower() in METADATA_KEYS}
    # A near miss is kept without its value, for the doctor to name.
    ours |= {key: None for key in metadata if key not in ours and key.isprintable() and key_meant_by(key)}
    # Anything nested is malformed anyway, and is not worth storing.
    return {
        key: "a list or an object" if isinstance(value, list | dict) else value for key, value in ours.items()
    } or None


def _in_minor_units(record: T, unit: int) -> T:
    changes: dict[str, Any] = {}
    for name in record.__struct_fields__:
        value = getattr(record, name)
        if name in record.MONEY and value is not None:
            changes[name] = value * unit
            if abs(changes[name]) > MAX_AMOUNT:
                raise Unreadable(f"Chargebee's {name} of {value} is out of range")
        elif isinstance(value, tuple):
            changes[name] = tuple(_in_minor_units(part, unit) for part in value)
    return replace(record, **changes)
