"""A subscription's terms: their dates, billing for them, and crediting back what is unused."""

from collections import defaultdict
from collections.abc import Iterable
from datetime import UTC, datetime
from itertools import pairwise

from paidup.devtools.sandbox.chargebee import discounts
from paidup.devtools.sandbox.chargebee.credit_notes import credit_back
from paidup.devtools.sandbox.chargebee.invoices import raise_invoice
from paidup.devtools.sandbox.chargebee.lines import new_line, prorate, resized
from paidup.devtools.sandbox.chargebee.params import Params
from paidup.devtools.sandbox.chargebee.periods import add_periods
from paidup.devtools.sandbox.chargebee.site import BilledLine, Site
from paidup.devtools.sandbox.clock import DAY_SECONDS
from paidup.devtools.sandbox.wire import Json

LONGEST_DAYS = {"day": 1, "week": 7, "month": 31, "year": 366}


def term_boundaries(site: Site, subscription: Json, start: int, terms: int) -> list[int]:
    """`start`, then the ends of the next `terms` terms. All dates are in UTC."""
    return boundaries_from(site.schedules[subscription["id"]].anchor, subscription, start, terms)


def boundaries_from(anchor: int, subscription: Json, start: int, terms: int) -> list[int]:
    period, unit = subscription["billing_period"], subscription["billing_period_unit"]
    count = (start - anchor) // (period * LONGEST_DAYS[unit] * DAY_SECONDS)
    boundaries = [start]
    while len(boundaries) <= terms:
        end = add_periods(anchor, period * count, unit)
        if end > start:
            boundaries.append(end)
        count += 1
    return boundaries


def bill_terms(site: Site, subscription_id: str, start: int, terms: int = 1) -> str | None:
    """Invoices whole terms from `start`, and moves the next billing date past them."""
    subscription = site.get("subscription", subscription_id)
    boundaries = term_boundaries(site, subscription, start, terms)
    lines = term_lines(site, subscription, boundaries)
    set_next_billing(site, subscription, boundaries[-1])
    return _bill(site, subscription, lines, in_advance=start > site.now or terms > 1)


def aligned_end(site: Site, params: Params, subscription: Json, start: int) -> int | None:
    """Where calendar billing cuts a monthly plan's first term short."""
    day = site.switches.calendar_billing_day
    is_delayed = params.choice("billing_alignment_mode", ("immediate", "delayed")) == "delayed"
    if (
        not day
        or is_delayed
        or (subscription["billing_period"], subscription["billing_period_unit"]) != (1, "month")
    ):
        return None
    end = int(datetime.fromtimestamp(start, UTC).replace(day=day, hour=0, minute=0, second=0).timestamp())
    return end if end > start else add_periods(end, 1, "month")


def lines_until_aligned(site: Site, subscription: Json, start: int, end: int) -> list[Json]:
    whole = end - add_periods(end, -1, "month")
    return [
        _item_line(site, item, prorate(item["amount"], end - start, whole), start, end)
        for item in subscription["subscription_items"]
    ]


def bill_until_aligned(site: Site, subscription_id: str, end: int) -> str | None:
    site.schedules[subscription_id].anchor = end
    subscription = site.update("subscription", subscription_id, current_term_end=end, next_billing_at=end)
    lines = lines_until_aligned(site, subscription, subscription["current_term_start"], end)
    return _bill(site, subscription, lines, in_advance=False)


def set_next_billing(site: Site, subscription: Json, at: int) -> None:
    renews = subscription["status"] != "non_renewing"
    site.update("subscription", subscription["id"], next_billing_at=at if renews else None)


def term_lines(site: Site, subscription: Json, boundaries: list[int]) -> list[Json]:
    if site.switches.advance_invoice_lines == "per_term":
        spans = [(1, date_from, date_to) for date_from, date_to in pairwise(boundaries)]
    else:
        spans = [(len(boundaries) - 1, boundaries[0], boundaries[-1])]
    return [
        _item_line(site, item, item["amount"] * count, date_from, date_to)
        for item in subscription["subscription_items"]
        for count, date_from, date_to in spans
    ]


def bill_part_of_term(
    site: Site, subscription: Json, items: list[Json], start: int, end: int, prorated: bool = True
) -> str | None:
    usual_end = site.schedules[subscription["id"]].unmoved_term_end or subscription["current_term_end"]
    whole = usual_end - subscription["current_term_start"]
    part = end - start if prorated else whole
    lines = [_item_line(site, item, prorate(item["amount"], part, whole), start, end) for item in items]
    return _bill(site, subscription, lines, in_advance=False, within_term=True)


