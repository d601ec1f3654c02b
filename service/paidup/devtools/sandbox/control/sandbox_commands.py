"""Commands for the sandbox itself: its clock, switches, faults and request log."""

import msgspec

from paidup.devtools.sandbox.chargebee.lifecycle import catch_up
from paidup.devtools.sandbox.chargebee.params import MAX_TIME
from paidup.devtools.sandbox.control.command import Command, CommandError
from paidup.devtools.sandbox.faults import MAX_FAULTS, Fault, ProviderName
from paidup.devtools.sandbox.switches import Seconds
from paidup.devtools.sandbox.wire import Json
from paidup.devtools.sandbox.world import World


class Now(Command):
    async def run(self, world: World) -> Json:
        return {"now": world.clock.now()}


class AdvanceClock(Command):
    """By up to ten years a step. Webhooks are still signed with the real time."""

    seconds: Seconds

    async def run(self, world: World) -> Json:
        if world.clock.now() + self.seconds > MAX_TIME:
            raise CommandError("The clock cannot pass the year 3000")
        world.clock.advance(self.seconds)
        catch_up(world.site)
        world.primer.catch_up()
        world.webhooks.clock_moved()
        return {"now": world.clock.now()}


class Configure(Command):
    switches: Json = msgspec.field(default_factory=dict)

    async def run(self, world: World) -> Json:
        world.switches.change(self.switches)
        return world.switches.as_json()


class AddFault(Fault, Command):
    async def run(self, world: World) -> None:
        if len(world.faults.waiting) >= MAX_FAULTS:
            raise CommandError(f"At most {MAX_FAULTS} faults can be waiting")
        world.faults.waiting.append(self)


class ReleaseHolds(Command):
    async def run(self, world: World) -> None:
        world.faults.release_holds()


class ClearFaults(Command):
    async def run(self, world: World) -> None:
        world.faults.clear()


class ForgetIdempotencyKeys(Command):
    async def run(self, world: World) -> None:
        world.chargebee.idempotency_keys.forget()
        world.primer.forget_idempotency_keys()


class Requests(Command):
    provider: ProviderName | None = None

    async def run(self, world: World) -> list[Json]:
        return [entry for entry in world.gateway.requests if self.provider in (None, entry["provider"])]


class ClearRequests(Command):
    async def run(self, world: World) -> None:
        world.gateway.requests.clear()
