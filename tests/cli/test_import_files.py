"""No usual way of saving a file of balances is misread in silence."""

import json
from datetime import UTC, datetime

import openpyxl
import pytest

from paidup.cli.files.balances import read_balances
from paidup.cli.files.columns import Named
from paidup.cli.files.tables import Source, read_source
from paidup.cutover import imports
from paidup.infra.errors import PaidupError
from tests.support.books import assert_wallets_add_up

LATER = datetime(2057, 1, 31, tzinfo=UTC)


def read(text, **named):
    return [row[1:] for row in read_balances(Source("f.csv", text), named=Named(**named)).rows]


@pytest.mark.parametrize(
    "text",
    [
        "user_id,Available Credits,Valid Through\nu1,5,30-Jan-57\n",
        "id,user_id,Customer,credits,Good until,created_at\n7,u1,A,5,2057-01-31,2020-01-01\n",
        "user_id,credits,expires,last_login,Visited\nu1,5,2057-01-31,3/4/21,2020-01-01\n",
        "Users:,1\nExported,2020-01-01\nuser_id,credits,expires\nu1,5,2057-01-31\n",
        " user_id | credits | expires_at\n----+----+----\n u1 | 5 | 2057-01-31 00:00:00+00\n(1 row)\n",
        "+--+\n| user_id | balance | expires |\n+--+\n| u1 | 5 | 2057-01-31 |\n+--+\n1 row in set (0.00 sec)",
        "| user_id | credits | expiry |\n| --- | --: | :-- |\n| u1 | 5 | 2057-01-31 |\n",
    ],
)
def test_these_read_like_a_clean_file(text):
    assert read(text) == [("u1", 5, LATER)]


@pytest.mark.parametrize(
    ("text", "option", "column", "expected"),
    [
        ("user_id,Opening Balance,Spent,Closing Balance\nu1,9,4,5", "credits", "Closing Balance", None),
        ("user_id,Balance ($),Available credits\nu1,9,5", "credits", "available credits", None),
        ("user_id,Balance (€)\nu1,5", "credits", "Balance (€)", None),
        ("user_id,credits,credits_used\nu1,5,4", "credits", "credits", None),
        ("user_id,Opening Balance,Usage,Closing\nu1,9,4,5", "credits", "Closing", None),
        ("Customer Id,Credit,Debit,Net\nu1,9,4,5", "credits", "Net", None),
        ("user_id,balance,currency\nu1,5.00,USD", "credits", "balance", None),
        (f"user_id,credits,exp_at\nu1,5,{LATER.timestamp():.0f}", "expiry", "exp_at", LATER),
        ("user_id,credits,Ablaufdatum\nu1,5,31. Januar 2020", "expiry", "none", None),
        ("id,chargebee_id,credits\n1,u1,5", "user", "chargebee_id", None),
        ("user_id,stripe_customer_id,credits\nu1,cus_1,5", "user", "user_id", None),
        ("user_id,credits,End Date\nu1,5,2057-01-31", "expiry", "End Date", LATER),
        ("user_id,credits,Ablauf\nu1,5,31.01.2057", "expiry", "Ablauf", LATER),
        ("user_id,credits,Next billing\nu1,5,2057-01-31", "expiry", "none", None),
        ("user_id,credits,Last Day\nu1,5,2057-01-30", "expiry", "Last Day", LATER),
        ("user_id,credits,Last Day\nu1,5,2020-01-30", "expiry", "none", None),
        ("user_id,credits,Lasts\nu1,5,2057-01-31T00:00:00Z", "expiry", "Lasts", LATER),
        ("user_id,credits,Assigned to\nu1,5,31-Jan-57", "expiry", "Assigned to", LATER),
        ("user_id,credits,Cut-off date\nu1,5,20570131", "expiry", "Cut-off date", LATER),
        ("user_id,credits,Note\nu1,5,good until 31 January 2057", "expiry", "none", None),
        ("user_id,credits,expires,Extended to\nu1,5,,2057-01-31", "expiry", "Extended to", LATER),
        ("Kunde;Guthaben\nu1;5", "user", "Kunde", None),
    ],
)
def test_where_a_column_is_in_doubt_it_asks(text, option, column, expected):
    with pytest.raises(PaidupError, match=f"--{option}-column"):
        read(text)
    also = {"credits": "Guthaben"} if "Guthaben" in text else {}
    assert read(text, **{option: column}, **also) == [("u1", 5, expected)]


