"""Field types and decoding that both providers' records share."""

import hashlib
import re
from dataclasses import dataclass
from datetime import datetime
from functools import cache
from typing import Annotated, Any, Generic, TypeVar

import msgspec

from paidup.infra.limits import ID_PATTERN, MAX_ID_LENGTH
from paidup.providers.errors import Unreadable

MAX_AMOUNT = 10**17

# Bounded, so that whatever is read can also be stored.
Id = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH, pattern=ID_PATTERN)]
Word = Annotated[str, msgspec.Meta(max_length=MAX_ID_LENGTH, pattern=r"\A[^\x00]*\Z")]
Amount = Annotated[int, msgspec.Meta(ge=-MAX_AMOUNT, le=MAX_AMOUNT)]
UnixTime = Annotated[int, msgspec.Meta(ge=0, le=10**11)]

T = TypeVar("T")


@dataclass(frozen=True)
class Page(Generic[T]):
    rows: list[T]
    is_last: bool
    # By the provider's own clock, which is the one that its filters use.
    served_at: datetime


def name_of(payload: bytes | msgspec.Raw) -> str:
    """Name an unreadable payload by the first id in it, or else by its digest."""
    found = re.search(rb'"id"\s*:\s*"([ !#-\[\]-~]{1,255})"', bytes(payload))
    return found[1].decode() if found else f"sha256:{hashlib.sha256(bytes(payload)).hexdigest()}"


@cache
def _decoder_of(kind: Any) -> msgspec.json.Decoder[Any]:
    return msgspec.json.Decoder(kind, strict=False)


def decode(payload: bytes | msgspec.Raw, kind: type[T], what: str) -> T:
    try:
        return _decoder_of(kind).decode(payload)  # type: ignore[no-any-return, arg-type]
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise Unreadable(f"{what} cannot be read: {error}") from None
    except RecursionError:
        raise Unreadable(f"{what} is nested too deeply") from None
