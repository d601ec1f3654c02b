"""The earning rule as pure functions. A price of 1,000 buys 100 credits."""

import json
from dataclasses import replace
from datetime import datetime
from fractions import Fraction
from itertools import count
from zoneinfo import ZoneInfo

import pytest
from dateutil.relativedelta import relativedelta
from hypothesis import given
from hypothesis import strategies as st

from paidup.entitlements.allocation import allocate
from paidup.entitlements.grants import entitlements
from paidup.entitlements.model import AccountFacts, Reversal, Tender, Terms
from paidup.entitlements.periods import periods_covered
from paidup.invoices.catalog import InvalidCreditMetadata, offer_of, terms_of, with_term_end
from paidup.invoices.mirror import SubscriptionTerms, Term
from paidup.invoices.model import MirroredInvoice, became_paid_at, earning_lines, invoice_facts
from paidup.providers.chargebee.records import CreditNote, Invoice, ItemPrice, Subscription
from paidup.providers.chargebee.responses import read_resource


def at(text):
    return int(datetime.fromisoformat(f"{text}+00:00" if "T" in text else f"{text}T00:00+00:00").timestamp())


def record(kind, **fields):
    return read_resource(json.dumps(fields).encode(), kind)


def price(price_id="plan", item_type="plan", credits=100):
    period = {} if item_type == "charge" else {"period": 1, "period_unit": "month"}
    return record(ItemPrice, id=price_id, item_type=item_type, metadata={"credits": credits}, **period)


CATALOG = {"plan": price(), "addon": price("addon", "addon", 50), "pack": price("pack", "charge")}


def line(entity_id="plan", amount=1000, start="2027-01-10", end="2027-02-10", **more):
    entity_type = f"{CATALOG[entity_id].item_type}_item_price" if entity_id else "adhoc"
    dates = {"date_from": at(start), "date_to": at(end), "subscription_id": "sub"}
    return {"entity_type": entity_type, "entity_id": entity_id, "amount": amount, **dates, **more}


NUMBERS = count()


def note(total, *lines, type="refundable", pays=None, **more):
    allocations = [{"invoice_id": pays, "allocated_amount": total}] if pays else []
    fields = {"status": "refunded", "allocations": allocations, "line_items": lines} | more
    if type == "refundable" and fields["status"] == "refunded" and not (pays or "allocations" in more):
        fields["amount_refunded"] = total
    return record(
        CreditNote,
        id=f"note-{next(NUMBERS)}",
        customer_id="u",
        currency_code="USD",
        type=type,
        total=total,
        **fields,
    )


def book(*lines, id="1", notes=(), returned=0, surplus=0, **more):
    lines = lines or (line(),)
    total = sum(each["amount"] - each.get("discount_amount", 0) + each.get("tax_amount", 0) for each in lines)
    fields = {"status": "paid", "total": total, "amount_due": 0} | more
    invoice = record(Invoice, id=id, customer_id="u", currency_code="USD", line_items=lines, **fields)
    terms = {
        key: terms_of(invoice.line_items[position], CATALOG[invoice.line_items[position].entity_id], None, 0)
        for key, position in earning_lines(invoice).items()
    }
    tender = Tender(f"payment-{id}", id, total + surplus, surplus, (Reversal(returned, 0),))
    return MirroredInvoice(invoice, terms, tuple(notes), (tender,))


def account(books):
    return AccountFacts(tuple(map(invoice_facts, books)), tuple(it for each in books for it in each.tenders))


def earn(books, cutover=0):
    return entitlements(account(books), 0, cutover)


def credits(*books):
    return sum(sum(earned.credits.values()) for earned in earn(books).values())


