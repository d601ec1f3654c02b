"""Experiments at Chargebee on orders, coupons, plan changes, trials, billing details and invoices' PDFs."""

from collections.abc import AsyncIterator, Awaitable, Callable
from datetime import timedelta
from functools import partial

import msgspec

from paidup.doctor.probe.fixtures import ProbeSite
from paidup.doctor.results import FAULT, NOTE, OK, Result, skipped
from paidup.infra.clock import to_unix
from paidup.providers import currencies
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.records import CreditNote, Invoice, SubscriptionItem, SubscriptionToChange
from paidup.providers.chargebee.responses import read_wrapped
from paidup.providers.errors import Rejected
from paidup.providers.transport import Parameters, path_of
from paidup.providers.wire import Word, decode

ORDER, CHANGE, SCHEDULED = "an order with several lines", "a change's estimate", "a change at the term's end"
DUES, WAIVER = "due invoices", "a waiver"
COUPON, DISCOUNT = "a refused coupon", "a manual discount"
TRIAL, FREE, BILLING_INFO, PDF = "a trial", "a free plan", "billing details", "an invoice's PDF"
# What a fault in each means for the person who runs paidup.
_ADVICE = {
    ORDER: "Such an order would be paid too much or too little. Sell one line at a time.",
    CHANGE: "An upgrade would be paid too much or too little. Do not offer plan changes.",
    SCHEDULED: "A downgrade could not be shown or undone. Do not offer plan changes.",
    DUES: "A downgrade would be accepted while an invoice is past due.",
    WAIVER: "A customer whose price rose while they paid would get too few credits, or none.",
    COUPON: "paidup could not tell a bad coupon from another refusal. Do not offer coupons.",
    DISCOUNT: "A coupon that runs out between quote and payment is made up for on one invoice only.",
    TRIAL: "A trial would not be free. Do not offer trials.",
    FREE: "Do not offer a free plan.",
    BILLING_INFO: "Users could not set their address, which tax depends on.",
    PDF: "Users could not download their invoices.",
}
# Proration moves with the clock, so each of two credited lines, and its tax, may round the other way.
_ROUNDING = 4


class _Line(msgspec.Struct, frozen=True, order=True):
    entity_id: Word = ""
    amount: int = 0
    discount_amount: int = 0


class _Document(msgspec.Struct):
    id: Word = ""
    total: int = 0
    amount_due: int = 0
    line_items: tuple[_Line, ...] = ()


class _Estimate(msgspec.Struct):
    invoice_estimate: _Document | None = None


class _Item(msgspec.Struct):
    item_price_id: Word


class _Subscription(msgspec.Struct):
    status: Word = "missing"
    has_scheduled_changes: bool = False
    subscription_items: tuple[_Item, ...] = ()


class _Customer(msgspec.Struct):
    billing_address: dict[str, object] = {}


class _Download(msgspec.Struct):
    download_url: str = ""
    valid_till: int = 0


class _Reply(msgspec.Struct):
    """Only what the experiments compare, from any of their replies."""

    invoice: _Document | None = None
    estimate: _Estimate = msgspec.field(default_factory=_Estimate)
    subscription: _Subscription = msgspec.field(default_factory=_Subscription)
    customer: _Customer = msgspec.field(default_factory=_Customer)
    download: _Download = msgspec.field(default_factory=_Download)


# One subscription: ordered, paid, upgraded, and then downgraded at the term's end


async def order_and_changes(site: ProbeSite) -> AsyncIterator[Result]:
    # Created first, so that they are deleted after the customer.
    addon_id, top_up_id, yearly_id = (
        await site.addon_price(),
        await site.top_up_price(),
        await site.yearly_price(),
    )
    name = await site.customer("order")
    order = _items(site.price_id, addon_id, top_up_id) | {"subscription_items[quantity][1]": 2}
    try:
        estimate, invoice = (
            await _estimate(site, name, order),
            (await _subscribe(site, name, "", order)).invoice,
        )
    except Rejected as refusal:
        yield _fault(ORDER, f"Refused: {refusal}")
        invoice = None
    else:
        yield _compare(ORDER, estimate, invoice, 0)
    if invoice is None:
        for result in skipped("Needs an invoice", PDF, DUES, WAIVER, CHANGE, SCHEDULED):
            yield result
        return
    yield await _unless_refused(PDF, partial(_pdf, site, invoice.id))
    yield await _unless_refused(DUES, partial(_due_invoices, site, name))
    yield await _unless_refused(WAIVER, partial(_waiver, site, invoice.id))
    await site.post(*site.payment(await site.get(Invoice, invoice.id)))
    yield await _unless_refused(CHANGE, partial(_change_now, site, name, yearly_id))
    yield await _unless_refused(SCHEDULED, partial(_change_later, site, name))


