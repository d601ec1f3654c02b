"""Commands that dump the providers' stored resources, for auditing."""

from typing import Annotated, Literal

from msgspec import Meta

from paidup.devtools.sandbox.chargebee.lifecycle import catch_up
from paidup.devtools.sandbox.control.command import Command
from paidup.devtools.sandbox.primer import views
from paidup.devtools.sandbox.wire import Json
from paidup.devtools.sandbox.world import World

PAGE_SIZE = 1000


class Books(Command):
    """A page of resources as they are now, oldest first, deleted ones included; or of all versions."""

    kind: Literal[
        "payment",
        "customer",
        "item",
        "item_price",
        "subscription",
        "subscription_version",
        "invoice",
        "transaction",
        "credit_note",
    ]
    skip: Annotated[int, Meta(ge=0, le=10**9)] = 0

    async def run(self, world: World) -> list[Json]:
        if self.kind == "payment":
            payments = world.payments.table.oldest(self.skip, PAGE_SIZE)
            return [views.detail(payment, world.switches) for payment in payments]
        catch_up(world.site)
        if self.kind == "subscription_version":
            return world.site.subscription_versions[self.skip : self.skip + PAGE_SIZE]
        return world.site.tables[self.kind].oldest(self.skip, PAGE_SIZE)