def bill_extension(site: Site, subscription: Json, old_end: int) -> str | None:
    """Invoices the time added to the term, at the rate of a period that starts at `old_end`."""
    end = subscription["current_term_end"]
    period = boundaries_from(old_end, subscription, old_end, 1)[1] - old_end
    lines = [
        _item_line(site, item, prorate(item["amount"], end - old_end, period), old_end, end)
        for item in subscription["subscription_items"]
    ]
    return _bill(site, subscription, lines, in_advance=False, within_term=True)


def bill_charges(site: Site, subscription: Json) -> str | None:
    """Invoices the charge items that are waiting, if there are any."""
    return _bill(site, subscription, [], in_advance=False, within_term=True)


def credit_unused(site: Site, billed: Iterable[BilledLine], reason_code: str, since: int) -> list[str]:
    """Credits back the part of each line that lies after `since`. Returns the notes' ids."""
    lines_by_invoice: defaultdict[str, list[Json]] = defaultdict(list)
    for each in billed:
        invoice = live_invoice(site, each.invoice_id)
        lines = invoice.get("line_items", ()) if invoice else ()
        line = next((line for line in lines if line.get("id") == each.line_id), None)
        if line is None or each.date_to <= since:
            continue
        start = max(since, each.date_from)
        amount = prorate(each.amount, each.date_to - start, each.date_to - each.date_from)
        unused = {"quantity": each.quantity, "date_from": start, "date_to": each.date_to}
        lines_by_invoice[each.invoice_id].append(resized(line, amount) | unused)
    return [
        note_id
        for invoice_id, lines in lines_by_invoice.items()
        for note_id in credit_back(site, invoice_id, lines, reason_code)
    ]


def credit_after(site: Site, subscription_id: str, reason_code: str, since: int) -> list[str]:
    """Credits back what was billed for the time after `since`, and keeps the rest as billed."""
    schedule = site.schedules[subscription_id]
    note_ids = credit_unused(site, schedule.billed, reason_code, since)
    schedule.billed = [line for line in schedule.billed if line.date_from < since]
    for line in schedule.billed:
        if line.date_to > since:
            line.amount -= prorate(line.amount, line.date_to - since, line.date_to - line.date_from)
            line.date_to = since
    return note_ids


def credit_everything(site: Site, subscription_id: str, reason_code: str, since: int) -> list[str]:
    schedule = site.schedules[subscription_id]
    billed, schedule.billed, schedule.advance_invoice_id = schedule.billed, [], None
    return credit_unused(site, billed, reason_code, since)


def live_invoice(site: Site, invoice_id: str | None) -> Json | None:
    """The invoice, unless it has been voided or deleted."""
    invoice = site.find("invoice", invoice_id)
    return invoice if invoice and invoice.get("status") != "voided" else None


def _item_line(site: Site, item: Json, amount: int, date_from: int, date_to: int) -> Json:
    price = site.get("item_price", item["item_price_id"])
    return new_line(site, price, item["quantity"], amount, date_from, date_to)


def _bill(
    site: Site, subscription: Json, lines: list[Json], in_advance: bool, within_term: bool = False
) -> str | None:
    """Adds the waiting charges and takes off the discounts. None where no invoice is raised."""
    schedule = site.schedules[subscription["id"]]
    charges = _take_charges(site, subscription["id"])
    everything = [line | {"subscription_id": subscription["id"]} for line in [*lines, *charges]]
    if not any(line["amount"] or site.switches.zero_value_invoices for line in everything):
        return None
    everything, listed = discounts.use_on_subscription(site, subscription["id"], everything, within_term)
    invoice_id = raise_invoice(
        site,
        subscription["customer_id"],
        subscription["currency_code"],
        everything,
        subscription.get("net_term_days"),
        subscription_id=subscription["id"],
        recurring=True,
        first_invoice=not schedule.has_invoices,
        has_advance_charges=in_advance,
        po_number=subscription.get("po_number"),
        **listed,
    )
    schedule.has_invoices = True
    names = ("id", "entity_id", "quantity", "amount", "date_from", "date_to")
    term_start = subscription.get("current_term_start", site.now)
    schedule.billed = [each for each in schedule.billed if each.date_to > term_start]
    schedule.billed += [BilledLine(invoice_id, *(line[name] for name in names)) for line in lines]
    return invoice_id


def _take_charges(site: Site, subscription_id: str) -> list[Json]:
    """A charge item is billed once, and is then listed in `charged_items`, not with the recurring items."""
    schedule = site.schedules[subscription_id]
    charges, schedule.charges = schedule.charges, []
    if charges:
        earlier = site.get("subscription", subscription_id).get("charged_items", ())
        latest = [{"item_price_id": item["item_price_id"], "last_charged_at": site.now} for item in charges]
        by_price = {each["item_price_id"]: each for each in [*earlier, *latest]}
        site.update("subscription", subscription_id, charged_items=list(by_price.values()))
    return [_item_line(site, item, item["amount"], site.now, site.now) for item in charges]
