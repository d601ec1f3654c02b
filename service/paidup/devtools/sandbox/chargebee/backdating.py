"""Reads the dates of an operation that is entered after the fact, within Chargebee's limits."""

from paidup.devtools.sandbox.chargebee.errors import ChargebeeError, wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.periods import add_periods
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json

# A date at most this old still means "now": it was now when the caller chose it.
JUST_PAST_SECONDS = 60


def is_backdated(site: Site, at: int) -> bool:
    return at < site.now - JUST_PAST_SECONDS


def backdate(site: Site, event_type: str, at: int, param: str, subscription: Json, earliest: int = 0) -> None:
    """Refuses a date before `earliest` or more than one billing period ago, and marks the event."""
    period_ago = add_periods(site.now, -subscription["billing_period"], subscription["billing_period_unit"])
    if at < max(earliest, period_ago):
        raise wrong_value(param, f"cannot be backdated to before {max(earliest, period_ago)}")
    if is_backdated(site, at):
        require_enabled(site, param)
        site.backdated_events.add(event_type)


def require_enabled(site: Site, param: str) -> None:
    if not site.switches.backdating:
        raise ChargebeeError(
            400, "Backdating is not enabled.", code="configuration_incompatible", param=param
        )


def read_invoice_date(site: Site, params: Params, earliest: int = 0) -> None:
    """Dates the invoices and credit notes that this operation raises."""
    date = params.time("invoice_date")
    if date is None:
        return
    earliest = max(earliest, add_periods(site.now, -1, "month"))
    if not earliest <= date <= site.now:
        raise wrong_value("invoice_date", f"must be between {earliest} and now")
    site.document_date = date
    if is_backdated(site, date):
        require_enabled(site, "invoice_date")
        site.backdated_events |= {"invoice_generated", "credit_note_created"}
