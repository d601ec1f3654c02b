"""ListInvoices and GetInvoicePdf, and paying what is listed."""

import json

import pytest
from structlog.testing import capture_logs

from paidup.api import service as api_service
from paidup.invoices import jobs as invoice_jobs
from paidup.providers.budget import Priority
from paidup.providers.chargebee.downloads import read_download
from paidup.providers.errors import Unreadable
from paidup.reports import invoices as invoice_report
from paidup.v1 import billing_pb2 as api
from tests.support.calling import code, post
from tests.support.client import refusal
from tests.support.customers import NEW, OLD, delete, merge, move
from tests.support.world import DAY

USER = "user-1"


def page(world, user_id=USER, **fields):
    return world.call("ListInvoices", user_id=user_id, **fields)


async def ids(world, user_id=USER):
    return [it.id for it in (await page(world, user_id, page_size=200)).invoices]


async def shown(world, invoice_id, user_id=USER):
    [invoice] = [it for it in (await page(world, user_id)).invoices if it.id == invoice_id]
    return invoice


async def standing(world, invoice_id):
    it = await shown(world, invoice_id)
    status = api.InvoiceStatus.Name(it.status).removeprefix("INVOICE_STATUS_")
    return status, it.amount_due, it.amount_refunded, it.credits, it.credits_kept


def pdf(world, invoice_id, user_id=USER):
    return post(world, "GetInvoicePdf", {"userId": user_id, "invoiceId": invoice_id})


# What is shown


def test_every_status_has_a_name_in_the_api():
    named = {name.removeprefix("INVOICE_STATUS_") for name, _ in api.InvoiceStatus.items()}
    assert named - {"UNSPECIFIED"} == {status.upper() for status in invoice_report.Status}


async def test_the_history_of_a_subscriber_costs_no_request(world):
    await world.control.create_customer(USER)
    await world.control.set_customer_tax(USER, 20)
    subscription_id, first = await world.checkout(parked=False, quantity=2)
    await world.pay(first, 2400)
    await world.settle()
    renewal = await world.raise_renewal(subscription_id)
    top_up = await world.invoice()
    await world.buy("user-2")
    await world.poll()
    await world.control.clear_requests()

    listed = (await page(world)).invoices
    assert await world.control.requests() == []
    assert [(it.id, it.billing_reason, it.subscription_id, it.is_payable) for it in listed] == [
        (top_up, "purchase", "", True),
        (renewal, "subscription_cycle", subscription_id, True),
        (first, "subscription_create", subscription_id, False),
    ]
    theirs = await world.at_chargebee("invoice", first)
    [line] = theirs["line_items"]
    price = await world.at_chargebee("item_price", "pro-USD")
    assert listed[2] == api.Invoice(
        id=first,
        status="INVOICE_STATUS_PAID",
        date={"seconds": theirs["date"]},
        due_at={"seconds": theirs["due_date"]},
        currency_code="USD",
        total=2400,
        tax=400,
        billing_reason="subscription_create",
        subscription_id=subscription_id,
        lines=[
            api.InvoiceLine(
                item_price_id="pro-USD",
                name=price.get("external_name", price["name"]),
                quantity=2,
                amount=2000,
                period_start={"seconds": line["date_from"]},
                period_end={"seconds": line["date_to"]},
            )
        ],
        line_count=1,
        credits=200,
        credits_kept=200,
        unpayable_reason="nothing_to_pay",
    )
    assert not listed[0].lines[0].HasField("period_end")


async def test_an_invoice_is_followed_from_open_to_refunded(world):
    invoice_id = await world.invoice()
    await world.poll()
    assert await standing(world, invoice_id) == ("OPEN", 1000, 0, 0, 0)
    payment_id = await world.pay(invoice_id, status="AUTHORIZED")
    await world.work()
    assert await standing(world, invoice_id) == ("BEING_PAID", 1000, 0, 0, 0)
    await world.control.set_payment_status(payment_id, "SETTLED")
    await world.work()
    await world.spend(80, "key")
    assert await standing(world, invoice_id) == ("PAID", 0, 0, 100, 100)

    await world.control.add_fault("chargebee", "error", method="POST", times=None, status=503)
    await world.control.refund_payment(payment_id, 400)
    await world.work()
    assert await world.recorded("refund") == []
    assert await standing(world, invoice_id) == ("PARTLY_REFUNDED", 0, 400, 100, 60)
    await world.recover()
    await world.settle()
    assert len(await world.recorded("refund")) == 1
    assert await standing(world, invoice_id) == ("PARTLY_REFUNDED", 0, 400, 100, 60)
    await world.control.refund_payment(payment_id, 600)
    await world.settle()
    assert await standing(world, invoice_id) == ("REFUNDED", 0, 1000, 100, 0)