@pytest.mark.parametrize(
    "cell",
    ["Total credits", "Summe", "u1 Total", "Grand Total", "Gesamtergebnis", "1001.0", "#N/A", "NULL", "nan"],
)
def test_what_is_no_id_is_refused_unless_it_is_marked(cell):
    with pytest.raises(PaidupError, match="line 3"):
        read(f"user_id,credits\nu1,11\n{cell},11\n")
    assert read(f"user_id,credits\n'{cell},11\n") == [(cell, 11, None)]


def test_a_future_date_is_noticed_below_any_number_of_past_ones():
    rows = "".join(f"u{number},5,2020-01-01\n" for number in range(200))
    assert len(read(f"user_id,credits,Last seen\n{rows}")) == 200
    with pytest.raises(PaidupError, match="--expiry-column"):
        read(f"user_id,credits,Last seen\n{rows}last,5,2057-01-31")


@pytest.mark.parametrize("below", ["", "zoe,7\n"])
def test_rows_above_the_header_are_refused(below):
    with pytest.raises(PaidupError, match="line 2 looks like data, but is above the header on line 3"):
        read(f"Balances\nann,5\nuser_id,credits\n{below}")


@pytest.mark.parametrize(
    "text",
    [
        "user,credits,note\nu1,1,200",
        "user,credits,note\nu1,-1,200.00\nu2,5,vip\nu3,5,",
        "user,credits,spent\nu1,1,200,\nu2,5,4",
    ],
)
def test_an_unquoted_thousands_separator_is_refused(text):
    with pytest.raises(PaidupError, match=r"(?s)1 bad row.*line 2: -?1,200(\.00)? may be one number"):
        read(text, credits="credits")


@pytest.mark.parametrize(
    "text",
    ["user,credits,spent\nu1,1,200", "user,credits,seats\nu1,1,200\nu2,5,4", "user;credits;note\nu1;1;200"],
)
def test_three_digits_that_are_no_part_of_the_credits_are_left_alone(text):
    assert read(text, credits="credits")[0] == ("u1", 1, None)


def workbook(tmp_path, merged=(), **sheets):
    book = openpyxl.Workbook()
    for title, rows in sheets.items():
        sheet = book.create_sheet(title)
        for row in rows:
            sheet.append(row)
        for cells in merged:
            sheet.merge_cells(cells)
    book.save(tmp_path / "f.xlsx")
    return str(tmp_path / "f.xlsx")


def test_a_workbook_reads_like_its_csv(tmp_path):
    rows = [
        ["Balances"],
        [],
        ["Customer Id", "Credits", "Expires"],
        [1001, 1200.0, LATER.date()],
        ["007", -5],
    ]
    found = read_balances(read_source(workbook(tmp_path, Balances=rows))).rows
    assert found == [(4, "1001", 1200, LATER), (5, "007", -5, None)]


@pytest.mark.parametrize(("row", "cause"), [([10**17, 1], "rounded"), (["u1", 1.234], "not a whole number")])
def test_a_workbook_s_numbers_are_not_guessed(tmp_path, row, cause):
    with pytest.raises(PaidupError, match=cause):
        read_balances(read_source(workbook(tmp_path, Balances=[["user_id", "credits"], row])))


def test_an_expiry_that_is_merged_over_rows_holds_for_each(tmp_path):
    rows = [
        ["Balances"],
        [],
        ["user", "credits", "expires"],
        ["a", 1, LATER.date()],
        ["b", 2],
        ["c", 3],
        ["d", 4],
    ]
    found = read_balances(read_source(workbook(tmp_path, ["A1:C2", "C4:C6"], May=rows))).rows
    assert [row.expires_at for row in found] == [LATER, LATER, LATER, None]
    with pytest.raises(PaidupError, match="B4:B5 is merged"):
        read_source(workbook(tmp_path, ["B4:B5"], May=rows))


def test_an_expiry_far_down_the_file_is_noticed():
    rows = "".join(f"u{number},5,\n" for number in range(2000))
    with pytest.raises(PaidupError, match="--expiry-column"):
        read(f"user_id,credits,Ablauf\n{rows}last,5,31.01.2057")


def test_a_formula_that_has_no_value_is_not_an_empty_cell(tmp_path):
    with pytest.raises(PaidupError, match="C2 has no value"):
        read_source(workbook(tmp_path, May=[["user_id", "credits", "expires"], ["u1", 1, "=TODAY()+30"]]))


