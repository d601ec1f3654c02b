"""Injected faults that wait for a matching request, and the requests that they hold up."""

import asyncio
import contextlib
from typing import Annotated, Literal

import msgspec
from msgspec import Meta

ProviderName = Literal["chargebee", "primer"]
FaultKind = Literal[
    "latency", "error", "lost_reply", "error_after_commit", "lost_request", "hold", "hold_reply", "garbage"
]

MAX_FAULTS = 1000


class Fault(msgspec.Struct, forbid_unknown_fields=True):
    provider: ProviderName
    kind: FaultKind
    path: str | None = None
    method: Literal["GET", "POST", "PATCH", "DELETE"] | None = None
    times: Annotated[int, Meta(ge=1)] | None = 1
    status: Annotated[int, Meta(ge=400, le=599)] = 500
    seconds: Annotated[float, Meta(ge=0, le=600)] = 0
    retry_after: Annotated[float, Meta(ge=0)] | Annotated[str, Meta(pattern=r"\A[ -~]*\Z")] | None = None
    body: str | None = None

    def matches(self, provider: str, method: str, path: str) -> bool:
        return self.provider == provider and self.method in (None, method) and (self.path or "") in path


class Faults:
    def __init__(self) -> None:
        self.waiting: list[Fault] = []
        self._released = asyncio.Event()
        self._closed = asyncio.Event()

    def take(self, provider: str, method: str, path: str) -> Fault | None:
        """Returns the oldest matching fault, and counts one use of it."""
        for index, fault in enumerate(self.waiting):
            if fault.matches(provider, method, path):
                if fault.times == 1:
                    del self.waiting[index]
                elif fault.times is not None:
                    fault.times -= 1
                return fault
        return None

    @property
    def next_release(self) -> asyncio.Event:
        return self._released

    async def sleep(self, seconds: float) -> None:
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(self._closed.wait(), seconds)

    def release_holds(self) -> None:
        self._released.set()
        self._released = asyncio.Event()

    def clear(self) -> None:
        self.waiting.clear()
        self.release_holds()

    def close(self) -> None:
        self.clear()
        self._closed.set()
