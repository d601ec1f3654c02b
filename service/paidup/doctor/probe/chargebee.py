"""A parked checkout: is it invoiced in advance, and what does starting it do to that invoice?

A plan as CreateCheckout sells it: the estimate, the subscription under our id, and cancelling it.

What Chargebee allows when a payment is recorded, refunded and undone.

What Chargebee does with an idempotency key that it has seen.

Whether the time filters of Chargebee's event list work as the poller needs.
"""

import asyncio
from collections.abc import AsyncIterator
from datetime import timedelta

from paidup.doctor.probe.fixtures import Fixtures
from paidup.doctor.results import Result, Verdict, skipped
from paidup.infra.clock import to_unix
from paidup.infra.settings import Settings
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.client import Chargebee
from paidup.providers.chargebee.records import Estimate, Invoice, Snapshots, Subscription, Transaction
from paidup.providers.chargebee.responses import read_error, read_event, read_snapshots, read_wrapped
from paidup.providers.errors import Rejected
from paidup.providers.transport import Parameters, path_of

ADVANCE, START = "advance invoice", "early start"
_INSTEAD = "create subscriptions that start at once instead of parking them, and cancel the unpaid ones."
_UNDOCUMENTED = "Chargebee does not promise this, and a live site may refuse it. Do not build on it."
SALE, REPEAT, KEEPING = "selling a plan", "repeated subscription id", "undoing a cancellation"
TAX, TOP_UP = "tax without an address", "a top-up's estimate"
_UNFULFILLED = "Each plan that is paid for would end as the finding checkout_not_fulfilled."
_READS_FIRST = (
    "paidup waits out its timeout and reads the invoice before it repeats a write. A part payment that "
    "Chargebee takes longer over could be recorded twice: keep PAIDUP_PROVIDER_TIMEOUT_SECONDS generous."
)
NAME = "time filters"


async def parked_checkout(bench: Fixtures) -> AsyncIterator[Result]:
    await bench.stock()
    subscription = await bench.parked_subscription(await bench.customer("checkout"))
    path = path_of("subscriptions", subscription.id, "charge_future_renewals")
    try:
        reply = await bench.post(path, {"terms_to_charge": 1, "invoice_immediately": "true"})
    except Rejected as refusal:
        advice = f"As Chargebee documents. With a checkout of your own, {_INSTEAD}"
        yield Result(ADVANCE, Verdict.NOTE, f"Refused for a future subscription: {refusal}", advice)
        return
    yield Result(ADVANCE, Verdict.OK, "A future subscription can be invoiced", _UNDOCUMENTED)
    advance = read_wrapped(reply, Invoice)
    await bench.post(*bench.payment(advance))
    yield await _start(bench, subscription, advance)


async def _start(bench: Fixtures, subscription: Subscription, advance: Invoice) -> Result:
    path, refusals = path_of("subscriptions", subscription.id, "update_for_items"), []
    # In the saga's order.
    for spelling, start_date in (("a timestamp", to_unix(bench.now)), ("0", 0)):
        try:
            reply = read_snapshots(await bench.post(path, {"start_date": start_date}))
        except Rejected as refusal:
            refusals.append(f"start_date as {spelling}: {refusal}")
            continue
        if (status := (await bench.get(Subscription, subscription.id)).status) != "active":
            saw = f"With start_date as {spelling}, the subscription is {status}"
            return Result(
                START, Verdict.FAULT, saw, f"paidup cannot start a parked subscription here: {_INSTEAD}"
            )
        verdict, fate, advice = await _fate(bench, advance, reply)
        saw = f"Started with start_date as {spelling}. The paid advance invoice is {fate}"
        return Result(START, verdict, saw, advice, tuple(refusals))
    if (await bench.get(Subscription, subscription.id)).status != "future":
        return Result(
            START, Verdict.SKIPPED, "Something else started it first", "Stop the service; try again."
        )
    fix = f"Each parked subscription would end as the finding activation_refused: {_INSTEAD}"
    return Result(START, Verdict.FAULT, "Refused", fix, tuple(refusals))


