"""The money model as pure tables. A price of 1,000 buys 100 credits."""

from dataclasses import replace
from datetime import UTC, datetime
from fractions import Fraction

import pytest
from hypothesis import given
from hypothesis import strategies as st

from paidup.entitlements.grants import entitlements
from paidup.entitlements.model import (
    AccountFacts,
    Application,
    InvoiceFacts,
    InvoiceState,
    LineFacts,
    NoteFacts,
    Refund,
    RefundMatch,
    Reversal,
    Tender,
    Terms,
    TransactionFacts,
    Transfer,
)
from paidup.entitlements.periods import DAY
from paidup.entitlements.refund_matching import match_refunds, reference_digests

TRANSACTIONS = {
    "wire": TransactionFacts("bank_transfer"),
    "by wire": TransactionFacts("bank_transfer"),
    "by check": TransactionFacts("check"),
    "by other": TransactionFacts("other"),
    "naming a": TransactionFacts("bank_transfer", reference_digests(["for a, thanks"])),
    "of b": TransactionFacts("other", refunded_transaction_id="b"),
    "of the wire": TransactionFacts("other", refunded_transaction_id="wire"),
}


def invoice(id, total, *notes, due=0, rate=100, **paid):
    line = LineFacts(Fraction(total), "plan#1", Terms(rate, str(Fraction(total, 1000))))
    applications = tuple(Application(name, amount) for name, amount in paid.items())
    state = InvoiceState.UNPAID if due else InvoiceState.PAID
    return InvoiceFacts(id, state, total, due, lines=(line,), applications=applications, notes=notes)


def spent(amount, on):
    return NoteFacts(f"to {on}", amount, transfers=(Transfer(on, amount),))


def refund(amount, how="by other", at=0):
    return NoteFacts(how, amount, refunds=(Refund(how, amount, at),))


def card(id, on, amount, *reversed, surplus=0, own=()):
    return Tender(id, on, amount, surplus, tuple(Reversal(it, 0) for it in reversed), id, own)


def account(*facts):
    invoices, tenders, matches = (
        tuple(it for it in facts if isinstance(it, kind)) for kind in (InvoiceFacts, Tender, RefundMatch)
    )
    return AccountFacts(invoices, tenders, TRANSACTIONS, matches)


def credits(*facts, as_of=0):
    found = entitlements(account(*facts), as_of)
    return [sum(found[key].credits.values()) for key in sorted(found)]


FIRST = invoice("1", 1000, spent(900, "2"), a=1000)
CASES = {
    "an unpaid upgrade": ([100, 0], FIRST, invoice("2", 2700, due=1800)),
    "an upgrade paid in part": ([100, 0], FIRST, invoice("2", 2700, due=800, b=1000)),
    "a paid upgrade": ([10, 270], FIRST, invoice("2", 2700, b=1800)),
    "two unpaid changes": (
        [100, 0, 0],
        FIRST,
        invoice("2", 2700, spent(900, "3"), due=1800),
        invoice("3", 2000, due=1100),
    ),
    "an unpaid upgrade, and a refund": (
        [70, 0],
        FIRST,
        invoice("2", 2700, due=1800),
        card("a", "1", 1000, 300),
    ),
    "cash on an unpaid upgrade does not stand in for refunded credit": (
        [0, 0],
        FIRST,
        invoice("2", 2700, due=800, b=1000),
        card("a", "1", 1000, 1000),
    ),
    "a refund is priced where its money is": (
        [0, 500],
        FIRST,
        invoice("2", 2700, rate=200, b=1800),
        card("a", "1", 1000, 300),
    ),
    "also when staff record it on the other invoice": (
        [0, 500],
        FIRST,
        invoice("2", 2700, refund(300), rate=200, b=1800),
        card("a", "1", 1000, 300),
    ),
    "both payments go back, and the first is recorded on the second invoice": (
        [0, 0],
        FIRST,
        invoice("2", 2700, refund(1000), b=1800),
        card("a", "1", 1000, 1000),
        card("b", "2", 1800, 1800),
    ),
    "a transfer's refund and a card's": (
        [0],
        invoice("1", 1000, refund(500, "by wire"), wire=500, a=500),
        card("a", "1", 500, 500),
    ),
    "one record for both": (
        [0],
        invoice("1", 1000, refund(1000, "by wire"), wire=500, a=500),
        card("a", "1", 500, 500),
    ),
    "a refund that only Chargebee shows": (
        [70],
        invoice("1", 1000, refund(300), a=1000),
        card("a", "1", 1000),
    ),
    "our record, and staff's of the same": (
        [70],
        invoice("1", 1000, refund(300, "ours"), refund(300), a=1000),
        card("a", "1", 1000, 300, own=("ours",)),
    ),
    "our record of a chargeback that was overturned": (
        [100],
        invoice("1", 1000, refund(1000, "ours"), a=1000),
        card("a", "1", 1000, 0, own=("ours",)),
    ),
    "a refund pays out waiting credit": (
        [50],
        invoice("1", 1000, NoteFacts("n", 500)),
        replace(card("a", "1", 1000, 500), transaction_id=None),
    ),
    "unless it was recorded before that": (
        [20],
        invoice("1", 1000, refund(300, "ours"), NoteFacts("n", 500), a=1000),
        card("a", "1", 1000, 300, own=("ours",)),
    ),
    "a named record on another invoice is the card's refund, and a transfer on its own is more money": (
        [50, 100],
        invoice("1", 1000, refund(200, "by wire"), a=1000),
        invoice("2", 1000, refund(300, "naming a"), b=1000),
        card("a", "1", 1000, 300),
    ),
    "a payment that was moved": (
        [0, 60],
        invoice("1", 1000, due=1000),
        invoice("2", 1000, a=1000),
        card("a", "1", 1000, 400),
    ),
    "a surplus that paid the next invoice goes first": (
        [100, 0],
        invoice("1", 1000, a=1000),
        invoice("2", 1000, a=1000),
        card("a", "1", 2000, 1000, surplus=1000),
    ),
}