async def test_disputes_and_what_staff_do_are_shown_in_the_customers_words(world):
    (won, won_payment), (lost, lost_payment) = await world.buy(), await world.buy()
    for payment_id in (won_payment, lost_payment):
        await world.control.send_dispute(payment_id, f"of-{payment_id}")
    await world.work()
    assert await standing(world, won) == ("DISPUTED", 0, 0, 100, 0)
    await world.control.send_dispute(won_payment, f"of-{won_payment}", status="WON")
    await world.control.send_dispute(lost_payment, f"of-{lost_payment}", status="LOST")

    voided, written_off, deleted, unclosed, transferred, half_paid = [await world.invoice() for _ in range(6)]
    await world.poll()
    await world.staff(f"/invoices/{voided}/void")
    await world.staff(f"/invoices/{written_off}/write_off")
    await world.staff(f"/invoices/{deleted}/delete")
    await world.control.patch("invoice", unclosed, {"status": "pending"})
    await world.pay_by_transfer(transferred)
    await world.poll()
    await world.refund_in_chargebee(transferred, 250)
    await world.pay_by_transfer(half_paid, amount=500)
    await world.settle()
    assert {it: await standing(world, it) for it in await ids(world)} == {
        won: ("PAID", 0, 0, 100, 100),
        lost: ("REFUNDED", 0, 1000, 100, 0),
        voided: ("VOID", 0, 0, 0, 0),
        written_off: ("VOID", 0, 0, 0, 0),
        transferred: ("PARTLY_REFUNDED", 0, 250, 100, 75),
        half_paid: ("OPEN", 500, 0, 0, 0),
    }


async def test_a_refund_of_an_overpayment_is_no_refund_of_the_invoice(world):
    invoice_id = await world.invoice()
    payment_id = await world.pay(invoice_id, 1500)
    await world.work()
    await world.control.refund_payment(payment_id, 500)
    await world.settle()
    assert await standing(world, invoice_id) == ("PAID", 0, 0, 100, 100)


async def test_a_long_invoice_shows_its_first_lines_and_all_its_tax(world):
    invoice_id = await world.invoice()
    [line] = (await world.at_chargebee("invoice", invoice_id))["line_items"]
    lines = [line | {"id": f"line-{n}", "entity_type": "adhoc", "tax_amount": 5} for n in range(12)]
    await world.control.patch("invoice", invoice_id, {"line_items": lines})
    await world.poll()
    it = await shown(world, invoice_id)
    assert (len(it.lines), it.line_count, it.tax, it.billing_reason) == (10, 12, 60, "manual")
    assert it.lines[0] == api.InvoiceLine(quantity=1, amount=1000)


# Paging


async def test_pages_miss_nothing_while_invoices_come_and_go(world):
    made = [await world.invoice() for _ in range(12)]
    await world.poll()
    seen, token = [], ""
    for _ in range(3):
        answer = await page(world, page_size=4, page_token=token)
        seen, token = seen + [it.id for it in answer.invoices], answer.next_page_token
        await world.staff(f"/invoices/{seen[-1]}/delete")
        await world.invoice()
        await world.poll()
    assert (seen, token) == (made[::-1], "")


async def test_a_page_reads_few_rows_of_a_long_history(world, monkeypatch):
    await world.invoice()
    await world.poll()
    await world.database.execute(
        """INSERT INTO invoices (id, version, user_id, snapshot)
           SELECT n, version, user_id, (snapshot::jsonb || jsonb_build_object(
               'id', n::text, 'date', 1000000000 + n, 'status', 'voided'))::json
           FROM invoices, generate_series(100, 3000) AS n"""
    )
    for asked, given in [(0, 50), (1, 1), (200, 200), (2**31 - 1, 200)]:
        assert len((await page(world, page_size=asked)).invoices) == given

    def rows_read(plan):
        own = (plan["Actual Rows"] + plan.get("Rows Removed by Filter", 0)) * plan["Actual Loops"]
        return max([own, *map(rows_read, plan.get("Plans", []))])

    fetch, read = invoice_report._in_index_order, []

    async def explained(ctx, query, *arguments):
        [[plan]] = await fetch(ctx, f"EXPLAIN (ANALYZE, FORMAT JSON) {query}", *arguments)
        read.append(rows_read(json.loads(plan)[0]["Plan"]))
        return await fetch(ctx, query, *arguments)

    monkeypatch.setattr(invoice_report, "_in_index_order", explained)
    await page(world, page_token=(await page(world)).next_page_token)
    assert read == [51, 100, 51, 100]


