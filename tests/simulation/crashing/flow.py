"""A piece of business that can be stopped part-way, and how it has to end."""

import asyncio
from unittest.mock import patch

from paidup.jobs import workers
from paidup.jobs.kinds import Queue
from tests.simulation.auditing import Journal


async def work_in_order(world):
    """One job at a time, so that every run passes the same points."""
    await world.control.flush_webhooks()
    with patch.object(workers, "CLAIM_AT_ONCE", 1):
        while True:
            for queue in Queue:
                if tasks := await world.app.workers.start_due(queue):
                    await asyncio.gather(*tasks)
                    break
            else:
                return


class Flow:
    settings = {}  # noqa: RUF012
    # The sandbox's switches, from the first moment at which the replica can be stopped.
    lags = {}  # noqa: RUF012
    # The seconds that pass before each of the successor's turns.
    rests = (60,)

    balance = 100
    invoices = 1
    at_primer = ("SETTLED",)
    payments = (1000,)
    refunds = ()
    findings = ()
    subscription = ""

    def __init__(self):
        self.journal = Journal()

    async def arrange(self, world):
        """What happens before the replica can be stopped."""

    async def act(self, world):
        await work_in_order(world)

    async def carry_on(self, world):
        """What the customer does once another replica has taken over."""

    async def check(self, world):
        """The audit excuses a payment that has a finding. A crash alone is no such excuse."""
        usage = await world.usage()
        found = {
            "balance": usage.balance,
            "subscription": usage.subscription.status,
            "invoices": len(await world.control.books("invoice")),
            "at_primer": tuple(sorted(payment["status"] for payment in await world.control.payments())),
            "payments": tuple(amount for _, amount in await world.recorded()),
            "refunds": tuple(amount for _, amount in await world.recorded("refund")),
            "findings": tuple(await world.findings()),
        }
        wrong = [
            f"{name} {it!r}, not {getattr(self, name)!r}"
            for name, it in found.items()
            if it != getattr(self, name)
        ]
        assert not wrong, f"it ended with {'; '.join(wrong)}"