@pytest.mark.parametrize("case", CASES)
def test_credits_by_invoice(case):
    expected, *facts = CASES[case]
    assert credits(*facts) == credits(*reversed(facts)) == expected


def halves(note):
    return invoice("1", 1000, note, wire=500, a=500), card("a", "1", 500, 500)


def two_cards(note, *reversed_of_b):
    second = invoice("2", 2700, note, b=1800)
    return FIRST, second, card("a", "1", 1000, 300), card("b", "2", 1800, *reversed_of_b)


def unrelated(note):
    return (
        invoice("1", 1000, a=1000),
        invoice("2", 1000, note, b=1000),
        card("a", "1", 1000, 300),
        card("b", "2", 1000),
    )


MATCHES = {
    "its refunded transaction": ("wire", "certain", *halves(refund(500, "of the wire"))),
    "its reference, before its method": ("a", "certain", *halves(refund(500, "naming a"))),
    "its method": ("wire", "certain", *halves(refund(500, "by wire"))),
    "another method": ("a", "ambiguous", *halves(refund(500, "by check"))),
    "a transaction that could not be read": ("a", "ambiguous", *halves(refund(500, "unread"))),
    "its refunded card": ("b", "certain", *two_cards(refund(200, "of b"), 500)),
    "its amount, if Primer shows no refund of that card": ("a", "certain", *two_cards(refund(300, "of b"))),
    "its amount": ("a", "certain", *two_cards(refund(300))),
    "its own invoice's payment, of two with that amount": ("b", "certain", *two_cards(refund(300), 300)),
    "a stored match": (
        "a",
        "open",
        *two_cards(refund(300), 300),
        RefundMatch("by other", "a", 300, "amount"),
    ),
    "its reference, before a stored match": (
        "a",
        "certain",
        *two_cards(refund(300, "naming a"), 1800),
        RefundMatch("naming a", "b", 300, "refunded_transaction"),
    ),
    "another amount": ("a", "ambiguous", *two_cards(refund(200))),
    "its amount, on an unrelated invoice": ("a", "ambiguous", *unrelated(refund(300))),
    "the same, a month later": ("a", "ambiguous", *unrelated(refund(300, at=31 * DAY))),
    "the same, two months later": ("b", "open", *unrelated(refund(300, at=61 * DAY))),
    "the same, a week before": ("b", "open", *unrelated(refund(300, at=-7 * DAY))),
    "the same, in another currency": (
        "b",
        "open",
        *(
            replace(it, currency=it.id) if isinstance(it, InvoiceFacts) else it
            for it in unrelated(refund(300))
        ),
    ),
}


