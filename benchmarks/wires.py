"""Clients that do next to nothing.

The usual ones cost as much as the server does. On a small machine they would be what is measured, and every
ratio would come out near 1.
"""

import asyncio
import re
import struct
from collections import deque
from typing import cast

OK = "ok"
LOST = "connection lost"

_DATA, _HEADERS, _RESET, _SETTINGS, _PING, _WINDOW_UPDATE = 0, 1, 3, 4, 6, 8
_END_STREAM, _ACK, _END_HEADERS = 1, 1, 4
_FIRST_WINDOW, _LARGEST_WINDOW = 2**16 - 1, 2**31 - 1
_FRAME = struct.Struct(">IBI")
_NO_HEADER_TABLE = struct.pack(">HI", 1, 0)
_GRPC_STATUS = re.compile(rb"grpc-status[\x01\x02](\d+)")
_CONTENT_LENGTH = re.compile(rb"(?i)content-length: (\d+)")


def _frame(kind: int, flags: int, stream: int, payload: bytes = b"") -> bytes:
    return _FRAME.pack(len(payload) << 8 | kind, flags, stream) + payload


def grpc_headers(method: str, token: str) -> bytes:
    headers = {
        ":method": "POST",
        ":scheme": "http",
        ":path": f"/paidup.v1.BillingService/{method}",
        ":authority": "localhost",
        "content-type": "application/grpc",
        "te": "trailers",
        "authorization": f"Bearer {token}",
    }
    return "".join(f"\0{len(name):c}{name}{len(text):c}{text}" for name, text in headers.items()).encode()


class _Wire(asyncio.Protocol):
    def __init__(self) -> None:
        self._received = b""
        self._answers: dict[int, asyncio.Future[str]] = {}
        self._loop = asyncio.get_running_loop()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)

    def connection_lost(self, error: Exception | None) -> None:
        for number in list(self._answers):
            self._answer(number, LOST)

    def _await_answer(self, number: int) -> asyncio.Future[str]:
        answer = self._answers[number] = self._loop.create_future()
        return answer

    def _answer(self, number: int, outcome: str) -> None:
        answer = self._answers.pop(number, None)
        if answer and not answer.done():
            answer.set_result(outcome)


class GrpcWire(_Wire):
    """Unary calls over HTTP/2. Header compression is off, so that a status can be read as it stands."""

    # If set, `replies` has each answer's message, by its stream.
    keeps_replies = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self.stream, self._window = -1, _FIRST_WINDOW
        self.replies: dict[int, bytes] = {}
        self._unsent: deque[tuple[int, bytes]] = deque()
        self.transport.write(
            b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n"
            + _frame(_SETTINGS, 0, 0, _NO_HEADER_TABLE)
            + _frame(_WINDOW_UPDATE, 0, 0, (_LARGEST_WINDOW - _FIRST_WINDOW).to_bytes(4))
        )

    def send(self, request: tuple[bytes, bytes]) -> asyncio.Future[str]:
        headers, message = request
        self.stream += 2
        body = len(message).to_bytes(5) + message
        opening = _frame(_HEADERS, _END_HEADERS, self.stream, headers)
        self._unsent.append((len(body), opening + _frame(_DATA, _END_STREAM, self.stream, body)))
        self._send_what_fits()
        return self._await_answer(self.stream)

    def _send_what_fits(self) -> None:
        while self._unsent and self._unsent[0][0] <= self._window:
            size, frames = self._unsent.popleft()
            self._window -= size
            self.transport.write(frames)

    def data_received(self, data: bytes) -> None:
        data, start = self._received + data, 0
        while start + _FRAME.size <= len(data):
            length_and_kind, flags, stream = _FRAME.unpack_from(data, start)
            end = start + _FRAME.size + (length_and_kind >> 8)
            if end > len(data):
                break
            self._hear(length_and_kind & 0xFF, flags, stream, data[start + _FRAME.size : end])
            start = end
        self._received = data[start:]

    def _hear(self, kind: int, flags: int, stream: int, payload: bytes) -> None:
        if kind == _HEADERS and flags & _END_STREAM:
            status = found[1].decode() if (found := _GRPC_STATUS.search(payload)) else "unreadable"
            self._answer(stream, OK if status == "0" else f"gRPC status {status}")
        elif kind == _DATA and self.keeps_replies:
            self.replies[stream] = payload[5:]
        elif kind == _RESET:
            self._answer(stream, f"HTTP/2 reset {int.from_bytes(payload)}")
        elif kind == _WINDOW_UPDATE and stream == 0:
            self._window += int.from_bytes(payload)
            self._send_what_fits()
        elif kind in (_SETTINGS, _PING) and not flags & _ACK:
            self.transport.write(_frame(kind, _ACK, 0, payload if kind == _PING else b""))


class HttpWire(_Wire):
    """One HTTP/1.1 request at a time, on a connection that stays open."""

    def send(self, request: bytes) -> asyncio.Future[str]:
        self.transport.write(request)
        return self._await_answer(0)

    def data_received(self, data: bytes) -> None:
        self._received += data
        head, _, body = self._received.partition(b"\r\n\r\n")
        if _ and (length := _CONTENT_LENGTH.search(head)) and len(body) >= int(length[1]):
            self._received, status = b"", head.split()[1].decode()
            self._answer(0, OK if status == "200" else f"HTTP {status}")
