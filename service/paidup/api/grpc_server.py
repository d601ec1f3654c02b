"""Serves the RPCs over gRPC, with the standard health and reflection services."""

import asyncio
from pathlib import Path
from typing import Any

import grpc
from cryptography.hazmat.primitives.asymmetric import ec, rsa
from cryptography.hazmat.primitives.serialization import load_pem_private_key
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from paidup.api import errors, rpcs
from paidup.api.auth import Authenticator
from paidup.api.health import Readiness
from paidup.api.rpcs import SERVICE
from paidup.api.service import Service
from paidup.infra.errors import PaidupError

MAX_REQUEST_BYTES = 2**20
MAX_CALLS_AT_ONCE = 2000
_HEALTH_EVERY_SECONDS = 1

_Context = grpc.aio.ServicerContext[bytes, bytes]


class GrpcServer:
    def __init__(
        self, service: Service, auth: Authenticator, readiness: Readiness, *, shares_port: bool
    ) -> None:
        self._readiness = readiness
        self._in_flight = 0
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(
            options=[
                # Only among workers, or it would hide a second replica that was started by mistake.
                ("grpc.so_reuseport", int(shares_port)),
                ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
                # Makes clients reconnect now and then, so that they find new replicas.
                ("grpc.max_connection_age_ms", 300_000),
                # Idle clients may ping as often as gRPC's own clients can.
                ("grpc.keepalive_permit_without_calls", 1),
                ("grpc.http2.min_ping_interval_without_data_ms", 5000),
                # When CPU is the limit, calls queue inside gRPC, where they do not yet count as concurrent.
                # gRPC rejects the excess far more cheaply than Python could.
                ("grpc.server.max_pending_requests", MAX_CALLS_AT_ONCE),
                ("grpc.server.max_pending_requests_hard_limit", MAX_CALLS_AT_ONCE),
            ],
            # For health and reflection streams. Our own limit comes first, as its refusal has a retry hint.
            maximum_concurrent_rpcs=2 * MAX_CALLS_AT_ONCE,
        )
        handlers = {method: self._handler(method, service, auth) for method in rpcs.REQUEST_TYPES}
        self._server.add_generic_rpc_handlers([grpc.method_handlers_generic_handler(SERVICE, handlers)])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        reflection.enable_server_reflection(
            [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME], self._server
        )

    def _handler(
        self, method: str, service: Service, auth: Authenticator
    ) -> "grpc.RpcMethodHandler[bytes, bytes]":
        request_type = rpcs.REQUEST_TYPES[method]

        async def serve(body: bytes, context: _Context) -> bytes:
            self._in_flight += 1
            try:
                if self._in_flight > MAX_CALLS_AT_ONCE:
                    raise errors.Overloaded
                caller = await rpcs.caller_of(auth, method, _authorization(context))
                rpc = rpcs.permitted(method, caller)
                response = await rpc.run(
                    service, rpcs.read_binary(body, request_type), caller, context.time_remaining()
                )
                return response.SerializeToString()
            except Exception as error:
                refusal = errors.report(error)
            finally:
                self._in_flight -= 1
            await context.abort(refusal.code, refusal.message, tuple(refusal.metadata.items()))

        return grpc.unary_unary_rpc_method_handler(serve)

    async def start(self, host: str | None, port: int, tls: grpc.ServerCredentials | None) -> None:
        host = host or "::"
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        try:
            if tls is None:
                self._server.add_insecure_port(address)
            else:
                self._server.add_secure_port(address, tls)
        except RuntimeError:
            raise PaidupError(f"Cannot listen for gRPC on {address}. Is the port taken?") from None
        await self._publish_health()
        await self._server.start()

    async def keep_health_current(self) -> None:
        while True:
            await asyncio.sleep(_HEALTH_EVERY_SECONDS)
            await self._publish_health()

    async def _publish_health(self) -> None:
        statuses = health_pb2.HealthCheckResponse
        status = statuses.NOT_SERVING if await self._readiness.problem() else statuses.SERVING
        for service in ("", SERVICE):
            await self._health.set(service, status)

    async def stop(self, grace_seconds: float) -> None:
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)


def tls_credentials(cert_file: Path, key_file: Path) -> grpc.ServerCredentials:
    pem = key_file.read_bytes()
    key = load_pem_private_key(pem, password=None)
    curve = key.curve if isinstance(key, ec.EllipticCurvePrivateKey) else None
    # gRPC would listen with other keys too, and then fail its own clients' handshakes.
    if not isinstance(key, rsa.RSAPrivateKey) and not isinstance(curve, ec.SECP256R1 | ec.SECP384R1):
        raise PaidupError("PAIDUP_GRPC_TLS_KEY_FILE must name an RSA, P-256 or P-384 key.")
    return grpc.ssl_server_credentials([(pem, cert_file.read_bytes())])


def _authorization(context: _Context) -> str:
    metadata: Any = context.invocation_metadata() or ()
    for key, value in metadata:
        if key == "authorization":
            return str(value)
    return ""