async def _fate(bench: Fixtures, before: Invoice, reply: Snapshots) -> tuple[Verdict, str, str]:
    after = await bench.get(Invoice, before.id)
    # The list lags, and the reply may not hold everything, so both are asked.
    listed = [
        read_wrapped(row, Invoice)
        for row in await bench.rows("invoices", {"customer_id[is]": before.customer_id})
    ]
    others = {
        invoice.id: invoice
        for invoice in (*listed, *reply.invoices)
        if invoice.id != before.id and invoice.customer_id == before.customer_id
    }.values()
    is_credited = bool(reply.credit_notes or after.issued_credit_notes) or not after.is_paid
    if is_credited and others and all(invoice.is_paid for invoice in others):
        return Verdict.OK, "credited back and replaced", "paidup moves the credits over in one step."
    if is_credited:
        fix = f"The customer would lose the credits that they paid for: {_INSTEAD}"
        return Verdict.FAULT, "credited back, and no paid invoice replaces it", fix
    if others:
        fix = (
            "paidup grants the credits once, but each parked subscription leaves the finding "
            f"second_first_invoice for a person. To avoid that, {_INSTEAD}"
        )
        return Verdict.FAULT, "kept, and a second invoice is raised for the same term", fix
    is_moved = [line.date_from for line in after.line_items] != [line.date_from for line in before.line_items]
    return (
        Verdict.OK,
        "kept, with new dates" if is_moved else "kept as it was",
        "paidup grants its credits once.",
    )


async def plan_checkout(bench: Fixtures, chargebee: Chargebee) -> AsyncIterator[Result]:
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


async def top_up_estimate(bench: Fixtures, chargebee: Chargebee) -> AsyncIterator[Result]:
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


async def _cancel_and_keep(bench: Fixtures, subscription_id: str) -> Result:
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


async def paying_twice(bench: Fixtures) -> AsyncIterator[Result]:
    name, invoice = "paying a paid invoice", await bench.invoice("twice")
    await bench.post(*bench.payment(invoice))
    if refusal := await bench.refusal_of(*bench.payment(invoice, "b")):
        yield Result(
            name, Verdict.OK, f"Refused: {refusal}", "paidup reads the invoice again after any refusal."
        )
    else:
        advice = (
            "paidup reads the invoice first and leaves a paid one alone. But if staff pay it in that same "
            "moment, the surplus settles a later invoice."
        )
        yield Result(name, Verdict.NOTE, "Accepted, as an excess payment", advice)


async def references_and_dates(bench: Fixtures) -> AsyncIterator[Result]:
    name, invoice = "reference numbers", await bench.invoice("references")
    path, form = bench.payment(invoice, in_part=True)
    recorded = await bench.get(Transaction, read_wrapped(await bench.post(path, form), Transaction).id)
    if recorded.reference_number != form["transaction[reference_number]"]:
        fix = "After a lost reply, paidup would not know its own payment. Do not go live on this site."
        yield Result(name, Verdict.FAULT, "A reference does not come back as it was sent", fix)
    elif refusal := await bench.refusal_of(path, form):
        yield Result(name, Verdict.OK, f"A repeated one is refused: {refusal}", "paidup sends each once.")
    else:
        advice = "paidup looks for its reference on the invoice before it writes."
        yield Result(name, Verdict.OK, "A repeated one is recorded again", advice)

    name, saw = "payment dates", "A date before the invoice's is"
    early = bench.payment(invoice, "b", in_part=True, date=bench.now - timedelta(days=2))
    if refusal := await bench.refusal_of(*early):
        yield Result(name, Verdict.OK, f"{saw} refused: {refusal}", "paidup then sends no date.")
    else:
        yield Result(name, Verdict.OK, f"{saw} accepted", "paidup sends the settlement's date.")


async def refunding(bench: Fixtures, settings: Settings) -> AsyncIterator[Result]:
    name, invoice = "recording a refund", await bench.invoice("refund")
    paid = read_wrapped(await bench.post(*bench.payment(invoice)), Invoice)
    date, configured = max(to_unix(bench.now), paid.date), settings.chargebee_refund_reason
    for reason in [configured] if configured else [None, forms.FALLBACK_REASON]:
        form = forms.refund(paid, f"{paid.customer_id}-b", paid.total or 0, date, False, reason)
        if not (refusal := await bench.refusal_of(path_of("invoices", paid.id, "record_refund"), form)):
            break
    if refusal:
        fix = (
            "Each refund would take the credits back but leave a finding. If the site demands a reason, set "
            "PAIDUP_CHARGEBEE_REFUND_REASON to one of its credit note reason codes, spelt exactly."
        )
        yield Result(name, Verdict.FAULT, f"Refused: {refusal}", fix)
    else:
        yield Result(name, Verdict.OK, "Accepted", "paidup records Primer's refunds this way.")


