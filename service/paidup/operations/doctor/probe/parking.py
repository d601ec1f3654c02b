"""A parked checkout: is it invoiced in advance, and what does starting it do to that invoice?"""

from collections.abc import AsyncIterator

from paidup.infra.clock import to_unix
from paidup.operations.doctor.probe.bench import Bench
from paidup.operations.doctor.results import Result, Verdict
from paidup.providers.chargebee.reading import read_snapshots, read_wrapped
from paidup.providers.chargebee.records import Invoice, Snapshots, Subscription
from paidup.providers.errors import Rejected
from paidup.providers.transport import path_of

ADVANCE, START = "advance invoice", "early start"
_INSTEAD = "create subscriptions that start at once instead of parking them, and cancel the unpaid ones."
_UNDOCUMENTED = "Chargebee does not promise this, and a live site may refuse it. Do not build on it."


async def parked_checkout(bench: Bench) -> AsyncIterator[Result]:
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


async def _start(bench: Bench, subscription: Subscription, advance: Invoice) -> Result:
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


async def _fate(bench: Bench, before: Invoice, reply: Snapshots) -> tuple[Verdict, str, str]:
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
