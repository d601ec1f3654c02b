"""Who is signed in. Kept in Postgres, so that it holds on every replica and while Redis is down.

What every request passes before its page: the session, the role and the CSRF token.
"""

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

SESSION_LASTS = timedelta(hours=12)
MAX_FAILURES = 10
FAILURES_COUNT_FOR = timedelta(minutes=15)
SESSION = "paidup_session"
# Ties the sign-in form to a browser, before there is a session to do so.
_VISITOR = "paidup_visitor"
_MAX_FORM_BYTES = 32 * 1024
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


class WrongPassword(PaidupError):
    def __init__(self) -> None:
        super().__init__("That name and password do not match.")


class TooManyFailures(PaidupError):
    def __init__(self) -> None:
        super().__init__("Too many failed sign-ins. Try again in 15 minutes; the command line still works.")


def _digest(key: str, text: str) -> str:
    return hmac.new(key.encode(errors="replace"), text.encode(errors="replace"), hashlib.sha256).hexdigest()


def csrf_token(cookie: str) -> str:
    return _digest(cookie, "csrf")


class Sessions:
    def __init__(self, database: Database, accounts: Iterable[Account], clock: Clock) -> None:
        self._database = database
        self._accounts = {account.name: account for account in accounts}
        self._clock = clock

    async def sign_in(self, name: str, password: str) -> str:
        """Returns the cookie."""
        name, now = name.strip().lower(), self._clock.now()
        account = self._accounts.get(name)
        # Unknown names are limited too, so that the limit does not tell which exist, but share 4,096 rows.
        counted_as = name if account else f"?{_digest('', name)[:3]}"
        # Counted before the password is looked at, so that guesses sent together cannot outrun it.
        failures = await self._database.fetchval(
            """INSERT INTO console_failures AS held (account, failures, since) VALUES ($1, 1, $2)
               ON CONFLICT (account) DO UPDATE
               SET failures = CASE WHEN held.since < $3 THEN 1 ELSE held.failures + 1 END,
                   since = CASE WHEN held.since < $3 THEN $2 ELSE held.since END
               RETURNING failures""",
            counted_as,
            now,
            now - FAILURES_COUNT_FOR,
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
            now + SESSION_LASTS,
        )
        return cookie

    async def account_of(self, cookie: str) -> Account | None:
        """The role is the settings' now, not what it was at sign-in."""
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


class Forbidden(PaidupError):
    pass


class Gate:
    def __init__(self, console: Console) -> None:
        self._console = console
        self._sessions = Sessions(console.ctx.database, console.settings.console_accounts, console.ctx.clock)

    async def serve(self, page: Page, request: web.Request) -> web.Response:
        visit = ConsoleRequest(request, self._console)
        try:
            response = await self._admit(page, visit)
        except PaidupError as error:
            status = 403 if isinstance(error, Forbidden) else 503 if isinstance(error, RetryLater) else 400
            is_known = visit.account or isinstance(error, Forbidden)
            words = (
                describe(error)
                if is_known
                else "Postgres is not answering. /health and `paidup status` say more."
            )
            response = visit.page("problem", status, words=words)
        response.headers.update(HEADERS)
        return response

    async def _admit(self, page: Page, visit: ConsoleRequest) -> web.Response:
        request, is_signing_in = visit.request, page == self.sign_in
        cookie = request.cookies.get(_VISITOR if is_signing_in else SESSION, "")
        visit.csrf = csrf_token(cookie)
        if not is_signing_in:
            visit.account = await self._sessions.account_of(cookie)
            if visit.account is None:
                return visit.go_to(url("sign-in", next=request.rel_url if request.method == "GET" else None))
        if request.method == "POST":
            visit.fields = await _form_of(request)
            is_foreign = request.headers.get("Sec-Fetch-Site", "same-origin") != "same-origin"
            is_right = hmac.compare_digest(visit.text("csrf").encode(), visit.csrf.encode())
            if is_foreign or not (cookie and is_right):
                raise Forbidden("This form is not from this session. Load its page again.")
            if visit.account and visit.account.role != "operator" and page != self.sign_out:
                log.warning("console_refused", account=visit.account.name, path=request.path)
                raise Forbidden("A viewer can look, but not act. Nothing was changed.")
        return await page(visit)

    async def sign_in(self, visit: ConsoleRequest) -> web.Response:
        if visit.request.method != "POST":
            visitor = visit.request.cookies.get(_VISITOR, "")
            visitor = visitor if re.fullmatch("[0-9a-f]{64}", visitor) else secrets.token_hex(32)
            visit.csrf = csrf_token(visitor)
            response = visit.page("sign_in", problem=None)
            visit.set_cookie(response, _VISITOR, visitor)
            return response
        try:
            cookie = await self._sessions.sign_in(visit.text("name"), visit.text("password"))
        except (WrongPassword, TooManyFailures) as error:
            # Without the name: people type their password there.
            log.warning("console_sign_in_failed", cause=describe(error))
            return visit.page(
                "sign_in", 429 if isinstance(error, TooManyFailures) else 401, problem=str(error)
            )
        log.info("console_signed_in", account=visit.text("name").lower())
        is_ours = re.fullmatch(rf"{ROOT}(/[a-z/-]*)?(\?[!-~]*)?", visit.text("next"))
        response = visit.go_to(visit.text("next") if is_ours else url())
        visit.set_cookie(response, SESSION, cookie, int(SESSION_LASTS.total_seconds()))
        return response

    async def sign_out(self, visit: ConsoleRequest) -> web.Response:
        if visit.account:
            await self._sessions.sign_out(visit.account, visit.request.cookies[SESSION])
        response = visit.go_to(url("sign-in"))
        response.del_cookie(SESSION, path=ROOT)
        return response


async def _form_of(request: web.Request) -> dict[str, str]:
    if request.content_length is None or request.content_length > _MAX_FORM_BYTES:
        raise Forbidden(f"A form has at most {_MAX_FORM_BYTES:,} bytes, and says how many.")
    return dict(parse_qsl((await request.read()).decode(errors="replace")))
