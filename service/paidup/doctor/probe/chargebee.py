"""Experiments at Chargebee."""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta

from paidup.doctor.probe.fixtures import ProbeSite
from paidup.doctor.results import FAULT, NOTE, OK, SKIPPED, Result, Verdict, skipped
from paidup.infra.clock import to_unix
from paidup.infra.settings import Settings
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import (
    Estimate,
    Invoice,
    Snapshots,
    Subscription,
    SubscriptionItem,
    Transaction,
)
from paidup.providers.chargebee.responses import read_error, read_event, read_snapshots, read_wrapped
from paidup.providers.errors import Rejected
from paidup.providers.transport import Parameters, path_of

ADVANCE, START = "advance invoice", "early start"
_WORKAROUND = "create subscriptions that start at once instead of parking them, and cancel the unpaid ones."
_UNDOCUMENTED = "Chargebee does not promise this, and a live site may refuse it. Do not build on it."
SALE, REPEAT, RESUME = "selling a plan", "repeated subscription id", "undoing a cancellation"
TAX, TOP_UP = "tax without an address", "a top-up's estimate"
_UNFULFILLED = "Each plan that is paid for would end as the finding checkout_not_fulfilled."
_READS_FIRST = (
    "paidup waits out its timeout and reads the invoice before it repeats a write. A part payment that "
    "Chargebee takes longer over could be recorded twice: keep PAIDUP_PROVIDER_TIMEOUT_SECONDS generous."
)
_TIME_FILTERS = "time filters"


# A parked subscription: can it be invoiced in advance, and what does starting it do to that invoice?


async def parked_checkout(site: ProbeSite) -> AsyncIterator[Result]:
    await site.create_plan()
    subscription = await site.parked_subscription(await site.customer("checkout"))
    path = path_of("subscriptions", subscription.id, "charge_future_renewals")
    try:
        reply = await site.post(path, {"terms_to_charge": 1, "invoice_immediately": "true"})
    except Rejected as refusal:
        advice = f"As Chargebee documents. With a checkout of your own, {_WORKAROUND}"
        yield Result(ADVANCE, NOTE, f"Refused for a future subscription: {refusal}", advice)
        return
    yield Result(ADVANCE, OK, "A future subscription can be invoiced", _UNDOCUMENTED)
    advance = read_wrapped(reply, Invoice)
    await site.post(*site.payment(advance))
    yield await _start_early(site, subscription, advance)


async def _start_early(site: ProbeSite, subscription: Subscription, advance: Invoice) -> Result:
    path, refusals = path_of("subscriptions", subscription.id, "update_for_items"), []
    # In the saga's order.
    for spelling, start_date in (("a timestamp", to_unix(site.now)), ("0", 0)):
        try:
            reply = read_snapshots(await site.post(path, {"start_date": start_date}))
        except Rejected as refusal:
            refusals.append(f"start_date as {spelling}: {refusal}")
            continue
        if (status := (await site.get(Subscription, subscription.id)).status) != "active":
            saw = f"With start_date as {spelling}, the subscription is {status}"
            return Result(START, FAULT, saw, f"paidup cannot start a parked subscription here: {_WORKAROUND}")
        verdict, outcome, advice = await _advance_invoice_outcome(site, advance, reply)
        saw = f"Started with start_date as {spelling}. The paid advance invoice is {outcome}"
        return Result(START, verdict, saw, advice, tuple(refusals))
    if (await site.get(Subscription, subscription.id)).status != "future":
        return Result(START, SKIPPED, "Something else started it first", "Stop the service; try again.")
    fix = f"Each parked subscription would end as the finding activation_refused: {_WORKAROUND}"
    return Result(START, FAULT, "Refused", fix, tuple(refusals))


