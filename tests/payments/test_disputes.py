import itertools
import json

import pytest

from paidup.devtools.demo.replica import environment_for
from paidup.payments import sweep
from paidup.payments.disputes import DisputeEvent, Outcome, fold
from tests.support.client import TOKEN, status_of
from tests.support.processes import paidup


async def chargebacks(world):
    refunds = await world.listed("transaction", type="refund")
    assert {row["payment_method"] for row in refunds} <= {"chargeback"}
    return [row["amount"] for row in refunds]


async def dispute(world, payment_id, status="OPEN", **more):
    await world.control.send_dispute(payment_id, status=status, **more)
    await world.settle()


def folded(events, settlements=None):
    read = [
        DisputeEvent.read(dict(zip(("type", "status"), event.split(), strict=False)), 0) for event in events
    ]
    return [each.outcome for each in fold(read, settlements or {}, 1000, "USD")]


@pytest.mark.parametrize(
    ("events", "outcomes"),
    [
        ([""], ["open"]),
        (["RETRIEVAL OPEN", "RETRIEVAL EXPIRED"], []),
        (["RETRIEVAL EXPIRED", "DISPUTE OPEN"], ["open"]),
        (["DISPUTE CHALLENGED", "DISPUTE SOMETHING_NEW"], ["open"]),
        (["", "DISPUTE OPEN", "DISPUTE CHALLENGED", "DISPUTE WON"], ["won"]),
        (["DISPUTE OPEN", "DISPUTE CANCELLED"], ["won"]),
        (["DISPUTE OPEN", "DISPUTE ACCEPTED"], ["lost"]),
        (["DISPUTE OPEN", "DISPUTE EXPIRED"], ["lost"]),
        (["DISPUTE WON", "DISPUTE LOST"], ["lost"]),
        (["DISPUTE WON", "PREARBITRATION OPEN"], ["open"]),
        (["DISPUTE WON", "PREARBITRATION OPEN", "PREARBITRATION LOST"], ["lost"]),
        (["DISPUTE OPEN", "PREARBITRATION OPEN", "PREARBITRATION CANCELLED"], ["won"]),
        (["DISPUTE LOST", "PREARBITRATION OPEN"], ["lost"]),
        (["DISPUTE LOST", "PREARBITRATION CANCELLED"], ["lost"]),
        (["DISPUTE LOST", "PREARBITRATION WON"], ["won"]),
    ],
)
def test_an_outcome_depends_only_on_which_events_came(events, outcomes):
    for order in itertools.permutations(events):
        assert folded(order) == folded(order * 2) == outcomes


def test_an_operator_settles_one_stage_and_primer_has_the_last_word():
    won = {("", "DISPUTE"): Outcome.WON}
    assert folded(["DISPUTE OPEN"], won) == ["won"]
    assert folded(["DISPUTE OPEN", "DISPUTE LOST"], won) == ["lost"]
    assert folded(["DISPUTE OPEN", "PREARBITRATION OPEN"], won) == ["open"]


@pytest.mark.parametrize("opening", ["status", "opened", "both"])
async def test_an_open_dispute_takes_the_credits_and_winning_gives_them_back(world, opening):
    await world.control.configure(dispute_opening_events=opening, webhook_mode="duplicate")
    _, payment_id = await world.buy()
    await world.spend(30, "key")
    await dispute(world, payment_id)
    answer = await world.submit(payment_id=payment_id)
    assert (status_of(answer), answer.reason, answer.usage.balance) == ("NEEDS_REVIEW", "open_dispute", -30)
    assert await world.findings() == ["open_dispute"]

    await dispute(world, payment_id, "WON")
    await dispute(world, payment_id, "OPEN")
    assert await world.entries() == [("grant", 100), ("spend", -30), ("clawback", -100), ("restore", 100)]
    assert (await chargebacks(world), await world.findings()) == ([], [])


@pytest.mark.parametrize("status", ["LOST", "ACCEPTED", "EXPIRED"])
async def test_a_lost_dispute_is_recorded_once_as_a_chargeback(world, status):
    _, payment_id = await world.buy()
    for each in ("OPEN", status, status, "OPEN"):
        await dispute(world, payment_id, each, amount=400)
    assert await world.entries() == [("grant", 100), ("clawback", -40)]
    assert (await chargebacks(world), await world.findings()) == ([400], [])
    assert [note["reason_code"] for note in await world.listed("credit_note")] == ["chargeback"]