CASES = {
    "a top-up whose dates are equal": (100, book(line("pack", end="2027-01-10"))),
    "a quantity": (300, book(line(quantity=3))),
    "a decimal quantity": (250, book(line(quantity_in_decimal="2.5"))),
    "a setup fee that repeats the plan's id": (100, book(line(), line(entity_type="plan_setup"))),
    "a setup fee that is billed as a charge": (100, book(line(), line(entity_type="charge_item_price"))),
    "an ad hoc and a metered line": (0, book(line(None), line("addon", metered=True))),
    "a discount": (100, book(line(discount_amount=900))),
    "a zero total": (150, book(line(discount_amount=1000), line("addon", 0))),
    "three terms in advance": (300, book(line(end="2027-04-10"))),
    "the same price twice, without line ids": (200, book(line(), line(start="2027-02-10", end="2027-03-10"))),
    "28 February to 31 March": (100, book(line(start="2027-02-28", end="2027-03-31"))),
    "half a term": (50, book(line(start="2027-01-25T12:00"))),
    "unpaid": (0, book(status="payment_due")),
    "voided": (0, book(status="voided")),
    "deleted": (0, book(deleted=True)),
    "written off": (0, book(notes=[note(1000, type="adjustment", pays="1")])),
    "a voided note": (100, book(notes=[note(1000, status="voided")])),
    "a note, rounded down": (66, book(notes=[note(333)])),
    "a note with tax": (50, book(line(tax_amount=200), notes=[note(600, line(amount=500, tax_amount=100))])),
    "a note that names the addon": (100, book(line(), line("addon"), notes=[note(1000, line("addon"))])),
    "a note that names no line": (75, book(line(), line("addon"), notes=[note(1000)])),
    "a note that names a line by reference": (
        300,
        book(line(id="a"), line(id="b", quantity=3), notes=[note(1000, line(reference_line_item_id="a"))]),
    ),
    "a note whose price is on two lines": (200, book(line(), line(quantity=3), notes=[note(1000, line())])),
    "a named note, then one for the rest": (
        0,
        book(line(), line("addon"), notes=[note(1000, line()), note(1000)]),
    ),
    "a refund at Primer": (70, book(returned=300)),
    "the same refund in both systems": (70, book(returned=300, notes=[note(300)])),
    "a refund and a write-off": (30, book(returned=300, notes=[note(400, type="adjustment", pays="1")])),
    "a refunded surplus": (100, book(returned=1000, surplus=1000)),
    "a refund beyond the surplus": (80, book(returned=1200, surplus=1000)),
    "a cancellation's note, then its refund": (
        50,
        book(returned=500, notes=[note(500, status="refund_due")]),
    ),
    "credited back and replaced": (100, book(notes=[note(1000, pays="2")]), book(id="2")),
    "replaced, then refunded": (0, book(returned=1000, notes=[note(1000, pays="2")]), book(id="2")),
    "replaced twice, then partly refunded": (
        60,
        book(returned=400, notes=[note(1000, pays="2")]),
        book(id="2", notes=[note(1000, pays="3")]),
        book(id="3"),
    ),
    "part written off, the rest replaced, then partly refunded": (
        99,
        book(returned=10, notes=[note(400, type="adjustment", pays="1"), note(600, pays="2")]),
        book(id="2"),
    ),
    "credit that came back before it paid a third invoice": (
        99,
        book(returned=10, notes=[note(500, pays="2"), note(500, pays="3")]),
        book(line(amount=500), id="2", notes=[note(500, pays="1")]),
        book(id="3"),
    ),
    "one note paid two invoices, and the refund was recorded on the second": (
        100,
        book(line(amount=2000), returned=1000, notes=[note(1000, pays="2"), note(1000, pays="3")]),
        book(id="2"),
        book(id="3", notes=[note(1000)]),
    ),
    "the same, recorded on the invoice that replaced the second": (
        100,
        book(line(amount=2000), returned=1000, notes=[note(1000, pays="2"), note(1000, pays="3")]),
        book(id="2"),
        book(id="3", notes=[note(1000, pays="4")]),
        book(id="4", notes=[note(1000)]),
    ),
    "the same, where the second's own payment was refunded too": (
        100,
        book(line(amount=2000), returned=1000, notes=[note(1000, pays="2"), note(1000, pays="3")]),
        book(id="2"),
        book(line(amount=2000), id="3", returned=1000, notes=[note(1000, pays="4")]),
        book(id="4", notes=[note(1000)]),
    ),
    "the older of two invoices loses first, whatever the notes' order": (
        300,
        book(line(amount=2000), returned=1000, notes=[note(1000, pays="10"), note(1000, pays="9")]),
        book(id="9"),
        book(line(quantity=3), id="10"),
    ),
    "part of an unpaid invoice paid another, and was refunded": (
        0,
        book(returned=600, notes=[note(600, pays="2")], status="payment_due", amount_due=400),
        book(line(amount=600), id="2"),
    ),
    "the refund comes first from what an unpaid invoice still holds": (
        50,
        book(returned=400, notes=[note(400, pays="2")], status="payment_due", amount_due=400),
        book(line(amount=400), id="2"),
    ),
    "a free addon goes with its invoice": (0, book(line(), line("addon", 0), notes=[note(1000, line())])),
    "a second free plan for the same time": (
        100,
        book(line(amount=0)),
        book(line(amount=0, start="2027-01-20"), id="2"),
    ),
    "a free plan after a paid one": (150, book(), book(line(amount=0, start="2027-01-25T12:00"), id="2")),
}


