"""Primer's payment endpoints."""

from dataclasses import replace

from paidup.devtools.sandbox.clock import Clock
from paidup.devtools.sandbox.gateway import Interruption
from paidup.devtools.sandbox.primer import views
from paidup.devtools.sandbox.primer.errors import PrimerError, invalid_request
from paidup.devtools.sandbox.primer.notifications import API_VERSION, Notifications
from paidup.devtools.sandbox.primer.outcomes import PlannedOutcomes
from paidup.devtools.sandbox.primer.payments import CANCELLABLE, Payments
from paidup.devtools.sandbox.primer.requests import (
    Cancel,
    Capture,
    Charge,
    ClientSession,
    Operation,
    Refund,
    VaultRequest,
    payment_fields,
    read_body,
)
from paidup.devtools.sandbox.primer.search import search
from paidup.devtools.sandbox.primer.sessions import Sessions
from paidup.devtools.sandbox.primer.vault import Vault, card_of, invalid_token
from paidup.devtools.sandbox.rate_limit import RateLimit
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Call, Json, Reply, json_reply, path_segments

REUSED_KEY_ERRORS = {409: "IdempotencyKeyAlreadyExists", 400: "TransactionRequestIdempotencyKeyAlreadyExists"}
OPERATIONS: dict[str, type[Operation]] = {"capture": Capture, "cancel": Cancel, "refund": Refund}


