"""Receives Primer's webhooks: verifies each, stores it, and only then acknowledges it."""

import asyncio
import hmac
from collections.abc import Sequence

import structlog
from aiohttp import web
from opentelemetry.trace import SpanKind

from paidup.api.pacing import CALLS_PER_TURN, REFUSALS_PER_TURN, Pace
from paidup.context import Context
from paidup.infra.database import DatabaseUnavailable, Deadlocked
from paidup.infra.errors import describe
from paidup.infra.telemetry import WebhookOutcome
from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ANSWER_CANARY, Queue
from paidup.payments.intake import Intake
from paidup.providers.primer import webhooks

log = structlog.get_logger()

PATH = "/webhooks/primer/payments"
CANARY_HEADER = "Paidup-Canary"
# Primer itself gives up on a delivery after ten seconds.
_BODY_SECONDS = 10
# A refusal costs nearly as much CPU as storing, so a lower limit would only waste a busy replica's time.
MAX_AWAITING_COMMIT = 5000
_TOO_LARGE = f"the body is over {webhooks.MAX_BODY_BYTES} bytes"


class Webhooks:
    def __init__(self, ctx: Context, secrets: Sequence[str], canary_alias: str) -> None:
        self._ctx = ctx
        self._canary_alias = canary_alias.encode()
        self._intake = Intake(ctx.database, ctx.clock)
        self._secrets = [secret.encode() for secret in secrets]
        self._awaiting_commit = 0
        self._calls, self._refusals = Pace(CALLS_PER_TURN), Pace(REFUSALS_PER_TURN)

    def route(self) -> web.RouteDef:
        return web.post(PATH, self._receive)

    async def _receive(self, request: web.Request) -> web.Response:
        alias = request.headers.get(CANARY_HEADER)
        is_canary = alias is not None and hmac.compare_digest(
            alias.encode(errors="replace"), self._canary_alias
        )
        outcome, response = await self._take(request, is_canary=is_canary)
        if not is_canary:  # Or it would look as if Primer's were arriving.
            self._ctx.telemetry.webhook(outcome)
        if response.status != 200:
            await self._refusals.wait()
        return response

    async def _take(self, request: web.Request, *, is_canary: bool) -> tuple[WebhookOutcome, web.Response]:
        if (request.content_length or 0) > webhooks.MAX_BODY_BYTES:
            return _refusal(WebhookOutcome.TOO_LARGE, 413, _TOO_LARGE)
        signatures = [value for name in webhooks.SIGNATURE_HEADERS if (value := request.headers.get(name))]
        try:
            body = await _read_body(request)
            # Checked before the signature, which costs more. Only authentic webhooks count towards it.
            if self._awaiting_commit >= MAX_AWAITING_COMMIT:
                outcome, response = _refusal(
                    WebhookOutcome.NOT_STORED, 429, "too many are waiting; send it again"
                )
                response.headers["Retry-After"] = "1"
                return outcome, response
            event = webhooks.read(body, signatures, self._secrets, self._ctx.clock.now())
            if event is not None:
                await (self._store_canary(event) if is_canary else self._store(event))
        except web.HTTPRequestEntityTooLarge:
            return _refusal(WebhookOutcome.TOO_LARGE, 413, _TOO_LARGE)
        except (TimeoutError, ConnectionError):
            return _refusal(WebhookOutcome.INCOMPLETE, 408, "the body did not arrive")
        except webhooks.NotAuthentic as error:
            log.warning(
                "webhook_rejected", cause=error.cause, detail=str(error), off_by_seconds=error.off_by_seconds
            )
            return _refusal(WebhookOutcome(error.cause), 401, "the webhook could not be authenticated")
        except webhooks.Malformed as error:
            log.warning("webhook_rejected", cause="malformed", detail=str(error))
            return _refusal(WebhookOutcome.MALFORMED, 400, str(error))
        except (DatabaseUnavailable, Deadlocked) as error:
            log.warning("webhook_not_stored", cause=describe(error))
            return _refusal(WebhookOutcome.NOT_STORED, 503, "the database is not answering; send it again")
        outcome = WebhookOutcome.PING if event is None else WebhookOutcome.STORED
        return outcome, web.Response(body=b'{"status":"ok"}', content_type="application/json")

    async def _store(self, event: webhooks.WebhookEvent) -> None:
        with self._ctx.telemetry.span(f"POST {PATH}", SpanKind.SERVER) as span:
            span.set_attributes(
                {"paidup.event_type": event.type, "paidup.payment_id": event.payment_id or ""}
            )
            self._awaiting_commit += 1
            try:
                await self._calls.wait()
                await self._intake.store(event)
            finally:
                self._awaiting_commit -= 1
            log.info(
                "webhook_stored", event_type=event.type, payment_id=event.payment_id, user_id=event.user_id
            )
        self._ctx.workers.wake(Queue.PAYMENTS)

    async def _store_canary(self, event: webhooks.WebhookEvent) -> None:
        """Its job is its own, as a payment's would ask Primer."""
        await jobs.enqueue(self._ctx.database, ANSWER_CANARY, [event.payment_id or ""], self._ctx.clock.now())
        self._ctx.workers.wake(ANSWER_CANARY.queue)


def _refusal(outcome: WebhookOutcome, status: int, message: str) -> tuple[WebhookOutcome, web.Response]:
    return outcome, web.json_response({"error": message}, status=status)


async def _read_body(request: web.Request) -> bytes:
    if request.content.is_eof():  # The body came with the headers, as most do, so no timer is needed.
        return await request.read()
    async with asyncio.timeout(_BODY_SECONDS):
        return await request.read()