@pytest.mark.parametrize("case", CASES)
def test_what_is_earned(case):
    expected, *books = CASES[case]
    assert credits(*books) == credits(*reversed(books)) == expected


def test_money_that_is_passed_along_a_chain_is_in_excess_only_where_it_was_paid():
    books = [
        book(returned=1000, notes=[note(1000, pays="2")]),
        book(line(amount=3000), id="2", returned=2000, notes=[note(3000, pays="3")]),
        book(line(amount=3000), id="3"),
    ]
    assert [it.unrecordable for it in earn(books).values()] == [1000, 2000, 0]


@pytest.mark.parametrize("step", [1, -1])
def test_a_refund_beyond_its_invoice_is_in_excess_whichever_payment_was_recorded_first(step):
    own = note(600, reason_code="other")
    tenders = (
        Tender("recorded", "1", 600, reversals=(Reversal(600, 0),), own_note_ids=(own.id,)),
        Tender("too late", "1", 400, reversals=(Reversal(400, 0),)),
    )
    books = [replace(book(notes=[note(300, pays="2"), own]), tenders=tenders[::step]), book(id="2")]
    assert [it.unrecordable for it in earn(books).values()] == [300, 0]


@pytest.mark.parametrize("step", [1, -1])
def test_a_refund_is_not_in_excess_if_staff_recorded_the_other_where_its_credit_went(step):
    tenders = tuple(Tender(f"of {it}", "1", it, reversals=(Reversal(it, 0),)) for it in (600, 400))
    books = [
        replace(book(notes=[note(600, pays="2")]), tenders=tenders[::step]),
        replace(book(line(amount=600), id="2", notes=[note(600)]), tenders=()),
    ]
    assert [it.unrecordable for it in earn(books).values()] == [0, 0]


def test_an_invoice_is_credited_if_its_credit_went_on_through_an_older_one():
    books = [book(notes=[note(1000, pays="3")]), book(id="2", notes=[note(1000, pays="1")]), book(id="3")]
    assert {it.status for it in earn(books).values()} == {"credited"}


def test_a_backdated_write_off_settles_its_invoice_when_it_is_entered():
    allocation = {"invoice_id": "1", "allocated_amount": 400, "allocated_at": 30}
    written_off = book(
        notes=[note(400, type="adjustment", date=10, generated_at=10, allocations=[allocation])],
        adjustment_credit_notes=[{"cn_id": "note", "cn_date": 10}],
    )
    assert became_paid_at(written_off.invoice, written_off.notes) == 30


@given(
    transfers=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 1000)), max_size=8),
    data=st.data(),
)
def test_wherever_credit_has_gone_the_invoices_keep_the_money_that_was_not_returned(transfers, data):
    books, held = [], 0
    for number in range(5):
        notes = [note(amount, pays=str(paid)) for payer, paid, amount in transfers if payer == number]
        credit = sum(amount for _, paid, amount in transfers if paid == number)
        cash = max(0, sum(it.total for it in notes) - credit) + data.draw(st.sampled_from([0, 1, 500]))
        returned = data.draw(st.integers(0, cash))
        books.append(book(line(amount=cash + credit), id=str(number), notes=notes, returned=returned))
        held += cash - returned
    kept = allocate(account(books), [])
    assert sum(kept[it.invoice.id].share * it.invoice.total for it in books) == held
    assert kept == allocate(account(books[::-1]), [])


