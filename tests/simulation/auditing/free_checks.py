"""Whether the credits that no invoice stands behind came once: a trial's, and a free plan's."""

from collections import Counter, defaultdict

from tests.simulation.auditing.books import items_of
from tests.simulation.auditing.promises import HOUR
from tests.simulation.auditing.report import Complaint


def check_trials(books, stored):
    given = _given(stored, "trial")
    rewarded = defaultdict(list)  # By the user who began them.
    for name, credits in given.items():
        versions = books.versions_of[name]
        offered = {_trial_credits(books, it) for it in versions if it["status"] == "in_trial"}
        user_id = versions[0]["customer_id"] if versions else None
        if credits not in offered:
            yield Complaint(
                "doubled", user_id, f"trial {name}", f"gave {credits} credits, not {offered or 0}"
            )
        if name not in books.journal.moves:
            rewarded[user_id].append(name)
    for user_id, names in rewarded.items():
        if len(names) > 1:
            yield Complaint("doubled", user_id, "the trials", f"{names} each gave credits")
    yield from _check_ordered_trials(books, given)


def _check_ordered_trials(books, given):
    trials = defaultdict(list)
    for name, versions in books.versions_of.items():
        if any(it["status"] == "in_trial" for it in versions):
            trials[versions[0]["customer_id"]].append(name)
    for user_id, names in trials.items():
        ordered = [name for name in names if name in books.checkouts]
        if len(ordered) > 1:
            yield Complaint("wrong_order", user_id, "the trials", f"{ordered} were each granted")
        for name in ordered:
            due = _trial_credits(books, books.versions_of[name][-1], books.checkouts[name].lines)
            if due and not given[name] and _is_only_theirs(books, user_id, name) and len(names) == 1:
                yield Complaint("lost", user_id, f"trial {name}", f"gave no credits, not {due}")
    for name, checkout in books.checkouts.items():
        has_begun = any(name in names for names in trials.values())
        if checkout.fields.get("trial") and checkout.is_completed and not has_begun:
            yield Complaint("wrong_order", checkout.user_id, f"checkout {name}", "began no trial")


def check_free_plans(books, stored):
    """Each free term earns once: by its invoice if it has one, and otherwise by itself."""
    given, invoiced = _given(stored, "free_plan"), defaultdict(list)
    for invoice in books.invoices.values():
        for line in invoice["line_items"]:
            if line["entity_type"] == "plan_item_price" and not books.prices[line["entity_id"]]["price"]:
                invoiced[line["subscription_id"]].append((line["date_from"], line["date_to"]))
    for name in given.keys() | books.checkouts.keys() & books.subscriptions.keys():
        terms = {
            it["current_term_start"]: sum(books.setting_of(each, "credits") for each in items_of(it))
            for it in books.versions_of[name]
            if _is_in_a_free_term(books, it)
            and not any(
                start - HOUR <= it["current_term_start"] < end - HOUR for start, end in invoiced[name]
            )
        }
        subscription, most = books.subscriptions[name], sum(terms.values())
        user_id = subscription["customer_id"]
        # The clock can leap over a term, so only the first and the present one have surely been seen.
        seen = {subscription.get("current_term_start")} if _is_in_a_free_term(books, subscription) else set()
        first = books.versions_of[name][0]
        if (
            name in books.checkouts
            and books.checkouts[name].is_completed
            and _is_in_a_free_term(books, first)
        ):
            seen.add(first["created_at"])
        least = sum(terms.get(start, 0) for start in seen) if _is_only_theirs(books, user_id, name) else 0
        if not least <= given[name] <= most:
            kind = "lost" if given[name] < least else "doubled"
            detail = f"gave {given[name]} credits for {len(terms)} free terms, not {least} to {most}"
            yield Complaint(kind, user_id, f"subscription {name}", detail)


def _given(stored, kind):
    """By subscription."""
    given = Counter()
    for lot in stored.free_lots:
        if lot["source_kind"] == kind and lot["given"]:
            given[lot["source_id"].split()[0]] += lot["given"]
    return given


def _trial_credits(books, subscription, items=None):
    return sum(books.setting_of(it, "trial_credits") or 0 for it in items or items_of(subscription))


def _is_in_a_free_term(books, subscription):
    is_running = subscription["status"] in ("active", "non_renewing") and not subscription["deleted"]
    is_free = not any(books.prices[it]["price"] for it in items_of(subscription))
    return is_running and is_free and "current_term_start" in subscription


def _is_only_theirs(books, user_id, subscription_id):
    """After a merge or a move, another's trial may have counted. A deleted customer keeps nothing."""
    journal = books.journal
    is_merged = len(journal.ids_of(journal.account_of(user_id))) > 1
    is_in_a_move = (
        any(it.receiver == user_id for it in journal.moves.values()) or subscription_id in journal.moves
    )
    return not (is_merged or is_in_a_move or books.is_deleted(user_id))
