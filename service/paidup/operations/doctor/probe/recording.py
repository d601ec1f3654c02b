"""What Chargebee allows when a payment is recorded, refunded and undone."""

from collections.abc import AsyncIterator
from datetime import timedelta

from paidup.infra.clock import to_unix
from paidup.infra.settings import Settings
from paidup.operations.doctor.probe.bench import Bench
from paidup.operations.doctor.results import Result, Verdict
from paidup.providers.chargebee import forms
from paidup.providers.chargebee.reading import read_wrapped
from paidup.providers.chargebee.records import Invoice, Transaction
from paidup.providers.transport import path_of


async def paying_twice(bench: Bench) -> AsyncIterator[Result]:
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


async def references_and_dates(bench: Bench) -> AsyncIterator[Result]:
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


async def refunding(bench: Bench, settings: Settings) -> AsyncIterator[Result]:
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


async def undoing(bench: Bench, settings: Settings) -> AsyncIterator[Result]:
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
