"""Tells a test account from a live one by its address alone.

Compares this machine's clock with Postgres's and the providers'.

One read at each provider shows that it takes our key, and Chargebee's also its catalog version.

Says whether renewals are charged, and if so checks that Primer shows the saved methods.
"""

import asyncio
from dataclasses import dataclass
from datetime import datetime

import msgspec

from paidup.doctor.results import Result, Verdict, trouble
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
NAME = "renewals"
# No call shows that setting.
_OFFLINE_DUNNING = "Leave Chargebee's offline dunning off: it cancels or voids what is being retried."
_SAVED_METHODS = "/payment-instruments?customer_id=paidup-doctor"


class Clocks:
    """The other checks leave their readings here, so that this one costs no request."""

    def __init__(self, clock: Clock) -> None:
        self.now = clock.now
        self._seconds_ahead: dict[str, float] = {}

    def note(self, source: str, theirs: datetime, asked_at: datetime) -> None:
        # They read their clock at some moment of the exchange, so a slow answer is no difference.
        ours = min(max(theirs, asked_at), self.now())
        self._seconds_ahead[source] = (ours - theirs).total_seconds()

    def check(self) -> Result:
        if not self._seconds_ahead:
            return Result("clock", Verdict.SKIPPED, "Nothing answered with a time to compare")
        readings = sorted(self._seconds_ahead.items())
        worst = max(abs(seconds) for _, seconds in readings)
        if worst <= NOTEWORTHY_SECONDS:
            return Result("clock", Verdict.OK, f"Within {worst + 1:.0f} s of {', '.join(dict(readings))}")
        saw = "This machine is " + ", ".join(
            f"{abs(seconds):.0f} s {'ahead of' if seconds > 0 else 'behind'} {source}"
            for source, seconds in readings
            if abs(seconds) > NOTEWORTHY_SECONDS
        )
        fix = (
            "Turn on time synchronisation (NTP) on the machine that is wrong. "
            f"Primer's webhooks are refused past {MAX_CLOCK_DIFFERENCE_SECONDS} s."
        )
        verdict = Verdict.FAULT if worst > MAX_CLOCK_DIFFERENCE_SECONDS else Verdict.NOTE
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
    # Only if the provider took the key.
    reply: Reply | None = None


async def contact(provider: Provider, transport: Transport, clocks: Clocks, seconds: float) -> Contact:
    def fault(saw: str, fix: str) -> Contact:
        return Contact(Result(provider.name, Verdict.FAULT, saw, fix))

    asked_at, address = clocks.now(), f"Check {provider.address}"
    try:
        async with asyncio.timeout(seconds):
            reply = await transport.send("GET", provider.target)
    except BudgetSpent as error:
        return Contact(Result(provider.name, Verdict.SKIPPED, describe(error), "Try again in a minute."))
    except Exception as error:
        return fault(trouble(error), f"{address}, the network, and {transport.provider}'s status page.")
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
        return Contact(Result(provider.name, Verdict.SKIPPED, f"{saw}: throttled", "Try again in a minute."))
    if reply.status >= 500:
        return fault(saw, f"Look at {transport.provider}'s status page, and try again.")
    if reply.status != 200:
        return fault(saw, f"{address}.")
    try:
        decode(reply.body, provider.shape, f"{transport.provider}'s answer")
    except Unreadable as error:
        return fault(describe(error), f"{address}: something else answers there.")
    return Contact(Result(provider.name, Verdict.OK, "Takes the key"), reply)


def catalog_version(reply: Reply) -> Result:
    found = decode(reply.body, _Configurations, "Chargebee's configuration").configurations
    version = found[0].product_catalog_version if found else ""
    if version == "v2":
        return Result("catalog version", Verdict.OK, "Product Catalog 2.0")
    saw = "Product Catalog 1.0" if version == "v1" else f"Chargebee reports the version {version!r}"
    return Result("catalog version", Verdict.FAULT, saw, "Have Chargebee upgrade the site to Catalog 2.0.")


async def check_renewals(configuration: Configuration, primer: Primer | None, seconds: float) -> Result:
    """`primer` is None unless it has taken the key."""
    settings = configuration.settings
    if why := configuration.lacks("renewals", "read_only", "dunning_waits_days", "dunning_cancels"):
        return Result(NAME, Verdict.SKIPPED, why)
    if not settings.renewals:
        advice = "Unless something else charges them, subscribers stop paying. Set PAIDUP_RENEWALS=true."
        return Result(NAME, Verdict.NOTE, "Off: paidup charges no renewals", advice)
    if settings.read_only:
        return Result(NAME, Verdict.NOTE, "On, but nobody is charged while PAIDUP_READ_ONLY is set")
    if primer is None:
        return Result(NAME, Verdict.SKIPPED, "Needs Primer")
    if problem := await _problem_with_saved_methods(primer, seconds):
        return problem
    waits = ", ".join(f"{days:g}" for days in settings.dunning_waits_days)
    retries = f"retried after waits of {waits} days" if waits else "not retried"
    ending = "cancelled" if settings.dunning_cancels else "left running"
    return Result(
        NAME,
        Verdict.OK,
        f"On. A decline is {retries}, and then the subscription is {ending}",
        _OFFLINE_DUNNING,
    )


async def _problem_with_saved_methods(primer: Primer, seconds: float) -> Result | None:
    try:
        async with asyncio.timeout(seconds):
            reply = await primer.transport.send("GET", _SAVED_METHODS)
        if reply.status in (401, 403):
            saw = f"On, but Primer answered {reply.status} when asked for saved methods"
            fix = "Give PAIDUP_PRIMER_API_KEY the scopes payment_instrument:read and transactions:authorize."
            return Result(NAME, Verdict.FAULT, saw, fix)
        if failure := primer.transport.failure_of(reply):
            raise failure
        read_instruments(reply.body)
    except (PaidupError, TimeoutError) as error:
        saw = f"On, but the saved methods could not be read: {trouble(error)}"
        return Result(NAME, Verdict.SKIPPED, saw, "Try again in a minute.")
    return None