async def test_importing_anew_leaves_lasting_credits_lasting(world, run, tmp_path):
    await world.buy()
    file = tmp_path / "f.csv"
    file.write_text("user_id,credits,expires_at\nuser-1,100,2057-01-31\n")
    await run("import-balances", str(file), "--apply", "--add")
    await world.spend(60, "job")
    number = str(json.loads((await run("undo-import", "--json"))[1])["imports"][0]["number"])
    await run("undo-import", number, "--apply")
    await run("import-balances", str(file), "--apply", "--add")
    usage = await world.usage()
    assert (usage.balance, usage.next_expiry_credits) == (140, 40)
    await assert_wallets_add_up(world.database)
    assert (await run("report", "--month", f"{world.clock.now():%Y-%m}"))[0] == 0


def test_of_two_sheets_one_has_to_be_named(tmp_path):
    path = workbook(
        tmp_path, May=[["user_id", "credits"], ["u1", 1]], June=[["user_id", "credits"], ["u1", 2]]
    )
    with pytest.raises(PaidupError, match="'May', 'June'"):
        read_source(path)
    assert read_balances(read_source(path, "june")).rows[0].credits == 2


async def test_ids_are_compared_with_chargebee_s(world, control, run, tmp_path):
    await control.create_customer("old-1")
    for user_id in ("old-2", "forgotten"):
        await world.checkout(user_id, parked=False)
    await world.settle()
    await world.database.execute(
        "UPDATE poller SET start_from = now() + interval '1 minute', is_moving_in = true"
    )
    file = tmp_path / "f.csv"
    file.write_text("User;Available credits;Note\nold-1;1\nOLD-2;2\nsomeone@example.com;3\n")
    command = ("import-balances", str(file))

    preview = json.loads((await run(*command, "--json"))[1])
    assert preview["columns"] == {"user_id": "User", "credits": "Available credits"}
    assert preview["unknown_ids"] == ["OLD-2", "someone@example.com"]
    assert preview["subscribers_missing"] == ["forgotten", "old-2"]
    assert [row["credits"] for row in preview["first_rows"]] == [1, 2, 3]
    status, output = await run(*command, "--apply")
    assert (status, "2 bad rows" in output) == (2, True)
    status, output = await run(*command, "--apply", "--allow-unknown-ids")
    assert (status, "but 'old-2' is" in output, await world.balance("old-1")) == (2, True, 0)


@pytest.mark.parametrize(("customer", "most_listed"), [("Old-1", 10), ("old-1", 0)])
async def test_letter_case_is_compared_with_customers_that_the_mirror_lacks(
    world, control, run, tmp_path, monkeypatch, customer, most_listed
):
    monkeypatch.setattr(imports, "MAX_CUSTOMERS_LISTED", most_listed)
    # A full page, so that the customer is beyond a listing that is cut short.
    for number in range(0 if most_listed else 100):
        await control.create_customer(f"early-{number}")
    await control.advance_clock(1)
    await control.create_customer(customer)
    file = tmp_path / "f.csv"
    file.write_text("user_id,credits\nOLD-1,5\nnew-1,5\n")
    command = ("import-balances", str(file), "--allow-unknown-ids")
    assert ("Not checked" in (await run(*command))[1]) == (not most_listed)
    status, output = await run(*command, "--apply")
    assert (status, "1 bad row" in output, f"but '{customer}' is" in output) == (2, True, True)


async def test_an_export_is_not_imported_where_it_came_from(world, run, tmp_path):
    await world.buy()
    file = str(tmp_path / "f.csv")
    await run("export-balances", file)
    await world.spend(30, "since")
    status, output = await run("import-balances", file, "--apply")
    assert (status, "would double" in output, await world.balance()) == (2, True, 70)


async def test_an_import_is_undone_whatever_has_become_of_its_credits(world, control, run, tmp_path):
    await world.buy("buyer")
    file = tmp_path / "f.csv"
    file.write_text("user_id,credits\nbuyer,-30\nspender,50\nempty,0\n")
    load = ("import-balances", str(file), "--apply", "--allow-unknown-ids")
    assert "--add" in (await run(*load))[1]
    assert (await run(*load, "--add"))[0] == 0
    await world.spend(20, "job", "spender")
    number = str(json.loads((await run("undo-import", "--json"))[1])["imports"][0]["number"])

    status, output = await run("undo-import", number, "--json")
    assert (status, json.loads(output)) == (
        1,
        {"applied": False, "users": 3, "credits": 20, "users_left_in_debt": 1},
    )
    assert (await run("undo-import", number, "--apply"))[0] == 0
    assert (await world.balance("buyer"), await world.balance("spender")) == (100, -20)
    assert (await run("undo-import", number, "--apply"))[0] == 2
    assert (await run(*load, "--add"))[0] == 0
    assert (await world.balance("buyer"), await world.balance("spender")) == (70, 30)
    await assert_wallets_add_up(world.database)
