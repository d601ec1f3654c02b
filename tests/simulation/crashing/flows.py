"""The pieces of business that are stopped part-way."""

from paidup.dunning import service as dunning
from paidup.payments import sweep
from tests.simulation.auditing.journal import UNKNOWN
from tests.simulation.crashing.card_flows import CARD_FLOWS
from tests.simulation.crashing.flow import Flow, work_in_order
from tests.simulation.crashing.order_flows import ORDER_FLOWS
from tests.simulation.crashing.refund_flows import REFUND_FLOWS
from tests.support.world import DAY


class Purchase(Flow):
    async def arrange(self, world):
        await world.pay(await world.invoice())


class BankTransfer(Flow):
    """Only the poller hears of it."""

    at_primer = ()

    async def arrange(self, world):
        invoice_id = await world.invoice()
        await world.poll()
        await world.pay_by_transfer(invoice_id)

    async def act(self, world):
        await world.read_events()
        await work_in_order(world)


class SweptPurchase(Flow):
    async def arrange(self, world):
        await world.pay(await world.invoice(), webhook=False)

    async def act(self, world):
        await sweep.sweep(world.app)
        await work_in_order(world)


class SubmittedPurchase(Flow):
    async def arrange(self, world):
        self.payment_id = await world.pay(await world.invoice(), webhook=False)

    async def act(self, world):
        await world.submit(payment_id=self.payment_id)


class PartPayment(Flow):
    """The invoice stays payable, so Chargebee would take a second record without complaint."""

    balance = 0
    payments = (400,)
    findings = ("underpayment",)

    async def arrange(self, world):
        await world.pay(await world.invoice(), 400)


class Surplus(BankTransfer):
    """A transfer comes off the invoice. The surplus covers half of it, so Chargebee would take that twice."""

    balance = 0
    at_primer = ("SETTLED",)
    payments = (200, 600)
    findings = ("underpayment",)

    async def arrange(self, world):
        invoice_id = await world.invoice()
        await world.pay_by_transfer(invoice_id, amount=400)
        await world.pay(invoice_id, 800)
        await world.settle()
        await world.remove_payment(invoice_id)
        self.journal.disturbed.add(invoice_id)


class Activation(Flow):
    subscription = "active"

    async def arrange(self, world):
        _, invoice_id = await world.checkout()
        await world.pay(invoice_id)


class Spend(Flow):
    balance = 70

    async def arrange(self, world):
        await world.buy()

    async def act(self, world):
        await self.journal.spend(world, "user-1", 30, "key")

    carry_on = act


class Hold(Flow):
    """One is captured and one released, whose 20 go back to two lots."""

    balance = 80

    async def arrange(self, world):
        await world.buy()
        await self.journal.grant(world, "user-1", 10, "gift")

    async def act(self, world):
        for key, credits in (("captured", 90), ("released", 20)):
            if await self.journal.hold(world, "user-1", credits, key, 3600) == UNKNOWN:
                return
        await self.journal.capture(world, "user-1", "captured", 30)
        await self.journal.release(world, "user-1", "released")

    carry_on = act


class Refund(Flow):
    """Of a part, which Chargebee would take twice."""

    balance = 60
    refunds = (400,)

    async def arrange(self, world):
        _, payment_id = await world.buy()
        await world.control.refund_payment(payment_id, 400)


class FailedWhileSettling(Flow):
    """Undoing it takes two writes, and between them Chargebee holds the money for later invoices."""

    settings = {"paid_status": "settling"}  # noqa: RUF012
    balance = 0
    at_primer = ("FAILED",)
    payments = ()

    async def arrange(self, world):
        payment_id = await world.pay(await world.invoice(), status="SETTLING")
        await world.work()
        await world.control.set_payment_status(payment_id, "FAILED")


class LostDispute(Flow):
    balance = 70
    refunds = (300,)

    async def arrange(self, world):
        _, payment_id = await world.buy()
        await self.journal.dispute(world.control, payment_id, "d1", "OPEN", amount=300)
        await world.work()
        await self.journal.dispute(world.control, payment_id, "d1", "LOST", amount=300)


class OpenedDispute(Flow):
    balance = 0
    findings = ("open_dispute",)

    async def arrange(self, world):
        _, payment_id = await world.buy()
        await self.journal.dispute(world.control, payment_id, "d1", "OPEN")


class WonDispute(Flow):
    async def arrange(self, world):
        _, payment_id = await world.buy()
        await self.journal.dispute(world.control, payment_id, "d1", "OPEN")
        await world.work()
        await self.journal.dispute(world.control, payment_id, "d1", "WON")


class Lagging(Flow):
    """The lists and events do not show at first what a stopped request made."""

    lags = {  # noqa: RUF012
        "chargebee_list_lag_seconds": 240,
        "event_delay_seconds": 240,
        "primer_list_lag_seconds": 60,
    }
    rests = (20, 200, 400, 400)


class TopUpCheckout(Lagging):
    order = {"item_price_id": "topup-USD"}  # noqa: RUF012
    is_paid = False

    async def act(self, world):
        if not self.is_paid:
            checkout = await self.journal.checkout(world, "user-1", "key", **self.order)
            await world.pay_checkout(checkout)
            self.is_paid = True
        await work_in_order(world)

    carry_on = act


class PlanCheckout(TopUpCheckout):
    order = {"item_price_id": "pro-USD"}  # noqa: RUF012
    subscription = "active"


