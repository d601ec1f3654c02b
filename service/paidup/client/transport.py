"""Sends a request until it is answered or its time is up. Every attempt carries the same bytes."""

import copy
import ipaddress
import math
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Self, TypeVar

import grpc
from google.protobuf.message import Message
from tenacity import (
    AsyncRetrying,
    RetryCallState,
    Retrying,
    retry_if_exception,
    stop_before_delay,
    wait_random_exponential,
)

from paidup.client import errors
from paidup.client.errors import CallError

Response = TypeVar("Response", bound=Message)

_CHANNEL_OPTIONS = (
    # A name with several addresses spreads the calls, so a retry meets another replica.
    ("grpc.lb_policy_name", "round_robin"),
    # gRPC would wait for up to two minutes before it tried a server that is back.
    ("grpc.initial_reconnect_backoff_ms", 100),
    ("grpc.max_reconnect_backoff_ms", 2000),
    # Finds a connection that has gone silent, which would otherwise take every retry.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.ping_timeout_ms", 5000),
    ("grpc.keepalive_timeout_ms", 5000),
)
_TURNED_AWAY = (errors.LimitReached, errors.Unauthenticated, errors.Unimplemented)
_BACKOFF = wait_random_exponential(multiplier=0.05, max=2)


class Transport:
    def __init__(
        self,
        address: str,
        token: str,
        *,
        tls: bool | grpc.ChannelCredentials | None = None,
        timeout: float = 30,
        attempt_timeout: float = 10,
    ) -> None:
        """Connect to the gRPC port at `host:port`, on first use.

        TLS is on unless the host is loopback. `timeout` is each call's deadline in seconds, retries included.
        """
        if address.lower().startswith(("http://", "https://")) or not address.strip():
            raise ValueError(
                "address must be the host and port of paidup's gRPC server, such as paidup:50051"
            )
        if not re.fullmatch(r"[!-~]+", token):  # gRPC's own error would print the token.
            raise ValueError("token is empty, or holds a space, a line break or other than ASCII")
        self._timeout = _seconds("timeout", timeout)
        self._attempt_timeout = _seconds("attempt_timeout", attempt_timeout)
        self._metadata = (("authorization", f"Bearer {token}"),)
        if tls is True or (tls is None and not _is_loopback(address)):
            tls = grpc.ssl_channel_credentials()
        self._address, self._credentials = address, tls or None
        # In a list, so that the copies which `with_timeout` makes share the channel.
        self._channels: list[Any] = []

    def with_timeout(self, seconds: float) -> Self:
        """Return a client with another deadline, on the same connection."""
        other = copy.copy(self)
        other._timeout = _seconds("timeout", seconds)
        return other

    def _open(self, module: Any) -> Any:
        """Opened late, so that a client can be made before a fork, or before the event loop runs."""
        if not self._channels and self._credentials:
            self._channels.append(module.secure_channel(self._address, self._credentials, _CHANNEL_OPTIONS))
        elif not self._channels:
            self._channels.append(module.insecure_channel(self._address, _CHANNEL_OPTIONS))
        return self._channels[0]

    def _attempts(self, request: Message) -> "_Attempts":
        return _Attempts(request, self._metadata, self._timeout, self._attempt_timeout)


class _Attempts:
    """One call's request, deadline and doubts."""

    def __init__(self, request: Message, metadata: Any, timeout: float, attempt_timeout: float) -> None:
        self.path = f"/paidup.v1.BillingService/{request.DESCRIPTOR.name.removesuffix('Request')}"
        self.body = request.SerializeToString()
        self.policy: dict[str, Any] = {
            "retry": retry_if_exception(_may_pass),
            "wait": _pause,
            "stop": stop_before_delay(timeout),
            "reraise": True,
        }
        self._key = getattr(request, "reversal_key", "") or getattr(request, "idempotency_key", "")
        self._metadata = metadata
        self._deadline = time.monotonic() + timeout
        self._attempt_timeout = attempt_timeout
        self._is_in_doubt = False

    @contextmanager
    def next(self) -> Iterator[dict[str, Any]]:
        """Give gRPC's options for one attempt, and translate its failure."""
        seconds = min(self._attempt_timeout, self._deadline - time.monotonic())
        try:
            yield {"metadata": self._metadata, "timeout": seconds}
        except grpc.RpcError as error:
            raise self._error_of(error) from None

    def _error_of(self, error: Any) -> CallError:
        code, message = error.code(), error.details() or ""
        trailers = dict(tuple(error.trailing_metadata() or ()))
        reason, wait = trailers.get("paidup-reason", ""), trailers.get("retry-after", "")
        kind = errors.BY_REASON.get(reason) or errors.BY_CODE.get(code, errors.InternalError)
        # Without a reason, these are a broken connection or gRPC's own limit on concurrent calls.
        is_from_grpc = not reason and kind in (errors.InternalError, errors.LimitReached)
        if is_from_grpc and "larger than max" not in message:
            kind = errors.Unavailable
        # Such a refusal comes before the key is looked up, so it says nothing of an earlier attempt.
        if self._is_in_doubt and (kind in _TURNED_AWAY or reason == "read_only"):
            kind = errors.OutcomeUnknown
        self._is_in_doubt |= kind is errors.Unavailable
        return kind(message, code, reason, int(wait) if wait.isdecimal() else None, self._key)


class SyncTransport(Transport):
    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        while self._channels:
            self._channels.pop().close()

    def _send(self, request: Message, response_type: type[Response]) -> Response:
        attempts = self._attempts(request)
        method = self._open(grpc).unary_unary(attempts.path)

        def attempt() -> Response:
            with attempts.next() as options:
                return response_type.FromString(method(attempts.body, **options))

        return Retrying(**attempts.policy)(attempt)


class AsyncTransport(Transport):
    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def close(self) -> None:
        while self._channels:
            await self._channels.pop().close()

    async def _send(self, request: Message, response_type: type[Response]) -> Response:
        attempts = self._attempts(request)
        method = self._open(grpc.aio).unary_unary(attempts.path)

        async def attempt() -> Response:
            with attempts.next() as options:
                return response_type.FromString(await method(attempts.body, **options))

        return await AsyncRetrying(**attempts.policy)(attempt)


def _may_pass(error: BaseException) -> bool:
    return isinstance(error, errors.Unavailable) or getattr(error, "retry_after", None) is not None


def _pause(state: RetryCallState) -> float:
    error = state.outcome and state.outcome.exception()
    return (getattr(error, "retry_after", None) or 0) + _BACKOFF(state)


def _seconds(name: str, value: float) -> float:
    if not 0 < value < math.inf:
        raise ValueError(f"{name} must be a positive number of seconds")
    return value


def _is_loopback(address: str) -> bool:
    host = address.rpartition(":")[0].strip("[]")
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