class PrimerApi:
    name = "primer"
    prefix = "/primer"

    def __init__(
        self,
        clock: Clock,
        switches: Switches,
        payments: Payments,
        vault: Vault,
        notifications: Notifications,
        api_key: str,
    ) -> None:
        self._clock = clock
        self._switches = switches
        self._payments = payments
        self._vault = vault
        self.sessions = Sessions(clock, switches)
        self.outcomes = PlannedOutcomes()
        self._notifications = notifications
        self._api_key = api_key
        self._rate_limit = RateLimit()
        self._used_keys: dict[str, tuple[float, str]] = {}  # When each was used, and on which payment.

    def error_reply(self, status: int) -> Reply:
        return PrimerError(status).reply()

    def forget_idempotency_keys(self) -> None:
        self._used_keys.clear()

    def catch_up(self) -> None:
        for payment in self._payments.settle_due_debits():
            self._notifications.send("PAYMENT.STATUS", payment)

    async def serve(self, call: Call, interruption: Interruption) -> Reply:
        if call.headers.get("x-api-key") != self._api_key:
            return self.error_reply(401)
        per_minute = self._switches.primer_requests_per_minute
        if wait_seconds := self._rate_limit.seconds_to_wait(self._clock.now(), per_minute):
            return replace(self.error_reply(429), headers={"Retry-After": str(wait_seconds)})
        try:
            return await interruption() or json_reply(200, self._route(call))
        except PrimerError as error:
            return error.reply()

    def _route(self, call: Call) -> Json:
        # Primer would answer in its oldest version's shapes. Refusing shows the mistake sooner.
        if call.headers.get("x-api-version") != API_VERSION:
            raise PrimerError(
                400, "UnsupportedApiVersion", f"The sandbox needs X-Api-Version: {API_VERSION}."
            )
        self.catch_up()
        match call.method, path_segments(call.raw_path):
            case "GET", ["payments"]:
                return search(self._payments, self._switches, call.query)
            case "GET", ["payments", payment_id]:
                with_events = ("expand", "transactions.events") in call.query
                return views.detail(self._payments.get(payment_id), self._switches, with_events)
            case _, ["payment-instruments", *rest]:
                return self._route_to_vault(call, rest)
            case "GET", ["client-session"]:
                return self.sessions.view(dict(call.query).get("clientToken", ""))
            case "POST", ["client-session"]:
                return self.sessions.create(read_body(call.body, ClientSession))
            case "PATCH", ["client-session"]:
                return self.sessions.update(call.body)
            case "POST", ["payments"]:
                return self._charge(call)
            case "POST", ["payments", payment_id, action] if action in OPERATIONS:
                return self._operate(call, payment_id, OPERATIONS[action])
        raise _not_served(call)

    def _route_to_vault(self, call: Call, segments: list[str]) -> Json:
        match call.method, segments:
            case "GET", []:
                if not (customer_id := dict(call.query).get("customer_id")):
                    raise invalid_request("customer_id", "is required")
                return {"data": self._vault.instruments(customer_id)}
            case "POST", [token, "vault"]:
                return self._vault.vault(token, read_body(call.body, VaultRequest).customer_id)
            case "POST", [token, "default"]:
                return self._vault.make_default(token)
            case "DELETE", [token]:
                return self._vault.delete(token)
        raise _not_served(call)

    def _charge(self, call: Call) -> Json:
        charge = read_body(call.body, Charge)
        key, token = call.headers.get("x-idempotency-key"), charge.payment_method_token
        if self._switches.primer_checks_first == "token":
            self._vault.get(token)
        self._refuse_used_key(key, self._switches.primer_repeated_key_status)
        instrument = self._vault.get(token)
        if instrument["customerId"] != charge.customer_id:
            raise invalid_token("belongs to another customer")
        fields = payment_fields(
            charge, card_of(instrument) | {"paymentMethodToken": token, "isVaulted": True}
        )
        if certain := self._payments.certain_decline(fields):
            payment, webhook = self._payments.create(fields, certain[0], decline=certain[1]), True
        else:
            outcome = self.outcomes.take(charge.customer_id, token)
            payment = self._payments.create(
                fields, outcome.status, None, outcome.decline, outcome.required_action
            )
            webhook = outcome.webhook
        if webhook:
            self._notifications.send("PAYMENT.STATUS", payment)
        return self._finish(key, charge, payment)

    def _operate(self, call: Call, payment_id: str, shape: type[Operation]) -> Json:
        operation = read_body(call.body, shape)
        payment = self._payments.get(payment_id)
        key = call.headers.get("x-idempotency-key")
        self._refuse_used_key(key)
        if isinstance(operation, Refund):
            status = self._switches.refund_status
            payment = self._payments.refund(
                payment, operation.amount, status, operation.order_id, operation.reason
            )
            self._notifications.refund_changed(payment, status)
        elif isinstance(operation, Capture):
            payment = self._payments.capture(payment, operation.amount, operation.final)
            self._notifications.send("PAYMENT.STATUS", payment)
        else:
            payment = self._cancel(payment)
        return self._finish(key, operation, payment)

    def _cancel(self, payment: Json) -> Json:
        result = self._switches.cancel_result if payment["status"] in CANCELLABLE else None
        if result == "unchanged":
            return payment
        if result == "refused":
            self._notifications.send("PAYMENT.CANCELLATION.FAILED", payment)
            raise PrimerError(400, description="The processor did not cancel the payment.")
        if result == "settles_first":
            payment = self._payments.set_status(payment, "SETTLED")
            self._notifications.send("PAYMENT.STATUS", payment)
        payment = self._payments.cancel(payment)
        self._notifications.send("PAYMENT.STATUS", payment)
        return payment

    def _finish(self, key: str | None, operation: Operation, payment: Json) -> Json:
        if key:
            self._used_keys[key] = (self._clock.now(), payment["id"])
        return views.detail(payment, self._switches, bool(operation.expand))

    def _refuse_used_key(self, key: str | None, status: int | None = None) -> None:
        """Unlike Chargebee, Primer answers a repeat with an error, never with the first response."""
        if key is None or key not in self._used_keys:
            return
        used_at, payment_id = self._used_keys[key]
        lifetime = self._switches.primer_key_lifetime_seconds
        if lifetime is None or self._clock.now() < used_at + lifetime:
            status = status or self._switches.primer_reused_key_status
            first = {"paymentId": payment_id, "paymentStatus": self._payments.get(payment_id)["status"]}
            details = first if self._switches.primer_repeated_key_names_payment else {}
            raise PrimerError(
                status, REUSED_KEY_ERRORS[status], "The idempotency key has been used.", **details
            )


def _not_served(call: Call) -> PrimerError:
    return PrimerError(404, description=f"The sandbox does not serve {call.method} {call.raw_path}.")