async def test_a_retrieval_moves_nothing(world):
    _, payment_id = await world.buy()
    await dispute(world, payment_id, type="RETRIEVAL")
    await dispute(world, payment_id, "EXPIRED", type="RETRIEVAL")
    assert (await world.entries(), await world.findings()) == ([("grant", 100)], [])


async def test_a_dispute_before_its_payment_is_seen_leaves_nothing_to_spend_until_it_is_won(world):
    _, invoice_id = await world.checkout()
    payment_id = await world.pay(invoice_id, webhook=False)
    await dispute(world, payment_id)
    assert (await world.entries(), (await world.usage()).subscription.status) == ([], "future")
    await dispute(world, payment_id, "WON")
    assert (await world.balance(), (await world.usage()).subscription.status) == (100, "active")


async def test_a_dispute_on_a_duplicate_takes_nothing(world):
    invoice_id, _ = await world.buy()
    duplicate = await world.pay(invoice_id)
    await dispute(world, duplicate)
    assert (await world.balance(), await world.findings()) == (100, ["duplicate_payment", "open_dispute"])
    await dispute(world, duplicate, "LOST")
    assert (await world.balance(), await chargebacks(world), await world.findings()) == (100, [], [])


async def test_an_amount_that_comes_after_the_chargeback_was_recorded_corrects_the_credits(world):
    _, payment_id = await world.buy()
    await dispute(world, payment_id, "LOST")
    await dispute(world, payment_id, "OPEN", amount=400)
    assert (await world.balance(), await world.findings()) == (60, ["return_over_recorded"])


async def test_a_refund_and_a_chargeback_take_no_more_than_was_paid(world):
    await world.buy()
    _, payment_id = await world.buy()
    await world.control.refund_payment(payment_id, 300)
    await dispute(world, payment_id, "LOST")
    assert (await world.balance(), await world.findings()) == (100, ["returned_more_than_paid"])
    assert await world.recorded("refund") == [
        (f"{payment_id}/chargeback/2", 700),
        (f"{payment_id}/refund/1", 300),
    ]


@pytest.mark.parametrize(
    "event",
    [
        {"eventType": "DISPUTE.OPENED", "paymentId": "late"},
        {"eventType": "PAYMENT.REFUND", "payment": {"id": "late"}},
    ],
)
async def test_a_reversal_of_a_payment_that_primer_does_not_know_is_kept(world, event):
    assert await world.webhook(event | {"signedAt": str(int(world.clock.now().timestamp()))}) == 200
    await world.work()
    assert await world.findings() == ["unknown_payment_reversed"]

    await world.pay(await world.invoice(), payment_id="late", webhook=False)
    await world.recover()
    is_dispute = "paymentId" in event
    assert (await world.balance(), await world.findings()) == (
        (0, ["open_dispute"]) if is_dispute else (100, [])
    )


async def test_a_stored_event_with_no_job_is_acted_on_by_the_recheck(world):
    _, payment_id = await world.buy()
    await world.control.send_dispute(payment_id)
    await world.control.flush_webhooks()
    await world.database.execute("DELETE FROM jobs")
    await world.advance(86_400)
    await sweep.recheck_payments(world.app)
    await world.work()
    assert await world.balance() == 0


@pytest.mark.parametrize(("outcome", "balance", "recorded"), [("won", 100, []), ("LOST", 0, [1000])])
async def test_an_operator_settles_an_open_dispute(
    world, sandbox, database_url, redis_url, outcome, balance, recorded
):
    variables = environment_for(sandbox, database_url, redis_url, TOKEN)
    _, payment_id = await world.buy()
    await dispute(world, payment_id)
    status, output, _ = await paidup("disputes", "--json", variables=variables)
    assert (status, [each["payment_id"] for each in json.loads(output)["disputes"]]) == (1, [payment_id])

    settle = (
        "disputes",
        "settle",
        payment_id,
        "--outcome",
        outcome,
        "--reason",
        "processor's e-mail",
        "--operator",
        "on-call",
    )
    status, output, _ = await paidup(*settle, variables=variables)
    assert (status, f"balance: 0 -> {balance}" in output, await world.findings()) == (
        1,
        True,
        ["open_dispute"],
    )

    assert (await paidup(*settle, "--apply", variables=variables))[0] == 0
    assert (await world.balance(), await chargebacks(world), await world.findings()) == (
        balance,
        recorded,
        [],
    )
    [row] = await world.database.fetch("SELECT * FROM audit_log WHERE action = 'settle_dispute'")
    assert (row["operator"], row["reason"]) == ("on-call", "processor's e-mail")
    status, _, errors = await paidup(*settle, "--apply", variables=variables)
    assert (status, "no such open dispute" in errors) == (2, True)
