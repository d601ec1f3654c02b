"""A whole adoption, with payments at every step, and each step tried out of order first."""

import json
from collections import Counter
from datetime import timedelta

import pytest

from paidup.app import App
from paidup.infra.clock import Clock
from paidup.infra.errors import PaidupError
from paidup.infra.settings import Settings, load
from paidup.invoices import cutover
from paidup.reconciliation import service as reconciliation
from tests.support.reconciling import gaps, reconcile
from tests.support.waiting import eventually
from tests.support.world import DAY


@pytest.fixture
def variables(variables):
    return variables | {"PAIDUP_CHARGEBEE_REQUESTS_PER_MINUTE": "100000"}


@pytest.fixture
def start(variables, monkeypatch):
    """What `paidup serve` does before it listens. Returns its refusal, if any."""

    async def start(**more):
        with monkeypatch.context() as patch:
            for name, value in (variables | {f"PAIDUP_{n}": v for n, v in more.items()}).items():
                patch.setenv(name, value)
            settings = load(Settings)
        async with App(settings) as app:
            try:
                return await app.start()
            except PaidupError as error:
                return str(error)

    return start


class Business:
    """Each purchase is worth 100 credits. `owed` is the story's own count, and `old` the old system's."""

    def __init__(self, control):
        self.control, self.owed, self.old = control, Counter(), Counter()

    async def buy(self, user_id, *, by_card=True, recorded=False, named=True, credited=False):
        invoice_id = (await self.control.create_invoice(user_id, "topup-USD"))["id"]
        payment_id = (await self.control.create_payment(invoice_id, user_id, 1000))["id"] if by_card else None
        if recorded:
            record = {"transaction[payment_method]": "other" if by_card else "bank_transfer"}
            record |= {"transaction[reference_number]": payment_id} if by_card and named else {}
            await self.control.chargebee("POST", f"/invoices/{invoice_id}/record_payment", record)
        self.owed[user_id] += 100
        self.old[user_id] += 100 * credited
        return payment_id


async def next_second(clock):
    """The commands run on real time, and Chargebee's times are whole seconds."""
    moment = clock.now().replace(microsecond=0) + timedelta(seconds=1)
    await eventually(lambda: clock.now() > moment)
    return moment


