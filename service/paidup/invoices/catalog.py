"""Works out what a line earns from the catalog's metadata. A price's keys override its item's. No I/O."""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from fractions import Fraction

from msgspec.structs import replace

from paidup.entitlements.model import Terms
from paidup.entitlements.periods import DAY, UNITS, add_periods, periods_covered
from paidup.infra.errors import PaidupError
from paidup.infra.limits import MAX_CREDITS
from paidup.invoices.billing_reason import SAME_TERM_SECONDS
from paidup.invoices.mirror import SubscriptionTerms, Term
from paidup.invoices.model import MirroredInvoice, earning_lines
from paidup.providers.chargebee.records import CatalogEntry, Invoice, Item, ItemPrice, Line

_MAX_LASTING_DAYS = 36_500


class InvalidCreditMetadata(PaidupError):
    """The catalog does not say, in a form that we can read, what a line earns."""


@dataclass(frozen=True)
class Offer:
    credits: int
    lasts_days: int | None = None
    ends_with_period: bool = False
    # `credits` is for each month, whatever the price's billing period.
    is_monthly: bool = False
    # False if there is no `credits` key, which is not the same as a zero.
    is_stated: bool = True


def offer_of(price: ItemPrice | None, item: Item | None) -> Offer:
    if price is None:
        raise InvalidCreditMetadata("Chargebee has no such item price")
    entries: list[CatalogEntry] = [price, item] if item else [price]
    given = _look_up("credits", entries)
    if given is None and item is None and price.item_id:
        raise InvalidCreditMetadata(f"Chargebee has no item {price.item_id}")
    if given is None:
        return Offer(0, is_stated=False)
    credits = _whole_number(given[1], 0, MAX_CREDITS)
    if credits is None:
        raise _malformed("credits", *given, "a whole number from 0 up")

    interval = _look_up("credits_interval", entries) if credits else None
    if interval and str(interval[1]).strip().lower() not in ("month", "monthly"):
        raise _malformed("credits_interval", *interval, '"month"')
    is_monthly = interval is not None

    expiry = _look_up("credits_expire", entries) if credits else None
    word = re.sub(r"[ -]", "_", str(expiry[1]).strip().lower()) if expiry else "never"
    if expiry is None or word in ("never", "period_end"):
        return Offer(credits, ends_with_period=word == "period_end", is_monthly=is_monthly)
    if days := _whole_number(expiry[1], 1, _MAX_LASTING_DAYS):
        return Offer(credits, lasts_days=days, is_monthly=is_monthly)
    raise _malformed("credits_expire", *expiry, '"never", "period_end" or a number of days')


def trial_credits_of(price: ItemPrice, item: Item | None) -> int:
    given = _look_up("trial_credits", [price, item] if item else [price])
    credits = _whole_number(given[1], 0, MAX_CREDITS) if given else 0
    if given and credits is None:
        raise _malformed("trial_credits", *given, "a whole number from 0 up")
    return credits or 0


def trial_needs_card(price: ItemPrice, item: Item | None) -> bool:
    return _is_true("trial_needs_card", [price, item] if item else [price])


def is_for_sale(price: ItemPrice) -> bool:
    """Ignores the item's metadata, or a price made for staff would be sold with the item's others."""
    return _is_true("for_sale", [price])


def _is_true(name: str, entries: list[CatalogEntry]) -> bool:
    mark = _look_up(name, entries)
    return mark is not None and str(mark[1]).strip().lower() in ("true", "yes", "1")


def _look_up(name: str, entries: list[CatalogEntry]) -> tuple[CatalogEntry, object] | None:
    for entry in entries:
        if not isinstance(entry.metadata, dict | None):
            raise InvalidCreditMetadata(f"the metadata of {entry.NAME} {entry.id} is not a JSON object")
        values = [value for key, value in (entry.metadata or {}).items() if key.strip().lower() == name]
        if len(values) > 1:
            raise InvalidCreditMetadata(
                f"the metadata of {entry.NAME} {entry.id} gives {name} more than once"
            )
        if values:
            return entry, values[0]
    return None