async def _pdf(site: ProbeSite, invoice_id: str) -> Result:
    reply = await _post(site, path_of("invoices", invoice_id, "pdf"), {"disposition_type": "inline"})
    minutes = round((reply.download.valid_till - to_unix(site.now)) / 60)
    if not reply.download.download_url.startswith(("https://", "http://")) or minutes < 1:
        return _fault(PDF, "There is no link, or it has already expired")
    return Result(PDF, OK, f"A link that lasts {minutes} minutes", "The probe does not open it.")


async def _due_invoices(site: ProbeSite, subscription_id: str) -> Result:
    if (await site.get(SubscriptionToChange, subscription_id)).due_invoices_count:
        return Result(DUES, OK, "A subscription counts them")
    return Result(DUES, NOTE, "A subscription does not count its unpaid invoice", _ADVICE[DUES])


async def _waiver(site: ProbeSite, invoice_id: str) -> Result:
    invoice = await site.get(Invoice, invoice_id)
    amount = currencies.chargebee_unit(invoice.currency_code)
    note = read_wrapped(await site.post("/credit_notes", forms.waiver(invoice, amount, None)), CreditNote)
    if (
        not note.is_waiver
        or (await site.get(Invoice, invoice_id)).amount_due != (invoice.amount_due or 0) - amount
    ):
        return _fault(WAIVER, "The credit note lost its text, or did not lower what is due")
    return Result(WAIVER, OK, "It lowers what is due, and keeps its text")


async def _change_now(site: ProbeSite, subscription_id: str, price_id: str) -> Result:
    items = [SubscriptionItem(item_price_id=price_id)]
    form = forms.change(items, at_term_end=False)
    asked = forms.change_estimate(subscription_id, items, at_term_end=False)
    preview = await _post(site, "/estimates/update_subscription_for_items", asked)
    made = await _post(site, path_of("subscriptions", subscription_id, "update_for_items"), form)
    return _compare(CHANGE, preview.estimate.invoice_estimate, made.invoice, _ROUNDING)


async def _change_later(site: ProbeSite, subscription_id: str) -> Result:
    path = partial(path_of, "subscriptions", subscription_id)
    form = forms.change([SubscriptionItem(item_price_id=site.price_id)], at_term_end=True)
    made = await _post(site, path("update_for_items"), form)
    if made.invoice or not made.subscription.has_scheduled_changes:
        return _fault(SCHEDULED, "It is not scheduled")
    later = _read(await site.read(path("retrieve_with_scheduled_changes"))).subscription
    if [item.item_price_id for item in later.subscription_items] != [site.price_id]:
        return _fault(SCHEDULED, "The scheduled items cannot be read")
    if (await _post(site, path("remove_scheduled_changes"), {})).subscription.has_scheduled_changes:
        return _fault(SCHEDULED, "It is still scheduled after its removal")
    return Result(SCHEDULED, OK, "It is scheduled, read and removed")


def _compare(name: str, estimate: _Document | None, invoice: _Document | None, tolerance: int) -> Result:
    if estimate is None or invoice is None:
        return _fault(name, f"No invoice is {'estimated' if invoice else 'raised'} at once")
    if abs(estimate.amount_due - invoice.amount_due) > tolerance:
        return _fault(name, f"The estimate is {estimate.amount_due}, but {invoice.amount_due} is due")
    if sorted(estimate.line_items) != sorted(invoice.line_items):
        return _fault(name, "The invoice has other lines than its estimate")
    return Result(name, OK, "The invoice has the lines and the amount of its estimate")


# What makes an order cheaper or free


async def reductions(site: ProbeSite) -> AsyncIterator[Result]:
    free_id = await site.free_price()
    name = await site.customer("reduced")
    yield await _unknown_coupon(site, name)
    yield await _unless_refused(DISCOUNT, partial(_manual_discount, site, name))
    yield await _unless_refused(TRIAL, partial(_trial, site, name))
    yield await _unless_refused(FREE, partial(_free_plan, site, name, free_id))


async def _unknown_coupon(site: ProbeSite, customer_id: str) -> Result:
    try:
        await _estimate(site, customer_id, _items(site.price_id) | {"coupon_ids[0]": f"{site.name}-none"})
    except Rejected as refusal:
        if refusal.parameter.startswith("coupon_ids"):
            return Result(COUPON, OK, f"The refusal names coupon_ids: {refusal}")
        return _fault(COUPON, f"The refusal does not name coupon_ids: {refusal}")
    return _fault(COUPON, "An unknown coupon is accepted")


