from datetime import UTC, datetime

import pytest

from paidup.cli.files.balances import read_balances
from paidup.cli.files.cells import DateOrder, DecimalMark, expiry, whole_number
from paidup.cli.files.tables import BadCell, Source
from paidup.infra.errors import PaidupError

JANUARY_31 = datetime(2027, 1, 31, tzinfo=UTC)


def read(text):
    return [row[1:] for row in read_balances(Source("balances.csv", text)).rows]


@pytest.mark.parametrize(
    "text",
    [
        "user_id,credits,expires_at\na,1200,2027-01-31\nb,-5,\n",
        "Balances, January\r\n\r\nCustomer ID;Name;Balance;Expiry Date\r\n"
        "a;A, Inc;1.200,00;31.01.2027\r\n;;;\r\nb;B;(5)\r\n",
        "EXPIRES\tCREDITS\tUSER\n 1/31/2027 \t1 200\t a\nnever\t\u22125\tb",
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one(text):
    assert read(text) == [("a", 1200, JANUARY_31), ("b", -5, None)]


@pytest.mark.parametrize(
    "cell",
    [
        "2027-01-31T01:00:00+01:00",
        "2027/1/31",
        "31-Jan-2027 00:00",
        "January 31, 2027",
        "1801353600",
        "2027-01-31 00:00:00 UTC",
        "31 Jan 2027 02:00 GMT+2",
        "1/31/2027 12:00 AM",
        "20270131",
    ],
)
def test_dates_are_read_in_many_spellings(cell):
    assert expiry(cell, None) == JANUARY_31


@pytest.mark.parametrize(
    "cell",
    ["01/02/2027", "31/01/27", "March 2027", "31 Jan", "46418", "2027-01-31 09:00 CST", "1970-01-01", "0"],
)
def test_a_date_is_never_guessed(cell):
    with pytest.raises(BadCell):
        expiry(cell, None)


def test_options_settle_what_is_ambiguous():
    assert [expiry("01/02/2027", order).month for order in DateOrder] == [2, 1]
    assert [whole_number("1,000", mark) for mark in DecimalMark] == [1000, 1]
    with pytest.raises(BadCell, match="not a day-first date"):
        expiry("01/31/2027", DateOrder.DAY_FIRST)


def test_every_bad_row_is_named_by_its_line():
    rows = {
        "a,1.5,": "not a whole number",
        'b,"1,200",': "--decimal-mark",
        "b,1.2E+06,": "rounded",
        "b\u00a0c,1,": "invisible character",
        "c,,": "credits are empty",
        ",5,": "is empty",
        "d,5,01/02/2027": "--date-order",
        "e,-5,2027-01-31": "cannot expire",
        "good,7,": "also on line 2",
        "good,-7,": "also on line 2",
        "dated,-7,": "a debt must be its only row",
        "f,1,,200": "more cells",
        f"g,{2**63},": "more than a wallet can hold",
        "Total,12,": "looks like a total",
    }
    with pytest.raises(PaidupError) as refusal:
        read("\n".join(["user_id,credits,expires_at", "good,7,", "", "dated,1,2027-01-31", *rows]))
    named = str(refusal.value).splitlines()[1:]
    for line, (message, words) in enumerate(zip(named, rows.values(), strict=True), 5):
        assert (message.startswith(f"  line {line}: "), words in message) == (True, True), message


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("a,5\nb,6", "no header"),
        ("user_id,credits,balance\na,1,2", "--credits-column"),
        ("user_id,credits,when it expires\na,1,2027-01-31", "--expiry-column"),
        ("user_id,credits\n" + "a,x\n" * 60, "and 10 more$"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(text, words):
    with pytest.raises(PaidupError, match=words):
        read(text)
