"""Signing in, and every request's checks of its session, role and CSRF token."""

import hashlib
import hmac
import re
import secrets
from collections.abc import Iterable
from datetime import timedelta
from urllib.parse import parse_qsl

import structlog
from aiohttp import web

from paidup.console.render import ROOT, url
from paidup.console.request import Console, ConsoleRequest, Page
from paidup.infra.clock import Clock
from paidup.infra.database import Database
from paidup.infra.errors import PaidupError, RetryLater, describe
from paidup.infra.setting_values import Account

log = structlog.get_logger()

SESSION_LIFETIME = timedelta(hours=12)
MAX_FAILURES = 10
FAILURE_WINDOW = timedelta(minutes=15)
_SESSION = "paidup_session"
# Ties the sign-in form to a browser, before there is a session to do so.
_VISITOR = "paidup_visitor"
_MAX_FORM_BYTES = 32 * 1024
_OUTAGE = "Postgres is not answering. /health and `paidup status` say more."
HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
        "form-action 'self'; frame-ancestors 'none'; base-uri 'none'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cache-Control": "no-store",
}


class Forbidden(PaidupError):
    pass


class WrongPassword(PaidupError):
    def __init__(self) -> None:
        super().__init__("That name and password do not match.")


class TooManyFailures(PaidupError):
    def __init__(self) -> None:
        super().__init__("Too many failed sign-ins. Try again in 15 minutes; the command line still works.")


class Access:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._sessions = Sessions(console.ctx.database, console.settings.console_accounts, console.ctx.clock)

    async def serve(self, page: Page, http: web.Request) -> web.Response:
        request = ConsoleRequest(http, self._console)
        try:
            response = await self._authorize(page, request)
        except PaidupError as error:
            status = 403 if isinstance(error, Forbidden) else 503 if isinstance(error, RetryLater) else 400
            is_known = request.account or isinstance(error, Forbidden)
            response = request.page("problem", status, words=describe(error) if is_known else _OUTAGE)
        response.headers.update(HEADERS)
        return response

    async def _authorize(self, page: Page, request: ConsoleRequest) -> web.Response:
        http, is_signing_in = request.http, page == self.sign_in
        cookie = http.cookies.get(_VISITOR if is_signing_in else _SESSION, "")
        request.csrf = _csrf_token(cookie)
        if not is_signing_in:
            request.account = await self._sessions.account_of(cookie)
            if request.account is None:
                return request.redirect(url("sign-in", next=http.rel_url if http.method == "GET" else None))
        if http.method == "POST":
            request.fields = await _read_form(http)
            is_cross_site = http.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
            is_csrf_valid = hmac.compare_digest(request.text("csrf").encode(), request.csrf.encode())
            if is_cross_site or not (cookie and is_csrf_valid):
                raise Forbidden("This form is not from this session. Load its page again.")
            if request.account and request.account.role != "operator" and page != self.sign_out:
                log.warning("console_refused", account=request.account.name, path=http.path)
                raise Forbidden("A viewer can look, but not act. Nothing was changed.")
        return await page(request)

    async def sign_in(self, request: ConsoleRequest) -> web.Response:
        if request.http.method != "POST":
            visitor = request.http.cookies.get(_VISITOR, "")
            visitor = visitor if re.fullmatch("[0-9a-f]{64}", visitor) else secrets.token_hex(32)
            request.csrf = _csrf_token(visitor)
            response = request.page("sign_in", problem=None)
            request.set_cookie(response, _VISITOR, visitor)
            return response
        try:
            cookie = await self._sessions.sign_in(request.text("name"), request.text("password"))
        except (WrongPassword, TooManyFailures) as error:
            # No name: people type their password there by mistake.
            log.warning("console_sign_in_failed", cause=describe(error))
            status = 429 if isinstance(error, TooManyFailures) else 401
            return request.page("sign_in", status, problem=str(error))
        log.info("console_signed_in", account=request.text("name").lower())
        is_console_url = re.fullmatch(rf"{ROOT}(/[a-z/-]*)?(\?[!-~]*)?", request.text("next"))
        response = request.redirect(request.text("next") if is_console_url else url())
        request.set_cookie(response, _SESSION, cookie, int(SESSION_LIFETIME.total_seconds()))
        return response

    async def sign_out(self, request: ConsoleRequest) -> web.Response:
        if request.account:
            await self._sessions.sign_out(request.account, request.http.cookies[_SESSION])
        response = request.redirect(url("sign-in"))
        response.del_cookie(_SESSION, path=ROOT)
        return response


class Sessions:
    """Sessions live in Postgres, so that they work on every replica and while Redis is down."""

    def __init__(self, database: Database, accounts: Iterable[Account], clock: Clock) -> None:
        self._database = database
        self._accounts = {account.name: account for account in accounts}
        self._clock = clock

    async def sign_in(self, name: str, password: str) -> str:
        """Return the new session's cookie."""
        name, now = name.strip().lower(), self._clock.now()
        account = self._accounts.get(name)
        # Unknown names are limited too, or the limit would reveal which exist. They share 4,096 rows.
        failure_key = name if account else f"?{_digest('', name)[:3]}"
        # Counted before the password is checked, so that concurrent guesses cannot exceed the limit.
        failures = await self._database.fetchval(
            """INSERT INTO console_failures AS held (account, failures, since) VALUES ($1, 1, $2)
               ON CONFLICT (account) DO UPDATE
               SET failures = CASE WHEN held.since < $3 THEN 1 ELSE held.failures + 1 END,
                   since = CASE WHEN held.since < $3 THEN $2 ELSE held.since END
               RETURNING failures""",
            failure_key,
            now,
            now - FAILURE_WINDOW,
        )
        if failures > MAX_FAILURES:
            raise TooManyFailures
        expected = account.password.get_secret_value() if account else ""
        if not hmac.compare_digest(_digest("", password), _digest("", expected)) or account is None:
            raise WrongPassword

        cookie = f"{secrets.token_hex(32)}.{name.encode().hex()}"
        await self._database.execute(
            """WITH forgiven AS (DELETE FROM console_failures WHERE account = $1),
                    expired AS (DELETE FROM console_sessions WHERE expires_at < $2)
               INSERT INTO console_sessions (digest, expires_at) VALUES ($3, $4)""",
            name,
            now,
            _digest(expected, cookie),
            now + SESSION_LIFETIME,
        )
        return cookie

    async def account_of(self, cookie: str) -> Account | None:
        """Return the session's account, with the role that the settings give it now."""
        for name, account in self._accounts.items():
            if cookie.endswith(f".{name.encode().hex()}") and await self._database.fetchval(
                "SELECT 1 FROM console_sessions WHERE digest = $1 AND expires_at > $2",
                _digest(account.password.get_secret_value(), cookie),
                self._clock.now(),
            ):
                return account
        return None

    async def sign_out(self, account: Account, cookie: str) -> None:
        await self._database.execute(
            "DELETE FROM console_sessions WHERE digest = $1",
            _digest(account.password.get_secret_value(), cookie),
        )


async def _read_form(http: web.Request) -> dict[str, str]:
    if http.content_length is None or http.content_length > _MAX_FORM_BYTES:
        raise Forbidden(f"A form has at most {_MAX_FORM_BYTES:,} bytes, and says how many.")
    return dict(parse_qsl((await http.read()).decode(errors="replace")))


def _csrf_token(cookie: str) -> str:
    return _digest(cookie, "csrf")


def _digest(key: str, text: str) -> str:
    return hmac.new(key.encode(errors="replace"), text.encode(errors="replace"), hashlib.sha256).hexdigest()
