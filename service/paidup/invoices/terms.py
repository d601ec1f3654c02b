"""Works out a line's terms from the catalog. They freeze once its invoice is paid. No I/O."""

from collections import Counter
from collections.abc import Iterable
from fractions import Fraction

from msgspec.structs import replace

from paidup.entitlements.model import Terms
from paidup.entitlements.periods import DAY, UNITS, add_periods, periods_covered
from paidup.infra.limits import MAX_CREDITS
from paidup.invoices.catalog import InvalidCreditMetadata, Offer, offer_of
from paidup.invoices.model import MirroredInvoice
from paidup.invoices.subscription_terms import Term
from paidup.providers.chargebee.records import Invoice, Item, ItemPrice, Line, Subscription

_EARNING_TYPES = ("plan_item_price", "addon_item_price", "charge_item_price", "plan", "addon")
# A period that is paid for within this of its start is paid on time.
_LATE_AFTER_SECONDS = DAY


def earning_lines(invoice: Invoice) -> dict[str, int]:
    """Return the position of each line that can earn, by a key that survives changes to the invoice.

    Line ids are optional, so the key is the item price and a count.
    """
    seen: Counter[str] = Counter()
    positions = {}
    lines = invoice.line_items
    for position in sorted(range(len(lines)), key=lambda at: (lines[at].date_from, lines[at].id or "")):
        line = lines[position]
        if line.entity_id and line.entity_type in _EARNING_TYPES and not line.metered:
            seen[line.entity_id] += 1
            positions[f"{line.entity_id}#{seen[line.entity_id]}"] = position
    return positions


def price_id_of(key: str) -> str:
    return key.rpartition("#")[0]


def terms_of(
    line: Line, price: ItemPrice | None, item: Item | None, paid_at: int, promised: Terms | None = None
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
        units *= periods_covered(line.date_from, line.date_to, *_period_of(price, offer.is_monthly))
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
    terms: Terms,
    line: Line,
    period: tuple[int, int],
    mirrored: MirroredInvoice,
    subscription: Subscription,
    subscription_terms: Iterable[Term],
) -> Terms:
    """Set `term_end` if staff have moved the end of the line's term."""
    if _was_replaced_before_it_began(line, mirrored):
        return replace(terms, term_end=None)
    invoice = mirrored.invoice
    billed_at = max(invoice.raised_at, subscription.started_at or 0)
    for term in subscription_terms if terms.ends_with_period else ():
        start, end = term.starts_at, term.ends_at
        # Months that are paid for are granted even if the term is cut short, so only an extension counts.
        is_for_one_term = end >= period[1] if terms.is_monthly else Fraction(terms.units) <= _quantity(line)
        # Excludes a line for the next term, or for the time by which this term was extended.
        has_begun = period[0] == start or period[0] <= billed_at + _LATE_AFTER_SECONDS
        is_since_billed = term.version // 1000 >= invoice.raised_at
        if is_since_billed and is_for_one_term and has_begun and start <= period[0] < end:
            terms = replace(terms, term_end=None if end == period[1] else end)
    return terms


def terms_paid_in_advance(invoice: Invoice, line: Line, others: Iterable[MirroredInvoice]) -> Terms | None:
    """Return the terms of the advance line whose credit paid this one, after an early start."""
    for other in others if invoice.applied_credits and line.is_recurring else ():
        if invoice.id in other.paid_invoice_ids:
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


def _quantity(line: Line) -> Fraction:
    return Fraction(line.quantity_in_decimal or (1 if line.quantity is None else line.quantity))


def _period_of(price: ItemPrice | None, is_monthly: bool) -> tuple[int, str]:
    """The time for which the price gives its `credits`."""
    if is_monthly:
        return 1, "month"
    return (price.period or 1, price.period_unit or "") if price else (0, "")
