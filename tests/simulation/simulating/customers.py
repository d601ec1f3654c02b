"""One customer's life: what they order on invoices, and how they pay. Each deed is noted."""

from dataclasses import dataclass
from datetime import UTC, datetime

import grpc

from paidup.devtools.sandbox import SandboxError
from tests.simulation.auditing.journal import FAILED
from tests.support.world import DAY

EXPIRING_PLANS = ["monthly-expiring-USD", "weekly-expiring-USD"]
PLANS = ["pro-USD", "max-USD", *EXPIRING_PLANS, "weekly-USD", "yearly-USD", "yearly-by-month-USD"]
FIXED_PLAN, TINY_PLAN = "three-weeks-USD", "tiny-USD"
TOP_UPS = ["topup-USD", "topup-USD", "topup-USD", "topup-expiring-USD", "topup-JPY"]
# For this long the service looks at a payment again by itself. After that it needs the webhook.
FOLLOWED_SECONDS, RECHECKED_SECONDS = 13 * DAY, 28 * DAY


async def stock_catalog(control):
    """Ten cents buy a credit, so the auditor's bounds are tight wherever money moves between invoices."""
    await control.create_price("pro-USD", price=1000, credits=100)
    await control.create_price("max-USD", price=3000, credits=300)
    await control.create_price("weekly-USD", price=350, credits=35, period_unit="week")
    await control.create_price("yearly-USD", price=12000, credits=1200, period_unit="year")
    await control.create_price("extra-USD", price=500, credits=50, item_type="addon")
    await control.create_price("topup-USD", price=1000, credits=100, item_type="charge")
    await control.create_price("topup-JPY", price=1500, credits=70, item_type="charge", currency="JPY")
    await control.create_price(FIXED_PLAN, price=500, credits=50, period_unit="week", billing_cycles=3)
    await control.create_price(TINY_PLAN, price=30, credits=3, period_unit="week")
    for price_id, rule, fields in (
        ("monthly-expiring-USD", {"credits_expire": "period_end"}, {}),
        ("weekly-expiring-USD", {"credits_expire": "period_end"}, {"period_unit": "week"}),
        ("topup-expiring-USD", {"credits_expire": 10}, {"item_type": "charge"}),
        ("yearly-by-month-USD", {"credits_interval": "month"}, {"price": 12000, "period_unit": "year"}),
    ):
        await control.create_price(price_id, metadata={"credits": 100} | rule, **fields)


def _items_in(params):
    return {
        price_id: params.get(name.replace("item_price_id", "quantity"))
        for name, price_id in params.items()
        if "item_price_id" in name
    }


@dataclass(frozen=True)
class Paid:
    id: str
    amount: int
    at: float


