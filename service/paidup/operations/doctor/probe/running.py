"""Runs the experiments in turn, and always clears up."""

from collections.abc import AsyncIterator, Mapping

from paidup.infra.errors import PaidupError
from paidup.infra.settings import Settings
from paidup.operations.doctor.probe import events, idempotency, parking, recording, selling
from paidup.operations.doctor.probe import primer as at_primer
from paidup.operations.doctor.probe.bench import Bench
from paidup.operations.doctor.results import Result, Verdict, skipped, trouble
from paidup.providers.budget import Priority, spending
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.errors import Rejected, Unreadable
from paidup.providers.primer.client import Primer

# The budget's window, so that a turn always comes.
_BUDGET_PATIENCE_SECONDS = 65

# Each does nothing until it is iterated.
Experiments = Mapping[str, AsyncIterator[Result]]


async def probe(chargebee: Chargebee, primer: Primer, settings: Settings) -> list[Result]:
    """The caller has passed the guard."""
    bench = Bench(chargebee)
    with spending(Priority.EVENTS, _BUDGET_PATIENCE_SECONDS):
        try:
            results = await _in_turn(
                {
                    "parked checkout": parking.parked_checkout(bench),
                    "paying a paid invoice": recording.paying_twice(bench),
                    "references and dates": recording.references_and_dates(bench),
                    "recording a refund": recording.refunding(bench, settings),
                    "undoing a payment": recording.undoing(bench, settings),
                    "repeated key": idempotency.repeated_key(bench),
                    "key after an error": idempotency.key_after_error(bench),
                    "key in flight": idempotency.key_in_flight(bench),
                    "time filters": events.time_filters(bench),
                    "plan checkout": selling.plan_checkout(bench, chargebee),
                    selling.TOP_UP: selling.top_up_estimate(bench, chargebee),
                }
            )
        finally:
            cleared = await bench.clear()
    read = await _in_turn(
        {
            "unknown payment": at_primer.unknown_payment(primer),
            "payment filters": at_primer.filters(primer),
            "payment list's date": at_primer.dates(primer),
            "payment paging": at_primer.paging(primer),
            "reading a payment": at_primer.reading(primer),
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
