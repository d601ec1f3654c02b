"""A plan as CreateCheckout sells it: the estimate, the subscription under our id, and cancelling it."""

from collections.abc import AsyncIterator

from paidup.operations.doctor.probe.bench import Bench
from paidup.operations.doctor.results import Result, Verdict, skipped
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.reading import read_snapshots, read_wrapped
from paidup.providers.chargebee.records import Estimate, Invoice, Subscription
from paidup.providers.errors import Rejected
from paidup.providers.transport import Parameters, path_of

SALE, REPEAT, KEEPING = "selling a plan", "repeated subscription id", "undoing a cancellation"
TAX, TOP_UP = "tax without an address", "a top-up's estimate"
_UNFULFILLED = "Each plan that is paid for would end as the finding checkout_not_fulfilled."


async def plan_checkout(bench: Bench, chargebee: Chargebee) -> AsyncIterator[Result]:
    name = await bench.customer("sale")
    estimate = await chargebee.estimate_subscription(name, bench.price_id, 1)
    path = path_of("customers", name, "subscription_for_items")
    form = forms.subscription(name, bench.price_id, 1)
    try:
        made = read_snapshots(await bench.post(path, form))
    except Rejected as refusal:
        yield Result(SALE, Verdict.FAULT, f"Refused: {refusal}", _UNFULFILLED)
        for result in skipped("Needs a subscription", TAX, REPEAT, KEEPING):
            yield result
        return
    yield _sale(estimate, next(iter(made.invoices), None))
    yield _tax(estimate)

    if repeat := await bench.refusal_of(path, form):
        yield Result(REPEAT, Verdict.OK, f"Refused: {repeat}", "So one checkout never makes two.")
    else:
        yield Result(REPEAT, Verdict.FAULT, "Accepted", "After a lost reply, a plan may be invoiced twice.")
    yield await _cancel_and_keep(bench, name)


def _sale(estimate: Estimate | None, invoice: Invoice | None) -> Result:
    if estimate is None or invoice is None:
        fix = "Have Chargebee invoice a new subscription at once, and not keep it as unbilled charges."
        return Result(SALE, Verdict.FAULT, "No invoice is raised at once", fix)
    if estimate.amount_due != invoice.amount_due:
        saw = f"The estimate is {estimate.amount_due}, but the invoice is for {invoice.amount_due}"
        return Result(SALE, Verdict.FAULT, saw, "Each checkout would pay too much or too little.")
    return Result(SALE, Verdict.OK, "Invoiced at once, for the amount of its estimate")


def _tax(estimate: Estimate | None) -> Result:
    """The probe's customer has no address."""
    lines = estimate.line_items if estimate else ()
    if any(line.is_taxed for line in lines):
        return Result(TAX, Verdict.OK, "Taxed all the same")
    if estimate and estimate.may_lack_tax:
        return Result(TAX, Verdict.OK, "The site taxes, and says so", "A buyer with no country is refused.")
    if reasons := sorted({line.tax_exempt_reason for line in lines} - {""}):
        return Result(TAX, Verdict.OK, f"Not taxed: {', '.join(reasons)}", "If this site taxes, report that.")
    advice = "If this site taxes, give every customer a country before they buy: paidup cannot tell."
    return Result(TAX, Verdict.NOTE, "Not taxed, and no reason is given", advice)


async def top_up_estimate(bench: Bench, chargebee: Chargebee) -> AsyncIterator[Result]:
    # Made first, so that it is deleted after its customer.
    price_id = await bench.top_up_price()
    invoice = await bench.invoice("credit")
    await bench.post(*bench.payment(invoice))
    credit = (invoice.total or 0) // 10
    note: Parameters = {
        "reference_invoice_id": invoice.id,
        "type": "refundable",
        "total": credit,
        "reason_code": "other",
    }
    await bench.post("/credit_notes", note)
    estimate = await chargebee.estimate_charge(invoice.customer_id, price_id, 1, invoice.currency_code)
    form = forms.charge(bench.name, invoice.customer_id, price_id, 1, invoice.currency_code)
    raised = read_wrapped(await bench.post("/invoices/create_for_charge_items_and_charges", form), Invoice)
    if estimate and estimate.amount_due == raised.amount_due:
        yield Result(TOP_UP, Verdict.OK, "It allows for the customer's credit, as the invoice does")
    else:
        saw = f"With credit in hand it is {estimate and estimate.amount_due}, but {raised.amount_due} is due"
        yield Result(TOP_UP, Verdict.NOTE, saw, "Such a buyer gets the credits, and the finding overpayment.")


async def _cancel_and_keep(bench: Bench, subscription_id: str) -> Result:
    for action, form, wanted in (
        ("cancel_for_items", {"cancel_option": "end_of_term"}, "non_renewing"),
        ("remove_scheduled_cancellation", {}, "active"),
    ):
        fix = "Do not offer CancelSubscription or ResumeSubscription to users."
        try:
            reply = await bench.post(path_of("subscriptions", subscription_id, action), form)
        except Rejected as refusal:
            return Result(KEEPING, Verdict.FAULT, f"{action} is refused: {refusal}", fix)
        if (status := read_wrapped(reply, Subscription).status) != wanted:
            return Result(KEEPING, Verdict.FAULT, f"After {action}, it is {status}", fix)
    return Result(KEEPING, Verdict.OK, "It is non_renewing, and then active again")