async def _manual_discount(site: ProbeSite, customer_id: str) -> Result:
    """The coupon is only estimated, because one that has been redeemed cannot be deleted."""
    order = _items(site.price_id)
    quoted = await _estimate(site, customer_id, order | {"coupon_ids[0]": await site.coupon()})
    amount = sum(line.discount_amount for line in quoted.line_items) if quoted else 0
    if quoted is None or not amount:
        return _fault(DISCOUNT, "The estimate's lines show no discount for a coupon")
    discount = forms.discounts(
        [{"apply_on": "invoice_amount", "duration_type": "one_time", "amount": amount}], recur=True
    )
    try:
        invoice = (await _subscribe(site, customer_id, "-discount", {**order, **discount})).invoice
    except Rejected as refusal:
        advice = f"{_ADVICE[DISCOUNT]} If you offer coupons, turn on manual discounts in Chargebee."
        return Result(DISCOUNT, NOTE, f"Refused: {refusal}", advice)
    if invoice is None or invoice.total != quoted.total:
        saw = f"The total is {quoted.total} with a coupon, but {invoice and invoice.total} with its amount"
        return _fault(DISCOUNT, saw)
    return Result(DISCOUNT, OK, "It gives the same total as a coupon")


async def _trial(site: ProbeSite, customer_id: str) -> Result:
    order = _items(site.price_id) | {"trial_end": to_unix(site.now + timedelta(days=14))}
    made = await _subscribe(site, customer_id, "-trial", order)
    if made.invoice or made.subscription.status != "in_trial":
        return _fault(TRIAL, _describe(made))
    return Result(TRIAL, OK, _describe(made))


async def _free_plan(site: ProbeSite, customer_id: str, price_id: str) -> Result:
    made = await _subscribe(site, customer_id, "-free", _items(price_id))
    if made.subscription.status != "active" or (made.invoice and made.invoice.total):
        return _fault(FREE, _describe(made))
    return Result(FREE, OK, _describe(made))


def _describe(made: _Reply) -> str:
    invoice = f"an invoice for {made.invoice.total}" if made.invoice else "no invoice"
    return f"The subscription is {made.subscription.status}, with {invoice}"


# Billing details


async def billing_details(site: ProbeSite) -> AsyncIterator[Result]:
    yield await _unless_refused(BILLING_INFO, partial(_replace_address, site))


async def _replace_address(site: ProbeSite) -> Result:
    path = path_of("customers", await site.customer("address"), "update_billing_info")
    country = {"billing_address[country]": "DE"}
    first = (await _post(site, path, country | {"billing_address[city]": "Berlin"})).customer
    if first.billing_address.get("city") != "Berlin":
        return _fault(BILLING_INFO, "An address is not saved")
    if "city" in (await _post(site, path, country)).customer.billing_address:
        advice = "A user cannot clear a field, so an old one may stay on their invoices."
        return Result(BILLING_INFO, NOTE, "An update keeps the fields that it leaves out", advice)
    return Result(BILLING_INFO, OK, "An update erases the fields that it leaves out")


def _items(*price_ids: str) -> dict[str, str | int]:
    return {f"subscription_items[item_price_id][{row}]": price_id for row, price_id in enumerate(price_ids)}


async def _estimate(site: ProbeSite, customer_id: str, order: Parameters) -> _Document | None:
    path = path_of("customers", customer_id, "create_subscription_for_items_estimate")
    return (await _post(site, path, {**order, "invoice_immediately": "true"})).estimate.invoice_estimate


async def _subscribe(site: ProbeSite, customer_id: str, suffix: str, order: Parameters) -> _Reply:
    form = {"id": customer_id + suffix, "auto_collection": "off", "invoice_immediately": "true", **order}
    return await _post(site, path_of("customers", customer_id, "subscription_for_items"), form)


async def _post(site: ProbeSite, path: str, form: Parameters) -> _Reply:
    return _read(await site.post(path, form))


def _read(body: bytes) -> _Reply:
    return decode(body, _Reply, "Chargebee's reply")


async def _unless_refused(name: str, experiment: Callable[[], Awaitable[Result]]) -> Result:
    try:
        return await experiment()
    except Rejected as refusal:
        return _fault(name, f"Refused: {refusal}")


def _fault(name: str, saw: str) -> Result:
    return Result(name, FAULT, saw, _ADVICE[name])