async def test_every_wallet_ends_right(make_world, control, run, variables, start, database, tmp_path):
    business, file = Business(control), tmp_path / "balances.csv"

    async def refused(*command):
        status, output = await run(*command)
        assert status == 2, output
        return output

    async def answer(*command):
        return json.loads((await run(*command, "--json"))[1])

    # A site with history.
    await business.buy("named", recorded=True, credited=True)
    await business.buy("unnamed", recorded=True, named=False, credited=True)
    await business.buy("wired", by_card=False, recorded=True, credited=True)
    half_done, lost = await business.buy("half-done", credited=True), await business.buy("lost")
    assert "PAIDUP_READ_ONLY=true" in await start()
    assert "PAIDUP_READ_ONLY=true" in await refused("reconcile", "--apply")
    assert "PAIDUP_READ_ONLY=true" in await start(START_FROM="2020-01-01T00:00Z")
    file.write_text("user_id,credits\nnamed,100\n")
    assert "after the cut-over" in await refused("import-balances", str(file), "--apply")
    assert "stage `new`" in await refused("cutover", "finish", "--apply")

    # Watching.
    watching = await make_world(read_only=True)
    began = (await next_second(watching.clock)).isoformat()
    await business.buy("named", recorded=True, credited=True)
    await watching.settle()
    assert "backfill" in await start(START_FROM=began)
    assert "backfill" in await refused("cutover", "--at", began)
    assert "after the cut-over" in await refused("import-balances", str(file), "--apply")

    # Copied. A backfill fixes no cut-over, even without PAIDUP_READ_ONLY.
    assert (await run("backfill", "--apply"))[0] == 0
    await business.buy("wired", by_card=False, recorded=True, credited=True)
    await watching.settle()
    compared = await answer("cutover", "credits", "--since", began)
    assert [(it["user_id"], it["credits"], it["paid"]) for it in compared["users"]] == [
        ("named", 100, {"USD": 1000}),
        ("wired", 100, {"USD": 1000}),
    ]
    assert "duplicate_payment" not in [gap.kind for gap in (await reconcile(watching)).gaps]

    # The old system stops, but not before it has recorded one more payment.
    at = await next_second(watching.clock)
    late = await business.buy("late", recorded=True, credited=True)
    await business.buy("card")
    await business.buy("wired", by_card=False, recorded=True)
    await watching.settle()
    assert "PAIDUP_START_FROM" in await start()
    assert "needs an offset" in await start(START_FROM=f"{at:%Y-%m-%dT%H:%M:%S}")
    assert "in the future" in await start(START_FROM=(at + timedelta(hours=2)).isoformat())
    assert half_done in await start(START_FROM=at.isoformat())
    assert await cutover.start_from(database) is None

    when = ("--at", at.isoformat())
    preview = await answer("cutover", *when)
    assert [(it["payment_id"], it["amount"], it["credits"]) for it in preview["old_payments"]] == [
        (payment_id, 1000, 100) for payment_id in (half_done, lost, late)
    ]
    assert "does not list" in await refused("cutover", "decide", "nonsense", "--credited", *when)
    assert (await run("cutover", "decide", half_done, late, "--credited", *when))[0] == 1
    assert "3 payment(s)" in await start(START_FROM=at.isoformat()), "a preview decides nothing"
    await run("cutover", "decide", half_done, late, "--credited", *when, "--apply")
    assert (
        "To grant: 100 credits"
        in (await run("cutover", "decide", "--all", "--not-credited", *when, "--apply"))[1]
    )

    # Moving in.
    assert await start(START_FROM=at.isoformat()) is None
    world = await make_world()
    await business.buy("named")
    await world.settle()
    assert "No balances" in await refused("cutover", "finish", "--apply")
    await control.configure(webhook_mode="drop")
    await reconciliation.run_daily(world.app)
    assert await database.fetchval("SELECT bool_or(applied) FROM reconciliation_runs") is False
    await control.configure(webhook_mode="deliver")

    await run("export-balances", str(file))
    assert "would double" in await refused("import-balances", str(file), "--apply")
    file.write_text(
        "user_id,credits\n" + "".join(f"{user},{credits * 10}\n" for user, credits in business.old.items())
    )
    assert (await run("import-balances", str(file), "--apply"))[0] == 0
    [wrong] = (await answer("undo-import"))["imports"]
    assert (await answer("undo-import", str(wrong["number"])))["credits"] == business.old.total() * 10
    assert (await run("undo-import", str(wrong["number"]), "--apply"))[0] == 0
    await business.buy("half-done")
    file.write_text(
        "user_id,credits\n" + "".join(f"{user},{credits}\n" for user, credits in business.old.items())
    )
    assert (await run("import-balances", str(file), "--apply"))[0] == 0
    assert (await run("cutover", "finish", "--apply"))[0] == 0

    # Live.
    await business.buy("unnamed")
    await world.settle()
    await reconciliation.run_daily(world.app)
    assert await database.fetchval("SELECT bool_or(applied) FROM reconciliation_runs") is True
    assert gaps(await reconcile(world, apply=True, deep=True)) == []
    assert {user_id: await world.balance(user_id) for user_id in business.owed} == business.owed
    assert (await world.findings(), await world.listed("invoice", status="payment_due")) == ([], [])
    assert (await run("cutover"))[0] == 0


async def test_payments_are_listed_that_are_still_settling_or_that_no_poller_has_seen(control, run, start):
    await Business(control).buy("earlier", recorded=True)
    invoice_id = (await control.create_invoice("settling", "topup-USD"))["id"]
    settling = (await control.create_payment(invoice_id, "settling", 1000, status="SETTLING"))["id"]
    await run("backfill", "--apply")
    at = (await next_second(Clock())).isoformat()
    late = await Business(control).buy("late", recorded=True)
    assert f"{settling}, {late}." in await start(START_FROM=at)


