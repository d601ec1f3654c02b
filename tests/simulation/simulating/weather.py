"""What the providers are like: for a whole run, and for one round."""

import typing
from dataclasses import dataclass

from paidup.devtools.sandbox.faults import FaultKind
from paidup.devtools.sandbox.switches import Switches

# Each lag stays within what the service allows for: five minutes, or three for Primer's search.
PASSING = {
    "webhook_mode": ["duplicate", "hold", "drop"],
    "event_delay_seconds": [3, 40, 200],
    "chargebee_list_lag_seconds": [10, 240],
    "primer_list_lag_seconds": [10, 60, 150],
    "chargebee_requests_per_minute": [150],
    "primer_requests_per_minute": [40],
    "drop_events": [True],
}
CALM = {name: getattr(Switches(), name) for name in PASSING}
LASTING = {
    "line_items_page_size": [None, 1],
    "event_retention_days": [90, None],
    "previous_webhook_secret": [None, "an-earlier-secret"],
    "primer_key_lifetime_seconds": [None, 86_400],
    "primer_repeated_key_status": [None, 409, 400],
    "tax_percent": [0, 0, 19],
    "site_country": ["IE", "DE"],
    "background_delay_seconds": [0, 0, 60],
    "invoice_number_prefix": ["", "", "INV/2027/"],
    "credit_note_number_prefix": ["cn-", "cn-", "CN/2027/"],
    "calendar_billing_day": [None],
    "minimum_charge": [0, 50],
    "bank_settlement_seconds": [600, 3 * 86_400],
}
# The simulation sets these itself, to reach its replicas.
WIRING = {"webhook_url", "webhook_secret", "webhook_clock_skew_seconds"}
HOLDS = ("hold", "hold_reply")
_TARGETS = [
    ("chargebee", None, None),
    ("chargebee", "GET", "/events"),
    ("chargebee", "GET", "/invoices"),
    ("chargebee", "POST", None),
    ("chargebee", "POST", None),
    ("chargebee", "POST", "record_refund"),
    ("chargebee", "POST", "/subscription"),
    ("primer", None, None),
    ("primer", "POST", None),
    ("primer", "POST", "/payments"),
    ("primer", "PATCH", None),
    ("chargebee", "POST", "create_for_charge_items"),
]
MISHAPS = {None: 5, "freeze": 2, "cut": 2, "hold": 2, "flush": 1, "restart": 1}


@dataclass(frozen=True)
class Forecast:
    """One round."""

    switches: dict
    faults: list
    mishap: str | None
    victim: int
    # The victim's database operations before the mishap.
    strikes_after: int
    reverses_webhooks: bool
    forgets_keys: bool
    seconds: float


def forecast(chance, operations, may_drop_events=False):
    [mishap] = chance.choices(list(MISHAPS), list(MISHAPS.values()))
    holds = [fault(chance, chance.choice(HOLDS)) for _ in range(2 if mishap == "hold" else 0)]
    return Forecast(
        passing_switches(chance, may_drop_events),
        holds + faults(chance),
        mishap,
        victim=chance.randrange(2),
        strikes_after=chance.randrange(operations),
        reverses_webhooks=chance.random() < 0.5,
        forgets_keys=chance.random() < 0.2,
        seconds=chance.choice([2, 20, 70, 70, 200]),
    )


def lasting_choices():
    """Every switch with a closed set of values is found here, so that a new one needs no entry."""
    choices = dict(LASTING)
    for name, hint in typing.get_type_hints(Switches).items():
        if name not in PASSING and (hint is bool or typing.get_origin(hint) is typing.Literal):
            choices[name] = list(typing.get_args(hint) or (False, True))
    return choices


def climate(chance):
    return {name: chance.choice(values) for name, values in sorted(lasting_choices().items())}


def passing_switches(chance, may_drop_events):
    odds = {"webhook_mode": 0.4, "drop_events": 0.1 * may_drop_events}
    odds |= dict.fromkeys(("chargebee_requests_per_minute", "primer_requests_per_minute"), 0.04)
    return CALM | {
        name: chance.choice(values)
        for name, values in PASSING.items()
        if chance.random() < odds.get(name, 0.2)
    }


def faults(chance):
    """Holds are left out: they belong to a round's mishap."""
    kinds = [kind for kind in typing.get_args(FaultKind) if kind not in HOLDS]
    return [fault(chance, chance.choice(kinds)) for _ in range(chance.choice([0, 1, 2, 4, 6]))]


def fault(chance, kind):
    provider, method, path = chance.choice(_TARGETS)
    details = {"method": method, "path": path, "times": chance.choice([1, 1, 2, 3, 8])}
    if kind == "latency":
        details["seconds"] = chance.choice([0.005, 0.03])
    elif kind == "garbage":
        # On a read, JSON of an unknown shape is meant to be a dead letter, which waits for an operator.
        misshapen = ["{}", '{"invoice": 7}'] if method == "POST" else []
        details["body"] = chance.choice(["", "<html>", '{"invoice": {"id', *misshapen])
    elif kind == "error":
        details["status"] = chance.choice([401, 408, 429, 500, 502, 503, 504])
        details["retry_after"] = chance.choice([None, 1, 30])
    elif kind == "error_after_commit":
        details["status"] = chance.choice([500, 502, 503, 504])
    return {"provider": provider, "kind": kind, **details}
