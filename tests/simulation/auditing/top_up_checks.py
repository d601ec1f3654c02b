"""Whether an automatic top-up bought only what its user agreed to, when it was needed, and backed off."""

from collections import defaultdict
from datetime import UTC, datetime

from tests.simulation.auditing.credit_checks import CLOCK_SLACK
from tests.simulation.auditing.journal import FAILED
from tests.simulation.auditing.promises import DAY, HOUR
from tests.simulation.auditing.report import Complaint

MAX_DECLINES_A_DAY = 3


def check_purchases(books, stored):
    payments, purchases = {it["orderId"]: it for it in books.payments.values()}, defaultdict(list)
    for name, checkout in sorted(books.checkouts.items(), key=lambda it: it[1].at):
        if checkout.is_automatic and (name in payments or name in books.raised_for):
            purchases[checkout.user_id].append((name, checkout.at, payments.get(name)))
    for user_id, theirs in purchases.items():
        for position, (name, at, payment) in enumerate(theirs):
            earlier = theirs[:position]
            for detail in (
                *_check_consent(books, stored, user_id, name, at, earlier),
                *_check_pace(books, user_id, at, payment, earlier),
            ):
                yield Complaint("wrong_top_up", user_id, f"checkout {name}", detail)


async def check_none_is_due(books, stored, client):
    """At rest, a top-up that is on has nothing to buy, unless money went back, and none is under way."""
    journal, complaints = books.journal, []
    for user_id, consents in journal.consents.items():
        if not consents or len(journal.ids_of(journal.account_of(user_id))) > 1 or books.is_deleted(user_id):
            continue
        usage = (await client.call("GetCurrentUsage", user_id=user_id)).usage
        top_up, problem = usage.auto_top_up, None
        payments = [it for it in books.payments.values() if it.get("customerId") == user_id]
        shown = {name: getattr(top_up, name) for name in consents[-1].fields}
        if consents[-1].answered_at and shown != consents[-1].fields:
            problem = f"is {shown}, but was set to {consents[-1].fields}"
        elif top_up.state == "buying" and all(it["status"] in ("SETTLED", *FAILED) for it in payments):
            is_unknown = stored.has_finding(user_id, "charge_unknown")
            problem = None if is_unknown else "is buying, though no payment is under way"
        elif top_up.state == "on" and usage.balance + usage.held < top_up.threshold:
            is_untouched = not any(
                journal.returned(it).total for it in payments if it["status"] != "DECLINED"
            )
            if is_untouched and not _has_lost_credits(books, user_id):
                problem = f"is on, but the balance is {usage.balance}, below {top_up.threshold}"
        if problem:
            complaints.append(Complaint("wrong_top_up", user_id, "the top-up", problem))
    return complaints


def _has_lost_credits(books, user_id):
    return any(
        it["issued_credit_notes"] or it["id"] in books.journal.disturbed
        for it in books.invoices.values()
        if user_id in books.owners_of(it)
    )


def _check_consent(books, stored, user_id, name, at, earlier):
    consents = [
        it.fields for it in _in_force(books.journal.consents[user_id], at) if it.fields["item_price_id"]
    ]
    if not consents:
        yield "was bought while no top-up was set"
        return
    for invoice in books.raised_for.get(name, ()):
        bought = [(line["entity_id"], line["quantity"]) for line in invoice["line_items"]]
        if not any(bought == [(it["item_price_id"], 1)] for it in consents):
            yield f"bought {bought}, but {consents} was set"
    this_month = [it for it, since, payment in earlier if _month(since) == _month(at) and _is_paid(payment)]
    if len(this_month) >= (cap := max(it["max_per_month"] for it in consents)):
        yield f"was bought after {len(this_month)} others that month, with a limit of {cap}"
    balances = stored.balances_of[user_id]
    around = [0, *(it for since, it in balances if since < at - CLOCK_SLACK)][-1:]
    around += [it for since, it in balances if abs(since - at) <= CLOCK_SLACK]
    if min(around) >= (threshold := max(it["threshold"] for it in consents)):
        yield f"was bought at a balance of {min(around)}, with a threshold of {threshold}"


def _check_pace(books, user_id, at, payment, earlier):
    declines = [(since, it) for _, since, it in earlier if it and it["status"] == "DECLINED"]
    if sum(since > at - DAY for since, _ in declines) >= MAX_DECLINES_A_DAY:
        yield f"was tried after {MAX_DECLINES_A_DAY} declines within a day"
    if not earlier:
        return
    last_name, last_at, last = earlier[-1]
    if last and last["status"] not in FAILED and not books.journal.returned(last).total:
        invoices = books.raised_for.get(last_name)
        if not invoices or invoices[0]["date"] > at + CLOCK_SLACK:
            yield f"was bought while {last_name} was under way"
    if last and last["status"] == "DECLINED" and payment and _card(payment) == _card(last):
        journal = books.journal
        deeds = [
            *journal.card_changes[user_id],
            *(it.answered_at or it.at for it in journal.consents[user_id]),
        ]
        # By Primer's clock alone, as all three can fall within a fraction of a second.
        has_paid_since = any(
            _card(it) == _card(last) and _is_paid(it) and _time(last) < _time(it) < _time(payment)
            for it in books.payments.values()
        )
        if at < last_at + HOUR and not (has_paid_since or any(last_at <= it < at for it in deeds)):
            yield f"was tried {at - last_at:.0f} seconds after {last_name} was declined"


def _in_force(consents, at):
    """The last one that was answered before then, and any that may have taken its place."""
    made = [it for it in consents if it.at <= at]
    sure = [place for place, it in enumerate(made) if it.answered_at and it.answered_at < at]
    return made[max(sure, default=0) :]


def _is_paid(payment):
    """None stands for a purchase that the user's credit in Chargebee paid."""
    return payment is None or payment["status"] not in FAILED


def _card(payment):
    return payment["paymentMethod"].get("analyticsId")


def _time(payment):
    return datetime.fromisoformat(payment["date"] + "Z").timestamp()


def _month(at):
    return f"{datetime.fromtimestamp(at, UTC):%Y-%m}"
