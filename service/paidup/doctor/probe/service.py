"""Runs the experiments in order, and always cleans up.

The probe writes, so it runs only where it can tell that both accounts are for testing.
"""

from collections.abc import AsyncIterator, Mapping

from paidup.doctor.probe import chargebee as at_chargebee
from paidup.doctor.probe import orders
from paidup.doctor.probe import primer as at_primer
from paidup.doctor.probe.fixtures import ProbeSite
from paidup.doctor.providers import Contact
from paidup.doctor.results import OK, SKIPPED, Result, error_text, skipped
from paidup.doctor.settings import PRIMER_SANDBOX_HOST, AccountKind, Configuration, account_kinds
from paidup.infra.errors import PaidupError
from paidup.infra.settings import Settings
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.errors import Rejected, Unconfirmed, Unreadable
from paidup.providers.primer.client import Primer

# Longer than the request budget's window, so that a request always gets through.
_BUDGET_WAIT_SECONDS = 65
# An experiment does nothing until it is iterated.
Experiments = Mapping[str, AsyncIterator[Result]]
_TEST_HOSTS = {"Chargebee": "end in -test.chargebee.com", "Primer": f"be {PRIMER_SANDBOX_HOST}"}


class ProbeRefused(PaidupError):
    def __init__(self, why: str) -> None:
        super().__init__(f"The probe will not run, and has written nothing. {why}")


def refuse_by_settings(configuration: Configuration) -> None:
    """Call this before anything is sent."""
    needed = ("chargebee_url", "chargebee_api_key", "primer_url", "primer_api_key", "read_only")
    if configuration.skip_reason(*needed):
        raise ProbeRefused("Settings that it needs are missing or malformed; `paidup doctor` names them.")
    if configuration.settings.read_only:
        raise ProbeRefused("It writes to Chargebee, and PAIDUP_READ_ONLY is set.")
    for provider, account in account_kinds(configuration.settings).items():
        if account is AccountKind.LIVE:
            raise ProbeRefused(f"The {provider} account may be live: its host must {_TEST_HOSTS[provider]}.")


def refuse_by_contacts(settings: Settings, contacts: Mapping[str, Contact], checks: list[Result]) -> None:
    for check in checks:
        if check.name in ("chargebee", "catalog version", "primer") and check.verdict is not OK:
            raise ProbeRefused(f"The check of {check.name} failed: {check.saw}. {check.advice}")
    for provider, account in account_kinds(settings).items():
        reply = contacts[provider].reply
        # Checked for each provider, because a local proxy may route only one of them to a live account.
        is_ours = reply is not None and reply.headers.get("Paidup-Sandbox") == provider.lower()
        if account is not AccountKind.TEST and not is_ours:
            raise ProbeRefused(
                f"{provider}'s address is local, but is not paidup's sandbox: it may lead to a live account."
            )


async def probe(chargebee: Chargebee, primer: Primer, settings: Settings) -> list[Result]:
    """The caller must have passed both `refuse_by_*` checks."""
    site = ProbeSite(chargebee)
    with spending(Priority.EVENTS, _BUDGET_WAIT_SECONDS):
        try:
            results = await _run_in_order(
                {
                    "parked checkout": at_chargebee.parked_checkout(site),
                    "paying a paid invoice": at_chargebee.second_payment(site),
                    "references and dates": at_chargebee.references_and_dates(site),
                    "recording a refund": at_chargebee.record_refund(site, settings),
                    "undoing a payment": at_chargebee.undo_payment(site, settings),
                    "repeated key": at_chargebee.repeated_key(site),
                    "key after an error": at_chargebee.key_after_error(site),
                    "key in flight": at_chargebee.key_in_flight(site),
                    "time filters": at_chargebee.time_filters(site),
                    "plan checkout": at_chargebee.plan_checkout(site, chargebee),
                    at_chargebee.TOP_UP: at_chargebee.top_up_estimate(site, chargebee),
                    "orders and changes": orders.order_and_changes(site),
                    "coupons, trials and free plans": orders.reductions(site),
                    orders.BILLING_INFO: orders.billing_details(site),
                }
            )
        finally:
            cleared = await site.clear()
    read = await _run_in_order(
        {
            "unknown payment": at_primer.unknown_payment(primer),
            "payment filters": at_primer.filters(primer),
            "payment list's date": at_primer.dates(primer),
            "payment paging": at_primer.pagination(primer),
            "reading a payment": at_primer.payment_fields(primer),
            "a session's payer and items": at_primer.checkout_session(primer),
            "a session to add a card in": at_primer.card_session(primer),
            "an unknown card": at_primer.unknown_card(primer),
        }
    )
    return [*results, *read, cleared]


async def _run_in_order(experiments: Experiments) -> list[Result]:
    results, waiting = [], list(experiments)
    while waiting:
        name = waiting.pop(0)
        try:
            async for result in experiments[name]:
                results.append(result)
        except (PaidupError, TimeoutError) as error:
            results.append(Result(name, SKIPPED, f"Could not finish: {error_text(error)}"))
            if not isinstance(error, Rejected | Unconfirmed | Unreadable):
                # An outage, or a key that may not write: the rest would only wait and fail in turn.
                return results + skipped("Not tried after that", *waiting)
    return results
