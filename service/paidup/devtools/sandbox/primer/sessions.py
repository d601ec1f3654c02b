"""Client sessions: what a merchant hands to Primer's checkout."""

import secrets

import msgspec

from paidup.devtools.sandbox.clock import DAY_SECONDS, Clock
from paidup.devtools.sandbox.primer.errors import PrimerError, invalid_request
from paidup.devtools.sandbox.primer.requests import ClientSession, SessionUpdate, read_body
from paidup.devtools.sandbox.primer.times import timestamp
from paidup.devtools.sandbox.switches import Switches
from paidup.devtools.sandbox.wire import Json, without_none

LIFETIME_MICROSECONDS = DAY_SECONDS * 1_000_000


class Sessions:
    def __init__(self, clock: Clock, switches: Switches) -> None:
        self._switches = switches
        self._clock = clock
        self._sessions: dict[str, tuple[int, ClientSession]] = {}  # By token, with the time of expiry.

    def create(self, session: ClientSession) -> Json:
        if session.payment_method and session.payment_method.vault_on_success and not session.customer_id:
            raise invalid_request("customerId", "is needed to vault a payment method")
        token, expires_at = secrets.token_urlsafe(48), self._clock.microseconds() + LIFETIME_MICROSECONDS
        self._sessions[token] = (expires_at, session)
        return self.view(token) | {"clientToken": token, "clientTokenExpirationDate": timestamp(expires_at)}

    def update(self, body: bytes) -> Json:
        """Only the fields that are given change, at any depth. A null clears one, and a list is replaced."""
        token = read_body(body, SessionUpdate).client_token
        expires_at, session = self._live(token)
        if self._switches.session_updates == "apply":
            fields = _merged(msgspec.to_builtins(session), msgspec.json.decode(body) | {"clientToken": None})
            self._sessions[token] = (expires_at, read_body(msgspec.json.encode(fields), ClientSession))
        return self.view(token)

    def view(self, token: str) -> Json:
        fields: Json = msgspec.to_builtins(self._live(token)[1].priced())
        return fields

    def payable(self, token: str) -> ClientSession:
        session = self._live(token)[1].priced()
        if None in (session.order_id, session.amount, session.currency_code):
            raise _refusal("A client session needs orderId, amount and currencyCode to be paid.")
        return session

    def _live(self, token: str) -> tuple[int, ClientSession]:
        if token not in self._sessions:
            raise _refusal("The client token is unknown.")
        if self._clock.microseconds() >= self._sessions[token][0]:
            raise _refusal("The client token has expired.")
        return self._sessions[token]


def _merged(fields: Json, changes: Json) -> Json:
    merged = dict(fields)
    for name, value in changes.items():
        merged[name] = _merged(fields.get(name, {}), value) if isinstance(value, dict) else value
    return without_none(merged)


def _refusal(description: str) -> PrimerError:
    return PrimerError(400, "ClientSessionValidationError", description)
