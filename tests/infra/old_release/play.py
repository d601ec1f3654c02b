"""Plays the stories. It runs under the old release, so it imports that one's `paidup` and `tests`."""

import asyncio
import json
import sys
from types import SimpleNamespace

from paidup.sandbox import SandboxControl
from paidup.wallet.expiry import expire_credits
from stories import RIGHT, SURVIVOR, WRONG

from paidup.infra import logs
from tests.support.world import BANK_TRANSFER, DAY, World, stock_catalog
from tests.test_worked_examples import EXAMPLES, PLANS, Example, cents

# The stories fall in July and August.
TERM = 31 * DAY
METADATA = {
    "expiring": {"credits": 100, "credits_expire": "period_end"},
    "silent": {"credit": 150},
    "zero": {"credits": 0},
}


class Story(Example):
    """The worked examples' verbs for any user, and some more. Time passes outside it."""

    def __init__(self, world, user_id):
        self.world, self.user_id = world, user_id

    async def buy(self, count, _):
        self.invoice_id, self.payment_id = await self.world.buy(self.user_id, int(count))

    async def invoice(self, _):
        await self.world.invoice(self.user_id)

    async def order(self, plan=""):
        price = PLANS.get(plan, plan)
        self.subscription_id, self.invoice_id = await self.world.checkout(self.user_id, price, parked=False)

    async def subscribe(self, plan=""):
        await self.order(plan)
        self.payment_id = await self.pay_up()

    async def pay_up(self, **more):
        """Only the oldest invoice that is due."""
        due = await self.world.listed("invoice", status="payment_due", customer_id=self.user_id)
        invoice = min(due, key=lambda it: int(it["id"]))
        self.invoice_id = invoice["id"]
        return await self.world.pay(invoice["id"], invoice["amount_due"], self.user_id, **more)

    async def pay(self, amount, *words):
        if "ahead" in words:
            await self.change("charge_future_renewals", terms_to_charge=amount)
        elif amount != "up":
            self.invoice_id = await self.world.invoice(self.user_id)
        if amount == "half":
            await self.world.pay_by_transfer(self.invoice_id, amount=500)
        if "top-up" in words:
            self.payment_id = await self.world.pay(self.invoice_id, cents(amount), self.user_id)
        else:
            self.payment_id = await self.pay_up()

    async def upgrade(self, declined=""):
        await self.world.change_plan(self.subscription_id, "max-USD")
        await self.pay_up(status="DECLINED" if declined else "SETTLED")

    async def spend(self, credits):
        await self.world.spend(int(credits), "the spend", self.user_id)

    async def reverse(self, *_):
        await self.world.call("ReverseSpend", user_id=self.user_id, idempotency_key="the spend")

    async def renew(self):
        await self.pay_up()

    async def change(self, action, **params):
        await self.world.staff(f"/subscriptions/{self.subscription_id}/{action}", params)

    async def extend(self, days, _):
        end = (await self.world.at_chargebee("subscription", self.subscription_id))["current_term_end"]
        await self.change("change_term_end", term_ends_at=end + int(days) * DAY)

    async def move(self):
        await self.world.control.create_customer("taker")
        await self.change("move", to_customer_id="taker")

    async def merge(self, quietly=""):
        await self.world.control.configure(merge_events="none" if quietly else "all")
        await self.world.staff(
            "/customers/merge", {"from_customer_id": self.user_id, "to_customer_id": SURVIVOR}
        )

    async def delete(self, kind, quietly=""):
        await self.world.control.configure(announce_subscription_deletion_in_full=not quietly)
        resource_id = self.user_id if kind == "customer" else getattr(self, f"{kind}_id")
        await self.world.staff(f"/{kind}s/{resource_id}/delete")

    async def inherit(self):
        """A top-up that was paid before the cut-over."""
        [self.old] = await self.world.listed("invoice", customer_id=self.user_id)

    async def backdate(self, amount):
        note = {"reference_invoice_id": self.old["id"], "type": "refundable", "total": cents(amount)}
        await self.world.staff("/credit_notes", note | {"date": self.old["date"] + DAY})


def steps_of(text):
    """Each step with its time, counted back from the story's end, so that all stories end together."""
    steps, at = [], 0
    for sentence in text.split("; "):
        verb, *words = sentence.lower().split() if "dispute" not in sentence else sentence.split()
        if verb == "wait":
            at += int(words[0]) * DAY
        elif verb == "reach":
            at = TERM * float(words[0].strip("%")) / 100
        else:
            at = TERM * 1.01 if verb == "renew" else at
            steps.append((at, verb, words))
    return [(when - at, verb, words) for when, verb, words in steps]


async def play(sandbox, database_url, redis_url):
    examples = {f"example-{n:02}": (text, int(balance)) for n, (text, balance, _) in enumerate(EXAMPLES, 1)}
    stories = examples | RIGHT | WRONG
    async with SandboxControl(sandbox.url) as control:
        await stock_catalog(control)
        for price_id, metadata in METADATA.items():
            await control.create_price(price_id, metadata=metadata)
        for user_id in (user_id for user_id, (text, _) in stories.items() if text.startswith("Inherit")):
            path = f"/invoices/{(await control.create_invoice(user_id, 'topup-USD'))['id']}"
            await control.chargebee("POST", f"{path}/record_payment", BANK_TRANSFER)
            if user_id == "refunded-before":
                refund = {"transaction[amount]": 300, "transaction[date]": int(await control.now())}
                await control.chargebee("POST", f"{path}/record_refund", BANK_TRANSFER | refund)
        await control.advance_clock(3 * DAY)
        async with World.started(sandbox, control, database_url, redis_url) as world:
            await world.app.backfill.run()
            users = {user_id: Story(world, user_id) for user_id in stories}
            steps = [(*step, user_id) for user_id, (text, _) in stories.items() for step in steps_of(text)]
            steps.sort(key=lambda step: step[0])
            end = await control.now() + DAY - steps[0][0]
            for number, (when, verb, words, user_id) in enumerate(steps):
                # A second for each step, so that a story's own steps never share one.
                await world.advance(max(1, end + when + 2 * number - await control.now()))
                await getattr(users[user_id], verb)(*words)
                await world.settle()
            await world.advance(3600)
            await world.settle()
            await expire_credits(world.database, world.clock)
            balances = {user_id: await world.balance(user_id) for user_id in stories}
    if wrong := {key: found for key, found in balances.items() if found != stories[key][1]}:
        sys.exit(f"Other balances than their stories say: {wrong}")
    print(json.dumps(examples))


if __name__ == "__main__":
    logs.configure("error", sys.stderr)
    given = json.loads(sys.argv[1])
    asyncio.run(play(SimpleNamespace(**given.pop("sandbox")), **given))
