"""Flows that change a plan, use a coupon, or cost nothing."""

import pytest

from tests.simulation.crashing.flow import Flow, work_in_order
from tests.support import shopping
from tests.support.client import status_of


class OrderFlow(Flow):
    """The lists and events lag, and the customer repeats a call that got no answer."""

    settings = {"renewals": True}  # noqa: RUF012
    lags = {"chargebee_list_lag_seconds": 240, "event_delay_seconds": 240, "primer_list_lag_seconds": 60}  # noqa: RUF012
    rests = (20, 200, 400, 400)
    switches = {}  # noqa: RUF012
    order = {}  # noqa: RUF012
    subscription = "active"
    waivers = 0

    async def arrange(self, world):
        await world.control.configure(**self.switches)
        await shopping.stock(world)

    async def act(self, world):
        self.answer = await self.journal.checkout(world, "user-1", "key", **self.order)
        await work_in_order(world)

    async def carry_on(self, world):
        await self.act(world)

    async def check(self, world):
        await super().check(world)
        waivers = await world.listed("credit_note", type="adjustment")
        assert len(waivers) == self.waivers, f"it ended with {len(waivers)} waivers"


# Orders that cost nothing


class FreeOrder(OrderFlow):
    invoices = 0
    at_primer = payments = ()

    async def check(self, world):
        await super().check(world)
        assert status_of(self.answer) == "COMPLETED", f"it ended as {status_of(self.answer)}"


class Trial(FreeOrder):
    order = {"item_price_id": "try-USD", "trial": True}  # noqa: RUF012
    balance = 25
    subscription = "in_trial"


class FreePlan(FreeOrder):
    order = {"item_price_id": "free-USD"}  # noqa: RUF012
    balance = 10


class InvoicedFreePlan(FreePlan):
    """The subscription and its invoice must not both earn."""

    switches = {"zero_value_invoices": True}  # noqa: RUF012
    invoices = 1


class FullCoupon(FreeOrder):
    """On a top-up, whose invoice Chargebee would raise twice."""

    order = {"item_price_id": "topup-USD", "coupon_codes": ["ALL"]}  # noqa: RUF012
    invoices = 1
    subscription = ""

    async def arrange(self, world):
        await super().arrange(world)
        await world.control.create_coupon("ALL", percent=100)


class Downgrade(FreeOrder):
    balance = 300
    invoices = 1
    at_primer = ("SETTLED",)
    payments = (3000,)
    scheduled = "pro-USD"

    async def arrange(self, world):
        await super().arrange(world)
        self.subscription_id = await world.subscribe(price="max-USD")
        self.order = {"subscription_id": self.subscription_id, "item_price_id": "pro-USD"}

    async def check(self, world):
        await super().check(world)
        shown = (await world.usage()).subscription
        found = (shown.item_price_id, shown.scheduled_change.item_price_id)
        assert found == ("max-USD", self.scheduled), f"it ended with the plans {found}"
        await world.raise_renewal(self.subscription_id)
        held = await shopping.held(world, self.subscription_id)
        assert held == {self.scheduled or "max-USD": 1}, f"it renewed with {held}"


class UndoneDowngrade(Downgrade):
    scheduled = ""

    async def arrange(self, world):
        await super().arrange(world)
        await self.journal.checkout(world, "user-1", "down", **self.order)
        await world.recover()
        self.order = {"subscription_id": self.subscription_id}


# Orders that are paid


class PaidOrder(OrderFlow):
    """It is paid before the replica can be stopped."""

    async def act(self, world):
        await work_in_order(world)


class Upgrade(OrderFlow):
    """At 40% of the term. Its price falls by less than a cent while the customer pays."""

    plan, due = "max-USD", 1200
    # Each line's credits are rounded down.
    balance = pytest.approx(220, abs=2)
    invoices = 2
    at_primer = ("SETTLED", "SETTLED")
    payments = ()
    is_paid = False

    async def arrange(self, world):
        await super().arrange(world)
        self.subscription_id = await world.subscribe()
        await world.advance_through_term(self.subscription_id, 0.4)
        self.order = {"subscription_id": self.subscription_id, "item_price_id": self.plan}

    async def act(self, world):
        await self.pay(world)
        await work_in_order(world)

    async def pay(self, world):
        if not self.is_paid:
            await world.pay_checkout(await self.journal.checkout(world, "user-1", "key", **self.order))
            self.is_paid = True

    async def check(self, world):
        self.payments = tuple(amount for _, amount in await world.recorded())
        assert sorted(self.payments) == [1000, pytest.approx(self.due, abs=2)], f"it recorded {self.payments}"
        await super().check(world)
        held = await shopping.held(world, self.subscription_id)
        assert held == {self.plan: 1}, f"it ended with {held}"


class DriftedUpgrade(Upgrade):
    """To a year, paid most of an hour later. By then the month's unused time is worth less."""

    plan, due = "year-USD", 9400
    balance = pytest.approx(1240, abs=2)
    waivers = 1

    async def arrange(self, world):
        await super().arrange(world)
        checkout = await self.journal.checkout(world, "user-1", "key", **self.order)
        await world.advance(3500)
        await world.pay_checkout(checkout)
        self.is_paid = True


class CouponThatRanOut(PaidOrder):
    """A manual discount stands in for it."""

    order = {"item_price_id": "topup-USD", "coupon_codes": ["HALF"]}  # noqa: RUF012
    payments = (500,)
    subscription = ""
    # Each request that is in doubt waits for the lists, and there can be three.
    rests = (*OrderFlow.rests, 400)

    async def arrange(self, world):
        await super().arrange(world)
        await world.control.create_coupon("HALF", percent=50)
        checkout = await self.journal.checkout(world, "user-1", "key", **self.order)
        await world.control.withdraw_coupon("HALF")
        await world.pay_checkout(checkout)


class WaivedCoupon(CouponThatRanOut):
    """The site takes no manual discounts, so a credit note does."""

    switches = {"manual_discounts": False}  # noqa: RUF012
    order = {"item_price_id": "pro-USD", "coupon_codes": ["HALF"]}  # noqa: RUF012
    subscription = "active"
    waivers = 1


ORDER_FLOWS = {
    "upgrade": Upgrade,
    "drifted-upgrade": DriftedUpgrade,
    "downgrade": Downgrade,
    "undone-downgrade": UndoneDowngrade,
    "trial": Trial,
    "free-plan": FreePlan,
    "invoiced-free-plan": InvoicedFreePlan,
    "full-coupon": FullCoupon,
    "coupon-that-ran-out": CouponThatRanOut,
    "waived-coupon": WaivedCoupon,
}
