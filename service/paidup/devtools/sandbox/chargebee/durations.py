"""Reads how long a trial lasts and how many cycles are billed: from the request, else from the plan."""

from paidup.devtools.sandbox.chargebee.catalog import MAX_BILLING_CYCLES
from paidup.devtools.sandbox.chargebee.errors import wrong_value
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.periods import add_periods
from paidup.devtools.sandbox.chargebee.site import Site
from paidup.devtools.sandbox.wire import Json


def read_trial_end(
    site: Site, params: Params, items: list[Json], start: int, param: str = "trial_end"
) -> int | None:
    """None where there is no trial. A requested 0 skips the plan's own."""
    trial_end, plan = params.time(param), _plan(site, items)
    if trial_end is None and "trial_period" in plan:
        return add_periods(start, plan["trial_period"], plan["trial_period_unit"])
    if trial_end and trial_end <= start:
        raise wrong_value(param, "must be after the subscription's start")
    return trial_end or None


def read_billing_cycles(site: Site, params: Params, items: list[Json]) -> int | None:
    """None for a subscription that renews until it is cancelled."""
    return params.integer("billing_cycles", 1, MAX_BILLING_CYCLES) or plan_billing_cycles(site, items)


def plan_billing_cycles(site: Site, items: list[Json]) -> int | None:
    return _plan(site, items).get("billing_cycles")


def _plan(site: Site, items: list[Json]) -> Json:
    return site.get("item_price", items[0]["item_price_id"])