async def _advance_invoice_outcome(
    site: ProbeSite, before: Invoice, reply: Snapshots
) -> tuple[Verdict, str, str]:
    after = await site.get(Invoice, before.id)
    # The list lags, and the reply may not hold everything, so both are asked.
    listed = [
        read_wrapped(row, Invoice)
        for row in await site.rows("invoices", {"customer_id[is]": before.customer_id})
    ]
    others = {
        invoice.id: invoice
        for invoice in (*listed, *reply.invoices)
        if invoice.id != before.id and invoice.customer_id == before.customer_id
    }.values()
    is_credited = bool(reply.credit_notes or after.issued_credit_notes) or not after.is_paid
    if is_credited and others and all(invoice.is_paid for invoice in others):
        return OK, "credited back and replaced", "paidup moves the credits over in one step."
    if is_credited:
        fix = f"The customer would lose the credits that they paid for: {_WORKAROUND}"
        return FAULT, "credited back, and no paid invoice replaces it", fix
    if others:
        fix = (
            "paidup grants the credits once, but each parked subscription leaves the finding "
            f"second_first_invoice for a person. To avoid that, {_WORKAROUND}"
        )
        return FAULT, "kept, and a second invoice is raised for the same term", fix
    is_moved = [line.date_from for line in after.line_items] != [line.date_from for line in before.line_items]
    return OK, "kept, with new dates" if is_moved else "kept as it was", "paidup grants its credits once."


# What CreateCheckout sells: the estimate, a subscription under our id, and cancelling it


async def plan_checkout(site: ProbeSite, chargebee: Chargebee) -> AsyncIterator[Result]:
    name = await site.customer("sale")
    items = [SubscriptionItem(item_price_id=site.price_id)]
    estimate = (
        await chargebee.estimate_subscription(name, forms.subscription_estimate(items))
    ).invoice_estimate
    path = path_of("customers", name, "subscription_for_items")
    form = forms.subscription(name, items)
    try:
        made = read_snapshots(await site.post(path, form))
    except Rejected as refusal:
        yield Result(SALE, FAULT, f"Refused: {refusal}", _UNFULFILLED)
        for result in skipped("Needs a subscription", TAX, REPEAT, RESUME):
            yield result
        return
    yield _sale(estimate, next(iter(made.invoices), None))
    yield _tax(estimate)

    if repeat := await site.refusal_of(path, form):
        yield Result(REPEAT, OK, f"Refused: {repeat}", "So one checkout never makes two.")
    else:
        yield Result(REPEAT, FAULT, "Accepted", "After a lost reply, a plan may be invoiced twice.")
    yield await _cancel_and_resume(site, name)


def _sale(estimate: Estimate | None, invoice: Invoice | None) -> Result:
    if estimate is None or invoice is None:
        fix = "Have Chargebee invoice a new subscription at once, and not keep it as unbilled charges."
        return Result(SALE, FAULT, "No invoice is raised at once", fix)
    if estimate.amount_due != invoice.amount_due:
        saw = f"The estimate is {estimate.amount_due}, but the invoice is for {invoice.amount_due}"
        return Result(SALE, FAULT, saw, "Each checkout would pay too much or too little.")
    return Result(SALE, OK, "Invoiced at once, for the amount of its estimate")


def _tax(estimate: Estimate | None) -> Result:
    """The probe's customer has no address."""
    lines = estimate.line_items if estimate else ()
    if any(line.is_taxed for line in lines):
        return Result(TAX, OK, "Taxed all the same")
    if estimate and estimate.may_lack_tax:
        return Result(TAX, OK, "The site taxes, and says so", "A buyer with no country is refused.")
    if reasons := sorted({line.tax_exempt_reason for line in lines} - {""}):
        return Result(TAX, OK, f"Not taxed: {', '.join(reasons)}", "If this site taxes, report that.")
    advice = "If this site taxes, give every customer a country before they buy: paidup cannot tell."
    return Result(TAX, NOTE, "Not taxed, and no reason is given", advice)


async def _cancel_and_resume(site: ProbeSite, subscription_id: str) -> Result:
    for action, form, wanted in (
        ("cancel_for_items", {"cancel_option": "end_of_term"}, "non_renewing"),
        ("remove_scheduled_cancellation", {}, "active"),
    ):
        fix = "Do not offer CancelSubscription or ResumeSubscription to users."
        try:
            reply = await site.post(path_of("subscriptions", subscription_id, action), form)
        except Rejected as refusal:
            return Result(RESUME, FAULT, f"{action} is refused: {refusal}", fix)
        if (status := read_wrapped(reply, Subscription).status) != wanted:
            return Result(RESUME, FAULT, f"After {action}, it is {status}", fix)
    return Result(RESUME, OK, "It is non_renewing, and then active again")