def _whole_number(value: object, least: int, most: int) -> int | None:
    if isinstance(value, float) and value.is_integer():
        value = int(value)
    # "1,000" and "1.000" are refused: each means one in some countries and a thousand in others.
    if isinstance(value, str) and re.fullmatch(r"[0-9]{1,18}", value.strip()):
        value = int(value)
    return value if type(value) is int and least <= value <= most else None


def _malformed(name: str, entry: CatalogEntry, value: object, expected: str) -> InvalidCreditMetadata:
    return InvalidCreditMetadata(f"{name} on {entry.NAME} {entry.id} is {str(value)[:40]!r}, not {expected}")


# A line's terms, which freeze once its invoice is paid

# A period that is paid for within this of its start is paid on time.
_LATE_AFTER_SECONDS = DAY


def terms_of(
    line: Line,
    price: ItemPrice | None,
    item: Item | None,
    paid_at: int,
    promised: Terms | None = None,
    subscription_terms: Iterable[Term] = (),
) -> Terms:
    """Return a line's terms. Those `promised` for the same purchase override the catalog."""
    if promised and price:
        offer = Offer(promised.rate, promised.lasts_days, promised.ends_with_period, promised.is_monthly)
    else:
        offer = offer_of(price, item)
    assert price is not None
    is_setup_fee = not line.is_recurring and price.item_type in ("plan", "addon")
    if is_setup_fee or (item and item.metered):
        return Terms(0, "0")
    if offer.credits == 0:
        return Terms(0, "0", is_unstated=not offer.is_stated)
    units = _quantity(line)
    has_periods = line.is_recurring and price.item_type != "charge"
    if has_periods:
        if price.period_unit not in UNITS:
            raise InvalidCreditMetadata(f"its billing period, {price.period_unit!r}, is not known")
        units *= _periods_billed(line, _period_of(price, offer.is_monthly), subscription_terms)
    if offer.credits * units > MAX_CREDITS:
        raise InvalidCreditMetadata(f"one line would earn more than {MAX_CREDITS} credits")
    terms = Terms(
        offer.credits,
        str(units),
        ends_with_period=offer.ends_with_period,
        is_monthly=offer.is_monthly and has_periods,
        lasts_days=offer.lasts_days,
    )
    return (
        replace(terms, expires_at=promised.expires_at)
        if promised
        else starting_at(paid_at, terms, line, price)
    )


