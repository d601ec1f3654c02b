"""Runs the experiments in turn, and always clears up.

The probe writes, so it runs only where it can tell that both accounts are for testing.
"""

from collections.abc import AsyncIterator, Mapping

from paidup.doctor.probe import chargebee as probe_chargebee
from paidup.doctor.probe import primer as probe_primer
from paidup.doctor.probe.fixtures import Fixtures
from paidup.doctor.providers import Contact
from paidup.doctor.results import Result, Verdict, skipped, trouble
from paidup.doctor.settings import PRIMER_SANDBOX_HOST, Account, Configuration, accounts_of
from paidup.infra.errors import PaidupError
from paidup.infra.settings import Settings
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.errors import Rejected, Unreadable
from paidup.providers.primer.client import Primer

# The budget's window, so that a turn always comes.
_BUDGET_PATIENCE_SECONDS = 65
# Each does nothing until it is iterated.
Experiments = Mapping[str, AsyncIterator[Result]]
_TEST_HOSTS = {"Chargebee": "end in -test.chargebee.com", "Primer": f"be {PRIMER_SANDBOX_HOST}"}


async def probe(chargebee: Chargebee, primer: Primer, settings: Settings) -> list[Result]:
    """The caller has passed the guard."""
    bench = Fixtures(chargebee)
    with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
        try:
            results = await _in_turn(
                {
                    "parked checkout": probe_chargebee.parked_checkout(bench),
                    "paying a paid invoice": probe_chargebee.paying_twice(bench),
                    "references and dates": probe_chargebee.references_and_dates(bench),
                    "recording a refund": probe_chargebee.refunding(bench, settings),
                    "undoing a payment": probe_chargebee.undoing(bench, settings),
                    "repeated key": probe_chargebee.repeated_key(bench),
                    "key after an error": probe_chargebee.key_after_error(bench),
                    "key in flight": probe_chargebee.key_in_flight(bench),
                    "time filters": probe_chargebee.time_filters(bench),
                    "plan checkout": probe_chargebee.plan_checkout(bench, chargebee),
                    probe_chargebee.TOP_UP: probe_chargebee.top_up_estimate(bench, chargebee),
                }
            )
        finally:
            cleared = await bench.clear()
    read = await _in_turn(
        {
            "unknown payment": probe_primer.unknown_payment(primer),
            "payment filters": probe_primer.filters(primer),
            "payment list's date": probe_primer.dates(primer),
            "payment paging": probe_primer.paging(primer),
            "reading a payment": probe_primer.reading(primer),
        }
    )
    return [*results, *read, cleared]


async def _in_turn(experiments: Experiments) -> list[Result]:
    results, waiting = [], list(experiments)
    while waiting:
        name = waiting.pop(0)
        try:
            async for result in experiments[name]:
                results.append(result)
        except (PaidupError, TimeoutError) as error:
            results.append(Result(name, Verdict.SKIPPED, f"Could not finish: {trouble(error)}"))
            if not isinstance(error, Rejected | Unreadable):
                # An outage, or a key that may not write: the rest would only wait and fail in turn.
                return results + skipped("Not tried after that", *waiting)
    return results


class ProbeRefused(PaidupError):
    def __init__(self, why: str) -> None:
        super().__init__(f"The probe will not run, and has written nothing. {why}")


def refuse_by_settings(configuration: Configuration) -> None:
    """Before anything is sent."""
    needed = ("chargebee_url", "chargebee_api_key", "primer_url", "primer_api_key", "read_only")
    if configuration.lacks(*needed):
        raise ProbeRefused("Settings that it needs are missing or malformed; `paidup doctor` names them.")
    if configuration.settings.read_only:
        raise ProbeRefused("It writes to Chargebee, and PAIDUP_READ_ONLY is set.")
    for provider, account in accounts_of(configuration.settings).items():
        if account is Account.LIVE:
            raise ProbeRefused(f"The {provider} account may be live: its host must {_TEST_HOSTS[provider]}.")


def refuse_by_answers(settings: Settings, contacts: Mapping[str, Contact], checks: list[Result]) -> None:
    for check in checks:
        if check.name in ("chargebee", "catalog version", "primer") and check.verdict is not Verdict.OK:
            raise ProbeRefused(f"The check of {check.name} failed: {check.saw}. {check.advice}")
    for provider, account in accounts_of(settings).items():
        reply = contacts[provider].reply
        # Asked of the provider's own path, as a local proxy may send that alone to a live account.
        is_ours = reply is not None and reply.headers.get("Paidup-Sandbox") == provider.lower()
        if account is not Account.TEST and not is_ours:
            raise ProbeRefused(
                f"{provider}'s address is local, but is not paidup's sandbox: it may lead to a live account."
            )