async def test_a_bad_page_is_refused_and_an_unknown_user_has_none(world):
    for _ in range(2):
        await world.invoice("user-2")
    await world.poll()
    theirs = (await page(world, "user-2", page_size=1)).next_page_token
    assert await page(world) == api.ListInvoicesResponse()
    assert (await refusal(page(world, page_size=-1))) == ("INVALID_ARGUMENT", "page_size is negative")
    damaged = [theirs[:-4], theirs + "x", "x", "7", "\0", "é", "W10=", "W1tb" * 5000]
    for user_id, token in [(USER, theirs), *(("user-2", it) for it in damaged)]:
        reply = await post(world, "ListInvoices", {"userId": user_id, "pageToken": token})
        assert (reply.status, reply.body["reason"]) == (400, "unknown_page_token")


# Whose it is


async def test_a_merge_takes_every_invoice_along(world):
    await world.subscribe(OLD)
    for _ in range(42):  # More than the check of an owner reads.
        await world.invoice(OLD)
    await world.settle()
    await invoice_jobs.sweep_owners(world.app)
    history = await ids(world, OLD)
    await merge(world, events="none")
    await invoice_jobs.sweep_owners(world.app)
    await world.settle()
    assert (len(history), await ids(world, OLD), await ids(world, NEW)) == (43, [], history)
    assert (await page(world, NEW)).invoices[-1].credits == 100


async def test_a_moved_subscription_takes_its_invoices_but_not_their_credits(world):
    subscription_id = await world.subscribe(OLD)
    stays, _ = await world.buy(OLD)
    await world.settle()
    [_, moves] = await ids(world, OLD)
    await move(world, subscription_id)

    await world.control.clear_requests()
    assert (await pdf(world, moves, OLD)).code == "NOT_FOUND"  # Before paidup has heard.
    assert await world.requests(method="POST") == []
    await world.settle()
    assert (await ids(world, OLD), await ids(world, NEW)) == ([stays], [moves])
    assert ((await shown(world, moves, NEW)).credits, await world.balance(OLD)) == (0, 200)
    assert (await pdf(world, moves, NEW)).code == "OK"


async def test_an_outdated_invoice_of_a_moved_subscription_is_hidden_from_its_former_owner(world):
    subscription_id = await world.subscribe(OLD)
    await world.settle()
    before = await world.database.fetchrow("SELECT id, snapshot, version FROM invoices")
    await move(world, subscription_id)
    await world.settle()
    # As is left of a history that is longer than the check of an owner reads, until the next sweep.
    await world.database.execute("UPDATE invoices SET snapshot = $2, version = $3 WHERE id = $1", *before)
    assert await ids(world, OLD) == []
    await invoice_jobs.sweep_owners(world.app)
    assert await ids(world, NEW) == [before["id"]]


async def test_whoever_takes_a_deleted_customers_id_sees_none_of_their_invoices(world):
    theirs, _ = await world.buy(OLD)
    await delete(world)
    await world.settle()
    await world.advance(5)
    mine, _ = await world.buy(OLD)
    assert (await ids(world, OLD), (await pdf(world, theirs, OLD)).code) == ([mine], "NOT_FOUND")


async def test_an_end_user_reaches_only_their_own(make_world, issuer):
    world, token = await make_world(**issuer.settings), issuer.token()
    (mine, _), (theirs, _) = await world.buy(), await world.buy("user-2")
    await world.control.clear_requests()
    assert await code(world, token, "ListInvoices") == "OK"
    assert await code(world, token, "ListInvoices", "user-2") == "PERMISSION_DENIED"
    assert await code(world, token, "GetInvoicePdf", "user-2", invoice_id=theirs) == "PERMISSION_DENIED"
    for invoice_id in (theirs, "unknown", f"{mine}/void", f"../invoices/{theirs}"):
        assert await code(world, token, "GetInvoicePdf", invoice_id=invoice_id) == "NOT_FOUND"
    assert await code(world, token, "GetInvoicePdf", invoice_id="") == "INVALID_ARGUMENT"
    assert await world.control.requests() == []
    assert await code(world, token, "GetInvoicePdf", invoice_id=mine) == "OK"


# The PDF