def starting_at(moment: int, terms: Terms, line: Line, price: ItemPrice | None) -> Terms:
    """Start the expiry from this moment. Credits that are paid for late last a full period."""
    if terms.lasts_days:
        return replace(terms, expires_at=moment + terms.lasts_days * DAY)
    length = line.date_to - line.date_from
    is_late = length > 0 and moment > line.date_from + min(_LATE_AFTER_SECONDS, length // 2)
    if not (terms.ends_with_period and is_late):
        return terms
    one_period = add_periods(moment, *_period_of(price, terms.is_monthly))
    return replace(terms, expires_at=one_period if terms.is_monthly else max(one_period, moment + length))


def with_term_end(
    terms: Terms, line: Line, period: tuple[int, int], mirrored: MirroredInvoice, known: SubscriptionTerms
) -> Terms:
    """Set `term_end` if staff have moved the end of the line's term."""
    if _was_replaced_before_it_began(line, mirrored):
        return replace(terms, term_end=None)
    invoice = mirrored.invoice
    billed_at = max(invoice.raised_at, known.subscription.started_at or 0)
    since_billed = [it for it in known.terms if it.version // 1000 >= invoice.raised_at]
    # If the line is the rest of a term, one that begins with it was opened by the next change of plan.
    ends_a_term = any(it.starts_at < period[0] and it.ends_at == period[1] for it in since_billed)
    for term in since_billed if terms.ends_with_period else ():
        start, end = term.starts_at, term.ends_at
        if ends_a_term and start == period[0]:
            continue
        # The rest of a term that was extended can be longer than a period.
        is_rest_of_it = start + SAME_TERM_SECONDS < period[0] <= billed_at + SAME_TERM_SECONDS
        is_short = is_rest_of_it or Fraction(terms.units) <= _quantity(line)
        # Months that are paid for are granted even if the term is cut short, so only an extension counts.
        is_for_one_term = end >= period[1] if terms.is_monthly else is_short
        # Excludes a line for the next term.
        has_begun = period[0] == start or period[0] <= billed_at + _LATE_AFTER_SECONDS
        if is_for_one_term and has_begun and start <= period[0] < end:
            terms = replace(terms, term_end=None if end == period[1] else end)
        # A paid extension is known by ending with its term. `term_end` remembers that for later moves.
        # If the term moved again before it was paid, only its broken period tells it from an advance line.
        was_extension = terms.term_end or Fraction(terms.units) % (_quantity(line) or 1) != 0
        is_extension = end == period[1] or (was_extension and (end > period[1] or not terms.is_monthly))
        is_billed_in_it = start <= billed_at + SAME_TERM_SECONDS
        if is_billed_in_it and is_extension and not has_begun and start < period[0] < end:
            terms = replace(terms, term_end=end)
    return terms


def terms_paid_in_advance(
    invoice: Invoice, line: Line, others: Iterable[MirroredInvoice], known: SubscriptionTerms | None
) -> Terms | None:
    """Return the terms of the advance line whose credit paid this one, after an early start."""
    if not (invoice.applied_credits and line.is_recurring):
        return None
    is_a_later_term = False
    if known and (started_at := known.subscription.started_at):
        billed_from = min(it.date_from for it in invoice.line_items if it.entity_id == line.entity_id)
        is_a_later_term = billed_from > max(started_at, known.subscription.trial_end or 0) + SAME_TERM_SECONDS
    for other in others:
        # A first invoice may keep its far dates, which would make every later term seem early.
        if invoice.id in other.paid_invoice_ids and not (is_a_later_term and other.invoice.first_invoice):
            for key, position in earning_lines(other.invoice).items():
                advance = other.invoice.line_items[position]
                if (
                    advance.entity_id == line.entity_id
                    and other.invoice.subscription_of(advance) == invoice.subscription_of(line)
                    and advance.date_from > line.date_from + DAY
                ):
                    terms = other.terms.get(key)
                    return None if terms and terms.is_unstated else terms
    return None


def _was_replaced_before_it_began(line: Line, mirrored: MirroredInvoice) -> bool:
    """Whether a change of plan credited back an advance line. The term is then the new plan's."""
    return line.date_from > mirrored.invoice.raised_at + _LATE_AFTER_SECONDS and any(
        (credited.entity_id, credited.date_from) == (line.entity_id, line.date_from)
        for note in mirrored.live_notes
        if note.reason_code == "subscription_change"
        for credited in note.line_items
    )


def _periods_billed(line: Line, period: tuple[int, str], subscription_terms: Iterable[Term]) -> Fraction:
    """Prorate by the line's term if known: one that ends on 28 February may have begun on 31 January."""
    by_dates = periods_covered(line.date_from, line.date_to, *period)
    for term in subscription_terms:
        is_rest_of_it = term.starts_at + SAME_TERM_SECONDS < line.date_from < line.date_to == term.ends_at
        if is_rest_of_it and periods_covered(term.starts_at, term.ends_at, *period) == 1:
            return max(by_dates, Fraction(line.date_to - line.date_from, term.ends_at - term.starts_at))
    return by_dates


def _quantity(line: Line) -> Fraction:
    return Fraction(line.quantity_in_decimal or (1 if line.quantity is None else line.quantity))


def _period_of(price: ItemPrice | None, is_monthly: bool) -> tuple[int, str]:
    """The time for which the price gives its `credits`."""
    if is_monthly:
        return 1, "month"
    return (price.period or 1, price.period_unit or "") if price else (0, "")