async def top_up_estimate(site: ProbeSite, chargebee: Chargebee) -> AsyncIterator[Result]:
    # Created first, so that it is deleted after the customer.
    price_id = await site.top_up_price()
    invoice = await site.invoice("credit")
    await site.post(*site.payment(invoice))
    credit = (invoice.total or 0) // 10
    note: Parameters = {
        "reference_invoice_id": invoice.id,
        "type": "refundable",
        "total": credit,
        "reason_code": "other",
    }
    await site.post("/credit_notes", note)
    order = (invoice.customer_id, [SubscriptionItem(item_price_id=price_id)], invoice.currency_code)
    estimate = (await chargebee.estimate_charge(forms.charge_estimate(*order))).invoice_estimate
    form = forms.charge(site.name, *order)
    raised = read_wrapped(await site.post("/invoices/create_for_charge_items_and_charges", form), Invoice)
    if estimate and estimate.amount_due == raised.amount_due:
        yield Result(TOP_UP, OK, "It allows for the customer's credit, as the invoice does")
    else:
        saw = f"With credit in hand it is {estimate and estimate.amount_due}, but {raised.amount_due} is due"
        yield Result(TOP_UP, NOTE, saw, "Such a buyer gets the credits, and the finding overpayment.")


# Recording, refunding and undoing payments


async def second_payment(site: ProbeSite) -> AsyncIterator[Result]:
    name, invoice = "paying a paid invoice", await site.invoice("twice")
    await site.post(*site.payment(invoice))
    if refusal := await site.refusal_of(*site.payment(invoice, "b")):
        yield Result(name, OK, f"Refused: {refusal}", "paidup reads the invoice again after any refusal.")
    else:
        advice = (
            "paidup reads the invoice first and leaves a paid one alone. But if staff pay it in that same "
            "moment, the surplus settles a later invoice."
        )
        yield Result(name, NOTE, "Accepted, as an excess payment", advice)


async def references_and_dates(site: ProbeSite) -> AsyncIterator[Result]:
    name, invoice = "reference numbers", await site.invoice("references")
    path, form = site.payment(invoice, in_part=True)
    recorded = await site.get(Transaction, read_wrapped(await site.post(path, form), Transaction).id)
    if recorded.reference_number != form["transaction[reference_number]"]:
        fix = "After a lost reply, paidup would not know its own payment. Do not go live on this site."
        yield Result(name, FAULT, "A reference does not come back as it was sent", fix)
    elif refusal := await site.refusal_of(path, form):
        yield Result(name, OK, f"A repeated one is refused: {refusal}", "paidup sends each once.")
    else:
        advice = "paidup looks for its reference on the invoice before it writes."
        yield Result(name, OK, "A repeated one is recorded again", advice)

    name, saw = "payment dates", "A date before the invoice's is"
    early = site.payment(invoice, "b", in_part=True, date=site.now - timedelta(days=2))
    if refusal := await site.refusal_of(*early):
        yield Result(name, OK, f"{saw} refused: {refusal}", "paidup then sends no date.")
    else:
        yield Result(name, OK, f"{saw} accepted", "paidup sends the settlement's date.")


async def record_refund(site: ProbeSite, settings: Settings) -> AsyncIterator[Result]:
    name, invoice = "recording a refund", await site.invoice("refund")
    paid = read_wrapped(await site.post(*site.payment(invoice)), Invoice)
    date, configured = max(to_unix(site.now), paid.date), settings.chargebee_refund_reason
    for reason in [configured] if configured else [None, forms.FALLBACK_REASON]:
        form = forms.refund(paid, f"{paid.customer_id}-b", paid.total or 0, date, False, reason)
        if not (refusal := await site.refusal_of(path_of("invoices", paid.id, "record_refund"), form)):
            break
    if refusal:
        fix = (
            "Each refund would take the credits back but leave a finding. If the site demands a reason, set "
            "PAIDUP_CHARGEBEE_REFUND_REASON to one of its credit note reason codes, spelt exactly."
        )
        yield Result(name, FAULT, f"Refused: {refusal}", fix)
    else:
        yield Result(name, OK, "Accepted", "paidup records Primer's refunds this way.")