async def test_a_link_is_fetched_on_demand_works_and_is_not_logged(world):
    invoice_id, _ = await world.buy()
    await world.control.clear_requests()
    with capture_logs() as logs:
        answer = await world.call("GetInvoicePdf", user_id=USER, invoice_id=invoice_id)
    assert [path.split("/invoices/")[1] for path in await world.requests()] == [
        invoice_id,
        f"{invoice_id}/pdf",
    ]
    assert answer.expires_at.seconds - await world.control.now() == pytest.approx(3600, abs=60)
    async with world.http.get(answer.url) as response:
        assert (await response.read()).startswith(b"%PDF")
    assert answer.url.rpartition("/")[2] not in str(logs)


@pytest.mark.parametrize(
    ("link", "is_passed_on"),
    [
        ("https://files.example/a.pdf?signature=secret", True),
        ("http://127.0.0.1:7000/downloads/secret", True),
        ("http://127.0.0.1:7001/secret", False),
        ("http://files.example/secret", False),
        ("http://127.0.0.1:7000@files.example/secret", False),
        ("http://files.example\\@127.0.0.1:7000/secret", False),
        ("javascript:secret//https://files.example", False),
        ("//files.example/secret", False),
        ("https:///secret", False),
        ("https://files.example:port/secret", False),
        ("https://files.example/secret\n", False),
        (["secret"], False),
    ],
)
def test_only_an_https_link_or_one_at_chargebees_origin_is_passed_on(link, is_passed_on):
    body = json.dumps({"download": {"download_url": link, "valid_till": 1}}).encode()
    try:
        read = read_download(body, "http://127.0.0.1:7000/chargebee/api/v2")
    except Unreadable as error:
        read = error
    assert (getattr(read, "download_url", None) == link, "secret" in repr(read)) == (is_passed_on, False)


async def test_links_are_limited_by_the_minute_and_the_hour_and_leave_buying_alone(make_world, monkeypatch):
    monkeypatch.setattr(api_service, "PDFS_PER_HOUR", 3)
    world = await make_world(service_calls_per_user_per_minute=2)
    invoice_id, _ = await world.buy()
    for _ in range(2):
        codes = [(await pdf(world, invoice_id)).code for _ in range(3)]
        await world.advance(61)
    assert codes == ["OK", "RESOURCE_EXHAUSTED", "RESOURCE_EXHAUSTED"]
    assert len([path for path in await world.requests() if path.endswith("/pdf")]) == 3
    assert (await world.open_checkout(price="topup-USD")).client_token


async def test_links_stop_at_half_of_the_budget_and_payments_go_on(make_world):
    world = await make_world(chargebee_requests_per_minute=60)
    invoice_id, _ = await world.buy()
    while not await world.app.chargebee.transport.gate.try_enter(Priority.BACKGROUND):
        pass
    reply = await pdf(world, invoice_id)
    assert (reply.body["reason"], "retry-after" in reply.headers) == ("request_budget_spent", True)
    await world.buy()
    assert await world.balance() == 200


async def test_a_read_only_replica_lists_invoices_and_fetches_no_link(world, make_world):
    invoice_id, _ = await world.buy()
    watcher = await make_world(read_only=True)
    await world.control.clear_requests()
    assert (await ids(watcher), (await pdf(watcher, invoice_id)).body["reason"]) == (
        [invoice_id],
        "read_only",
    )
    assert await world.control.requests() == []


# Paying what is listed. Each function leaves one open invoice of its kind.


async def a_top_up(world):
    await world.invoice()


async def a_part_paid_top_up(world):
    await world.pay_by_transfer(await world.invoice(), amount=300)


async def a_typed_in_charge(world):
    invoice_id = await world.invoice()
    [line] = (await world.at_chargebee("invoice", invoice_id))["line_items"]
    await world.control.patch("invoice", invoice_id, {"line_items": [line | {"entity_type": "adhoc"}]})


async def one_that_is_not_due_yet(world):
    later = {"status": "posted", "due_date": int(await world.control.now()) + 30 * DAY}
    await world.control.patch("invoice", await world.invoice(), later)


async def one_that_chargebee_gave_up_on(world):
    await world.control.patch("invoice", await world.invoice(), {"status": "not_paid"})


async def a_first_invoice(world):
    await world.checkout(parked=False)


async def a_parked_invoice(world):
    await world.checkout()


async def a_renewal(world):
    await world.raise_renewal(await world.subscribe())


async def a_renewal_of_a_cancelled_plan(world):
    subscription_id = await world.subscribe()
    await world.raise_renewal(subscription_id)
    await world.staff(f"/subscriptions/{subscription_id}/cancel_for_items", {"cancel_option": "immediately"})