class Renewal(Lagging):
    """No webhook tells of the charge."""

    settings = {"renewals": True}  # noqa: RUF012
    outcomes = ({"webhook": False},)
    balance = 200
    invoices = 2
    payments = (1000, 1000)
    at_primer = ("SETTLED", "SETTLED")
    subscription = "active"

    async def arrange(self, world):
        self.invoice_id = await world.raise_renewal(await world.subscribe())
        await world.advance(120)  # Our clock stands still, and Chargebee's does not.
        await world.control.plan_charges("user-1", self.outcomes)

    async def act(self, world):
        await dunning.sweep_renewals(world.app)
        await work_in_order(world)


class RetriedRenewal(Renewal):
    outcomes = ({"decline": "INSUFFICIENT_FUNDS"},)
    at_primer = ("DECLINED", "SETTLED", "SETTLED")
    rests = (*Lagging.rests, 3 * DAY, 400)

    async def act(self, world):
        await super().act(world)
        await world.advance(2 * DAY + 600)
        await super().act(world)


class ExhaustedRenewal(Renewal):
    """Its only retry is declined too."""

    settings = {"renewals": True, "dunning_cancels": True, "dunning_waits_days": (1,)}  # noqa: RUF012
    outcomes = ({"decline": "INSUFFICIENT_FUNDS", "times": 5},)
    balance = 100
    payments = (1000,)
    at_primer = ("DECLINED", "DECLINED", "SETTLED")
    findings = ("dunning_exhausted",)
    subscription = "cancelled"

    async def arrange(self, world):
        await super().arrange(world)
        await world.collect()
        await world.advance(DAY + 600)


class Cancellation(Lagging):
    """The customer got no answer, and asks again."""

    subscription = "non_renewing"

    async def arrange(self, world):
        self.subscription_id = await world.subscribe()

    async def act(self, world):
        await world.call("CancelSubscription", user_id="user-1", subscription_id=self.subscription_id)

    carry_on = act


class OverdueCheckout(TopUpCheckout, Renewal):
    """The customer pays a declined renewal, and its retry must not follow."""

    outcomes, at_primer, rests = RetriedRenewal.outcomes, RetriedRenewal.at_primer, RetriedRenewal.rests

    async def arrange(self, world):
        await super().arrange(world)
        await world.collect()
        self.order = {"invoice_id": self.invoice_id}


class PendingRenewal(Renewal):
    """Its processor never answers, so it is cancelled and tried again."""

    outcomes = ({"status": "PENDING", "decline": {"type": "GATEWAY_TIMEOUT"}},)
    at_primer = ("CANCELLED", "SETTLED", "SETTLED")
    rests = (200, 400, 3 * DAY, 400)

    async def arrange(self, world):
        await super().arrange(world)
        await world.collect()
        await world.advance(31 * 60)


class AbandonedCheckout(Renewal):
    """It is closed before the renewal is charged."""

    rests = (200, 400, 400)

    async def arrange(self, world):
        await super().arrange(world)
        await self.journal.checkout(world, "user-1", "key", invoice_id=self.invoice_id)
        await world.advance(31 * 60)


class LapsedPlan(Lagging):
    """A plan is bought in place of one that was cancelled while it was past due."""

    balance = 200
    invoices = 3
    payments = (1000, 1000)
    at_primer = ("SETTLED", "SETTLED")
    subscription = "active"

    async def arrange(self, world):
        self.lapsed_id = await world.subscribe()
        await world.raise_renewal(self.lapsed_id)
        await world.call("CancelSubscription", user_id="user-1", subscription_id=self.lapsed_id)
        await world.poll()
        await world.pay_checkout(await self.journal.checkout(world, "user-1", "key", item_price_id="pro-USD"))

    async def check(self, world):
        await super().check(world)
        assert (await world.at_chargebee("subscription", self.lapsed_id))["status"] == "cancelled"


class Merge(BankTransfer):
    """The emptied customer is deleted too, which must forfeit nothing."""

    balance = 170
    invoices = 2
    payments = (1000, 1000)
    at_primer = ("SETTLED", "SETTLED")

    async def arrange(self, world):
        await world.buy("user-1")
        await world.buy("user-2")
        await self.journal.spend(world, "user-2", 30, "key")
        await world.poll()
        await world.staff("/customers/merge", {"from_customer_id": "user-2", "to_customer_id": "user-1"})
        self.journal.merges["user-2"] = "user-1"
        await world.advance(5)
        await world.staff("/customers/user-2/delete")
        await world.advance(5)

    async def check(self, world):
        await super().check(world)
        assert await world.balance("user-2") == 0


FLOWS = {
    "purchase": Purchase,
    "swept-purchase": SweptPurchase,
    "submitted-purchase": SubmittedPurchase,
    "bank-transfer": BankTransfer,
    "part-payment": PartPayment,
    "surplus": Surplus,
    "activation": Activation,
    "spend": Spend,
    "hold": Hold,
    "refund": Refund,
    "failed-while-settling": FailedWhileSettling,
    "opened-dispute": OpenedDispute,
    "lost-dispute": LostDispute,
    "won-dispute": WonDispute,
    "top-up-checkout": TopUpCheckout,
    "plan-checkout": PlanCheckout,
    "overdue-checkout": OverdueCheckout,
    "renewal": Renewal,
    "retried-renewal": RetriedRenewal,
    "exhausted-renewal": ExhaustedRenewal,
    "cancellation": Cancellation,
    "pending-renewal": PendingRenewal,
    "abandoned-checkout": AbandonedCheckout,
    "lapsed-plan": LapsedPlan,
    "merge": Merge,
    **CARD_FLOWS,
    **ORDER_FLOWS,
    **REFUND_FLOWS,
}
