"""Invoices, payments and credit notes, driven by the official SDK."""

import pytest
from chargebee import APIError

from tests.sandbox.support import DAY, pay, read, read_all


async def record_payment(sdk, invoice, **transaction):
    params = {"transaction": {"payment_method": "other", **transaction}}
    return await sdk.Invoice.record_payment(invoice["id"], params)


async def refund_params(control, **transaction):
    return {"transaction": {"payment_method": "other", "date": int(await control.now()), **transaction}}


async def event_types(control):
    return [event["event_type"] for event in await read_all(control, "event")]


@pytest.fixture
async def invoice(control):
    return await control.create_invoice("user-1", "topup-USD")


async def test_partial_payments_add_up_to_paid(sdk, invoice):
    first = await record_payment(sdk, invoice, amount=400, reference_number="pay-1")
    assert (first.invoice.status, first.invoice.amount_due) == ("payment_due", 600)
    assert first.transaction.reference_number == "pay-1"

    second = await record_payment(sdk, invoice)
    assert (second.invoice.status, second.invoice.amount_paid) == ("paid", 1000)
    assert second.invoice.resource_version > first.invoice.resource_version
    payments = await sdk.Transaction.payments_for_invoice(invoice["id"])
    assert [entry.transaction.amount for entry in payments.list] == [600, 400]


async def test_events_keep_the_snapshot_of_their_moment(sdk, control, invoice):
    await record_payment(sdk, invoice)
    events = (await read_all(control, "event"))[-4:]
    assert [(event["event_type"], event["content"].get("invoice", {}).get("status")) for event in events] == [
        ("invoice_generated", "payment_due"),
        ("transaction_created", None),
        ("invoice_updated", "paid"),
        ("payment_succeeded", "paid"),
    ]


@pytest.mark.parametrize(("switched", "for_the_part"), [(True, 1), (False, 0)])
async def test_a_partial_payment_may_go_unannounced(sdk, control, invoice, switched, for_the_part):
    await control.configure(partial_payment_event=switched)
    await record_payment(sdk, invoice, amount=400)
    assert (await event_types(control)).count("payment_succeeded") == for_the_part
    await record_payment(sdk, invoice)
    assert (await event_types(control)).count("payment_succeeded") == for_the_part + 1


@pytest.mark.parametrize(("switched", "announced"), [(False, "paid"), (True, "payment_due")])
async def test_an_invoice_may_be_announced_before_credit_settles_it(sdk, control, switched, announced):
    await control.configure(announce_invoice_before_credits=switched)
    await control.create_customer("user-1")
    await sdk.CreditNote.create({"customer_id": "user-1", "type": "refundable", "total": 1000})
    assert (await control.create_invoice("user-1", "topup-USD"))["status"] == "paid"
    [generated] = (await sdk.Event.list({"event_type": {"is": "invoice_generated"}})).list
    assert generated.event.content["invoice"]["status"] == announced


@pytest.mark.parametrize(("mode", "status"), [("conflict", 409), ("bad_request", 400)])
async def test_a_paid_invoice_takes_no_payment(sdk, control, invoice, mode, status):
    await control.configure(paying_paid_invoice=mode)
    await record_payment(sdk, invoice)
    with pytest.raises(APIError) as refusal:
        await record_payment(sdk, invoice, amount=1000)
    assert (refusal.value.http_status_code, refusal.value.error_code) == (status, "invalid_invoice_state")


async def test_a_paid_invoice_may_take_a_payment_as_excess(sdk, control, invoice):
    await control.configure(paying_paid_invoice="excess")
    await record_payment(sdk, invoice)
    again = await record_payment(sdk, invoice, amount=700)
    assert (again.invoice.amount_paid, again.transaction.amount_unused) == (1000, 700)
    assert (await read(control, "customer", "user-1"))["excess_payments"] == 700