@pytest.mark.parametrize("case", MATCHES)
def test_a_refund_is_matched_by(case):
    tender_id, how_sure, *facts = MATCHES[case]
    [found] = match_refunds(account(*facts))
    sure = "ambiguous" if found.is_ambiguous else "certain" if found.is_final else "open"
    assert (found.match.tender_id, sure) == (tender_id, how_sure)


@given(data=st.data())
def test_each_refund_counts_once_wherever_it_is_recorded_by_name(data):
    """A chain of paid plan changes. One credit costs one cent, so nothing is rounded."""
    invoices, tenders, transactions, credit, kept = [], [], {}, 0, 0
    count = data.draw(st.integers(1, 4))
    for number in range(count):
        name, cash = f"card-{number}", data.draw(st.integers(1, 1000))
        total = cash + credit
        credit = data.draw(st.integers(0, total)) if number + 1 < count else 0
        notes = [spent(credit, str(number + 1))] if credit else []
        invoices.append(invoice(str(number), total, *notes, rate=1000, **{name: cash}))
        tenders.append(card(name, str(number), cash, data.draw(st.integers(0, cash))))
        kept += cash - tenders[-1].reversed
    for tender in tenders:
        at = data.draw(st.none() | st.integers(0, count - 1))
        if at is not None and tender.reversed:
            room = invoices[at].total - sum(note.total for note in invoices[at].notes)
            note = refund(min(room, tender.reversed), f"of {tender.payment_id}")
            transactions[note.id] = TransactionFacts("other", reference_digests([tender.payment_id]))
            invoices[at] = replace(invoices[at], notes=(*invoices[at].notes, note))
    found = entitlements(AccountFacts(tuple(invoices), tuple(tenders), transactions), 0)
    assert sum(sum(it.credits.values()) for it in found.values()) == kept


def day(text):
    return int(datetime.fromisoformat(text).replace(tzinfo=UTC).timestamp())


def monthly(start, end, months, *notes, **terms):
    terms = Terms(100, months, is_monthly=True, **terms)
    line = LineFacts(Fraction(12_000), "plan#1", terms, "sub", True, True, day(start), day(end))
    return InvoiceFacts("1", InvoiceState.PAID, 12_000, lines=(line,), notes=notes)


YEAR = ("2027-01-31", "2028-01-31", "12")


@pytest.mark.parametrize(
    ("facts", "as_of", "granted", "next_grant"),
    [
        (monthly(*YEAR), "2027-01-30", [100], "2027-02-28"),
        (monthly(*YEAR), "2027-02-28", [100, 100], "2027-03-31"),
        (monthly(*YEAR), "2029-01-01", [100] * 12, None),
        (monthly(*YEAR, NoteFacts("n", 9500)), "2027-02-28", [100, 100], "2027-03-31"),
        (monthly(*YEAR, NoteFacts("n", 9500)), "2027-05-01", [100, 100, 50, 0], None),
        (monthly(*YEAR, NoteFacts("n", 11_500)), "2027-02-28", [50, 0], None),
        (monthly("2027-04-16", "2027-07-01", "5/2"), "2027-05-01", [50, 100], "2027-06-01"),
    ],
)
def test_a_monthly_schedule(facts, as_of, granted, next_grant):
    [found] = entitlements(account(facts), day(as_of)).values()
    assert [grant.credits for grant in found.grants] == granted
    assert found.next_grant_at == (next_grant and day(next_grant))


@pytest.mark.parametrize(
    ("terms", "expiries"),
    [
        ({}, [None, None]),
        ({"ends_with_period": True}, ["2027-02-28", "2027-03-31"]),
        ({"ends_with_period": True, "expires_at": day("2027-03-20")}, ["2027-03-20", "2027-03-31"]),
        ({"lasts_days": 10, "expires_at": day("2027-02-11")}, ["2027-02-11", "2027-03-10"]),
    ],
)
def test_each_month_s_credits_expire_by_themselves(terms, expiries):
    [found] = entitlements(account(monthly(*YEAR, **terms)), day("2027-03-01")).values()
    assert [grant.expires_at for grant in found.grants] == [it and day(it) for it in expiries]


def test_only_the_months_after_the_cut_over_are_ours():
    old = replace(monthly(*YEAR), was_paid_at_cutover=True)
    [found] = entitlements(account(old), day("2027-05-01"), day("2027-03-15")).values()
    assert [grant.credits for grant in found.grants] == [0, 0, 100, 100]
