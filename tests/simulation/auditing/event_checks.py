"""Whether every movement of credits raised its event, and nothing else did."""

import json
from collections import Counter, defaultdict

from tests.simulation.auditing.report import Complaint

_NO_EVENT = ("spend", "hold", "release")


def check_movements(books, stored):
    told = defaultdict(list)
    for kind, data in _events(stored, "credits.granted", "credits.revoked", "credits.expired"):
        sign = 1 if kind == "credits.granted" else -1
        told[data["entry_id"]].append(
            (data["user_id"], sign * data["credits"], data["balance"], kind == "credits.expired")
        )
    for entry in stored.entries:
        due = [(entry["user_id"], entry["credits"], entry["balance_after"], entry["kind"] == "expiry")]
        if entry["kind"] in _NO_EVENT or not entry["credits"] or _is_history(books, stored, entry):
            due = []
        if (found := told.pop(str(entry["id"]), [])) != due:
            detail = f"is a {entry['kind']} of {entry['credits']}, with the events {found}"
            yield Complaint("wrong_event", entry["user_id"], f"entry {entry['id']}", detail)
    for entry_id, [(user_id, *_), *_] in told.items():
        yield Complaint("wrong_event", user_id, f"entry {entry_id}", "has an event, but does not exist")


def check_exhaustion(stored):
    """A spend that empties a wallet must say so. Another entry may be undone within its own posting."""
    level, by_spends, by_anything, merged = Counter(), Counter(), Counter(), set(stored.merged_users)
    for entry in (it for it in stored.entries if it["kind"] not in ("hold", "release")):
        user_id = entry["user_id"]
        if level[user_id] > 0 >= level[user_id] + entry["credits"]:
            by_anything[user_id] += 1
            by_spends[user_id] += entry["kind"] == "spend"
        level[user_id] += entry["credits"]
    told = Counter(data["user_id"] for _, data in _events(stored, "balance.exhausted"))
    # A merge moves open holds without an entry.
    for user_id in (told.keys() | by_spends.keys()) - merged:
        if not by_spends[user_id] <= told[user_id] <= by_anything[user_id]:
            detail = f"ran out {by_anything[user_id]} times, and was told so {told[user_id]} times"
            yield Complaint("wrong_event", user_id, "the wallet", detail)


def check_completions(books, stored):
    """A payment that Chargebee shows, and that was kept whole, must have been told."""
    told = {data["payment_id"]: data for _, data in _events(stored, "payment.completed")}
    for payment_id, user_id in stored.kept_payments:
        if books.records_of[payment_id] and payment_id not in told:
            yield Complaint("wrong_event", user_id, payment_id, "was recorded, with no payment.completed")
    for payment_id, data in told.items():
        if payment_id not in books.payments:
            yield Complaint("wrong_event", data["user_id"], payment_id, "is completed, but not at Primer")


def _is_history(books, stored, entry):
    """A grant for an invoice that has not changed since the service's first start."""
    invoice = books.invoices.get(entry["source_id"])
    return entry["kind"] == "grant" and invoice and invoice["updated_at"] < stored.live_since


def _events(stored, *kinds):
    return [(kind, json.loads(data)) for kind, data in stored.events if kind in kinds]
