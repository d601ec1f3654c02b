from dataclasses import dataclass

from paidup.dunning import repository as renewal_repository
from tests.support.world import DAY, World

CHARGE = {"provider": "primer", "method": "POST", "path": "/payments"}


@dataclass
class Subscriber:
    """Someone who bought a plan through checkout, and whose first renewal is due but not yet swept."""

    world: World
    subscription_id: str
    invoice_id: str
    user_id: str = "user-1"

    @classmethod
    async def owing(cls, world, user_id="user-1"):
        subscription_id = await world.subscribe(user_id, card="first")
        return cls(world, subscription_id, await world.raise_renewal(subscription_id), user_id)

    async def plan(self, *outcomes, **more):
        await self.world.control.plan_charges(self.user_id, list(outcomes), **more)

    async def charges(self):
        """The status of each payment that Primer has for the invoice."""
        return [payment["status"] for payment in await self.world.control.payments(order_id=self.invoice_id)]

    async def standing(self):
        renewal = await renewal_repository.get(self.world.database, self.invoice_id)
        return renewal.status, renewal.reason

    async def overdue(self):
        [overdue] = (await self.world.usage(self.user_id)).overdue
        return overdue

    async def days_to_next_attempt(self):
        seconds = (await self.overdue()).next_attempt_at.seconds
        return round((seconds - await self.world.control.now()) / DAY, 2) if seconds else None


async def stuck_charge(subscriber, fault="lost_request"):
    """A charge that got no answer, and that is no longer sent."""
    world = subscriber.world
    await world.control.add_fault(**CHARGE, kind=fault)
    await world.collect()
    await world.collect(after=7200)
    assert await world.findings() == ["charge_unknown"]