async def undo_payment(site: ProbeSite, settings: Settings) -> AsyncIterator[Result]:
    name, invoice = "undoing a payment", await site.invoice("undo")
    payment_id = read_wrapped(await site.post(*site.payment(invoice)), Transaction).id
    remove = path_of("invoices", invoice.id, "remove_payment")
    delete = path_of("transactions", payment_id, "delete_offline_transaction")
    if refusal := await site.refusal_of(remove, {"transaction[id]": payment_id}):
        saw = f"It cannot be removed: {refusal}"
    elif refusal := await site.refusal_of(delete, {"comment": "Made by paidup's probe."}):
        saw = f"It is removed, but cannot be deleted: {refusal}"
    elif not (await site.get(Invoice, invoice.id)).is_payable:
        saw = "It is removed and deleted, but the invoice is not due again"
    else:
        advice = "paidup does this when a settling payment fails."
        yield Result(name, OK, "It is removed and deleted, and the invoice is due again", advice)
        return
    if settings.paid_status == "settling":
        fix = "Each settling payment that fails would need a person. Set PAIDUP_PAID_STATUS=settled."
        yield Result(name, FAULT, saw, fix)
    else:
        yield Result(name, NOTE, saw, "paidup needs this only with PAIDUP_PAID_STATUS=settling.")


# Idempotency keys


async def repeated_key(site: ProbeSite) -> AsyncIterator[Result]:
    name, invoice = "repeated key", await site.invoice("repeat")
    for _ in range(2):
        await site.post(*site.payment(invoice, in_part=True), f"{site.name}-repeat")
    if len((await site.get(Invoice, invoice.id)).successful_payments) == 1:
        yield Result(name, OK, "The first answer is replayed", "paidup keeps its key after a timeout.")
    else:
        yield Result(name, NOTE, "The work is done again", _READS_FIRST)


async def key_after_error(site: ProbeSite) -> AsyncIterator[Result]:
    """Fail for a missing customer, create the customer, and repeat the key."""
    name, key = "key after an error", f"{site.name}-error"
    request = path_of("customers", f"{site.name}-error"), {"auto_collection": "off"}, key
    if not await site.refusal_of(*request):
        yield Result(name, SKIPPED, "Chargebee accepted a change to a customer that does not exist")
        return
    await site.customer("error")
    refusal = await site.refusal_of(*request)
    saw = f"The key is spent: {refusal}" if refusal else "The request runs afresh"
    yield Result(name, OK, saw, "paidup takes a new key after an error.")


async def key_in_flight(site: ProbeSite) -> AsyncIterator[Result]:
    name, invoice = "key in flight", await site.invoice("race")
    request = *site.payment(invoice, in_part=True), f"{site.name}-race"
    # Both requests must end before the clean-up.
    outcomes = await asyncio.gather(site.send(*request), site.send(*request), return_exceptions=True)
    replies = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    first, second = sorted(replies, key=lambda reply: reply.status)
    site.body_of(first)
    if len((await site.get(Invoice, invoice.id)).successful_payments) > 1:
        yield Result(name, NOTE, "Of two requests at once, both are recorded", _READS_FIRST)
    elif second.status != 200:
        saw = f"Of two requests at once, one is refused: {second.status} {read_error(second.body)[0]}"
        yield Result(name, OK, saw, "paidup takes that for an unknown outcome, and reads again.")
    else:
        saw = "Two requests at once are recorded once: the second waited, or they did not overlap"
        yield Result(name, OK, saw, "paidup gets the first answer.")


# The event list's time filters, which the poller depends on


async def time_filters(site: ProbeSite) -> AsyncIterator[Result]:
    # Any listed event will do. The probe's own may take minutes to be listed.
    rows = await site.rows("events", {"limit": 1, "sort_by[desc]": "occurred_at"})
    if not rows:
        yield Result(_TIME_FILTERS, SKIPPED, "No event is listed yet", "Try again in five minutes.")
        return
    event = read_event(rows[0])
    at = event.occurred_at

    async def finds(operator: str, value: str | int) -> bool:
        found = await site.rows("events", {"id[is]": event.id, f"occurred_at[{operator}]": value})
        return any(read_event(row).id == event.id for row in found)

    works = await finds("after", at - 1) and await finds("between", f"[{at - 1},{at + 1}]")
    if not works or await finds("after", at + 1):
        fix = "The poller could miss events, or reread them without end. Do not go live on this site."
        yield Result(_TIME_FILTERS, FAULT, "The event list does not follow its time filters", fix)
        return
    edges = (("after", at), ("before", at), ("between", f"[{at},{at}]"))
    saw = [f"`{name}` {'includes' if await finds(name, value) else 'excludes'} it" for name, value in edges]
    yield Result(_TIME_FILTERS, OK, f"The boundary: {', '.join(saw)}", "paidup overlaps its windows.")