@given(
    transfers=st.lists(st.tuples(st.integers(0, 3), st.integers(0, 3), st.integers(1, 1000)), max_size=6),
    data=st.data(),
)
def test_nothing_is_posted_if_nothing_has_happened_since_the_cut_over(transfers, data):
    books = []
    for number in range(4):
        notes = [note(amount, pays=str(paid)) for payer, paid, amount in transfers if payer == number]
        due, returned = data.draw(st.sampled_from([0, 0, 400])), data.draw(st.sampled_from([0, 300, 1000]))
        owing = {"status": "payment_due", "amount_due": due} if due else {}
        made = book(id=str(number), notes=notes, linked_payments=[{"txn_id": f"txn-{number}"}], **owing)
        tender = Tender(f"payment-{number}", str(number), 1000, 0, (Reversal(returned, 0),), f"txn-{number}")
        books.append(replace(made, tenders=(tender,), paid_before_start=not due or None))
    assert {
        credits for it in earn(books, 1).values() for credits in (grant.credits for grant in it.grants)
    } == {0}


@pytest.mark.parametrize(
    "value", [-1, 1.5, True, None, "", "1,000", "1.000", "1e3", "\u0661\u0660", [1], {"a": 1}, 10**16]
)
def test_malformed_credits_are_refused_not_guessed(value):
    with pytest.raises(InvalidCreditMetadata, match="item_price plan"):
        offer_of(price(credits=value), None)


@pytest.mark.parametrize("value", [300, "300", 300.0, " 300 "])
def test_credits_may_be_typed_as_text(value):
    assert offer_of(price(credits=value), None).credits == 300


@given(
    anchor=st.datetimes(datetime(2024, 1, 1), datetime(2030, 1, 1)),  # noqa: DTZ001
    zone=st.sampled_from(
        ["UTC", "America/Los_Angeles", "Europe/Berlin", "Pacific/Auckland", "Australia/Lord_Howe"]
    ),
    months=st.sampled_from([1, 3, 12]),
    first=st.integers(0, 24),
    terms=st.integers(1, 3),
    day=st.sampled_from([None, 1, 28, 29, 30, 31]),
)
def test_a_whole_period_is_whole_in_any_zone_from_any_anchor(anchor, zone, months, first, terms, day):
    start, end = (
        int(
            (anchor + relativedelta(months=term * months, day=day)).replace(tzinfo=ZoneInfo(zone)).timestamp()
        )
        for term in (first, first + terms)
    )
    assert periods_covered(start, end, months, "month") == terms


@pytest.mark.parametrize(
    ("start", "end", "period", "unit", "expected"),
    [
        ("2027-01-13", "2027-02-10", 1, "month", Fraction(28, 31)),
        ("2027-01-25T12:00", "2027-03-10", 1, "month", Fraction(3, 2)),
        ("2028-02-29", "2029-02-28", 1, "year", 1),
        ("2027-10-20", "2028-01-01", 1, "year", Fraction(73, 365)),
        ("2027-03-22", "2027-03-28T23:00", 1, "week", 1),
        ("2027-03-22", "2027-03-25", 2, "week", Fraction(3, 14)),
        ("2027-01-01", "2027-01-31T23:59:59", 1, "month", 1),
        ("2027-01-10", "2027-01-10", 1, "month", 0),
    ],
)
def test_periods(start, end, period, unit, expected):
    assert periods_covered(at(start), at(end), period, unit) == expected


@pytest.mark.parametrize(
    ("old_term_seen", "term_end"),
    [("2027-01-26", None), ("2027-01-10", at("2028-01-26"))],
    ids=["the next change opened it", "it is the line's own, and was extended"],
)
def test_a_term_that_begins_with_a_line_which_ends_with_the_term_before(old_term_seen, term_end):
    began, added, ends = at("2027-01-10"), at("2027-01-26"), at("2027-02-10")
    seats = book(line(amount=0, start="2027-01-26"), date=added)
    terms = [Term(began, ends, at(old_term_seen) * 1000), Term(added, at("2028-01-26"), added * 1000 + 1)]
    known = SubscriptionTerms(record(Subscription, id="sub", customer_id="u", status="active"), terms)
    frozen = Terms(100, "15/31", ends_with_period=True)
    assert (
        with_term_end(frozen, seats.invoice.line_items[0], (added, ends), seats, known).term_end == term_end
    )