async def test_refunding_an_old_duplicate_leaves_the_unnamed_record_to_the_other_payment(make_world, control):
    await control.configure(webhook_mode="drop")
    await Business(control).buy("user-1", recorded=True, named=False)
    second = (await control.create_payment("1", "user-1", 1000))["id"]
    await control.advance_clock(60)
    await control.configure(webhook_mode="deliver")
    world = await make_world()
    await world.advance(5)
    await control.refund_payment(second)
    await world.settle()
    assert (await world.balance(), await world.recorded("refund"), await world.state_of(second)) == (
        0,
        [],
        "declined",
    )
    assert gaps(await reconcile(world, deep=True)) == []


async def test_a_new_business_starts_with_one_command(start, control, database, run):
    await control.create_invoice("user-1", "topup-USD")
    assert await start() is None
    assert (await run("cutover"))[1].startswith("Stage: live")


@pytest.mark.parametrize(("decision", "credits"), [("--credited", 0), ("--not-credited", 100)])
async def test_an_old_payment_that_turns_up_later_waits_for_a_decision(
    make_world, control, run, decision, credits
):
    payment_id = await Business(control).buy("user-1")
    await control.advance_clock(100 * DAY)
    world = await make_world()
    await world.database.execute("UPDATE poller SET had_an_old_system = true, is_moving_in = true")
    await world.run_saga(payment_id)
    assert (await world.findings(), await world.balance()) == (["undecided_payment"], 0)
    assert (await run("cutover", "decide", payment_id, decision, "--apply"))[0] == 0
    await world.work()
    assert (await world.findings(), await world.balance(), len(await world.recorded())) == ([], credits, 1)
    await control.refund_payment(payment_id)
    await world.settle()
    assert await world.balance() == credits - 100


async def test_an_unnamed_record_is_an_old_payment_s_but_not_a_new_one_s(make_world, control):
    business = Business(control)
    old = await business.buy("old", recorded=True, named=False)
    await control.advance_clock(60)
    world = await make_world()
    await world.advance(5)
    new = await business.buy("new", recorded=True, named=False)
    await world.work()
    await world.run_saga(old)
    assert (await world.state_of(old), await world.state_of(new)) == ("completed", "needs_review")


async def test_findings_are_dismissed_by_filter_as_they_were_previewed(world, run):
    async def pay_twice():
        await world.pay((await world.buy())[0])
        await world.work()

    await pay_twice()
    await pay_twice()
    dismiss = ("findings", "dismiss", "--kind", "duplicate_payment", "--reason", "the old system's")
    before = json.loads((await run(*dismiss, "--json"))[1])["before"]
    await pay_twice()
    assert ((await run(*dismiss, "--apply"))[0], len(await world.findings())) == (2, 3)
    assert ((await run(*dismiss, "--before", str(before), "--apply"))[0], len(await world.findings())) == (
        0,
        1,
    )


@pytest.mark.parametrize(
    ("days", "by_card", "status", "findings"),
    [(330, False, "future", ["start_in_doubt"]), (330, True, "active", []), (365, False, "active", [])],
)
async def test_a_start_within_the_year_that_is_paid_outside_primer_waits(
    world, days, by_card, status, findings
):
    subscription_id, invoice_id = await world.checkout(parked=False, start_in_days=days)
    await (world.pay(invoice_id) if by_card else world.pay_by_transfer(invoice_id))
    await world.settle()
    await world.submit(invoice_id=invoice_id)
    await reconcile(world, apply=True)
    assert (await world.at_chargebee("subscription", subscription_id))["status"] == status
    assert (await world.findings(), await world.balance()) == (findings, 100)
    assert (await world.app.monitor.overview()).backlog.parked_subscriptions == 0
    if findings:
        await world.staff(f"/subscriptions/{subscription_id}/update_for_items", {"start_date": 0})
        await world.settle()
        assert await world.findings() == []


async def test_deep_finds_a_refund_of_a_payment_from_before_its_window(world):
    _, payment_id = await world.buy()
    await world.advance(200 * DAY)
    await world.control.refund_payment(payment_id, 300, webhook=False)
    assert gaps(await reconcile(world), "kind") == []
    await reconcile(world, deep=True, apply=True)
    assert await world.balance() == 70
