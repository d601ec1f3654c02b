from paidup.jobs import repository as jobs
from paidup.jobs.kinds import ADVANCE_PAYMENT


async def bury(world, subjects, kind=ADVANCE_PAYMENT, reason="max_retries_exceeded", family="provider_error"):
    """Dead letters, without the twenty failures. Returns their ids, oldest first."""
    await jobs.enqueue(world.database, kind, subjects, world.clock.now())
    rows = await world.database.fetch(
        """UPDATE jobs SET state = 'dead', dead_reason = $3, error_family = $4, last_error = 'it failed',
                           attempts = 20, finished_at = $5
           WHERE kind = $1 AND subject = ANY($2) AND state = 'waiting' RETURNING id""",
        kind.name,
        subjects,
        reason,
        family,
        world.clock.now(),
    )
    return sorted(row["id"] for row in rows)


async def dead_payment(world, user_id="user-1", quantity=1):
    """A payment of 10.00 USD a unit whose job died before it was fetched. Returns its id and the job's."""
    invoice_id = await world.invoice(user_id, quantity=quantity)
    await world.poll()
    payment_id = await world.pay(invoice_id, 1000 * quantity, user_id)
    await world.control.flush_webhooks()
    [job_id] = await bury(world, [payment_id])
    return payment_id, job_id