async def undoing(bench: Fixtures, settings: Settings) -> AsyncIterator[Result]:
    name, invoice = "undoing a payment", await bench.invoice("undo")
    payment_id = read_wrapped(await bench.post(*bench.payment(invoice)), Transaction).id
    remove = path_of("invoices", invoice.id, "remove_payment")
    delete = path_of("transactions", payment_id, "delete_offline_transaction")
    if refusal := await bench.refusal_of(remove, {"transaction[id]": payment_id}):
        saw = f"It cannot be removed: {refusal}"
    elif refusal := await bench.refusal_of(delete, {"comment": "Made by paidup's probe."}):
        saw = f"It is removed, but cannot be deleted: {refusal}"
    elif not (await bench.get(Invoice, invoice.id)).is_payable:
        saw = "It is removed and deleted, but the invoice is not due again"
    else:
        advice = "paidup does this when a settling payment fails."
        yield Result(name, Verdict.OK, "It is removed and deleted, and the invoice is due again", advice)
        return
    if settings.paid_status == "settling":
        fix = "Each settling payment that fails would need a person. Set PAIDUP_PAID_STATUS=settled."
        yield Result(name, Verdict.FAULT, saw, fix)
    else:
        yield Result(name, Verdict.NOTE, saw, "paidup needs this only with PAIDUP_PAID_STATUS=settling.")


async def repeated_key(bench: Fixtures) -> AsyncIterator[Result]:
    name, invoice = "repeated key", await bench.invoice("repeat")
    for _ in range(2):
        await bench.post(*bench.payment(invoice, in_part=True), f"{bench.name}-repeat")
    if len((await bench.get(Invoice, invoice.id)).successful_payments) == 1:
        yield Result(
            name, Verdict.OK, "The first answer is replayed", "paidup keeps its key after a timeout."
        )
    else:
        yield Result(name, Verdict.NOTE, "The work is done again", _READS_FIRST)


async def key_after_error(bench: Fixtures) -> AsyncIterator[Result]:
    """Fails for want of a customer, then asks again once there is one."""
    name, key = "key after an error", f"{bench.name}-error"
    request = path_of("customers", f"{bench.name}-error"), {"auto_collection": "off"}, key
    if not await bench.refusal_of(*request):
        yield Result(name, Verdict.SKIPPED, "Chargebee accepted a change to a customer that does not exist")
        return
    await bench.customer("error")
    refusal = await bench.refusal_of(*request)
    saw = f"The key is spent: {refusal}" if refusal else "The request runs afresh"
    yield Result(name, Verdict.OK, saw, "paidup takes a new key after an error.")


async def key_in_flight(bench: Fixtures) -> AsyncIterator[Result]:
    name, invoice = "key in flight", await bench.invoice("race")
    request = *bench.payment(invoice, in_part=True), f"{bench.name}-race"
    # Both must have ended before anything is cleared away.
    outcomes = await asyncio.gather(bench.send(*request), bench.send(*request), return_exceptions=True)
    replies = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        replies.append(outcome)
    first, second = sorted(replies, key=lambda reply: reply.status)
    bench.body_of(first)
    if len((await bench.get(Invoice, invoice.id)).successful_payments) > 1:
        yield Result(name, Verdict.NOTE, "Of two requests at once, both are recorded", _READS_FIRST)
    elif second.status != 200:
        saw = f"Of two requests at once, one is refused: {second.status} {read_error(second.body)[0]}"
        yield Result(name, Verdict.OK, saw, "paidup takes that for an unknown outcome, and reads again.")
    else:
        saw = "Two requests at once are recorded once: the second waited, or they did not overlap"
        yield Result(name, Verdict.OK, saw, "paidup gets the first answer.")


async def time_filters(bench: Fixtures) -> AsyncIterator[Result]:
    # Any event that is listed already will do. The probe's own may take minutes to be.
    rows = await bench.rows("events", {"limit": 1, "sort_by[desc]": "occurred_at"})
    if not rows:
        yield Result(NAME, Verdict.SKIPPED, "No event is listed yet", "Try again in five minutes.")
        return
    event = read_event(rows[0])
    at = event.occurred_at

    async def finds(operator: str, value: str | int) -> bool:
        found = await bench.rows("events", {"id[is]": event.id, f"occurred_at[{operator}]": value})
        return any(read_event(row).id == event.id for row in found)

    works = await finds("after", at - 1) and await finds("between", f"[{at - 1},{at + 1}]")
    if not works or await finds("after", at + 1):
        fix = "The poller could miss events, or reread them without end. Do not go live on this site."
        yield Result(NAME, Verdict.FAULT, "The event list does not follow its time filters", fix)
        return
    edges = (("after", at), ("before", at), ("between", f"[{at},{at}]"))
    saw = [f"`{name}` {'includes' if await finds(name, value) else 'excludes'} it" for name, value in edges]
    yield Result(NAME, Verdict.OK, f"The boundary: {', '.join(saw)}", "paidup overlaps its windows.")
