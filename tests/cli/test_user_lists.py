import asyncio
import json
import subprocess
import sys

import pytest
from typer.testing import CliRunner

from paidup.cli.files import tables, user_lists
from paidup.cli.files.tables import Source, read_source
from paidup.cli.files.user_lists import read_users
from paidup.cli.main import commands
from paidup.devtools.demo.replica import only
from paidup.infra.errors import PaidupError


def users(text, column=None):
    return read_users(Source("users.csv", text), column).ids


@pytest.mark.parametrize(
    "text",
    [
        "user 1\n007\n",
        " user 1 , 007,\r\n\r\nuser 1",
        "user 1; 007, user 1\t",
        "user 1,\r007",
        '"user 1", "007"',
        "Customers\nuser 1\n'007",
        "```csv\nCustomer Id,Name\nuser 1,A\n007,B\n```",
        "Customers to check\n\nID\nuser 1\n007",
        'Customers\n,,\nCUSTOMER ID,Email\nuser 1,"a,\nb"\n,,\n="007",c',
        "Id,Customer Id,Amount\n1,user 1,10.00\n2,007,10.00\n3,007,5.00",
        "sep=;\nInvoice Number;Customer Id;Amount\n1;user 1;10,00\n2;007;10,00",
        "subscriptions.id,customers.id\ns1,user 1\ns2,007",
        "subscription[id],subscription[customer_id],customer[id]\ns1,user 1,user 1\ns2,007,007",
        "id\torderId\tcustomerId\np1\t1\tuser 1\np2\t2\t\np3\t3\t007",
        "Id,First Name,Email\nuser 1,A,a@example.com\nId,First Name,Email\n007,B,b@example.com",
    ],
)
def test_lists_and_exports_give_the_same_users(text):
    assert users(text) == ["user 1", "007"]


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ("Id,Status,Amount,Email\n1,paid,10.00,a@example.com", "'Id' may be an invoice's"),
        ("id,amount,orderId\np1,10.00,1", "no customer id"),
        ("Invoice Number\n1\n2", "no customer id"),
        ("user-1\tAnn\nuser-2\tBo", "several columns"),
        ("Customer Id,customer_id\na,b", "mean the same"),
        ("Customer Id\n", "names no user"),
        ("Customer Id,Amount\na,5\nTotal,5", "line 3: 'Total' looks like a total"),
        ("ann\nCustomer Id\nzoe", "line 1 looks like data, but is above the header on line 2"),
        ("ann,a@example.com\nCustomer Id,Email\nzoe,z@example.com", "above the header"),
        ("a\n1.23457E+15\n..", "(?s)line 2: a spreadsheet has rounded.*line 3"),
        ('Customer Id,Note\na,"open\nb,x', "line 2 has a quotation mark"),
        ("Name,Customer Id\nAcme, Inc,a", "line 2: has more cells"),
    ],
)
def test_what_is_unclear_is_refused(text, words):
    with pytest.raises(PaidupError, match=words):
        users(text)


def test_what_is_passed_over_is_noted():
    notes = read_users(Source("f", "Payments\nid,customerId\np1,\np2,a")).notes
    assert ["line 2" in notes[0], "line 3" in notes[1]] == [True, True]


def test_a_column_can_be_named():
    assert users("Report\nKunde;Betrag\na;1\nb;2", "kunde") == ["a", "b"]
    with pytest.raises(PaidupError, match="no column 'Client'"):
        users("Kunde\na", "Client")


@pytest.mark.parametrize(
    ("encoding", "user"), [("utf-8", "Zoë"), ("utf-8-sig", "Zoë"), ("utf-16", "Zoë"), ("cp1252", "zoe")]
)
def test_the_usual_encodings_are_read(tmp_path, encoding, user):
    (tmp_path / "f").write_text(f"Customer Id,Name\n{user},Zoë\n", encoding)
    assert read_users(read_source(str(tmp_path / "f"))).ids == [user]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b" \n", "is empty"),
        (b"", "is empty"),
        (b"PK\x03\x04", "save it as CSV"),
        (b"a\0b\0", "not text"),
        (b"Zo\xeb\n", "save the file as UTF-8"),
        (b"a\nb\nc\n", "more than 2 users"),
        (b"a" * 21, "larger than"),
        (b"a\n" * 6, "more than 5 lines"),
        (None, "cannot be read"),
    ],
)
def test_a_file_that_cannot_be_used_says_why(tmp_path, monkeypatch, data, words):
    monkeypatch.setattr(tables, "MAX_BYTES", 20)
    monkeypatch.setattr(tables, "MAX_LINES", 5)
    monkeypatch.setattr(user_lists, "MAX_USERS", 2)
    if data is not None:
        (tmp_path / "f").write_bytes(data)
    with pytest.raises(PaidupError, match=words):
        read_users(read_source(str(tmp_path / "f")))


@pytest.mark.usefixtures("run")  # For its guard on the logs. This test needs stdout by itself.
async def test_recovery_carries_on_past_a_failure_and_can_be_run_again(world, control, variables):
    arguments = ["wallet-recovery-collect", "--apply", "--json"]
    for user_id in ("user 1", "user 2"):
        invoice = await control.create_invoice(user_id, "topup-USD")
        await control.create_payment(invoice["id"], user_id, 1000, webhook=False)
    await control.add_fault("primer", "error", status=400)
    first = await asyncio.to_thread(
        subprocess.run,
        [sys.executable, "-m", "paidup", *arguments],
        input=b"user 1, user 2\n",
        env=only(variables),
        capture_output=True,
    )
    assert (first.returncode, outcomes(first.stdout)) == (2, [("user 1", None, 1), ("user 2", 100, 0)])

    export = "Id;Customer Id\n1;user 1\n2;user 2\n3;\n"
    again = await asyncio.to_thread(
        CliRunner().invoke, commands, [*arguments, "--file", "-"], input=export, env=variables
    )
    assert (again.exit_code, outcomes(again.stdout)) == (0, [("user 1", 100, 0), ("user 2", 100, 0)])


def outcomes(output):
    return [
        (each["id"], each["balance_after"], len(each["errors"])) for each in json.loads(output)["reports"]
    ]
