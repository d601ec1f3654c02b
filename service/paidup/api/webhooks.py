"""Receives Primer's webhooks: verifies each, stores it, and only then acknowledges it."""

import asyncio
from collections.abc import Sequence

import structlog
from aiohttp import web
from opentelemetry.trace import SpanKind

from paidup.context import Context
from paidup.infra.database import DatabaseUnavailable
from paidup.infra.errors import describe
from paidup.infra.telemetry import WebhookOutcome
from paidup.jobs.kinds import Queue
from paidup.payments.intake import Intake
from paidup.providers.primer import webhooks

log = structlog.get_logger()

PATH = "/webhooks/primer/payments"
# Primer itself gives up on a delivery after ten seconds.
_BODY_SECONDS = 10
MAX_AWAITING_COMMIT = 500
_TOO_LARGE = f"the body is over {webhooks.MAX_BODY_BYTES} bytes"


class Webhooks:
    def __init__(self, ctx: Context, secrets: Sequence[str]) -> None:
        self._ctx = ctx
        self._intake = Intake(ctx.database, ctx.clock)
        self._secrets = [secret.encode() for secret in secrets]
        self._awaiting_commit = 0

    def route(self) -> web.RouteDef:
        return web.post(PATH, self._receive)

    async def _receive(self, request: web.Request) -> web.Response:
        if (request.content_length or 0) > webhooks.MAX_BODY_BYTES:
            return self._refuse(WebhookOutcome.TOO_LARGE, 413, _TOO_LARGE)
        signatures = [value for name in webhooks.SIGNATURE_HEADERS if (value := request.headers.get(name))]
        try:
            body = await _read_body(request)
            # Checked before the signature, which costs more. Only authentic webhooks count towards it.
            if self._awaiting_commit >= MAX_AWAITING_COMMIT:
                return self._refuse(WebhookOutcome.NOT_STORED, 503, "too many are waiting; send it again")
            event = webhooks.read(body, signatures, self._secrets, self._ctx.clock.now())
            if event is not None:
                await self._store(event)
        except web.HTTPRequestEntityTooLarge:
            return self._refuse(WebhookOutcome.TOO_LARGE, 413, _TOO_LARGE)
        except (TimeoutError, ConnectionError):
            return self._refuse(WebhookOutcome.INCOMPLETE, 408, "the body did not arrive")
        except webhooks.NotAuthentic as error:
            log.warning(
                "webhook_rejected", cause=error.cause, detail=str(error), off_by_seconds=error.off_by_seconds
            )
            return self._refuse(WebhookOutcome(error.cause), 401, "the webhook could not be authenticated")
        except webhooks.Malformed as error:
            log.warning("webhook_rejected", cause="malformed", detail=str(error))
            return self._refuse(WebhookOutcome.MALFORMED, 400, str(error))
        except DatabaseUnavailable as error:
            log.warning("webhook_not_stored", cause=describe(error))
            return self._refuse(
                WebhookOutcome.NOT_STORED, 503, "the database is not answering; send it again"
            )
        self._ctx.telemetry.webhook(WebhookOutcome.PING if event is None else WebhookOutcome.STORED)
        return web.Response(body=b'{"status":"ok"}', content_type="application/json")

    async def _store(self, event: webhooks.WebhookEvent) -> None:
        with self._ctx.telemetry.span(f"POST {PATH}", SpanKind.SERVER) as span:
            span.set_attributes(
                {"paidup.event_type": event.type, "paidup.payment_id": event.payment_id or ""}
            )
            self._awaiting_commit += 1
            try:
                await self._intake.store(event)
            finally:
                self._awaiting_commit -= 1
            log.info(
                "webhook_stored", event_type=event.type, payment_id=event.payment_id, user_id=event.user_id
            )
        self._ctx.workers.wake(Queue.PAYMENTS)

    def _refuse(self, outcome: WebhookOutcome, status: int, message: str) -> web.Response:
        self._ctx.telemetry.webhook(outcome)
        return web.json_response({"error": message}, status=status)


async def _read_body(request: web.Request) -> bytes:
    if request.content.is_eof():  # The body came with the headers, as most do, so no timer is needed.
        return await request.read()
    async with asyncio.timeout(_BODY_SECONDS):
        return await request.read()