@pytest.mark.parametrize(
    ("switches", "transaction"),
    [
        ({}, {"payment_method": "card"}),
        ({}, {"amount": 0}),
        ({}, {"reference_number": "x" * 101}),
        ({"overpayment": "refuse"}, {"amount": 1001}),
        ({"limit_payment_dates": True}, {"date": 1000}),
    ],
)
async def test_a_refused_payment_changes_nothing(sdk, control, invoice, switches, transaction):
    await control.configure(**switches)
    with pytest.raises(APIError) as refusal:
        await record_payment(sdk, invoice, **transaction)
    assert refusal.value.api_error_code == "param_wrong_value"
    assert await read(control, "invoice", invoice["id"]) == invoice
    assert await read_all(control, "transaction") == []


async def test_reference_numbers_can_be_made_unique(sdk, control, invoice):
    await record_payment(sdk, invoice, amount=1, reference_number="pay-1")
    await record_payment(sdk, invoice, amount=1, reference_number="pay-1")
    await control.configure(unique_reference_numbers=True)
    with pytest.raises(APIError, match="already present"):
        await record_payment(sdk, invoice, amount=1, reference_number="pay-1")


async def test_a_failed_payment_is_linked_but_settles_nothing(sdk, invoice):
    result = await record_payment(sdk, invoice, status="failure")
    assert (result.invoice.amount_due, result.invoice.linked_payments[0].txn_status) == (1000, "failure")


async def test_a_surplus_settles_later_invoices_in_its_own_currency(sdk, control, invoice):
    await control.create_price("topup-EUR", item_type="charge", currency="EUR")
    await record_payment(sdk, invoice, amount=2500)
    assert (await sdk.Customer.retrieve("user-1")).customer.excess_payments == 1500

    later = [
        await control.create_invoice("user-1", price) for price in ("topup-EUR", "topup-USD", "topup-USD")
    ]
    assert [each["amount_due"] for each in later] == [1000, 0, 500]
    assert (await sdk.Customer.retrieve("user-1")).customer.excess_payments == 0


async def test_a_removed_payment_is_excess_until_it_is_deleted(sdk, control, invoice):
    payment = (await record_payment(sdk, invoice)).transaction
    with pytest.raises(APIError, match="still applied"):
        await sdk.Transaction.delete_offline_transaction(payment.id)
    removed = await sdk.Invoice.remove_payment(invoice["id"], {"transaction": {"id": payment.id}})
    assert (removed.invoice.status, removed.invoice.paid_at) == ("payment_due", None)
    assert removed.transaction.amount_unused == 1000

    await sdk.Transaction.delete_offline_transaction(payment.id)
    assert (await control.create_invoice("user-1", "topup-USD"))["amount_due"] == 1000


async def test_undoing_a_payment_can_be_refused_at_either_step(sdk, control, invoice):
    payment_id = (await record_payment(sdk, invoice)).transaction.id
    removal = {"transaction": {"id": payment_id}}
    await control.configure(undo_payment="refuse_removal")
    with pytest.raises(APIError, match="cannot be removed"):
        await sdk.Invoice.remove_payment(invoice["id"], removal)
    assert (await read(control, "invoice", invoice["id"]))["status"] == "paid"

    await control.configure(undo_payment="refuse_deletion")
    assert (await sdk.Invoice.remove_payment(invoice["id"], removal)).invoice.status == "payment_due"
    with pytest.raises(APIError, match="cannot be deleted"):
        await sdk.Transaction.delete_offline_transaction(payment_id)

    await control.configure(undo_payment="allow")
    assert (await sdk.Transaction.delete_offline_transaction(payment_id)).transaction.deleted


