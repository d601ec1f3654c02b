"""Round trips to PostgreSQL are a payment's largest cost. `scripts/bench payment` counts the same ones."""

import asyncio

import pytest

from paidup.infra.errors import RetryLater
from paidup.jobs.kinds import Queue
from paidup.payments import saga
from tests.support.databases import count_blocked
from tests.support.statements import statements
from tests.support.waiting import eventually

MOST_STATEMENTS = 20


@pytest.mark.parametrize(("earlier_buyer", "balance"), [("someone-else", 100), ("user-1", 200)])
async def test_a_payment_takes_at_most_20_statements_from_its_webhook_to_the_end_of_its_job(
    world, earlier_buyer, balance
):
    await world.buy(earlier_buyer)  # It mirrors the catalog.
    invoice_id = await world.invoice()
    with statements() as sent:
        payment_id = await world.pay(invoice_id)
        await world.control.flush_webhooks()
        [job] = await world.app.workers.start_due(Queue.PAYMENTS)
        await job
    assert (await world.state_of(payment_id), await world.balance()) == ("completed", balance)
    assert len(sent) <= MOST_STATEMENTS, "\n".join(" ".join(query.split())[:200] for query in sent)


@pytest.mark.parametrize(
    "change",
    [
        """refunds = '[{"amount": 400, "at": 1}]'""",
        """disputes = '[{"amount": 1000, "at": 1, "kind": "open_dispute"}]'""",
        "primer_status = 'FAILED'",
        "order_id = 'another'",
        "recorded_amount = 1000, transaction_id = 'another'",
    ],
)
async def test_no_intent_is_stored_for_a_payment_that_changes_while_its_lock_is_awaited(world, change):
    payment = await saga.fetch(world.app, await world.pay(await world.invoice(), webhook=False))
    async with world.database.transaction() as other:
        await other.execute(f"UPDATE payments SET {change}")
        worker = asyncio.create_task(saga.advance(world.app, payment))
        await eventually(lambda: count_blocked(world.database))
    with pytest.raises(RetryLater, match="moved the payment on"):
        await worker
    stored = "SELECT (SELECT count(*) FROM intents) + (SELECT count(*) FROM invoice_funding)"
    assert (await world.database.fetchval(stored), await world.requests(method="POST")) == (0, [])


async def test_a_payment_whose_refund_an_earlier_release_stored_is_recorded(world):
    payment_id = await world.pay(await world.invoice(), webhook=False)
    await world.control.refund_payment(payment_id, 400, webhook=False)
    [refund] = (await saga.fetch(world.app, payment_id)).refunds
    await world.database.execute(
        "UPDATE payments SET refunds = $1", f'[{{"at": {refund.at}, "amount": 400}}]'
    )
    assert await world.run_saga(payment_id)
    assert await world.balance() == 60


async def test_an_ending_that_keeps_failing_does_not_keep_the_credits_from_the_payer(world):
    """The ending shares the credits' commit and undoes it, so the poller has to grant them."""
    await world.database.execute("ALTER TABLE payments ADD CONSTRAINT broken CHECK (state <> 'completed')")
    _, payment_id = await world.buy()
    await world.poll()
    assert await world.balance() == 100

    await world.database.execute("ALTER TABLE payments DROP CONSTRAINT broken")
    await world.recover(600)
    assert await world.state_of(payment_id) == "completed"
    assert (await world.entries(), await world.recorded()) == ([("grant", 100)], [(payment_id, 1000)])