async def a_trials_end(world):
    await world.control.create_subscription(USER, "pro-USD", trial_days=14)
    await world.advance(14 * DAY + 5)


async def an_upgrade_by_staff(world):
    subscription_id = await world.subscribe()
    await world.advance(10 * DAY)
    await world.change_plan(subscription_id, "max-USD")


async def a_reopened_invoice(world):
    invoice_id = await world.invoice()
    await world.pay_by_transfer(invoice_id)
    await world.poll()
    await world.remove_payment(invoice_id)


async def one_after_a_decline(world):
    await world.pay(await world.invoice(), decline="INSUFFICIENT_FUNDS")


async def one_left_at_3d_secure(world):
    await world.pay(await world.invoice(), status="PENDING")


async def one_with_an_authorized_payment(world):
    await world.pay(await world.invoice(), status="AUTHORIZED")


async def one_that_chargebee_collects(world):
    debit = {"txn_id": "debit", "txn_status": "in_progress", "applied_amount": 1000}
    await world.control.patch("invoice", await world.invoice(), {"linked_payments": [debit]})


async def a_renewal_that_is_being_charged(world):
    await world.collect(after=2)
    subscription_id = await world.subscribe()
    await world.control.plan_charges(USER, [{"status": "PENDING"}])
    await world.raise_renewal(subscription_id)
    await world.collect()


async def a_parked_invoice_beside_a_plan(world):
    await world.checkout()
    await world.subscribe()


async def the_second_invoice_of_an_early_start(world):
    await world.control.configure(early_start="second_invoice")
    await world.pay((await world.checkout())[1])
    await world.work()


async def one_in_an_unsupported_currency(world):
    await world.control.create_price("topup-CLP", item_type="charge", currency="CLP")
    await world.invoice(price="topup-CLP")


OPEN_INVOICES = [
    (a_renewal, "subscription_cycle", ""),
    (a_parked_invoice_beside_a_plan, "subscription_create", "already_subscribed"),
    (a_top_up, "purchase", ""),
    (a_part_paid_top_up, "purchase", ""),
    (a_typed_in_charge, "manual", ""),
    (one_that_is_not_due_yet, "purchase", ""),
    (one_that_chargebee_gave_up_on, "purchase", ""),
    (a_first_invoice, "subscription_create", ""),
    (a_parked_invoice, "subscription_create", ""),
    (a_renewal_of_a_cancelled_plan, "subscription_cycle", ""),
    (a_trials_end, "trial_end", ""),
    (an_upgrade_by_staff, "subscription_update", ""),
    (a_reopened_invoice, "purchase", ""),
    (one_after_a_decline, "purchase", ""),
    (one_left_at_3d_secure, "purchase", ""),
    (one_with_an_authorized_payment, "purchase", "payment_under_way"),
    (one_that_chargebee_collects, "purchase", "payment_under_way"),
    (a_renewal_that_is_being_charged, "subscription_cycle", "payment_under_way"),
    (the_second_invoice_of_an_early_start, "subscription_create", "nothing_to_pay"),
    (one_in_an_unsupported_currency, "purchase", "unsupported_currency"),
]


@pytest.mark.parametrize(
    ("arrange", "billing_reason", "unpayable_reason"),
    OPEN_INVOICES,
    ids=[it[0].__name__ for it in OPEN_INVOICES],
)
async def test_checkout_takes_exactly_what_the_list_calls_payable(
    make_world, arrange, billing_reason, unpayable_reason
):
    world = await make_world(renewals=arrange is a_renewal_that_is_being_charged)
    await arrange(world)
    await world.work()
    await world.poll()
    listed = (await page(world)).invoices
    [due] = [it for it in listed if it.amount_due]
    assert (due.billing_reason, due.unpayable_reason) == (billing_reason, unpayable_reason)
    assert (due.status == api.INVOICE_STATUS_BEING_PAID) == (unpayable_reason == "payment_under_way")
    for it in listed:
        order = {"userId": USER, "invoiceId": it.id, "idempotencyKey": it.id}
        reply = await post(world, "CreateCheckout", order)
        assert (reply.status == 200, reply.body.get("reason", "")) == (it.is_payable, it.unpayable_reason)
        if it.is_payable:
            assert int(reply.body["amount"]) == it.amount_due
            await world.control.pay_client_session(reply.body["clientToken"])
            await world.work()
            assert (await standing(world, it.id))[:2] == ("PAID", 0)
