"""Flows that charge a saved card outside dunning."""

from paidup.top_ups import service as top_ups
from tests.simulation.crashing.flow import Flow, work_in_order
from tests.support.cards import add_card


class CardFlow(Flow):
    """No webhook tells of the charge, and the lists lag."""

    lags = {"chargebee_list_lag_seconds": 240, "event_delay_seconds": 240, "primer_list_lag_seconds": 60}  # noqa: RUF012
    rests = (20, 200, 400, 400)
    outcome = {"webhook": False}  # noqa: RUF012

    async def arrange(self, world):
        await add_card(world)
        await world.control.plan_charges("user-1", [self.outcome])


class SavedCardCheckout(CardFlow):
    """The customer repeats the call."""

    async def act(self, world):
        await self.journal.checkout(
            world, "user-1", "key", item_price_id="topup-USD", payment_method_id="default"
        )
        await work_in_order(world)

    carry_on = act


class SavedCardNeedingAuthentication(SavedCardCheckout):
    outcome = {"webhook": False, "required_action": "3DS_AUTHENTICATION"}  # noqa: RUF012
    balance = invoices = 0
    at_primer = ("CANCELLED",)
    payments = ()


class AutoTopUp(CardFlow):
    balance = 140

    async def arrange(self, world):
        await super().arrange(world)
        await self.journal.grant(world, "user-1", 60, "goodwill")
        await self.journal.set_top_up(
            world, "user-1", item_price_id="topup-USD", threshold=50, max_per_month=5
        )

    async def act(self, world):
        await self.journal.spend(world, "user-1", 20, "key")
        await work_in_order(world)

    async def carry_on(self, world):
        await top_ups.sweep_top_ups(world.app)
        await self.act(world)

    async def check(self, world):
        await super().check(world)
        top_up = (await world.usage()).auto_top_up
        assert (top_up.state, top_up.bought_this_month) == ("on", 1), f"it ended as {top_up}"


class DeclinedAutoTopUp(AutoTopUp):
    outcome = {"webhook": False, "decline": "EXPIRED_CARD"}  # noqa: RUF012
    balance = 40
    invoices = 0
    at_primer = ("DECLINED",)
    payments = ()
    check = Flow.check


CARD_FLOWS = {
    "saved-card-checkout": SavedCardCheckout,
    "saved-card-authentication": SavedCardNeedingAuthentication,
    "auto-top-up": AutoTopUp,
    "declined-auto-top-up": DeclinedAutoTopUp,
}
