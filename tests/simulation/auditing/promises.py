"""What a customer was promised for an invoice's lines: how many credits, when, and for how long."""

from dataclasses import dataclass
from datetime import UTC, datetime
from fractions import Fraction

from dateutil.relativedelta import relativedelta

HOUR, DAY = 3600, 86_400
PARKED_SECONDS = 300 * DAY
# Months differ in length by this much.
MONTH_SLACK = 3 * DAY + HOUR


@dataclass(frozen=True)
class Promise:
    """For one line, if all of its `cost` is kept. `least` and `most` differ only for a part period."""

    cost: int | Fraction
    least: Fraction
    most: Fraction
    # Of credits that come month by month: the least and the most that are due by now.
    due: tuple[Fraction, Fraction] | None = None


def promise_of(books, invoice, line):
    cost = line["amount"] - line.get("discount_amount", 0) + line.get("tax_amount", 0)
    if invoice["waivers"]:
        cost *= Fraction(invoice["total"], invoice["total"] + sum(invoice["waivers"]))
    if "entity_id" not in line:
        return Promise(cost, Fraction(0), Fraction(0))
    price = books.prices[line["entity_id"]]
    credits = Fraction(books.setting_of(price["id"], "credits") or 0) * line["quantity"]
    if price["item_type"] == "charge":
        return Promise(cost, credits, credits)
    whole = line["quantity"] * books.price_when_bought(line)
    paid_for = Fraction(line["amount"], whole) if whole else Fraction(1)
    if books.setting_of(price["id"], "credits_interval") != "month":
        periods = _periods(line, paid_for, period_of(price))
        return Promise(cost, credits * min(periods), credits * max(periods))
    paid_for *= price["period"] * {"month": 1, "year": 12}[price["period_unit"]]
    months = _periods(line, paid_for, relativedelta(months=1))
    start = _real_start(books, invoice, line)
    slack = HOUR if start == line["date_from"] else MONTH_SLACK
    if len(months) == 1:
        due = [_months_between(start, books.now + shift) + 1 for shift in (-slack, slack)]
    else:  # The short month of a part period is its first.
        to_come = [_months_between(max(start + 1, books.now + it), line["date_to"]) for it in (-slack, slack)]
        due = [min(months) - to_come[0], max(months) - to_come[1]]
    least_due = credits * due[0] * _share_of_seats_kept(books, invoice, line)
    return Promise(cost, credits * min(months), credits * max(months), (least_due, credits * due[1]))


def _share_of_seats_kept(books, invoice, line):
    """A seat that is given up earns nothing in the months that follow."""
    notes = [it for it in books.notes_of[invoice["id"]] if it["reason_code"] == "subscription_change"]
    credited = [it for note in notes for it in note["line_items"] if it.get("entity_id") == line["entity_id"]]
    given_up = sum(it["quantity"] for it in credited if it["quantity"] < line["quantity"])
    return Fraction(max(0, line["quantity"] - given_up), line["quantity"])


def _periods(line, paid_for, period):
    """How many periods the line is for: by what it cost and, if that is not whole, by its dates too."""
    first, last = _moment(line["date_from"]), _moment(line["date_to"])
    whole = 0
    while last - period * (whole + 1) >= first:
        whole += 1
    end, start = last - period * whole, last - period * (whole + 1)
    seconds, length = int((end - first).total_seconds()), int((end - start).total_seconds())
    by_dates = whole + Fraction(seconds, length)
    if paid_for.denominator == 1 and abs(by_dates - paid_for) * length <= MONTH_SLACK:
        return [paid_for]
    # Dates that some time zone or anchor day would make whole are promised as whole.
    off_a_day = abs(seconds - round(seconds / DAY) * DAY)
    if off_a_day <= HOUR + 1 and length - seconds <= MONTH_SLACK + 1:
        return [paid_for, by_dates, whole + 1]
    return [paid_for, by_dates]


def lifetime_of(books, invoice, line):
    """The earliest and the latest that the line's credits may expire, or None if they last."""
    rule = books.setting_of(line["entity_id"], "credits_expire") if "entity_id" in line else None
    first_paid, last_paid = books.paid_between(invoice)
    if isinstance(rule, int):
        return first_paid + rule * DAY - HOUR, last_paid + rule * DAY + HOUR
    if rule != "period_end" or line["date_to"] <= line["date_from"]:
        return None
    start, length = _real_start(books, invoice, line), line["date_to"] - line["date_from"]
    slack = HOUR if start == line["date_from"] else MONTH_SLACK
    end = books.journal.term_end(invoice.get("subscription_id"), start + length, slack)
    earliest, latest = end - slack, end + slack
    if last_paid > start + DAY - slack:
        period = (_moment(last_paid) + period_of(books.prices[line["entity_id"]])).timestamp()
        latest = max(latest, period + MONTH_SLACK, last_paid + length + MONTH_SLACK)
    if first_paid > start + DAY + slack:
        earliest = max(earliest, first_paid + min(length, 28 * DAY) - HOUR)
    return earliest, latest


def ended_term(books, invoice):
    """When its term ended, if all of its credits would have expired with that."""
    ends = []
    for line in invoice["line_items"]:
        if "entity_id" not in line or books.setting_of(line["entity_id"], "credits_expire") != "period_end":
            return None
        end = _real_start(books, invoice, line) + line["date_to"] - line["date_from"]
        ends.append(max(end, books.journal.term_end(invoice.get("subscription_id"), end, HOUR)))
    return max(ends, default=None)


def period_of(price):
    return relativedelta(**{f"{price['period_unit']}s": price["period"]})


def _real_start(books, invoice, line):
    """A parked subscription starts when it is paid, and its invoice may keep the dates of a year on."""
    started_at = books.subscriptions.get(invoice.get("subscription_id"), {}).get("started_at")
    billed_from = min(each["date_from"] for each in invoice["line_items"])
    if invoice.get("first_invoice") and started_at and billed_from > invoice["date"] + PARKED_SECONDS:
        return line["date_from"] - (billed_from - started_at)
    return line["date_from"]


def _months_between(start, end):
    passed = relativedelta(_moment(max(start, end)), _moment(start))
    return passed.years * 12 + passed.months


def _moment(seconds):
    return datetime.fromtimestamp(int(seconds), UTC)