async def test_refunds_leave_the_invoice_paid_and_stop_at_what_was_paid(sdk, control, invoice):
    await pay(control, invoice)
    result = await sdk.Invoice.record_refund(invoice["id"], await refund_params(control, amount=300))
    assert (result.invoice.status, result.invoice.issued_credit_notes[0].cn_status) == ("paid", "refunded")
    assert (result.credit_note.amount_refunded, result.transaction.type) == (300, "refund")
    assert result.credit_note.line_items[0].reference_line_item_id == invoice["line_items"][0]["id"]

    with pytest.raises(APIError, match="700"):
        await sdk.Invoice.record_refund(invoice["id"], await refund_params(control, amount=701))
    with pytest.raises(APIError, match=r"transaction\[date\]"):
        await sdk.Invoice.record_refund(
            invoice["id"], await refund_params(control, date=invoice["date"] + 600)
        )
    rest = await sdk.Invoice.record_refund(invoice["id"], await refund_params(control))
    assert rest.transaction.amount == 700


@pytest.mark.parametrize(("status", "code"), [(400, "param_wrong_value"), (409, "invalid_state_for_request")])
async def test_the_answer_to_refunding_too_much(sdk, control, invoice, status, code):
    await control.configure(over_refund_status=status)
    await pay(control, invoice)
    with pytest.raises(APIError) as refusal:
        await sdk.Invoice.record_refund(invoice["id"], await refund_params(control, amount=1001))
    assert (refusal.value.http_status_code, refusal.value.api_error_code) == (status, code)


async def test_a_refunds_reason_can_be_made_mandatory(sdk, control, invoice):
    await pay(control, invoice)
    params = await refund_params(control, amount=100)
    await sdk.Invoice.record_refund(invoice["id"], params)
    await control.configure(require_refund_reason=True)
    with pytest.raises(APIError) as refusal:
        await sdk.Invoice.record_refund(invoice["id"], params)
    assert refusal.value.param == "credit_note[create_reason_code]"
    explained = params | {"credit_note": {"create_reason_code": "Other"}}
    assert (
        await sdk.Invoice.record_refund(invoice["id"], explained)
    ).credit_note.create_reason_code == "Other"


@pytest.mark.parametrize("refers", [True, False])
async def test_a_notes_line_may_not_name_the_invoices(sdk, control, invoice, refers):
    await control.configure(credit_note_line_references=refers)
    await pay(control, invoice)
    refunded = await sdk.Invoice.record_refund(invoice["id"], await refund_params(control))
    [line] = refunded.credit_note.line_items
    assert line.reference_line_item_id == (invoice["line_items"][0]["id"] if refers else None)


async def test_a_refundable_note_is_paid_out_or_spent(sdk, control, invoice):
    await pay(control, invoice)
    created = await sdk.CreditNote.create(
        {"reference_invoice_id": invoice["id"], "type": "refundable", "total": 600}
    )
    note_id = created.credit_note.id
    paid_out = await sdk.CreditNote.record_refund(
        note_id, await refund_params(control, id="mine", amount=200)
    )
    assert (paid_out.credit_note.status, paid_out.transaction.id) == ("refund_due", "mine")
    with pytest.raises(APIError, match="already present"):
        await sdk.CreditNote.record_refund(note_id, await refund_params(control, id="mine", amount=200))

    later = await control.create_invoice("user-1", "topup-USD")
    assert (later["credits_applied"], later["amount_due"]) == (400, 600)
    note = await read(control, "credit_note", note_id)
    assert (note["status"], note["amount_refunded"], note["amount_allocated"]) == ("refunded", 200, 400)
    assert (await read(control, "invoice", invoice["id"]))["issued_credit_notes"][0][
        "cn_status"
    ] == "refunded"
    for refused in (
        lambda: sdk.Invoice.void_invoice(later["id"]),
        lambda: sdk.CreditNote.void_credit_note(note_id),
    ):
        with pytest.raises(APIError, match="cannot be voided"):
            await refused()


async def test_a_voided_note_pays_for_nothing(sdk, control, invoice):
    await pay(control, invoice)
    line = {"reference_line_item_id": invoice["line_items"][0]["id"], "amount": 250}
    created = await sdk.CreditNote.create(
        {"reference_invoice_id": invoice["id"], "type": "refundable", "line_items": [line]}
    )
    assert created.credit_note.total == 250
    await sdk.CreditNote.void_credit_note(created.credit_note.id)
    assert (await read(control, "invoice", invoice["id"]))["issued_credit_notes"][0]["cn_status"] == "voided"
    assert (await control.create_invoice("user-1", "topup-USD"))["amount_due"] == 1000