class Customer:
    """`site` gives the time, the providers, the journal and a replica to call."""

    def __init__(self, site, user_id):
        self.site, self.user_id, self.control = site, user_id, site.control
        self.history = []
        self.is_gone = False  # Deleted, or merged into another.
        self.busy_until = 0  # Chargebee may still be merging or moving for them.
        self.chance = None
        self.payments, self.invoice_ids, self.spend_keys = [], [], []
        self.unannounced_invoice_ids = []  # What staff did to these, only an operator's replay brings out.
        self.merged_invoice_id = None  # One that changed hands in a merge which no event has shown.
        self.followed_ids = set()
        self.subscription_id = None
        # What has been begun, such as a dispute: each gives True once it has been carried on.
        self.sequels = []

    async def act(self, chance, deeds):
        self.chance = chance
        [deed] = chance.choices(list(deeds), list(deeds.values()))
        self.note(f"sets out to {deed.__name__}")
        await self.carry_on()
        if not self.is_gone:
            await self._attempt(deed(self))

    async def carry_on(self):
        sequels, self.sequels = self.sequels, []
        for sequel in sequels:
            if await self._attempt(sequel()) is False:
                self.sequels.append(sequel)

    def note(self, text):
        self.history.append(f"{datetime.fromtimestamp(self.site.now(), UTC):%F %T} {text}")

    def note_refusal(self, call, error):
        self.note(f"calls {call}: {error.code().name} {error.details()}")
        if error.code() in (grpc.StatusCode.INTERNAL, grpc.StatusCode.UNKNOWN):
            self.site.journal.crashes.append((self.user_id, call, error.details()))

    async def ask_staff(self, path, params=None):
        self.note(f"staff: {path} {params or ''}")
        if path.startswith("/subscriptions/") and not path.endswith(("update_for_items", "change_term_end")):
            self.site.journal.collectable.discard(path.split("/")[2])
        if path.endswith("update_for_items"):
            self.site.journal.staff_changes[path.split("/")[2]].append((self.site.now(), _items_in(params)))
        return await self.control.chargebee("POST", path, params)

    async def listed(self, kind, **filters):
        params = {f"{name}[is]": value for name, value in (filters | {"customer_id": self.user_id}).items()}
        rows = await self.control.chargebee("GET", f"/{kind}s", params | {"limit": 100})
        return [row[kind] for row in rows["list"]]

    def later(self, seconds, sequel):
        not_before = self.site.now() + seconds

        async def when_due():
            return self.site.now() >= not_before and await sequel()

        self.sequels.append(when_due)

    async def _attempt(self, deed):
        try:
            return await deed
        except SandboxError as error:
            if error.provider_error is None:
                raise
            self.note(f"  refused: {error}")

    def disturb(self, invoice_id):
        self.unannounced_invoice_ids.append(invoice_id)
        self.site.journal.disturbed.add(invoice_id)

    def can_be_heard(self, since, seconds):
        return not self.site.drops_webhooks or self.site.now() - since < seconds

    # Buying

    async def top_up(self):
        await self.pay(await self.raise_invoice())

    async def subscribe(self):
        if self.subscription_id:
            return await self.pay_what_is_due()
        plan, parked = self.chance.choice(PLANS), self.chance.random() < 0.7
        made = await self.control.create_subscription(self.user_id, plan, parked=parked)
        self.subscription_id = made["subscription"]["id"]
        self.note(f"subscribes to {plan} as {self.subscription_id}, parked={parked}")
        await self.pay(made["invoice"])

    async def pay_what_is_due(self):
        for invoice in (await self.unpaid_invoices())[:3]:
            await self.pay(invoice)

    async def unpaid_invoices(self):
        return [
            each for each in await self.listed("invoice") if each["status"] in ("payment_due", "not_paid")
        ]

    async def pay_ahead(self):
        await self._change("charge_future_renewals", {"terms_to_charge": self.chance.randint(1, 3)})

    async def change_plan(self):
        items = [(self.chance.choice(PLANS), self.chance.choice([1, 1, 2]))]
        if items[0][0] in PLANS[:3] and self.chance.random() < 0.3:
            items.append(("extra-USD", 1))
        params = {"replace_items_list": "true", "end_of_term": self.chance.choice(["false"] * 4 + ["true"])}
        for row, (price_id, quantity) in enumerate(items):
            params[f"subscription_items[item_price_id][{row}]"] = price_id
            params[f"subscription_items[quantity][{row}]"] = quantity
        await self._change("update_for_items", params)

    async def cancel(self):
        option = self.chance.choice(["immediately", "immediately", "end_of_term"])
        await self._change("cancel_for_items", {"cancel_option": option})
        self.subscription_id = None

    async def _change(self, action, params):
        ids = [each["id"] for each in await self.listed("subscription") if each["status"] != "cancelled"]
        if subscription_id := self.subscription_id or next(iter(ids), None):
            made = await self.ask_staff(f"/subscriptions/{subscription_id}/{action}", params)
            if "invoice" in made:
                await self.pay(made["invoice"])

    async def raise_invoice(self):
        price_id, quantity = self.chance.choice(TOP_UPS), self.chance.randint(1, 3)
        invoice = await self.control.create_invoice(self.user_id, price_id, quantity)
        self.note(f"orders {quantity} of {price_id} on invoice {invoice['id']}")
        return invoice

    # Paying

    async def pay(self, invoice):
        if invoice["id"] not in self.invoice_ids:
            self.invoice_ids.append(invoice["id"])
        if not (due := invoice["amount_due"]):
            return
        part = self.chance.randint(1, due)
        ways = {
            "exactly": (76, [{}]),
            "twice": (3, [{}, {}]),
            "in parts": (4, [{"amount": part}, {"amount": due - part}]),
            "too little": (1, [{"amount": part}]),
            "too much": (2, [{"amount": due + part}]),
            "after a decline": (3, [{"status": self.chance.choice(["DECLINED", "FAILED"])}, {}]),
            "slowly": (
                5,
                [{"status": self.chance.choice(["PENDING", "AUTHORIZED", "SETTLING", "SETTLING"])}],
            ),
            "partly settled": (0.3, [{"status": "PARTIALLY_SETTLED"}]),
            "in another currency": (0.5, [{"currency": "EUR"}]),
            "as someone else": (0.5, [{"customer_id": "someone-else"}]),
            "for no invoice": (0.5, [{"order_id": f"no-{invoice['id']}"}]),
            "to another business": (0.5, [{"order_id": "elsewhere", "customer_id": "someone-else"}]),
            "never": (1, []),
        }
        usual = {"order_id": invoice["id"], "customer_id": self.user_id, "currency": invoice["currency_code"]}
        [(_, payments)] = self.chance.choices(list(ways.values()), [odds for odds, _ in ways.values()])
        for payment in payments:
            await self.make_payment(usual | {"amount": due} | payment)

    async def make_payment(self, fields):
        made = await self.control.create_payment(**fields)
        self.note(f"pays {made['id']}: {fields}")
        paid = self.follow(made)
        if self.chance.random() < 0.15:
            named = self.chance.choice([{"payment_id": made["id"]}, {"invoice_id": fields["order_id"]}])
            await self.call("SubmitPaidInvoice", **named)
        return paid

    def follow(self, payment, ends_at=None):
        """One that is unfinished ends later, and not before `ends_at`."""
        paid = Paid(
            payment["id"], payment["amount"], datetime.fromisoformat(payment["date"] + "Z").timestamp()
        )
        self.followed_ids.add(paid.id)
        if payment["status"] == "SETTLED":
            self._count(paid)
        elif payment["status"] not in FAILED:
            end = self.chance.choice(["SETTLED"] * 4 + ["FAILED", "CANCELLED"])
            self.sequels.append(lambda: self._end_payment(paid, payment["orderId"], end, ends_at or 0))
        return paid

    async def _end_payment(self, paid, order_id, status, not_before):
        if self.site.now() < not_before or not self.can_be_heard(paid.at, FOLLOWED_SECONDS):
            return False
        theirs = await self.control.payments(order_id=order_id)
        [present] = [each["status"] for each in theirs if each["id"] == paid.id]
        if present in ("SETTLED", "CANCELLED"):  # By the clock, or as the service cancelled it.
            status = present
        else:
            await self.control.set_payment_status(paid.id, status)
        self.note(f"{paid.id} becomes {status}")
        if status == "SETTLED":
            self._count(paid)

    def _count(self, paid):
        self.site.settled += 1
        if paid.amount:
            self.payments.append(paid)

    async def call(self, method, **fields):
        try:
            answer = await self.site.frontend.call(method, user_id=self.user_id, **fields)
        except grpc.aio.AioRpcError as error:
            self.note_refusal(f"{method} {fields}", error)
            return None
        self.note(f"calls {method} {fields}")
        return answer

    async def hear_again(self):
        if self.payments:
            await self.control.send_webhook(self.chance.choice(self.payments).id)


DEEDS = {
    Customer.top_up: 40,
    Customer.subscribe: 6,
    Customer.pay_what_is_due: 2,
    Customer.pay_ahead: 0.7,
    Customer.change_plan: 3,
    Customer.cancel: 1.5,
    Customer.hear_again: 1,
}
