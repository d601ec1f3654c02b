"""The commands run by the real clock, so here the sandbox's stands still."""

import json

import pytest

from paidup.dunning import service as dunning
from paidup.infra import audit
from tests.support.reconciling import everything_stored, provider_writes
from tests.support.renewing import Subscriber, stuck_charge

HOSTILE = "user\u202e1"


async def owing(world, user_id="user-1"):
    subscription_id = await world.subscribe(user_id)
    await world.control.renew_now(subscription_id)
    await world.poll()
    [invoice] = await world.listed("invoice", subscription_id=subscription_id, status="payment_due")
    return Subscriber(world, subscription_id, invoice["id"], user_id)


async def turned_on(make_world):
    world = await make_world(renewals=True)
    await dunning.store_setting(world.app)
    return world


async def test_while_off_it_shows_what_would_happen_and_changes_nothing(world, run):
    assert (await run("renewals"))[0] == 0
    first, second = await owing(world, HOSTILE), await owing(world, "user-2")
    await world.control.delete_method((await world.app.primer.saved_methods("user-2"))[0].token)
    await world.invoice()
    await world.poll()
    before = await everything_stored(world), await provider_writes(world)

    status, output = await run("renewals", "--days", "40")
    assert (status, "OFF" in output, "\u202e" in output) == (0, True, False)
    assert output.count("needs_approval (before_renewals)") == output.count("10.00 USD (this term)") == 2
    assert ("Total: 30.00 USD" in output, "Estimated total: 20.00 USD" in output) == (True, True)
    assert (output.count("subscription_cycle"), output.count("stopped (purchase)")) == (2, 1)
    _, output = await run("renewals", "list", "--status", "needs_approval", "--json")
    assert [
        (it["invoice_id"], it["standing"]["status"], it["has_saved_method"], it["once_approved"]["status"])
        for it in json.loads(output)["unpaid"]["prospects"]
    ] == [(first.invoice_id, "off", "yes", "scheduled"), (second.invoice_id, "off", "no", "no_method")]
    assert (await world.app.primer.saved_methods(HOSTILE))[0].token not in output

    status, output = await run("renewals", "approve", "--all", "--apply", "--reason", "x")
    assert (status, "Renewals are off" in output) == (2, True)
    assert (await everything_stored(world), await provider_writes(world)) == before
    assert await world.database.fetch("SELECT * FROM renewals") == []


async def test_approving_previews_and_then_has_the_service_charge(world, make_world, run, variables):
    first, second = await owing(world), await owing(world, "user-2")
    world = await turned_on(make_world)
    status, output = await run("renewals", "--status", "needs_approval", "--limit", "1")
    assert (status, "And 1 more" in output, "Total: 20.00 USD" in output) == (1, True, True)
    status, output = await run("renewals", "approve", "--all")
    assert (status, "would charge 20.00 USD" in output) == (1, True)

    act = ("--apply", "--reason", "agreed", "--operator", "on-call")
    for wrong in (
        ("approve", *act),
        ("approve", first.invoice_id, "--apply"),
        ("approve", first.invoice_id, "--all", *act),
        ("approve", first.invoice_id, "--user", "user-2", *act),
        ("approve", first.invoice_id, "no-such-invoice", *act),
        ("approve", "--all", "--status", "held", *act),
        ("--user", "user-2", "approve", "--all", *act),
        ("--status", "closed"),
    ):
        assert (await run("renewals", *wrong))[0] == 2, wrong
    read_only = variables | {"PAIDUP_READ_ONLY": "true"}
    assert (await run("renewals", "approve", "--all", *act, env=read_only))[0] == 2
    await world.collect()
    assert (await first.charges(), await audit.latest(world.database, 1)) == ([], [])

    assert (await run("renewals", "approve", "--all", "--user", "user-2", *act))[0] == 0
    await world.collect(after=1)
    assert (await first.charges(), await second.charges()) == ([], ["SETTLED"])
    status, output = await run("renewals", "approve", first.invoice_id, "--json", *act)
    assert (status, json.loads(output)["to_charge"]) == (0, {"USD": 1000})
    await world.collect(after=1)
    assert (await first.charges(), await world.balance()) == (["SETTLED"], 200)
    status, output = await run("renewals", "approve", first.invoice_id, *act)
    assert (status, "the invoice is paid" in output) == (2, True)
    assert "on-call: approve_renewal" in (await run("audit", "--subject", first.invoice_id))[1]


@pytest.mark.parametrize("was_received", [False, True])
async def test_releasing_previews_and_then_has_the_service_charge_again(make_world, run, was_received):
    world = await turned_on(make_world)
    await world.advance(1)
    subscriber = await owing(world)
    await stuck_charge(subscriber)
    await world.database.execute(
        "UPDATE charges SET created_at = now() - interval '2 hours', was_received = $1", was_received
    )
    status, output = await run("renewals")
    assert (status, "renewals release" in output) == (1, True)
    status, output = await run("renewals", "release", subscriber.invoice_id)
    assert (status, "to be charged at" in output, "WARNING" in output) == (1, True, was_received)

    act = ("renewals", "release", subscriber.invoice_id, "--apply", "--reason", "none in the dashboard")
    if was_received:
        assert ((await run(*act))[0], await world.findings()) == (2, ["charge_unknown"])
    assert (await run(*act, *["--even-if-received"] * was_received))[0] == 0
    await world.recover()
    assert (await subscriber.charges(), await world.balance(), await world.findings()) == (
        ["SETTLED"],
        200,
        [],
    )
    assert [(await run(*act))[0], len(await audit.latest(world.database, 9))] == [2, 1]


async def test_without_primer_it_says_what_it_could_not_read(world, run):
    await owing(world)
    await world.control.add_fault("primer", "error", status=401, times=100)
    status, output = await run("renewals")
    assert (status, "needs_approval" in output, "INCOMPLETE" in output) == (2, True, True)