async def test_a_write_off_is_paid_with_no_money_and_can_be_undone(sdk, control, invoice):
    result = await sdk.Invoice.write_off(invoice["id"])
    assert (result.invoice.status, result.invoice.amount_paid, result.invoice.write_off_amount) == (
        "paid",
        0,
        1000,
    )
    await sdk.CreditNote.void_credit_note(result.credit_note.id)
    reopened = await read(control, "invoice", invoice["id"])
    assert (reopened["status"], reopened["amount_due"], reopened["write_off_amount"]) == (
        "payment_due",
        1000,
        0,
    )


@pytest.mark.parametrize(("with_note", "amount_due"), [(False, 1000), (True, 0)])
async def test_a_voided_invoice_takes_no_payment(sdk, control, invoice, with_note, amount_due):
    await control.configure(void_with_credit_note=with_note)
    voided = (await sdk.Invoice.void_invoice(invoice["id"])).invoice
    assert (voided.status, voided.amount_due) == ("voided", amount_due)
    with pytest.raises(APIError, match="voided"):
        await record_payment(sdk, invoice)


async def test_a_deleted_invoice_is_listed_only_on_request(sdk, control, invoice):
    await pay(control, invoice)
    await sdk.Invoice.delete(invoice["id"])
    assert (await sdk.Invoice.list()).list == []
    assert (await sdk.Invoice.list({"include_deleted": True})).list[0].invoice.deleted
    assert (await read(control, "customer", "user-1"))["excess_payments"] == 1000


async def test_a_deleted_customer_takes_everything_with_them(sdk, control, invoice):
    await control.create_subscription("user-1", "pro-USD", subscription_id="s1")
    await sdk.Customer.delete("user-1")
    event = (await read_all(control, "event"))[-1]
    assert (event["event_type"], event["content"]["subscriptions"][0]["id"]) == ("customer_deleted", "s1")
    await control.advance_clock(40 * DAY)
    assert await read_all(control, "invoice") == []


@pytest.mark.parametrize(
    ("in_full", "kinds"),
    [(False, {"customer"}), (True, {"customer", "invoice", "subscription", "transaction"})],
)
async def test_what_a_deleted_customer_had_may_get_events_of_its_own(sdk, control, in_full, kinds):
    await control.configure(announce_customer_deletion_in_full=in_full)
    await pay(control, (await control.create_subscription("user-1", "pro-USD"))["invoice"])
    earlier = len(await event_types(control))
    await sdk.Customer.delete("user-1")
    assert sorted((await event_types(control))[earlier:]) == sorted(f"{kind}_deleted" for kind in kinds)


async def test_a_free_invoice_is_paid_from_the_start(control):
    await control.create_price("gift-USD", price=0, item_type="charge")
    assert (await control.create_invoice("user-1", "gift-USD"))["status"] == "paid"


async def test_lines_can_be_paged(sdk, control, invoice):
    await control.configure(line_items_page_size=2)
    charges = [{"amount": amount, "description": "Work"} for amount in (1, 2, 3, 4, 5)]
    page = (
        await sdk.Invoice.create_for_charge_items_and_charges({"customer_id": "user-1", "charges": charges})
    ).invoice
    assert len((await read_all(control, "event"))[-1]["content"]["invoice"]["line_items"]) == 2
    pages = [[line.amount for line in page.line_items]]
    while page.line_items_next_offset:
        page = (
            await sdk.Invoice.retrieve(page.id, {"line_items_offset": page.line_items_next_offset})
        ).invoice
        pages.append([line.amount for line in page.line_items])
    assert pages == [[1, 2], [3, 4], [5]]
