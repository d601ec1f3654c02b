"""Says whether renewals are charged, and if so checks that Primer shows the saved methods."""

import asyncio

from paidup.infra.errors import PaidupError
from paidup.operations.doctor.configuration import Configuration
from paidup.operations.doctor.results import Result, Verdict, trouble
from paidup.providers.primer.client import Primer
from paidup.providers.primer.records import read_instruments

NAME = "renewals"
# No call shows that setting.
_OFFLINE_DUNNING = "Leave Chargebee's offline dunning off: it cancels or voids what is being retried."
_SAVED_METHODS = "/payment-instruments?customer_id=paidup-doctor"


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
