"""Checks the providers: their keys, Chargebee's catalog version, their clocks, and renewals."""

import asyncio
from dataclasses import dataclass
from datetime import datetime

import msgspec

from paidup.doctor.results import FAULT, NOTE, OK, SKIPPED, Result, error_text
from paidup.doctor.settings import Configuration
from paidup.infra.clock import Clock
from paidup.infra.errors import PaidupError, describe
from paidup.providers.errors import BudgetSpent, Unreadable
from paidup.providers.primer.client import Primer
from paidup.providers.primer.records import Listing, read_instruments
from paidup.providers.primer.webhooks import MAX_CLOCK_DIFFERENCE_SECONDS
from paidup.providers.transport import Reply, Transport
from paidup.providers.wire import Word, decode

NOTEWORTHY_SECONDS = 30
_RENEWALS = "renewals"
# Always advised, because no API call shows this setting.
_OFFLINE_DUNNING = "Leave Chargebee's offline dunning off: it cancels or voids what is being retried."
_PAYMENT_METHODS_PATH = "/payment-instruments?customer_id=paidup-doctor"


class ClockSkew:
    """Compares this machine's clock with the times that other checks saw, so it costs no request."""

    def __init__(self, clock: Clock) -> None:
        self.now = clock.now
        self._seconds_ahead: dict[str, float] = {}

    def note(self, source: str, theirs: datetime, asked_at: datetime) -> None:
        # The server read its clock at some point in the exchange, so latency is not counted as skew.
        ours = min(max(theirs, asked_at), self.now())
        self._seconds_ahead[source] = (ours - theirs).total_seconds()

    def check(self) -> Result:
        if not self._seconds_ahead:
            return Result("clock", SKIPPED, "Nothing answered with a time to compare")
        readings = sorted(self._seconds_ahead.items())
        worst = max(abs(seconds) for _, seconds in readings)
        if worst <= NOTEWORTHY_SECONDS:
            return Result("clock", OK, f"Within {worst + 1:.0f} s of {', '.join(dict(readings))}")
        saw = "This machine is " + ", ".join(
            f"{abs(seconds):.0f} s {'ahead of' if seconds > 0 else 'behind'} {source}"
            for source, seconds in readings
            if abs(seconds) > NOTEWORTHY_SECONDS
        )
        fix = (
            "Turn on time synchronisation (NTP) on the machine that is wrong. "
            f"Primer's webhooks are refused past {MAX_CLOCK_DIFFERENCE_SECONDS} s."
        )
        verdict = FAULT if worst > MAX_CLOCK_DIFFERENCE_SECONDS else NOTE
        return Result("clock", verdict, saw, fix)


class _Configuration(msgspec.Struct):
    product_catalog_version: Word = ""


class _Configurations(msgspec.Struct):
    configurations: list[_Configuration]


@dataclass(frozen=True)
class Provider:
    name: str
    target: str
    shape: type
    address: str
    rights: str


CHARGEBEE = Provider(
    "chargebee",
    "/configurations",
    _Configurations,
    "PAIDUP_CHARGEBEE_SITE or PAIDUP_CHARGEBEE_URL",
    "read and write",
)
PRIMER = Provider("primer", "/payments?limit=1", Listing, "PAIDUP_PRIMER_URL", "retrieve payments")


@dataclass(frozen=True)
class Contact:
    result: Result
    # Set only if the provider accepted the key.
    reply: Reply | None = None


async def contact(provider: Provider, transport: Transport, clocks: ClockSkew, seconds: float) -> Contact:
    """Make one read, to see that the provider answers and accepts the key."""

    def fault(saw: str, fix: str) -> Contact:
        return Contact(Result(provider.name, FAULT, saw, fix))

    asked_at, address = clocks.now(), f"Check {provider.address}"
    try:
        async with asyncio.timeout(seconds):
            reply = await transport.send("GET", provider.target)
    except BudgetSpent as error:
        return Contact(Result(provider.name, SKIPPED, describe(error), "Try again in a minute."))
    except Exception as error:
        return fault(error_text(error), f"{address}, the network, and {transport.provider}'s status page.")
    if "Date" in reply.headers:
        clocks.note(transport.provider, reply.served_at, asked_at)

    saw = f"{transport.provider} answered {reply.status}"
    if reply.status in (401, 403):
        key = f"PAIDUP_{provider.name.upper()}_API_KEY"
        return fault(
            f"{saw}: it refuses the key",
            f"Set {key} to a key of this very account (test and live differ) that may {provider.rights}.",
        )
    if reply.status == 429:
        return Contact(Result(provider.name, SKIPPED, f"{saw}: throttled", "Try again in a minute."))
    if reply.status >= 500:
        return fault(saw, f"Look at {transport.provider}'s status page, and try again.")
    if reply.status != 200:
        return fault(saw, f"{address}.")
    try:
        decode(reply.body, provider.shape, f"{transport.provider}'s answer")
    except Unreadable as error:
        return fault(describe(error), f"{address}: something else answers there.")
    return Contact(Result(provider.name, OK, "Takes the key"), reply)


def catalog_version(reply: Reply) -> Result:
    found = decode(reply.body, _Configurations, "Chargebee's configuration").configurations
    version = found[0].product_catalog_version if found else ""
    if version == "v2":
        return Result("catalog version", OK, "Product Catalog 2.0")
    saw = "Product Catalog 1.0" if version == "v1" else f"Chargebee reports the version {version!r}"
    return Result("catalog version", FAULT, saw, "Have Chargebee upgrade the site to Catalog 2.0.")


async def check_renewals(configuration: Configuration, primer: Primer | None, seconds: float) -> Result:
    """`primer` is None unless Primer has accepted the key."""
    settings = configuration.settings
    if why := configuration.skip_reason("renewals", "read_only", "dunning_waits_days", "dunning_cancels"):
        return Result(_RENEWALS, SKIPPED, why)
    if not settings.renewals:
        advice = "Unless something else charges them, subscribers stop paying. Set PAIDUP_RENEWALS=true."
        return Result(_RENEWALS, NOTE, "Off: paidup charges no renewals", advice)
    if settings.read_only:
        return Result(_RENEWALS, NOTE, "On, but nobody is charged while PAIDUP_READ_ONLY is set")
    if primer is None:
        return Result(_RENEWALS, SKIPPED, "Needs Primer")
    if problem := await _check_payment_methods(primer, seconds):
        return problem
    waits = ", ".join(f"{days:g}" for days in settings.dunning_waits_days)
    retries = f"retried after waits of {waits} days" if waits else "not retried"
    ending = "cancelled" if settings.dunning_cancels else "left running"
    return Result(
        _RENEWALS, OK, f"On. A decline is {retries}, and then the subscription is {ending}", _OFFLINE_DUNNING
    )


async def _check_payment_methods(primer: Primer, seconds: float) -> Result | None:
    try:
        async with asyncio.timeout(seconds):
            reply = await primer.transport.send("GET", _PAYMENT_METHODS_PATH)
        if reply.status in (401, 403):
            saw = f"On, but Primer answered {reply.status} when asked for saved methods"
            fix = "Give PAIDUP_PRIMER_API_KEY the scopes payment_instrument:read and transactions:authorize."
            return Result(_RENEWALS, FAULT, saw, fix)
        if failure := primer.transport.failure_of(reply):
            raise failure
        read_instruments(reply.body)
    except (PaidupError, TimeoutError) as error:
        saw = f"On, but the saved methods could not be read: {error_text(error)}"
        return Result(_RENEWALS, SKIPPED, saw, "Try again in a minute.")
    return None
