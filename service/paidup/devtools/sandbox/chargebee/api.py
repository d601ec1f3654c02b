"""Chargebee's request pipeline: authentication, the rate limit and idempotency."""

import base64
from dataclasses import replace
from email.utils import formatdate
from urllib.parse import parse_qsl

from paidup.devtools.sandbox.chargebee.errors import ChargebeeError
from paidup.devtools.sandbox.chargebee.idempotency import KEY_HEADER, IdempotencyKeys
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.routes import dispatch
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.gateway import Interruption
from paidup.devtools.sandbox.rate_limit import RateLimit
from paidup.devtools.sandbox.wire import Call, Reply, json_reply

FORM_TYPE = "application/x-www-form-urlencoded"


class ChargebeeApi:
    name = "chargebee"
    prefix = "/chargebee/api/v2"

    def __init__(self, site: Site, api_key: str) -> None:
        self._site = site
        self._api_key = api_key.encode()
        self._rate_limit = RateLimit()
        self.idempotency_keys = IdempotencyKeys(site.clock, site.switches)

    def error_reply(self, status: int) -> Reply:
        return ChargebeeError(status).reply()

    async def serve(self, call: Call, interruption: Interruption) -> Reply:
        if not self._is_authenticated(call):
            return self.error_reply(401)
        per_minute = self._site.switches.chargebee_requests_per_minute
        if wait_seconds := self._rate_limit.seconds_to_wait(self._site.clock.now(), per_minute):
            return self._too_many_requests(wait_seconds)
        if call.method != "POST" or not call.headers.get(KEY_HEADER):
            return await interruption() or self._execute(call)
        try:
            return await self.idempotency_keys.run_once(call, interruption, lambda: self._execute(call))
        except ChargebeeError as error:
            return error.reply()

    def _execute(self, call: Call) -> Reply:
        values = dict(call.query)
        if host := call.headers.get("host"):
            self._site.url = f"http://{host}"  # The address that it listens on may not be the caller's.
        try:
            if call.body and not call.headers.get("content-type", "").startswith(FORM_TYPE):
                raise ChargebeeError(400, f"The body must be {FORM_TYPE}.")
            values.update(parse_qsl(call.body.decode(errors="replace"), keep_blank_values=True))
            return json_reply(200, dispatch(self._site, call.method, call.raw_path, Params(values)))
        except ChargebeeError as error:
            return error.reply()

    def _is_authenticated(self, call: Call) -> bool:
        scheme, _, credentials = call.headers.get("authorization", "").partition(" ")
        try:
            user = base64.b64decode(credentials).partition(b":")[0]
        except ValueError:
            return False
        return scheme.lower() == "basic" and user == self._api_key

    def _too_many_requests(self, wait_seconds: int) -> Reply:
        headers = {
            "seconds": {"Retry-After": str(wait_seconds)},
            "date": {"Retry-After": formatdate(self._site.clock.now() + wait_seconds + 1, usegmt=True)},
            "absent": {},
        }
        return replace(self.error_reply(429), headers=headers[self._site.switches.retry_after_format])
